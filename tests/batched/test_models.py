"""The attributes, indexing, inputs and errors of `Models`."""

import io
import pickle

import h5py
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import anypca
from tests.array_backends import to_host
from tests.contract import make_noise
from tests.cuda_emulator import trace

X = make_noise(4, 3, 10, 5) * make_noise(4, 3, 1, 5, seed=1) ** 2


def test_indexing(backend):
    models = anypca.fit_each(backend(X), variance=0.9)
    components, counts = to_host(models.components), to_host(models.n_components)
    assert (len(models), models.shape, models.n_features, models.n_samples) == (4, (4, 3), 5, 10)
    assert repr(models) == (
        f"<anypca.Models: 4 x 3, each 5 features to at most {counts.max()} components>"
    )
    for model in (models[3, 1], models[3][1], models[-1, np.int64(-2)], list(models)[3][1]):
        assert isinstance(model, anypca.Model)
        assert backend.owns_array(model.components)
        assert_array_equal(to_host(model.components), components[3, 1, : counts[3, 1]])
    scores = to_host(models.transform(backend(X)))
    for index in (2, slice(1, 3), np.s_[::-1, 0], np.s_[..., 1:], [3, 0], counts > 1, slice(0)):
        nd_index = np.unravel_index(np.arange(12).reshape(4, 3)[index], (4, 3))
        assert_array_equal(to_host(models[index].components), components[nd_index])
        assert_allclose(
            to_host(models[index].transform(backend(X[nd_index]))), scores[nd_index], atol=1e-6
        )
    assert models[backend(counts > 1)].shape == (np.sum(counts > 1),)
    with pytest.raises(IndexError):
        models[4]


def test_arrays_are_copies():
    models = anypca.fit_each(X.astype(float), 2, scale=True)
    for name in ("components", "mean", "scale", "explained_variance", "n_components"):
        getattr(models, name)[...] = 0
        assert getattr(models, name).all()


def test_models_take_the_arrays_of_any_library(backend):
    scores, models = anypca.reduce_each(X, 2)
    device_models = anypca.fit_each(backend(X), 2)
    actual = models.transform(backend(X))
    assert backend.owns_array(actual)
    for result in (actual, device_models.transform(X), device_models.to_numpy().transform(X)):
        assert_allclose(to_host(result), scores, atol=1e-5)


def test_pickles_name_only_public_classes(backend):
    reduction, referenced = (
        anypca.reduce_each(backend(X), variance=0.9, scale=True, whiten=True),
        set(),
    )

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            referenced.add((module, name))
            return super().find_class(module, name)

    with backend.select_device():
        scores, models = RecordingUnpickler(io.BytesIO(pickle.dumps(reduction))).load()
    assert {pair for pair in referenced if "anypca" in pair[0]} == {
        ("anypca", "Models"),
        ("anypca", "Reductions"),
    }
    assert backend.owns_array(models.components)
    assert_allclose(to_host(models.transform(backend(X))), to_host(scores), atol=1e-5)
    assert models[1, 1].solver == "covariance"
    with pytest.raises(ValueError, match="newer anypca"):
        models.__setstate__({**models.__getstate__(), "format": 99})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8, torch.int32])
@pytest.mark.backends("torch", "torch-cuda")
def test_dtypes(backend, dtype):
    rows = backend(np.abs(X) * 10).to(dtype)
    scores, models = anypca.reduce_each(rows, 2)
    assert scores.dtype == anypca.reduce(rows[0, 0], 2).scores.dtype
    expected = anypca.reduce_each(rows.double(), 2).scores
    assert_allclose(to_host(scores), to_host(expected), rtol=1e-2, atol=1e-4)
    assert_allclose(
        to_host(models.transform(rows, dtype=torch.float64)), to_host(expected), atol=1e-9
    )


def test_layouts_and_files(tmp_path, tune_backend):
    expected = anypca.reduce_each(X, 2).scores
    tune_backend(
        X, thin_block_bytes=8 * 50 * 5
    )  # five problems, so that blocks straddle the leading axes
    with h5py.File(tmp_path / "stack.h5", "w") as file:
        file["X"] = X
        for container in (np.asfortranarray(X), X.astype(">f4"), X.tolist(), file["X"]):
            scores, models = anypca.reduce_each(container, 2)
            assert_allclose(scores, expected, atol=1e-5)
            assert_allclose(models.transform(container), expected, atol=1e-5)


