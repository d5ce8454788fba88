"""Every tolerance and every acceptance test of the accuracy contract (docs/accuracy.md).

Notation: L is an eigenvalue, L_1 the largest, and s the mean variance of the columns that its
eigenvector is made of. No function here reads the rows: callers measure, and this module decides.
"""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from anypca._backends import get_backend
from anypca._backends.arrays import Array, FloatDtype
from anypca._backends.base import ERROR_STD_MULTIPLE

if TYPE_CHECKING:
    from anypca._solvers.operator import Decomposition

# The error of a float64 eigensolver, relative to L_1.
EIGENSOLVER_ERROR = 2e-15
# Eigenvalues under this fraction of L_1 may be rounding error alone.
NOISE_THRESHOLD = 50 * EIGENSOLVER_ERROR
# If L / s is under this, float32 seldom passes a measurement, so none is made.
MIN_MEASURABLE_RATIO = 2e-3
# A measurement misses second-order errors, so it may use only this fraction of a tolerance.
MEASUREMENT_MARGIN = 0.75
# The fraction of `rtol` that an iteration's residual may use. The rest is for its products.
RESIDUAL_FRACTION = 0.6
# The fraction of each tolerance that the Chebyshev iteration may use.
CHEBYSHEV_FRACTION = 0.1
# An iteration cannot separate eigenvalues whose relative distance is under this multiple of `rtol`.
CLUSTER_WIDTH = 10
# The fraction of `rtol` that a stream's products may use. The rest is for the eigensolver.
STREAM_ERROR_FRACTION = 0.75


class FallbackRequiredError(RuntimeError):
    """This (solver, dtype) candidate failed, and `compute_pca` should try the next."""


class InsufficientPrecisionError(FallbackRequiredError):
    """Rounding error may put the result outside the tolerances."""


class Float64RequiredError(InsufficientPrecisionError):
    """The eigenvalues span so wide a range that every dtype below float64 would fail too."""


class IterationLimitError(FallbackRequiredError):
    """An iteration would take longer than the next candidate."""


class DtypeRangeError(FallbackRequiredError, ValueError):
    """The squares of the data overflow or underflow the compute dtype."""


@dataclass(frozen=True)
class Tolerances:
    rtol: float  # on each eigenvalue
    column_floor: float  # relative to s
    leading_floor: float  # relative to L_1
    variance_ratio_atol: float  # on the cumulative variance ratio that decides k
    target_allowance: float  # by which rounding may leave that ratio short of its target

    def compute_floor(self, column_variance: Array, largest_eigenvalue: Array) -> Array:
        """Return the variance under which a component counts as having none."""
        return self.column_floor * column_variance + self.leading_floor * largest_eigenvalue


TOLERANCES: dict[FloatDtype, Tolerances] = {
    "float32": Tolerances(1e-4, 1e-10, 1e-14, variance_ratio_atol=1e-5, target_allowance=2e-7),
    "float64": Tolerances(1e-8, 0.0, 1e-22, variance_ratio_atol=1e-9, target_allowance=1e-14),
}
# Rows that are read once cannot fall back to another solver. Float64 products meet the usual
# float32 tolerances: that floor is for the float32 products in version 0.2.0's pickles.
STREAMING_TOLERANCES: dict[FloatDtype, Tolerances] = {
    "float32": replace(TOLERANCES["float32"], column_floor=1e-5),
    "float64": replace(TOLERANCES["float64"], column_floor=1e-13),
}


def get_tolerances(dtype: FloatDtype, *, streamed: bool) -> Tolerances:
    return (STREAMING_TOLERANCES if streamed else TOLERANCES)[dtype]


# Rounding in the covariance or Gram matrix. Errors are first estimated a priori. An estimate is a
# worst case, so eigenvalues that exceed it are measured on the rows before the fit falls back.


class MeasurementPlan(NamedTuple):
    """The eigenpairs `start:stop` must be measured. The arrays have one entry for each."""

    start: int
    stop: int
    needs_residuals: bool
    error_tolerance: np.ndarray  # how far each eigenvalue may move
    cluster_error: np.ndarray  # the further error where noise pushes close eigenvalues apart


