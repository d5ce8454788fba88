"""Runs a pass on worker threads that each take a range of rows, with BLAS limited to one thread.

A multithreaded BLAS would leave all cores but one idle while each block is shifted.
"""

import contextvars
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from queue import SimpleQueue
from typing import Any, Literal, TypeAlias

from anypca._backends.arrays import Array, LazyBlocks, iter_slices
from anypca._backends.base import Backend, BlockSchedule, BlockTask, run_sequentially
from anypca._backends.cpu.memory import get_available_host_memory
from anypca._backends.global_state import (
    limit_blas_threads,
    pin_blas_threads,
    release_blas_threads,
    set_single_blas_thread,
    with_interrupt_cleanup,
)

# This many flops, about half a millisecond, amortize starting a thread.
MIN_FLOPS_PER_WORKER = 20_000_000
# The limit for more than two workers together. Beyond it, BLAS's threads share each block.
MAX_WORKER_SCRATCH_BYTES = 400 << 20
# On this fraction of the threads, a compiled kernel is as fast as BLAS on all of them.
MIN_SATURATION = 0.6
# After a product, OpenBLAS's threads busy-wait for 0.1 s, which slowed the next pass by 50 ms on
# two cores. They cannot save that much on a few products of up to this many flops.
MAX_SINGLE_THREAD_FLOPS = 150_000_000
# Smaller products do not wake those threads.
MIN_THREADED_BLAS_FLOPS = 10_000

# From a worker to its supervisor: a queue on which it waits for permission to compute, or the
# reason why it has stopped computing.
_Message: TypeAlias = SimpleQueue[None] | Literal["reading", "done", "failed"]

# The context manager that surrounds each read. In a supervised worker, it notifies the supervisor.
_read_context: contextvars.ContextVar[Callable[[], AbstractContextManager[object]]]
_read_context = contextvars.ContextVar("anypca read context", default=nullcontext)


def limit_threads_if_small(flops: int) -> AbstractContextManager[object]:
    is_small = MIN_THREADED_BLAS_FLOPS < flops <= MAX_SINGLE_THREAD_FLOPS
    return limit_blas_threads() if is_small else nullcontext()


@contextmanager
def release_blas_for_user_code() -> Iterator[None]:
    """Release BLAS's mutex during a call to the user's object, which may block or call anypca."""
    with _read_context.get()(), release_blas_threads():
        yield


@with_interrupt_cleanup
def run_parallel(task: BlockTask, schedule: BlockSchedule) -> list[Any]:
    """Run a pass over data in memory, and return each worker's result."""
    if schedule.flops >= 2 * MIN_FLOPS_PER_WORKER and schedule.row_count > 1:
        with limit_blas_threads() as thread_count:
            if (worker_count := _choose_worker_count(schedule, thread_count)) > 1:
                return _WorkerPool(task, schedule, worker_count).run()
            if thread_count == 1:
                return run_sequentially(task, schedule)
    return _run_on_calling_thread(task, schedule)


@with_interrupt_cleanup
def run_parallel_io(task: BlockTask, schedule: BlockSchedule) -> list[Any]:
    """Run a pass over a thread-safe file, and return each worker's result."""
    if schedule.flops >= 2 * MIN_FLOPS_PER_WORKER:
        with pin_blas_threads() as thread_count:
            worker_count = _choose_worker_count(schedule, thread_count)
        if worker_count > 1:
            with release_blas_threads():
                return _WorkerPool(task, schedule, worker_count).run_supervised()
    return _run_on_calling_thread(task, schedule)


def _run_on_calling_thread(task: BlockTask, schedule: BlockSchedule) -> list[Any]:
    """BLAS's own threads share each block."""
    if schedule.flops < 2 * MIN_FLOPS_PER_WORKER:
        return run_sequentially(task, schedule)
    with pin_blas_threads():
        return run_sequentially(task, schedule)


run_without_workers = with_interrupt_cleanup(_run_on_calling_thread)


def select_thread_safe_backend(backend: Backend, *arrays: Array) -> Backend:
    """Return `backend` with a `run_parallel` that is safe for the files among `arrays`."""
    files = [array for array in arrays if isinstance(array, LazyBlocks) and array.calls_user_code]
    if not files or backend.runtime.run_parallel is not run_parallel:
        return backend
    is_thread_safe = all(file.is_thread_safe for file in files)
    return backend.replace(run_parallel=run_parallel_io if is_thread_safe else run_without_workers)


