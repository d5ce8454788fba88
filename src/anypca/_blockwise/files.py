"""Arrays in files, and any other object whose slices are NumPy arrays, as lazy blocks."""

import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from array_api_compat import is_array_api_obj

from anypca._backends.arrays import (
    Array,
    LazyBlocks,
    get_working_dtype,
    has_wide_integers,
    iter_slices,
)
from anypca._backends.cpu.threads import release_blas_for_user_code
from anypca._backends.global_state import create_fork_safe_lock
from anypca._blockwise.reader import MISSING_VALUE_HINT
from anypca._blockwise.views import (
    convert_foreign_masked_array,
    convert_masked_to_nan,
    to_row_and_column_slices,
)

# A stripe is a range of whole rows that is read or written at once. Its size is between these if
# the file's chunks allow.
MIN_STRIPE_BYTES = 2 << 20
MAX_STRIPE_BYTES = 64 << 20
# anndata takes about a millisecond for any read, which a read of this size amortizes.
SPARSE_READ_BYTES = 8 << 20
# The maximum size of a stored entry's value and index.
SPARSE_ENTRY_BYTES = 16
# Any thread may use these libraries' arrays, and they return the dtype that they declare.
THREAD_SAFE_LIBRARIES = ("h5py", "zarr")
# These libraries' arrays read from one data set. Any other object may read from anywhere.
SINGLE_DATASET_LIBRARIES = ("h5py", "zarr", "netCDF4", "h5netcdf", "xarray", "anndata", "scipy")

_array_locks: WeakValueDictionary[object, threading.RLock] = WeakValueDictionary()
_registry_locks: dict[int, threading.Lock] = {}
# netCDF's C library is not thread-safe, even across files.
_netcdf_lock = create_fork_safe_lock()


def is_stored_array(value: Any) -> bool:
    """Return whether `value` is an indexable object with a NumPy dtype, but not itself an array."""
    cls = type(value)
    if isinstance(value, np.ndarray | LazyBlocks) or not hasattr(cls, "__getitem__"):
        return False
    # A whole netCDF4 Dataset has `variables`, and raises KeyError for `dtype`.
    if is_array_api_obj(value) or hasattr(cls, "tocsr") or hasattr(cls, "variables"):
        return False
    has_dtype = isinstance(getattr(value, "dtype", None), np.dtype)
    return has_dtype and (hasattr(cls, "shape") or hasattr(value, "shape"))


def is_stored_sparse(value: Any) -> bool:
    return getattr(type(value), "format", None) in ("csr", "csc")


def require_unmasked(values: Any, name: str, index: Any = ()) -> np.ndarray:
    """Return `values`, which are the argument `name` at `index`, as a plain ndarray."""
    values = convert_foreign_masked_array(values)
    if isinstance(values, np.ma.MaskedArray) and values.dtype.names is None and values.mask.any():
        position = [*map(int, np.unravel_index(np.argmax(values.mask), values.shape))]
        for axis, part in enumerate(index if isinstance(index, tuple) else (index,)):
            if isinstance(part, slice):
                position[axis] = (part.start or 0) + position[axis] * (part.step or 1)
            elif part is not ...:
                position.insert(axis, part)
        hint = MISSING_VALUE_HINT if name == "X" else "Fill in such entries, or drop their rows."
        raise ValueError(
            f"{name} has masked entries, one at {tuple(position)}. {hint} For a masked array or a "
            f"netCDF variable, {name}[...].filled(value) fills them in."
        )
    return np.asarray(values)


