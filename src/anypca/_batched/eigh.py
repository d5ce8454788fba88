"""Eigenpairs of a block of problems, with only those calls that a GPU runs for all at once.

cuSOLVER's batched SVD stops at size 32, and it has no batched QR. So a steep spectrum is resolved
in levels: the data is rotated to the computed eigenvectors, and the part with little variance is
decomposed again on its own, free of the rounding error of the large eigenvalues.
"""

import numpy as np

from anypca._accuracy import EIGENSOLVER_ERROR, Tolerances, is_eigenvalue_resolved
from anypca._backends.arrays import (
    Array,
    convert_like,
    get_array_device,
    get_namespace,
    rsqrt_or_zero,
)
from anypca._backends.cpu.eigh import (
    compute_batched_leading_eigenpairs,
    compute_jacobi_eigenpairs,
    is_batched_lapack_applicable,
    is_jacobi_applicable,
)
from anypca._linalg.cholesky_qr import orthonormalize_rows
from anypca._options import Target
from anypca._stats.spectrum import Spectrum

# A level resolves the eigenvalues over this fraction of its largest, to 2e-10 of themselves.
CONVERGED_RATIO = 1e-5
# So the third level's error is 2e-25 of the largest eigenvalue, well under every floor.
MAX_LEVELS = 3
# Under this fraction of the largest eigenvalue, a tenth of the lowest floor, a direction is noise.
NULL_RATIO = 1e-23
# The eigensolver may use one part in this many of a tolerance. The rest is for the product.
EIGENSOLVER_SAFETY_FACTOR = 5
# For directions with no variance. Data is unlikely to have been drawn with this seed.
NULL_SPACE_SEED = 0x5EED_0F_D1_4EC7


def compute_stack_spectrum(
    data: Array,
    covariance: Array | None,
    total_variance: Array,
    target: Target,
    tolerances: Tolerances,
) -> Spectrum:
    """Return every eigenvalue, the target's counts, and components up to the largest count.

    `data` is the standardized rows, `(problems, n, d)`. If their `covariance` is None, the Gram
    matrix is decomposed instead.
    """
    xp, divisor = get_namespace(data), data.shape[1] - 1
    uses_gram = covariance is None
    factor = xp.matrix_transpose(data) if uses_gram else data
    matrix = (data @ factor) / divisor if covariance is None else covariance
    ratios, vectors = _compute_trace_normalized_eigh(matrix, total_variance, target.n_components)
    values = xp.where(ratios > 0, ratios, 0.0) * total_variance[:, None]
    counts = target.count_components_batched(values, total_variance, tolerances)
    indices = xp.arange(values.shape[1], device=get_array_device(values))

    # Float32's floors exceed the eigensolver's error. A Gram matrix's vectors still need levels.
    floor_ratio = NULL_RATIO if uses_gram else tolerances.leading_floor
    level_count = MAX_LEVELS if floor_ratio < EIGENSOLVER_ERROR else 1
    level_largest, is_converged = values[:, :1], xp.zeros_like(values, dtype=xp.bool)
    for _ in range(1, level_count):
        error = EIGENSOLVER_SAFETY_FACTOR * EIGENSOLVER_ERROR * level_largest
        is_resolved = is_eigenvalue_resolved(values, error, floor_ratio * values[:, :1], tolerances)
        if not xp.any(~is_resolved & (indices < counts[:, None])):
            break
        if vectors.shape[1] < values.shape[1]:
            vectors = _compute_trace_normalized_eigh(matrix, total_variance)[1]
        is_converged = is_converged | (values > CONVERGED_RATIO * level_largest)
        values, vectors = _refine_eigenpairs(factor, divisor, values, vectors, is_converged)
        level_largest = xp.max(xp.where(is_converged, 0.0, values), axis=1, keepdims=True)
        counts = target.count_components_batched(values, total_variance, tolerances)

    k = target.n_components or int(xp.max(counts))
    components = vectors[:, :k, :]
    if uses_gram:
        has_variance = (values > NULL_RATIO * values[:, :1]) & (indices < counts[:, None])
        components = _orthonormalize_directions(components @ data, has_variance[:, :k])
    return Spectrum(components, values, total_variance, 0.0, counts)


def _compute_trace_normalized_eigh(
    matrices: Array, traces: Array, k: int | None = None
) -> tuple[Array, Array]:
    """Return the descending eigenvalues of `matrices / traces`, and `k` or more row vectors."""
    xp = get_namespace(matrices)
    matrices = matrices / xp.where(traces > 0, traces, 1.0)[:, None, None]
    if is_jacobi_applicable(matrices):
        return compute_jacobi_eigenpairs(matrices)
    if k and is_batched_lapack_applicable(matrices, matrices.shape[1], k):
        return compute_batched_leading_eigenpairs(matrices, k)
    values, vectors = xp.linalg.eigh(-matrices)
    return -values, xp.matrix_transpose(vectors)


def _refine_eigenpairs(
    factor: Array, divisor: int, values: Array, vectors: Array, is_converged: Array
) -> tuple[Array, Array]:
    """Recompute the eigenpairs of `factor.T @ factor / divisor` that have not converged."""
    xp, size, device = get_namespace(values), values.shape[1], get_array_device(values)
    projected = factor @ xp.matrix_transpose(xp.where(is_converged[..., None], 0.0, vectors))
    product = xp.matrix_transpose(projected) @ projected
    trace = xp.sum(xp.linalg.diagonal(product), axis=1)
    product = product / xp.where(trace > 0, trace, 1.0)[:, None, None]
    # A descending diagonal, above all other eigenvalues, keeps each converged vector at its index.
    descending = 3 - xp.arange(size, dtype=xp.float64, device=device) / size
    identity = xp.eye(size, dtype=xp.float64, device=device)
    product = product + xp.where(is_converged, descending, 0.0)[..., None] * identity
    ratios, rotation = _compute_trace_normalized_eigh(product, xp.ones_like(trace))
    refined = xp.where(ratios > 0, ratios, 0.0) * (trace / divisor)[:, None]
    # Rounding must not make a refined eigenvalue exceed an equal one that has converged.
    upper_bound = xp.min(xp.where(is_converged, values, values[:, :1]), axis=1, keepdims=True)
    return xp.where(is_converged, values, xp.minimum(refined, upper_bound)), rotation @ vectors


def _orthonormalize_directions(directions: Array, has_variance: Array) -> Array:
    """Orthonormalize rows in order, after replacing those with no variance by fixed random ones."""
    xp = get_namespace(directions)
    directions = directions * rsqrt_or_zero(xp.vecdot(directions, directions))[..., None]
    if xp.all(has_variance):  # they are nearly orthogonal already
        return orthonormalize_rows(directions)
    random = np.random.default_rng(NULL_SPACE_SEED).standard_normal(tuple(directions.shape[1:]))
    random = convert_like(np.linalg.qr(random.T)[0].T, directions)
    directions = xp.where(has_variance[..., None], directions, random)
    return orthonormalize_rows(orthonormalize_rows(directions))
