"""Probabilistic PCA: a model's Gaussian, and Minka's rule for its rank (`n_components="mle"`)."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from anypca._accuracy import Tolerances
from anypca._backends.arrays import Array, get_namespace, to_float, to_numpy
from anypca._model.state import ModelState
from anypca._stats.factor_model import MIN_FITTED_NOISE, MIN_NOISE, FactorModel
from anypca._stats.spectrum import Spectrum

# Relative to the largest, a float64 variance under this is rounding error.
FLOAT64_VARIANCE_RESOLUTION = 1e-15
# The number of groups of trailing variances that Minka's rule may exclude as artifacts.
MAX_ARTIFACT_GROUPS = 4
# Nonzero artifacts must be outnumbered by this factor, or they may be the noise.
NOISE_PER_ARTIFACT = 6
# The largest of equal variances can exceed the edge of their distribution, but not by this factor.
SIGNAL_MARGIN = 1.5
# Variances at the level of rounding error count as zero if the next is this many times larger.
ZERO_VARIANCE_MARGIN = 1e3


class PPCAGaussian(NamedTuple):
    """It has `variances` along `components`, and the variance `noise` in every other direction."""

    components: Array  # (k, d)
    variances: Array  # (k,)
    noise: Array  # (1,)

    @classmethod
    def from_spectrum(cls, spectrum: Spectrum, tolerances: Tolerances, d: int) -> "PPCAGaussian":
        """`d` is the number of active features."""
        xp, k = get_namespace(spectrum.components), spectrum.components.shape[0]
        d = d or spectrum.components.shape[1]
        # A direction with no variance would have no density, so it is given the floor.
        largest = to_float(spectrum.variances[0]) or 1.0
        floor = tolerances.compute_floor(to_float(spectrum.total_variance) / d, largest)
        variances = xp.where(spectrum.variances > 0, spectrum.variances, floor)
        discarded = spectrum.discarded_variance
        noise = discarded / max(d - k, 1) if discarded > 0 else floor
        return cls(spectrum.components, variances, xp.zeros_like(variances[:1]) + noise)

    def compute_log_determinant(self, d: int) -> Array:
        """In d dimensions. Any components past d have the noise's floor, so their terms cancel."""
        xp, k = get_namespace(self.components), self.components.shape[0]
        return xp.sum(xp.log(self.variances)) + (d - k) * xp.log(self.noise)


def count_active_features(state: ModelState) -> int:
    """Return the number of features that have an observed entry and a nonzero weight."""
    factors, weights = state.imputation_model, state.standardization.feature_weights
    is_observed = factors.is_observed if factors else np.ones(state.spectrum.components.shape[1])
    is_active = is_observed if weights is None else is_observed * to_numpy(weights)
    return int(np.count_nonzero(is_active))


def compute_covariance_power(state: ModelState, power: int) -> np.ndarray:
    """Return the Gaussian's covariance in the data's units for `power=1`, or its inverse for -1."""
    k, d = state.spectrum.components.shape
    vectors, variances, noise = PPCAGaussian.from_spectrum(state.spectrum, state.tolerances, d)
    noise = noise**power if k < d else 0.0
    matrix: np.ndarray = (vectors.T * (variances**power - noise)) @ vectors + noise * np.eye(d)
    scale = state.standardization.scale_divisors
    return matrix if scale is None else matrix * np.outer(scale, scale) ** power


def build_factor_model(
    state: ModelState, is_observed: np.ndarray | None = None, *, for_new_rows: bool = True
) -> FactorModel:
    """Return the Gaussian in the data's units, over the columns that `is_observed` selects.

    `for_new_rows` corrects the variances of a fit that had fewer rows than columns.
    """
    state = state.to_numpy()
    standardization, spectrum = state.standardization, state.spectrum
    if is_observed is None:
        is_observed = np.full(len(standardization.variance), True)
    d = int(is_observed.sum())
    observed_spectrum = replace(spectrum, components=spectrum.components[:d, is_observed])
    _, variances, noise = PPCAGaussian.from_spectrum(
        observed_spectrum, state.tolerances, min(count_active_features(state), d)
    )
    if len(variances) >= d:  # nothing is discarded, so the last variance serves as the noise
        noise = variances[d - 1]
    elif for_new_rows and d > state.divisor and spectrum.discarded_variance > 0:
        variances, noise = _estimate_new_row_variances(spectrum, state.divisor, d)
    if (scale := standardization.inverse_multiplier) is None:
        scale = np.ones(len(is_observed))
    loadings = np.sqrt(np.maximum(variances - noise, 0))[:, None] * spectrum.components * scale
    noise = noise * np.where(scale > 0, scale, 1) ** 2
    noise = np.maximum(noise, MIN_NOISE * standardization.variance)
    return FactorModel(
        standardization.shift,
        standardization.remainder,
        loadings * is_observed,
        noise * is_observed,
    )


