"""Column labels: matching them, encoding them as JSON, and recognizing those of scores."""

import datetime
import importlib
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeAlias
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np

LabelKey: TypeAlias = "str | int | float | tuple[LabelKey, ...]"
Names: TypeAlias = tuple[Hashable, ...]

MAX_LABELS_IN_MESSAGE = 8
COMPONENT_LABEL_PATTERN = re.compile(r"PC(\d{1,6})")
SKLEARN_PREFIXES = ("pca", "incrementalpca", "truncatedsvd")
# The labels that scikit-learn gives to scores, and that pandas and Polars give to an array.
ZERO_BASED_LABEL_PATTERN = re.compile(rf"(?:{'|'.join(SKLEARN_PREFIXES)}|column_)?(\d{{1,6}})")


class TitledNames(tuple[Hashable, ...]):
    """Names from a pandas index whose levels have titles, as those of a pivot table do."""

    titles: Names
    coordinate: Any = None  # a DataArray's pandas index, which compares faster than its labels

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)  # so that no pickle names this class; titles are stored apart


def attach_index_level_titles(names: Names, titles: Names | None) -> Names:
    if titles is None or all(title is None for title in titles):
        return names
    names = TitledNames(names)
    names.titles = tuple(titles)
    return names


def get_index_level_titles(names: Names | None) -> Names | None:
    return names.titles if isinstance(names, TitledNames) else None


def to_label_key(label: Any) -> LabelKey:
    """Return the form by which `label` is matched, and which JSON can represent."""
    if type(label) is str:
        return label
    if isinstance(label, tuple | list):
        return tuple(map(to_label_key, label))
    if isinstance(label, float | np.floating) and np.isfinite(label):
        return float(label)
    return int(label) if isinstance(label, int | np.integer) else str(label)


def to_label_keys(labels: Iterable[Any]) -> tuple[LabelKey, ...]:
    return tuple([label if type(label) is str else to_label_key(label) for label in labels])


def normalize_labels(labels: Iterable[Any]) -> Names:
    """Return `labels` with Python's numbers and strings in place of NumPy's."""
    return tuple([label if type(label) is str else _normalize_label(label) for label in labels])


def _normalize_label(label: Any) -> Any:
    if isinstance(label, tuple):
        return normalize_labels(label)
    return label.item() if isinstance(label, np.number | np.str_) else label


def make_component_names(k: int) -> Names:
    return tuple(f"PC{number}" for number in range(1, k + 1))


def get_names_or_defaults(names: Names | None, d: int) -> Names:
    return names or tuple(f"x{j}" for j in range(d))


def find_column_indices(requested: Names, available: Names, name: str) -> list[int]:
    """Return the index of each `requested` label among those `available` in the argument `name`."""
    requested_keys, available_keys = to_label_keys(requested), to_label_keys(available)
    indices = {key: index for index, key in enumerate(available_keys)}
    if absent := [label for label in requested if to_label_key(label) not in indices]:
        raise ValueError(
            f"{name} lacks the columns {format_labels(absent)}. Columns are matched by name: add "
            "or rename those. An array, such as numpy.asarray(frame), is matched by position."
        )
    unique_keys = set(requested_keys)
    if len(indices) < len(available):
        require_unique_labels([key for key in available_keys if key in unique_keys], name)
    if len(unique_keys) < len(requested):
        raise ValueError(
            f"{name} cannot be matched by name, because the fitted names repeat. Give it the "
            "fitted labels in the fitted order, or pass an array to match by position."
        )
    return [indices[key] for key in requested_keys]


def require_unique_labels(labels: Sequence[Any], name: str) -> None:
    if len(set(labels)) < len(labels):
        repeated = [label for label, count in Counter(labels).items() if count > 1]
        raise ValueError(f"{name} repeats the columns {format_labels(repeated)}. Rename them.")


