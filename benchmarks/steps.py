"""The steps of `python -m benchmarks` and `python -m benchmarks.gpu`."""

import importlib.util

from benchmarks.backends import DEVICE_BACKENDS
from benchmarks.implementations import CUPY_TF32_PROCESS, WITHOUT_FAST_PROCESS
from benchmarks.runner import Step
from benchmarks.workloads import MODULE_SUITES

# Each worker has its own CUDA context, and compiles its own kernels.
MAX_TEST_WORKERS = 8
# A few fast tests, for a run that only checks the benchmark runner.
SMOKE_TEST_PATH = "tests/api/test_errors.py"


def make_suite_step(suite, module, device, backends, *arguments):
    """Return the step that runs the cases of `suite` in bench_{module}.py."""
    path = f"benchmarks/bench_{module}.py"
    options = f"--device={device}", f"--suite={suite}", f"--backends={','.join(backends)}"
    # A CUDA step must not wait for a download, and scikit-learn needs the second for CUDA arrays.
    environment = {"HF_HUB_OFFLINE": "1", "SCIPY_ARRAY_API": "1"} if device == "cuda" else {}
    return Step(module, "pytest", (path, *options, "-Wignore", *arguments), environment=environment)


def make_comparison_steps(suite, device, backends):
    """Return the suite's main step, and one for each `Implementation.process` that applies."""

    def make_process_step(process, *arguments, **environment):
        step = make_suite_step(
            suite, "reduce", device, backends, f"--process={process}", *arguments
        )
        environment = step.environment | environment
        return step._replace(name=process, time_weight=0.5, environment=environment)

    module = suite if suite in MODULE_SUITES else "reduce"
    plan = [make_suite_step(suite, module, device, backends)._replace(name="comparison")]
    if suite in MODULE_SUITES:
        return plan
    if device == "cpu" and importlib.util.find_spec("llvmlite"):
        plan.append(make_process_step(WITHOUT_FAST_PROCESS, "--hide-package=llvmlite"))
    if "cupy" in backends:
        plan.append(make_process_step(CUPY_TF32_PROCESS, CUPY_TF32="1"))
    return plan


def make_test_step(device, backends, is_smoke_test):
    arguments = [SMOKE_TEST_PATH if is_smoke_test else "tests"]
    if device == "cuda":
        arguments += ["-m", "gpu and not network", "--require-gpu", "--all-gpu-tests"]
        arguments += [f"-k=not {name}" for name in DEVICE_BACKENDS[device] if name not in backends]
    else:
        arguments += ["-m", "not gpu and not network and not slow"]
    if importlib.util.find_spec("xdist"):
        max_workers = 2 if is_smoke_test else MAX_TEST_WORKERS
        arguments += ["--numprocesses=logical", f"--maxprocesses={max_workers}"]
        arguments += ["--max-worker-restart=1000"]  # the step's timeout is the only limit
    return Step("tests", "pytest", tuple(arguments), environment={"OMP_NUM_THREADS": "1"})
