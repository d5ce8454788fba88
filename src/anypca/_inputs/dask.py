"""The source for a Dask array. Each pass is a fixed tree of pure tasks, and transforms are lazy.

A pass reduces over chunks of whole rows. For a wide array it can instead reduce over panels of
whole columns, whose Gram matrices sum to the array's.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
from array_api_compat import is_dask_array

from anypca._backends import get_compute_view
from anypca._backends.arrays import (
    ACCUMULATION_DTYPES,
    WIDE_INTEGER_DTYPES,
    Array,
    ComputeDtype,
    FloatDtype,
    convert_like,
    get_dtype_name,
    get_work_template,
    get_working_dtype,
    iter_slices,
    to_numpy,
)
from anypca._backends.cpu.memory import get_available_host_memory
from anypca._backends.sparse import is_sparse
from anypca._blockwise import dask as graphs
from anypca._blockwise.aliasing import stage_writes
from anypca._blockwise.matrix import DataMatrix, StandardizedMatrix
from anypca._blockwise.moments import select_compute_dtypes
from anypca._blockwise.reader import BlockReader
from anypca._blockwise.transform import OverflowCheck
from anypca._inputs import dask_tasks as tasks
from anypca._inputs.arrays import ArraySource, estimate_dense_costs
from anypca._inputs.containers import to_array_source
from anypca._inputs.source import InputOptions, MissingValueSource, ProductCosts, RowMap
from anypca._inputs.validation import (
    check_matrix,
    check_width,
    resolve_working_dtype,
    validate_out_array,
)
from anypca._stats.moments import MomentStatistics, SampleCounts, Standardization

T = TypeVar("T")

# The number of chunks of scores that are computed at a time for `out`.
OUTPUT_CHUNK_COUNT = 16
# From this width, a pass to count the rows is cheap relative to a covariance that it may avoid.
ROW_COUNT_MIN_WIDTH = 2048


def adapt_dask(X: Any, options: InputOptions) -> "DaskSource | None":
    return DaskSource(X, options) if is_dask_array(X) else None


class DaskSource(MissingValueSource):
    work_template = np.empty(0)  # the result of each pass is sent to the host for the solver

    def __init__(self, X: Array, options: InputOptions) -> None:
        self.working_dtype = resolve_working_dtype(X.dtype, options.name)
        self.array, self.options, self.shape = X, options, X.shape
        self.has_sparse_chunks = is_sparse(X._meta)
        # Until a pass has read the chunks, only their declared type is known.
        meta = X._meta.data if self.has_sparse_chunks else X._meta
        self.result_template = np.zeros_like(meta, X.dtype, shape=(0,) * X.ndim)
        self._device: str | None = None

    def with_supported_solvers(self) -> Self:
        """Return a copy with the solvers that its shape and chunks support. Raise unless 2-D."""
        self._require_known_width()
        check_matrix(self.shape, self.reshape_hint)
        source = copy.copy(self)
        if math.isnan(self.shape[0]) and self.shape[1] >= ROW_COUNT_MIN_WIDTH:
            source.array = _compute_chunk_sizes(self.array)
            source.shape = source.array.shape
        # Rechunking rows into panels holds all of them in memory at once, and iterating does not.
        byte_count = math.prod(source.shape) * self.array.dtype.itemsize
        supports_panels = source._is_wide and (
            source._is_chunked_by_column or 2 * byte_count < get_available_host_memory()
        )
        if not supports_panels:
            source.supported_solvers = ("covariance", "svd", "iterative")
        return source

    @property
    def _is_wide(self) -> bool:
        return bool(0 < self.shape[0] < self.shape[1])

    @property
    def _is_chunked_by_column(self) -> bool:
        return bool(self.array.numblocks[0] < self.array.numblocks[1])

    def _require_known_width(self) -> None:
        if not self.shape or math.isnan(self.shape[-1]):
            name = self.options.name
            raise ValueError(
                f"{name} has shape {self.shape}, so its number of columns is not known. "
                f"Call {name}.compute_chunk_sizes() first."
            )

    def with_device(self, device: str | None) -> Self:
        source = copy.copy(self)
        source._device = device
        return source

    def get_compute_dtypes(self, size: int, *, thin: bool = False) -> list[ComputeDtype]:
        n = math.inf if math.isnan(self.shape[0]) else self.shape[0]
        template = to_array_source(self.result_template).with_device(self._device).work_template
        dtypes = select_compute_dtypes(template, self.working_dtype, n, self.shape[1], size)
        return [dtype for dtype in dtypes if dtype != "float16"] if thin else dtypes

    def estimate_costs(self) -> ProductCosts:
        return estimate_dense_costs(self.shape, 1.0)

    def compute_moments(
        self, compute_dtype: ComputeDtype, *, full: bool = True, scale: bool = True
    ) -> MomentStatistics:
        result: tasks.ChunkMoments | None
        if not full and self._is_wide and self._is_chunked_by_column:
            function = partial(
                tasks.compute_panel_moments, ACCUMULATION_DTYPES[compute_dtype], scale
            )
            result = self.reduce_panels(lambda _: function, tasks.concatenate_moments)
        else:
            function = partial(tasks.compute_chunk_moments, compute_dtype, full, scale)
            result = self.reduce_chunks(function, tasks.merge_moments)
        if result is None:
            counts = SampleCounts(0, 0, 0.0, 0.0)
            return MomentStatistics.create_empty(counts, self.shape[1], full=full)
        self.result_template = result.result_template
        return result.statistics

    def create_data_matrix(
        self,
        standardization: Standardization,
        divisor: float,
        dtype: FloatDtype,
        *,
        thin: bool = False,
    ) -> DataMatrix:
        return _DaskMatrix(self, standardization, divisor, dtype)

    def reduce_chunks(
        self, function: Callable[[Any], T], merge: Callable[[T, T], T], *, coalesce: bool = True
    ) -> Any:
        """Apply `function` to the source of each chunk of rows, and `merge` the results.

        With `coalesce`, small chunks are first joined. The result is None if there are no rows.
        """
        merge_all = partial(tasks.merge_results, merge)
        leaf = partial(tasks.reduce_chunk_leaf, function, merge_all, self._chunk_adapter, coalesce)
        return graphs.reduce_chunks(self.array, self.options.weights, leaf, merge_all)

    def reduce_panels(
        self, create_function: Callable[[slice], Callable[[ArraySource], T]], merge: Any
    ) -> T:
        """Apply `create_function(columns)` to each panel and `merge` the results.

        With a function for each panel, a task holds only the operands for its own columns.
        """

        def create_leaf(columns: slice) -> Callable[[Any, Any], T]:
            adapter = self._chunk_adapter._replace(first_column=columns.start)
            return partial(tasks.reduce_panel_leaf, create_function(columns), adapter)

        return graphs.reduce_panels(self.array, self.options.weights, create_leaf, merge)

    def map_reduce_rows(self, function: Callable[[Any], T], merge: Callable[[T, T], T]) -> T:
        # Chunks are not coalesced, because a buffer rejects missing values.
        result: T = self.reduce_chunks(
            partial(tasks.apply_to_reader, function), merge, coalesce=False
        )
        return result

    @property
    def _chunk_adapter(self) -> tasks.ChunkAdapter:
        return tasks.ChunkAdapter(self._device, self.options.allow_missing)

    def to_filled_source(self, values: Array, has_empty_rows: bool) -> "DaskSource":
        from dask.array import core

        X = graphs.to_graph_array(self.array)
        fill = core.from_array(values, (X.chunks[1],))
        meta = tasks.convert_masked_chunk_to_nan(X._meta).astype(self.working_dtype)
        filled = core.blockwise(
            tasks.fill_nan_in_chunk, "ij", X, "ij", fill, "j", meta=meta, align_arrays=False
        )
        return self._replace_array(filled, has_empty_rows)

    def transform_to_source(self, row_map: RowMap, has_empty_rows: bool) -> "DaskSource":
        return self._replace_array(self._map_chunks(row_map, self.working_dtype), has_empty_rows)

    def subtract_offset(self) -> "tuple[np.ndarray, DaskSource] | None":
        if get_dtype_name(self.array.dtype) not in WIDE_INTEGER_DTYPES:
            return None
        offset = self.map_reduce_rows(tasks.get_reader_offset, tasks.merge_offsets)
        if offset is None or not offset.any():
            return None
        return offset, self.transform_to_source(tasks.OffsetSubtraction(offset), False)

    def _replace_array(self, array: Array, has_empty_rows: bool) -> "DaskSource":
        options = self.options
        if has_empty_rows:
            weights = self.map_reduce_rows(
                BlockReader.compute_nonempty_row_weights, tasks.concatenate_arrays
            )
            options = options._replace(weights=weights)
            array = _compute_chunk_sizes(array) if math.isnan(array.shape[0]) else array
        return DaskSource(array, options).with_device(self._device).with_supported_solvers()

    def transform_rows(self, row_map: RowMap, dtype: Any = None, out: Array = None) -> Any:
        input_width, entry_label = row_map.input_spec
        self._require_known_width()
        check_width(self.array, input_width, self.options.name, entry_label)
        if out is None:
            return self._map_chunks(row_map, dtype)
        self._write_results(row_map, dtype, out)
        return out

    def _map_chunks(self, row_map: RowMap, dtype: Any) -> Array:
        import dask

        X, width = graphs.merge_column_chunks(self.array), row_map.output_width
        function = partial(tasks.transform_chunk, row_map, dtype, self._chunk_adapter)
        meta_shape = (0,) * (X.ndim - 1) + X.shape[-1:]
        meta = function(np.zeros_like(self.result_template, X.dtype, shape=meta_shape))
        layout = {"chunks": (*X.chunks[:-1], (width,))} if width else {"drop_axis": X.ndim - 1}
        if not graphs.is_graph_array(X):  # an expression cannot depend on a delayed value
            return X.map_blocks(function, meta=meta, dtype=meta.dtype, **layout)
        # As a separate graph node, the model is sent to each worker only once.
        delayed_function = dask.delayed(function, traverse=False, pure=False)
        return X.map_blocks(
            tasks.apply_function, delayed_function, meta=meta, dtype=meta.dtype, **layout
        )

    def _write_results(self, row_map: RowMap, dtype: Any, out: Array) -> None:
        """Write in this process. With Dask's `store`, other processes would write to copies."""
        leading_shape = self.shape[:-1]
        if leading_shape and math.isnan(leading_shape[0]):
            leading_shape = (*out.shape[:1], *leading_shape[1:])
        validate_out_array(out, (*leading_shape, row_map.output_width or 1), dtype)
        # The scores are rounded to the dtype of `out` only once, as they are written.
        score_dtype = "float64" if get_dtype_name(out.dtype) == "float64" else self.working_dtype
        scores = graphs.to_graph_array(self._map_chunks(row_map, score_dtype))
        destination, row_count = get_compute_view(out), 0
        overflow = OverflowCheck(out.dtype)
        # Any task may read from `out`, and a graph does not show what its tasks read.
        with stage_writes(destination) as staged:
            for chunks in iter_slices(0, scores.numblocks[0], OUTPUT_CHUNK_COUNT):
                block = scores.blocks[chunks].compute()
                overflow.check_block(block, block)
                overflow.raise_if_overflowed()
                start, row_count = row_count, row_count + len(block)
                if row_count <= out.shape[0]:
                    staged[start:row_count, ...] = convert_like(
                        block, get_work_template(destination), get_working_dtype(block)
                    )
            if row_count != out.shape[0]:
                raise ValueError(
                    f"out has {out.shape[0]} rows, but there are {row_count} rows of scores."
                )


