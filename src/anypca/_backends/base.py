"""The `Backend` record, its result types, and its reference implementation in the Array API.

The defaults of `Operations`, `Runtime` and `Tuning` use only the Array API, and fit in float64.
Here and in the other backends, a flop is one multiply-add.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from array_api_compat import is_writeable_array

from anypca._backends.arrays import (
    Array,
    FloatDtype,
    astype,
    get_array_device,
    get_dtype_name,
    get_namespace,
    iter_slices,
    to_numpy,
)

# Error bounds cover random rounding errors of up to this many standard deviations.
ERROR_STD_MULTIPLE = 3.5
# A residual is 0.7 of the root sum of squared `error_std` for Gaussian rows; more with heavy tails.
RESIDUAL_STD_FACTOR = 1.25

# One worker's part of a pass. It takes the row slices of the worker's blocks.
BlockTask: TypeAlias = Callable[[Iterator[slice]], Any]
# (matrix, rows per block) -> the blocks.
BlockSplitter: TypeAlias = Callable[[Array, int], list[Array]]


class BlockSchedule(NamedTuple):
    """How a pass over the data is divided into blocks of rows, and what it costs."""

    row_count: int
    block_rows: int
    flops: int  # of the whole pass
    scratch_bytes: int  # of one worker
    is_ordered: bool = True  # if false, each block goes to the first idle worker


class Eigenpairs(NamedTuple):
    values: np.ndarray  # descending, on the host
    compute_vectors: Callable[[int], Array]  # k -> the leading k eigenvectors, as rows
    residual_trace: float = 0.0  # the sum of the eigenvalues that are not in `values`
    relative_error: float = 0.0  # of a float32 eigensolver, relative to the largest eigenvalue
    is_measured: bool = False  # computed from the rows, so free of a scatter matrix's rounding
    has_relative_accuracy: bool = False  # small eigenvalues are as accurate as large ones


class QueuedEigenpairs(NamedTuple):
    """An eigendecomposition that is queued on a GPU. No member synchronizes with the device."""

    values: Array  # all eigenvalues, descending
    # (count, mask=None, has_clusters=False) -> the leading vectors as rows, and their measured
    # errors. They are zero where `mask` is. Repeated eigenvalues require `has_clusters`.
    compute_vectors: Callable[..., tuple[Array, Array]]
    # (values, errors), both on the host -> how many of the leading vectors are accurate.
    count_accurate: Callable[[np.ndarray, np.ndarray], int]


class AffineMap(NamedTuple):
    """The map (x - shift) @ matrix + bias. All arrays are float64, on the device of x."""

    shift: Array  # exact in float32
    variance: Array  # of each column of x
    matrix: Array
    bias: Array


class RoundingErrorBound(NamedTuple):
    """How much a matmul's rounding can change the eigenvalues of a scatter matrix.

    L is a component's eigenvalue, L_1 the largest, and s the variance of the component's columns.
    """

    bias: float  # the maximum systematic error, over s
    min_tail_variance: float  # the least mean discarded variance, over s, that is accurate to 1%
    error_std: np.ndarray | None = None  # of each column's random error, over sqrt(L s)
    correlation_bias: float = 0.0  # the maximum error common to correlated columns, over L_1
    mean_bias: float = 0.0  # the maximum error that is due to uncentered operands, over s

    def estimate_residual(self, diagonal: np.ndarray, largest_eigenvalue: float) -> float:
        """Return about the largest norm(C v - L v) / L_1, for a matrix C with this `diagonal`."""
        if self.error_std is None:
            return self.bias
        error_variance = diagonal @ self.error_std**2 / largest_eigenvalue
        return self.bias + RESIDUAL_STD_FACTOR * math.sqrt(error_variance)

    def combine(self, other: "RoundingErrorBound") -> "RoundingErrorBound":
        """Return the bound for a sum of two products, which is the maximum of each field."""
        stds = [bound.error_std for bound in (self, other) if bound.error_std is not None]
        return RoundingErrorBound(
            max(self.bias, other.bias),
            max(self.min_tail_variance, other.min_tail_variance),
            np.max(stds, axis=0) if stds else None,
            max(self.correlation_bias, other.correlation_bias),
            max(self.mean_bias, other.mean_bias),
        )


# A float32 matmul with one accumulator for all rows of a product, as cuBLAS may use. That sum is
# ten times as long as a CPU BLAS's panel.
SEQUENTIAL_SUM_ROUNDING = RoundingErrorBound(bias=3e-5, min_tail_variance=1e-5)


class ScatterMoments(NamedTuple):
    """The first two moments of shifted rows: float64, divided by the row count, on their device."""

    mean: Array
    variance: Array
    covariance: Array | None
    # Host copies of `diagnostics` -> the error bound, or None if they show a faulty product.
    estimate_rounding: Callable[..., RoundingErrorBound | None]
    diagnostics: tuple[Array, ...] = ()


# (rows, shift, column scales, square roots of weights) -> moments, or None if float32 is faster.
ScatterFunction: TypeAlias = Callable[[Array, Array, Array, Array | None], ScatterMoments | None]
# Queues the eigendecomposition of a positive semidefinite matrix.
QueuedEigensolver: TypeAlias = Callable[[Array], QueuedEigenpairs]


def estimate_shift(sample: Array, weights: Array | None, dtype: FloatDtype) -> tuple[Array, Array]:
    """Return each column's center, exact in `dtype`, and a power of two near its deviation.

    Both are float64, on `sample`'s device. A constant column's center is exact, provided that the
    first row has a positive weight.
    """
    xp = get_namespace(sample)
    sample = astype(sample, "float64")
    offsets = sample - sample[0, :]
    if weights is None:
        fractions = xp.ones_like(offsets[:, 0]) / sample.shape[0]
    else:
        fractions = weights / xp.sum(weights)
        offsets = xp.where(weights[:, None] > 0, offsets, 0.0)
    mean = fractions @ offsets
    offsets -= mean
    offsets *= offsets
    center, std = sample[0, :] + mean, xp.sqrt(fractions @ offsets)
    has_scale = (std > 0) & xp.isfinite(std)
    scale = 2.0 ** xp.floor(xp.log2(xp.where(has_scale, std, 1.0)))
    # A rounded shift keeps small integers and sparse columns exact, so long sums do not drift.
    center = xp.where(has_scale, xp.round(center / scale * 4) * scale / 4, center)
    return astype(astype(center, dtype), "float64"), scale


def compute_full_eigenpairs(
    matrix: Array, expected_count: float = 0, allow_float32: bool = False
) -> Eigenpairs:
    xp = get_namespace(matrix)
    values, vectors = xp.linalg.eigh(matrix)
    return Eigenpairs(to_numpy(values)[::-1], lambda k: xp.flip(vectors[:, -k:], axis=1).T)


def _cholesky_or_nan(matrix: Array) -> Array:
    try:
        return get_namespace(matrix).linalg.cholesky(matrix)
    except (np.linalg.LinAlgError, RuntimeError):  # torch raises the second
        return matrix * math.nan


def _solve_or_nan(matrix: Array, rhs: Array) -> Array:
    try:
        return get_namespace(matrix).linalg.solve(matrix, rhs)
    except (np.linalg.LinAlgError, RuntimeError):
        return rhs * math.nan


def ignore_float_errors(array: Array) -> np.errstate:
    # Overflow and NaN are detected afterwards, from the statistics.
    return np.errstate(all="ignore")


def _split_rows(matrix: Array, block_rows: int) -> list[Array]:
    return [matrix[rows, :] for rows in iter_slices(0, matrix.shape[0], block_rows)] or [matrix]


def run_sequentially(task: BlockTask, schedule: BlockSchedule) -> list[Any]:
    return [task(iter_slices(0, schedule.row_count, schedule.block_rows))]


@dataclasses.dataclass(frozen=True)
class Operations:
    """The linear algebra for which a library or device may have a faster implementation."""

    matmul: Callable[[Array, Array], Array] = operator.matmul  # in the operands' full precision
    # (symmetric matrix, expected number of eigenvectors, whether float32 is allowed)
    compute_eigenpairs: Callable[[Array, float, bool], Eigenpairs] = compute_full_eigenpairs
    compute_qr_factor: Callable[[Array], Array] = lambda A: get_namespace(A).linalg.qr(A)[1]
    # The lower factor. It neither synchronizes nor raises, so its values are undefined on failure.
    cholesky: Callable[[Array], Array] = _cholesky_or_nan
    solve_lower: Callable[[Array, Array], Array] = _solve_or_nan  # (lower triangular matrix, rhs)
    # Zeros with the derivative of the argument, in a library that has derivatives.
    make_tangent: Callable[[Array], Array] = lambda array: get_namespace(array).zeros_like(array)
    estimate_shift: Callable[[Array, Array | None, FloatDtype], tuple[Array, Array]] = (
        estimate_shift
    )
    compute_16bit_scatter: ScatterFunction | None = None
    # Whether `compute_16bit_scatter` works on this array's device.
    supports_16bit_matmul: Callable[[Array], bool] = lambda array: True
    # Whether the projector and the other fused kernels can read this array.
    supports_kernels: Callable[[Array], bool] = lambda array: False
    # Returns project(rows, out), which writes the leading `out.shape[1]` scores to the row-major
    # `out`, and returns partial sums of the squares of all scores.
    make_projector: Callable[[AffineMap], Callable[[Array, Array], Array]] | None = None
    # `left.mT @ right` for stacks of 16-bit slabs, on tensor cores, with a float32 result.
    multiply_slabs: Callable[[Array, Array], Array] | None = None
    can_multiply_slabs: Callable[[Array], bool] = lambda X: get_dtype_name(X.dtype) == "float16"
    # (template, matrix size) -> the eigensolver on the template's device, if it has one.
    get_eigensolver: Callable[[Array, int], QueuedEigensolver | None] | None = None


@dataclasses.dataclass(frozen=True)
class Runtime:
    """Threads, devices, autograd modes and memory."""

    enter_compute_context: Callable[[Array], AbstractContextManager[object]] = ignore_float_errors
    get_compute_view: Callable[[Array], Array] = lambda array: array
    # A host copy of an array that was created outside the active function transforms.
    copy_constant: Callable[[Array], np.ndarray] = to_numpy
    # Whether a compiler or function transform is active, so that new arrays may be symbolic.
    is_traced: Callable[[Array], bool] = lambda array: False
    # Whether autograd or a tracer records the operations on this array.
    is_autograd_tracked: Callable[[Array], bool] = lambda array: False
    # (array, whether its results require gradients anyway) -> None if results can be written in
    # place. Otherwise the array must be split, and the blocks' results concatenated.
    get_block_splitter: Callable[[Array, bool], BlockSplitter | None] = lambda array, _: None
    # Runs the task on each worker's range of rows, and returns the results in row order.
    run_parallel: Callable[[BlockTask, BlockSchedule], list[Any]] = run_sequentially
    # A context for products of this many flops, in which small ones do not wake BLAS's threads.
    limit_threads_if_small: Callable[[int], AbstractContextManager[object]] = nullcontext
    get_free_memory: Callable[[Array], float] = lambda array: math.inf
    # Starts copying a float64 vector to the host, and returns a function that waits for the copy.
    start_download: Callable[[Array], Callable[[], np.ndarray]] = lambda x: partial(to_numpy, x)
    # Waits for the work that is queued on the array's GPU. It is None for other devices.
    synchronize: Callable[[Array], object] | None = None
    # Whether a CUDA graph is being captured, which forbids copies to the host.
    is_capturing_graph: Callable[[], bool] = lambda: False
    # On an NVIDIA GPU: the index of the array's device, and the handle of its current stream.
    get_cuda_stream: Callable[[Array], tuple[int, int] | None] = lambda array: None


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The measured constants that choose among equivalent algorithms."""

    block_bytes: int = 64 << 20  # of a block of rows that is multiplied by itself
    thin_block_bytes: int = 64 << 20  # of one that is multiplied by a thin matrix
    # None disables float32 matmuls, which some libraries silently compute in fewer bits.
    float32_rounding: RoundingErrorBound | None = None
    min_float32_flops: int = 0  # up to this, float64 is as fast as float32
    flops_per_millisecond: float = 9e7  # of a thin product, measured on two x86 cores
    # Per flop, of the fastest square product over a thin one. It is 0.5 without `syrk`.
    square_product_speedup: float = 0.5
    # The matrix sizes from which these iterations for the leading eigenpairs are tried.
    min_lanczos_size: float = math.inf
    min_chebyshev_size: float = math.inf
    max_eigh_size: float = math.inf  # the largest matrix that the library's `eigh` accepts
    min_fused_elements: float = math.inf  # the input size that amortizes a fused kernel's setup
    min_compiled_flops: float = 0  # the n * d * d that amortizes loading a compiler
    # How many float16 rows average out rounding errors as well as one row of the 16-bit scatter.
    effective_row_factor: float = 1


class Backend(NamedTuple):
    ops: Operations
    runtime: Runtime
    tuning: Tuning

    def get_rounding_bound(self, dtype: FloatDtype) -> RoundingErrorBound:
        """Return the bound for `ops.matmul` in `dtype`, or a conservative one if it is unknown."""
        bound = self.tuning.float32_rounding or SEQUENTIAL_SUM_ROUNDING
        return bound if dtype == "float32" else RoundingErrorBound(bound.bias * 2.0**-29, 0.0)

    def replace(self, **changes: Any) -> "Backend":
        """Return a copy with the named fields of `ops`, `runtime` and `tuning` replaced."""
        records: list[Any] = []
        for record in self:
            fields = {name: changes.pop(name) for name in vars(record) if name in changes}
            records.append(dataclasses.replace(record, **fields))
        assert not changes, f"unknown backend fields: {list(changes)}"
        return Backend(*records)


# For any other library, whose arrays may be symbolic or immutable, as JAX's are.
GENERIC_BACKEND = Backend(Operations(), Runtime(), Tuning()).replace(
    is_traced=lambda array: get_array_device(array) is None,
    get_block_splitter=lambda array, _: None if is_writeable_array(array) else _split_rows,
)
