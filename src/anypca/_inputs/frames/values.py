"""The numbers of a frame, series or object array, as blocks of rows, uncopied where possible."""

import numbers
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from anypca._backends.arrays import (
    WORKING_DTYPES,
    Array,
    ColumnPointers,
    LazyBlocks,
    cached_property,
    get_working_dtype,
)
from anypca._blockwise.reader import MACHINE_EPSILON
from anypca._blockwise.views import FrameBlocks, to_row_and_column_slices
from anypca._inputs.frames.names import format_labels
from anypca._inputs.validation import MAX_EXACT_INTEGER


def _get_epsilons(dtypes: Iterable[str]) -> np.ndarray:
    return np.array([MACHINE_EPSILON[dtype] for dtype in dtypes])


class ColumnBlocks(FrameBlocks):
    """Columns in separate NumPy arrays, which may be masked. Blocks are column-major."""

    def __init__(self, columns: list[np.ndarray], row_count: int) -> None:
        self._integers = {
            j: np.asarray(column)
            for j, column in enumerate(columns)
            if column.itemsize == 8 and column.dtype.kind in "iu"
        }
        self.integer_columns = list(self._integers)
        columns = list(columns)
        for j in self._integers:
            if np.ma.isMaskedArray(columns[j]):
                columns[j] = np.ma.filled(columns[j].astype(np.float64), np.nan)
        self.array, self.shape, self.ndim = columns, (row_count, len(columns)), 2
        self.dtype = np.dtype(max(map(get_working_dtype, columns), default="float64"))
        if len({column.dtype for column in columns}) > 1:
            self.epsilons = _get_epsilons(map(get_working_dtype, columns))
        is_uniform = all(each.dtype == self.dtype and each.flags.contiguous for each in columns)
        self._buffers: Any = [column.data for column in columns] if is_uniform else None

    def __getitem__(self, index: Any) -> np.ndarray:
        rows, columns = to_row_and_column_slices(index)
        if self._buffers and rows.step is None:
            # NumPy would release the GIL for each column, and workers would contend for it.
            parts = [buffer[rows] for buffer in self._buffers[columns]]
            return np.frombuffer(b"".join(parts), self.dtype).reshape(len(parts), -1).T
        parts = [column[rows] for column in self.array[columns]]
        return np.concatenate(parts, dtype=self.dtype).reshape(len(parts), -1).T

    def read_integers(self, rows: slice, column: int) -> np.ndarray:
        return self._integers[column][rows]

    def get_kernel_block(self, rows: slice) -> np.ndarray | ColumnPointers:
        if not (self._buffers and self.dtype == np.float32):
            return self[rows, :]
        return ColumnPointers(self, self._addresses, range(self.shape[0])[rows])

    @cached_property
    def _addresses(self) -> np.ndarray:
        return np.array([column.ctypes.data for column in self.array], np.int64)


class SparseColumnBlocks(ColumnBlocks):
    """Columns of which some are pandas sparse arrays. Only one block at a time is made dense.

    `sparse` maps a column's index to its array, whose broadcast fill value is in `columns`.
    """

    def __init__(self, columns: list[np.ndarray], row_count: int, sparse: dict[int, Any]) -> None:
        from scipy.sparse import csr_array

        super().__init__(columns, row_count)
        indices = [array.sp_index.to_int_index().indices for array in sparse.values()]
        coordinates = np.concatenate(indices), np.repeat(list(sparse), [*map(len, indices)])
        values = np.concatenate([array.sp_values for array in sparse.values()], dtype=self.dtype)
        self._entries = csr_array((values, coordinates), self.shape)
        self._buffers = None

    def __getitem__(self, index: Any) -> np.ndarray:
        block, entries = (
            super().__getitem__(index),
            self._entries[to_row_and_column_slices(index)].tocoo(),
        )
        block[entries.coords] = entries.data
        return block


class PolarsBlocks(FrameBlocks):
    """Polars converts one block at a time, whatever the frame's chunks, nulls and dtypes."""

    def __init__(self, native: Any, polars: Any) -> None:
        self.array, self.shape, self.ndim = native, native.shape, 2
        names = {str(dtype).lower().replace("boolean", "bool") for dtype in set(native.dtypes)}
        self.dtype = np.dtype(max(WORKING_DTYPES.get(name, "float64") for name in names))
        if len(names) > 1:
            self.epsilons = _get_epsilons(
                WORKING_DTYPES.get(str(dtype).lower(), "float64") for dtype in native.dtypes
            )
        self.integer_columns = []
        if names & {"int64", "uint64"}:
            wide = polars.Int64, polars.UInt64
            self.integer_columns = [j for j, dtype in enumerate(native.dtypes) if dtype in wide]
        needs_cast = names != {self.dtype.name}
        self._cast_dtype = getattr(polars, self.dtype.name.title()) if needs_cast else None

    def __getitem__(self, index: Any) -> np.ndarray:
        rows, columns = to_row_and_column_slices(index)
        block = self.array[rows] if columns == slice(None) else self.array[rows, columns]
        return np.asarray((block.cast(self._cast_dtype) if self._cast_dtype else block).to_numpy())

    def read_integers(self, rows: slice, column: int) -> np.ndarray:
        return np.asarray(self.array.to_series(column)[rows].fill_null(0).to_numpy())


