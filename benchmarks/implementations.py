"""anypca and its peers, each as a function that fits a model and returns the scores."""

import importlib.util
import math
from collections.abc import Callable
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

from array_api_compat import array_namespace

import anypca

TARGET_VARIANCE = 0.99
# These two settings cannot be undone, so each has its own process.
WITHOUT_FAST_PROCESS = "without-fast"
CUPY_TF32_PROCESS = "cupy-tf32"


class ReduceOptions(NamedTuple):
    k: int | None  # with `variance`, the expected k, for peers that take no variance target
    variance: float | None = None
    scale: bool = False


class Result(NamedTuple):
    scores: Any
    components: Any
    variances: Any
    transform: Callable[[Any], Any] | None = None  # of new rows; valid only without scaling
    column_std: float = 1.0  # of a scaled column, with ddof=1


class Implementation(NamedTuple):
    name: str
    required_module: str
    backends: tuple[str, ...]
    reduce: Callable[[Any, ReduceOptions], Result]
    is_direct: bool = True  # if not, it enters a speed-up only where its variances are accurate
    is_applicable: Callable[[Any], bool] = lambda workload: True
    peer_group: str = ""  # each group gives a separate speed-up
    process: str = ""

    @property
    def is_installed(self):
        return importlib.util.find_spec(self.required_module) is not None


def is_anypca(implementation_name):
    return implementation_name.startswith("anypca")


def standardize_columns(X, scale=True):
    """Return X with zero mean and unit variance if `scale`, for a peer with no such option."""
    if not scale:
        return X
    xp = array_namespace(X)
    centered = X - xp.mean(X, axis=0)
    centered /= xp.std(X, axis=0, correction=1)
    return centered


def run_estimator(estimator, X):
    scores = estimator.fit_transform(X)
    return Result(scores, estimator.components_, estimator.explained_variance_, estimator.transform)


def _make_result(scores, vectors, variances, X):
    """Return the `Result` for components that are the columns of `vectors`."""
    get_mean = cache(lambda: array_namespace(X).mean(X, axis=0))
    return Result(scores, vectors.T, variances, lambda rows: (rows - get_mean()) @ vectors)


def reduce_anypca(X, options, solver="auto"):
    k = None if options.variance else options.k
    scores, model = anypca.reduce(
        X, k, variance=options.variance, scale=options.scale, solver=solver
    )
    return Result(scores, model.components, model.explained_variance, model.transform)


def reduce_sklearn(X, options, solver="auto"):
    from sklearn import config_context
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import StandardScaler

    is_on_gpu = type(X).__module__ != "numpy"
    estimator = PCA(
        options.k if solver == "randomized" else options.variance or options.k,
        svd_solver=solver,
        power_iteration_normalizer="QR" if is_on_gpu else "auto",
        random_state=0,
    )
    with config_context(array_api_dispatch=is_on_gpu):
        rows = StandardScaler().fit_transform(X) if options.scale else X
        result = run_estimator(estimator, rows)
    return result._replace(
        transform=config_context(array_api_dispatch=is_on_gpu)(result.transform),
        # StandardScaler uses ddof=0.
        column_std=math.sqrt(len(X) / (len(X) - 1)) if options.scale else 1.0,
    )


def reduce_torch_pca(X, options):
    from torch_pca import PCA

    return run_estimator(PCA(options.variance or options.k), standardize_columns(X, options.scale))


def reduce_pca_lowrank(X, options):
    import torch

    k = options.k
    U, S, V = torch.pca_lowrank(standardize_columns(X, options.scale), q=min(k + 6, *X.shape))
    return _make_result(U[:, :k] * S[:k], V[:, :k], S[:k] ** 2 / (len(X) - 1), X)


def reduce_flashlib(X, options, tol=None):
    from flashlib import PCA

    result = run_estimator(PCA(options.k, tol=tol), standardize_columns(X, options.scale))
    return result._replace(variances=result.variances * len(X) / (len(X) - 1))  # it uses ddof=0


def reduce_cuml(X, options):
    from cuml import PCA

    return run_estimator(PCA(n_components=options.k), standardize_columns(X, options.scale))


def reduce_textbook(X, options):
    """Center, decompose X.T @ X (X @ X.T for wide data) with `eigh`, and project."""
    xp = array_namespace(X)
    n, d = X.shape
    centered = standardize_columns(X) if options.scale else X - xp.mean(X, axis=0)
    product = centered.T @ centered if n >= d else centered @ centered.T
    values, vectors = xp.linalg.eigh(product / (n - 1))
    values = xp.flip(values)
    k = options.k
    if options.variance:
        k = int(xp.sum(xp.cumulative_sum(values) < options.variance * xp.sum(values))) + 1
    values = values[:k]
    # The copy is for NumPy, whose matmul may not use BLAS on a reversed view.
    vectors = xp.asarray(xp.flip(vectors[:, -k:], axis=1), copy=True)
    if n >= d:
        return _make_result(centered @ vectors, vectors, values, X)
    singular_values = xp.sqrt(values * (n - 1))
    components = centered.T @ vectors / singular_values
    return _make_result(vectors * singular_values, components, values, X)


