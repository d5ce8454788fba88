"""Both layers keep their state in buffers, which torch's utilities can copy and restore."""

import copy
import uuid

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.optim import swa_utils
from torch.testing import assert_close

import anypca
import anypca.sklearn
from anypca._model.model import get_state
from anypca._serialization import schema
from anypca.torch import PCA, OnlinePCA
from tests.torch.networks import (
    BATCHES,
    LAYERS,
    X,
    assert_equal_layers,
    build_network,
    build_trained_network,
    train_layer,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled:UserWarning")
FRAME = pd.DataFrame(X.numpy(), columns=[f"sensor {index}" for index in range(16)])
AVERAGES = {
    "copy": {},
    "swa": {"use_buffers": True},
    "ema": {"use_buffers": True, "avg_fn": swa_utils.get_ema_avg_fn(0.9)},
    "multi_ema": {"use_buffers": True, "multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)},
}


@pytest.fixture(params=LAYERS)
def layer_type(request):
    return request.param


def get_layout(tensors):
    return [(name, tensor.shape, tensor.dtype) for name, tensor in tensors]


@pytest.mark.parametrize("options", [{}, {"whiten": "zca", "scale": True}])
def test_the_state_dict_is_the_buffers_and_keeps_its_layout(layer_type, options):
    layer = LAYERS[layer_type](**options)
    expected = get_layout(layer.named_buffers())
    assert get_layout(layer.state_dict().items()) == expected
    assert get_layout(train_layer(layer).state_dict().items()) == expected
    assert get_layout(copy.deepcopy(layer).named_buffers()) == expected


def test_feature_names_and_weights_keep_the_layout():
    layer = PCA.from_model(anypca.fit(FRAME, 4, feature_weights=np.arange(16)))
    assert get_layout(layer.named_buffers()) == get_layout(PCA(16, 4).named_buffers())


def build_edited_model():
    estimator = anypca.sklearn.PCA(4).fit(X.numpy())
    estimator.components_ = 2 * estimator.components_
    return estimator.model_


@pytest.mark.parametrize(
    "build_model",
    [
        *(
            lambda s=s: anypca.fit(X, 4, solver=s)
            for s in ("covariance", "gram", "svd", "iterative")
        ),
        lambda: anypca.fit(X.double(), 4, weights=np.arange(32) % 4, whiten="zca", scale=True),
        lambda: anypca.fit(X[:4] * 0, 4, feature_weights=np.arange(16) < 2, precision="highest"),
        lambda: anypca.fit(BATCHES.double().unbind(), 4),
        build_edited_model,
    ],
)
def test_the_buffers_hold_every_stored_value_of_a_model(build_model):
    layer = PCA(16)
    layer.load_state_dict(PCA.from_model(model := build_model()).state_dict())
    actual, expected = (schema.serialize_model(get_state(each)) for each in (layer.model, model))
    assert actual.values == expected.values
    assert_close(actual.arrays, expected.arrays, rtol=0, atol=0)


def test_feature_names_beyond_the_initial_capacity_are_kept():
    names = tuple(uuid.uuid5(uuid.NAMESPACE_OID, str(index)).hex for index in range(2000))
    source, layer = PCA(2000, 2).fit(pd.DataFrame(np.eye(3, 2000), columns=names)), PCA(2000, 2)
    assert len(source.model_feature_names) > len(layer.model_feature_names)
    layer.load_state_dict(source.state_dict())
    assert layer.model.feature_names == names


def test_an_unfitted_state_dict_leaves_the_initial_layout():
    for layer, source in [(PCA(16, 4), PCA(16)), (PCA(16), PCA(16, 4))]:
        expected = get_layout(layer.named_buffers())
        layer.load_state_dict(source.state_dict())
        assert get_layout(layer.named_buffers()) == expected


@pytest.mark.parametrize("assigned", [False, True])
def test_a_state_dict_restores_dim(layer_type, assigned):
    source, layer = LAYERS[layer_type](dim=-1 if assigned else 1), LAYERS[layer_type]()
    source.dim = 1
    x = BATCHES[:, :16]  # (20, 16, 16), so that the wrong axis raises no error
    train_layer(source, x if layer_type == "PCA" else [x])
    layer.load_state_dict(source.state_dict())
    assert layer.dim == 1
    assert torch.equal(layer.eval()(x), source.eval()(x))


@pytest.mark.parametrize("fitted", [False, True])
@pytest.mark.parametrize("method", ["in_place", "load_state_dict", "set_model_state_dict"])
def test_distributed_checkpoint_round_trip(layer_type, method, fitted, tmp_path):
    source, network = build_trained_network(layer_type, whiten=True), build_network(layer_type)
    if fitted:
        train_layer(network[0], BATCHES[10:13] * 2)
    dcp.save(dcp_state.get_model_state_dict(source), checkpoint_id=tmp_path)
    dcp.load(state := network.state_dict(), checkpoint_id=tmp_path)
    if method == "load_state_dict":
        network.load_state_dict(state)
    elif method == "set_model_state_dict":
        dcp_state.set_model_state_dict(network, state)
    assert torch.equal(network(X), source(X))
    assert_equal_layers(network[0], source[0])


def test_distributed_checkpoint_refuses_to_resize_a_variance_target(tmp_path):
    source = PCA(16, variance=0.9).fit(X)
    dcp.save(source.state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load(PCA(16, variance=0.9).state_dict(), checkpoint_id=tmp_path)
    dcp.load((layer := PCA(16, source.out_features)).state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(layer(X), source(X))


@pytest.mark.parametrize("average", AVERAGES)
def test_averaged_model_of_a_new_layer_follows_the_source(layer_type, average):
    source = build_network(layer_type, whiten=True)
    averaged = swa_utils.AveragedModel(source, **AVERAGES[average]).eval()
    train_layer(source[0], BATCHES[:10])
    for _ in range(20):
        averaged.update_parameters(source)
    assert_close(averaged(X), source.eval()(X), atol=1e-3, rtol=0)
    for each in (averaged.module, source):
        train_layer(each[0], BATCHES[10:])
    assert_close(averaged.eval()(X), source.eval()(X), atol=1e-3, rtol=0)


def test_averaged_model_copies_the_basis_after_every_step():
    source = build_trained_network("OnlinePCA")
    averaged = swa_utils.AveragedModel(source).eval()
    for batch in BATCHES[8:]:
        expected = source(batch)
        averaged.update_parameters(source)
        assert_close(averaged(batch), expected)
    assert_equal_layers(averaged.module[0], source[0])


def test_averaged_model_averages_the_bases():
    source, encoders = build_network("OnlinePCA"), []
    averaged = swa_utils.AveragedModel(source, use_buffers=True)
    for batch in BATCHES:
        source(batch)
        averaged.update_parameters(source)
        encoders.append(source[0].encoder.clone())
    layer = averaged.eval().module[0]
    assert_close(layer.encoder, torch.stack(encoders).mean(0))
    expected = (X - layer.mean.sum(0)) @ layer.encoder.T
    assert_close(layer(X), expected.float())
    assert train_layer(copy.deepcopy(layer))(X).isfinite().all()


@pytest.mark.parametrize("average", AVERAGES)
def test_averaged_model_keeps_the_model_and_its_names(average):
    source = build_network("PCA", scale=True)
    averaged = swa_utils.AveragedModel(source, **AVERAGES[average])
    expected = source[0].fit(FRAME).model
    for _ in range(20):
        averaged.update_parameters(source)
    actual = averaged.module[0].model
    assert (actual.feature_names, actual.n_samples) == (expected.feature_names, 32)
    assert_close(actual.components, expected.components)
    with pytest.raises(RuntimeError, match="reset_statistics"):
        averaged.module[0].partial_fit(X)


def test_an_average_of_different_fits_has_no_model():
    source = PCA(16, 4)
    averaged = swa_utils.AveragedModel(source, use_buffers=True)
    for rows in (X, X.flip(1)):
        averaged.update_parameters(source.fit(rows))
    with pytest.raises(RuntimeError, match="use_buffers=False"):
        _ = averaged.module.model


def test_a_broadcast_copy_into_a_variance_target_is_refused():
    source = PCA(16, variance=0.01)
    averaged = swa_utils.AveragedModel(source)
    averaged.update_parameters(source.fit(X))  # (1, 16) broadcasts to (0, 16) without an error
    with pytest.raises(ValueError, match="n_components=1"):
        averaged(X)


def test_update_bn_continues_from_the_copied_statistics():
    source = nn.Sequential(LAYERS["OnlinePCA"](), nn.BatchNorm1d(4))
    averaged = swa_utils.AveragedModel(source)
    train_layer(source[0], BATCHES[:10])
    averaged.update_parameters(source)
    for network in (averaged, source):
        swa_utils.update_bn(BATCHES[10:], network)
    assert torch.equal(averaged.eval()(X), source.eval()(X))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("method", ["compile", "script", "export"])
def test_a_layer_that_was_written_in_place_can_be_compiled(layer_type, method):
    source = build_network(layer_type)
    averaged = swa_utils.AveragedModel(source).eval()
    train_layer(source[0])
    averaged.update_parameters(source)
    if method == "compile":
        compiled = torch.compile(averaged.module, fullgraph=True, backend="eager")
    elif method == "script":
        compiled = torch.jit.script(averaged.module)
    else:
        compiled = torch.export.export(averaged.module.eval(), (X,)).module()
    assert_close(compiled(X), source.eval()(X))


@pytest.mark.parametrize("method", ["assign", "to_empty", "one_key_at_a_time"])
def test_a_layer_built_on_the_meta_device_loads(layer_type, method):
    source = train_layer(LAYERS[layer_type](whiten=True))
    with torch.device("meta"):
        layer = LAYERS[layer_type]()
    assert all(tensor.is_meta for tensor in layer.eval().state_dict().values())
    if method == "one_key_at_a_time":
        for name, tensor in source.state_dict().items():
            layer.load_state_dict({name: tensor}, strict=False, assign=True)
    elif method == "assign":
        layer.load_state_dict(source.state_dict(), assign=True)
    else:
        layer.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert_equal_layers(layer, source)


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_reset_parameters_gives_a_new_layer(layer_type, device):
    layer = train_layer(LAYERS[layer_type](dim=1), X if layer_type == "PCA" else [X]).to(device)
    for buffer in layer.to_empty(device="cpu").buffers():
        buffer.fill_(torch.nan)
    layer.reset_parameters()
    assert_close(layer.state_dict(), LAYERS[layer_type](dim=1).state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="not fitted"):
        layer.eval()(X)


def test_a_state_dict_cast_to_16_bits_is_refused_and_changes_nothing(layer_type):
    layer, expected = (train_layer(LAYERS[layer_type]()) for _ in range(2))
    state = train_layer(LAYERS[layer_type](), BATCHES * 2).state_dict()
    for dtype in (torch.float16, torch.bfloat16):
        with pytest.raises(ValueError, match="cast to 16 bits"):
            layer.load_state_dict({name: tensor.to(dtype) for name, tensor in state.items()})
    assert_equal_layers(layer, expected)


def test_a_state_dict_cast_to_float32_loads():
    source, layer = PCA(16, 4).fit(FRAME), PCA(16, 4)
    layer.load_state_dict({name: tensor.float() for name, tensor in source.state_dict().items()})
    assert_close(layer(X), source(X), atol=1e-4, rtol=0)
    assert layer.model.feature_names == tuple(FRAME.columns)


def test_a_newer_format_is_refused(layer_type):
    layer = train_layer(LAYERS[layer_type]())
    state = copy.deepcopy(layer.state_dict())
    state["_extra_state" if isinstance(layer, OnlinePCA) else "model_facts"][0] += 1
    with pytest.raises(ValueError, match="newer anypca"):
        layer.load_state_dict(state)


def test_a_state_dict_that_lacks_a_buffer_is_reported(layer_type):
    state = train_layer(LAYERS[layer_type]()).state_dict()
    del state["encoder"]
    with pytest.raises(RuntimeError, match=r"Missing key.*encoder"):
        LAYERS[layer_type]().load_state_dict(state)
