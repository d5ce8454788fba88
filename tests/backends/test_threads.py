"""Readers that block, fail, call anypca or are not thread-safe; Ctrl-C; and memory limits."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

import anypca
from benchmarks.datasets import make_planted
from tests.backends.test_process import get_blas_thread_counts
from tests.contract import assert_contract

X = make_planted(9000, 400)
TIMEOUT_SECONDS = 20  # a longer wait indicates a deadlock


@pytest.fixture(autouse=True)
def _two_blas_threads():
    anypca.fit(X)  # loads SciPy's BLAS, so that it is limited too
    limits = threadpool_limits(2, "blas")
    with threadpool_limits(None):  # exiting a limiter lets other threads set limits
        pass
    yield
    assert get_blas_thread_counts() == {2}
    limits.restore_original_limits()


class Reader:
    """Calls `hook` at each read and write."""

    def __init__(self, array, hook):
        self.array, self.shape, self.dtype, self.hook = array, array.shape, array.dtype, hook

    def __getitem__(self, index):
        self.hook()
        return self.array[index]

    def __setitem__(self, index, values):
        self.hook()
        self.array[index] = values


@pytest.fixture(params=["unknown", "h5py"])
def make_reader(request, tmp_path, monkeypatch):
    """A factory: given a hook, it returns X as a file that calls the hook at each read."""
    if request.param == "unknown":
        yield lambda hook: Reader(X, hook)
        return

    def make_hooked_dataset(hook):
        monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda _, index: [hook(), X[index]][1])
        return file.create_dataset("X", X.shape, X.dtype)

    with h5py.File(tmp_path / "X.h5", "w") as file:
        yield make_hooked_dataset


def test_only_the_calling_thread_accesses_an_unknown_reader():
    thread_ids = set()
    rows, out = (
        Reader(a, lambda: thread_ids.add(threading.get_ident())) for a in (X, X[:, :9] * 0)
    )
    model = anypca.fit(rows, 9)
    model.transform(X, out=out)
    model.reconstruction_error(rows)
    assert thread_ids == {threading.get_ident()}
    assert_contract(X, model, out.array)


def test_two_threads_never_read_one_reader_concurrently():
    lock = threading.Lock()

    def on_read():
        assert lock.acquire(blocking=False)
        threading.Event().wait(0.005)
        lock.release()

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(anypca.fit, [Reader(X, on_read)] * 2)
    assert_array_equal(first.components, second.components)


@pytest.mark.parametrize("solver", ["covariance", "iterative"])
def test_each_read_may_wait_for_a_fit_in_another_thread(make_reader, solver):
    inner_scores, is_nested = anypca.reduce(X[:2000], 5).scores, False

    def on_read():
        if is_nested:
            other = pool.submit(anypca.reduce, X[:2000], 5).result(TIMEOUT_SECONDS)
            assert_array_equal(other.scores, inner_scores)

    stored = make_reader(on_read)
    expected, is_nested = anypca.reduce(stored, 40, solver=solver).scores, True
    with ThreadPoolExecutor(2) as pool:
        assert_array_equal(anypca.reduce(stored, 40, solver=solver).scores, expected)


def test_each_read_may_fit_another_reader_itself(make_reader):
    stored = make_reader(lambda: anypca.fit(Reader(X[:1000], lambda: None), 2))
    assert_contract(X, anypca.fit(stored, 5))


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_read_restores_the_thread_count(make_reader, error):
    reads, failing_read = [], 0

    def on_read():
        reads.append(1)
        if len(reads) == failing_read:
            raise error

    stored = make_reader(on_read)
    anypca.reduce(stored, 5, solver="covariance")
    for failing_read in range(1, len(reads) + 1):  # noqa: B007
        reads.clear()
        with pytest.raises(error):
            anypca.reduce(stored, 5, solver="covariance")
        assert get_blas_thread_counts() == {2}


PREAMBLE = """
import signal, sys, threading, time
import numpy as np
from threadpoolctl import threadpool_info
import anypca

X = np.random.default_rng(0).random((3000, 200), np.float32)

def get_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
"""
INTERRUPT_TWICE = """
import h5py
reads, resume = [], threading.Event()

