"""The centered, scaled and weighted rows as an implicit matrix, for every solver."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Self

from anypca._backends.arrays import Array, FloatDtype, LazyBlocks, astype, convert_like
from anypca._backends.base import BlockSchedule
from anypca._backends.blocks import (
    compute_cross_product,
    run_blocks,
    schedule_square_product,
    schedule_thin_product,
    sum_blocks,
)
from anypca._blockwise.reader import BlockReader
from anypca._blockwise.transform import can_use_projection_kernel, make_fused_projection
from anypca._stats.moments import Standardization

# A mean's remainder below this many standard deviations is under the dtype's own rounding error.
NEGLIGIBLE_REMAINDER: dict[FloatDtype, float] = {"float32": 2e-7, "float64": 4e-16}


class DataMatrix(ABC):
    """A matrix A, which is never formed, for which A.T @ A is the covariance.

    Each method is one pass over the data, takes `vectors` as rows, and returns float64.
    """

    @property
    @abstractmethod
    def T(self) -> "DataMatrix":
        """The transpose, whose covariance is this matrix's Gram matrix."""

    @abstractmethod
    def compute_covariance(self) -> Array:
        """Return A.T @ A."""

    @abstractmethod
    def multiply_covariance(self, vectors: Array) -> Array:
        """Return vectors @ A.T @ A."""

    @abstractmethod
    def compute_variances(self, vectors: Array) -> Array:
        """Return the sum of squares of A @ v for each row v of `vectors`."""

    @abstractmethod
    def project(self, vectors: Array) -> Array:
        """Return a positive multiple of A @ vectors.T."""

    @abstractmethod
    def compute_r_factor(self) -> Array:
        """Return the R of A = QR, which has A's singular values."""


class StandardizedMatrix(DataMatrix):
    """(X - mean) * multiplier * sqrt(weights / divisor), computed in `dtype` a block at a time."""

    def __init__(
        self,
        reader: BlockReader,
        standardization: Standardization,
        divisor: float,
        dtype: FloatDtype,
    ) -> None:
        if reader.offset is not None:
            standardization = standardization.subtract_offset(reader.offset)
        self._reader = reader
        self._backend = reader.backend
        self._standardization = standardization
        self._dtype = dtype
        self._shape = reader.n, reader.d
        self._is_transposed = False
        # Turns sums of squares into variances. The reader's weights have a mean of 1.
        self._normalization = reader.counts.weight_sum / divisor / reader.n

        shift, remainder = standardization.split_mean(dtype)
        is_negligible = remainder**2 <= NEGLIGIBLE_REMAINDER[dtype] ** 2 * standardization.variance
        multiplier = standardization.multiplier
        self._shift = self._to_operand(shift)
        self._remainder = None if is_negligible.all() else self._to_operand(remainder)
        self._multiplier = None if multiplier is None else self._to_operand(multiplier)

    @property
    def T(self) -> Self:
        transpose = copy.copy(self)
        transpose._shape = self._shape[::-1]
        transpose._is_transposed = not self._is_transposed
        return transpose

    def compute_covariance(self) -> Array:
        def compute_terms(rows: slice) -> list[Array]:
            block = self._read_block(rows)
            return [compute_cross_product(self._backend, block, block)]

        schedule = schedule_square_product(self._backend, *self._shape, self._dtype)
        (product,) = sum_blocks(self._backend, compute_terms, schedule)
        product *= self._normalization
        return product

    def multiply_covariance(self, vectors: Array) -> Array:
        backend, operand = self._backend, self._to_operand(vectors.T)

        def compute_terms(rows: slice) -> list[Array]:
            block = self._read_block(rows)
            return [compute_cross_product(backend, backend.ops.matmul(block, operand), block)]

        (product,) = sum_blocks(backend, compute_terms, self._schedule_pass(2 * vectors.shape[0]))
        return product * self._normalization

    def compute_variances(self, vectors: Array) -> Array:
        if self._can_use_kernel():
            return self._sum_squares_by_kernel(vectors) * self._normalization
        operand = self._to_operand(vectors.T)

        def compute_terms(rows: slice) -> list[Array]:
            return [self._reader.xp.sum(self._project_block(rows, operand) ** 2, axis=0)]

        (squares,) = sum_blocks(self._backend, compute_terms, self._schedule_pass(vectors.shape[0]))
        return squares * self._normalization

    def project(self, vectors: Array) -> Array:
        operand, schedule = self._to_operand(vectors.T), self._schedule_pass(vectors.shape[0])
        blocks = self._reader.map_blocks(lambda rows: self._project_block(rows, operand), schedule)
        return self._reader.xp.concat(blocks)

    def compute_r_factor(self) -> Array:
        schedule = schedule_square_product(self._backend, *self._shape, self._dtype)
        factors = run_blocks(
            self._backend,
            lambda slices: self._compute_stacked_r_factor(map(self._read_block, slices)),
            schedule,
        )
        r_factor = factors[0] if len(factors) == 1 else self._compute_stacked_r_factor(factors)
        return r_factor * math.sqrt(self._normalization)

    def _compute_stacked_r_factor(self, blocks: Iterable[Array]) -> Array:
        """Return the R factor of the stacked `blocks`, holding one of them at a time."""
        r_factor = None
        for block in blocks:
            stacked = block if r_factor is None else self._reader.xp.concat([r_factor, block])
            r_factor = self._backend.ops.compute_qr_factor(stacked)
        return r_factor

    def _can_use_kernel(self) -> bool:
        reader = self._reader
        return (
            self._dtype == "float32"
            and not self._is_transposed
            and reader.weights is None
            and not isinstance(reader.data, LazyBlocks)
            and can_use_projection_kernel(reader.data, reader.template)
        )

    def _sum_squares_by_kernel(self, vectors: Array) -> Array:
        """Return the scores' sums of squares from the projection kernel, storing no scores."""
        reader, multiplier = self._reader, self._standardization.multiplier
        matrix = convert_like(vectors, reader.template).T
        if multiplier is not None:
            matrix = matrix * convert_like(multiplier, reader.template)[:, None]
        projection = make_fused_projection(self._standardization, matrix, reader.template)

        def compute_terms(rows: slice) -> list[Array]:
            _, squares = projection.apply_and_sum_squares(reader.data[rows, :], width=0)
            return [squares]

        schedule = self._schedule_pass(vectors.shape[0])
        if self._backend.runtime.synchronize:  # on a GPU, one launch takes every row
            schedule = schedule._replace(block_rows=reader.n)
        return sum_blocks(self._backend, compute_terms, schedule)[0]

    def _schedule_pass(self, vector_count: int) -> BlockSchedule:
        return schedule_thin_product(self._backend, *self._shape, vector_count, self._dtype)

    def _to_operand(self, array: Array) -> Array:
        return convert_like(array, self._reader.template, self._dtype)

    def _project_block(self, rows: slice, operand: Array) -> Array:
        return astype(self._backend.ops.matmul(self._read_block(rows), operand), "float64")

    def _read_block(self, rows: slice) -> Array:
        """Return `rows` of this matrix, without the normalization."""
        reader = self._reader
        samples, features = (slice(None), rows) if self._is_transposed else (rows, slice(None))
        block = astype(reader.data[samples, features], self._dtype) - self._shift[features]
        if self._remainder is not None:
            block -= self._remainder[features]
        if self._multiplier is not None:
            block *= self._multiplier[features]
        if reader.weights is not None:
            block = reader.apply_weights(block, reader.get_sqrt_weight_column(samples, self._dtype))
        return block.T if self._is_transposed else block
