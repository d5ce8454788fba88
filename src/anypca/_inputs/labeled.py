"""Adapters for data frames, series and xarray's DataArray, whose columns are matched by name."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import is_dask_array

from anypca._backends import enter_compute_context
from anypca._backends.arrays import Array, to_numpy
from anypca._blockwise.integers import round_to_integers
from anypca._blockwise.views import MaskedBlocks, take_features
from anypca._inputs.arrays import DenseSource
from anypca._inputs.containers import (
    adapt_file,
    read_list_column,
    set_reshape_hint,
    to_array_source,
)
from anypca._inputs.dask import DaskSource, adapt_dask
from anypca._inputs.frames import frame as frames
from anypca._inputs.frames.names import (
    Names,
    TitledNames,
    attach_index_level_titles,
    find_column_indices,
    to_label_keys,
)
from anypca._inputs.source import InputOptions, RowMap, RowSource
from anypca._inputs.validation import MAX_EXACT_INTEGER


def adapt_frame(X: Any, options: InputOptions) -> DenseSource | None:
    return FrameSource(X, options) if frames.is_frame(X) else None


class FrameSource(DenseSource):
    """A data frame of any library. Its results are frames or series with the same index."""

    def __init__(self, native: Any, options: InputOptions) -> None:
        names, only_column = options.columns, frames.get_only_column(native, options.name)
        list_rows = None if only_column is None else read_list_column(only_column, options)
        if callable(names):
            names = (
                names(frames.get_column_labels(native, options.name)) if list_rows is None else None
            )
        self._frame = frames.Frame(native, options.name, names, list_rows)
        super().__init__(self._frame.values, options, names=self._frame.names)
        self.original_width = len(native.columns) if list_rows is None else None

    def transform_rows(self, row_map: RowMap, dtype: Any = None, out: Array = None) -> Any:
        results = super().transform_rows(row_map, dtype, out)
        if row_map.is_imputation:
            return results
        # After a weighted fit, missing values can remain in rows of weight 0.
        if self.options.weights is None and not self.options.allow_missing:
            first_column = results[:, 0] if row_map.output_width else results
            self._frame.require_finite_rows(to_numpy(first_column))
        return self._frame.wrap_result(results, row_map.output_labels) if out is None else out

    def transform_and_sum_squares(self, row_map: RowMap) -> tuple[Any, np.ndarray]:
        results, squares = super().transform_and_sum_squares(row_map)
        return self._frame.wrap_result(results, row_map.output_labels), squares

    def _impute_rows(self, row_map: RowMap) -> Any:
        frame = self._frame
        if frame.names is None:
            return frames.replace_list_column(frame.narwhals_frame, super()._impute_rows(row_map))
        offset, deviations = self._impute_rows_minus_offset(row_map)
        dtypes, new_columns = frames.get_float_dtypes(frame.narwhals_frame), {}
        if frame.column_indices is None and not offset.any() and set(dtypes) == {deviations.dtype}:
            return frame.wrap_result(deviations, frame.names)
        for j, position in enumerate(frame.column_indices or range(self.shape[1])):
            values, dtype = deviations[:, j], dtypes[position]
            if dtype is None or offset[j]:
                values = self._fill_column(j, values, offset[j])
            if values is not None:
                new_columns[position] = (
                    values if dtype is None else values.astype(dtype, copy=False)
                )
        return frames.replace_columns(frame.narwhals_frame, new_columns)

    def _fill_column(self, j: int, deviations: np.ndarray, offset: float) -> np.ndarray | None:
        """Return column j with offset + deviations where it is missing, or None if unchanged."""
        X = self.array
        values: np.ndarray = X[0 : X.shape[0], j : j + 1][:, 0]
        if not (is_missing := np.isnan(values)).any():
            return None
        is_integer = j in getattr(X, "integer_columns", ())
        if not (is_integer and (abs(values) >= MAX_EXACT_INTEGER).any()):
            return np.asarray(np.where(is_missing, deviations + float(offset), values))
        if np.isnan(deviations[is_missing]).any():  # the model has no data for this column
            return None
        values = np.array(X.read_integers(slice(None), j))
        values[is_missing] = round_to_integers(deviations[is_missing], offset, values.dtype)
        return values


def adapt_series(X: Any, options: InputOptions) -> DenseSource | None:
    """Adapt a series of equal-length vectors as a matrix, and any other series as one row."""
    if not frames.is_series(X := frames.wrap_arrow_array(X)):
        return None
    if (rows := read_list_column(X, options)) is not None:
        return DenseSource(rows, options)
    names, index = options.columns, frames.get_pandas_row_index(X)
    if callable(names):
        names = None if index is None else names(tuple(index))
    values = frames.read_series(X, options.name, names)
    row = MaskedBlocks(values) if np.ma.isMaskedArray(values) else values
    source = (
        DenseSource(row, options) if index is None else PandasSeriesSource(row, options, X, names)
    )
    return set_reshape_hint(source)


class PandasSeriesSource(DenseSource):
    """A pandas series. A result that has one value for each feature keeps its labels."""

    def __init__(self, row: Array, options: InputOptions, series: Any, names: Names | None) -> None:
        super().__init__(row, options)
        self._series, self._selected_names = series, names

    def transform_rows(self, row_map: RowMap, dtype: Any = None, out: Array = None) -> Any:
        results, series = super().transform_rows(row_map, dtype, out), self._series
        if not self.options.has_per_feature_result:
            return results
        indices = np.arange(len(series))
        if self._selected_names is not None:
            indices = indices[find_column_indices(self._selected_names, tuple(series.index), "X")]
        if not row_map.is_imputation:
            return type(series)(results, series.index[indices], name=series.name)
        is_missing, values = np.isnan(self.array[...]), series.to_numpy(object, copy=True)
        values[indices[is_missing]] = results[is_missing].tolist()
        keeps_dtype = series.dtype.kind in "fO" or not is_missing.any() or results.dtype.kind != "f"
        dtype = series.dtype if keeps_dtype else results.dtype
        return type(series)(values, series.index, dtype, series.name)


def is_list_column(value: Any) -> bool:
    """Return whether `value` is a series of equal-length vectors, such as embeddings."""
    series = frames.wrap_arrow_array(value)
    options = InputOptions(allow_missing=True)
    return frames.is_series(series) and read_list_column(series, options) is not None


def adapt_list_columns(X: Any, options: InputOptions) -> RowSource | None:
    """Adapt a list of series of embeddings as the stack of their matrices."""
    if not (isinstance(X, list | tuple) and X and is_list_column(X[0])):
        return None
    item_options = InputOptions(options.name, allow_missing=options.allow_missing)
    sources = [adapt_series(item, item_options) for item in X]
    matrices = [source.array if source else item for source, item in zip(sources, X, strict=True)]
    return to_array_source(matrices, options)


@dataclass(frozen=True)
class LabeledRows:
    """A DataArray's values after a change of axes, with the coordinate of their last axis."""

    values: Array
    coordinate: Any


