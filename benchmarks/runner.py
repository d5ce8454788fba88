"""Runs each step in a subprocess with a timeout, and saves the results."""

import collections
import contextlib
import datetime
import importlib.util
import itertools
import json
import math
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import journal, report

ROOT = Path(__file__).parent.parent
RESULTS_DIRECTORY = ROOT / "benchmarks/results"
OUTPUT_SUFFIXES = (".jsonl", ".log", ".json", ".md", ".png")
DRY_RUN_HELP = "run on the CUDA emulator, at small sizes, without timing"
REMOVED_ENVIRONMENT_VARIABLES = (
    "OPENBLAS_CORETYPE",  # these two would restrict OpenBLAS to an older processor's kernels
    "OPENBLAS_L2_SIZE",
    "CUPY_TF32",  # would make the float32 peers use TF32
    "PYTEST_ADDOPTS",  # would add options to every step
)
# The time that a process has to exit after SIGABRT, and again after SIGKILL.
SIGNAL_TIMEOUT_SECONDS = 1
# The remainder of the timeout is for stopping the last step and drawing the chart.
STEP_TIME_FRACTION = 0.96
PYTEST_NO_TESTS_STATUS = 5


class Step(NamedTuple):
    name: str
    module: str  # run as `python -m module`
    arguments: tuple[str, ...] = ()
    time_weight: float = 1  # its time budget, relative to the other steps'
    environment: dict[str, str] | None = None  # added to the inherited variables


def make_module_command(module, is_dry_run):
    """Return the command that runs `module`. For pytest, `journal` installs the emulator."""
    if not is_dry_run or module == "pytest":
        return [sys.executable, "-m", module]
    prelude = "from benchmarks import backends; backends.install_cuda_emulator()"
    program = f"import runpy; runpy.run_module({module!r}, run_name='__main__')"
    return [sys.executable, "-c", f"{prelude}; {program}"]


@contextlib.contextmanager
def start_process(command, output, extra_environment=None):
    """Yield a process that imports anypca from this clone, and kill its group on exit."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in REMOVED_ENVIRONMENT_VARIABLES
    }
    paths = filter(None, [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")])
    environment.update(extra_environment or {}, PYTHONPATH=os.pathsep.join(paths))
    environment.update(PYTHONUNBUFFERED="1", PYTHONFAULTHANDLER="1")
    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
    # Children inherit this limit. A core dump of a process with GPU data would take minutes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    process = subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0, **streams)
    try:
        yield process
    finally:
        # On SIGABRT, faulthandler prints every thread's stack.
        for signal_number in (signal.SIGABRT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal_number)
            wait_for_exit(process, time.monotonic() + SIGNAL_TIMEOUT_SECONDS)


def wait_for_exit(process, deadline):
    """Return the exit status, or None if the process is still running at `deadline`."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        return process.wait(None if deadline == math.inf else deadline - time.monotonic())
    return None