def on_read(self, index):
    if threading.current_thread() is not threading.main_thread() and not reads:
        reads.append(1)
        for _ in range(2):
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        resume.wait(20)
    return X[index]

signal.signal(signal.SIGINT, signal.default_int_handler)
h5py.Dataset.__getitem__ = on_read
file = h5py.File("X", "w", driver="core", backing_store=False)
try:
    anypca.fit(file.create_dataset("X", X.shape, X.dtype), solver="covariance")
except KeyboardInterrupt:
    assert get_thread_counts() == {2}
    resume.set()
    time.sleep(0.3)
    assert get_thread_counts() == {2}
else:
    raise AssertionError("it was not interrupted")
"""
# Python raises KeyboardInterrupt as a function starts or a C function returns. This tries each.
INTERRUPT_AT_EVERY_CALL = """
import itertools, torch
torch.set_float32_matmul_precision("medium")
X = np.tile(X, (2, 1))  # more than one block, so that the transform uses workers
tensor, model = torch.from_numpy(X), anypca.fit(X, 50)
traced_files = ("contextlib.py", "global_state.py", "threads.py")

def raise_interrupt(frame, event, argument):
    global remaining_events
    if event in ("call", "c_return") and frame.f_code.co_filename.endswith(traced_files):
        if (remaining_events := remaining_events - 1) < 0:
            raise KeyboardInterrupt

for event_count in itertools.count():
    remaining_events = event_count
    try:
        sys.setprofile(raise_interrupt)
        model.transform(tensor)
        sys.setprofile(None)
        if remaining_events >= 0:
            break
    except KeyboardInterrupt:
        assert get_thread_counts() == {2}, event_count
        assert torch.get_float32_matmul_precision() == "medium", event_count
        other = threading.Thread(target=model.transform, args=[X], daemon=True)
        other.start()
        other.join(20)
        assert not other.is_alive(), event_count
assert event_count > 50
"""
LATE_SCIPY_IMPORT = """
from anypca._backends.cpu import threads
anypca.fit(X[:, :50].repeat(9, axis=0))
assert "scipy" not in sys.modules
import scipy.linalg
with threads.limit_threads_if_small(10**6):
    assert get_thread_counts() == {1}
assert get_thread_counts() == {2}
"""
ULIMIT = """
import resource
resource_id = getattr(resource, sys.argv[1])
resource.setrlimit(resource_id, (3_300_000_000, resource.getrlimit(resource_id)[1]))
batches = iter([np.broadcast_to(np.float32(1), (90_000, 9000))] * 2)
try:
    anypca.fit(batches)
except MemoryError as error:
    assert "stream" in str(error) and len(list(batches)) == 1
else:
    raise AssertionError("no MemoryError was raised")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs signals and Linux's limits")
@pytest.mark.parametrize(
    ("script", "argument"),
    [
        (INTERRUPT_TWICE, ""),
        (INTERRUPT_AT_EVERY_CALL, ""),
        (LATE_SCIPY_IMPORT, ""),
        (ULIMIT, "RLIMIT_AS"),
        (ULIMIT, "RLIMIT_DATA"),
    ],
    ids=["Ctrl-C twice", "Ctrl-C anywhere", "SciPy's BLAS", "ulimit -v", "ulimit -d"],
)
def test_script_in_a_subprocess(script, argument, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)  # a Dask cluster leaves it set
    command = [sys.executable, "-c", PREAMBLE + script, argument]
    assert subprocess.run(command, timeout=100).returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/job/step", "job/memory.max"),
        ("5:cpu:/a\n4:memory:/docker/id\n0::/", "memory/memory.limit_in_bytes"),
    ],
)
def test_a_cgroup_memory_limit_is_respected(tmp_path, monkeypatch, groups, file):
    files = {"cgroup": groups, "statm": "9 9 0 0 0 9 0", "job/step/memory.max": "max"}
    for name, text in {**files, file: "2000000000"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    for name in ("PROCESS_DIRECTORY", "CGROUP_DIRECTORY"):
        monkeypatch.setattr(f"anypca._backends.cpu.memory.{name}", tmp_path)
    with pytest.raises(MemoryError, match=r"stream.*only 2.0 GB"):
        anypca.Moments().update(np.broadcast_to(1.0, (90_000, 9000)))
