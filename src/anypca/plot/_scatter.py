"""The scatter plot of scores: its components, classes, sampling, legend and ellipses."""

import math
import numbers
import re
from typing import Any, NamedTuple

import numpy as np
from matplotlib import cbook, colormaps, pyplot
from matplotlib.collections import PathCollection
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import Ellipse

from anypca._backends.arrays import divide_or_zero
from anypca._diagnostics import validate_model
from anypca._diagnostics.limits import compute_t2_limit
from anypca._inputs.frames.names import format_labels
from anypca._inputs.plotting import ScoreColumns, read_row_names, read_row_values, read_scores
from anypca._model.model import Model
from anypca._model.summary import format_feature_name
from anypca.plot._common import (
    ACCENT_COLOR,
    FOREGROUND_COLOR,
    LITERAL_TEXT,
    MUTED_COLOR,
    Annotations,
    draw_annotations,
    format_percent,
    get_or_create_axes,
    select_row_names,
)

# More points would only overlap. A sample also keeps outliers, and rows of each class.
MAX_POINTS = 20_000
MAX_SAMPLED_OUTLIERS = 1000
MIN_SAMPLED_PER_CLASS = 200
MAX_ANNOTATED_POINTS = 100
# Numeric labels with more distinct values are continuous, unless their dtype is categorical.
MAX_NUMERIC_CLASSES = 20
MAX_CLASSES = 40
MAX_CLASSES_IN_INNER_LEGEND = 5
MAX_LEGEND_ROWS = 20
# Ten saturated colors, then their light versions. Further classes repeat them with the next marker.
PALETTE = colormaps["tab20"](np.r_[0:20:2, 1:20:2])
MARKERS = "o^"
COLOR_KEYS = ("c", "color", "facecolor")
# The arguments of `scatter` that may have one value for each point.
PER_POINT_KEYS = (*COLOR_KEYS, "s", "alpha", "edgecolor", "linewidth")
# The ellipse of fewer points is so uncertain that it would dominate the axes' limits.
MIN_ELLIPSE_POINTS = 5


class EncodedLabels(NamedTuple):
    values: np.ndarray  # indices into `classes`, or continuous values if that is None
    classes: list[str] | None
    has_other_class: bool = False  # whether the last class combines many rare ones


def scores(
    Z: Any,
    labels: Any = None,
    model: Model | None = None,
    *,
    components: Any = None,
    names: Any = None,
    ellipses: bool | float = False,
    ax: Any = None,
    **style: Any,
) -> Any:
    """Draw scores as points.

    Parameters
    ----------
    Z : array or frame of shape (n, k)
        Of more than 20,000 rows, a sample is drawn that keeps outliers and rare classes.
        A frame may hold any of the components, under their names.
    labels : array of shape (n,), optional
        Classes get a legend. Numbers with more than 20 values get a color bar, unless they are
        categorical. A pandas series is matched to a pandas frame by index.
    model : Model, optional
        Adds each component's explained variance ratio to its axis label.
    components : tuple of int, optional
        Two or three, counted from 1. By default the first three if Z has just three or `ax` is
        3-D, and otherwise the first two.
    names : True or array of shape (n,), optional
        Drawn beside the points, outermost first, where they overlap nothing. True takes a pandas
        frame's index. Empty and missing names are omitted.
    ellipses : bool or float
        Draws the ellipse that contains this fraction of each Gaussian class. True means 0.95.
    ax : matplotlib axes, optional
    **style
        For matplotlib's `scatter`, such as `s`, `alpha`, `marker` or `cmap`.
    """
    model = None if model is None else validate_model(model).to_numpy()
    columns = read_model_scores(Z, model)
    needs_2d = bool(ellipses) or not (names is None or names is False)
    is_3d = len(columns.components) == 3 and not needs_2d if ax is None else ax.name == "3d"
    indices = parse_component_indices(components, columns.components, 3 if is_3d else 2)
    if columns.custom_labels:
        axis_labels = [format_feature_name(columns.custom_labels, index) for index in indices]
    else:
        axis_labels = format_axis_labels(indices, model)
    points = columns.to_numpy(indices)
    ax, annotations = draw_points(points, axis_labels, Z, labels, names, ellipses, ax, style)
    draw_annotations(ax, annotations)
    return ax


