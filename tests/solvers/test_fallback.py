"""Ordinary data is fitted by the first candidate, and ill-conditioned data falls back."""

import numpy as np
import pytest

import anypca
from anypca._backends import cpu
from anypca._linalg.lanczos import LanczosBasis
from benchmarks.datasets import DATASETS, make_patches, make_planted
from tests.contract import make_noise, make_with_spectrum, reduce_and_verify

pytestmark = pytest.mark.backends("numpy", "torch")


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize("scale", [False, True])
def test_ordinary_data_stays_in_float32(backend, attempted_precisions, dataset, scale):
    reduce_and_verify(backend, DATASETS[dataset](5000, 432), scale=scale)
    assert attempted_precisions == ["float32"]


def test_gray_patches_stay_in_float32(backend, attempted_precisions):
    reduce_and_verify(backend, make_patches(5000, 3 * 32 * 32).reshape(5000, -1, 3).mean(axis=2))
    assert attempted_precisions == ["float32"]


def test_unscaled_columns_need_no_fallback(backend, attempted_precisions):
    reduce_and_verify(
        backend, make_noise(20_000, 30) * np.logspace(-2, 2, 30, dtype=np.float32), 30
    )
    assert attempted_precisions == ["float32"]


@pytest.mark.parametrize(
    ("dtype", "smallest", "expected"),
    [
        ("float32", 3e-2, ["float32"]),
        ("float32", 1e-4, ["float32", "float64"]),
        ("float64", 1e-2, ["float64"]),
        ("float64", 1e-7, ["float64", "svd"]),
    ],
)
@pytest.mark.parametrize("shape", [(20_000, 30), (31, 20_000)])
def test_steep_spectra_fall_back(backend, attempted_precisions, shape, dtype, smallest, expected):
    reduce_and_verify(
        backend, make_with_spectrum(*shape, np.geomspace(1, smallest, 30)).astype(dtype), 30
    )
    assert attempted_precisions == expected


@pytest.mark.parametrize("seed", range(6))
def test_rounding_cannot_hide_a_component(backend, seed):
    """The second component is the small difference of two huge columns."""
    X = make_noise(40_000, 20, seed=seed) * np.float32(0.5)
    X[:, 0] *= 40_000
    X[:, 1] = X[:, 0] + 3 * X[:, 1]
    reduce_and_verify(backend, X, 2)


def test_tiny_noise_variance_is_resolved(backend):
    X = make_noise(20_000, 5) @ make_noise(5, 40, seed=1) + 1e-4 * make_noise(20_000, 40, seed=2)
    assert anypca.fit(backend(X), 5).noise_variance == pytest.approx(1e-8, rel=0.02)


def test_constant_columns_need_no_fallback(backend, attempted_precisions):
    X = make_noise(300, 10, dtype=float)
    X[:, 4:6] = 7.3
    assert reduce_and_verify(backend, X, variance=1.0).n_components == 8
    assert attempted_precisions == ["float64"]


@pytest.fixture
def direct_solve_sizes(monkeypatch):
    sizes = []
    monkeypatch.setitem(
        vars(cpu.CPU_BACKEND.ops),
        "compute_eigenpairs",
        lambda m, *rest: sizes.append(len(m)) or cpu.eigh.compute_partial_eigenpairs(m, *rest),
    )
    return sizes


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_gap_needs_no_direct_solve(backend, direct_solve_sizes, dtype):
    reduce_and_verify(backend, make_planted(3000, 1000, dtype))
    assert direct_solve_sizes == []


def test_a_flat_spectrum_goes_to_the_direct_solver(backend, direct_solve_sizes):
    reduce_and_verify(backend, make_noise(3000, 600), 10)
    assert direct_solve_sizes == [600]


@pytest.mark.parametrize("k", [5, 20, 45])
@pytest.mark.parametrize("width", [0, 1e-6, 1e-3])
@pytest.mark.parametrize("tail", [0.3, 1e-3])
def test_variances_repeated_more_often_than_a_block(backend, k, width, tail):
    values = np.r_[1 + width * np.linspace(1, 0, 40), tail / np.arange(1, 561)]
    reduce_and_verify(backend, make_with_spectrum(700, 600, np.sqrt(values)).astype(np.float32), k)


@pytest.mark.parametrize("k", [3, 20, 100])
def test_one_hot_columns_with_equal_variances(backend, k):
    reduce_and_verify(backend, np.tile(np.eye(200, dtype=np.float32), (5, 1)), k)


@pytest.mark.parametrize("columns", [1, 3, 30, 400])
@pytest.mark.parametrize("ratio", [7e-5, 3e-4])
def test_a_float32_reduction_under_a_dominant_component(backend, columns, ratio):
    X = make_noise(4000, 400)
    X[:, :: 400 // columns][:, :columns] += (
        make_noise(4000, 1, seed=1) * (0.8 / ratio / columns) ** 0.5
    )
    reduce_and_verify(backend, X, variance=1 - 120 * ratio)


@pytest.mark.parametrize("shape", [(3000, 40), (40, 3000), (900, 400)])
@pytest.mark.parametrize("options", [{"n_components": 10}, {"variance": 1.0}])
def test_low_rank_data_needs_no_svd(backend, attempted_precisions, shape, options):
    model = reduce_and_verify(backend, make_with_spectrum(*shape, [30, 10, 1]) + 2, **options)
    assert np.count_nonzero(np.asarray(model.explained_variance)) == 3
    assert attempted_precisions == ["float64"]


@pytest.mark.parametrize("shape", [(3000, 40), (40, 3000)])
@pytest.mark.parametrize("smallest", [1e-8, 3e-11])
def test_a_component_under_the_products_rounding_is_kept(
    backend, attempted_precisions, shape, smallest
):
    model = reduce_and_verify(backend, make_with_spectrum(*shape, [1, 0.5, smallest]), 5)
    assert np.count_nonzero(np.asarray(model.explained_variance)) == 3
    assert attempted_precisions == ["float64", "svd"]


@pytest.mark.parametrize(("k", "iterates"), [(10, True), (60, False)])
def test_lanczos_is_skipped_if_it_cannot_converge_in_budget(
    monkeypatch, direct_solve_sizes, k, iterates
):
    grown, grow = [], LanczosBasis.append_block
    monkeypatch.setattr(LanczosBasis, "append_block", lambda self: grown.append(grow(self)))
    anypca.fit(make_patches(2000, 600), k)
    assert (bool(grown), direct_solve_sizes) == (iterates, [] if iterates else [600])
