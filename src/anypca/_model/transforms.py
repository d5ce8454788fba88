"""The projection, `(x - mean) @ encoder`, and its inverse, as functions of blocks of rows."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from anypca._backends import enter_compute_context, get_backend, get_compute_view, start_download
from anypca._backends.arrays import (
    Array,
    FloatDtype,
    astype,
    cached_property,
    convert_like,
    get_dtype_name,
    get_library_and_device,
    get_namespace,
    get_working_dtype,
    supports_float64,
    to_numpy,
)
from anypca._blockwise.integers import choose_integer_offset
from anypca._blockwise.transform import (
    FusedProjection,
    allocate_result,
    can_use_projection_kernel,
    make_fused_projection,
)
from anypca._inputs import DenseSource
from anypca._inputs.frames.names import Names, get_names_or_defaults, make_component_names
from anypca._inputs.source import BlockMap, ProductMap, RowMap
from anypca._inputs.validation import get_result_dtype
from anypca._model.state import ModelState
from anypca._stats.moments import Standardization

T = TypeVar("T")

# While the features of a score have means within this many standard deviations of zero, centering
# the scores instead of the rows costs under two bits, and saves a pass.
MAX_MEAN_DEVIATIONS = 3.0
# Means that align with a component add up. At 75 deviations, scores were off by 2e-5.
MAX_PARTIAL_SUM_DEVIATIONS = 8.0
# Testing those two bounds takes as long as centering this many values, plus this many for each
# entry of the components.
MEAN_TEST_COST = 100_000
MEAN_TEST_COST_PER_ENTRY = 40
# Variances between the inverse of this and this keep every float32 transform in range.
MAX_FLOAT32_VARIANCE = 1e24


class AffineTransform:
    """`(block - shift) @ matrix + bias` in `dtype` on `template`'s device, over leading axes."""

    def __init__(
        self, shift: Array, matrix: Array, bias: Array, template: Array, dtype: FloatDtype
    ) -> None:
        """`shift` and `bias` may be None."""
        self._shift = None if shift is None else convert_like(shift, template, dtype)[..., None, :]
        self._matrix = convert_like(matrix, template, dtype)
        self._bias = None if bias is None else convert_like(bias, template, dtype)[..., None, :]
        self._dtype = dtype
        self._matmul = get_backend(template).ops.matmul

    def __call__(self, block: Array) -> Array:
        block = astype(block, self._dtype)
        result = self._matmul(block if self._shift is None else block - self._shift, self._matrix)
        if self._bias is not None:
            result += self._bias
        return result


class ModelMap(RowMap):
    """A function of rows that a model defines. It caches its operands for each device and dtype."""

    name: str  # of the `Model` method, for labels and errors
    has_scalar_result = False

    def __init__(self, state: ModelState) -> None:
        self.state = state
        self.is_differentiable = state.is_differentiable
        d = state.spectrum.components.shape[1]
        self.input_spec = d, "features"
        self.output_width = None if self.has_scalar_result else d
        self._cache: dict[object, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.state.colocate_arrays(np.empty(0)),)

    @cached_property
    def output_labels(self) -> Names | str:
        width = self.output_width
        return get_names_or_defaults(self.state.names, width) if width else self.name

    @staticmethod
    @abstractmethod
    def build_block_map(state: ModelState, template: Array, dtype: FloatDtype) -> BlockMap:
        """Return the function of a 2-D block on `template`'s device, which computes in `dtype`."""

    def create_block_map(self, X: Array, dtype: Any, template: Array) -> BlockMap:
        return self.get_block_map(template, self._select_dtype(X, dtype, template))

    def get_block_map(self, template: Array, dtype: FloatDtype) -> BlockMap:
        return self.get_or_build_for_device(self.build_block_map, template, dtype)

    def split_offset(self) -> tuple[Array, RowMap] | None:
        return self._offset_and_map

    def get_or_build_for_device(
        self,
        build: Callable[[ModelState, Array, FloatDtype], T],
        template: Array,
        dtype: FloatDtype,
    ) -> T:
        """Return `build(state, template, dtype)`, which runs once for each device and dtype."""
        key, runtime = (
            (build, get_library_and_device(template), dtype),
            get_backend(template).runtime,
        )
        # Operands that belong to an autograd graph or to a trace are invalid in the next call.
        is_cacheable = not (self.is_differentiable or runtime.is_traced(template))
        if is_cacheable and key in self._cache:
            result: T = self._cache[key]
            return result
        if is_cacheable and runtime.is_capturing_graph():
            raise RuntimeError(
                f"{self.name} cannot copy the model to the GPU during a CUDA graph capture. "
                "Call it once before the capture, on an input of the same shape and dtype."
            )
        state = self.state.colocate_arrays(template)
        with enter_compute_context(state.spectrum.components):
            result = build(state, template, dtype)
        if is_cacheable:
            if runtime.synchronize:  # so that any stream may read the operands
                runtime.synchronize(template)
            self._cache[key] = result
        return result

    def _select_dtype(self, X: Array, result_dtype: Any, template: Array) -> FloatDtype:
        is_float32 = get_working_dtype(X) == "float32" and get_dtype_name(result_dtype) != "float64"
        if (is_float32 and self._allows_float32) or not supports_float64(template):
            return "float32"
        return "float64"

    @cached_property
    def _allows_float32(self) -> bool:
        state = self.state
        return not state.is_highest_precision and is_in_float32_range(state.standardization)

    @cached_property
    def _offset_and_map(self) -> tuple[Array, RowMap] | None:
        if (offset := choose_integer_offset(self.state.standardization.mean)) is None:
            return None
        return offset, type(self)(self.state.subtract_offset(offset))


