"""netCDF4 variables, whose library is not thread-safe, and which mask and unpack what they read."""

import subprocess
import sys

import dask.array as da
import netCDF4
import numpy as np
import pytest
from numpy.testing import assert_allclose

import anypca
from anypca.sklearn import PCA
from tests.contract import assert_contract, make_noise


@pytest.fixture
def store_variable(tmp_path):
    """Return a function that writes an array to a new variable."""

    def store(values, dtype=None, **attributes):
        name = f"v{len(file.variables)}"
        axes = [file.createDimension(f"{name}_{i}", n) for i, n in enumerate(values.shape)]
        stored = file.createVariable(name, dtype or values.dtype, axes, zlib=True)
        stored.setncatts(attributes)
        stored[...] = values
        return stored

    with netCDF4.Dataset(tmp_path / "arrays.nc", "w") as file:
        yield store


TWO_THREAD_SCRIPT = """
import sys
from concurrent.futures import ThreadPoolExecutor
import netCDF4, numpy as np
import anypca
from benchmarks.datasets import make_planted
from tests.contract import assert_contract

X = make_planted(12_000, 300)

def store(name, values):
    file = netCDF4.Dataset(f"{sys.argv[1]}/{name}.nc", "w")
    axes = [file.createDimension(axis, n) for axis, n in zip("ij", values.shape)]
    stored = file.createVariable("v", "f4", axes, zlib=True, complevel=1, chunksizes=(500, 10))
    stored[...] = values
    stored.set_var_chunk_cache(0)
    return stored

def fit_and_transform(files):
    model = anypca.fit(files[0], 20)
    model.transform(files[0], out=files[1])
    return model

files = [(store(f"X{i}", X), store(f"Z{i}", X[:, :20])) for i in range(2)]
with ThreadPoolExecutor(2) as pool:
    models = list(pool.map(fit_and_transform, files))
for model, (_, out) in zip(models, files):
    assert_contract(X, model, np.asarray(out[...]))
assert np.array_equal(*(model.components for model in models))
"""


def test_two_threads_each_read_one_compressed_file_and_write_another(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert (
        subprocess.run([sys.executable, "-c", TWO_THREAD_SCRIPT, tmp_path], timeout=100).returncode
        == 0
    )


MASKED = np.ma.masked_equal([[1.0, 2], [2, -1], [3, 5], [4, 4]], -1)
COMPLETE_MODEL = anypca.fit(MASKED.filled(3), 2)


@pytest.mark.parametrize(
    "call",
    [
        anypca.fit,
        anypca.reduce,
        lambda X: anypca.fit([X, X]),
        lambda X: anypca.fit(iter([X[:2], X[2:]])),
        lambda X: anypca.fit(da.from_array(X, 2, lock=True, asarray=False)),
        lambda X: anypca.Moments().update(X),
        lambda X: COMPLETE_MODEL.transform(da.from_array(X, 2, lock=True, asarray=False)).compute(),
        PCA().fit,
        lambda X: PCA().partial_fit(X[...]),
        PCA().fit(MASKED.filled(3)).transform,
        COMPLETE_MODEL.transform,
        COMPLETE_MODEL.inverse_transform,
        COMPLETE_MODEL.reconstruction_error,
        COMPLETE_MODEL.score_samples,
    ],
)
def test_error_locates_masked_entry(store_variable, call):
    with pytest.raises(ValueError, match=r"masked entries, one at \(1, 1\).*filled"):
        call(store_variable(MASKED))


def test_error_locates_masked_entry_in_later_block_and_hint_works(store_variable):
    values = np.ma.array(make_noise(9000, 100))
    values[8765, 43] = np.ma.masked
    X = store_variable(values)
    with pytest.raises(ValueError, match=r"\(8765, 43\).*X\[...\].filled"):
        anypca.fit(X)
    assert anypca.fit(X[...].filled(0)).n_samples == 9000


@pytest.mark.parametrize("convert", [np.asarray, da.from_array])
def test_error_locates_masked_weight(store_variable, convert):
    with pytest.raises(ValueError, match=r"weights has masked entries, one at \(1,\)"):
        anypca.fit(convert(MASKED.filled(3)), weights=store_variable(MASKED[:, 1]))


def test_packed_variable_uses_its_unpacked_dtype(store_variable):
    X = store_variable(
        make_noise(500, 6, dtype=float) / 100 + 1e6, "i2", scale_factor=1e-5, add_offset=1e6
    )
    values = np.asarray(X[...])
    scores, model = anypca.reduce(X, 6)
    assert scores.dtype == model.mean.dtype == np.float64
    assert_contract(values, model, scores)
    assert_allclose(anypca.fit([X], 6).explained_variance, model.explained_variance, 1e-8)


def test_error_hint_for_three_axes_works(store_variable):
    X = store_variable(make_noise(20, 3, 4))
    with pytest.raises(ValueError, match=r"from_array\(X, lock=True\).reshape\(20, -1\)"):
        anypca.fit(X)
    assert anypca.fit(da.from_array(X, lock=True).reshape(20, -1)).n_features == 12
