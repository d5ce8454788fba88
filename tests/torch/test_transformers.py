"""Both layers through `save_pretrained` and `from_pretrained`, which bypass `load_state_dict`."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import anypca
from anypca.torch import PCA
from tests.torch.networks import BATCHES, LAYERS, X, assert_equal_layers, train_layer

transformers = pytest.importorskip("transformers")


def define_model(build_layer):
    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config=None):
            super().__init__(config or transformers.PretrainedConfig())
            self.layer, self.head = build_layer(), nn.Linear(4, 2)
            self.post_init()

    return Model


def save_layer(layer, directory):
    define_model(lambda: layer)().save_pretrained(directory)


@pytest.fixture(params=LAYERS)
def layer_type(request):
    return request.param


@pytest.mark.parametrize("options", [{}, {"scale": True, "whiten": True}])
def test_round_trip_is_exact_and_restores_the_options(layer_type, options, tmp_path):
    save_layer(source := train_layer(LAYERS[layer_type](**options)), tmp_path)
    model, report = define_model(LAYERS[layer_type]).from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    assert_equal_layers(model.layer, source)


def test_round_trip_restores_dim(layer_type, tmp_path):
    x = BATCHES[:, :16]
    save_layer(
        source := train_layer(LAYERS[layer_type](dim=1), x if layer_type == "PCA" else [x]),
        tmp_path,
    )
    layer = define_model(LAYERS[layer_type]).from_pretrained(tmp_path).layer
    assert torch.equal(layer(x), source.eval()(x))


@pytest.mark.parametrize(
    ("saved_dtype", "dtype"), [(torch.float32, torch.bfloat16), (torch.float16, torch.float32)]
)
def test_another_dtype_keeps_the_fit_in_float64(layer_type, saved_dtype, dtype, tmp_path):
    save_layer(source := train_layer(LAYERS[layer_type]()).to(saved_dtype), tmp_path)
    layer = define_model(LAYERS[layer_type]).from_pretrained(tmp_path, dtype=dtype).layer
    assert layer(X).dtype == dtype
    assert_equal_layers(layer, source.to(dtype))


def test_round_trip_keeps_the_model_and_refuses_partial_fit(tmp_path):
    frame = pd.DataFrame(X.numpy(), columns=[f"sensor {index}" for index in range(16)])
    expected = anypca.fit(frame, 4, feature_weights=np.arange(16))
    save_layer(PCA.from_model(expected), tmp_path)
    layer = define_model(LAYERS["PCA"]).from_pretrained(tmp_path).layer
    assert layer.model.feature_names == expected.feature_names
    assert_close(layer.model.feature_weights.numpy(), expected.feature_weights)
    with pytest.raises(RuntimeError, match="reset_statistics"):
        layer.partial_fit(X)


@pytest.mark.parametrize("in_checkpoint", [False, True])
def test_an_absent_or_unfitted_layer_loads_as_new(layer_type, in_checkpoint, tmp_path):
    save_layer(LAYERS[layer_type]() if in_checkpoint else nn.Identity(), tmp_path)
    layer = define_model(LAYERS[layer_type]).from_pretrained(tmp_path).layer
    with pytest.raises(RuntimeError, match="not fitted"):
        layer(X)
    assert_equal_layers(train_layer(layer), train_layer(LAYERS[layer_type]()))


def test_an_absent_layer_does_not_inherit_freed_memory(layer_type, tmp_path, monkeypatch):
    freed = {
        tensor.shape: tensor for tensor in train_layer(LAYERS[layer_type]()).state_dict().values()
    }
    save_layer(nn.Identity(), tmp_path)

    def reuse_memory(tensor, **options):
        return freed.get(tensor.shape, torch.zeros(tensor.shape)).to(tensor.dtype, copy=True)

    monkeypatch.setattr(torch, "empty_like", reuse_memory)
    with pytest.raises(RuntimeError, match="not fitted"):
        define_model(LAYERS[layer_type]).from_pretrained(tmp_path).layer(X)


def test_init_weights_does_not_reset_a_loaded_layer(layer_type, tmp_path):
    class Model(define_model(LAYERS[layer_type])):
        def _init_weights(self, module):
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()

    save_layer(source := train_layer(LAYERS[layer_type]()), tmp_path)
    assert_equal_layers(Model.from_pretrained(tmp_path).layer, source)


def test_a_variance_target_is_refused_and_its_n_components_loads(tmp_path):
    save_layer(source := PCA(16, variance=0.9).fit(X), tmp_path)
    model_class = define_model(lambda: PCA(16, variance=0.9))
    with pytest.raises(RuntimeError, match="mismatch"):
        model_class.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"n_components={source.out_features}"):
        model_class.from_pretrained(tmp_path, ignore_mismatched_sizes=True)
    model = define_model(lambda: PCA(16, source.out_features)).from_pretrained(tmp_path)
    assert torch.equal(model.layer(X), source(X))
