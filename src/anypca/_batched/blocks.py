"""A stack of shape `(..., n, d)`, read in blocks of problems, and the results of those blocks."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from array_api_compat import is_array_api_obj

from anypca._backends import get_backend, get_compute_view
from anypca._backends.arrays import (
    ITEM_SIZES,
    Array,
    HostBlocks,
    LazyBlocks,
    astype,
    cached_property,
    convert_like,
    get_array_device,
    get_dtype_name,
    get_namespace,
    get_work_template,
    supports_float64,
)
from anypca._backends.base import Backend, BlockSchedule
from anypca._backends.cpu.threads import select_thread_safe_backend
from anypca._blockwise.transform import OverflowCheck
from anypca._blockwise.views import convert_foreign_masked_array, iter_hyperslabs
from anypca._inputs import InputOptions, is_batch_iterable, to_source
from anypca._inputs.arrays import DenseSource
from anypca._inputs.frames.frame import get_coordinate
from anypca._inputs.frames.names import Names, format_labels, to_label_keys
from anypca._inputs.validation import get_result_dtype

T = TypeVar("T")
# For each leading axis and then the features, a DataArray's coordinate or None.
AxisLabels: TypeAlias = tuple[Names | None, ...]

# cuSOLVER documents that a batched `eigh` takes at most 2^31 entries, which no block nears. Users
# report that it also fails from about 32,000 matrices, and needs 8 kB of workspace for each.
MAX_BLOCK_PROBLEMS = 16_384


class MatrixStack:
    """`count` matrices of shape `(n, d)`. Blocks have `template`'s library and device."""

    def __init__(self, X: Any, name: str = "X") -> None:
        self.source = _to_stack_source(X, name)
        self.shape = self.source.shape
        self.batch_shape = self.shape[:-2]
        self.n, self.d = self.shape[-2:]
        self.count = math.prod(self.batch_shape)
        self._input, self._name = X, name

    @cached_property
    def labels(self) -> AxisLabels:
        axes = *range(len(self.batch_shape)), -1
        coordinates = (get_coordinate(self._input, axis) for axis in axes)
        return tuple(None if item is None else to_label_keys(item.tolist()) for item in coordinates)

    @cached_property
    def _data(self) -> Array:
        """It is lazy because a tensor under `torch.vmap` has no memory to view."""
        # A device without float64 cannot meet the tolerances, so its blocks are copied to the host.
        if not supports_float64(self.source.result_template):
            return HostBlocks(self.source.array)
        return get_compute_view(self.source.array)

    @cached_property
    def template(self) -> Array:
        return get_work_template(self._data)

    @cached_property
    def backend(self) -> Backend:
        return select_thread_safe_backend(get_backend(self.template), self._data)

    @property
    def is_autograd_tracked(self) -> bool:
        template = self.source.result_template
        return get_backend(template).runtime.is_autograd_tracked(template)

    def require_matching_labels(self, fitted_labels: AxisLabels) -> None:
        """Raise if an axis has labels that differ from the fitted ones."""
        for axis, (labels, fitted) in enumerate(zip(self.labels, fitted_labels, strict=False)):
            if labels is not None and fitted is not None and labels != fitted:
                name = self._name
                dimension = self._input.dims[axis if axis < len(self.batch_shape) else -1]
                raise ValueError(
                    f"{name}'s coordinate {dimension!r} is {format_labels(labels)}, but the fitted "
                    f"one was {format_labels(fitted)}. Select those labels in that order with "
                    f"{name}.sel, or pass {name}.to_numpy() to match by position."
                )

    def read_block(self, problems: slice, rows: slice = slice(None)) -> Array:
        """Return a `(problems, rows, d)` array."""
        # Flattening the leading axes first would copy the whole stack, if they are permuted.
        xp = get_namespace(self.template)
        indices = iter_hyperslabs(problems.start, problems.stop, self.batch_shape)
        parts = [self._data[*index, rows, :] for index in indices]
        parts = [xp.reshape(part, (-1, *part.shape[-2:])) for part in parts]
        return parts[0] if len(parts) == 1 else xp.concat(parts)

    def read_matrix(self, flat_index: int) -> Array:
        if isinstance(self._data, LazyBlocks):
            return self.read_block(slice(flat_index, flat_index + 1))[0, ...]
        return self._data[*map(int, np.unravel_index(flat_index, self.batch_shape)), ...]

    def map_blocks(self, function: Callable[[slice], T], size: int, flops: int) -> list[T]:
        """Map `function` over slices of problems. Each problem has `size` values and `flops`."""
        problem_bytes = 8 * max(size, 1)
        step = min(
            max(self.backend.tuning.thin_block_bytes // problem_bytes, 1), MAX_BLOCK_PROBLEMS
        )
        scratch_bytes = 4 * problem_bytes * step
        schedule = BlockSchedule(self.count, step, self.count * flops, scratch_bytes=scratch_bytes)
        run_parallel = self.backend.runtime.run_parallel
        worker_results = run_parallel(lambda slices: list(map(function, slices)), schedule)
        return [result for results in worker_results for result in results]

    def format_index(self, flat_index: int) -> str:
        return ", ".join(str(int(i)) for i in np.unravel_index(flat_index, self.batch_shape))


def _to_stack_source(X: Any, name: str) -> DenseSource:
    if isinstance(X, list | tuple) and any(hasattr(item, "shape") for item in X):
        raise TypeError(
            f"{name} is a list of arrays. Stack them into one of shape (..., n, d). If their "
            "lengths differ, pad them, and give the padding a weight of 0."
        )
    if np.ma.is_masked(X := convert_foreign_masked_array(X)):
        raise ValueError(
            f"{name} has masked entries, which a stack cannot estimate. Pass {name}.filled(0), and "
            f"leave their rows out of a fit with weights=~{name}.mask.any(axis=-1). Or fit each "
            'matrix with anypca.fit(matrix, missing="estimate").'
        )
    source = None if is_batch_iterable(X) else to_source(X, InputOptions(name))
    if source is not None and len(source.shape) < 3:
        expression = f"{name}[None]" if is_array_api_obj(X) else "it as a dense array[None]"
        raise ValueError(
            f"{name} must be a stack of matrices, (..., n, d), but has shape {source.shape}. "
            f"For a single matrix, use anypca.fit and its Model, or pass {expression}."
        )
    if not isinstance(source, DenseSource):
        raise TypeError(
            f"{name} must be one dense array of shape (..., n, d), not {type(X).__name__}. "
            "Compute or stack it first, or pass a part of it at a time."
        )
    return source


class ResultAssembler:
    """Converts the float64 results of a stack's blocks to one array of its library and dtype."""

    def __init__(self, stack: MatrixStack, dtype: Any = None) -> None:
        self.dtype = get_result_dtype(stack.source.array, dtype)
        self._stack = stack
        self._dtype_name = get_dtype_name(self.dtype)
        self._overflow = OverflowCheck(self.dtype)

    def count_bytes(self, width: int) -> int:
        return int(self._stack.count * self._stack.n * width * ITEM_SIZES[self._dtype_name])

    def cast_block_and_check_overflow(self, rows: Array, results: Array) -> Array:
        # NumPy, which computes the blocks on the CPU, has no bfloat16.
        dtype = self._dtype_name if hasattr(get_namespace(results), self._dtype_name) else "float32"
        if isinstance(results, np.ndarray):  # whose check is faster after rounding
            return self._overflow.check_block(rows, astype(results, dtype))
        return astype(self._overflow.check_block(rows, results), dtype)

    def join_blocks(self, blocks: Sequence[Array]) -> Array:
        self._overflow.raise_if_overflowed()
        result, template = concatenate_padded(blocks, axis=2), self._stack.source.result_template
        result = convert_like(result, template, get_dtype_name(result.dtype))
        xp, shape = get_namespace(result), (*self._stack.batch_shape, *result.shape[1:])
        return xp.reshape(xp.astype(result, self.dtype, copy=False), shape)


def concatenate_padded(blocks: Sequence[Array], axis: int = 1) -> Array:
    """Concatenate along the first axis, after padding `axis` with zeros to a common length."""
    if len(blocks) == 1:
        return blocks[0]
    if blocks[0].ndim > 1:
        length = max(block.shape[axis] for block in blocks)
        blocks = [_pad_axis(block, axis, length) for block in blocks]
    return get_namespace(blocks[0]).concat(list(blocks))


def _pad_axis(array: Array, axis: int, length: int) -> Array:
    xp, shape = get_namespace(array), list(array.shape)
    shape[axis] = length - shape[axis]
    if not shape[axis]:
        return array
    zeros = xp.zeros(tuple(shape), dtype=array.dtype, device=get_array_device(array))
    return xp.concat([array, zeros], axis=axis)


def to_row_major(array: Array) -> Array:
    xp = get_namespace(array)
    return xp.reshape(xp.reshape(array, (-1,)), tuple(array.shape))
