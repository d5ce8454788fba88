"""NVRTC compiles every kernel for each architecture, with no register spills."""

import re
import sys

import pytest

from anypca._backends.cuda import eigensolver, launcher, projection, quantization, scatter
from anypca._backends.cuda.launcher import C_TYPES, DeviceLimits, specify_module
from tests.cuda_emulator.emulator import MAX_SHARED_BYTES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux")
# The multiprocessor counts of a large and a small GPU of each architecture.
MULTIPROCESSOR_COUNTS = {
    75: (72, 40),
    80: (108, 56),
    89: (128, 24),
    90: (132, 60),
    100: (148, 70),
    120: (170, 36),
}


def list_pass_modules(architecture, c_type, vector_axis, tile_counts):
    macros = {"Input": c_type, "VECTOR_AXIS": vector_axis}
    yield specify_module("shift.cu", Input=c_type)
    yield quantization.specify_quantization_module(macros)
    if architecture == 90:
        yield scatter.specify_fused_module(macros)
    output = c_type if "Float16" in c_type else "float"
    for tile_count in tile_counts if architecture >= 80 else ():
        yield projection.specify_projection_module(macros, output, tile_count)


def list_eigensolver_modules(architecture, sizes):
    devices = [
        DeviceLimits(architecture, n, MAX_SHARED_BYTES[architecture])
        for n in MULTIPROCESSOR_COUNTS[architecture]
    ]
    layouts = {
        eigensolver.choose_thread_layout(size, device) for size in sizes for device in devices
    }
    return [
        eigensolver.TRIDIAGONAL_MODULE,
        *(layout.specify_module() for layout in layouts if layout),
    ]


def assert_no_spills(modules, architecture):
    for module in modules:
        _, log = launcher.compile_module(module, architecture)
        usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
        assert set(usage) == {("0", "0")}, (module, log)
        assert not re.search("warning|serialized", log), (module, log)


@pytest.mark.parametrize("architecture", MULTIPROCESSOR_COUNTS)
def test_float32_row_major_kernels(architecture):
    modules = list_pass_modules(architecture, "float", 1, [projection.MAX_TILES])
    assert_no_spills([*modules, *list_eigensolver_modules(architecture, [1000])], architecture)


@pytest.mark.parametrize(
    ("architecture", "c_type", "vector_axis"),
    [(80, "Float16", 0), (90, "BFloat16", 1), (120, "unsigned char", -1)],
)
def test_other_dtypes_and_layouts(architecture, c_type, vector_axis):
    tile_count = projection.get_max_tiles(vector_axis)
    assert_no_spills(
        list_pass_modules(architecture, c_type, vector_axis, [tile_count]), architecture
    )


@pytest.mark.slow
@pytest.mark.parametrize("architecture", MULTIPROCESSOR_COUNTS)
@pytest.mark.parametrize("c_type", C_TYPES.values())
def test_every_dtype_and_layout(architecture, c_type):
    for axis in (1, 0, -1):
        tile_counts = [1, projection.get_max_tiles(axis)]
        assert_no_spills(list_pass_modules(architecture, c_type, axis, tile_counts), architecture)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", MULTIPROCESSOR_COUNTS)
def test_every_eigensolver_layout(architecture):
    sizes = range(eigensolver.MIN_SIZE, eigensolver.MAX_SIZE + 1)
    assert_no_spills(list_eigensolver_modules(architecture, sizes), architecture)
