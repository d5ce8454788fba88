"""The time of each stage within real calls of `reduce`, and the time that the GPU is busy."""

import math
import statistics
import time
from contextlib import ExitStack
from unittest import mock

from benchmarks import internals


def measure_stages(backend, function, max_rounds):
    """Return the result, each stage's median seconds, and the compute dtypes that the fit tried.

    The device is synchronized between stages, so their sum slightly exceeds an ordinary call.
    """
    seconds_per_call, compute_dtypes = [], []

    def instrument_stage(stage, stage_function):
        def call_with_timer(*arguments, **options):
            if stage == "covariance":
                compute_dtypes.append(internals.get_compute_dtype(arguments))
            backend.synchronize()
            seconds = seconds_per_call[-1]
            previous_seconds = seconds[stage]  # read first, so that a nested call counts once
            start_time = time.perf_counter()
            try:
                return stage_function(*arguments, **options)
            finally:  # a product that overflows has taken time too
                backend.synchronize()
                seconds[stage] = previous_seconds + time.perf_counter() - start_time

        return call_with_timer

    def measure_one_call():
        compute_dtypes.clear()
        seconds_per_call.append(seconds := dict.fromkeys(internals.STAGE_FUNCTIONS, 0.0))
        start_time = time.perf_counter()
        result = function()
        backend.synchronize()
        seconds["other"] = time.perf_counter() - start_time - sum(seconds.values())
        return result

    with ExitStack() as stack:
        for stage, paths in internals.STAGE_FUNCTIONS.items():
            for owner, name in map(internals.resolve_path, paths):
                wrapper = instrument_stage(stage, vars(owner)[name])
                stack.enter_context(mock.patch.object(owner, name, wrapper))
        for _ in range(1 + max_rounds):
            result = measure_one_call()
    cold_call, *warm_calls = seconds_per_call
    medians = {
        stage: statistics.median(call[stage] for call in warm_calls) if warm_calls else None
        for stage in cold_call
    }
    return result, medians, compute_dtypes


def measure_busy_seconds(backend, function):
    """Return the time during which a warm call has any kernel or copy running on the GPU.

    torch's profiler records those of every library.
    """
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        function()
        backend.synchronize()
    events = (event for event in profiler.events() if event.device_type.name == "CUDA")
    intervals = ((event.time_range.start, event.time_range.end) for event in events)
    return compute_union_length(intervals) / 1e6


def compute_union_length(intervals):
    """Return the length of the union of (start, stop) intervals."""
    length, covered_until = 0, -math.inf
    for start, stop in sorted(intervals):
        length += max(stop - max(start, covered_until), 0)
        covered_until = max(covered_until, stop)
    return length
