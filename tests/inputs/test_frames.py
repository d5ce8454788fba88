"""pandas, Polars and Arrow frames as inputs and results, with columns matched by name."""

import datetime
import pickle
import tracemalloc
from decimal import Decimal

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import anypca
from benchmarks.datasets import make_planted, make_power_law
from tests.contract import assert_contract, assert_streamed

X = make_power_law(200, 5, "float64")
NAMES = ("a", "b", "c d", "$e$", "é")
COLUMNS = dict(zip(NAMES, X.T, strict=True))
SHUFFLED = {name: COLUMNS[name] for name in sorted(NAMES)}


@pytest.fixture(params=[pd.DataFrame, pl.DataFrame, pa.table], ids=["pandas", "polars", "arrow"])
def create_frame(request):
    return request.param


def read_names_and_values(frame):
    frame = nw.from_native(frame)
    return frame.columns, frame.to_numpy()


def test_scores_have_the_frame_type_of_the_input(create_frame):
    frame = create_frame(COLUMNS)
    scores, model = anypca.reduce(frame, 3, scale=True)
    assert type(scores) is type(frame)
    assert read_names_and_values(scores)[0] == ["PC1", "PC2", "PC3"]
    assert model.feature_names == NAMES
    assert type(model.components) is np.ndarray
    assert_contract(X, model, read_names_and_values(scores)[1], scale=True)
    for copy in (model.truncate(2), model.to_numpy(), pickle.loads(pickle.dumps(model))):
        assert copy.feature_names == NAMES
    assert anypca.fit(X).feature_names is None


def test_every_method_matches_columns_by_name_and_ignores_others(create_frame):
    model, frame = (
        anypca.fit(create_frame(COLUMNS), 3),
        create_frame({"label": ["x"] * 200, **SHUFFLED}),
    )
    assert_allclose(read_names_and_values(model.transform(frame))[1], model.transform(X))
    assert_allclose(model.transform(frame, out=np.empty((200, 3))), model.transform(X))
    assert_allclose(model.reconstruction_error(frame), model.reconstruction_error(X))
    assert_allclose(model.score_samples(frame), model.score_samples(X))

    Z = model.transform(X)
    names, rows = read_names_and_values(
        model.inverse_transform(create_frame({"PC3": Z[:, 2], "PC1": Z[:, 0], "PC2": Z[:, 1]}))
    )
    assert names == list(NAMES)
    assert_allclose(rows, model.inverse_transform(Z))


def test_model_without_names_matches_frame_by_position(create_frame):
    model = anypca.fit(X, 2)
    scores = model.transform(create_frame(COLUMNS), dtype="float32")
    assert_allclose(
        read_names_and_values(scores)[1], model.transform(X).astype(np.float32), strict=True
    )
    assert read_names_and_values(model.inverse_transform(scores))[0] == [
        "x0",
        "x1",
        "x2",
        "x3",
        "x4",
    ]


def test_error_names_absent_columns(create_frame):
    model = anypca.fit(create_frame(COLUMNS), 2)
    with pytest.raises(ValueError, match=r"lacks the columns 'b', '\$e\$'.*by name"):
        model.transform(create_frame(dict.fromkeys(("a", "c d", "é", "y", "z"), X[:, 0])))


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020", periods=200, name="day"),
        pd.MultiIndex.from_product([[3, 3], range(100)]),
    ],
)
def test_results_keep_the_row_index(index):
    frame = pd.DataFrame(X, index)
    scores, model = anypca.reduce(frame, 2)
    restored, errors = model.inverse_transform(scores), model.reconstruction_error(frame)
    for result in (scores, model.transform(frame), restored, errors):
        pd.testing.assert_index_equal(result.index, index)
    assert_allclose(((frame - restored) ** 2).sum(axis=1), errors)
    assert_allclose(model.transform(frame[[4, 3, 2, 1, 0]]), scores)


def test_a_row_of_a_frame_is_matched_by_name():
    model, row = anypca.fit(pd.DataFrame(COLUMNS), 2), pd.DataFrame({"id": "x", **SHUFFLED}).iloc[7]
    assert_allclose(model.transform(row), model.transform(X[7]))


