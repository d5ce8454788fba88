"""The scatter matrix from float16 operands with float32 accumulation, and its rounding error.

On sm_90, kernels/fused_scatter.cu reads X once and stores no copy of it. Otherwise X is quantized
to slabs of rows, which cuBLAS multiplies over the upper block triangle.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from anypca._backends import get_backend
from anypca._backends.arrays import (
    Array,
    LazyBlocks,
    astype,
    convert_like,
    divide_or_zero,
    get_dtype_name,
    get_namespace,
    get_work_template,
    iter_slices,
    to_numpy,
)
from anypca._backends.base import BlockSchedule, RoundingErrorBound, ScatterMoments
from anypca._backends.blocks import start_progress, sum_blocks, track_progress
from anypca._backends.cuda import launcher, quantization
from anypca._backends.cuda.launcher import KernelModule, allocate_array, specify_module
from anypca._backends.cuda.quantization import (
    STRIP_ROWS,
    Quantizer,
    compute_slab_dither_gains,
    quantize_rows,
)
from anypca._backends.low_precision import MAX_ROUNDING_ERROR, correct_quantized_scatter
from anypca._backends.self_test import (
    FastPath,
    UnsupportedDeviceError,
    get_memory_layout,
    is_close_to_reference,
)

# Tensor cores round their running sum toward zero, so products are summed outside them after this
# many rows. On an H100, 4096 triples the error of image patches' variances, to 9e-5.
SLAB_ROWS = 2048
# The relative amount by which that lowers a column's variance: 9.1e-6 on an H100.
TRUNCATION_BIAS = 1e-5
# The relative standard deviation that float16 rounding gives the variance of one Gaussian row.
ROW_ROUNDING_STD = 7e-4

# Rows that are multiplied in place are not centered, so each column's shift must be within this
# multiple of its scale.
MAX_IN_PLACE_SHIFT = 1.0
# cuBLAS's fast kernels need rows of a multiple of this many 16-bit elements.
IN_PLACE_ALIGNMENT = 8
# Bytes of cuBLAS operands and products that are held at once.
CUBLAS_SCRATCH_BYTES = 512 << 20
# cuBLAS has no symmetric float16 product, so each panel is multiplied by itself and later columns.
MIN_PANEL_COLUMNS = 256
# With this many panels, 56% of the full product is computed. More would mainly add launches.
MAX_PANELS = 8

# These six are fixed by fused_scatter.cu.
WARPS, QUANTIZER_WARPS, STAGE_ROWS, PANEL_COLUMNS = 12, 3, 64, 128
TILE_ELEMENTS, COUNTER_INTEGERS = 128 * 256, 64
FUSED_SHARED_BYTES = 4 * (3 * 2 * STAGE_ROWS * PANEL_COLUMNS + 16)
# Rows that a quantizer converts between two signals. On an H100, 16 and 64 are 13% and 25% slower.
TASK_ROWS = 32
# The ring buffer holds this many times the rows that the quantizers convert at once. A larger one
# exceeds the L2 cache: on an H100, 3 and 6 are 7% and 18% slower.
RING_FACTOR = 2
# With fewer columns, most quantizers would convert only padding. With more, a second group of
# tiles does not fit 132 multiprocessors.
MIN_FUSED_COLUMNS, MAX_FUSED_COLUMNS = 129, 1792
# Slabs that one launch sums in float32, for each group.
MAX_SLABS_PER_LAUNCH = 128
# With fewer rows, storing a group's tiles would take longer than computing them.
MIN_GROUP_ROWS = 512


def compute_float16_scatter(
    data: Array, shift: Array, scale: Array, sqrt_weights: Array | None
) -> ScatterMoments:
    """Implement `Operations.compute_16bit_scatter`."""
    n, d = data.shape
    xp = get_namespace(shift)
    sqrt_weights = None if sqrt_weights is None else astype(sqrt_weights, "float32")
    quantizer = Quantizer(shift, scale, sqrt_weights)
    is_fused = _can_use_fused_kernel(data, quantizer)
    in_place = not is_fused and _can_multiply_without_copy(data, quantizer)
    if in_place:
        quantizer = Quantizer(xp.zeros_like(shift), xp.ones_like(scale), None)
    if is_fused:
        products, sums = FUSED_SCATTER(data, quantizer, SLAB_ROWS)
    else:
        products, sums = _compute_cublas_scatter(data, quantizer, SLAB_ROWS, in_place=in_place)

    def compute_a_priori_bound(mean: np.ndarray, mean_square: np.ndarray) -> RoundingErrorBound:
        variance = mean_square - mean**2
        bias, error_std = TRUNCATION_BIAS, ROW_ROUNDING_STD / n**0.5
        if in_place:  # the operands are exact, but uncentered products are larger
            bias *= float(np.max(divide_or_zero(mean_square, variance), initial=1))
            error_std = 0
        # Truncation depends on the terms' signs and sizes, so rescaling the diagonal does not undo
        # it in other entries. What remains is relative to the norm of the uncentered product.
        mean_bias = TRUNCATION_BIAS * float(divide_or_zero(mean**2, variance).sum())
        return RoundingErrorBound(
            bias, 100 * TRUNCATION_BIAS, np.full(d, error_std), TRUNCATION_BIAS, mean_bias
        )

    name = (FUSED_SCATTER if is_fused else SLAB_PRODUCT).name
    scatter = correct_quantized_scatter(
        name, products, n, sums / n, quantizer.scale, compute_a_priori_bound
    )
    return scatter._replace(mean=scatter.mean - shift) if in_place else scatter


def _can_use_fused_kernel(data: Array, quantizer: Quantizer) -> bool:
    return (
        not isinstance(data, LazyBlocks)
        and MIN_FUSED_COLUMNS <= data.shape[1] <= MAX_FUSED_COLUMNS
        and get_backend(data).ops.supports_kernels(data)
        and FUSED_SCATTER.is_verified(data, quantizer, SLAB_ROWS)
    )


def _can_multiply_without_copy(data: Array, quantizer: Quantizer) -> bool:
    """Return whether the rows are unweighted, aligned, 16-bit and near zero. It may synchronize."""
    if isinstance(data, LazyBlocks) or quantizer.sqrt_weights is not None:
        return False
    _, axis, line_alignment, start_alignment = get_memory_layout(data)
    is_aligned = axis == 1 and min(line_alignment, start_alignment) >= IN_PLACE_ALIGNMENT
    if not (is_aligned and get_backend(data).ops.can_multiply_slabs(data)):
        return False
    xp = get_namespace(data)
    return bool(xp.all(xp.abs(quantizer.shift) <= MAX_IN_PLACE_SHIFT * quantizer.scale))


def _compute_cublas_scatter(
    data: Array, quantizer: Quantizer, slab_rows: int, *, in_place: bool = False
) -> tuple[Array, Array]:
    """Return the float64 scatter matrix of the quantized rows, and their exact moments.

    With `in_place`, `data` is already 16-bit, and `quantizer` must be the identity.
    """
    n, d = data.shape
    template = get_work_template(data)
    slab_count = math.ceil(n / slab_rows)
    element_bytes = 6 if isinstance(data, LazyBlocks) else 2  # a lazy block is held too
    slab_bytes = d * (element_bytes * slab_rows + 4 * min(_choose_panel_width(d), d))
    block_count = math.ceil(slab_count / max(CUBLAS_SCRATCH_BYTES // slab_bytes, 1))
    block_rows = math.ceil(slab_count / block_count) * slab_rows
    gains = np.ones(slab_count) if in_place else compute_slab_dither_gains(slab_count).astype(float)
    slab_weights, gains = convert_like(np.stack([gains**-2, gains]), template, "float32")

    scatter = allocate_array(template, "float64", d, d, zeroed=True)
    moments = allocate_array(template, "float64", 2, d, zeroed=True)
    for rows in track_progress(iter_slices(0, n, block_rows), start_progress(n, "row")):
        block = data[rows, :]
        indices = slice(rows.start // slab_rows, math.ceil(rows.stop / slab_rows))
        slabs, block_moments = quantize_rows(
            block, quantizer.select_rows(rows), gains[indices], slab_rows, not in_place
        )
        moments += block_moments
        for part in _view_as_slabs(block, slab_rows) if in_place else [slabs]:
            scatter += SLAB_PRODUCT(part, slab_weights[indices][: part.shape[0]])
        del slabs, part  # so that the next block reuses their memory
    return scatter, moments


def _view_as_slabs(block: Array, slab_rows: int) -> list[Array]:
    """Return a view of the complete slabs, and a zero-padded copy of the remaining rows."""
    n, d = block.shape
    stop = n - n % slab_rows
    parts = [get_namespace(block).reshape(block[:stop, :], (-1, slab_rows, d))] if stop else []
    if stop < n:
        last_slab = allocate_array(block, get_dtype_name(block.dtype), 1, slab_rows, d, zeroed=True)
        last_slab[0, : n - stop, :] = block[stop:, :]
        parts.append(last_slab)
    return parts


def _choose_panel_width(column_count: int) -> int:
    return MIN_PANEL_COLUMNS * math.ceil(column_count / (MIN_PANEL_COLUMNS * MAX_PANELS))


def _multiply_slabs_on_tensor_cores(slabs: Array, weights: Array) -> Array:
    """Return the sum of weight * slab.T @ slab, computed from its upper block triangle."""
    xp, ops = get_namespace(slabs), get_backend(slabs).ops
    assert ops.multiply_slabs is not None
    slab_count, _, d = slabs.shape
    scatter = allocate_array(slabs, "float32", d, d)
    for panel in iter_slices(0, d, _choose_panel_width(d)):
        products = ops.multiply_slabs(slabs[..., panel], slabs[..., panel.start :])
        # The slabs' products are summed outside the tensor cores, which truncate their sums.
        total = ops.matmul(weights[None, :], xp.reshape(products, (slab_count, -1)))
        total = xp.reshape(total, tuple(products.shape[1:]))
        del products  # so that the next panel reuses their memory
        scatter[panel, panel.start :] = total
        if panel.stop < d:
            scatter[panel.stop :, panel] = total[:, panel.stop - panel.start :].T
    return scatter


def _multiply_slabs_in_float32(slabs: Array, weights: Array) -> Array:
    matmul = get_backend(slabs).ops.matmul
    scatter = allocate_array(slabs, "float32", slabs.shape[2], slabs.shape[2], zeroed=True)
    for index in range(slabs.shape[0]):  # one at a time, since each product is d x d
        slab = astype(slabs[index, ...], "float32")
        scatter += matmul(slab.T, slab) * weights[index]
    return scatter


def _make_slab_test_arguments(slabs: Array, weights: Array) -> tuple[Any, ...]:
    # Small integers, whose sums no GPU rounds, in three slabs and two unequal panels.
    shape = 3, STRIP_ROWS, MIN_PANEL_COLUMNS + 40
    values = convert_like(np.random.default_rng(0).integers(-9, 10, shape, np.int8), slabs, "int8")
    test_slabs = get_namespace(slabs).astype(values, slabs.dtype)
    return test_slabs, convert_like(np.exp2([0, -1, 1]), slabs, "float32")


def specify_fused_module(input_macros: dict[str, object]) -> KernelModule:
    return specify_module("fused_scatter.cu", **input_macros, TASK_ROWS=TASK_ROWS)


def _launch_fused_scatter(data: Array, quantizer: Quantizer, slab_rows: int) -> tuple[Array, Array]:
    """Return the same as `_compute_cublas_scatter`."""
    device = launcher.require_supported_gpu(data)
    if device.compute_capability != 90:
        raise UnsupportedDeviceError("it needs an sm_90 GPU")
    n, d = data.shape
    panel_count = 2 * math.ceil(d / (2 * PANEL_COLUMNS))
    tile_count = panel_count // 2 * (panel_count // 2 + 1)
    if tile_count > device.multiprocessor_count:  # as on a partitioned GPU
        return _compute_cublas_scatter(data, quantizer, slab_rows)
    group_count = min(device.multiprocessor_count // tile_count, math.ceil(n / MIN_GROUP_ROWS))
    product_blocks = group_count * tile_count
    block_count = min(device.multiprocessor_count, 2 * product_blocks)
    quantizer_count = QUANTIZER_WARPS * product_blocks + WARPS * (block_count - product_blocks)
    quantizers_per_panel = quantizer_count // panel_count
    # Even a small input, such as that of the self-test, reuses each slot.
    ring_rows = min(RING_FACTOR * quantizers_per_panel * TASK_ROWS, n // 3)
    slot_count = max(ring_rows // STAGE_ROWS, 2 * group_count)

    module = specify_fused_module(launcher.get_input_macros(data))
    allocate = partial(allocate_array, data)
    padded_width = panel_count * PANEL_COLUMNS
    ring = allocate("float16", slot_count, STAGE_ROWS, padded_width)
    gains = convert_like(
        compute_slab_dither_gains(MAX_SLABS_PER_LAUNCH * group_count), data, "float32"
    )

    def accumulate_rows(rows: slice) -> list[Array]:
        counters = allocate("int32", slot_count + 1, COUNTER_INTEGERS, zeroed=True)
        timeout_count = counters[-1, :]
        products = allocate("float32", product_blocks, TILE_ELEMENTS, zeroed=True)
        moments = allocate("float64", quantizers_per_panel, 2, padded_width)
        scatter = allocate("float64", d, d)
        arguments = (
            *launcher.get_matrix_arguments(data[rows, :]),
            *(*quantizer.select_rows(rows), gains, slab_rows // STAGE_ROWS),
            *(panel_count, group_count, quantizers_per_panel, ring, slot_count),
            *(counters, launcher.MAX_POLLS, timeout_count, products, moments),
        )
        grid = launcher.Grid(block_count, 32 * WARPS, FUSED_SHARED_BYTES, is_cooperative=True)
        launcher.launch_kernel(module, "accumulate_scatter", grid, arguments)
        arguments = products, group_count, tile_count, timeout_count, d, scatter
        grid = launcher.Grid(tile_count * TILE_ELEMENTS // (4 * 256), 256)
        launcher.launch_kernel(module, "assemble_scatter", grid, arguments)
        return [scatter, get_namespace(data).sum(moments, axis=0)[:, :d]]

    launch_rows = MAX_SLABS_PER_LAUNCH * group_count * slab_rows
    schedule = BlockSchedule(n, launch_rows, flops=n * d * d, scratch_bytes=0)
    scatter, moments = sum_blocks(get_backend(data), accumulate_rows, schedule)
    return scatter, moments


def _make_fused_test_arguments(data: Array, quantizer: Quantizer, *_: int) -> tuple[Any, ...]:
    return *quantization.make_test_input(data, quantizer, size_factor=3), STRIP_ROWS


def _is_fused_output_close(actual: Array, expected: Array) -> bool:
    if expected.shape[0] != expected.shape[1]:  # the moments, which were partly summed in float32
        return is_close_to_reference(astype(actual, "float32"), astype(expected, "float32"))
    # The two implementations assign different gains to a row, so they round it differently.
    actual, expected = to_numpy(actual), to_numpy(expected)
    norms = np.sqrt(expected.diagonal())
    return bool(np.all(np.abs(actual - expected) <= MAX_ROUNDING_ERROR * np.outer(norms, norms)))


SLAB_PRODUCT = FastPath(
    "the float16 product",
    _multiply_slabs_on_tensor_cores,
    _multiply_slabs_in_float32,
    lambda slabs, weights: slabs.dtype,
    _make_slab_test_arguments,
)
FUSED_SCATTER = FastPath(
    "the fused scatter kernel",
    _launch_fused_scatter,
    _compute_cublas_scatter,
    quantization.get_quantization_variant,
    _make_fused_test_arguments,
    is_close=_is_fused_output_close,
)
