"""The mean and covariance of dense rows, in one pass over the rows minus an estimated mean."""

from typing import NamedTuple

import numpy as np

from anypca._accuracy import DtypeRangeError
from anypca._backends import get_backend, start_download
from anypca._backends.arrays import (
    ACCUMULATION_DTYPES,
    Array,
    ComputeDtype,
    FloatDtype,
    astype,
    convert_like,
    to_numpy,
)
from anypca._backends.base import ScatterMoments
from anypca._backends.blocks import (
    MAX_PRODUCT_ROWS,
    MAX_SUM_ROWS,
    compute_cross_product,
    schedule_square_product,
    schedule_thin_product,
    sum_blocks,
    sum_column_squares,
)
from anypca._blockwise.reader import BlockReader
from anypca._stats.moments import (
    UNDERFLOW_THRESHOLD,
    VARIANCE_OVERFLOW_MESSAGE,
    MomentStatistics,
    compute_rounding_tolerance,
    find_possibly_constant,
    require_no_underflow,
)

# The rows that a sample needs for its mean to be reliably close enough to the true mean.
COVARIANCE_SAMPLE_ROWS = 32
VARIANCE_SAMPLE_ROWS = 8
# With fewer columns, any product is faster than reading its operands.
MIN_16BIT_COLUMNS = 64
# With fewer rows, the errors of rounding to 16 bits do not average out.
MIN_16BIT_ROWS = 16_384


def select_compute_dtypes(
    template: Array, dtype: FloatDtype, n: float, d: int, size: int
) -> list[ComputeDtype]:
    """Return the dtypes to try, fastest first, for a (size, size) product of (n, d) data."""
    ops, _, tuning = get_backend(template)
    flops = n * d * size
    if dtype == "float64" or not tuning.float32_rounding or flops <= tuning.min_float32_flops:
        return ["float64"]
    is_large = (
        n * tuning.effective_row_factor >= MIN_16BIT_ROWS
        and size >= d >= MIN_16BIT_COLUMNS
        and flops >= tuning.min_compiled_flops
    )
    if is_large and ops.compute_16bit_scatter and ops.supports_16bit_matmul(template):
        return ["float16", "float32", "float64"]
    return ["float32", "float64"]


class QueuedMoments(NamedTuple):
    """The results of one pass over the rows, which the host has not yet read."""

    shift: Array
    scale: Array | None
    scatter: ScatterMoments

    def list_arrays_to_download(self) -> tuple[Array, ...]:
        """Return the arrays whose host copies `validate_and_refine_moments` needs."""
        return self.shift, self.scatter.mean, self.scatter.variance, *self.scatter.diagnostics


def compute_dense_moments(
    reader: BlockReader, compute_dtype: ComputeDtype, *, full: bool, scale: bool
) -> MomentStatistics:
    """Return the moments of `reader.data`, with the covariance if `full`.

    With `scale`, each column's variance is accurate however small it is beside the others.
    """
    queued = queue_moments(reader, compute_dtype, full=full)
    vectors = start_download(*queued.list_arrays_to_download())()
    return validate_and_refine_moments(reader, compute_dtype, queued, vectors, scale=scale)


def queue_moments(reader: BlockReader, compute_dtype: ComputeDtype, *, full: bool) -> QueuedMoments:
    """Estimate the mean from a sample, and launch the pass without waiting for a GPU."""
    sample_rows = COVARIANCE_SAMPLE_ROWS if full else VARIANCE_SAMPLE_ROWS
    if compute_dtype == "float64" and reader.n <= MAX_PRODUCT_ROWS and reader.weights is None:
        shift, scale = (
            _round_to_working_precision(reader, reader.estimate_center(sample_rows)),
            None,
        )
    else:
        sample, weights = reader.read_sample(sample_rows)
        shift, scale = reader.backend.ops.estimate_shift(sample, weights, reader.working_dtype)
    return QueuedMoments(shift, scale, _compute_scatter(reader, compute_dtype, shift, scale, full))