NUMBER_TYPES = (numbers.Real, Decimal, np.bool_)
# By name, so that pandas is not imported.
NULL_TYPE_NAMES = ("NoneType", "NAType", "NaTType", "MaskedConstant")
# Up to this many rows, a copy is faster than creating a view of each column.
MAX_COPIED_ROWS = 1024


def is_null(item: Any) -> bool:
    return type(item).__name__ in NULL_TYPE_NAMES or (isinstance(item, float) and item != item)


def convert_objects_to_numbers(items: np.ndarray, name: str) -> np.ndarray | None:
    """Return float64 values with NaN for nulls, or None if an item is not a number or a null.

    If float64 would round an integer, the result is int64 or uint64, with its nulls masked.
    """
    types = set(map(type, items.flat))
    null_types = {each for each in types if each.__name__ in NULL_TYPE_NAMES}
    if np.timedelta64 in types or not all(issubclass(t, NUMBER_TYPES) for t in types - null_types):
        return None
    if null_types:
        nulls = np.fromiter(map(null_types.__contains__, map(type, items.flat)), bool, items.size)
        items = np.where(nulls.reshape(items.shape), np.nan, items)
    values = items.astype(np.float64)
    rounded = [
        x
        for x in items[np.abs(values) >= MAX_EXACT_INTEGER]
        if _is_integer(x) and int(x) != float(x)
    ]
    if not rounded:
        return values
    missing = np.isnan(values)
    if all(map(_is_integer, items[~missing])):
        integers: Any = np.frompyfunc(int, 1, 1)(np.where(missing, 0, items))
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= np.min(integers) and np.max(integers) <= np.iinfo(dtype).max:
                return np.ma.MaskedArray(np.array(integers, dtype), missing)
    if all(isinstance(item, Decimal) for item in rounded):
        return values
    raise ValueError(
        f"{name} mixes floats with integers beyond 2**53, or has integers beyond 64 bits, which "
        "would be rounded. Pass a 2-D list or a data frame with those integers in int64 columns "
        "of their own, or convert them to floats."
    )


def _is_integer(item: Any) -> bool:
    if isinstance(item, Decimal):
        return item.is_finite() and item == item.to_integral_value()
    return isinstance(item, numbers.Integral)


def read_frame_values(
    frame: Any, name: str, columns: list[int] | None = None
) -> Array | LazyBlocks:
    """Return `columns`, or all columns, of a narwhals frame, with NaN for missing values."""
    if frame.implementation.is_pandas():
        return _read_pandas_values(frame.to_native(), name, columns)
    frame = frame if columns is None else frame[:, columns]
    # Wrapping each column takes narwhals several times as long as reading it natively.
    native, library = frame.to_native(), frame.implementation
    if library.is_polars():
        polars = library.to_native_namespace()
        dtype_classes = set(map(type, native.dtypes))
        if not dtype_classes <= {polars.Float32, polars.Float64}:
            native = _convert_polars_columns(frame, name, polars)
        elif len(native) > MAX_COPIED_ROWS:
            with suppress(RuntimeError):  # a column has nulls, or is in several chunks
                arrays = [column.to_numpy(allow_copy=False) for column in native.iter_columns()]
                return ColumnBlocks(arrays, len(frame))
        elif len(dtype_classes) == 1:
            return np.asarray(native.to_numpy())
        return PolarsBlocks(native, polars)
    arrays = [read_column(series, name) for series in frame.iter_columns()]
    return ColumnBlocks(_require_numeric_columns(frame.columns, arrays, name), len(frame))


def _convert_polars_columns(frame: Any, name: str, polars: Any) -> Any:
    """Return the native frame with the columns that a cast to floats would misread converted."""
    labels = [
        label
        for label, dtype in frame.schema.items()
        if not is_numeric_dtype(dtype)
        or (_is_wide_decimal(dtype) and _exceeds_exact_integer_range(frame[label]))
    ]
    if not labels:
        return frame.to_native()
    arrays = [read_column(frame.get_column(label), name) for label in labels]
    converted = [
        polars.Series(label, np.asarray(array)).scatter(np.flatnonzero(np.ma.getmask(array)), None)
        for label, array in zip(labels, _require_numeric_columns(labels, arrays, name), strict=True)
    ]
    return frame.to_native().with_columns(converted)


def _read_pandas_values(native: Any, name: str, columns: list[int] | None) -> Array | LazyBlocks:
    # pandas cannot select big-endian columns together.
    if columns is not None and all(getattr(each, "isnative", True) for each in set(native.dtypes)):
        native, columns = native.iloc[:, columns], None
    if columns is None and _is_backed_by_one_array(native):
        return np.asarray(native.to_numpy())
    items = list(native.items())
    items = items if columns is None else [items[j] for j in columns]
    sparse = {j: column.array for j, (_, column) in enumerate(items) if _can_stay_sparse(column)}
    arrays: list[Any] = [
        _broadcast_fill_value(sparse[j]) if j in sparse else _read_native_column(column, name)
        for j, (_, column) in enumerate(items)
    ]
    arrays = _require_numeric_columns([label for label, _ in items], arrays, name)
    n = len(native)
    return SparseColumnBlocks(arrays, n, sparse) if sparse else ColumnBlocks(arrays, n)


