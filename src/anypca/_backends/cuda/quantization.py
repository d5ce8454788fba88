"""Quantization of shifted, weighted rows to float16 slabs, with their exact column moments."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from anypca._backends import get_backend
from anypca._backends.arrays import (
    Array,
    FloatDtype,
    astype,
    convert_like,
    get_dtype_name,
    get_namespace,
)
from anypca._backends.base import estimate_shift
from anypca._backends.cuda import launcher
from anypca._backends.cuda.launcher import Grid, KernelModule, allocate_array, specify_module
from anypca._backends.self_test import FastPath, make_test_matrix

SHIFT_WARPS = 4
QUANTIZATION_THREADS = 256
# Rows whose moments one thread sums in float32. A slab has a multiple of this many.
STRIP_ROWS = 128
# Rows of a multiple of 128 bytes start on cache lines, where cuBLAS reads them fastest.
SLAB_ALIGNMENT = 64
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class Quantizer(NamedTuple):
    """With y = (x - shift) * sqrt_weight, the quantized value is y / scale * its slab's gain."""

    shift: Array  # float64, and exact in float32
    scale: Array  # float64 powers of two
    sqrt_weights: Array | None  # float32, one for each row

    def select_rows(self, rows: slice) -> "Quantizer":
        if self.sqrt_weights is None:
            return self
        return self._replace(sqrt_weights=self.sqrt_weights[rows])


def estimate_shift_on_gpu(
    sample: Array, weights: Array | None, dtype: FloatDtype
) -> tuple[Array, Array]:
    """Implement `Operations.estimate_shift` in one launch, since the GPU is idle until it ends."""
    is_supported = get_dtype_name(sample.dtype) in launcher.C_TYPES and dtype == "float32"
    if weights is None and is_supported and get_backend(sample).ops.supports_kernels(sample):
        result: tuple[Array, Array] = SHIFT_ESTIMATION(sample)
        return result
    return estimate_shift(sample, weights, dtype)


def _launch_shift_kernel(sample: Array) -> tuple[Array, Array]:
    launcher.require_supported_gpu(sample)
    column_count = sample.shape[1]
    shift, scale = (allocate_array(sample, "float64", column_count) for _ in range(2))
    module = specify_module("shift.cu", Input=launcher.get_c_type(sample))
    grid = Grid(math.ceil(column_count / SHIFT_WARPS), 32 * SHIFT_WARPS)
    arguments = *launcher.get_matrix_arguments(sample), shift, scale
    launcher.launch_kernel(module, "estimate_shift", grid, arguments)
    return shift, scale


def compute_slab_dither_gains(slab_count: int) -> np.ndarray:
    """Return a different float32 gain in [1, 2) for each slab.

    Data with few distinct values, such as pixels or counts, would otherwise be rounded the same
    way in every row. With different gains, those errors cancel.
    """
    return np.asarray(np.exp2(np.arange(slab_count) * GOLDEN_RATIO % 1), np.float32)


def quantize_rows(
    block: Array, quantizer: Quantizer, gains: Array, slab_rows: int, with_slabs: bool
) -> tuple[Array, Array]:
    """Return (slabs, slab_rows, d) float16 slabs, and the (2, d) sums of y * sqrt_weight and y * y.

    The last slab is padded with zeros. Without `with_slabs`, the first axis has length 0.
    """
    has_kernels = get_backend(block).ops.supports_kernels(block)
    quantize = QUANTIZATION if has_kernels else _quantize_with_array_api
    return quantize(block, quantizer, gains, slab_rows, with_slabs)


def specify_quantization_module(input_macros: dict[str, object]) -> KernelModule:
    macros = {"THREADS": QUANTIZATION_THREADS, "STRIP_ROWS": STRIP_ROWS}
    return specify_module("quantize.cu", **input_macros, **macros)


