"""Arrays on disk, and `out=`."""

import tracemalloc

import h5py
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

import anypca
from benchmarks.datasets import make_power_law
from tests.array_backends import to_host
from tests.contract import assert_contract, make_noise, make_with_spectrum


@pytest.fixture(params=["memmap", "hdf5", "hdf5 in chunks", "zarr"])
def store_array(request, tmp_path):
    """Return a function that writes an array to disk and opens it."""
    file_names = map(str, range(99))

    def store(X):
        name, chunks = (
            next(file_names),
            (min(700, len(X)), *(min(33, size) for size in X.shape[1:])),
        )
        if request.param == "memmap":
            np.save(tmp_path / name, X)
            return np.load(tmp_path / f"{name}.npy", mmap_mode="r+")
        if request.param == "zarr":
            return zarr.create_array(tmp_path / name, data=X, chunks=chunks)
        return file.create_dataset(
            name, data=X, chunks=chunks if "chunks" in request.param else None
        )

    with h5py.File(tmp_path / "arrays.h5", "w") as file:
        yield store


@pytest.mark.parametrize("shape", [(9000, 120), (40, 900)])
def test_reduce_meets_tolerance(store_array, shape):
    X, weights = make_power_law(*shape) + np.float32(100), np.arange(shape[0]) % 3
    scores, model = anypca.reduce(store_array(X), scale=True, weights=store_array(weights))
    assert type(scores) is type(model.components) is np.ndarray
    assert_contract(X, model, scores, variance=0.99, scale=True, weights=weights)
    assert_allclose(model.reconstruction_error(store_array(X)), model.reconstruction_error(X), 1e-3)


def test_file_input_meets_tolerance_on_ill_conditioned_data(store_array):
    X = make_with_spectrum(2000, 10, np.logspace(0, -9, 10))
    assert_contract(X, anypca.fit(store_array(X), 10))


def test_files_are_accepted_as_batches(store_array):
    X = make_power_law(900, 20)
    assert_contract(X, anypca.fit([store_array(X[:500]), store_array(X[500:])]))


def test_error_locates_nan(store_array):
    X = make_noise(3000, 40)
    X[2500, 35] = np.nan
    with pytest.raises(ValueError, match="row 2500, column 35"):
        anypca.fit(store_array(X))


@pytest.mark.parametrize("leading_shape", [(20_001,), (9, 1500)])
def test_transform_writes_to_file(store_array, leading_shape):
    X = make_noise(*leading_shape, 120)
    model, out = (
        anypca.fit(make_power_law(500, 120), 70),
        store_array(np.zeros((*leading_shape, 70), np.float32)),
    )
    assert model.transform(store_array(X), out=out) is out
    assert_allclose(out[...], model.transform(X), atol=1e-5)


class ChunkCountingArray:
    """A chunked file that counts the chunks it decodes and encodes."""

    def __init__(self, array, rows):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.chunks, self.chunk_accesses = (rows, array.shape[1]), 0

    def __getitem__(self, index):
        self._count_chunks(index)
        return self.array[index].copy()

    def __setitem__(self, index, values):
        self._count_chunks(index)
        self.array[index] = values

    def _count_chunks(self, index):
        rows = np.arange(len(self.array))[index if isinstance(index, slice) else index[0]]
        self.chunk_accesses += len(np.unique(rows // self.chunks[0]))


def test_each_chunk_is_accessed_about_once_and_memory_is_bounded():
    X = ChunkCountingArray(np.tile(make_power_law(20_000, 200), (30, 1)), rows=20_000)
    out = ChunkCountingArray(np.zeros((600_000, 50), np.float32), rows=20_000)
    with threadpool_limits(2):
        tracemalloc.start()
        model = anypca.fit(X, 50)
        fit_accesses = X.chunk_accesses
        model.transform(X, out=out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert fit_accesses <= 30 + 8
    assert X.chunk_accesses - fit_accesses <= 30 + 2
    assert out.chunk_accesses == 30
    assert peak < X.array.nbytes / 3
    assert_allclose(out.array[-9:], model.transform(X.array[-9:]), atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_out_on_the_same_backend_or_the_host(backend, dtype):
    X = make_power_law(300, 9)
    model = anypca.fit(X, 3)
    expected = to_host(model.transform(backend(X), dtype=dtype))
    backend_out = model.transform(backend(X * 0), dtype=dtype)
    for out in (backend_out, np.empty((3, 300), dtype).T):
        assert model.transform(backend(X), out=out) is out
        assert_array_equal(to_host(out), expected)


def test_invalid_out_is_rejected():
    import torch

    X = make_power_law(30, 9)
    model = anypca.fit(X, 3)
    for out, error, message in [
        (np.empty((30, 4)), ValueError, r"need \(30, 3\)"),
        (np.empty((30, 3), int), TypeError, "floating"),
        ([], TypeError, "not list"),
        (torch.zeros(30, 3, requires_grad=True), ValueError, "gradients"),
    ]:
        with pytest.raises(error, match=message):
            model.transform(X, out=out)
    with pytest.raises(ValueError, match="gradients"):
        model.transform(torch.from_numpy(X).requires_grad_(), out=torch.empty(30, 3))
