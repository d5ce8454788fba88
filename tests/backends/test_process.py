"""A fit leaves the process's imports, threads and global state unchanged."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array
from threadpoolctl import threadpool_info, threadpool_limits

import anypca
from anypca._backends.base import BlockSchedule
from anypca._backends.cpu import threads
from benchmarks.datasets import make_planted
from tests.contract import assert_contract

X = make_planted(9000, 400)


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_import_loads_no_heavy_library():
    heavy_modules = {
        "torch",
        "cupy",
        "scipy",
        "sklearn",
        "matplotlib",
        "dask",
        "tqdm",
        "narwhals",
        "pandas",
    }
    code = f"import sys, anypca; print({heavy_modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.fixture
def two_blas_threads():
    """The test command limits BLAS to one thread, which would start no workers."""
    limits = threadpool_limits(2, "blas")  # as a `with` block, it would block other threads' limits
    yield
    limits.restore_original_limits()


@pytest.mark.parametrize("solver", ["covariance", "gram", "svd", "iterative"])
@pytest.mark.parametrize("sparse", [False, True])
def test_each_solver_with_workers(two_blas_threads, solver, sparse):
    data = np.maximum(make_planted(*((400, 3000) if solver == "gram" else (3000, 400))) - 2, 0)
    scores, model = anypca.reduce(csr_array(data) if sparse else data, 20, solver=solver)
    assert_contract(data, model, scores)


def test_overlapping_fits_agree_and_restore_the_thread_count(two_blas_threads):
    before, expected = get_blas_thread_counts(), anypca.reduce(X).scores
    with ThreadPoolExecutor(4) as pool:
        for scores, _ in pool.map(anypca.reduce, [X] * 8):
            assert_array_equal(scores, expected)
    assert get_blas_thread_counts() == before


@pytest.mark.parametrize("count", [1, 2, 5])
def test_workers_follow_the_blas_thread_limit(count):
    with threadpool_limits(count, "blas"):
        results = threads.run_parallel(
            list, BlockSchedule(row_count=100, block_rows=7, flops=10**12, scratch_bytes=1)
        )
        scores, model = anypca.reduce(X)
        assert get_blas_thread_counts() == {count}
    assert len(results) == count
    indices = [index for slices in results for rows in slices for index in range(100)[rows]]
    assert indices == [*range(100)]
    assert_contract(X, model, scores)


def test_an_interrupt_stops_the_other_workers():
    done, started = [], threading.Event()

    def record_blocks(slices):
        for rows in slices:
            if rows.start == 0:
                started.wait()
                raise KeyboardInterrupt
            started.set()
            done.append(rows)

    with threadpool_limits(2, "blas"):
        with pytest.raises(KeyboardInterrupt):
            threads.run_parallel(
                record_blocks,
                BlockSchedule(row_count=10**8, block_rows=1, flops=10**12, scratch_bytes=1),
            )
        assert get_blas_thread_counts() == {2}
    assert len(done) < 10**8 // 2


def test_error_and_random_state_are_untouched():
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    with np.errstate(all="raise"):
        assert anypca.fit(X * np.float32(1e-25)).n_components == 40
        assert set(np.geterr().values()) == {"raise"}
    assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


FORK_SCRIPT = """
import multiprocessing, threading
import anypca
from benchmarks.datasets import make_power_law

X, stop = make_power_law(4000, 400), threading.Event()

def run_fit(_=None):
    return anypca.reduce(X).model.n_components

def fit_until_stopped():
    while not stop.is_set():
        run_fit()

expected = run_fit()
threading.Thread(target=fit_until_stopped, daemon=True).start()
for _ in range(5):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(run_fit).get(30) == expected
stop.set()
"""
INTERRUPT_SCRIPT = """
import os, signal, threading
import numpy as np
from threadpoolctl import threadpool_info
import anypca

X = np.random.default_rng(0).random((50, 500), np.float32)
huge = np.broadcast_to(X[0], (10**9, 500))
before = anypca.reduce(X).scores, threadpool_info(), threading.active_count()
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.5)
try:
    anypca.fit(huge, 2, solver="covariance")
except KeyboardInterrupt:
    assert np.array_equal(anypca.reduce(X).scores, before[0])
    assert (threadpool_info(), threading.active_count()) == before[1:]
else:
    raise AssertionError("it was not interrupted")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and signals")
@pytest.mark.parametrize("script", [FORK_SCRIPT, INTERRUPT_SCRIPT], ids=["fork", "Ctrl-C"])
def test_fork_or_interrupt_during_a_fit(script, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert subprocess.run([sys.executable, "-c", script], timeout=100).returncode == 0
