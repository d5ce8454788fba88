"""Extracting the rows of a batch that is a list or a tuple.

Its items are either fields, like `[x, y]`, of which only the first has the features, or segments,
like a list of sequences, all of which do. Confusing the two would drop rows or fit the labels.
"""

import numbers
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj, is_dask_array

from anypca._backends.arrays import Array, get_dtype_name, get_namespace, to_numpy
from anypca._inputs import to_array
from anypca._inputs.frames.frame import align_row_features, is_data_array, is_frame, is_series
from anypca._inputs.validation import reject_special_tensor

# As in (x, y, mask). A longer list of similar arrays is treated as segments.
MAX_FIELD_COUNT = 3


class BatchUnpacker:
    """Unpacks one iterable's batches. Its loader or an earlier batch may resolve an ambiguity."""

    def __init__(self, batches: Any = None, axis: int = -1) -> None:
        self._axis = axis  # of the features
        collate = getattr(batches, "collate_fn", None)
        # torch's own collation makes a list only of a sample's fields.
        is_collated = getattr(collate, "__name__", None) == "default_collate"
        self._has_fields = is_collated or isinstance(batches, zip)
        self._has_segments = collate in (list, tuple)

    def unpack_weighted(self, batch: Any, weights_index: int | None) -> list[tuple[Any, Any]]:
        """Return each result of `unpack` with its weights: item `weights_index`, or None."""
        if weights_index is None:
            return [(part, None) for part in self.unpack(batch)]
        if (
            isinstance(batch, list)
            and batch
            and not self._has_fields
            and _is_uncollated_sample(batch[0])
        ):
            return [pair for each in batch for pair in self.unpack_weighted(each, weights_index)]
        item_count = len(batch) if isinstance(batch, list | tuple) else 1
        if not 0 < abs(weights_index) < item_count:
            raise ValueError(
                f"weights={weights_index} must be the index of an item after the features, but "
                f"this batch is a {type(batch).__name__} of {item_count} item(s). For batches like "
                "(x, mask), pass weights=1."
            )
        features, weights = batch[0], batch[weights_index]
        if len(shape := _get_shape(weights)) > 2 and self._is_mask_shape(shape, features):
            weights = weights.reshape(
                _get_shape_with_axis_last(_get_shape(features), self._axis)[:-1]
            )
        return [(features, weights)]

    def unpack(self, batch: Any, *, has_weights: bool = False) -> list[Any]:
        """Return the arrays or frames that hold the batch's rows.

        Unless the caller `has_weights`, an item that may be a padding mask is an error.
        """
        if not (isinstance(batch, list | tuple) and batch):
            return [batch]
        if isinstance(batch, list) and not self._has_fields and _is_uncollated_sample(batch[0]):
            # These are samples such as (x, y), which were not collated.
            batch = [
                part
                for sample in batch
                for part in BatchUnpacker(axis=self._axis).unpack(sample, has_weights=has_weights)
            ]
        elif not _get_shape(batch[0]):
            return [batch]
        elif self._has_fields or hasattr(batch, "_fields"):
            return [batch[0] if has_weights else self._get_features_or_reject_mask(batch)]
        elif self._has_segments or _are_all_feature_arrays(batch, self._axis):
            self._has_segments = True
        else:
            return [batch[0] if has_weights else self._get_features_or_reject_mask(batch)]
        if is_series(batch[0]) or (is_data_array(batch[0]) and batch[0].ndim == 1):
            # These are the rows of a frame or DataArray, which may yet be matched by name.
            return [list(batch)]
        if self._axis >= 0 and len(batch) > 1 and len(_get_shape(batch[0])) > 1:
            raise ValueError(
                f"This batch is a list of arrays, so axis={self._axis} may index each array or "
                "their stack. Count the axis from the end, as in -3 for (C, H, W), or pass one "
                "array."
            )
        return [_stack_or_concatenate(batch)] if len(_get_shape(batch[0])) == 1 else list(batch)

    def _get_features_or_reject_mask(self, batch: Any) -> Any:
        """Return item 0. Raise if it has 3 or more axes and another item may be its mask."""
        for index, item in enumerate(batch[1:] if len(_get_shape(batch[0])) > 2 else (), 1):
            if isinstance(item, list) and all(isinstance(row, list) for row in item):
                item = np.array(item, dtype=object)
            shape = _get_shape(item)
            if self._is_mask_shape(shape, batch[0]) and _is_binary(item):
                raise ValueError(
                    f"Item {index} of this batch has shape {shape} and holds only 0 and 1, "
                    "so it may be a padding mask. If it is 1 at the rows to fit, pass "
                    f"weights={index}. If it holds labels, pass only the features, as in "
                    "(batch[0] for batch in loader)."
                )
        return batch[0]

    def _is_mask_shape(self, shape: tuple[int, ...], features: Any) -> bool:
        """Return whether `shape` is that of `features`, with the feature axis absent or 1."""
        leading_shape = _get_shape_with_axis_last(_get_shape(features), self._axis)[:-1]
        return shape == leading_shape or _get_shape_with_axis_last(shape, self._axis) == (
            *leading_shape,
            1,
        )


