"""Moments and products of sparse rows. The mean is subtracted from products, not from the data."""

from collections.abc import Callable

import numpy as np

from anypca._backends.arrays import Array, FloatDtype, astype, convert_like, to_numpy
from anypca._backends.base import BlockSchedule, RoundingErrorBound
from anypca._backends.blocks import MAX_SUM_ROWS, compute_cross_product, sum_blocks
from anypca._backends.csr import SparseBlocks
from anypca._blockwise.matrix import StandardizedMatrix
from anypca._blockwise.moments import compute_dense_moments
from anypca._blockwise.reader import BlockReader
from anypca._stats.moments import (
    MAX_IMPLICIT_CENTERING_RATIO,
    UNDERFLOW_THRESHOLD,
    MomentStatistics,
    Standardization,
)

# The dense multiply-adds that take as long as one with one sparse operand, and one with two.
SPARSE_DENSE_PRODUCT_COST = 30
SPARSE_SPARSE_PRODUCT_COST = 700
# A float32 sum of this many equal terms has a relative error of at most 2e-5.
MAX_FLOAT32_SUM_LENGTH = 1024
# The length of a running sum in a sparse product is unbounded.
SPARSE_ROUNDING = RoundingErrorBound(bias=1e-12, min_tail_variance=0.0)


def is_float32_sufficient(reader: BlockReader) -> bool:
    """Return whether every running sum is short, and no column is dense enough for a large mean."""
    if reader.weights is not None:
        return False
    data, xp = reader.data, reader.xp
    ones = reader.get_sqrt_weight_column(slice(None), reader.working_dtype)
    column_counts = data.with_values(xp.ones_like(data.values)).transposed_matmul(ones)
    max_length = max(float(xp.max(column_counts)), np.diff(data.host_indptr).max())
    return bool(max_length <= min(MAX_FLOAT32_SUM_LENGTH, reader.n / 2))


def compute_sparse_moments(reader: BlockReader, full: bool) -> MomentStatistics | None:
    """Return the moments from the stored entries, with the covariance if `full`.

    Returns None if dense blocks would be faster, or are needed for values whose squares are out of
    range.
    """
    xp, n = reader.xp, reader.n
    if full and reader.data.density**2 * SPARSE_SPARSE_PRODUCT_COST > 0.5:
        return None
    entries = _shift_and_weight_entries(reader, None, "float64")
    if not xp.all(xp.isfinite(entries.values)):
        reader.require_finite()

    sqrt_weights = reader.get_sqrt_weight_column(slice(None), "float64")
    magnitudes = entries.with_values(xp.abs(entries.values))
    sums = [
        entries.sum_column_squares(),
        entries.transposed_matmul(sqrt_weights)[:, 0],
        magnitudes.transposed_matmul(xp.ones_like(sqrt_weights))[:, 0],
    ]
    del magnitudes  # as large as the data, and not needed by the product below
    mean_square, mean, mean_magnitude = to_numpy(xp.stack(sums)) / n
    is_nonzero = mean_magnitude > 0
    underflows = is_nonzero & (mean_square < UNDERFLOW_THRESHOLD["float64"])
    if not np.isfinite(mean_square.sum()) or underflows.any():
        return None
    shift = np.zeros_like(mean)
    variance = mean_square - mean**2
    variation = is_nonzero.astype(np.float64)

    has_large_mean = mean**2 > MAX_IMPLICIT_CENTERING_RATIO * variance
    if has_large_mean.any():  # these columns' variances have lost digits to cancellation
        columns = reader.data.select_columns(convert_like(has_large_mean, reader.template, "bool"))
        column_reader = BlockReader(columns, reader.weights)
        exact = compute_dense_moments(column_reader, "float64", full=False, scale=True)
        shift[has_large_mean] = exact.shift
        mean[has_large_mean] = exact.remainder
        variance[has_large_mean] = exact.variance
        variation[has_large_mean] = exact.variation
        entries = _shift_and_weight_entries(reader, shift, "float64") if full else entries
    covariance = None
    if full:
        device_mean = convert_like(mean, reader.template)
        covariance = entries.compute_scatter()
        covariance /= n
        covariance -= device_mean[:, None] * device_mean
    return MomentStatistics(
        reader.counts, shift, mean, variance, variation, covariance, SPARSE_ROUNDING
    )


