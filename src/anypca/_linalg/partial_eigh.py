"""The eigenpairs that a target keeps, of a matrix that has been formed.

A matrix that fits a GPU's on-chip eigensolver goes there. Otherwise, each from a size that the
backend sets, Chebyshev iteration and block Lanczos are tried. Each gives up once it is estimated to
be slower than the backend's dense eigensolver, which then runs.
"""

import math
from typing import NamedTuple

import numpy as np

from anypca._accuracy import Tolerances, is_eigenvalue_resolved
from anypca._backends import get_backend
from anypca._backends.arrays import Array, get_namespace, to_numpy
from anypca._backends.base import Eigenpairs, RoundingErrorBound
from anypca._backends.blocks import multiply_in_parallel
from anypca._linalg.chebyshev import compute_chebyshev_eigenpairs
from anypca._linalg.lanczos import LanczosBasis, check_convergence, extract_eigenpairs
from anypca._options import Target

# A basis of this fraction of the matrix's size costs about as much as the dense eigensolver.
MAX_BASIS_FRACTION = 1 / 3
# From this size the dense eigensolver is memory-bound, so the fraction is larger.
MEMORY_BOUND_SIZE = 3000
MAX_MEMORY_BOUND_BASIS_FRACTION = 0.55
# With no spectral gap, k pairs took a basis of about 45 + 4 k dimensions, on image patches and
# power laws of sizes 500 to 1500.
BASE_DIMENSIONS = 45
DIMENSIONS_PER_PAIR = 4
# A variance target may be met just above a gap, which halves that. The first two blocks show it.
MIN_DIMENSIONS_PER_PAIR = 2
# Smaller blocks need fewer products in all, and larger ones make better use of each.
MIN_LANCZOS_BLOCK_SIZE = 12
DEFAULT_LANCZOS_BLOCK_SIZE = 32
MAX_LANCZOS_BLOCK_SIZE = 64
# The last kept eigenvalue must be this multiple of the matrix's worst rounding error. Otherwise an
# eigenvector outside the Krylov subspace could have a larger one.
MIN_ROUNDING_ERROR_MULTIPLE = 100
# If the last kept eigenvalue is this fraction of the first, float32 tridiagonalization suffices.
MIN_FLOAT32_EIGENVALUE_RATIO = 6e-5
# Its error doubles where a few columns dominate, so that eigenvalue must also be this fraction of
# the largest diagonal entry.
MIN_FLOAT32_DIAGONAL_RATIO = 5e-3


class SpectrumEstimate(NamedTuple):
    """The estimates that configure the dense eigensolver."""

    k: float
    eigenvalue_ratio: float  # the last kept eigenvalue over the first, or 0 if that is unknown


def compute_leading_eigenpairs(
    matrix: Array,
    diagonal: np.ndarray,
    target: Target,
    tolerances: Tolerances,
    rounding: RoundingErrorBound,
) -> Eigenpairs:
    """Return at least the eigenpairs that `target` keeps. Later values may be lower bounds.

    `diagonal` is that of `matrix`, on the host. `rounding` is that of the product that formed it.
    """
    size, backend = matrix.shape[0], get_backend(matrix)
    get_eigensolver = backend.ops.get_eigensolver
    if target.variance == 1 or (get_eigensolver and get_eigensolver(matrix, size)):
        return backend.ops.compute_eigenpairs(matrix, size, False)
    trace, max_variance = float(diagonal.sum()), float(diagonal.max())
    rounding_error = rounding.bias * max_variance
    if size >= backend.tuning.min_chebyshev_size:
        verified = compute_chebyshev_eigenpairs(matrix, trace, target, tolerances, rounding_error)
        if verified:
            return verified
    estimate = SpectrumEstimate(target.n_components or 0, math.inf)
    if size >= backend.tuning.min_lanczos_size:
        min_eigenvalue = MIN_ROUNDING_ERROR_MULTIPLE * rounding_error
        with backend.runtime.limit_threads_if_small(size * size * DEFAULT_LANCZOS_BLOCK_SIZE):
            result = _run_lanczos(matrix, target, tolerances, min_eigenvalue)
        if isinstance(result, Eigenpairs):
            return result
        estimate = result

    # A float32 product has as much rounding error as a float32 tridiagonalization would add.
    use_float32 = rounding.bias > 1e-7 and estimate.eigenvalue_ratio > MIN_FLOAT32_EIGENVALUE_RATIO
    eigenpairs = backend.ops.compute_eigenpairs(matrix, estimate.k, use_float32)
    if not eigenpairs.relative_error:
        return eigenpairs
    values, error = eigenpairs.values, 1.5 * eigenpairs.relative_error
    k = target.count_components(values, trace, tolerances)
    if (
        is_eigenvalue_resolved(values[k - 1], error * values[0], 0.0, tolerances)
        and is_eigenvalue_resolved(values[k:].sum(), error * trace, 0.0, tolerances)
        and values[k - 1] >= MIN_FLOAT32_DIAGONAL_RATIO * max_variance
    ):
        return eigenpairs
    return backend.ops.compute_eigenpairs(matrix, k, False)