def check_a_priori_error(decomposition: "Decomposition") -> MeasurementPlan | None:
    """Return None if the error bounds accept the decomposition, or else what to measure.

    Raises InsufficientPrecisionError if no measurement could accept it.
    """
    operator, eigenpairs = decomposition.operator, decomposition.eigenpairs
    if eigenpairs.is_measured or operator.rank == 0:
        return None
    tolerances, values, rounding = decomposition.tolerances, decomposition.values, operator.rounding
    k, trace, rtol = min(decomposition.k, operator.rank), operator.trace, tolerances.rtol
    discarded = float(values[k:].sum()) + eigenpairs.residual_trace
    is_tail_unresolved = discarded < rounding.min_tail_variance * trace * (1 - k / operator.rank)
    if not is_tail_unresolved and _is_worst_case_error_acceptable(decomposition, k):
        return None

    error_tolerance, column_variance, noise_std, cluster_error = _estimate_eigenvalue_errors(
        decomposition, k
    )
    needs_float64 = bool((error_tolerance < MIN_MEASURABLE_RATIO * rtol * column_variance).any())
    error_type = Float64RequiredError if needs_float64 else InsufficientPrecisionError
    if rounding.min_tail_variance and is_tail_unresolved:
        raise error_type

    errors = rounding.bias * column_variance + ERROR_STD_MULTIPLE * noise_std + cluster_error
    errors[:k] += rounding.correlation_bias * values[0] + rounding.mean_bias * column_variance[:k]
    ratio_error = rounding.bias + ERROR_STD_MULTIPLE * float(np.linalg.norm(noise_std[:k])) / trace
    ratio_error += rounding.correlation_bias * values[0] / trace
    needs_residuals = not rounding.estimate_residual(operator.diagonal, values[0]) <= rtol
    is_k_stable = _is_k_stable(decomposition, k, ratio_error - tolerances.variance_ratio_atol)
    needs_all = needs_residuals or not is_k_stable
    if not needs_all and (errors <= error_tolerance).all():
        return None
    if needs_float64 or (cluster_error > error_tolerance / 2).any():
        raise error_type
    start = 0 if needs_all else int(np.argmax(errors > error_tolerance))
    return MeasurementPlan(
        start, len(errors), needs_residuals, error_tolerance[start:], cluster_error[start:]
    )


def check_measured_error(
    decomposition: "Decomposition",
    plan: MeasurementPlan,
    variances: np.ndarray,
    max_residual: float = 0.0,
) -> None:
    """Raise InsufficientPrecisionError unless the rows' `variances` confirm the eigenvalues."""
    tolerances, values = decomposition.tolerances, decomposition.values
    k, trace = min(decomposition.k, decomposition.operator.rank), decomposition.operator.trace
    errors = variances - values[plan.start : plan.stop]
    ratio_error = abs(float(errors[:k].sum())) / trace
    ratio_excess = ratio_error - MEASUREMENT_MARGIN * tolerances.variance_ratio_atol
    if not (
        max_residual <= MEASUREMENT_MARGIN * tolerances.rtol * values[0]
        and (np.abs(errors) + plan.cluster_error <= MEASUREMENT_MARGIN * plan.error_tolerance).all()
        and (plan.start > 0 or _is_k_stable(decomposition, k, ratio_excess))
    ):
        raise InsufficientPrecisionError


def _is_worst_case_error_acceptable(decomposition: "Decomposition", k: int) -> bool:
    """Return whether the largest error of any eigenvalue is within the k-th one's tolerance."""
    operator, tolerances = decomposition.operator, decomposition.tolerances
    rounding, values = operator.rounding, decomposition.values
    solver_error = max(decomposition.eigenpairs.relative_error, EIGENSOLVER_ERROR)
    max_error = rounding.bias * operator.diagonal.max() + solver_error * values[0]
    return bool(
        rounding.error_std is None
        and rounding.bias <= tolerances.rtol
        and max_error <= tolerances.rtol * values[k - 1]
        and _is_k_stable(decomposition, k, rounding.bias - tolerances.variance_ratio_atol)
    )


def _estimate_eigenvalue_errors(decomposition: "Decomposition", k: int) -> tuple[np.ndarray, ...]:
    """Return the error tolerance, s, the random error's deviation and the cluster error.

    They cover the kept eigenvalues, and any discarded ones that rounding could make overtake them.
    """
    operator, tolerances = decomposition.operator, decomposition.tolerances
    values, rtol = decomposition.values, tolerances.rtol
    rounding, diagonal = operator.rounding, operator.diagonal
    solver_error = max(decomposition.eigenpairs.relative_error, EIGENSOLVER_ERROR)
    # A kept eigenvalue may move by rtol. A discarded one must not overtake the last kept one.
    error_tolerance = np.maximum(rtol * values, (1 + rtol) * values[k - 1] - values)
    error_tolerance += (tolerances.leading_floor - solver_error) * values[0]

    noise = diagonal * (0.0 if rounding.error_std is None else rounding.error_std**2)
    error_bound = rounding.bias * diagonal.max() + ERROR_STD_MULTIPLE * np.sqrt(
        values * noise.max()
    )
    count = max(k, int(np.flatnonzero(error_bound > error_tolerance).max(initial=0)) + 1)

    leading = values[:count]
    column_variance, mean_noise = decomposition.average_by_squared_eigenvectors(
        count, diagonal, noise
    )
    noise_std = np.sqrt(leading * mean_noise)
    cluster_stop = np.searchsorted(values[::-1], leading * (1 + rtol))
    cluster_size = cluster_stop - np.searchsorted(values[::-1], leading * (1 - rtol))
    # Noise spreads m close eigenvalues over about sqrt(m) deviations, as in a Wigner matrix.
    cluster_error = 1.5 * (np.sqrt(np.maximum(cluster_size, 1)) - 1) * noise_std
    return error_tolerance[:count], column_variance, noise_std, cluster_error


