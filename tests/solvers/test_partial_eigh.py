"""The leading eigenpairs of a formed matrix, by each iteration and the dense eigensolver."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from anypca._accuracy import TOLERANCES
from anypca._backends import get_backend
from anypca._backends.cpu.eigh import compute_partial_eigenpairs
from anypca._linalg import chebyshev
from anypca._linalg.cholesky_qr import compute_orthonormalizer, orthonormalize_rows
from anypca._linalg.partial_eigh import compute_leading_eigenpairs
from anypca._options import Target
from benchmarks.datasets import make_patches, make_planted
from tests.contract import make_noise, make_with_spectrum, reduce_and_verify

SIZE = 600
RANKS = np.arange(1.0, SIZE + 1)
SPECTRA = {
    "slow decay": RANKS**-0.7,
    "power law": RANKS**-1.5,
    "fast decay": RANKS**-2.5,
    "exponential": 0.93**RANKS + 1e-9,
    "gap": np.r_[np.linspace(3, 1, 60), np.full(SIZE - 60, 1e-3)],
    "dominant eigenvalue": np.r_[1e5, RANKS[1:] ** -1.0],
    "repeated eigenvalue": np.r_[np.ones(50), 0.5 * RANKS[:-50] ** -1.0],
}
# The Chebyshev iteration may give up only where k is in a cluster that is larger than its block.
CLUSTER_EXCEEDS_BLOCK = {
    ("gap", 1),
    ("gap", 10),
    ("gap", 110),
    ("repeated eigenvalue", 1),
    ("repeated eigenvalue", 10),
}
CLUSTERED_SPECTRA = {
    "above noise": np.r_[np.linspace(2, 1, 40), np.full(359, 1e-3)],
    "repeated": np.r_[np.ones(40), np.full(359, 1e-4)],
    "low rank": np.linspace(2, 1, 40),
    "three clusters": np.r_[np.ones(40), np.full(100, 0.02), np.full(259, 1e-5)],
    "no gap": np.arange(1.0, 400) ** -0.6,
}


@pytest.fixture(scope="module")
def eigenvectors():
    return np.linalg.qr(make_noise(SIZE, SIZE, dtype=float))[0]


def solve_on_cpu(matrix, target, dtype="float32"):
    tolerances, rounding = TOLERANCES[dtype], get_backend(matrix).get_rounding_bound("float64")
    return compute_leading_eigenpairs(matrix, matrix.diagonal(), target, tolerances, rounding)


def solve_by_chebyshev(matrix, target, dtype="float32"):
    trace, tolerances = np.trace(matrix), TOLERANCES[dtype]
    with np.errstate(all="ignore"):
        return chebyshev.compute_chebyshev_eigenpairs(matrix, trace, target, tolerances, 0.0)


def assert_leading_eigenpairs(actual, matrix, target, dtype="float32"):
    exact_values, tolerances = np.linalg.eigvalsh(matrix)[::-1], TOLERANCES[dtype]
    trace, largest = exact_values.sum(), exact_values[0]
    k = target.count_components(exact_values, trace, tolerances)
    assert target.count_components(actual.values, trace, tolerances) == k
    assert_allclose(actual.values[:k], exact_values[:k], tolerances.rtol / 10, 4e-15 * largest)
    vectors = actual.compute_vectors(k)
    residuals = vectors @ matrix - exact_values[:k, None] * vectors
    assert np.linalg.norm(residuals, axis=1).max() < tolerances.rtol / 2 * largest
    assert_allclose(vectors @ vectors.T, np.eye(k), atol=1e-12)
    assert actual.values.sum() + actual.residual_trace == pytest.approx(trace)


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("k", [1, 10, 60, 110])
def test_fixed_component_count(eigenvectors, spectrum, k):
    matrix, target = eigenvectors * SPECTRA[spectrum] @ eigenvectors.T, Target(k, None)
    assert_leading_eigenpairs(solve_on_cpu(matrix, target), matrix, target)
    filtered = solve_by_chebyshev(matrix, target)
    assert filtered or (spectrum, k) in CLUSTER_EXCEEDS_BLOCK
    if filtered:
        assert_leading_eigenpairs(filtered, matrix, target)


@pytest.mark.parametrize("make_data", [make_planted, make_patches])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_variance_target(make_data, dtype):
    matrix, target = np.cov(make_data(4000, SIZE).T), Target(None, 0.98)
    for solve in (solve_on_cpu, solve_by_chebyshev):
        assert_leading_eigenpairs(solve(matrix, target, dtype), matrix, target, dtype)


def test_chebyshev_rejects_result_that_misses_an_eigenvalue(eigenvectors, monkeypatch):
    """Its eigenvector is orthogonal to the initial block, so all the residuals are small."""
    matrix, target = eigenvectors * SPECTRA["gap"] @ eigenvectors.T, Target(60, None)
    assert solve_by_chebyshev(matrix, target)
    matrix[0, :] = matrix[:, 0] = 0
    matrix[0, 0] = 2.0
    draw = chebyshev._draw_initial_block
    monkeypatch.setattr(chebyshev, "_draw_initial_block", lambda *shape: draw(*shape) * (RANKS > 1))
    assert solve_by_chebyshev(matrix, target) is None


def test_chebyshev_rejects_result_of_too_few_products(eigenvectors, monkeypatch):
    monkeypatch.setattr(chebyshev, "INITIAL_ERROR_FACTOR", 1e-9)
    matrix = eigenvectors * SPECTRA["slow decay"] @ eigenvectors.T
    assert solve_by_chebyshev(matrix, Target(60, None)) is None


@pytest.mark.parametrize("spectrum", CLUSTERED_SPECTRA)
@pytest.mark.parametrize(
    ("dtype", "k"), [("float32", None), ("float32", 45), ("float64", None), ("float64", 9)]
)
def test_clustered_spectrum_meets_tolerances(
    backend, tune_backend, monkeypatch, spectrum, dtype, k
):
    tune_backend(backend([0.0]), min_lanczos_size=0, min_chebyshev_size=np.inf)
    monkeypatch.setattr("anypca._backends.cuda.eigensolver.MAX_SIZE", 0)
    X = make_with_spectrum(500, 400, np.sqrt(CLUSTERED_SPECTRA[spectrum]))
    reduce_and_verify(backend, X.astype(dtype), k)


@pytest.mark.backends("torch-cuda", "cupy")
@pytest.mark.every_case
@pytest.mark.parametrize(
    "values",
    [np.ones(399), np.ones(5), np.zeros(5), RANKS[:399] ** -1],
    ids=["flat", "low rank", "zero", "power law"],
)
def test_degenerate_spectrum_on_gpu(backend, values):
    for X in (make_with_spectrum(500, 400, values), make_with_spectrum(400, 500, values)):
        reduce_and_verify(backend, X.astype(np.float32), 20)


@pytest.mark.parametrize("nonzero_count", [1, 30, 90])
@pytest.mark.parametrize("k", [5, 95, 100])
def test_zero_rows_are_deflated(nonzero_count, k):
    is_nonzero = np.random.default_rng(0).permutation(100) < nonzero_count
    matrix = np.cov((make_noise(300, 100, dtype=float) * is_nonzero).T)
    eigenpairs = compute_partial_eigenpairs(matrix)
    vectors = eigenpairs.compute_vectors(k)
    assert_allclose(eigenpairs.values, np.linalg.eigvalsh(matrix)[::-1], atol=1e-13)
    assert_allclose(vectors @ matrix, eigenpairs.values[:k, None] * vectors, atol=1e-13)
    assert_allclose(vectors @ vectors.T, np.eye(k), atol=1e-13)
    assert not vectors[:nonzero_count, ~is_nonzero].any()


def test_cholesky_qr_matches_householder_qr():
    rows = make_noise(2, 3, 4, 9, dtype=float)
    q, r = np.linalg.qr(rows.mT)
    expected = q.mT * np.sign(np.linalg.diagonal(r))[..., None]
    assert_allclose(orthonormalize_rows(rows), expected, atol=1e-13)
    matrix = rows[0, 0]
    assert_allclose(compute_orthonormalizer(matrix @ matrix.T) @ matrix, expected[0, 0], atol=1e-13)
    assert compute_orthonormalizer(np.ones((2, 2))) is None
