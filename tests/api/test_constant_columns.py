"""Every entry point counts the same columns as constant under `scale=True`."""

import dask.array
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import anypca
import anypca.sklearn
from anypca._blockwise import buffers
from anypca.torch import PCA, OnlinePCA
from tests.contract import make_noise

ROW_COUNT = 120
INDEX = np.arange(ROW_COUNT)
OPTIONS = {"variance": 1.0, "scale": True}


def make_last_bit_column(value, dtype):
    """Each half is exactly constant, so that only a merge of batches sees both values."""
    return np.where(INDEX < ROW_COUNT / 2, dtype(value), np.nextafter(dtype(value), dtype(np.inf)))


VARYING_COLUMNS = {
    "float32 dates": np.float32(20240102 + 2 * (INDEX % 3)),
    "float32 sorted dates": np.float32(20240102 + 2 * (INDEX // 60)),
    "float32 one outlier": np.float32(1.6e7 + (INDEX == 77)),
    "float32 negative": np.float32(-3e6 - INDEX % 2),
    "float64 timestamps": 1.7e18 + 256 * (INDEX % 2),
    "int64": 2**52 + INDEX % 2,
    "float16 last bit": make_last_bit_column(0.3, np.float16),
}
CONSTANT_COLUMNS = {
    "float32 date": np.full(ROW_COUNT, 20240102, np.float32),
    "float32 last bit": make_last_bit_column(0.3, np.float32),
    "float64 huge": np.full(ROW_COUNT, 1.1e100),
    "float64 last bit": make_last_bit_column(1e9 / 3, np.float64),
    "float16": np.full(ROW_COUNT, 0.3, np.float16),
}


def fit_wide(X, convert):
    return anypca.fit(convert(np.pad(X, [(0, 0), (0, 520)])), **OPTIONS)


def merge_moments(X):
    moments = anypca.Moments()
    for batch in np.split(X, 6):
        moments.merge(anypca.Moments().update(batch))
    return anypca.fit(moments, **OPTIONS)


def fit_sparse(X):
    rows = X.astype(np.float32) if X.dtype == np.float16 else X
    return anypca.fit(scipy.sparse.csr_array(np.pad(rows, [(0, 0), (0, 90)])), 2, scale=True)


def fit_incomplete(X):
    mask = np.arange(X.size).reshape(X.shape) % 17 == 0
    return anypca.fit(np.ma.array(X, mask=mask), missing="estimate", **OPTIONS)


def resume_estimator(X):
    estimator = anypca.sklearn.PCA(scale=True).fit(X[:60])
    return estimator.partial_fit(X[60:]).model_


ENTRY_POINTS = {
    "array": lambda X: anypca.fit(X, **OPTIONS),
    "tensor": lambda X: anypca.fit(torch.tensor(X), **OPTIONS),
    "weights": lambda X: anypca.fit(X, weights=0.9**INDEX, **OPTIONS),
    "frame": lambda X: anypca.fit(pd.DataFrame(X).astype({1: float}), **OPTIONS),
    "wide": lambda X: fit_wide(X, np.asarray),
    "stream": lambda X: anypca.fit(np.split(X, 6), **OPTIONS),
    "wide stream": lambda X: fit_wide(X, lambda rows: np.split(rows, 6)),
    "moments": merge_moments,
    "sparse": fit_sparse,
    "dask": lambda X: anypca.fit(dask.array.from_array(X, (30, -1)), **OPTIONS),
    "fit_each": lambda X: anypca.fit_each(X[None], **OPTIONS)[0],
    "layer": lambda X: PCA(3, **OPTIONS).partial_fit(torch.tensor(X)).finalize().model,
    "estimator": resume_estimator,
    "missing": fit_incomplete,
}


def make_rows(column):
    return np.c_[column, (100 * make_noise(ROW_COUNT, 2)).astype(column.dtype)]


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("name", [*VARYING_COLUMNS, *CONSTANT_COLUMNS])
def test_one_rule_for_constant_columns(entry_point, name):
    model = ENTRY_POINTS[entry_point](make_rows((VARYING_COLUMNS | CONSTANT_COLUMNS)[name]))
    assert model.total_variance == 2 + (name in VARYING_COLUMNS)


@pytest.mark.parametrize("buffer_rows", [8, 1000])
@pytest.mark.parametrize("name", [*sorted(VARYING_COLUMNS.keys() - {"int64"}), *CONSTANT_COLUMNS])
def test_the_online_layer_follows_the_same_rule(name, buffer_rows, monkeypatch):
    monkeypatch.setattr(buffers, "MAX_BUFFER_ROWS", buffer_rows)
    layer = OnlinePCA(3, 3, scale=True, refresh_every=2)
    for batch in torch.tensor(make_rows((VARYING_COLUMNS | CONSTANT_COLUMNS)[name])).split(60):
        layer.double()(batch)
    assert bool(layer.encoder[:, 0].any()) == (name in VARYING_COLUMNS)
