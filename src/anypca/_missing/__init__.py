"""`missing="estimate"`: the PCA of the complete data, given entries that are missing at random."""

from dataclasses import replace
from typing import Any

import numpy as np

from anypca._accuracy import DtypeRangeError
from anypca._backends import enter_compute_context, get_backend
from anypca._blockwise.integers import add_offset_to_split_mean
from anypca._blockwise.reader import MissingValueError
from anypca._inputs import MissingValueSource, MomentSource
from anypca._missing.em import EMConvergenceError
from anypca._missing.factor_analysis import (
    CompletionMap,
    compute_posterior_moments,
    fit_factor_posterior,
)
from anypca._missing.full_covariance import MIN_PAIR_FRACTION, fit_full_covariance
from anypca._missing.observed import (
    ObservedColumnStats,
    PairCounts,
    compute_observed_stats,
    count_observed_pairs,
    format_column_labels,
    require_co_observed_columns,
    require_enough_observed_entries,
)
from anypca._missing.variational import compute_factor_reliability
from anypca._model.ppca import build_factor_model
from anypca._model.rank_selection import truncate_by_rule
from anypca._model.state import FitResult, ModelState
from anypca._options import Options, Target
from anypca._pca import compute_pca
from anypca._stats.moments import VARIANCE_OVERFLOW_MESSAGE, MomentStatistics, require_no_underflow
from anypca._streaming.accumulator import StatisticsSource

# A full covariance predicts well if each pair of columns is observed in this many rows per column.
MIN_PAIR_ROWS_PER_COLUMN = 2
# Up to SMALL_COLUMN_COUNT columns, a factor model converges faster unless a pair of columns is
# observed in SMALL_PAIR_FRACTION of the rows.
SMALL_COLUMN_COUNT, SMALL_PAIR_FRACTION = 64, 0.25
# With more columns than this, no d x d matrix is formed.
MAX_COVARIANCE_COLUMNS = 2048
# From this many rows for each column, noise adds little to the eigenvalues of the complete data.
MIN_COVARIANCE_ROWS_PER_COLUMN = 4
# A factor model starts with twice as many factors as components, and at least this many.
MIN_FACTORS = 16


def compute_pca_with_missing(
    source: MissingValueSource, options: Options, *, with_scores: bool = False
) -> FitResult:
    """As `compute_pca`, with an imputation model. It gives no scores if any entry is missing."""
    try:
        state, scores = compute_pca(source, options, with_scores=with_scores)
    except MissingValueError:
        pass  # so that later errors are not chained to this one
    else:
        return FitResult(replace(state, imputation_model=build_factor_model(state)), scores)
    if options.center and (shifted := source.subtract_offset()):
        offset, shifted_source = shifted
        with shifted_source.enter_compute_context():
            state = compute_pca_with_missing(shifted_source, options).state
        standardization = _add_offset_to_mean(state.standardization, offset)
        factors = _add_offset_to_mean(state.imputation_model, offset)
        return FitResult(replace(state, standardization=standardization, imputation_model=factors))
    return FitResult(_fit_incomplete_rows(source, options))


def _add_offset_to_mean(parameters: Any, offset: np.ndarray) -> Any:
    shift, remainder = add_offset_to_split_mean(parameters.shift, parameters.remainder, offset)
    return replace(parameters, shift=shift, remainder=remainder)


def _fit_incomplete_rows(source: MissingValueSource, options: Options) -> ModelState:
    stats = source.map_reduce_rows(compute_observed_stats, ObservedColumnStats.merge)
    n, d = stats.counts.n_nonzero, len(stats.varying_columns)
    if stats.has_empty_rows and n < 2:
        raise ValueError(
            f"X has fewer than two rows with an observed entry ({n}). PCA needs at least two."
        )
    stats.counts.require_positive_dof()
    if not np.isfinite(stats.variance.sum()):
        raise DtypeRangeError(VARIANCE_OVERFLOW_MESSAGE)
    require_no_underflow(stats.maximum - stats.minimum, stats.variance, "float64", True)

    options = replace(options, feature_names=options.feature_names or source.names)
    if d == 0 or np.all(stats.entry_counts[stats.is_observed] == n):
        # Only whole rows, whole columns or constants are missing, and those need no estimate.
        state = _fit_source(source.to_filled_source(stats.mean, stats.has_empty_rows), options)
        return replace(state, imputation_model=build_factor_model(state, stats.is_observed))
    if not (rule := options.target.rule):
        return _fit_by_em(source, stats, options, needs_covariance=False)
    # Minka's rule needs the noise's variances without the dispersion that completed rows add.
    full_options = replace(options, target=Target(None, 1.0))
    state = _fit_by_em(source, stats, full_options, needs_covariance=rule == "mle")
    # A covariance has only the information of the rows in which both of its columns are observed.
    # But a loading has that of all its column's rows, which matters if those are few.
    observed_fraction = 1 - stats.missing_fraction
    column_size = state.sample_size.independent * observed_fraction
    sample_size = max(column_size * observed_fraction, min(column_size, d / 4))
    return truncate_by_rule(
        rule, state, sample_size, source, options.center, stats.is_rarely_observed
    )


