"""Write one of everything that a user can store, to a directory named for anypca's version.

Run it with a release on the path: PYTHONPATH=<its checkout>/src python tests/data/write.py

It uses only the public API. `outputs.pickle` holds what that release computed from each file
after loading it, as returned by `compute_outputs`.
tests/serialization compares the current code with it.
"""

import contextlib
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.datasets import load_iris

import anypca
import anypca.sklearn
from anypca.torch import PCA, OnlinePCA

ROWS = load_iris().data[np.arange(150) * 7 % 150]  # so that every batch mixes the species
NAMES = ("a", "b", "c", "d")
FRAME = pd.DataFrame(ROWS, columns=NAMES)
WEIGHTS = 1.0 + np.arange(150) % 3
FRACTIONAL_WEIGHTS = np.arange(150) % 5 / 4
FEATURE_WEIGHTS = np.array([1.0, 0.25, 0.0, 2.0])
TENSOR = torch.tensor(ROWS, dtype=torch.float32)
STEPS = TENSOR.split(10)
STANDARD = {"scale": True, "whiten": True}
ONLINE = {"momentum": 0.1, "refresh_every": 5}
# From this column count, a `Moments` stores its rows instead of their scatter.
WIDE_COLUMN_COUNT = 512
# Outputs of wide objects keep about this many entries along the last axis, to limit the file size.
MAX_OUTPUT_WIDTH = 8
# Batch size and step count at which each `OnlinePCA` is saved. Step 8 is between two refreshes.
ONLINE_STAGES = {"new": (10, 0), "warmup": (1, 2), "trained": (10, 8)}
MODEL_ATTRIBUTES = (
    *("components", "mean", "scale", "explained_variance", "explained_variance_ratio"),
    *("singular_values", "loadings", "feature_variance_ratio", "n_components", "n_features"),
    *("n_samples", "whiten", "retained_variance", "total_variance", "noise_variance"),
)


def make_rows(column_count):
    """Return 150 rows: iris, or a noisy linear map of it. RandomState's stream is frozen."""
    if column_count == 4:
        return ROWS
    rng = np.random.RandomState(0)
    return ROWS @ rng.normal(size=(4, column_count)) + 0.1 * rng.normal(size=(150, column_count))


def mask_entries(rows):
    return np.where(np.random.RandomState(1).random_sample(rows.shape) < 0.1, np.nan, rows)


def move_features(rows, axis):
    """Return `(n, d)` rows as a 3-D array with the features on `axis`, unless that is the last."""
    return rows if axis in (None, -1) else rows[None].swapaxes(2, axis)


def build_models():
    labeled = FRAME.set_axis(pd.date_range("2020-01-01", periods=4, name="day"), axis=1)
    return {
        "count": anypca.fit(ROWS, 2),
        "variance": anypca.fit(ROWS, variance=0.97, center=False, precision="highest"),
        "torch": anypca.fit(TENSOR, 2),
        "streamed": anypca.fit(iter(np.split(ROWS, 3)), 3),
        "wide": anypca.fit(make_rows(30)[:10], 3),
        "frame": anypca.fit(FRAME, 3, **STANDARD),
        "date-names": anypca.fit(labeled, 2),
        "zca": anypca.fit(ROWS, 3, whiten="zca"),
        "axis": anypca.fit(move_features(ROWS, 1), 2, axis=1),
        "feature-weights": anypca.fit(FRAME, 2, feature_weights=FEATURE_WEIGHTS, scale=True),
        "integer-weights": anypca.fit(ROWS, 2, weights=WEIGHTS),
        "fractional-weights": anypca.fit(ROWS, 2, weights=FRACTIONAL_WEIGHTS),
        "constant-column": anypca.fit(ROWS * [1, 0, 1, 1] + 1, 2, scale=True),
        "missing-tall": anypca.fit(mask_entries(ROWS), 2, missing="estimate", **STANDARD),
        "missing-wide": anypca.fit(mask_entries(make_rows(30)[:20]), 3, missing="estimate"),
    }


