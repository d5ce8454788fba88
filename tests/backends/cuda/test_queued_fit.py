"""A fit whose steps are all queued on the GPU, and its GPU-resident model."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anypca
from anypca._backends import enter_compute_context, start_download
from anypca._model.state import ModelState
from benchmarks.datasets import make_power_law
from tests.array_backends import to_host
from tests.contract import assert_contract, make_noise, reduce_and_verify
from tests.cuda_emulator import trace

pytestmark = [pytest.mark.backends("torch-cuda", "cupy"), pytest.mark.every_case]
N, D, K = 600, 64, 6
X = make_power_law(N, D) + 100


@pytest.fixture(autouse=True)
def _fuse_small_inputs(backend, tune_backend):
    tune_backend(backend([0.0]), min_fused_elements=1000)


def replace_column(values):
    return np.c_[X[:, :-1], np.broadcast_to(values, N)].astype(np.float32)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": True},
        {"center": False},
        {"whiten": True},
        {"whiten": "zca"},
        {"precision": "highest"},
        {"weights": np.arange(N) % 3},
        {"feature_weights": np.arange(D) % 3, "scale": True},
    ],
    ids=lambda options: ", ".join(options),
)
@pytest.mark.parametrize(
    "data", [X, replace_column(0.1), X.astype(float)], ids=["float32", "constant", "float64"]
)
def test_queued_fit_equals_the_host_fit(backend, data, options):
    scores, model = anypca.reduce(backend(data), K, **options)
    expected_scores, expected = anypca.reduce(data, K, **options)
    assert model._state.has_components_on_gpu
    assert_allclose(to_host(scores), expected_scores, atol=2e-5 * np.abs(expected_scores).max())
    for name in ("components", "explained_variance", "mean", "loadings", "noise_variance"):
        actual = getattr(model, name)
        actual = actual if isinstance(actual, float) else to_host(actual)
        assert_allclose(actual, getattr(expected, name), rtol=1e-5, atol=1e-6)
    assert_array_equal(to_host(model.components) == 0, expected.components == 0)


def make_unrepresentative_sample():
    data = X.copy()
    data[::19] += 1000  # the sampled rows
    return data


DEGENERATE_INPUTS = {
    "k above the rank": (np.tile(X[:, :4], 16), {}),
    "repeated eigenvalues": (np.eye(D, dtype=np.float32).repeat(5, axis=0), {}),
    "a column of rounding errors": (
        replace_column(0.3 + 3e-8 * (np.arange(N) % 2)),
        {"scale": True},
    ),
    "an unrepresentative sample": (make_unrepresentative_sample(), {}),
    "no variance": (np.ones_like(X), {}),
}


@pytest.mark.parametrize("kind", DEGENERATE_INPUTS)
def test_degenerate_data_falls_back_to_the_general_steps(backend, moment_passes, kind):
    data, options = DEGENERATE_INPUTS[kind]
    assert not reduce_and_verify(backend, data, K, **options)._state.has_components_on_gpu
    assert len(moment_passes) == 1


def test_whitening_at_the_rank(backend):
    data = np.tile(X[:, :4], 16)
    scores, model = anypca.reduce(backend(data), 4, whiten=True)
    assert model._state.has_components_on_gpu
    assert_allclose(to_host(scores), anypca.reduce(data, 4, whiten=True).scores, atol=1e-5)


@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_scores_outside_the_range_of_the_kernel(backend, factor):
    reduce_and_verify(backend, X * np.float32(factor), K)


@pytest.mark.parametrize("k", [K, None])
def test_nan_error_gives_its_position(backend, k):
    with pytest.raises(ValueError, match="NaN at row 7, column 63"):
        anypca.reduce(backend(replace_column(np.where(np.arange(N) == 7, np.nan, 1))), k)


def test_float16_score_overflow_raises(backend):
    data = np.float16(6e4 * np.sign(make_noise(N, 1)) + 50 * make_noise(N, D))
    with pytest.raises(ValueError, match="beyond float16's largest value"):
        anypca.reduce(backend(data), K)


def test_the_model_is_copied_to_the_host_only_on_request(backend, monkeypatch, tmp_path):
    rows = backend(X)
    with monkeypatch.context() as patch:
        patch.setattr(ModelState, "to_numpy", None)
        scores, model = anypca.reduce(rows, K)
        assert_array_equal(to_host(model.transform(rows)), to_host(scores))
        assert backend.owns_array(model.inverse_transform(scores))
        assert backend.owns_array(model.reconstruction_error(rows))
        assert backend.owns_array(model.score_samples(rows))
        assert backend.owns_array(model.loadings)
        assert_contract(X, model.truncate(2), model.truncate(2).transform(rows))

    model.save(tmp_path / "model.safetensors")
    with backend.select_device():
        copies = [pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
    for variant in (model, model.to_numpy(), anypca.load(tmp_path / "model.safetensors"), *copies):
        assert_contract(X, variant, variant.transform(X))
    assert_allclose(model.impute(X), X)
    assert model.table("loadings").shape == anypca.varimax(model).loadings.shape == (D, K)
    assert "PC1" in model.summary()


@pytest.mark.usefixtures("require_emulator")
def test_an_abandoned_download_completes_before_its_buffer_is_freed(backend):
    with enter_compute_context(vector := backend([1.0, 2.0])), trace.record_calls() as calls:
        wait_for_copy = start_download(vector)
        assert not calls.waits
        del wait_for_copy
    assert len(calls.waits) == 1


@pytest.mark.backends("torch-cuda")
@pytest.mark.parametrize("device", ["cpu", None])
@pytest.mark.parametrize("method", ["transform", "score_samples", "impute"])
def test_the_first_use_may_be_under_a_function_transform(backend, method, device):
    import torch

    rows = backend(X[:3]).to(device)
    actual, expected = (
        torch.func.grad(lambda x, model=model: getattr(model, method)(x).sum())(rows)
        for model in (anypca.fit(backend(X), K), anypca.fit(X, K))
    )
    assert_allclose(to_host(actual), to_host(expected), rtol=1e-3, atol=1e-4)


@pytest.mark.backends("torch-cuda")
def test_no_kernel_reads_a_tensor_subclass(backend):
    import torch

    rows = backend(X).as_subclass(type("Subclass", (torch.Tensor,), {}))
    with trace.record_calls() as calls:
        scores, model = anypca.reduce(rows, K)
    assert not [call for call in calls.launches if call.name.startswith("kernel.")]
    assert_contract(X, model, scores)
