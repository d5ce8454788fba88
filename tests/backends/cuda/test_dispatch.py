"""When the fused kernels are used, and that public calls give the same results with them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anypca
from anypca._backends import self_test
from anypca._backends.arrays import get_library_and_device
from anypca._model import transforms
from benchmarks.datasets import make_patches, make_planted, make_power_law
from tests import cuda_emulator
from tests.array_backends import get_library_name, to_host
from tests.contract import assert_contract, reduce_and_verify
from tests.cuda_emulator import trace
from tests.hub import load_embeddings

on_cuda_backends = pytest.mark.backends("torch-cuda", "cupy")
X = make_power_law(200, 40) + 1000


@pytest.fixture
def fused_models(backend, monkeypatch, tune_backend):
    """Enable the fused projection for small data, and list the models prepared for it."""
    calls, fused = [], transforms.build_fused_projection
    tune_backend(backend([0.0]), min_fused_elements=1000)
    monkeypatch.setattr(
        transforms, "build_fused_projection", lambda *args: calls.append(args) or fused(*args)
    )
    return calls


@on_cuda_backends
@pytest.mark.parametrize("options", [{}, {"scale": True, "weights": np.arange(16_500) % 3}])
def test_fused_reduce_meets_the_contract(backend, attempted_precisions, fused_models, options):
    reduce_and_verify(backend, make_planted(16_500, 64) + 1000, **options)
    assert (attempted_precisions, len(fused_models)) == (["float16"], 1)


@on_cuda_backends
@pytest.mark.parametrize("max_single_block_flops", [0, 10**9])
def test_leading_axes_out_and_whitening(backend, fused_models, monkeypatch, max_single_block_flops):
    monkeypatch.setattr(
        "anypca._blockwise.transform.MAX_SINGLE_BLOCK_FLOPS", max_single_block_flops
    )
    model, rows = anypca.fit(X, 40, whiten=True), backend(X)
    expected = model.transform(X.astype(float))
    assert_allclose(to_host(model.transform(rows)), expected, atol=2e-5)
    assert_allclose(
        to_host(model.transform(rows.reshape(4, 50, 40))), expected.reshape(4, 50, 40), atol=2e-5
    )
    assert_allclose(to_host(model.transform(rows, dtype="float16")), expected, atol=4e-3)
    assert_allclose(to_host(model.transform(rows, out=rows)), expected, atol=2e-5)
    assert len(fused_models) == 1


@on_cuda_backends
def test_model_and_rows_on_different_gpus(backend, fused_models):
    rows = backend(X)
    first = rows.cuda(0) if backend.name == "torch-cuda" else rows.copy()
    if first.device == rows.device:
        pytest.skip("needs two GPUs")
    for fitted, other in [(first, rows), (rows, first)]:
        model = anypca.fit(fitted, 5, scale=True)
        for name in ("transform", "reconstruction_error", "score_samples"):
            result = getattr(model, name)(other)
            assert result.device == other.device
            assert_allclose(to_host(result), getattr(model, name)(X), rtol=1e-4, atol=1e-4)
        merged = anypca.Moments().update(fitted).merge(anypca.Moments().update(other))
        assert merged.update(other).scatter.device == fitted.device
    assert len(fused_models) == 2


@on_cuda_backends
def test_host_data_with_device_option_is_fused(backend, fused_models, monkeypatch):
    monkeypatch.setattr(
        "anypca._backends.cuda.transfer.CUDA_LIBRARIES", [get_library_name(backend.name)]
    )
    model = anypca.fit(X, 5)
    assert_contract(X, model, model.transform(X, device="cuda"))
    assert len(fused_models) == 1


@pytest.mark.backends("torch-cuda")
def test_gradients_float64_and_few_rows_do_not_fuse(backend, fused_models):
    model, rows = anypca.fit(X, 5), backend(X)
    model.transform(rows[:3])
    model.transform(rows.double())
    anypca.fit(X, 5, precision="highest").transform(rows)
    assert model.transform(rows.requires_grad_()).requires_grad
    assert anypca.fit(rows, 5, differentiable=True).transform(rows.detach()).requires_grad
    assert not fused_models


@on_cuda_backends
@pytest.mark.parametrize(
    ("make_data", "k"),
    [
        pytest.param(lambda: make_patches(16_384, 192), 20, id="patches"),
        pytest.param(load_embeddings, None, marks=pytest.mark.network, id="embeddings at 99%"),
        pytest.param(
            load_embeddings, 100, marks=[pytest.mark.network, pytest.mark.slow], id="embeddings"
        ),
    ],
)
def test_reduce_of_real_data_uses_every_kernel(
    backend, attempted_precisions, tune_backend, make_data, k
):
    tune_backend(backend([0.0]), min_fused_elements=1 << 20)
    with trace.record_calls() as calls:
        reduce_and_verify(backend, make_data()[:16_384], k)
    assert attempted_precisions == ["float16"]
    disable_reasons = self_test.fast_path_status[get_library_and_device(backend([0.0]))]
    for name in (
        "the shift kernel",
        "the float16 product",
        "the eigensolver",
        "the projection kernel",
    ):
        assert disable_reasons[name] is None
    if get_library_name(backend.name) in cuda_emulator.INSTALLED:
        on_all_rows = {
            call.name
            for call in calls.launches
            if any(16_384 in operand.shape for operand in call.operands)
        }
        assert on_all_rows >= {"kernel.accumulate_scatter", "kernel.project"}