def _run_lanczos(
    matrix: Array, target: Target, tolerances: Tolerances, min_eigenvalue: float
) -> Eigenpairs | SpectrumEstimate:
    """Return the eigenpairs, or an estimate once the spectrum looks too flat to converge soon."""
    xp, backend, size = get_namespace(matrix), get_backend(matrix), matrix.shape[0]
    n_components = target.n_components or 0
    sums = xp.stack([xp.sum(xp.linalg.diagonal(matrix)), xp.sum(xp.vecdot(matrix, matrix))])
    trace, squared_norm = to_numpy(sums).tolist()
    if not 1e-100 < trace < 1e100:  # squares would leave the range of float64
        return SpectrumEstimate(n_components, 0.0)
    squared_norm /= trace**2

    fraction = MAX_BASIS_FRACTION if size < MEMORY_BOUND_SIZE else MAX_MEMORY_BOUND_BASIS_FRACTION
    max_dimension = fraction * size
    block_size = DEFAULT_LANCZOS_BLOCK_SIZE
    if n_components:
        block_size = 4 * math.ceil(n_components / 12)
        block_size = min(max(block_size, MIN_LANCZOS_BLOCK_SIZE), MAX_LANCZOS_BLOCK_SIZE)
    # By the Cauchy-Schwarz inequality, no fewer eigenvalues can reach the variance target.
    min_k = n_components or (target.variance or 0) ** 2 / squared_norm
    dimensions_per_pair = DIMENSIONS_PER_PAIR if n_components else MIN_DIMENSIONS_PER_PAIR
    if max(BASE_DIMENSIONS + dimensions_per_pair * min_k, 3 * block_size) > max_dimension:
        # Float32 usually resolves the upper half of a spectrum, and all of a flat one.
        return SpectrumEstimate(min_k, math.inf if n_components < size / 2 else 0.0)

    basis = LanczosBasis(
        lambda rows: multiply_in_parallel(backend, rows, matrix) / trace, matrix, size, block_size
    )
    estimate = SpectrumEstimate(n_components, 0.0)
    step_count = 2
    while basis.dimension + step_count * block_size <= max_dimension:
        for _ in range(step_count):
            basis.append_block()
        residual_trace = basis.residual_trace
        uncaptured = max(squared_norm - basis.captured_squared_norm, 0.0)
        complement_norm = math.sqrt(uncaptured + 1e-14 * squared_norm)
        shortfall = _estimate_dimension_shortfall(basis, target, complement_norm)
        # The last kept eigenvalue is a few times the mean of the discarded ones.
        discarded = min(residual_trace, 1 - (target.variance or 0))
        eigenvalue_ratio = 7 * discarded / size / math.sqrt(squared_norm)
        estimate = SpectrumEstimate(n_components or basis.dimension + shortfall, eigenvalue_ratio)

        if shortfall:
            # With no gap after the kept eigenvalues, the basis needs twice as many dimensions.
            is_gapless = not n_components and shortfall > block_size
            factor = 2 if is_gapless and discarded > residual_trace / 5 else 1
            if factor * (basis.dimension + shortfall) + 2 * block_size > max_dimension:
                break
            step_count = 1
            continue
        status = check_convergence(basis, target, tolerances, complement_norm, size)
        is_too_small = status.values[status.k - 1] * trace < min_eigenvalue
        if is_too_small or status.cluster_exceeds_block or status.has_stagnated:
            break
        if status.remaining_steps == 0:
            return extract_eigenpairs(basis, status, trace)
        step_count = status.remaining_steps
    return estimate


def _estimate_dimension_shortfall(
    basis: LanczosBasis, target: Target, complement_norm: float
) -> float:
    """Return about how many more dimensions `basis` needs before it can meet `target`."""
    if target.variance is None:
        return max((target.n_components or 0) + basis.block_size - basis.dimension, 0)
    # By the Cauchy-Schwarz inequality, it takes (t / complement_norm)^2 more dimensions to gain a
    # trace of t. Convergence needs between the trace that the target lacks and all that remains.
    missing_trace = max(basis.residual_trace - (1 - target.variance), 0.0)
    return missing_trace * basis.residual_trace / complement_norm**2
