"""Sparse matrices of any library, as the three arrays of the CSR format."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from anypca._backends.arrays import (
    Array,
    FloatDtype,
    LazyBlocks,
    astype,
    cached_property,
    convert_like,
    get_array_device,
    get_namespace,
    to_numpy,
)


def multiply_csr(X: "SparseBlocks", matrix: Array) -> Array:
    return X.matrix @ matrix


def multiply_csr_transposed(X: "SparseBlocks", matrix: Array) -> Array:
    return X.transposed @ matrix


def sum_csr_column_squares(X: "SparseBlocks") -> Array:
    ones = convert_like(np.ones((X.shape[0], 1)), X.work_template)
    return (X.with_values(X.values**2).transposed @ ones)[:, 0]


def _convert_csr_to_dense(X: "SparseBlocks") -> Array:
    return X.matrix.toarray()


def _compute_csr_scatter(X: "SparseBlocks") -> Array:
    return (X.transposed @ X.matrix).toarray()


class SparseOperations(NamedTuple):
    """One library's implementation of `SparseBlocks`. The defaults are SciPy's."""

    make_matrix: Callable[[tuple[Array, Array, Array], tuple[int, int]], Any]
    transpose: Callable[[Any], Any] = lambda matrix: matrix.T
    to_dense: Callable[["SparseBlocks"], Array] = _convert_csr_to_dense
    matmul: Callable[["SparseBlocks", Array], Array] = multiply_csr
    transposed_matmul: Callable[["SparseBlocks", Array], Array] = multiply_csr_transposed
    sum_column_squares: Callable[["SparseBlocks"], Array] = sum_csr_column_squares
    compute_scatter: Callable[["SparseBlocks"], Array] = _compute_csr_scatter


class SparseBlocks(LazyBlocks):
    """A CSR matrix. Indexing returns dense blocks, and the methods are the sparse fast paths."""

    is_chunked = True

    def __init__(
        self,
        arrays: tuple[Array, Array, Array],
        shape: tuple[int, int],
        operations: SparseOperations,
        result_template: Array,
    ) -> None:
        self.values, self.indices, self.indptr = arrays
        self.shape, self.ndim, self.dtype = shape, 2, self.values.dtype
        self.operations = operations
        self.work_template, self.result_template = self.values[:0], result_template

    def __getitem__(self, index: tuple[slice, Any]) -> Array:
        rows, columns = index
        block = self.slice_rows(rows)
        if isinstance(columns, slice) and columns != slice(None):
            mask = np.zeros(self.shape[1], bool)
            mask[columns] = True
            block = block.select_columns(convert_like(mask, self.work_template, "bool"))
        return self.operations.to_dense(block)

    def matmul(self, matrix: Array) -> Array:
        return self.operations.matmul(self, matrix)

    def transposed_matmul(self, matrix: Array) -> Array:
        return self.operations.transposed_matmul(self, matrix)

    def sum_column_squares(self) -> Array:
        """The values must be float64."""
        return self.operations.sum_column_squares(self)

    def compute_scatter(self) -> Array:
        """Return the dense `X.T @ X`. The values must be float64."""
        return self.operations.compute_scatter(self)

    @cached_property
    def matrix(self) -> Any:
        """The library's own CSR matrix."""
        return self.operations.make_matrix((self.values, self.indices, self.indptr), self.shape)

    @cached_property
    def transposed(self) -> Any:
        return self.operations.transpose(self.matrix)

    @cached_property
    def host_indptr(self) -> np.ndarray:
        """A host copy, so that slicing rows does not synchronize with a device."""
        return to_numpy(self.indptr)

    @property
    def density(self) -> float:
        return int(self.host_indptr[-1]) / max(self.shape[0] * self.shape[1], 1)

    def slice_rows(self, rows: slice) -> "SparseBlocks":
        start, stop, _ = rows.indices(self.shape[0])
        if stop - start == self.shape[0]:
            return self
        entries = slice(int(self.host_indptr[start]), int(self.host_indptr[stop]))
        values, indices = self.values[entries], self.indices[entries]
        indptr = self.indptr[start : stop + 1] - entries.start
        return self.with_csr_arrays(values, indices, indptr, self.shape[1])

    def select_columns(self, mask: Array) -> "SparseBlocks":
        xp, is_selected = get_namespace(mask), mask[self.indices]
        new_indices = xp.astype(xp.cumulative_sum(astype(mask, "int64")) - 1, self.indices.dtype)
        entry_offsets = xp.cumulative_sum(astype(is_selected, "int64"), include_initial=True)
        indptr = xp.astype(entry_offsets[self.indptr], self.indptr.dtype)
        values, indices = self.values[is_selected], new_indices[self.indices[is_selected]]
        return self.with_csr_arrays(values, indices, indptr, int(xp.count_nonzero(mask)))

    def subtract_shift(self, shift: Array) -> "SparseBlocks":
        """Return `X - shift` in float64. Columns with a nonzero shift are stored densely."""
        xp, X = get_namespace(shift), self.astype("float64")
        n, d = self.shape
        shifted_columns = xp.nonzero(shift)[0]
        if not shifted_columns.shape[0]:
            return X
        values = X.values - shift[X.indices]
        if int(xp.count_nonzero((shift != 0)[X.indices])) == n * shifted_columns.shape[0]:
            return X.with_values(values)
        # Append `-shift` for every row, sort by row-major position, and drop the later duplicates.
        row_starts = xp.arange(n + 1, device=get_array_device(shift)) * d
        stored_positions = X.expand_rows_to_entries(row_starts) + X.indices
        dense_positions = row_starts[:n, None] + shifted_columns
        fill_values = xp.broadcast_to(-shift[shifted_columns], dense_positions.shape)
        positions = xp.concat([stored_positions, xp.reshape(dense_positions, (-1,))])
        values = xp.concat([values, xp.reshape(fill_values, (-1,))])
        order = xp.argsort(positions, stable=True)
        is_first = xp.concat([row_starts[:1] == 0, positions[order[1:]] != positions[order[:-1]]])
        positions, values = positions[order[is_first]], values[order[is_first]]
        indices = xp.astype(positions % d, X.indices.dtype)
        indptr = xp.astype(xp.searchsorted(positions, row_starts), X.indices.dtype)
        return X.with_csr_arrays(values, indices, indptr, d)

    def astype(self, dtype: FloatDtype) -> "SparseBlocks":
        return self.with_values(astype(self.values, dtype))

    def expand_rows_to_entries(self, row_values: Array) -> Array:
        """Return, for each stored entry, the element of `row_values` for its row."""
        xp = get_namespace(row_values)
        entries = xp.arange(int(self.host_indptr[-1]), device=get_array_device(row_values))
        return row_values[xp.searchsorted(astype(self.indptr, "int64"), entries, side="right") - 1]

    @staticmethod
    def concatenate_rows(blocks: "list[SparseBlocks]") -> "SparseBlocks":
        first, xp = blocks[0], get_namespace(blocks[0].values)
        values = xp.concat([block.values for block in blocks])
        indices = xp.concat([xp.astype(block.indices, first.indices.dtype) for block in blocks])
        row_lengths = np.concatenate([[0], *(np.diff(block.host_indptr) for block in blocks)])
        indptr = xp.astype(convert_like(np.cumsum(row_lengths), values, "int64"), indices.dtype)
        return first.with_csr_arrays(values, indices, indptr, first.shape[1])

    def with_values(self, values: Array) -> "SparseBlocks":
        return self.with_csr_arrays(values, self.indices, self.indptr, self.shape[1])

    def with_csr_arrays(
        self, values: Array, indices: Array, indptr: Array, column_count: int
    ) -> "SparseBlocks":
        shape = (indptr.shape[0] - 1, column_count)
        return SparseBlocks((values, indices, indptr), shape, self.operations, self.result_template)


class SparseProduct(LazyBlocks):
    """Float64 blocks of `[Y @ matrix, Y**2 @ square_weights]`, where Y is `X - shift`."""

    def __init__(
        self, X: SparseBlocks, shift: Array | None, matrix: Array, square_weights: Array | None
    ) -> None:
        self.shape = (X.shape[0], matrix.shape[1] + (square_weights is not None))
        self.ndim, self.dtype = 2, matrix.dtype
        self.work_template, self.result_template = X.work_template, X.result_template
        self._X, self._shift, self._matrix, self._square_weights = X, shift, matrix, square_weights

    def __getitem__(self, index: tuple[slice, Any]) -> Array:
        rows = self._X.slice_rows(index[0]).astype("float64")
        if self._shift is not None:
            rows = rows.subtract_shift(self._shift)
        product = rows.matmul(self._matrix)
        if self._square_weights is None:
            return product
        squares = rows.with_values(rows.values**2).matmul(self._square_weights)
        return get_namespace(product).concat([product, squares], axis=1)