@contextlib.contextmanager
def interrupt_on_sigterm():
    """Raise KeyboardInterrupt on SIGTERM, so that the step is stopped and the results saved."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def parse_minutes(text):
    if not float(text) > 0:
        raise ValueError(text)
    return float(text)


def compute_deadline(start_time, timeout_minutes):
    return start_time + 60 * timeout_minutes * STEP_TIME_FRACTION


def get_output_stem(output_directory, device, is_dry_run, *name_parts):
    """Return the path of a run's files without a suffix. A dry run's has its own prefix."""
    directory = output_directory.resolve()
    if is_dry_run and directory.is_relative_to(RESULTS_DIRECTORY.resolve()):
        sys.exit(
            f"A dry run is not a result, but output_directory={directory}. Pass a directory "
            "outside benchmarks/results."
        )
    if directory.is_file():
        sys.exit(f"output_directory={directory} is a file. Pass a directory.")
    return directory / "-".join(["dry-run" if is_dry_run else device, *name_parts])


class Run:
    """Executes steps, and updates the files `stem` + OUTPUT_SUFFIXES after each of them."""

    def __init__(self, stem, command, hardware, versions, is_dry_run=False):
        self.stem = stem
        self.is_dry_run = is_dry_run
        self.journal_path = stem.with_suffix(".jsonl")
        self.log_path = stem.with_suffix(".log")
        self.results = {
            "command": command,
            "date": datetime.date.today().isoformat(),
            "is_dry_run": is_dry_run,
            "hardware": hardware,
            "versions": versions,
            "steps": [],
            "records": [],
        }
        stem.parent.mkdir(parents=True, exist_ok=True)
        for suffix in OUTPUT_SUFFIXES:  # so that no stale chart remains beside a new table
            stem.with_suffix(suffix).unlink(missing_ok=True)
        self.journal_path.touch()
        self.log_path.write_text(f"{report.format_title(self.results)}\n")

    @property
    def has_passed(self):
        return all(step["outcome"] == "passed" for step in self.results["steps"])

    def execute_steps(self, steps, deadline=math.inf, after_step=lambda: None):
        """A step may use the time that earlier steps did not, but never that of later steps."""
        weights = [step.time_weight for step in steps]
        seconds_per_weight = (deadline - time.monotonic()) / sum(weights)
        print(f"Writing to {self.stem}.*", flush=True)
        for index, step in enumerate(steps):
            later_weight = sum(weights[index + 1 :])
            reserved_seconds = later_weight * seconds_per_weight if deadline < math.inf else 0
            # A case that hangs uses half of its step's budget, and the others have the remainder.
            case_timeout = step.time_weight * seconds_per_weight / 2
            self._execute_step(step, deadline - reserved_seconds, case_timeout)
            after_step()
        has_timings = bool(report.select_timed_records(self.results["records"]))
        if has_timings and importlib.util.find_spec("matplotlib"):
            report.save_chart(self.results, self.stem.with_suffix(".png"))
        print(report.format_markdown(self.results))

    def _execute_step(self, step, deadline, case_timeout):
        start_time = time.monotonic()
        log_offset = self.log_path.stat().st_size
        outcome = "interrupted"
        try:
            for attempt in itertools.count():
                command = self._make_command(step, attempt, case_timeout)
                with (
                    self.log_path.open("a") as log,
                    start_process(command, log, step.environment) as process,
                ):
                    status = wait_for_exit(process, deadline)
                should_restart = self._mark_unfinished_cases(step, attempt, status)
                if status is None or not should_restart:
                    break
            outcome = _classify_exit_status(status, attempt)
        finally:
            output = self.log_path.read_bytes()[log_offset:].decode(errors="replace")
            self._save_results(step, time.monotonic() - start_time, outcome, output)

    def _make_command(self, step, attempt, case_timeout):
        command = make_module_command(step.module, self.is_dry_run)
        if step.module == "pytest":
            command += ["-v", "--tb=short", "--continue-on-collection-errors"]
            command += ["-p", "no:cacheprovider", "-p", "benchmarks.journal"]
            command += [f"--journal={self.journal_path}", f"--step={step.name}"]
            command += [f"--attempt={attempt}"]
            command += [f"--case-timeout={case_timeout}"] * (case_timeout < math.inf)
            command += ["--dry-run"] * self.is_dry_run
        return [*command, *step.arguments]

    def _mark_unfinished_cases(self, step, attempt, status):
        """Log an outcome for each case that has none. Return whether a restart would progress."""
        entries = journal.read_entries(self.journal_path, step.name)
        entries = [entry for entry in entries if entry["attempt"] == attempt]
        unfinished = {
            "outcome": "did not finish" if status is None else "crashed or hung",
            "detail": f"Its stack trace is in {self.log_path.name}.",
        }
        for case in _get_last_entry_per_case(entries):
            if case["outcome"] == "started":
                journal.append_entry(self.journal_path, **case | unfinished)
        has_started = any(entry.get("outcome") == "started" for entry in entries)
        return has_started and not any("finished" in entry for entry in entries)

    def _save_results(self, step, seconds, outcome, output):
        entries = journal.read_entries(self.journal_path, step.name)
        cases = _get_last_entry_per_case(entries)
        counts = collections.Counter(case["outcome"] for case in cases)
        planned_count = max((entry.get("remaining_case_count", 0) for entry in entries), default=0)
        started_count = sum(entry.get("outcome") == "started" for entry in entries)
        counts["not reached"] = planned_count - started_count
        not_passed = [case for case in cases if case["outcome"] != "passed"]
        if outcome == "passed" and any(case["outcome"] != "skipped" for case in not_passed):
            outcome = "failed"
        self.results["records"] += [case["record"] for case in cases if case.get("record")]
        self.results["steps"].append(
            {
                "name": step.name,
                "seconds": seconds,
                "outcome": outcome,
                "counts": dict(+counts),
                "cases": [
                    [case["case"], case["outcome"], case.get("detail", "")] for case in not_passed
                ],
                "output": "" if cases else output,  # the only result of a step without cases
            }
        )
        self.stem.with_suffix(".json").write_text(json.dumps(self.results, indent=1) + "\n")
        self.stem.with_suffix(".md").write_text(report.format_markdown(self.results))
        print(f"{step.name}: {outcome} after {seconds:.0f} s", flush=True)


def _classify_exit_status(status, attempt):
    if status is None:
        return "timed out"
    # Only a restarted pytest may find that no case remains.
    if status == 0 or (status == PYTEST_NO_TESTS_STATUS and attempt > 0):
        return "passed"
    return "crashed" if status < 0 else "failed"


def _get_last_entry_per_case(entries):
    return list({entry["case"]: entry for entry in entries if "case" in entry}.values())
