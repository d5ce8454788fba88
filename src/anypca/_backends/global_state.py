"""Process-wide state, kept consistent across threads, forks and KeyboardInterrupt.

A forked child has only the forking thread, so a lock that another thread held is never released
there. That includes LLVM's locks, and Python's lock on a module that is being imported.
"""

# Fork handlers run in reverse order of registration. Those of concurrent.futures.thread and logging
# take locks that an import may need, so they must be registered before ours. NumPy would import
# numpy.ma and numpy.random on first use, in the middle of a fit.
import concurrent.futures.thread  # noqa: F401
import contextlib
import functools
import logging  # noqa: F401
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

import numpy.ma
import numpy.random  # noqa: F401
from threadpoolctl import ThreadpoolController

P = ParamSpec("P")
T = TypeVar("T")
UndoStack: TypeAlias = list[Callable[[], object]]
BlasMode: TypeAlias = Literal["released", "pinned", "limited"]

SCIPY_BLAS_MODULE = "scipy.linalg._fblas"


def create_fork_safe_lock() -> threading.RLock:
    """Return a reentrant lock that the forking thread holds during a fork. It is never freed."""
    lock = threading.RLock()
    if os.name == "posix":
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


# Held during lazy imports, compilation, and other calls that take a library's process-wide lock.
FORK_LOCK = create_fork_safe_lock()
_global_settings: list["GlobalSetting"] = []


class GlobalSetting:
    """A reference-counted context: the first entry applies a change, and the last exit undoes it.

    If each thread saved and restored the setting itself, a second thread would save the first one's
    change and restore it permanently. `apply_change` pushes the inverse of each step before taking
    it. An inverse that KeyboardInterrupt aborts is run again.
    """

    def __init__(self, apply_change: Callable[[UndoStack], None]) -> None:
        self._apply_change = apply_change
        self._lock = create_fork_safe_lock()
        self._undo_stack: UndoStack = []
        self._holders: list[int] = []  # a thread identifier for each entry
        _global_settings.append(self)

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._apply_change(self._undo_stack)
            self._holders.append(threading.get_ident())

    def __exit__(self, *exception: object) -> None:
        self.release_references(1)

    def release_references(self, count: int | None = None) -> None:
        """Release `count` of the calling thread's references, or all of them."""
        with self._lock:
            thread = threading.get_ident()
            for _ in range(self._holders.count(thread))[:count]:
                self._holders.remove(thread)
            while self._undo_stack and not self._holders:
                self._undo_stack[-1]()
                self._undo_stack.pop()

    def release_other_threads_references(self) -> None:
        self._holders = [thread for thread in self._holders if thread == threading.get_ident()]
        self.release_references(0)


