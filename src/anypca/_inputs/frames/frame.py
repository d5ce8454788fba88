"""Recognizing frames, series and DataArrays, aligning them by label, and building results."""

import functools
import importlib
import importlib.util
import sys
from collections import defaultdict
from typing import Any, Literal, TypeAlias

import numpy as np

from anypca._backends.arrays import Array
from anypca._backends.global_state import FORK_LOCK
from anypca._inputs.frames.names import (
    Names,
    attach_index_level_titles,
    find_column_indices,
    format_labels,
    get_index_level_titles,
    normalize_labels,
    require_unique_labels,
    to_label_keys,
)
from anypca._inputs.frames.values import read_frame_values, read_series_values

FrameLibrary: TypeAlias = Literal["pandas", "polars", "pyarrow"]


def is_data_array(value: Any) -> bool:
    xarray = hasattr(type(value), "dims") and sys.modules.get("xarray")
    return bool(xarray and isinstance(value, xarray.DataArray | xarray.Variable))


def get_coordinate(array: Any, axis: int) -> Any:
    """Return the coordinate of a DataArray's axis as a pandas index, or None if there is none."""
    if not (is_data_array(array) and hasattr(type(array), "coords") and array.ndim):
        return None
    dimension, coordinates = array.dims[axis], array.coords
    return coordinates.variables[dimension].to_index() if dimension in coordinates else None


def get_pandas_row_index(value: Any) -> Any:
    """Return the row labels of a pandas frame or series, or None for any other type."""
    index = getattr(value, "index", None) if hasattr(type(value), "iloc") else None
    return index if hasattr(index, "get_indexer") else None


def get_row_index(value: Any, axis: int = 0) -> Any:
    """Return a DataArray's coordinate or a pandas object's row index, or None for other types."""
    return get_coordinate(value, axis) if is_data_array(value) else get_pandas_row_index(value)


def align_to_rows(values: Any, X: Any, name: str, feature_axis: int = -1) -> Any:
    """Return a pandas series or a DataArray with one value for each row of X, in X's order.

    If either has no labels, `values` is returned unchanged.
    """
    if is_data_array(values) or (hasattr(type(values), "iloc") and values.ndim == 1):
        row_axes = [0]
        if is_data_array(X) and X.ndim > 1:
            row_axes = [axis for axis in range(X.ndim) if axis != feature_axis % X.ndim]
            dimensions = [X.dims[axis] for axis in row_axes]
            if is_data_array(values) and set(values.dims) == set(dimensions):
                values = values.transpose(*dimensions)
        for axis, row_axis in enumerate(row_axes if values.ndim == len(row_axes) else ()):
            values = _reindex_axis(values, axis, get_row_index(X, row_axis), name)
    return values


def _reindex_axis(values: Any, axis: int, index: Any, name: str) -> Any:
    if index is None or (labels := get_row_index(values, axis)) is None or labels.equals(index):
        return values
    hint = f"Give it the labels of the rows, or pass {name}.to_numpy() to match by position."
    if not labels.is_unique:
        raise ValueError(f"{name} is matched to the rows by index, but repeats labels. {hint}")
    order = (
        labels.get_indexer(index) if labels.nlevels == index.nlevels else np.full(len(index), -1)
    )
    if (order < 0).any():
        absent = format_labels(index[order < 0])
        raise ValueError(f"{name} is matched to the rows by index, but lacks {absent}. {hint}")
    if is_data_array(values):
        return values.isel({values.dims[axis]: order})
    return _take_from_series(values, order)


def _take_from_series(series: Any, order: Any) -> Any:
    if isinstance(series.dtype, np.dtype) and not series.dtype.isnative:  # pandas would refuse
        series = series.astype(series.dtype.newbyteorder())
    return series.iloc[order]


def is_frame(value: Any) -> bool:
    # The type is tested, because a lazy frame would compute its columns.
    return hasattr(type(value), "columns")


def is_series(value: Any) -> bool:
    if not (hasattr(type(value), "to_frame") or hasattr(type(value), "num_chunks")):
        return False
    return bool(_import_narwhals().dependencies.is_into_series(value))


@functools.cache
def _import_narwhals() -> Any:
    """Every frame and series reaches this before any other import of narwhals."""
    with FORK_LOCK:
        import narwhals.stable.v2 as nw

    return nw


def wrap_arrow_array(value: Any) -> Any:
    """Return an Arrow `Array` as a `ChunkedArray`, which narwhals takes for a series."""
    arrow = hasattr(type(value), "null_count") and sys.modules.get("pyarrow")
    return arrow.chunked_array([value]) if arrow and isinstance(value, arrow.Array) else value


