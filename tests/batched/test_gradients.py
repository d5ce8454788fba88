import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import anypca
from tests.array_backends import to_host
from tests.contract import make_noise, make_with_spectrum

pytestmark = pytest.mark.backends("torch", "torch-cuda")


def check_gradients(function, inputs):
    return torch.autograd.gradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("shape", [(7, 4), (4, 6)])
@pytest.mark.parametrize(
    "options",
    [{"variance": 0.7}, {"n_components": 2, "center": False}, {"scale": True, "whiten": True}],
    ids=str,
)
def test_gradients_of_every_attribute_and_method(backend, shape, options):
    X = backend(make_noise(2, 2, *shape, dtype=float) * make_noise(2, 2, 1, shape[1], seed=1))
    weights = backend(np.random.default_rng(0).uniform(0.3, 2, (2, 2, shape[0])))

    def compute_outputs(X, weights):
        scores, models = anypca.reduce_each(X, weights=weights, differentiable=True, **options)
        names = """components mean explained_variance explained_variance_ratio singular_values
            loadings feature_variance_ratio total_variance noise_variance retained_variance"""
        arrays = [getattr(models, name) for name in names.split()]
        arrays += [scores, models.inverse_transform(scores), models[1].mean]
        arrays += [models[1, 0].transform(X[0, 0])]
        return torch.cat([array.flatten() for array in arrays])

    assert check_gradients(compute_outputs, (X.requires_grad_(), weights.requires_grad_()))


def test_padding_and_degenerate_problems_have_finite_gradients(backend):
    rows = np.stack([make_with_spectrum(9, 5, [5, 3, 1]), np.ones((9, 5)), *make_noise(2, 9, 5)])
    mask = np.arange(9) < np.array([[7], [9], [1], [0]])
    X = backend(np.where(mask[..., None], rows, np.nan)).requires_grad_()
    options = {"scale": True, "whiten": True, "differentiable": True}
    scores, models = anypca.reduce_each(X, 2, weights=backend(mask), **options)
    (scores[backend(mask)].pow(3).sum() + models.singular_values.sum()).backward()
    assert X.grad.isfinite().all()

    single_X = backend(rows[0, :7]).requires_grad_()
    scores, model = anypca.reduce(single_X, 2, **options)
    (scores.pow(3).sum() + model.singular_values.sum()).backward()
    assert_allclose(to_host(X.grad[0, :7]), to_host(single_X.grad), atol=1e-8)
    assert not pickle.loads(pickle.dumps(models)).components.requires_grad


def test_by_default_only_the_projection_carries_gradients(backend):
    X = backend(make_noise(3, 8, 4)).requires_grad_()
    with torch.autocast(X.device.type, torch.bfloat16):
        scores, models = anypca.reduce_each(X, 2)
    assert scores.dtype == torch.float32
    assert not models.components.requires_grad
    scores.sum().backward()
    expected = to_host(models.components).sum(axis=1, keepdims=True).repeat(8, axis=1)
    assert_allclose(to_host(X.grad), expected, atol=1e-6)


def test_transform_under_a_function_transform(backend):
    X = backend(make_noise(2, 3, 8, 4))
    models = anypca.fit_each(X[0], 2)
    assert_allclose(
        to_host(torch.vmap(models.transform)(X)[1]), to_host(models.transform(X[1])), 1e-5
    )
