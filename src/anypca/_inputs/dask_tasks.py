"""The tasks that Dask's workers run on chunks, and the functions that merge their results.

They are module-level functions, so that every scheduler can pickle them.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from anypca._backends import enter_compute_context
from anypca._backends.arrays import Array, ComputeDtype, FloatDtype, astype, make_template, to_numpy
from anypca._backends.blocks import show_progress
from anypca._blockwise.reader import BlockReader
from anypca._blockwise.transform import BlockMap
from anypca._blockwise.views import convert_masked_to_nan, fill_nan
from anypca._inputs.arrays import ArraySource
from anypca._inputs.buffering import BatchBuffer
from anypca._inputs.containers import to_array_source
from anypca._inputs.source import InputOptions, RowMap, RowSource
from anypca._stats.moments import MomentStatistics, Standardization

T = TypeVar("T")


class ChunkAdapter(NamedTuple):
    device: str | None
    allow_missing: bool
    first_column: int = 0

    def adapt_chunk(self, chunk: Any, weights: Any = None, first_row: float = 0) -> ArraySource:
        """Return the source for `chunk`, without applying `device`."""
        if weights is not None:
            weights = to_array_source(weights, InputOptions("weights")).array
        options = InputOptions(
            weights=weights,
            first_row=first_row,
            first_column=self.first_column,
            allow_missing=self.allow_missing,
        )
        return to_array_source(chunk, options)


def reduce_chunk_leaf(
    function: Any,
    merge: Any,
    adapter: ChunkAdapter,
    coalesce: bool,
    chunks: list[Any],
    weights: list[Any],
    first_row: float,
) -> Any:
    buffer, result = BatchBuffer(adapter.device), None
    for chunk, chunk_weights in zip(chunks, weights, strict=True):
        source = adapter.adapt_chunk(chunk, chunk_weights, first_row)
        if not source.shape[0]:
            continue
        first_row += source.shape[0]
        with source.enter_compute_context():
            blocks = buffer.coalesce(source) if coalesce else [source.with_device(adapter.device)]
            for block in blocks:
                result = merge(result, _apply_to_source(function, block))
    for block in buffer.drain():
        result = merge(result, _apply_to_source(function, block))
    return result


def reduce_panel_leaf(function: Any, adapter: ChunkAdapter, panel: Any, weights: Any) -> Any:
    source = adapter.adapt_chunk(panel, weights).with_device(adapter.device)
    return _apply_to_source(function, source)


def _apply_to_source(function: Callable[[Any], T], source: RowSource) -> T:
    with show_progress(False), source.enter_compute_context():
        return function(source)


def apply_to_reader(function: Callable[[BlockReader], T], source: ArraySource) -> T:
    return function(source.reader)


def transform_chunk(row_map: RowMap, dtype: Any, adapter: ChunkAdapter, chunk: Any) -> Array:
    source = adapter.adapt_chunk(chunk).with_device(adapter.device)
    with source.enter_compute_context():
        return source.transform_rows(row_map, dtype)


def apply_function(chunk: Array, function: Callable[[Array], Array]) -> Array:
    return function(chunk)


def call_matrix_method(
    method: Any,
    operands: tuple[Array, ...],
    divisor: float,
    dtype: FloatDtype,
    is_transposed: bool,
    standardization: Standardization,
    source: ArraySource,
) -> np.ndarray:
    matrix = source.create_data_matrix(standardization, divisor, dtype)
    return to_numpy(method(matrix.T if is_transposed else matrix, *operands))


def merge_results(merge: Callable[[T, T], T], *results: T | None) -> T | None:
    """Merge `results`, except the None that a leaf with no rows gives."""
    nonempty_results = [result for result in results if result is not None]
    return reduce(merge, nonempty_results) if nonempty_results else None


def add_arrays(first: np.ndarray, *others: np.ndarray) -> Array:
    return sum(others, first)


def concatenate_arrays(*arrays: np.ndarray) -> np.ndarray:
    return np.concatenate(arrays)


def merge_qr_r_factors(*triangles: np.ndarray) -> Array:
    return np.linalg.qr(np.concatenate(triangles), mode="r")


class ChunkMoments(NamedTuple):
    statistics: MomentStatistics
    result_template: Array  # of the chunks themselves, whose declared type may be wrong


def compute_chunk_moments(
    compute_dtype: ComputeDtype, full: bool, scale: bool, source: ArraySource
) -> ChunkMoments:
    # A small chunk may support only wider dtypes than the whole array does.
    dtypes = source.get_compute_dtypes(source.shape[1])
    chunk_dtype = next(dtype for dtype in dtypes if dtype >= compute_dtype)
    statistics = source.compute_moments(chunk_dtype, full=full, scale=scale)
    statistics = statistics.to_device(np.empty(0)) if full else statistics
    return ChunkMoments(statistics, make_template(source.result_template, source.working_dtype))


def compute_panel_moments(dtype: FloatDtype, scale: bool, source: ArraySource) -> ChunkMoments:
    statistics = source.compute_moments(dtype, full=False, scale=scale)
    return ChunkMoments(statistics, make_template(source.result_template, source.working_dtype))


def merge_moments(first: ChunkMoments, second: ChunkMoments) -> ChunkMoments:
    return first._replace(statistics=first.statistics.merge(second.statistics))


def concatenate_moments(*results: ChunkMoments) -> ChunkMoments:
    panels = [result.statistics for result in results]
    statistics = panels[0]._replace(
        shift=np.concatenate([panel.shift for panel in panels]),
        remainder=np.concatenate([panel.remainder for panel in panels]),
        variance=np.concatenate([panel.variance for panel in panels]),
        variation=np.concatenate([panel.variation for panel in panels]),
    )
    return results[0]._replace(statistics=statistics)


def convert_masked_chunk_to_nan(chunk: Any) -> Array:
    return convert_masked_to_nan(chunk) if isinstance(chunk, np.ndarray) else chunk


def fill_nan_in_chunk(chunk: Any, fill_values: np.ndarray) -> Array:
    with enter_compute_context(chunk):
        return fill_nan(convert_masked_chunk_to_nan(chunk), fill_values)


def get_reader_offset(reader: BlockReader) -> np.ndarray:
    if reader.offset is None or not reader.counts.weight_sum:
        return np.zeros(reader.d)
    return reader.offset


def merge_offsets(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.where(first == 0, second, first)


class OffsetSubtraction(RowMap):
    """Maps rows of 64-bit integers to float64 rows minus `offset`, which the source subtracts."""

    output_labels, is_differentiable = (), False

    def __init__(self, offset: np.ndarray) -> None:
        self._offset = offset
        self.input_spec, self.output_width = (len(offset), "features"), len(offset)

    def create_block_map(self, X: Array, dtype: Any, template: Array) -> BlockMap:
        return lambda block: astype(block, "float64")

    def split_offset(self) -> tuple[Array, RowMap]:
        return self._offset, self