def test_mixed_and_nullable_dtypes():
    integers = np.round(abs(X) * 10)
    integers[:, 4] = integers[:, 4] % 2
    frames = [
        pd.DataFrame(integers).astype(dict(enumerate(dtypes)))
        for dtypes in (
            ["int64", "float32", "uint8", "float16", "bool"],
            ["Int64", "Float32", "UInt8", "Float64", "boolean"],
            ["int64[pyarrow]", "float[pyarrow]", "uint64", "float64", "bool[pyarrow]"],
        )
    ]
    dtypes = [pl.Int128, pl.Float32, pl.UInt8, pl.Decimal(10, 2), pl.Boolean]
    frames.append(
        pl.DataFrame([pl.Series(f"{j}", integers[:, j]).cast(t) for j, t in enumerate(dtypes)])
    )
    for frame in frames:
        scores, model = anypca.reduce(frame, 4)
        assert_contract(integers, model, scores.to_numpy())
        assert model.components.dtype == np.float64


def test_narrow_dtypes_give_float32_scores(create_frame):
    frame = create_frame({"a": np.float32(X[:, 0]), "b": np.int16(X[:, 1] * 9), "c": X[:, 2] > 0})
    assert read_names_and_values(anypca.reduce(frame, 2).scores)[1].dtype == np.float32


@pytest.mark.parametrize(
    "value", ["text", "1.5", datetime.datetime(2020, 1, 1), datetime.timedelta(1)]
)
def test_error_names_non_numeric_column(create_frame, value):
    with pytest.raises(TypeError, match=r"not stored as plain numbers: 'when'.*Drop them"):
        anypca.fit(create_frame({**COLUMNS, "when": [value] * 200}))


@pytest.mark.parametrize("value", [1, 1.5, True])
def test_error_locates_missing_value(create_frame, value):
    frame = create_frame({**COLUMNS, "partial": [value] * 150 + [None] * 50})
    if create_frame is pd.DataFrame:
        frame = frame.convert_dtypes()
    model = anypca.fit(frame[:150], 2)
    for call in (anypca.fit, anypca.Moments().update, model.transform, model.score_samples):
        with pytest.raises(ValueError, match="missing value at row 150, column 'partial'"):
            call(frame)
    scores = anypca.reduce(frame, 2, weights=np.arange(200) < 150).scores
    assert_allclose(
        read_names_and_values(scores)[1][:150],
        read_names_and_values(model.transform(frame[:150]))[1],
    )


def test_repeated_names_and_lazy_or_empty_frames():
    with pytest.raises(ValueError, match="repeats the columns 'a'"):
        anypca.fit(pd.DataFrame(X, columns=list("abcda")))
    with pytest.raises(TypeError, match=r"lazy.*Collect"):
        anypca.fit(pl.LazyFrame(COLUMNS))
    with pytest.raises(ValueError, match="no columns"):
        anypca.fit(pd.DataFrame())
    model = anypca.fit(pd.DataFrame(COLUMNS), 2)
    for empty in (pd.DataFrame(COLUMNS)[:0], pl.DataFrame(COLUMNS)[:0]):
        assert model.transform(empty).shape == (0, 2)


@pytest.mark.parametrize("series", [pd.Series, pl.Series])
def test_weights_as_a_series(series):
    weights = np.arange(200) % 3
    assert_contract(
        X, anypca.fit(pl.DataFrame(COLUMNS), 2, weights=series(weights)), weights=weights
    )


def test_batches_and_merges_are_matched_by_name(create_frame):
    first, second = create_frame(COLUMNS)[:80], create_frame(SHUFFLED)[80:]
    merged = anypca.Moments().update(first).merge(anypca.Moments().update(second))
    for source in ([first, second], pickle.loads(pickle.dumps(merged))):
        model = anypca.fit(source, 3)
        assert model.feature_names == NAMES
        assert_streamed(X, model)
    layer = anypca.torch.PCA(5, 3).double().fit([first, second])
    assert_allclose(layer(torch.from_numpy(X)), model.transform(X), atol=1e-9)
    with pytest.raises(ValueError, match="6 features, but those before had 5"):
        merged.update(create_frame({**COLUMNS, "new": X[:, 0]}))


@pytest.mark.parametrize("solver", ["gram", "svd", "iterative"])
def test_each_solver_reads_separate_columns(solver):
    wide = make_power_law(30, 200)
    scores, model = anypca.reduce(pl.from_numpy(wide, orient="row"), 5, solver=solver)
    assert_contract(wide, model, scores.to_numpy())


