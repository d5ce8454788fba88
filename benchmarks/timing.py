"""Timing of a call, and its record. The first call, which imports and compiles, is not timed."""

import statistics
import time
from typing import NamedTuple

from benchmarks.implementations import is_anypca

# A round repeats a call until it has lasted this long, as a caller's loop would.
MIN_ROUND_SECONDS = 0.05


class MaxErrors(NamedTuple):
    variances: float
    scores: float | None = None


# Those of docs/accuracy.md. Scores in bfloat16 have eight significant bits.
TOLERANCES = {
    "float32": MaxErrors(1e-4, 1e-5),
    "float64": MaxErrors(1e-8, 1e-10),
    "bfloat16": MaxErrors(1e-4, 2.0**-8),
}


def measure_call(backend, function, max_rounds, budget_seconds=2.0):
    """Return the function's result, its median time in seconds, and its peak memory in bytes.

    Rounds are added while they fit in `budget_seconds`. With `max_rounds=0`, the time is None.
    """

    def call_and_synchronize():
        result = function()
        backend.synchronize()
        return result

    result, peak_bytes = backend.measure_peak_memory(call_and_synchronize)
    times = []
    while len(times) < max_rounds and sum(times) + max(times, default=0) <= budget_seconds:
        backend.wait_until_idle()
        times.append(_time_round(call_and_synchronize))
    if times and min(times) < budget_seconds / 2:
        # The first peak includes the memory of imports and compilers.
        del result
        result, peak_bytes = backend.measure_peak_memory(call_and_synchronize)
    return result, statistics.median(times) if times else None, peak_bytes


def _time_round(function):
    start_time = time.perf_counter()
    call_count = seconds = 0
    while seconds < MIN_ROUND_SECONDS:
        function()
        call_count += 1
        seconds = time.perf_counter() - start_time
    return seconds / call_count


def record_measurement(
    record,
    seconds,
    peak_bytes,
    k,
    error,
    tolerances,
    *,
    scores=None,
    scores_error=None,
    is_direct=True,
):
    """Fill in `record`, and fail if it is anypca's and an error exceeds its tolerance.

    `is_eligible` says whether the record enters a speed-up. A peer's does if its method is direct,
    or if its variances are accurate; the error of its scores never excludes it.
    """
    has_accurate_variances = is_accurate = error <= tolerances.variances
    if scores_error is not None:
        record["scores_error"] = scores_error
        is_accurate = is_accurate and scores_error <= tolerances.scores
    is_peer = not is_anypca(record["name"])
    output_bytes = 0 if scores is None else scores.nbytes
    record.pop("skip_reason", None)
    record.update(
        seconds=seconds,
        extra_bytes=None if peak_bytes is None else max(peak_bytes - output_bytes, 0),
        error=error,
        k=k,
        is_accurate=is_accurate,
        is_eligible=(is_direct or has_accurate_variances) if is_peer else is_accurate,
    )
    assert is_accurate or is_peer