def validate_and_refine_moments(
    reader: BlockReader,
    compute_dtype: ComputeDtype,
    queued: QueuedMoments,
    vectors: list[np.ndarray],
    *,
    scale: bool,
) -> MomentStatistics:
    """Validate the pass, and repeat it once if its shift was far from the mean."""
    dtype = ACCUMULATION_DTYPES[compute_dtype]
    full = queued.scatter.covariance is not None
    # Rounding errors grow with the squared distance from the shift to the mean. A pass for the
    # variances alone tolerates more of it, especially in float64.
    max_distance_ratio = 1.0 if full else 1e4 if dtype == "float64" else 4.0
    for is_last_attempt in (False, True):
        shift, remainder, variance, *diagnostics = vectors
        rounding = queued.scatter.estimate_rounding(*diagnostics)
        if rounding is None or not np.isfinite(variance.sum()):
            if not np.isfinite(remainder.sum()):
                reader.require_finite()
            raise DtypeRangeError(VARIANCE_OVERFLOW_MESSAGE)
        if is_last_attempt or (remainder * remainder <= max_distance_ratio * variance).all():
            break
        mean = _round_to_working_precision(reader, convert_like(shift + remainder, reader.template))
        scatter = _compute_scatter(reader, compute_dtype, mean, queued.scale, full)
        queued = queued._replace(shift=mean, scatter=scatter)
        vectors = start_download(*queued.list_arrays_to_download())()
    assert rounding is not None

    # A column whose variance does not show whether it is constant is read again.
    is_representable = variance >= UNDERFLOW_THRESHOLD[dtype]
    variation = is_representable.astype(np.float64)
    if scale or not is_representable.all():
        tolerance = compute_rounding_tolerance(shift + remainder, reader.epsilon)
        if (mask := find_possibly_constant(variance, tolerance, dtype, scale)) is not None:
            deviations = _compute_max_deviations(reader, mask, shift[mask], remainder[mask])
            variation[mask] = deviations - tolerance[mask]
    if dtype == "float32":
        require_no_underflow(variation, variance, dtype, scale)
    return MomentStatistics(
        reader.counts, shift, remainder, variance, variation, queued.scatter.covariance, rounding
    )


def sum_shifted_products(
    reader: BlockReader, dtype: FloatDtype, shift: Array, *, full: bool
) -> list[Array]:
    """Return the weighted sums of y and of outer(y, y) in float64, for each row y of X - shift.

    Unless `full`, the second has only the diagonal. `shift` must be exact in `dtype`.
    """
    backend = reader.backend
    shift = convert_like(shift, reader.template, dtype)
    max_sum_rows = MAX_SUM_ROWS if dtype == "float32" else MAX_PRODUCT_ROWS

    def compute_terms(rows: slice) -> list[Array]:
        block = astype(reader.data[rows, :], dtype) - shift
        if reader.weights is None:
            sqrt_weights = reader.xp.ones_like(block[:, :1])
        else:
            sqrt_weights = reader.get_sqrt_weight_column(rows, dtype)
            block = reader.apply_weights(block, sqrt_weights)
        sums = compute_cross_product(backend, sqrt_weights, block, max_sum_rows)[0, :]
        if full:
            return [sums, compute_cross_product(backend, block, block)]
        return [sums, sum_column_squares(backend, block, overwrite=True)]

    if full:
        schedule = schedule_square_product(backend, reader.n, reader.d, dtype)
    else:
        schedule = schedule_thin_product(backend, reader.n, reader.d, 1, dtype)
    return sum_blocks(backend, compute_terms, schedule)


def _round_to_working_precision(reader: BlockReader, mean: Array) -> Array:
    return astype(astype(mean, reader.working_dtype), "float64")


def _compute_scatter(
    reader: BlockReader, compute_dtype: ComputeDtype, shift: Array, scale: Array | None, full: bool
) -> ScatterMoments:
    backend = reader.backend
    if compute_dtype == "float16" and backend.ops.compute_16bit_scatter:
        scatter = backend.ops.compute_16bit_scatter(reader.data, shift, scale, reader.sqrt_weights)
        if scatter is not None:
            return scatter
    dtype = ACCUMULATION_DTYPES[compute_dtype]
    sums, products = sum_shifted_products(reader, dtype, shift, full=full)
    mean = sums / reader.n
    products /= reader.n
    products -= (mean[:, None] if full else mean) * mean
    variance = reader.xp.linalg.diagonal(products) if full else products
    covariance = products if full else None
    return ScatterMoments(mean, variance, covariance, lambda: backend.get_rounding_bound(dtype))


def _compute_max_deviations(
    reader: BlockReader, mask: np.ndarray, shift: np.ndarray, remainder: np.ndarray
) -> np.ndarray:
    """Return the maximum of abs(X[:, mask] - shift - remainder) over the rows with weight."""
    xp, template = reader.xp, reader.template
    indices = convert_like(np.flatnonzero(mask), template, "int64")
    shift, remainder = convert_like(shift, template), convert_like(remainder, template)

    def compute_block_maximum(rows: slice) -> Array:
        block = astype(xp.take(reader.data[rows, :], indices, axis=1), "float64")
        deviations = xp.abs(block - shift - remainder)
        if reader.sqrt_weights is not None:
            deviations = xp.where(reader.sqrt_weights[rows, None] > 0, deviations, 0.0)
        return xp.max(deviations, axis=0)

    schedule = schedule_thin_product(reader.backend, reader.n, reader.d, 1, "float64")
    return to_numpy(xp.max(xp.stack(reader.map_blocks(compute_block_maximum, schedule)), axis=0))
