"""A DataArray's features and weights are matched by label."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import anypca
import anypca.torch
from anypca.sklearn import PCA, IncrementalPCA, TruncatedSVD
from benchmarks.datasets import make_power_law

X = make_power_law(60, 5, "float64")
NAMES, TIMES = list("abcde"), pd.date_range("2020", periods=60)
ARRAY = xr.DataArray(X, {"time": TIMES, "band": NAMES})
SHUFFLED = ARRAY.isel(band=[3, 0, 4, 2, 1])
WEIGHTS = xr.DataArray(np.arange(60.0) % 7, {"time": TIMES})
CUBE = xr.DataArray(
    X.reshape(6, 10, 5), {"y": np.arange(6), "x": np.arange(10), "band": NAMES}
).transpose("y", "band", "x")


@pytest.mark.parametrize("storage", ["memory", "dask", "file"])
def test_features_are_matched_by_coordinate(storage, tmp_path):
    model = anypca.fit(ARRAY, 2)
    shuffled = SHUFFLED.chunk(time=25) if storage == "dask" else SHUFFLED
    if storage == "file":
        shuffled.to_netcdf(tmp_path / "X.nc")
        shuffled = xr.open_dataarray(tmp_path / "X.nc")
    assert model.feature_names == tuple(NAMES)
    for method in (model.transform, model.reconstruction_error, model.score_samples):
        assert_allclose(method(shuffled), method(X))
        assert_allclose(method(shuffled[3]), method(X[3]))
    monitor, expected = anypca.Monitor(model, shuffled), anypca.Monitor(model, X)
    assert_allclose(monitor.q_limit, expected.q_limit)
    assert_allclose(monitor.check(shuffled).q, expected.check(X).q)
    shuffled.close()


def test_frames_and_coordinates_match_each_other(tmp_path):
    anypca.fit(ARRAY, 2).save(tmp_path / "model")
    model = anypca.load(tmp_path / "model")
    assert_allclose(model.transform(SHUFFLED.to_pandas()), model.transform(X))
    assert_allclose(anypca.fit(ARRAY.to_pandas(), 2).transform(SHUFFLED), model.transform(X))
    assert_allclose(model.transform([ARRAY[0], SHUFFLED[1]]), model.transform(X[:2]))
    assert_allclose(model.transform(SHUFFLED.drop_vars("band")), model.transform(SHUFFLED.data))


def test_other_labels_are_rejected():
    model = anypca.fit(ARRAY[:5], 2)
    for other in (ARRAY.assign_coords(band=list("abcdz")), ARRAY[:5].T):
        with pytest.raises(ValueError, match=r"lacks the columns.*by position"):
            model.transform(other)
    repeated = ARRAY.assign_coords(band=list("aabcd"))
    model = anypca.fit(repeated, 2)
    assert_allclose(model.transform(repeated), model.transform(X))
    with pytest.raises(ValueError, match="repeats the columns 'a'"):
        model.transform(repeated[:, ::-1])


@pytest.mark.parametrize("method", ["impute", "residual", "contributions"])
def test_unlabeled_result_needs_the_fitted_order(method):
    model = anypca.fit(ARRAY, 2)
    call = getattr(anypca.Monitor(model, X) if method == "contributions" else model, method)
    with pytest.raises(ValueError, match="no labels") as error:
        call(SHUFFLED)
    hint = str(error.value).partition("Pass ")[2].removesuffix(".")
    assert_allclose(call(eval(hint, {"X": SHUFFLED, "model": model})), call(X))


def test_stacked_coordinate():
    stacked = CUBE.stack(point=("band", "x"))
    model = anypca.fit(stacked, 2)
    flipped = CUBE[..., ::-1].stack(point=("band", "x"))
    assert_allclose(model.transform(flipped), model.transform(stacked.data))


def test_scores_are_matched_by_coordinate():
    scores, model = anypca.reduce(ARRAY, 2)
    swapped = xr.DataArray(scores[:, ::-1], {"time": TIMES, "mode": ["PC2", "PC1"]})
    assert_allclose(model.inverse_transform(swapped), model.inverse_transform(scores))
    assert_allclose(PCA(2).fit(X).inverse_transform(swapped), model.inverse_transform(scores))


def test_batches_are_matched_by_coordinate():
    first, second = ARRAY[:25], SHUFFLED[25:]
    merged = anypca.Moments().update(first).merge(anypca.Moments().update(second))
    rows = iter([first, [*second[:9], *ARRAY[34:]]])
    for data in ([first, second], rows, anypca.Moments().update(first).update(second), merged):
        assert_allclose(anypca.fit(data, 2).components, anypca.fit(X, 2).components)


@pytest.mark.parametrize("data", [ARRAY, ARRAY.chunk(time=25), ARRAY.to_pandas()])
@pytest.mark.parametrize("weights", [WEIGHTS[::-1], WEIGHTS.to_series()[::-1]])
def test_weights_are_matched_by_label(data, weights):
    expected = np.average(X, 0, WEIGHTS.data)
    assert_allclose(anypca.fit(data, 2, weights=weights).mean, expected)
    assert_allclose(anypca.Moments().update(data, weights).mean, expected)
    with pytest.raises(ValueError, match="by index, but lacks"):
        anypca.fit(data, 2, weights=weights[1:])


def test_feature_weights_are_matched_by_label():
    weights = xr.DataArray(np.arange(1.0, 6), {"band": NAMES})
    for data in (ARRAY, ARRAY.to_pandas()):
        for shuffled in (weights[::-1], weights.to_series()[::-1]):
            assert_allclose(anypca.fit(data, feature_weights=shuffled).feature_weights, weights)


def test_features_and_weights_with_another_axis():
    weights = xr.DataArray(WEIGHTS.data.reshape(6, 10), {"y": CUBE.y, "x": CUBE.x})
    model = anypca.fit(CUBE, 2, axis=1, weights=weights[::-1].T)
    assert model.feature_names == tuple(NAMES)
    assert_allclose(model.mean, np.average(X, 0, WEIGHTS.data))
    assert_allclose(model.transform(CUBE[:, ::-1]), model.transform(CUBE.data))
    assert_allclose(anypca.fit(ARRAY.T, 2, axis=0, weights=WEIGHTS[::-1]).mean, model.mean)
    model = anypca.fit([CUBE[:3], CUBE[3:, ::-1]], 2, axis=1)
    assert_allclose(model.mean, X.mean(axis=0))
    layer = anypca.torch.PCA(5, 2, dim=1).double().partial_fit(CUBE[:3], weights[::-1])
    layer.partial_fit(CUBE[3:, ::-1], weights.T).finalize()
    assert_allclose(layer.model.mean, np.average(X, 0, WEIGHTS.data))
    expected = anypca.Monitor(model, CUBE.data).q_limit
    assert_allclose(anypca.Monitor(model, CUBE[:, ::-1]).q_limit, expected)


def test_stack_is_checked_by_coordinate():
    stack = CUBE.transpose("y", "x", "band")
    weights = xr.DataArray(WEIGHTS.data.reshape(6, 10), {"y": CUBE.y, "x": CUBE.x})
    models = anypca.fit_each(stack, 2, weights=weights[::-1, ::-1].T)
    assert_allclose(models.mean, anypca.fit_each(stack.data, 2, weights=weights.data).mean)
    models = pickle.loads(pickle.dumps(models.to_numpy()))
    assert_allclose(models.transform(stack), models.transform(stack.data))
    assert_allclose(models[2].transform(stack[2, :, ::-1]), models.transform(stack)[2])
    for subset, other in [(models, stack[::-1]), (models[:3], stack[:3, :, ::-1])]:
        with pytest.raises(ValueError, match=r"coordinate '(y|band)'.*X\.sel"):
            subset.transform(other)


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA, TruncatedSVD])
def test_estimator_rejects_another_order(estimator):
    fitted = estimator(2).fit(ARRAY)
    with pytest.raises(ValueError, match=r"coordinate 'band'.*X\.sel"):
        fitted.transform(SHUFFLED)
    assert_allclose(fitted.transform(SHUFFLED.sel(band=NAMES)), fitted.transform(X))
    assert fitted.fit(X).transform(SHUFFLED).shape == (60, 2)


def test_estimator_rejects_weights_in_another_order():
    with pytest.raises(ValueError, match="another order"):
        PCA(2).fit(ARRAY, sample_weight=WEIGHTS[::-1])
