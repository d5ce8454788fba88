"""The five steps of `_pca.py`, for a block of problems at a time, in float64."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from anypca._accuracy import EIGENSOLVER_ERROR, get_tolerances
from anypca._backends.arrays import (
    Array,
    astype,
    convert_like,
    divide_or_zero,
    get_array_device,
    get_namespace,
    to_numpy,
)
from anypca._backends.blocks import READ_FLOPS
from anypca._backends.cpu.eigh import load_batched_lapack
from anypca._batched.blocks import MatrixStack, ResultAssembler, concatenate_padded, to_row_major
from anypca._batched.eigh import compute_stack_spectrum
from anypca._blockwise.integers import subtract_without_rounding
from anypca._blockwise.reader import MACHINE_EPSILON
from anypca._inputs import InputOptions, to_source
from anypca._model.gradients import attach_gradients
from anypca._model.state import FitResult, ModelState
from anypca._options import Options, Target
from anypca._pca import compute_pca
from anypca._stats.moments import (
    NO_ROUNDING_ERROR,
    UNDERFLOW_THRESHOLD,
    VARIANCE_OVERFLOW_MESSAGE,
    MomentStatistics,
    SampleCounts,
    compute_rounding_tolerance,
    compute_variance_divisor,
    compute_weight_statistics,
    find_possibly_constant,
    find_underflow,
    get_diagonal,
    require_no_underflow,
)
from anypca._stats.spectrum import truncate_spectrum

# Multiply-adds that take as long as `eigh` does for each entry of a matrix, at sizes 3 to 128.
EIGH_FLOPS_PER_ENTRY = 4000


def fit_stack(
    stack: MatrixStack, weights: Array | None, options: Options, *, with_scores: bool = False
) -> FitResult:
    """Fit every problem, with `(count, n)` weights. Scores are returned if they cost no pass."""
    n, d, size = stack.n, stack.d, min(stack.n, stack.d)
    if 8 * n * d > stack.backend.tuning.block_bytes:
        states = [_fit_large_problem(stack, weights, options, i) for i in range(stack.count)]
        return FitResult(_concatenate_states(states, weights))
    load_batched_lapack(stack.template, size, options.target.n_components)
    assembler = ResultAssembler(stack) if with_scores else None
    flops = n * d * (size // 2 + 2 * READ_FLOPS) + EIGH_FLOPS_PER_ENTRY * size * size
    results = stack.map_blocks(
        partial(_fit_block, stack, weights, options, assembler), n * d, flops
    )
    state = _concatenate_states([result.state for result in results], weights)
    if assembler is None:
        return FitResult(state)
    return FitResult(state, assembler.join_blocks([result.scores for result in results]))


def _fit_block(
    stack: MatrixStack,
    weights: Array | None,
    options: Options,
    assembler: ResultAssembler | None,
    problems: slice,
) -> FitResult:
    block, xp, target = stack.read_block(problems), get_namespace(stack.template), options.target
    weights = None if weights is None else weights[problems, :]
    tolerances = get_tolerances(stack.source.working_dtype, streamed=False)

    # 1. Each column's mean and variance, and the covariance unless the Gram matrix is smaller.
    shift, remainder, centered = _center_block(stack, block, weights, options.center)
    data, divisor = _scale_rows_by_sqrt_weights(centered, weights)
    variance, covariance = _compute_second_moments(data)
    variation = xp.ones_like(variance)
    # No float32 value's square underflows float64.
    is_float64 = stack.source.working_dtype == "float64"
    if options.scale or (is_float64 and xp.min(variance) < UNDERFLOW_THRESHOLD["float64"]):
        epsilon = MACHINE_EPSILON[stack.source.working_dtype]
        tolerance = compute_rounding_tolerance(shift + remainder, epsilon)
        if find_possibly_constant(variance, tolerance, "float64", options.scale) is not None:
            variation = _compute_max_deviation(centered, weights, divisor) - tolerance
            _require_no_stack_underflow(stack, problems, variation, variance, options.scale)
    counts = SampleCounts(stack.n, stack.n, float(stack.n), 1.0)
    moments = MomentStatistics(
        counts, shift, remainder, variance, variation, covariance, NO_ROUNDING_ERROR
    )

    # 2. Center and scale.
    standardization, covariance = moments.standardize_unchecked(
        center=options.center, scale=bool(options.scale), weights=None
    )
    _require_finite_variance(stack, problems, block, weights, standardization.variance)
    if (multiplier := standardization.multiplier) is not None:
        data = data * multiplier[:, None, :]

    # 3 and 4. The eigenpairs, and each problem's k.
    feature_variances = standardization.standardized_variance
    total_variance = xp.sum(feature_variances, axis=1)
    spectrum = compute_stack_spectrum(data, covariance, total_variance, target, tolerances)
    spectrum = truncate_spectrum(
        spectrum, spectrum.counts, feature_variances, target, tolerances, EIGENSOLVER_ERROR
    )

    # 5. The models, and the scores of the rows that are already centered.
    solvers = np.full(block.shape[0], "gram" if covariance is None else "covariance")
    state = ModelState.from_source(
        stack.source, counts, standardization, spectrum, options, solvers
    )
    state = replace(state, divisor=divisor)
    if assembler is None:
        return FitResult(state)
    scores = centered @ to_row_major(state.compute_encoder())
    return FitResult(state, assembler.cast_block_and_check_overflow(block, scores))


def _center_block(
    stack: MatrixStack, block: Array, weights: Array | None, center: bool
) -> tuple[Array, Array, Array]:
    """Return each problem's mean as a shift and a remainder, and its rows minus both."""
    xp = get_namespace(block)
    zeros = xp.zeros_like(block[:, 0, :], dtype=xp.float64)
    if not center:
        return zeros, zeros, astype(block, "float64")
    if weights is None and stack.source.working_dtype == "float32":  # float64 has digits to spare
        rows = astype(block, "float64")
        mean = _sum_rows(rows) / stack.n
        rows -= mean[:, None, :]
        return mean, zeros, rows

    # Subtracting one of the rows first removes any offset, and leaves a constant column zero.
    if weights is None:
        shift = xp.astype(block[:, 0, :], xp.float64, copy=True)
        rows = subtract_without_rounding(block, shift[:, None, :])
        remainder = _sum_rows(rows) / stack.n
    else:
        weight_sum = xp.sum(weights, axis=1, keepdims=True)
        heaviest_row = xp.take_along_axis(block, xp.argmax(weights, axis=1)[:, None, None], axis=1)
        shift = xp.where(weight_sum > 0, astype(heaviest_row[:, 0, :], "float64"), 0.0)
        rows = subtract_without_rounding(block, shift[:, None, :])
        fractions = divide_or_zero(weights, weight_sum)[:, None, :]
        remainder = (fractions @ _mask_zero_weight_rows(rows, weights))[:, 0, :]
    rows -= remainder[:, None, :]
    return shift, remainder, rows


