"""The control limits of T² and Q, and the out-of-sample Q to which the second is fitted.

A model overfits its own rows, so their Q is too small. With 100 rows of 1000 columns and five
components, a limit fitted to them directly flags about 40% of new rows. A model does not record
its rows or their weights, and cross-validation within the reference needs neither: it trains on as
many rows as the model's independent sample size.

Throughout, n is that sample size, and k is the number of components with positive variance.
"""

import math
from typing import Any

import numpy as np

from anypca._api import fit
from anypca._backends.global_state import FORK_LOCK
from anypca._diagnostics.distances import DistanceMap
from anypca._inputs import InputOptions, RowSource, to_source
from anypca._inputs.axis import flatten_to_rows
from anypca._inputs.frames.frame import is_frame
from anypca._inputs.labeled import results_to_numpy
from anypca._model.model import get_state
from anypca._model.state import ModelState

# From this many rows, the sampling error of Q's mean and variance adds under a tenth to a 1% rate.
LARGE_SAMPLE_ROWS = 200
FOLD_COUNT = 10
# This many held-out rows determine the limit to about 0.05 standard deviations of Q.
MAX_HELD_OUT_ROWS = 2000
# A bias of this many standard deviations of Q raises a false alarm rate of 1% to about 1.25%.
NEGLIGIBLE_BIAS = 0.1
# A reference of this many times the sample size is at least 95% new rows.
DISJOINT_SIZE_RATIO = 20
# A training set under this fraction of the sample size is extrapolated along the learning curve.
MIN_TRAINING_FRACTION = 0.8
# Relative to the total variance, a Q under this may be the rounding error of a fitted row.
MAX_ROUNDING_Q = 1e-6


def compute_t2_limit(k: int, n: float, confidence: float) -> float:
    """Return the quantile of T² for a Gaussian row that is not among the n fitted ones."""
    with FORK_LOCK:
        from scipy.special import fdtri

    return k * (n * n - 1) / (n * (n - k)) * float(fdtri(k, n - k, confidence)) if k else 0.0


def compute_q_limit(q: np.ndarray, confidence: float) -> float:
    """Return Box's approximation: a quantile of the scaled chi-square with the moments of `q`."""
    with FORK_LOCK:
        from scipy.special import chdtri, ndtr, stdtrit

    mean, tail = float(q.mean()), 1 - confidence
    if len(q) < LARGE_SAMPLE_ROWS:  # widen it as Student's t widens a normal prediction interval
        z_score = stdtrit(len(q) - 1, confidence) * math.sqrt(1 + 1 / len(q))
        tail = max(float(ndtr(-z_score)), np.finfo(float).tiny)
    variance = float((q / (mean or 1)).var(ddof=1))  # relative to the squared mean
    return mean * variance / 2 * float(chdtri(2 / variance, tail)) if variance else mean


def estimate_out_of_sample_q(
    state: ModelState, X: Any, k: int, n: float
) -> tuple[np.ndarray, RowSource]:
    """Return a sample of the Q of new rows, and the reference `X` with the model's columns."""
    distances = results_to_numpy(DistanceMap(state).transform(X, "X_reference"))
    t2, q = distances.reshape(-1, 2).T
    # With missing values, a row that has no observed entry has no Q.
    indices = np.flatnonzero(~np.isnan(q)) if state.imputation_model else np.arange(len(q))
    t2, q = t2[indices], q[indices]
    if len(q) < 2:
        raise ValueError(
            f"X_reference has {len(q)} row{'s' * (len(q) != 1)}, too few to estimate the variance "
            "of Q. Pass many rows that are known to be normal, such as those that were fitted."
        )
    if not (is_finite := np.isfinite(t2 + q)).all():
        raise ValueError(
            f"X_reference has NaN or infinity at row {is_finite.argmin()}. Fill in such entries, "
            "or drop their rows."
        )
    source = _create_calibration_source(state, X, has_leading_axes=distances.ndim > 2)
    relative_std = float((q / (q.mean() or 1.0)).std())  # q itself may overflow when squared
    max_mean = _bound_mean_q(state, q, relative_std, k, n)
    if max_mean <= q.mean() * (1 + NEGLIGIBLE_BIAS * relative_std):
        return q, source

    held_out = _estimate_held_out_q(state, source.array, indices, k, n)
    if max_mean == math.inf and (held_out is None or 2 * len(q) < k):
        raise ValueError(
            f"X_reference has only {len(q)} rows, and includes some that the model (n_components="
            f"{k}, sample size {n:.4g}) reproduces almost exactly. Pass rows that were not fitted"
            + (", or all those that were." if len(q) < n else ".")
        )
    if held_out is None or held_out.mean() > max_mean:
        return q * (max_mean / (q.mean() or 1.0)), source
    return (held_out if held_out.mean() > q.mean() else q), source


