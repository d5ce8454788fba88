"""Batches that are lists: either fields such as `[x, y]`, or sequences that all hold rows."""

from collections import namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose
from torch.utils.data import DataLoader, TensorDataset

import anypca
from benchmarks.datasets import make_power_law
from tests.contract import assert_streamed, split_batches

X = make_power_law(180, 5, "float64")
TENSOR = torch.from_numpy(X)
RAGGED_SEQUENCES = list(TENSOR.split([3, 7, 1, 9] * 9))
EQUAL_SEQUENCES = list(TENSOR.split(10))


def assert_fits_all_rows(model):
    assert model.n_samples == len(X)
    assert_streamed(X, model)


@pytest.mark.parametrize(
    "items", [RAGGED_SEQUENCES, EQUAL_SEQUENCES, list(TENSOR)], ids=["ragged", "equal", "rows"]
)
@pytest.mark.parametrize("batch_size", [1, 2, 3, 16])
@pytest.mark.parametrize("collate", [list, tuple])
def test_fit_uses_every_item_of_an_uncollated_batch(items, batch_size, collate):
    assert_fits_all_rows(anypca.fit(DataLoader(items, batch_size, collate_fn=collate), 3))


@pytest.mark.parametrize(
    "container", [np.array, torch.tensor, pd.DataFrame, pl.DataFrame, scipy.sparse.csr_array]
)
def test_earlier_batches_disambiguate_a_final_pair(container):
    sequences = [container(sequence) for sequence in split_batches(X, 10)]
    assert_fits_all_rows(anypca.fit(iter(split_batches(sequences, 16)), 3))
    with pytest.raises(ValueError, match=r"batch 0.*may be features and their targets.*batch\[0\]"):
        anypca.fit(iter(split_batches(sequences, 2)), 3)


@pytest.mark.parametrize(
    "items",
    [
        RAGGED_SEQUENCES,
        EQUAL_SEQUENCES,
        list(TENSOR),
        list(X),
        tuple(TENSOR),
        tuple(RAGGED_SEQUENCES),
    ],
)
def test_layer_accumulates_every_item(items):
    assert_fits_all_rows(anypca.torch.PCA(5, 3).partial_fit(items).finalize().model)


@pytest.mark.parametrize(
    "batch",
    [
        EQUAL_SEQUENCES[:2],
        EQUAL_SEQUENCES[:3],
        list(TENSOR[:2]),
        TENSOR.chunk(4),
        (*RAGGED_SEQUENCES[:2],),
    ],
)
def test_ambiguous_batch_raises(batch):
    with pytest.raises(ValueError, match="may all be rows"):
        anypca.torch.PCA(5, 3).partial_fit(batch)


@pytest.mark.parametrize(
    "make_batch",
    [
        lambda x: [x],
        lambda x: [x, x[:, 0]],
        lambda x: [x, x[:, :2]],
        lambda x: (x, None, "name"),
        lambda x: (x, x[:, 0], x > 0),
        lambda x: [x, x + 1, x > 0],
        lambda x: [x, x[:, :1], x[:, :2], x[:, :3], x],
        lambda x: (x, np.zeros((2, 77), int), np.zeros((77, 3))),
        lambda x: namedtuple("Batch", "x y")(x, x + 1),
        lambda x: (pd.DataFrame(x), pd.DataFrame(x + 1, columns=list("abcde"))),
    ],
)
def test_first_field_holds_the_features(make_batch):
    batches = [make_batch(x) for x in split_batches(X, 5)]
    assert_fits_all_rows(anypca.fit(batches, 3))
    layer = anypca.torch.PCA(5, 3)
    for batch in batches:
        layer.partial_fit(batch)
    assert_fits_all_rows(layer.finalize().model)


def test_collated_and_zipped_batches_may_have_targets_of_the_same_shape():
    assert_fits_all_rows(
        anypca.fit(DataLoader(TensorDataset(TENSOR, TENSOR + 1, TENSOR, TENSOR), 16), 3)
    )
    assert_fits_all_rows(anypca.fit(zip(EQUAL_SEQUENCES, EQUAL_SEQUENCES[::-1], strict=True), 3))


@pytest.mark.parametrize(
    "items", [RAGGED_SEQUENCES, EQUAL_SEQUENCES, list(TENSOR)], ids=["ragged", "equal", "rows"]
)
def test_fit_ignores_the_labels_of_uncollated_samples(items):
    loader = DataLoader([(x, 7) for x in items], 16, collate_fn=list)
    assert_fits_all_rows(anypca.fit(loader, 3))
    assert_fits_all_rows(anypca.torch.PCA(5, 3).fit(loader).model)


def test_invalid_sequence_raises():
    for sequences in ([*RAGGED_SEQUENCES[:5], TENSOR[:4, :3]], [*X[:5], X[0, :3]]):
        with pytest.raises(ValueError, match="features"):
            anypca.fit(iter([sequences]))
    with pytest.raises(TypeError, match="NoneType"):
        anypca.fit(iter([[*RAGGED_SEQUENCES[:5], None]]))
    with pytest.raises(ValueError, match="masked"):
        anypca.fit(iter([list(np.ma.masked_less(X, 0))]))


def test_hint_for_transforming_a_loader_works():
    model, loader = anypca.fit(X, 5), DataLoader(TensorDataset(TENSOR, TENSOR[:, 0]), 16)
    for method in (model.transform, model.inverse_transform, model.score_samples):
        for batches in (loader, iter(EQUAL_SEQUENCES), RAGGED_SEQUENCES, list(loader)):
            with pytest.raises(TypeError, match=r"one batch at a time.*for x, \*_ in loader"):
                method(batches)
    assert_allclose(torch.cat([model.transform(x) for x, *_ in loader]), model.transform(X))
    assert model.transform(EQUAL_SEQUENCES).shape == (18, 10, 5)


@pytest.mark.parametrize("make_column", [pd.Series, pa.array])
def test_each_embedding_column_of_a_list_is_a_batch(make_column):
    columns = [make_column(list(rows)) for rows in (X[:70], X[70:])]
    assert_fits_all_rows(anypca.fit(columns, 3, axis=-1))
    assert_fits_all_rows(anypca.torch.PCA(5, 3).fit(columns).model)


def test_arrow_embedding_column_is_a_matrix_and_not_an_iterable_of_batches():
    column = pa.array(list(X))
    assert_fits_all_rows(anypca.fit(column, 3, axis=-1))
    assert_fits_all_rows(anypca.torch.PCA(5, 3).fit(column).model)
