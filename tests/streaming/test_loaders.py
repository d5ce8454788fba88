"""Loaders whose batches carry weights, and loaders that hold only one rank's rows."""

from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm

import anypca
import anypca.sklearn
from anypca.torch import PCA
from benchmarks.datasets import make_power_law
from tests.contract import assert_streamed

ROWS = make_power_law(12 * 10, 8)
MASK = np.arange(10) < np.arange(12)[:, None] % 7 + 4  # (12, 10), true before the padding
HIDDEN = np.where(MASK[..., None], ROWS.reshape(12, 10, 8), np.float32(50))
DATASET = TensorDataset(torch.from_numpy(HIDDEN), torch.from_numpy(MASK).long())
Batch = namedtuple("Batch", ["hidden", "mask"])


def assert_fits_unmasked_rows(model):
    assert_streamed(HIDDEN.reshape(-1, 8), model, weights=MASK.ravel() * 1.0)


def split_batches(*arrays):
    return zip(*(np.split(array, 3) for array in arrays), strict=True)


LOADERS = {
    "zip": lambda: split_batches(HIDDEN, MASK),
    "list": lambda: list(split_batches(HIDDEN, MASK.astype(np.float32))),
    "namedtuple": lambda: (Batch(*batch) for batch in split_batches(HIDDEN, MASK)),
    "keepdims": lambda: split_batches(HIDDEN, MASK[..., None]),
    "nested_list_mask": lambda: ((x, m.tolist()) for x, m in split_batches(HIDDEN, MASK * 1)),
    "data_loader": lambda: DataLoader(DATASET, 5),
}
FITS = {
    "fit": lambda loader, **options: anypca.fit(loader, 3, axis=-1, **options),
    "layer": lambda loader, **options: PCA(8, 3).fit(loader, **options).model,
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("entry", FITS)
def test_a_padding_mask_is_refused_until_weights_selects_it(entry, loader):
    with pytest.raises(ValueError, match=r"batch 0.*padding mask.*weights=1"):
        FITS[entry](LOADERS[loader]())
    assert_fits_unmasked_rows(FITS[entry](LOADERS[loader](), weights=1))


@pytest.mark.parametrize("entry", FITS)
def test_weights_selects_an_item_of_uncollated_samples(entry):
    assert_fits_unmasked_rows(FITS[entry](DataLoader(DATASET, 5, collate_fn=list), weights=1))


@pytest.mark.parametrize("weights", [2, -1, np.int64(2)])
def test_a_mask_after_the_labels_with_features_on_axis_1(backend, weights):
    arrays = HIDDEN.transpose(0, 2, 1), np.arange(12), MASK
    batches = [tuple(map(backend, batch)) for batch in split_batches(*arrays)]
    with pytest.raises(ValueError, match="weights=2"):
        anypca.fit(batches, 3, axis=1)
    assert_fits_unmasked_rows(anypca.fit(batches, 3, axis=1, weights=weights))


def test_weights_of_2d_batches_may_be_real_and_are_matched_by_index():
    frame, weights = pd.DataFrame(ROWS), pd.Series(1.0 + np.arange(120) % 4)
    batches = [
        (frame[start : start + 40], weights[start : start + 40][::-1]) for start in (0, 40, 80)
    ]
    assert_streamed(ROWS, anypca.fit(batches, 3, weights=1), weights=weights.to_numpy())


def test_a_layer_takes_the_mask_of_a_single_batch():
    batch = DATASET.tensors
    with pytest.raises(ValueError, match="weights=1"):
        PCA(8, 3).partial_fit(batch)
    for layer in (
        PCA(8, 3).partial_fit(batch, weights=1).finalize(),
        PCA(8, 3).partial_fit(list(DATASET), weights=1).finalize(),
        PCA(8, 3).partial_fit(batch, weights=batch[1]).finalize(),
        PCA(8, 3).fit(*batch),
    ):
        assert_fits_unmasked_rows(layer.model)


def test_labels_that_cannot_be_a_mask_are_ignored():
    token_labels, sequence_labels = np.arange(120).reshape(12, 10) % 5, np.arange(12) % 2
    batches = split_batches(ROWS.reshape(12, 10, 8), token_labels, sequence_labels)
    assert_streamed(ROWS, anypca.fit(batches, 3, axis=-1))
    assert_streamed(ROWS, anypca.fit(split_batches(ROWS, np.arange(120) % 2), 3))


@pytest.mark.parametrize(
    ("batches", "weights", "message"),
    [
        ([(HIDDEN, MASK)], 0, "weights=0 must be the index"),
        ([(HIDDEN, MASK)], 2, "tuple of 2 item"),
        ([(HIDDEN, MASK)], -2, "after the features"),
        ([HIDDEN], 1, "ndarray of 1 item"),
        ([(HIDDEN, MASK[:, :5])], 1, r"weights of shape \(12, 10\)"),
        ([(HIDDEN, MASK)], True, "weights=1"),
        ([(HIDDEN, MASK)], MASK, "weights=1"),
    ],
)
@pytest.mark.parametrize("entry", FITS)
def test_invalid_weights_are_refused(entry, batches, weights, message):
    with pytest.raises(ValueError, match=message):
        FITS[entry](batches, weights=weights)


def build_sharded_loaders():
    sampler = DistributedSampler(ROWS, num_replicas=2, rank=0)
    batch_sampler = BatchSampler(sampler, 20, drop_last=False)
    return [
        DataLoader(ROWS, 20, sampler=sampler),
        DataLoader(ROWS, batch_sampler=batch_sampler),
        DataLoader(torch.from_numpy(ROWS), None, sampler=batch_sampler),
        iter(DataLoader(ROWS, 20, sampler=sampler)),
        tqdm(DataLoader(ROWS, 20, sampler=sampler), disable=True),
    ]


@pytest.mark.parametrize("options", [{}, {"axis": -1}])
def test_fit_refuses_a_distributed_sampler(options):
    for loader in build_sharded_loaders():
        with pytest.raises(ValueError, match=r"DistributedSampler.*all_reduce"):
            anypca.fit(loader, 3, **options)
    loader = DataLoader(ROWS, 20, sampler=DistributedSampler(ROWS, num_replicas=1, rank=0))
    assert anypca.fit(loader, 3, **options).n_samples == 120


@pytest.mark.parametrize(
    "entry",
    [
        lambda loader: anypca.reduce(loader, 3),
        lambda loader: anypca.fit_each(loader, 3),
        lambda loader: anypca.Moments().update(loader),
        lambda loader: anypca.Moments(axis=-1).update(loader),
        lambda loader: anypca.Monitor(anypca.fit(ROWS, 3), loader),
        lambda loader: PCA(8, 3).partial_fit(loader),
        lambda loader: anypca.sklearn.PCA(3).fit(loader),
        lambda loader: anypca.sklearn.IncrementalPCA(3).partial_fit(loader),
        lambda loader: anypca.sklearn.TruncatedSVD(3).fit(loader),
    ],
)
def test_no_other_entry_point_reads_a_sharded_loader(entry):
    with pytest.raises((TypeError, ValueError), match=r"[Ll]oader|batch"):
        entry(build_sharded_loaders()[0])
