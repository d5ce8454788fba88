import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

import anypca
from anypca._blockwise import dask as tree
from anypca._inputs import dask as dask_input
from benchmarks.datasets import make_power_law
from tests.array_backends import to_host
from tests.contract import assert_contract, make_noise, make_with_spectrum

X = make_power_law(40, 3000) + np.float32(1000)


@pytest.fixture(autouse=True)
def _use_small_panels(monkeypatch):
    monkeypatch.setattr(tree, "PANEL_BYTES", 80_000)


@pytest.mark.backends("numpy", "cupy")
@pytest.mark.parametrize("chunks", [(7, -1), (-1, 700), (13, 999), (-1, (0, 1, 2999))])
def test_gram_solver_accepts_any_chunking(backend, chunks):
    with backend.select_device():
        rows = da.from_array(backend(X), chunks, asarray=False)
    weights = np.arange(40) % 3
    scores, model = anypca.reduce(rows, scale=True, weights=weights)
    assert model.solver == "gram"
    assert backend.owns_array(model.components)
    assert_contract(X, model, to_host(scores.compute()), variance=0.99, scale=True, weights=weights)


def test_gram_solver_accepts_unknown_row_counts():
    is_selected = np.arange(40) % 5 > 0
    mask, weights = da.from_array(is_selected, 9), da.arange(40, chunks=9) % 3
    model = anypca.fit(da.from_array(X, (9, 999))[mask], 4, weights=weights[mask])
    assert model.solver == "gram"
    assert_contract(X[is_selected], model, weights=weights.compute()[is_selected])


def test_ill_conditioned_data_falls_back_to_svd():
    rows = make_with_spectrum(12, 900, np.geomspace(1, 1e-9, 8))
    model = anypca.fit(da.from_array(rows, (5, 200)), 8)
    assert model.solver == "svd"
    assert_contract(rows, model)


@pytest.mark.parametrize("chunks", [(20, -1), (-1, 1500)])
def test_iterative_solver_meets_the_contract(chunks, monkeypatch):
    monkeypatch.setattr(dask_input, "get_available_host_memory", lambda: 0)
    model = anypca.fit(da.from_array(X, chunks), 3, solver="iterative")
    assert model.solver == "iterative"
    assert_contract(X, model)


def test_error_reports_the_global_column_index():
    with_infinity = X.copy()
    with_infinity[33, 2345] = np.inf
    with pytest.raises(ValueError, match="row 33, column 2345"):
        anypca.fit(da.from_array(with_infinity, (-1, 700)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_large_wide_array_on_a_cluster(monkeypatch):
    monkeypatch.undo()
    values = make_noise(240, 64_800)
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster):
        model = anypca.fit(da.from_array(values, (12, -1)), 10)
    assert_contract(values, model)
