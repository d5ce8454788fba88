"""Two emulated GPUs in host memory, for torch and for CuPy, so that the CUDA path runs anywhere.

The project's kernels are compiled for the CPU. Float16 products use a model of the tensor cores'
adder, and asynchronous copies complete as late as CUDA allows. Timing, memory limits and the real
behavior of cuBLAS and cuSOLVER are not modeled.
"""

import functools
import importlib.util
import platform
import shutil
import sys
from pathlib import Path

INSTALLED = set()


def get_skip_reason(library):
    """Return why CUDA cannot be emulated here for "torch" or "cupy", or None if it can."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("c++"):
        return "the emulator needs Linux on x86-64, and a C++ compiler"
    if Path("/dev/nvidiactl").exists():
        return "the emulator would replace a real CUDA driver"
    if library == "cupy":
        return "the real CuPy is installed" if importlib.util.find_spec("cupy") else None
    if not importlib.util.find_spec("torch"):
        return "torch is not installed"
    import torch

    return "the emulator needs a CPU build of torch" if torch.backends.cuda.is_built() else None


@functools.cache
def install():
    """Install the emulator permanently. Return the skip reason of each unsupported library."""
    reasons = {library: get_skip_reason(library) for library in ("torch", "cupy")}
    if not all(reasons.values()):
        importlib.import_module("tests.cuda_emulator.emulator").install()
    if not reasons["torch"]:
        importlib.import_module("tests.cuda_emulator.torch_cuda").install()
    if not reasons["cupy"]:
        importlib.import_module("tests.cuda_emulator.cupy_modules").install()
    INSTALLED.update(library for library, reason in reasons.items() if not reason)
    return {library: reason for library, reason in reasons.items() if reason}