def test_parallel_results_are_deterministic():
    rows = make_noise(6000, 8, 3)
    first, second = (anypca.reduce_each(rows, variance=0.9).scores for _ in range(2))
    assert_array_equal(first, second)
    single_scores = anypca.reduce(rows[-1], variance=0.9).scores
    assert_allclose(first[-1, :, : single_scores.shape[1]], single_scores, atol=1e-5)


@pytest.mark.backends("torch-cuda", "cupy")
@pytest.mark.parametrize("shape", [(12, 4), (4, 12)])
def test_launches_do_not_grow_with_the_number_of_problems(backend, require_emulator, shape):
    def record_calls(count):
        rows = make_noise(count, *shape, dtype=float) * np.geomspace(1, 1e-9, shape[1])
        rows, weights = backend(rows), backend(np.ones(rows.shape[:2]))
        with trace.record_calls() as recorded:
            scores, models = anypca.reduce_each(rows, variance=1.0, weights=weights)
            models.inverse_transform(models.transform(rows) + scores)
        return recorded

    small, medium, two_blocks = record_calls(3), record_calls(1000), record_calls(16_385)
    assert (len(small.launches), len(small.waits)) == (len(medium.launches), len(medium.waits))
    assert len(two_blocks.launches) < 2.2 * len(small.launches)
    batches = [call.operands[0].shape[0] for call in two_blocks.launches if "eigh" in call.name]
    assert max(batches) == 16_384
    assert not [call for call in two_blocks.launches if call.name.endswith(("svd", "qr"))]


def replace_entry(value, index=(2, 1, 7, 3)):
    rows = X.astype(float)
    rows[index] = value
    return rows


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("rows", "weights", "message"),
    [
        (replace_entry(np.nan), None, r"X\[2, 1\] has NaN at row 7, column 3"),
        (
            replace_entry(-np.inf),
            X[..., 0] ** 2,
            r"X\[2, 1\] has infinity \(-inf\) at row 7, column 3",
        ),
        (replace_entry(1e200), None, r"X\[2, 1\].* overflows"),
        (replace_entry(X[0, 0].astype(float) * 1e-170, (2, 1)), None, r"X\[2, 1\].* underflows"),
        (X, -1.0 * np.isnan(replace_entry(np.nan)[..., 3]), r"weights\[2, 1, 7\] is -1"),
        (
            X,
            np.where(np.isnan(replace_entry(np.nan, (2, 1))[..., 0]), 1e308, 1),
            r"In X\[2, 1\]: The sum of the weights overflows",
        ),
        (X, np.ones(10), r"with shape \(4, 3, 10\)"),
        (X[0, 0], None, "use anypca.fit"),
        (X[:, :, :1], None, "at least two rows"),
        (X[:0], None, "at least one problem"),
        (X[..., :1], None, "at most 1 components"),
    ],
)
def test_invalid_stacks_and_weights_raise(backend, rows, weights, message):
    with pytest.raises(ValueError, match=message):
        anypca.fit_each(backend(rows), 2, weights=None if weights is None else backend(weights))


def test_invalid_shapes_types_and_options_raise():
    models = anypca.fit_each(X, 2)
    with pytest.raises(ValueError, match=r"Pass shape \(4, 3, rows, 5\)"):
        models.transform(X[0])
    with pytest.raises(ValueError, match="has 2 components"):
        models.inverse_transform(X)
    with pytest.raises(TypeError, match="give the padding a weight of 0"):
        anypca.fit_each([X[0, 0], X[0, 1, :5]])
    with pytest.raises(TypeError, match="one dense array"):
        anypca.fit_each(iter(X))
    with pytest.raises(TypeError, match="True or False"):
        anypca.fit_each(X, whiten="zca")
    with pytest.raises(ValueError, match="beyond float16"):
        anypca.reduce_each(np.array([[[6e4] * 2, [-6e4] * 2]], np.float16))