def get_only_column(native: Any, name: str) -> Any:
    """Return the native series of a frame that has exactly one column, and otherwise None."""
    if getattr(native, "shape", None) is None or native.shape[1:] != (1,):
        return None
    return next(_to_eager_frame(native, name).iter_columns()).to_native()


class Frame:
    """The columns `names` of a native frame, or all of them. `values` has NaN for missing values.

    `list_rows` is the matrix that the frame's only column holds, if that is a column of lists. Its
    features have no names.
    """

    def __init__(
        self, native: Any, name: str = "X", names: Names | None = None, list_rows: Array = None
    ) -> None:
        self.narwhals_frame = _to_eager_frame(native, name)
        self._index = get_pandas_row_index(native)
        self._argument_name = name
        self.names: Names | None = None
        self.column_indices: list[int] | None = None  # of the selected columns, unless they are all
        self.values: Array = list_rows
        if list_rows is None:
            titles = None if self._index is None else native.columns.names
            self.names = attach_index_level_titles(
                normalize_labels(self.narwhals_frame.columns), titles
            )
            keys = to_label_keys(self.names)
            require_unique_labels(keys, name)
            if names is not None and to_label_keys(names) != keys:
                self.column_indices = find_column_indices(names, keys, name)
                self.names = names
            self.values = read_frame_values(self.narwhals_frame, name, self.column_indices)

    def wrap_result(self, values: np.ndarray, names: Names | str) -> Any:
        """Return `values` as a frame of this library and index, or for one name, as a series."""
        import narwhals.stable.v2 as nw

        backend, index = self.narwhals_frame.implementation, self._index
        if index is not None:
            pandas = backend.to_native_namespace()
            if isinstance(names, str):
                return pandas.Series(values, index, name=names, copy=False)
            return pandas.DataFrame(values, index, _create_pandas_index(pandas, names), copy=False)
        if isinstance(names, str):
            return nw.new_series(names, values, backend=backend).to_native()
        labels = tuple(map(str, names))
        require_unique_labels(labels, "The result")
        columns = dict(zip(labels, np.ascontiguousarray(values.T), strict=True))
        return nw.from_dict(columns, backend=backend).to_native()

    def require_finite_rows(self, results: np.ndarray) -> None:
        """Raise for a non-finite entry, reading only the rows whose `results` are not finite."""
        for row in np.flatnonzero(~np.isfinite(results)).tolist():
            values = self.values[row : row + 1, :][0]
            if (is_invalid := ~np.isfinite(values)).any():
                column = int(is_invalid.argmax())
                description = "a missing value" if np.isnan(values[column]) else "infinity"
                label = self.names[column] if self.names else column
                raise ValueError(
                    f"{self._argument_name} has {description} at row {row}, column {label!r}. "
                    "Fill in such entries, or drop their rows."
                )


def _create_pandas_index(pandas: Any, names: Names) -> Any:
    index, titles = pandas.Index(list(names)), get_index_level_titles(names)
    return index.set_names(list(titles)) if titles and len(titles) == index.nlevels else index


def get_column_labels(native: Any, name: str) -> Names:
    return normalize_labels(_to_eager_frame(native, name).columns)


def read_series(native: Any, name: str, names: Names | None = None) -> np.ndarray:
    """Return a series' values. A pandas series is a labeled row, from which `names` are taken."""
    if names is not None and (labels := get_pandas_row_index(native)) is not None:
        native = _take_from_series(native, find_column_indices(names, to_label_keys(labels), name))
    return read_series_values(native, name)


def align_row_features(X: Any, names: Names | None = None) -> Any:
    """Reorder each of a list of pandas rows or DataArrays by `names`, or else by the first.

    A row with other labels, such as a window of a time series, is unchanged.
    """
    if not (isinstance(X, list | tuple) and X) or (first := _get_feature_labels(X[0])) is None:
        return X
    order = to_label_keys(first if names is None else names)

    def reorder_row(row: Any) -> Any:
        labels = order if (index := _get_feature_labels(row)) is None else to_label_keys(index)
        if labels == order or len(labels) != len(order) or set(labels) != set(order):
            return row
        if is_data_array(row):
            return row[..., find_column_indices(order, labels, "X")]
        return read_series(row, "X", order)

    return [*map(reorder_row, X)]


def _get_feature_labels(row: Any) -> Any:
    return get_pandas_row_index(row) if is_series(row) else get_coordinate(row, -1)


