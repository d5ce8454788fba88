"""Sparse products by cuSPARSE, with checked results and a fallback to dense blocks."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from anypca._backends import csr, get_backend
from anypca._backends.arrays import (
    Array,
    astype,
    convert_like,
    get_dtype_name,
    get_namespace,
    iter_slices,
)
from anypca._backends.csr import SparseBlocks, SparseOperations
from anypca._backends.self_test import FastPath

# A sparse-sparse product holds all of its intermediate products at once. cuSPARSE is reported to
# fail at 1e9 of them, and to return zeros at 3e9.
MAX_INTERMEDIATE_PRODUCTS = 1 << 25
# Elements in each dense block of the fallback.
DENSE_BLOCK_ELEMENTS = 1 << 25
# Float64 sums of up to 1e9 terms of one sign agree to this tolerance, in any order.
SUM_RTOL = 1e-9


def make_sparse_operations(
    make_matrix: Callable[[tuple[Array, Array, Array], tuple[int, int]], Any],
    transpose: Callable[[Any], Any],
    to_dense: Callable[[Any], Array],
) -> SparseOperations:
    """Return the operations for a library's CUDA CSR type, given these three of its functions."""

    def compute_scatter(X: SparseBlocks) -> Array:
        product_counts = np.diff(X.host_indptr).astype(float) ** 2
        block_indices = np.cumsum(product_counts) // MAX_INTERMEDIATE_PRODUCTS
        boundaries = [0, *(np.flatnonzero(np.diff(block_indices)) + 1).tolist(), X.shape[0]]
        blocks = (X.slice_rows(slice(*bounds)) for bounds in itertools.pairwise(boundaries))
        return sum(to_dense(block.transposed @ block.matrix) for block in blocks)

    return SparseOperations(
        make_matrix,
        transpose,
        _densify_rows,
        _make_fast_path(csr.multiply_csr, _multiply_densely),
        _make_fast_path(csr.multiply_csr_transposed, _multiply_transposed_densely),
        _make_fast_path(csr.sum_csr_column_squares, _sum_squares_densely, _are_squares_consistent),
        _make_fast_path(compute_scatter, _compute_scatter_densely, _is_scatter_consistent),
    )


def _make_fast_path(
    fast: Callable[..., Array],
    reference: Callable[..., Array],
    postcondition: Callable[..., bool] = lambda *_: True,
) -> FastPath:
    return FastPath(
        "cuSPARSE", fast, reference, _get_csr_dtypes, _make_test_arguments, postcondition
    )


def _densify_rows(X: SparseBlocks) -> Array:
    # The library's own conversion would copy the entries, and search for duplicates again.
    xp, device = get_namespace(X.values), X.values.device
    dense = xp.zeros(X.shape, dtype=X.dtype, device=device)
    row_indices = X.expand_rows_to_entries(xp.arange(X.shape[0], device=device))
    dense[row_indices, astype(X.indices, "int64")] = X.values
    return dense


def _iter_dense_blocks(X: SparseBlocks) -> Iterator[tuple[slice, Array]]:
    for rows in iter_slices(0, X.shape[0], max(DENSE_BLOCK_ELEMENTS // X.shape[1], 1)):
        yield rows, _densify_rows(X.slice_rows(rows))


def _multiply_densely(X: SparseBlocks, matrix: Array) -> Array:
    matmul = get_backend(matrix).ops.matmul
    products = [matmul(block, matrix) for _, block in _iter_dense_blocks(X)]
    return get_namespace(matrix).concat(products)


def _multiply_transposed_densely(X: SparseBlocks, matrix: Array) -> Array:
    matmul = get_backend(matrix).ops.matmul
    return sum(matmul(block.T, matrix[rows, :]) for rows, block in _iter_dense_blocks(X))


def _sum_squares_densely(X: SparseBlocks) -> Array:
    xp = get_namespace(X.values)
    return sum(xp.sum(block * block, axis=0) for _, block in _iter_dense_blocks(X))


def _compute_scatter_densely(X: SparseBlocks) -> Array:
    return sum(block.T @ block for _, block in _iter_dense_blocks(X))


def _get_csr_dtypes(X: SparseBlocks, *operands: Array) -> Hashable:
    return X.dtype, X.indices.dtype, X.indptr.dtype


def _make_test_arguments(X: SparseBlocks, *operands: Array) -> tuple[Any, ...]:
    """Return a matrix with empty rows. It is square, so one operand also fits its transpose."""

    def convert_to_dtype_of(values: np.ndarray, template: Array) -> Array:
        return convert_like(values, X.work_template, get_dtype_name(template.dtype))

    rng, size = np.random.default_rng(0), 67
    rows, columns = np.nonzero(rng.random((size, size)) < np.linspace(0, 0.5, size)[:, None])
    values = convert_to_dtype_of(rng.normal(size=len(rows)), X.values)
    indices = convert_to_dtype_of(columns, X.indices)
    indptr = convert_to_dtype_of(np.searchsorted(rows, np.arange(size + 1)), X.indptr)
    operand = convert_to_dtype_of(rng.normal(size=(size, 5)), X.values)
    return X.with_csr_arrays(values, indices, indptr, size), *[operand] * len(operands)


def _are_squares_consistent(column_squares: Array, X: SparseBlocks) -> bool:
    xp = get_namespace(column_squares)
    total = xp.sum(X.values**2)
    return not xp.abs(xp.sum(column_squares) - total) > SUM_RTOL * total


def _is_scatter_consistent(scatter: Array, X: SparseBlocks) -> bool:
    """Return whether its diagonal and its product with one vector equal those of X.T @ X."""
    xp, squares = get_namespace(scatter), X.sum_column_squares()
    norms = xp.sqrt(squares)[:, None]
    vector = 1 / xp.where(norms > 0, norms, 1.0)
    product_error = xp.abs(scatter @ vector - X.transposed_matmul(X.matmul(vector)))
    diagonal_error = xp.abs(xp.linalg.diagonal(scatter) - squares)
    return bool(
        xp.all(product_error <= SUM_RTOL * X.shape[1] * norms)
        & xp.all(diagonal_error <= SUM_RTOL * squares)
    )