def _create_calibration_source(state: ModelState, X: Any, *, has_leading_axes: bool) -> RowSource:
    """As in `transform`, features are a frame's columns, and otherwise default to the last axis."""
    allow_missing = state.imputation_model is not None
    axis = -1 if state.axis is None and has_leading_axes else state.axis
    rows = X if is_frame(X) else flatten_to_rows(X, axis, allow_missing=allow_missing)[0]
    return to_source(rows, InputOptions("X_reference", state.names, allow_missing=allow_missing))


def _bound_mean_q(state: ModelState, q: np.ndarray, relative_std: float, k: int, n: float) -> float:
    """Return an upper bound on the mean Q of new rows, or zero if `q` cannot be too small."""
    d, discarded = state.spectrum.components.shape[1], state.spectrum.discarded_variance
    # The Q of all the fitted rows sums to about n times the discarded variance.
    if not 0 < k < d or q.min() > n * discarded + MAX_ROUNDING_Q * state.spectrum.total_variance:
        return 0.0
    if n <= k + 2:
        return math.inf
    if len(q) >= DISJOINT_SIZE_RATIO * n:
        return 0.0
    # As for a regression on k scores: new rows' mean squared residual, over the fitted rows'.
    regression_ratio = (n + 1) * (n - 2) / ((n - k - 1) * (n - k - 2))
    # A component that is only noise also overstates its variance, by up to 2 sqrt(dof / n) of the
    # noise level: the edge of the Marchenko-Pastur law.
    dof = min(2 / (relative_std**2 or 1.0), d - k)
    return float(discarded * regression_ratio * (1 + 2 * k / math.sqrt(n * max(k, dof))))


def _estimate_held_out_q(
    state: ModelState, rows: Any, indices: np.ndarray, k: int, n: float
) -> np.ndarray | None:
    """Return the Q of `rows[indices]` under models of n other rows, or None if they are too few."""
    train_size = min(round(n), len(indices) - math.ceil(len(indices) / FOLD_COUNT))
    q = _cross_validate_q(state, rows, indices, k, train_size)
    if q is None or train_size >= MIN_TRAINING_FRACTION * n:
        return q
    half_size_q = _cross_validate_q(state, rows, indices, k, train_size // 2)
    if half_size_q is None or half_size_q.mean() <= q.mean():
        return q
    # As for a regression, the reciprocal of the mean Q is linear in that of the training size.
    extrapolation = (1 / train_size - 1 / n) / (1 / (train_size // 2) - 1 / train_size)
    return np.asarray(q / (1 + extrapolation * (1 - q.mean() / half_size_q.mean())))


def _cross_validate_q(
    state: ModelState, rows: Any, indices: np.ndarray, k: int, train_size: int
) -> np.ndarray | None:
    """Return the Q of `rows[indices]`, each under a model of `train_size` rows of other folds."""
    d, fold_k = state.spectrum.components.shape[1], min(k, train_size - 1)
    if fold_k < 1:
        return None
    options: dict[str, Any] = {
        "center": bool(state.standardization.mean.any()),
        "scale": state.standardization.is_scaled,
        "feature_weights": state.standardization.feature_weights,
        "missing": "estimate" if state.imputation_model else "error",
        "precision": "highest" if state.is_highest_precision else "auto",
    }
    rng = np.random.default_rng(0)
    fold_results = []
    for held_out in np.array_split(rng.permutation(indices), min(FOLD_COUNT, len(indices))):
        weights = np.zeros(rows.shape[0])
        weights[rng.choice(np.setdiff1d(indices, held_out), train_size, replace=False)] = 1
        try:
            model = fit(rows, fold_k, weights=weights, **options)
        except (ValueError, RuntimeError):
            if state.imputation_model:  # these rows' observed entries do not determine a model
                return None
            raise
        distances = results_to_numpy(DistanceMap(get_state(model)).transform(rows))
        fold_results.append(distances[held_out, 1])
        if sum(map(len, fold_results)) >= MAX_HELD_OUT_ROWS:
            break
    # With too few rows for k components, these fits discard more directions than the model does.
    return np.asarray(np.concatenate(fold_results) * ((d - k) / (d - fold_k)), float)
