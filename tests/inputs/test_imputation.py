"""`impute` changes only missing entries, and integers with missing entries keep their digits."""

import dask.array as da
import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import anypca
from anypca._blockwise.integers import round_to_integers
from anypca.sklearn import PCA

RNG = np.random.default_rng(0)
SMALL_INTEGERS = RNG.permutation(100)[:, None] * [1, 2, 3] + RNG.integers(0, 9, (100, 3)) * [
    0,
    1,
    1,
]
MASK = RNG.random(SMALL_INTEGERS.shape) < 0.1
MASK[:2, 0] = True  # so that the offset cannot come from the first row
OFFSET = np.array([1_700_000_000_000_000_001, 0, -(2**62) - 77])
INTEGERS = np.ma.MaskedArray(SMALL_INTEGERS + OFFSET, MASK)
FLOATS = np.where(MASK, np.nan, SMALL_INTEGERS)
TABLE = pa.table({name: pa.array(INTEGERS[:, j]) for j, name in enumerate("tuv")})
CONTAINERS = {
    "masked": INTEGERS,
    "unsigned": np.ma.MaskedArray(SMALL_INTEGERS.astype(np.uint64) + np.uint64(2**64 - 400), MASK),
    "pandas": TABLE.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get),
    "pandas-arrow": TABLE.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas-objects": pd.DataFrame(INTEGERS.tolist(), dtype=object),
    "polars": pl.DataFrame(TABLE),
    "polars-int128": pl.DataFrame(TABLE).cast(pl.Int128),
    "arrow": TABLE,
    "arrow-decimal": pa.table(pl.DataFrame(TABLE).cast(pl.Decimal(38, 0))),
    "lists": INTEGERS.tolist(),
    "masked-rows": list(INTEGERS),
    "list-column": pa.array(INTEGERS.tolist()),
    "dask": da.from_array(INTEGERS, (40, 2), asarray=False),
}


@pytest.fixture(scope="module")
def expected():
    return anypca.fit(FLOATS, 2, missing="estimate")


@pytest.fixture(scope="module")
def model():
    return anypca.fit(INTEGERS, 2, missing="estimate")


def assert_imputed_exactly(imputed, offset, expected):
    """`imputed` has Python numbers, so that the subtraction is exact."""
    actual = (np.array(imputed, object) - offset.astype(object)).astype(float)
    assert_array_equal(actual[~MASK], SMALL_INTEGERS[~MASK])
    assert_allclose(actual, expected.impute(FLOATS), atol=0.51)


@pytest.mark.parametrize("container", CONTAINERS)
def test_large_integers_with_missing_entries_are_not_rounded(container, expected):
    data = CONTAINERS[container]
    scores, model = anypca.reduce(data, 2, missing="estimate")
    assert_allclose(model.explained_variance, expected.explained_variance, rtol=1e-3)
    for actual in (scores, model.transform(data)):
        assert_allclose(np.asarray(actual), expected.transform(FLOATS), atol=0.05)
    imputed = model.impute(data)
    if hasattr(imputed, "columns"):
        imputed = pl.DataFrame(imputed).rows()
    else:
        imputed = np.asarray(imputed).tolist()
    offset = np.full(3, 2**64 - 400, np.uint64) if container == "unsigned" else OFFSET
    assert_imputed_exactly(imputed, offset, expected)


@pytest.mark.parametrize("container", ["masked", "pandas", "polars", "arrow"])
def test_estimator_preserves_large_integers(container, expected):
    scores = PCA(2, missing="estimate").fit(CONTAINERS[container]).transform(CONTAINERS[container])
    assert_allclose(scores, expected.transform(FLOATS), atol=0.05)


def test_netcdf_fill_values_are_imputed_along_any_axis(tmp_path, expected):
    with netCDF4.Dataset(tmp_path / "X.nc", "w") as file:
        for name, size in {"row": 100, "feature": 3, "outer": 4, "inner": 25}.items():
            file.createDimension(name, size)
        rows = file.createVariable("rows", "i8", ("row", "feature"), chunksizes=(30, 3))
        cube = file.createVariable("cube", "i8", ("outer", "feature", "inner"))
        rows[:], cube[:] = INTEGERS, INTEGERS.reshape(4, 25, 3).transpose(0, 2, 1)
        for data in (rows, cube, cube[:]):
            scores, model = anypca.reduce(data, 2, missing="estimate", axis=1)
            scores = np.moveaxis(scores, 1, -1).reshape(100, 2)
            assert_allclose(scores, expected.transform(FLOATS), atol=0.05)
            imputed = np.moveaxis(model.impute(data), 1, -1).reshape(100, 3)
            assert_imputed_exactly(imputed.tolist(), OFFSET, expected)


def test_saved_model_imputes_a_single_row(model, expected, tmp_path):
    model.save(tmp_path / "model")
    loaded = anypca.load(tmp_path / "model")
    for row in (INTEGERS[1], CONTAINERS["pandas"].iloc[1]):
        assert_allclose(loaded.transform(row), expected.transform(FLOATS[1]), atol=0.05)
        assert list(loaded.impute(row)) == list(model.impute(INTEGERS)[1])


