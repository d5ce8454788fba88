import os
import time

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal

import anypca
from anypca._blockwise import dask as tree
from benchmarks.datasets import make_power_law
from tests.array_backends import to_host
from tests.contract import assert_streamed

X = make_power_law(4000, 30) + np.float32(1000)


@pytest.fixture(autouse=True)
def _use_deep_reduction_trees(monkeypatch):
    monkeypatch.setattr(tree, "LEAF_CHUNKS", 2)


@pytest.mark.backends("numpy", "cupy")
@pytest.mark.parametrize("chunks", [(300, -1), (-1, 7), (999, 11), ((0, 1, 3999, 0), -1)])
def test_reduce_accepts_row_and_column_chunks(backend, chunks):
    with backend.select_device():
        rows = da.from_array(backend(X), chunks, asarray=False)
    scores, model = anypca.reduce(rows, scale=True)
    assert isinstance(scores, da.Array)
    assert (scores.shape, scores.dtype) == ((4000, model.n_components), np.float32)
    assert backend.owns_array(model.components)
    assert_streamed(X, model, to_host(scores.compute()), variance=0.99, scale=True)


def test_merging_column_chunks_bounds_the_chunk_size():
    merged = tree.merge_column_chunks(da.zeros((10_000_000, 100), chunks=(-1, 1)))
    assert np.prod(merged.chunksize) * 8 <= 256 << 20


@pytest.mark.parametrize("columns", [-1, 11])
def test_reduce_accepts_unknown_row_counts(columns):
    rows, weights = da.from_array(X, (300, columns)), da.arange(4000, chunks=300) % 3
    is_selected = np.arange(4000) % 700 > 350
    mask = da.from_array(is_selected, 300)
    scores, model = anypca.reduce(rows[mask], 4, weights=weights[mask])
    assert_streamed(X[is_selected], model, scores.compute(), weights=weights.compute()[is_selected])
    out = np.empty((is_selected.sum(), 4), np.float32)
    assert_array_equal(model.transform(rows[mask], out=out), scores.compute())
    with pytest.raises(ValueError, match="out has 9 rows"):
        model.transform(rows[mask], out=out[:9])


def test_fit_accepts_dask_arrays_as_batches():
    assert_streamed(X, anypca.fit([da.from_array(X[:900], 300), X[900:]]))


def test_fit_accepts_numpy_weights():
    weights = np.arange(4000) % 3
    assert_streamed(X, anypca.fit(da.from_array(X, 300), weights=weights), weights=weights)


def test_methods_are_lazy_and_the_fit_reads_once():
    reads = []
    rows = da.from_array(X, (1000, -1)).map_blocks(lambda b: reads.append(1) or b, meta=X[:0])
    model = anypca.fit(rows, 5)
    lazy_results = {
        n: getattr(model, n)(rows) for n in ("transform", "reconstruction_error", "score_samples")
    }
    restored = model.inverse_transform(lazy_results["transform"])
    assert len(reads) == 4
    for name, result in lazy_results.items():
        assert_allclose(
            result.compute(), getattr(model, name)(X), rtol=1e-4, atol=1e-4, strict=True
        )
    assert_allclose(restored.compute(), model.inverse_transform(model.transform(X)), atol=1e-3)
    out = np.empty((4000, 5), np.float32)
    assert_array_equal(model.transform(rows, out=out), lazy_results["transform"].compute())


def test_two_models_in_one_graph_have_distinct_keys():
    rows = da.from_array(X, (1000, -1))
    models = anypca.fit(X, 2), anypca.fit(X, 2, whiten=True)
    for model, scores in zip(
        models, dask.compute(*(m.transform(rows) for m in models)), strict=True
    ):
        assert_allclose(scores, model.transform(X), atol=1e-4)


def test_invalid_input_raises():
    with_nan = X.copy()
    with_nan[3456, 7] = np.nan
    rows = da.from_array(X, 300)
    for call, error, message in [
        (lambda: anypca.fit(da.from_array(with_nan, 300)), ValueError, "row 3456, column 7"),
        (lambda: anypca.fit(rows[0]), ValueError, "2-D"),
        (lambda: anypca.fit(rows * 1j), TypeError, "complex"),
        (lambda: anypca.fit(rows[:, rows[0] > 0]), ValueError, "compute_chunk_sizes"),
        (lambda: anypca.fit(rows, weights=np.ones(9)), ValueError, "one weight per row"),
        (lambda: anypca.fit(da.zeros((10**6, 10**6))), MemoryError, "stream"),
        (lambda: anypca.fit(X).transform(rows[:, :4]), ValueError, "30 features"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.filterwarnings("ignore")
def test_worker_failure_does_not_change_the_fit(tmp_path):
    def crash_worker_once(block, marker, block_id=None):
        time.sleep(0.02)
        if marker and block_id[0] == 12 and not marker.exists():
            marker.touch()
            os._exit(1)
        return block

    def fit_on_cluster(marker):
        return anypca.fit(
            da.from_array(X, (200, -1)).map_blocks(crash_worker_once, marker, meta=X[:0]), 5
        )

    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster),
    ):
        expected, actual = fit_on_cluster(None), fit_on_cluster(tmp_path / "crashed")
        scores = np.zeros((4000, 5), np.float32)
        actual.transform(da.from_array(X, (90, -1)), out=scores)
    assert (tmp_path / "crashed").exists()
    assert_array_equal(actual.components, expected.components)
    assert_streamed(X, actual, scores)
