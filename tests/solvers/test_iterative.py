"""The iterative solver, and when it is selected."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import anypca
from anypca._backends import cpu
from anypca._inputs import to_source
from anypca._options import Options, Target
from anypca._solvers import selection
from benchmarks.datasets import DATASETS, make_planted, make_power_law
from tests.array_backends import to_host
from tests.contract import assert_contract, make_noise, make_with_spectrum, reduce_and_verify


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize("shape", [(2000, 400), (400, 2000)])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [("float32", {"variance": 0.95}), ("float64", {"n_components": 7, "scale": True})],
)
def test_iterative_solver_meets_tolerances(backend, dataset, shape, dtype, options):
    X = DATASETS[dataset](*shape, dtype) + 100
    assert reduce_and_verify(backend, X, solver="iterative", **options).solver == "iterative"


def test_flat_spectrum_converges_deterministically_with_restarts(backend):
    X = make_noise(1500, 700)
    first = reduce_and_verify(backend, X, 3, solver="iterative")
    assert_array_equal(
        to_host(anypca.fit(backend(X), 3, solver="iterative").components), to_host(first.components)
    )


@pytest.mark.backends("numpy")
@pytest.mark.parametrize("cluster_width", [0, 1e-5])
def test_eigenvalue_cluster_larger_than_block(backend, cluster_width):
    values = np.r_[1 + cluster_width * np.linspace(1, 0, 150), 0.5 / np.arange(1, 751)]
    X = make_with_spectrum(1000, 900, np.sqrt(values)).astype(np.float32)
    assert reduce_and_verify(backend, X, variance=0.99, solver="iterative").solver == "iterative"


def test_exceeding_max_passes_raises(monkeypatch):
    monkeypatch.setattr("anypca._solvers.iterative.MAX_PASSES", 3)
    with pytest.raises(RuntimeError, match=r"did not converge.*covariance"):
        anypca.fit(make_noise(1500, 700), 3, solver="iterative")


def test_stagnation_falls_back_to_svd_or_raises(monkeypatch):
    X = make_with_spectrum(500, 200, np.logspace(0, -9, 10))
    assert anypca.fit(X, 10, solver="iterative").solver == "svd"
    monkeypatch.setattr(selection, "has_eigh_memory", lambda *_: False)
    with pytest.raises(RuntimeError, match=r"cannot resolve component 10.*fewer components"):
        anypca.fit(X, 10)


def test_square_matrix_is_not_formed_without_enough_memory(monkeypatch):
    monkeypatch.setitem(vars(cpu.CPU_BACKEND.runtime), "get_free_memory", lambda array: 1e9)
    X = (
        make_noise(6000, 20) @ make_noise(20, 6000, seed=1)
        + make_noise(6000, 1) * make_noise(6000, seed=2) / 100
    )
    tracemalloc.start()
    model = anypca.fit(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (model.solver, model.n_components) == ("iterative", 20)
    assert peak_bytes < 6000 * 6000 * 4


@pytest.mark.parametrize(
    ("make_data", "k", "expected_solver"),
    [
        (
            lambda: make_noise(12_000, 2500) * np.arange(1, 2501, dtype="f4") ** -0.75,
            3,
            "iterative",
        ),
        (lambda: make_noise(12_000, 2500), 3, "covariance"),
        (lambda: make_planted(12_000, 2500), 600, "covariance"),
        (lambda: DATASETS["patches"](12_000, 4096), None, "covariance"),
        (lambda: make_planted(12_000, 100), 3, "covariance"),
        (lambda: make_planted(100, 12_000), 3, "gram"),
    ],
)
def test_automatic_solver_selection(make_data, k, expected_solver):
    options = Options(Target.from_arguments(k, None), True, False, False)
    candidates = selection.select_solver_candidates(to_source(make_data()), options)
    assert candidates[0].solver_name == expected_solver


def test_iterative_solver_reads_memory_mapped_file(tmp_path):
    np.save(tmp_path / "X.npy", X := make_power_law(3000, 300))
    assert_contract(
        X, anypca.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), 5, solver="iterative")
    )


@pytest.fixture(scope="module")
def low_rank_data():
    """Twenty dominant components among 600 columns, above a spectral gap."""
    X = make_noise(4000, 20) @ make_noise(20, 600, seed=1) + make_noise(
        4000, 600, seed=2
    ) * np.float32(0.2)
    return X + 100 * make_noise(600, seed=3)


@pytest.fixture
def _always_probe(monkeypatch):
    monkeypatch.setattr(selection, "MAX_PROBE_COST_FRACTION", 1)


@pytest.mark.usefixtures("_always_probe")
@pytest.mark.backends("numpy")
@pytest.mark.parametrize("magnitude", [475, 1900])
@pytest.mark.parametrize("scale", [False, True])
def test_component_absent_from_probe_sample_is_found(backend, low_rank_data, magnitude, scale):
    X = low_rank_data.copy()
    X[1] += magnitude * make_noise(600, seed=4) / 25
    assert reduce_and_verify(backend, X, 20, scale=scale).solver == "iterative"


@pytest.mark.usefixtures("_always_probe")
@pytest.mark.parametrize("row", [1, 19 * 7, 17 * 7, 3999])
def test_nan_error_gives_index_of_sampled_or_unsampled_row(low_rank_data, row):
    X = low_rank_data.copy()
    X[row, 5] = np.nan
    with pytest.raises(ValueError, match=f"row {row}, column 5"):
        anypca.fit(X)


@pytest.mark.parametrize("solver", ["auto", "iterative"])
@pytest.mark.parametrize(("dtype", "excess"), [("float32", 3e-4), ("float64", 5e-8)])
@pytest.mark.parametrize("k", [1, 4])
def test_slightly_larger_eigenvalue_in_cluster_is_found(solver, dtype, excess, k):
    values = np.r_[np.arange(k + 1, 2, -1), 1 + excess, np.ones(600)]
    X = make_with_spectrum(1100, 1000, np.sqrt(values)).astype(dtype)
    assert_contract(X, anypca.fit(X, k, solver=solver))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_larger_column_among_200_000_is_found(dtype):
    scales = np.ones(200_000, dtype)
    scales[12_345] = np.sqrt(1.003)
    diagonal = scipy.sparse.diags_array(scales, shape=(200_000, 300_000), dtype=dtype)
    model = anypca.fit(scipy.sparse.vstack([diagonal, -diagonal]), 1)
    assert model.explained_variance[0] == pytest.approx(2 * 1.003 / 399_999, rel=1e-6)
    assert model.components[0, 12_345] > 0.999
