"""Both layers along another axis, with ZCA, and as a plain `nn.Linear`."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

import anypca
from anypca.torch import PCA, OnlinePCA
from benchmarks.datasets import make_power_law
from tests.array_backends import to_host
from tests.cuda_emulator import trace

pytestmark = pytest.mark.backends("torch", "torch-cuda")
ROWS = make_power_law(4 * 5 * 7, 6)
FEATURE_MAPS = np.ascontiguousarray(np.moveaxis(ROWS.reshape(4, 5, 7, 6), -1, 1))


def fit_layer(layer_class, x, **options):
    layer = layer_class(6, 3, **options).to(x.device)
    layer.fit(x) if layer_class is PCA else layer(x)
    return layer.eval()


@pytest.mark.parametrize("layer_class", [PCA, OnlinePCA])
@pytest.mark.parametrize("whiten", [False, "zca"])
def test_channels_of_a_feature_map(backend, layer_class, whiten):
    x, (expected, model) = (
        backend(FEATURE_MAPS),
        anypca.reduce(FEATURE_MAPS, 3, axis=1, whiten=whiten),
    )
    layer, restored = (
        fit_layer(layer_class, x, dim=1, whiten=whiten),
        layer_class(6, 3, dim=1, whiten=whiten).to(x.device),
    )
    restored.load_state_dict(layer.state_dict())
    for module in (layer, restored.eval(), copy.deepcopy(layer)):
        assert_allclose(to_host(module(x)), expected, atol=1e-5)
    assert layer(x).is_contiguous()
    assert layer.out_features == expected.shape[1]
    assert_allclose(to_host(layer.inverse(layer(x))), model.inverse_transform(expected), atol=1e-5)
    assert_close(layer.to_linear()(x.movedim(1, -1)).movedim(-1, 1), layer(x))


@pytest.mark.backends("torch")
@pytest.mark.parametrize("layer_class", [PCA, OnlinePCA])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_layers_with_dim_and_zca_compile_script_and_export(backend, layer_class):
    x = backend(FEATURE_MAPS)
    layer = fit_layer(layer_class, x, dim=1, whiten="zca")
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    for module in (compiled, torch.jit.script(layer), torch.export.export(layer, (x,)).module()):
        assert_close(module(x), layer(x))


def test_a_mask_along_another_axis(backend):
    mask = np.arange(140).reshape(4, 5, 7) % 3 > 0
    layer = PCA(6, 3, dim=1).partial_fit(backend(FEATURE_MAPS), backend(mask)).finalize()
    assert layer.model.axis == 1
    assert_allclose(
        to_host(layer.model.components), anypca.fit(ROWS[mask.ravel()], 3).components, atol=1e-5
    )


def test_from_a_model_with_an_axis_and_feature_weights(backend):
    x, model = (
        backend(FEATURE_MAPS),
        anypca.fit(FEATURE_MAPS, 3, axis=1, feature_weights=np.arange(6)),
    )
    layer, restored = PCA.from_model(model).to(x.device), PCA(6, dim=1).to(x.device)
    restored.load_state_dict(layer.state_dict())
    assert_allclose(to_host(restored(x)), model.transform(FEATURE_MAPS), atol=1e-5)
    assert_allclose(to_host(restored.model.feature_weights), np.arange(6))
    restored.load_state_dict(PCA(6, dim=1).fit(x).state_dict())
    assert restored.model.feature_weights is None


@pytest.mark.backends("torch-cuda")
@pytest.mark.usefixtures("require_emulator")
def test_a_forward_pass_is_two_launches_and_no_wait(backend):
    x = backend(ROWS)
    layer = fit_layer(PCA, x)
    with trace.record_calls() as calls:
        layer(x)
    assert (len(calls.launches), len(calls.waits)) == (2, 0)


def test_a_refit_keeps_the_feature_weights(backend):
    rows, weights = np.random.default_rng(0).normal(size=(60, 4)), [1, 0, 9, 2]
    model = anypca.fit(rows[:30], 2, feature_weights=weights, feature_names=list("abcd"))
    layer = PCA.from_model(model)
    with pytest.raises(ValueError, match="another order"):
        layer.fit(pd.DataFrame(rows, columns=list("dcba")))
    expected = anypca.fit(rows, 2, feature_weights=weights).components
    assert_allclose(to_host(layer.fit(backend(rows)).model.components), expected, atol=1e-9)


def test_ragged_clips_along_another_axis(backend):
    rows = np.random.default_rng(0).normal(size=(60, 4))
    clips, expected = [backend(rows[:20].T), backend(rows[20:].T)], anypca.fit(rows, 2).components
    for layer in (PCA(4, 2, dim=-2).partial_fit(clips).finalize(), PCA(4, 2, dim=-2).fit([clips])):
        assert_allclose(to_host(layer.model.components), expected, atol=1e-9)


def test_a_dim_that_the_data_cannot_have_is_refused():
    with pytest.raises(ValueError, match="axis is 5"):
        PCA(4, 2, dim=5).fit(torch.ones(3, 4, 2, 2))
    with pytest.raises(ValueError, match="its columns"):
        PCA(4, 2, dim=0).fit(pd.DataFrame(np.eye(4)))
