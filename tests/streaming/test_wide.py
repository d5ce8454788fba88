"""A stream with fewer rows than columns retains the rows, and forms no d x d matrix."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import anypca
import anypca.sklearn
from anypca._streaming import accumulator
from benchmarks.datasets import make_power_law
from tests.array_backends import to_host
from tests.contract import assert_contract, assert_streamed, make_noise, split_batches

X = make_power_law(40, 600) + np.float32(100)


def test_a_stream_whose_covariance_exceeds_memory():
    rows = make_noise(6, 200_000)
    assert_contract(rows, anypca.fit(iter(split_batches(rows, 4)), 3))
    estimator = anypca.sklearn.PCA(3).partial_fit(rows[:2]).partial_fit(rows[2:])
    assert_contract(rows, estimator.model_)
    moments = anypca.Moments().update(rows)
    assert_allclose(moments.mean, rows.mean(axis=0, dtype=float), atol=1e-12)
    with pytest.raises(MemoryError, match="scatter"):
        _ = moments.scatter


def test_merging_pickling_and_weights(backend):
    weights = np.r_[np.arange(20) % 3, np.ones(20)]
    first = anypca.Moments().update(backend(X[:20]), weights[:20])
    saved = pickle.dumps(first)
    assert len(saved) < 2 * X[:20].nbytes
    with backend.select_device():
        total = pickle.loads(saved).merge(anypca.Moments().update(backend(X[20:30])))
    model = anypca.fit(total.update(backend(X[30:])), 5, scale=True)
    assert (model.solver, total.count, first.count) == ("gram", 40, 20)
    assert backend.owns_array(model.components)
    assert_contract(X, model, weights=weights, scale=True)
    expected = np.cov(X.T.astype(float), fweights=weights.astype(int)) * (weights.sum() - 1)
    assert_allclose(to_host(total.scatter), expected, atol=1e-8)


def test_retained_rows_are_replaced_by_their_covariance(backend, monkeypatch):
    monkeypatch.setattr(accumulator, "MIN_RETAINED_COLUMNS", 10)
    rows = make_power_law(90, 40)
    assert_streamed(rows, anypca.fit(map(backend, split_batches(rows, 7)), 5))
    for split_index in (10, 30, 45, 80):
        first, second = (
            anypca.Moments().update(backend(part)) for part in np.split(rows, [split_index])
        )
        assert_streamed(rows, anypca.fit(first.merge(second), 5))
    assert "rows" not in first.__getstate__()


def test_batches_are_copied_and_invalid_ones_change_nothing():
    batch = X[:20].copy()
    moments = anypca.Moments().update(batch)
    batch[3, 2] = np.nan
    with pytest.raises(ValueError, match="row 3, column 2"):
        moments.update(batch)
    assert_contract(X, anypca.fit(moments.update(X[20:].astype(float)), 4))


def test_frames_are_merged_by_name():
    frame = pd.DataFrame(X).add_prefix("c")
    other = anypca.Moments().update(frame.iloc[20:, ::-1])
    model = anypca.fit(anypca.Moments().update(frame.iloc[:20]).merge(other), 4)
    assert model.feature_names == tuple(frame.columns)
    assert_contract(X, model)


def test_sparse_rows_stay_sparse():
    rows = scipy.sparse.random_array((30, 20_000), density=0.002, rng=0, format="csr")
    saved = pickle.dumps(anypca.Moments().update(rows[:10]).update(rows[10:20]))
    assert len(saved) < 50_000
    assert_contract(rows.toarray(), anypca.fit(pickle.loads(saved).update(rows[20:]), 3))


def test_integers_beyond_float64():
    small = np.random.default_rng(0).integers(100, size=(12, 600))
    model = anypca.fit(split_batches(small + 2**60, 5), 3)
    assert_allclose(model.explained_variance, anypca.fit(small, 3).explained_variance)


def test_too_wide_and_too_long_is_refused_at_the_first_batch():
    class Loader:
        yielded_count = 0

        def __len__(self):
            return 10**8

        def __iter__(self):
            while True:
                self.yielded_count += 1
                yield make_noise(2, 200_000)

    with pytest.raises(MemoryError, match=r"too wide.*zarr"):
        anypca.fit(loader := Loader(), 2)
    assert loader.yielded_count == 1
    with pytest.raises(MemoryError, match="too wide"):
        anypca.Moments().update(np.broadcast_to(np.float32(1), (10**6, 10**6)))
