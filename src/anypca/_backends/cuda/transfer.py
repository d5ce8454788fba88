"""The `device` option: host data is streamed through a GPU, and copies overlap computation."""

import importlib
import math
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_torch_array

from anypca._backends import get_backend
from anypca._backends.arrays import (
    Array,
    LazyBlocks,
    astype,
    convert_like,
    get_dtype_name,
    get_library_and_device,
    get_namespace,
    get_work_template,
    get_working_dtype,
    to_numpy,
)
from anypca._backends.base import BlockSchedule
from anypca._backends.blocks import READ_FLOPS
from anypca._backends.cpu.threads import run_parallel
from anypca._backends.self_test import format_error

CUDA_LIBRARIES = ["cupy", "torch"]
# These are transferred unchanged. Other dtypes are converted in the pinned buffer.
TRANSFER_DTYPES = ("uint8", "int8", "int16", "float16", "float32", "float64")

_verified_locations: set[tuple[str, str]] = set()


class DeviceTransfer(NamedTuple):
    """A library's memory and copy functions for one GPU.

    Only those methods of streams and events are used that torch and CuPy have in common.
    """

    work_template: Array  # an empty array on the device
    allocate_pinned: Callable[[int, str], np.ndarray]  # (size, dtype)
    allocate_on_device: Callable[[int, str], Array]
    create_stream: Callable[[], Any]
    get_current_stream: Callable[[], Any]
    create_event: Callable[[], Any]
    copy_to_device: Callable[[Array, np.ndarray, Any], None]  # (target, source, stream), async
    copy_to_host: Callable[[np.ndarray, Array], None]  # (target, source), on the current stream

    def start_download(self, vector: Array) -> Callable[[], np.ndarray]:
        """Implement `Runtime.start_download`. Work that is queued later does not delay the copy."""
        buffer = self.allocate_pinned(vector.shape[0], "float64")
        self.copy_to_host(buffer, vector)
        event = self.create_event()
        event.record(self.get_current_stream())

        def wait_for_copy() -> np.ndarray:
            finalizer()
            return buffer.copy()

        # Even if the result is never read, the pool must not reuse the buffer during the copy.
        finalizer = weakref.finalize(wait_for_copy, lambda _: event.synchronize(), buffer)
        return wait_for_copy


def validate_device(device: Any) -> str | None:
    """Return None, "cuda" or "cuda:N". "cpu" gives None, which is the default for host data."""
    if device is None or str(device) == "cpu":
        return None
    if not re.fullmatch(r"cuda(:\d+)?", str(device)):
        raise ValueError(
            f"device must be None, 'cuda' or an indexed GPU such as 'cuda:1', not {device!r}."
        )
    return str(device)


def select_transfer(device: str | None, X: Array, data: Array) -> DeviceTransfer | None:
    """Return the transfer to `device` for `data`, a view of X, or None if it is not to be moved."""
    if device is None or not isinstance(get_work_template(data), np.ndarray):
        return None
    index = device.partition(":")[2]
    libraries = ["torch"] if is_torch_array(X) else CUDA_LIBRARIES
    reasons = []
    # A library that is already imported comes first, which avoids loading a second CUDA runtime.
    for library in sorted(libraries, key=lambda library: library not in sys.modules):
        try:
            return create_verified_transfer(library, int(index) if index else None)
        except Exception as error:  # a missing driver or library can raise any type
            reasons.append(f"{library}: {format_error(error).rstrip('.')}.")
    raise RuntimeError(
        f"device={device!r} needs that GPU and a CUDA build of {' or '.join(libraries)}. "
        f"{' '.join(reasons)} Install anypca's torch, cupy12 or cupy13 extra, or leave device out."
    )


def import_cuda_backend(library: str) -> Any:
    return importlib.import_module(f"anypca._backends.cuda.{library}")