def _scale_rows_by_sqrt_weights(centered: Array, weights: Array | None) -> tuple[Array, Array]:
    """Return unweighted rows with the covariance of the weighted ones, and the weights' divisor."""
    xp, n = get_namespace(centered), centered.shape[1]
    if weights is None:
        return centered, xp.zeros_like(centered[:, 0, 0]) + (n - 1)
    divisor = compute_variance_divisor(weights)
    rows = _mask_zero_weight_rows(centered, weights)
    rows *= xp.sqrt(divide_or_zero(weights, divisor[:, None]) * (n - 1))[..., None]
    return rows, divisor


def _compute_second_moments(rows: Array) -> tuple[Array, Array | None]:
    """Return each column's mean square, and if n >= d the mean product of each pair."""
    _, n, d = rows.shape
    if n < d:
        return _sum_rows(rows * rows) / n, None
    products = get_namespace(rows).matrix_transpose(rows) @ rows
    products /= n
    return get_diagonal(products), products


def _compute_max_deviation(centered: Array, weights: Array | None, divisor: Array) -> Array:
    xp = get_namespace(centered)
    rows = centered if weights is None else _mask_zero_weight_rows(centered, weights)
    return xp.where(divisor[:, None] > 0, xp.max(abs(rows), axis=1), 0.0)


def _sum_rows(block: Array) -> Array:
    """Sum by a product with ones, which in NumPy is several times as fast as `sum`."""
    xp = get_namespace(block)
    ones = xp.ones((1, block.shape[1]), dtype=block.dtype, device=get_array_device(block))
    return (ones @ block)[:, 0, :]


def _mask_zero_weight_rows(block: Array, weights: Array) -> Array:
    """Return a copy with zeros in the rows of weight 0, which may hold anything."""
    return get_namespace(block).where(weights[..., None] > 0, block, 0.0)


