import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import anypca
from benchmarks.datasets import make_power_law
from tests.array_backends import to_host
from tests.contract import assert_contract, make_noise, make_with_spectrum

pytestmark = pytest.mark.backends("torch", "torch-cuda")


def check_gradients(function, inputs):
    """On CUDA, check random directions only: the emulator takes a minute for the full Jacobian."""
    first = inputs[0] if isinstance(inputs, tuple) else inputs
    return torch.autograd.gradcheck(function, inputs, fast_mode=first.is_cuda)


def make_score_function(k, **options):
    return lambda X, w=None: anypca.reduce(X, k, weights=w, differentiable=True, **options).scores


def test_gradients_with_repeated_discarded_variances(backend):
    X = backend(make_with_spectrum(15, 15, [5, 3, 1])).requires_grad_()
    assert check_gradients(make_score_function(2), X)


@pytest.mark.parametrize("shape", [(9, 4), (4, 7)])
@pytest.mark.parametrize("options", [{}, {"center": False}, {"scale": True, "whiten": True}])
def test_options_and_weights(backend, shape, options):
    X = backend(make_noise(*shape, dtype=float)).requires_grad_()
    weights = backend(np.linspace(0.3, 2.2, shape[0])).requires_grad_()
    assert check_gradients(make_score_function(2, **options), (X, weights))


@pytest.mark.parametrize("scale", [False, True])
def test_gradients_of_every_attribute_and_method(backend, scale):
    rows, new_rows = make_noise(8, 4, dtype=float), backend(make_noise(3, 4, seed=1, dtype=float))

    def compute_outputs(X):
        model = anypca.fit(X, 3, scale=scale, differentiable=True).truncate(2)
        names = (
            "components mean explained_variance explained_variance_ratio singular_values loadings"
        )
        arrays = [getattr(model, name) for name in (*names.split(), "feature_variance_ratio")]
        arrays += [model.transform(new_rows), model.inverse_transform(new_rows[:, :2])]
        arrays += [model.reconstruction_error(new_rows), model.score_samples(new_rows)]
        return torch.cat([array.flatten() for array in arrays])

    assert check_gradients(compute_outputs, backend(rows - rows.mean(axis=0)).requires_grad_())


def test_values_are_those_of_an_ordinary_fit(backend):
    data = make_power_law(3000, 60) + np.float32(1000)
    X = backend(data).requires_grad_()
    with torch.autocast(X.device.type, torch.bfloat16):
        scores, model = anypca.reduce(X, differentiable=True)
    assert_contract(data, model, scores, variance=0.99)
    assert model.components.requires_grad
    assert model.noise_variance == pytest.approx(anypca.fit(data).noise_variance, 1e-4)
    assert_allclose(copy.deepcopy(model).transform(data), to_host(scores), atol=1e-4)
    assert "99." in repr(model)


def test_degenerate_data_has_finite_gradients(backend):
    data = np.c_[make_with_spectrum(12, 5, [2, 2, 1]), np.ones(12)]
    for rows in (data, np.ones((12, 6))):
        X = backend(rows).requires_grad_()
        scores, model = anypca.reduce(X, 5, scale=True, whiten=True, differentiable=True)
        (scores.pow(3).sum() + model.singular_values.sum() + model.scale.sum()).backward()
        assert X.grad.isfinite().all()


def test_second_derivatives_and_other_inputs_raise(backend):
    X = backend(make_noise(9, 4)).requires_grad_()
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(make_score_function(2)(X).pow(3).sum(), X, create_graph=True)
    for source in (make_noise(9, 4), [X, X]):
        with pytest.raises(TypeError, match="one torch tensor"):
            anypca.fit(source, differentiable=True)
