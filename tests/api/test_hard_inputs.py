"""Inputs on which PCA libraries are known to give wrong answers."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_iris
from threadpoolctl import threadpool_limits

import anypca
from benchmarks.datasets import make_power_law
from tests import cuda_emulator
from tests.array_backends import GPU_BACKENDS, get_library_name, to_host
from tests.contract import assert_contract, make_noise, make_with_spectrum, reduce_and_verify

for_each_solver = pytest.mark.parametrize("solver", ["covariance", "gram", "svd", "iterative"])


@pytest.mark.parametrize("rows", [2000, 400_000])
def test_large_offset(backend, rows):
    X = make_noise(rows, 4) * np.float32([3, 2, 1, 0.5]) + np.float32(10_000)
    model = reduce_and_verify(backend, X, 4)
    assert_allclose(to_host(model.explained_variance), [9, 4, 1, 0.25], rtol=0.1)


@pytest.mark.backends("numpy", "torch-cuda", "cupy")
def test_small_offsets_aligned_with_a_component(backend):
    X = np.asfortranarray(make_noise(6000, 1500) + 0.03 * make_noise(6000, 1, seed=1) + 2.9)
    scores, model = anypca.reduce(backend(X), 1)
    exact = (X - X.mean(axis=0, dtype=float)) @ to_host(model.components).T
    assert np.linalg.norm(to_host(scores) - exact) < 2e-6 * np.linalg.norm(exact)


def test_large_offset_in_float64(backend):
    reduce_and_verify(backend, make_noise(500, 6, dtype=float) + 1e12, 6)


def test_mean_of_thirty_million_rows(backend):
    tile = make_noise(100_000, 3) * 5 + np.float32([180, 220, 241])
    model = anypca.fit(backend(np.tile(tile, (300, 1))), 3)
    assert_allclose(to_host(model.mean), tile.mean(axis=0, dtype=float), rtol=1e-7)
    assert_allclose(model.total_variance, tile.var(axis=0, dtype=float).sum(), rtol=1e-5)


def test_rows_sorted_by_a_drifting_column(backend):
    X = make_noise(60_000, 20)
    X[:, 0] += np.linspace(0, 5000, len(X))
    X[:, 1] = np.where(np.arange(len(X)) < 20_000, 0.1, 7.7)
    reduce_and_verify(backend, X, 20)


def test_unrepresentative_sampled_rows(backend):
    X = make_noise(51_200, 40)
    weights = np.ones(len(X))
    X[::211], weights[::211], weights[0] = X[::211] + 1e4, 1e-12, 1e-12
    X[1], weights[1] = X[1] + 1e-3, 1 + 1e-9
    reduce_and_verify(backend, X, 40, weights=weights)


@pytest.mark.parametrize("shape", [(200, 10), (30_000, 20), (100, 3000)])
@pytest.mark.parametrize("size", [1e18, 1e-20, 1e30, 1e-30])
@pytest.mark.parametrize("scale", [False, True])
def test_values_whose_squares_are_out_of_float32_range(backend, shape, size, scale):
    X = make_power_law(*shape)
    model = reduce_and_verify(backend, X * np.float32(size), 5, scale=scale)
    reference = anypca.fit(X, 5, scale=scale)
    assert_allclose(to_host(model.components), reference.components, atol=1e-4)
    assert_allclose(
        to_host(model.explained_variance_ratio), reference.explained_variance_ratio, rtol=1e-4
    )


@pytest.mark.parametrize("size", [1e-38, 1e-40])
@pytest.mark.parametrize("shape", [(200, 10), (17_000, 64), (20, 300)])
def test_subnormal_values(backend, size, shape):
    X = (make_power_law(*shape, "float64") * size).astype(np.float32)
    scores, model = anypca.reduce(backend(X), 5)
    assert_contract(X, model)
    assert_contract(X, anypca.fit(backend(X), 5, scale=True), scale=True)
    assert_contract(X, anypca.fit([backend(X[:9]), backend(X[9:])], 5))
    mean = X.mean(axis=0, dtype=float)
    assert_allclose(to_host(model.mean), mean, rtol=1e-6, atol=1.5e-45)
    assert_allclose(
        to_host(scores), (X - mean) @ to_host(model.components).T, atol=size * 1e-5 + 1.5e-45
    )


def test_one_tiny_column_counts_when_scaled(backend):
    X = make_noise(30_000, 20)
    X[:, 3] = 0
    X[[5, 7], 3] = 1e-26, -1e-26
    assert reduce_and_verify(backend, X, 20, scale=True).total_variance == pytest.approx(20)


@for_each_solver
def test_whitening_tiny_float64_components(backend, solver):
    X = make_with_spectrum(1000, 10, np.logspace(0, -9, 10))
    scores, model = anypca.reduce(backend(X), 10, whiten=True, solver=solver)
    assert_allclose(to_host(scores).var(axis=0, ddof=1), 1, rtol=1e-5)
    assert_contract(X, model)


@for_each_solver
def test_whitening_past_the_rank(backend, solver):
    X = backend(make_noise(1000, 5) @ make_noise(5, 20, seed=1))
    scores = to_host(anypca.reduce(X, 20, whiten=True, solver=solver).scores)
    assert_allclose(scores[:, :5].var(axis=0, ddof=1), 1, rtol=1e-4)
    assert_array_equal(scores[:, 5:], 0)
    assert anypca.fit(X, variance=1.0, solver=solver).n_components == 5


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("scale", [False, True])
def test_transform_round_trip(backend, whiten, scale):
    X = make_power_law(300, 12) * np.logspace(-1, 1, 12, dtype=np.float32)
    scores, model = anypca.reduce(backend(X), 12, whiten=whiten, scale=scale)
    assert_allclose(to_host(model.inverse_transform(scores)), X, atol=1e-4)


@for_each_solver
def test_variances_spanning_twelve_orders(backend, solver):
    X = load_breast_cancer().data.astype(np.float32)
    scores, model = anypca.reduce(backend(X), variance=1.0, whiten=True, solver=solver)
    assert model.n_components == 30
    assert np.all(np.abs(to_host(model.inverse_transform(scores)) - X) < 1e-4 * X.std(axis=0))
    assert_contract(X, model)


@for_each_solver
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("row", [np.ones(100), make_noise(100)], ids=["ones", "repeated"])
@pytest.mark.parametrize("options", [{}, {"scale": True, "whiten": True}])
def test_constant_data(backend, solver, dtype, row, options):
    X = backend(np.tile(row, (100, 1)), dtype)
    scores, model = anypca.reduce(X, variance=0.99, solver=solver, **options)
    assert (model.n_components, model.retained_variance, model.noise_variance) == (1, 1, 0)
    for zeros in (scores, model.explained_variance_ratio, model.reconstruction_error(X)):
        assert_array_equal(to_host(zeros), 0)
    assert_array_equal(to_host(model.feature_variance_ratio), 0)
    assert np.linalg.norm(to_host(model.components)) == pytest.approx(1)
    assert np.isfinite(to_host(model.score_samples(X))).all()


@pytest.mark.parametrize("shape", [(200, 6), (50_000, 20), (30, 100)])
def test_constant_column_has_no_weight_when_scaled(backend, shape):
    X = make_noise(*shape)
    X[:, 2] = 0.1
    model = reduce_and_verify(backend, X, variance=1.0, scale=True)
    assert model.n_components == min(shape) - 1
    assert_array_equal(to_host(model.components)[:, 2], 0)
    shifted = X.copy()
    shifted[:, 2] = 1e6
    assert_array_equal(
        to_host(model.transform(backend(shifted))), to_host(model.transform(backend(X)))
    )


@for_each_solver
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_variance_targets_on_iris(backend, solver, dtype):
    X = backend(load_iris().data, dtype)
    exact_ratio = anypca.fit(X, 3, solver=solver).retained_variance
    counts = [
        anypca.fit(X, variance=v, solver=solver).n_components for v in (0.95, 1.0, exact_ratio)
    ]
    assert counts == [2, 4, 3]


@for_each_solver
def test_one_column(backend, solver):
    scores = anypca.reduce(backend(np.arange(1.0, 11)[:, None]), solver=solver).scores
    assert_allclose(to_host(scores)[:, 0], np.arange(-4.5, 5))


@for_each_solver
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sign", [1, -1])
def test_signs_when_entries_tie(backend, solver, dtype, sign):
    X = backend(make_noise(500, 2) @ [[3, sign], [0, 0.7]], dtype)
    components = to_host(anypca.fit(X, 2, scale=True, solver=solver).components)
    assert_allclose(components * np.sqrt(2), [[1, sign], [1, -sign]], atol=1e-5)


@pytest.mark.parametrize("shape", [(60, 600), (12_000, 400)])
def test_fitting_twice_is_identical(backend, shape):
    X = backend(make_noise(*shape) if shape[0] == 60 else make_power_law(*shape))
    first, second = anypca.reduce(X, 10), anypca.reduce(X, 10)
    assert_array_equal(to_host(first.scores), to_host(second.scores))
    assert_array_equal(to_host(first.model.components), to_host(second.model.components))


def test_one_row_through_a_whitened_model(backend):
    rows = make_power_law(50, 8)
    X = backend(rows)
    scores, model = anypca.reduce(X, 4, whiten=True)
    components = to_host(model.components)
    assert_allclose(to_host(model.transform(X[7, :])), to_host(scores)[7], atol=1e-5)
    assert_allclose(to_host(model.transform(X[7:8, :])), to_host(scores)[7:8], atol=1e-5)
    assert_array_equal(to_host(model.transform(X)), to_host(scores))
    assert_array_equal(to_host(model.components), components)
    assert_array_equal(to_host(X), rows)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_very_wide_data(backend, dtype):
    X = make_noise(103, 200_000, dtype=dtype) * np.linspace(1, 3, 103, dtype=dtype)[:, None]
    model = anypca.fit(backend(X), 103)
    assert model.solver == "gram"
    centered = X - X.mean(axis=0, dtype=float)
    expected = np.linalg.eigvalsh(centered @ centered.T / 102)[:0:-1]
    assert_allclose(to_host(model.explained_variance), [*expected, 0], rtol=1e-4)
    components = to_host(model.components).astype(float)
    assert_allclose(components @ components.T, np.eye(103), atol=1e-5)


@pytest.mark.backends("numpy", "torch", "torch-cuda", "cupy")
def test_more_than_two_to_the_31_elements(backend):
    if get_library_name(backend.name) in cuda_emulator.INSTALLED and backend.name in GPU_BACKENDS:
        pytest.skip("too slow for the emulator, whose kernels get such offsets in test_kernels.py")
    tile = np.random.default_rng(0).integers(0, 100, (8192, 64), np.uint8)
    X = np.tile(tile, (4200, 1))
    X[-100 * len(tile) :, 0] += 100  # only past the 32-bit offsets
    model = anypca.fit(backend(X), 3)
    shifted = tile + np.eye(64)[0] * 100
    batches = anypca.fit(np.vstack([tile, shifted]), 3, weights=np.repeat([4100, 100], len(tile)))
    assert X.size > 2**31
    assert_allclose(to_host(model.mean), batches.mean, rtol=1e-6)
    assert_allclose(to_host(model.explained_variance), batches.explained_variance, rtol=1e-4)


@pytest.mark.parametrize("shape", [(300, 8), (40_000, 24), (20, 90)])
@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        ("uint8", "float32"),
        ("int16", "float32"),
        ("bool", "float32"),
        ("int32", "float64"),
        ("int64", "float64"),
    ],
)
def test_integers_and_booleans(backend, shape, dtype, result):
    X = np.round(np.abs(make_power_law(*shape)) * (0.3 if dtype == "bool" else 20)).astype(dtype)
    reduce_and_verify(backend, X, 4)
    assert to_host(anypca.reduce(backend(X), 4).scores).dtype == result


LAYOUTS = {
    "big-endian": lambda X: X.astype(">f4"),
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(np.repeat(X, 2, axis=0), 3, axis=1)[::2, ::3],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "unaligned": lambda X: np.frombuffer(b"0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape),
    "unmasked": lambda X: np.ma.masked_array(X, mask=False),
    "matrix": lambda X: X.view(np.matrix),
    "lists": np.ndarray.tolist,
}


@pytest.mark.parametrize("shape", [(300, 8), (20_000, 60), (60, 4000)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_numpy_layouts(shape, layout):
    X = make_power_law(*shape)
    scores = anypca.reduce(LAYOUTS[layout](X), 4).scores
    assert type(scores) is np.ndarray
    assert scores.dtype == (np.float64 if layout == "lists" else np.float32)
    assert_allclose(scores, anypca.reduce(X, 4).scores, atol=1e-5 * np.abs(scores).max())


@pytest.mark.parametrize("shape", [(300, 8), (20_000, 64), (60, 4000)])
def test_views_on_any_backend(backend, shape):
    X = make_power_law(*shape)
    for view in (backend(X.T.copy()).T, backend(np.repeat(X, 2, axis=1))[:, ::2]):
        scores, model = anypca.reduce(view, 4)
        assert_contract(X, model, scores)


@pytest.mark.parametrize("shape", [(400_000, 200), (800, 100_000)])
def test_read_only_float16_memory_map(tmp_path, shape):
    tile = np.resize(make_power_law(4001, 200).astype(np.float16), shape)
    np.save(tmp_path / "X.npy", tile)
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    with threadpool_limits(2):
        tracemalloc.start()
        scores, model = anypca.reduce(X, 2)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 0.7 * X.nbytes
    assert (type(scores), scores.dtype, model.mean.dtype) == (np.ndarray, np.float16, np.float32)
    assert model.total_variance == pytest.approx(tile.var(axis=0, ddof=1, dtype=float).sum(), 1e-5)


@for_each_solver
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}])
def test_integer_weights_repeat_rows(backend, solver, options):
    X, weights = make_power_law(80, 9, "float64"), np.arange(80) % 4 + 1
    weighted = anypca.fit(backend(X), 5, weights=backend(weights), solver=solver, **options)
    repeated = anypca.fit(np.repeat(X, weights, axis=0), 5, **options)
    for name in ("mean", "components", "explained_variance", "singular_values"):
        assert_allclose(to_host(getattr(weighted, name)), getattr(repeated, name), atol=1e-9)
    assert weighted.noise_variance == pytest.approx(repeated.noise_variance)


@for_each_solver
@pytest.mark.parametrize("total", [1, 1e-200])
def test_small_weights_are_reliability_weights(backend, solver, total):
    X, weights = make_power_law(80, 9, "float64"), np.random.default_rng(0).dirichlet(np.ones(80))
    model = anypca.fit(backend(X), 9, weights=weights * total, solver=solver)
    expected = np.linalg.eigvalsh(np.cov(X.T, aweights=weights))[::-1]
    assert_allclose(to_host(model.explained_variance), expected, rtol=1e-9)


@pytest.mark.parametrize("shape", [(90, 9), (30_000, 64), (30, 200)])
def test_zero_weights_exclude_rows_with_any_values(backend, shape):
    X, kept = make_power_law(*shape), np.arange(shape[0]) % 3 != 0
    X[:, 1] = 0.1
    X[~kept] = np.resize([1e30, np.nan, -np.inf], X[~kept].shape)
    model = anypca.fit(backend(X), 5, scale=True, weights=backend(kept))
    assert_contract(X[kept], model, scale=True)


def make_rounding_noise_data(rows, dtype):
    t, perturbation = make_noise(2, rows, dtype=dtype)
    rounded_column = np.where(
        make_noise(rows, seed=1) > 0, dtype(0.3), np.nextafter(dtype(0.3), dtype(1))
    )
    return np.c_[t, 2 * t + perturbation / 100, rounded_column]


@for_each_solver
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_column_that_varies_in_its_last_bits_is_constant(backend, solver, dtype):
    model = anypca.fit(backend(make_rounding_noise_data(300, dtype)), scale=True, solver=solver)
    assert model.n_components == 1
    assert abs(model.transform([0, 0, 0.31])) < 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_last_bits_in_every_container(dtype):
    import pandas as pd
    import polars as pl
    import scipy.sparse

    X = make_rounding_noise_data(500_000, dtype)
    X = X[np.argsort(X[:, 2], kind="stable")]  # so that each batch alone is exactly constant
    mixed = {"a": X[:999, 0].astype(float), "b": X[:999, 1], "c": X[::501, 2]}
    frames = pd.DataFrame(mixed), pl.DataFrame(mixed), [pd.DataFrame(mixed)] * 2
    for data in (X, np.array_split(X, 7), scipy.sparse.csr_array(X), *frames):
        assert anypca.fit(data, variance=0.99, scale=True).total_variance == 2


@pytest.mark.parametrize(
    "column",
    [
        np.int64(2**51) + np.arange(9000) % 2,
        np.float16(1000) + np.float16(np.arange(9000) % 2 / 2),
        np.float32(1e6) + np.float32(np.arange(9000) == 7),  # its deviation is under one bit
    ],
    ids=["integers", "float16", "one outlier"],
)
def test_a_column_with_minimal_variation_is_not_constant(column):
    X = np.c_[column, (np.arange(9000) % 7).astype(column.dtype)]
    for data in (X, np.array_split(X, 9)):
        assert anypca.fit(data, 2, scale=True).total_variance == 2
