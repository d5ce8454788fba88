"""The scatter matrix from int16 operands, which x86 multiplies twice as fast as float32.

The rows are y = (x - shift) / scale * sqrt_weights. Each column of each slab is quantized with the
smallest step at which neither a value nor a sum can overflow. The products are therefore exact, and
rounding the operands is the only error.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from anypca._backends import cpu
from anypca._backends.arrays import Array, LazyBlocks, get_kernel_block, iter_slices
from anypca._backends.base import BlockSchedule, RoundingErrorBound, ScatterMoments
from anypca._backends.blocks import READ_FLOPS, run_blocks, schedule_square_product
from anypca._backends.cpu import kernels, threads
from anypca._backends.cpu.kernels import InstructionSet, allocate_cache_aligned_array, round_up
from anypca._backends.low_precision import correct_quantized_scatter
from anypca._backends.self_test import FastPath

if TYPE_CHECKING:
    from anypca._backends.cpu.codegen import CodeGenerator, Float32Ptr, Float64Ptr, Int32Ptr, Value

# Rows that share a quantization step. Fewer are rounded more finely, but accumulated more often.
INT16_SLAB_ROWS = 512
# Rounding changes a value by under 1, and so a column's norm by under sqrt(512) = 23. Norms then
# stay under sqrt(2**31) = 46,341, and by Cauchy-Schwarz no sum of products overflows 32 bits.
MAX_QUANTIZED_NORM = 46_300.0
MAX_QUANTIZED_VALUE = 32_765.0
# Exceeds what a slab's sum of squares can lose to underflow, and keeps a zero column's gain finite.
MIN_SUM_OF_SQUARES = 1e-30
# Adding this rounds a float32 to an integer, which is then in its low bits.
ROUNDING_OFFSET = 1.5 * 2.0**23
# Rows that are read together. A slab is zero-padded to a multiple of this, which must cover the
# pairs of rows in one unrolled iteration of a tile.
ROW_UNROLL_FACTOR = 4
# Each row's dither starts at one of this many offsets into a table, chosen by Fibonacci hashing.
DITHER_OFFSET_COUNT = 4096
FIBONACCI_HASH_MULTIPLIER = 0x9E3779B1
# Rounding noise adds up to 1e-7 to a column's mean square, which is at most twice its variance.
# Shifting in float32 can change a variance by another 1e-7.
INT16_ROUNDING = RoundingErrorBound(bias=3e-7, min_tail_variance=1e-5)
# The root mean square error of stochastic rounding, in quantization steps.
STOCHASTIC_ROUNDING_STD = 1 / math.sqrt(6)
# In one slab, an entry's error has a standard deviation of up to 2e-5 of its columns' norms.
# Dropping one row of the self-test's input changes entries by 1e-3.
INT16_SELF_TEST_RTOL = 1.5e-4
# Rows are converted or transposed in chunks of this size, which are still in cache afterwards.
CONVERSION_CHUNK_BYTES = 1 << 20


def compute_int16_scatter(
    data: Array, shift: np.ndarray, scale: np.ndarray, sqrt_weights: Array | None
) -> ScatterMoments | None:
    """Return the moments of `data - shift`, or None if too few workers would fit in memory."""
    n, d = data.shape

    def accumulate_blocks(slices: Iterator[slice]) -> _Int16Accumulator:
        accumulator = _Int16Accumulator(shift, scale)
        for rows in slices:
            block_weights = None if sqrt_weights is None else sqrt_weights[rows]
            accumulator.add_block(get_kernel_block(data, rows), block_weights, rows.start)
        return accumulator

    backend = threads.select_thread_safe_backend(cpu.CPU_BACKEND, data)
    block_rows = schedule_square_product(backend, n, d, "float32").block_rows
    block_rows = round_up(block_rows, INT16_SLAB_ROWS)
    # A worker holds its products and a slab, and also a block if that has to be read.
    block_bytes = 4 * d * block_rows if isinstance(data, LazyBlocks) else 0
    scratch_bytes = 8 * d * d + 6 * d * INT16_SLAB_ROWS + block_bytes
    schedule = BlockSchedule(n, block_rows, n * d * (d // 4 + READ_FLOPS), scratch_bytes)
    if not threads.can_saturate_cores(backend, schedule):
        return None
    total, *others = run_blocks(backend, accumulate_blocks, schedule)
    while others:
        total.merge(others.pop(0))
    products, (sums, squares, max_steps) = total.symmetrize_and_get_sums()

    # A variance's error is twice the sum of each rounding error times its row's score. The
    # largest step of any slab bounds it, however the scores are distributed among the slabs.
    centered_squares = squares - sums * sums / n
    norms = np.sqrt(np.where(centered_squares > 0, centered_squares, np.inf))
    bound = INT16_ROUNDING._replace(error_std=2 * STOCHASTIC_ROUNDING_STD * max_steps / norms)
    moments = np.stack([sums * scale / n, squares * scale**2 / n])
    return correct_quantized_scatter(
        INT16_SCATTER.name, products[:d, :d], n, moments, scale, lambda *_: bound, products[d] / n
    )


class _Int16Accumulator:
    """One worker's sums of products of y, with `sqrt_weights` as an additional column."""

    def __init__(self, shift: np.ndarray, scale: np.ndarray) -> None:
        isa = kernels.require_instruction_set()
        self._kernel = kernels.get_or_compile_kernel(emit_int16_scatter_kernel, isa)
        self._d = d = len(shift)
        width = round_up(d + isa.tile_rows, isa.tile_columns)  # a tile may start at column d
        padded_shift, factor = allocate_cache_aligned_array(2, width)
        # The kernel reads zeros past column d - 1, so a shift of -1 makes a column of ones.
        padded_shift[: d + 1] = np.append(shift, -1)
        factor[: d + 1] = np.append(1 / scale, 1)
        self._column_arguments = width, padded_shift, factor
        dither = np.random.default_rng(0).random(width + DITHER_OFFSET_COUNT, np.float32) - 0.5
        panels = allocate_cache_aligned_array(
            width // isa.tile_columns, _get_panel_size(isa), dtype=np.int32
        )
        scratch = (
            allocate_cache_aligned_array(4, width),
            allocate_cache_aligned_array(width, dtype=float),
            panels,
        )
        self._moments = allocate_cache_aligned_array(3, width, dtype=float)
        self._products = allocate_cache_aligned_array(width, width, dtype=float)
        self._buffers = dither, *scratch, self._moments, self._products

    def add_block(self, block: Array, sqrt_weights: np.ndarray | None, first_row: int) -> None:
        n = block.shape[0]
        padded_weights = np.zeros(round_up(n, INT16_SLAB_ROWS), np.float32)
        padded_weights[:n] = 1 if sqrt_weights is None else sqrt_weights
        chunk_rows = round_up(CONVERSION_CHUNK_BYTES // (4 * self._d) + 1, INT16_SLAB_ROWS)
        for rows in iter_slices(0, n, chunk_rows):
            chunk = *kernels.to_row_major_kernel_arguments(block[rows]), first_row + rows.start
            weights = padded_weights[rows.start :]
            self._kernel(*chunk, *self._column_arguments, weights, *self._buffers)

    def merge(self, other: _Int16Accumulator) -> None:
        self._products += other._products
        self._moments[:2] += other._moments[:2]
        np.maximum(self._moments[2], other._moments[2], out=self._moments[2])

    def symmetrize_and_get_sums(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the symmetric products, and each column's sum, sum of squares and largest step."""
        products = self._products[: self._d + 1, : self._d + 1]
        for rows in iter_slices(0, len(products), 64):  # in strips that stay in cache
            products[rows, : rows.start] = products[: rows.start, rows].T
            tile = products[rows, rows]
            tile[...] = np.triu(tile) + np.triu(tile, 1).T
        return products, self._moments[:, : self._d]


def _get_panel_size(isa: InstructionSet) -> int:
    """Return the number of int16 pairs in one slab of a tile's columns, with padding."""
    return kernels.choose_row_stride(INT16_SLAB_ROWS // 2 * isa.tile_columns)


def emit_int16_scatter_kernel(
    code: CodeGenerator,
    x: Float32Ptr,
    n: Value,
    d: Value,
    stride: Value,  # between rows of x
    first_row: Value,  # the index of x's first row in the data, which determines the dither
    width: Value,  # d padded to whole tiles. Past column d - 1, x is taken as zero.
    shift: Float32Ptr,
    factor: Float32Ptr,  # 1 / scale
    sqrt_weights: Float32Ptr,  # zero-padded to whole slabs. Rows of zero weight are not read.
    dither: Float32Ptr,  # width + DITHER_OFFSET_COUNT values, uniform between -0.5 and 0.5
    slab_stats: Float32Ptr,  # (4, width) scratch, zeroed
    steps: Float64Ptr,  # (width,) scratch
    panels: Int32Ptr,  # scratch: a panel of int16 pairs for each tile's columns
    moments: Float64Ptr,  # (3, width): accumulates y * sqrt_weights, y * y and the largest step
    products: Float64Ptr,  # (width, width): accumulates the upper triangle of y.T @ y
) -> None:
    isa, lanes, tile_columns = code.isa, code.lanes, code.isa.tile_columns
    sums, squares, max_squares, gains = (slab_stats + width * i for i in range(4))

    def load_y(row: Value, j: Value) -> Value:
        weight = code.broadcast(sqrt_weights.load_scalar(row))
        values = (x + row * stride + j).load_masked(code.make_prefix_mask(d - j) & (weight > 0.0))
        return (values - shift[j]) * factor[j] * weight

    def locate_column(j: Value) -> Int32Ptr:
        """Return the address of its first pair of rows. Pairs are `tile_columns` apart."""
        return panels + j // tile_columns * _get_panel_size(isa) + j % tile_columns

    def measure_slab(start: Value, row_count: Value) -> None:
        for row in code.range(start, start + row_count, ROW_UNROLL_FACTOR):
            for j in code.range(0, width, lanes):
                total, square, peak = code.zeros(), code.zeros(), max_squares[j]
                for i in range(ROW_UNROLL_FACTOR):
                    y = load_y(row + i, j)
                    total = code.fma(y, code.broadcast(sqrt_weights.load_scalar(row + i)), total)
                    square, peak = square + y * y, code.maximum(y * y, peak)
                sums[j], squares[j], max_squares[j] = sums[j] + total, squares[j] + square, peak

    def choose_gains() -> None:
        for j in code.range(0, width, lanes):
            step_for_norm = code.sqrt(squares[j] + MIN_SUM_OF_SQUARES) / MAX_QUANTIZED_NORM
            step = code.maximum(code.sqrt(max_squares[j]) / MAX_QUANTIZED_VALUE, step_for_norm)
            gains[j] = gain = (code.zeros() + 1.0) / step
            steps[j] = (code.zeros("float64") + 1.0) / gain.to_float64()
            moments[j] += sums[j].to_float64()
            moments[width + j] += squares[j].to_float64()
            moments[width * 2 + j] = code.maximum(steps[j], moments[width * 2 + j])
            sums[j] = squares[j] = max_squares[j] = code.zeros()

    def quantize_slab(start: Value, row_count: Value) -> None:
        """Round stochastically. Equal values would otherwise have equal errors."""
        for i in code.range(0, row_count, ROW_UNROLL_FACTOR):
            rows = [start + i + offset for offset in range(ROW_UNROLL_FACTOR)]
            hashes = ((first_row + row) * FIBONACCI_HASH_MULTIPLIER >> 16 for row in rows)
            row_dithers = [dither + row_hash % DITHER_OFFSET_COUNT for row_hash in hashes]
            for j in code.range(0, width, lanes):
                integers = []
                for row, row_dither in zip(rows, row_dithers, strict=True):
                    rounded = code.fma(load_y(row, j), gains[j], row_dither[j]) + ROUNDING_OFFSET
                    integers.append(rounded.bitcast("int32", lanes))
                out = locate_column(j) + i // 2 * tile_columns
                for pair, (low, high) in enumerate(zip(integers[::2], integers[1::2], strict=True)):
                    out[pair * tile_columns] = low & 0xFFFF | high << 16

    def multiply_tile(i: Value, j: Value, row_count: Value) -> None:
        """Accumulate the tile of `products` that starts at row i and column j."""
        cells = [(r, v) for r in range(isa.tile_rows) for v in range(isa.tile_vectors)]
        left_columns = [locate_column(i + r) for r in range(isa.tile_rows)]
        right_columns = locate_column(j)
        out_rows = [products + (i + r) * width + j for r in range(isa.tile_rows)]
        for out in out_rows:
            for offset in range(0, tile_columns, kernels.CACHE_LINE_VALUES // 2):
                (out + offset).prefetch()
        stop, step = (row_count + 1) // 2 * tile_columns, isa.unroll_factor * tile_columns
        with code.emit_loop(0, stop, step, [code.zeros("int32")] * len(cells)) as (start, tile):
            for pair in range(isa.unroll_factor):
                index = start + pair * tile_columns
                left = [code.broadcast(column.load_scalar(index)) for column in left_columns]
                right = [right_columns[index + v * lanes] for v in range(isa.tile_vectors)]
                for cell, (r, v) in enumerate(cells):
                    tile[cell] = code.add_pair_products(tile[cell], left[r], right[v])
        for total, (r, v) in zip(tile, cells, strict=True):
            scaled = total.to_float64() * steps.load_scalar(i + r)
            out_rows[r][v * lanes] = code.fma(scaled, steps[j + v * lanes], out_rows[r][v * lanes])

    for start in code.range(0, n, INT16_SLAB_ROWS):
        row_count = code.minimum(n - start, INT16_SLAB_ROWS)
        measure_slab(start, row_count)
        choose_gains()
        quantize_slab(start, row_count)
        for j in code.range(0, d + 1, tile_columns):
            for i in code.range(0, code.minimum(j + tile_columns, d + 1), isa.tile_rows):
                multiply_tile(i, j, row_count)


def _compute_scatter_by_kernel(
    block: Array, shift: Array, scale: Array, sqrt_weights: Array
) -> Array:
    accumulator = _Int16Accumulator(shift, scale)
    accumulator.add_block(block, sqrt_weights, 0)
    products, moments = accumulator.symmetrize_and_get_sums()
    return np.concatenate([products[:, :-1], moments[:2]])


def _compute_scatter_by_einsum(
    block: Array, shift: Array, scale: Array, sqrt_weights: Array
) -> Array:
    y = (block - shift) / scale * sqrt_weights[:, None]
    products = np.einsum("ij,ik->jk", y, y)  # a matmul would wake BLAS's threads
    sums = np.einsum("i,ij->j", sqrt_weights, y)
    return np.vstack([products, sums, sums, products.diagonal()])


def _make_test_arguments(template: np.ndarray) -> tuple[np.ndarray, ...]:
    n, d = INT16_SLAB_ROWS + 91, 61  # a partial slab, and partial tiles for every instruction set
    shift, scale = np.arange(d) % 5 + 38.0, np.arange(d) % 2 * 8 + 8.0
    return kernels.make_test_rows(n, d), shift, scale, np.arange(n) % 3.0


def _is_within_tolerance(actual: np.ndarray, expected: np.ndarray) -> bool:
    return bool(np.abs(actual - expected).max() <= INT16_SELF_TEST_RTOL * expected.max())


INT16_SCATTER: FastPath = FastPath(
    "the 16-bit integer product",
    _compute_scatter_by_kernel,
    _compute_scatter_by_einsum,
    get_variant=lambda *_: None,
    make_test_arguments=_make_test_arguments,
    is_close=_is_within_tolerance,
)
