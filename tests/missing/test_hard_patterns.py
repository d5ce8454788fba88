"""Patterns that leave little information: the fit is accurate, or it raises ValueError."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import anypca
import anypca.sklearn
from anypca._missing import factor_analysis, full_covariance
from benchmarks.datasets import make_planted
from tests.array_backends import to_host
from tests.missing.data import (
    compute_score_slope,
    fit_with_missing,
    insert_missing_values,
    make_low_rank,
)


@pytest.mark.parametrize(
    ("n", "d", "noise"), [(200, 500, 0.5), (200, 500, 2), (2000, 20, 0.5), (200, 20, 0.1)]
)
def test_variances_with_85_percent_missing(n, d, noise):
    X = make_low_rank(n, d, noise=noise)
    expected = anypca.fit(X, 3).explained_variance
    assert_allclose(
        fit_with_missing(insert_missing_values(X, 0.85)).explained_variance, expected, rtol=0.15
    )


def test_weak_factor_is_recovered_beside_strong_factors():
    random = np.random.default_rng(0)
    X = (random.normal(size=(150, 4)) * 0.2 ** np.arange(4)) @ random.normal(size=(4, 300))
    X += 0.003 * random.normal(size=X.shape)
    expected = anypca.fit(X, 4).explained_variance
    assert_allclose(
        fit_with_missing(insert_missing_values(X, 0.8), 4).explained_variance, expected, rtol=0.1
    )


def test_noise_variances_are_not_inflated():
    X = make_planted(3000, 30, "float64")
    expected = anypca.fit(X, 5).explained_variance
    assert_allclose(
        fit_with_missing(insert_missing_values(X, 0.55), 5).explained_variance, expected, rtol=0.08
    )


@pytest.mark.parametrize("fraction", [0.2, 0.85])
def test_pass_count_is_bounded(fraction, monkeypatch):
    passes = []

    def count_calls(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: passes.append(name) or function(*args))

    count_calls(full_covariance, "compute_expected_moments")
    count_calls(factor_analysis, "compute_sufficient_stats")
    fit_with_missing(insert_missing_values(make_low_rank(2000, 20), fraction))
    assert 0 < len(passes) <= (8 if fraction == 0.2 else 30)


@pytest.mark.parametrize(("divergence", "masked_count"), [(0.1, 1), (0.01, 1), (0.01, 0)])
def test_scores_of_new_incomplete_rows_are_expectations(divergence, masked_count):
    random = np.random.default_rng(0)
    base = random.uniform(0.2, 0.8, 3000)
    frequencies = base + np.sqrt(divergence * base * (1 - base)) * random.normal(size=(3, 3000))
    genotypes = 1.0 * random.binomial(2, frequencies.clip(0, 1)[np.arange(150) % 3])
    fitted, new = genotypes[:60], genotypes[60:]
    fitted[0, :masked_count] = np.nan
    assert compute_score_slope(
        fit_with_missing(fitted, 2), insert_missing_values(new, 0.7), new
    ) == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("row_count", [2, 3, 30])
def test_rare_column_is_fitted(row_count):
    X = make_low_rank(1000, 12)
    expected = anypca.fit(X, 3, feature_weights=np.arange(12) != 4).explained_variance
    X[row_count:, 4] = np.nan
    assert_allclose(
        fit_with_missing(X, feature_weights=np.arange(12) != 4).explained_variance, expected, 1e-6
    )
    assert np.isfinite(fit_with_missing(X).impute(X)).all()


@pytest.mark.parametrize("shape", [(1000, 12), (100, 300)])
def test_error_names_rare_column_that_dominates_component(shape):
    X = make_low_rank(*shape)
    X[:3, 4], X[3:, 4] = [-100, 0, 100], np.nan
    with pytest.raises(ValueError, match=r"mostly in column 4.*feature_weights"):
        fit_with_missing(X)
    assert fit_with_missing(X, feature_weights=np.arange(shape[1]) != 4).n_components == 3


def test_too_few_observed_entries_are_rejected():
    with pytest.raises(ValueError, match="do not determine"):
        fit_with_missing(insert_missing_values(make_low_rank(100, 100), 0.96))


@pytest.mark.parametrize(("n", "d", "fraction"), [(100, 300, 0.8), (200, 100, 0.6)])
def test_pure_noise_variances_match_complete_data(n, d, fraction):
    X = make_low_rank(n, d, rank=0)
    expected = anypca.fit(X, 3).explained_variance
    assert_allclose(
        fit_with_missing(insert_missing_values(X, fraction)).explained_variance, expected, rtol=0.2
    )


def split_into_groups(X, shared_columns=0, shared_rows=0):
    """Return X in which only the shared rows and columns link the two halves of the columns."""
    (n, d), X = X.shape, X.copy()
    X[shared_rows : n // 2, d // 2 :] = np.nan
    X[n // 2 :, : d // 2 - shared_columns] = np.nan
    return X


@pytest.mark.parametrize("shape", [(400, 20), (60, 700)])
@pytest.mark.parametrize(("columns", "rows"), [(0, 0), (1, 0), (2, 0), (0, 1), (0, 2)])
def test_groups_with_too_few_links_are_rejected(shape, columns, rows):
    X = split_into_groups(make_low_rank(*shape), columns, rows)
    with pytest.raises(ValueError, match=r"do not determine.*Fit each group"):
        fit_with_missing(insert_missing_values(X, 0.05))


@pytest.mark.parametrize("shape", [(400, 40), (100, 200)])
@pytest.mark.parametrize(("columns", "rows"), [(10, 0), (0, 20)])
def test_groups_with_enough_links_are_fitted(shape, columns, rows):
    X = make_low_rank(*shape, noise=0.3)
    model, expected = fit_with_missing(split_into_groups(X, columns, rows)), anypca.fit(X, 3)
    assert_allclose(model.explained_variance, expected.explained_variance, rtol=0.1)


def test_rows_of_negligible_weight_do_not_link_groups():
    X = split_into_groups(make_low_rank(400, 8), shared_rows=100)
    with pytest.raises(ValueError, match="do not determine"):
        fit_with_missing(X, weights=np.where(np.arange(400) < 100, 1e-9, 1))


def test_unlinked_groups_error_names_both_groups():
    X = split_into_groups(make_low_rank(100, 6))
    with pytest.raises(ValueError, match="columns 'a', 'b', 'c' with columns 'd', 'e', 'f'"):
        fit_with_missing(pd.DataFrame(X, columns=list("abcdef")))
    for call in (
        lambda: fit_with_missing(da.from_array(X, 30), "mle"),
        lambda: anypca.sklearn.PCA(2, missing="estimate").fit(X),
    ):
        with pytest.raises(ValueError, match="columns 0, 1, 2 with columns 3, 4, 5"):
            call()


def test_column_never_observed_with_others_is_rejected():
    X = make_low_rank(100, 6)
    X[:50, 2], X[50:, :2], X[50:, 3:] = np.nan, np.nan, np.nan
    with pytest.raises(ValueError, match="column 2"):
        fit_with_missing(X)


@pytest.mark.parametrize("seed", range(6))
def test_sparse_random_pattern_is_accepted(seed):
    X = make_low_rank(*[(60, 60), (30, 200), (300, 30)][seed % 3], noise=1 + seed // 3, seed=seed)
    assert fit_with_missing(insert_missing_values(X, 0.85, seed)).n_components == 3


def test_tall_factor_model_matches_numpy_on_every_backend(backend):
    X, weights = insert_missing_values(make_low_rank(150, 12), 0.7), np.arange(150) % 3 / 2
    expected = fit_with_missing(X, weights=weights).explained_variance
    assert_allclose(
        to_host(fit_with_missing(backend(X), weights=weights).explained_variance), expected, 1e-6
    )


@pytest.mark.parametrize("period", [2, 3, 5, 7])
def test_periodic_weights_do_not_empty_warmup_sample(period, monkeypatch):
    X, weights = insert_missing_values(make_low_rank(1400, 6), 0.1), np.arange(1400) % period > 0
    monkeypatch.setattr(full_covariance, "MIN_WARMUP_ROWS", weights.sum() * 0.75 / period)
    expected = fit_with_missing(X[weights]).explained_variance
    assert_allclose(fit_with_missing(X, weights=weights).explained_variance, expected, rtol=0.01)
