"""The launcher and the disk cache, through the installed cuda-bindings."""

import ctypes
import sys

import pytest

from anypca._backends import enter_compute_context
from anypca._backends.cuda import launcher
from anypca._backends.cuda.quantization import SHIFT_ESTIMATION
from tests.contract import make_noise
from tests.cuda_emulator import emulator, streams

MODULE = launcher.specify_module("shift.cu", Input="float")
needs_nvrtc = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux")


@pytest.mark.backends("torch-cuda", "cupy")
@pytest.mark.usefixtures("require_emulator")
def test_a_kernel_runs_on_the_device_of_its_array_and_the_current_stream(backend):
    rows = backend(make_noise(40, 8))
    with enter_compute_context(rows), streams.Stream() as stream:
        SHIFT_ESTIMATION.fast(rows)
    launch = [
        emulator.get_variable(name, ctypes.c_long).value for name in ("last_device", "last_stream")
    ]
    assert launch == [1, stream.ptr]


@pytest.mark.backends("torch-cuda", "cupy")
def test_rejected_launch_raises(backend):
    rows = backend(make_noise(40, 8))
    arguments = *launcher.get_matrix_arguments(rows), None, None
    grid = launcher.Grid(10**6, 32, is_cooperative=True)
    with (
        enter_compute_context(rows),
        pytest.raises(RuntimeError, match="COOPERATIVE_LAUNCH_TOO_LARGE"),
    ):
        launcher.launch_kernel(MODULE, "estimate_shift", grid, arguments)


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    calls, compile_module = [], launcher.compile_module
    monkeypatch.setenv("ANYPCA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(
        launcher, "compile_module", lambda *a: calls.append(a) or compile_module(*a)
    )
    return calls


@needs_nvrtc
def test_machine_code_is_cached_by_macros_architecture_and_source(compilations, monkeypatch):
    binary = emulator.load_real_binary(MODULE, 80)
    assert binary.startswith(b"\x7fELF")
    assert emulator.load_real_binary(MODULE, 80) == binary
    assert len(compilations) == 1
    assert emulator.load_real_binary(MODULE, 90) != binary
    assert (
        emulator.load_real_binary(launcher.specify_module("shift.cu", Input="short"), 80) != binary
    )
    monkeypatch.setitem(
        sources := launcher.read_kernel_sources(), "common.cuh", sources["common.cuh"] + b"\n"
    )
    emulator.load_real_binary(MODULE, 80)
    assert len(compilations) == 4


@needs_nvrtc
def test_a_truncated_cache_entry_is_replaced(compilations, tmp_path):
    binary = emulator.load_real_binary(MODULE, 80)
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    assert [emulator.load_real_binary(MODULE, 80) for _ in range(2)] == [binary] * 2
    assert len(compilations) == 2


@needs_nvrtc
def test_the_cache_need_not_be_writable(compilations, tmp_path):
    (tmp_path / "cache").touch()
    assert emulator.load_real_binary(MODULE, 80).startswith(b"\x7fELF")


@needs_nvrtc
def test_a_compiler_error_includes_the_log():
    with pytest.raises(RuntimeError, match=r'shift\.cu for sm_80.*"Missing" is undefined'):
        launcher.compile_module(launcher.specify_module("shift.cu", Input="Missing"), 80)