class SparseStandardizedMatrix(StandardizedMatrix):
    """`project` and `multiply_covariance` read only stored entries. The rest use dense blocks."""

    def __init__(
        self,
        reader: BlockReader,
        standardization: Standardization,
        divisor: float,
        dtype: FloatDtype,
    ) -> None:
        super().__init__(reader, standardization, divisor, dtype)
        multiplier = standardization.multiplier
        if multiplier is None:  # a constant column must contribute exactly zero
            multiplier = astype(standardization.variance > 0, "float64")
        shift, mean = standardization.split_large_mean()
        self._entries = _shift_and_weight_entries(reader, shift, dtype)
        self._sqrt_weights = reader.get_sqrt_weight_column(slice(None), dtype)
        self._mean_column = self._to_operand(mean[:, None])
        self._multiplier_column = self._to_operand(multiplier[:, None])
        self._row_blocks: dict[tuple[int, int], SparseBlocks] = {}

    def project(self, vectors: Array) -> Array:
        operand, schedule = self._to_row_major_operand(vectors), self._schedule_sparse_pass(vectors)
        if self._is_transposed:
            return self._multiply_transposed(lambda rows: operand[rows, :], schedule)
        blocks = self._reader.map_blocks(self._make_block_projector(operand), schedule)
        return astype(self._reader.xp.concat(blocks), "float64")

    def multiply_covariance(self, vectors: Array) -> Array:
        if self._is_transposed:
            return self.T.project(self.project(vectors).T).T * self._normalization
        project_rows = self._make_block_projector(self._to_row_major_operand(vectors))
        product = self._multiply_transposed(project_rows, self._schedule_sparse_pass(vectors))
        return product.T * self._normalization

    def _to_row_major_operand(self, vectors: Array) -> Array:
        """Return vectors.T in the layout and dtype that sparse products need."""
        xp = self._reader.xp
        return xp.reshape(xp.reshape(self._to_operand(vectors).T, (-1,)), vectors.shape[::-1])

    def _make_block_projector(self, operand: Array) -> Callable[[slice], Array]:
        """Return the function that multiplies a slice of the standardized rows by `operand`."""
        operand = operand * self._multiplier_column
        bias = compute_cross_product(self._backend, self._mean_column, operand, MAX_SUM_ROWS)
        bias = astype(bias, self._dtype)

        def project_rows(rows: slice) -> Array:
            scores = self._get_row_block(rows).matmul(operand)
            scores -= bias if self._reader.weights is None else self._sqrt_weights[rows, :] * bias
            return scores

        return project_rows

    def _multiply_transposed(
        self, get_scores: Callable[[slice], Array], schedule: BlockSchedule
    ) -> Array:
        """Return A.T @ S, for the standardized rows A and the S whose rows `get_scores` gives."""

        def compute_terms(rows: slice) -> list[Array]:
            scores, sqrt_weights = get_scores(rows), self._sqrt_weights[rows, :]
            sums = compute_cross_product(self._backend, sqrt_weights, scores, MAX_SUM_ROWS)
            return [self._get_row_block(rows).transposed_matmul(scores), sums]

        product, sums = sum_blocks(self._backend, compute_terms, schedule)
        product -= self._mean_column * sums
        product *= self._multiplier_column
        return product

    def _schedule_sparse_pass(self, vectors: Array) -> BlockSchedule:
        n, d = self._entries.shape
        flops = self._entries.values.shape[0] * vectors.shape[0] * SPARSE_DENSE_PRODUCT_COST
        return BlockSchedule(n, n, flops, scratch_bytes=8 * d * vectors.shape[0])

    def _get_row_block(self, rows: slice) -> SparseBlocks:
        """Return the entries of `rows`, cached so that each pass reuses their native matrices."""
        key = rows.start, rows.stop
        if key not in self._row_blocks:
            self._row_blocks[key] = self._entries.slice_rows(rows)
        return self._row_blocks[key]


def _shift_and_weight_entries(
    reader: BlockReader, shift: Array | None, dtype: FloatDtype
) -> SparseBlocks:
    """Return (X - shift) * sqrt_weights in `dtype`."""
    entries: SparseBlocks = reader.data
    if shift is not None:
        entries = entries.subtract_shift(convert_like(shift, reader.template))
    entries = entries.astype(dtype)
    if reader.sqrt_weights is None:
        return entries
    sqrt_weights = entries.expand_rows_to_entries(astype(reader.sqrt_weights, dtype))
    values = reader.xp.where(sqrt_weights > 0, entries.values * sqrt_weights, 0.0)
    return entries.with_values(values)
