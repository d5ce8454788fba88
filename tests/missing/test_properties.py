"""Seeded random problems, against the complete data and against alternating least squares."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import anypca
from tests.missing.data import (
    complete_by_least_squares,
    compute_score_slope,
    fit_with_missing,
    make_low_rank,
)

RANK = 3
SHAPES = [(1200, 20), (400, 50), (150, 120), (70, 400)]
PATTERNS = ["random", "blocks", "rare columns", "by value"]


def make_problem(seed):
    """Return complete rows, the mask of the missing entries, and the noise's standard deviation."""
    random = np.random.default_rng(seed)
    (n, d), pattern = SHAPES[seed % 4], PATTERNS[seed // 4 % 4]
    noise = random.choice([0.03, 0.3, 1.0])
    complete = make_low_rank(n, d, RANK, noise, seed)
    fraction = random.choice([0.05, 0.3, 0.6, 0.85] if pattern == "random" else [0.05, 0.3])
    missing = random.random((n, d)) < fraction
    if pattern == "blocks":  # the outer thirds of the columns are never observed together
        missing[: n // 2, : d // 3] = missing[n // 2 :, -(d // 3) :] = True
    elif pattern == "rare columns":
        missing[:, : d // 20] = random.random((n, d // 20)) > 12 / n
    elif pattern == "by value":
        missing[complete[:, 0] > np.median(complete[:, 0]), d // 2 :] = True
        missing[:, 0] = False
    missing[:2, missing.sum(axis=0) >= n - 1] = False
    return complete, missing, noise


@pytest.mark.parametrize("seed", [*range(16), 17, 50, 51, 60])
def test_random_problem_matches_references(seed):
    complete, missing, noise = make_problem(seed)
    X, expected = np.where(missing, np.nan, complete), anypca.fit(complete, RANK)
    model, reference = fit_with_missing(X), complete_by_least_squares(X, RANK, noise**2 + 0.01)

    error, reference_error = (
        np.abs(candidate.explained_variance / expected.explained_variance - 1).max()
        for candidate in (model, anypca.fit(reference, RANK))
    )
    assert error <= min(reference_error + 0.04, 0.15)
    imputed = model.impute(X)
    assert_array_equal(imputed[~missing], complete[~missing])
    assert np.linalg.norm(imputed - complete) <= 1.05 * np.linalg.norm(reference - complete)
    assert compute_score_slope(model, X, complete) == pytest.approx(1, abs=0.05)
    rule = "mle" if X.shape[0] > X.shape[1] and seed % 3 else "parallel"
    assert fit_with_missing(X, rule).n_components == pytest.approx(
        RANK, abs=int(missing.mean() > 0.8)
    )
