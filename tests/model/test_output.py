"""Results that do not fit their dtype, and an `out` that overlaps X."""

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import anypca
from benchmarks.datasets import make_power_law
from tests.array_backends import to_host
from tests.contract import make_noise
from tests.cuda_emulator import trace

SMALL = make_noise(50, 4)
MODEL = anypca.fit(SMALL, 2)
FLOAT16_OVERFLOW = "beyond float16's largest value.*float32"
FLOAT32_OVERFLOW = "beyond float32's largest value.*float64"


@pytest.mark.parametrize("rows", [50, 400_000])
@pytest.mark.backends("numpy", "torch", "torch-cuda", "cupy")
def test_every_method_detects_overflow(backend, rows):
    X = np.resize(SMALL, (rows, 4))
    large, offset_model = X.copy(), anypca.fit(SMALL + 1e5, 2)
    large[-1] *= 1e20
    huge = backend(large.astype(float) * 1e20)
    for call, message in [
        (lambda: MODEL.transform(backend(large), dtype="float16"), FLOAT16_OVERFLOW),
        (
            lambda: MODEL.transform(backend(large), out=np.empty((rows, 2), np.float16)),
            FLOAT16_OVERFLOW,
        ),
        (lambda: offset_model.transform(backend(X, np.float16)), FLOAT16_OVERFLOW),
        (lambda: offset_model.inverse_transform(backend(X[:, :2], np.float16)), FLOAT16_OVERFLOW),
        (lambda: MODEL.reconstruction_error(backend(large)), FLOAT32_OVERFLOW),
        (lambda: MODEL.score_samples(backend(large)), FLOAT32_OVERFLOW),
        (lambda: MODEL.transform(huge, dtype="float32"), FLOAT32_OVERFLOW),
        (lambda: MODEL.transform(huge, out=np.empty((rows, 2), np.float32)), FLOAT32_OVERFLOW),
        (lambda: anypca.fit(SMALL.astype(float) * 1e50, 2).transform(backend(X)), FLOAT32_OVERFLOW),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert np.isfinite(to_host(MODEL.reconstruction_error(backend(large, np.float64)))).all()


@pytest.mark.parametrize("container", [da.from_array, scipy.sparse.csr_array, pd.DataFrame])
def test_overflow_is_detected_in_containers(container):
    with pytest.raises(ValueError, match=FLOAT16_OVERFLOW):
        MODEL.transform(container(SMALL * 1e6), out=np.empty((50, 2), np.float16))
    with pytest.raises(ValueError, match=FLOAT16_OVERFLOW):
        np.asarray(MODEL.transform(container(SMALL * 1e6), dtype="float16"))
    with pytest.raises(ValueError, match=FLOAT32_OVERFLOW):
        np.asarray(MODEL.reconstruction_error(container(SMALL * 1e20)))


def test_overflow_is_detected_with_gradients():
    import torch

    with pytest.raises(ValueError, match=FLOAT16_OVERFLOW):
        MODEL.transform(torch.tensor(SMALL * 1e6, requires_grad=True), dtype="float16")


def test_float32_out_avoids_overflow_of_float16_dask_chunks():
    X = np.full((9, 4), 60_000, np.float16) * np.sign(MODEL.components[0]).astype(np.float16)
    out = MODEL.transform(da.from_array(X), out=np.empty((9, 2), np.float32))
    assert_allclose(out, MODEL.transform(X, dtype="float32"), 1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.backends("numpy", "torch", "torch-cuda", "cupy")
def test_nonfinite_input_is_not_overflow(backend, value):
    X = SMALL.astype(np.float16)
    X[3, 1] = value
    assert np.isfinite(to_host(MODEL.transform(backend(X)))).all(axis=1).sum() == 49


@pytest.mark.backends("torch-cuda", "cupy")
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.usefixtures("require_emulator")
def test_overflow_check_synchronizes_once(backend, dtype, tune_backend):
    X = backend(make_noise(400_000, 4))
    tune_backend(X, thin_block_bytes=1 << 20)
    MODEL.transform(X, dtype=dtype)
    with trace.record_calls() as calls:
        MODEL.transform(X, dtype=dtype)
    assert len(calls.waits) == 1


@pytest.mark.backends("numpy", "torch-cuda", "cupy")
@pytest.mark.every_case
@pytest.mark.parametrize(
    "tuning",
    [{}, {"thin_block_bytes": 1 << 20}, {"min_fused_elements": 0}],
    ids=["default", "blocks", "fused"],
)
@pytest.mark.parametrize("row_count", [3, 400_000])
def test_float32_overflow_is_detected(backend, tune_backend, tuning, row_count):
    X = make_noise(row_count, 4)
    X[1] = 3e38 * np.sign(MODEL.components[0])
    tune_backend(rows := backend(X), **tuning)
    with pytest.raises(ValueError, match="beyond float32's largest value"):
        MODEL.transform(rows)
    X[1] *= 1e-10  # so that only the squares of its scores overflow
    assert np.isfinite(to_host(MODEL.transform(backend(X)))).all()


@pytest.mark.backends("torch-cuda", "cupy")
def test_overflow_is_detected_when_streaming_to_a_device(backend, monkeypatch):
    with pytest.raises(ValueError, match=FLOAT16_OVERFLOW):
        MODEL.transform(SMALL * 1e6, dtype="float16", device="cuda")


TALL = np.tile(make_power_law(3001, 40), (20, 1))
FULL_MODEL = anypca.fit(TALL, 40)
SCORES = FULL_MODEL.transform(TALL)


@pytest.mark.parametrize(
    "make_views",
    [
        lambda A: (A[1:], A[1:]),
        lambda A: (A[1:], A[1:][::-1]),
        lambda A: (A[:-1], A[1:]),
        lambda A: (A[1:], A[1:].reshape(40, -1).T),
        lambda A: (pd.DataFrame(A[1:], copy=False), A[1:][::-1]),
        lambda A: (pd.DataFrame(dict(enumerate(A[1:].T)), copy=False), A[1:][::-1]),
    ],
)
def test_out_may_overlap_the_input(make_views):
    X, out = make_views(np.vstack([TALL[:1], TALL]))
    expected = FULL_MODEL.transform(np.array(X))
    assert FULL_MODEL.transform(X, out=out) is out
    assert_allclose(out, expected, atol=1e-4)


def test_overlap_on_each_backend(backend, monkeypatch):
    from anypca._backends import get_backend

    A = backend(np.vstack([TALL, TALL[:1]])) * 1
    monkeypatch.setitem(vars(get_backend(A).tuning), "thin_block_bytes", 1 << 20)
    FULL_MODEL.transform(A[:-1, :], out=A[1:, :])
    assert_allclose(to_host(A)[1:], SCORES, atol=1e-4)


def test_input_and_out_may_map_one_file(tmp_path):
    np.save(tmp_path / "X.npy", TALL)
    X, out = (np.load(tmp_path / "X.npy", mmap_mode=mode) for mode in ("r", "r+"))
    assert_allclose(FULL_MODEL.transform(X, out=out[::-1]), SCORES, atol=1e-4)


@pytest.mark.parametrize("step", [1, -1])
def test_a_dask_array_that_reads_out(tmp_path, step):
    with h5py.File(tmp_path / "X.h5", "w") as file:
        stored = file.create_dataset("X", data=TALL)
        FULL_MODEL.transform(da.from_array(stored, (2000, -1))[::step], out=file["X"])
        assert_allclose(stored[...], SCORES[::step], atol=1e-4)
