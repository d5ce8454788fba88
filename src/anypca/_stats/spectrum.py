"""The kept eigenpairs: their truncation, their signs, and the variance that they discard."""

import math
from dataclasses import dataclass, replace

import numpy as np

from anypca._accuracy import Tolerances
from anypca._backends.arrays import (
    Array,
    astype,
    divide_or_zero,
    get_array_device,
    get_namespace,
    to_float,
    to_numpy,
)
from anypca._options import Target

# Entries within this relative distance of a component's largest count as tied with it.
SIGN_TIE_TOLERANCE = 1e-4
# Rounding can put a variance that is just over its floor just under it.
FLOOR_MARGIN = 0.95


@dataclass(frozen=True)
class Spectrum:
    """Components and their variances, in float64. In a stack, both are zero past `counts`."""

    components: Array  # (..., k, d)
    variances: Array  # (..., k), descending
    total_variance: Array | float  # (...)
    discarded_variance: Array | float  # (...)
    counts: Array | None = None  # (...): each problem's number of components, in a stack

    @property
    def retained_ratio(self) -> Array:
        """(...): the fraction of the total variance that the components have."""
        xp = get_namespace(self.variances)
        retained = xp.sum(self.variances, axis=-1)
        zeros = xp.zeros_like(retained)
        ratio = divide_or_zero(retained, zeros + self.total_variance)
        return xp.where((zeros == self.discarded_variance) | (ratio > 1), 1.0, ratio)

    def truncate(self, target: Target, tolerances: Tolerances) -> "Spectrum":
        """Return the leading components of one problem that meet `target`."""
        variances, retained_ratio = to_numpy(self.variances), to_float(self.retained_ratio)
        if target.variance and target.variance - tolerances.target_allowance > retained_ratio:
            raise ValueError(
                f"variance={target.variance} exceeds the {retained_ratio:.6%} that the model "
                f"keeps. Fit again with variance={target.variance}."
            )
        rank, total_variance = (
            max(_count_through_last_nonzero(variances), 1),
            to_float(self.total_variance),
        )
        k = target.count_components(variances[:rank], total_variance, tolerances)
        if k > len(variances):
            raise ValueError(
                f"n_components={k} exceeds the model's {len(variances)} components. "
                f"Fit again with n_components={k}."
            )
        # A copy frees the other rows. On a GPU it would have to be ordered with every other stream.
        components = self.components[:k, :]
        components = components.copy() if isinstance(components, np.ndarray) else components
        discarded = self.discarded_variance + get_namespace(self.variances).sum(self.variances[k:])
        return Spectrum(components, self.variances[:k], self.total_variance, discarded)

    def complete_basis(self, k: int) -> "Spectrum":
        """Return `k` components. Those with no variance depend only on the others' span."""
        rank = _count_through_last_nonzero(self.variances)
        if rank == k:
            return self
        components = complete_orthonormal_rows(self.components[:rank], k)
        variances = np.pad(self.variances[:rank], (0, k - rank))
        return replace(self, components=components, variances=variances)


def truncate_spectrum(
    spectrum: Spectrum,
    counts: Array,
    feature_variances: Array,
    target: Target,
    tolerances: Tolerances,
    resolution: float,
) -> Spectrum:
    """Keep the first `counts` components, or for a variance target only those within the rank.

    `spectrum` is an eigensolver's result: it has every computed eigenvalue, so perhaps more than
    it has components, and the sum of the others as its discarded variance. `resolution` is their
    error, relative to the largest. Variances under the floors of `tolerances` become zero.
    """
    components, eigenvalues = spectrum.components, spectrum.variances
    xp = get_namespace(eigenvalues)
    indices = xp.arange(eigenvalues.shape[-1], device=get_array_device(eigenvalues))
    counts, variances = xp.asarray(counts), eigenvalues[..., : components.shape[-2]]
    column_variance = xp.vecdot(components * components, feature_variances[..., None, :])
    floors = tolerances.compute_floor(column_variance, eigenvalues[..., :1])
    is_kept = variances > FLOOR_MARGIN * floors
    if target.variance is not None:
        component_indices = indices[: components.shape[-2]]
        is_kept = is_kept & (component_indices < counts[..., None])
        counts = xp.max(xp.where(is_kept, component_indices, 0), axis=-1) + 1
    variances = xp.where(is_kept, variances, 0.0)

    tail = xp.sum(xp.where(indices < counts[..., None], 0.0, eigenvalues), axis=-1)
    d = feature_variances.shape[-1]
    discarded = threshold_discarded_variance(spectrum, tail, d - counts, d, tolerances, resolution)

    is_stack = counts.ndim > 0
    k = target.n_components or int(xp.max(counts) if is_stack else counts)
    components, variances = components[..., :k, :], variances[..., :k]
    # Rounding must not give a constant feature any weight.
    if xp.count_nonzero(feature_variances) < math.prod(feature_variances.shape):
        is_constant = (variances[..., None] > 0) & (feature_variances[..., None, :] == 0)
        components = xp.where(is_constant, 0.0, components)
    components = normalize_signs(components)
    if not is_stack:
        return Spectrum(components, variances, spectrum.total_variance, float(discarded))
    if target.variance is not None:
        components = xp.where((indices[:k] < counts[..., None])[..., None], components, 0.0)
    return Spectrum(components, variances, spectrum.total_variance, discarded, counts)


def threshold_discarded_variance(
    spectrum: Spectrum,
    tail_variance: Array,
    direction_count: Array,
    d: int,
    tolerances: Tolerances,
    resolution: float,
) -> Array:
    """Return the variance of the discarded directions, or 0 if it is under their floors.

    `tail_variance` is the sum of the discarded entries of `spectrum.variances`, and `d` the number
    of features. The other parameters are those of `truncate_spectrum`.
    """
    xp, largest = get_namespace(spectrum.variances), spectrum.variances[..., 0]
    discarded = tail_variance + spectrum.discarded_variance
    floor = tolerances.compute_floor(spectrum.total_variance / d, largest)
    floor = xp.maximum(floor, resolution * largest)
    return xp.where(discarded > astype(direction_count, "float64") * floor, discarded, 0.0)


def complete_orthonormal_rows(basis: np.ndarray, k: int) -> np.ndarray:
    """Return `k` orthonormal rows: those of `basis`, then ones that depend only on its span."""
    complement = np.random.default_rng(0).standard_normal((k - len(basis), basis.shape[1]))
    for _ in range(2):
        complement = np.linalg.qr((complement - (complement @ basis.T) @ basis).T)[0].T
    return np.concatenate([basis, normalize_signs(complement)])


def normalize_signs(components: Array) -> Array:
    """Return `(..., k, d)` components with the first of each one's largest entries positive."""
    xp = get_namespace(components)
    magnitudes = abs(components)
    is_largest = magnitudes >= (1 - SIGN_TIE_TOLERANCE) * xp.max(magnitudes, axis=-1, keepdims=True)
    first = xp.argmax(astype(is_largest, "int8"), axis=-1, keepdims=True)
    return xp.where(xp.take_along_axis(components, first, axis=-1) < 0, -components, components)


def _count_through_last_nonzero(variances: np.ndarray) -> int:
    """Return the number of entries up to the last nonzero one, or 0 if all are zero."""
    return int(np.flatnonzero(variances).max(initial=-1)) + 1
