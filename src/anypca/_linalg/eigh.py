"""Full eigendecompositions: of a small matrix on the host, and of a graded covariance."""

import numpy as np

from anypca._backends import get_backend
from anypca._backends.arrays import (
    Array,
    convert_like,
    divide_or_zero,
    get_namespace,
    sqrt_or_zero,
    to_numpy,
)
from anypca._backends.base import Eigenpairs

# A GPU fit decomposes larger matrices on its device, which would otherwise wait for the host.
MAX_HOST_SIZE = 64
# Eigenvalues of the correlation matrix under this fraction of the largest are recomputed after the
# larger ones have been deflated.
DEFLATION_THRESHOLD = 1e-6
# Smaller ones are rounding error in the covariance's entries. The streaming floor is 1e-13.
NULL_THRESHOLD = 3e-14


def compute_eigh(matrix: np.ndarray, template: Array) -> tuple[np.ndarray, np.ndarray]:
    """Return `numpy.linalg.eigh(matrix)`, computed on the GPU of `template` if it has one."""
    if (eigenpairs := _decompose_on_gpu(matrix, template)) is None:
        return np.linalg.eigh(matrix)
    return eigenpairs.values[::-1], to_numpy(eigenpairs.compute_vectors(len(matrix)))[::-1].T


def compute_eigvalsh(matrix: np.ndarray, template: Array) -> np.ndarray:
    """Return `numpy.linalg.eigvalsh(matrix)`, computed on the GPU of `template` if it has one."""
    eigenpairs = _decompose_on_gpu(matrix, template)
    return np.linalg.eigvalsh(matrix) if eigenpairs is None else eigenpairs.values[::-1]


def _decompose_on_gpu(matrix: np.ndarray, template: Array) -> Eigenpairs | None:
    backend = get_backend(template)
    if backend.runtime.synchronize is None or len(matrix) <= MAX_HOST_SIZE:
        return None
    symmetric = convert_like((matrix + matrix.T) / 2, template)
    return backend.ops.compute_eigenpairs(symmetric, len(matrix), False)


def compute_graded_eigenpairs(covariance: Array) -> Eigenpairs:
    """Return all eigenpairs of a covariance whose columns differ widely in scale.

    The error of `eigh`, 1e-16 of the largest eigenvalue, can exceed a small column's variance. But
    each entry of `covariance` is accurate, and so is a square root of its correlation matrix.
    Rescaled, that factor has the singular values of the data, which an SVD does not square.
    """
    xp = get_namespace(covariance)
    std = sqrt_or_zero(xp.linalg.diagonal(covariance))
    inverse_std = divide_or_zero(1.0, std)
    correlation = covariance * inverse_std * inverse_std[:, None]

    values, vectors = xp.linalg.eigh(correlation)
    small_count = int(xp.count_nonzero(values <= DEFLATION_THRESHOLD * values[-1]))
    factor = (vectors[:, small_count:] * sqrt_or_zero(values[small_count:])).T
    null_count = 0
    if small_count:
        basis = vectors[:, :small_count]
        values, rotation = xp.linalg.eigh(basis.T @ (correlation - factor.T @ factor) @ basis)
        directions = (basis @ rotation).T
        null_count = int(xp.count_nonzero(values <= NULL_THRESHOLD))
        small_rows = directions[null_count:, :] * sqrt_or_zero(values[null_count:, None])
        factor = xp.concat([factor, small_rows])

    _, singular_values, components = xp.linalg.svd(factor * std, full_matrices=True)
    if null_count:  # order the null space by the variance that rounding could hide in it
        rank = factor.shape[0]
        null_space = components[rank:, :]
        rotation = xp.linalg.svd(directions[:null_count, :] * std @ null_space.T)[2]
        components = xp.concat([components[:rank, :], rotation @ null_space])
    variances = np.pad(to_numpy(singular_values) ** 2, (0, null_count))
    return Eigenpairs(variances, lambda count: components[:count, :], has_relative_accuracy=True)
