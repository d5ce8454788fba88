"""Fits of an iterator of batches, a Dask array and a memory-mapped file."""

import os
import tracemalloc

import numpy as np
import pytest

import anypca
from benchmarks.backends import NumPyBackend
from benchmarks.datasets import make_patches, make_planted
from benchmarks.implementations import Result
from benchmarks.reference import Reference
from benchmarks.timing import TOLERANCES, measure_call, record_measurement

N, D, K = 25_600, 1000, 100
BATCH_SIZE = 256


def iter_batches(X):
    return (X[start : start + BATCH_SIZE] for start in range(0, len(X), BATCH_SIZE))


def to_dask(X):
    import dask
    import dask.array as da

    # `from_array` would copy the whole ndarray, inside the timed call.
    chunks = [dask.delayed(chunk, pure=False, traverse=False) for chunk in np.split(X, 10)]
    return da.concatenate([da.from_delayed(chunk, (N // 10, D), X.dtype) for chunk in chunks])


def fit_anypca(source, k=K):
    model = anypca.fit(source, k)
    return Result(None, model.components, model.explained_variance)


def fit_incremental_pca(X):
    from sklearn.decomposition import IncrementalPCA

    estimator = IncrementalPCA(K)
    for batch in iter_batches(X):
        estimator.partial_fit(batch)
    return Result(None, estimator.components_, estimator.explained_variance_)


def fit_dask_ml(X, solver):
    from dask_ml.decomposition import PCA

    estimator = PCA(K, svd_solver=solver, iterated_power=2, random_state=0).fit(to_dask(X))
    return Result(None, estimator.components_, estimator.explained_variance_)


DATA_LABEL = f"{N:,} x {D:,} patches"
STREAM_LABEL = f"{DATA_LABEL} in batches of {BATCH_SIZE}"
DASK_LABEL = f"{DATA_LABEL} as a Dask array"
CASES = [
    (f"{DATA_LABEL} in memory", "anypca", "anypca", fit_anypca, True),
    (STREAM_LABEL, "anypca", "anypca", lambda X: fit_anypca(iter_batches(X)), True),
    (STREAM_LABEL, "IncrementalPCA", "sklearn", fit_incremental_pca, True),
    (DASK_LABEL, "anypca", "dask", lambda X: fit_anypca(to_dask(X)), True),
    (DASK_LABEL, "dask-ml", "dask_ml", lambda X: fit_dask_ml(X, "full"), True),
    (DASK_LABEL, "dask-ml randomized", "dask_ml", lambda X: fit_dask_ml(X, "randomized"), False),
]


@pytest.fixture(scope="module")
def problem():
    X = make_patches(N, D)
    return X, Reference(X, scale=False)


@pytest.mark.parametrize(("workload", "name", "required_module", "fit", "is_direct"), CASES)
def test_chunked_input(
    record, max_rounds, problem, workload, name, required_module, fit, is_direct
):
    X, reference = problem
    record.update(workload=workload, category=workload, backend="numpy", name=name)
    record["skip_reason"] = "not installed"
    pytest.importorskip(required_module)
    result, seconds, peak_bytes = measure_call(NumPyBackend(), lambda: fit(X), max_rounds)
    error = reference.compute_variance_error(result)
    record_measurement(
        record, seconds, peak_bytes, K, error, TOLERANCES["float32"], is_direct=is_direct
    )


class TracemallocBackend(NumPyBackend):
    """Measures allocations, because resident memory would include a mapped file's pages."""

    def measure_peak_memory(self, function):
        tracemalloc.start()
        try:
            return function(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


@pytest.fixture(scope="module")
def memmap_problem(tmp_path_factory):
    """2.4 GB: a million rows repeated three times, so that one reference serves both sizes."""
    path = tmp_path_factory.mktemp("memmap") / "X.bin"
    X = make_planted(1_000_000, 200)
    with path.open("wb") as file:
        for _ in range(3):
            X.tofile(file)
        os.fsync(file)  # otherwise the writeback would occupy a core during the timing
    yield np.memmap(path, X.dtype, "r").reshape(-1, 200), Reference(X, scale=False)
    path.unlink()


@pytest.mark.parametrize("row_count", [1_000_000, 3_000_000])
def test_memmap_input(record, max_rounds, memmap_problem, row_count):
    X, reference = memmap_problem
    k = 20
    record.update(workload=f"{row_count:,} x 200 in a file", backend="numpy", name="anypca")
    result, seconds, peak_bytes = measure_call(
        TracemallocBackend(), lambda: fit_anypca(X[:row_count], k), max_rounds
    )
    error = reference.compute_variance_error(result)
    record_measurement(record, seconds, peak_bytes, k, error, TOLERANCES["float32"])
