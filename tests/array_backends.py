"""The array libraries and devices that the tests run on."""

import importlib
import importlib.util
import re
import warnings
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
from array_api_compat import array_namespace, device

CPU_BACKENDS = ["numpy", "torch", "strict"]
GPU_BACKENDS = ["torch-cuda", "cupy"]


@dataclass(frozen=True)
class ArrayBackend:
    name: str
    _convert: Callable

    def __call__(self, values, dtype=None):
        """The values as this backend's array. NumPy's is read-only, so that a write fails."""
        return self._convert(np.array(values, dtype=dtype))

    def select_device(self):
        """Make its GPU the current one, which is where CuPy opens pickles and makes copies."""
        return self([0.0]).device if self.name == "cupy" else nullcontext()

    def owns_array(self, array):
        template = self(np.zeros(1))
        return array_namespace(array) is array_namespace(template) and device(array) == device(
            template
        )


def to_host(array):
    """Any backend's array as NumPy's. It shares no code with the library under test."""
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        return (array.float() if "bfloat16" in str(array.dtype) else array).numpy()
    if isinstance(array, np.ndarray | np.generic):
        return array
    return array.get() if hasattr(array, "get") else np.from_dlpack(array)


def get_library_name(name):
    return name.partition("-")[0]


def has_gpu(name):
    library = get_library_name(name)
    return bool(importlib.util.find_spec(library)) and (
        importlib.import_module(library).cuda.is_available()
    )


def load_backend(name):
    """GPU arrays go to the last device, so that with two it is not the current one."""
    if name == "numpy":
        return ArrayBackend(name, _make_read_only)
    if name == "cupy":
        import cupy

        def to_last_device(array):
            with cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1):
                return cupy.asarray(array)

        return ArrayBackend(name, to_last_device)
    if name == "strict":
        import array_api_strict as xp

        return ArrayBackend(name, lambda a: xp.asarray(a, device=xp.Device("device1")))
    import torch

    device_name = f"cuda:{torch.cuda.device_count() - 1}" if name in GPU_BACKENDS else "cpu"
    return ArrayBackend(name, lambda a: torch.from_numpy(a).to(device_name))


def _make_read_only(array):
    array.flags.writeable = False
    return array


@contextmanager
def forbid_host_reads(device):
    """Fail at anything that would make the host wait for a GPU."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class RejectHostReads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert not re.search("_local_scalar|nonzero|masked_select|linalg|equal", str(function))
            return function(*args, **(kwargs or {}))

    with ExitStack() as stack:
        if device.type == "cuda":
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
            with warnings.catch_warnings(action="ignore"):
                torch.cuda.set_sync_debug_mode("error")
        stack.enter_context(RejectHostReads())
        yield