def build_objects():
    """Return everything that is stored as a plain pickle."""
    models, stack = build_models(), ROWS.reshape(2, 3, 25, 4)
    wide = make_rows(WIDE_COLUMN_COUNT)[:4].astype(np.float32)
    mask = FRACTIONAL_WEIGHTS.reshape(2, 3, 25)
    adjusted = anypca.Monitor(models["count"], ROWS)
    adjusted.t2_limit, adjusted.q_limit = 3.0, 0.1
    return {
        **{f"model-{name}": model for name, model in models.items()},
        "reduction": anypca.reduce(ROWS[:20], 2),
        "models-count": anypca.fit_each(TENSOR.view(stack.shape), 2, **STANDARD),
        "models-variance": anypca.fit_each(stack, variance=0.97, weights=mask),
        "monitor-frame": anypca.Monitor(models["frame"], FRAME, confidence=0.9),
        "monitor-missing": anypca.Monitor(models["missing-tall"], mask_entries(ROWS)),
        "monitor-adjusted": adjusted,
        "moments-new": anypca.Moments(),
        "moments-weighted": anypca.Moments(precision="highest").update(ROWS[:60], WEIGHTS[:60]),
        "moments-frame": anypca.Moments().update(FRAME[:60]),
        "moments-torch": anypca.Moments().update(TENSOR[:60]),
        "moments-axis": anypca.Moments(axis=1).update(move_features(ROWS[:60], 1)),
        "moments-wide": anypca.Moments().update(wide, WEIGHTS[:4]),
        "estimator-pca-new": anypca.sklearn.PCA(2, scale=True),
        "estimator-pca": anypca.sklearn.PCA(0.95, **STANDARD).fit(FRAME, sample_weight=WEIGHTS),
        "estimator-pca-partial": anypca.sklearn.PCA(2).partial_fit(ROWS[:60]),
        "estimator-incremental": anypca.sklearn.IncrementalPCA(2, whiten=True).fit(FRAME[:60]),
        "estimator-incremental-partial": anypca.sklearn.IncrementalPCA(3).partial_fit(ROWS[:60]),
        "estimator-svd": anypca.sklearn.TruncatedSVD(2).fit(ROWS),
    }


def train_online(layer, stage):
    batch_size, step_count = ONLINE_STAGES[stage]
    for batch in TENSOR.split(batch_size)[:step_count]:
        layer(move_features(batch, layer.dim))
    return layer


def get_layer_cases():
    """Return each case's constructor, and the function that brings a new layer to its state."""
    count, variance = partial(PCA, 4, 2), partial(PCA, 4, variance=0.97, **STANDARD)
    online = partial(OnlinePCA, 4, 2, **ONLINE)
    train = partial(train_online, stage="trained")
    weighted = partial(anypca.fit, FRAME, 2, feature_weights=FEATURE_WEIGHTS)
    return {
        "count-new": (count, lambda layer: layer),
        "count": (count, lambda layer: layer.fit(TENSOR)),
        "variance-new": (variance, lambda layer: layer),
        "variance": (variance, lambda layer: layer.fit(FRAME)),
        "dim": (partial(count, dim=1), lambda layer: layer.fit(move_features(TENSOR, 1))),
        "zca": (partial(count, whiten="zca", center=False), lambda layer: layer.fit(TENSOR)),
        "feature-weights": (count, lambda layer: layer.from_model(weighted())),
        "accumulating": (count, lambda layer: layer.partial_fit(TENSOR[:60], WEIGHTS[:60])),
        "finalized": (
            count,
            lambda layer: layer.partial_fit(TENSOR[:30]).finalize().partial_fit(TENSOR[30:60]),
        ),
        **{f"online-{s}": (online, partial(train_online, stage=s)) for s in ONLINE_STAGES},
        "online-standardized": (partial(online, **STANDARD), train),
        "online-zca": (partial(online, whiten="zca"), train),
        "online-dim": (partial(online, dim=1), train),
    }


def compute_model_outputs(model):
    names = (*MODEL_ATTRIBUTES, "axis", "missing", "solver", "feature_weights", "feature_names")
    rows = move_features(make_rows(model.n_features)[-3:], model.axis)
    outputs = {name: getattr(model, name) for name in names}
    for method in ("transform", "reconstruction_error", "score_samples"):
        outputs[method] = getattr(model, method)(rows)
    outputs["inverse_transform"] = model.inverse_transform(outputs["transform"])
    if model.missing == "estimate":
        incomplete = np.where(np.arange(model.n_features) % 4 == 1, np.nan, rows)
        outputs["impute"] = model.impute(incomplete)
        outputs["transform_incomplete"] = model.transform(incomplete)
    return outputs


def compute_models_outputs(models):
    outputs = {name: getattr(models, name) for name in (*MODEL_ATTRIBUTES, "shape")}
    outputs["transform"] = models.transform(ROWS[:12].reshape(2, 3, 2, 4))
    return outputs | {"indexed": models[1, 2].transform(ROWS[:3])}


def compute_monitor_outputs(monitor):
    outputs = {name: getattr(monitor, name) for name in ("confidence", "t2_limit", "q_limit")}
    outputs["contributions"] = np.stack(monitor.contributions(ROWS[:3]))
    return outputs | monitor.check(ROWS[:10] * np.linspace(1, 2, 10)[:, None])._asdict()