def can_saturate_cores(backend: Backend, schedule: BlockSchedule) -> bool:
    """Return whether workers would use most of the allowed threads, without BLAS's threads."""
    with pin_blas_threads() as thread_count:
        has_workers = backend.runtime.run_parallel is not run_without_workers
        worker_count = _choose_worker_count(schedule, thread_count) if has_workers else 1
    useful_count = min(thread_count, max(schedule.flops // MIN_FLOPS_PER_WORKER, 1))
    return worker_count >= MIN_SATURATION * useful_count


def _choose_worker_count(schedule: BlockSchedule, thread_count: int) -> int:
    useful_count = min(thread_count, schedule.flops // MIN_FLOPS_PER_WORKER, schedule.row_count)
    count = min(useful_count, max(MAX_WORKER_SCRATCH_BYTES // schedule.scratch_bytes, 2))
    total_bytes = count * schedule.scratch_bytes
    # While it adds a block's product to its sum, a worker holds up to twice its scratch memory.
    if total_bytes > MAX_WORKER_SCRATCH_BYTES and 2 * total_bytes > get_available_host_memory():
        return 1
    return count if count > useful_count // 2 else 1


class _WorkerPool:
    """The workers of one pass."""

    def __init__(self, task: BlockTask, schedule: BlockSchedule, worker_count: int) -> None:
        self._task, self._schedule, self._worker_count = task, schedule, worker_count
        self._unclaimed_slices = iter_slices(0, schedule.row_count, schedule.block_rows)
        self._claim_lock = threading.Lock()
        self._stop_lock = threading.Lock()
        self._is_stopped = False

    def run(self) -> list[Any]:
        """Run with the calling thread, which holds BLAS's mutex throughout, as the first worker."""
        with ThreadPoolExecutor(self._worker_count - 1, "anypca") as executor:
            try:
                futures = self._submit_workers(executor, self._run_worker, first_index=1)
                return [self._run_task(0), *map(Future.result, futures)]
            finally:
                self._request_stop()

    def run_supervised(self) -> list[Any]:
        """Run with the calling thread as a supervisor, which does no computation.

        It holds BLAS's mutex while any worker computes, and releases it while all are in file I/O.
        """
        messages: SimpleQueue[_Message] = SimpleQueue()
        permits: list[SimpleQueue[None]] = [SimpleQueue() for _ in range(self._worker_count)]

        def run_supervised_worker(index: int) -> Any:
            def wait_for_permit() -> None:
                messages.put(permits[index])
                if not self._is_stopped:
                    permits[index].get()
                if self._is_stopped:
                    raise CancelledError

            @contextmanager
            def report_read() -> Iterator[None]:
                token = _read_context.set(nullcontext)  # for calls of anypca during the read
                messages.put("reading")
                yield
                _read_context.reset(token)
                wait_for_permit()

            try:
                _read_context.set(report_read)
                wait_for_permit()
                result = self._run_worker(index)
            except BaseException:
                messages.put("failed")
                raise
            messages.put("done")
            return result

        with ThreadPoolExecutor(self._worker_count, "anypca") as executor:
            try:
                futures = self._submit_workers(executor, run_supervised_worker, first_index=0)
                self._grant_permits(messages)
            finally:
                self._request_stop()
                for permit in permits:
                    permit.put(None)
        # Raise the original error, not the CancelledError of a worker that it stopped.
        futures.sort(key=lambda future: isinstance(future.exception(), CancelledError))
        return [future.result() for future in futures]

    def _grant_permits(self, messages: SimpleQueue[_Message]) -> None:
        """Serve the workers' requests until all are done or one has failed."""
        unfinished_count = self._worker_count
        while unfinished_count and not self._is_stopped and (message := messages.get()) != "failed":
            with limit_blas_threads():
                computing_count = 0
                try:
                    while message != "failed":
                        if isinstance(message, str):
                            computing_count -= 1
                            unfinished_count -= message == "done"
                        else:
                            computing_count += 1
                            message.put(None)
                        if not computing_count:
                            break
                        message = messages.get()
                finally:
                    if computing_count or message == "failed":
                        self._request_stop()

    def _submit_workers(
        self, executor: ThreadPoolExecutor, run_worker: Callable[[int], Any], first_index: int
    ) -> list[Future[Any]]:
        # NumPy keeps its error state in a context variable, which threads do not inherit.
        indices = range(first_index, self._worker_count)
        return [executor.submit(contextvars.copy_context().run, run_worker, i) for i in indices]

    def _run_worker(self, index: int) -> Any:
        # Some BLAS libraries keep a limit for each thread. In the others, setting it after the
        # calling thread has restored the count would leave it set permanently.
        with self._stop_lock:
            if not self._is_stopped:
                set_single_blas_thread()
        return self._run_task(index)

    def _run_task(self, index: int) -> Any:
        if self._schedule.is_ordered:
            start = self._schedule.row_count * index // self._worker_count
            stop = self._schedule.row_count * (index + 1) // self._worker_count
            slices = iter_slices(start, stop, self._schedule.block_rows)
        else:
            slices = iter(self._claim_slice, None)
        return self._task(itertools.takewhile(lambda _: not self._is_stopped, slices))

    def _claim_slice(self) -> slice | None:
        with self._claim_lock:  # without the GIL, `next` is not atomic
            return next(self._unclaimed_slices, None)

    def _request_stop(self) -> None:
        """Make the workers return before their next block, as after an error or an interrupt."""
        with self._stop_lock:
            self._is_stopped = True
