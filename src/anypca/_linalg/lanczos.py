"""Block Lanczos with full reorthogonalization and thick restarts, and its convergence test.

The operator M is positive semidefinite and has trace 1. Vectors are rows.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from array_api_compat import device

from anypca._accuracy import (
    Tolerances,
    compute_residual_tolerance,
    is_eigenvalue_resolved,
    is_in_cluster,
)
from anypca._backends import get_backend
from anypca._backends.arrays import Array, convert_like, get_namespace, to_numpy
from anypca._backends.base import Eigenpairs
from anypca._backends.blocks import multiply_in_parallel
from anypca._linalg.chebyshev import compute_chebyshev_rate
from anypca._linalg.eigh import compute_eigh
from anypca._options import Target

# Added to a rank-deficient block, so that the basis grows past an invariant subspace.
BREAKDOWN_PERTURBATION = 1e-15
# The rounding error in a residual norm.
RESIDUAL_FLOOR = 4e-15
MAX_ORTHOGONALIZATION_PASSES = 8
# A cluster's residuals may use this fraction of their tolerance, since a random start can give an
# undetected eigenvector less than its expected weight.
CLUSTER_RESIDUAL_FRACTION = 1 / 3


class LanczosBasis:
    """An orthonormal basis of a block Krylov subspace. `multiply` maps rows V to V @ M."""

    def __init__(
        self, multiply: Callable[[Array], Array], template: Array, size: int, block_size: int
    ) -> None:
        self.template = template
        self.size = size
        self.block_size = min(block_size, size)
        self.projection = np.empty((0, 0))  # basis @ M @ basis.T
        self._multiply = multiply
        self._matmul = partial(multiply_in_parallel, get_backend(template))
        self._rng = np.random.default_rng(0)
        self._buffer = convert_like(np.empty((0, size)), template)
        # The part of the last block's product that is outside the basis.
        self._residual = self._draw_random_rows(self.block_size)
        self._residual_gram = to_numpy(self._residual @ self._residual.T)
        # The next product is orthogonal to the rows before this index, in exact arithmetic.
        self._coupled_start = 0
        # The squared norm that the last reorthogonalization removed.
        self._removed_squared_norm = 0.0

    @property
    def dimension(self) -> int:
        return len(self.projection)

    @property
    def is_complete(self) -> bool:
        return self.dimension == self.size

    @property
    def residual_trace(self) -> float:
        """The trace of M on the basis's orthogonal complement."""
        return max(1 - float(np.trace(self.projection)), 0.0)

    @property
    def captured_squared_norm(self) -> float:
        """The squared Frobenius norm of M, minus that of M on the orthogonal complement."""
        return float(np.sum(self.projection**2) + 2 * np.trace(self._residual_gram))

    def append_block(self) -> None:
        start = self.dimension
        block = self._orthonormalize_residual()
        basis = self._store_rows(block)
        product = self._multiply(block)
        # Nearly all of a product lies along its own block and the previous one. Once those parts
        # are removed, one Gram-Schmidt pass over the whole basis is as accurate as two.
        coupled_rows = basis[self._coupled_start :, :]
        local_coefficients = product @ coupled_rows.T
        product = product - local_coefficients @ coupled_rows
        corrections = self._matmul(product, basis.T)
        self._residual = product - self._matmul(corrections, basis)
        self._residual_gram = to_numpy(self._residual @ self._residual.T)

        coefficients = to_numpy(corrections).copy()
        self._removed_squared_norm = float(np.sum(coefficients**2))
        coefficients[:, self._coupled_start :] += to_numpy(local_coefficients)
        self._coupled_start = start
        self.projection = np.pad(self.projection, (0, block.shape[0]))
        self.projection[start:] = coefficients
        self.projection[:, start:] = coefficients.T

    def compute_ritz_pairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the descending Ritz values, their vectors' coordinates and residual norms."""
        values, eigenvectors = compute_eigh(self.projection, self.template)
        coordinates = eigenvectors.T[::-1].copy()
        last_block = coordinates[:, -len(self._residual_gram) :] * (not self.is_complete)
        squared_norms = np.sum((last_block @ self._residual_gram) * last_block, axis=1)
        # That sum cancels, so it resolves nothing under its own rounding error.
        rounding_error = 1e-15 * np.trace(self._residual_gram) * np.sum(last_block**2, axis=1)
        residual_norms = np.sqrt(np.abs(squared_norms) + rounding_error) + RESIDUAL_FLOOR
        return values[::-1], coordinates, residual_norms

    def compute_vectors(self, coordinates: np.ndarray) -> Array:
        basis = self._buffer[: coordinates.shape[1], :]
        return self._matmul(convert_like(coordinates, self.template), basis)

    def restart(self, values: np.ndarray, coordinates: np.ndarray) -> None:
        """Keep only the Ritz vectors of these leading `values`. `append_block` must follow."""
        vectors = self.compute_vectors(coordinates[: len(values)])
        self.projection = np.empty((0, 0))
        self._store_rows(vectors)
        self.projection = np.diag(values)
        self._coupled_start = 0

    def _store_rows(self, rows: Array) -> Array:
        """Write `rows` after the basis, and return both."""
        xp = get_namespace(rows)
        start, stop = self.dimension, self.dimension + rows.shape[0]
        basis = self._buffer[:start, :]
        if get_backend(rows).runtime.get_block_splitter(rows, False):  # arrays are immutable
            self._buffer = xp.concat([basis, rows])
            return self._buffer
        if stop > self._buffer.shape[0]:
            shape = (min(2 * stop, self.size), self.size)
            self._buffer = xp.empty(shape, dtype=rows.dtype, device=device(rows))
            self._buffer[:start, :] = basis
        self._buffer[start:stop, :] = rows
        return self._buffer[:stop, :]

    def _draw_random_rows(self, row_count: int) -> Array:
        uniform = self._rng.random((row_count, self.size)) - 0.5
        return convert_like(uniform * math.sqrt(12 / self.size), self.template)

    def _orthonormalize_residual(self) -> Array:
        """Return the next block, by whitening the residual and projecting out the basis in turn."""
        basis, block = self._buffer[: self.dimension, :], self._residual
        row_count = min(self.block_size, self.size - self.dimension)
        values, rotation = compute_eigh(self._residual_gram, self.template)
        is_rank_deficient = values[0] <= max(1e-12 * values[-1], BREAKDOWN_PERTURBATION**2)
        if is_rank_deficient:
            noise = BREAKDOWN_PERTURBATION * self._draw_random_rows(block.shape[0])
            block = block + (noise - (noise @ basis.T) @ basis)
            values, rotation = compute_eigh(to_numpy(block @ block.T), self.template)
        is_ill_conditioned = not values[0] > 1e-4 * max(values[-1], self._removed_squared_norm)
        for pass_index in range(MAX_ORTHOGONALIZATION_PASSES):
            norms = np.sqrt(np.maximum(values, 1e-15 * values[-1]))
            block = convert_like((rotation / norms).T[-row_count:], self.template) @ block
            if pass_index and values[0] > 0.25:
                break
            if is_rank_deficient or is_ill_conditioned:
                block = block - (block @ basis.T) @ basis
            values, rotation = compute_eigh(to_numpy(block @ block.T), self.template)
        return block