def _launch_quantization_kernel(
    block: Array, quantizer: Quantizer, gains: Array, slab_rows: int, with_slabs: bool
) -> tuple[Array, Array]:
    launcher.require_supported_gpu(block)
    xp, d, slab_count = get_namespace(block), block.shape[1], gains.shape[0]
    width = d + -d % SLAB_ALIGNMENT
    strip_count = slab_count * slab_rows // STRIP_ROWS
    slabs = allocate_array(block, "float16", slab_count * with_slabs, slab_rows, width)
    moments = allocate_array(block, "float32", slab_count, slab_rows // STRIP_ROWS, 2, width)
    module = specify_quantization_module(launcher.get_input_macros(block))
    grid = Grid(math.ceil(strip_count * width / 4 / QUANTIZATION_THREADS), QUANTIZATION_THREADS)
    inputs = *launcher.get_matrix_arguments(block), *quantizer, gains, slab_rows, strip_count, width
    outputs = slabs if with_slabs else None, moments
    launcher.launch_kernel(module, "quantize", grid, (*inputs, *outputs))
    return slabs[..., :d], xp.sum(astype(xp.sum(moments, axis=1), "float64"), axis=0)[:, :d]


def _quantize_with_array_api(
    block: Array, quantizer: Quantizer, gains: Array, slab_rows: int, with_slabs: bool
) -> tuple[Array, Array]:
    xp, (n, d), slab_count = get_namespace(block), block.shape, gains.shape[0]
    rows = allocate_array(block, "float32", slab_count * slab_rows, d, zeroed=True)
    rows[:n, :] = block
    rows[:n, :] -= astype(quantizer.shift, "float32")

    def sum_columns(terms: Array) -> Array:
        strips = xp.sum(xp.reshape(terms, (-1, STRIP_ROWS, d)), axis=1)
        return xp.sum(astype(strips, "float64"), axis=0)

    weighted = rows
    if quantizer.sqrt_weights is not None:
        sqrt_weights = quantizer.sqrt_weights[:, None]
        rows[:n, :] = xp.where(sqrt_weights != 0, rows[:n, :] * sqrt_weights, 0)
        weighted = xp.asarray(rows, copy=True)
        weighted[:n, :] *= sqrt_weights
    moments = xp.stack([sum_columns(weighted), sum_columns(rows * rows)])
    slabs = xp.reshape(rows, (slab_count, slab_rows, d))
    slabs *= astype(1 / quantizer.scale, "float32") * gains[:, None, None]
    return astype(slabs[: slab_count * with_slabs, ...], "float16"), moments


def get_quantization_variant(block: Array, quantizer: Quantizer, *_: Any) -> Hashable:
    return *launcher.get_input_macros(block).values(), quantizer.sqrt_weights is None


def make_test_input(
    block: Array, quantizer: Quantizer, size_factor: int
) -> tuple[Array, Quantizer]:
    """Return a small block and quantizer of the same variant, for a self-test."""
    block = make_test_matrix(block, size_factor)
    rows, columns = map(np.arange, block.shape)
    shift = convert_like(columns % 5 + 20, block)
    scale = convert_like(2.0 ** (3 - columns % 3), block)
    is_weighted = quantizer.sqrt_weights is not None
    sqrt_weights = convert_like((rows + 1) % 3, block, "float32") if is_weighted else None
    return block, Quantizer(shift, scale, sqrt_weights)


def _make_test_arguments(block: Array, quantizer: Quantizer, *_: Any) -> tuple[Any, ...]:
    gains = convert_like(compute_slab_dither_gains(3), block, "float32")
    return *make_test_input(block, quantizer, size_factor=1), gains, STRIP_ROWS, True


SHIFT_ESTIMATION = FastPath(
    "the shift kernel",
    _launch_shift_kernel,
    lambda sample: estimate_shift(sample, None, "float32"),
    lambda sample: sample.dtype,
    lambda sample: (make_test_matrix(sample),),
)
QUANTIZATION = FastPath(
    "the quantization kernel",
    _launch_quantization_kernel,
    _quantize_with_array_api,
    get_quantization_variant,
    _make_test_arguments,
    # The moments are compared in float32, in which they were partly summed.
    list_outputs=lambda result, *_: (result[0], astype(result[1], "float32")),
)
