"""(x - shift) @ matrix + bias in float32, by a kernel that reads each row once.

Rows are centered in cache, which saves both the centered copy and BLAS's packed copy of them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from anypca._backends.arrays import Array
from anypca._backends.base import AffineMap
from anypca._backends.cpu import kernels
from anypca._backends.cpu.kernels import allocate_cache_aligned_array, round_up
from anypca._backends.self_test import FastPath

if TYPE_CHECKING:
    from anypca._backends.cpu.codegen import CodeGenerator, Float32Ptr, Float64Ptr, Value

# The shape of the part of x that is centered at a time. Its rows are whole tiles for every
# instruction set, and the part of the matrix for its columns stays in the L1 cache.
CENTERED_ROWS, CENTERED_COLUMNS = 48, 256
CENTERED_STRIDE = kernels.choose_row_stride(CENTERED_COLUMNS)


def make_cpu_projector(affine: AffineMap) -> Callable[[Array, np.ndarray], np.ndarray]:
    """Implement `Operations.make_projector` for a float32 `out`. The result is thread-safe."""
    isa = kernels.require_instruction_set()
    kernel = kernels.get_or_compile_kernel(emit_projection, isa)
    d, k = affine.matrix.shape
    depth, width = round_up(d, kernels.CACHE_LINE_VALUES), round_up(k, isa.lanes)
    shift, bias = allocate_cache_aligned_array(depth), allocate_cache_aligned_array(width)
    matrix = allocate_cache_aligned_array(depth, round_up(k, isa.tile_columns))
    shift[:d], bias[:k], matrix[:d, :k] = affine.shift, affine.bias, affine.matrix
    panels = allocate_cache_aligned_array(
        matrix.shape[1] // isa.tile_columns, depth, isa.tile_columns
    )
    panels[...] = matrix.reshape(depth, -1, isa.tile_columns).swapaxes(0, 1)
    operands = shift, panels, depth, bias, width

    def project_block(block: Array, out: np.ndarray) -> np.ndarray:
        assert block.shape == (len(out), d)
        assert out.dtype == np.float32
        assert out.flags.c_contiguous
        squares = allocate_cache_aligned_array(1, width, dtype=float)
        if len(out):
            scratch = [
                allocate_cache_aligned_array(CENTERED_ROWS, size)
                for size in (CENTERED_STRIDE, width)
            ]
            kernel(
                *kernels.to_row_major_kernel_arguments(block),
                *operands,
                *scratch,
                out,
                out.shape[1],
                squares,
            )
        return squares[:, :k]

    return project_block


def emit_projection(
    code: CodeGenerator,
    x: Float32Ptr,
    n: Value,
    d: Value,
    stride: Value,  # between rows of x
    shift: Float32Ptr,  # zero-padded to `depth`
    panels: Float32Ptr,  # (tiles, depth, tile_columns): the matrix, zero-padded
    depth: Value,  # d padded to whole cache lines
    bias: Float32Ptr,
    width: Value,  # the matrix's column count, padded to whole vectors
    centered: Float32Ptr,  # (CENTERED_ROWS, CENTERED_STRIDE) scratch
    scores: Float32Ptr,  # (CENTERED_ROWS, width) scratch, zeroed
    out: Float32Ptr,  # (n, out_width)
    out_width: Value,
    squares: Float64Ptr,  # (width,): accumulates each score's square
) -> None:
    isa, lanes, tile_columns = code.isa, code.lanes, code.isa.tile_columns

    def center_rows(start: Value, row_count: Value, first: Value, column_count: Value) -> None:
        for i in code.range(0, row_count):
            row = x + (start + i) * stride + first
            for j in code.range(0, column_count, lanes):
                values = (row + j).load_masked(code.make_prefix_mask(d - first - j))
                centered[i * CENTERED_STRIDE + j] = values - shift[first + j]

    def multiply_tile(
        i: Value, j: Value, first: Value, stop: Value, vector_count: int, next_row: Float32Ptr
    ) -> None:
        """Accumulate the tile of `scores` that starts at row i and column j."""
        cells = [(r, v) for r in range(isa.tile_rows) for v in range(vector_count)]
        rows, panel = centered + i * CENTERED_STRIDE, panels + j * depth + first * tile_columns
        zeros = [code.zeros()] * len(cells)
        with code.emit_loop(0, stop, isa.unroll_factor, zeros) as (index, tile):
            (next_row + index).prefetch()
            for step in range(isa.unroll_factor):
                panel_row = panel + (index + step) * tile_columns
                offsets = [r * CENTERED_STRIDE + step for r in range(isa.tile_rows)]
                left = [code.broadcast((rows + index).load_scalar(offset)) for offset in offsets]
                right = [panel_row[v * lanes] for v in range(vector_count)]
                for cell, (r, v) in enumerate(cells):
                    tile[cell] = code.fma(left[r], right[v], tile[cell])
        for total, (r, v) in zip(tile, cells, strict=True):
            scores[(i + r) * width + j + v * lanes] += total

    def multiply_rows(start: Value, row_count: Value, first: Value, column_count: Value) -> None:
        # Each tile also prefetches one row of the part of x that will be centered next.
        is_last = d - first < CENTERED_COLUMNS + 1
        next_part = x + start * stride
        next_part += code.where(is_last, stride * CENTERED_ROWS, first + CENTERED_COLUMNS)
        for j in code.range(0, width, tile_columns):
            remaining_vectors = code.minimum((width - j) // lanes, isa.tile_vectors)
            for vector_count in code.emit_switch(remaining_vectors, range(1, isa.tile_vectors + 1)):
                for i in code.range(0, row_count, isa.tile_rows):
                    tile_index = (j // tile_columns * CENTERED_ROWS + i) // isa.tile_rows
                    next_row = next_part + code.minimum(tile_index, CENTERED_ROWS - 1) * stride
                    multiply_tile(i, j, first, column_count, vector_count, next_row)

    def store_scores(start: Value, row_count: Value, j: Value) -> None:
        previous_squares = squares[j]
        with code.emit_loop(0, row_count, 1, [code.zeros()]) as (i, sums):
            score = scores[i * width + j] + bias[j]
            scores[i * width + j] = code.zeros()
            (out + (start + i) * out_width + j).store_prefix(out_width - j, score)
            sums[0] = code.fma(score, score, sums[0])
        squares[j] = previous_squares + sums[0].to_float64()

    for start in code.range(0, n, CENTERED_ROWS):
        row_count = code.minimum(n - start, CENTERED_ROWS)
        for first in code.range(0, depth, CENTERED_COLUMNS):  # the first column of each part
            column_count = code.minimum(depth - first, CENTERED_COLUMNS)
            center_rows(start, row_count, first, column_count)
            multiply_rows(start, row_count, first, column_count)
        for j in code.range(0, width, lanes):
            store_scores(start, row_count, j)


def _project_by_kernel(block: Array, affine: AffineMap, out_width: int) -> tuple[Array, Array]:
    out = np.empty((len(block), out_width), np.float32)
    return make_cpu_projector(affine)(block, out).astype(np.float32), out


def _project_by_einsum(block: Array, affine: AffineMap, out_width: int) -> tuple[Array, Array]:
    scores = np.einsum("ij,jk->ik", block - affine.shift, affine.matrix) + affine.bias
    scores = scores.astype(np.float32)
    return np.sum(scores**2, axis=0, keepdims=True), scores[:, :out_width]


def _make_test_arguments(template: np.ndarray) -> tuple[np.ndarray, AffineMap, int]:
    n, d, k = CENTERED_ROWS + 11, CENTERED_COLUMNS + 13, 53  # partial tiles on every axis
    matrix = np.random.default_rng(1).standard_normal((d, k))
    affine = AffineMap(np.arange(d) % 5 + 38.0, np.ones(d), matrix, np.arange(k) % 7.0)
    return kernels.make_test_rows(n, d), affine, k - 2


CPU_PROJECTION: FastPath = FastPath(
    "the projection kernel",
    _project_by_kernel,
    _project_by_einsum,
    get_variant=lambda *_: None,
    make_test_arguments=_make_test_arguments,
)
