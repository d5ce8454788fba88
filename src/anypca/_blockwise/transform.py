"""Applying a function to the rows of an array, in blocks of bounded size."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from anypca._backends import get_backend, get_compute_view, require_memory
from anypca._backends.arrays import (
    ITEM_SIZES,
    Array,
    LazyBlocks,
    astype,
    convert_like,
    get_array_device,
    get_dtype_name,
    get_kernel_block,
    get_library_and_device,
    get_namespace,
    get_work_template,
    get_working_dtype,
    iter_slices,
    to_numpy,
)
from anypca._backends.base import AffineMap, Backend, BlockSchedule
from anypca._backends.blocks import (
    READ_FLOPS,
    run_blocks,
    schedule_thin_product,
    sum_column_squares,
)
from anypca._backends.cpu import CPU_BACKEND
from anypca._backends.cpu.threads import select_thread_safe_backend
from anypca._backends.cuda.transfer import DeviceTransfer, DownloadQueue, wrap_in_device_blocks
from anypca._blockwise.aliasing import has_unsafe_aliasing, stage_writes
from anypca._blockwise.views import flatten_leading_axes
from anypca._stats.moments import Standardization

BlockMap: TypeAlias = Callable[[Array], Array]

# Below this many multiply-adds, blocks and threads would cost more than the product.
MAX_SINGLE_BLOCK_FLOPS = 40_000_000
MAX_FINITE_VALUES = {
    "float16": 65504.0,
    "bfloat16": (2 - 2**-7) * 2.0**127,
    "float32": (2 - 2**-23) * 2.0**127,
}


@dataclass(frozen=True)
class FusedProjection:
    """A block map whose kernel can also write any number of rows directly to an output."""

    write: Callable[[Array, Array], Array]  # from `Operations.make_projector`
    width: int

    def __call__(self, block: Array) -> Array:
        scores = _allocate_scores(block, self.width)
        self.write(block, scores)
        return scores

    def apply_and_sum_squares(self, block: Array, width: int) -> tuple[Array, Array]:
        """Return the first `width` columns of the scores, and every column's sum of squares."""
        scores = _allocate_scores(block, width)
        return scores, _add_partial_sums(self.write(block, scores))


def can_use_projection_kernel(X: Array, template: Array) -> bool:
    """Return whether the kernel applies to X, and pays off, on the device of `template`."""
    ops, runtime, tuning = get_backend(template)
    size = math.prod(X.shape)
    return (
        size >= tuning.min_fused_elements
        and size * min(X.shape[-1], math.prod(X.shape[:-1])) >= tuning.min_compiled_flops
        and ops.supports_kernels(template)
        and not runtime.is_autograd_tracked(template)  # the kernel has no derivative
    )


def make_fused_projection(
    standardization: Standardization, matrix: Array, template: Array
) -> FusedProjection:
    """Return (X - mean) @ matrix as one float32 kernel on the device of `template`."""
    make_projector = get_backend(template).ops.make_projector
    assert make_projector is not None
    shift, remainder = standardization.split_mean("float32")
    bias = -get_namespace(matrix).vecdot(matrix.T, convert_like(remainder, matrix))
    operands = shift, standardization.variance, matrix, bias
    affine_map = AffineMap(*(convert_like(operand, template) for operand in operands))
    return FusedProjection(make_projector(affine_map), matrix.shape[1])


def _allocate_scores(block: Array, width: int) -> Array:
    xp = get_namespace(block)
    return xp.empty((block.shape[0], width), dtype=xp.float32, device=get_array_device(block))


def _add_partial_sums(partial_sums: Array) -> Array:
    return get_namespace(partial_sums).sum(astype(partial_sums, "float64"), axis=0)


