"""Unusual sandboxes, library builds and devices, and process-wide state."""

import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import scipy
import torch
from numpy.testing import assert_allclose
from threadpoolctl import ThreadpoolController, threadpool_limits

import anypca
import tests
from anypca._backends import global_state
from anypca._backends.arrays import supports_float64
from anypca._backends.base import BlockSchedule
from anypca._backends.cpu import eigh, kernels, threads
from tests.contract import make_noise

UNSUPPORTED_EXIT_CODE = 77
WITHOUT_EXECUTABLE_MEMORY = f"""
import ctypes, sys
import numpy as np
import anypca
from anypca._backends import cpu, self_test
from anypca._backends.cpu import kernels
from tests.contract import assert_contract

PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
    sys.exit({UNSUPPORTED_EXIT_CODE})
kernels.select_instruction_set = lambda: kernels.list_supported_instruction_sets()[0]
vars(cpu.CPU_BACKEND.tuning)["min_compiled_flops"] = 0
X = np.random.default_rng(0).random((4096, 100), np.float32)
scores, model = anypca.reduce(X, 3)
assert_contract(X, model, scores)
(reason,) = set(self_test.fast_path_status["numpy", "cpu"].values())
assert "executable memory" in reason
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_blas_is_used_where_executable_memory_is_forbidden():
    if not kernels.list_supported_instruction_sets():
        pytest.skip("this processor has no AVX2")
    command = [sys.executable, "-W", "error", "-c", WITHOUT_EXECUTABLE_MEMORY]
    exit_code = subprocess.run(command, cwd=tests.ROOT, timeout=100).returncode
    if exit_code == UNSUPPORTED_EXIT_CODE:
        pytest.skip("this kernel has no PR_SET_MDWE")
    assert exit_code == 0


@pytest.mark.backends("torch", "torch-cuda")
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_tensors_leave_the_warning_filters_untouched(backend, monkeypatch):
    X = np.maximum(make_noise(200, 30) - 1, 0)
    indices = np.stack(np.nonzero(X))
    values = backend(X[*indices])
    tensor = torch.sparse_coo_tensor(backend(indices), values, X.shape, device=values.device)
    model = anypca.fit(tensor, 3)
    filters, entries, contexts = warnings.filters, list(warnings.filters), []
    enter = warnings.catch_warnings.__enter__
    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setattr(
            warnings.catch_warnings, "__enter__", lambda self: contexts.append(self) or enter(self)
        )
        # The CUDA emulator runs on one thread.
        list((pool.map if backend.name == "torch" else map)(model.transform, [tensor] * 8))
    assert backend.name != "torch" or not contexts
    assert warnings.filters is filters
    assert filters == entries


def test_workers_claim_blocks_one_at_a_time(monkeypatch):
    """Without the GIL, concurrent calls of `next` on an iterator can return the same item."""

    class RacingIterator:
        def __init__(self, start, stop, step):
            self.index, self.stop, self.barrier = start, stop, threading.Barrier(2)

        def __iter__(self):
            return self

        def __next__(self):
            index = self.index
            try:
                self.barrier.wait(0.1)
            except threading.BrokenBarrierError:
                self.index = index + 1
            else:
                pytest.fail("two workers advanced the iterator at once")
            if index >= self.stop:
                raise StopIteration
            return slice(index, index + 1)

    monkeypatch.setattr(threads, "iter_slices", RacingIterator)
    with threadpool_limits(2, "blas"):
        results = threads.run_parallel(
            list, BlockSchedule(20, 1, 10**12, scratch_bytes=1, is_ordered=False)
        )
    assert sorted(rows.start for result in results for rows in result) == [*range(20)]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 6),
        ({"OMP_NUM_THREADS": "1"}, 1),
        ({"OMP_NUM_THREADS": "3,2"}, 3),
        ({"OMP_NUM_THREADS": "64"}, 6),
        ({"OMP_NUM_THREADS": "0"}, 6),
        ({"OMP_NUM_THREADS": "auto"}, 6),
        ({"OMP_NUM_THREADS": "4", "VECLIB_MAXIMUM_THREADS": "2"}, 2),
    ],
)
def test_worker_count_with_a_blas_that_threadpoolctl_cannot_query(variables, expected, monkeypatch):
    no_libraries = ThreadpoolController().select(user_api="none")
    monkeypatch.setattr(global_state, "find_blas_libraries", lambda _: no_libraries)
    monkeypatch.setattr(os, "cpu_count", lambda: 6)
    for name in ("OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    schedule = BlockSchedule(row_count=100, block_rows=7, flops=10**12, scratch_bytes=1)
    assert len(threads.run_parallel(list, schedule)) == expected


def test_lapack_gets_64_bit_integers_from_an_ilp64_scipy(monkeypatch, request):
    X = make_noise(3, 200, 64).astype(float)
    expected, integer_sizes = anypca.fit_each(X, 2).components, set()
    bind = eigh._bind_lapack_routine

    def bind_ilp64(name, *arrays):
        """Wrap this machine's LP64 routine."""
        integers = [array for array in arrays if array.dtype.kind == "i"]
        integer_sizes.update(array.itemsize for array in integers)
        copies = [array.astype(np.intc) if array.dtype.kind == "i" else array for array in arrays]

        def call_routine():
            bind(name, *copies)()
            arrays[-1][...] = copies[-1]  # info

        return call_routine

    config = {"Build Dependencies": {"blas": {"cython blas ilp64": True}}}
    monkeypatch.setattr(scipy, "show_config", lambda mode: config)
    monkeypatch.setattr(eigh, "_bind_lapack_routine", bind_ilp64)
    eigh._get_lapack_integer_dtype.cache_clear()
    request.addfinalizer(eigh._get_lapack_integer_dtype.cache_clear)
    assert_allclose(anypca.fit_each(X, 2).components, expected, atol=1e-12)
    assert integer_sizes == {8}


@pytest.mark.parametrize("has_fp64", [False, True])
def test_float64_support_of_an_intel_gpu_is_queried(has_fp64, monkeypatch):
    class XpuTensor(torch.Tensor):
        device, is_xpu = torch.device("xpu", 1), True

    properties = {XpuTensor.device: SimpleNamespace(has_fp64=has_fp64)}
    monkeypatch.setattr(torch.xpu, "get_device_properties", properties.get)
    assert supports_float64(torch.empty(0).as_subclass(XpuTensor)) is has_fp64
