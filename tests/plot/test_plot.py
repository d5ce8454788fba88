import importlib
import io

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris

import anypca
from tests.contract import make_noise

X, SPECIES = load_iris(return_X_y=True)
Z, MODEL = anypca.reduce(X, 4)


def render_points(ax):
    """Render the figure, and return its points with each coordinate sorted."""
    ax.figure.savefig(io.BytesIO(), format="raw", dpi=20)
    return np.sort(ax.collections[0].get_offsets().data, axis=0) if ax.collections else None


def get_legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_plots_accept_any_backend_and_existing_axes(backend):
    scores, model = anypca.reduce(backend(X), 4)
    first, second, third = pyplot.subplots(3)[1]
    assert anypca.plot.scree(model, ax=first) is first
    assert anypca.plot.scores(scores, backend(SPECIES), model, ax=second) is second
    assert anypca.plot.biplot(model, scores, ax=third) is third
    assert_allclose(
        [bar.get_height() for bar in first.patches], 100 * MODEL.explained_variance_ratio
    )
    for ax in (second, third):
        assert_allclose(render_points(ax), np.sort(Z[:, :2], axis=0), atol=1e-9)
        assert (ax.get_xlabel(), ax.get_ylabel()) == ("PC1 (92.5%)", "PC2 (5.3%)")
    assert get_legend_texts(second) == ["0", "1", "2"]


def test_scores_in_one_two_and_three_dimensions():
    assert anypca.plot.scores(Z[:, :1]).get_ylabel() == "Row"
    assert anypca.plot.scores(Z, components=(4, 2)).get_xlabel() == "PC4"
    for ax in (
        anypca.plot.scores(Z[:, :3], SPECIES, MODEL),
        anypca.plot.scores(Z, Z[:, 0], MODEL, components=(1, 2, 3)),
    ):
        render_points(ax)
        assert ax.get_zlabel() == "PC3 (1.7%)"


def test_biplot_arrows_are_proportional_to_loadings():
    ax = anypca.plot.biplot(MODEL, Z, features=2)
    tips = {text.get_text(): text.xy for text in ax.texts if text.get_text()}
    assert set(tips) == {"x0", "x2"}
    ratios = np.array([tips["x0"], tips["x2"]]) / MODEL.loadings[[0, 2], :2]
    assert_allclose(ratios, abs(ratios[0, 0]))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_labels_are_not_parsed_as_mathtext(library):
    library = importlib.import_module(library)
    names = ["$a$", r"$\bad{$", "_b", "c & <d>"]
    scores, model = anypca.reduce(library.DataFrame(dict(zip(names, X.T, strict=True))), 2)
    ax = anypca.plot.biplot(model, scores[["PC2", "PC1"]], library.Series(np.array(names)[SPECIES]))
    assert_allclose(render_points(ax), np.sort(Z[:, :2], axis=0), atol=1e-9)
    assert get_legend_texts(ax) == sorted(names[:3])
    assert {text.get_text() for text in ax.texts} == {"", *names}


def test_point_colors_match_legend():
    ax = anypca.plot.scores(Z, np.array(["c", "a", "b"], object)[SPECIES])
    collection, handles = ax.collections[0], ax.get_legend().legend_handles
    setosa = collection.get_facecolors()[collection.get_offsets()[:, 0] < -2, :3]
    assert (len(setosa), get_legend_texts(ax)[2]) == (50, "c")
    assert_allclose(setosa, np.tile(handles[2].get_color()[:3], (50, 1)))


def test_sampling_keeps_outliers_and_rare_classes():
    points, labels = make_noise(1_000_000, 2), np.zeros(1_000_000, int)
    points[77], points[78], labels[[5, 500_000]] = 40, np.nan, 1
    ax = anypca.plot.scores(points, labels)
    rendered = render_points(ax)
    assert len(rendered) < 21_000
    assert {40, points[5, 0], points[500_000, 0]} <= set(rendered[:, 0])
    assert "of 1,000,000 rows" in ax.get_title("right")


def test_many_classes_continuous_labels_and_many_components():
    assert get_legend_texts(anypca.plot.scores(Z, [f"{i}" for i in range(150)]))[-1] == "111 others"
    assert len(anypca.plot.scores(Z, X[:, 0]).figure.axes) == 2
    ax = anypca.plot.scree(anypca.fit(make_noise(90, 80), 80))
    render_points(ax)
    assert (ax.get_yscale(), len(ax.lines[0].get_xdata())) == ("log", 80)


