"""An `out` that X reads from, in any way, and an `out` that would not be written."""

import mmap
import shutil
import tempfile
import tracemalloc
from types import SimpleNamespace

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import anypca
from anypca._blockwise import files, transform
from anypca._inputs import dask as dask_input
from benchmarks.datasets import make_power_law
from tests.inputs.test_netcdf import netCDF4

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

X = make_power_law(1200, 8)
MODEL = anypca.fit(X, 8)
SCORES = MODEL.transform(X)
CHUNKS = 300, 8


@pytest.fixture(autouse=True)
def use_small_blocks(tune_backend, monkeypatch, tmp_path):
    tune_backend(X, thin_block_bytes=1 << 10, block_bytes=1 << 12)
    monkeypatch.setattr(files, "MIN_STRIPE_BYTES", 1 << 10)
    monkeypatch.setattr(dask_input, "OUTPUT_CHUNK_COUNT", 1)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stage_on_disk(monkeypatch):
    monkeypatch.setattr("anypca._blockwise.aliasing.SMALL_OUTPUT_BYTES", 0)
    monkeypatch.setattr("anypca._blockwise.aliasing.MAX_MEMORY_FRACTION", 0)


class ReversedRows:
    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, index):
        return self.array[...][::-1][index]


def create_zarr(values=X, path="X.zarr"):
    group = zarr.open_group(path, mode="w")
    array = group.create_array(
        "v",
        shape=values.shape,
        dtype=values.dtype,
        chunks=CHUNKS,
        dimension_names=("row", "column"),
    )
    array[...] = values
    return array


def create_memmap():
    np.save("X.npy", X)
    return np.load("X.npy", mmap_mode="r+")


def create_netcdf(request):
    file = netCDF4.Dataset("X.nc", "w")
    request.addfinalizer(file.close)
    axes = [file.createDimension(name, size) for name, size in zip("ij", X.shape, strict=True)]
    variable = file.createVariable("v", "f4", axes)
    variable[...] = X
    return variable


def create_hdf5(request):
    file = h5py.File("X.h5", "w")
    request.addfinalizer(file.close)
    dataset = file.create_dataset("v", data=X)
    file.flush()
    return dataset


def alias_zarr_by_symlink(request):
    out, link = create_zarr(), request.getfixturevalue("tmp_path") / "link"
    link.symlink_to("X.zarr")
    return da.from_zarr(str(link / "v"))[::-1], out


def alias_zarr_by_store_object(request):
    out = create_zarr()
    return da.from_zarr(zarr.storage.LocalStore("./X.zarr/../X.zarr/v"))[::-1], out


def alias_zarr_in_a_task(request):
    def read_chunk(chunk, block_id=None):
        return zarr.open_array("X.zarr/v")[...][::-1][block_id[0] * CHUNKS[0] :][: CHUNKS[0]]

    return da.zeros_like(X, chunks=CHUNKS).map_blocks(read_chunk, meta=X[:0]), create_zarr()


def alias_zarr_by_xarray(request):
    out = create_zarr()
    return xr.open_zarr("X.zarr", chunks=None, consolidated=False)["v"][::-1], out


def alias_zarr_by_chunked_xarray(request):
    out = create_zarr()
    return xr.open_zarr("X.zarr", consolidated=False)["v"][::-1], out


def alias_netcdf_by_xarray(request):
    out = create_netcdf(request)
    return xr.open_dataset(xr.backends.NetCDF4DataStore(out.group()))["v"][::-1], out


def alias_hdf5_by_inlined_dask_array(request):
    out = create_hdf5(request)
    return da.from_array(out.parent["v"], CHUNKS, inline_array=True)[::-1], out


def alias_hdf5_by_virtual_dataset(request):
    out, layout = create_hdf5(request), h5py.VirtualLayout(X.shape, X.dtype)
    source = h5py.VirtualSource(out)
    for start in range(0, 1200, 100):
        layout[start : start + 100] = source[1100 - start : 1200 - start]
    # Reverse each run of 100 rows as well, which a hyperslab cannot do.
    out[...] = X.reshape(12, 100, 8)[:, ::-1].reshape(X.shape)
    return out.parent.create_virtual_dataset("virtual", layout), out


def alias_memmap_by_raw_mmap(request):
    out = create_memmap()
    with open("X.npy", "rb") as file:
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.frombuffer(buffer, X.dtype, offset=out.offset).reshape(X.shape)[::-1], out


def alias_memmap_by_renamed_file(request):
    rows = create_memmap()[::-1]
    return rows, np.load(shutil.move("X.npy", "Y.npy"), mmap_mode="r+")


def alias_memmap_by_tensor(request):
    rows = create_memmap()
    rows[...] = X[::-1]
    return torch.from_numpy(rows), np.load("X.npy", mmap_mode="r+")[::-1]


def alias_array_by_wrapper(request):
    out = X.copy()
    return ReversedRows(out), out


ALIASES = [value for name, value in list(globals().items()) if name.startswith("alias_")]


@pytest.mark.parametrize("create_alias", ALIASES)
def test_scores_are_correct_when_x_reads_out_in_reverse(create_alias, request):
    rows, out = create_alias(request)
    assert MODEL.transform(rows, out=out) is out
    assert_allclose(out[...], SCORES[::-1], atol=1e-4)