def read_model_scores(Z: Any, model: Model | None) -> ScoreColumns:
    if model is None:
        return read_scores(Z)
    if model.whiten == "zca":
        raise ValueError(
            "model has whiten='zca', so its scores are along the features, not the components. "
            "Pass model.whitened(True) and the scores that it returns."
        )
    columns = read_scores(Z, model.feature_names, model.n_features)
    # With one column for each of the model's components, their labels do not matter.
    has_all_components = len(columns.components) == model.n_components
    return columns._replace(custom_labels=None) if has_all_components else columns


def parse_component_indices(components: Any, available: list[int], default_count: int) -> list[int]:
    """Return the 0-based indices of the 1-based `components`."""
    if components is None:
        return available[:default_count]
    items = list(components) if np.iterable(components) else [components]
    indices = [int(item) - 1 if isinstance(item, numbers.Integral) else -1 for item in items]
    if not (1 <= len(indices) <= 3 and set(indices) <= set(available)):
        is_range = available == list(range(len(available)))
        allowed = f"1 to {len(available)}" if is_range else format_labels(i + 1 for i in available)
        raise ValueError(
            f"components is {components!r}, but must be up to three numbers from {allowed}, "
            "where 1 is PC1."
        )
    return indices


def format_axis_labels(indices: list[int], model: Model | None) -> list[str]:
    if model is None:
        return [f"PC{index + 1}" for index in indices]
    ratios = model.explained_variance_ratio
    if max(indices) >= len(ratios):
        raise ValueError(f"model has no PC{max(indices) + 1}. Pass the model that returned Z.")
    return [f"PC{index + 1} ({format_percent(ratios[index])})" for index in indices]


def draw_points(
    points: np.ndarray,
    axis_labels: list[str],
    Z: Any,
    labels: Any,
    names: Any,
    ellipses: Any,
    ax: Any,
    style: dict[str, Any],
) -> tuple[Any, Annotations]:
    """Return the axes, and the annotations to draw once their limits are final.

    Every per-row argument is aligned to the index of `Z`.
    """
    row_count, dimension = points.shape
    confidence = _parse_ellipse_confidence(ellipses)
    labels = None if labels is None else _encode_labels(labels, Z, row_count)
    names = read_row_names(names, Z, row_count)
    style = cbook.normalize_kwargs(style, PathCollection)
    if (confidence and dimension != 2) or (names is not None and dimension == 3):
        raise ValueError(
            f"names and ellipses are drawn in a plane, but this plot has {dimension} components. "
            "Pass components=(1, 2)."
        )
    color_keys = style.keys() & COLOR_KEYS
    if labels is not None and color_keys:
        raise ValueError(f"labels and {min(color_keys)} both set colors. With labels, pass cmap.")
    per_point_style = _read_per_point_style(style, Z, row_count)
    if dimension == 1:
        points, axis_labels = np.c_[points, np.arange(row_count)], [*axis_labels, "Row"]
    is_finite = np.isfinite(points).all(axis=1)
    finite_indices = np.flatnonzero(is_finite)
    row_names = {} if names is None else _select_outermost_names(points, finite_indices, names)
    ax = get_or_create_axes(ax, is_3d=dimension == 3)
    drawn = _sample_rows(points, finite_indices, labels, list(row_names))
    style = {**_choose_default_style(len(drawn), style), **style}

    def draw_rows(indices: np.ndarray, **defaults: Any) -> Any:
        row_style = {key: values[indices] for key, values in per_point_style.items()}
        return ax.scatter(*points[indices].T, **{**defaults, **style, **row_style})

    if labels is None:
        draw_rows(drawn, **({} if color_keys else {"color": ACCENT_COLOR}))
    elif labels.classes is None:
        collection = draw_rows(drawn, c=labels.values[drawn], plotnonfinite=True)
        collection.set_cmap(collection.get_cmap().with_extremes(bad="gray"))
        ax.figure.colorbar(collection, ax=ax).solids.set_alpha(1)
    else:
        colors, markers = _choose_class_styles(labels, style.pop("cmap", None))
        for marker in dict.fromkeys(markers):
            indices = drawn[markers[labels.values[drawn]] == marker]
            draw_rows(indices, c=colors[labels.values[indices]], marker=marker)
        _draw_legend(ax, labels.classes, colors, [style.get("marker", m) for m in markers])
    if confidence and labels and labels.classes is not None:
        for code in range(len(colors) - labels.has_other_class):
            _draw_ellipse(ax, points[is_finite & (labels.values == code)], confidence, colors[code])
    elif confidence:
        _draw_ellipse(ax, points[is_finite], confidence, ACCENT_COLOR)

    ax.set_xlabel(axis_labels[0], **LITERAL_TEXT)
    ax.set_ylabel(axis_labels[1], **LITERAL_TEXT)
    if dimension == 3:
        ax.set_zlabel(axis_labels[2], **LITERAL_TEXT)
        ax.set_box_aspect(None, zoom=0.8)  # or that label is clipped
        ax.locator_params(nbins=5)
    if len(drawn) < row_count:
        title = f"{len(drawn):,} of {row_count:,} rows"
        ax.set_title(title, loc="right", size="small", color=FOREGROUND_COLOR)
    return ax, [(points[index], name) for index, name in row_names.items()]


