"""Many fitted models: their attributes, their indexing, and their transforms."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anypca._backends import enter_compute_context, get_backend, require_memory
from anypca._backends.arrays import (
    Array,
    FloatDtype,
    astype,
    cached_property,
    convert_like,
    divide_or_zero,
    get_array_device,
    get_library_and_device,
    get_namespace,
    iter_slices,
    supports_float64,
    to_numpy,
)
from anypca._backends.blocks import READ_FLOPS
from anypca._backends.global_state import with_interrupt_cleanup
from anypca._batched.blocks import AxisLabels, MatrixStack, ResultAssembler, to_row_major
from anypca._blockwise.integers import subtract_without_rounding
from anypca._inputs.frames.names import Names
from anypca._inputs.validation import check_width
from anypca._model.model import FittedAttributes, Model, exported_array_property
from anypca._model.state import ModelState
from anypca._model.summary import format_count
from anypca._model.transforms import AffineTransform, compute_projection_operands
from anypca._serialization.schema import pickle_models, unpickle_models
from anypca._stats.moments import SampleCounts


@dataclass(frozen=True, eq=False, repr=False)
class Models(FittedAttributes):
    """A model for each matrix of a stack, as returned by `fit_each` and `reduce_each`.

    Its arrays are those of `Model`, with the stack's leading axes in front. They are new copies,
    in the fitted data's library and on its device. With a variance target, k is the largest count,
    and each problem is padded with zeros. Index it as you would an array of its `shape`: one
    problem gives a `Model` with no padding, and several give `Models` with the same k.
    """

    __module__ = "anypca"  # so that pickles name no private module

    shape: tuple[int, ...]  # the stack's leading axes, which `_state` has flattened
    _labels: AxisLabels = ()

    @property
    def n_components(self) -> Array:
        """(...): each problem's number of components, as integers."""
        counts: Array = self._state.spectrum.counts
        with enter_compute_context(counts), enter_compute_context(self._template):
            return convert_like(self._restore_shape(counts + 0), self._template, "int64")

    @exported_array_property()
    def retained_variance(self) -> Array:
        """(...): the fraction of each problem's variance that its components keep."""
        return self._state.spectrum.retained_ratio

    @exported_array_property(keep_range=True)
    def total_variance(self) -> Array:
        """(...): the sum of the columns' variances, after scaling."""
        return self._state.spectrum.total_variance

    @exported_array_property(keep_range=True)
    def noise_variance(self) -> Array:
        """(...): the mean variance of the discarded directions."""
        discarded_count = self.n_features - astype(self._state.spectrum.counts, "float64")
        return divide_or_zero(self._state.spectrum.discarded_variance, discarded_count)

    @with_interrupt_cleanup
    def transform(self, X: Any, *, dtype: Any = None) -> Array:
        """Project `(..., m, d)` rows to `(..., m, k)` scores, each matrix by its own model.

        The scores have X's floating dtype, or `dtype`. A NaN in X stays in its row.
        """
        stack = self._to_stack(X, "X", self.n_features, "features")
        stack.require_matching_labels(self._labels)
        template = stack.source.result_template
        with enter_compute_context(self._state.divisor), enter_compute_context(template):
            return project_stack(self._get_state_for_device(template), stack, dtype)

    @with_interrupt_cleanup
    def inverse_transform(self, Z: Any) -> Array:
        """Map `(..., m, k)` scores back to `(..., m, d)` rows in the data's own units."""
        stack = self._to_stack(Z, "Z", self._state.spectrum.components.shape[1], "components")
        stack.require_matching_labels(self._labels[:-1])
        template = stack.source.result_template
        with enter_compute_context(self._state.divisor), enter_compute_context(template):
            state = self._get_state_for_device(template)
            return _transform_stack(
                stack, None, state.compute_decoder(), state.standardization.mean
            )

    def to_numpy(self) -> "Models":
        """Return the models with NumPy arrays, which unpickle with no other library or device."""
        template = np.empty(0, self._state.working_dtype)
        return Models(self._state.to_numpy(), template, self.shape, self._labels)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        host_index = tuple(to_numpy(part) if hasattr(part, "dtype") else part for part in parts)
        indices, names = self._flat_indices[host_index], self._labels[-1] if self._labels else None
        with enter_compute_context(self._state.divisor):
            if indices.ndim == 0:
                return Model(_extract_problem(self._state, int(indices), names), self._template)
            state, labels = _take_problems(self._state, indices.ravel()), (None,) * indices.ndim
            return Models(state, self._template, indices.shape, (*labels, names))

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        _, k, d = self._state.spectrum.components.shape
        shape = " x ".join(f"{size:,}" for size in self.shape)
        qualifier = "at most " if (to_numpy(self._state.spectrum.counts) < k).any() else ""
        features, components = format_count(d, "feature"), format_count(k, "component")
        return f"<anypca.Models: {shape}, each {features} to {qualifier}{components}>"

    def __getstate__(self) -> dict[str, Any]:
        return pickle_models(self._state, self._template, self.shape, self._labels)

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        state, template, shape, labels = unpickle_models(pickled)
        vars(self).update(_state=state, _template=template, shape=shape, _labels=labels)

    @cached_property
    def _flat_indices(self) -> np.ndarray:
        return np.arange(math.prod(self.shape)).reshape(self.shape)

    def _restore_shape(self, array: Array) -> Array:
        return get_namespace(array).reshape(to_row_major(array), (*self.shape, *array.shape[1:]))

    def _to_stack(self, X: Any, name: str, width: int, entry_label: str) -> MatrixStack:
        stack = MatrixStack(X, name)
        if stack.batch_shape != self.shape:
            expected_shape = ", ".join(map(str, (*self.shape, "rows", width)))
            raise ValueError(
                f"{name} has shape {stack.shape}, but each model takes a matrix of its own. "
                f"Pass shape ({expected_shape}), or index the models to match."
            )
        check_width(stack.source.array, width, name, entry_label)
        return stack

    def _get_state_for_device(self, template: Array) -> ModelState:
        """Return the state on the host, unless it is on `template`'s device or passes gradients."""
        state, components = self._state, self._state.spectrum.components
        is_same_library = get_namespace(components) is get_namespace(template)
        is_local = get_library_and_device(components) == get_library_and_device(template)
        if is_local or (state.is_differentiable and is_same_library):
            return state
        return state.to_numpy()


