"""Object, all-null, sparse and list columns give the result of the equivalent matrix."""

import tracemalloc
from decimal import Decimal

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import anypca
from anypca.sklearn import PCA, IncrementalPCA, TruncatedSVD
from benchmarks.datasets import make_power_law

X = make_power_law(60, 4, "float64")
NAMES = list("abcd")
INCOMPLETE = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)
FRAME_TYPES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}


def assert_same_fit(data, matrix, **options):
    expected_scores, expected = anypca.reduce(matrix, 2, **options)
    scores, model = anypca.reduce(data, 2, **options)
    assert_allclose(model.explained_variance, expected.explained_variance, rtol=1e-5)
    for actual in (scores, model.transform(data), expected.transform(data)):
        assert_allclose(np.asarray(actual), expected_scores, atol=1e-5)
    for estimator in [PCA] if options else [PCA, IncrementalPCA, TruncatedSVD]:
        expected_scores = estimator(2, **options).fit_transform(matrix)
        assert_allclose(
            estimator(2, **options).fit(data).transform(data), expected_scores, atol=1e-5
        )


@pytest.mark.parametrize(
    "record",
    [
        pd.DataFrame([{"a": 1.0, "b": None, "c": 2.0, "d": 3.0}]),
        pd.DataFrame({"a": [1.0], "b": [pd.NA], "c": 2.0, "d": 3.0}),
        pd.DataFrame({"a": [1.0], "b": pd.array([None], "string"), "c": 2.0, "d": 3.0}),
        pd.DataFrame({"a": [1.0], "b": pd.array([None], "null[pyarrow]"), "c": 2.0, "d": 3.0}),
        pl.DataFrame([{"a": 1.0, "b": None, "c": 2.0, "d": 3.0}]),
        pl.read_csv(b"a,b,c,d\n1.0,,2.0,3.0\n"),
        pa.Table.from_pylist([{"a": 1.0, "b": None, "c": 2.0, "d": 3.0}]),
    ],
)
def test_all_null_column_is_nan(record):
    frame, row = pd.DataFrame(INCOMPLETE, columns=NAMES), np.array([[1, np.nan, 2, 3]])
    model = anypca.fit(frame, 2, missing="estimate")
    assert_allclose(np.asarray(model.transform(record)), model.transform(row))
    assert_allclose(nw.from_native(model.impute(record)).to_numpy(), model.impute(row))
    estimator = PCA(2, missing="estimate").fit(frame)
    assert_allclose(estimator.transform(record), model.transform(row))
    with pytest.raises(ValueError, match="missing value at row 0, column 'b'"):
        anypca.fit(frame.dropna(), 2).transform(record)


@pytest.mark.parametrize("library", FRAME_TYPES)
def test_fit_with_all_null_column(library):
    frame = FRAME_TYPES[library]({"none": [None] * 60, **dict(zip(NAMES, X.T, strict=True))})
    assert_same_fit(frame, np.c_[np.full(60, np.nan), X], missing="estimate")


@pytest.mark.parametrize(
    "data",
    [
        pd.DataFrame(X).astype(object),
        pd.DataFrame(X).map(Decimal),
        pd.DataFrame(X).astype({1: object}),
        X.astype(object),
        [[*map(Decimal, row)] for row in X],
        pl.DataFrame([pl.Series(NAMES[j], list(X[:, j]), pl.Object) for j in range(4)]),
    ],
)
def test_object_numbers_are_floats(data):
    assert_same_fit(data, X)


def test_object_nulls_are_nan():
    frame = pd.DataFrame(INCOMPLETE).fillna(-999).replace(-999, pd.NA)
    nested = [[None if np.isnan(value) else value for value in row] for row in INCOMPLETE]
    masked = np.ma.MaskedArray(X.astype(object), np.isnan(INCOMPLETE))
    for data in (frame, frame.to_numpy(), nested, masked):
        assert_same_fit(data, INCOMPLETE, missing="estimate")
        with pytest.raises(ValueError, match='missing="estimate"'):
            anypca.fit(data)


def test_object_row_and_weights():
    frame = pd.DataFrame(X, columns=NAMES).assign(flag=X[:, 0] > 0)
    matrix, weights = frame.to_numpy(float), np.arange(60) % 3
    for model in (anypca.fit(frame, 2), anypca.fit(matrix, 2)):
        assert_allclose(model.transform(frame.iloc[0]), model.transform(matrix[0]))
        assert_allclose(
            model.transform([frame.iloc[0], frame.iloc[1]]), model.transform(matrix[:2])
        )
    actual = anypca.fit(frame, 2, weights=pd.Series(weights, dtype=object))
    assert_allclose(actual.mean, np.average(matrix, 0, weights))


@pytest.mark.parametrize("item", ["1.5", 1j, np.timedelta64(1, "s"), pd.Timestamp(0), [1.0]])
def test_error_names_object_column_with_non_numeric_item(item):
    frame = pd.DataFrame({"a": X[:, 0], "b": pd.Series([item, *X[1:, 1]], dtype=object)})
    with pytest.raises(TypeError, match="not stored as plain numbers: 'b'"):
        anypca.fit(frame)


