"""Features along any axis."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import anypca
from benchmarks.datasets import make_power_law
from tests.array_backends import to_host
from tests.contract import assert_contract, assert_streamed

ROWS = make_power_law(5 * 7 * 9, 6) + np.float32(100)
CHANNELS_LAST = ROWS.reshape(5, 7, 9, 6)
FEATURE_MAPS = np.ascontiguousarray(np.moveaxis(CHANNELS_LAST, -1, 1))


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
@pytest.mark.parametrize("solver", ["auto", "gram", "iterative"])
def test_axis_fit_equals_the_fit_of_flattened_rows(backend, tune_backend, axis, solver):
    X = backend(np.ascontiguousarray(np.moveaxis(CHANNELS_LAST, -1, axis)))
    for array in (X, ROWS):  # so that blocks begin and end anywhere
        tune_backend(array, block_bytes=1000, thin_block_bytes=1000)
    weights = np.arange(len(ROWS)) % 3
    scores, model = anypca.reduce(X, 3, axis=axis, weights=weights.reshape(5, 7, 9), solver=solver)
    assert (model.axis, model.n_samples) == (axis, len(ROWS))
    assert backend.owns_array(scores)
    assert_contract(
        ROWS, model, np.moveaxis(to_host(scores), axis, -1).reshape(-1, 3), weights=weights
    )


def test_methods_use_the_fitted_axis_unless_overridden(backend, tmp_path):
    model, flat_model, X = (
        anypca.fit(FEATURE_MAPS, 3, axis=1),
        anypca.fit(ROWS, 3),
        backend(FEATURE_MAPS),
    )
    model.save(tmp_path / "model")
    for restored in (model, anypca.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        scores = restored.transform(X)
        assert_allclose(
            to_host(scores), np.moveaxis(flat_model.transform(CHANNELS_LAST), -1, 1), atol=1e-4
        )
    assert_allclose(
        to_host(model.inverse_transform(scores)) + to_host(model.residual(X)), FEATURE_MAPS, 1e-6
    )
    assert_allclose(
        to_host(model.score_samples(X)), flat_model.score_samples(CHANNELS_LAST), rtol=1e-4
    )
    assert_allclose(
        to_host(flat_model.reconstruction_error(X, axis=1)),
        model.reconstruction_error(CHANNELS_LAST, axis=-1),
        1e-3,
    )
    out = (
        backend(np.zeros((5, 3, 7, 9), np.float32))
        if backend.name != "numpy"
        else np.zeros((5, 3, 7, 9), "f4")
    )
    assert_allclose(to_host(model.transform(X, out=out)), to_host(scores), atol=1e-5)


def test_streams(backend):
    parts = [backend(FEATURE_MAPS[:2]), backend(FEATURE_MAPS[2:])]
    moments = pickle.loads(pickle.dumps(anypca.Moments(axis=1).update(parts[0]))).update(parts[1])
    for model in (anypca.fit(moments, 3), anypca.fit(((part, None) for part in parts), 3, axis=1)):
        assert model.axis == 1
        assert_streamed(ROWS, model)


def test_files_dask_and_sparse(tmp_path):
    import dask.array as da
    import h5py

    expected = np.moveaxis(anypca.reduce(ROWS, 3).scores.reshape(5, 7, 9, 3), -1, 1)
    with h5py.File(tmp_path / "X.h5", "w") as file:
        X, out = (
            file.create_dataset("X", data=FEATURE_MAPS, chunks=(2, 6, 7, 9)),
            file.create_dataset("Z", expected.shape, "f4", chunks=True),
        )
        scores, model = anypca.reduce(X, 3, axis=1)
        assert_allclose(scores, expected, atol=1e-4)
        assert_allclose(model.transform(X, out=out)[...], expected, atol=1e-4)
    assert_allclose(
        anypca.reduce(da.from_array(FEATURE_MAPS, 3), 3, axis=1).scores.compute(),
        expected,
        atol=1e-4,
    )
    scores, model = anypca.reduce(scipy.sparse.csr_array(ROWS.T), 3, axis=0)
    assert_contract(ROWS, model, scores.T)


def test_gradients_reach_x():
    import torch

    X = torch.from_numpy(FEATURE_MAPS[:1, :, :2, :4].astype(float)).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda X: anypca.reduce(X, 2, axis=1, differentiable=True).scores, X, fast_mode=True
    )


def test_x_is_not_copied_whole():
    X = np.tile(FEATURE_MAPS, (2000, 4, 1, 1))
    tracemalloc.start()
    anypca.reduce(X, 1, axis=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: anypca.fit(FEATURE_MAPS), ValueError, "axis=.*fit_each"),
        (lambda: anypca.fit(FEATURE_MAPS, axis=4), ValueError, r"axis is 4.*\(5, 6, 7, 9\)"),
        (lambda: anypca.fit(FEATURE_MAPS, axis=(1, 2)), TypeError, "one integer"),
        (
            lambda: anypca.fit(FEATURE_MAPS, axis=1, weights=np.ones(5)),
            ValueError,
            r"shape \(5, 7, 9\)",
        ),
        (lambda: anypca.fit(anypca.Moments().update(ROWS), axis=0), ValueError, "to Moments"),
        (
            lambda: anypca.fit(FEATURE_MAPS, axis=1).transform(CHANNELS_LAST),
            ValueError,
            "6 features",
        ),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_ragged_batch_keeps_every_row():
    rows = np.random.default_rng(0).normal(size=(60, 4))
    clips, expected = [rows[:20].T, rows[20:].T], anypca.fit(rows, 2).components
    assert_allclose(anypca.fit(iter([clips]), 2, axis=-2).components, expected)
    for axis in (0, 1):
        with pytest.raises(ValueError, match="from the end"):
            anypca.fit(iter([clips]), 2, axis=axis)
    assert anypca.fit(iter([(rows.T, rows.T[:2])]), 2, axis=0).n_features == 4


def test_an_error_says_that_the_axis_was_moved():
    maps = np.random.default_rng(0).normal(size=(2, 4, 3, 5))
    with pytest.raises(ValueError, match="With axis 1 moved last"):
        anypca.fit(maps, 2, axis=1).transform(maps[0])
