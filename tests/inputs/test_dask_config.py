"""Dask settings that change how a graph is built or run."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback

import anypca
import tests
from benchmarks.datasets import make_power_law

X = make_power_law(600, 12, "float64")
TIMEOUT_SECONDS = 20


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("missing", ["error", "estimate"])
def test_passes_have_distinct_keys_under_delayed_pure(is_wide, missing):
    """A cluster reuses the result of any task whose key it has seen."""
    values, keys = (X[:60].T if is_wide else X).copy(), []
    values[:, 0] = np.where(np.arange(len(values)) % 5 | (missing == "error"), values[:, 0], np.nan)

    def record_keys(expression, requested, **options):
        graph = expression.__dask_graph__()
        keys.extend(key for key in graph if isinstance(key, str) and "leaf" in key)
        return dask.get(expression, requested, **options)

    rows = da.from_array(values, (-1, 30) if is_wide else (300, -1))
    with dask.config.set(delayed_pure=True, scheduler=record_keys):
        for scale in (False, True):
            anypca.fit(rows, 2, scale=scale, missing=missing)
    assert len(keys) == len(set(keys)) > 0


def test_concurrent_fits_do_not_change_dask_callbacks():
    barrier, first_done, finished_tasks = threading.Barrier(2), threading.Event(), []

    def run_fit(is_first):
        def wait_for_other_fit(chunk):
            barrier.wait(TIMEOUT_SECONDS)
            assert is_first or first_done.wait(TIMEOUT_SECONDS)
            return chunk

        anypca.fit(da.from_array(X, -1).map_blocks(wait_for_other_fit, meta=X[:0]), 2)
        first_done.set()

    with (
        Callback(posttask=lambda key, *_: finished_tasks.append(key)),
        ThreadPoolExecutor(2) as pool,
    ):
        expected = set(Callback.active)
        with dask.config.set(scheduler="sync"):
            first = pool.submit(run_fit, True)
            while not (barrier.n_waiting or first.done()):
                first_done.wait(0.01)
            pool.submit(run_fit, False).result()
            first.result()
        assert Callback.active == expected
    assert finished_tasks


QUERY_PLANNING_SCRIPT = """
import dask
dask.config.set({"array.query-planning": True})
import dask.array as da
import numpy as np
from numpy.testing import assert_allclose
import anypca
from benchmarks.datasets import make_power_law

def assert_matches_numpy(values, chunks, weights=None, **options):
    rows = da.from_array(values[::-1] - 1, chunks)[::-1] + 1
    lazy_weights = None if weights is None else da.from_array(weights, 7)
    scores, model = anypca.reduce(rows, 3, weights=lazy_weights, **options)
    expected, _ = anypca.reduce(values, 3, weights=weights, **options)
    assert isinstance(scores, da.Array)
    assert_allclose(scores.compute(), expected, atol=1e-5)
    assert_allclose(model.transform(rows, out=np.empty(expected.shape)), expected, atol=1e-5)
    error = model.reconstruction_error(rows)
    assert_allclose(error.compute(), model.reconstruction_error(values), atol=1e-5)
    assert_allclose(
        model.inverse_transform(scores).compute(), model.inverse_transform(expected), atol=1e-5
    )
    return rows, model

X = make_power_law(120, 12, "float64")
rows, model = assert_matches_numpy(X, (50, 5), weights=np.arange(120) % 3)
assert_matches_numpy(X, (50, -1), solver="iterative")
assert_matches_numpy(X.T, (-1, 50))
assert_matches_numpy(X.T, (5, -1), weights=np.arange(12.0))
incomplete = X.copy()
incomplete[::9, 2] = incomplete[7] = np.nan
assert_matches_numpy(incomplete, (50, 5), missing="estimate")
for axis in (0, 1, -1):
    assert_matches_numpy(np.moveaxis(X.reshape(10, 12, 12), -1, axis), (4, 5, 7), axis=axis)

other = anypca.fit(X, 3, whiten=True)
difference = model.transform(rows) - other.transform(rows) + rows[:, :3]
assert_allclose(difference.compute(), model.transform(X) - other.transform(X) + X[:, :3], atol=1e-9)
assert anypca.fit(anypca.Moments().update(rows), 3).n_samples == 120
assert anypca.fit([rows[:50], rows[50:]], 3).n_samples == 120
"""


def test_expression_arrays_match_numpy():
    """The setting is read once, when `dask.array` is imported."""
    command = [sys.executable, "-W", "error", "-c", QUERY_PLANNING_SCRIPT]
    assert subprocess.run(command, cwd=tests.ROOT, timeout=100).returncode == 0