@pytest.mark.parametrize("dense_columns", [0, 2])
@pytest.mark.parametrize("dtype", [bool, "int64", "float32"])
def test_sparse_dummies_match_dense_frame(dense_columns, dtype):
    frame = pd.DataFrame(X[:, :dense_columns], columns=NAMES[:dense_columns])
    frame["group"] = np.repeat(list("uvwx"), [30, 15, 10, 5])
    sparse, dense = (pd.get_dummies(frame, sparse=flag, dtype=dtype) for flag in (True, False))
    assert_same_fit(sparse, dense)
    assert_same_fit(sparse, dense, missing="estimate")
    model = anypca.fit(dense, 2, solver="gram")
    assert_allclose(anypca.fit(sparse, 2, solver="gram").components, model.components, atol=1e-6)
    assert_allclose(model.transform(sparse.iloc[:, ::-1]), model.transform(dense), atol=1e-6)


@pytest.mark.parametrize("fill_value", [np.nan, 0.0, 1.0])
def test_sparse_fill_value_is_used(fill_value):
    matrix = np.where(X > 1, 1.0, np.where(X < -1, 0.0, INCOMPLETE))
    frame = pd.DataFrame(matrix).astype(pd.SparseDtype(float, fill_value))
    assert_same_fit(frame, matrix, missing="estimate")
    model = anypca.fit(frame, 2, missing="estimate")
    assert list(model.impute(frame).dtypes) == list(frame.dtypes)
    assert_allclose(model.impute(frame).to_numpy(), model.impute(matrix))
    assert_allclose(model.transform(frame.iloc[3]), model.transform(matrix[3]))


def make_list_columns(matrix, null_rows=()):
    rows = [None if i in null_rows else row for i, row in enumerate(matrix)]
    lists = [row if row is None else [None if v != v else v for v in row.tolist()] for row in rows]
    inner = pa.from_numpy_dtype(matrix.dtype)
    variable, fixed = pa.array(lists, pa.list_(inner)), pa.array(lists, pa.list_(inner, 4))
    tensor = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(inner, [4]), fixed)
    return {
        "pandas-arrays": pd.Series(rows),
        "pandas-lists": pd.Series(lists),
        "pandas-arrow": pd.Series(variable, dtype=pd.ArrowDtype(variable.type)),
        "numpy-objects": pd.Series(rows).to_numpy(),
        "polars-list": pl.Series(variable),
        "polars-array": pl.concat([pl.Series(fixed)[:25], pl.Series(fixed)[25:]], rechunk=False),
        "arrow-list": variable,
        "arrow-large-list": variable.cast(pa.large_list(inner)),
        "arrow-fixed": pa.chunked_array([fixed[:25], fixed[25:]]),
        "arrow-tensor": tensor,
    }


LIST_CONTAINERS = list(make_list_columns(X))


def make_frame(container, column):
    return FRAME_TYPES[container.split("-")[0].replace("numpy", "pandas")]({"embedding": column})


@pytest.mark.parametrize("container", LIST_CONTAINERS)
def test_list_column_is_a_matrix(container):
    matrix = X.astype(np.float64 if container == "pandas-lists" else np.float32)
    column = make_list_columns(matrix)[container]
    frame = make_frame(container, column)
    for data in (column, frame):
        assert_same_fit(data, matrix)
    scores, model = anypca.reduce(frame, 2, solver="gram")
    assert type(scores) is type(frame)
    assert model.components.dtype == matrix.dtype
    assert model.feature_names is None
    assert model.transform(column[7:9]).shape == (2, 2)
    for data in [frame] if container == "numpy-objects" else [frame, column]:
        streamed = anypca.fit([data[:20], data[20:]], 2)
        assert_allclose(streamed.components, model.components, atol=1e-5)


@pytest.mark.parametrize("container", LIST_CONTAINERS)
def test_nulls_in_list_column_are_missing(container):
    column, matrix = make_list_columns(INCOMPLETE, (0, 31))[container], INCOMPLETE.copy()
    matrix[[0, 31]] = np.nan
    assert_same_fit(column, matrix, missing="estimate")
    model, frame = anypca.fit(X, 2), make_frame(container, column)
    imputed = nw.from_native(model.impute(frame))
    assert_allclose(imputed["embedding"].to_list(), model.impute(matrix))
    with pytest.raises(ValueError, match="missing value at row 0, column 0"):
        model.transform(frame)


@pytest.mark.parametrize("library", FRAME_TYPES)
def test_list_column_errors(library):
    create_frame = FRAME_TYPES[library]
    with pytest.raises(ValueError, match="lengths differ: 2 at row 0, and 1 at row 2"):
        anypca.fit(create_frame({"embedding": [[1.0, 2.0], None, [3.0]]}))
    frame = create_frame({"id": np.arange(60), "embedding": X.tolist()})
    with pytest.raises(TypeError, match=r"'embedding'.*pass it alone, as X\[label\]"):
        anypca.fit(frame)
    assert_allclose(anypca.fit(frame["embedding"]).mean, X.mean(axis=0))


def test_list_series_weights_are_matched_by_index():
    weights = pd.Series(np.arange(60.0))
    model = anypca.fit(pd.Series(list(X)), 2, weights=weights[::-1])
    assert_allclose(model.mean, np.average(X, 0, weights))


@pytest.mark.parametrize("container", ["sparse", "objects", "arrow"])
def test_fit_does_not_copy_large_columns(container):
    part = np.random.default_rng(0).random((1000, 200), np.float32)
    if container == "sparse":
        data = pd.get_dummies(np.arange(100_000) % 200, sparse=True).assign(x=np.float32(1))
    elif container == "objects":
        data = pd.Series(list(part) * 100)
    else:
        data = pa.chunked_array([pa.FixedSizeListArray.from_arrays(part.ravel(), 200)] * 100)
    tracemalloc.start()
    model = anypca.fit(data, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * part.nbytes / 2
    assert model.n_samples == 100_000