def test_constant_column_is_imputed_and_unobserved_column_stays_masked(expected):
    constant = np.ma.MaskedArray(np.full((100, 2), OFFSET[0]), np.c_[MASK[:, 0], [True] * 100])
    data = np.ma.hstack([INTEGERS, constant])
    model = anypca.fit(data, 2, missing="estimate")
    assert_allclose(model.explained_variance, expected.explained_variance, rtol=1e-2)
    assert model.impute(data)[:, 3:].tolist() == [[OFFSET[0], None]] * 100


def test_complete_integer_array_is_returned_unchanged(model):
    for data in (INTEGERS.data, torch.from_numpy(INTEGERS.data)):
        imputed = model.impute(data)
        assert type(imputed) is type(data)
        assert imputed.tolist() == data.tolist()
        assert not np.shares_memory(np.asarray(imputed), INTEGERS.data)
    assert (
        anypca.fit(SMALL_INTEGERS, 2).impute(np.ma.MaskedArray(SMALL_INTEGERS, MASK)).dtype
        == np.float64
    )


@pytest.mark.parametrize("dtype", [np.dtype("int64"), np.dtype("uint64")])
def test_rounding_is_clipped_to_the_dtype(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    offsets = np.array([high, high, high, low, low, low], float)
    actual = round_to_integers(np.array([-3.2, 5, 1e9, 3.2, -5, -1e9]), offsets, dtype)
    assert actual.tolist() == [high - 2, high, high, low + 3, low, low]


@pytest.mark.parametrize("library", ["pandas", "pandas-nullable", "polars", "arrow"])
def test_frame_keeps_its_other_columns_dtypes_and_order(library):
    columns = {
        "label": [f"row {i}" for i in range(100)],
        "v": pa.array(np.float32(FLOATS[:, 2] / 7), from_pandas=True),
        "time": SMALL_INTEGERS[:, 0] + OFFSET[0],
        "outside": pa.array(FLOATS[:, 0], from_pandas=True),
        "flag": SMALL_INTEGERS[:, 0] > 50,
        "u": pa.array(np.ma.MaskedArray(SMALL_INTEGERS[:, 1].astype(np.int16), MASK[:, 1])),
    }
    table, features = pa.table(columns), ["time", "u", "v", "flag"]
    convert = {
        "pandas": lambda table: table.to_pandas().set_axis([7] * 100),
        "pandas-nullable": lambda table: table.to_pandas().convert_dtypes(),
        "polars": pl.DataFrame,
        "arrow": pa.table,
    }[library]
    model, frame = (
        anypca.fit(convert(table.select(features)), 2, missing="estimate"),
        convert(table),
    )
    imputed = model.impute(frame)
    assert type(imputed) is type(frame)
    assert frame.equals(convert(table))
    for name in ("label", "time", "outside", "flag"):
        assert imputed[name].equals(frame[name])
    if library.startswith("pandas"):
        assert imputed.index.equals(frame.index)
    result = pl.DataFrame(imputed)
    assert result.columns == list(columns)
    assert result["v"].dtype == pl.Float32
    matrix = np.c_[
        SMALL_INTEGERS[:, 0], FLOATS[:, 1], np.float32(FLOATS[:, 2] / 7), columns["flag"]
    ]
    reference = anypca.fit(matrix, 2, missing="estimate").impute(matrix)[:, 1:3]
    actual = result.select("u", "v").to_numpy()
    assert_array_equal(actual[~MASK[:, 1:]], matrix[:, 1:3][~MASK[:, 1:]])
    assert_allclose(actual, reference, atol=0.05)


def test_imputed_frame_shares_no_memory_with_its_input():
    frame = pd.DataFrame({"id": np.arange(100), "x": FLOATS[:, 0], "y": FLOATS[:, 1]})
    imputed = anypca.fit(frame[["x", "y"]], 1, missing="estimate").impute(frame)
    imputed.loc[0, "id"] = -1
    assert frame.loc[0, "id"] == 0


def test_pandas_row_keeps_its_labels():
    frame = pd.DataFrame(FLOATS, columns=list("tuv"))
    model = anypca.fit(frame, 2, missing="estimate")
    row = frame.assign(label="x").iloc[1][::-1]
    imputed, residual = model.impute(row), model.residual(row)
    assert list(imputed.index) == ["label", "v", "u", "t"]
    assert imputed.to_dict() == pytest.approx({"label": "x", **model.impute(frame).iloc[1]})
    pd.testing.assert_series_equal(residual, model.residual(frame).iloc[1])


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame])
def test_microsecond_timestamps_with_nulls_are_not_rounded(library, expected):
    integers = np.ma.MaskedArray(SMALL_INTEGERS + 1_700_000_000_000_001, MASK)
    frame = library(pa.table([pa.array(column) for column in integers.T], list("tuv")).to_pydict())
    model = anypca.fit(frame, 2, missing="estimate")
    assert_allclose(model.explained_variance, expected.explained_variance, rtol=1e-2)
    assert_array_equal(model.impute(frame).to_numpy()[~MASK], integers.data[~MASK])
