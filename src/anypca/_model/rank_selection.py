"""Choosing the number of components from the data: Horn's parallel analysis, and Minka's rule."""

from dataclasses import replace

import numpy as np

from anypca._backends import require_memory
from anypca._backends.arrays import divide_or_zero
from anypca._inputs import MomentSource, RowSource
from anypca._inputs.labeled import results_to_numpy
from anypca._linalg.eigh import compute_eigvalsh
from anypca._model.ppca import choose_rank_by_evidence
from anypca._model.reconstruction import CenteringMap
from anypca._model.state import ModelState
from anypca._options import RankRule, Target

# A component is kept if its variance exceeds this percentile of the shuffled data's.
PERCENTILE = 95
# Shuffling stops once every deciding variance is this many standard deviations from its threshold.
DECISIVE_DEVIATIONS = 4.0
SHUFFLES_PER_ROUND = 20
MAX_SHUFFLES = 200


def validate_parallel_analysis(source: object, weights: object) -> None:
    """Raise before the rows are read, if n_components="parallel" could not be applied to them."""
    if weights is not None or not isinstance(source, RowSource):
        raise ValueError(
            'n_components="parallel" shuffles each column, so it needs all the rows at once and no '
            'weights. Pass one array or frame, or use n_components="mle".'
        )
    n, d = source.shape
    hint = 'Use n_components="mle", or fewer rows.'
    require_memory(np.empty(0), 16 * n * d, "The shuffled rows", hint)


def truncate_by_rule(
    rule: RankRule,
    full_state: ModelState,
    sample_size: float,
    source: MomentSource,
    center: bool,
    is_rare: np.ndarray | None = None,
) -> ModelState:
    """`full_state` has every component with variance. `is_rare` marks rarely observed columns."""
    if rule == "mle":
        k = choose_rank_by_evidence(full_state, sample_size, is_rare)
    else:
        assert isinstance(source, RowSource)  # by validate_parallel_analysis
        k = _choose_rank_by_parallel_analysis(full_state, source, center)
    return full_state.truncate(Target(max(k, 1), None))


def _choose_rank_by_parallel_analysis(state: ModelState, source: RowSource, center: bool) -> int:
    """Count the leading variances that exceed those of the data with each column shuffled."""
    features, error_ratio = _load_standardized_features(state, source)
    (d, n), variances = features.shape, state.spectrum.variances
    rng, null_spectra = np.random.default_rng(0), list[np.ndarray]()
    while True:
        for _ in range(SHUFFLES_PER_ROUND):
            rng.permuted(features, axis=1, out=features)
            product = features @ features.T if n >= d else features.T @ features
            np.fill_diagonal(product, product.diagonal() / error_ratio)
            values = compute_eigvalsh(product, source.work_template)[::-1] * error_ratio
            null_spectra.append(values[: len(variances)] / state.divisor)
        margin = variances - np.percentile(null_spectra, PERCENTILE, axis=0)
        if not center:  # shuffling keeps the mean, which is then the first component
            margin[0] = np.inf
        k = int(np.cumprod(margin > 0).sum())
        is_decided = np.abs(margin) >= DECISIVE_DEVIATIONS * np.std(null_spectra, axis=0)
        if is_decided[: k + 1].all() or len(null_spectra) >= MAX_SHUFFLES:
            return k


def _load_standardized_features(state: ModelState, source: RowSource) -> tuple[np.ndarray, float]:
    """Return the (d, n) standardized data, and how much missing values inflate its covariances.

    The second is the ratio of the covariances' standard errors with and without them.
    """
    standardization = state.standardization
    # A model's map centers large integers before it rounds them, which converting X would not.
    centering = CenteringMap(replace(state, is_highest_precision=True))
    centered = source.transform_rows(centering, "float64")
    features = np.array(results_to_numpy(centered).T, order="C")
    del centered
    if standardization.multiplier is not None:
        features *= standardization.multiplier[:, None]
    if not (is_missing := np.isnan(features)).any():
        return features, 1.0

    # Missing entries become zeros, and the others are scaled to restore each column's variance.
    features[is_missing] = 0
    has_entries = ~is_missing.all(axis=0)
    features = features.compress(has_entries, axis=1)
    target_squares = standardization.standardized_variance * state.divisor
    features *= np.sqrt(divide_or_zero(target_squares, np.vecdot(features, features)))[:, None]
    missing_fraction = is_missing[~is_missing.all(axis=1)][:, has_entries].mean()
    return features, (1 - missing_fraction) ** -0.5
