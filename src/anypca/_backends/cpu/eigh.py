"""CPU eigensolvers for positive semidefinite matrices: single, batched, and batched by Jacobi.

The first two tridiagonalize with LAPACK and compute every eigenvalue, but only the eigenvectors
that are requested. Eigenvalues are descending, and eigenvectors are rows.
"""

import ctypes
import functools
import itertools
from collections.abc import Callable

import numpy as np

from anypca._backends.base import Eigenpairs
from anypca._backends.cpu.threads import limit_threads_if_small
from anypca._backends.global_state import FORK_LOCK, limit_blas_threads, pin_blas_threads

# Up to this size, all eigenvectors cost less than the calls that would select a few.
MAX_FULL_EIGH_SIZE = 64
# Up to this size, `eigh` does not start BLAS's threads.
MAX_UNTHREADED_EIGH_SIZE = 32
# Once started, they spin for 0.1 s, which cost the following projection 45 ms on two cores. Up to
# this size they save less than that (15 ms at size 1000, and 46 ms at 1500).
MAX_SERIAL_SIZE = 1200
# Inverse iteration is faster than divide and conquer for up to this fraction of the eigenvectors
# (size 1000: 10 ms for 100 and 29 ms for 200, against 37 ms for all).
MAX_INVERSE_ITERATION_FRACTION = 0.2
# It cannot separate eigenvalues that are much smaller than this, relative to the largest.
MIN_INVERSE_ITERATION_RATIO = 1e-7
# Across a relative eigengap of this size, its vectors are orthogonal to float32 precision.
MIN_ORTHOGONAL_GAP = 1e-8
# From this size, float32 tridiagonalization is worth the risk of repeating it in float64.
MIN_FLOAT32_SIZE = 300
# Its error, over the largest eigenvalue. The worst seen was 3.3e-9, on uncentered image patches.
FLOAT32_RELATIVE_ERROR = 4e-9
# A tridiagonal matrix's eigenvectors decay exponentially. Smaller entries are set to zero, since
# float32 subnormals made their back-transformation 25 times slower on an Intel Xeon.
FLUSH_THRESHOLD = 1e-20
LAPACK_BLOCK_SIZE = 64

# Smaller matrices do not amortize a Python loop. At size 64, it takes 0.4 of `eigh`'s time.
MIN_BATCHED_LAPACK_SIZE = 48
# At size 128, tridiagonalization took 0.26 ms with this panel, and 0.40 ms with LAPACK's 32.
BATCHED_PANEL_COLUMNS = 8

# At size 3 on x86, Jacobi sweeps take 0.3 microseconds a matrix, and LAPACK 1.3. Their cost is
# cubic in the size, and their hundreds of NumPy calls need a large batch.
MAX_JACOBI_SIZE = 4
MIN_JACOBI_BATCH_SIZE = 1000
# Smaller off-diagonal entries are rounding error, in a matrix whose norm is about 1.
JACOBI_TOLERANCE = 2e-17
# Convergence is quadratic, and takes four to six sweeps.
MAX_JACOBI_SWEEPS = 30
# Keeps the angle defined where two diagonal entries are equal and already uncoupled.
JACOBI_EPSILON = 1e-200


def compute_partial_eigenpairs(
    matrix: np.ndarray, expected_k: float = 0, allow_float32: bool = False
) -> Eigenpairs:
    """Return all eigenvalues, and a function for the leading eigenvectors, about `expected_k`.

    The tridiagonal problem is always float64: all-float32 eigensolvers miss the tolerances.
    """
    size, diagonal = len(matrix), matrix.diagonal()
    if size <= MAX_FULL_EIGH_SIZE or not (normalizer := diagonal.max()) > 0:
        with limit_threads_if_small(size**3 * (size > MAX_UNTHREADED_EIGH_SIZE)):
            values, vectors = np.linalg.eigh(matrix)
        return Eigenpairs(values[::-1], lambda k: vectors.T[::-1][:k])
    if not diagonal.all():
        return _decompose_without_zero_rows(matrix, expected_k, allow_float32)

    with FORK_LOCK:
        from scipy.linalg import eigh_tridiagonal, get_lapack_funcs

    use_float32 = allow_float32 and size >= MIN_FLOAT32_SIZE
    scaled = np.empty((size, size), np.float32 if use_float32 else np.float64)
    np.divide(matrix, normalizer, out=scaled)
    sytrd, ormqr = get_lapack_funcs(("sytrd", "ormqr"), (scaled,))
    work_size = LAPACK_BLOCK_SIZE * (size + 2 * LAPACK_BLOCK_SIZE)
    # Rounding depends on the thread count, so no concurrent call may change it.
    fix_thread_count = pin_blas_threads if size > MAX_SERIAL_SIZE else limit_blas_threads
    max_selected = MAX_INVERSE_ITERATION_FRACTION * size
    with fix_thread_count():
        reflectors, main_band, off_band, tau, _ = sytrd(scaled.T, 1, work_size, overwrite_a=1)
        bands = main_band.astype(float), off_band.astype(float)
        compute_all_eigenpairs = functools.cache(
            functools.partial(eigh_tridiagonal, *bands, lapack_driver="stevd")
        )
        if expected_k > max_selected:
            values = compute_all_eigenpairs()[0]
        else:
            values = eigh_tridiagonal(*bands, eigvals_only=True, lapack_driver="sterf")

    def compute_vectors(k: int) -> np.ndarray:
        vectors = None
        with fix_thread_count():
            is_few = max(k, expected_k) <= max_selected
            if is_few and values[-k] >= MIN_INVERSE_ITERATION_RATIO * values[-1]:
                vectors = _run_inverse_iteration(*bands, values[-k:], use_float32)
            if vectors is None:
                vectors = np.array(compute_all_eigenpairs()[1][:, -k:])
            if use_float32:
                vectors[np.abs(vectors) < FLUSH_THRESHOLD] = 0
            vectors[1:] = ormqr("L", "N", reflectors[1:, :-1], tau, vectors[1:], work_size)[0]
        return np.asarray(vectors.T[::-1])

    relative_error = FLOAT32_RELATIVE_ERROR if use_float32 else 0.0
    return Eigenpairs(values[::-1] * normalizer, compute_vectors, relative_error=relative_error)


