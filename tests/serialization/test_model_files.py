"""`save` and `load`."""

import json
import os
import pickle
import stat
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, strategies
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from sklearn.datasets import load_iris

import anypca
import tests
from anypca._serialization import schema
from benchmarks.datasets import make_power_law

X = make_power_law(300, 8) + 10_000
FIXTURE = tests.DATA / "model-format-1.safetensors"
PUBLIC_ATTRIBUTES = [
    name
    for name in dir(anypca.fit(X))
    if name[0] != "_" and not callable(getattr(anypca.Model, name, None))
]


def read_header_values(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["anypca"])["values"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "options", [{}, {"scale": True, "whiten": True}, {"center": False, "precision": "highest"}]
)
def test_a_round_trip_is_exact(backend, path, dtype, options):
    model = anypca.fit(backend(X, dtype), 3, weights=np.arange(300) % 3, **options)
    model.save(path)
    loaded, model = anypca.load(str(path)), model.to_numpy()
    for name in PUBLIC_ATTRIBUTES:
        assert_array_equal(getattr(loaded, name), getattr(model, name), name, strict=True)
    assert_array_equal(loaded.transform(X), model.transform(X))
    assert_array_equal(loaded.score_samples(X), model.score_samples(X))


def test_names_streams_and_differentiable_fits(path):
    names = ("a", 7, "\n$é\ud800", '"', "", "e", "f", "g")
    frame = pd.DataFrame(X, columns=pd.Index(names, dtype=object))
    for model in (
        anypca.fit(frame),
        anypca.fit([X]),
        anypca.fit(torch.tensor(X).requires_grad_(), differentiable=True),
    ):
        model.save(path)
        assert anypca.load(path).feature_names == model.feature_names
        assert_allclose(anypca.load(path).transform(X), model.to_numpy().transform(X))


def test_load_does_not_import_torch(path):
    anypca.fit(torch.from_numpy(X), 2).save(path)
    code = (
        f"import sys, anypca; anypca.load({str(path)!r}).summary(); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_opens_a_file_of_format_1():
    iris = load_iris(as_frame=True).data
    saved, fitted = anypca.load(FIXTURE), anypca.fit(iris, 2, scale=True, whiten=True)
    for name in PUBLIC_ATTRIBUTES:
        if isinstance(value := getattr(fitted, name), np.ndarray | float):
            assert_allclose(getattr(saved, name), value)
        else:
            assert getattr(saved, name) == value
    assert_allclose(saved.transform(iris), fitted.transform(iris))


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    anypca.fit(X, 2).save(path)

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        anypca.fit(X, 3).save(path)
    assert anypca.load(path).n_components == 2
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_saving_over_a_link_keeps_it_and_the_mode(path):
    path.touch(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    anypca.fit(X, 2).save(link)
    assert link.is_symlink()
    assert (stat.S_IMODE(path.stat().st_mode), anypca.load(path).n_components) == (0o600, 2)


def test_invalid_paths_are_refused(path):
    with pytest.raises(FileNotFoundError):
        anypca.load(path)
    with pytest.raises(FileNotFoundError, match="no directory"):
        anypca.fit(X).save(path / "model")
    with pytest.raises(ValueError, match="not a regular file"):
        anypca.fit(X).save(path.parent)


def test_other_file_types_and_newer_formats_are_refused(path):
    path.write_bytes(pickle.dumps(anypca.fit(X)))
    with pytest.raises(ValueError, match="not a safetensors file"):
        anypca.load(path)
    save_file({"weight": X}, path)
    with pytest.raises(ValueError, match="holds no anypca model"):
        anypca.load(path)
    save_file({"weight": X}, path, {"anypca": json.dumps({"format": 99})})
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        anypca.load(path)


@pytest.mark.parametrize(
    ("arrays", "values"),
    [
        ({"shift": np.zeros(3)}, {}),
        ({"components": np.zeros(4)}, {}),
        ({}, {"grade": "object"}),
        ({}, {"names": ["a"]}),
        ({}, {"labels": [None]}),
        ({}, {"titles": 3}),
        ({}, {"whiten": "no"}),
    ],
)
def test_an_invalid_model_with_a_valid_checksum_is_refused(path, arrays, values):
    arrays, values = {**load_file(FIXTURE), **arrays}, {**read_header_values(FIXTURE), **values}
    header = {"format": 1, "values": values, "checksum": schema._compute_checksum(arrays, values)}
    save_file(arrays, path, {"anypca": json.dumps(header)})
    with pytest.raises(ValueError, match="damaged or edited"):
        anypca.load(path)


def test_every_truncation_is_refused(path):
    contents = FIXTURE.read_bytes()
    for length in range(len(contents)):
        path.write_bytes(contents[:length])
        with pytest.raises(ValueError, match="is truncated"):
            anypca.load(path)


@given(
    strategies.lists(
        strategies.tuples(strategies.integers(0, 2000), strategies.binary(max_size=3)), max_size=3
    )
)
def test_a_changed_file_is_refused_or_is_the_same_model(path, changes):
    contents = bytearray(FIXTURE.read_bytes())
    for index, new in changes:
        contents[index % len(contents) : index % len(contents) + len(new)] = new
    path.write_bytes(contents)
    try:
        outcome = pickle.dumps(anypca.load(path))
    except ValueError as error:
        outcome = str(path) in str(error)
    assert outcome in (True, pickle.dumps(anypca.load(FIXTURE)))


def test_date_names_are_stored_as_text_and_load_without_pandas(path, monkeypatch):
    days = pd.date_range("2020", periods=8)
    anypca.fit(pd.DataFrame(X, columns=days), 2).save(path)
    assert read_header_values(path)["names"] == [*map(str, days)]
    assert anypca.load(path).feature_names == tuple(days)
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert anypca.load(path).feature_names == tuple(map(str, days))


def test_the_newest_format_is_always_written(path):
    (model := anypca.fit(X, 2)).save(path)
    with safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["anypca"])["format"] == schema.MODEL_FORMAT
    assert model.__getstate__()["format"] == schema.MODEL_FORMAT
    assert anypca.Moments().update(X).__getstate__()["format"] == schema.MOMENTS_FORMAT