def is_in_float32_range(standardization: Standardization) -> bool:
    xp, variance = get_namespace(standardization.variance), standardization.variance
    if standardization.feature_weights is not None:
        largest = xp.max(standardization.standardized_variance, keepdims=True)
        variance = xp.concat([variance, largest])
    elif not standardization.is_scaled:
        variance = xp.max(variance)
    is_in_range = (variance > 1 / MAX_FLOAT32_VARIANCE) & (variance < MAX_FLOAT32_VARIANCE)
    is_mean_in_range = xp.max(abs(standardization.shift)) < MAX_FLOAT32_VARIANCE
    return bool(xp.all((is_in_range | (variance == 0)) & is_mean_in_range))


class ProjectionMap(ModelMap):
    name = "transform"

    def __init__(self, state: ModelState) -> None:
        super().__init__(state)
        self._whitening_map = None
        if state.whiten != "zca":
            self.output_width = state.spectrum.components.shape[0]
        elif _should_factor_zca_matrix(state):
            self._whitening_map = ProjectionMap(replace(state, whiten=True))

    @cached_property
    def output_labels(self) -> Names | str:
        if self.state.whiten == "zca":
            return get_names_or_defaults(self.state.names, self.input_spec[0])
        return make_component_names(self.output_width or 0)

    @staticmethod
    def build_block_map(state: ModelState, template: Array, dtype: FloatDtype) -> BlockMap:
        operands = compute_projection_operands(state, dtype, may_drop_bias=True)
        return AffineTransform(*operands, template, dtype)

    def create_block_map(self, X: Array, dtype: Any, template: Array) -> BlockMap:
        compute_dtype = self._select_dtype(X, dtype, template)
        if self._whitening_map:
            whiten = self._whitening_map.create_block_map(X, dtype, template)
            rotate = self.get_or_build_for_device(_build_zca_rotation, template, compute_dtype)
            return lambda block: rotate(whiten(block))
        build = self.build_block_map
        # Gradients reach the mean through the shift, however small that is.
        if self.state.whiten != "zca" and not self.is_differentiable:
            k, d = self.state.spectrum.components.shape
            if compute_dtype == "float32" and can_use_projection_kernel(X, template):
                build = build_fused_projection
            elif math.prod(X.shape) > MEAN_TEST_COST + MEAN_TEST_COST_PER_ENTRY * k * d:
                build = _build_projection_for_many_rows
        return self.get_or_build_for_device(build, template, compute_dtype)

    def create_product_map(self, template: Array) -> ProductMap | None:
        return self.get_or_build_for_device(_build_sparse_projection, template, "float64")


class InverseProjectionMap(ModelMap):
    name = "inverse_transform"

    def __init__(self, state: ModelState) -> None:
        super().__init__(state)
        if state.whiten != "zca":
            self.input_spec = state.spectrum.components.shape[0], "components"

    @staticmethod
    def build_block_map(state: ModelState, template: Array, dtype: FloatDtype) -> BlockMap:
        mean = state.standardization.mean
        if not _should_factor_zca_matrix(state):
            return AffineTransform(None, state.compute_decoder(), mean, template, dtype)
        rotate = AffineTransform(None, state.spectrum.components.T, None, template, dtype)
        decode = InverseProjectionMap.build_block_map(replace(state, whiten=True), template, dtype)
        return lambda block: decode(rotate(block))

    def split_offset(self) -> None:
        """Scores have no offset."""


def compute_projection_operands(
    state: ModelState,
    dtype: FloatDtype,
    *,
    may_drop_bias: bool = False,
    may_drop_shift: bool = False,
) -> tuple[Array, Array, Array]:
    """Return the `shift`, `matrix` and `bias` of an `AffineTransform` from rows to scores.

    Each option reads the state's values, and gives None for that operand if it is unnecessary.
    """
    standardization, encoder = state.standardization, state.compute_encoder()
    if may_drop_shift and _is_mean_near_zero(state, mean := standardization.mean, encoder):
        shift, mean_low = None, mean
    else:
        shift, mean_low = standardization.split_mean(dtype)
    if may_drop_bias:
        squared_rounding = float(np.finfo(dtype).eps) ** 2 * standardization.variance
        if get_namespace(encoder).all(mean_low**2 <= squared_rounding):  # the data's own rounding
            return shift, encoder, None
    return shift, encoder, _compute_bias(encoder, mean_low)