def create_verified_transfer(library: str, device_index: int | None) -> DeviceTransfer:
    """Return the transfer, or raise if `library` cannot run a kernel, cuBLAS and cuSOLVER there."""
    module = import_cuda_backend(library)
    if (device_index or 0) >= (device_count := module.get_device_count()):
        raise RuntimeError(f"it detects {device_count} GPUs")
    transfer: DeviceTransfer = module.create_transfer(device_index)
    template = transfer.work_template
    if get_library_and_device(template) not in _verified_locations:
        backend = get_backend(template)
        with backend.runtime.enter_compute_context(template):
            matrix = 2 * convert_like(np.eye(2), template)
            to_numpy(get_namespace(matrix).linalg.cholesky(backend.ops.matmul(matrix, matrix)))
        _verified_locations.add(get_library_and_device(template))
    return transfer


def wrap_in_device_blocks(transfer: DeviceTransfer | None, data: Array) -> Array | LazyBlocks:
    return data if transfer is None else DeviceBlocks(data, transfer)


class _StagingBuffer:
    def __init__(self, transfer: DeviceTransfer) -> None:
        self.host = np.empty(0)
        self.device: Array = None
        self.release_event = transfer.create_event()  # until it is recorded, it counts as complete


class DeviceBlocks(LazyBlocks):
    """Host data whose blocks are returned on a GPU. Each is valid until the next is requested.

    While the GPU processes one block, the host stages the next, and a second stream copies it.
    """

    def __init__(self, array: Array, transfer: DeviceTransfer) -> None:
        super().__init__(array)
        self.work_template = transfer.work_template
        self.is_chunked = getattr(array, "is_chunked", False)
        dtype = get_dtype_name(array.dtype)
        self.dtype = np.dtype(dtype if dtype in TRANSFER_DTYPES else get_working_dtype(array))
        self._transfer = transfer
        self._copy_stream = transfer.create_stream()
        self._buffers = [_StagingBuffer(transfer), _StagingBuffer(transfer)]

    def __getitem__(self, index: Any) -> Array:
        transfer, block = self._transfer, self.array[index]
        compute_stream = transfer.get_current_stream()
        self._buffers.reverse()
        buffer, previous = self._buffers
        previous.release_event.record(compute_stream)  # all work on that block has been launched
        buffer.release_event.synchronize()
        if buffer.host.size < block.size or buffer.device is None:
            buffer.host = transfer.allocate_pinned(block.size, self.dtype.name)
            buffer.device = transfer.allocate_on_device(block.size, self.dtype.name)
            compute_stream.synchronize()  # the allocator may return memory that queued work uses

        staged, on_device = buffer.host[: block.size], buffer.device[: block.size]
        _copy_in_parallel(staged.reshape(block.shape), block)
        transfer.copy_to_device(on_device, staged, self._copy_stream)
        copy_event = transfer.create_event()
        copy_event.record(self._copy_stream)
        compute_stream.wait_event(copy_event)
        return get_namespace(on_device).reshape(on_device, block.shape)


class DownloadQueue:
    """Stores GPU results in the host array `out` one block late, so the GPU is never drained."""

    def __init__(self, out: Array, transfer: DeviceTransfer) -> None:
        self._out = out
        self._transfer = transfer
        self._buffers = [_StagingBuffer(transfer), _StagingBuffer(transfer)]
        self._pending: tuple[Any, np.ndarray] | None = None

    def __setitem__(self, index: Any, result: Array) -> None:
        if get_dtype_name(self._out.dtype) == "float32":
            result = astype(result, "float32")
        buffer, size = self._buffers[1], math.prod(result.shape)
        if buffer.host.size < size:
            buffer.host = self._transfer.allocate_pinned(size, get_dtype_name(result.dtype))
        staged = buffer.host[:size].reshape(result.shape)
        self._transfer.copy_to_host(staged, result)
        buffer.release_event.record(self._transfer.get_current_stream())
        self.flush()
        self._buffers.reverse()
        self._pending = index, staged

    def flush(self) -> None:
        if self._pending:
            self._buffers[0].release_event.synchronize()
            index, staged = self._pending
            self._out[index] = staged
            self._pending = None


def _copy_in_parallel(target: np.ndarray, source: np.ndarray) -> None:
    """Copy with several threads, since one reaches only a fraction of the PCIe bandwidth."""

    def copy_rows(row_slices: Iterator[slice]) -> None:
        for rows in row_slices:
            target[rows] = source[rows]

    flops = source.size * READ_FLOPS
    run_parallel(copy_rows, BlockSchedule(len(source), max(len(source), 1), flops, scratch_bytes=1))
