"""Hardware and package detection. `python -m benchmarks.machine cupy` prints CuPy's GPU."""

import contextlib
import importlib.metadata
import os
import platform
import re
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from benchmarks.backends import BACKEND_CLASSES, DEVICE_BACKENDS
from benchmarks.runner import ROOT, make_module_command, start_process, wait_for_exit

REPORTED_PACKAGES = (
    r"numpy|scipy|torch|torch.pca|triton|cuda.bindings|nvidia.cuda.nvrtc|cupy.*|cuml.*|flashlib"
    r"|scikit.learn|array.api.compat|llvmlite|statsmodels"
)
# With a cold disk cache, importing torch can take most of a minute.
DETECTION_TIMEOUT_SECONDS = 90


def require_dependencies():
    """Exit if a dependency is missing. anypca is imported from the clone, not installed."""
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = (re.match(r"[\w.-]+", requirement)[0] for requirement in requirements)
    if missing := [name for name in names if not any(importlib.metadata.distributions(name=name))]:
        sys.exit(f"anypca needs {', '.join(missing)}. Install that, or add it to PYTHONPATH.")


def detect_gpus(is_dry_run):
    """Return each CUDA backend's GPU name. A subprocess asks, since a broken driver may crash."""
    gpu_names = {}
    deadline = time.monotonic() + DETECTION_TIMEOUT_SECONDS
    with contextlib.ExitStack() as stack:
        probes = []
        for backend in DEVICE_BACKENDS["cuda"]:
            output = stack.enter_context(tempfile.TemporaryFile("w+"))
            command = [*make_module_command("benchmarks.machine", is_dry_run), backend]
            probes.append((backend, output, stack.enter_context(start_process(command, output))))
        for backend, output, process in probes:
            status = wait_for_exit(process, deadline)
            output.seek(0)
            text = output.read()
            if match := re.search(r"^GPU: (.*)", text, re.M):
                gpu_names[backend] = match[1]
            else:
                print(f"Skipping {backend} (exit status {status}). {text.strip()}", flush=True)
    if not gpu_names:
        hint = "See the output above." if is_dry_run else "For the CUDA emulator, add --dry-run."
        sys.exit(f"Neither torch nor CuPy detects a GPU. {hint}")
    return gpu_names


def describe_cpu():
    name = platform.machine()
    if (path := Path("/proc/cpuinfo")).exists():
        text = path.read_text()
        fields = dict(re.findall(r"^(model name|cpu family)\s*: (.*)$", text, re.M))
        name = ", family ".join(fields[key] for key in sorted(fields, reverse=True)) or name
        flags = text.split()  # these determine the speed-up of the `fast` extra
        name += " with AVX-512 VNNI" if "avx512_vnni" in flags else " with AVX2" * ("avx2" in flags)
    return f"{os.cpu_count()} cores of {name}"


def describe_hardware(gpu_names):
    return " and ".join([*dict.fromkeys(gpu_names.values()), describe_cpu()])


def get_versions():
    versions = {
        package.name: package.version
        for package in importlib.metadata.distributions()
        if re.fullmatch(REPORTED_PACKAGES, package.name or "", re.I)
    }
    return {"Python": platform.python_version(), **dict(sorted(versions.items()))}


if __name__ == "__main__":
    try:
        print("GPU:", BACKEND_CLASSES[sys.argv[1]]().get_device_name())
    except ModuleNotFoundError as error:
        sys.exit(f"{error.name} is not installed.")