def _parse_ellipse_confidence(ellipses: Any) -> float:
    if ellipses is None or isinstance(ellipses, bool | np.bool_):
        return 0.95 if ellipses else 0.0
    if not (isinstance(ellipses, numbers.Real) and 0 < float(ellipses) < 1):
        raise ValueError(f"ellipses is {ellipses!r}, but must be True or a fraction such as 0.95.")
    return float(ellipses)


def _encode_labels(labels: Any, Z: Any, row_count: int) -> EncodedLabels:
    """Return continuous values, or class indices with the rarest classes combined."""
    labels, categories = read_row_values(labels, Z, row_count, "labels")
    if labels.dtype.kind == "M":
        labels = np.datetime_as_string(labels, "auto")
    elif labels.dtype.kind == "m":
        labels = labels.astype(str)
    elif labels.dtype == object and all(map(_is_number_or_none_type, set(map(type, labels)))):
        labels = labels.astype(float)

    if labels.dtype.kind in "biuf":
        unique, codes = np.unique(labels, return_inverse=True)
        if len(unique) > MAX_NUMERIC_CLASSES and not categories:
            return EncodedLabels(labels.astype(float), None)
        ranks = {value: rank for rank, value in enumerate(categories)}
        order = np.argsort(
            [ranks.get(value, len(ranks)) for value in unique.tolist()], kind="stable"
        )
        codes = np.argsort(order)[codes]
        classes = [str(value).removesuffix(".0") for value in unique[order]]
    else:
        texts = list(map(str, labels.tolist()))
        ranks = {str(name): rank for rank, name in enumerate(categories)}
        classes = sorted(
            set(texts), key=lambda x: (ranks.get(x, len(ranks)), _get_natural_sort_key(x))
        )
        class_codes = {name: code for code, name in enumerate(classes)}
        codes = np.array([class_codes[text] for text in texts], int)
    if len(classes) <= MAX_CLASSES:
        return EncodedLabels(codes, classes)
    frequent = np.sort(np.argsort(-np.bincount(codes), kind="stable")[: MAX_CLASSES - 1])
    new_codes = np.full(len(classes), len(frequent))
    new_codes[frequent] = np.arange(len(frequent))
    classes = [*(classes[code] for code in frequent), f"{len(classes) - len(frequent):,} others"]
    return EncodedLabels(new_codes[codes], classes, has_other_class=True)


def _get_natural_sort_key(name: str) -> list[Any]:
    """Return a sort key with which "day 2" precedes "day 10"."""
    parts = re.split("([0-9]+)", name)
    return [(len(part), part) if index % 2 else part for index, part in enumerate(parts)]


def _is_number_or_none_type(cls: type) -> bool:
    return cls is type(None) or (cls is not bool and issubclass(cls, numbers.Number))


def _read_per_point_style(style: dict[str, Any], Z: Any, row_count: int) -> dict[str, np.ndarray]:
    """Return the entries of `style` that must follow the rows when they are shuffled or sampled."""
    arrays = {}
    for key in style.keys() & PER_POINT_KEYS:
        # A tuple is one color, and a list of up to four numbers may be.
        shape: Any = () if isinstance(style[key], tuple) else np.shape(style[key])
        if len(shape) == 1 and (shape[0] == row_count or shape[0] > 4):
            arrays[key] = read_row_values(style[key], Z, row_count, key)[0]
        elif len(shape) == 2 and shape[0] == row_count:
            arrays[key] = np.asarray(style[key])
    return arrays


