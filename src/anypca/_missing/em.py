"""What both EM algorithms use: a pass over blocks of rows, an iteration limit, and acceleration."""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import TypeAlias, TypeVar

import numpy as np

from anypca._backends.arrays import Array, FloatDtype, astype, iter_slices, to_numpy
from anypca._backends.base import BlockSchedule
from anypca._backends.blocks import run_blocks, show_progress, start_progress
from anypca._blockwise.reader import BlockReader
from anypca._inputs import MissingValueSource
from anypca._stats.factor_model import ColumnScaler, ColumnScaling

T = TypeVar("T")
# From a block's standardized rows, missing mask and weights to the terms that a pass sums.
TermFunction: TypeAlias = Callable[[Array, Array, Array], list[Array]]

# Rows are sorted by their missing count within a block, which gains nothing in smaller blocks.
MIN_SORTED_ROWS = 1024
# The approximate multiply-adds for each entry. It only decides whether threads are started.
FLOPS_PER_ENTRY = 500
# From this many entries there are at least two blocks, so that workers can run in parallel.
MIN_PARALLEL_ENTRIES = 150_000
MAX_EM_ITERATIONS = 1000
# The number of previous iterates that an extrapolation combines.
ANDERSON_HISTORY = 5


def map_reduce_blocks(
    reader: BlockReader,
    map_block: Callable[[Array, Array], T],
    merge: Callable[[T, T], T],
    stride: int = 1,
) -> T:
    """Return the merged `map_block(values, weights)` over blocks of every `stride`-th row.

    `values` exclude `reader.offset`, and are NaN in a row of weight 0. The blocks do not depend on
    the number of threads.
    """
    xp, n, d, tuning = reader.xp, reader.n, reader.d, reader.backend.tuning
    min_rows = min(MIN_SORTED_ROWS, tuning.block_bytes // (8 * d))
    max_rows = max(tuning.thin_block_bytes // (8 * d), min_rows, 1)
    slice_count = max(math.ceil(n / max_rows), 2 if n * d >= MIN_PARALLEL_ENTRIES else 1)
    if slice_count > 1:  # an even count balances the workers
        slice_count += slice_count % 2
    slices = list(iter_slices(0, n, math.ceil(n / slice_count)))
    # The strided samples of several slices form one block.
    group_size = min(stride, math.ceil(len(slices) / 2))
    groups = [slices[group] for group in iter_slices(0, len(slices), group_size)]

    def read_block(group: list[slice]) -> tuple[Array, Array]:
        parts = (astype(reader.data[rows, :][::stride, :], reader.working_dtype) for rows in group)
        # A lazy block is valid only until the next is read, so several must be copied.
        values = next(parts) if len(group) == 1 else xp.concat([part + 0.0 for part in parts])
        if reader.weights is None:
            return values, xp.ones_like(values[:, 0], dtype=xp.float64)
        weights = xp.concat([reader.weights[rows][::stride] for rows in group])
        return xp.where(weights[:, None] > 0, values, xp.nan), weights

    def reduce_groups(indices: Iterator[slice]) -> T:
        return reduce(merge, (map_block(*read_block(groups[index.start])) for index in indices))

    schedule = BlockSchedule(len(groups), 1, n // stride * d * FLOPS_PER_ENTRY, 64 * max_rows * d)
    worker_results: list[T] = run_blocks(reader.backend, reduce_groups, schedule, "block")
    return reduce(merge, worker_results)


def sum_terms_over_row_blocks(
    source: MissingValueSource,
    scaling: ColumnScaling,
    make_term_function: Callable[[Array], TermFunction],
    stride: int = 1,
    dtype: FloatDtype = "float64",
) -> list[np.ndarray]:
    """Return the weight sum, then the sum of each term, in one pass over every `stride`-th row.

    `make_term_function` takes the device's template. A row with no observed entry has weight 0.
    """
    sum_reader_terms = partial(_sum_reader_terms, scaling, make_term_function, stride, dtype)
    with show_progress(False):
        return source.map_reduce_rows(sum_reader_terms, add_terms)


def _sum_reader_terms(
    scaling: ColumnScaling,
    make_term_function: Callable[[Array], TermFunction],
    stride: int,
    dtype: FloatDtype,
    reader: BlockReader,
) -> list[np.ndarray]:
    if reader.offset is not None:
        scaling = scaling._replace(shift=scaling.shift - reader.offset)
    xp, scaler = reader.xp, ColumnScaler(scaling, reader.template)
    compute_terms = make_term_function(reader.template)

    def map_block(values: Array, weights: Array) -> list[Array]:
        weights = xp.where(xp.all(xp.isnan(values), axis=1), 0.0, weights)
        terms = compute_terms(*scaler.standardize(values, dtype), weights)
        return [xp.sum(weights, keepdims=True), *(astype(term, "float64") for term in terms)]

    return [to_numpy(total) for total in map_reduce_blocks(reader, map_block, add_terms, stride)]


def add_terms(first: list[Array], second: list[Array]) -> list[Array]:
    return [left + right for left, right in zip(first, second, strict=True)]


class EMConvergenceError(RuntimeError):
    """An EM algorithm reached MAX_EM_ITERATIONS."""


def iter_em_steps() -> Iterator[int]:
    """Yield 0, 1, 2 and so on, report the progress, and raise after MAX_EM_ITERATIONS."""
    advance_progress = start_progress(None, "step")
    for iteration in range(MAX_EM_ITERATIONS):
        yield iteration
        advance_progress(1)
    raise EMConvergenceError(f"did not converge in {MAX_EM_ITERATIONS} iterations")


class AndersonAccelerator:
    """Extrapolates a fixed-point iteration to the combination of iterates of least residual."""

    def __init__(self) -> None:
        self._updates: list[np.ndarray] = []
        self._residuals: list[np.ndarray] = []
        self._restart_count = self._backoff_steps = 0

    def restart_with_backoff(self) -> None:
        """Restart after a failed step. Repeated failures suspend extrapolation for longer."""
        self._updates, self._residuals = [], []
        self._backoff_steps = self._restart_count // 2
        self._restart_count += 1

    def extrapolate_update(self, update: np.ndarray, residual: np.ndarray) -> np.ndarray | None:
        """Return the next iterate, or None if it is `update` itself.

        `residual` is `update` minus the iterate that gave it, in the metric to minimize.
        """
        self._updates = [*self._updates[-ANDERSON_HISTORY:], update]
        self._residuals = [*self._residuals[-ANDERSON_HISTORY:], residual.ravel()]
        self._backoff_steps -= 1
        if len(self._updates) == 1 or self._backoff_steps >= 0:
            return None
        differences = np.diff(self._residuals, axis=0)
        gram, rhs = differences @ differences.T, differences @ self._residuals[-1]
        coefficients = np.diff([0, *np.linalg.lstsq(gram, rhs, 1e-10)[0], 1])
        return sum(map(np.multiply, coefficients, self._updates), np.zeros(()))
