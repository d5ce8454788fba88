"""Runs the project's CUDA C kernels on the CPU, through its launcher and the real cuda-bindings.

driver.cpp replaces libcuda, and the host's C++ compiler replaces NVRTC.
"""

import ctypes
import functools
import re
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from anypca._backends.cuda import launcher
from tests.cuda_emulator import build

DIRECTORY = Path(__file__).parent
FLAGS = "-march=x86-64-v3", "-fno-strict-aliasing", "-fcf-protection=none", "-Wno-psabi"
# A misaligned vector access stops the process, as it would stop a GPU.
KERNEL_FLAGS = "-O1", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"
# Rows that the tensor cores add in one step.
STEP_ROWS = 16
# The shared memory limit of a block, by compute capability.
MAX_SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
MAX_SHARED_BYTES = {architecture: size << 10 for architecture, size in MAX_SHARED_KIB.items()}

# Each library's function (name, launch, arguments), which checks and records a launch and runs it.
launch_hooks = {}


def expand_includes(name, sources, included):
    """Return one translation unit, so that the build cache sees every header."""

    def read_header(match):
        return "" if match[1] in included else expand_includes(match[1], sources, included)

    included.add(name)
    return re.sub(r'#include "(.*)"', read_header, sources[name].replace("#pragma once", ""))


def read_kernel_sources():
    sources = {name: text.decode() for name, text in launcher.read_kernel_sources().items()}
    return sources | {path.name: path.read_text() for path in DIRECTORY.glob("*.[ch]*")}


@functools.cache
def load_driver():
    source = expand_includes("driver.cpp", read_kernel_sources(), set())
    return build.compile_library(
        source, *FLAGS, "-O3", "-ffp-contract=off", "-Wl,-soname,libcuda.so.1"
    )


@functools.cache
def load_module(module):
    source = expand_includes(module.file_name, read_kernel_sources(), set())
    names = re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)", source)
    source += "".join(f"\nEXPORT_KERNEL({name})" for name in names)
    macros = (f"-D{name}={value}" for name, value in module.macros)
    return build.compile_library(
        source, *FLAGS, *KERNEL_FLAGS, *macros, "-xnone", load_driver()._name
    )


def get_variable(name, c_type=ctypes.c_int):
    return c_type.in_dll(load_driver(), name)


@contextmanager
def override_variables(**values):
    """Change the emulated GPU's limits, or `kept_bits` of its tensor cores' sums."""

    def exchange_values():
        for name, value in values.items():
            values[name], get_variable(name).value = get_variable(name).value, value
        launcher._query_device_limits.cache_clear()
        launcher._load_function.cache_clear()

    exchange_values()
    try:
        yield
    finally:
        exchange_values()


def emulate_gpu(compute_capability, multiprocessor_count):
    return override_variables(
        compute_capability=compute_capability,
        multiprocessor_count=multiprocessor_count,
        max_shared_bytes=MAX_SHARED_BYTES[compute_capability],
    )


def multiply_slabs(left, right):
    """Return each 16-bit slab's transpose times the other's, rounded as by tensor cores."""
    a, b = (
        np.pad(side, [(0, 0), *((0, -size % STEP_ROWS) for size in side.shape[1:])]).astype(
            "f4", "C"
        )
        for side in (left, right)
    )
    products = np.zeros((len(a), a.shape[2], b.shape[2]), np.float32)
    for first, second, out in zip(a, b, products, strict=True):
        sizes = map(ctypes.c_long, (len(first), *out.shape))
        load_driver().accumulate_product(first.ctypes, second.ctypes, *sizes, out.ctypes)
    return np.ascontiguousarray(products[:, : left.shape[2], : right.shape[2]])


load_real_binary, _launch_kernel = launcher.load_or_compile_cubin, launcher.launch_kernel


def _observe_launch(module, name, grid, arguments):
    parameter_count = ctypes.c_int.in_dll(load_module(module), f"parameter_count_{name}")
    assert len(arguments) == parameter_count.value, name

    def launch():
        _launch_kernel(module, name, grid, arguments)

    library = "torch" if hasattr(arguments[0], "data_ptr") else "cupy"
    launch_hooks[library](f"kernel.{name}", launch, arguments)


def install():
    load_driver()
    launcher.load_or_compile_cubin = lambda module, _: f"{load_module(module)._name}\0".encode()
    launcher.launch_kernel = _observe_launch
