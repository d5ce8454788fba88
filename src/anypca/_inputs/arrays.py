"""The sources for dense and sparse arrays in this process, which are read in blocks of rows."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self, TypeVar

import numpy as np

from anypca._backends import enter_compute_context, get_compute_view, get_float64_capable_view
from anypca._backends.arrays import (
    Array,
    ComputeDtype,
    FloatDtype,
    LazyBlocks,
    astype,
    cached_property,
    convert_like,
    get_result_template,
    get_work_template,
    has_wide_integers,
)
from anypca._backends.csr import SparseProduct
from anypca._backends.cuda.transfer import DeviceTransfer, select_transfer
from anypca._blockwise import integers, moments, sparse
from anypca._blockwise.files import require_unmasked
from anypca._blockwise.matrix import DataMatrix, StandardizedMatrix
from anypca._blockwise.reader import BlockReader
from anypca._blockwise.transform import RowMapper
from anypca._blockwise.views import (
    FilledBlocks,
    MaskedBlocks,
    convert_foreign_masked_array,
    convert_masked_to_nan,
)
from anypca._inputs.frames.names import Names
from anypca._inputs.source import (
    DEFAULT_INPUT_OPTIONS,
    InputOptions,
    MissingValueSource,
    ProductCosts,
    RowMap,
    RowSource,
)
from anypca._inputs.validation import (
    check_width,
    get_result_dtype,
    resolve_working_dtype,
    validate_out_array,
)
from anypca._stats.moments import MomentStatistics, Standardization

T = TypeVar("T")

# Multiply-adds that take as long as reading and shifting one value, measured on two x86 cores.
VALUE_READ_COST = 26


class ArraySource(RowSource):
    """Rows with a `BlockReader`. `options.weights` must be an array or None.

    If `offset` is set, `array` holds the rows minus that offset. `epsilon` is the relative spacing
    of each column's values, if they were rounded to a narrower dtype than `array`'s.
    """

    _thin_matrix_class = StandardizedMatrix

    def __init__(
        self,
        array: Array,
        options: InputOptions = DEFAULT_INPUT_OPTIONS,
        *,
        names: Names | None = None,
        offset: np.ndarray | None = None,
        epsilon: Any = None,
        is_writable: bool = False,
    ) -> None:
        self.working_dtype = resolve_working_dtype(array.dtype, options.name)
        self.array, self.options, self.names = array, options, names
        self.shape = tuple(array.shape)
        self.result_template = self._array_template = get_result_template(array)
        self.is_writable = is_writable  # whether writing to `array` changes the caller's object
        self._offset, self._epsilon = offset, epsilon
        self._transfer: DeviceTransfer | None = None

    @cached_property
    def reader(self) -> BlockReader:
        return BlockReader(
            self.array,
            self.options.weights,
            names=self.names,
            transfer=self._transfer,
            first_row=self.options.first_row,
            first_column=self.options.first_column,
            offset=self._offset,
            epsilon=self._epsilon,
        )

    @cached_property
    def work_template(self) -> Array:
        if self._transfer:
            return self._transfer.work_template
        return get_work_template(get_float64_capable_view(self.array))

    def enter_compute_context(self) -> AbstractContextManager[object]:
        if self._transfer:
            return _enter_compute_contexts(self._array_template, self.work_template)
        return enter_compute_context(self._array_template)

    def get_compute_dtypes(self, size: int, *, thin: bool = False) -> list[ComputeDtype]:
        n, d = self.shape
        dtypes = moments.select_compute_dtypes(
            self.work_template, self.reader.working_dtype, n, d, size
        )
        return [dtype for dtype in dtypes if dtype != "float16"] if thin else dtypes

    def estimate_costs(self) -> ProductCosts:
        return estimate_dense_costs(self.shape, self.reader.backend.tuning.square_product_speedup)

    def compute_moments(
        self, compute_dtype: ComputeDtype, *, full: bool = True, scale: bool = True
    ) -> MomentStatistics:
        reader = self.reader
        if reader.counts.weight_sum == 0:
            return MomentStatistics.create_empty(reader.counts, reader.d, full=full)
        statistics = self._compute_reader_moments(compute_dtype, full, scale)
        if reader.offset is None:
            return statistics
        shift, remainder = integers.add_offset_to_split_mean(
            statistics.shift, statistics.remainder, reader.offset
        )
        return statistics._replace(shift=shift, remainder=remainder)

    def _compute_reader_moments(
        self, compute_dtype: ComputeDtype, full: bool, scale: bool
    ) -> MomentStatistics:
        return moments.compute_dense_moments(self.reader, compute_dtype, full=full, scale=scale)

    def create_data_matrix(
        self,
        standardization: Standardization,
        divisor: float,
        dtype: FloatDtype,
        *,
        thin: bool = False,
    ) -> DataMatrix:
        matrix_class = self._thin_matrix_class if thin else StandardizedMatrix
        return matrix_class(self.reader, standardization, divisor, dtype)

    def map_reduce_rows(self, function: Callable[[Any], T], merge: Callable[[T, T], T]) -> T:
        return function(self.reader)

    def transform_rows(self, row_map: RowMap, dtype: Any = None, out: Array = None) -> Any:
        X, (input_width, entry_label) = self.array, row_map.input_spec
        check_width(X, input_width, self.options.name, entry_label)
        if row_map.is_imputation:
            return self._impute_rows(row_map)
        if out is not None:
            validate_out_array(out, (*X.shape[:-1], row_map.output_width or 1), dtype)
            return self._map_blocks(row_map, out.dtype, out)
        if row_map.uses_working_dtype or not row_map.output_width:
            dtype = self.working_dtype
        results = self._map_blocks(row_map, get_result_dtype(X, dtype))
        if row_map.nan_offsets is not None:
            results += convert_like(row_map.nan_offsets, results, "float32")
        return results if row_map.output_width else results[..., 0]

    def _impute_rows(self, row_map: RowMap) -> Any:
        """Return the rows with their missing entries filled, and the others unchanged."""
        offset, deviations = self._impute_rows_minus_offset(row_map)
        if not has_wide_integers(self.array):
            return deviations
        return integers.merge_observed_and_imputed(
            self.array, deviations, offset, row_map.preserves_integers
        )

    def _impute_rows_minus_offset(self, row_map: RowMap) -> tuple[np.ndarray, Array]:
        """Return an offset, zero unless X has 64-bit integers, and the imputed rows minus it."""
        split = has_wide_integers(self.array) and row_map.split_offset()
        offset = split[0] if split else np.zeros(self.shape[-1])
        return offset, self._map_blocks(row_map, get_result_dtype(self.array))

    def _map_blocks(self, row_map: RowMap, dtype: Any, out: Array = None) -> Array:
        X, width = self.array, row_map.output_width or 1
        if has_wide_integers(X) and (split := row_map.split_offset()):
            offset, row_map = split
            X = integers.subtract_integer_offset(X, offset)
        mapper = RowMapper(X, width, dtype, out, self._transfer, row_map.is_differentiable)
        return mapper.apply(row_map.create_block_map(X, dtype, mapper.template))


class DenseSource(ArraySource, MissingValueSource):
    """An array of any library, or `LazyBlocks`."""

    @property
    def has_no_weights_or_offset(self) -> bool:
        """Whether the variances of its scores are unweighted sums of their squares."""
        return self.options.weights is None and self.reader.offset is None

    @property
    def resident_reader(self) -> BlockReader | None:
        """The reader, if the rows are one array on the compute device, with no offset."""
        is_resident = self._offset is None and not isinstance(self.reader.data, LazyBlocks)
        return self.reader if is_resident else None

    def with_device(self, device: str | None) -> Self:
        if device is None:
            return self
        source = copy.copy(self)
        for cached_name in ("reader", "work_template"):
            vars(source).pop(cached_name, None)
        source._transfer = select_transfer(device, self.array, get_compute_view(self.array))
        return source

    def transform_and_sum_squares(self, row_map: RowMap) -> tuple[Any, np.ndarray]:
        """Return `transform_rows(row_map)`, and the sum of squares of each column of its block map.

        That may have more columns than `row_map.output_width`. Requires `has_no_weights_or_offset`.
        """
        X, dtype = self.array, get_result_dtype(self.array)
        mapper = RowMapper(X, row_map.output_width or 1, dtype, None, self._transfer)
        return mapper.apply_and_sum_squares(row_map.create_block_map(X, dtype, mapper.template))

    def sample_rows(self, count: int) -> Array:
        """Return about `count` evenly spaced rows, in the working dtype."""
        reader = self.reader
        slices = reader.select_sample_slices(min(count, reader.n))
        if len(slices) == 1 and isinstance(block := reader.data[slices[0], :], np.ndarray):
            return block.astype(self.working_dtype, copy=False)
        # Adding 0 copies each block, which is valid only until the next is read.
        blocks = [astype(reader.data[rows, :], self.working_dtype) + 0 for rows in slices]
        return reader.xp.concat(blocks)

    def to_filled_source(self, values: Array, has_empty_rows: bool) -> "DenseSource":
        array, offset = self.array, self.reader.offset
        if offset is not None:
            array, values = integers.subtract_integer_offset(array, offset), values - offset
        return self._replace_array(FilledBlocks(array, values), has_empty_rows, offset)

    def transform_to_source(self, row_map: RowMap, has_empty_rows: bool) -> "DenseSource":
        results = self._map_blocks(row_map, get_result_dtype(self.array, self.working_dtype))
        return self._replace_array(get_compute_view(results), has_empty_rows)

    def subtract_offset(self) -> "tuple[np.ndarray, DenseSource] | None":
        if (offset := self.reader.offset) is None:
            return None
        return offset, self._replace_array(
            integers.subtract_integer_offset(self.array, offset), False
        )

    def _replace_array(
        self, array: Array, has_empty_rows: bool, offset: np.ndarray | None = None
    ) -> "DenseSource":
        """Return a source of `array`, with this one's weights, names, rounding and device."""
        options, reader = self.options, self.reader
        if has_empty_rows:
            options = options._replace(weights=reader.compute_nonempty_row_weights())
        source = DenseSource(
            array, options, names=self.names, offset=offset, epsilon=reader.epsilon
        )
        source._transfer = self._transfer
        return source


