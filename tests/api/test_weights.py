"""Sample weights mean the same through every entry point."""

import pickle

import dask.array
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import anypca
import tests
from anypca._model.model import get_state
from anypca._stats.moments import SampleCounts
from tests.array_backends import to_host
from tests.contract import make_noise

X = make_noise(60, 5, dtype=float) * [5, 4, 3, 2, 1] + 10
WEIGHTS = {
    "zero": 1.0 * (np.arange(60) % 5 == 0),
    "integer": np.arange(60.0) % 4,
    "decaying": 0.9 ** np.arange(60),
    "normalized": np.full(60, 1 / 60),
    "mixed": np.random.default_rng(0).exponential(size=60),
}


def fit_moments(rows, weights, batch_size):
    moments = anypca.Moments()
    for start in range(0, len(rows), batch_size):
        batch = slice(start, start + batch_size)
        part = anypca.Moments().update(rows[batch], weights[batch])
        moments.merge(part)
    return anypca.fit(moments, 3)


def fit_last_of_stack(rows, weights):
    stacked_weights = np.stack([weights * 0, weights * 2, weights])
    return anypca.fit_each(np.stack([rows] * 3), 3, weights=stacked_weights)[1:][1]


ENTRY_POINTS = {
    "array": lambda rows, w: anypca.fit(rows, 3, weights=w),
    "gram": lambda rows, w: anypca.fit(rows, 3, weights=w, solver="gram"),
    "svd": lambda rows, w: anypca.fit(rows, 3, weights=w, solver="svd"),
    "sparse": lambda rows, w: anypca.fit(scipy.sparse.csr_array(rows), 3, weights=w),
    "dask": lambda rows, w: anypca.fit(dask.array.from_array(rows, (7, -1)), 3, weights=w),
    "moments": lambda rows, w: fit_moments(rows, w, 7),
    "single rows": lambda rows, w: fit_moments(rows, w, 1),
    "fit_each": fit_last_of_stack,
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("name", WEIGHTS)
def test_the_effective_sample_size_is_the_one_in_the_variances(entry_point, name):
    weights = WEIGHTS[name]
    model = ENTRY_POINTS[entry_point](X, weights)
    n, independent = get_state(model).sample_size
    biased_total = np.cov(X.T, aweights=weights, ddof=0).trace()
    assert model.total_variance == pytest.approx(biased_total * n / (n - 1), rel=1e-12)
    assert independent == pytest.approx(weights.sum() ** 2 / (weights**2).sum())


@pytest.mark.parametrize("name", WEIGHTS)
def test_the_sample_size_is_stored(backend, name, tmp_path):
    weights = WEIGHTS[name]
    expected = SampleCounts.from_weights(weights).weighted_size
    model = anypca.fit(backend(X), 3, weights=backend(weights)).to_numpy()
    models = anypca.fit_each(backend(X[None]), 3, weights=backend(weights[None])).to_numpy()
    model.save(tmp_path / "model")
    loaded_model, loaded_models = pickle.loads(pickle.dumps((model, models)))
    for loaded in (anypca.load(tmp_path / "model").truncate(2), loaded_model, loaded_models[0]):
        assert_allclose(get_state(loaded).sample_size, expected)


def test_an_older_file_takes_its_sample_size_from_its_divisor():
    model = anypca.load(tests.DATA / "0.3.0" / "model-integer-weights.safetensors")
    assert get_state(model).sample_size == pytest.approx((300, 150))


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_fit_with_missing_values_has_the_same_sample_size(name):
    incomplete = np.where(make_noise(60, 5, seed=1) > 2, np.nan, X)
    model = anypca.fit(incomplete, 2, weights=WEIGHTS[name], missing="estimate")
    assert_allclose(
        get_state(model).sample_size, SampleCounts.from_weights(WEIGHTS[name]).weighted_size
    )


def compute_dominated_variances(rows):
    """The limit as the other rows' weights vanish: half the mean outer product of differences."""
    differences = rows[1:].astype(float) - rows[0]
    return np.linalg.eigvalsh(differences.T @ differences / (2 * len(differences)))[::-1][:3]


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("small_weight", [1e-10, 1e-17, 1e-100])
def test_one_dominant_weight(entry_point, small_weight):
    model = ENTRY_POINTS[entry_point](X, np.r_[1, np.full(59, small_weight)])
    assert_allclose(model.explained_variance, compute_dominated_variances(X), rtol=1e-7)


@pytest.mark.parametrize("shape", [(40_000, 20), (30, 400)])
@pytest.mark.parametrize("small_weight", [1e-12, 1e-60])
def test_one_dominant_weight_in_float32(backend, shape, small_weight):
    rows = make_noise(*shape) + np.float32(100)
    weights = np.r_[0.5, np.full(len(rows) - 1, small_weight)]
    model = anypca.fit(backend(rows[::-1].copy()), 3, weights=backend(weights[::-1].copy()))
    assert_allclose(to_host(model.explained_variance), compute_dominated_variances(rows), rtol=1e-4)


def test_weights_that_underflow_count_as_zero_in_fit_and_fit_each():
    weights = np.r_[1, np.full(59, 1e-250)]
    with pytest.raises(ValueError, match="only one row"):
        anypca.fit(X, weights=weights)
    assert not anypca.fit_each(X[None], 3, weights=weights[None]).explained_variance.any()


def test_stored_accumulators_and_layers_keep_the_sample_size():
    weights = WEIGHTS["mixed"]
    moments = pickle.loads(pickle.dumps(anypca.Moments().update(X, weights)))
    layer = anypca.torch.PCA(5, 2)
    layer.load_state_dict(anypca.torch.PCA(5, 2).partial_fit(X, weights).finalize().state_dict())
    estimator = anypca.sklearn.PCA().fit(X[:30], sample_weight=weights[:30])
    estimator = pickle.loads(pickle.dumps(estimator)).partial_fit(X[30:], None, weights[30:])
    for model in (anypca.fit(moments, 2), layer.model, estimator.model_):
        assert_allclose(
            get_state(model).sample_size, SampleCounts.from_weights(weights).weighted_size
        )
