"""Detecting an `out` that shares storage with X, and deferring writes to it until X is read."""

import errno
import math
import mmap
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

import numpy as np
from array_api_compat import is_array_api_obj, is_cupy_array, is_torch_array

from anypca._backends import require_memory
from anypca._backends.arrays import (
    ITEM_SIZES,
    Array,
    LazyBlocks,
    get_array_device,
    get_dtype_name,
    get_namespace,
    get_work_template,
)
from anypca._backends.cpu.memory import get_available_host_memory
from anypca._backends.csr import SparseBlocks, SparseProduct
from anypca._blockwise.files import StoredBlocks

# Scores up to this size are always staged in memory.
SMALL_OUTPUT_BYTES = 64 << 20
# So are those for an `out` in memory, up to this fraction of the available memory.
MAX_MEMORY_FRACTION = 0.25


class _Layout(NamedTuple):
    address_space: object  # the memory or file in which `start` is a byte offset
    start: int
    strides: tuple[int, ...]
    itemsize: int
    shape: tuple[int, ...]

    def overlaps(self, other: "_Layout") -> bool:
        low, high = self._compute_address_range()
        other_low, other_high = other._compute_address_range()
        return self.address_space == other.address_space and low < other_high and other_low < high

    def _compute_address_range(self) -> tuple[int, int]:
        spans = [stride * (size - 1) for stride, size in zip(self.strides, self.shape, strict=True)]
        low = self.start + sum(span for span in spans if span < 0)
        return low, low + sum(map(abs, spans)) + self.itemsize


def has_unsafe_aliasing(out: Array, X: Array) -> bool:
    """Return False only if direct writes are safe. A row's scores may replace that same row."""
    has_same_width = out.shape[-1] == X.shape[-1]
    return any(
        _has_unsafe_overlap(written, read) or _may_share_file(written, read, has_same_width)
        for written in _get_underlying_buffers(out)
        for read in _get_underlying_buffers(X)
    )


def _is_file_backed(array: Array) -> bool:
    return any(
        isinstance(_get_memory_owner(each), StoredBlocks | mmap.mmap)
        for each in _get_underlying_buffers(array)
    )


def _has_unsafe_overlap(written: Any, read: Any) -> bool:
    return any(
        first.overlaps(second) and first[:4] != second[:4]  # equal up to the shape is in place
        for first in _get_layouts(written)
        for second in _get_layouts(read)
    )


def _may_share_file(written: Any, read: Any, has_same_width: bool) -> bool:
    """Check storage that has no address. Paths are not compared, as one store can have many."""
    buffers, owners = (written, read), (_get_memory_owner(written), _get_memory_owner(read))
    if any(isinstance(owner, StoredBlocks) and owner.can_alias_any_array for owner in owners):
        return True
    if any(isinstance(owner, np.ndarray) for owner in owners):  # which NumPy allocated
        return False
    if all(isinstance(owner, mmap.mmap) for owner in owners):
        return not all(map(_get_file_layout, buffers))
    # A stored array is a whole data set, so another handle to it is as wide.
    return has_same_width and any(map(_is_file_backed, buffers))


def _get_underlying_buffers(array: Any) -> list[Any]:
    """Return the in-memory arrays and the `StoredBlocks` that `array` reads or writes."""
    if isinstance(array, SparseProduct):
        return _get_underlying_buffers(array._X)
    if isinstance(array, SparseBlocks):
        return _get_underlying_buffers(array.values)
    if isinstance(array, LazyBlocks) and not isinstance(array, StoredBlocks):
        return _get_underlying_buffers(array.array)
    if isinstance(array, list):  # a frame's columns
        return [buffer for column in array for buffer in _get_underlying_buffers(column)]
    return [array]


