"""The biplot: scores, with an arrow for each feature's loadings."""

from typing import Any

import numpy as np

from anypca._diagnostics import validate_model
from anypca._model.model import Model
from anypca._model.summary import format_feature_name
from anypca.plot._common import (
    FOREGROUND_COLOR,
    LITERAL_TEXT,
    MUTED_COLOR,
    apply_layout,
    draw_annotations,
)
from anypca.plot._scatter import (
    draw_points,
    format_axis_labels,
    parse_component_indices,
    read_model_scores,
)

# The longest arrow's length is this quantile of the points' distances from the origin.
ARROW_LENGTH_QUANTILE = 0.95
# Between two feature names, as a fraction of the axes' height.
LINE_SPACING = 0.05
CHARACTER_WIDTH_POINTS = 4.8


def biplot(
    model: Model,
    Z: Any,
    labels: Any = None,
    *,
    features: int = 10,
    components: Any = None,
    names: Any = None,
    ellipses: bool | float = False,
    ax: Any = None,
    **style: Any,
) -> Any:
    """Draw two components' scores, and an arrow for each of the `features` that load most on them.

    The arrows are the loadings, all multiplied by one factor. Both axes have one scale, so that
    angles and lengths are comparable. The other parameters are those of `scores`.
    """
    model = validate_model(model).to_numpy()
    columns = read_model_scores(Z, model)
    if columns.custom_labels:
        raise ValueError(
            f"Z's labels, such as {columns.custom_labels[0]!r}, do not say which components it "
            "holds. Name its columns PC1, PC2 and so on, or pass an array of the leading ones."
        )
    available = [index for index in columns.components if index < model.n_components]
    indices = parse_component_indices(components, available, 2)
    if len(indices) != 2:
        raise ValueError(
            f"A biplot needs two components, but components={components!r} selects {len(indices)} "
            f"of the model's {model.n_components}."
        )
    if not isinstance(features, int | np.integer) or features < 1:
        raise ValueError(f"features is {features!r}, but must be a number of arrows, at least 1.")
    points, axis_labels = columns.to_numpy(indices), format_axis_labels(indices, model)
    ax, annotations = draw_points(points, axis_labels, Z, labels, names, ellipses, ax, style)

    loadings = model.loadings[:, indices].astype(float)
    lengths = np.hypot(*loadings.T)
    selected = np.argsort(-lengths, kind="stable")[: min(features, np.count_nonzero(lengths))]
    distances = np.hypot(*points[np.isfinite(points).all(axis=1)].T)
    if selected.size and distances.size:
        tips = loadings[selected] / lengths.max() * np.quantile(distances, ARROW_LENGTH_QUANTILE)
        feature_names = [format_feature_name(model.feature_names, index) for index in selected]
        _set_axis_limits(ax, tips, feature_names)
        _draw_arrows(ax, tips)
        _draw_feature_names(ax, tips, feature_names)
    ax.set_aspect("equal", adjustable="box")
    draw_annotations(ax, annotations)
    return ax


def _set_axis_limits(ax: Any, tips: np.ndarray, names: list[str]) -> None:
    """Fill the axes at one scale, with a margin for the feature `names` on each side."""
    ax.update_datalim([*tips, (0, 0)])
    apply_layout(ax)
    (left, right), (bottom, top) = sorted(ax.get_xlim()), sorted(ax.get_ylim())
    side_masks = tips[:, 0] >= 0, tips[:, 0] < 0
    # Margins are fractions of the axes' width, and must leave a fifth of it for the arrows.
    name_widths = _compute_character_width(ax) * (np.array([len(name) for name in names]) + 5)
    max_margin = 0.8 / sum(map(any, side_masks))
    right_margin, left_margin = (
        min(name_widths[mask].max(initial=0), max_margin) for mask in side_masks
    )
    min_x, max_x = min(tips[:, 0].min(), 0), max(tips[:, 0].max(), 0)
    aspect = ax.bbox.height / ax.bbox.width
    width = max(
        right - left,
        (top - bottom) / aspect,
        (max_x - left) / (1 - right_margin),
        (right - min_x) / (1 - left_margin),
        (max_x - min_x) / (1 - right_margin - left_margin),
    )
    center = (min(left, min_x - left_margin * width) + max(right, max_x + right_margin * width)) / 2
    ax.set_xlim(center - width / 2, center + width / 2)
    ax.set_ylim((bottom + top - width * aspect) / 2, (bottom + top + width * aspect) / 2)


def _compute_character_width(ax: Any) -> float:
    """Return it as a fraction of the axes' width."""
    return float(CHARACTER_WIDTH_POINTS * ax.figure.dpi / 72 / ax.bbox.width)


def _draw_arrows(ax: Any, tips: np.ndarray) -> None:
    for draw_line in (ax.axhline, ax.axvline):
        draw_line(0, color=MUTED_COLOR, linewidth=0.6, zorder=0)
    arrow = {"arrowstyle": "-|>", "color": FOREGROUND_COLOR, "shrinkA": 0, "shrinkB": 0, "lw": 1}
    for tip in tips:
        ax.annotate("", tip, (0, 0), arrowprops=arrow)


def _draw_feature_names(ax: Any, tips: np.ndarray, names: list[str]) -> None:
    """Draw a column of `names` on each side, with a leader line to each arrow."""
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    box = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1}
    style = {"bbox": box, "color": FOREGROUND_COLOR, "size": "small", **LITERAL_TEXT}
    for sign, alignment, mask in ((1, "left", tips[:, 0] >= 0), (-1, "right", tips[:, 0] < 0)):
        indices = sorted(np.flatnonzero(mask), key=lambda index: tips[index, 1])
        if not indices:
            continue
        heights = _space_label_y_positions((tips[indices, 1] - bottom) / (top - bottom))
        padding = 3 * _compute_character_width(ax) * (right - left)
        x = sign * (np.abs(tips[indices, 0]).max() + padding)
        anchor = (1 - sign) / 2, 0.5
        line = {"arrowstyle": "-", "color": FOREGROUND_COLOR, "linewidth": 0.4, "relpos": anchor}
        for index, y in zip(indices, heights * (top - bottom) + bottom, strict=True):
            text = ax.annotate(names[index], tips[index], (x, y), arrowprops=line, **style)
            text.set(horizontalalignment=alignment, verticalalignment="center")


def _space_label_y_positions(heights: np.ndarray) -> np.ndarray:
    """Return ascending `heights` in [0, 1], moved to at least a line's spacing apart."""
    offsets = np.arange(len(heights)) * min(LINE_SPACING, 0.94 / len(heights))
    raised = np.maximum.accumulate(heights - offsets)
    lowered = np.minimum.accumulate((heights - offsets)[::-1])[::-1]
    return np.asarray(np.clip((raised + lowered) / 2, 0.03, 0.97 - offsets[-1]) + offsets)
