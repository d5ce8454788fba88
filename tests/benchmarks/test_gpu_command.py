"""The GPU command saves its results if a step fails, crashes or hangs, and times warm calls."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from types import SimpleNamespace

import numpy as np
import pytest

import anypca
from benchmarks import gpu, internals, journal, machine, report, runner, stages, steps, timing
from benchmarks.backends import NumPyBackend
from benchmarks.datasets import make_planted
from benchmarks.runner import ROOT, Run, Step
from tests import cuda_emulator

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CUDA emulator needs Linux")
# Loading every installed plugin would take most of each test's time.
NO_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "out/cuda", "a command", "a GPU", {})


@pytest.fixture
def make_step(tmp_path):
    """A function that returns a pytest step, with one test file for each source string."""

    def write_step(name, *sources, arguments=(), time_weight=1):
        (directory := tmp_path / name).mkdir()
        (directory / "pytest.ini").touch()
        for index, source in enumerate(sources):
            code = "import ctypes, os, time\n" + textwrap.dedent(source)
            (directory / f"test_{index}.py").write_text(code)
        return Step(name, "pytest", (str(directory), *arguments), time_weight, NO_PLUGINS)

    return write_step


def load_results(run):
    return json.loads(run.stem.with_suffix(".json").read_text())


def read_outcomes(run, name):
    entries = journal.read_entries(run.journal_path, name)
    return {e["case"].rpartition("::")[2]: e["outcome"] for e in entries if "case" in e}


@pytest.mark.parametrize("arguments", [(), ("-p", "xdist.plugin", "-n1")], ids=["serial", "xdist"])
def test_crash_loses_only_one_case(run, make_step, arguments):
    cases = """
        def test_before(record_property): record_property("record", {"value": 1})
        def test_wrong(): assert 1 + 1 == 3
        def test_segfault(): ctypes.string_at(0)
        def test_after(record_property): record_property("record", {"value": 2})
    """
    run.execute_steps([make_step("first", cases, arguments=arguments)])
    assert read_outcomes(run, "first") == {
        "test_before": "passed",
        "test_wrong": "failed",
        "test_segfault": "crashed or hung",
        "test_after": "passed",
    }
    assert load_results(run)["records"] == [{"value": 1}, {"value": 2}]
    assert "assert (1 + 1) == 3" in run.stem.with_suffix(".md").read_text()
    assert "Segmentation fault" in run.log_path.read_text()
    assert not run.has_passed


def test_sticky_cuda_error_restarts_the_process(run, make_step):
    cases = """
        def test_fault():
            os.environ["LOST"] = "1"
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        def test_after(): assert "LOST" not in os.environ
    """
    run.execute_steps([make_step("first", cases)])
    assert read_outcomes(run, "first") == {"test_fault": "failed", "test_after": "passed"}
    assert not run.has_passed


def test_hang_loses_only_one_case(run, make_step):
    cases = """
        def test_hang(): ctypes.PyDLL(None).sleep(600)  # which holds the GIL
        def test_after(): assert True
    """
    # The last option wins, so the step has no timeout on a busy machine.
    run.execute_steps([make_step("first", cases, arguments=["--case-timeout=0.5"])])
    assert read_outcomes(run, "first") == {"test_hang": "crashed or hung", "test_after": "passed"}
    assert "in test_hang" in run.log_path.read_text()


def test_hung_or_crashed_step_preserves_the_time_of_later_steps(
    run, make_step, tmp_path, monkeypatch
):
    (tmp_path / "hanging.py").write_text("import time; time.sleep(600)")
    (tmp_path / "crashing.py").write_text("import ctypes; print('so far'); ctypes.string_at(0)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    plan = [
        Step("hang", "hanging", time_weight=1),
        Step("crash", "crashing", time_weight=100),
        make_step("last", "def test_last(): assert True", time_weight=100),
    ]
    run.execute_steps(plan, deadline=time.monotonic() + 200)
    hang, crash, last = load_results(run)["steps"]
    assert [s["outcome"] for s in (hang, crash, last)] == ["timed out", "crashed", "passed"]
    assert "so far" in crash["output"]
    assert "crashing.py" in crash["output"]


def test_sigterm_saves_tracebacks_and_stops_the_step(run, make_step):
    cases = f"""
        def test_wrong(): assert 1 + 1 == 3
        def test_kill(record_property):
            os.kill({os.getpid()}, {signal.SIGTERM.value})
            time.sleep(600)
        def test_never(): assert True
    """
    with pytest.raises(KeyboardInterrupt), runner.interrupt_on_sigterm():
        run.execute_steps([make_step("first", cases)])
    (first,) = load_results(run)["steps"]
    assert (first["outcome"], first["counts"]["not reached"]) == ("interrupted", 1)
    assert "assert (1 + 1) == 3" in run.journal_path.read_text()
    assert "in test_kill" in run.log_path.read_text()


def test_only_a_missing_third_party_package_is_skipped(run, make_step):
    files = [
        "import absent_library.array\ndef test_a(): assert True",
        "def test_b(): import absent_peer\ndef test_c(): assert True",
        "def test_d(): import anypca._renamed",
    ]
    run.execute_steps([make_step("first", *files)])
    expected = {"test_0.py": "skipped", "test_b": "skipped", "test_c": "passed", "test_d": "failed"}
    assert read_outcomes(run, "first") == expected
    assert "absent_library is not installed" in run.stem.with_suffix(".md").read_text()


def test_matplotlib_xdist_and_second_backend_are_optional(run, make_step, monkeypatch):
    for name in ("matplotlib", "xdist"):
        monkeypatch.setitem(sys.modules, name, None)
    arguments = steps.make_test_step("cuda", ["torch-cuda"], is_smoke_test=False).arguments
    assert not any("processes" in argument for argument in arguments)

    row = {"workload": "c", "backend": "b", "name": "n", "seconds": 1, "extra_bytes": 0, "k": 1}
    cases = f"""
        def test_torch(record_property): record_property("record", {row | {"is_eligible": True}})
        def test_cupy(): assert False
    """
    run.execute_steps([make_step("first", cases, arguments=arguments[-1:])])
    assert run.has_passed
    assert "| c | n | b | 1,000 |" in run.stem.with_suffix(".md").read_text()
    assert not run.stem.with_suffix(".png").exists()


def test_missing_dependency_is_reported_before_any_step(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('project.dependencies = ["numpy>=2", "absent-one>=1"]')
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    with pytest.raises(SystemExit, match=r"needs absent-one\. Install"):
        gpu.main([str(tmp_path / "out")])


def test_without_a_gpu_nothing_is_written(tmp_path, monkeypatch, capsys):
    (tmp_path / "torch.py").write_text("import ctypes; ctypes.string_at(0)")
    (tmp_path / "cupy.py").write_text("raise ModuleNotFoundError(name='cupy')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(SystemExit, match="add --dry-run"):
        gpu.main([str(tmp_path / "out")])
    printed = capsys.readouterr().out
    assert "Segmentation fault" in printed
    assert "cupy is not installed" in printed
    assert not (tmp_path / "out").exists()


def test_invalid_arguments_leave_the_output_directory_unchanged(tmp_path, capsys):
    (earlier := tmp_path / "cuda.json").write_text("an earlier result")
    with pytest.raises(SystemExit, match="contains an earlier run"):
        gpu.main([str(tmp_path)])
    with pytest.raises(SystemExit, match="A dry run is not a result"):
        gpu.main([str(runner.RESULTS_DIRECTORY / "new"), "--dry-run"])
    np.save(vector := tmp_path / "vector.npy", np.ones(3))
    for path, hint in [(vector, "Pass a matrix"), (earlier, "numpy.save")]:
        with pytest.raises(SystemExit):
            gpu.main([str(tmp_path / "out"), f"--embeddings={path}"])
        assert hint in capsys.readouterr().err
    assert earlier.read_text() == "an earlier result"
    assert sorted(tmp_path.iterdir()) == [earlier, vector]


@pytest.fixture
def clock(monkeypatch):
    """A fake `time` module, whose clock advances only when a test adds to `now`."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(stages, "time", clock)
    monkeypatch.setattr("benchmarks.backends.THREAD_POOL_SPIN_SECONDS", 0)
    return clock


