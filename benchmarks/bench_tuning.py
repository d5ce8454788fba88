"""Each stage of a CUDA fit, under each candidate value of its tuning constants."""

import functools

import numpy as np
import pytest

from benchmarks import internals
from benchmarks.datasets import make_patches
from benchmarks.implementations import TARGET_VARIANCE, ReduceOptions, reduce_anypca
from benchmarks.reference import to_host_float64
from benchmarks.stages import measure_stages
from benchmarks.timing import TOLERANCES, measure_call
from benchmarks.workloads import DRY_RUN_SHAPE

# (size, k)
EIGENPROBLEMS = [(128, 32), (384, 100), (768, 720), (1000, 100), (1000, 1000), (2048, 200)]


def run_eigh(matrix, k):
    import torch

    values, vectors = torch.linalg.eigh(matrix)
    return values.flip(0)[:k], vectors[:, -k:].flip(1).T


EIGENSOLVERS = {
    "on chip": internals.compute_eigenpairs,
    "float64 eigh": run_eigh,
    "float32 eigh": lambda matrix, k: run_eigh(matrix.float(), k),
}


def pytest_generate_tests(metafunc):
    if "sweep" in metafunc.fixturenames:
        is_extended = metafunc.config.getoption("suite") == "tuning"
        sweeps = internals.BASIC_SWEEPS + (internals.EXTENDED_SWEEPS if is_extended else [])
        cases = {f"{sweep}-{value}": (sweep, value) for sweep in sweeps for value in sweep.values}
        metafunc.parametrize(("sweep", "value"), cases.values(), ids=list(cases))
    if "size" in metafunc.fixturenames:
        is_dry_run = metafunc.config.getoption("dry_run", False)
        problems = [(DRY_RUN_SHAPE[1], 8)] if is_dry_run else EIGENPROBLEMS
        metafunc.parametrize(("size", "k"), problems)


@pytest.fixture(autouse=True)
def _reset_fast_paths(fallback_warnings):
    """A candidate that fails its self-test must not disable the kernel for the next."""
    internals.reset_self_tests()
    fallback_warnings.clear()


@functools.lru_cache(1)
def make_eigenproblem(size):
    covariance = np.cov(make_patches(4 * size, size).T)
    return covariance, np.linalg.eigvalsh(covariance)[::-1]


@pytest.mark.parametrize("solver", EIGENSOLVERS)
def test_eigensolver(record, load_backend, max_rounds, size, k, solver):
    backend = load_backend("torch-cuda")
    covariance, expected = make_eigenproblem(size)
    record.update(sweep=f"eigensolver: {k} of {size}", backend="torch-cuda", name=solver)
    solve = functools.partial(EIGENSOLVERS[solver], backend.from_numpy(covariance), k)
    result, seconds, _ = measure_call(backend, solve, max_rounds, budget_seconds=0.2)
    values, vectors = map(to_host_float64, result)
    quotients = np.vecdot(vectors @ covariance, vectors)
    error = float(np.abs(np.stack([values, quotients]) / expected[:k] - 1).max())
    is_accurate = error <= TOLERANCES["float32"].variances
    record.update(seconds=seconds, error=error, is_accurate=is_accurate)


def test_stage(record, load_backend, monkeypatch, max_rounds, is_dry_run, sweep, value):
    backend = load_backend("torch-cuda")
    workload = sweep.workload.shrink_for_dry_run() if is_dry_run else sweep.workload
    for path, fixed_value in sweep.fixed_constants:
        internals.set_constant(monkeypatch, path, fixed_value)
    current_value = internals.set_constant(monkeypatch, sweep.constant, value)
    name = f"{value}" + " (current)" * (current_value == value)
    record.update(sweep=str(sweep), backend="torch-cuda", name=name)
    rows = workload.load_rows(backend)
    options = ReduceOptions(workload.k, None if workload.k else TARGET_VARIANCE)
    result, seconds, _ = measure_stages(backend, lambda: reduce_anypca(rows, options), max_rounds)

    reference = workload.load_reference()
    tolerances = TOLERANCES[workload.dtype]
    error = reference.compute_variance_error(result)
    scores_error = reference.compute_scores_error(result)
    is_accurate = error <= tolerances.variances and scores_error <= tolerances.scores
    record.update(seconds=seconds[sweep.stage], error=error, is_accurate=is_accurate)
