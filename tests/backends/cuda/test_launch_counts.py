"""The launches, synchronizations and reads of X in a call, counted on the emulator."""

import math

import numpy as np
import pytest

import anypca
from benchmarks.datasets import make_patches, make_planted
from tests.array_backends import to_host
from tests.contract import assert_contract, make_noise
from tests.cuda_emulator import trace

pytestmark = [
    pytest.mark.backends("torch-cuda", "cupy"),
    pytest.mark.usefixtures("require_emulator"),
    pytest.mark.every_case,
]


def trace_call(function):
    with trace.record_calls() as calls:
        result = function()
    return result, calls


def list_launches_reading(X, calls):
    """Return the name of each launch that has all of X as an operand."""
    start = X.data_ptr() if hasattr(X, "data_ptr") else X.data.ptr
    size = math.prod(X.shape)
    return [
        call.name
        for call in calls.launches
        if any(
            operand.address == start and math.prod(operand.shape) > size / 3
            for operand in call.operands
        )
    ]


@pytest.mark.parametrize(
    ("make_data", "d", "k", "gpu"),
    [
        pytest.param(make_patches, 256, None, (90, 12), id="patches at 99%"),
        pytest.param(make_patches, 256, 100, (80, 12), id="patches through cuBLAS"),
        pytest.param(make_planted, 1000, None, (90, 132), marks=pytest.mark.slow, id="planted"),
        pytest.param(make_patches, 1000, 100, (90, 132), marks=pytest.mark.slow, id="full size"),
        pytest.param(
            make_patches, 1000, None, (80, 108), marks=pytest.mark.slow, id="full size at 99%"
        ),
    ],
)
def test_reduce_reads_the_data_twice_with_few_launches(
    backend, monkeypatch, emulate_gpu, make_data, d, k, gpu
):
    # A first call would also run the self-tests, which test_self_test.py covers.
    monkeypatch.setattr("anypca._backends.self_test.FastPath._run_self_test", lambda *_: None)
    monkeypatch.setattr("anypca._backends.self_test._tested_variants", set())
    monkeypatch.setattr("anypca._backends.self_test.fast_path_status", {})
    emulate_gpu(*gpu)
    data = make_data(16_384, d)
    X = backend(data)
    if gpu[0] != 90:
        monkeypatch.setattr("anypca._backends.cuda.scatter.MAX_FUSED_COLUMNS", 0)
    (scores, model), calls = trace_call(lambda: anypca.reduce(X, k))
    assert len(calls.launches) <= 140
    assert len(calls.waits) <= 4
    assert len(list_launches_reading(X, calls)) == 2
    assert not [call for call in calls.launches if "eigh" in call.name or "svd" in call.name]
    projection = [call.name for call in calls.launches].index("kernel.project")
    early_waits = [wait for wait in calls.waits if wait.launch_count <= projection]
    assert len(early_waits) == (0 if k else 1)
    assert_contract(data, model, scores, variance=None if k else 0.99)


def test_fit_measures_variances_with_the_fused_projection(backend, attempted_precisions):
    data = make_patches(16_384, 256)
    X = backend(data)
    model, calls = trace_call(lambda: anypca.fit(X))
    assert attempted_precisions == ["float16"]
    assert list_launches_reading(X, calls) == ["kernel.accumulate_scatter", "kernel.project"]
    assert_contract(data, model, variance=0.99)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("offset", [0.1, 30])
def test_16_bit_rows_near_zero_are_multiplied_in_place(
    backend, attempted_precisions, dtype, offset
):
    if (backend.name, dtype) == ("cupy", "bfloat16"):
        pytest.skip("CuPy has no bfloat16 of its own")
    data = make_planted(17_000, 64)
    data = data - data.mean(axis=0) + offset
    X = backend(data, dtype) if dtype == "float16" else backend(data).bfloat16()
    model, calls = trace_call(lambda: anypca.fit(X))
    assert attempted_precisions == ["float16"]
    assert any("float16" in name for name in list_launches_reading(X, calls)) == (offset < 1)
    assert_contract(to_host(X), model, variance=0.99)


def test_launch_counts_of_small_calls(backend):
    X, moments = backend(make_noise(64, 30)), anypca.Moments()
    model = anypca.fit(X, 5)
    model.transform(X), moments.update(X)
    _, calls = trace_call(lambda: model.transform(X))
    # Three compute the scores, and three more and the wait check for overflow.
    assert len(calls.launches) <= 3 + 3 + (backend.name == "torch-cuda")
    assert len(calls.waits) == 1
    _, calls = trace_call(lambda: moments.update(X))
    assert len(calls.launches) <= 8
    assert len(calls.waits) == 1  # to reject NaN while its batch is still known
    assert np.isfinite(to_host(moments.mean)).all()
