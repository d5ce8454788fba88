"""anndata's sparse matrices on disk."""

import tracemalloc

import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr
from numpy.testing import assert_allclose

import anypca
from anypca._blockwise import files
from anypca.sklearn import PCA
from benchmarks.datasets import make_planted
from tests.contract import assert_contract, assert_streamed

pytestmark = pytest.mark.filterwarnings("ignore:.*zarr")


@pytest.fixture(params=["csr h5", "csc h5", "csr zarr", "csc zarr"])
def store_sparse(request, tmp_path):
    layout, file_format = request.param.split()

    def store(X):
        anndata.io.write_elem(group, "X", scipy.sparse.csr_matrix(X).asformat(layout))
        return anndata.io.sparse_dataset(group["X"])

    with h5py.File(tmp_path / "X.h5", "w") as file:
        group = file if file_format == "h5" else zarr.open_group(tmp_path / "X.zarr")
        yield store


@pytest.mark.parametrize("solver", ["auto", "iterative", "svd"])
@pytest.mark.parametrize("shape", [(900, 60), (60, 900)])
def test_every_method_matches_dense_input(store_sparse, shape, solver, monkeypatch):
    monkeypatch.setattr(files, "SPARSE_READ_BYTES", 100_000)
    monkeypatch.setattr(files, "MAX_STRIPE_BYTES", 150_000)
    X = np.maximum(make_planted(*shape) - 1, 0)
    stored = store_sparse(X)
    scores, model = anypca.reduce(stored, 5, solver=solver)
    assert_contract(X, model, scores)
    assert_allclose(model.reconstruction_error(stored), model.reconstruction_error(X), 1e-4)
    assert_allclose(model.score_samples(stored), model.score_samples(X), 1e-4)


def test_backed_matrix_is_accepted_as_a_batch(store_sparse):
    X = np.maximum(make_planted(900, 60) - 1, 0)
    assert_streamed(X, anypca.fit([store_sparse(X)], 5))


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_memory_is_bounded_and_error_hint_works(tmp_path, layout, monkeypatch):
    X = np.tile(np.maximum(make_planted(4000, 100), 0), (40, 1))
    monkeypatch.setattr(files, "MAX_STRIPE_BYTES", 16 << 20)
    matrix = scipy.sparse.csr_matrix(X).asformat(layout)
    anndata.AnnData(matrix).write_h5ad(tmp_path / "X.h5ad")
    data = anndata.read_h5ad(tmp_path / "X.h5ad", backed="r")
    with pytest.raises(TypeError, match=r"AnnData.*X\.X"):
        anypca.fit(data, 3)
    tracemalloc.start()
    scores = anypca.reduce(data.X, 3).scores
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    data.file.close()
    assert peak < (matrix.data.nbytes + matrix.indices.nbytes) * 0.8
    assert_allclose(scores[:4000], anypca.reduce(X[:4000], 3).scores, atol=1e-2)


def test_sklearn_estimator_accepts_backed_matrix(store_sparse):
    X = np.maximum(make_planted(900, 60) - 1, 0)
    stored, pca = store_sparse(X), PCA(5)
    scores = pca.fit_transform(stored)
    assert_contract(X, pca.model_, scores)
    assert_allclose(pca.transform(stored), scores)
    assert_allclose(pca.score(stored), pca.score(X), 1e-5)
