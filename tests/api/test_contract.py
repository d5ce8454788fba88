"""The accuracy contract over shapes, spectra, column scales and options."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anypca
from benchmarks.datasets import DATASETS
from tests.contract import (
    assert_streamed,
    make_noise,
    make_with_spectrum,
    reduce_and_verify,
    split_batches,
)

SPECTRA = {
    "flat": lambda r: np.ones(r),
    "power law": lambda r: 1 / np.arange(1, r + 1),
    "steep": lambda r: np.logspace(0, -4, r),
    "very steep": lambda r: np.logspace(0, -12, r),
    "gap": lambda r: np.where(np.arange(r) < r / 4, 1, 1e-2),
    "cluster": lambda r: np.where(np.arange(r) < 1, 1.0003, np.arange(r) < 0.7 * r),
    "low rank": lambda r: np.linspace(2, 1, max(r // 3, 1)),
}


@st.composite
def draw_problem(draw):
    n, d = draw(st.integers(2, 300)), draw(st.integers(1, 120))
    seed = draw(st.integers(0, 1000))
    rng = np.random.default_rng(seed)
    X = make_with_spectrum(n, d, SPECTRA[draw(st.sampled_from(list(SPECTRA)))](min(n - 1, d)), seed)
    X = X * np.sqrt(n) + draw(st.sampled_from([0, 1, 1e4])) * rng.standard_normal(d)
    if draw(st.booleans()):
        X = np.round(X * 3) / 10
    X *= 10 ** (draw(st.sampled_from([0, 1, 5])) * rng.uniform(-1, 1, d))
    target = st.fixed_dictionaries({"n_components": st.integers(1, min(n, d))}) | (
        st.fixed_dictionaries({"variance": st.sampled_from([0.5, 0.9, 0.99, 0.999999, 1.0])})
    )
    weights = [None, None, rng.random(n) + 0.01, np.r_[1, 2, rng.integers(0, 4, n - 2)]]
    return X.astype(draw(st.sampled_from(["float32", "float64"]))), {
        **draw(target),
        "center": draw(st.sampled_from([True, True, False])),
        "scale": draw(st.booleans()),
        "weights": weights[draw(st.integers(0, 3))],
        "solver": draw(
            st.sampled_from(["auto", "covariance", "gram", "svd", "iterative", "iterative"])
        ),
    }


@pytest.fixture
def enable_fast_paths_on_small_data(backend, tune_backend):
    """Send small data through float32, several blocks and Lanczos iteration, like large data."""
    for array in (backend([0.0]), np.empty(0)):
        tune_backend(
            array,
            min_float32_flops=0,
            block_bytes=20_000,
            thin_block_bytes=20_000,
            min_lanczos_size=0,
        )


@pytest.mark.usefixtures("enable_fast_paths_on_small_data")
@given(problem=draw_problem())
def test_any_problem(backend, problem):
    X, options = problem
    reduce_and_verify(backend, X, **options)


@pytest.mark.usefixtures("enable_fast_paths_on_small_data")
@pytest.mark.backends("numpy", "cupy")
@given(problem=draw_problem(), size=st.integers(1, 150), scale_exponent=st.sampled_from([0, 3, 9]))
def test_any_stream(backend, monkeypatch, problem, size, scale_exponent):
    monkeypatch.setattr("anypca._blockwise.buffers.MAX_BUFFER_ROWS", 64)
    monkeypatch.setattr("anypca._streaming.rounding_budget.MIN_ROWS_PER_COLUMN", 0)
    X, options = problem
    X = X * np.logspace(0, scale_exponent, X.shape[1], dtype=X.dtype)
    options = {name: value for name, value in options.items() if name not in ("solver", "weights")}
    model = anypca.fit(map(backend, split_batches(X, size)), **options)
    options.pop("n_components", None)
    assert_streamed(X, model, model.transform(X), **options)


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize("shape", [(3000, 600), (500, 3000)])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {}),
        ("float32", {"n_components": 10, "scale": True}),
        ("float64", {"variance": 0.9}),
    ],
)
@pytest.mark.backends("numpy", "strict", "torch-cuda", "cupy")
def test_larger_problems(backend, dataset, shape, dtype, options):
    reduce_and_verify(backend, DATASETS[dataset](*shape, dtype), **options)


@pytest.mark.parametrize("shape", [(3000, 40), (40, 3000)])
def test_highest_precision_uses_only_float64(backend, attempted_precisions, shape):
    reduce_and_verify(backend, make_noise(*shape), precision="highest")
    assert attempted_precisions == ["float64"]
