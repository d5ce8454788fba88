"""What the x86 kernels share: instruction sets, compilation on demand, and their input layout.

llvmlite is imported by the first fit that is large enough to amortize compilation. Without it, BLAS
is used, so `sys.modules["llvmlite"] = None` before that fit disables the kernels in a process.
"""

from __future__ import annotations

import functools
import math
import platform
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from anypca._backends.arrays import ColumnPointers
from anypca._backends.global_state import FORK_LOCK
from anypca._backends.self_test import UnsupportedDeviceError

if TYPE_CHECKING:
    from anypca._backends.cpu.codegen import (
        CodeGenerator,
        CompiledKernel,
        Float32Ptr,
        Int64Ptr,
        Value,
    )

CACHE_LINE_VALUES = 16  # of 32 bits
# An 8 x 8 tile is transposed in three rounds of (distance, low mask, high mask). Each pairs the
# vectors that are `distance` apart, and shuffles each pair by two one-instruction AVX2 masks.
TRANSPOSE_ROUNDS = (
    (2, [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
    (1, [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
    (4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
)


class InstructionSet(NamedTuple):
    name: str
    cpu: str  # the LLVM processor whose instructions and scheduling model are used
    features: str
    lanes: int  # 32-bit values in a vector
    # The shape of a tile of accumulators. With its operands, it fills the registers.
    tile_rows: int
    tile_vectors: int
    unroll_factor: int  # above 1, LLVM splits VNNI's instruction into a multiply and an add
    has_vnni: bool  # whether one instruction multiplies int16 pairs and accumulates

    @property
    def tile_columns(self) -> int:
        return self.lanes * self.tile_vectors


AVX2 = InstructionSet("AVX2", "haswell", "", 8, 6, 2, unroll_factor=2, has_vnni=False)
VNNI = InstructionSet(
    "AVX-512 VNNI", "cascadelake", "-prefer-256-bit", 16, 8, 3, unroll_factor=1, has_vnni=True
)
REQUIRED_FEATURES = {
    VNNI: {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"},
    AVX2: {"avx2", "fma", "bmi2"},
}


@functools.cache
def get_cpu_features() -> frozenset[str]:
    """Return the x86 features that the processor and operating system support."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return frozenset()
    with FORK_LOCK:
        import llvmlite.binding as llvm

        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def list_supported_instruction_sets() -> list[InstructionSet]:
    """The fastest is first."""
    return [isa for isa, features in REQUIRED_FEATURES.items() if features <= get_cpu_features()]


def select_instruction_set() -> InstructionSet | None:
    """Return None if there is none, or if BLAS's 512-bit floats beat 256-bit integers."""
    has_avx512 = "avx512f" in get_cpu_features()
    supported = list_supported_instruction_sets()
    return next((isa for isa in supported if isa.has_vnni or not has_avx512), None)


def require_instruction_set() -> InstructionSet:
    try:
        isa = select_instruction_set()
    except ImportError:
        raise UnsupportedDeviceError("it needs llvmlite: install anypca[fast]") from None
    if isa is None:
        raise UnsupportedDeviceError("it needs an x86 processor with AVX-512 VNNI, or AVX2 alone")
    return isa


def get_or_compile_kernel(emit_body: Callable[..., None], isa: InstructionSet) -> CompiledKernel:
    with FORK_LOCK:  # which also keeps two threads from compiling the same kernel
        return _compile_kernel(emit_body, isa)


@functools.cache
def _compile_kernel(emit_body: Callable[..., None], isa: InstructionSet) -> CompiledKernel:
    from anypca._backends.cpu.codegen import CompiledKernel

    return CompiledKernel(emit_body, isa)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def choose_row_stride(column_count: int) -> int:
    """Return a stride of an odd number of cache lines, so that rows map to different cache sets."""
    return (math.ceil(column_count / CACHE_LINE_VALUES) | 1) * CACHE_LINE_VALUES


def allocate_cache_aligned_array(
    *shape: int, dtype: type = np.float32, zeroed: bool = True
) -> np.ndarray:
    """Return an array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    memory: np.ndarray = (np.zeros if zeroed else np.empty)(size + CACHE_LINE_VALUES, dtype)
    start = -memory.ctypes.data % (4 * CACHE_LINE_VALUES) // memory.itemsize
    return memory[start : start + size].reshape(shape)


def to_row_major_kernel_arguments(
    block: np.ndarray | ColumnPointers,
) -> tuple[np.ndarray, int, int, int]:
    """Return a kernel's first four arguments: float32 rows, n, d and the row stride."""
    n, d = block.shape
    if isinstance(block, ColumnPointers):
        addresses = block.addresses
    else:
        is_column_major = abs(block.strides[0]) < abs(block.strides[1])
        has_unit_stride = block.strides[0 if is_column_major else 1] == block.itemsize
        if not (block.dtype == np.float32 and block.flags.aligned and has_unit_stride):
            block = np.array(block, np.float32, order="F" if is_column_major else "C")
        if not is_column_major:
            return block, n, d, block.strides[0] // block.itemsize
        addresses = block.ctypes.data + block.strides[1] * np.arange(d)
    stride = choose_row_stride(d)
    rows = allocate_cache_aligned_array(round_up(n, CACHE_LINE_VALUES), stride, zeroed=False)
    get_or_compile_kernel(emit_transpose, AVX2)(addresses, n, d, rows, stride)
    return rows, n, d, stride


def emit_transpose(
    code: CodeGenerator, addresses: Int64Ptr, n: Value, d: Value, out: Float32Ptr, stride: Value
) -> None:
    """Copy the d columns at `addresses` into the rows of `out`, which is padded to whole tiles."""
    size = AVX2.lanes

    def locate_column(j: Value) -> Float32Ptr:
        return code.to_float32_pointer(addresses.load_scalar(code.minimum(j, d - 1)))

    for j in code.range(0, d, size):
        columns = [locate_column(j + offset) for offset in range(size)]
        for i in code.range(0, n, size):
            # The hardware prefetcher is slow to detect streams this short.
            for offset in range(size // 2):
                next_column = locate_column(j + size + i // size % 2 * (size // 2) + offset)
                (next_column + i // CACHE_LINE_VALUES * CACHE_LINE_VALUES).prefetch()
            tile = [(column + i).load_masked(code.make_prefix_mask(n - i)) for column in columns]
            for distance, low, high in TRANSPOSE_ROUNDS:
                masks = [high if r & distance else low for r in range(size)]
                pairs = [(tile[r & ~distance], tile[r | distance]) for r in range(size)]
                tile = [a.shuffle_lanes(b, mask) for (a, b), mask in zip(pairs, masks, strict=True)]
            for offset, row in enumerate(tile):
                out[(i + offset) * stride + j] = row


def make_test_rows(n: int, d: int) -> np.ndarray:
    """Return column-major rows for a self-test, surrounded by NaN to expose out-of-bounds reads."""
    padded = np.full((n + 2, d + 2), np.nan, np.float32, order="F")
    padded[1:-1, 1:-1] = np.random.default_rng(0).random((n, d), np.float32) * 40 + 20
    return padded[1:-1, 1:-1]
