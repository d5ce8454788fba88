"""Selects the backend for an array, and provides the functions that dispatch on it.

`base` defines `Backend` and its Array API reference implementation. Every other backend replaces
the operations and tuning constants for which its library or device has better ones.
"""

import itertools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
from array_api_compat import is_cupy_array, is_torch_array

from anypca._backends.arrays import (
    Array,
    HostBlocks,
    LazyBlocks,
    get_namespace,
    get_result_template,
    supports_float64,
)
from anypca._backends.base import GENERIC_BACKEND, Backend
from anypca._backends.cpu import CPU_BACKEND

# Querying a GPU's free memory takes longer than a small fit, so smaller allocations are unchecked.
MEMORY_CHECK_MIN_BYTES = 256 << 20
# Square float64 matrices that exist at once: the product, its scaled copy and `eigh`'s workspace.
EIGH_MATRIX_COUNT = 5


def get_backend(array: Array) -> Backend:
    if isinstance(array, np.ndarray):
        return CPU_BACKEND
    if isinstance(array, LazyBlocks):
        return get_backend(array.work_template)
    if is_torch_array(array):
        if array.is_cuda:
            from anypca._backends.cuda import torch as torch_cuda

            return torch_cuda.BACKEND
        from anypca._backends import torch

        return torch.TORCH_BACKEND
    if is_cupy_array(array):
        from anypca._backends.cuda import cupy

        return cupy.BACKEND
    return GENERIC_BACKEND


def enter_compute_context(array: Array) -> AbstractContextManager[object]:
    """Select `array`'s device, and disable modes that alter results, such as autocast."""
    return get_backend(array).runtime.enter_compute_context(array)


def get_compute_view(array: Array) -> Array:
    """Return a view of `array` outside autograd. That of a CPU tensor is a NumPy array."""
    if isinstance(array, (np.ndarray, LazyBlocks)):
        return array
    return get_backend(array).runtime.get_compute_view(array)


def get_float64_capable_view(X: Array) -> Array:
    """Return `get_compute_view(X)`, or host blocks if X's device lacks the float64 of a fit."""
    if isinstance(X, np.ndarray):
        return X
    return get_compute_view(X) if supports_float64(get_result_template(X)) else HostBlocks(X)


def start_download(*arrays: Array) -> Callable[[], list[np.ndarray]]:
    """Queue one copy of small float64 `arrays` to the host; return a function that waits for it."""
    if isinstance(arrays[0], np.ndarray):
        return lambda: list(map(np.ndarray.copy, arrays))
    xp = get_namespace(arrays[0])
    shapes = [tuple(array.shape) for array in arrays]
    packed = xp.concat([array if array.ndim == 1 else xp.reshape(array, (-1,)) for array in arrays])
    wait_for_copy = get_backend(packed).runtime.start_download(packed)

    def unpack_arrays() -> list[np.ndarray]:
        vector, offsets = wait_for_copy(), itertools.accumulate(map(math.prod, shapes), initial=0)
        bounds = zip(itertools.pairwise(offsets), shapes, strict=True)
        return [vector[start:stop].reshape(shape) for (start, stop), shape in bounds]

    return unpack_arrays


def require_memory(template: Array, byte_count: int, purpose: str, hint: str) -> None:
    """Raise MemoryError unless `byte_count` bytes are free on `template`'s device."""
    if byte_count >= MEMORY_CHECK_MIN_BYTES and byte_count > (free := _query_free_memory(template)):
        raise MemoryError(
            f"{purpose} would take {byte_count / 1e9:,.1f} GB of memory, but only "
            f"{free / 1e9:,.1f} GB is available. {hint}"
        )


def require_eigh_memory(template: Array, size: int, consumer: str, hint: str) -> None:
    """Raise MemoryError unless `template`'s device can decompose a `size` x `size` matrix."""
    purpose = f"The {size:,} x {size:,} matrices of {consumer}"
    require_memory(template, EIGH_MATRIX_COUNT * 8 * size * size, purpose, hint)
    if size > (limit := get_backend(template).tuning.max_eigh_size):
        raise MemoryError(f"{purpose} exceed this device's eigensolver limit, {limit:,}. {hint}")


def has_eigh_memory(template: Array, size: int) -> bool:
    """Return whether `template`'s device can decompose a `size` x `size` matrix."""
    if size > get_backend(template).tuning.max_eigh_size:
        return False
    byte_count = EIGH_MATRIX_COUNT * 8 * size * size
    return byte_count < MEMORY_CHECK_MIN_BYTES or byte_count <= _query_free_memory(template)


def _query_free_memory(template: Array) -> float:
    with enter_compute_context(template):
        return get_backend(template).runtime.get_free_memory(template)
