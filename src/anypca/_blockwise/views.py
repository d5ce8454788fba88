"""Lazy views of an array that convert one block at a time: other axes, or NaN for a mask."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from array_api_compat import is_dask_array

from anypca._backends import get_compute_view
from anypca._backends.arrays import (
    WIDE_INTEGER_DTYPES,
    Array,
    LazyBlocks,
    astype,
    convert_like,
    get_dtype_name,
    get_namespace,
    get_result_template,
    get_strides,
    get_work_template,
    get_working_dtype,
)


class BlockView(LazyBlocks):
    """Blocks computed from those of X, with X's device and access constraints."""

    def __init__(self, X: Array) -> None:
        super().__init__(get_compute_view(X))
        self.result_template = get_result_template(X)
        self.work_template = get_work_template(self.array)
        if isinstance(X, LazyBlocks):
            self.is_chunked = X.is_chunked
            self.calls_user_code = X.calls_user_code
            self.is_thread_safe = X.is_thread_safe


class FrameBlocks(LazyBlocks, ABC):
    """Float blocks of columns of any dtypes. The 64-bit integer columns can be read unrounded."""

    integer_columns: list[int]

    @abstractmethod
    def read_integers(self, rows: slice, column: int) -> np.ndarray:
        """Return `rows` of one of `integer_columns`. A missing entry has an arbitrary value."""


def to_row_and_column_slices(index: Any) -> tuple[slice, slice]:
    """Return the row slice and the column slice of an index into 2-D blocks."""
    rows, columns = index if isinstance(index, tuple) else (index, ...)
    return slice(None) if rows is ... else rows, slice(None) if columns is ... else columns


def move_axis(array: Array, source: int, destination: int) -> Array:
    """`moveaxis` for non-negative axes. Dask's is not implemented under `array.query-planning`."""
    if not is_dask_array(array):
        return get_namespace(array).moveaxis(array, source, destination)
    order = [axis for axis in range(array.ndim) if axis != source]
    order.insert(destination, source)
    return array.transpose(order)


def move_features_last(array: Array, axis: int) -> Array:
    """Return a view with the non-negative `axis` moved to the end."""
    if axis == array.ndim - 1:
        return array
    if isinstance(array, LazyBlocks):
        return _MovedAxisBlocks(array, axis)
    return move_axis(array, axis, array.ndim - 1)


def view_as_rows(array: Array) -> Array:
    """Return shape (..., d) as (n, d): a view if the layout allows, and otherwise lazy blocks."""
    if array.ndim == 2:
        return array
    shape = math.prod(array.shape[:-1]), array.shape[-1]
    if isinstance(array, LazyBlocks) or not (_can_merge_leading_axes(array) or 0 in shape):
        return _FlattenedBlocks(array, shape)
    return get_namespace(array).reshape(array, shape)


def take_features(array: Array, order: np.ndarray) -> Array:
    """Return `array[..., order]`, as lazy blocks unless it is a single row in memory."""
    if array.ndim == 1 and not isinstance(array, LazyBlocks):
        return get_namespace(array).take(array, convert_like(order, array, "int64"))
    return _SelectedFeatureBlocks(array, order)


def flatten_leading_axes(block: Array) -> Array:
    """Return shape (..., d) as (n, d). Any copy follows the memory layout, which is faster."""
    xp, d, strides = get_namespace(block), block.shape[-1], get_strides(block)
    if block.ndim <= 2 or not strides or abs(strides[-1]) <= abs(strides[-2]):
        return xp.reshape(block, (-1, d))
    return xp.reshape(xp.moveaxis(block, -1, 0), (d, -1)).T


def _can_merge_leading_axes(array: Array) -> bool:
    if (strides := get_strides(array)) is None:
        return False
    axes = [pair for pair in zip(array.shape[:-1], strides, strict=False) if pair[0] > 1]
    return all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))


class _RearrangedBlocks(BlockView):
    """Blocks that have the entries of X at other indices."""

    def __init__(self, X: Array, shape: tuple[int, ...]) -> None:
        super().__init__(X)
        self.shape = shape
        self.ndim = len(shape)
        self.is_chunked = isinstance(X, LazyBlocks)

    @property
    def integers(self) -> LazyBlocks | None:
        """The same view of X's unrounded integers. See `get_unrounded_64bit_integers`."""
        if (integers := getattr(self.array, "integers", None)) is None:
            return None
        blocks = copy.copy(self)
        blocks.array, blocks.dtype = integers, integers.dtype
        return blocks


class _MovedAxisBlocks(_RearrangedBlocks):
    def __init__(self, X: LazyBlocks, axis: int) -> None:
        super().__init__(X, (*X.shape[:axis], *X.shape[axis + 1 :], X.shape[axis]))
        self._axis = axis

    def __getitem__(self, index: Any) -> Array:
        source_index, axis = self._translate_index(index)
        block = self.array[source_index]
        return get_namespace(block).moveaxis(block, axis, -1)

    def __setitem__(self, index: Any, block: Array) -> None:
        source_index, axis = self._translate_index(index)
        self.array[source_index] = get_namespace(block).moveaxis(block, -1, axis)

    def _translate_index(self, index: tuple[Any, ...]) -> tuple[tuple[Any, ...], int]:
        """Return the index into `array`, and the feature axis of the block that it selects."""
        parts = [part for part in index if part is not ...]
        *leading, features = parts + [slice(None)] * (self.ndim - len(parts))
        before, after = leading[: self._axis], leading[self._axis :]
        return (*before, features, *after), sum(isinstance(part, slice) for part in before)


