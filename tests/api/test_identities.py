"""What must not matter: row order, shifts, units, batches, weights as repeats, and the source."""

import dask.array
import numpy as np
import polars as pl
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import anypca
from tests.array_backends import to_host
from tests.contract import assert_contract, assert_streamed, make_with_spectrum

LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "strided": lambda X: X.repeat(2, 0).repeat(2, 1)[::2, ::2],
    "reversed": lambda X: np.flip(np.flip(X).copy()),
    "big-endian": lambda X: X.astype(X.dtype.newbyteorder(">")),
}
SOURCES = {
    **LAYOUTS,
    "tensor": lambda X: torch.from_numpy(X.T.copy()).T,
    "pandas": lambda X: pl.from_numpy(X, orient="row").to_pandas(),
    "polars": lambda X: pl.from_numpy(X, orient="row"),
    "sparse": scipy.sparse.coo_array,
    "sparse tensor": lambda X: torch.from_numpy(X).to_sparse(),
}
DASK_SOURCES = {
    "dask": lambda X, size: dask.array.from_array(X, (size, 7)),
    "sparse dask": lambda X, size: dask.array.from_array(X, (size, -1)).map_blocks(
        scipy.sparse.csr_array
    ),
}


@st.composite
def draw_problem(draw):
    """Whole numbers, so that shifts and powers of two are exact in either dtype."""
    n, d, seed = draw(st.integers(8, 80)), draw(st.integers(1, 40)), draw(st.integers(0, 1000))
    rank = min(n - 1, d)
    X = make_with_spectrum(n, d, draw(st.sampled_from([0.5, 0.8])) ** np.arange(rank), seed)
    X = np.round(X * 5000).astype(draw(st.sampled_from(["float32", "float64"])))
    options = {
        "n_components": draw(st.integers(1, min(rank, 4))),
        "scale": draw(st.booleans()),
        "whiten": draw(st.booleans()),
        "solver": draw(st.sampled_from(["auto", "covariance", "gram", "svd", "iterative"])),
        "precision": draw(st.sampled_from(["auto", "highest"])),
    }
    return X, options, np.random.default_rng(seed)


def assert_same(actual, expected, X):
    tolerance = 1e-3 if X.dtype == np.float32 else 1e-7
    assert_allclose(to_host(actual), expected, rtol=0, atol=tolerance * np.abs(expected).max())


@given(draw_problem())
def test_row_order_and_shifts(problem):
    X, options, rng = problem
    order, shift = rng.permutation(len(X)), rng.integers(-(10**7), 10**7, X.shape[1])
    shifted_scores = anypca.reduce((X + shift).astype(X.dtype)[order], **options).scores
    assert_same(shifted_scores, anypca.reduce(X, **options).scores[order], X)


@given(draw_problem(), st.integers(-60, 60))
def test_scale_invariance(problem, exponent):
    X, options, rng = problem
    exponents = exponent + options["scale"] * rng.integers(-20, 20, X.shape[1])
    scores = anypca.reduce(np.ldexp(X, exponents), **options).scores
    scale_factor = 1.0 if options["scale"] or options["whiten"] else 2.0**exponent
    assert_same(scores / scale_factor, anypca.reduce(X, **options).scores, X)


@given(draw_problem(), st.booleans())
def test_weights_are_repeats(problem, center):
    X, options, rng = problem
    weights = np.r_[np.ones(6, int), rng.integers(0, 4, len(X) - 6)]
    weighted = anypca.reduce(X, weights=weights, center=center, **options)
    repeated = anypca.fit(X.repeat(weights, axis=0), center=center, **options)
    assert_same(weighted.scores, repeated.transform(X), X)
    assert_same(weighted.model.singular_values, repeated.singular_values, X)


@given(draw_problem(), st.data())
def test_batches(problem, data):
    X, options, _ = problem
    split_indices = sorted(data.draw(st.lists(st.integers(0, len(X)), max_size=5)))
    streamed = anypca.fit(np.split(X, split_indices), **{**options, "solver": "auto"})
    assert_same(streamed.transform(X), anypca.reduce(X, **options).scores, X)


@given(draw_problem())
def test_transform_round_trip(problem):
    X, options, _ = problem
    scores, model = anypca.reduce(X, **options)
    restored = model.inverse_transform(scores)
    assert_same(model.transform(restored), scores, X)
    squares = np.sum((X - restored.astype(float)) ** 2, axis=1)
    assert_allclose(model.reconstruction_error(X), squares, 1e-3, 1e-6 * np.sum(X**2))
    scores, model = anypca.reduce(X, **{**options, "n_components": None}, variance=1.0)
    assert_same(model.inverse_transform(scores), X, X)


@pytest.mark.parametrize("source", [*SOURCES, *DASK_SOURCES])
@settings(max_examples=settings().max_examples // 3)
@given(draw_problem(), st.booleans(), st.booleans(), st.sampled_from([0, 10**6]))
def test_any_options_on_any_source(source, problem, center, weighted, offset):
    X, options, rng = problem
    X = np.where(rng.random(X.shape) < 0.3, 0, X) + offset * (np.arange(X.shape[1]) == 0)
    X = X.astype(problem[0].dtype)
    weights = np.r_[np.ones(6), rng.integers(0, 4, len(X) - 6) / 2] if weighted else None
    check, standardization = (
        assert_contract,
        {"center": center, "scale": options["scale"], "weights": weights},
    )
    if source in DASK_SOURCES:
        data, check, options["solver"] = DASK_SOURCES[source](X, 30), assert_streamed, "auto"
    else:
        data = SOURCES[source](X)
    scores, model = anypca.reduce(data, **{**options, **standardization})
    scores = np.asarray(scores) * (to_host(model.explained_variance) ** 0.5 if model.whiten else 1)
    check(X, model, scores, **standardization)
