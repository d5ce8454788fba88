"""Weights and names for the columns, and the rules that choose k."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow
import pytest
import scipy.sparse
import xarray
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA

import anypca
from benchmarks.datasets import make_power_law
from tests.array_backends import to_host
from tests.contract import assert_contract, make_noise, split_batches, standardize

X = make_power_law(400, 9, "float64") + 50
WEIGHTS = np.array([4, 1, 0, 0.25, 9, 1, 1, 2, 1e-3])


@pytest.mark.parametrize("solver", ["covariance", "gram", "svd", "iterative"])
@pytest.mark.parametrize("scale", [False, True])
def test_a_weight_multiplies_a_columns_variance(backend, solver, scale):
    scores, model = anypca.reduce(
        backend(X), 8, feature_weights=WEIGHTS, scale=scale, solver=solver
    )
    assert_contract(standardize(X, scale=scale)[0] * np.sqrt(WEIGHTS), model, scores)
    restored = to_host(model.inverse_transform(scores))
    assert_allclose(restored, np.where(WEIGHTS > 0, X, X.mean(axis=0)), rtol=1e-9)


@pytest.mark.parametrize(
    "make_input",
    [
        lambda: split_batches(X, 50),
        lambda: anypca.Moments().update(X),
        lambda: da.from_array(X, 70),
        lambda: scipy.sparse.csr_array(X),
    ],
)
def test_weights_for_every_kind_of_input(make_input):
    assert_contract(X * np.sqrt(WEIGHTS), anypca.fit(make_input(), 4, feature_weights=WEIGHTS))


def test_a_weight_can_make_a_tiny_column_the_first_component():
    rows = make_noise(30_000, 20) * np.float32([1e-20] + [1] * 19)
    scores, model = anypca.reduce(rows, 1, feature_weights=[1e42] + [1] * 19)
    assert_allclose(scores[:, 0], 1e21 * (rows[:, 0] - rows[:, 0].mean(dtype=float)), atol=0.02)
    assert model.explained_variance[0] == pytest.approx(100, rel=0.05)


def test_the_likelihood_stays_a_density_in_the_datas_units():
    weights = WEIGHTS + 1
    expected = (
        PCA(3).fit(X * weights**0.5).score_samples(X * weights**0.5) + np.log(weights).sum() / 2
    )
    assert_allclose(anypca.fit(X, 3, feature_weights=weights).score_samples(X), expected)


def test_weights_are_matched_by_name_and_stored(tmp_path):
    frame, weights = (
        pd.DataFrame(X, columns=list("abcdefghi")),
        pd.Series(WEIGHTS, list("abcdefghi")),
    )
    expected = anypca.reduce(X, 3, feature_weights=WEIGHTS).scores
    named = anypca.fit(X, 3, feature_weights=weights[::-1], feature_names=frame.columns)
    named.save(tmp_path / "model")
    for model in (
        anypca.fit(frame, 3, feature_weights=weights[::-1]),
        anypca.fit([frame[:99], frame[99:]], 3, feature_weights=weights[::-1]),
        anypca.load(tmp_path / "model"),
        pickle.loads(pickle.dumps(named)),
    ):
        assert_allclose(model.feature_weights, WEIGHTS)
        assert_allclose(model.transform(frame[frame.columns[::-1]]), expected, atol=1e-9)


def repeat_batches():
    while True:
        yield X


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (X, {"feature_weights": WEIGHTS[1:]}, "8 entries.*9 features"),
        (repeat_batches(), {"feature_weights": WEIGHTS[1:]}, "8 entries"),
        (X, {"feature_weights": -WEIGHTS}, r"\[0\] is -4"),
        (X, {"feature_weights": 0 * WEIGHTS}, "are zero"),
        (X, {"feature_names": ["a"] * 9}, "repeats"),
        (X, {"feature_names": ["a"]}, "1 entries"),
        (pd.DataFrame(X), {"feature_names": list("abcdefghi")}, "other names"),
        (X, {"n_components": "elbow"}, "'parallel', 'mle'"),
        (repeat_batches(), {"n_components": "parallel"}, 'all the rows.*"mle"'),
        (X[:5], {"n_components": "mle"}, "as many rows"),
    ],
)
def test_errors(data, options, message):
    with pytest.raises(ValueError, match=message):
        anypca.fit(data, **options)


# Twenty-five answers on a scale of five, which five traits drive.
ANSWERS = np.clip(
    np.round(make_noise(800, 5).repeat(5, axis=1) * 0.7 + make_noise(800, 25, seed=1) + 3), 1, 5
)


@pytest.mark.parametrize("rule", ["parallel", "mle"])
def test_a_questionnaire_has_five_components(backend, rule):
    scores, model = anypca.reduce(backend(ANSWERS), rule, scale=True)
    assert model.n_components == 5
    assert_contract(ANSWERS, model, scores, scale=True)


def test_rules_on_other_inputs():
    for data in (pd.DataFrame(ANSWERS), scipy.sparse.csr_array(ANSWERS)):
        assert anypca.fit(data, "parallel", scale=True).n_components == 5
    for data in (split_batches(X, 50), da.from_array(X, 70), anypca.Moments().update(X)):
        assert anypca.fit(data, "mle").n_components == PCA("mle").fit(X).n_components_


def test_parallel_analysis_of_noise_keeps_one_component():
    assert anypca.fit(make_noise(500, 20), "parallel", scale=True).n_components == 1


@pytest.mark.parametrize("k", [3, 8, 9])
@pytest.mark.parametrize("scale", [False, True])
def test_a_column_of_weight_0_is_excluded_from_the_likelihood(backend, k, scale):
    kept = WEIGHTS > 0
    model = anypca.fit(backend(X), k, feature_weights=WEIGHTS, scale=scale)
    reduced_model = anypca.fit(X[:, kept], min(k, 8), feature_weights=WEIGHTS[kept], scale=scale)
    assert model.noise_variance == pytest.approx(reduced_model.noise_variance)
    expected = reduced_model.score_samples(X[:, kept])
    assert_allclose(to_host(model.score_samples(backend(X))), expected, atol=1e-6)
    assert_allclose(model.score_samples(scipy.sparse.csr_array(X)), expected, atol=1e-6)


RANK_TWO = 2 * make_noise(80, 2).astype(float) @ make_noise(2, 8, seed=1) + 0.3 * make_noise(
    80, 8, seed=2
)


@pytest.mark.parametrize("rule", ["parallel", "mle"])
def test_rules_ignore_constant_columns_and_offsets(rule):
    timestamps = (100 * RANK_TWO).astype(np.int64) + 2**62
    for data, weights in (
        (RANK_TWO, [0] + [1] * 7),
        (np.c_[RANK_TWO, np.ones(80)], None),
        (timestamps, None),
        (pd.DataFrame(timestamps), None),
    ):
        assert anypca.fit(data, rule, feature_weights=weights).n_components == 2
    assert anypca.fit(0 * RANK_TWO, rule).n_components == 1


def test_parallel_analysis_skips_the_mean_of_uncentered_rows():
    assert anypca.fit(RANK_TWO + 1000 * np.eye(8)[0], "parallel", center=False).n_components == 3


def test_names_from_any_array(backend):
    assert anypca.fit(X, 2, feature_names=backend(np.arange(9))).feature_names == tuple(range(9))


def test_names_from_labeled_arrays():
    frame = pd.DataFrame(X, columns=list("abcdefghi"))
    for names in (xarray.DataArray(list(frame)), pyarrow.array(list(frame))):
        model = anypca.fit(X, 2, feature_names=names)
        assert_allclose(model.transform(frame[frame.columns[::-1]]), model.transform(X))
    cells = pd.MultiIndex.from_product([range(3), range(3)], names=["y", "x"])
    assert anypca.fit(X, 2, feature_names=cells).table("loadings").index.names == ["y", "x"]
    with pytest.raises(ValueError, match="not 1-D"):
        anypca.fit(X, 2, feature_names=np.arange(9)[:, None])
    for option in ("feature_names", "feature_weights"):
        with pytest.raises(TypeError, match=option):
            anypca.fit(X, 2, **{option: dict.fromkeys(frame, 1)})


@pytest.mark.parametrize("solver", ["covariance", "iterative"])
@pytest.mark.parametrize("k", [4, 40])
def test_columns_of_tiny_weight_are_reconstructed(backend, solver, k):
    areas = np.cos(np.deg2rad(np.linspace(-90, 90, 20))).repeat(16)  # 6e-17 at each end
    field = make_noise(400, 4) @ make_noise(4, 320, seed=1) + make_noise(400, 320, seed=2) / 10
    model = anypca.fit(backend(field), k, feature_weights=areas, solver=solver)
    assert_contract(np.float32(field * np.sqrt(areas)), model)
    centered = field - field.mean(axis=0, dtype=float)
    scores = to_host(model.transform(backend(field)))
    expected = centered - scores @ np.linalg.lstsq(scores, centered)[0]
    assert_allclose(to_host(model.residual(backend(field))), expected, atol=0.01)


@pytest.mark.parametrize("solver", ["auto", "svd", "iterative"])
def test_components_stay_orthonormal_beside_columns_of_weight_zero(solver):
    rng = np.random.default_rng(0)
    for _ in range(40):
        rows = rng.normal(size=(80, 20)) * 10 ** rng.uniform(-2, 2, 20)
        weights = 10 ** rng.uniform(-18, 0, 20) * (rng.random(20) > 0.2)
        model = anypca.fit(rows.astype(np.float32), 20, feature_weights=weights, solver=solver)
        vectors = model.components.astype(float)
        assert_allclose(vectors @ vectors.T, np.eye(20), atol=1e-5)
