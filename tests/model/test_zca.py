"""ZCA, and a model's affine form."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import anypca
from benchmarks.datasets import make_power_law
from tests.array_backends import to_host

X = make_power_law(500, 10, "float64") + 20


def test_zca_is_the_inverse_square_root_of_the_covariance(backend):
    values, vectors = np.linalg.eigh(np.cov(X.T))
    scores, model = anypca.reduce(backend(X), variance=1.0, whiten="zca")
    assert_allclose(
        to_host(scores), (X - X.mean(axis=0)) @ (vectors / values**0.5 @ vectors.T), atol=1e-9
    )
    assert_allclose(to_host(model.inverse_transform(scores)), X)


@pytest.mark.parametrize("k", [2, 7])
@pytest.mark.parametrize("scale", [False, True])
def test_zca_with_fewer_components_than_features(backend, k, scale):
    unwhitened = anypca.fit(X, k, scale=scale)
    model, rows = unwhitened.whitened("zca"), backend(X)
    scores = model.transform(rows)
    assert_allclose(
        to_host(scores), unwhitened.whitened(True).transform(X) @ unwhitened.components, atol=1e-10
    )
    assert_allclose(
        to_host(model.inverse_transform(scores)),
        unwhitened.inverse_transform(unwhitened.transform(X)),
    )
    assert_allclose(
        to_host(model.residual(rows)), X - to_host(model.inverse_transform(scores)), atol=1e-10
    )
    assert_allclose(to_host(model.reconstruction_error(rows)), unwhitened.reconstruction_error(X))
    assert_allclose(model.transform(scipy.sparse.csr_array(X)), to_host(scores), atol=1e-10)
    assert_allclose(model.whitened(False).transform(X), unwhitened.transform(X))


@pytest.mark.parametrize("whiten", [False, True, "zca"])
def test_affine_and_saving(backend, tmp_path, whiten):
    model = anypca.fit(backend(X), 3, scale=True, whiten=whiten)
    weight, bias = model.affine()
    assert type(weight) is np.ndarray
    model.save(tmp_path / "model")
    for restored in (model, anypca.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert restored.whiten == whiten
        assert_allclose(restored.transform(X), X @ weight.T + bias, atol=1e-10)


def test_zca_scores_keep_feature_names():
    frame = pd.DataFrame(X, columns=list("abcdefghij"))
    scores, model = anypca.reduce(frame, 10, whiten="zca")
    assert list(scores) == list(model.residual(frame)) == list(frame)
    assert_allclose(model.inverse_transform(scores[scores.columns[::-1]]), X)


def test_unknown_whiten_value_raises():
    with pytest.raises(TypeError, match='"zca"'):
        anypca.fit(X).whitened("pca")