def _take_problems(state: ModelState, indices: np.ndarray) -> ModelState:
    xp, device_indices = get_namespace(state.divisor), convert_like(indices, state.divisor, "int64")
    weight_sums = None if state.weight_sums is None else state.weight_sums[indices]
    state = state.map_arrays(lambda array: xp.take(array, device_indices, axis=0))
    return replace(state, solver=np.take(state.solver, indices), weight_sums=weight_sums)


def _extract_problem(state: ModelState, index: int, names: Names | None) -> ModelState:
    """Return the state of one problem, without its padding."""
    weighted_size = None
    if state.weight_sums is not None:
        counts = SampleCounts(state.n_samples, *state.weight_sums[index].tolist())
        weighted_size = counts.weighted_size
    if state.is_differentiable:
        state = state.map_arrays(lambda array: array[index, ...])
    else:  # copies, which do not keep the whole stack alive
        state = state.map_arrays(lambda array: _copy_item_to_host(array, index))
    spectrum, k = state.spectrum, int(state.spectrum.counts or 0)
    components, variances = spectrum.components[:k, :], spectrum.variances[:k]
    return replace(
        state,
        spectrum=replace(spectrum, components=components, variances=variances, counts=None),
        solver=str(state.solver[index]),
        names=names,
        weighted_size=weighted_size,
        weight_sums=None,
    )


def _copy_item_to_host(array: Array, index: int) -> np.ndarray | float:
    item = to_numpy(array[index, ...])
    return item.copy() if item.ndim else float(item)


def project_stack(state: ModelState, stack: MatrixStack, dtype: Any = None) -> Array:
    shift, encoder, bias = compute_projection_operands(state, _get_widest_device_dtype(stack))
    return _transform_stack(stack, shift, to_row_major(encoder), bias, dtype)


def _get_widest_device_dtype(stack: MatrixStack) -> FloatDtype:
    return "float64" if supports_float64(stack.source.result_template) else "float32"


def _transform_stack(
    stack: MatrixStack, shift: Array, matrix: Array, bias: Array, dtype: Any = None
) -> Array:
    """Apply each problem's `AffineTransform` to its own rows. `shift` may be None."""
    assembler, template = ResultAssembler(stack, dtype), stack.source.result_template
    xp, width = get_namespace(template), matrix.shape[2]
    shape = (*stack.shape[:-1], width)
    if not (stack.count and stack.n):
        return xp.zeros(shape, dtype=assembler.dtype, device=get_array_device(template))
    is_matrix_tracked = get_backend(matrix).runtime.is_autograd_tracked(matrix)
    if stack.is_autograd_tracked or (is_matrix_tracked and get_namespace(matrix) is xp):
        # One block in the input's own library, since autograd would keep every block anyway.
        rows = xp.reshape(stack.source.array, (stack.count, stack.n, stack.d))
        transform = AffineTransform(shift, matrix, bias, rows, _get_widest_device_dtype(stack))
        # NaN in a group's padding stays in its row, and so must not reach the matrix's gradient.
        is_finite = xp.all(xp.isfinite(rows), axis=2, keepdims=True)
        results = xp.where(is_finite, transform(xp.where(is_finite, rows, 0)), math.nan)
        return assembler.join_blocks([assembler.cast_block_and_check_overflow(rows, results)])

    # The blocks' results and their concatenation exist at once.
    size, hint = 2 * assembler.count_bytes(width), "Pass a part of it at a time."
    require_memory(stack.template, size, f"A result of shape {shape}", hint)
    shift = None if shift is None else convert_like(shift, stack.template)
    matrix, bias = convert_like(matrix, stack.template), convert_like(bias, stack.template)
    row_size = max(stack.d, width)
    block_rows = max(stack.backend.tuning.block_bytes // (8 * row_size), 1)

    def transform_problems(problems: slice) -> Array:
        operands = matrix[problems, ...], bias[problems, :]
        transform = AffineTransform(None, *operands, stack.template, "float64")
        parts = []
        for rows in iter_slices(0, stack.n, block_rows):
            block = stack.read_block(problems, rows)
            # 64-bit integers must be shifted before they are rounded.
            shifted = (
                block
                if shift is None
                else subtract_without_rounding(block, shift[problems, None, :])
            )
            parts.append(assembler.cast_block_and_check_overflow(block, transform(shifted)))
        return parts[0] if len(parts) == 1 else get_namespace(parts[0]).concat(parts, axis=1)

    problem_size = min(stack.n, block_rows) * row_size
    flops = stack.n * stack.d * (width + 2 * READ_FLOPS)
    return assembler.join_blocks(stack.map_blocks(transform_problems, problem_size, flops))
