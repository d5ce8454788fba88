"""The fused projection of kernels/project.cu, which reads X once and writes the scores."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from anypca._backends import get_backend
from anypca._backends.arrays import (
    Array,
    astype,
    convert_like,
    get_dtype_name,
    get_namespace,
    get_strides,
    iter_slices,
)
from anypca._backends.base import AffineMap
from anypca._backends.blocks import sum_column_squares
from anypca._backends.cuda import launcher
from anypca._backends.cuda.launcher import Grid, KernelModule, allocate_array, specify_module
from anypca._backends.self_test import FastPath, make_test_matrix

# These two are fixed by project.cu.
CHUNK_COLUMNS, PIPELINE_STAGES = 32, 3
# On an H100, 256 takes 12% longer.
PROJECTION_THREADS = 128
# Tiles whose products may overlap. 4 is up to 5% faster on an H100, but spills on sm_120.
TILE_BATCH = 3
# Tiles of 8 components that a warp holds in registers. More would spill.
MAX_TILES = 14
# Loads of single elements need more registers for their addresses.
MAX_STRIDED_TILES = 10
# The reference implementation's float32 copy of a block has at most this many elements.
REFERENCE_BLOCK_ELEMENTS = 1 << 26


def make_gpu_projector(affine: AffineMap) -> Callable[[Array, Array], Array]:
    """Implement `Operations.make_projector`."""
    return lambda block, out: PROJECTION(block, affine, out)


def get_max_tiles(vector_axis: object) -> int:
    return MAX_TILES if vector_axis == 1 else MAX_STRIDED_TILES


def specify_projection_module(
    input_macros: dict[str, object], output_type: str, tile_count: int
) -> KernelModule:
    macros = {"TILES": tile_count, "THREADS": PROJECTION_THREADS, "TILE_BATCH": TILE_BATCH}
    return specify_module("project.cu", **input_macros, Output=output_type, **macros)


def _choose_projection_module(
    block: Array, affine: AffineMap, out: Array
) -> tuple[KernelModule, int]:
    """Return the module and its tile count: the fewest equal groups that cover the components."""
    macros, k = launcher.get_input_macros(block), affine.matrix.shape[1]
    group_count = math.ceil(k / (8 * get_max_tiles(macros["VECTOR_AXIS"])))
    tile_count = math.ceil(k / (8 * group_count))
    return specify_projection_module(macros, launcher.get_c_type(out), tile_count), tile_count


def _launch_projection(block: Array, affine: AffineMap, out: Array) -> Array:
    launcher.require_supported_gpu(block, min_compute_capability=80)
    (n, d), k = block.shape, affine.matrix.shape[1]
    module, tile_count = _choose_projection_module(block, affine, out)
    group_count, chunk_count = math.ceil(k / (8 * tile_count)), math.ceil(d / CHUNK_COLUMNS)
    chunk_bytes = 32 * CHUNK_COLUMNS * tile_count + 8 * CHUNK_COLUMNS
    row_blocks = math.ceil(n / PROJECTION_THREADS)
    operands = allocate_array(block, "uint8", group_count, chunk_count, chunk_bytes)
    magnitudes = allocate_array(block, "float64", k)
    gains = allocate_array(block, "float32", k)
    squares = allocate_array(block, "float64", row_blocks, k)

    # Packing takes microseconds. Repeating it leaves no state to order between streams.
    matrix = affine.matrix, *(get_strides(affine.matrix) or ()), d
    arguments = *matrix, affine.variance, magnitudes
    launcher.launch_kernel(module, "measure_scores", Grid(k, 32), arguments)
    arguments = *matrix, k, affine.shift, magnitudes, operands, gains
    launcher.launch_kernel(
        module, "pack_operands", Grid(chunk_count * CHUNK_COLUMNS, 32), arguments
    )
    inputs = *launcher.get_matrix_arguments(block), operands, gains, affine.bias, k
    grid = Grid(
        row_blocks * group_count, PROJECTION_THREADS, shared_bytes=PIPELINE_STAGES * chunk_bytes
    )
    launcher.launch_kernel(module, "project", grid, (*inputs, out.shape[1], out, squares))
    return squares


def _project_with_array_api(block: Array, affine: AffineMap, out: Array) -> Array:
    xp, backend, squares = get_namespace(block), get_backend(block), []
    shift, _, matrix, bias = (astype(part, "float32") for part in affine)
    for rows in iter_slices(
        0, block.shape[0], math.ceil(REFERENCE_BLOCK_ELEMENTS / max(matrix.shape))
    ):
        scores = backend.ops.matmul(astype(block[rows, :], "float32") - shift, matrix) + bias
        out[rows, :] = scores[:, : out.shape[1]]
        if get_dtype_name(out.dtype) != "float32":  # a stored score that overflowed becomes NaN
            scores[:, : out.shape[1]] += 0 * out[rows, :]
        squares.append(astype(sum_column_squares(backend, scores), "float64"))
    return xp.stack(squares)


def _get_projection_variant(block: Array, affine: AffineMap, out: Array) -> Hashable:
    return _choose_projection_module(block, affine, out), out.shape[1] % 2, out.shape[1] == 0


def _make_test_arguments(block: Array, affine: AffineMap, out: Array) -> tuple[Any, ...]:
    block, k = make_test_matrix(block), affine.matrix.shape[1]
    (n, d), rng = block.shape, np.random.default_rng(1)
    parts = np.arange(d) % 5 + 38, np.full(d, 144), rng.normal(size=(d, k)), np.arange(k) % 7
    out = allocate_array(block, get_dtype_name(out.dtype), n, out.shape[1], zeroed=True)
    return block, AffineMap(*(convert_like(part, block) for part in parts)), out


def _list_test_outputs(squares: Array, *arguments: Array) -> tuple[Array, ...]:
    out = arguments[-1]
    total = astype(get_namespace(squares).sum(squares, axis=0), "float32")
    return (total, out) if out.shape[1] else (total,)


PROJECTION = FastPath(
    "the projection kernel",
    _launch_projection,
    _project_with_array_api,
    _get_projection_variant,
    _make_test_arguments,
    list_outputs=_list_test_outputs,
)