@pytest.mark.parametrize(
    ("cold_seconds", "warm_seconds"), [(20, 0.001), (5, 0.1), (0.5, 0.1), (90, 60)]
)
def test_cold_call_is_not_timed(clock, cold_seconds, warm_seconds):
    def call():
        clock.now += warm_seconds if clock.now else cold_seconds

    assert timing.measure_call(NumPyBackend(), call, max_rounds=7)[1] == pytest.approx(warm_seconds)


def test_stages_are_timed_within_warm_calls(clock, monkeypatch):
    def add_delay(seconds, function):
        def call_with_delay(*arguments, **options):
            clock.now += seconds if clock.now > 100 else 50 * seconds
            return function(*arguments, **options)

        return call_with_delay

    expected = {"covariance": 1, "eigenpairs": 0.5, "scores": 0.75}
    for stage, (path, *_) in internals.STAGE_FUNCTIONS.items():
        owner, name = internals.resolve_path(path)
        monkeypatch.setattr(owner, name, add_delay(expected[stage], getattr(owner, name)))
    X = make_planted(200, 10)
    _, seconds, compute_dtypes = stages.measure_stages(NumPyBackend(), lambda: anypca.reduce(X), 1)
    assert seconds == {**expected, "other": 0}
    assert compute_dtypes == ["float64"]