class _SelectedFeatureBlocks(_RearrangedBlocks):
    def __init__(self, X: Array, order: np.ndarray) -> None:
        super().__init__(X, (*X.shape[:-1], len(order)))
        self._order = order

    def __getitem__(self, index: Any) -> Array:
        parts = index if isinstance(index, tuple) else (index,)
        order = self._order
        if len(parts) == self.ndim and isinstance(parts[-1], slice):
            parts, order = (*parts[:-1], slice(None)), order[parts[-1]]
        block = self.array[parts]
        return get_namespace(block).take(block, convert_like(order, block, "int64"), axis=-1)


class _FlattenedBlocks(_RearrangedBlocks):
    def __getitem__(self, index: Any) -> Array:
        rows, columns = to_row_and_column_slices(index)
        start, stop, step = rows.indices(self.shape[0])
        leading_shape = self.array.shape[:-1]
        if step > 1 and not isinstance(self.array, LazyBlocks):  # a sample
            row_indices = np.unravel_index(np.arange(start, stop, step)[:, None], leading_shape)
            indices = *row_indices, np.arange(self.shape[1])[None, columns]
            return self.array[tuple(convert_like(each, self.array, "int64") for each in indices)]
        ranges = [(start, stop)] if step == 1 else [(i, i + 1) for i in range(start, stop, step)]
        parts = [
            flatten_leading_axes(self.array[(*hyperslab, columns)])
            for bounds in ranges
            for hyperslab in iter_hyperslabs(*bounds, leading_shape)
        ]
        return parts[0] if len(parts) == 1 else get_namespace(parts[0]).concat(parts)


def iter_hyperslabs(start: int, stop: int, shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Yield the slices of an array of `shape` that cover the row-major indices start to stop."""
    item_size = math.prod(shape[1:])
    while start < stop:
        item, offset = divmod(start, item_size)
        if offset == 0 and (item_count := (stop - start) // item_size):
            yield slice(item, item + item_count), *(slice(0, size) for size in shape[1:])
            start += item_count * item_size
        else:
            end = min(stop, (item + 1) * item_size)
            for hyperslab in iter_hyperslabs(offset, end - item * item_size, shape[1:]):
                yield slice(item, item + 1), *hyperslab
            start = end


def convert_foreign_masked_array(values: Any) -> Any:
    """Return an ndarray subclass with its own `mask`, such as astropy's, as a `numpy.ma` view."""
    if type(values) is np.ndarray or isinstance(values, np.ma.MaskedArray):
        return values
    if isinstance(values, np.ndarray) and isinstance(getattr(values, "mask", None), np.ndarray):
        return np.ma.MaskedArray(np.asarray(values), values.mask)  # type: ignore[attr-defined]
    return values


def convert_masked_to_nan(values: Any) -> np.ndarray:
    if not np.ma.is_masked(values := convert_foreign_masked_array(values)):
        return np.asarray(values)
    dtype = values.dtype if values.dtype.kind == "f" else get_working_dtype(values)
    return np.where(values.mask, np.nan, values.data.astype(dtype, copy=False))


def fill_nan(block: Array, fill_values: np.ndarray) -> Array:
    """Return `block` in its working dtype, with each column's fill value in place of NaN."""
    dtype, xp = get_working_dtype(block), get_namespace(block)
    return xp.where(xp.isnan(block), convert_like(fill_values, block, dtype), astype(block, dtype))


class MaskedBlocks(LazyBlocks):
    """Float blocks, with NaN for the masked entries of `array` or of its blocks."""

    def __init__(self, array: Array) -> None:
        super().__init__(array)
        self.dtype = array.dtype if array.dtype.kind == "f" else np.dtype(get_working_dtype(array))
        is_wide = get_dtype_name(array.dtype) in WIDE_INTEGER_DTYPES
        self.integers = _UnmaskedBlocks(array) if is_wide else None

    def __getitem__(self, index: Any) -> np.ndarray:
        return convert_masked_to_nan(self.array[index]).astype(self.dtype, copy=False)


class _UnmaskedBlocks(LazyBlocks):
    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self.array[index])


class FilledBlocks(BlockView):
    """Blocks of X with each column's fill value in place of NaN."""

    def __init__(self, X: Array, fill_values: np.ndarray) -> None:
        super().__init__(X)
        self.dtype = np.dtype(get_working_dtype(X))
        self._fill_values = fill_values

    def __getitem__(self, index: Any) -> Array:
        return fill_nan(self.array[index], self._fill_values[index[-1]])
