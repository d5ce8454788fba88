"""Chebyshev-filtered subspace iteration: leading eigenpairs with few GPU synchronizations.

After four products, the host reads eigenvalue estimates and fixes the rest of the schedule. At the
end it reads the Ritz values, their residuals, and a bound on the matrix outside the block. Vectors
are rows, and the matrix is scaled to trace 1.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from array_api_compat import device

from anypca._accuracy import Tolerances, are_ritz_pairs_accurate, compute_chebyshev_error_target
from anypca._backends import get_backend, start_download
from anypca._backends.arrays import Array, convert_like, get_namespace, to_numpy
from anypca._backends.base import Eigenpairs
from anypca._linalg.cholesky_qr import orthonormalize_rows
from anypca._options import Target

# The block has at most this many vectors, and at most a third of the matrix's size.
MAX_BLOCK_SIZE = 320
# Its size is a multiple of k, plus the extra rows.
DEFAULT_BLOCK_RATIO = 1.6
MIN_BLOCK_RATIO = 1.2
EXTRA_BLOCK_ROWS = 16
# A spectrum that needs more products than this goes to the dense eigensolver.
MAX_FILTER_PRODUCTS = 24
# The initial block's error is up to this multiple of what the convergence rate predicts.
INITIAL_ERROR_FACTOR = 100
# Between two Cholesky QRs, the filter may amplify the largest eigenvalue this much over the least.
# Rounding leaves 1e-16 of it in every row, and Cholesky QR fails where that grows to 1e8.
MAX_AMPLIFICATION = 1e21
# A relative shift of the Gram matrix's diagonal, so that a rank-deficient block can be factored.
CHOLESKY_SHIFT = 1e-13
MAX_ORTHOGONALITY_ERROR = 1e-13


class _FilterSchedule(NamedTuple):
    block_size: int
    cutoff: float  # the filter damps the eigenvalues up to this
    complement_upper_bound: float  # to be verified, for the eigenvalues outside the block
    degrees: list[int]  # of the filter between one Cholesky QR and the next


def compute_chebyshev_rate(eigenvalue_ratio: float) -> float:
    """Return the log of a Chebyshev polynomial's growth per degree, at this multiple of its cutoff.

    It is the convergence rate of Lanczos iteration too.
    """
    return math.acosh(max(2 * eigenvalue_ratio - 1, 1.001))


def compute_chebyshev_eigenpairs(
    matrix: Array, trace: float, target: Target, tolerances: Tolerances, rounding_error: float
) -> Eigenpairs | None:
    """Return None if `target` keeps too many eigenpairs, or if they cannot be verified.

    `rounding_error` is how far the matrix's own rounding may have moved an eigenvalue.
    """
    xp, size, k = get_namespace(matrix), matrix.shape[0], target.n_components
    block_size = min(MAX_BLOCK_SIZE, size // 3, _compute_block_size(k or size, DEFAULT_BLOCK_RATIO))
    if not 0 < trace < math.inf or (k and block_size < _compute_block_size(k, MIN_BLOCK_RATIO)):
        return None
    matrix = matrix / trace
    gram_factors = convert_like(1 + CHOLESKY_SHIFT * np.eye(block_size), matrix)

    block = convert_like(_draw_initial_block(block_size, size), matrix)
    for _ in range(3):  # unfiltered, since the range of the eigenvalues is not known yet
        block = block @ matrix
        block = orthonormalize_rows(block, (block @ block.T) * gram_factors)
    # Cholesky QR leaves each row close to an eigenvector, so Rayleigh quotients are good estimates.
    quadratic_forms, squared_norms = to_numpy(xp.vecdot(xp.stack([block @ matrix, block]), block))
    if not (schedule := _plan_filter(quadratic_forms / squared_norms, target, tolerances)):
        return None

    identity = xp.eye(size, dtype=matrix.dtype, device=device(matrix))
    recurrence = matrix * (4 / schedule.cutoff) - 2 * identity  # maps [0, cutoff] to [-2, 2]
    block = block[: schedule.block_size, :]
    gram_factors = gram_factors[: schedule.block_size, : schedule.block_size]
    for degree in schedule.degrees:
        previous, block = block, (block @ recurrence) / 2
        for _ in range(degree - 1):
            previous, block = block, block @ recurrence - previous
        block = orthonormalize_rows(block, (block @ block.T) * gram_factors)
    block = orthonormalize_rows(block)

    upper_bound = schedule.complement_upper_bound
    values, vectors, errors = _compute_ritz_pairs(matrix, block, upper_bound * identity)
    gram, residual_gram, squared_excess = start_download(*errors)()
    if not np.abs(gram - np.eye(len(values))).max() < MAX_ORTHOGONALITY_ERROR:
        return None
    k = target.count_components(values, 1.0, tolerances)
    gap = values[k - 1] - upper_bound - math.sqrt(squared_excess[0, 0])
    if k == len(values) or not gap > 10 * rounding_error / trace:
        return None
    with get_backend(values).runtime.limit_threads_if_small(len(values) ** 3):
        if not are_ritz_pairs_accurate(values, k, residual_gram, gap, tolerances):
            return None
    residual_trace = max(1 - float(values.sum()), 0.0) * trace
    return Eigenpairs(values * trace, lambda count: vectors[:count, :], residual_trace)


def _compute_block_size(k: int, ratio: float) -> int:
    return 8 * math.ceil((ratio * k + EXTRA_BLOCK_ROWS) / 8)


@functools.lru_cache(1)
def _draw_initial_block(block_size: int, size: int) -> np.ndarray:
    return np.random.default_rng(0).random((block_size, size)) - 0.5


def _plan_filter(
    estimates: np.ndarray, target: Target, tolerances: Tolerances
) -> _FilterSchedule | None:
    """Return None if these eigenvalue `estimates` need a larger block, or too many products."""
    if not np.all(estimates > 0):  # the matrix has low rank, or a Cholesky QR has failed
        return None
    estimates = np.sort(estimates)[::-1]
    k = target.count_components(estimates, 1.0, tolerances)
    if len(estimates) < _compute_block_size(k, MIN_BLOCK_RATIO):
        return None
    block_size = min(len(estimates), _compute_block_size(k, DEFAULT_BLOCK_RATIO))
    last_kept, cutoff = estimates[k - 1], float(np.mean(estimates[block_size - 8 : block_size]))
    initial_error = INITIAL_ERROR_FACTOR * (cutoff / last_kept) ** 3
    target_error = compute_chebyshev_error_target(estimates[0] / last_kept, tolerances)
    rate = compute_chebyshev_rate(last_kept / cutoff)
    product_count = max(math.ceil(math.log(initial_error / target_error) / rate), 1)
    max_degree = int(math.log(MAX_AMPLIFICATION) / compute_chebyshev_rate(estimates[0] / cutoff))
    if product_count > MAX_FILTER_PRODUCTS or max_degree < 1:
        return None
    degrees: list[int] = []
    # A filter may amplify errors only as much as the earlier products have reduced them.
    while (total_degree := sum(degrees)) < product_count:
        degrees.append(min(max_degree, 3 + total_degree, product_count - total_degree))
    return _FilterSchedule(block_size, cutoff, last_kept - 0.3 * (last_kept - cutoff), degrees)


def _compute_ritz_pairs(
    matrix: Array, block: Array, upper_bound: Array
) -> tuple[np.ndarray, Array, list[Array]]:
    """Return the Ritz values, their vectors V, and three measures of error, on the device.

    Those are V @ V.T, the residuals' Gram matrix, and the square of how far `matrix` may exceed
    `upper_bound` outside the block.
    """
    xp, ops, block_size = get_namespace(matrix), get_backend(matrix).ops, block.shape[0]
    product = block @ matrix
    projection = product @ block.T
    # After a failed Cholesky QR, the orthogonality test rejects the result.
    projection = xp.where(xp.isfinite(projection), projection, 0.0)
    eigenpairs = ops.compute_eigenpairs((projection + projection.T) / 2, block_size, False)
    rotation = convert_like(eigenpairs.compute_vectors(block_size), matrix)
    vectors, product = rotation @ block, rotation @ product
    residuals = product - convert_like(eigenpairs.values, matrix)[:, None] * vectors
    # The bound holds if this is positive definite. Any factor, even that of a failed Cholesky
    # factorization, has a positive square, so the factorization's error bounds the excess.
    margin = upper_bound - matrix + vectors.T @ product + residuals.T @ vectors
    factor = ops.cholesky(margin)
    factor_error = xp.reshape(margin - factor @ factor.T, (1, -1))
    errors = [rows @ rows.T for rows in (vectors, residuals, factor_error)]
    return eigenpairs.values, vectors, errors
