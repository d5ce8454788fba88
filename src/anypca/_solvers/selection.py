"""The (solver, dtype) candidates of a fit, from the fastest to the most accurate.

1. A direct solver decomposes the smaller of the covariance and the Gram matrix, or the matrix that
   `solver=` names, in each dtype that the source supports. For float64 data, the SVD follows.
2. The iterative solver replaces it if that matrix does not fit in memory.
3. The iterative solver precedes it if `solver=` names it, or if its estimated passes cost less. For
   dense rows that estimate comes from the spectrum of a sample.

Costs are in multiply-adds of a dense product in the data's own dtype, as measured on two x86 cores.
They only have to order the choices.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from anypca._accuracy import TOLERANCES, Tolerances, compute_residual_tolerance
from anypca._backends import get_backend, has_eigh_memory, require_eigh_memory, require_memory
from anypca._backends.arrays import Array, ComputeDtype, divide_or_zero, get_namespace, to_numpy
from anypca._backends.base import Eigenpairs
from anypca._inputs import DenseSource, MomentSource, RowSource
from anypca._inputs.batches import BatchStream
from anypca._linalg.chebyshev import compute_chebyshev_rate
from anypca._linalg.eigh import compute_eigvalsh
from anypca._options import Options, Target
from anypca._solvers.direct import solve_by_eigh, solve_by_svd
from anypca._solvers.iterative import choose_block_size, require_basis_memory, solve_by_lanczos
from anypca._solvers.operator import Operator

# For each entry of X: computing its column's variance.
VARIANCE_COST = 45
# For each entry of the square matrix: accumulating it, standardizing it and iterating on it.
MATRIX_ENTRY_COST = 1500
# For each entry of each pair of vectors that are orthogonalized.
ORTHOGONALIZATION_COST = 16
# Up to this size, a direct solver is always faster.
MAX_DIRECT_ONLY_SIZE = 64
# The iterative solver must be estimated to cost under this fraction of a direct one: it may fail.
MAX_ITERATIVE_COST_FRACTION = 0.8
# The estimate where the spectrum is unknown or flat.
DEFAULT_PASS_COUNT = 40
# The rows of the sample, and the time to decompose their Gram matrix.
PROBE_ROWS = 256
PROBE_MILLISECONDS = 4
# The probe must cost under this fraction of a direct solver, since it may not change the choice.
MAX_PROBE_COST_FRACTION = 0.03


class Candidate(NamedTuple):
    solver_name: str  # as `Model.solver` reports it
    compute_dtype: ComputeDtype
    solve: Callable[[Operator, Target, Tolerances], Eigenpairs]


SVD_CANDIDATE = Candidate("svd", "float64", solve_by_svd)


def select_solver_candidates(source: MomentSource, options: Options) -> list[Candidate]:
    if not isinstance(source, RowSource):  # only its covariance remains
        return [Candidate("covariance", "float64", solve_by_eigh)]
    _require_components_memory(source, options)
    (n, d), solver, template = source.shape, options.solver, source.work_template
    default_solver = "gram" if n < d and "gram" in source.supported_solvers else "covariance"
    size = n if default_solver == "gram" else d
    if solver not in ("auto", "iterative"):
        size = {"covariance": d, "gram": n, "svd": size}[solver]
        hint = 'Use solver="auto" or "iterative".'
        require_eigh_memory(template, size, f"the {solver} solver", hint)
        return _list_direct_candidates(source, options, solver)

    candidates = []
    if "iterative" not in source.supported_solvers:
        hint = "Fit the data as one array or file, or use fewer columns."
        require_eigh_memory(template, size, "a stream of chunks", hint)
    elif not has_eigh_memory(template, size):
        require_basis_memory(template, size, 2 * (options.target.n_components or 1))
        return _list_iterative_candidates(source, options)
    elif solver == "iterative":
        candidates = _list_iterative_candidates(source, options)
    elif size > MAX_DIRECT_ONLY_SIZE and (pass_budget := _choose_pass_budget(source, options)):
        candidates = _list_iterative_candidates(source, options, pass_budget)
    return candidates + _list_direct_candidates(source, options, default_solver)


def require_supported_solver(source: MomentSource | BatchStream, options: Options) -> None:
    if options.solver not in ("auto", *source.supported_solvers):
        raise ValueError(
            f'solver="{options.solver}" needs all the rows at once, but X is read in chunks, in '
            "one pass. Omit solver, or pass one array."
        )


def _require_components_memory(source: RowSource, options: Options) -> None:
    """The components of wide data can take far more memory than any solver does."""
    (n, d), target = source.shape, options.target
    k = target.n_components or 1
    # For variance=1.0, the direct solvers compute every component before they know the rank.
    if target.variance == 1 and n < d and options.solver != "iterative":
        k = n if has_eigh_memory(source.work_template, n) else k
    purpose = f"{k:,} components of {d:,} features"
    # They are float64 on the host, and truncating the spectrum copies them.
    require_memory(np.empty(0), 2 * 8 * k * d, purpose, "Pass a smaller n_components.")


def _list_direct_candidates(source: RowSource, options: Options, solver: str) -> list[Candidate]:
    if solver == "svd":
        return [SVD_CANDIDATE]
    is_covariance = solver == "covariance"
    dtypes: list[ComputeDtype] = ["float64"]
    if options.precision == "auto":
        dtypes = source.get_compute_dtypes(source.shape[1 if is_covariance else 0])
    candidates = [
        Candidate(solver, dtype, solve_by_eigh)
        for dtype in dtypes
        if is_covariance or dtype != "float16"
    ]
    # Float64 products always suffice for float32 data. Float64 data has tighter tolerances, which
    # on a steep spectrum only the SVD meets.
    return [*candidates, SVD_CANDIDATE] if source.working_dtype == "float64" else candidates


def _list_iterative_candidates(
    source: RowSource, options: Options, pass_budget: float | None = None
) -> list[Candidate]:
    costs = source.estimate_costs()
    dtypes: list[ComputeDtype] = ["float64"]
    if options.precision == "auto" and options.target.variance != 1:
        dtypes = source.get_compute_dtypes(min(source.shape), thin=True)
    if pass_budget and costs.per_pass:
        dtypes = dtypes[:1]  # a float64 pass over dense rows costs twice what was budgeted
    solve = partial(solve_by_lanczos, costs=costs, pass_budget=pass_budget)
    return [Candidate("iterative", dtype, solve) for dtype in dtypes]


def _choose_pass_budget(source: RowSource, options: Options) -> float | None:
    """Return the passes that cost as much as a direct solver, or None if they may not suffice."""
    (n, d), target = source.shape, options.target
    if target.variance == 1:
        return None
    size, k, costs = min(n, d), target.n_components, source.estimate_costs()
    millisecond = get_backend(source.work_template).tuning.flops_per_millisecond
    direct_cost = costs.square_product + MATRIX_ENTRY_COST * size * size
    probe_cost = PROBE_MILLISECONDS * millisecond + PROBE_ROWS**2 * d / 2
    is_sparse = not costs.per_pass
    if not is_sparse and probe_cost > MAX_PROBE_COST_FRACTION * direct_cost:
        return None

    block_size = choose_block_size(costs, k)
    vector_pairs = block_size * ((k or block_size) + 3 * block_size)
    host_cost = ORTHOGONALIZATION_COST * size * vector_pairs + millisecond
    pass_cost = costs.per_pass + costs.per_vector * block_size + host_cost
    if is_sparse:
        # Its spectrum is seldom steep enough for a direct solver to avoid the dense eigensolver.
        pass_budget = (direct_cost + 3 * size**3) / pass_cost
        is_k_small = k < size / 10 if k else size > 5000
        return pass_budget if is_k_small and pass_budget > DEFAULT_PASS_COUNT else None

    sample = source.sample_rows(PROBE_ROWS) if isinstance(source, DenseSource) else None
    if sample is None or (ratios := _estimate_variance_ratios(sample, options)) is None:
        return None
    pass_budget = (direct_cost - n * d * VARIANCE_COST) / pass_cost
    tolerances = TOLERANCES[source.working_dtype]
    pass_count = _estimate_pass_count(ratios, d, block_size, target, tolerances)
    return pass_budget if pass_count < MAX_ITERATIVE_COST_FRACTION * pass_budget else None


def _estimate_variance_ratios(sample: Array, options: Options) -> np.ndarray | None:
    """Return the descending explained variance ratios of `sample`, or None if it has none.

    A small sample spreads out equal variances, but preserves a gap or a steady decay.
    """
    xp, backend = get_namespace(sample), get_backend(sample)
    if options.center:
        sample = sample - xp.mean(sample, axis=0)
    if options.scale:
        sample = sample * divide_or_zero(1.0, xp.sqrt(xp.mean(sample * sample, axis=0)))
    with backend.runtime.limit_threads_if_small(PROBE_ROWS * sample.shape[1]):
        gram = to_numpy(backend.ops.matmul(sample, sample.T)).astype(float)
        if not 0 < np.trace(gram) < np.inf:
            return None
        return compute_eigvalsh(gram / np.trace(gram), sample)[::-1].clip(1e-12)


def _estimate_pass_count(
    ratios: np.ndarray, feature_count: int, block_size: int, target: Target, tolerances: Tolerances
) -> float:
    """Return the passes that Lanczos needs from a random start, given a sample's `ratios`."""
    k, sample_size = target.count_components(ratios, 1.0, tolerances), len(ratios)
    dimension = max(k + 1, block_size)
    # The Marchenko-Pastur edge: a sample of noise has variances up to this multiple of their mean.
    noise_edge = 1.1 * (1 + math.sqrt(sample_size / feature_count)) ** 2
    if dimension > sample_size * 3 // 4 or ratios[k - 1] < noise_edge * np.mean(ratios[k:]):
        return DEFAULT_PASS_COUNT
    # Allow for an initial residual of several times the eigenvalue.
    reduction = 6 / compute_residual_tolerance(np.ones(1), 0.0, tolerances)[0]
    outside_ratio = ratios[min(dimension + block_size // 2, sample_size - 2)]
    rate = compute_chebyshev_rate(ratios[k - 1] / outside_ratio)
    pass_count = math.ceil(k / block_size) + math.log(reduction) / rate
    if target.n_components is None and k > sample_size / 5:  # the sample understates k, up to 5x
        return max(pass_count, DEFAULT_PASS_COUNT)
    return pass_count