def format_labels(labels: Iterable[Any]) -> str:
    """Return the first few labels for an error message, with a count of the others."""
    texts = [*map(repr, labels)]
    omitted_count = len(texts) - MAX_LABELS_IN_MESSAGE
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(texts[:MAX_LABELS_IN_MESSAGE]) + suffix


def encode_names(names: Names | None) -> dict[str, Any]:
    """Return `names` as JSON data. A label of an unknown type is stored as its text.

    "names" has each label's key, against which any reader can match a frame. If a key is not the
    label itself, "labels" has the name of the label's type, followed by its fields. "titles" has
    those of a pandas index's levels, if it has any.
    """
    if names is None:
        return {"names": None}
    data: dict[str, Any] = {"names": list(to_label_keys(names))}
    if any(encodings := [*map(_encode_label, names)]):
        data["labels"] = encodings
    if titles := get_index_level_titles(names):
        data["titles"] = encode_names(titles)
    return data


def decode_names(data: dict[str, Any]) -> Names | None:
    """Invert `encode_names`. Other keys are ignored, and no code is loaded from `data`."""
    if data["names"] is None:
        return None
    encodings = data.get("labels") or [None] * len(data["names"])
    names = tuple(_decode_label(*pair) for pair in zip(data["names"], encodings, strict=True))
    return attach_index_level_titles(
        names, decode_names(data["titles"]) if "titles" in data else None
    )


def _encode_label(label: Any) -> list[Any] | None:
    if isinstance(label, tuple):
        return ["tuple", encode_names(label)] if any(map(_encode_label, label)) else None
    type_name = type(label).__name__
    if type_name not in _LABEL_CODECS or (type_name == "float" and math.isfinite(label)):
        return None
    encode, _ = _LABEL_CODECS[type_name]
    return [type_name, *encode(label)]


def _decode_label(key: Any, encoding: list[Any] | None) -> Any:
    # A model must load where pandas or a time zone is missing. The key still matches there.
    with suppress(ImportError, LookupError, TypeError, ValueError, ArithmeticError):
        if encoding:
            type_name, *fields = encoding
            decode = decode_names if type_name == "tuple" else _LABEL_CODECS[type_name][1]
            return decode(*fields)
    return to_label_key(key)


def _import_pandas() -> Any:
    return importlib.import_module("pandas")


def _encode_as_text(label: Any) -> list[Any]:
    return [str(label)]


def _encode_datetime(label: Any) -> list[Any]:
    """Return the time and its zone's name, which zoneinfo calls `key` and pytz calls `zone`."""
    zone = getattr(label.tzinfo, "key", None) or getattr(label.tzinfo, "zone", None)
    return [label.isoformat(), zone]


def _decode_datetime(text: str, zone: str | None) -> datetime.datetime:
    time = datetime.datetime.fromisoformat(text)
    return time.astimezone(ZoneInfo(zone)) if zone else time


def _decode_timestamp(text: str, zone: str | None, unit: str) -> Any:
    time = _import_pandas().Timestamp(text).as_unit(unit)
    return time.tz_convert(zone) if zone else time


