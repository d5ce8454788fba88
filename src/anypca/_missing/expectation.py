"""The E-step for a Gaussian of any covariance: shrink the covariance, then impute and sum."""

from functools import partial
from typing import NamedTuple

import numpy as np

from anypca._backends import get_backend
from anypca._backends.arrays import Array, FloatDtype, astype, convert_like, get_namespace, to_numpy
from anypca._inputs import MissingValueSource
from anypca._linalg.eigh import compute_eigh
from anypca._missing.em import TermFunction, sum_terms_over_row_blocks
from anypca._missing.observed import ObservedColumnStats
from anypca._stats.factor_model import MIN_NOISE, PrecisionImputer

# Under this many entries, exact solves for every row are as fast as the approximations below.
MIN_APPROXIMATE_ENTRIES = 15_000
# The missing entries' covariance costs several times what their mean does, and depends only on
# their pattern. So it is sampled from this many rows, over the minimum and mean pair fractions.
PATTERN_SAMPLE_ROWS = 40
# Float32 resolves the noise of a whitened covariance up to this trace.
MAX_FLOAT32_TRACE = 3e6
# A loose bound on a conjugate-gradient estimate's squared error, over its conditional variance.
CG_TOLERANCE = 0.04
# An iteration costs about a twentieth of the exact solves, at 60 missing entries in 300 columns.
# So the iterations end when about this fraction of the rows is unconverged.
MAX_CG_ITERATIONS, CG_UNCONVERGED_FRACTION = 24, 0.01
# Eigenvalues within this fraction of the median are replaced by it, well inside CG_TOLERANCE.
MEDIAN_CLUSTER_WIDTH = 0.1


class ShrunkCovariance(NamedTuple):
    """Columns that are divided by `scale` have covariance `vectors @ diag(values) @ vectors.T`."""

    scale: np.ndarray
    values: np.ndarray  # ascending, from 1
    vectors: np.ndarray


def shrink_covariance(
    covariance: np.ndarray, n: float, previous: ShrunkCovariance | None, template: Array
) -> ShrunkCovariance:
    """Return the estimate that best predicts new rows, from the sample `covariance` of `n` rows.

    Eigenvalues are shrunk in the units that give every column the same noise. Each call refines
    the `previous` estimate of those units. The eigensolver runs on `template`'s device.
    """
    covariance = covariance + np.diag(MIN_NOISE * covariance.diagonal())
    # A column's variance given the others is its noise, plus some of its signal.
    conditional_variance = 1 / np.abs(np.linalg.inv(covariance).diagonal())
    noise_ratio = 1.0 if previous is None else previous.vectors**2 @ (1 / previous.values)
    scale = np.sqrt(conditional_variance * noise_ratio)
    values, vectors = compute_eigh(covariance / scale / scale[:, None], template)
    values = _shrink_eigenvalues(np.maximum(values, 1 / len(values) / 2), n)
    return ShrunkCovariance(scale * values[0] ** 0.5, values / values[0], vectors)


def _shrink_eigenvalues(values: np.ndarray, n: float) -> np.ndarray:
    """Undo the dispersion that sampling adds, by Ledoit and Wolf's quadratic-inverse shrinkage."""
    d = len(values)
    ratio, inverse = d / n, 1 / values
    # The second term is the eigenvalues' own sampling error, which matters if they are few.
    bandwidth = (ratio**0.7 / d**0.35 + 2 / n**0.5) * inverse
    kernel = np.mean(inverse / (inverse - inverse[:, None] + 1j * bandwidth), axis=1)
    return _pool_adjacent_violators(values / np.abs(1 - ratio + ratio * kernel) ** 2)


def _pool_adjacent_violators(values: np.ndarray) -> np.ndarray:
    """Replace each descending run by its mean. Two values that swapped would oscillate in EM."""
    sums, counts = list[float](), list[int]()
    for total in values.tolist():
        count = 1
        while sums and sums[-1] / counts[-1] > total / count:
            total += sums.pop()
            count += counts.pop()
        sums.append(total)
        counts.append(count)
    return np.repeat(np.divide(sums, counts), counts)


