"""Both layers inside FSDP, on real gloo ranks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from tests.ranks import run_on_ranks
from tests.torch.networks import BATCHES, LAYERS, X, build_network, train_layer

RANK_COUNT = 2


def wrap_fsdp1(network, **precision):
    return FullyShardedDataParallel(
        network, device_id=torch.device("cpu"), mixed_precision=MixedPrecision(**precision)
    )


def wrap_fsdp2(network, **precision):
    mesh = init_device_mesh("cpu", (RANK_COUNT,))
    return fully_shard(network, mesh=mesh, mp_policy=MixedPrecisionPolicy(**precision))


def build_fitted_network(layer_type):
    network = build_network(layer_type, whiten=True)
    if layer_type == "PCA":
        train_layer(network[0])
    return network


def train_network(network, batches):
    for batch in batches.chunk(RANK_COUNT, dim=1)[dist.get_rank()]:
        network.train()(batch).sum().backward()
    with torch.no_grad():
        return network.eval()(X)


def run_checkpoint_round_trip(layer_type, wrap, directory):
    source = wrap(build_fitted_network(layer_type))
    train_network(source, BATCHES[:10])
    dcp.save(get_model_state_dict(source), checkpoint_id=directory)
    with torch.device("meta" if wrap is wrap_fsdp2 else "cpu"):
        network = build_network(layer_type)
    network = wrap(network).to_empty(device="cpu") if wrap is wrap_fsdp2 else wrap(network)
    dcp.load(state := get_model_state_dict(network), checkpoint_id=directory)
    set_model_state_dict(network, state)
    return [train_network(each, BATCHES[10:]) for each in (source, network)]


def run_mixed_precision(layer_type):
    network = wrap_fsdp1(build_fitted_network(layer_type), buffer_dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="buffer_dtype=None"):
        network(X)
    # On the layer, since torch 2.13 aborts at exit after any exception in FSDP's own state_dict.
    with pytest.raises(ValueError, match="buffer_dtype=None"):
        network.module[0].state_dict()
    outputs = []
    for wrap, options in [
        (wrap_fsdp1, {"buffer_dtype": None, "cast_root_forward_inputs": False}),
        (wrap_fsdp2, {"cast_forward_inputs": False}),
    ]:
        network = build_fitted_network(layer_type)
        network[0].bfloat16()  # the dtype of its output; the fit stays in float64
        outputs.append(train_network(wrap(network, param_dtype=torch.bfloat16, **options), BATCHES))
    return outputs


def run_ddp_with_averaging():
    """Only rank 0 reads state dicts, which must not make the ranks' collectives differ."""
    source = DistributedDataParallel(build_fitted_network("OnlinePCA"))
    averaged = AveragedModel(source.module)
    for batch in BATCHES:
        train_network(source, batch[None])
        averaged.update_parameters(source.module)
        averaged(batch)
        if dist.get_rank() == 0:
            source.state_dict(), averaged.state_dict()
    averaged.update_parameters(source.module)
    return [source(X).detach(), averaged.eval()(X).detach()]


def run_with_dtensors(layer_type):
    mesh, layer = init_device_mesh("cpu", (RANK_COUNT,)), train_layer(LAYERS[layer_type]()).eval()
    expected, x = layer(X), distribute_tensor(X, mesh, [Shard(0)])
    with pytest.raises(TypeError, match="DTensor"):
        layer(x)
    return distribute_module(layer, mesh).eval()(x).full_tensor(), expected


def run_scenarios(directory, rank):
    results = {("OnlinePCA", "ddp"): run_ddp_with_averaging()}
    for layer_type in LAYERS:
        for name, wrap in {"fsdp1": wrap_fsdp1, "fsdp2": wrap_fsdp2}.items():
            results[layer_type, name] = run_checkpoint_round_trip(
                layer_type, wrap, directory / f"{layer_type}-{name}"
            )
        results[layer_type, "dtensor"] = run_with_dtensors(layer_type)
        results[layer_type, "mixed_precision"] = run_mixed_precision(layer_type)
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    return run_on_ranks(partial(run_scenarios, directory), RANK_COUNT, directory)


def compute_expected(layer_type):
    network = build_fitted_network(layer_type)
    for batch in BATCHES:
        network(batch)
    return network.eval()(X).detach()


@pytest.mark.parametrize("layer_type", LAYERS)
@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2"])
def test_a_sharded_network_trains_and_resumes_as_one_process_does(results, layer_type, wrapper):
    for rank_results in results:
        assert_close(
            rank_results[layer_type, wrapper], [compute_expected(layer_type)] * 2, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("layer_type", LAYERS)
def test_buffer_dtype_is_refused_and_param_dtype_works(results, layer_type):
    for rank_results in results:
        assert_close(
            rank_results[layer_type, "mixed_precision"],
            [compute_expected(layer_type)] * 2,
            atol=0.03,
            rtol=0,
            check_dtype=False,
        )


@pytest.mark.parametrize("layer_type", LAYERS)
def test_a_dtensor_needs_distributed_buffers(results, layer_type):
    for rank_results in results:
        assert_close(*rank_results[layer_type, "dtensor"])


def test_averaged_model_follows_a_ddp_network(results):
    expected = [compute_expected("OnlinePCA")] * 2
    for rank_results in results:
        assert_close(rank_results["OnlinePCA", "ddp"], expected, atol=1e-4, rtol=0)
