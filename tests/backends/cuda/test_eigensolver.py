"""The on-chip eigensolver: hard spectra, each layout, and its fallbacks."""

import numpy as np
import pytest

import anypca
from anypca._backends import enter_compute_context, get_backend
from anypca._backends.cuda import eigensolver, launcher
from anypca._backends.cuda.launcher import DeviceLimits
from anypca._linalg import partial_eigh
from benchmarks.datasets import make_patches, make_power_law
from tests.array_backends import to_host
from tests.contract import assert_contract, make_noise, reduce_and_verify
from tests.cuda_emulator import emulator

pytestmark = [pytest.mark.backends("torch-cuda", "cupy"), pytest.mark.every_case]


def rotate_spectrum(values):
    basis = np.linalg.qr(make_noise(len(values), len(values), dtype=float))[0]
    return basis * values @ basis.T


def make_graded(index):
    column_scales = 10 ** (-5 * index / len(index))
    return np.outer(column_scales, column_scales) * rotate_spectrum(1 + index / len(index))


MATRICES = {
    "power law": lambda index: rotate_spectrum((1 + index) ** -1.5),
    "flat": lambda index: rotate_spectrum(2 - index / len(index)),
    "huge": lambda index: rotate_spectrum(1e280 / (1 + index)),
    "tiny": lambda index: rotate_spectrum(1e-280 / (1 + index)),
    "rank 5": lambda index: rotate_spectrum(1.0 * (index < 5)),
    "pairs": lambda index: rotate_spectrum(1 / (1 + index // 2)),
    "one above a cluster": lambda index: rotate_spectrum(1 + (index == 0) * 3e-4),
    "identity": lambda index: np.eye(len(index)),
    "cluster": lambda index: rotate_spectrum(1 + 1e-13 * index),
    "diagonal": lambda index: np.diag(index % 7),
    "graded": make_graded,
    "one-hot": lambda index: np.eye(len(index)) - 1 / len(index),
    # `eigh` may be the fallback for these two.
    "zero": lambda index: np.diag(0 * index),
    "24 orders": lambda index: rotate_spectrum(10 ** (-24 * index / len(index))),
}


@pytest.fixture
def eigh_sizes(monkeypatch):
    """The size of each matrix that the library's `eigh` decomposes as a fallback."""
    sizes, run_eigh = [], eigensolver.compute_full_eigenpairs
    monkeypatch.setattr(
        eigensolver, "compute_full_eigenpairs", lambda a: sizes.append(a.shape[0]) or run_eigh(a)
    )
    return sizes


def check_eigenpairs(backend, matrix, k):
    matrix = (matrix + matrix.T) / 2
    with enter_compute_context(on_device := backend(matrix)):
        eigenpairs = get_backend(on_device).ops.compute_eigenpairs(on_device, k, False)
        vectors = to_host(eigenpairs.compute_vectors(k))
    expected = np.linalg.eigvalsh(matrix)[::-1]
    largest = expected[0] or 1
    assert np.abs(eigenpairs.values - expected).max() <= 1e-14 * largest
    assert np.abs(vectors @ matrix - expected[:k, None] * vectors).max() <= 1e-11 * largest
    assert np.abs(vectors @ vectors.T - np.eye(k)).max() <= 1e-11


@pytest.mark.parametrize("kind", MATRICES)
def test_difficult_spectra(backend, eigh_sizes, kind):
    check_eigenpairs(backend, MATRICES[kind](np.arange(70.0)), 60)
    assert not eigh_sizes or kind in ("zero", "24 orders")


@pytest.mark.parametrize(
    "size", [64, 129, 257, *(pytest.param(n, marks=pytest.mark.slow) for n in (700, 1500, 2048))]
)
def test_matrix_sizes(backend, size):
    check_eigenpairs(backend, MATRICES["power law"](np.arange(float(size))), size // 3)


@pytest.mark.parametrize(
    ("size", "gpu", "expected_rows"),
    [
        (1000, (90, 132), 8),
        (2048, (90, 132), 16),
        (1000, (80, 108), 16),
        (1024, (89, 128), 8),
        (700, (89, 24), None),
        (2048, (120, 170), None),
    ],
)
def test_the_layout_follows_the_device_limits(size, gpu, expected_rows):
    layout = eigensolver.choose_thread_layout(
        size, DeviceLimits(*gpu, emulator.MAX_SHARED_BYTES[gpu[0]])
    )
    assert (layout and layout.rows) == expected_rows


@pytest.mark.parametrize("field", ["values", "vectors"])
def test_a_wrong_result_falls_back_to_eigh(backend, monkeypatch, eigh_sizes, field):
    X, solve = make_power_law(300, 70), eigensolver.EIGENSOLVER.fast

    def solve_with_error(matrix, layout):
        values, compute_vectors = solve(matrix, layout)
        if matrix.shape[0] != 70:  # the self-test
            return values, compute_vectors
        if field == "values":
            return values * 1.001, compute_vectors
        return values, lambda count: compute_vectors(count) + 1e-3

    monkeypatch.setitem(vars(eigensolver.EIGENSOLVER), "fast", solve_with_error)
    reduce_and_verify(backend, X, 5)
    assert eigh_sizes == [70]


@pytest.mark.usefixtures("require_emulator")
def test_a_timeout_falls_back(backend, monkeypatch, eigh_sizes, attempted_precisions):
    X = make_patches(16_384, 132)
    anypca.fit(backend(X), 5)  # so that the self-tests have passed
    monkeypatch.setattr(launcher, "MAX_POLLS", 1)
    reduce_and_verify(backend, X, 5)
    # The fused scatter kernel timed out too.
    assert attempted_precisions[:3] == ["float16", "float16", "float32"]
    assert set(eigh_sizes) == {132}


@pytest.mark.parametrize(
    ("shape", "k", "options"),
    [
        ((3000, 400), 50, {}),  # Chebyshev iteration
        ((100, 400), 20, {}),  # the Gram matrix
        ((3000, 150), 30, {"solver": "iterative"}),
        ((200, 66), "parallel", {}),
    ],
)
def test_the_host_solves_no_eigenproblem_above_size_64(backend, monkeypatch, shape, k, options):
    X, solved = make_patches(*shape), []
    monkeypatch.setattr(eigensolver, "MAX_SIZE", 399)
    solve = partial_eigh.compute_chebyshev_eigenpairs
    monkeypatch.setattr(
        partial_eigh,
        "compute_chebyshev_eigenpairs",
        lambda *a: solved.append(solve(*a)) or solved[-1],
    )

    def restrict_size(function):
        def solve_if_small(matrix, *arguments, **keywords):
            assert len(matrix) <= 64
            return function(matrix, *arguments, **keywords)

        return solve_if_small

    with monkeypatch.context() as patch:
        for name in ("eigh", "eigvalsh"):
            patch.setattr(np.linalg, name, restrict_size(getattr(np.linalg, name)))
        patch.setattr("scipy.linalg.eigh_tridiagonal", None)
        model = anypca.fit(backend(X), k, **options)
    assert_contract(X, model)
    assert [*map(bool, solved)] == [True] * (shape == (3000, 400))


def test_a_matrix_beyond_the_limit_of_eigh_is_never_formed(backend, tune_backend):
    X = make_power_law(400, 100)
    tune_backend(backend(X), max_eigh_size=99)
    assert reduce_and_verify(backend, X, 3).solver == "iterative"
    with pytest.raises(MemoryError, match=r'eigensolver limit, 99\. Use solver="auto"'):
        anypca.fit(backend(X), 3, solver="covariance")
