"""The matrix-free solver: restarted block Lanczos, with one pass over the rows for each block."""

import math

import numpy as np

from anypca._accuracy import (
    DtypeRangeError,
    InsufficientPrecisionError,
    IterationLimitError,
    Tolerances,
)
from anypca._backends import get_backend, require_memory
from anypca._backends.arrays import Array
from anypca._backends.base import Eigenpairs
from anypca._inputs.source import ProductCosts
from anypca._linalg.lanczos import (
    RESIDUAL_FLOOR,
    ConvergenceStatus,
    LanczosBasis,
    check_convergence,
    extract_eigenpairs,
)
from anypca._options import Target
from anypca._solvers.operator import Operator

MAX_PASSES = 1000
# A dense pass costs as much as 24 more vectors, so a few large blocks are fastest. A sparse pass
# has no such overhead, and small blocks need fewer products in all.
N_OVERSAMPLES = 12
VARIANCE_TARGET_BLOCK_SIZE = 64
MAX_DENSE_BLOCK_SIZE = 256
MIN_SPARSE_BLOCK_SIZE = 16
# The basis restarts once it exceeds k by this many blocks, or by k if that is more.
RESTART_BLOCKS = 12
# The fraction of those extra vectors that a restart keeps.
RESTART_KEPT_FRACTION = 0.25
# Float32 products move each eigenvalue, and the trace, by about 1e-7 of the largest. They resolve
# a kept eigenvalue of this fraction of the largest, and a discarded sum of this fraction of all.
MIN_FLOAT32_KEPT_RATIO = 1e-3
MIN_FLOAT32_DISCARDED_RATIO = 1e-5


def solve_by_lanczos(
    operator: Operator,
    target: Target,
    tolerances: Tolerances,
    costs: ProductCosts,
    pass_budget: float | None,
) -> Eigenpairs:
    """Raises IterationLimitError once the estimated remaining passes exceed `pass_budget`."""
    assert operator.source is not None
    template, size, trace = operator.source.work_template, operator.size, operator.trace or 1.0
    if operator.dtype == "float32" and not 1e-16 < trace < 1e30 / operator.counts.n_samples:
        raise DtypeRangeError(f"The total variance of X, {trace:g}, is out of range for float32.")
    multiply = operator.get_data_matrix().multiply_covariance
    block_size = choose_block_size(costs, target.n_components)
    flops = size * block_size**2 * RESTART_BLOCKS
    pass_count = 0
    with get_backend(template).runtime.limit_threads_if_small(flops):
        while True:
            basis = LanczosBasis(lambda rows: multiply(rows) / trace, template, size, block_size)
            status, pass_count = _iterate_until_converged(
                basis, operator, target, costs, pass_count, pass_budget
            )
            if basis.is_complete or not status.cluster_exceeds_block:
                return extract_eigenpairs(basis, status, trace)._replace(is_measured=True)
            block_size *= 2


def choose_block_size(costs: ProductCosts, k: int | None) -> int:
    """Return the number of vectors in each pass. `k` is None for a variance target."""
    if not costs.per_pass:
        block_size = k // 8 if k else VARIANCE_TARGET_BLOCK_SIZE // 2
        return min(max(block_size, MIN_SPARSE_BLOCK_SIZE), VARIANCE_TARGET_BLOCK_SIZE)
    if k is None:
        return VARIANCE_TARGET_BLOCK_SIZE
    return min(4 * math.ceil((k + max(N_OVERSAMPLES, k // 4)) / 4), MAX_DENSE_BLOCK_SIZE)


def require_basis_memory(template: Array, size: int, vector_count: int) -> None:
    vector_count = min(vector_count, size)
    purpose = f"An iteration on {vector_count:,} vectors of length {size:,}"
    byte_count = 8 * vector_count * (3 * size + 4 * vector_count)
    require_memory(template, byte_count, purpose, "Ask for fewer components or less variance.")


def _iterate_until_converged(
    basis: LanczosBasis,
    operator: Operator,
    target: Target,
    costs: ProductCosts,
    pass_count: int,
    pass_budget: float | None,
) -> tuple[ConvergenceStatus, int]:
    """Return the converged status, and `pass_count` plus the passes that it took."""
    tolerances, variances, trace = operator.tolerances, operator.diagonal, operator.trace or 1.0
    column_floor = tolerances.column_floor * variances[variances > 0].min(initial=trace) / trace
    k = target.n_components or 1
    next_check = pass_count + 2
    while True:
        max_dimension = k + max(k, RESTART_BLOCKS * basis.block_size)
        require_basis_memory(basis.template, basis.size, max_dimension)
        while not basis.is_complete and (
            basis.dimension < k or (pass_count < next_check and basis.dimension < max_dimension)
        ):
            basis.append_block()
            pass_count += 1

        status = check_convergence(
            basis, target, tolerances, basis.residual_trace, operator.rank, column_floor
        )
        _require_sufficient_precision(status, basis, operator)
        if status.remaining_steps == 0:
            return status, pass_count
        # Passes already made count only if the estimates have kept proving too low.
        if pass_budget and max(status.remaining_steps, pass_count / 1.5) > pass_budget:
            raise IterationLimitError
        if not pass_budget and pass_count >= MAX_PASSES:
            raise RuntimeError(
                f'solver="iterative" did not converge in {MAX_PASSES} passes: the variances around '
                f"component {status.k} are nearly equal. Change n_components, or pass "
                'solver="covariance" or "gram".'
            )
        k = status.k
        # A convergence check costs less than a dense pass, but more than a sparse one.
        next_check = pass_count + (1 if costs.per_pass else status.remaining_steps)
        extra_count = max(k, RESTART_BLOCKS * basis.block_size)
        if basis.dimension >= k + extra_count:
            kept_count = k + int(RESTART_KEPT_FRACTION * extra_count)
            basis.restart(status.values[:kept_count], status.coordinates)


def _require_sufficient_precision(
    status: ConvergenceStatus, basis: LanczosBasis, operator: Operator
) -> None:
    values, k = status.values, min(status.k, operator.rank)
    if operator.dtype == "float32":
        has_converged = status.remaining_steps == 0
        # Until then, the Ritz value plus the residual trace bounds the eigenvalue from above.
        margin = 0.0 if has_converged else basis.residual_trace + RESIDUAL_FLOOR
        if values[k - 1] + margin < MIN_FLOAT32_KEPT_RATIO * values[0]:
            raise InsufficientPrecisionError
        discarded = 1 - np.sum(values[:k])
        if has_converged and k < operator.rank and discarded < MIN_FLOAT32_DISCARDED_RATIO:
            raise InsufficientPrecisionError
    if status.has_stagnated:
        raise InsufficientPrecisionError(
            f'solver="iterative" cannot resolve component {k}, whose variance is '
            f"{values[k - 1] / values[0]:.1e} of the largest. Ask for fewer components, or pass "
            "scale=True."
        )
