"""Fits through the compiled kernels meet the accuracy contract, or fall back to BLAS."""

import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits
from threadpoolctl import threadpool_limits

import anypca
from anypca import __main__ as report
from anypca._backends import cpu
from anypca._backends.base import ERROR_STD_MULTIPLE
from anypca._backends.cpu import kernels, projection, scatter
from benchmarks.datasets import make_patches, make_power_law
from tests.contract import assert_contract, assert_streamed, make_noise, split_batches

pytestmark = pytest.mark.usefixtures("_force_compiled_kernels")
N, D = 5003, 70


def make_rng():
    return np.random.default_rng(0)


def add_outlier(X, factor):
    X[N // 3] *= factor
    return X


DATASETS = {
    "patches": lambda: make_patches(N, D),
    "digits": lambda: np.tile(load_digits().data, (3, 1)).astype(np.uint8),
    "binary": lambda: make_rng().random((N, D)) < np.geomspace(0.5, 0.01, D),
    "two levels": lambda: np.float32(0.3) * (make_power_law(N, D) > 1),
    "counts": lambda: make_rng().poisson(np.exp(make_power_law(N, D) / 2)).astype(np.int16),
    "heavy tails": lambda: (
        make_power_law(N, D) * make_rng().standard_t(2, (N, 1)).astype(np.float32)
    ),
    "an outlier": lambda: add_outlier(make_power_law(N, D), 30),
    "repeated rows": lambda: np.tile(make_power_law(32, D), (160, 1)),
    "sorted": lambda: np.sort(make_power_law(N, D), axis=0) + make_noise(N, D),
    "far from zero": lambda: make_power_law(N, D) + 10_000,
    "tiny": lambda: make_power_law(N, D) * np.float32(1e-9),
    "constant columns": lambda: make_power_law(N, D) * (np.arange(D) % 5 > 0),
}


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}])
def test_adversarial_data_meets_the_contract(attempted_precisions, dataset, options):
    X = DATASETS[dataset]()
    scores, model = anypca.reduce(X, 10, solver="covariance", **options)
    assert_contract(X, model, scores, **options)
    assert attempted_precisions[0] == "float16"
    if "center" not in options and dataset != "patches":
        assert attempted_precisions == ["float16"]


@pytest.mark.parametrize("dataset", DATASETS)
def test_rounding_error_is_within_its_bound(dataset):
    X = DATASETS[dataset]()
    expected = np.cov(X.astype(float), rowvar=False, ddof=0)
    shift = X.mean(axis=0, dtype=float).astype(np.float32).astype(float)
    scale = 2.0 ** np.floor(np.log2(np.where(expected.diagonal() > 0, expected.diagonal(), 1)) / 2)
    with np.errstate(all="ignore"):
        _, _, actual, estimate_rounding, diagnostics = scatter.compute_int16_scatter(
            X, shift, scale, None
        )
        rounding = estimate_rounding(*diagnostics)
    values, vectors = np.linalg.eigh(expected)
    errors = np.abs(np.einsum("ij,ik,kj->j", vectors, actual - expected, vectors))
    column_variances = expected.diagonal() @ vectors**2
    error_variances = expected.diagonal() * rounding.error_std**2 @ vectors**2
    error_std = np.sqrt(np.abs(values) * error_variances)
    bound = rounding.bias * column_variances + ERROR_STD_MULTIPLE * error_std
    assert np.all(errors <= bound + 1e-14 * values[-1])


@pytest.mark.parametrize(
    "make_data",
    [
        lambda: add_outlier(make_power_law(N, D), 1e6),
        lambda: make_power_law(N, D, exponent=5),
        lambda: make_power_law(N, D) * np.float32(1e-25),
        lambda: add_outlier(make_power_law(N, D) * np.float32(1e-12), 1e25),
    ],
)
def test_ill_conditioned_data_falls_back_to_float64(attempted_precisions, make_data):
    X = make_data()
    assert_contract(X, anypca.fit(X, 30))
    assert (attempted_precisions[0], attempted_precisions[-1]) == ("float16", "float64")


@pytest.mark.parametrize("fit", [anypca.fit, lambda X, k: anypca.reduce(X, k)[1]])
def test_variances_beyond_the_a_priori_bound_are_measured(attempted_precisions, fit):
    X = make_power_law(N, D, exponent=1.6)
    assert_contract(X, fit(X, 60))
    assert attempted_precisions == ["float16"]


def test_weighted_fit_uses_16_bits(attempted_precisions):
    X, weights = make_power_law(N, D), make_rng().exponential(size=N) * (np.arange(N) % 7 > 0)
    model = anypca.fit(np.where(weights[:, None] > 0, X, np.nan), 10, weights=weights)
    assert_contract(X, model, weights=weights)
    assert attempted_precisions == ["float16"]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_error_locates_a_non_finite_value(value):
    X = make_power_law(N, D)
    X[4000, 69] = value
    with pytest.raises(ValueError, match="row 4000, column 69"):
        anypca.fit(X, 3)


def to_column_dict(X):
    return {f"x{j}": column.copy() for j, column in enumerate(X.T)}


