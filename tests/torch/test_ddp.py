"""Both layers inside DistributedDataParallel, on real gloo ranks."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from anypca.torch import PCA, OnlinePCA
from benchmarks.datasets import make_power_law
from tests.contract import assert_streamed, make_noise
from tests.ranks import run_on_ranks

STEPS = torch.from_numpy(make_power_law(12 * 48, 10)).view(12, 48, 10).clone()
STEPS[:, 16:] += 2  # the ranks' shards differ, in size too
SHARDS = [slice(0, 16), slice(16, 48)]


def wrap_in_ddp(layer):
    return DistributedDataParallel(
        nn.Sequential(nn.Identity(), layer, nn.Linear(layer.out_features, 1))
    )


def train_on_rank(rank):
    shard = STEPS[:, SHARDS[rank]]
    fixed = PCA(10, variance=0.9).partial_fit(shard[0]).finalize()
    network = wrap_in_ddp(fixed)
    for batch in shard[1:]:
        fixed.partial_fit(batch)
        rows = batch.clone().requires_grad_()
        (network(rows).sum() + network(rows).sum()).backward()
    fixed.finalize()

    online, resumed = OnlinePCA(10, 3, refresh_every=4), OnlinePCA(10, 3, refresh_every=4)
    network = wrap_in_ddp(online)
    for step, (first, second) in enumerate(shard.view(6, 2, -1, 10).clone().requires_grad_()):
        (network(first).sum() + network(second).sum()).backward(retain_graph=True)
        if step == 2:
            resumed.load_state_dict(copy.deepcopy(online.state_dict()))
    for batch in shard[6:]:
        resumed(batch)
    return fixed.model, online.encoder, resumed.encoder, *resume_from_rank_0(rank)


def broadcast_from_rank_0(value):
    dist.broadcast_object_list(objects := [value], 0)
    return objects[0]


def resume_from_rank_0(rank):
    """The shards have means 0 and 10, and the checkpoint is from just before a refresh."""
    batches = torch.from_numpy(make_noise(100, 16, 4, seed=rank)) + 10 * rank
    layer, from_state = OnlinePCA(4, 2), OnlinePCA(4, 2)
    for batch in batches[:99]:
        layer(batch)
    from_state.load_state_dict(state := broadcast_from_rank_0(layer.state_dict()))
    unpickled, means = copy.deepcopy(broadcast_from_rank_0(layer)), []
    for restored in (from_state, unpickled):
        restored(batches[99])
        means.append(restored.eval().inverse(torch.zeros(2)))

    loaded_on_one_rank = OnlinePCA(4, 2)
    if rank == 0:
        loaded_on_one_rank.load_state_dict(state)
    with pytest.raises(RuntimeError, match="on every rank"):
        loaded_on_one_rank(batches[0])

    accumulating = PCA(4, 2).partial_fit(batches)
    assert copy.deepcopy(accumulating).finalize().model.n_samples == 3200
    with pytest.raises(RuntimeError, match="the copy that it saved"):
        copy.deepcopy(broadcast_from_rank_0(accumulating)).finalize()
    return torch.stack(means), state


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return list(zip(*run_on_ranks(train_on_rank, 2, tmp_path_factory.mktemp("ranks")), strict=True))


def test_pending_statistics_survive_and_are_merged(results):
    first, second = results[0]
    assert torch.equal(first.components, second.components)
    assert_streamed(np.reshape(STEPS.numpy(), (-1, 10)), first, variance=0.9)


def test_online_ranks_stay_equal_and_use_all_the_data(results):
    single_process = OnlinePCA(10, 3, refresh_every=4)
    for batch in STEPS:
        single_process(batch)
    assert torch.equal(*results[1])
    assert_close(results[1][0], single_process.encoder, atol=1e-6, rtol=0)


def test_each_rank_resumes_from_its_checkpoint(results):
    assert_close(results[2], results[1], atol=0, rtol=0)


def test_all_ranks_resume_from_rank_0s_checkpoint(results):
    assert torch.equal(*results[3])
    assert (results[3][0] - 5).abs().max() < 0.2


def test_one_process_resumes_from_rank_0s_checkpoint(results):
    layer = OnlinePCA(4, 2)
    layer.load_state_dict(results[4][0])
    layer(torch.from_numpy(make_noise(32, 4)) + 5)
    assert (layer.inverse(torch.zeros(2)) - 5).abs().max() < 0.2
