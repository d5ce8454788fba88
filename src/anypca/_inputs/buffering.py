"""Holding batches in memory: small ones until they fill a block, and those of a wide stream."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from anypca._backends import enter_compute_context
from anypca._backends.arrays import (
    ITEM_SIZES,
    Array,
    FloatDtype,
    convert_like,
    get_library_and_device,
    get_namespace,
    get_work_template,
    get_working_dtype,
    to_numpy,
)
from anypca._backends.csr import SparseBlocks
from anypca._backends.sparse import to_sparse_blocks
from anypca._blockwise.buffers import (
    DenseBuffer,
    RowBuffer,
    SparseBuffer,
    compute_buffer_fraction,
    require_finite_moments,
)
from anypca._blockwise.files import SPARSE_ENTRY_BYTES
from anypca._inputs.arrays import ArraySource, DenseSource, SparseSource
from anypca._inputs.source import InputOptions, RowSource


class BatchBuffer:
    """Coalesces small batches into blocks that are large enough for an efficient product.

    Batches are buffered on their own device. Blocks are streamed to `device`, if there is one.
    """

    def __init__(self, device: str | None) -> None:
        self.is_transient = False  # whether it lasts for one call, and so uses full-size buffers
        self._device = device
        self._buffers: dict[object, RowBuffer] = {}

    @property
    def row_count(self) -> int:
        return sum(buffer.row_count for buffer in self._buffers.values())

    def coalesce(self, batch: RowSource) -> Iterator[RowSource]:
        """Yield a large batch as it is. Buffer a small one, after yielding its buffer if full.

        A block is valid only until the iterator is advanced.
        """
        block = batch.with_device(self._device)
        if not isinstance(batch, ArraySource):
            yield block
            return
        reader = batch.reader
        buffer_type = SparseBuffer if isinstance(batch, SparseSource) else DenseBuffer
        fraction = 1.0 if self.is_transient else compute_buffer_fraction(reader.d)
        capacity = buffer_type.compute_capacity(reader, block.work_template, fraction)
        if reader.n > capacity // 2:
            yield block
            return
        key = buffer_type.get_compatibility_key(reader)
        buffer = self._buffers.get(key) or buffer_type(reader)
        if buffer.row_count + reader.n > capacity:
            yield self._to_block(buffer)
            buffer.clear()
        buffer.add(reader, capacity)
        self._buffers[key] = buffer

    def drain(self) -> Iterator[RowSource]:
        """Yield the buffered rows as blocks, and free the buffers."""
        for buffer in self._buffers.values():
            if buffer.row_count:
                yield self._to_block(buffer)
                buffer.clear()
        self._buffers = {}

    def _to_block(self, buffer: RowBuffer) -> RowSource:
        source_type = SparseSource if isinstance(buffer, SparseBuffer) else DenseSource
        with enter_compute_context(buffer.template):
            options = InputOptions(weights=buffer.get_weights())
            source = source_type(buffer.get_rows(), options, epsilon=buffer.epsilon)
            return source.with_device(self._device)


class RetainedRows(NamedTuple):
    """An immutable copy of some rows, which several streams may share."""

    values: Array  # dense or `SparseBlocks`, with `offset` already subtracted
    weights: np.ndarray | None
    offset: np.ndarray | None  # this and `epsilon` are as in `BlockReader`
    epsilon: Any

    @staticmethod
    def estimate_bytes(values: Array) -> int:
        """Return the size of a copy of `values` in their working dtype."""
        if isinstance(values, SparseBlocks):
            return SPARSE_ENTRY_BYTES * int(values.host_indptr[-1])
        return int(math.prod(values.shape)) * ITEM_SIZES[get_working_dtype(values)]

    @classmethod
    def from_batch(cls, batch: ArraySource) -> "RetainedRows":
        """Copy `batch`. Raise ValueError now if computing its statistics would fail later."""
        reader = batch.reader
        if isinstance(batch, SparseSource):
            values = SparseBlocks.concatenate_rows([reader.data]).astype(reader.working_dtype)
            require_finite_moments(reader, values.values)
        else:
            dtype = getattr(reader.xp, reader.working_dtype)
            values = reader.xp.astype(reader.data[0 : reader.n, :], dtype, copy=True)
            require_finite_moments(reader, values)
        weights = None if reader.weights is None else to_numpy(reader.weights).copy()
        return cls(values, weights, reader.offset, reader.epsilon)

    @classmethod
    def concatenate(cls, parts: "list[RetainedRows]") -> "RetainedRows":
        """Return the rows of all `parts`, on the device of the last."""
        dtype = max(get_working_dtype(part.values) for part in parts)
        offset = next((part.offset for part in parts if part.offset is not None), None)
        if offset is None and all(part.is_sparse for part in parts):
            if (
                len({get_library_and_device(part.template) for part in parts}) > 1
            ):  # joined on the host
                parts = [cls.from_plain_data(part.to_plain_data()) for part in parts]
            with enter_compute_context(parts[-1].template):
                values = SparseBlocks.concatenate_rows(
                    [part.values.astype(dtype) for part in parts]
                )
        else:
            with enter_compute_context(template := parts[-1].template):
                blocks = [part._to_dense(template, dtype, offset) for part in parts]
                values = get_namespace(template).concat(blocks)
        weights = None
        if any(part.weights is not None for part in parts):
            weights = np.concatenate(
                [np.ones(p.row_count) if p.weights is None else p.weights for p in parts]
            )
        epsilon = np.max(np.broadcast_arrays(*(part.epsilon for part in parts)), axis=0)
        return cls(values, weights, offset, epsilon)

    @classmethod
    def from_plain_data(cls, data: dict[str, Any]) -> "RetainedRows":
        values = data["values"]
        if isinstance(values, tuple):
            from scipy.sparse import csr_array

            values = to_sparse_blocks(csr_array(values, data["shape"]))
        return cls(values, data["weights"], data["offset"], data["epsilon"])

    def to_plain_data(self) -> dict[str, Any]:
        """Return NumPy arrays by field name. Pickles store these names, which must stay."""
        X = self.values
        with enter_compute_context(self.template):
            csr_arrays = (X.values, X.indices, X.indptr) if self.is_sparse else None
            values = tuple(map(to_numpy, csr_arrays)) if csr_arrays else to_numpy(X)
        return {**self._asdict(), "values": values, "shape": tuple(X.shape)}

    @property
    def row_count(self) -> int:
        return int(self.values.shape[0])

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.values, SparseBlocks)

    @property
    def template(self) -> Array:
        return get_work_template(self.values)

    def reorder_features(self, order: list[int]) -> "RetainedRows":
        data = self.to_plain_data()
        for key in ("offset", "epsilon"):
            data[key] = data[key][order] if np.ndim(data[key]) else data[key]
        if self.is_sparse:
            values, indices, indptr = data["values"]
            data["values"] = values, np.argsort(order).astype(indices.dtype)[indices], indptr
        else:
            data["values"] = data["values"][:, order]
        return self.from_plain_data(data)

    def to_source(self, device: str | None = None) -> ArraySource:
        """Return a source of the rows. Dense ones are streamed to `device`, if there is one."""
        options = InputOptions(weights=self.weights)
        if self.is_sparse:
            return SparseSource(self.values, options, offset=self.offset, epsilon=self.epsilon)
        source = DenseSource(self.values, options, offset=self.offset, epsilon=self.epsilon)
        return source.with_device(device)

    def _to_dense(self, template: Array, dtype: FloatDtype, offset: np.ndarray | None) -> Array:
        """Return the rows on the template's device, minus `offset` instead of their own."""
        with enter_compute_context(self.template):
            values = convert_like(self.values[0 : self.row_count, :], template, dtype)
        if offset is None:
            return values
        difference = -offset if self.offset is None else self.offset - offset
        return values + convert_like(difference, template)
