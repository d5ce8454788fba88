"""A model as a text summary, and as labeled data frames."""

from typing import Any, Literal, TypeAlias

import numpy as np

from anypca._backends.arrays import divide_or_zero, sqrt_or_zero, to_float
from anypca._inputs.frames.frame import FrameLibrary, create_labeled_table
from anypca._inputs.frames.names import Names, get_names_or_defaults, make_component_names
from anypca._model.state import ModelState
from anypca._options import validate_choice

TableName: TypeAlias = Literal[
    "components", "loadings", "correlations", "cos2", "contributions", "variance"
]

# A longer summary shows this many components and the last.
MAX_SUMMARY_ROWS = 30
MAX_LEADING_FEATURES = 3
# An entry under this fraction of its component's largest is not listed.
MIN_LISTED_ENTRY_RATIO = 0.1
MAX_NAME_LENGTH = 32
# The hint about scaling appears if few columns, by count and by fraction, have this much variance.
DOMINANT_VARIANCE_RATIO = 0.95
MAX_DOMINANT_COLUMNS = 10
MAX_DOMINANT_FRACTION = 0.25


class Text(str):  # a pickled summary names this class
    """A string that a prompt or a notebook displays without quotes or escapes."""

    __slots__ = ()
    __repr__ = str.__str__


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' if count > 1 else ''}"


def format_headline(state: ModelState) -> str:
    k, d = state.spectrum.components.shape
    percentage = _format_percentage(to_float(state.spectrum.retained_ratio))
    shape = f"{format_count(d, 'feature')} to {format_count(k, 'component')}"
    return f"{shape}, {percentage} of the variance"


def format_feature_name(names: Names | None, index: int) -> str:
    """Return a feature's name on one line, with bounded length and no control characters."""
    name = f"x{index}" if names is None else str(names[index])
    name = "".join(char if char.isprintable() else repr(char)[1:-1] for char in name)
    half = MAX_NAME_LENGTH // 2
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[: half - 1]}...{name[2 - half :]}"


def format_summary(state: ModelState) -> Text:
    """Return `Model.summary` for a `state` of NumPy arrays."""
    lines = [f"{format_headline(state)}, from {_format_sample_size(state)}", ""]
    lines += _format_component_rows(state)
    if state.standardization.multiplier is None:
        lines += _format_scaling_hint(state.standardization.variance, state.names)
    return Text("\n".join(lines))


def _format_percentage(ratio: float) -> str:
    """Round to two decimals, but to 100% only if `ratio` is 1 within float32's rounding."""
    return f"{min(ratio, 0.9999) if ratio < 1 - 1e-7 else 1:.2%}"


def _format_sample_size(state: ModelState) -> str:
    """Return the row count, or the effective sample size if weights make that differ."""
    size = f"{state.sample_size.effective:,.1f}".removesuffix(".0")
    row_count = f"{state.n_samples:,}"
    # An older file has only its divisor, which gives no size for fractional weights.
    is_known = state.weighted_size or state.sample_size.effective.is_integer()
    if size == row_count or not is_known:
        return f"{row_count} rows"
    return f"{size} rows (the effective sample size; {row_count} were given)"


def _format_component_rows(state: ModelState) -> list[str]:
    components, table = state.spectrum.components, _compute_variance_table(state)
    rows = [("", "variance", "share", "cumulative", "leading features")]
    for i, label in enumerate(make_component_names(len(table))):
        if i < MAX_SUMMARY_ROWS or i == len(table) - 1:
            variance, *ratios = table[i]
            ratio, cumulative = map(_format_percentage, ratios)
            features = _format_leading_features(components[i], state.names) if variance else ""
            rows.append((str(label), f"{variance:.4g}", ratio, cumulative, features))
        elif i == MAX_SUMMARY_ROWS:
            rows.append(("...", "", "", "", ""))
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    return ["  ".join([*map(str.rjust, row[:4], widths), row[4]]).rstrip() for row in rows]


def _format_leading_features(component: np.ndarray, names: Names | None) -> str:
    magnitudes = np.abs(component)
    order = np.argsort(-magnitudes.round(6), kind="stable")[:MAX_LEADING_FEATURES]
    indices = order[magnitudes[order] >= MIN_LISTED_ENTRY_RATIO * magnitudes.max()]
    return ", ".join(f"{component[j]:+.2f} {format_feature_name(names, j)}" for j in indices)


def _format_scaling_hint(variance: np.ndarray, names: Names | None) -> list[str]:
    ratios = divide_or_zero(variance, variance.sum(keepdims=True))
    order = np.argsort(-ratios, kind="stable")
    cumulative = np.cumsum(ratios[order])
    count = int(np.searchsorted(cumulative, DOMINANT_VARIANCE_RATIO)) + 1
    varying_count = np.count_nonzero(ratios)
    max_count = min(MAX_DOMINANT_COLUMNS, max(MAX_DOMINANT_FRACTION * varying_count, 1))
    if count >= varying_count or count > max_count:
        return []
    dominant = ", ".join(format_feature_name(names, index) for index in order[:count])
    return [
        "",
        f"{count} of {len(variance)} columns {'holds' if count == 1 else 'hold'} "
        f"{cumulative[count - 1]:.1%} of the variance: {dominant}.",
        "If the columns have different units, fit with scale=True.",
    ]


def build_table(state: ModelState, name: TableName, library: FrameLibrary) -> Any:
    """Return `Model.table` for a `state` of NumPy arrays."""
    validate_choice("name", name, TableName)
    validate_choice("library", library, FrameLibrary)
    k, d = state.spectrum.components.shape
    if name == "variance":
        values, columns = _compute_variance_table(state), ("variance", "share", "cumulative")
        return create_labeled_table(values, make_component_names(k), columns, library, "component")
    values, rows = _compute_feature_table(state, name).T, get_names_or_defaults(state.names, d)
    return create_labeled_table(values, rows, make_component_names(k), library, "feature")


def _compute_variance_table(state: ModelState) -> np.ndarray:
    ratios = state.variance_ratios
    return np.column_stack([state.spectrum.variances, ratios, np.cumsum(ratios).clip(max=1)])


def _compute_feature_table(state: ModelState, name: TableName) -> Any:
    """Return a new `(k, d)` array."""
    components = state.spectrum.components
    if name == "components":
        return components.copy()
    if name == "contributions":
        return components**2
    values = components * sqrt_or_zero(state.spectrum.variances)[:, None]
    if name == "loadings":
        return values
    values *= divide_or_zero(1.0, sqrt_or_zero(state.standardization.standardized_variance))
    values.clip(-1, 1, out=values)  # rounding can put a correlation outside that range
    return values if name == "correlations" else np.square(values, out=values)
