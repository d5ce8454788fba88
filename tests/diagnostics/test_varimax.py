import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris, load_wine
from statsmodels.multivariate.factor_rotation import rotate_factors

import anypca
from tests.array_backends import to_host

IRIS, WINE = load_iris().data, load_wine().data
# R 4.6.1's varimax(loadings, normalize, eps = 1e-15) of three scaled components, with our signs.
R_LOADINGS = {
    True: [
        [0.537599, 0.842333, 0.006917],
        [-0.174956, -0.035201, 0.983786],
        [0.784718, 0.541538, -0.278655],
        [0.891593, 0.400265, -0.197917],
    ],
    False: [
        [0.514794, 0.856476, 0.004689],
        [-0.172420, -0.038244, 0.984120],
        [0.769458, 0.561949, -0.280789],
        [0.880214, 0.423732, -0.199991],
    ],
}


@pytest.mark.parametrize("normalize", [True, False])
def test_loadings_match_r(backend, normalize):
    actual = anypca.varimax(anypca.fit(backend(IRIS), 3, scale=True), normalize)
    assert all(map(backend.owns_array, actual))
    assert_allclose(to_host(actual.loadings), R_LOADINGS[normalize], atol=2e-6)


def test_loadings_match_statsmodels():
    model = anypca.fit(WINE, 5, scale=True)
    expected = rotate_factors(model.loadings, "varimax", tol=1e-7, max_tries=5000)[0]
    expected = expected[:, np.argsort(-(expected**2).sum(axis=0))]
    assert_allclose(abs(anypca.varimax(model, False).loadings), abs(expected), atol=1e-5)


@pytest.mark.parametrize("data_scale", [1, 1e-100, 1e100])
@pytest.mark.parametrize("normalize", [True, False])
def test_rotation_preserves_reconstruction(data_scale, normalize):
    scores, model = anypca.reduce(WINE / WINE.std(axis=0) * data_scale, 4, whiten=True)
    loadings, rotation, variance = anypca.varimax(model, normalize)
    assert_allclose(rotation @ rotation.T, np.eye(4), atol=1e-12)
    assert_allclose(scores @ rotation @ loadings.T + model.mean, model.inverse_transform(scores))
    assert_allclose(variance, np.sort((loadings**2).sum(axis=0))[::-1])
    expected = anypca.varimax(anypca.fit(WINE, 4, scale=True), normalize)
    assert_allclose(rotation, expected.rotation, atol=1e-5)


def test_search_escapes_from_criterion_minimum():
    r = np.corrcoef(IRIS[:, :2].T)[0, 1]
    loadings = anypca.varimax(anypca.fit(IRIS[:, :2], 2, scale=True)).loadings
    assert_allclose(abs(loadings).max(axis=1), np.cos(np.arcsin(r) / 2))


def test_constant_features_and_zero_variance_components_are_excluded():
    actual = anypca.varimax(anypca.fit(np.c_[IRIS, np.ones(150)], 5, scale=True))
    expected = anypca.varimax(anypca.fit(IRIS, 4, scale=True))
    assert_allclose(actual.loadings, np.pad(expected.loadings, (0, 1)), atol=1e-6)
    assert anypca.varimax(anypca.fit(np.ones((5, 3)), 2)).rotation.tolist() == [[1, 0], [0, 1]]
    assert anypca.varimax(anypca.fit(IRIS, 1)).rotation.tolist() == [[1]]
    assert b"anypca._" not in pickle.dumps(actual)


def test_invalid_arguments_raise():
    with pytest.raises(TypeError, match=r"must be an anypca\.Model"):
        anypca.varimax(IRIS)
    with pytest.raises(TypeError, match="True or False"):
        anypca.varimax(anypca.fit(IRIS), 3)