def _require_no_stack_underflow(
    stack: MatrixStack, problems: slice, variation: Array, variance: Array, scale: bool
) -> None:
    xp = get_namespace(variance)
    has_underflow = xp.any((variation > 0) & find_underflow(variance, "float64", scale), axis=1)
    if not xp.any(has_underflow):
        return
    i = int(to_numpy(has_underflow).argmax())
    try:
        require_no_underflow(to_numpy(variation[i, :]), to_numpy(variance[i, :]), "float64", scale)
    except ValueError as error:
        raise ValueError(f"In X[{stack.format_index(problems.start + i)}]: {error}") from None


def _require_finite_variance(
    stack: MatrixStack, problems: slice, block: Array, weights: Array | None, variance: Array
) -> None:
    xp = get_namespace(variance)
    if xp.all(is_finite := xp.isfinite(xp.sum(variance, axis=1))):
        return
    i = int(to_numpy(is_finite).argmin())
    matrix, index = to_numpy(block[i, ...]), stack.format_index(problems.start + i)
    is_invalid = ~np.isfinite(matrix)
    if weights is not None:
        is_invalid &= to_numpy(weights[i, :])[:, None] > 0
    if not is_invalid.any():
        raise ValueError(f"In X[{index}]: {VARIANCE_OVERFLOW_MESSAGE}")
    row, column = np.argwhere(is_invalid)[0]
    value = "NaN" if np.isnan(matrix[row, column]) else f"infinity ({matrix[row, column]})"
    raise ValueError(
        f"X[{index}] has {value} at row {row}, column {column}. PCA needs finite values: fill in "
        "such entries, or give their rows a weight of 0."
    )


def _fit_large_problem(
    stack: MatrixStack, weights: Array | None, options: Options, index: int
) -> ModelState:
    """Fit a problem that exceeds a block as `fit` would. Returns the state of a stack of one."""
    row_weights = None if weights is None else weights[index, :]
    if row_weights is not None and not SampleCounts.from_weights(row_weights).has_positive_dof:
        # `compute_pca` would raise, but in a stack such a problem has variances of zero.
        return _fit_block(stack, weights, options, None, slice(index, index + 1)).state
    try:
        source = to_source(stack.read_matrix(index), InputOptions(weights=row_weights))
        state = compute_pca(source, options).state
    except ValueError as error:
        raise ValueError(f"In X[{stack.format_index(index)}]: {error}") from None
    spectrum = replace(state.spectrum, counts=np.int64(len(state.spectrum.variances)))
    state = replace(state, spectrum=spectrum, solver=np.array([state.solver]), weighted_size=None)
    arrays = [None if value is None else np.asarray(value)[None] for value in state.list_arrays()]
    return state.replace_arrays(arrays).to_device(stack.template)


def _concatenate_states(states: Sequence[ModelState], weights: Array | None) -> ModelState:
    fields = zip(*(state.list_arrays() for state in states), strict=True)
    arrays = [None if blocks[0] is None else concatenate_padded(blocks) for blocks in fields]
    solvers = concatenate_padded([state.solver for state in states])
    state = replace(states[0].replace_arrays(arrays), solver=solvers)
    if weights is None:
        return state
    weight_sums = get_namespace(weights).stack(compute_weight_statistics(weights), axis=1)
    return replace(state, weight_sums=to_numpy(weight_sums))


def fit_stack_with_gradients(
    stack: MatrixStack, weights: Array | None, tracked_weights: Array | None, options: Options
) -> ModelState:
    """`tracked_weights` is `weights` as the caller passed them, with any gradients."""
    # A kept component rotates toward every other one, so its derivative needs them all.
    full_options = replace(options, target=Target(min(stack.n, stack.d), None))
    full_state = fit_stack(stack, weights, full_options).state
    spectrum, target, tolerances = full_state.spectrum, options.target, full_state.tolerances
    counts = target.count_components_batched(
        spectrum.variances, spectrum.total_variance, tolerances
    )
    spectrum = replace(spectrum, components=spectrum.components[:, : target.n_components, :])
    feature_variances = full_state.standardization.standardized_variance
    spectrum = truncate_spectrum(
        spectrum, counts, feature_variances, target, tolerances, EIGENSOLVER_ERROR
    )
    rows = stack.source.array.reshape(stack.count, stack.n, stack.d)
    if tracked_weights is not None:
        tracked_weights = convert_like(tracked_weights, rows).reshape(stack.count, stack.n)
    state = replace(full_state, spectrum=spectrum)
    return attach_gradients(state, full_state, rows, tracked_weights, options.center)