def _compute_bias(encoder: Array, mean: Array) -> Array:
    xp = get_namespace(encoder)
    return -xp.vecdot(xp.matrix_transpose(encoder), mean[..., None, :])


def _is_mean_near_zero(state: ModelState, mean: Array, encoder: Array) -> bool:
    """Return whether the mean's terms in each score, and their partial sums, are near its size."""
    xp, variances = get_namespace(encoder), state.spectrum.variances
    terms = mean[:, None] * encoder
    column_variance = xp.sum(state.standardization.variance[:, None] * encoder**2, axis=0)
    if not xp.all(xp.sum(terms**2, axis=0) < MAX_MEAN_DEVIATIONS**2 * column_variance):
        return False
    score_variance = astype(variances > 0, "float64") if state.whiten else variances
    bound = MAX_PARTIAL_SUM_DEVIATIONS**2 * xp.maximum(score_variance, column_variance)
    return bool(xp.all(xp.max(xp.cumulative_sum(terms, axis=0) ** 2, axis=0) < bound))


def _build_projection_for_many_rows(
    state: ModelState, template: Array, dtype: FloatDtype
) -> BlockMap:
    operands = compute_projection_operands(state, dtype, may_drop_bias=True, may_drop_shift=True)
    return AffineTransform(*operands, template, dtype)


def build_fused_projection(
    state: ModelState, template: Array, dtype: FloatDtype
) -> FusedProjection:
    return make_fused_projection(state.standardization, state.compute_encoder(), template)


def _build_sparse_projection(state: ModelState, template: Array, dtype: FloatDtype) -> ProductMap:
    if _should_factor_zca_matrix(state):
        whitening = _build_sparse_projection(replace(state, whiten=True), template, dtype)
        whiten, rotate = whitening.combine_products, _build_zca_rotation(state, template, dtype)
        return whitening._replace(combine_products=lambda products: rotate(whiten(products)))
    encoder = state.compute_encoder()
    shift, small_mean = state.standardization.split_large_mean()
    shift = None if shift is None else convert_like(shift, template)
    bias = convert_like(_compute_bias(encoder, small_mean), template)
    return ProductMap(shift, convert_like(encoder, template), None, lambda product: product + bias)


def _should_factor_zca_matrix(state: ModelState) -> bool:
    """Return whether two thin products cost less than ZCA's one square product."""
    k, d = state.spectrum.components.shape
    return bool(state.whiten == "zca" and 2 * k < d)


def _build_zca_rotation(state: ModelState, template: Array, dtype: FloatDtype) -> BlockMap:
    return AffineTransform(None, state.spectrum.components, None, template, dtype)


# Scores together with their variances, with which `reduce` checks a fit at no extra pass.


class QueuedScores(NamedTuple):
    scores: Array
    # Returns the unweighted variances along all of the state's components.
    wait_for_variances: Callable[[], np.ndarray]


def can_measure_score_variances(source: DenseSource, state: ModelState) -> bool:
    """Return whether `compute_scores_and_variances` gives the variances of this fit."""
    has_variance = bool(state.spectrum.variances.all())
    return source.has_no_weights_or_offset and has_variance and state.whiten != "zca"


def compute_scores_and_variances(
    source: DenseSource, state: ModelState, extra_components: Array
) -> tuple[Any, np.ndarray]:
    """Return the scores, and the variances along the state's components and the extra ones."""
    kept = state.spectrum
    eigenvalues = np.pad(kept.variances, (0, extra_components.shape[0]), "edge")
    components = np.concatenate([kept.components, to_numpy(extra_components)])
    extended = replace(kept, components=components, variances=eigenvalues)
    projection = ProjectionMap(replace(state, spectrum=extended))
    projection.output_width = len(kept.variances)  # the extra scores are measured but not stored
    scores, squares = source.transform_and_sum_squares(projection)
    return scores, _convert_square_sums_to_variances(squares, state, eigenvalues)


def queue_gpu_projection(X: Array, state: ModelState, k: int) -> QueuedScores | None:
    """Queue the first k scores on a GPU, if the projection kernel supports X.

    The caller must check that the variances are finite, and that `is_in_float32_range` holds.
    """
    is_float32 = state.working_dtype == "float32" and not state.is_highest_precision
    if not (is_float32 and state.whiten != "zca" and can_use_projection_kernel(X, X)):
        return None
    scores = allocate_result(X, X, (X.shape[0], k), get_result_dtype(X, None))
    squares = build_fused_projection(state, X, "float32").write(get_compute_view(X), scores)
    wait_for_sums = start_download(get_namespace(X).sum(squares, axis=0), state.spectrum.variances)

    @functools.cache
    def wait_for_variances() -> np.ndarray:
        sums, eigenvalues = wait_for_sums()
        return _convert_square_sums_to_variances(sums, state, eigenvalues)

    return QueuedScores(scores, wait_for_variances)


def _convert_square_sums_to_variances(
    squares: Array, state: ModelState, eigenvalues: np.ndarray
) -> np.ndarray:
    variances: np.ndarray = squares / state.divisor
    return variances * eigenvalues if state.whiten else variances