@pytest.mark.parametrize(
    "wrap",
    [
        np.asfortranarray,
        torch.from_numpy,
        lambda X: pd.DataFrame(to_column_dict(X), copy=False),
        lambda X: pl.DataFrame(to_column_dict(X)),
        lambda X: pl.concat([pl.DataFrame(to_column_dict(part)) for part in (X[:99], X[99:])]),
        lambda X: h5py.File.in_memory().create_dataset("X", data=X, chunks=(700, D)),
    ],
)
def test_each_container_on_several_threads(attempted_precisions, monkeypatch, tune_backend, wrap):
    X = make_power_law(N, D)
    tune_backend(X, block_bytes=1 << 18, thin_block_bytes=1 << 18)
    monkeypatch.setattr(cpu.threads, "MIN_FLOPS_PER_WORKER", 1000)
    with threadpool_limits(3):
        (scores, model), (repeated, _) = (anypca.reduce(wrap(X), 10) for _ in range(2))
    assert_contract(X, model, np.asarray(scores))
    assert_array_equal(np.asarray(scores), np.asarray(repeated))
    assert attempted_precisions == ["float16"] * 2


def test_blas_multiplies_where_memory_allows_too_few_workers(monkeypatch):
    X, ones = make_power_law(N, D), np.ones(D)
    monkeypatch.setattr(cpu.threads, "MIN_FLOPS_PER_WORKER", 1000)
    monkeypatch.setattr(cpu.threads, "MAX_WORKER_SCRATCH_BYTES", 1)
    with threadpool_limits(8):
        assert scatter.compute_int16_scatter(X, ones, ones, None) is None
        assert_contract(X, anypca.fit(X, 10))


def test_transform_with_each_shape_dtype_and_out(tune_backend):
    X = make_power_law(12_000, D)
    model = anypca.fit(X, 20, scale=True, whiten=True)
    expected = model.transform(X.astype(float))
    assert_allclose(model.transform(X), expected, atol=2e-5)
    assert_allclose(
        model.transform(X.reshape(3, -1, D)).reshape(expected.shape), expected, atol=2e-5
    )
    assert_allclose(model.transform(X, out=np.empty((20, len(X)), "f4").T), expected, atol=2e-5)
    assert_allclose(model.transform(X, dtype="float16"), expected, atol=4e-3)
    X[-1] = 3e38
    for rows in (X, pl.DataFrame(to_column_dict(X))):
        with pytest.raises(ValueError, match="beyond float32"):
            model.transform(rows)


def test_a_stream_uses_the_kernel_once_it_is_long_enough(moment_passes, tune_backend):
    X = make_power_law(4 * N, D, exponent=0.5)
    tune_backend(X, min_compiled_flops=2.5 * N * D * D, block_bytes=N * D)
    assert_streamed(X, anypca.fit(iter(split_batches(X, N)), 5))
    assert [dtype for _, dtype in moment_passes] == ["float32"] * 2 + ["float16"] * 2


def test_an_unsupported_processor_uses_blas_silently(monkeypatch, attempted_precisions, capsys):
    monkeypatch.setattr(kernels, "select_instruction_set", lambda: None)
    X = make_power_law(N, D)
    assert_contract(X, *anypca.reduce(X, 10)[::-1])
    assert attempted_precisions == ["float32"]
    assert report._run_and_print_accuracy_test("NumPy", np.empty(0))
    assert f"{scatter.INT16_SCATTER.name}: off (it needs an x86" in capsys.readouterr().out


def test_the_report_lists_the_kernels(tune_backend, capsys):
    tune_backend(np.empty(0), min_compiled_flops=np.inf)
    assert report._run_and_print_accuracy_test("torch", torch.empty(0))
    assert (
        f"{scatter.INT16_SCATTER.name}: on\n  the projection kernel: on" in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("faulty_body", "fast_path"),
    [
        (scatter.emit_int16_scatter_kernel, scatter.INT16_SCATTER),
        (projection.emit_projection, projection.CPU_PROJECTION),
    ],
)
def test_a_faulty_kernel_is_disabled(monkeypatch, faulty_body, fast_path):
    get_kernel = kernels.get_or_compile_kernel

    def get_kernel_that_drops_rows(emit_body, isa):
        kernel = get_kernel(emit_body, isa)
        if emit_body is not faulty_body:
            return kernel
        return lambda x, n, *arguments: kernel(x, n - 4, *arguments)

    monkeypatch.setattr(kernels, "get_or_compile_kernel", get_kernel_that_drops_rows)
    X = make_power_law(N, D)
    with pytest.warns(RuntimeWarning, match=f"{fast_path.name} gave a wrong result"):
        scores, model = anypca.reduce(X, 10)
    assert_contract(X, model, scores)


def test_llvmlite_is_not_imported_by_a_small_fit_nor_required_by_a_large_one():
    program = """if True:
        import sys, numpy as np, anypca
        from anypca._backends import cpu
        X = np.random.default_rng(0).random((20_000, 64), np.float32)
        expected = anypca.reduce(X, 5)[0]
        assert "llvmlite" not in sys.modules
        sys.modules["llvmlite"] = None
        vars(cpu.CPU_BACKEND.tuning)["min_compiled_flops"] = 0
        assert np.array_equal(anypca.reduce(X, 5)[0], expected)
    """
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)
