import copy
import dataclasses
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA

import anypca
import tests
from benchmarks.datasets import make_power_law
from tests import array_backends
from tests.array_backends import to_host
from tests.contract import assert_contract, make_noise

X = make_power_law(200, 12, "float64") * np.linspace(1, 4, 12)
ARRAY_ATTRIBUTES = [
    "components",
    "mean",
    "scale",
    "explained_variance",
    "explained_variance_ratio",
    "singular_values",
    "loadings",
    "feature_variance_ratio",
]
METHODS = ("transform", "reconstruction_error", "score_samples")


@pytest.mark.parametrize("whiten", [False, True])
def test_agrees_with_scikit_learn(backend, whiten):
    model, reference = anypca.fit(backend(X), 5, whiten=whiten), PCA(5, whiten=whiten).fit(X)
    for name in (
        "components",
        "mean",
        "explained_variance",
        "explained_variance_ratio",
        "singular_values",
    ):
        assert_allclose(to_host(getattr(model, name)), getattr(reference, name + "_"), atol=1e-10)
    scores = reference.transform(X)
    assert_allclose(to_host(model.transform(backend(X))), scores, atol=1e-10)
    assert_allclose(
        to_host(model.inverse_transform(backend(scores))), reference.inverse_transform(scores)
    )
    assert_allclose(to_host(model.score_samples(backend(X))), PCA(5).fit(X).score_samples(X))
    assert model.noise_variance == pytest.approx(reference.noise_variance_)


def test_derived_values(backend):
    model, std = anypca.fit(backend(X), 5, scale=True), X.std(axis=0, ddof=1)
    assert (model.n_samples, model.n_features, model.n_components) == (200, 12, 5)
    assert (model.solver, model.whiten) == ("covariance", False)
    assert model.total_variance == pytest.approx(12)
    assert model.retained_variance == pytest.approx(to_host(model.explained_variance_ratio).sum())
    assert_allclose(to_host(model.scale), std)
    assert_allclose(to_host(model.feature_variance_ratio), std**2 / np.sum(std**2))
    # With scaling, loadings are the correlations of columns with scores.
    assert_allclose(to_host(model.loadings), np.corrcoef(X.T, model.transform(X).T)[:12, 12:])
    assert anypca.fit(backend(X)).scale is None


def test_scaled_errors_and_likelihoods_are_in_the_units_of_the_data(backend):
    model, std = anypca.fit(backend(X), 5, scale=True, whiten=True), X.std(axis=0, ddof=1)
    residuals = X - model.inverse_transform(model.transform(X))
    assert_allclose(to_host(model.reconstruction_error(backend(X))), np.sum(residuals**2, axis=1))
    expected = PCA(5).fit(X / std).score_samples(X / std) - np.log(std).sum()
    assert_allclose(to_host(model.score_samples(backend(X))), expected)


def test_uncentered_fit_is_a_truncated_svd(backend):
    model = anypca.fit(backend(X), 3, center=False)
    assert_allclose(to_host(model.singular_values), np.linalg.svd(X, compute_uv=False)[:3])
    assert_array_equal(to_host(model.mean), 0)


