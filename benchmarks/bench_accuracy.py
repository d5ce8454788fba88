"""`reduce` to 99% and to k = 100 on each CUDA backend, checked against the accuracy contract."""

import numpy as np
import pytest

import anypca
from benchmarks import datasets, internals
from benchmarks.backends import DEVICE_BACKENDS
from benchmarks.implementations import TARGET_VARIANCE, Result
from benchmarks.reference import Reference
from benchmarks.stages import measure_stages
from benchmarks.workloads import DRY_RUN_SHAPE
from tests.contract import assert_contract

# The shape of the demo's patches. Its float64 SVD takes a few seconds.
SHAPE = 50_000, 972


# "planted" needs no optional package and no download, so at least one data set is always checked.
@pytest.fixture(scope="module", params=["patches", "embeddings", "planted"])
def dataset(request, is_dry_run):
    if make_data := datasets.DATASETS.get(request.param):
        return request.param, make_data(*(DRY_RUN_SHAPE if is_dry_run else SHAPE))
    path = request.config.getoption("embeddings")
    try:
        X = np.load(path) if path else datasets.load_token_embeddings()
    except FileNotFoundError:
        pytest.skip("the embeddings have not been downloaded; pass --embeddings FILE.npy")
    X = X[: DRY_RUN_SHAPE[0], : DRY_RUN_SHAPE[1]] if is_dry_run else X
    return request.param, np.ascontiguousarray(X, np.float32)


@pytest.mark.parametrize("k", [None, 100])
@pytest.mark.parametrize("backend_name", DEVICE_BACKENDS["cuda"])
def test_reduce_meets_contract(record, load_backend, dataset, backend_name, k):
    backend = load_backend(backend_name)
    dataset_name, X = dataset
    k = k and min(k, X.shape[1] // 2)
    variance = None if k else TARGET_VARIANCE
    target = f"k = {k}" if k else "99%"
    record["accuracy_check"] = f"{X.shape[0]:,} x {X.shape[1]:,} {dataset_name}, {target}"
    record.update(backend=backend_name, name="anypca", contract="failed")
    rows = backend.from_numpy(X)
    (scores, model), _, record["compute_dtypes"] = measure_stages(
        backend, lambda: anypca.reduce(rows, k, variance=variance), max_rounds=0
    )
    record["kernels"] = internals.list_enabled_fast_paths(rows)
    result = Result(scores, model.components, model.explained_variance)
    error = Reference(X, scale=False).compute_variance_error(result)
    record.update(k=model.n_components, error=error)
    assert (type(scores), scores.device) == (type(rows), rows.device)
    assert_contract(X, model, scores, variance=variance)
    record["contract"] = "met"
