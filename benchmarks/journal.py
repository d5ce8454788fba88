"""A pytest plugin that logs the start and the outcome of each case, so a crash loses no result.

`runner` reads the journal, and restarts pytest for the cases that a crashed process did not reach.
"""

import faulthandler
import json
import os
import re
import sys
from pathlib import Path

import pytest

from benchmarks.backends import install_cuda_emulator

# After one of these errors, every later CUDA call in the process fails.
STICKY_CUDA_ERROR = re.compile(
    r"illegal (memory access|instruction)|misaligned address|launch failure|device-side assert"
)
# If one of these is missing, the case fails instead of being skipped.
FIRST_PARTY_PACKAGES = ("anypca", "benchmarks", "examples", "tests")
OUTCOME_KEY = pytest.StashKey[dict]()


def append_entry(path, **entry):
    # A single unbuffered write, so that the lines of parallel workers do not interleave.
    with open(path, "ab", buffering=0) as file:
        file.write(json.dumps(entry).encode() + b"\n")


def read_entries(path, step_name):
    complete_lines = Path(path).read_text().split("\n")[:-1]
    return [entry for entry in map(json.loads, complete_lines) if entry["step"] == step_name]


def pytest_addoption(parser):
    group = parser.getgroup("journal")
    group.addoption("--journal", type=Path, help="the JSON Lines file to append to")
    group.addoption("--step", help="the name of this run in the journal")
    group.addoption("--attempt", type=int, help="cases started in earlier attempts are deselected")
    group.addoption("--case-timeout", type=float, help="seconds after which a case is aborted")
    group.addoption("--dry-run", action="store_true", help="use the CUDA emulator; time nothing")
    group.addoption("--hide-package", help="a package to treat as not installed")


def pytest_load_initial_conftests(early_config):
    if package := early_config.known_args_namespace.hide_package:
        assert package not in sys.modules, f"--hide-package={package} is already imported"
        sys.modules[package] = None  # `import` then fails, and `find_spec` returns None
    if early_config.known_args_namespace.dry_run:
        install_cuda_emulator()


def _log_entry(config, **entry):
    options = config.option
    append_entry(options.journal, step=options.step, attempt=options.attempt, **entry)


def _skip_if_not_installed(report, error, node):
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__ or (isinstance(error, ImportError) and error.__context__)
    if error and error.name and "." not in error.name and error.name not in FIRST_PARTY_PACKAGES:
        report.outcome = "skipped"
        report.longrepr = str(node.path), 0, f"{error.name} is not installed"


def _describe_outcome(report):
    is_skipped = isinstance(report.longrepr, tuple)
    detail = report.longrepr[2].removeprefix("Skipped: ") if is_skipped else report.longreprtext
    return {"outcome": report.outcome, "detail": detail}


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed:
        _skip_if_not_installed(report, report.call.excinfo.value, collector)
    if not report.passed:
        _log_entry(collector.config, case=report.nodeid, **_describe_outcome(report))
    return report


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    entries = read_entries(config.option.journal, config.option.step)
    # Parallel workers must collect the same cases, including one that replaces a crashed worker.
    started = {entry.get("case") for entry in entries if entry["attempt"] < config.option.attempt}
    items[:] = [item for item in items if item.nodeid not in started]
    _log_entry(config, remaining_case_count=len(items))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.excinfo:
        _skip_if_not_installed(report, call.excinfo.value, item)
    if not report.passed and item.stash[OUTCOME_KEY]["outcome"] != "failed":
        item.stash[OUTCOME_KEY] = _describe_outcome(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    config = item.config
    item.stash[OUTCOME_KEY] = {"outcome": "passed", "detail": ""}
    _log_entry(config, case=item.nodeid, outcome="started")
    with config.option.journal.with_suffix(".log").open("a") as log:
        if timeout_seconds := config.option.case_timeout:
            # This watchdog is a C thread, so it fires even inside a call that holds the GIL.
            faulthandler.dump_traceback_later(timeout_seconds, exit=True, file=log)
        try:
            result = yield
        finally:
            faulthandler.cancel_dump_traceback_later()
    record = dict(item.user_properties).get("record")
    _log_entry(config, case=item.nodeid, **item.stash[OUTCOME_KEY], record=record)
    if STICKY_CUDA_ERROR.search(item.stash[OUTCOME_KEY]["detail"]):
        os._exit(1)  # the remaining cases run in a new process
    return result


def pytest_sessionfinish(session):
    if not hasattr(session.config, "workerinput"):
        _log_entry(session.config, finished=True)
