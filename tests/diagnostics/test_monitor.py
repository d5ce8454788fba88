import pickle

import dask.array
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA

import anypca
from tests.array_backends import to_host

FRAME = load_wine(as_frame=True).data.rename(lambda row: f"wine {row}")
X = FRAME.to_numpy()
MONITOR = anypca.Monitor(anypca.fit(FRAME[:59], 3, scale=True), FRAME[:59])
EXPECTED = MONITOR.check(X)


def make_sampler(d, rank, seed=0):
    """Return a function that draws n rows: `rank` signals mixed into `d` columns, plus noise."""
    rng = np.random.default_rng(seed)
    mixing = rng.normal(size=(rank, d))
    return lambda n: rng.normal(size=(n, rank)) @ mixing + rng.normal(size=(n, d)) + 5


@pytest.mark.parametrize("whiten", [False, True])
def test_statistics_match_scikit_learn(backend, whiten):
    standardized = (X - X[:59].mean(axis=0)) / X[:59].std(axis=0, ddof=1)
    pca = PCA(3, whiten=True).fit(standardized[:59])
    t2 = (pca.transform(standardized) ** 2).sum(axis=1)
    squares = (standardized - pca.inverse_transform(pca.transform(standardized))) ** 2
    model = anypca.fit(backend(X[:59]), 3, scale=True, whiten=whiten)
    monitor = anypca.Monitor(model, backend(X[:59]))
    actual, contributions = monitor.check(backend(X)), monitor.contributions(backend(X))
    assert all(map(backend.owns_array, (*actual, *contributions)))
    assert_allclose(to_host(actual.t2), t2)
    assert_allclose(to_host(actual.q), squares.sum(axis=1))
    assert_allclose(to_host(contributions.t2).sum(axis=1), t2)
    assert_allclose(to_host(contributions.q), squares, atol=1e-10)
    assert_allclose(monitor.q_limit, MONITOR.q_limit)
    expected = (t2 > monitor.t2_limit) | (squares.sum(axis=1) > monitor.q_limit)
    assert_array_equal(to_host(actual.outlier), expected)


def test_limits_match_f_and_gamma_quantiles():
    sample = make_sampler(12, 3)
    model, reference = anypca.fit(sample(23), 3), sample(500)
    monitor = anypca.Monitor(model, reference, 0.95)
    f_quantile = 3.098  # the 95% point of F(3, 20)
    assert monitor.t2_limit == pytest.approx(3 * 22 * 24 / (23 * 20) * f_quantile, 2e-4)
    q = model.reconstruction_error(reference)
    shape = q.mean() ** 2 / q.var(ddof=1)
    assert monitor.q_limit == pytest.approx(scipy.stats.gamma.ppf(0.95, shape, 0, q.mean() / shape))


@pytest.mark.parametrize(
    ("n", "d", "k", "reference"),
    [
        (5000, 10, 3, "fitted"),
        (300, 20, 3, "fitted"),
        (60, 300, 3, "fitted"),
        (60, 300, 3, "subset"),
        (60, 300, 3, "disjoint"),
        (200, 20, 18, "fitted"),
    ],
)
def test_false_alarm_rate_matches_confidence(n, d, k, reference):
    rates = []
    for seed in range(8):
        sample = make_sampler(d, 3, seed)
        fitted = sample(n)
        reference_rows = {"fitted": fitted, "subset": fitted[:50], "disjoint": sample(300)}[
            reference
        ]
        monitor = anypca.Monitor(anypca.fit(fitted, k), reference_rows, 0.95)
        t2, q, _ = monitor.check(sample(1000))
        rates.append([(t2 > monitor.t2_limit).mean(), (q > monitor.q_limit).mean()])
    assert_allclose(np.mean(rates, axis=0), 0.05, atol=0.02)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("k", [2, 4])
def test_linear_constraint_violation_is_flagged_but_rounding_is_not(dtype, k):
    a, b = np.random.default_rng(0).normal(size=(2, 2500))
    rows = (np.c_[a, b, a + b, a - b] + 100).astype(dtype)
    monitor = anypca.Monitor(anypca.fit(rows[:500], k), rows[:500])
    assert (monitor.check(rows[500:]).q > monitor.q_limit).mean() < 0.03
    assert monitor.check(np.array([100, 100, 100.01, 100], dtype)).outlier


def test_q_is_zero_for_full_rank_model():
    monitor = anypca.Monitor(anypca.fit(X, 13), X)
    centered = X - X.mean(axis=0)
    t2, q, _ = monitor.check(X)
    assert_allclose(t2, np.vecdot(centered, np.linalg.solve(np.cov(X.T), centered.T).T))
    assert not q.any()


def test_pandas_labels_are_preserved():
    shuffled = FRAME.iloc[:, ::-1].assign(note="text")
    for name, series in MONITOR.check(shuffled)._asdict().items():
        expected = pd.Series(getattr(EXPECTED, name), FRAME.index, name=name)
        pd.testing.assert_series_equal(series, expected)
    for actual, values in zip(
        MONITOR.contributions(shuffled), MONITOR.contributions(X), strict=True
    ):
        pd.testing.assert_frame_equal(actual, pd.DataFrame(values, FRAME.index, FRAME.columns))
    assert anypca.Monitor(MONITOR.model, shuffled[:59]).q_limit == pytest.approx(MONITOR.q_limit)
    assert MONITOR.check(FRAME.iloc[7, ::-1]).q == pytest.approx(EXPECTED.q[7])


