"""Fit plus transform, to a fixed number of components or to 99% of the variance."""

import importlib.util
import traceback

import pytest

from benchmarks.backends import DEVICE_BACKENDS
from benchmarks.implementations import TARGET_VARIANCE, ReduceOptions, is_anypca
from benchmarks.stages import measure_busy_seconds, measure_stages
from benchmarks.timing import TOLERANCES, measure_call, record_measurement


def make_timed_function(workload, implementation, X, expected_k):
    """Return the function to time. For a peer, it includes converting bfloat16 to float32."""
    variance = None if workload.k else TARGET_VARIANCE
    options = ReduceOptions(workload.k or expected_k, variance, workload.scale)
    needs_float32 = workload.dtype == "bfloat16" and not is_anypca(implementation.name)
    get_rows = X.float if needs_float32 else lambda: X
    if workload.includes_fit:
        return lambda: implementation.reduce(get_rows(), options)
    fitted = implementation.reduce(get_rows(), options)._replace(scores=None)
    return lambda: fitted._replace(scores=fitted.transform(get_rows()))


def test_reduce(record, load_backend, max_rounds, workload, backend_name, implementation):
    backend = load_backend(backend_name)
    record.update(workload=str(workload), category=workload.category, backend=backend_name)
    record.update(name=implementation.name, peer_group=implementation.peer_group)
    if not implementation.is_installed:
        record["skip_reason"] = "not installed"
        pytest.skip(f"{implementation.required_module} is not installed")
    record["skip_reason"] = "no data"
    reference = workload.load_reference()

    try:
        function = make_timed_function(
            workload, implementation, workload.load_rows(backend), reference.k
        )
        result, seconds, peak_bytes = measure_call(backend, function, max_rounds)
    except Exception as error:
        record["skip_reason"] = f"failed with {type(error).__name__}"
        if is_anypca(implementation.name):
            raise
        pytest.skip(traceback.format_exc())  # a peer's error does not fail the run

    record_measurement(
        record,
        seconds,
        peak_bytes,
        len(result.variances),
        reference.compute_variance_error(result),
        TOLERANCES[workload.dtype],
        scores=result.scores,
        scores_error=reference.compute_scores_error(result),
        is_direct=implementation.is_direct,
    )
    del result
    is_cuda = backend_name in DEVICE_BACKENDS["cuda"]
    if is_anypca(implementation.name) and is_cuda and workload.includes_fit:
        _, stage_seconds, record["compute_dtypes"] = measure_stages(backend, function, max_rounds)
        record["stage_seconds"] = stage_seconds
        stage_seconds["idle GPU"] = None
        if seconds and importlib.util.find_spec("torch"):
            stage_seconds["idle GPU"] = max(seconds - measure_busy_seconds(backend, function), 0)