# By type name: the functions that convert a label to its fields, and the fields to a label.
_LABEL_CODECS: dict[str, tuple[Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "NoneType": (lambda _: [], lambda: None),
    "bool": (lambda label: [bool(label)], bool),
    "float": (_encode_as_text, float),
    "complex": (_encode_as_text, complex),
    "bytes": (lambda label: [label.hex()], bytes.fromhex),
    "Decimal": (_encode_as_text, Decimal),
    "Fraction": (_encode_as_text, Fraction),
    "UUID": (_encode_as_text, UUID),
    "date": (_encode_as_text, datetime.date.fromisoformat),
    "time": (_encode_as_text, datetime.time.fromisoformat),
    "datetime": (_encode_datetime, _decode_datetime),
    "timedelta": (
        lambda label: [label.days, label.seconds, label.microseconds],
        datetime.timedelta,
    ),
    "datetime64": (_encode_as_text, np.datetime64),
    "NAType": (lambda _: [], lambda: _import_pandas().NA),
    "NaTType": (lambda _: [], lambda: _import_pandas().NaT),
    "Timestamp": (lambda label: [*_encode_datetime(label), label.unit], _decode_timestamp),
    "Timedelta": (
        lambda label: [int(label.asm8.astype(np.int64)), label.unit],
        lambda count, unit: _import_pandas().Timedelta(np.timedelta64(count, unit)),
    ),
    "Period": (
        lambda label: [int(label.ordinal), label.freqstr],
        lambda ordinal, freq: _import_pandas().Period(ordinal=ordinal, freq=freq),
    ),
    "Interval": (
        lambda label: [encode_names((label.left, label.right)), label.closed],
        lambda ends, closed: _import_pandas().Interval(*decode_names(ends) or (), closed),
    ),
}


def find_component_columns(
    labels: Sequence[Any], features: Names | None = ()
) -> dict[int, int] | None:
    """Return {zero-based component: column index}, or None if `labels` do not identify them.

    Labels that are a model's `features` are refused, because they mark data and not scores.
    """
    if columns := _parse_label_numbers(COMPONENT_LABEL_PATTERN, labels):
        first_number = 0 if 0 in columns else 1
        return {number - first_number: column for number, column in columns.items()}
    keys, feature_keys = set(to_label_keys(labels)), set(to_label_keys(features or ()))
    # The scores of an array get pandas' labels 0 to k - 1, with which the features' may also begin.
    is_default_range = keys == set(range(len(keys))) and len(keys) < len(feature_keys)
    are_features = feature_keys <= keys or (keys <= feature_keys and not is_default_range)
    has_sklearn_prefix = all(str(key).startswith(SKLEARN_PREFIXES) for key in keys)
    if feature_keys and are_features and not has_sklearn_prefix:
        raise _create_not_scores_error(labels)
    columns = _parse_label_numbers(ZERO_BASED_LABEL_PATTERN, labels)
    # Users number their own columns from 1, so pca1 and pca2 alone are ambiguous.
    is_one_based = list(columns) == list(range(1, len(labels) + 1))
    return columns if len(columns) == len(labels) and not is_one_based else None


def find_component_columns_strict(
    labels: Sequence[Any], features: Names | None, d: int
) -> dict[int, int] | None:
    """As `find_component_columns`, but refuse d unrecognized labels if `features` is None.

    A model with no names cannot distinguish those from its d features.
    """
    columns = find_component_columns(labels, features)
    if columns is None and features is None and len(labels) == d:
        raise _create_not_scores_error(labels)
    return columns


def find_score_indices(labels: Sequence[Any], k: int, features: Names | None, d: int) -> list[int]:
    """Return the columns of a model's k scores, or all of them if `labels` do not identify any."""
    columns = find_component_columns_strict(labels, features, d)
    if columns is None:
        return list(range(len(labels)))
    available = tuple(f"PC{component + 1}" for component in columns)
    indices = list(columns.values())
    return [indices[i] for i in find_column_indices(make_component_names(k), available, "Z")]


def select_score_labels(k: int, features: Names | None, d: int, labels: Names) -> Names:
    return tuple(labels[j] for j in find_score_indices(labels, k, features, d))


def _parse_label_numbers(pattern: re.Pattern[str], labels: Sequence[Any]) -> dict[int, int]:
    """Return {number: column index}, sorted by number, for the labels that match `pattern`."""
    matches = ((pattern.fullmatch(str(label)), column) for column, label in enumerate(labels))
    return dict(sorted((int(match[1]), column) for match, column in matches if match))


def _create_not_scores_error(labels: Sequence[Any]) -> ValueError:
    return ValueError(
        f"The columns {format_labels(labels)} look like features, but scores are needed here. Pass "
        "the result of transform. If these are scores, name them PC1, PC2 and so on, or pass an "
        "array."
    )