class ConvergenceStatus(NamedTuple):
    values: np.ndarray  # the Ritz values
    coordinates: np.ndarray  # of the Ritz vectors
    k: int  # how many of them the target keeps
    remaining_steps: int = 0  # an optimistic estimate, which is zero once they have converged
    cluster_exceeds_block: bool = False  # so an eigenvalue's multiplicity may be understated
    has_stagnated: bool = False  # the residuals are at rounding level, but over their tolerance


def check_convergence(
    basis: LanczosBasis,
    target: Target,
    tolerances: Tolerances,
    complement_upper_bound: float,
    rank: int,
    column_floor: float = 0.0,
) -> ConvergenceStatus:
    """Compare the residual norms of the Ritz pairs that `target` keeps with their tolerances.

    `complement_upper_bound` bounds the eigenvalues of M on the basis's orthogonal complement.
    Eigenvalues past `rank` are known to be zero. `column_floor` is that of the smallest column.
    """
    values, coordinates, residual_norms = basis.compute_ritz_pairs()
    if rank == 0:
        return ConvergenceStatus(values, coordinates, target.n_components or 1)
    k, block_size = target.count_components(values, 1.0, tolerances), basis.block_size
    floor = column_floor + tolerances.leading_floor * values[0]
    is_target_met = basis.is_complete or target.variance is None or k < len(values)
    if target.variance == 1:
        is_target_met = basis.is_complete or basis.residual_trace < max(floor, RESIDUAL_FLOOR)

    kept = np.maximum(values[: min(k, rank)], 1e-300)
    has_gap = complement_upper_bound < kept[-1] / 2
    max_norms = compute_residual_tolerance(kept, floor, tolerances, has_gap=has_gap)
    excess = float(np.max(residual_norms[: len(kept)] / max_norms))
    if not has_gap and not basis.is_complete and kept[-1] > floor:
        cluster_excess = _compute_cluster_residual_ratio(
            basis, values, residual_norms, kept, tolerances
        )
        excess = max(excess, cluster_excess)
    remaining_steps = 0 if is_target_met else 1
    if is_target_met and excess > 1:
        next_block_value = max(values[min(k + block_size, len(values)) - 1], 1e-8 * kept[-1])
        rate = compute_chebyshev_rate(kept[-1] / next_block_value)
        remaining_steps = math.ceil(math.log(excess) / rate)

    has_stagnated = (
        is_target_met
        and not is_eigenvalue_resolved(kept[-1], 2 * RESIDUAL_FLOOR, floor, tolerances)
        and residual_norms[len(kept) - 1] < max(100 * RESIDUAL_FLOOR, max_norms[-1])
    )
    block_ends = kept[block_size - 1 :]
    fills_block = is_in_cluster(block_ends, kept[: len(block_ends)], tolerances)
    cluster_exceeds_block = not has_gap and bool(np.any(fills_block & (block_ends > floor)))
    return ConvergenceStatus(
        values, coordinates, k, remaining_steps, cluster_exceeds_block, bool(has_stagnated)
    )