def _is_k_stable(decomposition: "Decomposition", k: int, ratio_error: float) -> bool:
    """Return whether the variance target is `ratio_error` away from the ratios at k - 1 and k."""
    target_ratio = decomposition.target.variance
    if ratio_error <= 0 or target_ratio in (None, 1):
        return True
    ratios = np.cumsum(decomposition.values[:k])[-2:] / decomposition.operator.trace
    return bool((np.abs(ratios - target_ratio) >= ratio_error).all())


# Rounding in the eigensolver.


def is_eigenvalue_resolved(
    value: Array, error: Array, floor: Array, tolerances: Tolerances
) -> Array:
    """Return whether an absolute `error` is within the tolerance of `value`, or under `floor`."""
    return error <= tolerances.rtol * value + floor


# Convergence of the iterative eigensolvers.


def compute_residual_tolerance(
    values: np.ndarray, floor: float, tolerances: Tolerances, *, has_gap: bool = False
) -> np.ndarray:
    """Return the largest acceptable residual norm for each of the descending Ritz `values`.

    A Ritz value's error is at most its residual norm, or above a spectral gap about its square.
    """
    rtol = tolerances.rtol
    if has_gap:
        max_residual = np.minimum(math.sqrt(rtol) / 20 * values, rtol / 4 * values[0])
    else:
        max_residual = RESIDUAL_FRACTION * rtol * values
    return np.asarray(max_residual + floor / 2)


def is_in_cluster(values: np.ndarray, center: Array, tolerances: Tolerances) -> np.ndarray:
    """Return the mask of `values` that an iteration cannot separate from `center`."""
    return np.asarray(np.abs(values - center) <= CLUSTER_WIDTH * tolerances.rtol * center)


def compute_chebyshev_error_target(eigenvalue_ratio: float, tolerances: Tolerances) -> float:
    """Return the eigenvector error that the Chebyshev filter must reach, given L_1 / L_k."""
    rtol = tolerances.rtol
    return min(math.sqrt(CHEBYSHEV_FRACTION * rtol), rtol / 4 * eigenvalue_ratio)


def are_ritz_pairs_accurate(
    values: np.ndarray, k: int, residual_gram: np.ndarray, gap: float, tolerances: Tolerances
) -> bool:
    """Return whether the first `k` Ritz pairs of a matrix of trace 1 meet the tolerances.

    Outside the block, the matrix is `gap` under the k-th Ritz value. So its leading eigenvalues lie
    between `values` and those of `diag(values) + residual_gram / gap`.
    """
    squared_norms = residual_gram.diagonal()[:k]
    ratio_error = np.sum(squared_norms / (values[:k] - values[k - 1] + gap))
    upper_bounds = (1 + CHEBYSHEV_FRACTION * tolerances.rtol) * np.maximum(values, values[k - 1])
    margin = np.diag(upper_bounds - values) - residual_gram / gap
    return bool(
        squared_norms.max() <= (tolerances.rtol / 4 * values[0]) ** 2
        and ratio_error <= CHEBYSHEV_FRACTION * tolerances.variance_ratio_atol
        and np.isfinite(get_backend(margin).ops.cholesky(margin)).all()  # positive definite
    )


# Streams, which choose a dtype for each block before the spectrum is known.


def is_within_rounding_budget(errors: np.ndarray, last_kept: float, discarded: float) -> bool:
    """Return whether a float32 stream's accumulated rounding meets the tolerances.

    `errors` holds the systematic error, the squared random error and the error in the discarded
    variance. `last_kept` and `discarded` are lower bounds on the k-th eigenvalue and on the sum of
    the later ones. All are in units of scatter.
    """
    bias, squared_noise, tail_error = errors
    error = bias + ERROR_STD_MULTIPLE * math.sqrt(squared_noise * last_kept)
    tolerance = STREAM_ERROR_FRACTION * TOLERANCES["float32"].rtol * last_kept
    return bool(error <= tolerance and tail_error <= discarded)


def is_stream_residual_acceptable(relative_residual: float) -> bool:
    """Return whether one block's rounding leaves the eigenvectors' residuals within `rtol`."""
    return not relative_residual > TOLERANCES["float32"].rtol
