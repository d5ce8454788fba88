"""Rows that are read once keep every component that the same rows as an array would."""

import dask.array as da
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import anypca
import anypca.sklearn
from anypca._blockwise import buffers
from anypca.torch import PCA, OnlinePCA
from benchmarks.datasets import make_planted
from tests.array_backends import to_host
from tests.contract import assert_streamed, make_noise, split_batches

GRADED_COLUMNS = make_noise(6000, 3, dtype=float) * [3e10, 12, 9] + [1.7e12, 40, 170]
SHARED_SIGNAL = 1000 * make_noise(90_000, 1) + make_noise(90_000, 8, seed=1)


def reduce_with_moments(X, k, **options):
    first, second = anypca.Moments().update(X[:777]), anypca.Moments().update(X[777:])
    return anypca.fit(first.merge(second), k, **options).transform(X)


def reduce_with_estimator(X, k, **options):
    estimator = anypca.sklearn.PCA(k, **options)
    return estimator.partial_fit(X[:777]).partial_fit(X[777:]).transform(X)


def reduce_with_layer(X, k, **options):
    rows = torch.from_numpy(X)
    return PCA(X.shape[1], k, **options).partial_fit(rows).finalize()(rows).numpy()


def reduce_with_online_layer(X, k, **options):
    layer = OnlinePCA(X.shape[1], k, momentum=1e-9, refresh_every=3, **options)
    for batch in torch.from_numpy(X).chunk(3):
        layer(batch)
    return layer.eval()(torch.from_numpy(X)).numpy()


REDUCERS = {
    "batches": lambda X, k, **options: anypca.fit(split_batches(X, 500), k, **options).transform(X),
    "dask": lambda X, k, **options: anypca.fit(da.from_array(X, 40_000), k, **options).transform(X),
    "moments": reduce_with_moments,
    "estimator": reduce_with_estimator,
    "layer": reduce_with_layer,
    "online layer": reduce_with_online_layer,
}


@pytest.mark.parametrize("reducer", REDUCERS)
@pytest.mark.parametrize(
    "X", [GRADED_COLUMNS, SHARED_SIGNAL], ids=["graded columns", "shared signal"]
)
def test_whitened_scores_keep_their_small_components(reducer, X, monkeypatch):
    monkeypatch.setattr(buffers, "MAX_BUFFER_ROWS", 20_000)  # so that OnlinePCA's buffer fills
    scores = REDUCERS[reducer](X, 3, whiten=True)
    assert_allclose(scores.std(axis=0, ddof=1, dtype=float), 1, rtol=1e-3)


def test_small_variances_beside_a_huge_column(backend):
    X = np.c_[
        GRADED_COLUMNS, 2 * GRADED_COLUMNS[:, 0]
    ]  # a multiple adds no component, and hides none
    model = anypca.fit(map(backend, split_batches(X, 500)), variance=1.0)
    assert_allclose(to_host(model.explained_variance), anypca.fit(X, 3).explained_variance, 1e-8)


def test_a_low_variance_direction_across_many_columns():
    signal = np.c_[np.ones(400), 1e-7 * np.resize([1, -1], 400)].T
    X = make_noise(3000, 2, dtype=float) @ signal
    model = anypca.fit(split_batches(X, 500), variance=1.0)
    assert model.n_components == 2
    assert_streamed(X, model)


def test_float32_products_are_used_within_the_rounding_budget(moment_passes, monkeypatch):
    monkeypatch.setattr(buffers, "MAX_BUFFER_ROWS", 4000)
    well_conditioned = make_planted(12_000, 100)
    assert_streamed(well_conditioned, anypca.fit(split_batches(well_conditioned, 100), 10))
    assert moment_passes == [(4000, "float32")] * 3

    moment_passes.clear()
    X = np.vstack([well_conditioned, well_conditioned + 1000 * make_noise(12_000, 1)])
    assert_streamed(X, anypca.fit(split_batches(X, 100), 10))
    assert moment_passes == [(4000, "float32")] * 4 + [(4000, "float64")] * 3


def test_batches_of_alternating_dtypes_are_coalesced(moment_passes):
    X = make_planted(4000, 50)
    anypca.fit(batch.astype(["f4", "f8"][i % 2]) for i, batch in enumerate(split_batches(X, 10)))
    assert len(moment_passes) == 2
