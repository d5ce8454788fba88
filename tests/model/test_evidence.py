"""`n_components="mle"` and "parallel", where the smallest variances are not the noise's."""

import numpy as np
import pytest

import anypca
import anypca.sklearn
from anypca._model import rank_selection
from tests.missing.data import fit_with_missing, insert_missing_values, make_low_rank


def subtract_row_means(X):
    return X - X.mean(axis=1, keepdims=True)


CASES = {
    "row means removed": lambda seed: subtract_row_means(make_low_rank(300, 15, seed=seed)),
    "row means removed and rounded": lambda seed: subtract_row_means(
        make_low_rank(300, 15, seed=seed)
    ).round(3),
    "square": lambda seed: make_low_rank(10, 10, noise=0.1, seed=seed),
    "large square": lambda seed: make_low_rank(50, 50, seed=seed),
    "noise at the floor": lambda seed: make_low_rank(300, 30, 3, 2e-5, seed).astype("float32"),
    "float32 rounding": lambda seed: (make_low_rank(300, 30, 3, 0, seed) * 99).astype("f4") + 1e6,
    "no noise": lambda seed: make_low_rank(300, 30, noise=0, seed=seed),
}


@pytest.mark.parametrize("case", CASES)
def test_artifacts_are_not_the_noise_level(case):
    for seed in range(6):
        X = CASES[case](seed)
        assert anypca.fit(X, "mle").n_components == 3
        assert anypca.sklearn.PCA("mle").fit(X).n_components_ == 3


@pytest.mark.parametrize(("rank", "d"), [(3, 4), (8, 10), (10, 15), (20, 30)])
def test_exact_rank_is_kept(rank, d):
    assert anypca.fit(make_low_rank(300, d, rank, noise=0), "mle").n_components == rank


@pytest.mark.parametrize("rule", ["mle", "parallel"])
@pytest.mark.parametrize(("n", "d", "fraction"), [(300, 50, 0.3), (60, 50, 0.3), (300, 50, 0.85)])
@pytest.mark.parametrize("rank", [0, 3])
def test_rank_rules_with_missing_values(rule, n, d, fraction, rank):
    X = insert_missing_values(make_low_rank(n, d, rank), fraction)
    assert fit_with_missing(X, rule).n_components == max(rank, 1)


def test_sklearn_mle_with_missing_values():
    X = insert_missing_values(make_low_rank(300, 50), 0.3)
    assert anypca.sklearn.PCA("mle", missing="estimate").fit(X).n_components_ == 3


def test_parallel_analysis_of_wide_incomplete_data_uses_the_gram_matrix(monkeypatch):
    sizes, compute = set(), rank_selection.compute_eigvalsh
    monkeypatch.setattr(
        rank_selection,
        "compute_eigvalsh",
        lambda matrix, template: sizes.add(len(matrix)) or compute(matrix, template),
    )
    X = make_low_rank(40, 500)
    X[3, 3] = np.nan
    assert fit_with_missing(X, "parallel").n_components == 3
    assert sizes == {40}


@pytest.mark.parametrize("missing", ["error", "estimate"])
def test_wide_data_is_rejected_before_it_is_read(missing):
    X = np.broadcast_to(np.inf, (3000, 30_000))
    with pytest.raises(ValueError, match=r"as many rows.*3000 and 30000"):
        anypca.fit(X, "mle", missing=missing)


def test_mle_with_missing_values_and_no_noise():
    assert (
        fit_with_missing(
            insert_missing_values(make_low_rank(300, 20, noise=0), 0.2), "mle"
        ).n_components
        == 3
    )


@pytest.mark.parametrize(
    ("n", "d", "rank", "noise"),
    [
        (2000, 20, 14, 0.01),
        (100, 20, 15, 0.01),
        (50, 10, 8, 0.01),
        (500, 5, 4, 0.01),
        (99, 12, 8, 0),
    ],
)
def test_equal_signal_variances_are_not_classified_as_noise(n, d, rank, noise):
    random = np.random.default_rng(0)
    X = random.normal(size=(n, rank)) @ np.linalg.qr(random.normal(size=(d, rank)))[0].T
    assert anypca.fit(X + noise * random.normal(size=X.shape), "mle").n_components == rank


@pytest.mark.parametrize("weights", [np.full(300, 2), np.linspace(100, 1000, 300)])
def test_repeated_rows_add_no_evidence(weights):
    assert anypca.fit(make_low_rank(300, 30), "mle", weights=weights).n_components == 3
