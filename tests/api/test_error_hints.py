"""Masks and tensors of other types, and the hints that errors about inputs give."""

import dask.array as da
import h5py
import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
import scipy.sparse
import torch
from astropy.table import Table
from astropy.utils.masked import Masked
from numpy.testing import assert_allclose

import anypca
from anypca.sklearn import PCA, IncrementalPCA, TruncatedSVD
from benchmarks.datasets import make_power_law

X = make_power_law(40, 4, "float64")
MASK = np.random.default_rng(0).random(X.shape) < 0.1
HIDDEN, INCOMPLETE = np.where(MASK, 1e6, X), np.where(MASK, np.nan, X)
VARIANCES = anypca.fit(X, 2).explained_variance


def evaluate_hint(call, value, expression, **names):
    """Return the value of `expression`, which the error of `call(value)` must contain."""
    with pytest.raises((TypeError, ValueError)) as error:
        call(value)
    assert expression in str(error.value)
    modules = {"numpy": np, "pandas": pd, "torch": torch, "anypca": anypca}
    return eval(expression, {"X": value, **modules, **names})


@pytest.mark.parametrize(
    "masked",
    [
        Masked(HIDDEN, MASK),
        list(Masked(HIDDEN, MASK)),
        list(np.ma.MaskedArray(HIDDEN, MASK)),
        da.from_array(np.ma.MaskedArray(HIDDEN, MASK), (20, 2), asarray=False),
    ],
    ids=["astropy", "astropy-rows", "numpy-rows", "dask"],
)
def test_masked_entries_are_missing(masked):
    expected = anypca.fit(INCOMPLETE, 2, missing="estimate")
    for model in (
        anypca.fit(masked, 2, missing="estimate"),
        PCA(2, missing="estimate").fit(masked).model_,
    ):
        assert_allclose(model.explained_variance, expected.explained_variance, rtol=1e-2)
    assert_allclose(expected.impute(masked), expected.impute(INCOMPLETE))
    for call in (anypca.fit, anypca.Moments().update, PCA().fit, TruncatedSVD().fit):
        with pytest.raises(ValueError, match="masked entries"):
            call(masked)


@pytest.mark.parametrize("mask", [Masked, np.ma.MaskedArray])
def test_masked_weights_are_rejected(mask):
    weights = mask(np.ones(40), np.arange(40) == 7)
    with pytest.raises(ValueError, match="weights has masked entries"):
        anypca.fit(X, weights=weights)
    with pytest.raises(ValueError, match="sample_weight has masked entries"):
        PCA().fit(X, sample_weight=weights)


@pytest.mark.parametrize("mask", [Masked, np.ma.MaskedArray])
def test_hint_for_masked_stack(mask):
    stack = mask(HIDDEN.reshape(2, 20, 4), MASK.reshape(2, 20, 4))
    filled = evaluate_hint(anypca.fit_each, stack, "X.filled(0)")
    weights = evaluate_hint(anypca.fit_each, stack, "~X.mask.any(axis=-1)")
    expected = np.nanmean(X[:20][~MASK[:20].any(axis=1)], axis=0)
    assert_allclose(anypca.fit_each(filled, weights=weights).mean[0], expected)
    with pytest.raises(ValueError, match="masked entries"):
        anypca.fit_each([[*matrix] for matrix in stack])


@pytest.mark.parametrize(
    "call",
    [
        anypca.Moments().update,
        IncrementalPCA().fit,
        lambda X: anypca.fit(scipy.sparse.csr_array(X), 2),
    ],
)
def test_hint_for_nan_names_the_entry_points_that_estimate(call):
    with pytest.raises(ValueError, match=r'one dense array.*anypca\.fit.*missing="estimate"'):
        call(INCOMPLETE)


@pytest.mark.filterwarnings("ignore:.*(prototype|deprecated):UserWarning")
@pytest.mark.parametrize(
    ("convert", "expression"),
    [
        (lambda t: torch.nested.nested_tensor([t[:9], t[9:]]), "torch.cat(X.unbind())"),
        (
            lambda t: torch.nested.nested_tensor([t[:9], t[9:]], layout=torch.jagged),
            "torch.cat(X.unbind())",
        ),
        (
            lambda t: torch.masked.masked_tensor(t, t == t),
            "X.get_data().where(X.get_mask(), torch.nan)",
        ),
        (lambda t: torch.quantize_per_tensor(t, 1e-6, 0, torch.qint32), "X.dequantize()"),
    ],
    ids=["nested", "jagged", "masked", "quantized"],
)
def test_hint_for_special_tensors(convert, expression):
    tensor = convert(torch.from_numpy(X).float())
    for call in (anypca.fit, anypca.fit(X).transform, anypca.fit_each, PCA().fit):
        rows = evaluate_hint(call, tensor, expression)
    assert_allclose(anypca.fit(rows, 2).explained_variance, VARIANCES, rtol=1e-4)