def is_item_index(weights: Any) -> bool:
    """Return whether `weights` selects an item of each batch, rather than being an array."""
    return isinstance(weights, numbers.Integral) and not isinstance(weights, bool)


def _is_binary(item: Array) -> bool:
    is_eager_array = is_array_api_obj(item) and not is_dask_array(item)
    values = to_numpy(item) if is_eager_array else np.asarray(item)
    return not ((values != 0) & (values != 1)).any()


def extract_batch_features(batch: Any, axis: int = -1) -> Any:
    """Return a single batch's rows as one array or frame. Segments get `axis` moved last."""
    parts = BatchUnpacker(axis=axis).unpack(batch)
    if axis != -1 and len(parts) > 1:
        parts = [get_namespace(part).moveaxis(part, axis, -1) for part in parts]
    return align_row_features(parts[0]) if len(parts) == 1 else _stack_or_concatenate(parts)


def _get_shape(item: Any) -> tuple[int, ...]:
    reject_special_tensor(item)
    return tuple(getattr(item, "shape", ()))


def _is_uncollated_sample(item: Any) -> bool:
    return isinstance(item, tuple) and bool(item) and bool(_get_shape(item[0]))


def _get_shape_with_axis_last(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    if not -len(shape) <= axis < len(shape):
        return shape
    return (*shape[:axis], *shape[axis:][1:], shape[axis])


def _are_all_feature_arrays(items: list[Any] | tuple[Any, ...], axis: int) -> bool:
    shapes = [_get_shape_with_axis_last(_get_shape(item), axis) for item in items]
    is_list, has_many_items = isinstance(items, list), len(items) > MAX_FIELD_COUNT
    if len(items) == 1 or len({len(shape) for shape in shapes}) > 1:
        # One different item among many similar ones is an invalid segment, and not a field.
        similar_count = sum(shape[1:] == shapes[0][1:] and len(shape) > 0 for shape in shapes)
        return is_list and similar_count > MAX_FIELD_COUNT
    if axis >= 0 and is_list and len(shapes[0]) > 1 and not _are_features_and_targets(items):
        return True  # shapes cannot decide, because `axis` may or may not count the list
    is_ragged = len({shape[0] for shape in shapes}) > 1
    if len({shape[-1] for shape in shapes}) > 1:
        # Fields have equal lengths. Ragged items are segments, whose widths are refused later.
        return is_list and is_ragged and len(items) > 2 and (has_many_items or len(shapes[0]) > 1)
    if is_ragged and (is_list or has_many_items):
        return True
    if has_many_items and (is_list or len(shapes[0]) == 1):
        return True
    if not is_ragged and _are_features_and_targets(items):
        return False
    raise ValueError(
        f"This batch is a {type(items).__name__} of {len(items)} arrays of shapes like "
        f"{shapes[0]}, which may be features and their targets, or may all be rows. Pass batch[0] "
        "alone if it holds the features, or else stack or concatenate the items into one array."
    )


def _are_features_and_targets(items: list[Any] | tuple[Any, ...]) -> bool:
    """Return whether floats are followed by integer masks or classes, or frames share no column."""
    if all(map(is_frame, items)):
        names = [set(getattr(item, "column_names", item.columns)) for item in items]
        return not names[0] & names[-1]
    first, *others = (get_dtype_name(getattr(item, "dtype", None)) for item in items)
    return "float" in first and any(name.startswith(("bool", "int", "uint")) for name in others)


def _stack_or_concatenate(items: Any) -> Array:
    """Stack items of one shape, which weights may then match, and otherwise concatenate rows."""
    arrays = [item if is_dask_array(item) else to_array(item) for item in items]
    if any(map(is_frame, items)) or not all(map(is_array_api_obj, arrays)):
        raise TypeError(
            "This batch is a list of frames, sparse matrices or files. Pass them one at a time."
        )
    if len(widths := {tuple(array.shape[-1:]) for array in arrays}) > 1:
        raise ValueError(
            "The items of this batch differ in their number of features: their last axes have the "
            f"shapes {sorted(widths)}. All items must have the same feature count."
        )
    xp = get_namespace(arrays[0])
    if len({tuple(array.shape) for array in arrays}) == 1:
        return xp.stack(arrays)
    return xp.concat([xp.reshape(array, (-1, array.shape[-1])) for array in arrays])
