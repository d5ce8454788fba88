"""What users stored with version 0.2.0 loads completely, and can be resumed."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn import decomposition
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from torch.testing import assert_close

import anypca
import tests
from anypca._serialization.legacy import _infer_scale_and_whiten
from anypca.torch import PCA, OnlinePCA
from tests.contract import assert_contract, assert_streamed
from tests.data.write import FRAME, NAMES, ONLINE, ROWS, STANDARD, STEPS, TENSOR, WEIGHTS

DIRECTORY = tests.DATA / "0.2.0"
OUTPUTS = torch.load(DIRECTORY / "outputs.pt")
STATE_DICTS = DIRECTORY / "state-dicts.pt"
COLUMN_SCALES = torch.tensor([1e4, 1, 1e-2, 0])
# The step at which each OnlinePCA was saved, and its options. By step 13 a buffer of 20 rows had
# been flushed into running sums, and at step 8 three batches were still in a buffer of 40.
ONLINE_CASES = {"waiting": (8, {}), "overflowed": (13, STANDARD), "new": (0, {})}
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def load_pickle(name):
    return pickle.loads((DIRECTORY / f"{name}.pickle").read_bytes())


def load_layer(name):
    return torch.load(DIRECTORY / f"layer-{name}.pt", weights_only=False)


def assert_resumes(layer, stop, **options):
    uninterrupted = OnlinePCA(4, 2, **ONLINE, **options)
    expected = [uninterrupted(batch) for batch in STEPS][stop:]
    assert_close([layer(batch) for batch in STEPS[stop:]], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [name[6:] for name in OUTPUTS if name.startswith("layer-")])
def test_a_pickled_layer_gives_the_same_scores(name):
    scores, expected = load_layer(name).eval()(STEPS[0]), OUTPUTS[f"layer-{name}"]
    assert scores.dtype == expected.dtype
    assert (scores - expected).norm() <= 2 * torch.finfo(scores.dtype).eps * expected.norm()


def test_a_pickled_layer_keeps_its_names_and_options():
    layer = load_layer("fitted")
    assert (layer.model.feature_names, layer.model.whiten) == (NAMES, True)
    assert_contract(ROWS, layer.model, variance=0.95, scale=True)
    assert_contract(ROWS[:50], layer.fit(ROWS[:50]).model, variance=0.95, scale=True)
    assert_contract(TENSOR.numpy(), load_layer("half").fit(TENSOR).model, center=False)


def test_a_pickled_fitted_layer_does_not_drop_its_rows():
    with pytest.raises(RuntimeError, match="reset_statistics"):
        load_layer("fitted").partial_fit(TENSOR)


@pytest.mark.parametrize("name", ["gathering", "fitted-gathering"])
def test_a_pickled_layer_continues_accumulating(name):
    layer = load_layer(name).partial_fit(TENSOR[60:]).finalize()
    assert layer.model.n_samples == 150
    assert_streamed(TENSOR.numpy(), layer.model, layer(TENSOR))


@pytest.mark.parametrize("case", ONLINE_CASES)
def test_a_pickled_online_layer_resumes_training(case):
    stop, options = ONLINE_CASES[case]
    assert_resumes(load_layer(f"online-{case}"), stop, **options)
    assert_resumes(pickle.loads(pickle.dumps(load_layer(f"online-{case}"))), stop, **options)


@pytest.mark.parametrize("k", [1, 2, 4])
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(
    "rows", [TENSOR, TENSOR[:2], TENSOR / TENSOR.std(0), TENSOR * COLUMN_SCALES]
)
def test_options_that_match_an_online_state_dict_are_never_changed(k, scale, whiten, rows):
    layer = OnlinePCA(4, k, scale=scale, whiten=whiten)
    layer(rows)
    basis = layer.encoder.numpy(), layer.decoder.numpy()
    assert _infer_scale_and_whiten(*basis, rows.double().var(0).numpy(), scale, whiten) == (
        scale,
        whiten,
    )


def test_a_state_dict_restores_its_options():
    layer = PCA(4)
    layer.load_state_dict(torch.load(STATE_DICTS, weights_only=True)["fitted"])
    assert_close(layer(TENSOR), anypca.reduce(TENSOR, 2, scale=True, whiten=True).scores)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("layer_options", [{}, {"scale": True, "whiten": True}])
def test_an_online_state_dict_resumes_with_its_original_options(scale, whiten, layer_options):
    layer = OnlinePCA(4, 2, **ONLINE, **layer_options)
    layer.load_state_dict(torch.load(STATE_DICTS, weights_only=True)[f"online-{scale}-{whiten}"])
    assert_resumes(layer, 8, scale=scale, whiten=whiten)


def test_an_online_state_dict_without_the_n_components_slot_resumes():
    layer = OnlinePCA(4, 2, **ONLINE)
    layer.load_state_dict(torch.load(tests.DATA / "online-without-n-components.pt"))
    assert_resumes(layer, 8)


def test_an_estimator_without_stored_fit_options_solves_with_its_parameters():
    estimator = pickle.loads((tests.DATA / "estimator-without-options.pickle").read_bytes())
    expected = decomposition.PCA(2).fit(ROWS[:60]).explained_variance_
    assert_allclose(estimator.explained_variance_, expected)


def test_a_pickled_reduction_meets_the_contract():
    reduction = load_pickle("reduction")
    assert isinstance(reduction, anypca.Reduction)
    assert_contract(ROWS[:20], reduction.model, reduction.scores)


def test_a_frame_model_loads_from_both_formats():
    for model in (load_pickle("model-frame"), anypca.load(DIRECTORY / "model-frame.safetensors")):
        assert_contract(ROWS, model, weights=WEIGHTS, scale=True)
        assert_allclose(model.transform(FRAME.iloc[:10, ::-1]), OUTPUTS["model-frame"].numpy())


def test_a_tensor_model_loads_from_both_formats():
    pickled = load_pickle("model-torch")
    assert pickled.components.dtype == torch.float32
    for model in (pickled, anypca.load(DIRECTORY / "model-torch.safetensors")):
        assert_contract(TENSOR.numpy(), model)
        assert_allclose(model.transform(ROWS[:10]), OUTPUTS["model-torch"].numpy())


def test_moments_continue_accumulating():
    weighted = load_pickle("moments-weighted").update(ROWS[60:], WEIGHTS[60:])
    assert_streamed(ROWS, anypca.fit(weighted, 3), weights=WEIGHTS)

    named = anypca.fit(load_pickle("moments-named").update(FRAME.iloc[60:, ::-1]), 3)
    assert named.feature_names == NAMES
    assert_streamed(ROWS, named)

    tensor_model = anypca.fit(load_pickle("moments-torch").update(TENSOR[60:]), 3)
    assert tensor_model.components.dtype == torch.float32
    assert_streamed(TENSOR.numpy(), tensor_model)


def test_a_pipeline_predicts():
    reference = make_pipeline(decomposition.PCA(2, whiten=True), Ridge()).fit(FRAME, WEIGHTS)
    assert_allclose(load_pickle("pipeline").predict(FRAME), reference.predict(FRAME))


def test_a_pipeline_continues_accumulating():
    pipeline = load_pickle("pipeline-gathering")
    pipeline[0].partial_fit(FRAME[60:])
    expected = decomposition.PCA(2).fit_transform(ROWS)
    assert_allclose(np.abs(pipeline.transform(FRAME)), np.abs(expected), atol=1e-9)


def test_a_pickled_summary_loads_as_text():
    summary = pickle.loads((tests.DATA / "summary-0.2.0.pickle").read_bytes())
    assert summary.startswith("4 features to 2 components")
