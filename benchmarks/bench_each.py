"""Batches of small float32 problems: `reduce_each` against the batched textbook algorithm."""

import numpy as np
import pytest
from array_api_compat import array_namespace

import anypca
from benchmarks.backends import DEVICE_BACKENDS
from benchmarks.reference import to_host_float64
from benchmarks.timing import TOLERANCES, measure_call, record_measurement

# (batch size, n, d, k) of point neighborhoods, groups, attention heads and patch tokens.
SIZES = [(50_000, 16, 3, 2), (2000, 64, 8, 2), (64, 1024, 128, 16), (32, 256, 384, 3)]
DRY_RUN_BATCH_SIZE = 8
# The number of problems that are compared with a float64 SVD.
CHECKED_PROBLEM_COUNT = 8


def reduce_textbook(X, k):
    """Return the scores from `eigh` of the covariance, or of the Gram matrix if X is wide."""
    xp = array_namespace(X)
    centered = X - xp.mean(X, axis=-2, keepdims=True)
    transposed = xp.matrix_transpose(centered)
    if X.shape[-2] < X.shape[-1]:
        values, vectors = xp.linalg.eigh(centered @ transposed)
        return vectors[..., -k:] * xp.sqrt(values[:, None, -k:])
    return centered @ xp.linalg.eigh(transposed @ centered)[1][..., -k:]


REDUCE_FUNCTIONS = {
    "anypca": lambda X, k: anypca.reduce_each(X, k).scores,
    "textbook": reduce_textbook,
}


def make_batch(batch_size, n, d):
    """Return Gaussian problems whose i-th variance is 1 / i, in random directions."""
    rng = np.random.default_rng(0)
    mixing = np.linalg.qr(rng.standard_normal((d, d)))[0] / np.sqrt(np.arange(1, d + 1))
    return rng.standard_normal((batch_size, n, d), np.float32) @ mixing.T.astype(np.float32)


def compute_variance_error(X, scores):
    centered = X.astype(float) - X.mean(axis=1, keepdims=True, dtype=float)
    expected = np.linalg.svd(centered, compute_uv=False)[:, : scores.shape[-1]] ** 2
    actual = -np.sort(-np.sum(to_host_float64(scores) ** 2, axis=1))
    return float(np.abs(actual / expected - 1).max())


@pytest.mark.parametrize("name", REDUCE_FUNCTIONS)
@pytest.mark.parametrize("backend_index", [0, 1])
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_reduce_each(
    request, record, load_backend, max_rounds, is_dry_run, size, backend_index, name
):
    backend_name = DEVICE_BACKENDS[request.config.getoption("device")][backend_index]
    backend = load_backend(backend_name)
    batch_size, n, d, k = size
    batch_size = DRY_RUN_BATCH_SIZE if is_dry_run else batch_size
    record.update(workload=f"{batch_size:,} of {n} x {d}", name=name, backend=backend_name)
    host_batch = make_batch(batch_size, n, d)
    X = backend.from_numpy(host_batch)
    scores, seconds, peak_bytes = measure_call(
        backend, lambda: REDUCE_FUNCTIONS[name](X, k), max_rounds, budget_seconds=1.0
    )
    checked = slice(CHECKED_PROBLEM_COUNT)
    error = compute_variance_error(host_batch[checked], scores[checked])
    record_measurement(record, seconds, peak_bytes, k, error, TOLERANCES["float32"], scores=scores)