def _to_eager_frame(native: Any, name: str) -> Any:
    nw = _import_narwhals()
    if (arrow := nw.dependencies.get_pyarrow()) and isinstance(native, arrow.RecordBatch):
        native = arrow.table(native)
    try:
        frame = nw.from_native(native)
    except nw.exceptions.DuplicateError:
        is_arrow = arrow and isinstance(native, arrow.Table)
        require_unique_labels(native.column_names if is_arrow else native.columns, name)
        raise
    if not isinstance(frame, nw.DataFrame):
        raise TypeError(f"{name} is a lazy frame. Collect it first, or pass its batches to fit.")
    return frame


def create_labeled_table(
    values: np.ndarray, rows: Names, columns: Names, library: FrameLibrary, title: str
) -> Any:
    """Return `values` as a frame. Without an index, `rows` become a first column named `title`."""
    if importlib.util.find_spec(library) is None:
        raise ModuleNotFoundError(
            f"This table needs {library}, which is not installed. Run pip install {library}, or "
            "set library to one that is: 'pandas', 'polars' or 'pyarrow'.",
            name=library,
        )
    module = importlib.import_module(library)
    if library == "pandas":
        return module.DataFrame(
            values, _create_pandas_index(module, rows), list(columns), copy=False
        )
    data = {title: [*map(str, rows)], **dict(zip(map(str, columns), values.T, strict=True))}
    return module.DataFrame(data) if library == "polars" else module.table(data)


def get_float_dtypes(frame: Any) -> list[np.dtype | None]:
    """Return, for each column of a narwhals frame, its NumPy dtype if it holds plain floats."""
    if frame.implementation.is_pandas():
        dtypes = frame.to_native().dtypes.tolist()
        return [t if isinstance(t, np.dtype) and t.kind == "f" else None for t in dtypes]
    dtypes = list(frame.schema.values())
    floats = {dtype: np.dtype(str(dtype).lower()) for dtype in set(dtypes) if dtype.is_float()}
    return [*map(floats.get, dtypes)]


def replace_columns(frame: Any, columns: dict[int, np.ndarray]) -> Any:
    """Return a native copy of a narwhals frame with new values at these column indices."""
    import narwhals.stable.v2 as nw

    if frame.implementation.is_pandas():
        return _replace_pandas_columns(frame.to_native(), columns)
    labels, native = frame.columns, frame.to_native()
    arrays = {labels[j]: np.ascontiguousarray(values) for j, values in columns.items()}
    replacements = nw.from_dict(arrays, backend=frame.implementation)
    if frame.implementation.is_polars():
        return native.with_columns(replacements.to_native().get_columns())
    if not frame.implementation.is_pyarrow():
        return frame.with_columns(replacements.iter_columns()).to_native()
    for j, column in zip(columns, replacements.to_native().columns, strict=True):
        native = native.set_column(j, native.field(j).with_type(column.type), column)
    return native


def _replace_pandas_columns(native: Any, columns: dict[int, np.ndarray]) -> Any:
    """An extension dtype is kept unless it holds other than floats and the new values are floats.

    Columns of one NumPy dtype are added together, since pandas takes 0.3 ms to replace each.
    """
    import pandas

    dtypes, index = native.dtypes.tolist(), native.index
    order = [j for j in range(len(dtypes)) if j not in columns]
    parts, groups = [native.iloc[:, order]], defaultdict(list)
    for j, values in columns.items():
        becomes_float = dtypes[j].kind != "f" and values.dtype.kind == "f"
        if isinstance(dtypes[j], np.dtype) or becomes_float:
            groups[values.dtype].append(j)
        else:
            parts.append(pandas.Series(values, index, dtypes[j]))
            order.append(j)
    for group in groups.values():
        parts.append(pandas.DataFrame(np.array([columns[j] for j in group]).T, index, copy=False))
        order += group
    result = pandas.concat(parts, axis=1, ignore_index=True).take(np.argsort(order), axis=1)
    result.columns, result.attrs = native.columns, native.attrs
    return result


def replace_list_column(frame: Any, values: np.ndarray) -> Any:
    """Return a native frame like this one, whose only column holds the rows of `values`."""
    import narwhals.stable.v2 as nw

    label, library = frame.columns[0], frame.implementation
    if library.is_pandas():
        native = frame.to_native()
        return type(native)({label: list(values)}, native.index)
    if library.is_polars():
        return library.to_native_namespace().DataFrame({label: values})
    arrow = nw.dependencies.get_pyarrow()
    return arrow.table(
        {label: arrow.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])}
    )
