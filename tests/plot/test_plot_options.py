"""Scales, styles, names, ellipses and the control charts."""

import itertools

import numpy as np
import pandas as pd
import pytest
from matplotlib import colormaps, colors, dates, pyplot
from numpy.testing import assert_allclose

import anypca
from tests.contract import make_noise
from tests.plot.test_plot import (
    FRAME,
    FRAME_MODEL,
    MODEL,
    SCORES,
    SPECIES,
    X,
    Z,
    get_legend_texts,
    render_points,
)


def test_scree_axis_scales_to_small_ratios():
    ax = anypca.plot.scree(anypca.fit(make_noise(300, 200), 20), color="red")
    assert ax.patches[0].get_height() > 0.9 * ax.get_ylim()[1]
    assert ax.patches[0].get_facecolor() == colors.to_rgba("red")


@pytest.mark.parametrize("values", [np.arange(25), [f"day {i}" for i in range(25)]])
def test_25_classes_have_distinct_styles(values):
    labels = pd.Series(np.tile(values, 6))
    ax = anypca.plot.scores(Z, labels.astype("category") if labels.dtype == int else labels)
    assert (len(ax.figure.axes), get_legend_texts(ax)) == (1, [*map(str, values)])
    handles = ax.get_legend().legend_handles
    assert len({(tuple(handle.get_color()), handle.get_marker()) for handle in handles}) == 25
    assert sum(len(collection.get_offsets()) for collection in ax.collections) == 150


def test_biplot_has_equal_aspect_and_contains_all_points():
    ax = anypca.plot.biplot(MODEL, Z, SPECIES)
    ax.figure.set_size_inches(3, 7)
    render_points(ax)
    x_scale, y_scale = np.diff(ax.transData.transform([(0, 0), (1, 1)]), axis=0)[0]
    assert x_scale == pytest.approx(y_scale)
    assert ax.viewLim.count_contains(Z[:, :2]) == 150


def test_style_is_forwarded_and_aligned_to_rows():
    sizes = (SCORES["PC1"] + 10)[::-1]
    ax = anypca.plot.biplot(
        FRAME_MODEL, SCORES, SPECIES, s=sizes, lw=2, ec="k", cmap="Dark2", zorder=7
    )
    collection = ax.collections[0]
    assert_allclose(collection.get_sizes(), collection.get_offsets()[:, 0] + 10)
    assert (collection.get_linewidth()[0], collection.zorder) == (2, 7)
    assert_allclose(ax.get_legend().legend_handles[1].get_color(), colormaps["Dark2"](1))
    collection = anypca.plot.scores(Z, c=Z[:, 1], marker="x", alpha=1).collections[0]
    assert_allclose(collection.get_array(), collection.get_offsets()[:, 1])
    assert anypca.plot.scores(Z, X[:, 0], cmap="magma").collections[0].get_cmap().name == "magma"


def test_annotations_are_at_their_points_without_overlap():
    subset = SCORES.iloc[::4, :3].rename(lambda row: rf"$\bad{{{row}$")
    ax = anypca.plot.scores(subset, names=True)
    ax.figure.draw_without_rendering()
    assert len(ax.texts) > 25
    for text in ax.texts:
        assert_allclose(text.xy, subset.loc[text.get_text()][:2])
    boxes = [text.get_window_extent() for text in ax.texts]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_sampling_keeps_annotated_rows():
    points, names = make_noise(100_000, 2), np.full(100_000, None)
    names[[3, 4]] = "this", ""
    ax = anypca.plot.scores(points, names=names)
    assert [text.get_text() for text in ax.texts] == ["this"]
    assert points[3, 0] in ax.collections[0].get_offsets()[:, 0]


@pytest.mark.parametrize(("option", "fraction"), [(True, 0.95), (0.5, 0.5)])
def test_ellipses_contain_expected_fraction_of_each_class(option, fraction):
    points = make_noise(6003, 2) @ [[3, 2], [0, 0.5]]
    points[3000:, 0] = 9 - points[3000:, 0]
    labels = np.arange(6003) // 3000
    ax = anypca.plot.scores(points, labels, ellipses=option)
    assert len(ax.patches) == 2
    for code, patch in enumerate(ax.patches):
        normalized = patch.get_patch_transform().inverted().transform(points[labels == code])
        assert (np.hypot(*normalized.T) < 1).mean() == pytest.approx(fraction, abs=0.02)


def test_control_charts_draw_statistics_limits_and_alarms(backend):
    monitor = anypca.Monitor(anypca.fit(X[:50], 2), X[:50])
    axes = anypca.plot.monitor(monitor, backend(X), lw=3)
    limits = monitor.t2_limit, monitor.q_limit
    for ax, values, limit in zip(axes, monitor.check(X)[:2], limits, strict=True):
        line, limit_line, alarms = ax.lines
        assert_allclose(line.get_ydata(), values)
        assert (limit_line.get_ydata()[0], line.get_linewidth()) == (limit, 3)
        assert list(alarms.get_xdata()) == list(np.flatnonzero(values > limit))


@pytest.mark.parametrize("timezone", [None, "Asia/Tokyo"])
def test_control_charts_use_datetime_index(timezone):
    frame = FRAME[:51].set_axis(pd.date_range("2020-01-01", periods=51, tz=timezone))
    monitor = anypca.Monitor(anypca.fit(frame[:50], 2), frame[:50])
    ax = anypca.plot.monitor(monitor, frame, names=True, ax=pyplot.subplots(2)[1])[1]
    render_points(ax)
    assert ax.texts[0].get_text().startswith("2020-02-20")
    assert ax.texts[0].xy[0] == dates.datestr2num("2020-02-20")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: anypca.plot.scores(Z, names=["a"]), "names has shape"),
        (lambda: anypca.plot.scores(Z, ellipses=95), "such as 0.95"),
        (lambda: anypca.plot.scores(Z, components=(1, 2, 3), names=True), "in a plane"),
        (lambda: anypca.plot.scores(Z, SPECIES, color="red"), "pass cmap"),
        (lambda: anypca.plot.monitor(MODEL, X), "must be an anypca.Monitor"),
        (lambda: anypca.plot.monitor(anypca.Monitor(MODEL, X), X, ax=pyplot.gca()), "two axes"),
        (lambda: anypca.plot.monitor(anypca.Monitor(MODEL, X), X[None]), "Reshape"),
    ],
)
def test_invalid_options_raise(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
