"""Seeded low-rank data, patterns of missing entries, and an independent reference estimator."""

import numpy as np

import anypca


def make_low_rank(n, d, rank=3, noise=0.5, seed=0):
    random = np.random.default_rng(seed)
    signal = random.normal(size=(n, rank)) @ random.normal(size=(rank, d))
    return signal + noise * random.normal(size=(n, d)) + 3 * random.normal(size=d)


def insert_missing_values(X, fraction=0.2, seed=1):
    return np.where(np.random.default_rng(seed).random(X.shape) < fraction, np.nan, X)


def fit_with_missing(X, k=3, **options):
    return anypca.fit(X, k, missing="estimate", **options)


def compute_score_slope(model, X, complete):
    """Return the slope of the complete rows' scores on those of X, which expectations make 1."""
    scores = model.transform(X)
    return np.nansum(scores * model.transform(complete)) / np.nansum(scores**2)


def complete_by_least_squares(X, rank, ridge, iteration_count=25):
    """Return X filled by alternating ridge regressions, with a mean for each column."""
    observed = 1.0 * ~np.isnan(X)
    means = np.nansum(X, axis=0) / observed.sum(axis=0)
    centered = np.nan_to_num(X - means)

    def regress(targets, mask, features, penalties):
        grams = np.einsum("ij,jk,jl->ikl", mask, features, features, optimize=True)
        rhs = (targets * mask) @ features
        return np.linalg.solve(grams + np.diag(penalties), rhs[:, :, None])[:, :, 0]

    _, values, vectors = np.linalg.svd(centered / observed.mean(), full_matrices=False)
    coefficients = np.c_[0 * means, vectors[:rank].T * values[:rank] / len(X) ** 0.5]
    for _ in range(iteration_count):
        scores = regress(
            centered - coefficients[:, 0], observed, coefficients[:, 1:], [ridge] * rank
        )
        scores = np.c_[np.ones(len(X)), scores]
        coefficients = regress(centered.T, observed.T, scores, [1e-9] + [ridge] * rank)
    return np.where(observed, X, scores @ coefficients.T + means)
