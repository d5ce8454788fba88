"""Sparse data, and the automatic solver selection."""

import numpy as np
import pytest
import scipy.sparse

from benchmarks.backends import NumPyBackend
from benchmarks.datasets import DATASETS, make_sparse_counts
from benchmarks.implementations import ReduceOptions, reduce_anypca, run_estimator
from benchmarks.reference import compute_projection_error
from benchmarks.timing import TOLERANCES, measure_call, record_measurement

SPARSE_DATASETS = {
    "uniform": lambda n, d, density: scipy.sparse.random_array(
        (n, d), density=density, format="csr", dtype="f4", rng=0
    ),
    "word counts": make_sparse_counts,
}
# (data set, n, d, k) near the crossovers between solvers. The cost model was not fitted to them.
CROSSOVER_PROBLEMS = [
    ("patches", 18_000, 3300, 16),
    ("patches", 80_000, 500, 8),
    ("power-law", 1700, 22_000, 40),
]


def measure_and_record(record, max_rounds, X, function):
    """A float64 reference is too slow at these sizes, so variances are checked by the scores'."""
    result, seconds, peak_bytes = measure_call(NumPyBackend(), function, max_rounds)
    error = np.max(np.abs(result.scores.var(axis=0, ddof=1, dtype=float) / result.variances - 1))
    mean = (X.astype(float) if scipy.sparse.issparse(X) else X).mean(axis=0, dtype=float)
    record_measurement(
        record,
        seconds,
        peak_bytes,
        len(result.variances),
        float(error),
        TOLERANCES["float32"],
        scores=result.scores,
        scores_error=compute_projection_error(result, X, mean),
    )


def reduce_sparse_sklearn(X, options):
    from sklearn.decomposition import PCA

    return run_estimator(PCA(options.k, random_state=0), X)


@pytest.mark.parametrize("name", ["anypca", "scikit-learn"])
@pytest.mark.parametrize("dataset", SPARSE_DATASETS)
def test_sparse(record, max_rounds, dataset, name):
    X = SPARSE_DATASETS[dataset](50_000, 10_000, 0.002)
    reduce = reduce_anypca if name == "anypca" else reduce_sparse_sklearn
    workload = f"sparse 50,000 x 10,000 at 0.2%, {dataset}, k = 50"
    record.update(workload=workload, category="sparse data", backend="numpy", name=name)
    measure_and_record(record, max_rounds, X, lambda: reduce(X, ReduceOptions(50)))


@pytest.fixture(scope="module", params=CROSSOVER_PROBLEMS, ids=str)
def crossover_problem(request):
    dataset, n, d, k = request.param
    return DATASETS[dataset](n, d), k, f"{n:,} x {d:,} {dataset}, k = {k}"


@pytest.mark.parametrize("solver", ["auto", "direct", "iterative"])
def test_solver_selection(record, max_rounds, crossover_problem, solver):
    X, k, workload = crossover_problem
    if solver == "direct":
        solver = "covariance" if len(X) >= X.shape[1] else "gram"
    # Each solver is compared with "auto", and none enters a mean speed-up.
    record.update(workload=workload, backend="numpy", has_baseline=True)
    record["name"] = f"anypca, solver={solver}"
    measure_and_record(record, max_rounds, X, lambda: reduce_anypca(X, ReduceOptions(k), solver))
