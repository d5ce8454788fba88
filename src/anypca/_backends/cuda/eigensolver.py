"""The on-chip eigensolver: tridiagonalization, bisection, inverse iteration and their checks."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from anypca._backends import get_backend, start_download
from anypca._backends.arrays import (
    Array,
    convert_like,
    get_array_device,
    get_namespace,
    get_strides,
    to_numpy,
)
from anypca._backends.base import Eigenpairs, QueuedEigenpairs, compute_full_eigenpairs
from anypca._backends.cpu.eigh import compute_partial_eigenpairs
from anypca._backends.cuda import launcher
from anypca._backends.cuda.launcher import Grid, KernelModule, specify_module
from anypca._backends.self_test import FastPath

# The host solves smaller problems.
MIN_SIZE = 64
# The largest size for which each thread's vectors fit its registers.
MAX_SIZE = 2048
# Float64 values that a thread can hold without spilling, beside its addresses and counters.
REGISTER_VALUES = 104
# Shared memory for a block's reductions.
REDUCTION_BYTES = 4096

# A vector is accurate if the largest entries of A v - value v, relative to the largest eigenvalue,
# and of V v - e are within these limits,
MAX_RESIDUAL = MAX_GRAM_ERROR = 1e-11
# and if v A v is this close to its eigenvalue: relative to that, or else to the largest.
QUOTIENT_RTOL, QUOTIENT_ATOL = 1e-10, 2e-15
# The error allowed in the trace and the squared Frobenius norm, per eigenvalue and relative to the
# largest.
INVARIANT_TOLERANCE = 1e-14

TRIDIAGONAL_MODULE = specify_module("tridiagonal_eigenpairs.cu")


class ThreadLayout(NamedTuple):
    """The macros of tridiagonalize.cu."""

    threads: int
    rows: int
    columns: int
    shared_columns: int

    @property
    def shared_bytes(self) -> int:
        return 8 * self.shared_columns * self.rows * self.threads + REDUCTION_BYTES

    def specify_module(self) -> KernelModule:
        macros = {name.upper(): value for name, value in self._asdict().items()}
        return specify_module("tridiagonalize.cu", **macros)


def compute_gpu_eigenpairs(
    matrix: Array, expected_count: float = 0, allow_float32: bool = False
) -> Eigenpairs:
    """Implement `Operations.compute_eigenpairs`: on the host, on the chip, or by `eigh`."""
    size = matrix.shape[0]
    if size < MIN_SIZE:
        return compute_partial_eigenpairs(to_numpy(matrix), expected_count, allow_float32)
    run_eigh = cache(partial(compute_full_eigenpairs, matrix))
    if not (solve := get_eigensolver(matrix, size)):
        return run_eigh()
    queued = solve(matrix)
    # The eigenvalues must reproduce the trace and the Frobenius norm. A timeout makes them NaN.
    xp, scale = get_namespace(matrix), abs(queued.values[:1])
    scaled = matrix / scale
    sums = xp.stack([xp.sum(xp.linalg.diagonal(scaled)), xp.sum(scaled * scaled)])
    values, expected_sums = start_download(queued.values, sums)()
    ratios = values / abs(values[0])
    if (
        not np.abs([ratios.sum(), ratios @ ratios] - expected_sums).max()
        <= size * INVARIANT_TOLERANCE
    ):
        return run_eigh()

    def compute_vectors(count: int) -> Array:
        count = min(count, size)
        for has_clusters in (False, True):
            vectors, errors = queued.compute_vectors(count, has_clusters=has_clusters)
            if queued.count_accurate(values, to_numpy(errors)) == count:
                return vectors
        return run_eigh().compute_vectors(count)

    return Eigenpairs(values, compute_vectors)


def choose_thread_layout(size: int, device: launcher.DeviceLimits) -> ThreadLayout | None:
    """Return the layout with the fewest rows per block that has a multiprocessor for each block."""
    threads = 128 if size <= 512 else 256
    columns = math.ceil(size / threads)
    for rows in (8, 16, 32) if columns < 4 else (8, 16):  # 32 x 4 spills with NVRTC 13.0
        # Each column also needs six values, and each row one, for the vectors of a step.
        register_columns = min((REGISTER_VALUES - 6 * columns) // rows - 1, columns)
        layout = ThreadLayout(threads, rows, columns, columns - register_columns)
        fits_block = register_columns > 0 and layout.shared_bytes <= device.max_shared_bytes
        if fits_block and size <= rows * device.multiprocessor_count:
            return layout
    return None


def get_eigensolver(template: Array, size: int) -> Callable[[Array], QueuedEigenpairs] | None:
    """Implement `Operations.get_eigensolver`."""
    if not (MIN_SIZE <= size <= MAX_SIZE and get_backend(template).ops.supports_kernels(template)):
        return None
    device = EIGENSOLVER.call_or_disable(launcher.require_supported_gpu, template)
    layout = device and choose_thread_layout(size, device)
    if not (layout and EIGENSOLVER.is_verified(template, layout)):
        return None
    return partial(queue_eigendecomposition, layout=layout)


def queue_eigendecomposition(matrix: Array, layout: ThreadLayout) -> QueuedEigenpairs:
    values, compute_vectors = EIGENSOLVER(matrix, layout)
    refine_vectors = partial(_compute_refined_eigenvectors, matrix, values, compute_vectors)
    return QueuedEigenpairs(values, refine_vectors, _count_accurate_vectors)


def _launch_eigensolver(
    matrix: Array, layout: ThreadLayout
) -> tuple[Array, Callable[[int], Array]]:
    """Return all eigenvalues, and a function that computes `count` leading eigenvectors."""
    xp, size = get_namespace(matrix), matrix.shape[0]
    allocate = partial(launcher.allocate_array, matrix, "float64")
    # Only symmetry is assumed, so a column-major matrix needs no copy.
    if get_strides(matrix) not in ((size, 1), (1, size)):
        matrix = xp.reshape(xp.reshape(matrix, (-1,)) + 0, (size, size))
    exchange = xp.full((size, size, 2), -1, dtype=xp.int64, device=get_array_device(matrix))
    reflectors = allocate(size, size, zeroed=True)
    diagonal, off_diagonal, divisors, values = (allocate(size) for _ in range(4))
    tridiagonal = diagonal, off_diagonal, allocate(1)
    block_count = math.ceil(size / layout.rows)
    grid = Grid(block_count, layout.threads, layout.shared_bytes, is_cooperative=True)
    arguments = matrix, size, exchange, launcher.MAX_POLLS, *tridiagonal, reflectors, divisors
    launcher.launch_kernel(layout.specify_module(), "tridiagonalize", grid, arguments)
    grid = Grid(math.ceil(size / 4), 128, shared_bytes=16 * (size + 8))
    eigenproblem = *tridiagonal, size, values
    launcher.launch_kernel(TRIDIAGONAL_MODULE, "compute_eigenvalues", grid, eigenproblem)
    # With the reflectors as the rows of U, their product is I - U^T L^-1 U, where L is the lower
    # triangle of U U^T with the divisors on its diagonal.
    lower = reflectors @ reflectors.T
    xp.reshape(lower, (-1,))[:: size + 1] = divisors

    def compute_vectors(count: int) -> Array:
        vectors = allocate(count, size)
        grid = Grid(count, 32, shared_bytes=41 * (size + 1))
        arguments = *eigenproblem, vectors
        launcher.launch_kernel(TRIDIAGONAL_MODULE, "compute_eigenvectors", grid, arguments)
        vectors -= get_backend(matrix).ops.solve_lower(lower, reflectors @ vectors.T).T @ reflectors
        return vectors

    return values, compute_vectors


def _decompose_with_eigh(
    matrix: Array, layout: ThreadLayout
) -> tuple[Array, Callable[[int], Array]]:
    xp = get_namespace(matrix)
    # A queued fit finds NaN in its moments later, and `eigh` must not raise before that.
    values, vectors = xp.linalg.eigh(xp.where(xp.isfinite(matrix), matrix, 0.0))
    return xp.flip(values), lambda count: xp.flip(vectors[:, -count:], axis=1).T


def _compute_refined_eigenvectors(
    matrix: Array,
    values: Array,
    compute_vectors: Callable[[int], Array],
    count: int,
    mask: Array | None = None,
    has_clusters: bool = False,
) -> tuple[Array, Array]:
    """Implement `QueuedEigenpairs.compute_vectors`."""
    xp, ops, vectors = get_namespace(matrix), get_backend(matrix).ops, compute_vectors(count)
    if mask is not None:
        vectors = vectors * mask
    if has_clusters:  # Cholesky QR
        vectors = ops.solve_lower(ops.cholesky(vectors @ vectors.T), vectors)
    # The off-diagonal of V V^T is about 1e-16 / eigengap. A Newton-Schulz step squares it.
    identity = xp.eye(count, dtype=xp.float64, device=get_array_device(matrix))
    vectors = (1.5 * identity - 0.5 * (vectors @ vectors.T)) @ vectors

    products = vectors @ matrix
    residuals = xp.max(xp.abs(products - values[:count, None] * vectors), axis=1)
    gram_errors = xp.max(xp.abs(vectors @ vectors.T - identity), axis=1)
    return vectors, xp.stack([residuals, gram_errors, xp.sum(products * vectors, axis=1)])


def _count_accurate_vectors(values: np.ndarray, errors: np.ndarray) -> int:
    residuals, gram_errors, quotients = errors
    largest, values = abs(values[0]), values[: len(quotients)]
    is_accurate = (residuals <= MAX_RESIDUAL * largest) & (gram_errors <= MAX_GRAM_ERROR)
    is_accurate &= np.abs(quotients - values) <= QUOTIENT_RTOL * values + QUOTIENT_ATOL * largest
    return int(np.cumprod(is_accurate).sum())


def _make_test_arguments(template: Array, layout: ThreadLayout) -> tuple[Array, ThreadLayout]:
    size = 43  # at least two blocks in every layout
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((size, size)))[0]
    factor = basis * np.sqrt(np.arange(1, size + 1))
    return convert_like(factor @ factor.T, template), layout


def _list_test_outputs(result: tuple[Array, Callable[[int], Array]], *_: Any) -> tuple[Array, ...]:
    values, compute_vectors = result
    return values, abs(compute_vectors(values.shape[0]))


EIGENSOLVER = FastPath(
    "the eigensolver",
    _launch_eigensolver,
    _decompose_with_eigh,
    lambda matrix, layout: layout,
    _make_test_arguments,
    list_outputs=_list_test_outputs,
)
