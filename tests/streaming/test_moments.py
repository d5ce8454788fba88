"""`Moments`, and fits of an iterable of batches."""

import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_iris

import anypca
import tests
from anypca._blockwise import buffers
from anypca._model.model import get_state
from benchmarks.datasets import make_patches, make_power_law
from tests import array_backends
from tests.array_backends import to_host
from tests.contract import (
    assert_contract,
    assert_streamed,
    make_noise,
    make_with_spectrum,
    split_batches,
)

X = make_power_law(101, 6)


def accumulate_parts(backend, parts, **options):
    moments = anypca.Moments(**options)
    for part in parts:
        moments.update(backend(part))
    return moments


def test_count_mean_and_scatter(backend):
    moments = accumulate_parts(backend, split_batches(X, 10))
    assert (moments.count, moments.n_features) == (101, 6)
    assert backend.owns_array(moments.mean)
    assert_allclose(to_host(moments.mean), X.mean(axis=0, dtype=float), rtol=1e-12)
    assert_allclose(to_host(moments.scatter), 100 * np.cov(X.T), rtol=1e-10)


@pytest.mark.parametrize("sizes", [[10] * 10 + [1], [0, 1, 0, 1, 98, 0, 1], [1] * 101, [101]])
def test_batches_give_the_fit_of_all_rows(backend, sizes):
    model = anypca.fit(map(backend, np.split(X, np.cumsum(sizes)[:-1])), 2)
    assert backend.owns_array(model.components)
    assert_allclose(to_host(model.components), anypca.fit(X, 2).components, atol=1e-6, strict=True)
    assert_streamed(X, model, model.transform(X))


@settings(max_examples=25)
@given(data=st.data())
def test_any_split_order_and_merging(backend, monkeypatch, data):
    monkeypatch.setattr(buffers, "MAX_BUFFER_ROWS", 40)
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    n, d = 200, data.draw(st.integers(1, 12))
    rows = (
        make_with_spectrum(n, d, np.geomspace(1, data.draw(st.sampled_from([1, 1e-3, 1e-9])), d))
        * 14
    )
    rows += np.linspace(0, data.draw(st.sampled_from([0, 100])), n)[:, None] + data.draw(
        st.sampled_from([0, 1e4])
    )
    rows = rows.astype(data.draw(st.sampled_from(["float32", "float64"])))
    weights, parts = np.ones(n), [anypca.Moments() for _ in range(3)]
    pieces = np.split(np.arange(n), np.sort(rng.integers(0, n, 12)))
    for piece in (pieces[i] for i in rng.permutation(len(pieces))):
        piece_weights = rng.choice([0, 0.3, 1, 5], len(piece)) if rng.random() < 0.5 else None
        weights[piece] = 1 if piece_weights is None else piece_weights
        parts[rng.integers(3)].update(backend(rows[piece]), piece_weights)
    options = {"center": data.draw(st.booleans()), "scale": data.draw(st.booleans())}
    model = anypca.fit(parts[0].merge(parts[1].merge(parts[2])), d, **options)
    assert_streamed(rows, model, model.transform(rows), weights=weights, **options)


@pytest.mark.parametrize("size", [256, 9000])
def test_drifting_real_data_in_float32_products(backend, monkeypatch, size):
    monkeypatch.setattr(buffers, "MAX_BUFFER_ROWS", 17_000)
    rows = make_patches(36_000, 48) + np.float32(1000)
    rows = rows[np.argsort(rows[:, 0])]
    model = anypca.fit(map(backend, split_batches(rows, size)))
    assert_streamed(rows, model, model.transform(rows), variance=0.99)


def test_small_batches_are_coalesced(backend, moment_passes):
    anypca.fit(map(backend, split_batches(make_noise(5000, 50), 10)))
    assert moment_passes == [(5000, "float64")]


def test_a_reused_batch_buffer_is_copied():
    buffer, moments = np.empty((10, 6), np.float32), anypca.Moments()
    for batch in split_batches(X[:100], 10):
        buffer[...] = batch
        moments.update(buffer)
    assert_streamed(X[:100], anypca.fit(moments))


