"""Scores and per-row values in any container, converted to NumPy arrays for plotting."""

from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_array_api_obj, is_dask_array

from anypca._backends import enter_compute_context
from anypca._backends.arrays import to_numpy
from anypca._inputs import to_array
from anypca._inputs.frames.frame import (
    Frame,
    align_to_rows,
    get_column_labels,
    get_coordinate,
    get_pandas_row_index,
    is_frame,
    is_series,
)
from anypca._inputs.frames.names import Names, find_component_columns, find_component_columns_strict


class ScoreColumns(NamedTuple):
    values: Any
    components: list[int]  # each column's 0-based component index
    custom_labels: Names | None  # a frame's column labels, if they do not identify components

    def to_numpy(self, components: list[int]) -> np.ndarray:
        """Return the columns of `components` in float64. No others leave the device."""
        Z, indices = self.values, [self.components.index(component) for component in components]
        if is_dask_array(Z):
            return to_numpy(Z[:, indices].compute()).astype(float)
        with enter_compute_context(Z):
            columns = [to_numpy(Z[:, index : index + 1]) for index in indices]
        return np.concatenate(columns, axis=1, dtype=float)


def read_scores(
    Z: Any, feature_names: Names | None = None, feature_count: int | None = None
) -> ScoreColumns:
    """If `feature_count` is given, a frame of the model's features is rejected."""
    column_indices, labels = None, None
    if (coordinate := get_coordinate(Z, -1)) is not None:
        column_indices = find_component_columns(tuple(coordinate))
        Z = Z[..., list(column_indices.values())] if column_indices else Z
    elif is_frame(Z):
        labels = get_column_labels(Z, "Z")
        if feature_count is None:
            column_indices = find_component_columns(labels)
        else:
            column_indices = find_component_columns_strict(labels, feature_names, feature_count)
        selected = tuple(labels[j] for j in column_indices.values()) if column_indices else None
        Z = Frame(Z, "Z", selected).values
    Z = Z if is_dask_array(Z) else to_array(Z, "Z")
    if len(Z.shape) != 2 or Z.shape[1] == 0:
        raise ValueError(f"Z has shape {tuple(Z.shape)}. Pass scores of shape (rows, components).")
    components = list(column_indices or range(Z.shape[1]))
    return ScoreColumns(Z, components, labels if column_indices is None else None)


def read_vector(values: Any) -> np.ndarray:
    if is_dask_array(values):
        values = values.compute()
    if is_series(values):
        return np.asarray(values.to_numpy())
    return to_numpy(values) if is_array_api_obj(values) else np.asarray(values)


def read_row_values(values: Any, Z: Any, row_count: int, name: str) -> tuple[np.ndarray, list[Any]]:
    """Return `values` aligned to the rows of `Z`, and the categories of their dtype, if any."""
    if isinstance(values, str):
        raise TypeError(f"{name} takes a value for each row, not a name. Pass frame[{values!r}].")
    values = align_to_rows(values, Z, name)
    categories = getattr(getattr(values, "dtype", None), "categories", ())
    values = read_vector(values)
    if values.shape != (row_count,):
        raise ValueError(
            f"{name} has shape {values.shape}, but there are {row_count} rows. Pass one for each."
        )
    return values, list(categories) if np.iterable(categories) else []


def read_row_names(names: Any, Z: Any, row_count: int) -> np.ndarray | None:
    """`names=True` selects a pandas frame's index, or else the row numbers."""
    if names is None or names is False:
        return None
    if names is True:
        index = get_pandas_row_index(Z)
        names = np.arange(row_count) if index is None else index.to_flat_index()
    return read_row_values(names, Z, row_count, "names")[0]


def read_time_axis(X: Any, row_count: int) -> tuple[np.ndarray, str]:
    """Return x coordinates and their label: an increasing index of `X`, or the row numbers."""
    index = get_pandas_row_index(X)
    if index is not None and index.is_monotonic_increasing and index.is_unique:
        index = index.to_timestamp() if hasattr(index, "to_timestamp") else index
        times = np.asarray(index.tz_localize(None) if hasattr(index, "tz") else index)
        if times.dtype.kind in "iufM":
            default_label = "" if times.dtype.kind == "M" else "Row"
            return times, default_label if index.name is None else str(index.name)
    return np.arange(row_count), "Row"