def attach_feature_labels(values: Array, X: Any, axis: int) -> Any:
    """Return `values`, whose last axis is X's `axis`, with any coordinate that X has there."""
    coordinate = frames.get_coordinate(X, axis)
    return values if coordinate is None else LabeledRows(values, coordinate)


def adapt_data_array(X: Any, options: InputOptions) -> RowSource | None:
    if isinstance(X, LabeledRows):
        return _select_features_by_coordinate(
            _adapt_dask_or_array(X.values, options), X.coordinate, options
        )
    if not frames.is_data_array(X):
        return None
    # xarray has no public test for this, and `data` would load the whole file.
    variable = getattr(X, "variable", X)
    is_on_disk = type(variable._data).__module__.startswith("xarray") and not variable._in_memory
    source = (is_on_disk and adapt_file(X, options)) or _adapt_dask_or_array(X.data, options)
    # The coordinate of a vector, such as weights, is needed only to match it to names.
    if X.ndim == len(source.shape) and (X.ndim > 1 or options.columns is not None):
        source = _select_features_by_coordinate(source, frames.get_coordinate(X, -1), options)
    if X.ndim > 2:
        source.reshape_hint = (
            f"X.stack(features={X.dims[1:]}) if each {X.dims[0]!r} is one row, or "
            f"X.stack(rows={X.dims[:-1]}).T if {X.dims[-1]!r} holds the features"
        )
    elif X.ndim < 2:
        source.reshape_hint = 'X.expand_dims("features", -1) if it is a single feature'
    return source


def _adapt_dask_or_array(values: Any, options: InputOptions) -> RowSource:
    return adapt_dask(values, options) or to_array_source(values, options)


def _select_features_by_coordinate(
    source: RowSource, coordinate: Any, options: InputOptions
) -> RowSource:
    """Return a source of `options.columns`, named by the labels of `coordinate`."""
    names = options.columns
    if coordinate is None:
        return source
    if isinstance(names, TitledNames) and coordinate.equals(names.coordinate):
        source.names = names
        return source
    labels = attach_index_level_titles(tuple(coordinate.tolist()), coordinate.names)
    if isinstance(labels, TitledNames):
        labels.coordinate = coordinate
    names = names(labels) if callable(names) else names
    if names is not None and not _are_names_equal(names, labels):
        order = find_column_indices(names, labels, options.name)
        if options.has_per_feature_result:
            raise ValueError(
                f"{options.name}'s feature coordinate differs from model.feature_names in order "
                "or length, and this method returns an array with no labels. Pass "
                f"{options.name}.sel({{{coordinate.name!r}: list(model.feature_names)}})."
            )
        if isinstance(source, DaskSource):
            source = DaskSource(source.array[..., order], options)
        else:
            source = DenseSource(take_features(source.array, np.array(order)), options)
        source.original_width = len(labels)
    source.names = names or labels
    return source


def _are_names_equal(names: Names, labels: Names) -> bool:
    # Comparing the tuples is much faster than building their keys, but pandas.NA raises.
    with suppress(TypeError, ValueError):
        if names == labels:
            return True
    return to_label_keys(names) == to_label_keys(labels)


def split_results(results: Any, split: Callable[[Array], dict[str, Array]]) -> dict[str, Any]:
    """Return `split` of a transform's `results`. For a frame, each vector becomes a series."""
    if frames.is_frame(results):
        frame = frames.Frame(results)
        vectors = split(frame.values[0 : frame.values.shape[0], :])
        return {name: frame.wrap_result(vector, name) for name, vector in vectors.items()}
    if is_dask_array(results):
        return split(results)
    with enter_compute_context(results):
        return split(results)


def results_to_numpy(results: Any) -> np.ndarray:
    """Return a transform's `results`, in any container, as a float64 NumPy array."""
    if frames.is_frame(results):
        values = frames.Frame(results).values
        results = values[0 : values.shape[0], :]
    elif is_dask_array(results):
        results = results.compute()
    with enter_compute_context(results):
        return to_numpy(results).astype(float, copy=False)
