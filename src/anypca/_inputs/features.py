"""Validation of the arguments `feature_weights` and `feature_names`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj

from anypca._backends.arrays import to_numpy
from anypca._inputs import to_array
from anypca._inputs.frames.frame import is_frame
from anypca._inputs.frames.names import (
    Names,
    attach_index_level_titles,
    normalize_labels,
    require_unique_labels,
    to_label_keys,
)


def resolve_feature_weights(weights: Any, names: Names | None = None) -> np.ndarray | None:
    """Return `weights` in float64 on the host. A pandas series is put in the order of `names`."""
    if weights is None:
        return None
    if isinstance(weights, Mapping):
        raise TypeError(
            "feature_weights is a mapping. Pass pandas.Series(feature_weights) to match them by "
            "name, or list them in the columns' order."
        )
    values = to_numpy(to_array(weights, "feature_weights", columns=names)[...]).astype(float)
    if values.ndim != 1:
        raise ValueError(
            f"feature_weights has shape {values.shape}. Pass one weight for each column."
        )
    if not (is_valid := np.isfinite(values) & (values >= 0)).all():
        index = is_valid.argmin()
        raise ValueError(
            f"feature_weights[{index}] is {values[index]}, but they must be finite and not "
            "negative. To exclude a column, give it weight 0."
        )
    if not values.any():
        raise ValueError(
            "All feature_weights are zero. Give at least one column a positive weight."
        )
    return values


def resolve_feature_names(feature_names: Any, column_names: Names | None = None) -> Names | None:
    """Return X's `column_names`, which `feature_names` must then match, or else `feature_names`."""
    if feature_names is None:
        return column_names
    is_unordered = isinstance(feature_names, set | frozenset | Mapping)
    if is_unordered or isinstance(feature_names, str | bytes) or not np.iterable(feature_names):
        raise TypeError(
            f"feature_names must list a name for each column in order, not {feature_names!r}."
        )
    if is_frame(feature_names) or getattr(feature_names, "ndim", 1) != 1:
        raise ValueError("feature_names is not 1-D. Pass one name for each column, in order.")
    names = attach_index_level_titles(
        normalize_labels(_convert_label_array_to_numpy(feature_names)),
        getattr(feature_names, "names", None),
    )
    require_unique_labels(to_label_keys(names), "feature_names")
    if column_names is not None and to_label_keys(column_names) != to_label_keys(names):
        raise ValueError(
            "X's columns already have other names than feature_names. Omit feature_names, or "
            "rename the columns."
        )
    return column_names or names


def _convert_label_array_to_numpy(labels: Any) -> Any:
    """Convert to NumPy an array whose items are its library's scalars, which match no label."""
    if is_array_api_obj(labels):
        return to_numpy(labels)
    if hasattr(labels, "__array__") and not hasattr(labels, "tolist"):
        return np.asarray(labels)
    return labels
