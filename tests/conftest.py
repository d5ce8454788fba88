import contextlib
import os
import zlib

import pytest
from hypothesis import HealthCheck, settings

from anypca import _pca
from anypca._backends import get_backend
from anypca._blockwise import moments
from tests import array_backends, cuda_emulator
from tests.cuda_emulator import emulator

os.environ["MPLBACKEND"] = "agg"
SKIP_REASONS = cuda_emulator.install()
# By default, an emulated backend runs this many cases of each test. Every test runs on both.
MAX_EMULATED_CASES = 3

settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=3000)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="fail, not skip, where a GPU backend has neither a GPU nor an emulator",
    )
    parser.addoption(
        "--all-gpu-tests",
        action="store_true",
        help="run every case on the emulated backends, and slow tests",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--all-gpu-tests"):
        return
    deselected, cases = {item for item in items if item.get_closest_marker("slow")}, {}
    for item in items:
        name = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        is_emulated = (
            name in array_backends.GPU_BACKENDS
            and array_backends.get_library_name(name) in cuda_emulator.INSTALLED
        )
        if is_emulated and not item.get_closest_marker("every_case"):
            cases.setdefault((item.path, item.originalname, name), []).append(item)
    for group in cases.values():  # the choice is fixed, and differs between the two libraries
        group.sort(key=lambda item: zlib.crc32(item.name.encode()))
        deselected.update(group[MAX_EMULATED_CASES:])
    config.hook.pytest_deselected(items=list(deselected))
    items[:] = [item for item in items if item not in deselected]


def pytest_generate_tests(metafunc):
    """The `backends` mark gives a test the named backends in place of the usual ones."""
    if "backend" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("backends")
        names = mark.args if mark else array_backends.CPU_BACKENDS + array_backends.GPU_BACKENDS
        params = [
            pytest.param(name, marks=[pytest.mark.gpu] * (name in array_backends.GPU_BACKENDS))
            for name in names
        ]
        metafunc.parametrize("backend", params, indirect=True)


@pytest.fixture
def backend(request):
    """Call it to make an array. A missing CPU backend is an error, never a skip."""
    name = request.param
    if name in array_backends.GPU_BACKENDS and not array_backends.has_gpu(name):
        abort_test = pytest.fail if request.config.getoption("--require-gpu") else pytest.skip
        abort_test(f"{name} has no GPU, and {SKIP_REASONS[array_backends.get_library_name(name)]}")
    return array_backends.load_backend(name)


@pytest.fixture
def attempted_precisions(monkeypatch):
    """The compute dtype, or "svd", of each candidate that fits try."""
    attempts, fit_candidate = [], _pca._fit_candidate

    def record_attempt(source, options, candidate, *arguments):
        attempts.append("svd" if candidate.solver_name == "svd" else candidate.compute_dtype)
        return fit_candidate(source, options, candidate, *arguments)

    monkeypatch.setattr(_pca, "_fit_candidate", record_attempt)
    return attempts


@pytest.fixture
def require_emulator(backend):
    """For tests that count the emulator's calls, or change how it rounds."""
    if array_backends.get_library_name(backend.name) not in cuda_emulator.INSTALLED:
        pytest.skip("this is a real GPU")


@pytest.fixture
def emulate_gpu(require_emulator):
    """Call it with a compute capability and a number of multiprocessors, to emulate that GPU."""
    with contextlib.ExitStack() as stack:
        yield lambda *limits: stack.enter_context(emulator.emulate_gpu(*limits))


@pytest.fixture
def tune_backend(monkeypatch):
    """Call it with an array, to replace members of its backend for one test."""

    def override_members(array, **members):
        for name, value in members.items():
            (part,) = (part for part in get_backend(array) if hasattr(part, name))
            monkeypatch.setitem(vars(part), name, value)

    return override_members


@pytest.fixture
def moment_passes(monkeypatch):
    """The row count and the compute dtype of each pass that computes moments."""
    passes, queue_moments = [], moments.queue_moments

    def record_pass(reader, compute_dtype, **options):
        passes.append((reader.n, compute_dtype))
        return queue_moments(reader, compute_dtype, **options)

    monkeypatch.setattr(moments, "queue_moments", record_pass)
    return passes
