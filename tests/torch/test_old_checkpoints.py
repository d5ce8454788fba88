"""State dicts from earlier releases, through loaders that bypass `load_state_dict`."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import tests
from anypca.torch import OnlinePCA
from tests.data.write import ONLINE, STEPS, get_layer_cases

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled:UserWarning")
CASES = ["count", "dim", "zca", "feature-weights", "online-new", "online-standardized"]


def load_case(case):
    """Return a constructor and a state dict that an earlier release saved from such a layer."""
    if case == "0.2.0":
        state = torch.load(tests.DATA / "0.2.0" / "state-dicts.pt")["online-True-True"]
        return lambda: OnlinePCA(4, 2, **ONLINE), state
    return get_layer_cases()[case][0], torch.load(tests.DATA / "0.3.0" / f"state-dict-{case}.pt")


def assert_equals_ordinary_load(actual, build_layer, state):
    """Neither library loads `model_names`, whose shape was not known before the fit."""
    expected = build_layer()
    expected.load_state_dict({key: tensor for key, tensor in state.items() if key != "model_names"})
    assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("case", [*CASES, "0.2.0"])
def test_from_pretrained_migrates_an_old_state_dict(case, tmp_path):
    from tests.torch.test_transformers import define_model  # skips without transformers

    build_layer, state = load_case(case)
    model_class = define_model(build_layer)
    prefixed = {f"layer.{key}": tensor.contiguous() for key, tensor in state.items()}
    model_class().save_pretrained(tmp_path, state_dict=prefixed)
    assert_equals_ordinary_load(model_class.from_pretrained(tmp_path).layer, build_layer, state)


@pytest.mark.parametrize("case", CASES)
def test_distributed_checkpoint_migrates_an_old_state_dict_with_a_partial_load(case, tmp_path):
    build_layer, state = load_case(case)
    dcp.save(state, checkpoint_id=tmp_path)
    layer, planner = build_layer(), dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(loaded := layer.state_dict(), checkpoint_id=tmp_path, planner=planner)
    layer.load_state_dict(loaded)
    assert_equals_ordinary_load(layer, build_layer, state)


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code:UserWarning")
@pytest.mark.parametrize("case", ["count", "feature-weights", "online-trained"])
def test_an_unpickled_layer_has_the_buffers_of_a_new_one(case):
    source = torch.load(tests.DATA / "0.3.0" / f"layer-{case}.pt", weights_only=False).eval()
    averaged = AveragedModel(get_layer_cases()[case][0]()).eval()
    averaged.update_parameters(source)
    assert torch.equal(averaged(STEPS[0]), source(STEPS[0]))

    # This format fills tensors only after `__setstate__` has returned.
    torch.save(source, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_close(loaded.state_dict(), copy.deepcopy(source).state_dict(), rtol=0, atol=0)