@dataclass(frozen=True)
class _DaskMatrix(DataMatrix):
    """The standardized rows of a Dask array. Operands and results are NumPy arrays."""

    source: DaskSource
    standardization: Standardization
    divisor: float
    dtype: FloatDtype
    is_transposed: bool = False

    @property
    def T(self) -> "_DaskMatrix":
        return replace(self, is_transposed=not self.is_transposed)

    def compute_covariance(self) -> Array:
        return self._reduce_method(StandardizedMatrix.compute_covariance, tasks.add_arrays)

    def multiply_covariance(self, vectors: Array) -> Array:
        return self._reduce_method(
            StandardizedMatrix.multiply_covariance, tasks.add_arrays, to_numpy(vectors)
        )

    def compute_variances(self, vectors: Array) -> Array:
        return self._reduce_method(
            StandardizedMatrix.compute_variances, tasks.add_arrays, to_numpy(vectors)
        )

    def project(self, vectors: Array) -> Array:
        assert self.is_transposed  # weighted chunks would each give a different multiple
        return self._reduce_method(
            StandardizedMatrix.project, tasks.concatenate_arrays, to_numpy(vectors)
        )

    def compute_r_factor(self) -> Array:
        return self._reduce_method(StandardizedMatrix.compute_r_factor, tasks.merge_qr_r_factors)

    def _reduce_method(self, method: Any, merge: Any, *operands: Array) -> Array:
        """Call `method` on the matrix of each chunk or panel, and `merge` the results."""
        function = partial(
            tasks.call_matrix_method, method, operands, self.divisor, self.dtype, self.is_transposed
        )
        if not self.is_transposed:
            return self.source.reduce_chunks(partial(function, self.standardization), merge)
        return self.source.reduce_panels(
            lambda columns: partial(function, _select_columns(self.standardization, columns)), merge
        )


def _select_columns(standardization: Standardization, columns: slice) -> Standardization:
    weights = standardization.feature_weights
    return replace(
        standardization,
        shift=standardization.shift[columns],
        remainder=standardization.remainder[columns],
        variance=standardization.variance[columns],
        feature_weights=None if weights is None else weights[columns],
    )


def _compute_chunk_sizes(X: Array) -> Array:
    return graphs.to_graph_array(X).copy().compute_chunk_sizes()
