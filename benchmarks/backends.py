"""Array creation, synchronization and peak memory measurement for each array library."""

import ctypes
import gc
import os
import re
import sys
import time
from pathlib import Path

import numpy as np

DEVICE_BACKENDS = {"cpu": ("numpy", "torch"), "cuda": ("torch-cuda", "cupy")}
# Each BLAS and OpenMP pool spins for about 0.1 s after its last task, and would slow the next.
THREAD_POOL_SPIN_SECONDS = 0.15


class NumPyBackend:
    def from_numpy(self, X, repeat_count=1):
        """Return X on this backend, tiled `repeat_count` times along the rows."""
        return X if repeat_count == 1 else np.tile(X, (repeat_count, 1))

    def synchronize(self):
        """Return at once, since CPU operations are synchronous."""

    def wait_until_idle(self):
        time.sleep(THREAD_POOL_SPIN_SECONDS)

    def measure_peak_memory(self, function):
        """Return the result, and the increase of resident memory in bytes (None but on Linux)."""
        if sys.platform != "linux":
            return function(), None
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        initial_bytes = _read_peak_resident_bytes()
        return function(), _read_peak_resident_bytes() - initial_bytes


class TorchBackend(NumPyBackend):
    def from_numpy(self, X, repeat_count=1):
        import torch

        return torch.from_numpy(super().from_numpy(X, repeat_count))


class TorchCudaBackend:
    def __init__(self):
        import torch

        self._torch = torch
        self.synchronize = self.wait_until_idle = torch.cuda.synchronize

    def get_device_name(self):
        return self._torch.cuda.get_device_name()

    def from_numpy(self, X, repeat_count=1):
        rows = self._torch.from_numpy(X).cuda()
        return rows if repeat_count == 1 else rows.repeat(repeat_count, 1)

    def measure_peak_memory(self, function):
        cuda = self._torch.cuda
        cuda.reset_peak_memory_stats()
        initial_bytes = cuda.memory_allocated()
        return function(), cuda.max_memory_allocated() - initial_bytes


class CuPyBackend:
    def __init__(self):
        import cupy

        self._cupy = cupy
        self.synchronize = self.wait_until_idle = cupy.cuda.runtime.deviceSynchronize

    def get_device_name(self):
        return self._cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()

    def from_numpy(self, X, repeat_count=1):
        rows = self._cupy.asarray(X)
        return rows if repeat_count == 1 else self._cupy.tile(rows, (repeat_count, 1))

    def measure_peak_memory(self, function):
        """Return the result, and the growth of CuPy's memory pool, which bounds the peak."""
        pool = self._cupy.get_default_memory_pool()
        pool.free_all_blocks()
        initial_bytes = pool.total_bytes()
        return function(), pool.total_bytes() - initial_bytes


BACKEND_CLASSES = {
    "numpy": NumPyBackend,
    "torch": TorchBackend,
    "torch-cuda": TorchCudaBackend,
    "cupy": CuPyBackend,
}


def install_cuda_emulator():
    """Install the tests' CUDA emulator in this process, and hide any real GPU from it."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from tests import cuda_emulator

    for library, reason in cuda_emulator.install().items():
        print(f"CUDA cannot be emulated for {library}: {reason}.")


def free_cached_gpu_memory():
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()


def _read_peak_resident_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