def test_constant_data():
    scores, model = anypca.reduce(np.ones((70, 60)), 60)
    assert render_points(anypca.plot.scree(model)) is None
    assert not render_points(anypca.plot.biplot(model, scores)).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: anypca.plot.scores(Z, SPECIES[1:]), "one for each"),
        (lambda: anypca.plot.scores(Z[0]), "shape"),
        (lambda: anypca.plot.scores(Z, components=(0, 1)), "from 1 to 4"),
        (lambda: anypca.plot.scores(Z, model=MODEL.truncate(1)), "no PC2"),
        (lambda: anypca.plot.scores(Z, components=(1, 2, 3), ax=pyplot.gca()), "3d"),
        (lambda: anypca.plot.biplot(MODEL.truncate(1), Z), "two components"),
        (lambda: anypca.plot.biplot(Z, MODEL), "must be an anypca.Model"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (
            pd.Series(pd.to_datetime(["2020-01-01", "2021-01-01", "2020-01-01"])),
            ["2020-01-01", "2021-01-01"],
        ),
        (
            pd.Series(pd.Categorical(["low", "high", "mid"], ["low", "mid", "high"])),
            ["low", "mid", "high"],
        ),
        ([10, None, 2], ["2", "10", "nan"]),
    ],
)
def test_legend_order_for_each_label_dtype(labels, expected):
    assert get_legend_texts(anypca.plot.scores(Z[:3], labels)) == expected


FRAME = load_iris(as_frame=True).data
SCORES, FRAME_MODEL = anypca.reduce(FRAME, 4)


@pytest.mark.parametrize(
    "names", [["PC1", "PC2", "PC3", "PC4"], [f"pca{j}" for j in range(4)], range(4)]
)
def test_frame_with_subset_of_components(names):
    subset = SCORES.set_axis(names, axis=1).iloc[:, [3, 2]]
    for ax in (
        anypca.plot.scores(subset, model=FRAME_MODEL),
        anypca.plot.biplot(FRAME_MODEL, subset),
    ):
        assert (ax.get_xlabel(), ax.get_ylabel()) == ("PC3 (1.7%)", "PC4 (0.5%)")
        assert_allclose(render_points(ax), np.sort(Z[:, 2:], axis=0), atol=1e-9)
    tips = {text.get_text(): text.xy for text in ax.texts}
    ratios = np.array([tips[name] for name in FRAME]) / FRAME_MODEL.loadings[:, 2:]
    assert_allclose(ratios, ratios[0, 0])
    assert anypca.plot.scores(subset, components=(4, 3)).get_xlabel() == "PC4"
    with pytest.raises(ValueError, match="numbers from 3, 4"):
        anypca.plot.scores(subset, components=(1, 2))


def test_custom_column_labels_become_axis_labels():
    subset = SCORES[["PC3", "PC4"]].set_axis(["$x$", "y"], axis=1)
    assert anypca.plot.scores(subset, model=FRAME_MODEL).get_xlabel() == "$x$"
    with pytest.raises(ValueError, match="do not say which"):
        anypca.plot.biplot(FRAME_MODEL, subset)


@pytest.mark.parametrize("model", [FRAME_MODEL, FRAME_MODEL.truncate(2), MODEL])
def test_feature_frame_is_rejected_as_scores(model):
    with pytest.raises(ValueError, match="look like features"):
        anypca.plot.biplot(model, FRAME)
    with pytest.raises(ValueError, match="look like features"):
        anypca.plot.scores(FRAME, model=model)


def test_labels_are_aligned_by_index():
    shuffled = pd.Series(SPECIES).sample(frac=1, random_state=0)
    expected = anypca.plot.scores(Z[20:], SPECIES[20:]).collections[0].get_facecolors()
    for ax in (
        anypca.plot.scores(SCORES[20:], shuffled),
        anypca.plot.biplot(FRAME_MODEL, SCORES[20:], shuffled.astype("category")),
    ):
        assert_allclose(ax.collections[0].get_facecolors(), expected)
    with pytest.raises(ValueError, match="by index, but lacks"):
        anypca.plot.scores(SCORES, shuffled[1:])
    with pytest.raises(TypeError, match="not a name"):
        anypca.plot.scores(SCORES, "species")
