"""Choosing the compute dtype for rows that cannot be read again.

Float64 products serve any fit. A narrower dtype is safe only if the fit's target is known.
"""

import math

import numpy as np

from anypca._accuracy import (
    TOLERANCES,
    DtypeRangeError,
    is_stream_residual_acceptable,
    is_within_rounding_budget,
)
from anypca._backends.arrays import Array, convert_like, get_namespace
from anypca._inputs import RowSource
from anypca._linalg.partial_eigh import compute_leading_eigenpairs
from anypca._options import Target
from anypca._stats.moments import MomentStatistics

# With this many rows for each column, a narrower product saves more than an eigensolver costs.
MIN_ROWS_PER_COLUMN = 8
# After a failure, the stream must grow by this factor before a narrow product is tried again.
RETRY_BACKOFF_FACTOR = 8
POWER_ITERATION_COUNT = 4


class RoundingBudget:
    """Chooses each block's compute dtype for an unscaled fit of k components.

    Scatter only grows. So the k-th eigenvalue of the scatter so far is a lower bound on every kept
    one, whatever rows follow, and limits the sum of the blocks' rounding errors.
    """

    def __init__(self, k: int) -> None:
        self._k = k
        self._bounds = 0.0, 0.0  # lower bounds on the k-th eigenvalue, and the sum of later ones
        self._errors = np.zeros(3)  # as in `is_within_rounding_budget`
        self._retry_row_count = 0

    def compute_block_statistics(
        self, block: RowSource, previous: MomentStatistics | None
    ) -> MomentStatistics:
        """Return the statistics of `block`. `previous` holds those of all earlier blocks."""
        n, d = block.shape
        row_count = n + (previous.counts.n_samples if previous else 0)
        has_enough_rows = row_count >= max(self._retry_row_count, MIN_ROWS_PER_COLUMN * d)
        if not has_enough_rows or block.get_compute_dtypes(d)[0] == "float64":
            return block.compute_moments("float64")
        try:
            # The whole stream so far, not this block, has to amortize loading a kernel.
            statistics = block.compute_moments(block.get_compute_dtypes(d * row_count // n)[0])
        except DtypeRangeError:
            return block.compute_moments("float64")
        errors = self._errors + _bound_rounding_errors(statistics)
        if not is_within_rounding_budget(errors, *self._bounds):
            self._update_eigenvalue_lower_bounds(
                statistics.merge(previous) if previous else statistics
            )
        if is_within_rounding_budget(errors, *self._bounds):
            self._errors = errors
            return statistics
        self._retry_row_count = RETRY_BACKOFF_FACTOR * row_count
        return block.compute_moments("float64")

    def _update_eigenvalue_lower_bounds(self, total: MomentStatistics) -> None:
        k, weight_sum = self._k, total.counts.weight_sum
        eigenpairs = compute_leading_eigenpairs(
            total.covariance, total.variance, Target(k, None), TOLERANCES["float32"], total.rounding
        )
        last_kept = max(float(eigenpairs.values[k - 1]), 0.0)
        discarded = float(np.sum(eigenpairs.values[k:])) + eigenpairs.residual_trace
        keeps_all = k == len(total.variance)
        self._bounds = weight_sum * last_kept, math.inf if keeps_all else weight_sum * discarded


def _bound_rounding_errors(block: MomentStatistics) -> np.ndarray:
    """Return upper bounds on the block's systematic, squared random and tail errors."""
    rounding, variance = block.rounding, block.variance
    covariance: Array = block.covariance
    trace = variance.sum()
    squared_norm = float(get_namespace(covariance).sum(covariance * covariance))
    # The largest eigenvalue is at least the sum of their squares over their sum.
    residual = rounding.estimate_residual(variance, squared_norm / trace) if trace else 0.0
    if not is_stream_residual_acceptable(residual):
        return np.full(3, math.inf)
    bias = (rounding.bias + rounding.mean_bias) * variance.max()
    if rounding.correlation_bias and trace:
        bias += rounding.correlation_bias * _estimate_largest_eigenvalue(covariance)
    squared_noise = 0.0 if rounding.error_std is None else np.max(variance * rounding.error_std**2)
    tail_error = rounding.min_tail_variance * trace
    return np.multiply([bias, squared_noise, tail_error], block.counts.weight_sum)


def _estimate_largest_eigenvalue(covariance: Array) -> float:
    """Use power iteration, which converges at once if that eigenvalue dominates the others."""
    xp = get_namespace(covariance)
    vector = convert_like(np.random.default_rng(0).standard_normal(covariance.shape[0]), covariance)
    for _ in range(POWER_ITERATION_COUNT):
        vector = covariance @ (vector / xp.sqrt(xp.sum(vector * vector)))
    return math.sqrt(float(xp.sum(vector * vector)))