def _estimate_new_row_variances(spectrum: Spectrum, n: float, d: int) -> tuple[np.ndarray, float]:
    """Return the variance of new rows along each component, and along each other direction.

    With `n` rows and more columns, the components are partly the fitted rows' noise. The spiked
    covariance model says how much (Paul, 2007).
    """
    k, ratio = len(spectrum.variances), d / n
    noise = spectrum.discarded_variance * n / max(n - k, 1) / (d - k)
    excess = np.maximum(spectrum.variances / noise - 1 - ratio, 2 * ratio**0.5)
    spikes = (excess + np.sqrt(np.maximum(excess**2 - 4 * ratio, 0))) / 2
    signal = noise * np.maximum(spikes**2 - ratio, 0) / (spikes + ratio)
    noise = (spectrum.total_variance - signal.sum()) / d
    return signal + noise, noise


def choose_rank_by_evidence(
    state: ModelState, sample_size: float, is_rare: np.ndarray | None
) -> int:
    """`state` keeps every component that has any variance, and has `sample_size` effective rows.

    Minka's rule takes the smallest variances for the noise. But a constraint among the columns, or
    a shortage of rows, leaves a few that are far under it. Those are excluded if that reveals a
    clearly larger group of equal variances.
    """
    variances = _compute_variance_to_floor_ratios(state, is_rare)
    rank = stop = _find_max_evidence_rank(variances, sample_size)
    for _ in range(MAX_ARTIFACT_GROUPS):
        candidate = _find_max_evidence_rank(variances[:stop], sample_size)
        if _is_noise_group(variances, candidate, stop, sample_size):
            return candidate
        stop = candidate
    return rank


def _is_noise_group(variances: np.ndarray, rank: int, stop: int, n: float) -> bool:
    """Return whether `variances[rank:stop]` are the noise, rather than equally strong signals."""
    artifact_count, noise_count = len(variances) - stop, stop - rank
    if not noise_count:
        return False
    has_signal = variances[rank - 1] > SIGNAL_MARGIN * _compute_noise_edge(variances[rank:stop], n)
    if variances[stop:].max(initial=1) == 1 and variances[stop - 1] > ZERO_VARIANCE_MARGIN:
        return noise_count > artifact_count and (has_signal or artifact_count == 1)
    return has_signal and noise_count > NOISE_PER_ARTIFACT * artifact_count


def _compute_noise_edge(variances: np.ndarray, n: float) -> float:
    """Return the largest variance that `n` rows would show if `variances` were all equal."""
    return float(variances.mean() * (1 + math.sqrt(len(variances) / n)) ** 2)


def _compute_variance_to_floor_ratios(state: ModelState, is_rare: np.ndarray | None) -> np.ndarray:
    """Return the variance of each dimension that the rows can span, over its rounding error.

    Each is at least 1. A column is no such dimension if it is constant, has weight 0, or `is_rare`
    and so has too uncertain a variance.
    """
    standardization, spectrum = state.standardization, state.spectrum
    variances, mean = spectrum.variances, standardization.mean
    is_used = standardization.standardized_variance > 0
    if is_rare is not None and (is_used & is_rare).any() and (is_used & ~is_rare).any():
        is_used &= ~is_rare
        loadings = spectrum.components[:, is_used] * variances[:, None] ** 0.5
        variances = np.linalg.svdvals(loadings) ** 2
    d = max(min(int(is_used.sum()), state.n_samples - bool(mean.any())), 1)
    floor = state.tolerances.compute_floor(spectrum.total_variance / d, variances[0])
    floor += FLOAT64_VARIANCE_RESOLUTION * variances[0]
    if state.working_dtype == "float32":  # float64 is often integers, exact whatever their mean
        mean = mean if standardization.multiplier is None else mean * standardization.multiplier
        floor = max(floor, np.max((2.0**-24 * mean[is_used]) ** 2, initial=0))
    if state.imputation_model:  # whose estimate does not resolve a smaller noise
        floor = max(floor, 2 * MIN_FITTED_NOISE * standardization.standardized_variance.max())
    return np.asarray(np.maximum(np.pad(variances, (0, d))[:d] / (floor or 1.0), 1))


def _find_max_evidence_rank(variances: np.ndarray, n: float) -> int:
    """By the Laplace approximation of Minka, "Automatic choice of dimensionality for PCA" (2000).

    The rank is at least 1, and otherwise leaves at least one of the descending `variances`.
    """
    d, values = len(variances), variances / variances[0]

    def sum_logs(terms: np.ndarray) -> float:
        return float(np.log(np.maximum(terms, np.finfo(float).tiny)).sum())

    evidence, log_prior, curvature = [-math.inf], 0.0, 0.0
    for k in range(1, int(np.count_nonzero(values > values[-1])) + 1):
        kept, last, noise = values[:k], values[k - 1], values[k:].mean()
        half_dof, angle_count = (d - k + 1) / 2, d * k - k * (k + 1) / 2
        log_prior += math.lgamma(half_dof) - half_dof * math.log(math.pi) - math.log(2)
        curvature += sum_logs(last - values[k:]) + sum_logs(1 / last - 1 / kept[:-1])
        log_likelihood = -n / 2 * (sum_logs(kept) + (d - k) * math.log(noise))
        log_volume = (angle_count + k) * math.log(2 * math.pi / n) - curvature
        log_volume -= (d - k) * sum_logs(1 / noise - 1 / kept)
        # The approximation diverges for variances that are closer than sampling would leave them.
        is_distinct = k == 1 or last > _compute_noise_edge(values[k:], n)
        evidence.append(log_prior + log_likelihood + log_volume / 2 if is_distinct else -math.inf)
    return max(int(np.argmax(evidence)), 1)