def test_busy_time_counts_overlapping_kernels_once():
    assert stages.compute_union_length([(10, 12), (0, 5), (1, 2), (4, 7)]) == 9


def test_every_internal_path_resolves():
    sweeps = internals.BASIC_SWEEPS + internals.EXTENDED_SWEEPS
    paths = [
        *(path for paths in internals.STAGE_FUNCTIONS.values() for path in paths),
        *internals.SIZE_THRESHOLDS,
        *(sweep.constant for sweep in sweeps),
    ]
    pytest.importorskip("cupy")
    assert [path for path in paths if not hasattr(*internals.resolve_path(path))] == []


def test_inaccurate_or_fallback_candidate_is_never_the_best():
    row = {"sweep": "c", "backend": "cupy", "is_accurate": True, "fallbacks": [], "error": 0}
    records = [
        {**row, "name": "broken", "seconds": 1, "fallbacks": ["It did not compile."]},
        {**row, "name": "inexact", "seconds": 2, "is_accurate": False},
        {**row, "name": "slow", "seconds": 4},
        {**row, "name": "fastest", "seconds": 3},
    ]
    results = {"hardware": "", "command": "", "date": "", "versions": {}, "steps": []}
    table = report.format_markdown({**results, "records": records})
    assert "| fastest | 3,000 | **best** |" in table
    assert "| broken | 1,000 | fell back |" in table
    assert "- cupy: It did not compile." in table


def execute_dry_run(directory, *arguments):
    """Return the results of a dry run with no network and an empty model cache."""
    if skip_reasons := cuda_emulator.install():
        pytest.skip("; ".join(skip_reasons.values()))
    environment = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(directory.parent / "cache")}
    command = [sys.executable, "-m", "benchmarks.gpu", directory, "--dry-run", *arguments]
    status = subprocess.run(command, cwd=ROOT, env=os.environ | environment).returncode
    assert status == 0, (directory / "dry-run.md").read_text()
    names = {path.name for path in directory.iterdir()}
    assert names == {f"dry-run.{suffix}" for suffix in ("json", "jsonl", "log", "md")}
    assert (
        (directory / "dry-run.md").read_text().startswith("# Dry run on the CUDA emulator: no GPU")
    )
    results = json.loads((directory / "dry-run.json").read_text())
    for row in results["records"]:
        assert not any([row.get("seconds"), *row.get("stage_seconds", {}).values()])
    return results


def test_accuracy_step_dry_run_with_a_broken_kernel(tmp_path, monkeypatch):
    """anypca warns once, but every later row must show that the kernel was disabled."""
    (tmp_path / "breaking.py").write_text(
        "def pytest_runtest_setup():\n    from tests.cuda_emulator import emulator\n"
        "    emulator.launch_hooks['cupy'] = lambda *_: 1 / 0\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTEST_PLUGINS", "breaking")
    results = execute_dry_run(tmp_path / "out", "--only", "accuracy")
    assert results["steps"][0]["counts"] == {"passed": 8, "skipped": 4}  # the embeddings
    for row in results["records"]:
        assert (row["contract"], row["compute_dtypes"][0]) == ("met", "float16")
        is_broken = row["backend"] == "cupy"
        assert ("ZeroDivisionError" in str(row["fallbacks"])) == is_broken
        assert ("the projection kernel" in row["kernels"]) != is_broken


@pytest.mark.slow
def test_full_dry_run(tmp_path):
    np.save(tmp_path / "rows.npy", make_planted(600, 40).astype(np.float16))
    results = execute_dry_run(
        tmp_path / "out", f"--embeddings={tmp_path / 'rows.npy'}", "--timeout-minutes=60"
    )
    assert [step["name"] for step in results["steps"]] == [
        *("report", "accuracy", "comparison", "cupy-tf32", "tuning", "tests")
    ]
    records = results["records"]
    assert [row["contract"] for row in records if "accuracy_check" in row] == ["met"] * 12
    assert sum("stage_seconds" in row for row in records) == 6
    assert not [row for row in records if "failed" in row.get("skip_reason", "")]
    assert {r["backend"] for r in records if r["name"] == "textbook TF32"} == {"torch-cuda", "cupy"}
    assert all(row["is_accurate"] and not row["fallbacks"] for row in records if "sweep" in row)
