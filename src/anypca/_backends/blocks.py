"""Passes over blocks of rows: their schedules, their sums and products, and their progress bar."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias

from anypca._backends.arrays import ITEM_SIZES, Array, FloatDtype, astype, get_namespace
from anypca._backends.base import Backend, BlockSchedule, BlockTask
from anypca._backends.global_state import FORK_LOCK

ProgressMode: TypeAlias = bool | Literal["auto"]

# The most rows per float32 accumulator, in a matmul and in a column sum. Longer sums drift.
MAX_PRODUCT_ROWS = 4096
MAX_SUM_ROWS = 256
# The flops that take as long as reading and shifting one value.
READ_FLOPS = 32
# BLAS repacks a thin matrix for each block, which fewer rows than this do not amortize.
MIN_THIN_BLOCK_ROWS = 256
# On a CPU, the number of blocks in a thin product is a multiple of this. With 11 blocks, one of two
# workers would be idle for a tenth of the pass.
BLOCK_COUNT_MULTIPLE = 4
PROGRESS_DELAY_SECONDS = 2.0  # with progress="auto"


def schedule_square_product(backend: Backend, n: int, d: int, dtype: FloatDtype) -> BlockSchedule:
    """Return the schedule of `X.T @ X`, for X of shape (n, d)."""
    tuning, item_size = backend.tuning, ITEM_SIZES[dtype]
    row_bytes = item_size * d
    # A block with fewer rows than columns would cost more to accumulate than to multiply.
    block_rows = max(tuning.block_bytes // row_bytes, min(2 * d, MAX_PRODUCT_ROWS))
    if block_rows > MAX_PRODUCT_ROWS:
        # Each slab of MAX_PRODUCT_ROWS has its own d x d product, and those must fit in a block.
        slab_count = tuning.thin_block_bytes // row_bytes // MAX_PRODUCT_ROWS
        max_slab_count = tuning.block_bytes // (8 * d * d)
        block_rows = MAX_PRODUCT_ROWS * max(min(slab_count, max_slab_count), 1)
    scratch_bytes = row_bytes * min(block_rows, n) + (8 + item_size) * d * d
    return BlockSchedule(n, block_rows, n * d * (d // 2 + READ_FLOPS), scratch_bytes)


def schedule_thin_product(
    backend: Backend, n: int, d: int, k: int, dtype: FloatDtype
) -> BlockSchedule:
    """Return the schedule of the product of an (n, d) matrix and a (d, k) matrix."""
    tuning, row_bytes = backend.tuning, ITEM_SIZES[dtype] * max(d, k)
    min_rows = min(MIN_THIN_BLOCK_ROWS, tuning.block_bytes // row_bytes)
    block_rows = max(tuning.thin_block_bytes // row_bytes, min_rows, 1)
    if backend.runtime.synchronize is None and n > 2 * block_rows:
        block_count = BLOCK_COUNT_MULTIPLE * math.ceil(n / (BLOCK_COUNT_MULTIPLE * block_rows))
        block_rows = math.ceil(n / block_count)
    return BlockSchedule(n, block_rows, n * d * (k + READ_FLOPS), 2 * block_rows * row_bytes)


def run_blocks(
    backend: Backend, task: BlockTask, schedule: BlockSchedule, unit: str = "row"
) -> list[Any]:
    """Return each worker's result of `task`, and report progress in `unit`s."""
    if (bar := _current_bar.get()) is None:
        return backend.runtime.run_parallel(task, schedule)
    advance = bar.start_pass(schedule.row_count, unit)
    return backend.runtime.run_parallel(lambda rows: task(track_progress(rows, advance)), schedule)


def sum_blocks(
    backend: Backend, compute_terms: Callable[[slice], list[Array]], schedule: BlockSchedule
) -> list[Array]:
    """Return the float64 sum of each of `compute_terms(rows)`, in a deterministic order."""

    def sum_worker_blocks(slices: Iterator[slice]) -> list[Array]:
        return _sum_term_lists(map(compute_terms, slices))

    worker_sums = run_blocks(backend, sum_worker_blocks, schedule)
    return worker_sums[0] if len(worker_sums) == 1 else _sum_term_lists(worker_sums)


def _sum_term_lists(term_lists: Iterable[list[Array]]) -> list[Array]:
    """Return the float64 sum of each term over the lists. It may overwrite the first list's."""
    sums: list[Array] = []
    for terms in term_lists:
        for index, term in enumerate(terms):
            if index < len(sums):
                sums[index] += term
            else:
                sums.append(astype(term, "float64"))
    return sums