def compute_expected_moments(
    source: MissingValueSource,
    stats: ObservedColumnStats,
    mean: np.ndarray,
    model: ShrunkCovariance,
    pair_fraction: float,
    stride: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and covariance of every `stride`-th row, in the units of `stats.scaling`."""
    scaling, n = stats.scaling, stats.counts.n_nonzero
    scaling.remainder[scaling.columns] = mean * scaling.scale[scaling.columns]
    scaling.scale[scaling.columns] *= model.scale
    dtype: FloatDtype = "float64"
    sample_fraction = 1.0
    if n * len(mean) >= MIN_APPROXIMATE_ENTRIES:
        sample_rows = PATTERN_SAMPLE_ROWS / pair_fraction / (1 - stats.missing_fraction) ** 2
        sample_fraction = sample_rows / n * max(stride / 2, 1)
        has_float32 = get_backend(source.work_template).tuning.float32_rounding is not None
        if has_float32 and model.values.sum() <= MAX_FLOAT32_TRACE:
            dtype = "float32"
    make_terms = partial(_make_e_step_term_function, model, sample_fraction, dtype)
    weight, sums, products, variances = sum_terms_over_row_blocks(
        source, scaling, make_terms, stride, dtype
    )
    offset = sums / weight
    covariance = (products + np.diag(variances)) / weight - np.outer(offset, offset)
    return mean + offset * model.scale, covariance * model.scale * model.scale[:, None]


def _make_e_step_term_function(
    model: ShrunkCovariance, sample_fraction: float, dtype: FloatDtype, template: Array
) -> TermFunction:
    xp, matmul = get_namespace(template), get_backend(template).ops.matmul
    precision_root = convert_like(model.vectors / model.values**0.5, template)
    exact = PrecisionImputer(precision_root @ precision_root.T)
    iterative = ConjugateGradientImputer(model, exact) if dtype == "float32" else None

    def compute_terms(rows: Array, missing: Array, weights: Array) -> list[Array]:
        missing = missing & (weights[:, None] > 0)  # so that a row of weight 0 costs nothing
        mask = astype(missing, dtype)
        counts = to_numpy(matmul(mask, xp.ones_like(mask[:1, :]).T))[:, 0]
        if iterative is None:
            imputed = exact.impute_rows(rows, missing)
        else:
            imputed = iterative.impute_rows(rows, missing, mask, counts)
        max_weight = float(xp.max(weights)) or 1.0  # float32 has the range only of relative weights
        relative_weights = to_numpy(weights) / max_weight
        sampled_weights = _compute_stratified_sample_weights(
            relative_weights, counts, sample_fraction
        )
        sqrt_weights = convert_like(relative_weights[:, None] ** 0.5, rows, dtype)
        imputed *= sqrt_weights
        sums = astype(matmul(sqrt_weights.T, imputed)[0, :], "float64")
        products = astype(matmul(imputed.T, imputed), "float64")
        products += exact.sum_covariances(missing, sampled_weights)
        # Most of an entry's variance is what it would have if it were its row's only missing one.
        # That part is exact for every row, so the sample only estimates the rest.
        unsampled_weights = convert_like((relative_weights - sampled_weights)[None], rows, dtype)
        variances = astype(matmul(unsampled_weights, mask)[0, :], "float64")
        variances /= xp.linalg.diagonal(exact.precision)
        return [sums * max_weight, products * max_weight, variances * max_weight]

    return compute_terms


def _compute_stratified_sample_weights(
    weights: np.ndarray, counts: np.ndarray, fraction: float
) -> np.ndarray:
    """Return weights with which `fraction` of the rows represents all, stratified by `counts`."""
    order = np.argsort(counts, kind="stable")
    sizes = (weights * counts)[order]
    if fraction >= 1 or not sizes.any():
        return weights
    expected_draws = sizes / sizes.sum() * np.ceil(fraction * len(weights))
    draws = np.diff(np.round(np.cumsum(expected_draws)), prepend=0)
    sampled_weights = np.zeros(len(weights))
    sampled_weights[order] = weights[order] * draws / np.where(draws > 0, expected_draws, 1)
    return sampled_weights


class ConjugateGradientImputer:
    """Approximates a `PrecisionImputer` in float32, and calls it for rows that do not converge."""

    def __init__(self, model: ShrunkCovariance, exact: PrecisionImputer) -> None:
        template, median = exact.precision, np.median(model.values)
        values = model.values / median
        self._exact, self._matmul = exact, get_backend(template).ops.matmul
        self._mean_variance, self._tolerance = values.mean(), CG_TOLERANCE * median
        is_outside = np.abs(values - 1) > MEDIAN_CLUSTER_WIDTH
        vectors, values = model.vectors[:, is_outside], values[is_outside]
        # The precision is I + left @ right, and the covariance is at most I + root @ root.T.
        factors = [vectors * (1 / values - 1), vectors.T]
        if 3 * len(values) > len(vectors):
            factors = [factors[0] @ factors[1] + np.eye(len(vectors))]
        self._factors = [convert_like(factor, template, "float32") for factor in factors]
        self._root = convert_like(vectors * np.maximum(values - 1, 0) ** 0.5, template, "float32")

    def impute_rows(self, rows: Array, missing: Array, mask: Array, counts: np.ndarray) -> Array:
        """`mask` is `missing` in float32, and `counts` has its sum for each row."""
        xp = get_namespace(rows)
        max_errors = convert_like(self._tolerance * (counts[:, None] + 1), rows, "float32")
        residual = self._multiply_precision(rows, mask)  # the negative of the usual residual
        imputed, direction = rows + 0.0, residual + 0.0
        norms = _dot_rows(residual, residual)
        for _ in range(MAX_CG_ITERATIONS):
            # This overestimates the bound below in all but a few rows.
            is_unconverged = norms * float(4 * self._mean_variance) > max_errors
            if xp.count_nonzero(is_unconverged) <= int(CG_UNCONVERGED_FRACTION * len(counts)):
                break
            product = self._multiply_precision(direction, mask)
            step_size = norms / _dot_rows(direction, product)
            product *= step_size
            residual -= product
            direction *= step_size
            imputed -= direction
            previous_norms, norms = norms, _dot_rows(residual, residual)
            direction *= norms / (previous_norms * step_size)
            direction += residual
        # The error is residual @ C @ residual, for a conditional covariance C under the marginal.
        projected = self._matmul(residual, self._root)
        failed = ~to_numpy(_dot_rows(projected, projected) + norms <= max_errors)[:, 0]
        if not failed.any():
            return imputed
        indices = convert_like(np.flatnonzero(failed), rows, "int64")
        rows, missing = (xp.take(array, indices, axis=0) for array in (rows, missing))
        solved = astype(self._exact.impute_rows(astype(rows, "float64"), missing), "float32")
        order = np.where(failed, len(failed) + np.cumsum(failed) - 1, np.arange(len(failed)))
        return xp.take(xp.concat([imputed, solved]), convert_like(order, rows, "int64"), axis=0)

    def _multiply_precision(self, rows: Array, mask: Array) -> Array:
        """Return `rows @ precision` at the missing entries, and zero elsewhere."""
        product = self._matmul(rows, self._factors[0])
        if len(self._factors) > 1:
            product = self._matmul(product, self._factors[1])
            product += rows
        product *= mask
        return product


def _dot_rows(left: Array, right: Array) -> Array:
    """The result is never zero, so that a row which is already solved takes no step."""
    return get_namespace(left).vecdot(left, right)[:, None] + 1e-30