@pytest.mark.parametrize(
    ("convert", "expected_type"),
    [
        (pl.from_pandas, pl.Series),
        (pa.table, pa.ChunkedArray),
        (lambda frame: dask.array.from_array(frame.to_numpy(), 40), dask.array.Array),
        (lambda frame: scipy.sparse.csr_array(frame.to_numpy()), np.ndarray),
        (lambda frame: frame.to_numpy().tolist(), np.ndarray),
        (lambda frame: frame.to_numpy("float32"), np.ndarray),
    ],
)
def test_result_type_matches_input_container(convert, expected_type):
    monitor = anypca.Monitor(MONITOR.model, convert(FRAME[:59]))
    assert monitor.q_limit == pytest.approx(MONITOR.q_limit, 1e-4)
    for actual, expected in zip(monitor.check(convert(FRAME)), EXPECTED, strict=True):
        assert isinstance(actual, expected_type)
        assert_allclose(np.asarray(actual), expected, 1e-4)


def test_leading_axes_float16_large_integers_and_nan():
    assert_allclose(MONITOR.check(X.reshape(2, 89, 13)).q, EXPECTED.q.reshape(2, 89))
    assert MONITOR.check(np.full(13, 6e4, "float16")).q > 1e9
    assert MONITOR.check(np.r_[np.nan, X[0, 1:]]).outlier
    counts = np.random.default_rng(0).integers(100, size=(50, 4))
    small, large = (
        anypca.Monitor(anypca.fit(rows, 2), rows) for rows in (counts, counts + 17 * 10**17)
    )
    assert_allclose(large.check(counts + 17 * 10**17).q, small.check(counts).q)
    assert large.q_limit == pytest.approx(small.q_limit)


def test_q_limit_when_squared_q_overflows():
    small, large = (anypca.Monitor(anypca.fit(rows, 3), rows) for rows in (X, X * 1e100))
    assert large.q_limit == pytest.approx(small.q_limit * 1e200)


def test_pickles_name_only_public_classes():
    pickled = pickle.dumps((MONITOR, EXPECTED, MONITOR.contributions(X)))
    assert b"anypca._" not in pickled
    loaded = pickle.loads(pickled)[0]
    assert repr(loaded) == repr(MONITOR)
    assert_array_equal(loaded.check(FRAME.iloc[:, ::-1]).outlier, EXPECTED.outlier)
    with pytest.raises(ValueError, match="newer anypca"):
        loaded.__setstate__({**MONITOR.__getstate__(), "format": 2})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: anypca.Monitor(X, MONITOR.model), "must be an anypca.Model"),
        (lambda: anypca.Monitor(MONITOR.model, X, 99), "pass 0.99"),
        (lambda: anypca.Monitor(MONITOR.model, X[:1]), "1 row, too few"),
        (lambda: anypca.Monitor(MONITOR.model, X * np.nan), "NaN or infinity at row 0"),
        (lambda: anypca.Monitor(MONITOR.model, X[:, 1:]), "X_reference"),
        (lambda: anypca.Monitor(MONITOR.model, iter([X])), "batch"),
        (lambda: anypca.Monitor(anypca.fit(X[:3], 3, center=False), X), "smaller k"),
        (lambda: MONITOR.check(FRAME.drop(columns="ash")), "lacks the columns 'ash'"),
        (lambda: MONITOR.check(FRAME.assign(ash=np.nan)), "missing value at row 0, column 'ash'"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_monitor_uses_model_axis_and_ignores_zca():
    images = X[:176].reshape(4, 4, 11, 13).transpose(0, 3, 1, 2)
    monitor = anypca.Monitor(anypca.fit(images, 3, scale=True, axis=1, whiten="zca"), images)
    flat = anypca.Monitor(anypca.fit(X[:176], 3, scale=True), X[:176])
    assert monitor.q_limit == pytest.approx(flat.q_limit)
    assert_allclose(monitor.check(images).q, flat.check(X[:176]).q.reshape(4, 4, 11))
    assert_allclose(monitor.contributions(images).t2.sum(axis=1), monitor.check(images).t2)
    with pytest.raises(ValueError, match="whitened"):
        anypca.plot.scores(X, model=monitor.model)


def test_feature_weights_are_equivalent_to_column_scaling():
    rows, weights = make_sampler(13, 3)(60), np.arange(13.0)
    weighted = anypca.Monitor(anypca.fit(rows, 3, feature_weights=weights), rows)
    scaled = anypca.Monitor(anypca.fit(rows * weights**0.5, 3), rows * weights**0.5)
    assert weighted.q_limit == pytest.approx(scaled.q_limit)
    assert_allclose(weighted.check(rows).q, scaled.check(rows * weights**0.5).q)


def test_frame_reference_ignores_model_axis():
    rows = np.random.default_rng(0).normal(size=(60, 4))
    model = anypca.fit(rows.T, 2, axis=0)
    limit = anypca.Monitor(model, rows.T).q_limit
    assert anypca.Monitor(model, pd.DataFrame(rows)).q_limit == pytest.approx(limit)


def test_reference_with_missing_values_in_any_container():
    incomplete = FRAME[:59].mask(np.random.default_rng(0).random((59, 13)) < 0.03)
    model = anypca.fit(incomplete, 2, scale=True, missing="estimate")
    expected = anypca.Monitor(model, incomplete.to_numpy()).q_limit
    masked = np.ma.array(incomplete.fillna(0).to_numpy(), mask=incomplete.isna())
    for reference in (incomplete.iloc[:, ::-1], pl.from_pandas(incomplete), masked):
        assert anypca.Monitor(model, reference).q_limit == pytest.approx(expected, 1e-4)