def _is_sparse_dtype(dtype: Any) -> bool:
    return type(dtype).__name__ == "SparseDtype"


def _can_stay_sparse(column: Any) -> bool:
    """Return whether `column` is a sparse pandas column whose values convert to floats exactly."""
    if not _is_sparse_dtype(dtype := column.dtype) or dtype.subtype.kind not in "biuf":
        return False
    values = np.append(column.array.sp_values, _get_fill_value(dtype))
    return dtype.subtype.kind == "f" or not _has_values_beyond_2_pow_53(values)


def _get_fill_value(dtype: Any) -> float:
    return np.nan if is_null(dtype.fill_value) else float(dtype.fill_value)


def _broadcast_fill_value(array: Any) -> np.ndarray:
    dtype = WORKING_DTYPES[array.dtype.subtype.name]
    return np.broadcast_to(np.array(_get_fill_value(array.dtype), dtype), len(array))


def read_series_values(native: Any, name: str) -> np.ndarray:
    """Return the values of a native series, as `read_column` returns them."""
    if (values := _read_native_column(native, name)) is None:
        raise TypeError(
            f"{name} is a series whose items are neither real numbers nor 1-D lists of them. "
            "Drop its other items, or encode them as numbers."
        )
    return values


def _read_native_column(native: Any, name: str) -> np.ndarray | None:
    dtype = getattr(native, "dtype", None)
    if _is_sparse_dtype(dtype) or isinstance(dtype, np.dtype):
        values = np.asarray(native.to_numpy())
        if values.dtype.kind in "biuf":  # narwhals supports only some of these dtypes
            return values
        if values.dtype == object:
            return convert_objects_to_numbers(values, name)
    import narwhals.stable.v2 as nw

    return read_column(nw.from_native(native, series_only=True), name)


def read_column(series: Any, name: str) -> np.ndarray | None:
    """Return a narwhals series' values with NaN for nulls, or None if they are not numbers.

    If NaN would round the integers beside it, the result is a masked integer array.
    """
    import narwhals.stable.v2 as nw

    if not is_numeric_dtype(dtype := series.dtype):
        if series.null_count() == len(series):
            return np.broadcast_to(np.nan, len(series))
        return convert_objects_to_numbers(series.to_numpy(), name) if dtype == nw.Object else None
    if _is_wide_decimal(dtype):
        if _exceeds_exact_integer_range(series):
            items = [item if item is None else Decimal(item) for item in series.to_list()]
            return convert_objects_to_numbers(np.array(items, object), name)
        series = series.cast(nw.Float64)
    values = series.to_numpy()
    if (
        values.dtype.kind == "f"
        and dtype in (nw.Int64, nw.UInt64)
        and _has_values_beyond_2_pow_53(values)
    ):
        return np.ma.MaskedArray(series.fill_null(0).to_numpy(), np.isnan(values))
    return np.asarray(series.cast(nw.Float32).to_numpy() if values.dtype == object else values)


def is_numeric_dtype(dtype: Any) -> bool:
    return bool(dtype.is_numeric() or dtype.is_boolean())


def _is_wide_decimal(dtype: Any) -> bool:
    """Return whether `dtype` is a decimal or 128-bit integer dtype, which NumPy lacks."""
    return type(dtype).__name__ in ("Decimal", "Int128", "UInt128")


def _exceeds_exact_integer_range(series: Any) -> bool:
    return any(abs(extreme or 0) >= MAX_EXACT_INTEGER for extreme in (series.min(), series.max()))


def _has_values_beyond_2_pow_53(values: np.ndarray) -> bool:
    return bool(np.fmax.reduce(np.abs(values), initial=0) >= MAX_EXACT_INTEGER)


def _require_numeric_columns(labels: list[Any], arrays: list[Any], name: str) -> list[Any]:
    """Return `arrays`, in which None marks a column that could not be converted."""
    if invalid := [label for label, array in zip(labels, arrays, strict=True) if array is None]:
        raise TypeError(
            f"{name} has columns that are not stored as plain numbers: {format_labels(invalid)}. "
            "Drop them, or encode them as real numbers. If one is a column of lists, such as "
            f"embeddings, pass it alone, as {name}[label]."
        )
    return arrays


def _is_backed_by_one_array(native: Any) -> bool:
    """Return whether a pandas frame's `to_numpy` is a numeric view, and not a copy."""
    dtypes = set(native.dtypes.tolist())
    if len(dtypes) != 1 or not isinstance(dtype := dtypes.pop(), np.dtype):
        return False
    first_row = native.iloc[:1]
    is_view = np.may_share_memory(first_row.to_numpy(), first_row.to_numpy())
    return dtype.kind in "biuf" and bool(is_view)