class OverflowCheck:
    """Detects results that would round to infinity in `dtype`, except in non-finite input rows.

    A NumPy block that overflows raises at once. A GPU is queried only by `raise_if_overflowed`.
    """

    def __init__(self, dtype: Any) -> None:
        self._dtype_name = get_dtype_name(dtype)
        self._max_value = MAX_FINITE_VALUES.get(self._dtype_name)
        self._has_overflow: Array = None

    def check_block(self, rows: Array, results: Array, *, is_only_block: bool = False) -> Array:
        """Check the not yet rounded `results` of `rows`, and return them."""
        if self._max_value is None:
            return results
        if isinstance(results, np.ndarray):
            # A float32 dot product is the fastest bound on all of the values.
            is_float32 = results.dtype == np.float32
            norm = math.sqrt(np.vdot(results, results)) if is_float32 else math.inf
            if not (norm < self._max_value or np.abs(results).max(initial=0) <= self._max_value):
                self._record_overflow(rows, results)
                self.raise_if_overflowed()
        elif _has_readable_values(results) and math.prod(results.shape):
            xp = get_namespace(results)
            is_deferred = get_backend(results).runtime.synchronize and not is_only_block
            if is_deferred or not xp.max(xp.abs(results)) <= self._max_value:
                self._record_overflow(rows, results)
        return results

    def check_rounded(self, rows: Array, results: Array, squares: Array) -> None:
        """Check rounded `results`, reading `rows` only if the sum of `squares` is not finite."""
        xp = get_namespace(results)
        if self._max_value and _has_readable_values(results) and not xp.isfinite(xp.sum(squares)):
            self._record_overflow(rows, results)

    def raise_if_overflowed(self) -> None:
        """Raise if any checked result overflows."""
        if self._has_overflow is not None and self._has_overflow:
            wider = "float32" if self._dtype_name == "float16" else "float64"
            raise ValueError(
                f"Some results are beyond {self._dtype_name}'s largest value, "
                f"{self._max_value:,.5g}. Convert the input to {wider}, or pass transform "
                f'dtype="{wider}" or an out of that dtype.'
            )

    def _record_overflow(self, rows: Array, results: Array) -> None:
        xp = get_namespace(results)
        # Two reductions are faster than the copy that `abs` makes of a large block.
        magnitudes = xp.maximum(xp.max(results, axis=-1), -xp.min(results, axis=-1))
        overflows = xp.any(~(magnitudes <= self._max_value) & xp.all(xp.isfinite(rows), axis=-1))
        previous = self._has_overflow
        self._has_overflow = overflows if previous is None else previous | overflows


def _has_readable_values(array: Array) -> bool:
    runtime = get_backend(array).runtime
    return not (runtime.is_traced(array) or runtime.is_capturing_graph())


def require_result_memory(data: Array, shape: tuple[int, ...], dtype: Any) -> None:
    byte_count = math.prod(shape) * ITEM_SIZES[get_dtype_name(dtype)]
    hint = "Use anypca.fit, then transform(X, out=) with an array on disk."
    require_memory(get_work_template(data), byte_count, f"A result of shape {shape}", hint)


def allocate_result(
    data: Array, result_template: Array, shape: tuple[int, ...], dtype: Any
) -> Array:
    """Return an uninitialized array like `result_template` for the results of `data`."""
    require_result_memory(data, shape, dtype)
    xp, device = get_namespace(result_template), get_array_device(result_template)
    dtype_name = get_dtype_name(dtype)
    if isinstance(get_work_template(data), np.ndarray) and dtype_name != "bfloat16":
        # NumPy requests huge pages, which are much faster to fill than torch's.
        return xp.asarray(np.empty(shape, dtype_name), device=device)
    return xp.empty(shape, dtype=dtype, device=device)