def _decompose_without_zero_rows(
    matrix: np.ndarray, expected_k: float, allow_float32: bool
) -> Eigenpairs:
    """Decompose `matrix` without its zero rows and columns, such as constant features give."""
    size, is_nonzero = len(matrix), matrix.diagonal() != 0
    submatrix = matrix[np.ix_(is_nonzero, is_nonzero)]
    reduced_size = len(submatrix)
    eigenpairs = compute_partial_eigenpairs(submatrix, expected_k, allow_float32)

    def compute_vectors(k: int) -> np.ndarray:
        vectors = np.zeros((min(k, size), size))
        vectors[:reduced_size, is_nonzero] = eigenpairs.compute_vectors(min(k, reduced_size))
        null_vectors = vectors[reduced_size:]
        null_vectors[:, ~is_nonzero] = np.eye(len(null_vectors), size - reduced_size)
        return vectors

    values = np.pad(eigenpairs.values.clip(0), (0, size - reduced_size))
    return eigenpairs._replace(values=values, compute_vectors=compute_vectors)


def _run_inverse_iteration(
    main_band: np.ndarray, off_band: np.ndarray, values: np.ndarray, use_float32: bool
) -> np.ndarray | None:
    """Return a tridiagonal matrix's eigenvectors for ascending `values`, or None on failure.

    LAPACK spends half its time orthogonalizing all those within 1e-3 of the largest value. For
    float32 precision that is unnecessary, so it gets them in groups.
    """
    from scipy.linalg.lapack import dstein

    size = len(main_band)
    block_indices, block_ends = np.ones(size, np.int32), np.full(size, size, np.int32)
    is_separated = use_float32 & (np.diff(values) > MIN_ORTHOGONAL_GAP * values[-1])
    columns = []
    for group in np.split(values, np.flatnonzero(is_separated)[7::8] + 1):
        vectors, failure_count = dstein(main_band, off_band, group, block_indices, block_ends)
        if failure_count:
            return None
        columns.append(vectors)
    return np.concatenate(columns, axis=1)


def is_batched_lapack_applicable(template: object, size: int, k: int | None) -> bool:
    is_few = k is not None and k <= MAX_INVERSE_ITERATION_FRACTION * size
    return is_few and size >= MIN_BATCHED_LAPACK_SIZE and isinstance(template, np.ndarray)


def load_batched_lapack(template: object, size: int, k: int | None) -> None:
    """Call this before workers start, so that their thread limit covers SciPy's BLAS too."""
    if is_batched_lapack_applicable(template, size, k):
        _load_lapack_routine("dsytrd")


