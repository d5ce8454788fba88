"""torch's modes neither change a fit nor are changed by it, and gradients reach the input."""

import contextlib

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import anypca
from benchmarks.datasets import make_power_law
from tests.array_backends import to_host
from tests.contract import assert_contract

pytestmark = pytest.mark.backends("torch", "torch-cuda")
X = make_power_law(6000, 200)


def get_precision_flags():
    if torch.__version__ < "2.9":
        return (
            torch.get_float32_matmul_precision(),
            torch.backends.cuda.matmul.allow_fp16_accumulation,
        )
    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    return cuda.fp32_precision, cpu.fp32_precision, cuda.allow_fp16_accumulation


@contextlib.contextmanager
def enable_reduced_precision(device):
    torch.set_float32_matmul_precision("medium")
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        yield
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
        torch.set_float32_matmul_precision("highest")
        if torch.__version__ >= "2.9":
            torch.backends.cuda.matmul.fp32_precision = "none"
            torch.backends.mkldnn.matmul.fp32_precision = "none"


@contextlib.contextmanager
def enable_inherited_tf32(device):
    if torch.__version__ < "2.9":
        pytest.skip("this torch has no such setting")
    torch.backends.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.fp32_precision = "none"
    assert torch.backends.cuda.matmul.fp32_precision == "none"


MODES = {
    "autocast": lambda device: torch.autocast(device.type, torch.bfloat16),
    "inference": lambda device: torch.inference_mode(),
    "no_grad": lambda device: torch.no_grad(),
    "another default device": lambda device: torch.device("meta"),
    "reduced precision": enable_reduced_precision,
    "inherited tf32": enable_inherited_tf32,
}


@pytest.mark.parametrize("mode", MODES)
def test_modes_do_not_change_a_fit(backend, mode):
    tensor, random_state = backend(X), torch.get_rng_state()
    expected = anypca.reduce(tensor).scores
    with MODES[mode](tensor.device):
        before = get_precision_flags(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        scores, model = anypca.reduce(tensor.clone())
        assert (
            get_precision_flags(),
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
        ) == before
    assert torch.equal(scores, expected)
    assert torch.equal(torch.get_rng_state(), random_state)

    model.transform(tensor.requires_grad_()).sum().backward()
    assert_allclose(to_host(tensor.grad[0]), to_host(model.components.sum(0)), atol=1e-5)


def test_products_run_with_full_precision_flags(backend, monkeypatch):
    observed_flags, subtract = set(), torch.Tensor.__sub__
    monkeypatch.setattr(
        torch.Tensor,
        "__sub__",
        lambda a, b: (
            observed_flags.add((*get_precision_flags(), torch.backends.cuda.matmul.allow_tf32))
            or subtract(a, b)
        ),
    )
    model = anypca.fit(X + 100)
    with enable_reduced_precision(None):
        model.transform(backend(X).requires_grad_())
    full = ("highest",) if torch.__version__ < "2.9" else ("ieee", "ieee")
    assert observed_flags == {(*full, False, False)}


def test_only_the_projection_carries_gradients(backend):
    tensor, weights = backend(X).requires_grad_(), backend(np.ones(len(X))).requires_grad_()
    scores, model = anypca.reduce(tensor, 3, weights=weights)
    assert tensor.requires_grad
    assert scores.requires_grad
    assert not model.components.requires_grad
    assert_contract(X, model, scores)


@pytest.mark.parametrize("name", ["transform", "reconstruction_error", "score_samples"])
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_gradients_match_finite_differences(backend, name):
    data = make_power_law(40, 5, "float64")
    method = getattr(anypca.fit(data, 2, scale=True, whiten=True), name)
    rows = backend(data[:4]).requires_grad_()
    assert torch.autograd.gradcheck(method, rows, check_forward_ad=True)


@pytest.mark.filterwarnings("ignore")
def test_transform_works_under_function_transforms_and_tracers(backend):
    model, rows = anypca.fit(X, 3), backend(X[:8])
    expected = model.transform(X[:8])
    traced = torch.jit.trace(model.transform, rows * 0)
    for function in (
        torch.vmap(model.transform),
        torch.compile(model.transform, backend="eager"),
        traced,
    ):
        assert_allclose(to_host(function(rows)), expected, atol=1e-4)
    assert_allclose(
        to_host(torch.func.jacrev(model.transform)(rows[0])), model.components, atol=1e-6
    )


def test_bfloat16_scores_are_rounded_once(backend):
    tensor = backend(X).bfloat16()
    scores, model = anypca.reduce(tensor)
    assert (scores.dtype, model.components.dtype) == (torch.bfloat16, torch.float32)
    unrounded = model.transform(tensor, dtype=torch.float32)
    assert_contract(to_host(tensor), model, unrounded, variance=0.99)
    assert torch.equal(scores, unrounded.bfloat16())