def _select_outermost_names(
    points: np.ndarray, indices: np.ndarray, names: np.ndarray
) -> dict[int, str]:
    if not indices.size:
        return {}
    points = points[indices]
    z_scores = divide_or_zero(points - points.mean(axis=0), points.std(axis=0))
    order = np.argsort(-np.vecdot(z_scores, z_scores), kind="stable")
    return select_row_names(names, indices[order], MAX_ANNOTATED_POINTS)


def _sample_rows(
    points: np.ndarray, indices: np.ndarray, labels: EncodedLabels | None, required: list[int]
) -> np.ndarray:
    """Return the `indices` to draw, shuffled so that no class covers the others."""
    indices = np.random.default_rng(0).permutation(indices)
    if len(indices) <= MAX_POINTS:
        return indices
    is_kept = (np.arange(len(indices)) < MAX_POINTS) | np.isin(indices, required)
    for column in points[indices].T:
        # Keeping a fixed number of extremes would draw a false cluster at the edge of a tail.
        low, high = np.quantile(column[:MAX_POINTS], (0.001, 0.999))
        outliers = np.flatnonzero(abs(column - (low + high) / 2) > high - low)
        is_kept[[column.argmin(), column.argmax(), *outliers[:MAX_SAMPLED_OUTLIERS]]] = True
    if labels and labels.classes:
        codes = labels.values[indices]
        for code in range(len(labels.classes)):
            is_kept[np.flatnonzero(codes == code)[:MIN_SAMPLED_PER_CLASS]] = True
    return np.asarray(indices[is_kept])


def _choose_default_style(point_count: int, style: dict[str, Any]) -> dict[str, Any]:
    """More points are drawn smaller and more transparent."""
    size = float(np.clip(600 / np.sqrt(point_count + 1), 3, 25))
    outline = {} if style.keys() & {"marker", "edgecolor"} else {"linewidth": 0}
    return {"s": size, "alpha": 0.35 + size / 50, "rasterized": point_count > 2000, **outline}


def _choose_class_styles(labels: EncodedLabels, cmap: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's color and marker."""
    codes = np.arange(len(labels.classes or ()))
    if cmap is None:
        colors = PALETTE[codes % len(PALETTE)]
    else:
        cmap = pyplot.get_cmap(cmap)
        is_qualitative = len(codes) <= cmap.N <= MAX_CLASSES
        colors = cmap(codes if is_qualitative else np.linspace(0, 1, len(codes)))
    if labels.has_other_class:
        colors[-1] = to_rgba(MUTED_COLOR)
    return colors, np.array(list(MARKERS), object)[codes // len(PALETTE)]


def _draw_legend(ax: Any, classes: list[str], colors: np.ndarray, markers: list[Any]) -> None:
    handles = [
        Line2D([], [], linestyle="", marker=marker, color=color)
        for color, marker in zip(colors, markers, strict=True)
    ]
    outer_layout = {
        "loc": "center left",
        "bbox_to_anchor": (1, 0.5),
        "fontsize": "small",
        "frameon": False,
        "ncols": math.ceil(len(classes) / MAX_LEGEND_ROWS),
        "columnspacing": 0.6,
        "handletextpad": 0.2,
    }
    layout = {"loc": "best"} if len(classes) <= MAX_CLASSES_IN_INNER_LEGEND else outer_layout
    legend = ax.legend(handles, ["?"] * len(classes), **layout)
    for index, text in enumerate(legend.get_texts()):  # `legend` would omit a name such as "_a"
        text.set(text=format_feature_name(tuple(classes), index), **LITERAL_TEXT)


def _draw_ellipse(ax: Any, points: np.ndarray, confidence: float, color: Any) -> None:
    """Draw the T² limit of 2-D `points`."""
    if len(points) < MIN_ELLIPSE_POINTS:
        return
    variances, vectors = np.linalg.eigh(np.cov(points.T))
    height, width = 2 * np.sqrt(variances.clip(0) * compute_t2_limit(2, len(points), confidence))
    angle = math.degrees(math.atan2(vectors[1, 1], vectors[0, 1]))
    style: dict[str, Any] = {"edgecolor": color, "facecolor": (color, 0.06), "zorder": 1.5}
    ax.add_patch(Ellipse(tuple(points.mean(axis=0)), width, height, angle=angle, **style))
    ax.autoscale_view()