def compute_batched_leading_eigenpairs(
    matrices: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return all eigenvalues and `k` eigenvectors of float64 `matrices` whose norm is about 1.

    SciPy's Python wrappers hold the GIL, so LAPACK is called through its Cython interface.
    """
    batch_size, size, _ = matrices.shape
    values, vectors = np.empty((batch_size, size)), np.empty((batch_size, k, size))
    # The arguments have LAPACK's names: `w` gets the ascending eigenvalues, and `z` the vectors.
    a, z, work = np.empty((size, size)), np.empty((k, size)), np.empty(BATCHED_PANEL_COLUMNS * size)
    d, e, w, e_copy, tau = np.empty((5, size))
    integer = _get_lapack_integer_dtype()
    n, m, lwork, info = (np.array(value, integer) for value in (size, k, work.size, 0))
    iblock, isplit, iwork, ifail = (np.full(size, value, integer) for value in (1, size, 0, 0))
    flag_l, flag_n, w_top = np.array(b"L"), np.array(b"N"), w[-k:]
    dsytrd = _bind_lapack_routine("dsytrd", flag_l, n, a, n, d, e, tau, work, lwork, info)
    dsterf = _bind_lapack_routine("dsterf", n, w, e_copy, info)
    dstein = _bind_lapack_routine(
        "dstein", n, d, e, m, w_top, iblock, isplit, z, n, work, iwork, ifail, info
    )
    dormtr = _bind_lapack_routine(
        "dormtr", flag_l, flag_l, flag_n, n, m, a, n, tau, z, n, work, lwork, info
    )

    for index, matrix in enumerate(matrices):
        a[...] = matrix
        dsytrd()
        w[:], e_copy[:] = d, e
        dsterf()
        is_resolved = not info and w_top[0] > MIN_INVERSE_ITERATION_RATIO * w_top[-1]
        if is_resolved:
            dstein()
        if is_resolved and not info:
            dormtr()
            values[index], vectors[index] = w, z
        else:
            values[index], columns = np.linalg.eigh(matrix)
            vectors[index] = columns[:, -k:].T
    return values[:, ::-1], vectors[:, ::-1]


def _bind_lapack_routine(name: str, *arrays: np.ndarray) -> Callable[[], None]:
    """Return a call of the LAPACK routine on the memory of `arrays`, which must stay alive."""
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in arrays)
    return functools.partial(_load_lapack_routine(name), *pointers)


@functools.cache
def _get_lapack_integer_dtype() -> type[np.signedinteger]:
    """Return the integer type of SciPy's Cython interface, which an ILP64 build widens."""
    with FORK_LOCK:
        import scipy

    blas = scipy.show_config(mode="dicts")["Build Dependencies"]["blas"]
    return np.int64 if blas.get("cython blas ilp64") else np.intc


@functools.cache
def _load_lapack_routine(name: str) -> Callable[..., None]:
    with FORK_LOCK:
        from scipy.linalg import cython_lapack

    capsule, api = cython_lapack.__pyx_capi__[name], ctypes.pythonapi
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", api)
    )
    return ctypes.CFUNCTYPE(None)(get_pointer(capsule, get_name(capsule)))


def is_jacobi_applicable(matrices: object) -> bool:
    if not isinstance(matrices, np.ndarray):
        return False
    return bool(matrices.shape[-1] <= MAX_JACOBI_SIZE and len(matrices) >= MIN_JACOBI_BATCH_SIZE)


def compute_jacobi_eigenpairs(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return all eigenvalues and eigenvectors, by Jacobi rotations vectorized over the batch.

    The batch axis of the results is innermost in memory.
    """
    batch_size, size, _ = matrices.shape
    entries = np.ascontiguousarray(matrices.transpose(1, 2, 0))
    pairs = list(itertools.combinations(range(size), 2))
    values = [entries[index, index] for index in range(size)]
    off_diagonal = {frozenset(pair): entries[pair] for pair in pairs}
    vectors = list(np.repeat(np.eye(size)[..., None], batch_size, axis=2))

    for _ in range(MAX_JACOBI_SWEEPS):
        if all(np.abs(entry).max() < JACOBI_TOLERANCE for entry in off_diagonal.values()):
            break
        for p, q in pairs:
            coupling, half_gap = off_diagonal[frozenset((p, q))], 0.5 * (values[q] - values[p])
            radius = np.sqrt(half_gap * half_gap + coupling * coupling + JACOBI_EPSILON)
            tangent = coupling / (half_gap + np.copysign(radius, half_gap))
            cosine = 1 / np.sqrt(1 + tangent * tangent)
            sine, shift = tangent * cosine, tangent * coupling
            values[p], values[q] = values[p] - shift, values[q] + shift
            off_diagonal[frozenset((p, q))] = np.zeros(batch_size)
            for r in set(range(size)) - {p, q}:
                rp, rq = frozenset((r, p)), frozenset((r, q))
                rotated = _apply_givens_rotation(off_diagonal[rp], off_diagonal[rq], cosine, sine)
                off_diagonal[rp], off_diagonal[rq] = rotated
            vectors[p], vectors[q] = _apply_givens_rotation(vectors[p], vectors[q], cosine, sine)

    for p, q in pairs:  # an exchange sort
        needs_swap = values[p] < values[q]
        for items in (values, vectors):
            larger = np.where(needs_swap, items[q], items[p])
            items[p], items[q] = larger, np.where(needs_swap, items[p], items[q])
    return np.stack(values).T, np.stack(vectors).transpose(2, 0, 1)


def _apply_givens_rotation(
    first: np.ndarray, second: np.ndarray, cosine: np.ndarray, sine: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return cosine * first - sine * second, sine * first + cosine * second
