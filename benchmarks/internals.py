"""Every private name of anypca that the benchmarks use, so that a rename changes only this file."""

import math
import pkgutil
from typing import NamedTuple

from anypca._backends import enter_compute_context, get_backend, self_test
from anypca._backends.arrays import get_library_and_device
from benchmarks.workloads import Workload

# A path that does not begin with "anypca." is relative to this package.
CUDA_PACKAGE = "anypca._backends.cuda"
# The functions of each stage of `reduce`, in the modules whose globals the callers read.
STAGE_FUNCTIONS = {
    "covariance": ["anypca._blockwise.moments.queue_moments"],
    "eigenpairs": [
        "anypca._solvers.direct.compute_leading_eigenpairs",
        "eigensolver.queue_eigendecomposition",
        "eigensolver._compute_refined_eigenvectors",
    ],
    "scores": [
        "anypca._blockwise.transform.RowMapper._map_rows",
        "anypca._queued_fit.queue_gpu_projection",
    ],
}
# Below these sizes, a fit uses neither the tensor cores nor the fused kernels.
SIZE_THRESHOLDS = [
    "anypca._blockwise.moments.MIN_16BIT_ROWS",
    "anypca._blockwise.moments.MIN_16BIT_COLUMNS",
    "torch.BACKEND.tuning.min_fused_elements",
    "torch.BACKEND.tuning.min_float32_flops",
    "cupy.BACKEND.tuning.min_fused_elements",
    "cupy.BACKEND.tuning.min_float32_flops",
]

MILLION_ROWS = Workload(1_000_000, 1000, repeat_count=10)
BFLOAT16_ROWS = MILLION_ROWS._replace(dtype="bfloat16", is_centered=True)
# Too wide for the on-chip eigensolver, and with no eigengap.
WIDE_PATCHES = Workload(20_000, 3072, "patches")
WIDE_PATCHES_TO_100 = WIDE_PATCHES._replace(k=100)
CHEBYSHEV = "anypca._linalg.chebyshev"
CHEBYSHEV_SIZE = "torch.BACKEND.tuning.min_chebyshev_size"
USE_CUBLAS = (("scatter.MAX_FUSED_COLUMNS", 0),)


class Sweep(NamedTuple):
    """The candidate values of one tuning constant, and the stage whose time they affect."""

    stage: str
    constant: str
    values: list
    workload: Workload = MILLION_ROWS
    fixed_constants: tuple = ()  # (path, value) pairs that are set during the sweep

    def __str__(self):
        suffix = f" at {self.workload}" * (self.workload != MILLION_ROWS)
        return f"{self.stage}: {self.constant}{suffix}"


# These compile few kernels. `--suite tuning` adds the extended sweeps.
BASIC_SWEEPS = [
    Sweep("covariance", "scatter.MAX_FUSED_COLUMNS", [0, 1792]),  # 0 selects cuBLAS
    Sweep("covariance", "scatter.SLAB_ROWS", [1024, 2048, 4096]),
    Sweep("covariance", "scatter.TASK_ROWS", [16, 32, 64]),
    Sweep("covariance", "scatter.RING_FACTOR", [2, 3, 6]),
    Sweep("covariance", "scatter.MIN_PANEL_COLUMNS", [256, 512, 1024], fixed_constants=USE_CUBLAS),
    Sweep("scores", "projection.PROJECTION_THREADS", [128, 256]),
    Sweep("scores", "projection.TILE_BATCH", [2, 3, 4]),
    Sweep("eigenpairs", CHEBYSHEV_SIZE, [384, math.inf], WIDE_PATCHES_TO_100),
    Sweep("eigenpairs", CHEBYSHEV_SIZE, [384, math.inf], WIDE_PATCHES),
]
SCRATCH_SIZES = [128 << 20, 512 << 20, 1536 << 20]
EXTENDED_SWEEPS = [
    Sweep("covariance", "scatter.MAX_FUSED_COLUMNS", [0, 1792], MILLION_ROWS._replace(d=384)),
    Sweep("covariance", "scatter.CUBLAS_SCRATCH_BYTES", SCRATCH_SIZES, fixed_constants=USE_CUBLAS),
    Sweep("covariance", "scatter.MAX_IN_PLACE_SHIFT", [1.0, -1.0], BFLOAT16_ROWS, USE_CUBLAS),
    Sweep("eigenpairs", f"{CHEBYSHEV}.MAX_BLOCK_SIZE", [320, 640, 1024], WIDE_PATCHES),
    Sweep("eigenpairs", f"{CHEBYSHEV}.DEFAULT_BLOCK_RATIO", [1.3, 1.6, 2.0], WIDE_PATCHES_TO_100),
]


def compute_eigenpairs(matrix, k):
    """Return the k leading eigenvalues and eigenvectors, as a fit on the matrix's device would."""
    with enter_compute_context(matrix):
        eigenpairs = get_backend(matrix).ops.compute_eigenpairs(matrix, k, False)
        return eigenpairs.values[:k], eigenpairs.compute_vectors(k)


def get_compute_dtype(covariance_arguments):
    """Return the dtype argument of a call of the covariance stage."""
    return covariance_arguments[1]


def resolve_path(path):
    """Return the module or object that has the attribute at `path`, and the attribute's name."""
    absolute_path = path if path.startswith("anypca.") else f"{CUDA_PACKAGE}.{path}"
    owner, _, name = absolute_path.rpartition(".")
    return pkgutil.resolve_name(owner), name


def set_constant(monkeypatch, path, value):
    """Set the attribute at `path` for one case, and return its previous value."""
    owner, name = resolve_path(path)
    previous_value = vars(owner)[name]
    monkeypatch.setitem(vars(owner), name, value)  # `setattr` raises for a frozen dataclass
    return previous_value


def remove_size_thresholds(monkeypatch, backend_name):
    """Make small inputs of the named backend use the fast paths."""
    for path in SIZE_THRESHOLDS:
        if path.startswith(("anypca.", backend_name.partition("-")[0])):
            set_constant(monkeypatch, path, 0)


def list_enabled_fast_paths(array):
    """Return the fast paths that passed their self-test on the array's device, and remain on."""
    disable_reasons = self_test.fast_path_status.get(get_library_and_device(array), {})
    return [name for name, reason in disable_reasons.items() if not reason]


def reset_self_tests():
    """Make anypca repeat each self-test, and warn again if one fails."""
    self_test.fast_path_status.clear()
    self_test._tested_variants.clear()
    self_test._warned_reasons.clear()
