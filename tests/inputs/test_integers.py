"""Integers that float64 cannot represent."""

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import anypca
from anypca.sklearn import PCA
from tests.array_backends import to_host
from tests.contract import assert_contract, split_batches

DEVIATIONS = np.random.default_rng(0).integers(0, [100, 30, 9], (200, 3))
OFFSET = np.array([1_700_000_000_000_000_001, 0, -(2**62) - 77])
X = DEVIATIONS + OFFSET
COLUMNS = {"t": X[:, 0], "x": X[:, 1].astype(np.float32), "u": X[:, 2]}


def assert_fits_deviations(model, rows, deviations=DEVIATIONS, **options):
    assert_contract(deviations, model, to_host(model.transform(rows)), **options)
    expected = anypca.fit(deviations, 2, **options)
    for name in ("reconstruction_error", "score_samples"):
        actual = np.asarray(to_host(getattr(model, name)(rows)))
        assert_allclose(actual, getattr(expected, name)(deviations), rtol=1e-7)


@pytest.mark.parametrize("solver", ["covariance", "gram", "svd", "iterative"])
def test_offset_is_subtracted_exactly(backend, solver):
    model = anypca.fit(backend(X), 2, solver=solver)
    assert_fits_deviations(model, backend(X))
    assert_allclose(to_host(model.mean), OFFSET + DEVIATIONS.mean(axis=0), rtol=1e-15)
    scores = to_host(model.transform(backend(X)))
    assert_allclose(to_host(model.transform(backend(X[7]))), scores[7])
    assert_allclose(to_host(model.transform(backend(X.reshape(2, 100, 3))))[1], scores[100:])


def test_uint64_near_its_maximum():
    rows = np.uint64(2**64 - 1) - DEVIATIONS.astype(np.uint64)
    assert_fits_deviations(anypca.fit(rows, 2), rows, -DEVIATIONS)


@pytest.mark.parametrize(
    "rows",
    [
        pd.DataFrame(X),
        pd.DataFrame(COLUMNS),
        pd.DataFrame(X).astype("Int64"),
        pl.DataFrame(COLUMNS),
        pa.table(COLUMNS),
        X.tolist(),
        [[t, float(x), u] for t, x, u in X.tolist()],
        scipy.sparse.csc_array(X),
        da.from_array(X, (70, 2)),
    ],
    ids=lambda rows: type(rows).__name__,
)
def test_offset_is_subtracted_in_every_container(rows):
    scores, model = anypca.reduce(rows, 2)
    for each in (scores, model.transform(rows), model.transform(X)):
        assert_contract(DEVIATIONS, model, np.asarray(each))


def test_a_file_and_a_saved_model(tmp_path):
    with h5py.File(tmp_path / "X.h5", "w") as file:
        stored = file.create_dataset("X", data=X, chunks=(50, 3))
        anypca.fit(stored, 2, scale=True).save(tmp_path / "model")
        assert_fits_deviations(anypca.load(tmp_path / "model"), stored, scale=True)


@pytest.mark.parametrize("size", [1, 7, 200])
def test_offset_is_subtracted_from_batches(size):
    assert_fits_deviations(anypca.fit(split_batches(X, size), 2), X)


@pytest.mark.backends("torch-cuda", "cupy")
def test_offset_is_subtracted_before_transfer_to_gpu(backend):
    scores, model = anypca.reduce(X, 2, device="cuda")
    assert_contract(DEVIATIONS, model, scores)


def test_row_of_zero_weight_does_not_set_the_offset():
    rows, weights = np.vstack([[0, 0, 0], X]), np.arange(201) > 0
    assert_fits_deviations(anypca.fit(rows, 2, weights=weights), X)


def test_without_centering_nothing_is_subtracted():
    assert_contract(X, anypca.fit(X, 1, center=False), center=False)
    assert_contract(X, anypca.fit([X], 1, center=False), center=False)


def test_integers_that_would_be_rounded_are_rejected():
    import torch

    with pytest.raises(ValueError, match=r"mixes floats with integers beyond 2\*\*53"):
        anypca.fit(X, 2).transform([int(X[0, 0]), 0.5, 0])
    with pytest.raises(ValueError, match=r"beyond 2\*\*53.*to_dense"):
        anypca.fit(torch.from_numpy(X).to_sparse(), 2)


@pytest.mark.parametrize("rows", [X, X.tolist(), pd.DataFrame(COLUMNS), scipy.sparse.csr_array(X)])
def test_sklearn_estimator_subtracts_offset(rows):
    expected = PCA(2).fit(DEVIATIONS)
    for pca in (PCA(2).fit(rows), PCA(2).partial_fit(rows)):
        assert_allclose(pca.transform(rows), expected.transform(DEVIATIONS), atol=1e-8)
        assert_allclose(pca.score(rows), expected.score(DEVIATIONS))