class SparseSource(ArraySource):
    """`SparseBlocks` of SciPy, CuPy or torch. Operations with no sparse form use dense blocks."""

    _thin_matrix_class = sparse.SparseStandardizedMatrix

    def with_device(self, device: str | None) -> Self:
        if device and isinstance(self.work_template, np.ndarray):
            raise ValueError(
                f"device={device!r} is for dense data, but {self.options.name} is sparse. Move the "
                "sparse matrix to the GPU yourself."
            )
        return self

    def get_compute_dtypes(self, size: int, *, thin: bool = False) -> list[ComputeDtype]:
        dtypes = super().get_compute_dtypes(size, thin=thin)
        if thin and len(dtypes) > 1 and not sparse.is_float32_sufficient(self.reader):
            return ["float64"]
        return dtypes

    def estimate_costs(self) -> ProductCosts:
        (n, d), density = self.shape, self.array.density
        square_cost = super().estimate_costs().square_product
        if n >= d:
            square_cost = min(
                square_cost, n * (density * d) ** 2 * sparse.SPARSE_SPARSE_PRODUCT_COST
            )
        vector_cost = 2 * sparse.SPARSE_DENSE_PRODUCT_COST * (n * d * density + 3 * (n + d))
        return ProductCosts(square_cost, 0, vector_cost)

    def _compute_reader_moments(
        self, compute_dtype: ComputeDtype, full: bool, scale: bool
    ) -> MomentStatistics:
        statistics = sparse.compute_sparse_moments(self.reader, full)
        return statistics or super()._compute_reader_moments(compute_dtype, full, scale)

    def _map_blocks(self, row_map: RowMap, dtype: Any, out: Array = None) -> Array:
        if not (product_map := row_map.create_product_map(self.work_template)):
            return super()._map_blocks(row_map, dtype, out)
        shift, matrix, square_weights, combine_products = product_map
        products = SparseProduct(self.array, shift, matrix, square_weights)
        return RowMapper(products, row_map.output_width or 1, dtype, out).apply(combine_products)


def adapt_numpy(X: Any, options: InputOptions) -> DenseSource | None:
    """Return the source for a numeric NumPy array, masked or not, and None for other inputs."""
    if not isinstance(X, np.ndarray) or X.dtype.kind == "O":
        return None
    if type(X) is not np.ndarray:
        X = convert_foreign_masked_array(X)
        if options.allow_missing and np.ma.is_masked(X):
            resolve_working_dtype(X.dtype, options.name)
            return DenseSource(MaskedBlocks(X) if X.ndim else convert_masked_to_nan(X), options)
        X = require_unmasked(X, options.name)
    return DenseSource(X, options, is_writable=True)


def estimate_dense_costs(shape: tuple[int, ...], square_product_speedup: float) -> ProductCosts:
    value_count = math.prod(shape)
    square_cost = value_count * (min(shape) / 2 + VALUE_READ_COST) / square_product_speedup
    return ProductCosts(square_cost, value_count * VALUE_READ_COST, 2 * value_count)


@contextmanager
def _enter_compute_contexts(host_template: Array, device_template: Array) -> Iterator[None]:
    with enter_compute_context(host_template), enter_compute_context(device_template):
        yield