def test_variances_spanning_twelve_orders(backend):
    rows = np.tile(load_breast_cancer().data.astype(np.float32), (20, 1))
    model = anypca.fit(map(backend, split_batches(rows, 500)), variance=1.0, whiten=True)
    assert model.n_components == 30
    restored = model.inverse_transform(model.transform(rows))
    assert np.all(np.abs(restored - rows) < 1e-4 * rows.std(axis=0))


@pytest.mark.parametrize("precision", ["auto", "highest"])
def test_a_steep_spectrum_keeps_its_rank(backend, precision):
    rows = make_with_spectrum(20_000, 20, np.geomspace(1, 1e-4, 20)).astype(np.float32)
    model = anypca.fit(map(backend, split_batches(rows, 3000)), variance=1.0, precision=precision)
    assert model.n_components == 20
    assert_contract(rows, model)


@pytest.mark.parametrize("size", [1e18, 1e-25])
def test_values_whose_squares_are_out_of_float32_range(backend, size):
    rows = make_power_law(30_000, 20) * np.float32(size)
    assert_streamed(rows, anypca.fit(map(backend, split_batches(rows, 7000)), 5))


def test_one_row_repeated_and_constant_columns(backend, monkeypatch):
    monkeypatch.setattr(buffers, "MAX_BUFFER_ROWS", 8)
    model = anypca.fit([backend(np.tile(X[0], (7, 1)))] * 5, scale=True, whiten=True)
    assert (model.n_components, model.retained_variance, model.total_variance) == (1, 1, 0)
    rows = np.c_[X, np.full(101, 0.1, np.float32)]
    assert anypca.fit(map(backend, split_batches(rows, 7)), scale=True).total_variance == 6


def test_fitting_midway_and_resuming_from_a_pickle(backend):
    moments = accumulate_parts(backend, split_batches(X[:50], 7))
    early = anypca.fit(moments, 3)
    with backend.select_device():
        resumed = pickle.loads(pickle.dumps(moments))
    for stream in (moments, resumed, copy.copy(resumed)):
        model = anypca.fit(stream.update(backend(X[50:])), 3)
        assert backend.owns_array(model.mean)
        assert_streamed(X, model)
    assert_streamed(X[:50], early)
    assert pickle.loads(pickle.dumps(anypca.Moments())).count == 0


def test_opens_a_pickle_of_format_1():
    saved = pickle.loads((tests.DATA / "moments-format-1.pickle").read_bytes())
    assert_streamed(load_iris().data, anypca.fit(saved.update(load_iris().data[70:]), 4))


def test_merge_does_not_change_its_argument_and_accepts_other_backends(backend):
    other = accumulate_parts(backend, [X[:40]])
    total = anypca.Moments().merge(other).merge(anypca.Moments())
    total.update(array_backends.load_backend("torch")(X[40:70])).update(X[70:].astype(float))
    assert_streamed(X, anypca.fit(total, 3))
    assert_streamed(X[:40], anypca.fit(other, 3))
    assert other.merge(other).count == 80


@pytest.mark.parametrize("rows", [5, 200_000])
@pytest.mark.parametrize(
    ("value", "width", "weight", "message"),
    [
        (np.nan, 6, 1, "NaN at row 3, column 2"),
        (np.inf, 6, 1, "infinity"),
        (1e200, 6, 1, "overflows"),
        (0, 7, 1, "7 features.*had 6"),
        (0, 6, -1, "negative"),
    ],
)
def test_a_rejected_batch_changes_nothing(backend, rows, value, width, weight, message):
    first, second = X[:50].astype(float), X[50:].astype(float)
    moments, invalid = accumulate_parts(backend, [first]), make_noise(rows, width, dtype=float)
    invalid[3, 2] = value
    with pytest.raises(ValueError, match=message):
        moments.update(backend(invalid), np.full(rows, weight))
    assert moments.count == 50
    moments.update(backend(second))
    assert_allclose(
        to_host(moments.scatter), to_host(accumulate_parts(backend, [first, second]).scatter), 1e-13
    )


def test_a_rejected_first_batch_does_not_set_the_feature_count():
    moments = anypca.Moments()
    with pytest.raises(ValueError, match="NaN"):
        moments.update(np.full((3, 9), np.nan))
    assert moments.update(X).n_features == 6


