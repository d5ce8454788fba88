"""The forms in which rows, weights and labels reach a layer."""

import datetime

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose
from sklearn import decomposition
from torch.testing import assert_close
from torch.utils.data import DataLoader

import anypca
import anypca.sklearn
from anypca.torch import PCA, OnlinePCA
from benchmarks.datasets import make_power_law
from tests.contract import assert_contract, assert_streamed
from tests.torch.networks import load_state_from

pytestmark = pytest.mark.backends("torch", "torch-cuda")
DATA = make_power_law(600, 8) + np.float32(10)
FRAME = pd.DataFrame(DATA, columns=list("abcdefgh"))
WEIGHTS = pd.Series(1.0 + np.arange(600) % 7)


def assert_has_every_row(layer, **options):
    assert layer.model.n_samples == 600
    assert_streamed(DATA, layer.model, **options)


def test_partial_fit_takes_a_list_of_rows(backend):
    assert_has_every_row(PCA(8, 3).partial_fit(list(backend(DATA))).finalize())


@pytest.mark.parametrize("lengths", [[12] * 50, [5, 19] * 25], ids=["even", "ragged"])
def test_fit_takes_a_loader_of_lists_of_sequences(backend, lengths):
    sequences = backend(DATA).split(lengths)  # the last batch has two, as [x, y] would
    assert_has_every_row(PCA(8, 3).fit(DataLoader(sequences, 16, collate_fn=list)))


def test_series_weights_are_matched_to_a_frame_by_index():
    layer = PCA(8, 3).partial_fit(FRAME, WEIGHTS[::-1]).finalize()
    assert_has_every_row(layer, weights=WEIGHTS.to_numpy())


def test_series_weights_are_matched_to_a_tensor_by_position(backend):
    layer = PCA(8, 3).partial_fit(backend(DATA), WEIGHTS[::-1]).finalize()
    assert_has_every_row(layer, weights=WEIGHTS.to_numpy()[::-1])


def test_later_frames_are_matched_by_name():
    batches = [FRAME[:300], FRAME.iloc[300:, ::-1]]
    assert_has_every_row(PCA(8, 3).fit(batches))
    assert_has_every_row(PCA(8, 3).partial_fit(batches[0]).partial_fit(batches[1]).finalize())


def test_later_rows_of_a_frame_are_matched_by_name():
    first, *others = (row for _, row in FRAME.iloc[590:, ::-1].iterrows())
    layer = PCA(8, 3).partial_fit(FRAME[:590]).partial_fit(first).partial_fit(others)
    assert_has_every_row(layer.finalize())


@pytest.mark.parametrize(
    "convert",
    [
        scipy.sparse.csr_array,
        lambda X: da.from_array(X, 100),
        lambda X: da.from_array(X.reshape(30, 20, 8), (10, 20, 8)),
        lambda X: X.reshape(30, 20, 8).tolist(),
    ],
    ids=["sparse", "dask", "dask tokens", "lists"],
)
def test_fit_accepts_the_inputs_of_anypca_fit(convert):
    X = DATA.astype(float)
    assert_contract(X, PCA(8, 3).fit(convert(X)).model)


@pytest.mark.parametrize(
    "labels",
    [
        pd.date_range("2020-01-01", periods=8, tz="UTC", name="day"),
        pd.Index([datetime.date(2020, 1, day) for day in range(1, 9)], name="day"),
    ],
    ids=["timestamps", "dates"],
)
def test_date_labels_survive_a_state_dict(labels):
    frame = FRAME.set_axis(labels, axis=1)
    source = PCA(8, 3).fit(frame)
    model = load_state_from(PCA(8), source).model
    assert model.feature_names == tuple(labels)
    scores = model.transform(frame.iloc[:, ::-1])
    assert_allclose(scores, source.model.transform(frame))
    assert model.inverse_transform(scores).columns.name == "day"


def test_an_online_layer_takes_integers(backend):
    rows = (backend(DATA) * 100).long()
    layer, reference = (OnlinePCA(8, 3).to(rows.device) for _ in range(2))
    layer(rows), reference(rows.double())
    assert_close(layer.encoder, reference.encoder)
    assert torch.equal(layer.mean, reference.mean)


def test_from_model_refuses_a_scikit_learn_estimator_with_a_working_hint():
    pca = decomposition.PCA(3, whiten=True).fit(DATA.astype(float))
    with pytest.raises(TypeError, match="model_"):
        PCA.from_model(pca)
    vars(estimator := anypca.sklearn.PCA()).update(vars(pca))
    scores = PCA.from_model(estimator.model_)(torch.from_numpy(DATA).double())
    assert_allclose(scores, pca.transform(DATA.astype(float)), atol=1e-9)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors:UserWarning")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_is_refused_by_name(layout):
    nested = torch.nested.nested_tensor([torch.ones(2, 8), torch.ones(3, 8)], layout=layout)
    layer = PCA(8, 3).fit(DATA)
    for call in (
        *(layer, layer.inverse, layer.fit, OnlinePCA(8, 3)),
        lambda x: anypca.fit(x, axis=-1),
        lambda x: anypca.fit([x, x]),
    ):
        with pytest.raises(TypeError, match="nested tensor"):
            call(nested)