def _fit_by_em(
    source: MissingValueSource, stats: ObservedColumnStats, options: Options, needs_covariance: bool
) -> ModelState:
    """Fit a full covariance if every pair of columns is often observed, or else a factor model."""
    columns = stats.varying_columns
    n, d = stats.counts.n_nonzero, len(columns)
    is_tall = d <= MAX_COVARIANCE_COLUMNS and n >= MIN_PAIR_ROWS_PER_COLUMN * d
    pairs = count_observed_pairs(source, stats, all_columns=is_tall)
    min_pair_fraction = SMALL_PAIR_FRACTION if d <= SMALL_COLUMN_COUNT else MIN_PAIR_FRACTION
    is_dense = (1 - stats.missing_fraction) ** 2 >= min_pair_fraction
    try:
        if is_tall and is_dense and pairs.min_count >= MIN_PAIR_ROWS_PER_COLUMN * d:
            # BLAS's threads would spin through each pass, after the host's small products.
            with get_backend(stats.mean).runtime.limit_threads_if_small(d**3):
                moments, factors = fit_full_covariance(source, stats, options, pairs.min_count)
            return replace(_fit_moments(source, moments, options), imputation_model=factors)
        require_co_observed_columns(pairs, np.ones((1, d)), 1, stats, options.feature_names)
        uses_covariance = needs_covariance or (is_tall and n >= MIN_COVARIANCE_ROWS_PER_COLUMN * d)
        return _fit_by_factor_analysis(source, stats, options, pairs, uses_covariance)
    except EMConvergenceError as error:
        rarest = columns[np.argsort(stats.entry_counts[columns], kind="stable")[:3]]
        raise RuntimeError(
            f'missing="estimate" {error}. Drop the columns of X with the fewest observed entries, '
            f"starting with {format_column_labels(rarest, options.feature_names)}."
        ) from None


def _fit_by_factor_analysis(
    source: MissingValueSource,
    stats: ObservedColumnStats,
    options: Options,
    pairs: PairCounts,
    uses_covariance: bool,
) -> ModelState:
    max_rank = max(min(stats.counts.n_nonzero // 2, len(stats.varying_columns) - 1), 1)
    rank = min(max(2 * (options.target.n_components or 0), MIN_FACTORS), max_rank)
    while True:
        posterior, sums = fit_factor_posterior(source, stats, rank, pairs.coverage)
        if uses_covariance:
            moments = compute_posterior_moments(source, stats, posterior)
            state = _fit_moments(source, moments, options)
        else:
            row_map = CompletionMap(source, stats, posterior, sums, center=options.center)
            state = _fit_source(source.transform_to_source(row_map, stats.has_empty_rows), options)
            if options.center:  # the completed rows exclude the observed mean
                residual = state.standardization
                standardization = replace(residual, shift=stats.mean, remainder=residual.mean)
                state = replace(state, standardization=standardization)
        k = len(state.spectrum.variances)
        required_rank = min(2 * k, max_rank)
        if required_rank <= 1.25 * rank or posterior.rank < rank:
            break
        rank = min(required_rank, 3 * rank)
    loadings, noise = posterior.loadings, posterior.predictive_noise
    require_co_observed_columns(
        pairs, loadings, min(k, posterior.rank), stats, options.feature_names
    )
    reliability = compute_factor_reliability(posterior, sums, stats.missing_fraction)
    require_enough_observed_entries(state, stats, int(reliability.is_significant.sum()))
    factors = stats.unstandardize_factors(posterior.coefficients[:, 0], loadings, noise)
    return replace(state, imputation_model=factors)


def _fit_moments(source: MomentSource, moments: MomentStatistics, options: Options) -> ModelState:
    """Return the PCA of `moments`, with the dtype, device and feature names of `source`."""
    source = StatisticsSource(moments, source.working_dtype, source.result_template, source.names)
    with enter_compute_context(moments.covariance):
        return compute_pca(source, replace(options, solver="auto")).state


def _fit_source(source: MomentSource, options: Options) -> ModelState:
    with source.enter_compute_context():
        return compute_pca(source, options).state