@pytest.mark.parametrize(
    "create_alias", [alias_zarr_by_symlink, alias_zarr_by_xarray, alias_array_by_wrapper]
)
def test_large_scores_are_staged_in_a_file(create_alias, request, stage_on_disk):
    rows, out = create_alias(request)
    assert_allclose(MODEL.transform(rows, out=out)[...], SCORES[::-1], atol=1e-4)


@pytest.mark.backends("torch-cuda", "cupy")
def test_staging_in_a_file_through_a_gpu(backend, request, stage_on_disk):
    rows, out = alias_zarr_by_xarray(request)
    assert_allclose(MODEL.transform(rows, out=out, device="cuda")[...], SCORES[::-1], atol=1e-4)


def test_out_is_one_of_several_inputs_of_a_graph():
    out = create_zarr(X[:, :4])
    rows = da.concatenate([da.from_zarr("X.zarr/v"), da.from_array(X[:, 4:])], axis=1)[::-1]
    MODEL.truncate(4).transform(rows, out=out)
    assert_allclose(out[...], SCORES[::-1, :4], atol=1e-4)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("wrap", [lambda array: array, da.from_zarr], ids=["zarr", "dask"])
def test_in_place_along_another_axis(wrap, on_disk, request):
    if on_disk:
        request.getfixturevalue("stage_on_disk")
    out = create_zarr(X[:24].T)
    MODEL.transform(wrap(zarr.open_array("X.zarr/v")), axis=0, out=out)
    assert_allclose(out[...].T, SCORES[:24], atol=1e-4)


def test_a_failure_leaves_an_aliased_out_unchanged():
    def fail_on_last_chunk(chunk, block_id=None):
        if block_id[0] == 3:
            raise OSError("read failed")
        return chunk

    out = create_zarr()
    with pytest.raises(OSError, match="read failed"):
        MODEL.transform(da.from_zarr(out).map_blocks(fail_on_last_chunk, meta=X[:0]), out=out)
    assert_array_equal(out[...], X)


def test_staging_in_a_file_bounds_memory(stage_on_disk, tune_backend):
    tune_backend(X, thin_block_bytes=1 << 18, block_bytes=1 << 18)
    rows = np.lib.format.open_memmap("X.npy", "w+", np.float32, (400_000, 8))
    tracemalloc.start()
    MODEL.transform(rows[::-1], out=rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 4


def test_a_full_temporary_directory_is_refused_before_reading(stage_on_disk, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    rows = da.from_array(X).map_blocks(lambda chunk: pytest.fail("X was read"), meta=X[:0])
    with pytest.raises(OSError, match=f"{tempfile.gettempdir()} has 0.0 GB free.*TMPDIR"):
        MODEL.transform(rows, out=create_zarr())


def test_independent_storage_is_written_directly(request, monkeypatch):
    monkeypatch.setattr(
        transform, "stage_writes", lambda out: pytest.fail("the scores were staged")
    )
    memmap, narrow = create_memmap(), MODEL.truncate(3)
    other_memmap = np.lib.format.open_memmap("Z.npy", "w+", np.float32, X.shape)
    for model, rows, out in [
        (narrow, create_hdf5(request), create_zarr(X[:, :3])),
        (narrow, torch.tensor(X), other_memmap[:, :3]),
        (MODEL, memmap, other_memmap),
        (MODEL, X, create_zarr(path="Z.zarr")),
        (MODEL, torch.tensor(X), torch.empty(X.shape)),
        (MODEL, memmap, np.load("X.npy", mmap_mode="r+")),
    ]:
        model.transform(rows, out=out)
        assert_allclose(out[...], SCORES[:, : model.n_components], atol=1e-4)


@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("unwrap", [False, True], ids=["DataArray", "Variable"])
def test_a_file_backed_xarray_out_is_refused(axis, unwrap):
    rows, expected = (X, SCORES) if axis is None else (X.T, SCORES.T)
    xr.DataArray(rows, name="v").to_netcdf("X.nc")
    with xr.open_dataarray("X.nc", mode="a") as out:
        with pytest.raises(ValueError, match=r"file-backed xarray.*netCDF4.*out.load\(\)"):
            MODEL.transform(rows, out=out.variable if unwrap else out, axis=axis)
        MODEL.transform(rows, out=out.load(), axis=axis)
        assert_allclose(out, expected, atol=1e-4)
    with netCDF4.Dataset("X.nc", "a") as file:
        MODEL.transform(rows, out=file["v"], axis=axis)
    assert_allclose(xr.load_dataarray("X.nc"), expected, atol=1e-4)


@pytest.mark.parametrize("convert", [pd.DataFrame, scipy.sparse.csr_array, da.from_array])
def test_an_out_that_would_be_copied_is_refused_along_any_axis(convert):
    with pytest.raises(TypeError, match="out must be an array that can be written to"):
        MODEL.transform(X.T, axis=0, out=convert(np.ones(X.T.shape, np.float32)))


def test_a_zarr_array_with_rectilinear_chunks(monkeypatch):
    def raise_not_implemented(self):
        raise NotImplementedError

    rows, out = create_zarr(), create_zarr(X[:, :3], "Z.zarr")
    monkeypatch.setattr(zarr.Array, "chunks", property(raise_not_implemented))
    monkeypatch.setattr(zarr.Array, "write_chunk_sizes", ((100, 700, 400), (8,)), raising=False)
    anypca.fit(rows, 3).transform(rows, out=out)
    assert_allclose(out[...], SCORES[:, :3], atol=1e-4)
