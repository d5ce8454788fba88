"""Errors allow for each peer's conventions, and only eligible records enter a speed-up."""

import re
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import implementations, report, steps, timing, workloads
from benchmarks.backends import BACKEND_CLASSES, DEVICE_BACKENDS
from benchmarks.datasets import make_planted
from benchmarks.implementations import TARGET_VARIANCE, ReduceOptions, Result
from benchmarks.reference import Reference
from benchmarks.workloads import Workload
from tests import ROOT

DIRECT_CPU_CASES = [
    pytest.param(backend, implementation, id=f"{implementation.name}-{backend}")
    for implementation in [*implementations.ANYPCA_ON_CPU, *implementations.DIRECT_PEERS]
    for backend in implementation.backends
    if backend in DEVICE_BACKENDS["cpu"]
]


def format_records(*rows):
    defaults = {
        "workload": "c",
        "backend": "cupy",
        "extra_bytes": 0,
        "error": 0,
        "k": 1,
        "is_eligible": True,
    }
    results = {"hardware": "", "command": "", "date": "", "versions": {}, "steps": []}
    return report.format_markdown({**results, "records": [defaults | row for row in rows]})


@pytest.mark.parametrize("shape", [(300, 30), (30, 300)], ids=["tall", "wide"])
@pytest.mark.parametrize(("library", "implementation"), DIRECT_CPU_CASES)
def test_direct_methods_have_no_error_on_scaled_data(library, implementation, shape):
    X = make_planted(*shape, "float64")
    reference = Reference(X, scale=True)
    for options, k in [
        (ReduceOptions(2, None, True), 2),
        (ReduceOptions(reference.k, TARGET_VARIANCE, True), reference.k),
    ]:
        result = implementation.reduce(BACKEND_CLASSES[library]().from_numpy(X.copy()), options)
        assert len(result.variances) == k
        assert (
            max(reference.compute_variance_error(result), reference.compute_scores_error(result))
            < 1e-10
        )


def test_wrong_scores_fail_anypca_but_only_flag_a_peer():
    X = make_planted(300, 30)
    reference = Reference(X, scale=False)
    result = implementations.reduce_anypca(X, ReduceOptions(3))
    uncentered = result._replace(scores=X @ result.components.T)
    arguments = (
        1.0,
        0,
        3,
        reference.compute_variance_error(uncentered),
        timing.MaxErrors(1e-4, 1e-5),
    )
    options = {"scores_error": reference.compute_scores_error(uncentered), "is_direct": False}
    timing.record_measurement(peer := {"name": "peer"}, *arguments, **options)
    assert (peer["is_accurate"], peer["is_eligible"]) == (False, True)
    with pytest.raises(AssertionError):
        timing.record_measurement({"name": "anypca without fast"}, *arguments, **options)


def test_scores_of_tiled_rows_are_checked_in_every_tile():
    X = make_planted(3001, 10)
    V = np.eye(10)[:2]
    scores = np.tile((X - X.mean(axis=0, dtype=float)) @ V.T, (3, 1))
    reference = Reference(X, scale=False, repeat_count=3)
    assert reference.compute_scores_error(Result(scores, V, None)) < 1e-12
    scores[-100:] = 0
    assert reference.compute_scores_error(Result(scores, V, None)) > 0.05


def test_missing_and_inaccurate_peers_are_listed_but_not_eligible():
    table = format_records(
        {"name": "anypca", "seconds": 1},
        {"name": "direct", "seconds": 3},
        {"name": "inexact", "seconds": 0.1, "is_eligible": False},
        {"name": "cuML", "skip_reason": "not installed"},
    )
    assert "**3.00x**" in table
    assert "| cuML | cupy | not run: not installed |" in table
    assert re.search("inexact.*inaccurate", table)


def test_each_peer_group_gives_a_speedup_and_excludes_anypca():
    table = format_records(
        {"name": "anypca", "seconds": 1},
        {"name": "textbook", "seconds": 6},
        {"name": "textbook TF32", "seconds": 3, "peer_group": "TF32"},
        {"name": "anypca without fast", "seconds": 2},
    )
    assert "| anypca | cupy | 1,000 | **6.00x**, **3.00x** over TF32 |" in table
    assert "| anypca without fast | cupy | 2,000 | **3.00x**, **1.50x** over TF32 |" in table


def test_baseline_comparisons_enter_no_mean_speedup():
    table = format_records(
        {"name": "anypca, solver=auto", "seconds": 1, "has_baseline": True},
        {"name": "anypca, solver=gram", "seconds": 2, "has_baseline": True},
    )
    assert "| 0.50x |" in table
    assert "mean" not in table


@pytest.mark.parametrize("workload", [*workloads.HEADLINE, *workloads.GRID], ids=str)
def test_textbook_and_direct_sklearn_are_always_selected(workload):
    selected = {
        (peer.name, backend)
        for backend, peer in implementations.select_implementations(
            workload, DEVICE_BACKENDS["cpu"]
        )
    }
    assert {("anypca", "numpy"), ("textbook", "numpy"), ("textbook", "torch")} <= selected
    assert {("scikit-learn", "numpy"), ("scikit-learn eigh", "numpy")} & selected


def test_cupy_uses_tf32_only_in_its_own_process():
    first, second = steps.make_comparison_steps("headline", "cuda", DEVICE_BACKENDS["cuda"])
    assert ("CUPY_TF32" in first.environment, second.environment["CUPY_TF32"]) == (False, "1")
    workload = Workload(100_000, 1000)
    assert {
        peer.peer_group for _, peer in implementations.select_implementations(workload, ["cupy"])
    } == {""}
    assert {
        peer.peer_group
        for _, peer in implementations.select_implementations(workload, ["cupy"], second.name)
    } == {"TF32"}


def test_without_fast_process_hides_llvmlite(tmp_path, monkeypatch):
    pytest.importorskip("llvmlite")
    *_, step = steps.make_comparison_steps("headline", "cpu", DEVICE_BACKENDS["cpu"])
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "test_hidden.py").write_text(
        "from importlib.util import find_spec\ndef test_hidden(): assert not find_spec('llvmlite')"
    )
    (journal := tmp_path / "journal.jsonl").touch()
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    options = "-pbenchmarks.journal", f"--journal={journal}", "--attempt=0", step.arguments[-1]
    subprocess.run([sys.executable, "-m", "pytest", tmp_path, *options], cwd=ROOT, check=True)