def _get_memory_owner(buffer: Any) -> Any:
    """Return the object at the end of a chain of NumPy views and memoryviews."""
    while isinstance(buffer, np.ndarray) and buffer.base is not None:
        buffer = buffer.base
    return _get_memory_owner(buffer.obj) if isinstance(buffer, memoryview) else buffer


def _get_layouts(array: Any) -> list[_Layout]:
    if isinstance(array, np.ndarray):
        layout = _Layout("memory", array.ctypes.data, array.strides, array.itemsize, array.shape)
        file_layout = _get_file_layout(array)
        return [layout, file_layout] if file_layout else [layout]
    if is_torch_array(array):
        strides = tuple(stride * array.itemsize for stride in array.stride())
        return [_Layout("memory", array.data_ptr(), strides, array.itemsize, tuple(array.shape))]
    if is_cupy_array(array):
        return [_Layout("memory", array.data.ptr, array.strides, array.itemsize, array.shape)]
    if is_array_api_obj(array):
        with suppress(AttributeError, BufferError, RuntimeError):
            return _get_layouts(np.from_dlpack(array))
        # Its addresses are unknown, so it may overlap any other array of its library.
        return [_Layout(type(array), 0, (), id(array), ())]
    return []


def _get_file_layout(array: np.ndarray) -> _Layout | None:
    """Return a memmap's position in its file: two maps of one file have different addresses."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if isinstance(root, np.memmap) and root.filename:
        with suppress(OSError):  # it has been deleted or renamed since
            status = os.stat(root.filename)
            file_id = status.st_dev, status.st_ino
            start = array.ctypes.data - root.ctypes.data + root.offset
            return _Layout(file_id, start, array.strides, array.itemsize, array.shape)
    return None


@contextmanager
def stage_writes(out: Array) -> Iterator[Array]:
    """Yield a substitute for `out`, and copy it to `out` unless the block raises."""
    template = get_work_template(out)
    byte_count = math.prod(out.shape) * ITEM_SIZES[get_dtype_name(out.dtype)]
    if _should_stage_in_memory(out, byte_count):
        purpose = "Scores for an out that overlaps X"
        require_memory(template, byte_count, purpose, "Pass an out that shares no memory with X.")
        xp = get_namespace(template)
        scores = xp.empty(out.shape, dtype=out.dtype, device=get_array_device(template))
        yield scores
        out[0 : out.shape[0], ...] = scores
        return
    _require_disk_space(byte_count)
    with tempfile.TemporaryFile() as file:
        log = _WriteLog(out, file)
        yield log
        log.replay_writes()


def _should_stage_in_memory(out: Array, byte_count: int) -> bool:
    if byte_count <= SMALL_OUTPUT_BYTES or not isinstance(get_work_template(out), np.ndarray):
        return True
    max_bytes = MAX_MEMORY_FRACTION * get_available_host_memory()
    return not _is_file_backed(out) and byte_count <= max_bytes


def _require_disk_space(byte_count: int) -> None:
    directory = tempfile.gettempdir()
    if byte_count > (free_bytes := shutil.disk_usage(directory).free):
        raise OSError(
            errno.ENOSPC,
            f"X may read from out, so {byte_count / 1e9:,.1f} GB of scores go to a temporary file "
            f"first, but {directory} has {free_bytes / 1e9:,.1f} GB free. Start Python with TMPDIR "
            "set to a directory on a larger disk.",
        )


class _WriteLog(LazyBlocks):
    """Appends each assigned block to a file. A memory map would crash if the disk filled up."""

    def __init__(self, out: Array, file: IO[bytes]) -> None:
        super().__init__(out)
        self._file = file
        self._indices: list[Any] = []
        self._lock = threading.Lock()

    def __setitem__(self, index: Any, block: np.ndarray) -> None:
        with self._lock:
            np.save(self._file, block.astype(self.dtype, copy=False))
            self._indices.append(index)

    def replay_writes(self) -> None:
        self._file.seek(0)
        for index in self._indices:
            self.array[index] = np.load(self._file)
