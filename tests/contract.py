"""The accuracy contract of docs/accuracy.md, checked against a float64 SVD."""

import numpy as np
from numpy.testing import assert_array_less

import anypca
from tests.array_backends import to_host

FLOAT32_TOLERANCES = {
    "rtol": 1e-4,
    "orthogonal": 1e-5,
    "scores": 1e-5,
    "variance_ratio": 1e-5,
    "floors": (1e-10, 1e-14),
}
FLOAT64_TOLERANCES = {
    "rtol": 1e-8,
    "orthogonal": 1e-10,
    "scores": 1e-10,
    "variance_ratio": 1e-9,
    "floors": (0, 1e-22),
}


def is_single_precision(X):
    dtype = np.asarray(X).dtype
    return dtype.itemsize <= (4 if dtype.kind == "f" else 2)


def standardize(X, center=True, scale=False, weights=None):
    """The standardized rows, and the matrix A whose A.T @ A is their covariance."""
    rows = np.array(X, np.float64)
    w = np.ones(len(rows)) if weights is None else np.asarray(weights, np.float64)
    divisor = w.sum() - (w * np.minimum(w, 1)).sum() / w.sum()
    if center:
        rows -= rows[w.argmax()].copy()
        for _ in range(2):
            rows -= (w / w.sum()) @ rows
    if scale and center:  # a column that varies only in its last bits is constant
        max_deviation, epsilon = (
            np.abs(rows[w > 0]).max(axis=0),
            np.finfo("f4" if is_single_precision(X) else "f8").eps,
        )
        rows[:, max_deviation <= 4 * epsilon * np.abs(np.array(X, np.float64)[w.argmax()])] = 0
    if scale:
        deviations = np.sqrt(w @ rows**2 / divisor)
        rows /= np.where(deviations > 0, deviations, np.inf)
    return rows, rows * np.sqrt(w / divisor)[:, None]


def assert_contract(X, model, scores=None, *, variance=None, floors=None, **standardization):
    V, reported = (
        to_host(a).astype(np.float64) for a in (model.components, model.explained_variance)
    )
    tolerances = FLOAT32_TOLERANCES if is_single_precision(X) else FLOAT64_TOLERANCES
    assert to_host(model.components).dtype == (np.float32 if is_single_precision(X) else np.float64)
    rows, A = standardize(X, **standardization)
    spectrum = np.linalg.svd(A, compute_uv=False) ** 2
    k, leading = len(V), spectrum[0]
    L = np.pad(spectrum, (0, k))[:k]

    column_floor, leading_floor = floors or tolerances["floors"]
    floor = column_floor * (V**2 @ np.sum(A**2, axis=0)) + leading_floor * leading
    error_tolerance = tolerances["rtol"] * L + floor + 1e-300
    assert_array_less(np.abs(reported - L), error_tolerance, "reported variances")
    assert_array_less(np.abs(np.sum((A @ V.T) ** 2, axis=0) - L), error_tolerance, "true variances")
    residuals = (V @ A.T @ A - L[:, None] * V) / (leading or 1)
    assert np.linalg.norm(residuals, axis=1).max() <= tolerances["rtol"]
    assert np.abs(V @ V.T - np.eye(k)).max() <= tolerances["orthogonal"]

    if scores is not None:
        exact = rows @ V.T
        assert np.linalg.norm(to_host(scores) - exact) <= tolerances["scores"] * np.linalg.norm(
            exact
        )
    if variance is not None and variance < 1 and leading > 0:
        ratios = np.cumsum(spectrum) / spectrum.sum()
        min_k, max_k = (
            np.searchsorted(ratios, variance + np.array([-1, 1]) * tolerances["variance_ratio"]) + 1
        )
        assert min_k <= k <= max_k


def reduce_and_verify(backend, X, n_components=None, *, solver="auto", precision="auto", **options):
    """Reduce NumPy data on a backend, check the whole contract, and return the model."""
    array = backend(X)
    scores, model = anypca.reduce(
        array, n_components, solver=solver, precision=precision, **options
    )
    assert backend.owns_array(scores)
    assert backend.owns_array(model.components)
    assert np.array_equal(to_host(array), X)
    if n_components is None:
        options.setdefault("variance", 0.99)
    assert_contract(X, model, scores, **options)
    return model


def make_with_spectrum(n, d, singular_values, seed=0):
    """Centered float64 data with exactly these singular values, in random directions."""
    rng, rank = np.random.default_rng(seed), len(singular_values)
    left = rng.standard_normal((n, rank))
    left = np.linalg.qr(left - left.mean(axis=0))[0]
    return (left * singular_values) @ np.linalg.qr(rng.standard_normal((d, rank)))[0].T


def make_noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_streamed(X, model, scores=None, **options):
    """The contract, with the floors for data that is read once."""
    floors = FLOAT32_TOLERANCES["floors"] if is_single_precision(X) else (1e-13, 1e-22)
    assert_contract(X, model, scores, floors=floors, **options)
    assert model.n_samples == len(X)


def split_batches(X, size):
    return [X[start : start + size] for start in range(0, len(X), size)]
