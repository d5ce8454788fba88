"""Cholesky QR: Gram-Schmidt orthonormalization, computed from the rows' Gram matrix."""

import numpy as np

from anypca._backends import get_backend
from anypca._backends.arrays import Array, get_namespace


def orthonormalize_rows(rows: Array, gram: Array | None = None) -> Array:
    """Return unit rows, each orthogonal to those before it. `rows` has shape (..., k, d).

    `gram` defaults to `rows @ rows.mT`. The result is meaningless for linearly dependent rows. For
    a single matrix, no call synchronizes with a GPU.
    """
    xp, ops = get_namespace(rows), get_backend(rows).ops
    factor = ops.cholesky(rows @ xp.matrix_transpose(rows) if gram is None else gram)
    # `solve_lower` takes a single matrix.
    return ops.solve_lower(factor, rows) if rows.ndim == 2 else xp.linalg.inv(factor) @ rows


def compute_orthonormalizer(gram: np.ndarray) -> np.ndarray | None:
    """Return the W that makes `W @ rows` orthonormal, or None if their `gram` is singular."""
    orthonormalizer: np.ndarray = orthonormalize_rows(np.eye(len(gram)), gram)
    return orthonormalizer if np.isfinite(orthonormalizer).all() else None
