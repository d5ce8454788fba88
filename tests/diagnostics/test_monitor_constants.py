"""`Monitor` flags a change in a column that was constant in the fit."""

import pickle

import dask.array
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import anypca
from tests.array_backends import to_host
from tests.contract import make_noise

X = np.c_[make_noise(200, 5, dtype=float) * [1, 10, 100, 1000, 1e7], np.ones(200), np.zeros(200)]
# The mean row, then four changes to the constant columns, and one that is only rounding.
NEW_ROWS = np.tile(X.mean(axis=0), (6, 1))
NEW_ROWS[1:, 5:] = [[1e6, 0], [1.001, 0], [1, -1e-6], [0, 1], [np.nextafter(1, 2), 0]]
EXPECTED_OUTLIERS = [False, True, True, True, True, False]
parametrize_scale = pytest.mark.parametrize("scale", [False, True])


@parametrize_scale
def test_any_change_is_flagged_and_attributed(backend, scale):
    monitor = anypca.Monitor(anypca.fit(backend(X), 2, scale=scale), backend(X))
    _, q, outlier = map(to_host, monitor.check(backend(NEW_ROWS)))
    assert_array_equal(outlier, EXPECTED_OUTLIERS)
    contributions = to_host(monitor.contributions(backend(NEW_ROWS)).q)
    assert_allclose(contributions.sum(axis=1), q)
    assert_array_equal(contributions[1:4].argmax(axis=1), [5, 5, 6])


@parametrize_scale
@pytest.mark.parametrize(
    "convert",
    [np.float32, pd.DataFrame, scipy.sparse.csr_array, lambda rows: dask.array.from_array(rows)],
    ids=["float32", "frame", "sparse", "dask"],
)
def test_change_is_flagged_in_any_container_after_pickling(convert, scale):
    monitor = anypca.Monitor(anypca.fit(convert(X), 2, scale=scale), convert(X))
    stored = pickle.dumps(monitor)
    assert b"anypca._" not in stored
    assert_array_equal(pickle.loads(stored).check(convert(NEW_ROWS)).outlier, EXPECTED_OUTLIERS)


@parametrize_scale
@pytest.mark.parametrize("weights", [None, 0.99 ** np.arange(200)])
def test_change_is_flagged_by_uncentered_model(scale, weights):
    monitor = anypca.Monitor(anypca.fit(X, 2, scale=scale, center=False, weights=weights), X)
    assert_array_equal(
        pickle.loads(pickle.dumps(monitor)).check(NEW_ROWS).outlier, EXPECTED_OUTLIERS
    )
    assert monitor.contributions(NEW_ROWS).q[2].argmax() == 5


@parametrize_scale
def test_change_is_flagged_with_missing_values(scale):
    incomplete = np.where(make_noise(200, 7, seed=1) > 1.5, np.nan, X)
    monitor = anypca.Monitor(anypca.fit(incomplete, 2, scale=scale, missing="estimate"), incomplete)
    assert_array_equal(monitor.check(NEW_ROWS).outlier, EXPECTED_OUTLIERS)
    assert not monitor.check(np.r_[NEW_ROWS[0, :5], np.nan, np.nan]).outlier


@parametrize_scale
@pytest.mark.parametrize(
    ("dtype", "value", "changed"),
    [
        ("float16", 0.1, 0.1001),
        ("float32", 20240102, 20240104),
        ("float64", 1e9 / 3, 1e9 / 3 + 1e-5),
        ("int64", 17 * 10**17 + 1, 17 * 10**17 + 2),
    ],
)
def test_smallest_change_of_each_dtype_is_flagged(scale, dtype, value, changed):
    rows = (100 * make_noise(200, 4)).astype(dtype)
    rows[:, 3] = value
    monitor = anypca.Monitor(anypca.fit(rows, 1, scale=scale), rows)
    new_rows = np.array([[0, 0, 0, value], [0, 0, 0, changed]], dtype)
    assert_array_equal(monitor.check(new_rows).outlier, [False, True])


@parametrize_scale
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_rounding_to_lower_precision_is_not_flagged(scale, dtype):
    rows = np.c_[X[:, :3], np.full(200, 0.1)]
    monitor = anypca.Monitor(anypca.fit(rows, 1, scale=scale), rows)
    assert monitor.check(rows.astype(dtype)).outlier.mean() < 0.05


def test_column_of_feature_weight_zero_is_ignored():
    model = anypca.fit(X, 2, scale=True, feature_weights=[1, 1, 1, 1, 1, 0, 0])
    assert not anypca.Monitor(model, X).check(NEW_ROWS).outlier.any()


@parametrize_scale
def test_column_that_varies_in_reference_gets_no_penalty(scale):
    rows, reference = X[:100, [0, 1, 5]], X[100:, [0, 1, 5]] + [0, 0, 1e-3] * make_noise(100, 3)
    monitor = anypca.Monitor(anypca.fit(rows, 1, scale=scale), reference)
    assert monitor.check(reference).outlier.mean() < 0.05
    assert monitor.check([0, 0, 1e6]).outlier


@parametrize_scale
def test_new_nonzero_columns_are_normal_in_sparse_counts(scale):
    counts = np.random.default_rng(0).poisson(20 / np.arange(1, 1501) ** 1.2, (600, 1500))
    counts[:, 0] = 7
    rows, new_rows = scipy.sparse.csr_array(counts[:200]), counts[200:]
    monitor = anypca.Monitor(anypca.fit(rows, 3, scale=scale), rows)
    assert (new_rows[:, ~counts[:200].any(axis=0)].any(axis=1)).mean() > 0.5
    assert monitor.check(new_rows).outlier.mean() < 0.05
    new_rows[:, 0] = 8
    assert monitor.check(new_rows).outlier.all()
