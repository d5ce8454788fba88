"""Variational Bayesian factor analysis, for data that does not determine a full covariance.

Each iteration regresses every row on the loadings and then every column on the factors, over the
observed entries alone, so missing entries do not slow it. The loadings have a Gaussian prior, whose
covariance is fitted and so removes superfluous factors. See Ilin and Raiko, "Practical approaches
to principal component analysis in the presence of missing values" (2010).

The PCA is then that of the model's expected moments, or of the rows that it completes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from anypca._backends import require_memory
from anypca._backends.arrays import (
    Array,
    astype,
    convert_like,
    divide_or_zero,
    get_namespace,
    get_working_dtype,
    rsqrt_or_zero,
)
from anypca._inputs import MissingValueSource
from anypca._inputs.source import BlockMap, RowMap
from anypca._missing.em import (
    AndersonAccelerator,
    TermFunction,
    iter_em_steps,
    sum_terms_over_row_blocks,
)
from anypca._missing.observed import ObservedColumnStats
from anypca._missing.variational import (
    FactorInference,
    Posterior,
    SufficientStats,
    compute_evidence_bound,
    compute_factor_reliability,
    compute_sufficient_stats,
    get_packed_indices,
    pack_triangles,
    unpack_triangles,
    update_posterior,
)
from anypca._stats.factor_model import MIN_FITTED_NOISE, MIN_NOISE, ColumnScaler, iter_row_batches
from anypca._stats.moments import MomentStatistics

# The gain in the evidence lower bound, per observed entry and over two iterations, at which the
# iteration stops. It is multiplied by the pairs' coverage, without which convergence is slow.
BOUND_TOLERANCE, MIN_BOUND_TOLERANCE = 3e-3, 3e-5
# The passes of subspace iteration that give the initial loadings, and the initial noise.
INITIAL_PASSES, INITIAL_NOISE = 3, 0.1
# A factor is removed if it is not significant, or the data determine under this fraction of it.
# Noise can mask a factor, so none is removed while the log noise falls by STABLE_NOISE_DECREASE.
MIN_RELIABILITY, STABLE_NOISE_DECREASE = 0.1, 0.1
# Rows of this many entries or fewer count twice. In simulations that was the least biased.
SPARSE_ROW_ENTRIES = 5
# A first attempt has this many more factors than the initial eigenvalues show.
EXTRA_FACTORS = 2
# An initial eigenvalue shows a factor if it is this many times the noise's, or the next one.
SIGNAL_RATIO = 1.5
# Residuals that would need a larger gain than this are only rounding error.
MAX_RESIDUAL_GAIN = 10


def fit_factor_posterior(
    source: MissingValueSource, stats: ObservedColumnStats, rank: int, coverage: float
) -> tuple[Posterior, SufficientStats]:
    """Return a posterior of at most `rank` factors that maximizes the evidence, and its sums.

    `coverage` is that of `PairCounts`.
    """
    size = 32 * len(stats.varying_columns) * (rank + 1) ** 2
    hint = "Pass a smaller n_components or variance."
    require_memory(np.empty(0), size, f"Estimating missing values with {rank} factors", hint)
    loadings, signal_count = _compute_initial_loadings(source, stats, rank)
    if (reduced_rank := signal_count + EXTRA_FACTORS) <= 0.7 * rank:
        posterior, sums = _maximize_evidence_bound(
            source, stats, loadings[:, :reduced_rank], coverage
        )
        if posterior.rank < reduced_rank:  # so no more factors would have been kept
            return posterior, sums
    return _maximize_evidence_bound(source, stats, loadings, coverage)


def _maximize_evidence_bound(
    source: MissingValueSource, stats: ObservedColumnStats, loadings: np.ndarray, coverage: float
) -> tuple[Posterior, SufficientStats]:
    d, rank = loadings.shape
    # The bound understates the evidence for a factor that a row's few entries leave uncertain, and
    # would remove true ones. So such rows count up to twice, if there are more rows than columns.
    sparsity = min(SPARSE_ROW_ENTRIES / (d * (1 - stats.missing_fraction)), 1)
    row_weight = stats.row_weight / (1 + sparsity * max(1 - d / stats.sample_size, 0))
    row_counts = stats.weight_sums[stats.varying_columns] / row_weight
    tolerance = max(BOUND_TOLERANCE * coverage, MIN_BOUND_TOLERANCE) * row_counts.sum()

    loadings = loadings / np.maximum(np.linalg.norm(loadings, axis=1, keepdims=True), MIN_NOISE)
    coefficients = np.pad(loadings, ((0, 0), (1, 0)))
    covariances = np.tile(pack_triangles(MIN_NOISE * np.eye(rank + 1)[None]), (d, 1))
    posterior = update = Posterior(coefficients, covariances, np.full(d, INITIAL_NOISE))
    accelerator, bounds, entropy = AndersonAccelerator(), [-np.inf] * 2, -np.inf
    for iteration in iter_em_steps():
        sums = compute_sufficient_stats(source, stats, posterior, row_weight)
        bound = compute_evidence_bound(posterior, entropy, sums, row_counts)
        if posterior is not update and not bound >= bounds[-1]:  # the extrapolation overshot
            posterior = update
            accelerator.restart_with_backoff()
            continue
        if abs(bound - bounds[-2]) < tolerance:
            break
        bounds.append(bound)
        update, entropy = update_posterior(posterior, sums, row_counts)
        reliability = compute_factor_reliability(update, sums, stats.missing_fraction)
        is_kept = reliability.is_significant & (reliability.fractions > MIN_RELIABILITY)
        is_stable = np.mean(np.log(posterior.noise / update.noise)) < STABLE_NOISE_DECREASE
        if iteration < 2:
            posterior = update
        elif is_stable and not is_kept.all() and update.loadings.any():
            posterior = update = _prune_factors(update, reliability.directions, is_kept)
            accelerator = AndersonAccelerator()
            entropy = np.linalg.slogdet(unpack_triangles(update.covariances))[1].sum() / 2
        else:
            posterior = _extrapolate_posterior(accelerator, posterior, update, row_counts)
    return posterior, sums


def _compute_initial_loadings(
    source: MissingValueSource, stats: ObservedColumnStats, rank: int
) -> tuple[np.ndarray, int]:
    """Return the (d, rank) loadings of the zero-filled rows, and how many exceed the noise."""
    d = len(stats.varying_columns)
    product = np.random.default_rng(0).standard_normal((d, rank))
    for _ in range(INITIAL_PASSES):
        basis = np.linalg.qr(product)[0]
        make_terms = partial(_make_covariance_product_function, basis)
        weight, product = sum_terms_over_row_blocks(source, stats.scaling, make_terms)
        product = product / weight
    values, vectors = np.linalg.eigh(basis.T @ product)
    loadings = product @ vectors / np.sqrt(np.maximum(values, MIN_NOISE * values[-1]))
    noise = ((1 - stats.missing_fraction) * d - values.sum()) / max(d - rank, 1)
    noise_edge = noise * (1 + (d / stats.counts.n_nonzero) ** 0.5) ** 2
    values = np.maximum(values[::-1], MIN_NOISE)
    signal_count = int(np.count_nonzero(values > SIGNAL_RATIO * noise_edge))
    # Unequal noise puts eigenvalues over that edge too, but leaves no eigengap among them.
    if len(eigengaps := np.flatnonzero(values[:-1] > SIGNAL_RATIO * values[1:])):
        signal_count = min(signal_count, int(eigengaps[-1]) + 1)
    return loadings[:, ::-1], signal_count


def _make_covariance_product_function(basis: np.ndarray, template: Array) -> TermFunction:
    basis = convert_like(basis, template)
    return lambda rows, missing, weights: [rows.T @ (rows @ basis * weights[:, None])]


def _prune_factors(posterior: Posterior, directions: np.ndarray, is_kept: np.ndarray) -> Posterior:
    """If none is kept, one remains with loadings of zero, which the iteration leaves at zero."""
    basis = np.pad(directions[:, is_kept] if is_kept.any() else directions[:, :1], (1, 0))
    basis[0, 0] = 1
    coefficients = posterior.coefficients @ basis
    covariances = basis.T @ unpack_triangles(posterior.covariances) @ basis
    if not is_kept.any():
        coefficients[:, 1:] = covariances[:, 0, 1:] = 0
    return Posterior(coefficients, pack_triangles(covariances), posterior.noise)


def _extrapolate_posterior(
    accelerator: AndersonAccelerator, previous: Posterior, update: Posterior, row_counts: np.ndarray
) -> Posterior:
    """Extrapolate the coefficients and the log noise, in the metric of their information."""
    old = np.column_stack([previous.coefficients, np.log(previous.noise)])
    new = np.column_stack([update.coefficients, np.log(update.noise)])
    residual = (new - old) * row_counts[:, None] ** 0.5
    residual[:, :-1] *= (2 / update.noise[:, None]) ** 0.5
    if (proposal := accelerator.extrapolate_update(new, residual)) is None:
        return update
    noise = np.exp(np.clip(proposal[:, -1], np.log(MIN_FITTED_NOISE), new[:, -1] + 1))
    return Posterior(proposal[:, :-1], update.covariances, noise)


def compute_posterior_moments(
    source: MissingValueSource, stats: ObservedColumnStats, posterior: Posterior
) -> MomentStatistics:
    """Return the expected moments of the complete rows."""
    make_terms = partial(_make_moment_term_function, posterior)
    weight, sums, products = sum_terms_over_row_blocks(source, stats.scaling, make_terms)
    mean = sums / weight
    missing_fractions = np.maximum(1 - stats.weight_sums[stats.varying_columns] / weight, 0)
    noise = np.diag(missing_fractions * posterior.predictive_noise)
    return stats.unstandardize_moments(mean, products / weight - np.outer(mean, mean) + noise)


def _make_moment_term_function(posterior: Posterior, template: Array) -> TermFunction:
    xp, inference = get_namespace(template), FactorInference(posterior, template)
    coefficients = convert_like(posterior.coefficients.T, template)

    def compute_terms(rows: Array, missing: Array, weights: Array) -> list[Array]:
        sums = products = 0.0
        for batch, means, roots, _ in inference.infer_factors(rows, missing):
            sqrt_weights = xp.sqrt(weights[batch])[:, None]
            imputed = xp.where(missing[batch, :], means @ coefficients, rows[batch, :])
            imputed *= sqrt_weights
            sums += sqrt_weights[:, 0] @ imputed
            products += imputed.T @ imputed
            mask = astype(missing[batch, :], "float64") * sqrt_weights
            for part in iter_row_batches(mask, posterior.coefficients.size):
                # The products of these rows are the covariance of the missing entries' signal.
                errors = (roots[part, :, :] @ coefficients[1:, :]) * mask[part, None, :]
                errors = xp.reshape(errors, (-1, rows.shape[1]))
                products += errors.T @ errors
        return [sums, products]

    return compute_terms


class CompletionMap(RowMap):
    """Imputes rows and restores their variance. With `center`, it subtracts the observed mean.

    With few rows, noise adds to every eigenvalue, so the complete data's can be matched only by
    rows that are as noisy. The residuals of the observed entries are amplified to make them so.
    """

    output_labels, is_differentiable = (), False

    def __init__(
        self,
        source: MissingValueSource,
        stats: ObservedColumnStats,
        posterior: Posterior,
        sums: SufficientStats,
        *,
        center: bool,
    ) -> None:
        self.output_width = len(stats.mean)
        self.input_spec = len(stats.mean), "features"
        self._posterior, self._scaling = posterior, stats.scaling
        self._offset = 0 * stats.mean if center else stats.mean
        fractions = stats.weight_sums[stats.varying_columns] / stats.counts.weight_sum
        self._entry_weights = 1 / fractions / len(fractions)
        self._fill_coefficients = _undo_posterior_shrinkage(posterior, sums, fractions.mean())

        weight, *terms = sum_terms_over_row_blocks(
            source, stats.scaling, self._make_gain_term_function
        )
        signal_squares, cross, squares = (term / weight for term in terms)
        # The gain g gives signal + g * residual the column's expected mean square.
        rows, columns = get_packed_indices(posterior.rank + 1)
        missing_moments = (sums.moments - sums.column_moments) / sums.moments[0, 0]
        missing_moments *= posterior.compute_second_moments()
        expected_squares = missing_moments @ (2.0 - (rows == columns)) + fractions
        expected_squares += (1 - fractions) * posterior.noise
        discriminant = np.maximum(cross**2 + squares * (expected_squares - signal_squares), 0)
        gain = divide_or_zero(np.sqrt(discriminant) - cross, squares)
        self._gain = np.clip(gain, 1, MAX_RESIDUAL_GAIN)

    def create_block_map(self, X: Array, dtype: Any, template: Array) -> BlockMap:
        scaler, split_rows = (
            ColumnScaler(self._scaling, template),
            self._make_signal_residual_splitter(template),
        )
        gain, offset = convert_like(self._gain, template), convert_like(self._offset, template)

        def complete_block(block: Array) -> Array:
            if not block.shape[0]:
                return astype(block, get_working_dtype(block))
            signal, residual = split_rows(*scaler.standardize(block))
            return scaler.restore_units(signal + gain * residual) + offset

        return complete_block

    def _make_signal_residual_splitter(
        self, template: Array
    ) -> Callable[[Array, Array], tuple[Array, Array]]:
        """Return the function that splits standardized rows into their signal and residual."""
        xp, inference = get_namespace(template), FactorInference(self._posterior, template)
        coefficients = convert_like(self._posterior.coefficients.T, template)
        fill_coefficients = convert_like(self._fill_coefficients.T, template)
        entry_weights = convert_like(self._entry_weights, template)

        def split_rows(rows: Array, missing: Array) -> tuple[Array, Array]:
            means = xp.concat([batch.means for batch in inference.infer_factors(rows, missing)])
            fitted, observed = means @ coefficients, astype(~missing, "float64")
            # A row with fewer entries than average needs more gain, or its noise is too small.
            row_gain = rsqrt_or_zero(observed @ entry_weights)[:, None]
            signal = xp.where(missing, means @ fill_coefficients, fitted)
            return signal, (rows - fitted) * observed * row_gain

        return split_rows

    def _make_gain_term_function(self, template: Array) -> TermFunction:
        split_rows = self._make_signal_residual_splitter(template)

        def compute_terms(rows: Array, missing: Array, weights: Array) -> list[Array]:
            signal, residual = split_rows(rows, missing)
            return [weights @ term for term in (signal**2, signal * residual, residual**2)]

        return compute_terms


def _undo_posterior_shrinkage(
    posterior: Posterior, sums: SufficientStats, observed_fraction: float
) -> np.ndarray:
    """Return coefficients for the missing entries that give each factor its expected variance.

    A posterior mean lacks the uncertain part of that variance. Amplified residuals restore all of
    it but (1 - sqrt(observed_fraction)) ** 2, to first order.
    """
    fractions, _, vectors = compute_factor_reliability(posterior, sums, 1 - observed_fraction)
    deficits = (1 - observed_fraction**0.5) ** 2 * (1 / np.maximum(fractions, MIN_RELIABILITY) - 1)
    gains = 1 + (np.sqrt(1 + deficits) - 1) / max(1 - observed_fraction, 1e-9)
    coefficients = posterior.coefficients.copy()
    coefficients[:, 1:] = coefficients[:, 1:] @ (vectors * gains) @ vectors.T
    return coefficients
