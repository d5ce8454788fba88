"""Each compiled kernel against NumPy, on every instruction set that this processor supports."""

import ctypes
import mmap
import platform
import re
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less

from anypca._backends.base import AffineMap
from anypca._backends.cpu import kernels, projection, scatter
from tests.contract import make_noise

SLAB_ROWS = scatter.INT16_SLAB_ROWS
LAYOUTS = {
    "rows": lambda X: X,
    "columns": np.asfortranarray,
    "reversed rows": lambda X: X[::-1].copy()[::-1],
    "reversed columns": lambda X: np.asfortranarray(X[:, ::-1])[:, ::-1],
    "every other": lambda X: X.repeat(2, axis=1)[:, ::2],
    "within wider rows": lambda X: np.pad(X, 3, constant_values=np.nan)[3:-3, 3:-3],
    "big-endian": lambda X: X.astype(">f4"),
    "unaligned": lambda X: np.frombuffer(b"." + X.tobytes(), "f4", offset=1).reshape(X.shape),
    "float16 columns": lambda X: np.asfortranarray(X, np.float16),
    "int8": lambda X: X.astype(np.int8),
}


def compute_products(X, sqrt_weights=None, shift=0.0):
    d = X.shape[1]
    accumulator = scatter._Int16Accumulator(np.full(d, shift), np.ones(d))
    accumulator.add_block(X, sqrt_weights, 0)
    return accumulator.symmetrize_and_get_sums()


def assert_products_accurate(X, sqrt_weights=None, shift=0.0):
    weights = np.ones(len(X)) if sqrt_weights is None else sqrt_weights
    y = np.column_stack([X.astype(float) - shift, np.ones(len(X))]) * weights[:, None]
    y[weights == 0] = 0
    actual, (sums, squares, _) = compute_products(X, sqrt_weights, shift)
    norms = np.linalg.norm(y, axis=0) + 1e-20
    assert_array_less(np.abs(actual - y.T @ y), 1.5e-4 * np.outer(norms, norms))
    assert_array_less(np.abs(sums - weights @ y[:, :-1]), 3e-6 * norms[:-1] * norms[-1])
    assert_allclose(squares, np.sum(y[:, :-1] ** 2, axis=0), 3e-6)


def compute_scores(X, k, out_width):
    d = X.shape[1]
    affine = AffineMap(np.arange(d) % 3.0, np.ones(d), make_noise(d, k, seed=1), np.arange(k) % 5.0)
    guarded = np.full(len(X) * out_width + 32, np.float32(7))
    out = guarded[16:-16].reshape(len(X), out_width)
    squares = projection.make_cpu_projector(affine)(X, out)
    assert (guarded[:16] == 7).all()
    assert (guarded[-16:] == 7).all()
    return out, squares, (X - affine.shift) @ affine.matrix + affine.bias


def test_each_kernel_passes_its_self_test(instruction_set):
    assert scatter.INT16_SCATTER.is_verified(np.empty(0))
    assert projection.CPU_PROJECTION.is_verified(np.empty(0))


@pytest.mark.parametrize("order", "CF")
def test_products_with_partial_tiles(instruction_set, order):
    for n in (1, 2, 3, 5, SLAB_ROWS - 1, SLAB_ROWS, SLAB_ROWS + 1, 2 * SLAB_ROWS + 6):
        for d in (1, 7, 10, 11, 15, 16, 17, 40, 41, 47, 48, 49, 97):
            assert_products_accurate(np.asarray(make_noise(n, d, seed=d), order=order), shift=0.25)


def test_products_at_the_overflow_limit(instruction_set):
    """Equal columns reach the bound on a sum, and a single value that on an operand."""
    n = 2 * SLAB_ROWS
    one_hot = np.eye(n)[:, [0, 1, SLAB_ROWS - 1]]
    few_hot = np.arange(n)[:, None] % SLAB_ROWS < [2, 3]
    X = np.column_stack(
        [np.ones(n), (-1) ** np.arange(n), make_noise(n), one_hot, few_hot, np.zeros(n)]
    )
    for scale in (*np.geomspace(1, 2, 20), 1e-12, 1e17):
        assert_products_accurate((np.hstack([X, X, -X]) * scale).astype(np.float32))


def test_rows_of_zero_weight_are_not_read(instruction_set):
    X, sqrt_weights = make_noise(700, 21), np.arange(700) % 4 / 2
    X[sqrt_weights == 0] = np.nan
    assert_products_accurate(X, sqrt_weights, shift=1.0)


@pytest.mark.parametrize("order", "CF")
def test_scores_with_partial_tiles(instruction_set, order):
    for n, d in ((1, 1), (5, 15), (47, 256), (48, 257), (49, 17), (101, 530)):
        for k, out_width in (
            (1, 1),
            (8, 0),
            (9, 8),
            (16, 16),
            (17, 17),
            (33, 20),
            (48, 47),
            (100, 100),
        ):
            out, squares, expected = compute_scores(
                np.asarray(make_noise(n, d), order=order), k, out_width
            )
            assert_allclose(out, expected[:, :out_width], atol=3e-6 * np.abs(expected).max())
            assert_allclose(squares[0], np.sum(expected**2, axis=0), 1e-5, 1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_bitwise_identical(instruction_set, layout):
    X = np.round(10 * make_noise(601, 37))
    reordered = LAYOUTS[layout](X)
    assert_array_equal(compute_products(reordered)[0], compute_products(X)[0])
    assert_array_equal(compute_scores(reordered, 11, 11)[0], compute_scores(X, 11, 11)[0])


@pytest.mark.skipif(sys.platform != "linux", reason="it calls mprotect")
@pytest.mark.parametrize("order", "CF")
def test_no_read_is_out_of_bounds(instruction_set, order):
    n, d, page = 53, 19, mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.float32)
    X = memory[page // 4 - n * d : page // 4].reshape((n, d), order=order)
    X[...] = make_noise(n, d)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), 2 * page, 0) == 0
    assert_products_accurate(X)
    out, _, expected = compute_scores(X, 3, 3)
    assert_allclose(out, expected, atol=1e-4)


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="it needs x86")
@pytest.mark.parametrize(
    ("emit_body", "opcode"),
    [(scatter.emit_int16_scatter_kernel, "vpdpwssd"), (projection.emit_projection, "vfmadd231ps")],
)
def test_vnni_tile_stays_in_512_bit_registers(codegen, emit_body, opcode):
    assembly = kernels.get_or_compile_kernel(emit_body, kernels.VNNI).emit_assembly()
    blocks = re.split(r"\n\.?LBB\w+:|\n\tj\w+\t", assembly)
    loop = max(blocks, key=lambda block: block.count(opcode))
    instructions = re.findall(rf"{opcode}\t.*", loop)
    assert len(instructions) == kernels.VNNI.tile_rows * kernels.VNNI.tile_vectors
    assert "vpmaddwd" not in loop
    assert all("%zmm" in instruction for instruction in instructions)
    assert not re.search(r"%zmm\d+, -?\d*\(", loop), "a register is spilled"


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (set(), None),
        (kernels.REQUIRED_FEATURES[kernels.AVX2], kernels.AVX2),
        (kernels.REQUIRED_FEATURES[kernels.AVX2] | {"avx512f"}, None),
        (
            kernels.REQUIRED_FEATURES[kernels.AVX2] | kernels.REQUIRED_FEATURES[kernels.VNNI],
            kernels.VNNI,
        ),
    ],
)
def test_instruction_set_selection(monkeypatch, features, expected):
    monkeypatch.setattr(kernels, "get_cpu_features", lambda: features)
    assert kernels.select_instruction_set() == expected
