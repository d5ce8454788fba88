"""A DataArray is read as the array that it holds."""

import re

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import anypca
from benchmarks.datasets import make_power_law
from tests.contract import assert_contract, assert_streamed, make_noise

X = make_power_law(3000, 40)


def test_in_memory_array_works_as_input_weights_and_output():
    weights, out = np.arange(3000) % 3, xr.DataArray(np.zeros((3000, 5), np.float32))
    scores, model = anypca.reduce(xr.DataArray(X), 5, weights=xr.DataArray(weights))
    assert_array_equal(scores, anypca.reduce(X, 5, weights=weights).scores)
    assert model.transform(xr.DataArray(X), out=out) is out
    assert_array_equal(out, scores)


@pytest.mark.parametrize(
    "fit",
    [
        lambda Z: anypca.fit(Z, 3),
        lambda Z: anypca.reduce(Z, 3).model,
        lambda Z: anypca.fit([Z], 3),
        lambda Z: anypca.fit(anypca.Moments().update(Z), 3),
        lambda Z: anypca.fit(Z, 3, weights=xr.DataArray(da.ones(3000))),
    ],
)
def test_lazy_scores_are_computed_once(fit):
    reads, first_model = [], anypca.fit(X, 20)
    rows = da.from_array(X, (1000, -1)).map_blocks(lambda b: reads.append(1) or b, meta=X[:0])
    Z = xr.DataArray(first_model.transform(rows))
    model = fit(Z)
    assert_streamed(first_model.transform(X), model)
    for method in (model.transform, model.reconstruction_error, model.score_samples):
        assert isinstance(method(Z), da.Array)
    assert len(reads) == 3


def test_a_file_is_not_loaded(tmp_path):
    encoding = {"v": {"zlib": True, "chunksizes": (700, 40)}}
    xr.DataArray(X, name="v").to_netcdf(tmp_path / "X.nc", encoding=encoding)
    with xr.open_dataarray(tmp_path / "X.nc") as stored:
        scores, model = anypca.reduce(stored, 5)
        assert_allclose(model.reconstruction_error(stored), model.reconstruction_error(X), 1e-4)
        assert not stored.variable._in_memory
    assert_contract(X, model, scores)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(("shape", "widths"), [((20, 3, 4), [12, 4]), ((20,), [1])])
def test_reshape_hint_works(shape, widths, is_lazy):
    array = xr.DataArray(make_noise(*shape), dims=["time", "y", "x"][: len(shape)])
    array = array.chunk() if is_lazy else array
    with pytest.raises(ValueError, match="2-D") as error:
        anypca.reduce(array)
    hints = re.findall(r"(X\.\w+\(.*?) if ", str(error.value))
    assert [anypca.fit(eval(hint, {"X": array})).n_features for hint in hints] == widths


def test_hint_for_a_dataset_works():
    dataset = xr.Dataset({name: ("row", X[:, j]) for j, name in enumerate("abc")})
    with pytest.raises(TypeError, match=r"X.to_dataarray\(\).T"):
        anypca.fit(dataset)
    assert_contract(X[:, :3], anypca.fit(dataset.to_dataarray().T))