class StoredBlocks(LazyBlocks):
    """Unless its library is thread-safe, only the calling thread accesses `array`, under a lock.

    A compressed chunk is decoded whole however little of it is needed, so rows are read and
    written in stripes of whole chunks. With `probe`, one row is read to find the real dtype. With
    `allow_missing`, masked entries are read as NaN.
    """

    calls_user_code = True

    def __init__(
        self, array: Array, name: str = "X", *, probe: bool = True, allow_missing: bool = False
    ) -> None:
        self._name = name
        self._allow_missing = allow_missing
        self._library = type(array).__module__.partition(".")[0]
        self.is_thread_safe = self._library in THREAD_SAFE_LIBRARIES
        self._lock = _netcdf_lock if self._library == "netCDF4" else _get_array_lock(array)
        with self._lock_array():
            super().__init__(array)
            chunk_rows = _get_rows_per_chunk(array) if self.ndim > 1 else None
        self.is_chunked = chunk_rows is not None
        self._stripe_rows = self._choose_stripe_rows(chunk_rows or 1)
        self._cache = threading.local()  # the stripe that each thread read last
        self._write_lock = threading.Lock()
        # By first row: the values of a stripe that is not yet full, and how many rows it has.
        self._pending_stripes: dict[int, tuple[np.ndarray, int]] = {}
        if probe and not self.is_thread_safe and self.ndim > 1 and all(self.shape):
            if allow_missing and has_wide_integers(array):  # see `get_unrounded_64bit_integers`
                integers = _StoredIntegerBlocks(array, name)
                self.integers = integers if has_wide_integers(integers) else None
            # A packed netCDF variable may declare int16, for example, but return float64.
            self.dtype = self[(slice(0, 1), *[slice(None)] * (self.ndim - 1))].dtype
            if allow_missing and self.dtype.kind in "biu":  # any other block may have NaN
                self.dtype = np.dtype(get_working_dtype(self))
            self._stripe_rows = self._choose_stripe_rows(chunk_rows or 1)

    @property
    def can_alias_any_array(self) -> bool:
        """Whether it may share storage with an array of any type and shape."""
        if self._library == "h5py":
            return bool(getattr(self.array, "is_virtual", False))
        return self._library not in SINGLE_DATASET_LIBRARIES

    def __getitem__(self, index: Any) -> np.ndarray:
        if not self._is_stripe_access(index):
            return self._to_dense(self._read_values(index))
        parts = [
            self._to_dense(self._read_stripe(stripe)[in_stripe])
            for stripe, in_stripe, _ in self._iter_stripes(index[0])
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def __setitem__(self, index: Any, block: np.ndarray) -> None:
        """Every row must be written exactly once, because a stripe is stored when it is full."""
        with self._lock_array(), self._write_lock:
            if not self._is_stripe_access(index):
                self.array[index] = block
                return
            for stripe, in_stripe, in_block in self._iter_stripes(index[0]):
                values, row_count = self._pending_stripes.pop(stripe.start, (None, 0))
                if values is None:
                    values = np.empty((stripe.stop - stripe.start, *self.shape[1:]), self.dtype)
                values[in_stripe] = block[in_block]
                row_count += in_stripe.stop - in_stripe.start
                if row_count < len(values):
                    self._pending_stripes[stripe.start] = values, row_count
                else:
                    self.array[stripe] = values

    @contextmanager
    def _lock_array(self) -> Iterator[None]:
        # xarray reads netCDF files too, under a lock of its own.
        xarray = self._library == "netCDF4" and sys.modules.get("xarray.backends.netCDF4_")
        with (
            release_blas_for_user_code(),
            nullcontext() if self.is_thread_safe else self._lock,
            getattr(xarray, "NETCDF4_PYTHON_LOCK", nullcontext()),
        ):
            yield

    def _choose_stripe_rows(self, chunk_rows: int) -> int:
        row_bytes = max(math.prod(self.shape[1:]) * self.dtype.itemsize, 1)
        row_count: int = chunk_rows * math.ceil(MIN_STRIPE_BYTES / (chunk_rows * row_bytes))
        return min(row_count, max(MAX_STRIPE_BYTES // row_bytes, 1))

    def _read_values(self, index: Any) -> Any:
        with self._lock_array():
            values = np.asanyarray(self.array[index])  # a lazy slice is evaluated here
        return self._remove_mask(values, index)

    def _remove_mask(self, values: np.ndarray, index: Any) -> np.ndarray:
        if self._allow_missing:
            return convert_masked_to_nan(values)
        return require_unmasked(values, self._name, index)

    def _to_dense(self, values: Any) -> np.ndarray:
        return np.asarray(values)

    def _is_stripe_access(self, index: Any) -> bool:
        """Return whether `index` selects consecutive whole rows of a chunked array."""
        if not (self.is_chunked and isinstance(index, tuple) and isinstance(index[0], slice)):
            return False
        has_whole_rows = all(part in (..., slice(None)) for part in index[1:])
        return has_whole_rows and index[0].step is None and index[0].start is not None

    def _iter_stripes(self, rows: slice) -> Iterator[tuple[slice, slice, slice]]:
        """Yield each stripe that meets `rows`, and their intersection relative to each of them."""
        first_row = rows.start - rows.start % self._stripe_rows
        for stripe in iter_slices(first_row, self.shape[0], self._stripe_rows):
            start, stop = max(stripe.start, rows.start), min(stripe.stop, rows.stop)
            if start >= stop:
                return
            in_stripe = slice(start - stripe.start, stop - stripe.start)
            yield stripe, in_stripe, slice(start - rows.start, stop - rows.start)

    def _read_stripe(self, stripe: slice) -> Any:
        cache = self._cache
        if getattr(cache, "stripe", None) != stripe:
            cache.values = cache.stripe = None  # frees the previous stripe first
            cache.values = self._read_values(stripe)
            cache.stripe = stripe
        return cache.values


class _StoredIntegerBlocks(StoredBlocks):
    """The stored integers, with the fill value for each masked entry."""

    def _remove_mask(self, values: np.ndarray, index: Any) -> np.ndarray:
        return np.asarray(values)


class StoredSparseBlocks(StoredBlocks):
    """Dense blocks of an anndata sparse matrix on disk, or a SciPy CSR one. Stripes stay sparse."""

    def __init__(self, matrix: Any, name: str = "X") -> None:
        super().__init__(matrix, name, probe=False)
        with self._lock_array():
            entry_count = matrix.nnz if hasattr(matrix, "nnz") else matrix.group["data"].shape[0]
        byte_count = max(entry_count * SPARSE_ENTRY_BYTES, 1)
        self.is_chunked = True
        self._is_csc = matrix.format == "csc"
        major_length = self.shape[1 if self._is_csc else 0]
        self._read_length = max(math.ceil(major_length * SPARSE_READ_BYTES / byte_count), 1)
        self._stripe_rows = self._read_length
        if self._is_csc:  # any rows cost a read of the whole matrix
            self._stripe_rows = math.ceil(self.shape[0] * MAX_STRIPE_BYTES / byte_count)

    def __getitem__(self, index: Any) -> np.ndarray:
        rows, columns = to_row_and_column_slices(index)
        if rows.step == 1:  # a sample, which should use the cached stripes too
            rows = slice(rows.start, rows.stop)
        return super().__getitem__((rows, columns))

    def _read_values(self, index: Any) -> Any:
        """Slice only the major axis: for a slice of the other, anndata would load everything."""
        from scipy import sparse

        rows, columns = to_row_and_column_slices(index)
        selected = range(self.shape[1])[columns] if self._is_csc else range(self.shape[0])[rows]
        parts = []
        for major in iter_slices(selected.start, selected.stop, self._read_length):
            with self._lock_array():
                part = self.array[:, major] if self._is_csc else self.array[major, :]
            parts.append(part[rows, :] if self._is_csc else part[:, columns])
        return (sparse.hstack if self._is_csc else sparse.vstack)(parts).tocsr()

    def _to_dense(self, values: Any) -> np.ndarray:
        return np.asarray(values.toarray())


def _get_array_lock(array: Array) -> threading.RLock:
    process_id = os.getpid()  # a forked child must not wait for its parent's threads
    with _registry_locks.setdefault(process_id, threading.Lock()):
        return _array_locks.setdefault((process_id, id(array)), threading.RLock())


def _get_rows_per_chunk(array: Any) -> int | None:
    """Return the number of rows in a storage chunk, or None if the array is not chunked."""
    if hasattr(type(array), "chunking"):  # netCDF4
        shape = array.chunking()
    elif hasattr(type(array), "dims") and hasattr(array, "encoding"):  # xarray
        shape = [array.encoding.get("preferred_chunks", {}).get(array.dims[0])]
    else:
        try:
            shape = getattr(array, "shards", None) or getattr(array, "chunks", None)
        except NotImplementedError:  # a zarr array whose chunks differ in size
            shape = [max(array.write_chunk_sizes[0], default=1)]
    return shape[0] if isinstance(shape, tuple | list) and isinstance(shape[0], int) else None
