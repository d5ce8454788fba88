"""Input whose features lie along `axis`, and whose other axes all index rows."""

import operator
from typing import Any

import numpy as np
from array_api_compat import is_dask_array

from anypca._backends import enter_compute_context
from anypca._backends.arrays import Array, get_namespace
from anypca._backends.sparse import is_sparse
from anypca._blockwise.dask import merge_leading_axes
from anypca._blockwise.views import (
    convert_foreign_masked_array,
    move_axis,
    move_features_last,
    view_as_rows,
)
from anypca._inputs import is_batch_iterable, to_output_array, to_source
from anypca._inputs.frames.frame import align_to_rows, is_frame, is_series
from anypca._inputs.labeled import attach_feature_labels
from anypca._inputs.source import InputOptions, RowMap
from anypca._inputs.validation import create_input_type_error


def validate_axis(axis: Any) -> int | None:
    if axis is None:
        return None
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"axis must be one integer, such as 1 or -1, not {axis!r}.")
    return operator.index(axis)


def flatten_to_rows(
    X: Any,
    axis: int | None,
    weights: Any = None,
    *,
    copy: bool = False,
    allow_missing: bool = False,
) -> tuple[Any, Any]:
    """Return X as 2-D rows, and `weights`, which have X's other axes, as one for each row.

    With `copy`, the rows are an array and not `LazyBlocks`, even if that copies X.
    """
    if axis is None:
        return X, weights
    if is_batch_iterable(X):
        raise create_input_type_error(X, "X")
    if is_frame(X):
        require_frame_axis(axis)
        return X, weights
    array = _get_array(X, InputOptions(allow_missing=allow_missing))
    if array.ndim == 2 and _normalize_axis(axis, array) == 1:
        return X, weights
    moved = move_feature_axis(array, axis)
    weights = align_to_rows(weights, X, "weights", axis)
    if weights is not None and array.ndim > 2:
        weights = flatten_weights(weights, tuple(moved.shape[:-1]), axis)
    if copy or is_dask_array(moved) or np.ma.isMaskedArray(moved):
        rows = _collapse_leading_axes(moved, (-1, moved.shape[-1]))
    else:
        rows = view_as_rows(moved)
    return attach_feature_labels(rows, X, axis), weights


def flatten_weights(weights: Any, row_shape: tuple[int, ...], axis: int) -> Array:
    """Return `weights` as a vector. They must have `row_shape`: X's shape without `axis`."""
    weights = _get_array(weights, InputOptions("weights"))
    if tuple(weights.shape) != row_shape:
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, but with the features on axis {axis}, the "
            f"rows have {row_shape}. Pass weights of shape {row_shape}."
        )
    return weights if weights.ndim == 1 else _collapse_leading_axes(weights[...], (-1,))


def transform_input(
    X: Any,
    row_map: RowMap,
    options: InputOptions,
    *,
    axis: int | None = None,
    dtype: Any = None,
    out: Any = None,
    device: str | None = None,
    keeps_result_axis_last: bool = False,
) -> Any:
    """Return `row_map` of the vectors along X's `axis`, in X's type of container or in `out`.

    The results replace that axis, unless `keeps_result_axis_last`.
    """
    if is_batch_iterable(X) and not _is_stackable(X):
        raise TypeError(
            f"{options.name} is an iterable of batches, but a model's methods take one batch at a "
            "time. Loop over it, as in [model.transform(x) for x in loader], or with "
            "`for x, *_ in loader` if its batches are like [x, y]."
        )
    output = None if out is None else to_output_array(out)
    # The features of a frame or series are matched by name, so `axis` does not apply.
    if axis is None or axis == -1 or is_frame(X) or is_series(X):
        results = _transform_last_axis(X, row_map, options, dtype, output, device)
        return results if out is None else out

    array = _get_array(X, InputOptions(allow_missing=options.allow_missing))
    feature_axis = 0 if array.ndim == 1 else _normalize_axis(axis, array)
    if feature_axis == array.ndim - 1:
        return transform_input(X, row_map, options, dtype=dtype, out=out, device=device)
    if output is not None:
        if output.ndim != array.ndim:
            raise ValueError(f"out must be an array of {array.ndim} axes, not {output.ndim}.")
        output = move_features_last(output, feature_axis)
    try:
        rows = attach_feature_labels(move_feature_axis(array, feature_axis), X, feature_axis)
        results = _transform_last_axis(rows, row_map, options, dtype, output, device)
    except ValueError as error:  # its shapes and indices are those of the moved array
        raise ValueError(f"With axis {axis} moved last: {error}") from error
    if out is not None:
        return out
    if keeps_result_axis_last or results.ndim < array.ndim:
        return results
    return move_axis(results, results.ndim - 1, feature_axis)


def _transform_last_axis(
    X: Any, row_map: RowMap, options: InputOptions, dtype: Any, out: Array, device: str | None
) -> Any:
    source = to_source(X, options).with_device(device)
    with source.enter_compute_context():
        return source.transform_rows(row_map, dtype, out)


def _is_stackable(batches: Any) -> bool:
    """Return whether `batches` is a list of arrays of one shape, and so also one array."""
    if not isinstance(batches, list | tuple):
        return False
    items: list[Any] = []
    for batch in batches:
        items.extend(batch if isinstance(batch, list | tuple) else [batch])
    shapes = {getattr(item, "shape", None) for item in items}
    return len(shapes) == 1 and not any(map(is_frame, items))


def require_frame_axis(axis: int) -> None:
    if axis not in (1, -1):
        raise ValueError(
            f"A frame's features are its columns, but axis is {axis}. Pass X.T for pandas or "
            "X.transpose() for Polars, and omit axis."
        )


def move_feature_axis(array: Array, axis: int) -> Array:
    """Return a view with `axis` last, or `array` itself if it already is."""
    if (axis := _normalize_axis(axis, array)) == array.ndim - 1:
        return array
    return array.T if is_sparse(array) else move_features_last(array, axis)


def _get_array(value: Any, options: InputOptions) -> Array:
    """Return `value` as an array whose axes can be moved. Masks and sparsity are preserved."""
    if is_sparse(value) or (isinstance(value, np.ndarray) and value.dtype != object):
        return convert_foreign_masked_array(value)
    return to_source(value, options).array


def _normalize_axis(axis: int, array: Array) -> int:
    """Return `axis` as a non-negative index."""
    if array.ndim < 2 or not -array.ndim <= axis < array.ndim:
        raise ValueError(
            f"axis is {axis}, but X has shape {tuple(array.shape)}. Name the axis that holds the "
            "features, in an array that has at least one other."
        )
    return int(axis % array.ndim)


def _collapse_leading_axes(array: Array, shape: tuple[int, ...]) -> Array:
    """Merge the leading axes. `shape` is `(-1,)` or `(-1, d)`."""
    if is_dask_array(array):
        return merge_leading_axes(array, array.ndim - len(shape) + 1)
    with enter_compute_context(array):
        return get_namespace(array).reshape(array, shape)