def compute_cross_product(
    backend: Backend, left: Array, right: Array, slab_rows: int = MAX_PRODUCT_ROWS
) -> Array:
    """Return `left.T @ right`. The products of slabs of `slab_rows` are summed in float64."""
    matmul, row_count = backend.ops.matmul, left.shape[0]
    if row_count <= slab_rows:
        return matmul(left.T, right)
    xp = get_namespace(left)
    slab_count = row_count // slab_rows
    stop = slab_count * slab_rows
    left_slabs = xp.reshape(left[:stop, :], (slab_count, slab_rows, -1))
    right_slabs = xp.reshape(right[:stop, :], (slab_count, slab_rows, -1))
    product = xp.sum(matmul(xp.matrix_transpose(left_slabs), right_slabs), axis=0, dtype=xp.float64)
    if stop < row_count:
        product += matmul(left[stop:, :].T, right[stop:, :])
    return product


def sum_column_squares(backend: Backend, block: Array, *, overwrite: bool = False) -> Array:
    if overwrite:
        block *= block
    squares = block if overwrite else block * block
    ones = get_namespace(block).ones_like(block[:, :1])
    return compute_cross_product(backend, ones, squares, MAX_SUM_ROWS)[0, :]


def multiply_in_parallel(backend: Backend, left: Array, right: Array) -> Array:
    """Return the float64 `left @ right`, split among the workers along `right`'s longer axis.

    BLAS's own threads would busy-wait after the product, and slow the next pass.
    """
    inner_size, column_count = right.shape
    splits_inner_axis = inner_size > column_count

    def multiply_parts(slices: Iterator[slice]) -> list[Array]:
        if splits_inner_axis:
            return [left[:, part] @ right[part, :] for part in slices]
        return [left @ right[:, part] for part in slices]

    length, flops = max(right.shape), 2 * left.shape[0] * inner_size * column_count
    results = backend.runtime.run_parallel(multiply_parts, BlockSchedule(length, length, flops, 1))
    first, *others = [product for products in results for product in products]
    if splits_inner_axis or not others:
        return sum(others, first)
    return get_namespace(first).concat([first, *others], axis=1)


class _ProgressBar:
    """A thread-safe bar for each pass. tqdm is not imported during the first `delay` seconds."""

    def __init__(self, delay: float) -> None:
        self._display_time = time.monotonic() + delay
        self._lock = threading.Lock()
        self._tqdm: Any = None
        self._pass_count = 0

    def start_pass(self, total: int | None, unit: str) -> Callable[[int], None]:
        self.close()
        self._pass_count += 1
        label = "anypca" if self._pass_count == 1 else f"anypca, pass {self._pass_count}"
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            with self._lock:
                if self._tqdm is None and time.monotonic() >= self._display_time:
                    with FORK_LOCK:  # the first bar also imports multiprocessing
                        from tqdm import tqdm

                        self._tqdm = tqdm(None, label, total, leave=False, unit=unit, initial=done)
                if self._tqdm is not None:
                    self._tqdm.update(count)
                done += count

        return advance

    def close(self) -> None:
        if self._tqdm is not None:
            self._tqdm.close()
        self._tqdm = None


_current_bar: ContextVar[_ProgressBar | None] = ContextVar("anypca progress", default=None)


@contextmanager
def show_progress(progress: ProgressMode) -> Iterator[None]:
    """Report the passes in this context. "auto" needs a terminal or a notebook."""
    if not isinstance(progress, bool) and progress != "auto":
        raise ValueError(f"progress must be True, False or 'auto', not {progress!r}.")
    bar = _ProgressBar(0.0) if progress is True else None
    if progress == "auto" and ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())):
        bar = _ProgressBar(PROGRESS_DELAY_SECONDS)
    token = _current_bar.set(bar)
    try:
        yield
    finally:
        _current_bar.reset(token)
        if bar:
            bar.close()


def start_progress(total: int | None, unit: str) -> Callable[[int], None]:
    """Start a pass of `total` units, and return a function that adds to the completed count."""
    bar = _current_bar.get()
    return bar.start_pass(total, unit) if bar else lambda count: None


def track_progress(slices: Iterable[slice], advance: Callable[[int], None]) -> Iterator[slice]:
    """Yield `slices`, and call `advance` with the length of each once it has been processed."""
    for rows in slices:
        yield rows
        advance(rows.stop - rows.start)
