"""Buffers that accumulate copies of small batches into a block that is efficient to multiply."""

from abc import ABC, abstractmethod

import numpy as np

from anypca._backends import get_backend
from anypca._backends.arrays import (
    ITEM_SIZES,
    Array,
    astype,
    convert_like,
    get_array_device,
    get_library_and_device,
    get_namespace,
    make_template,
)
from anypca._backends.csr import SparseBlocks
from anypca._blockwise.reader import BlockReader
from anypca._stats.moments import VARIANCE_OVERFLOW_MESSAGE

# Each flush costs a few passes over a (d, d) matrix. For a buffer of this many of the backend's
# blocks, that is a tenth of the product at d = 1000.
MAX_BUFFER_BLOCKS = 4
MAX_BUFFER_BYTES = 256 << 20
MAX_BUFFER_ROWS = 1 << 18
# A program may hold a `Moments` for every layer or head of a network, so between these values of d
# a buffer's size is proportional to d. Below the first, the fixed cost of a flush would dominate.
MIN_BUFFER_WIDTH = 64
FULL_BUFFER_WIDTH = 2048
# With this factor, a short stream holds little memory and a long one is rarely copied.
BUFFER_GROWTH_FACTOR = 8
# The sum of the squares of larger values could overflow float64 when the buffer is flushed.
MAX_BUFFERED_MAGNITUDE = 1e140


def compute_buffer_fraction(d: int) -> float:
    """Return the fraction of the maximum buffer size for a long-lived stream of d columns."""
    return min(max(d, MIN_BUFFER_WIDTH) / FULL_BUFFER_WIDTH, 1.0)


class RowBuffer(ABC):
    """Rows of one dtype and device, and their weights if any batch had weights."""

    def __init__(self, first_batch: BlockReader) -> None:
        self.row_count = 0
        self.epsilon = first_batch.epsilon
        self.template = make_template(first_batch.template, first_batch.working_dtype)
        self._weights: Array = None

    @classmethod
    def get_compatibility_key(cls, batch: BlockReader) -> object:
        """Return a key that is equal for batches that can share a buffer."""
        epsilon = np.asarray(batch.epsilon).tobytes()
        return cls, get_library_and_device(batch.template), batch.working_dtype, epsilon

    @staticmethod
    @abstractmethod
    def compute_capacity(batch: BlockReader, template: Array, fraction: float) -> int:
        """Return how many rows like `batch`'s to buffer for a product on `template`'s device.

        `fraction` scales the limit in bytes.
        """

    @abstractmethod
    def get_rows(self) -> Array: ...

    @abstractmethod
    def _copy_batch(self, batch: BlockReader, capacity: int) -> Array:
        """Copy `batch` after the first `row_count` rows, and return its stored values."""

    def add(self, batch: BlockReader, capacity: int) -> None:
        """Append `batch`. If its moments would not be finite, raise and keep the old rows."""
        require_finite_moments(batch, self._copy_batch(batch, capacity))
        self._commit_rows(batch.n, batch.weights, capacity)

    def get_weights(self) -> Array:
        return None if self._weights is None else self._weights[: self.row_count]

    def scale_weights(self, factor: Array) -> None:
        if self._weights is not None:
            self._weights[: self.row_count] *= factor

    def clear(self) -> None:
        self.row_count = 0

    def _commit_rows(self, count: int, weights: Array | None, capacity: int) -> None:
        start, stop = self.row_count, self.row_count + count
        if weights is not None or self._weights is not None:
            if self._weights is None or self._weights.shape[0] < stop:
                previous = self.get_weights()
                self._weights = convert_like(np.ones(max(stop, capacity)), self.template)
                self._weights[:start] = 1.0 if previous is None else previous
            self._weights[start:stop] = 1.0 if weights is None else weights
        self.row_count = stop


class DenseBuffer(RowBuffer):
    def __init__(self, first_batch: BlockReader) -> None:
        super().__init__(first_batch)
        empty = np.empty((0, first_batch.d))
        self._storage = convert_like(empty, first_batch.template, first_batch.working_dtype)

    @staticmethod
    def compute_capacity(batch: BlockReader, template: Array, fraction: float) -> int:
        is_immutable = batch.backend.runtime.get_block_splitter(batch.template, False)
        if is_immutable or batch.offset is not None:
            return 0
        block_bytes = get_backend(template).tuning.block_bytes
        byte_count = int(fraction * min(MAX_BUFFER_BLOCKS * block_bytes, MAX_BUFFER_BYTES))
        row_bytes = ITEM_SIZES[batch.working_dtype] * batch.d
        return int(min(max(byte_count // row_bytes, batch.d // 2), MAX_BUFFER_ROWS))

    def add_unchecked(self, batch: BlockReader, weights: Array, capacity: int) -> None:
        """Append `batch` without validating its values, and so without waiting for a GPU."""
        self._copy_batch(batch, capacity)
        self._commit_rows(batch.n, weights, capacity)

    def get_rows(self) -> Array:
        return self._storage[: self.row_count, :]

    def _copy_batch(self, batch: BlockReader, capacity: int) -> Array:
        start, stop = self.row_count, self.row_count + batch.n
        if stop > self._storage.shape[0]:
            rows, shape = self.get_rows(), (min(BUFFER_GROWTH_FACTOR * stop, capacity), batch.d)
            self._storage = batch.xp.empty(shape, dtype=rows.dtype, device=get_array_device(rows))
            self._storage[:start, :] = rows
        self._storage[start:stop, :] = astype(batch.data[0 : batch.n, :], batch.working_dtype)
        return self._storage[start:stop, :]


class SparseBuffer(RowBuffer):
    def __init__(self, first_batch: BlockReader) -> None:
        super().__init__(first_batch)
        self._batches: dict[int, SparseBlocks] = {}  # by the index of their first row

    @staticmethod
    def compute_capacity(batch: BlockReader, template: Array, fraction: float) -> int:
        row_bytes = 32 * batch.data.density * batch.d + 1  # including their copies in float64
        return min(int(fraction * MAX_BUFFER_BYTES / row_bytes), MAX_BUFFER_ROWS)

    def get_rows(self) -> Array:
        committed = [batch for start, batch in self._batches.items() if start < self.row_count]
        return SparseBlocks.concatenate_rows(committed)

    def _copy_batch(self, batch: BlockReader, capacity: int) -> Array:
        if not self.row_count:
            self._batches = {}
        self._batches[self.row_count] = SparseBlocks.concatenate_rows([batch.data])  # a copy
        return batch.data.values


def require_finite_moments(batch: BlockReader, values: Array) -> None:
    """Raise if the moments of `batch` would not be finite.

    `values` is its dense rows, or the vector of its stored entries if it is sparse.
    """
    if batch.weights is not None and batch.counts.n_nonzero < batch.n:
        has_weight = batch.weights > 0
        mask = (
            batch.data.expand_rows_to_entries(has_weight)
            if values.ndim == 1
            else has_weight[:, None]
        )
        values = batch.xp.where(mask, values, 0.0)
    if values.shape[0] and not float(compute_max_magnitude(values)) < MAX_BUFFERED_MAGNITUDE:
        batch.require_finite()
        raise ValueError(VARIANCE_OVERFLOW_MESSAGE)


def compute_max_magnitude(values: Array) -> Array:
    """Return the largest absolute value, or NaN if there is one, without copying `values`."""
    xp = get_namespace(values)
    return xp.maximum(xp.max(values), -xp.min(values))
