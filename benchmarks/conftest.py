from pathlib import Path

import pytest

from benchmarks import internals
from benchmarks.backends import BACKEND_CLASSES, DEVICE_BACKENDS, free_cached_gpu_memory
from benchmarks.implementations import is_anypca, select_implementations
from benchmarks.workloads import REDUCE_SUITES, SUITES


def pytest_addoption(parser):
    parser.addoption("--device", choices=DEVICE_BACKENDS, default="cpu")
    parser.addoption("--suite", choices=SUITES, default="headline")
    parser.addoption("--backends", default=",".join(BACKEND_CLASSES), help="the available backends")
    parser.addoption("--process", default="", help="selects by `Implementation.process`")
    parser.addoption("--embeddings", type=Path, help="a .npy file to use instead of the download")


def pytest_generate_tests(metafunc):
    if "implementation" not in metafunc.fixturenames:
        return
    device, suite, process = map(metafunc.config.getoption, ("device", "suite", "process"))
    is_dry_run = metafunc.config.getoption("dry_run", False)
    cases = {}
    for full_size in REDUCE_SUITES[suite][device]:
        workload = full_size.shrink_for_dry_run() if is_dry_run else full_size
        selected = select_implementations(full_size, DEVICE_BACKENDS[device], process)
        for backend, implementation in selected:
            cases[f"{workload}-{backend}-{implementation.name}"] = workload, backend, implementation
    parameters = "workload", "backend_name", "implementation"
    metafunc.parametrize(parameters, cases.values(), ids=list(cases))


@pytest.fixture(scope="session")
def is_dry_run(pytestconfig):
    return pytestconfig.getoption("dry_run", False)


@pytest.fixture
def max_rounds(pytestconfig, is_dry_run):
    if is_dry_run:
        return 0
    if pytestconfig.getoption("suite") == "quick":
        return 1
    return 7 if pytestconfig.getoption("device") == "cuda" else 3


@pytest.fixture
def load_backend(pytestconfig, monkeypatch, is_dry_run):
    """A function that returns the named backend, or skips the case if it is unavailable."""
    available_names = pytestconfig.getoption("backends").split(",")

    def load_or_skip(name):
        if name not in available_names:
            pytest.skip(f"{name} is not installed, or detects no GPU")
        backend = BACKEND_CLASSES[name]()
        if is_dry_run:
            internals.remove_size_thresholds(monkeypatch, name)
        free_cached_gpu_memory()
        return backend

    return load_or_skip


@pytest.fixture(scope="session")
def fallback_warnings():
    """Each backend's warnings so far. anypca warns once, but the kernel then stays disabled."""
    return {}


@pytest.fixture
def record(record_property, recwarn, fallback_warnings):
    """A row of the results, which the journal stores even if the case then fails."""
    row = {}
    record_property("record", row)
    yield row
    if row.get("backend") in DEVICE_BACKENDS["cuda"] and (is_anypca(row["name"]) or "sweep" in row):
        messages = [str(w.message) for w in recwarn if issubclass(w.category, RuntimeWarning)]
        history = fallback_warnings.setdefault(row["backend"], [])
        history += [message for message in messages if "anypca" in message]  # not NumPy's
        row["fallbacks"] = list(dict.fromkeys(history))