def with_interrupt_cleanup(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` to clean up the context managers that KeyboardInterrupt aborted.

    Python may raise it inside `__enter__` or `__exit__`. The generator behind them then stays
    suspended as long as the traceback exists, which at a prompt is indefinitely. Clearing the
    frames that refer to the generator closes it, and so runs its cleanup.
    """

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return function(*arguments, **options)
        except KeyboardInterrupt as interrupt:
            for frame, _ in reversed(list(traceback.walk_tb(interrupt.__traceback__))):
                if frame.f_globals.get("__name__") in (contextlib.__name__, __name__):
                    with contextlib.suppress(RuntimeError):  # this frame is still running
                        frame.clear()
            for setting in _global_settings:
                setting.release_references()
            raise

    return wrapper


# BLAS's thread count is guarded by a mutex, and is not a GlobalSetting: LAPACK's rounding depends
# on the count, and threadpoolctl lets only the thread that set a limit remove it.
# The mutexes are keyed by process id, since a forked child must not wait for its parent's threads.
_blas_locks: dict[int, threading.RLock] = {}
_states_to_restore: set["_BlasState"] = set()


@functools.cache
def find_blas_libraries(is_scipy_loaded: bool) -> ThreadpoolController:
    """The search takes milliseconds. It is repeated once, after SciPy has loaded its own BLAS."""
    with FORK_LOCK:
        return ThreadpoolController().select(user_api="blas")


def set_single_blas_thread() -> None:
    with FORK_LOCK:
        for library in find_blas_libraries(SCIPY_BLAS_MODULE in sys.modules).lib_controllers:
            library.set_num_threads(1)


def _get_default_thread_count() -> int:
    """Return the thread count for a BLAS that threadpoolctl cannot query, such as Accelerate."""
    cpu_count = os.cpu_count() or 1
    for name in ("VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS"):
        # OpenMP takes a list, with one count for each level of nesting.
        value = os.environ.get(name, "").partition(",")[0].strip()
        if value.isdecimal() and int(value):
            return min(int(value), cpu_count)
    return cpu_count


class _BlasState:
    """One thread's open BLAS contexts, mutex and limit. Its methods are idempotent."""

    def __init__(self) -> None:
        self.modes: dict[object, BlasMode] = {}  # of the open contexts, outermost first
        self._thread_count = 0  # the user's setting while the mutex is held, and otherwise 0
        self._lock: threading.RLock | None = None
        self._limiter: Any = None  # holds the counts to restore
        self._limited_controller: ThreadpoolController | None = None

    def apply_innermost_mode(self, exited_context: object = None) -> int:
        """Return the thread count that the user allows, or 0 in the mode "released".

        `exited_context` is removed first, with any inner one whose exit an interrupt prevented.
        """
        while exited_context in self.modes:
            self.modes.popitem()
        mode = next(reversed(self.modes.values()), "released")
        is_scipy_loaded = SCIPY_BLAS_MODULE in sys.modules
        controller: Any = None if mode == "released" else find_blas_libraries(is_scipy_loaded)
        if self._limiter and (mode != "limited" or self._limited_controller is not controller):
            self.restore_thread_count()

        if mode != "released" and not self._thread_count:
            self._lock = _blas_locks.setdefault(os.getpid(), threading.RLock())
            self._lock.acquire()
            counts = map(attrgetter("num_threads"), controller.lib_controllers)
            self._thread_count = min(counts, default=0) or _get_default_thread_count()
        thread_count = 0 if mode == "released" else self._thread_count

        if thread_count <= 1:  # no call changes a count of one, so that needs no mutex either
            self._thread_count = 0
            # Release until that raises: after an interrupt, the number of acquisitions is unknown.
            with contextlib.suppress(RuntimeError):
                while self._lock:
                    self._lock.release()
            self._lock = None
        elif mode == "limited" and self._limited_controller is None:
            _states_to_restore.add(self)
            self._limiter = controller.limit(limits=None)
            set_single_blas_thread()
            self._limited_controller = controller
        return thread_count

    def restore_thread_count(self) -> None:
        self._limited_controller = None
        if self._limiter is not None:
            # Exiting the limiter restores the counts, and lets other threads set them.
            with FORK_LOCK, self._limiter:
                pass
            self._limiter = None
        _states_to_restore.discard(self)


class _ThreadLocal(threading.local):
    def __init__(self) -> None:
        self.blas_state = _BlasState()


_thread_local = _ThreadLocal()


@contextlib.contextmanager
def _enter_blas_mode(mode: BlasMode) -> Iterator[int]:
    state, context = _thread_local.blas_state, object()
    if mode == "pinned":  # pinning keeps an enclosing limit
        mode = "limited" if next(reversed(state.modes.values()), None) == "limited" else mode
    try:
        state.modes[context] = mode
        yield state.apply_innermost_mode()
    finally:
        try:
            state.apply_innermost_mode(exited_context=context)
        except KeyboardInterrupt:
            state.apply_innermost_mode(exited_context=context)
            raise


# Context managers. The first two yield the thread count that the user allows.
# Keeps other threads from changing the count.
pin_blas_threads = functools.partial(_enter_blas_mode, "pinned")
# Also sets the count to one.
limit_blas_threads = functools.partial(_enter_blas_mode, "limited")
# Suspends the enclosing contexts: restores the user's count, and releases the mutex.
release_blas_threads = functools.partial(_enter_blas_mode, "released")


def _undo_other_threads_changes() -> None:
    for state in _states_to_restore - {_thread_local.blas_state}:
        state.restore_thread_count()
    for setting in _global_settings:
        setting.release_other_threads_references()


if os.name == "posix":
    os.register_at_fork(after_in_child=_undo_other_threads_changes)