@contextmanager
def _enable_tf32():
    import torch

    previous_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous_precision)


def _make_tf32_variants(peer):
    """Yield the peer with TF32: by a setting in torch, and by an environment variable in CuPy."""

    def reduce_with_tf32(X, options):
        with _enable_tf32():
            result = peer.reduce(X, options)
        return result._replace(transform=_enable_tf32()(result.transform))

    variant = peer._replace(name=f"{peer.name} TF32", peer_group="TF32")
    if "torch-cuda" in peer.backends:
        yield variant._replace(backends=("torch-cuda",), reduce=reduce_with_tf32)
    if "cupy" in peer.backends:
        yield variant._replace(backends=("cupy",), process=CUPY_TF32_PROCESS)


def _is_eigh_the_default(workload):
    """The solver selection rule of scikit-learn and torch-pca."""
    return workload.d <= 1000 and workload.n >= 10 * workload.d


def _needs_explicit_eigh(workload):
    return workload.n >= workload.d and not _is_eigh_the_default(workload)


def _avoids_large_svd(workload):
    """For a variance target, their other default is a full SVD, which is far slower than `eigh`."""
    n, d = workload.n, workload.d
    return bool(workload.k) or _is_eigh_the_default(workload) or n * d * min(n, d) <= 1e10


def _is_randomized_competitive(workload):
    """On large, tall data, one pass for the covariance is faster than a randomized SVD's passes."""
    return workload.n < 20 * workload.d or workload.n * workload.d <= 1e7


CUDA_BACKENDS = ("torch-cuda", "cupy")
DIRECT_PEERS = [
    Implementation(
        "scikit-learn",
        "sklearn",
        ("numpy", *CUDA_BACKENDS),
        reduce_sklearn,
        is_applicable=_avoids_large_svd,
    ),
    Implementation(
        "scikit-learn eigh",
        "sklearn",
        ("numpy", *CUDA_BACKENDS),
        partial(reduce_sklearn, solver="covariance_eigh"),
        is_applicable=_needs_explicit_eigh,
    ),
    Implementation("textbook", "numpy", ("numpy", "torch", *CUDA_BACKENDS), reduce_textbook),
    Implementation(
        "torch-pca",
        "torch_pca",
        ("torch", "torch-cuda"),
        reduce_torch_pca,
        is_applicable=_avoids_large_svd,
    ),
]
ANYPCA = Implementation("anypca", "anypca", ("numpy",), reduce_anypca)
ANYPCA_ON_CPU = [
    ANYPCA,
    ANYPCA._replace(
        backends=("torch",), is_applicable=lambda workload: workload.includes_cpu_tensor
    ),
]
PCA_LOWRANK = Implementation(
    "torch.pca_lowrank", "torch", ("torch-cuda",), reduce_pca_lowrank, is_direct=False
)
FLASHLIB = Implementation("FlashLib", "flashlib", ("torch-cuda",), reduce_flashlib)
IMPLEMENTATIONS = [
    *ANYPCA_ON_CPU,
    *(
        implementation._replace(name="anypca without fast", process=WITHOUT_FAST_PROCESS)
        for implementation in ANYPCA_ON_CPU
    ),
    ANYPCA._replace(backends=CUDA_BACKENDS),
    *DIRECT_PEERS,
    Implementation(
        "scikit-learn randomized",
        "sklearn",
        ("numpy",),
        partial(reduce_sklearn, solver="randomized"),
        is_direct=False,
        is_applicable=_is_randomized_competitive,
    ),
    PCA_LOWRANK._replace(backends=("torch",), is_applicable=_is_randomized_competitive),
    PCA_LOWRANK,
    FLASHLIB,
    Implementation("cuML", "cuml", ("cupy",), reduce_cuml),
    *(variant for peer in DIRECT_PEERS for variant in _make_tf32_variants(peer)),
    FLASHLIB._replace(
        name="FlashLib tol=1e-3", reduce=partial(reduce_flashlib, tol=1e-3), peer_group="TF32"
    ),
]


def select_implementations(workload, backends, process=""):
    """Return the (backend name, implementation) pairs to time on `workload`, anypca first."""
    supported = [name for name in backends if workload.dtype != "bfloat16" or "torch" in name]
    return [
        (backend, implementation)
        for implementation in IMPLEMENTATIONS
        if implementation.process == process and implementation.is_applicable(workload)
        for backend in implementation.backends
        if backend in supported
    ]
