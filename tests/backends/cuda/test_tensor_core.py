"""The tensor-core covariance: on a GPU, or on the emulator's model of its adder."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anypca
from anypca._backends import enter_compute_context, get_backend
from anypca._backends.cuda import scatter
from benchmarks.datasets import make_patches, make_planted, make_power_law
from tests.array_backends import to_host
from tests.contract import assert_contract, reduce_and_verify
from tests.cuda_emulator import emulator, trace

pytestmark = pytest.mark.backends("torch-cuda", "cupy")
N, D = 40_000, 64


def make_gaussian(n=N, exponent=1.0):
    X = make_power_law(n, D, exponent=exponent)
    return X - X.mean(axis=0)


def make_embeddings():
    """Return rows of a table drawn by Zipf's law, with a few large and offset columns."""
    table, frequency = make_gaussian(8000, exponent=0.5), 1 / np.arange(1, 8001)
    table[:, :3] = 5 * table[:, :3] + 20
    return table[make_rng().choice(8000, N, p=frequency / frequency.sum())]


def make_with_outlier(value, row):
    X = make_gaussian()
    X[row, 3] = value
    return X


def make_rng():
    return np.random.default_rng(1)


TYPICAL_INPUTS = {
    "gaussian": make_gaussian,
    "planted": lambda: make_planted(N, D),
    "offset": lambda: make_gaussian() + 10_000,
    "token embeddings": make_embeddings,
    "pixels": lambda: make_patches(N, 108),
    "uint8 pixels": lambda: np.round(make_patches(N, D) * 255).astype(np.uint8),
    "relu": lambda: np.maximum(make_gaussian(), 0),
    "binary": lambda: make_gaussian() > 1,
    "two values": lambda: np.where(make_gaussian() > 1, 0.3, 0.1),
    "log counts": lambda: np.log1p(make_rng().poisson(np.exp(make_gaussian() / 2))),
    "constant and rare columns": lambda: np.c_[
        make_gaussian(), np.full(N, 0.1), np.arange(N) == 77
    ],
}
DIFFICULT_INPUTS = {
    "outlier": lambda: make_with_outlier(3e3, row=5),
    "outlier in the sample": lambda: make_with_outlier(3e4, row=0),
    "outlier beyond float16": lambda: make_with_outlier(1e7, row=5),
    "heavy-tailed rows": lambda: make_gaussian() * make_rng().standard_t(2, (N, 1)),
    "heavy-tailed white rows": lambda: (
        make_gaussian(16_400, 0) * make_rng().standard_t(3, (16_400, 1))
    ),
    "few distinct rows": lambda: np.tile(make_gaussian(20), (N // 20, 1)),
    "sorted repeats": lambda: np.repeat(make_gaussian(100), N // 100, axis=0),
    "steep": lambda: make_gaussian(exponent=2.5),
    "tiny": lambda: make_gaussian() * 1e-20,
    "huge": lambda: make_gaussian() * 1e18,
}


def make_single_precision(make_data):
    X = make_data()
    return X.astype(np.float32) if X.dtype == np.float64 else X


@pytest.mark.parametrize("kind", TYPICAL_INPUTS)
def test_typical_data_stays_on_tensor_cores(backend, attempted_precisions, kind):
    reduce_and_verify(backend, make_single_precision(TYPICAL_INPUTS[kind]))
    assert attempted_precisions == ["float16"]


@pytest.mark.parametrize("kind", DIFFICULT_INPUTS)
def test_difficult_data_meets_the_contract(backend, attempted_precisions, kind):
    reduce_and_verify(backend, make_single_precision(DIFFICULT_INPUTS[kind]))
    assert attempted_precisions[0] == "float16"


@pytest.mark.parametrize(
    "options", [{"scale": True}, {"center": False}, {"weights": np.arange(N - 77) % 4}]
)
def test_options_with_several_blocks_and_a_partial_slab(
    backend, attempted_precisions, monkeypatch, options
):
    monkeypatch.setattr(scatter, "CUBLAS_SCRATCH_BYTES", 6 << 20)
    reduce_and_verify(backend, make_gaussian(N - 77) + 0.5, 20, **options)
    assert attempted_precisions == ["float16"]


@pytest.mark.every_case
@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("contrast", [0.1, 0.3])
def test_truncation_bias_of_correlated_columns(backend, contrast, is_stream):
    """One sparse factor dominates, and the second component is a contrast between column groups."""
    rng = make_rng()
    factor = rng.normal(size=(N, 1)) * (rng.random((N, 1)) < 0.3) / 0.3**0.5
    contrasts = rng.normal(size=(N, 1)) * np.repeat([-contrast, contrast], D // 2)
    X = np.float32(factor + contrasts + 0.038 * rng.normal(size=(N, D)))
    assert_contract(X, anypca.fit(iter([backend(X)]) if is_stream else backend(X), 2))


def test_variances_below_the_rounding_error_skip_float32(backend, attempted_precisions):
    reduce_and_verify(backend, make_gaussian(20_000, exponent=4), D)
    assert attempted_precisions == ["float16", "float64"]


def test_sparse_column_that_underflows_float16(backend):
    X = make_gaussian(20_000, exponent=0) * np.float32(1e-4)
    X[:, 0], X[1:60, 0] = 0, 1e-8
    assert reduce_and_verify(backend, X, variance=1.0).n_components == D


def test_few_rows_skip_the_tensor_cores(backend, attempted_precisions):
    reduce_and_verify(backend, make_power_law(5000, 300))
    assert attempted_precisions == ["float32"]


def test_nan_error_gives_its_position(backend):
    with pytest.raises(ValueError, match="NaN at row 30000, column 3"):
        anypca.fit(backend(make_with_outlier(np.nan, row=30_000)))


def test_diagonal_and_mean_are_accurate(backend):
    X = make_single_precision(TYPICAL_INPUTS["log counts"])[:5000]
    rows, ones = backend(X), backend(np.ones(D))
    with enter_compute_context(rows):
        mean, _, covariance, *_ = get_backend(rows).ops.compute_16bit_scatter(
            rows, ones, ones, None
        )
    assert_allclose(to_host(mean) + 1, X.mean(axis=0, dtype=float), rtol=1e-6)
    assert_allclose(np.diag(to_host(covariance)), X.var(axis=0, dtype=float), rtol=1e-6)


@pytest.mark.usefixtures("require_emulator")
def test_larger_hardware_rounding_error_is_detected(backend):
    X = make_gaussian()
    anypca.fit(backend(X))  # so that the self-tests have passed
    with emulator.override_variables(kept_bits=22):
        assert_contract(X, anypca.fit(backend(X)), variance=0.99)


@pytest.mark.usefixtures("require_emulator")
def test_emulated_truncation_matches_the_reported_bias():
    rows = make_gaussian(4000).astype(np.float16)
    expected = np.sum(rows.astype(float) ** 2, axis=0)
    loss = 1 - np.diag(emulator.multiply_slabs(rows[None], rows[None])[0]) / expected
    assert loss.mean() == pytest.approx(2e-5, rel=0.3)


@pytest.mark.usefixtures("require_emulator")
def test_synchronization_count_is_independent_of_the_block_count(
    backend, monkeypatch, tune_backend
):
    X, counts = backend(make_planted(17_000, D)), []
    for size in (1 << 30, 1 << 30, 1 << 16):  # the first call runs the self-tests
        monkeypatch.setattr(scatter, "CUBLAS_SCRATCH_BYTES", size)
        tune_backend(X, thin_block_bytes=size)
        with trace.record_calls() as calls:
            anypca.reduce(X)
        counts.append(len(calls.waits))
    assert counts[1] == counts[2] > 0


@pytest.mark.slow
@pytest.mark.backends("torch-cuda", "cupy")
def test_large_fit_on_a_non_default_stream(backend, attempted_precisions):
    X = make_patches(100_000, 1000)
    if backend.name == "cupy":
        import cupy

        stream = cupy.cuda.Stream(non_blocking=True)
    else:
        import torch

        stream = torch.cuda.stream(torch.cuda.Stream())
    with stream:
        reduce_and_verify(backend, X)
    assert attempted_precisions == ["float16"]
