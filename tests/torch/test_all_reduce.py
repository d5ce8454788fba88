"""`all_reduce` of `Moments`, on real gloo ranks."""

import pytest
import torch
import torch.distributed as dist

import anypca
from anypca.torch import all_reduce
from benchmarks.datasets import make_power_law
from tests.contract import assert_streamed
from tests.ranks import run_on_ranks

X = make_power_law(3000, 40) + 1000
SHARDS = [slice(0, 0), slice(0, 1), slice(1, 3000)]


def run_scenarios(rank):
    def accumulate_shard():
        return anypca.Moments().update(torch.from_numpy(X[SHARDS[rank]]))

    results = {"all_ranks": anypca.fit(all_reduce(accumulate_shard()))}
    results["pair"] = all_reduce(accumulate_shard(), dist.new_group([0, 2])).count
    results["no_rows"] = all_reduce(anypca.Moments()).count
    results["continued"] = all_reduce(accumulate_shard()).update(X[:10]).count
    with pytest.raises(ValueError, match=r"\[2, 3, 4\] features"):
        all_reduce(anypca.Moments().update(X[:, : 2 + rank]))
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_on_ranks(run_scenarios, 3, tmp_path_factory.mktemp("ranks"))


def test_uneven_and_empty_ranks_end_with_one_model(results):
    first, *others = (result["all_ranks"] for result in results)
    assert_streamed(X, first, variance=0.99)
    for model in others:
        assert torch.equal(model.components, first.components)
        assert torch.equal(model.mean, first.mean)


def test_subgroups_empty_moments_and_later_updates(results):
    assert [result["pair"] for result in results] == [2999, 1, 2999]
    assert [result["no_rows"] for result in results] == [0] * 3
    assert [result["continued"] for result in results] == [3010] * 3


def test_all_reduce_requires_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        all_reduce(anypca.Moments())
