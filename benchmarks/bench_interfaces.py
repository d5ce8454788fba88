"""Each input type and interface, against `anypca.fit` or `transform` of the same NumPy array."""

import functools
import subprocess
import sys

import numpy as np
import pytest

import anypca
from benchmarks.backends import NumPyBackend
from benchmarks.datasets import make_power_law
from benchmarks.timing import measure_call

# (n, d, k). The first shows the fixed overhead, and the second the cost per row.
SIZES = [(300, 24, 5), (70_000, 384, 48)]


def to_pandas(X):
    import pandas

    return pandas.DataFrame(X).add_prefix("x")


def to_polars(X):
    import polars

    return polars.from_numpy(X, orient="row")


def to_torch(X):
    import torch

    return torch.from_numpy(X)


def to_dask(X):
    import dask.array

    return dask.array.from_array(X, (25_000, -1), name=False)


def split_batches(X):
    return [X[start : start + 512] for start in range(0, len(X), 512)]


def fit_estimator(X, k):
    return anypca.sklearn.PCA(k).fit(X)


def fit_estimator_incrementally(batches, k):
    estimator = anypca.sklearn.PCA(k)
    for batch in batches:
        estimator.partial_fit(batch)
    return estimator.components_


def fit_layer(X, k):
    return anypca.torch.PCA(X.shape[1], k).fit(X)


# name: (input conversion, fit function)
FITS = {
    "anypca.fit": (np.asarray, anypca.fit),
    "column-major": (np.asfortranarray, anypca.fit),
    "torch": (to_torch, anypca.fit),
    "estimator": (np.asarray, fit_estimator),
    "layer": (to_torch, fit_layer),
    "pandas": (to_pandas, anypca.fit),
    "Polars": (to_polars, anypca.fit),
    "stream": (split_batches, anypca.fit),
    "partial_fit": (split_batches, fit_estimator_incrementally),
    "Dask": (to_dask, anypca.fit),
}
# name: (input conversion, fit function, timed function of the fitted model and the input)
TRANSFORMS = {
    "transform": (np.asarray, anypca.fit, lambda model, X: model.transform(X)),
    "torch": (to_torch, anypca.fit, lambda model, X: model.transform(X)),
    "estimator": (np.asarray, fit_estimator, lambda model, X: model.transform(X)),
    "layer": (to_torch, fit_layer, lambda model, X: model(X)),
    "pandas": (to_pandas, anypca.fit, lambda model, X: model.transform(X)),
    "Polars": (to_polars, anypca.fit, lambda model, X: model.transform(X)),
    "Dask": (to_dask, anypca.fit, lambda model, X: model.transform(X).compute()),
    "reconstruction_error": (np.asarray, anypca.fit, anypca.Model.reconstruction_error),
    "score_samples": (np.asarray, anypca.fit, anypca.Model.score_samples),
}


@pytest.fixture(scope="module", params=SIZES, ids=str)
def problem(request):
    n, d, k = request.param
    return make_power_law(n, d), k, f"{n:,} x {d:,} power-law, k = {k}"


@pytest.fixture
def record_call(record, max_rounds):
    def measure_and_record(workload, name, function):
        result, seconds, peak_bytes = measure_call(NumPyBackend(), function, max_rounds, 1.5)
        output_bytes = 4 * int(np.prod(getattr(result, "shape", ())))
        extra_bytes = None if peak_bytes is None else max(peak_bytes - output_bytes, 0)
        record.update(workload=workload, backend="", name=name, k="")
        record.update(seconds=seconds, extra_bytes=extra_bytes, is_eligible=True, has_baseline=True)

    return measure_and_record


@pytest.mark.parametrize("name", FITS)
def test_fit(record_call, problem, name):
    X, k, label = problem
    convert, fit = FITS[name]
    record_call(f"fit {label}", name, functools.partial(fit, convert(X), k))


@pytest.mark.parametrize("name", [*TRANSFORMS, "inverse_transform"])
def test_transform(record_call, problem, name):
    X, k, label = problem
    if name == "inverse_transform":
        scores, model = anypca.reduce(X, k)
        function = functools.partial(model.inverse_transform, scores)
    else:
        convert, fit, transform = TRANSFORMS[name]
        function = functools.partial(transform, fit(convert(X[:5000]), k), convert(X))
    record_call(f"transform {label}", name, function)


@pytest.mark.parametrize("name", ["transform", "torch", "estimator", "layer", "pandas", "Polars"])
def test_transform_one_row(record_call, name):
    convert, fit, transform = TRANSFORMS[name]
    X = make_power_law(2000, 384)
    function = functools.partial(transform, fit(convert(X), 48), convert(X[:1]))
    record_call("transform 1 x 384, k = 48", name, function)


@pytest.mark.parametrize("module", ["numpy", "anypca"])
def test_import(record_call, module):
    command = [sys.executable, "-c", f"import {module}"]
    record_call("start Python", f"import {module}", lambda: subprocess.run(command, check=True))
