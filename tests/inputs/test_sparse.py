import tracemalloc
import warnings

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import anypca
from anypca._backends.csr import SparseBlocks
from benchmarks.datasets import make_sparse_counts
from tests.array_backends import to_host
from tests.contract import assert_contract, assert_streamed, make_noise

pytestmark = [
    pytest.mark.backends("numpy", "torch", "torch-cuda", "cupy"),
    pytest.mark.filterwarnings("ignore:Sparse.*:UserWarning"),
]
X = make_sparse_counts(900, 300, 0.02)


@pytest.fixture
def to_sparse(backend):
    """Return a function that copies a SciPy CSR or COO matrix to the backend, entry by entry."""

    def convert_matrix(matrix):
        if backend.name == "numpy":
            return matrix
        is_csr = matrix.format == "csr"
        parts = (matrix.indices, matrix.indptr) if is_csr else (matrix.row, matrix.col)
        values, parts = backend(matrix.data), tuple(map(backend, parts))
        if backend.name == "cupy":
            from cupyx.scipy.sparse import coo_matrix, csr_matrix

            with values.device:
                if is_csr:
                    return csr_matrix((values, *parts), matrix.shape)
                return coo_matrix((values, parts), matrix.shape)
        import torch

        with warnings.catch_warnings(action="ignore"):
            if is_csr:
                return torch.sparse_csr_tensor(
                    *parts[::-1], values, matrix.shape, device=values.device
                )
            return torch.sparse_coo_tensor(
                torch.stack(parts), values, matrix.shape, device=values.device
            )

    return convert_matrix


@pytest.mark.parametrize("solver", ["auto", "iterative", "gram", "svd"])
@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"variance": 0.5}),
        ("float64", {"scale": True, "variance": 0.2}),
        ("float32", {"center": False, "variance": 0.4}),
    ],
)
def test_reduce_meets_the_contract(backend, to_sparse, solver, is_wide, dtype, options):
    matrix = (X.T.tocsr() if is_wide else X).astype(dtype)
    scores, model = anypca.reduce(to_sparse(matrix), solver=solver, **options)
    assert backend.owns_array(scores)
    assert backend.owns_array(model.components)
    assert to_host(scores).dtype == dtype
    assert solver in ("auto", model.solver)
    assert_contract(matrix.toarray(), model, scores, **options)


@pytest.mark.parametrize("solver", ["covariance", "iterative"])
@pytest.mark.parametrize(
    ("dtype", "offset"), [("float32", 0), ("float32", 1e5), ("float64", 1e3), ("float64", 1e12)]
)
@pytest.mark.parametrize("scale", [False, True])
def test_constant_empty_and_offset_columns_with_weights(to_sparse, solver, dtype, offset, scale):
    dense, weights = X.toarray().astype(dtype), np.arange(900) % 3
    dense[:, 0], dense[:, 1], dense[:, 2] = 0.1, 0, (make_noise(900) + offset) * bool(offset)
    matrix = sp.csr_array(np.where(weights[:, None] + dense != 0, dense, 0))
    scores, model = anypca.reduce(to_sparse(matrix), 8, scale=scale, weights=weights, solver=solver)
    assert_contract(dense, model, scores, scale=scale, weights=weights)


@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_duplicates_explicit_zeros_and_unsorted_indices(to_sparse, layout):
    values = np.repeat(X.data, 3) * np.tile(np.float32([0.25, 0, 0.75]), X.nnz)
    columns, indptr = np.repeat(X.indices, 3), X.indptr * 3
    rows = np.repeat(np.arange(900), np.diff(indptr))
    order = np.lexsort((make_noise(len(rows)), rows))
    noncanonical = sp.csr_array((values[order], columns[order], indptr), X.shape).asformat(layout)
    original_data = noncanonical.data.copy()
    scores, model = anypca.reduce(to_sparse(noncanonical), 6, scale=True)
    assert_contract(X.toarray(), model, scores, scale=True)
    assert_array_equal(noncanonical.data, original_data)


@pytest.mark.backends("numpy")
@pytest.mark.parametrize("sparse_type", [sp.csc_matrix, sp.lil_array, sp.dok_array, sp.bsr_array])
@pytest.mark.parametrize("dtype", ["int64", "bool"])
def test_reduce_accepts_other_formats_and_dtypes(backend, sparse_type, dtype):
    matrix = sparse_type(X.astype(dtype))
    scores, model = anypca.reduce(matrix, 4)
    assert_contract(matrix.toarray(), model, scores)