@pytest.mark.parametrize("other", ["numpy", "torch", "strict"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_any_model_transforms_any_array(backend, other, dtype):
    if backend.name in array_backends.GPU_BACKENDS and other == "strict":
        other = backend.name
    expected = anypca.fit(X, 3).transform(X)
    for fit_backend, input_backend in [
        (backend, array_backends.load_backend(other)),
        (array_backends.load_backend(other), backend),
    ]:
        scores = anypca.fit(fit_backend(X), 3).transform(input_backend(X, dtype))
        assert input_backend.owns_array(scores)
        assert to_host(scores).dtype == dtype
        assert_allclose(to_host(scores), expected, atol=1e-4)


@pytest.mark.parametrize("leading", [(), (0,), (3, 0), (2, 5), (3, 2, 50_000), (50_000, 2)])
def test_methods_map_over_leading_axes(backend, leading):
    model, rows = anypca.fit(X, 3), make_noise(*leading, 24, dtype=float)
    for name in METHODS:
        expected = getattr(model, name)(rows[..., ::2].reshape(-1, 12))
        result = to_host(getattr(model, name)(backend(rows)[..., ::2]))
        assert result.shape == leading + expected.shape[1:]
        assert_allclose(result.reshape(expected.shape), expected, atol=1e-12)
    assert tuple(model.inverse_transform(backend(rows[..., :3])).shape) == (*leading, 12)


@pytest.mark.backends("numpy", "torch", "torch-cuda", "cupy")
def test_float16_is_fitted_in_float32(backend):
    data = make_power_law(20_000, 30).astype(np.float16)
    scores, model = anypca.reduce(backend(data))
    assert (to_host(scores).dtype, to_host(model.components).dtype) == (np.float16, np.float32)
    unrounded = model.transform(backend(data), dtype="float32")
    assert_contract(data, model, unrounded, variance=0.99)
    assert_array_equal(to_host(scores), to_host(unrounded).astype(np.float16))


def test_a_device_without_float64():
    import array_api_strict as xp

    data, device = make_power_law(30_000, 30) + np.float32(1e4), xp.Device("no_float64")
    array = xp.asarray(data, device=device)
    scores, model = anypca.reduce(array, weights=xp.ones(30_000, dtype=xp.float32, device=device))
    assert scores.device == model.components.device == device
    assert_contract(data, model, scores, variance=0.99)


@pytest.mark.parametrize("target", [{"n_components": 2}, {"variance": 0.8}, {"variance": 1.0}, {}])
def test_truncate_matches_a_fit(backend, target):
    data = np.c_[X, X[:, 0]]
    truncated, fitted = anypca.fit(backend(data), 13).truncate(**target), anypca.fit(data, **target)
    assert_allclose(to_host(truncated.components), fitted.components, atol=1e-9)
    assert truncated.retained_variance == pytest.approx(fitted.retained_variance)
    assert truncated.noise_variance == pytest.approx(fitted.noise_variance)


def test_truncating_cannot_add_components():
    model = anypca.fit(X, 2)
    assert model.truncate(variance=model.retained_variance).n_components == 2
    for target in ({"n_components": 3}, {"variance": 0.99}, {"variance": 1.0}):
        with pytest.raises(ValueError, match="Fit again"):
            model.truncate(**target)


def test_is_immutable(backend):
    model = anypca.fit(backend(X), 3, scale=True)
    for name in ARRAY_ATTRIBUTES:
        before = to_host(getattr(model, name)).copy()
        getattr(model, name)[...] = 0.0
        assert_array_equal(to_host(getattr(model, name)), before)
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.whiten = True


def test_copies_and_pickles_exclude_the_cache(backend):
    model = anypca.fit(backend(X), 3, scale=True, whiten=True)
    size = len(pickle.dumps(model))
    scores = model.transform(X)
    assert len(pickle.dumps(model)) == size
    with backend.select_device():
        copies = pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    for model_copy in copies:
        assert backend.owns_array(model_copy.components)
        assert_array_equal(model_copy.transform(X), scores)


def test_to_numpy(backend):
    model = anypca.fit(backend(X, "float32"), 3, scale=True)
    numpy_model = model.to_numpy()
    for name in ARRAY_ATTRIBUTES:
        assert type(getattr(numpy_model, name)) is np.ndarray
        assert_allclose(
            getattr(numpy_model, name), to_host(getattr(model, name)), rtol=1e-6, strict=True
        )
    assert not any(name in pickle.dumps(numpy_model) for name in (b"torch", b"cupy", b"strict"))


def test_opens_a_pickle_of_format_1():
    saved = pickle.loads((tests.DATA / "model-format-1.pickle").read_bytes())
    fitted = anypca.fit(load_iris().data, 2, scale=True, whiten=True)
    for name in (*ARRAY_ATTRIBUTES, "noise_variance", "retained_variance", "n_samples"):
        assert_allclose(getattr(saved, name), getattr(fitted, name))
    assert_allclose(saved.transform(load_iris().data), fitted.transform(load_iris().data))
