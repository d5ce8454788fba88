"""Axes, colors and row annotations, which the plots share."""

from typing import Any, TypeAlias

import numpy as np
from matplotlib import pyplot
from matplotlib.text import Text

from anypca._model.summary import format_feature_name

# Each point's data coordinates, and its text.
Annotations: TypeAlias = list[tuple[Any, str]]

# Text options with which `$` and `%` have no special meaning.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
FOREGROUND_COLOR = "#30363d"
ACCENT_COLOR = "#1f6feb"
ALARM_COLOR = "#cf222e"
MUTED_COLOR = "#d0d7de"
# Lighter than a biplot's feature names, to distinguish the two.
ANNOTATION_COLOR = "#656d76"
MISSING_NAMES = ("", "None", "nan", "NaT", "<NA>")
# The offset in points, and the horizontal and vertical alignment, in order of preference.
ANNOTATION_POSITIONS = [
    ((0, 3), "center", "bottom"),
    ((4, 0), "left", "center"),
    ((-4, 0), "right", "center"),
    ((0, -3), "center", "top"),
    ((3, 2), "left", "bottom"),
    ((-3, 2), "right", "bottom"),
    ((3, -2), "left", "top"),
    ((-3, -2), "right", "top"),
]


def get_or_create_axes(ax: Any, *, is_3d: bool = False) -> Any:
    if ax is None:
        return pyplot.figure(layout="constrained").add_subplot(projection="3d" if is_3d else None)
    if (ax.name == "3d") != is_3d:
        expected = 'projection="3d"' if is_3d else "a 2-D projection"
        raise ValueError(f"ax has projection={ax.name!r}, but this plot needs {expected}.")
    return ax


def apply_layout(ax: Any) -> None:
    """Fix the position and limits of `ax` now, so that text can be placed by its size."""
    figure = ax.figure.figure  # the root figure, even if `ax` is in a subfigure
    if (engine := figure.get_layout_engine()) is not None:
        engine.execute(figure)
    ax.autoscale_view()
    ax.apply_aspect()


def format_percent(ratio: float) -> str:
    return f"{ratio:.1%}" if ratio >= 1e-3 or ratio == 0 else f"{100 * ratio:.1g}%"


def select_row_names(names: np.ndarray, indices: np.ndarray, max_count: int) -> dict[int, str]:
    """Return the formatted names of the first `max_count` rows in `indices` that have one."""
    selected: dict[int, str] = {}
    for index in indices:
        name = names[index]
        text = np.datetime_as_string(name, "auto") if isinstance(name, np.datetime64) else name
        if str(text) not in MISSING_NAMES:
            selected[int(index)] = format_feature_name((str(text),), 0)
            if len(selected) == max_count:
                break
    return selected


def draw_annotations(ax: Any, annotations: Annotations) -> None:
    """Draw each in order, omitting any that would cover other text or an annotated point."""
    if not annotations:
        return
    apply_layout(ax)
    boxes = [_get_text_box(text) for text in ax.texts if text.get_text()]
    if (legend := ax.get_legend()) is not None:
        boxes.append(legend.get_window_extent())
    points = ax.transData.transform([point for point, _ in annotations])
    style = {"color": ANNOTATION_COLOR, "size": "x-small", "in_layout": False, **LITERAL_TEXT}
    for point, name in annotations:
        text = ax.annotate(name, point, (0, 0), textcoords="offset points", **style)
        for offset, horizontal, vertical in ANNOTATION_POSITIONS:
            text.set(position=offset, horizontalalignment=horizontal, verticalalignment=vertical)
            box = text.get_window_extent().padded(1)
            is_inside = ax.bbox.count_contains(box.corners()) == 4
            if is_inside and not (box.count_overlaps(boxes) or box.count_contains(points)):
                boxes.append(box)
                break
        else:
            text.remove()


def _get_text_box(text: Any) -> Any:
    """Return the extent of an annotation's characters, without its leader line."""
    text.get_window_extent()  # updates the annotation's position
    return Text.get_window_extent(text)