def extract_eigenpairs(basis: LanczosBasis, status: ConvergenceStatus, trace: float) -> Eigenpairs:
    """Return the Ritz pairs of `trace * M`. Values after the first `status.k` are lower bounds."""
    kept_vectors = basis.compute_vectors(status.coordinates[: status.k])

    def compute_vectors(count: int) -> Array:
        if count <= status.k:
            return kept_vectors[:count, :]
        return basis.compute_vectors(status.coordinates[:count])

    residual_trace = 0.0 if basis.is_complete else basis.residual_trace * trace
    return Eigenpairs(status.values * trace, compute_vectors, residual_trace)


def _compute_cluster_residual_ratio(
    basis: LanczosBasis,
    values: np.ndarray,
    residual_norms: np.ndarray,
    kept: np.ndarray,
    tolerances: Tolerances,
) -> float:
    """Return the residual norm of the last kept value's cluster, if any, over its tolerance.

    Any combination of m nearly equal eigenvectors has a small residual. One with a larger, still
    undetected eigenvalue is about 1 / sqrt(m) of each, so the tolerance shrinks by that factor.
    """
    min_cluster_size = max(basis.block_size // 2, 2)
    cluster_norms = residual_norms[is_in_cluster(values, kept[-1], tolerances)]
    if len(cluster_norms) < min_cluster_size:
        return 0.0
    max_cluster_size = min(basis.size, 1 / kept[-1])  # the trace is 1
    max_norm = CLUSTER_RESIDUAL_FRACTION * compute_residual_tolerance(kept, 0.0, tolerances)[-1]
    max_norm = max(max_norm / math.sqrt(max_cluster_size), 1e-14 * values[0])
    rms_norm = np.sqrt(np.mean((cluster_norms[:min_cluster_size] - RESIDUAL_FLOOR) ** 2))
    return float(rms_norm / max_norm)