@pytest.mark.parametrize("solver", ["auto", "iterative"])
def test_all_zero_matrix_gives_zero_scores(to_sparse, solver):
    scores, model = anypca.reduce(
        to_sparse(sp.csr_array((50, 30), dtype="float32")), variance=0.9, solver=solver
    )
    assert_array_equal(to_host(scores), np.zeros((50, 1)))
    assert model.retained_variance == 1


def test_nan_is_reported_unless_its_row_has_zero_weight(to_sparse):
    matrix = X.copy()
    matrix.data[matrix.indptr[700]] = np.nan
    with pytest.raises(ValueError, match=f"NaN at row 700, column {X.indices[X.indptr[700]]}"):
        anypca.fit(to_sparse(matrix), 3)
    weights = np.arange(900) != 700
    assert_contract(X.toarray(), anypca.fit(to_sparse(matrix), 3, weights=weights), weights=weights)


@pytest.mark.parametrize("options", [{"whiten": True}, {"scale": True}, {"center": False}])
@pytest.mark.parametrize(("k", "offset"), [(5, 0), (300, 0), (5, 1e7)])
def test_model_methods_match_dense_results(to_sparse, options, k, offset):
    dense = X.toarray().astype(float) + offset * (np.arange(300) == 4)
    model, rows = anypca.fit(dense, k, **options), to_sparse(sp.csr_array(dense))
    for name in ("transform", "reconstruction_error", "score_samples"):
        method = getattr(model, name)
        assert_allclose(to_host(method(rows)), method(dense), rtol=1e-8, atol=1e-7)


def test_row_methods_make_no_dense_block(to_sparse, monkeypatch):
    model = anypca.fit(X, 5)
    expected = model.reconstruction_error(X.toarray()), model.score_samples(X.toarray())
    monkeypatch.delattr(SparseBlocks, "__getitem__")
    assert_allclose(to_host(model.reconstruction_error(to_sparse(X))), expected[0], 1e-4, 1e-4)
    assert_allclose(to_host(model.score_samples(to_sparse(X))), expected[1], 1e-4)


@pytest.mark.backends("numpy")
def test_transform_accepts_one_sparse_row(backend):
    model = anypca.fit(X, 5)
    assert_allclose(model.transform(X[3]), model.transform(X)[3], atol=1e-5, strict=True)


def test_moments_accept_sparse_and_dense_batches(backend, to_sparse):
    moments, weights = anypca.Moments(), np.arange(900) % 3
    for start in range(0, 900, 70):
        batch = X[start : start + 70]
        moments.update(
            backend(batch.toarray()) if start == 140 else to_sparse(batch),
            weights[start : start + 70],
        )
    assert_streamed(X.toarray(), anypca.fit(moments, 9, scale=True), scale=True, weights=weights)


@pytest.mark.backends("numpy")
def test_reduce_accepts_sparse_dask_chunks(backend):
    import dask.array as da

    chunks = da.from_array(X.toarray(), (200, 170)).map_blocks(sp.csr_matrix)
    scores, model = anypca.reduce(chunks, 5)
    assert_streamed(X.toarray(), model, scores.compute())


@pytest.mark.backends("numpy")
def test_a_large_matrix_is_never_made_dense(backend):
    matrix = make_sparse_counts(60_000, 40_000, 2e-4)
    tracemalloc.start()
    scores, model = anypca.reduce(matrix, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.solver == "iterative"
    assert peak < 300e6
    assert_allclose(scores.var(axis=0, ddof=1, dtype=float), model.explained_variance, rtol=1e-4)


@pytest.mark.parametrize("solver", ["covariance", "iterative"])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_only_a_column_with_a_large_mean_is_made_dense(to_sparse, monkeypatch, solver, has_zeros):
    dense, widths, get_block = X.toarray().astype(float), [], SparseBlocks.__getitem__
    dense[:, 7] = (2020 + np.arange(900) % 2) * (np.arange(900) % 300 >= has_zeros)
    monkeypatch.setattr(
        SparseBlocks, "__getitem__", lambda s, i: widths.append(s.shape[1]) or get_block(s, i)
    )
    scores, model = anypca.reduce(to_sparse(sp.csr_array(dense)), 4, solver=solver)
    assert set(widths) == {1}
    assert_contract(dense, model, scores)