def test_fit_does_not_copy_the_frame(create_frame):
    data = make_planted(100_000, 200)
    frame = create_frame({f"{j}": column for j, column in enumerate(data.T.copy())})
    tracemalloc.start()
    model = anypca.fit(frame, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.nbytes / 3
    assert_array_equal(model.n_samples, len(data))


@pytest.mark.parametrize(
    "columns", [[0.1, 0.2, 0.3, 0.4, 0.5], pd.MultiIndex.from_product([["a"], range(5)])]
)
def test_non_string_labels_survive_save_and_load(columns, tmp_path):
    frame = pd.DataFrame(X, columns=columns)
    anypca.fit(frame, 5).save(tmp_path / "model")
    model = anypca.load(tmp_path / "model")
    assert_allclose(
        frame - model.inverse_transform(model.transform(frame.iloc[:, ::-1])), 0, atol=1e-9
    )


def test_scores_are_matched_by_name():
    scores, model = anypca.reduce(pd.DataFrame(COLUMNS), 3)
    assert_allclose(
        model.inverse_transform(scores.iloc[3][::-1]), model.inverse_transform(scores).iloc[3]
    )
    with pytest.raises(ValueError, match="lacks the columns 'PC1'"):
        model.truncate(2).inverse_transform(scores[["PC3", "PC2"]])


def test_record_batches_chunks_and_empty_or_repeated_names():
    assert_streamed(X, anypca.fit(iter(pa.table(COLUMNS).to_batches(30)), 3))
    frame = pl.DataFrame({"": X[:, 0], "b": X[:, 1]})
    scores, model = anypca.reduce(pl.concat([frame[:70], frame[70:]], rechunk=False), 2)
    assert_contract(X[:, :2], model, scores.to_numpy())
    assert model.inverse_transform(scores).columns == ["", "b"]
    with pytest.raises(ValueError, match="repeats the columns 'a'"):
        anypca.fit(pa.table([X[:, 0], X[:, 1]], ["a", "a"]))


def test_error_locates_infinity_when_out_is_passed(create_frame):
    model, frame = (
        anypca.fit(create_frame(COLUMNS), 2),
        create_frame({**COLUMNS, "b": np.full(200, np.inf)}),
    )
    with pytest.raises(ValueError, match="infinity at row 0, column 'b'"):
        model.transform(frame, out=np.empty((200, 2)))


def test_a_layer_keeps_names_and_takes_only_tensors(create_frame):
    layer = anypca.torch.PCA(5, 2).fit(create_frame(COLUMNS))
    assert layer.model.feature_names == NAMES
    for each in (layer, anypca.torch.OnlinePCA(5, 2)):
        with pytest.raises(TypeError, match="must be a tensor"):
            each(create_frame(COLUMNS))


@pytest.mark.parametrize("dtype", ["boolean", "Int8", "Float64"])
def test_a_single_nullable_column(dtype):
    with pytest.raises(ValueError, match="missing value at row 2, column 'a'"):
        anypca.fit(pd.DataFrame({"a": [1, 0, None]}, dtype=dtype))


DAYS = pd.date_range("2020-03-27", periods=5)
LABELS = {
    "days": DAYS.rename("day"),
    "nanoseconds": pd.date_range("2020", periods=5, freq="ns"),
    "zoned": DAYS.tz_localize("Europe/Paris"),
    "utc": DAYS.tz_localize("UTC"),
    "dates": pd.Index(DAYS.date),
    "periods": pd.period_range("2020", periods=5, freq="Q"),
    "timedeltas": DAYS - DAYS[0],
    "intervals": pd.interval_range(0.0, 2.5, 5),
    "weeks": pd.interval_range(DAYS[0], periods=5, freq="7D"),
    "levels": pd.MultiIndex.from_product([["a"], DAYS, [True]], names=["site", None, 3]),
    "non-finite": pd.Index([0.5, 1.0, np.nan, np.inf, 3.0]),
    "mixed": pd.Index([b"a", None, Decimal("1.5"), datetime.time(3), datetime.timedelta(1)]),
}


@pytest.mark.parametrize("label_type", LABELS)
def test_labels_of_every_type_round_trip(label_type, tmp_path):
    frame = pd.DataFrame(X, columns=LABELS[label_type])
    reversed_frame = frame.iloc[:, ::-1]
    fitted = anypca.fit(frame, 5)
    fitted.save(tmp_path / "model")
    moments = pickle.loads(pickle.dumps(anypca.Moments().update(frame[:90])))
    streamed = anypca.fit(moments.merge(anypca.Moments().update(reversed_frame[90:])), 5)
    for model in (
        fitted,
        pickle.loads(pickle.dumps(fitted)),
        anypca.load(tmp_path / "model"),
        streamed,
    ):
        restored = model.inverse_transform(model.transform(reversed_frame))
        pd.testing.assert_frame_equal(restored, frame, atol=1e-9, check_freq=False)
        assert_allclose(model.transform(reversed_frame.iloc[0]), model.transform(X[0]))


def test_a_model_that_holds_dates_as_text_still_matches_them():
    frame = pd.DataFrame(X, columns=DAYS)
    model = anypca.fit(frame.rename(columns=str), 2)
    assert_allclose(model.transform(frame.iloc[:, ::-1]), model.transform(X))


def test_weights_are_matched_by_index():
    frame = pd.DataFrame(COLUMNS, index=[f"row {i}" for i in range(200)])
    weights = pd.Series(np.arange(200) % 7, frame.index)
    shuffled = weights.sample(frac=1, random_state=0)
    for model in (
        anypca.fit(frame, 2, weights=shuffled),
        anypca.reduce(frame, 2, weights=shuffled.astype("Float64")).model,
        anypca.fit(anypca.Moments().update(frame[:70], shuffled).update(frame[70:], shuffled), 2),
        anypca.fit(frame.set_axis([0] * 200), 2, weights=weights.set_axis([0] * 200)),
        anypca.fit(pa.table(COLUMNS), 2, weights=pa.table({"w": weights})["w"]),
    ):
        assert_contract(X, model, weights=weights.to_numpy())
    with pytest.raises(ValueError, match=r"by index, but lacks 'row 0'.*to_numpy"):
        anypca.fit(frame, weights=weights.reset_index(drop=True))
    with pytest.raises(ValueError, match="by index, but repeats"):
        anypca.fit(frame, weights=weights.set_axis([0] * 200))


def test_error_hint_for_weights_passed_by_name(create_frame):
    for call in (anypca.fit, anypca.reduce, anypca.Moments().update):
        with pytest.raises(TypeError, match=r"not a name.*frame\['a'\]"):
            call(create_frame(COLUMNS), weights="a")


def test_a_list_of_rows_is_matched_by_name():
    frame = pd.DataFrame(COLUMNS)
    rows = [row[:: (-1) ** i] for i, row in frame.iterrows()]
    assert_contract(X, anypca.fit(rows, 2))
    assert_streamed(X, anypca.fit([frame[:9], rows[9:]], 2))
    model = anypca.fit(frame, 2)
    assert_allclose(model.transform(rows[1:]), model.transform(X[1:]))


@pytest.mark.parametrize("dtypes", [[">f8", ">f4", ">i4", "<i2", ">u2"], [">f4"] * 5])
def test_big_endian_columns(dtypes):
    integers = np.round(abs(X) * 10)
    frame = pd.DataFrame({name: integers[:, j].astype(dtypes[j]) for j, name in enumerate(NAMES)})
    weights = pd.Series(np.arange(200.0).astype(">f8"))
    scores, model = anypca.reduce(frame, 3, weights=weights[::-1])
    assert_contract(
        integers.astype(model.mean.dtype), model, scores.to_numpy(), weights=np.arange(200)
    )
    other = pd.DataFrame({"id": "x", **{name: frame[name] for name in NAMES[::-1]}})
    assert_allclose(model.transform(other), scores, atol=1e-4)
    assert_allclose(model.transform(frame.iloc[3][::-1]), scores.iloc[3], atol=1e-4)


def test_inverse_transform_rejects_feature_labels(create_frame):
    frame = create_frame(COLUMNS)
    for model in (anypca.fit(frame, 5), anypca.fit(X, 5)):
        for features in (frame, create_frame(SHUFFLED), pd.DataFrame(COLUMNS).iloc[0]):
            with pytest.raises(ValueError, match=r"look like features.*result of transform"):
                model.inverse_transform(features)
    with pytest.raises(ValueError, match="look like features"):
        anypca.fit(pd.DataFrame(X), 5).inverse_transform(pd.DataFrame(X))


@pytest.mark.parametrize(
    ("labels", "order"),
    [([0, 1], 1), (["x", "y"], 1), (["pca1", "pca2"], 1), (["pca1", "pca0"], -1), ([1, 0], -1)],
)
def test_inverse_transform_accepts_other_score_labels(labels, order):
    model = anypca.fit(pd.DataFrame(X), 2)
    Z = model.transform(X)
    scores = pd.DataFrame(Z[:, ::order], columns=labels)
    assert_allclose(model.inverse_transform(scores), model.inverse_transform(Z))


def test_model_fitted_to_scores_round_trips():
    first = anypca.reduce(pd.DataFrame(COLUMNS), 3).scores
    second, model = anypca.reduce(first, 3, scale=True)
    assert_allclose(model.inverse_transform(second), first, atol=1e-9)