def compute_moments_outputs(moments):
    outputs = {name: getattr(moments, name) for name in ("count", "n_features", "feature_names")}
    if moments.count:
        outputs |= {"mean": moments.mean, "scatter": moments.scatter[:4]}
    axis = anypca.fit(moments, 1).axis if moments.count else None
    moments.update(move_features(make_rows(moments.n_features or 4)[60:70], axis))
    model = anypca.fit(moments, 2)
    names = "components", "explained_variance", "n_samples", "axis"
    return outputs | {f"resumed_{name}": getattr(model, name) for name in names}


def compute_estimator_outputs(estimator):
    rows = FRAME if hasattr(estimator, "feature_names_in_") else ROWS
    outputs = estimator.get_params()
    if hasattr(estimator, "n_features_in_"):
        for name in dir(estimator):
            if name.endswith("_") and not name.startswith("_") and name != "model_":
                with contextlib.suppress(AttributeError):  # a property that this fit lacks
                    outputs[name] = getattr(estimator, name)
        outputs["transform"] = estimator.transform(rows[:3])
    if hasattr(estimator, "partial_fit"):
        outputs["resumed"] = estimator.partial_fit(rows[60:]).transform(rows[:3])
    return outputs


def compute_layer_outputs(layer):
    """A step that the layer refuses with `RuntimeError` has no entry."""
    x, rest = (move_features(rows, layer.dim) for rows in (TENSOR[:3], TENSOR[60:]))
    outputs = {"dim": layer.dim}
    with contextlib.suppress(RuntimeError):
        outputs["forward"] = layer.eval()(x)
        outputs["inverse"] = layer.inverse(outputs["forward"])
    if isinstance(layer, OnlinePCA):
        batches = [move_features(batch, layer.dim) for batch in STEPS[8:]]
        outputs["resumed"] = torch.stack([layer.train()(batch) for batch in batches])[:, :2]
        return outputs
    if "forward" in outputs:
        outputs |= {f"model_{k}": v for k, v in compute_model_outputs(layer.model).items()}
    with contextlib.suppress(RuntimeError):
        outputs["resumed"] = layer.partial_fit(rest).finalize()(x)
    outputs["refitted"] = layer.fit(rest)(x)
    return outputs


def compute_outputs(stored):
    """Return an object's attributes and results, and those after resuming it, which mutates it.

    Each array becomes a NumPy array, with its original type under a second key.
    """
    functions = {
        anypca.Model: compute_model_outputs,
        anypca.Reduction: lambda r: {"scores": r.scores, **compute_model_outputs(r.model)},
        anypca.Models: compute_models_outputs,
        anypca.Monitor: compute_monitor_outputs,
        anypca.Moments: compute_moments_outputs,
        BaseEstimator: compute_estimator_outputs,
        torch.nn.Module: compute_layer_outputs,
    }
    (outputs,) = (
        function(stored) for cls, function in functions.items() if isinstance(stored, cls)
    )
    for name, value in list(outputs.items()):
        if isinstance(value, np.ndarray | torch.Tensor):
            array = np.asarray(value)
            stride = max(array.shape[-1] // MAX_OUTPUT_WIDTH, 1)
            outputs[name], outputs[f"{name}:type"] = array[..., ::stride], type(value).__name__
        elif isinstance(value, tuple):  # as text, so that the outputs name no pandas class
            outputs[name] = repr(value)
    return outputs


def load_file(path):
    if path.suffix == ".safetensors":
        return anypca.load(path)
    if path.suffix == ".pickle":
        return pickle.loads(path.read_bytes())
    if path.stem.startswith("layer-"):
        return torch.load(path, weights_only=False)
    layer = get_layer_cases()[path.stem.removeprefix("state-dict-")][0]()
    layer.load_state_dict(torch.load(path, weights_only=True))
    return layer


def write_files(output_directory):
    output_directory.mkdir()
    for name, value in build_objects().items():
        (output_directory / f"{name}.pickle").write_bytes(pickle.dumps(value))
        if isinstance(value, anypca.Model):
            value.save(output_directory / f"{name}.safetensors")
    for name, (construct, prepare) in get_layer_cases().items():
        layer = prepare(construct())
        torch.save(layer, output_directory / f"layer-{name}.pt")
        torch.save(layer.state_dict(), output_directory / f"state-dict-{name}.pt")
    paths = sorted(output_directory.iterdir())
    outputs = {path.name: compute_outputs(load_file(path)) for path in paths}
    (output_directory / "outputs.pickle").write_bytes(pickle.dumps(outputs))


if __name__ == "__main__":
    write_files(Path(__file__).parent / anypca.__version__)
