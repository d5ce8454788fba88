"""EM for a Gaussian of any covariance, for data in which every pair of columns is often observed.

All moments are those of the varying columns, standardized by their observed entries.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from anypca._accuracy import TOLERANCES
from anypca._backends import get_backend
from anypca._backends.arrays import Array, astype, get_namespace
from anypca._inputs import MissingValueSource
from anypca._linalg.eigh import compute_eigh, compute_eigvalsh
from anypca._missing.em import (
    AndersonAccelerator,
    TermFunction,
    iter_em_steps,
    sum_terms_over_row_blocks,
)
from anypca._missing.expectation import (
    ShrunkCovariance,
    compute_expected_moments,
    shrink_covariance,
)
from anypca._missing.observed import ObservedColumnStats
from anypca._options import Options
from anypca._stats.factor_model import MIN_NOISE, FactorModel
from anypca._stats.moments import MomentStatistics

# The remaining relative error of a kept variance, and of the log-likelihood per entry. It falls
# toward MIN_EM_TOLERANCE under LARGE_ENTRY_COUNT entries, where iterations are cheap.
EM_TOLERANCE, MIN_EM_TOLERANCE, LARGE_ENTRY_COUNT = 0.015, 0.003, 1_000_000
# The first iterations read a sample that observes each pair of columns in
# WARMUP_ROWS_PER_COLUMN * d rows, and in at least MIN_WARMUP_ROWS.
WARMUP_ROWS_PER_COLUMN, MIN_WARMUP_ROWS, WARMUP_TOLERANCE = 4, 500, 0.1
# The model's noise is raised by the smaller of these fractions of the last kept variance and of the
# mean discarded one. Neither then moves by much, and nearly singular data converges far sooner.
KEPT_RIDGE, DISCARDED_RIDGE = 0.01, 0.03
# A variance's error is relative to itself plus this fraction of the mean variance.
EM_VARIANCE_FLOOR = 0.01
# EM is too slow if the typical pair of columns is observed in less than this fraction of the rows.
MIN_PAIR_FRACTION = 0.1
# Two residuals cannot measure a rate of convergence that is closer to 1 than this.
MAX_CONVERGENCE_RATE = 0.9


class EMIterate(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray
    sample_size: float  # the effective number of rows that they come from
    model: ShrunkCovariance | None = None  # the distribution under which they are expected


def fit_full_covariance(
    source: MissingValueSource, stats: ObservedColumnStats, options: Options, pair_count: float
) -> tuple[MomentStatistics, FactorModel]:
    """Return the expected moments of the complete rows, and the model that imputes new rows.

    Each pair of columns is observed in at least `pair_count` rows of weight `stats.row_weight`.
    """
    n, d = stats.counts.n_nonzero, len(stats.varying_columns)
    max_stride = int(pair_count / max(WARMUP_ROWS_PER_COLUMN * d, MIN_WARMUP_ROWS))
    pair_weight = pair_count * stats.row_weight
    pair_fraction = min(max(pair_weight / stats.counts.weight_sum, MIN_PAIR_FRACTION), 1.0)
    run_em = partial(_run_em, source, stats, options, pair_fraction)
    # Weights or missing entries that repeat with the stride's period would empty the sample.
    for stride in (max_stride | 1, 1) if max_stride > 2 else (1,):
        iterate, sampled_pair_weight = _estimate_pairwise_moments(source, stats, stride)
        if sampled_pair_weight >= pair_weight / stride / 2:
            break
    if stride > 1:
        iterate = run_em(iterate, stride, WARMUP_TOLERANCE)
    tolerance = max(EM_TOLERANCE * min(n * d / LARGE_ENTRY_COUNT, 1) ** 0.5, MIN_EM_TOLERANCE)
    mean, covariance, sample_size, model = run_em(iterate, 1, tolerance)
    scale, values, vectors = shrink_covariance(covariance, sample_size, model, source.work_template)
    loadings = (vectors * (values - 1) ** 0.5).T * scale
    factors = stats.unstandardize_factors(mean, loadings, scale**2)
    return stats.unstandardize_moments(mean, covariance), factors


def _estimate_pairwise_moments(
    source: MissingValueSource, stats: ObservedColumnStats, stride: int
) -> tuple[EMIterate, float]:
    """Return the moments of the pairwise-complete rows, and the smallest weight sum of a pair."""
    _, products, sums, weights = sum_terms_over_row_blocks(
        source, stats.scaling, _make_pairwise_term_function, stride
    )
    divisors = np.where(weights > 0, weights, np.inf)
    means = sums / divisors
    values, vectors = compute_eigh(products / divisors - means * means.T, source.work_template)
    # Such a matrix can be indefinite, and only the sum of its eigenvalues within that error is
    # determined. EM recovers quickly from too little noise, and slowly from too much.
    error = max(-values[0], MIN_NOISE)
    if (is_unresolved := values < 1.5 * error).any():
        values = np.where(is_unresolved, max(values[is_unresolved].mean(), error / 4), values)
    sample_size = stats.counts.effective_sample_size / stride
    return EMIterate(means.diagonal(), (vectors * values) @ vectors.T, sample_size), weights.min()


def _make_pairwise_term_function(template: Array) -> TermFunction:
    def compute_terms(rows: Array, missing: Array, weights: Array) -> list[Array]:
        sqrt_weights = get_namespace(template).sqrt(weights)[:, None]
        rows, observed = rows * sqrt_weights, astype(~missing, "float64") * sqrt_weights
        return [rows.T @ rows, rows.T @ observed, observed.T @ observed]

    return compute_terms


def _run_em(
    source: MissingValueSource,
    stats: ObservedColumnStats,
    options: Options,
    pair_fraction: float,
    iterate: EMIterate,
    stride: int,
    tolerance: float,
) -> EMIterate:
    """Iterate over every `stride`-th row, until the likelihood equations hold within `tolerance`.

    The residual of the EM map is the gradient of the likelihood, in the metric of complete data.
    The observed entries have `pair_fraction` of that information, so the error is that much larger.
    It is larger still if the residual falls slowly, as when missingness follows an observed value.
    """
    d, template = len(iterate.mean), source.work_template
    sample_size = stats.counts.effective_sample_size / stride
    accelerator, previous_gain = AndersonAccelerator(), np.inf
    variances = _compute_explained_variances(iterate.covariance, stats, options, template)
    for _ in iter_em_steps():
        k = options.target.count_components(variances, variances.sum(), TOLERANCES["float64"])
        k = min(k, d)
        mean_discarded = variances[min(k, d - 1) :].mean()
        ridge = max(min(KEPT_RIDGE * variances[k - 1], DISCARDED_RIDGE * mean_discarded), 0)
        regularized = iterate.covariance + ridge * np.eye(d)
        model = shrink_covariance(regularized, iterate.sample_size, iterate.model, template)
        mean, covariance = compute_expected_moments(
            source, stats, iterate.mean, model, pair_fraction, stride
        )

        whitener = model.vectors / model.values**0.5 / model.scale[:, None] @ model.vectors.T
        changes = 2**0.5 * (mean - iterate.mean), whitener.T @ (covariance - iterate.covariance)
        residual = np.vstack(changes) @ whitener
        gain = float(np.vdot(residual, residual)) / (4 * d)  # in log-likelihood per entry
        if gain > previous_gain:
            accelerator.restart_with_backoff()
        proposal = _extrapolate_moments(accelerator, mean, covariance, residual)
        iterate = EMIterate(*proposal, sample_size, model)
        rate = min((gain / previous_gain) ** 0.5, MAX_CONVERGENCE_RATE)
        previous_gain, previous_variances = gain + 1e-300, variances

        variances = _compute_explained_variances(iterate.covariance, stats, options, template)
        errors = np.abs(variances - previous_variances)
        errors /= variances + EM_VARIANCE_FLOOR * variances.mean()
        error = max(gain, np.mean(errors[:k] ** 2) ** 0.5, errors[:k].max() / 2)
        predicted_error = error * (1 - pair_fraction) ** 0.5 / pair_fraction
        if max(predicted_error, gain * (rate / (1 - rate)) ** 2) <= tolerance:
            break
    return EMIterate(mean, covariance, sample_size, model)  # which is exact for complete columns


def _extrapolate_moments(
    accelerator: AndersonAccelerator, mean: np.ndarray, covariance: np.ndarray, residual: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Extrapolate the Cholesky factor, which keeps the covariance positive semidefinite."""
    ridge = MIN_NOISE * np.eye(len(mean))
    factor = get_backend(covariance).ops.cholesky(covariance + ridge)
    if not np.isfinite(factor).all():
        return mean, covariance
    if (proposal := accelerator.extrapolate_update(np.vstack([mean, factor]), residual)) is None:
        return mean, covariance
    return proposal[0], proposal[1:] @ proposal[1:].T - ridge


def _compute_explained_variances(
    covariance: np.ndarray, stats: ObservedColumnStats, options: Options, template: Array
) -> np.ndarray:
    """Return the descending variances of the requested PCA, over that of its largest column."""
    variance = 1.0 * stats.is_observed if options.scale else stats.variance
    feature_weights = 1.0 if options.feature_weights is None else options.feature_weights
    variance = (variance * feature_weights)[stats.varying_columns]
    scale = np.sqrt(variance / variance.max()) if variance.any() else np.ones_like(variance)
    return compute_eigvalsh(covariance * scale * scale[:, None], template)[::-1]
