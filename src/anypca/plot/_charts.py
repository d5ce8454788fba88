"""The scree plot and the control charts."""

from typing import Any

import numpy as np
from matplotlib import cbook, dates, pyplot
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from anypca._diagnostics import validate_model
from anypca._diagnostics.monitor import Monitor
from anypca._inputs.plotting import read_row_names, read_time_axis, read_vector
from anypca._model.model import Model
from anypca.plot._common import (
    ACCENT_COLOR,
    ALARM_COLOR,
    FOREGROUND_COLOR,
    LITERAL_TEXT,
    draw_annotations,
    format_percent,
    get_or_create_axes,
    select_row_names,
)

# More bars would be too narrow, and most of them too short, to see.
MAX_BARS = 50
# The bars share an axis with their cumulative sum only if the first is this fraction of it.
MIN_FIRST_BAR_FRACTION = 1 / 3
MAX_ANNOTATED_ALARMS = 10
# Past this multiple of the limit, a linear axis would hide the variation of the normal rows.
MAX_LINEAR_SCALE_RATIO = 10
MAX_MARKERS = 300


def scree(model: Model, *, ax: Any = None, **style: Any) -> Any:
    """Draw each component's explained variance ratio, and their cumulative sum.

    The sum has its own axis if it is much larger than the ratios. These are bars, or past 50
    components a line on a log scale. `style` goes to matplotlib's `bar` or `plot`.
    """
    model, ax = validate_model(model).to_numpy(), get_or_create_axes(ax)
    percents = 100 * model.explained_variance_ratio.astype(float)
    k = len(percents)
    numbers = np.arange(1, k + 1)
    has_bars = k <= MAX_BARS or not percents.any()
    style = cbook.normalize_kwargs(style, Patch if has_bars else Line2D)
    style = {"color": ACCENT_COLOR, "label": "each component", **style}
    if has_bars:
        ratio_artist = ax.bar(numbers, percents, **style)
    else:
        (ratio_artist,) = ax.plot(numbers, np.where(percents > 0, percents, np.nan), **style)
        ax.set_yscale("log")
        has_small_range = percents[percents > 0].min() > percents[0] / 5
        ax.yaxis.set_minor_formatter("{x:g}%" if has_small_range else "")
    shares_axis = has_bars and percents[0] >= MIN_FIRST_BAR_FRACTION * percents.sum()
    sum_ax = ax if shares_axis else ax.twinx()
    sum_style = {"color": FOREGROUND_COLOR, "marker": "." if has_bars else ""}
    (sum_artist,) = sum_ax.plot(numbers, np.cumsum(percents), label="cumulative", **sum_style)
    sum_ax.set_ylim(0, 1.04 * (percents.sum() or 100))
    sum_ax.set_ylabel("Cumulative share")
    ax.set_ylabel("Share of the variance")
    for axes in (ax, sum_ax):
        axes.yaxis.set_major_formatter("{x:g}%")

    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    margin = 0.6 + k / 100
    ax.set_xlim(1 - margin, k + margin)
    retained = format_percent(model.retained_variance)
    ax.set_xlabel(f"Component ({k:,} kept: {retained})", **LITERAL_TEXT)
    location = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 0}
    sum_ax.legend(handles=[ratio_artist, sum_artist], frameon=False, ncols=2, **location)
    return ax


def monitor(monitor: Monitor, X: Any, *, names: Any = None, ax: Any = None, **style: Any) -> Any:
    """Draw each row's T² and Q against their limits, and return the two axes.

    Parameters
    ----------
    monitor : Monitor
    X : array or data frame of shape (n, d)
        A pandas index of increasing numbers or dates becomes the horizontal axis.
    names : True or array of shape (n,), optional
        Drawn beside the ten rows that exceed each limit most. True takes a pandas index.
    ax : two matplotlib axes, optional
    **style
        For matplotlib's `plot`, such as `color` or `linewidth`.
    """
    if not isinstance(monitor, Monitor):
        raise TypeError(
            f"monitor must be an anypca.Monitor, not {type(monitor).__name__}. Pass "
            "anypca.Monitor(model, X_reference)."
        )
    if ax is not None and np.shape(ax) != (2,):
        raise ValueError(f"ax has shape {np.shape(ax)}. Pass two axes, as from pyplot.subplots(2).")
    result = monitor.check(X)
    t2, q = read_vector(result.t2), read_vector(result.q)
    if q.ndim != 1:
        raise ValueError(f"X has {q.ndim + 1} dimensions, not 2. Reshape it to (rows, features).")
    row_count = len(q)
    times, time_label = read_time_axis(X, row_count)
    names = read_row_names(names, X, row_count)
    if ax is None:
        ax = pyplot.figure(figsize=(8, 4.8), layout="constrained").subplots(2, sharex=True)
    marker = "." if row_count <= MAX_MARKERS else ""
    markers = {"marker": marker, "rasterized": row_count > 10 * MAX_MARKERS}
    style = cbook.normalize_kwargs(style, Line2D)
    style = {"color": ACCENT_COLOR, "linewidth": 0.7, **markers, **style}

    charts = (ax[0], t2, monitor.t2_limit, "Hotelling's T²"), (ax[1], q, monitor.q_limit, "Q")
    for axes, values, limit, statistic_name in charts:
        _draw_control_chart(get_or_create_axes(axes), times, values, limit, style)
        axes.set_ylabel(statistic_name, **LITERAL_TEXT)
        title = (
            f"{np.count_nonzero(values > limit):,} of {row_count:,} rows over the "
            f"{100 * monitor.confidence:g}% limit, {limit:.4g}"
        )
        axes.set_title(title, loc="right", size="small", color=ALARM_COLOR, **LITERAL_TEXT)
    ax[1].set_xlabel(time_label, **LITERAL_TEXT)
    if names is not None:
        x = ax[1].convert_xunits(times)
        for axes, values, limit, _ in charts:
            alarms = np.flatnonzero(values > limit)
            alarms = alarms[np.argsort(-values[alarms])]
            selected = select_row_names(names, alarms, MAX_ANNOTATED_ALARMS)
            draw_annotations(axes, [((x[i], values[i]), name) for i, name in selected.items()])
    return ax


def _draw_control_chart(
    ax: Any, times: np.ndarray, values: np.ndarray, limit: float, style: dict[str, Any]
) -> None:
    is_alarm = values > limit
    ax.plot(times, values, **style)
    ax.axhline(limit, color=ALARM_COLOR, linestyle="--", linewidth=1)
    marker_size = 4 if is_alarm.sum() <= MAX_MARKERS else 1.5
    alarm_style = {"color": ALARM_COLOR, "ms": marker_size, "rasterized": style["rasterized"]}
    ax.plot(times[is_alarm], values[is_alarm], "o", **alarm_style)
    if limit > 0 and (values > MAX_LINEAR_SCALE_RATIO * limit).any():
        ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(limit)), subs=(2, 5))
        ax.yaxis.set_major_formatter("{x:g}")
    ax.margins(x=0.02, y=0.12)
    ax.set_ylim(bottom=0)
    if times.dtype.kind == "M":
        formatter_type: Any = dates.ConciseDateFormatter
        ax.xaxis.set_major_formatter(formatter_type(ax.xaxis.get_major_locator()))