def test_a_data_loader_of_pairs_is_read_once():
    import torch
    from torch.utils.data import DataLoader, IterableDataset, TensorDataset

    class SinglePassDataset(IterableDataset):
        rows = zip(torch.from_numpy(X), range(101), strict=True)

        def __iter__(self):
            return self.rows

    pairs = TensorDataset(torch.from_numpy(X).requires_grad_(), torch.arange(101))
    for loader in (DataLoader(pairs, 16, shuffle=True), DataLoader(SinglePassDataset(), 16)):
        model = anypca.fit(loader, 3)
        assert not model.components.requires_grad
        assert_streamed(X, model)


def test_lists_of_batches_and_of_rows():
    expected = anypca.fit(X, 2).components
    for source in (split_batches(X, 9), [(part, None) for part in split_batches(X, 9)], list(X)):
        assert_allclose(anypca.fit(source, 2).components, expected, atol=1e-6)
    assert_array_equal(anypca.Moments().update([[1, 2], [3, 6]]).mean, [2, 4])


def repeat_batch():
    while True:
        yield X


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: anypca.reduce(iter([X])), TypeError, "twice.*anypca.fit"),
        (lambda: anypca.reduce(anypca.Moments()), TypeError, "twice"),
        (lambda: anypca.fit(iter([])), ValueError, "no rows"),
        (lambda: anypca.fit(iter([X[:1], X[:0]])), ValueError, "one row"),
        (lambda: anypca.fit([X, X[:, :4]]), ValueError, "batch 1.*4 features"),
        (lambda: anypca.fit([X, X * np.nan]), ValueError, "batch 1.*NaN at row 101, column 0"),
        (lambda: anypca.fit(iter(X)), ValueError, "batch 0.*2-D"),
        (lambda: anypca.fit(iter([{"x": X}])), TypeError, "batch 0.*not dict"),
        (lambda: anypca.fit(repeat_batch(), 7), ValueError, "at most 6"),
        (lambda: anypca.fit(repeat_batch(), solver="svd"), ValueError, "one pass"),
        (lambda: anypca.fit(repeat_batch(), weights=[1]), ValueError, "Moments.update"),
        (lambda: anypca.fit(anypca.Moments().update(X), device="cuda"), ValueError, "already"),
        (lambda: anypca.fit(anypca.Moments().update(X, np.zeros(101))), ValueError, "are zero"),
        (lambda: anypca.fit([X.astype(float) * 1e-200]), ValueError, "underflows"),
        (lambda: anypca.Moments().merge(X), TypeError, "use update"),
        (
            lambda: anypca.Moments().update(X).merge(anypca.Moments().update(X.T)),
            ValueError,
            "101 f",
        ),
        (lambda: anypca.Moments(precision="low"), ValueError, "'highest'"),
    ],
)
def test_invalid_streams_raise_specific_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_pickle_keeps_the_effective_sample_size():
    rows, weights = make_noise(60, 5, dtype=float), np.arange(60.0) % 4
    moments = pickle.loads(pickle.dumps(anypca.Moments().update(rows, weights)))
    actual, expected = anypca.fit(moments, 2), anypca.fit(rows, 2, weights=weights)
    assert get_state(actual).sample_size == pytest.approx(get_state(expected).sample_size)


@pytest.mark.parametrize(("width", "max_megabytes"), [(8, 2.5), (64, 2.5), (256, 10)])
def test_retained_memory_is_proportional_to_the_column_count(width, max_megabytes):
    batch = make_noise(1024, width, dtype=float)
    anypca.fit([batch] * 2, 2)  # so that imports and caches are not traced
    moments = anypca.Moments()
    tracemalloc.start()
    try:
        for _ in range(2048 // width + 4):
            moments.update(batch)
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert retained_bytes < max_megabytes * 2**20


@pytest.mark.parametrize("width", [8, 512])
def test_concurrent_updates_and_reads_lose_no_rows(width):
    rows, moments = make_noise(800, width, dtype=float), anypca.Moments()

    def add_batch(batch):
        moments.update(batch[:2]).merge(anypca.Moments().update(batch[2:]))
        return moments.mean

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(add_batch, np.split(rows, 20)))
    assert moments.count == 800
    assert_allclose(moments.mean, rows.mean(axis=0), atol=1e-12)
