"""A process that forks while another thread is inside anypca."""

import subprocess
import sys

import pytest

import tests
from anypca._backends.cpu import kernels

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and signals")

PRELUDE = """
import os, signal, sys, threading, traceback
import numpy as np
import anypca

X = np.random.default_rng(0).random((4096, 100), np.float32)
paused, forked = threading.Event(), threading.Event()

def pause_once():
    '''Block until the fork. If the fork waits for this thread instead, the timeout ends it.'''
    if not paused.is_set():
        paused.set()
        forked.wait(0.3)

def fork_during(in_thread, in_child):
    thread = threading.Thread(target=in_thread)
    thread.start()
    assert paused.wait(30)
    if not (pid := os.fork()):
        signal.alarm(15)
        try:
            in_child()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    forked.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
"""
COMPILING = """
from llvmlite.binding import ffi
from anypca._backends import cpu, self_test
from anypca._backends.cpu import kernels

kernels.select_instruction_set = lambda: kernels.list_supported_instruction_sets()[0]
vars(cpu.CPU_BACKEND.tuning)["min_compiled_flops"] = 0
kernels.get_cpu_features()
ffi.register_lock_callback(pause_once, lambda: None)

def run_fit():
    anypca.reduce(X, 3)
    assert set(self_test.fast_path_status["numpy", "cpu"].values()) == {None}

fork_during(run_fit, run_fit)
"""
IMPORTING = """
class PausingFinder:
    def find_spec(self, name, path, target=None):
        if name == "scipy.linalg.blas":
            # A finder runs under the global import lock, which a fork takes. A profiler does not.
            sys.setprofile(pause_in_module)

def pause_in_module(frame, event, argument):
    if frame.f_code.co_name == "<module>":
        sys.setprofile(None)
        pause_once()

sys.meta_path.insert(0, PausingFinder())
fork_during(lambda: anypca.fit(X), lambda: anypca.fit(X))
"""
LIMITING_BLAS = """
from threadpoolctl import threadpool_info
from anypca._backends.global_state import limit_blas_threads

def get_thread_counts():
    return [pool["num_threads"] for pool in threadpool_info()]

def limit_threads():
    with limit_blas_threads():
        pause_once()

def check_thread_counts():
    assert get_thread_counts() == expected

expected = get_thread_counts()
fork_during(limit_threads, check_thread_counts)
"""
CHANGING_A_SETTING = """
from anypca._backends.global_state import GlobalSetting

changes = []

def apply_change(undo_stack):
    undo_stack.append(changes.clear)
    changes.append("changed")

setting = GlobalSetting(apply_change)

def hold_setting():
    with setting:
        pause_once()

def check_setting():
    assert not changes
    with setting:
        assert changes
    assert not changes

fork_during(hold_setting, check_setting)
"""
READING_NETCDF = """
from types import SimpleNamespace

class Variable:
    __module__, shape, dtype = "netCDF4", X.shape, X.dtype

    def __getitem__(self, index):
        pause_once()
        return X[index]

sys.modules["xarray.backends.netCDF4_"] = SimpleNamespace(NETCDF4_PYTHON_LOCK=threading.Lock())
fork_during(lambda: anypca.fit(Variable()), lambda: anypca.fit(Variable()))
"""
SCRIPTS = {
    "compiling": COMPILING,
    "importing": IMPORTING,
    "limiting BLAS": LIMITING_BLAS,
    "changing a setting": CHANGING_A_SETTING,
    "reading netCDF": READING_NETCDF,
}


@pytest.mark.parametrize("activity", SCRIPTS)
def test_child_inherits_no_lock_or_setting(activity, monkeypatch):
    if activity == "compiling" and not kernels.list_supported_instruction_sets():
        pytest.skip("this processor has no AVX2")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    command = [sys.executable, "-c", PRELUDE + SCRIPTS[activity]]
    assert subprocess.run(command, cwd=tests.ROOT, timeout=100).returncode == 0
