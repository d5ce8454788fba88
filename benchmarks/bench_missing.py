"""Tall and wide data with 20% of the entries missing. Errors are relative to the complete data."""

import statistics
import time
import timeit

import numpy as np
import pytest

import anypca
from benchmarks.backends import DEVICE_BACKENDS
from benchmarks.datasets import DATASETS
from benchmarks.timing import MaxErrors, record_measurement

# (n, d, k)
SIZES = [(20_000, 300, 30), (5000, 100, 10), (1000, 20, 2), (1000, 400, 10), (200, 1000, 5)]
DRY_RUN_SIZE = 2000, 20, 2
MISSING_FRACTION = 0.2
MAX_ERRORS = MaxErrors(variances=0.05)
# A fit that takes longer is timed only once.
MAX_REPEATED_SECONDS = 2


def fit_anypca(X, k):
    return anypca.fit(X, k, missing="estimate").to_numpy().explained_variance


def fit_statsmodels(X, k):
    from statsmodels.multivariate.pca import PCA

    # "eig" is the faster of its two solvers.
    return PCA(X, k, standardize=False, missing="fill-em", method="eig").eigenvals / (len(X) - 1)


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("dataset", ["planted", "patches"])
@pytest.mark.parametrize(
    ("name", "fit"), [("anypca", fit_anypca), ("statsmodels fill-em", fit_statsmodels)]
)
def test_fit_with_missing_values(
    request, record, load_backend, is_dry_run, size, dataset, name, fit
):
    device = request.config.getoption("device") if fit is fit_anypca else "cpu"
    backend_name = DEVICE_BACKENDS[device][0]
    backend = load_backend(backend_name)
    n, d, k = DRY_RUN_SIZE if is_dry_run else size
    record.update(workload=f"20% missing, {n} x {d} {dataset}", name=name, backend=backend_name)
    X = DATASETS[dataset](n, d, "float64")
    expected = anypca.fit(X, k).explained_variance
    X[np.random.default_rng(0).random(X.shape) < MISSING_FRACTION] = np.nan
    fit(backend.from_numpy(X[:200, :20]), 1)  # triggers the lazy imports

    rows = backend.from_numpy(X)
    start_time = time.perf_counter()
    variances, peak_bytes = backend.measure_peak_memory(lambda: fit(rows, k))
    seconds = None if is_dry_run else time.perf_counter() - start_time
    if seconds and seconds < MAX_REPEATED_SECONDS:
        seconds = statistics.median(timeit.repeat(lambda: fit(rows, k), number=1, repeat=3))
    error = float(np.abs(variances / expected - 1).max())
    record_measurement(record, seconds, peak_bytes, k, error, MAX_ERRORS)