def test_hint_for_dtensor():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    distributed = torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        tensor = distribute_tensor(torch.tensor(X), init_device_mesh("cpu", (1,)), [Shard(0)])
        for expression in (
            "X.full_tensor()",
            "anypca.torch.all_reduce(anypca.Moments().update(X.to_local()))",
        ):
            rows = evaluate_hint(anypca.fit, tensor, expression)
            assert_allclose(anypca.fit(rows, 2).explained_variance, VARIANCES)
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("open_file", "expression"),
    [
        (pyarrow.parquet.ParquetFile, "X.read()"),
        (pyarrow.parquet.ParquetFile, "X.iter_batches()"),
        (pyarrow.parquet.ParquetDataset, "X.read()"),
        (pyarrow.dataset.dataset, "X.to_table()"),
        (pyarrow.dataset.dataset, "X.to_batches()"),
        (str, "pandas.read_parquet(path)"),
    ],
)
def test_hint_for_parquet(open_file, expression, tmp_path):
    pyarrow.parquet.write_table(pa.table(list(X.T), list("abcd")), path := tmp_path / "X.parquet")
    rows = evaluate_hint(anypca.fit, open_file(path), expression, path=path)
    assert_allclose(anypca.fit(rows, 2).explained_variance, VARIANCES)


def test_hint_for_files_of_several_arrays(tmp_path):
    np.savez(tmp_path / "X.npz", rows=X)
    with (
        np.load(tmp_path / "X.npz") as archive,
        h5py.File(tmp_path / "X.h5", "w") as hdf5,
        netCDF4.Dataset(tmp_path / "X.nc", "w") as netcdf,
    ):
        hdf5["rows"] = X
        dimensions = [netcdf.createDimension(f"d{size}", size) for size in X.shape]
        netcdf.createVariable("rows", "f8", dimensions)[:] = X
        for file in (archive, hdf5, netcdf):
            rows = evaluate_hint(anypca.fit, file, "X[key]", key="rows")
            assert_allclose(anypca.fit(rows, 2).explained_variance, VARIANCES)


@pytest.mark.parametrize(
    ("value", "expression"),
    [
        (dict(zip("abcd", X.T, strict=True)), "pandas.DataFrame(X)"),
        (np.rec.fromarrays(X.T), "pandas.DataFrame(X)"),
        (Table(X), "X.to_pandas()"),
        (X[:, :2] + 1j * X[:, 2:], "numpy.concat([X.real, X.imag], axis=-1)"),
    ],
    ids=["dict", "records", "astropy", "complex"],
)
def test_hint_for_other_containers(value, expression):
    rows = evaluate_hint(anypca.fit, value, expression)
    assert_allclose(anypca.fit(rows, 2).explained_variance, VARIANCES)


@pytest.mark.parametrize("convert", [list, pd.Series, pl.Series, pa.array])
def test_hint_for_a_vector(convert):
    rows = evaluate_hint(anypca.fit, convert(X[:, 0]), "numpy.asarray(X).reshape(-1, 1)")
    assert_allclose(anypca.fit(rows).mean, X[:, :1].mean())


def test_hint_for_missing_columns():
    model = anypca.fit(X, 2, feature_names=list("abcd"))
    frame = pa.table(list(X.T), list("wxyz"))
    rows = evaluate_hint(model.transform, frame, "numpy.asarray(frame)", frame=frame)
    assert_allclose(model.transform(rows), model.transform(X))


def test_hint_for_sparse_input():
    with pytest.raises(ValueError, match="n_components=4, for example"):
        anypca.fit(scipy.sparse.csr_array(X))


def test_hint_for_complex_pca():
    Z = X[:, :2] + 1j * X[:, 2:]
    expression = "numpy.linalg.svd(X - X.mean(axis=0), full_matrices=False)"
    singular_values = evaluate_hint(anypca.fit, Z, expression).S
    assert_allclose(singular_values**2 / 39, np.linalg.eigvalsh(np.cov(Z.T))[::-1])


def test_hint_for_dates():
    dates = np.datetime64("2024-01-01", "ns") + np.arange(6).reshape(3, 2)
    rows = evaluate_hint(anypca.fit, dates, 'X.astype("int64")')
    assert anypca.fit(rows).total_variance == pytest.approx(8)


@pytest.mark.parametrize("shape", [(2, 3), (3, 2)])
@pytest.mark.parametrize("requested", [3, 4])
@pytest.mark.parametrize(
    ("estimator", "limit"),
    [(IncrementalPCA(), 2), (PCA(), 2), (PCA(svd_solver="arpack"), 1)],
)
def test_hint_for_too_many_components(estimator, limit, requested, shape):
    rows = X[: shape[0], : shape[1]]
    with pytest.raises(ValueError, match=rf"min\(n_samples, n_features\)[^.]*= ?{limit}") as error:
        estimator.set_params(n_components=requested).fit(rows)
    assert ("arpack" in str(error.value)) == (limit == 1)
    assert estimator.set_params(n_components=limit).fit(rows).n_components_ == limit


def test_unknown_missing_option_is_rejected():
    for method in ("fit", "partial_fit"):
        with pytest.raises(ValueError, match=r"missing.*'estimate'"):
            getattr(PCA(missing="drop"), method)(X)