class RowMapper:
    """Maps X of shape (..., d) to (..., width): into `out`, or a new array like X in `dtype`.

    The block map takes 2-D blocks in the library and on the device of `template`. With
    `is_differentiable`, its results carry gradients even if X does not.
    """

    def __init__(
        self,
        X: Array,
        width: int,
        dtype: Any,
        out: Array = None,
        transfer: DeviceTransfer | None = None,
        is_differentiable: bool = False,
    ) -> None:
        self._X = X
        self._shape = (*X.shape[:-1], width)
        self._dtype = dtype
        self._out = out
        self._overflow = OverflowCheck(dtype)
        is_lazy = isinstance(X, LazyBlocks)
        self._result_template = X.result_template if is_lazy else X
        runtime = get_backend(self._result_template).runtime

        # Set if the results must be concatenated, because they cannot be written in place.
        self._split_rows = None
        if out is None and not is_lazy:
            self._split_rows = runtime.get_block_splitter(X, is_differentiable)
        elif out is not None and (
            get_backend(out).runtime.get_block_splitter(get_work_template(out), is_differentiable)
            or (not is_lazy and runtime.is_autograd_tracked(X))
        ):
            raise ValueError(
                "out= cannot be used with an immutable array, or with tensors that carry "
                "gradients. Omit out, or detach the tensors."
            )
        self._data = X if self._split_rows else get_compute_view(X)
        self._transfer = None if self._split_rows else transfer
        self.template = (
            self._transfer.work_template if self._transfer else get_work_template(self._data)
        )

    def apply(self, block_map: BlockMap) -> Array:
        return self._map_rows(block_map, sums_squares=False)[0]

    def apply_and_sum_squares(self, block_map: BlockMap) -> tuple[Array, np.ndarray]:
        """Return the first `width` columns of the results, and every column's sum of squares."""
        results, squares = self._map_rows(block_map, sums_squares=True)
        return results, to_numpy(get_namespace(squares[0]).stack(squares)).sum(axis=0)

    def _map_rows(self, block_map: BlockMap, sums_squares: bool) -> tuple[Array, list[Array]]:
        """Return the results, and each block's sums of squares (None unless `sums_squares`)."""
        data, out, shape = self._data, self._out, self._shape
        if self._split_rows or (out is None and self._fits_one_block()):
            return self._concatenate_blocks(block_map, sums_squares)
        if out is None:
            out = allocate_result(data, self._result_template, shape, self._dtype)
        if not math.prod(shape):
            return out, []
        if len(shape) == 1:
            data, target = get_compute_view(self._X[None, ...]), get_compute_view(out[None, ...])
        else:
            target = get_compute_view(out)
        if self._out is None or not has_unsafe_aliasing(target, data):
            return out, self._write_blocks(block_map, data, target, sums_squares)
        with stage_writes(target) as staged:
            return out, self._write_blocks(block_map, data, staged, sums_squares)

    def _fits_one_block(self) -> bool:
        """Return whether the rows are best mapped at once, with no copy into a separate result."""
        data, width = self._data, self._shape[-1]
        if self._transfer or isinstance(data, LazyBlocks) or not math.prod(data.shape):
            return False
        row_count, d = math.prod(data.shape[:-1]), data.shape[-1]
        if row_count * d * (width + READ_FLOPS) < MAX_SINGLE_BLOCK_FLOPS:
            return True
        if not isinstance(data, np.ndarray):
            return False
        byte_count = row_count * max(d, width) * max(data.itemsize, ITEM_SIZES["float32"])
        return byte_count <= CPU_BACKEND.tuning.thin_block_bytes

    def _concatenate_blocks(
        self, block_map: BlockMap, sums_squares: bool
    ) -> tuple[Array, list[Array]]:
        """Map the rows to new arrays: in one block, or in those that `_split_rows` gives."""
        data, shape, template = self._data, self._shape, self._result_template
        xp, d, dtype_name = get_namespace(template), data.shape[-1], get_dtype_name(self._dtype)
        if self._split_rows:
            backend, working_dtype = get_backend(data), get_working_dtype(data)
            block_rows = schedule_thin_product(backend, 1, d, shape[-1], working_dtype).block_rows
            blocks = self._split_rows(xp.reshape(data, (math.prod(shape[:-1]), d)), block_rows)
        else:
            blocks = [data if data.ndim == 2 else flatten_leading_axes(data)]
        parts, squares = [], []
        for block in blocks:
            part, block_squares = self._map_block(block_map, block, sums_squares, len(blocks) == 1)
            if data is not template:
                part = xp.asarray(part, device=get_array_device(template))
            parts.append(astype(part, dtype_name))
            squares.append(block_squares)
        self._overflow.raise_if_overflowed()
        results = parts[0] if len(parts) == 1 else xp.concat(parts)
        return results if len(shape) == 2 else xp.reshape(results, shape), squares

    def _write_blocks(
        self, block_map: BlockMap, data: Array, out: Array, sums_squares: bool
    ) -> list[Array]:
        """Store the results of `data` in `out`, and return each block's sums of squares."""
        transfer, overflow = self._transfer, self._overflow
        data = wrap_in_device_blocks(transfer, data) if transfer else data
        is_on_host = isinstance(get_work_template(out), np.ndarray)
        if not is_on_host:
            self._require_same_device(get_work_template(out))
        # The kernel writes directly to a new 2-D result, which is row-major.
        is_direct = self._out is None and data.ndim == 2 and not transfer
        write = block_map.write if is_direct and isinstance(block_map, FusedProjection) else None
        if write and not (is_on_host or isinstance(data, LazyBlocks)):  # one launch on a GPU
            partial_sums = write(data, out)
            overflow.check_rounded(data, out, partial_sums)
            overflow.raise_if_overflowed()
            return [_add_partial_sums(partial_sums)] if sums_squares else []
        if not (isinstance(out, np.ndarray) and out.dtype == np.float32):
            write = None

        backend = select_thread_safe_backend(get_backend(self.template), data, out)
        indices, schedule = _schedule_blocks(backend, data, out.shape[-1])
        if write and not isinstance(data, LazyBlocks):
            schedule = schedule._replace(scratch_bytes=1)  # so every thread may have a worker
        destination = DownloadQueue(out, transfer) if transfer else out

        def write_block(index: tuple[Any, ...]) -> Array:
            if write:
                rows, results = get_kernel_block(data, index[0]), out[index]
                partial_sums = write(rows, results)
                overflow.check_block(rows, results)
                return _add_partial_sums(partial_sums) if sums_squares else None
            block = data[index]
            rows = block if block.ndim == 2 else flatten_leading_axes(block)
            results, squares = self._map_block(block_map, rows, sums_squares, False)
            if rows is not block:
                results = get_namespace(results).reshape(results, (*block.shape[:-1], -1))
            if not is_on_host:  # the Array API does not guarantee a narrowing assignment
                results = astype(results, get_dtype_name(out.dtype))
            destination[index] = to_numpy(results) if is_on_host and not transfer else results
            return squares

        def write_assigned_blocks(slices: Iterator[slice]) -> dict[int, Array]:
            return {each.start: write_block(indices[each.start]) for each in slices}

        squares: dict[int, Array] = {}
        for worker_squares in run_blocks(backend, write_assigned_blocks, schedule, "block"):
            squares |= worker_squares
        if transfer:
            destination.flush()
        overflow.raise_if_overflowed()
        # In block order, so that their sum does not depend on which worker took which block.
        return [squares[number] for number in range(len(indices))]

    def _require_same_device(self, out: Array) -> None:
        if self._transfer or get_library_and_device(out) != get_library_and_device(self.template):
            raise ValueError(
                f"out is a {type(out).__name__} on {get_array_device(out)}, but out must be on the "
                "host, or else of X's library and on its device."
            )

    def _map_block(
        self, block_map: BlockMap, rows: Array, sums_squares: bool, is_only_block: bool
    ) -> tuple[Array, Array]:
        width, squares = self._shape[-1], None
        if not sums_squares:
            results = block_map(rows)
        elif isinstance(block_map, FusedProjection):
            results, squares = block_map.apply_and_sum_squares(rows, width)
        else:
            results = block_map(rows)
            view = get_compute_view(results)
            squares = astype(sum_column_squares(get_backend(view), view), "float64")
            results = results[:, :width]
        return self._overflow.check_block(rows, results, is_only_block=is_only_block), squares


def _schedule_blocks(
    backend: Backend, data: Array, width: int
) -> tuple[list[tuple[Any, ...]], BlockSchedule]:
    """Return the index of each block of `data`, and a schedule whose rows are those blocks.

    Flattening the leading axes could copy the whole array. So the first axis whose items fit in a
    block is sliced, and the axes before it are indexed by integers.
    """
    *shape, d = data.shape
    schedule = schedule_thin_product(backend, math.prod(shape), d, width, get_working_dtype(data))
    axis = 0
    while (item_rows := math.prod(shape[axis + 1 :])) > schedule.block_rows:
        axis += 1
    slices = iter_slices(0, shape[axis], schedule.block_rows // item_rows)
    indices = list(itertools.product(*map(range, shape[:axis]), slices, [...]))
    is_ordered = getattr(data, "is_chunked", False)  # or each worker would decode every chunk
    return indices, schedule._replace(row_count=len(indices), block_rows=1, is_ordered=is_ordered)
