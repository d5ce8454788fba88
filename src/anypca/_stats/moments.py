"""Sample counts and moments, their exact merging, and the standardization that follows from them.

With W the sum of the weights w, the effective sample size is n = W² / sum(w * min(w, 1)). That is
W for frequency weights, and Kish's W² / sum(w²) for reliability weights. The divisor of a variance
is W (n - 1) / n.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from anypca._accuracy import DtypeRangeError
from anypca._backends.arrays import (
    Array,
    FloatDtype,
    astype,
    convert_like,
    divide_or_zero,
    get_namespace,
    rsqrt_or_zero,
    sqrt_or_zero,
    to_numpy,
)
from anypca._backends.base import RoundingErrorBound

# Centering a product, instead of the rows, loses digits in proportion to mean / std. So a sparse
# column whose mean**2 / variance exceeds this is centered explicitly. Four fifths of such a column
# are stored entries anyway.
MAX_IMPLICIT_CENTERING_RATIO = 4.0
# Below this fraction of W, `weight_sum - dof_correction` has lost digits to cancellation.
CANCELLATION_RATIO = 1e-3
# Below this fraction of W, the divisor counts as zero: moments that are divided by W underflow.
MIN_DIVISOR_RATIO = 1e-200
# Variances under these have lost digits to underflow.
UNDERFLOW_THRESHOLD: dict[FloatDtype, float] = {"float32": 1e-30, "float64": 1e-290}
# A variance under this fraction of the largest is under every floor of the accuracy contract.
NEGLIGIBLE_VARIANCE_RATIO: dict[FloatDtype, float] = {"float32": 1e-14, "float64": 1e-22}
# Values within this many machine epsilons of their mean differ only by rounding: 0.3 and 0.1 + 0.2,
# or the sums of a softmax's rows.
ROUNDING_EPSILONS = 4
# Integers that differ are never rounding error. One of them is at least 0.5 from their mean.
MAX_ROUNDING_TOLERANCE = 0.25
NO_ROUNDING_ERROR = RoundingErrorBound(0.0, 0.0)
WEIGHT_OVERFLOW_MESSAGE = "The sum of the weights overflows float64. Divide them by a constant."
VARIANCE_OVERFLOW_MESSAGE = (
    "X has values so large (about 1e140 or more) that their variance overflows float64. "
    "Divide X by a constant first."
)


class SampleSize(NamedTuple):
    """The two sizes are equal unless a weight exceeds 1."""

    effective: float
    # Kish's size. Repeats of a row add no independent observation, so `Monitor` discounts them.
    independent: float


class SampleCounts(NamedTuple):
    n_samples: int
    n_nonzero: int  # rows of positive weight
    weight_sum: float  # W
    dof_correction: float  # sum(w * min(w, 1)) / W: the weight spent on estimating the mean
    mean_repeats: float = 0.0  # sum(w * max(w - 1, 0)) / W
    divisor_remainder: float = 0.0  # the rounding error of W - dof_correction, where that cancels

    @classmethod
    def from_weights(cls, weights: Array) -> "SampleCounts":
        """Count a vector of valid float64 weights."""
        sums = to_numpy(get_namespace(weights).stack(compute_weight_statistics(weights))).tolist()
        return cls.from_sums(weights, *sums)

    @classmethod
    def from_sums(cls, weights: Array, n_nonzero: float, *sums: float) -> "SampleCounts":
        """Count `weights`, given the host's copy of `compute_weight_statistics(weights)`."""
        counts = cls(weights.shape[0], int(n_nonzero), *sums)
        if counts._has_cancellation:
            return counts._replace_divisor(float(compute_variance_divisor(weights)))
        return counts

    @property
    def effective_sample_size(self) -> float:
        return self.weight_sum / self.dof_correction if self.weight_sum else 0.0

    @property
    def weighted_size(self) -> SampleSize | None:
        """None if every weight is 1."""
        if self.n_samples == self.n_nonzero == self.weight_sum and self.dof_correction == 1:
            return None
        mean_weight = self.dof_correction + self.mean_repeats
        kish_size = self.weight_sum / mean_weight if self.weight_sum else 0.0
        # Counts that were stored without `mean_repeats` are still bounded by `n_nonzero`.
        return SampleSize(self.effective_sample_size, float(min(kish_size, self.n_nonzero)))

    @property
    def divisor(self) -> float:
        return (self.weight_sum - self.dof_correction) + self.divisor_remainder

    @property
    def has_positive_dof(self) -> bool:
        return self.divisor > MIN_DIVISOR_RATIO * self.weight_sum

    @property
    def _has_cancellation(self) -> bool:
        return self.weight_sum - self.dof_correction < CANCELLATION_RATIO * self.weight_sum

    def _replace_divisor(self, divisor: float) -> "SampleCounts":
        # For a divisor under W's last bit, W - dof_correction is rounding error alone.
        correction = self.weight_sum if divisor < self.weight_sum * 2**-52 else self.dof_correction
        remainder = divisor - (self.weight_sum - correction)
        return self._replace(dof_correction=correction, divisor_remainder=remainder)

    def merge(self, other: "SampleCounts") -> "SampleCounts":
        weight_sum = self.weight_sum + other.weight_sum
        if weight_sum == math.inf:
            raise ValueError(WEIGHT_OVERFLOW_MESSAGE)
        self_fraction = self.weight_sum / (weight_sum or 1)
        other_fraction = other.weight_sum / (weight_sum or 1)
        counts = SampleCounts(
            self.n_samples + other.n_samples,
            self.n_nonzero + other.n_nonzero,
            weight_sum,
            self.dof_correction + (other.dof_correction - self.dof_correction) * other_fraction,
            self_fraction * self.mean_repeats + other_fraction * other.mean_repeats,
        )
        if not counts._has_cancellation:
            return counts
        mean_divisor = self_fraction * self.divisor + other_fraction * other.divisor
        return counts._replace_divisor(mean_divisor + 2 * self_fraction * other.weight_sum)

    def require_positive_dof(self) -> None:
        if self.n_samples == 0:
            raise ValueError("X has no rows. PCA needs at least two rows.")
        if self.weight_sum == 0:
            raise ValueError("All weights are zero. Give at least two rows a positive weight.")
        if not self.has_positive_dof:
            subject = "X has" if self.n_samples == 1 else "The weights leave"
            raise ValueError(
                f"{subject} only one row, which has no variance. PCA needs at least two rows. To "
                "project a single row, fit a model on more and call its transform."
            )


def compute_weight_statistics(weights: Array) -> list[Array]:
    """Return `n_nonzero`, `weight_sum`, `dof_correction` and `mean_repeats`, over the last axis."""
    xp = get_namespace(weights)
    weight_sum, capped = xp.sum(weights, axis=-1), xp.where(weights < 1, weights, 1.0)
    fractions = weights / xp.where(weight_sum > 0, weight_sum, 1.0)[..., None]
    n_nonzero = astype(xp.count_nonzero(weights, axis=-1), "float64")
    dof_correction = xp.vecdot(fractions, capped)
    return [n_nonzero, weight_sum, dof_correction, xp.vecdot(fractions, weights - capped)]


def create_weights_error(weights: np.ndarray) -> ValueError:
    """Return the error for `(..., n)` weights with an invalid entry or an infinite sum."""
    is_valid = np.isfinite(weights) & (weights >= 0)
    if is_valid.all():
        problem = np.argwhere(~np.isfinite(weights.sum(axis=-1)))[0].tolist()
        location = f"In X{problem}: " if problem else ""
        return ValueError(location + WEIGHT_OVERFLOW_MESSAGE)
    index = np.argwhere(~is_valid)[0].tolist()
    return ValueError(
        f"weights{index} is {weights[*index]}, but weights must be finite and not negative. "
        "To exclude a row, give it weight 0."
    )


def compute_variance_divisor(weights: Array) -> Array:
    """Return W - dof_correction over the last axis, with no cancellation if one row dominates."""
    xp = get_namespace(weights)
    weight_sum = xp.sum(weights, axis=-1, keepdims=True)
    # `weight_sum - weights` cancels only for a row that has most of the weight.
    is_dominant = weights > 0.75 * weight_sum
    nondominant_sum = xp.sum(xp.where(is_dominant, 0.0, weights), axis=-1, keepdims=True)
    other_weight = xp.where(is_dominant, nondominant_sum, weight_sum - weights)
    repeats = xp.where(weights > 1, weights - 1, 0.0)
    divisor = xp.vecdot(weights / xp.where(weight_sum > 0, weight_sum, 1.0), other_weight + repeats)
    return xp.where(divisor > MIN_DIVISOR_RATIO * weight_sum[..., 0], divisor, 0.0)


@dataclass(frozen=True)
class Standardization:
    """Float64 arrays of shape `(..., d)`. A standardized row is `(x - mean) * multiplier`."""

    shift: Array  # the mean is `shift + remainder`: one float would round a large offset
    remainder: Array
    variance: Array  # before scaling
    is_scaled: bool
    feature_weights: Array | None = None  # multiply each feature's variance, after scaling

    @property
    def mean(self) -> Array:
        return self.shift + self.remainder

    @property
    def multiplier(self) -> Array | None:
        """None if there is no scaling or weighting, and zero for a feature that is excluded."""
        inverse_std = rsqrt_or_zero(self.variance) if self.is_scaled else None
        if self.feature_weights is None:
            return inverse_std
        return sqrt_or_zero(self.feature_weights) * (1.0 if inverse_std is None else inverse_std)

    @property
    def inverse_multiplier(self) -> Array | None:
        multiplier = self.multiplier
        return None if multiplier is None else divide_or_zero(1.0, multiplier)

    @property
    def scale_divisors(self) -> Array | None:
        """Each feature's standard deviation, or 1 for a constant one. None unless `is_scaled`."""
        if not self.is_scaled:
            return None
        xp = get_namespace(self.variance)
        return xp.where(self.variance > 0, sqrt_or_zero(self.variance), 1.0)

    @property
    def standardized_variance(self) -> Array:
        variance = astype(self.variance > 0, "float64") if self.is_scaled else self.variance
        return variance if self.feature_weights is None else variance * self.feature_weights

    def map_arrays(self, function: Callable[[Array], Array]) -> "Standardization":
        shift, remainder, variance = map(function, (self.shift, self.remainder, self.variance))
        weights = None if self.feature_weights is None else function(self.feature_weights)
        return Standardization(shift, remainder, variance, self.is_scaled, weights)

    def subtract_offset(self, offset: Array) -> "Standardization":
        """Return the standardization of `rows - offset`, for an `offset` near the mean."""
        return replace(self, shift=self.shift - convert_like(offset, self.shift))

    def split_mean(self, dtype: str) -> tuple[Array, Array]:
        """Return the mean rounded to `dtype`, and its low-order part. Both are float64."""
        rounded_mean = astype(astype(self.shift + self.remainder, dtype), "float64")
        return rounded_mean, (self.shift - rounded_mean) + self.remainder

    def split_large_mean(self) -> tuple[Array | None, Array]:
        """Return the part of the mean to subtract from sparse rows, if any, and the other part."""
        xp, mean = get_namespace(self.shift), self.mean
        is_large = mean**2 > MAX_IMPLICIT_CENTERING_RATIO * self.variance
        if not xp.any(is_large):
            return None, mean
        large_mean = xp.where(is_large, mean, 0.0)
        return large_mean, (self.shift - large_mean) + self.remainder


class MomentStatistics(NamedTuple):
    """Float64 moments, divided by the sum of the weights.

    `standardize_unchecked` accepts leading axes and any device. The other methods need one
    problem, of which only the covariance may be off the host.
    """

    counts: SampleCounts
    shift: np.ndarray  # as in `Standardization`
    remainder: np.ndarray
    variance: np.ndarray
    # Positive for a column that is not constant, even if its variance underflowed. For the others,
    # the largest deviation from the mean, minus `compute_rounding_tolerance`.
    variation: np.ndarray
    covariance: Array | None
    rounding: RoundingErrorBound

    @classmethod
    def create_empty(cls, counts: SampleCounts, d: int, *, full: bool = True) -> "MomentStatistics":
        zeros, covariance = np.zeros(d), np.zeros((d, d)) if full else None
        return cls(counts, zeros, zeros, zeros, zeros, covariance, NO_ROUNDING_ERROR)

    @staticmethod
    def merge_all(parts: "Iterable[MomentStatistics | None]") -> "MomentStatistics | None":
        present = [part for part in parts if part]
        return functools.reduce(MomentStatistics.merge, present) if present else None

    @property
    def is_reduced_precision(self) -> bool:
        """Whether any product was computed in less than float64."""
        return self.rounding.bias > 1e-9

    def decay_weights(self, factor: float) -> "MomentStatistics":
        """Multiply every weight by `factor`. No weight may exceed 1."""
        n_samples, n_nonzero, *sums = self.counts
        decayed_sums = [factor * value for value in sums]
        return self._replace(counts=SampleCounts(n_samples, n_nonzero, *decayed_sums))

    def replace_sample_count(self, count: int) -> "MomentStatistics":
        return self._replace(counts=self.counts._replace(n_samples=count, n_nonzero=count))

    def get_part_for_rank(self, rank: int, rank_count: int) -> "MomentStatistics":
        """Return the part for `rank`. Merging the parts of all ranks restores these moments."""
        part = self.replace_sample_count((self.counts.n_samples + rank) // rank_count)
        weight_sum = self.counts.weight_sum / rank_count
        return part._replace(counts=part.counts._replace(weight_sum=weight_sum))

    def to_device(self, template: Array) -> "MomentStatistics":
        return self._replace(covariance=convert_like(self.covariance, template))

    def reorder_features(self, order: list[int]) -> "MomentStatistics":
        vectors = self.shift, self.remainder, self.variance, self.variation
        shift, remainder, variance, variation = (vector[order] for vector in vectors)
        covariance = to_numpy(self.covariance)[np.ix_(order, order)]
        return MomentStatistics(
            self.counts, shift, remainder, variance, variation, covariance, self.rounding
        )

    def merge(self, other: "MomentStatistics") -> "MomentStatistics":
        """Return the moments of both sets of rows, on this one's device. Neither is modified."""
        if self.covariance is not None:
            other = other.to_device(self.covariance)
        is_major = self.counts.weight_sum >= other.counts.weight_sum
        major, minor = (self, other) if is_major else (other, self)
        counts = major.counts.merge(minor.counts)
        if minor.counts.weight_sum == 0:
            return major._replace(counts=counts)
        major_fraction = major.counts.weight_sum / counts.weight_sum
        minor_fraction = minor.counts.weight_sum / counts.weight_sum
        delta = (minor.shift - major.shift) + (minor.remainder - major.remainder)

        def pool_moments(between: Array, minor_moment: Array, major_moment: Array) -> Array:
            between += minor_moment  # in place, as a d x d temporary costs as much as the sum
            between *= minor_fraction / major_fraction
            between += major_moment
            between *= major_fraction
            return between

        covariance = None
        if major.covariance is not None:
            device_delta = convert_like(delta, major.covariance)
            between = (major_fraction * device_delta)[:, None] * device_delta
            covariance = pool_moments(between, minor.covariance, major.covariance)
        variance = pool_moments(major_fraction * delta * delta, minor.variance, major.variance)
        variation = np.maximum(
            major.variation + minor_fraction * np.abs(delta),
            minor.variation + major_fraction * np.abs(delta),
        )
        remainder = major.remainder + minor_fraction * delta
        rounding = major.rounding.combine(minor.rounding)
        return MomentStatistics(
            counts, major.shift, remainder, variance, variation, covariance, rounding
        )

    def standardize(
        self, *, center: bool, scale: bool, weights: np.ndarray | None = None
    ) -> tuple[Standardization, Array | None]:
        """Return the standardization and the standardized covariance, for feature `weights`.

        Raises DtypeRangeError if a variance overflows or underflows.
        """
        standardization, covariance = self.standardize_unchecked(
            center=center, scale=scale, weights=weights
        )
        variance = standardization.variance
        if not math.isfinite(variance.sum()):
            raise DtypeRangeError(VARIANCE_OVERFLOW_MESSAGE)
        require_no_underflow(self.variation, variance, "float64", scale or weights is not None)
        if weights is not None and not np.isfinite(standardization.standardized_variance.sum()):
            raise DtypeRangeError(
                "The weighted variances overflow float64. Divide feature_weights by a constant."
            )
        return standardization, covariance

    def standardize_unchecked(
        self, *, center: bool, scale: bool, weights: Array | None
    ) -> tuple[Standardization, Array | None]:
        """As `standardize`, but it reads no value, and so never waits for a GPU."""
        counts, shift, remainder, variance, variation, covariance, _ = self
        if not center:
            mean = shift + remainder
            variance = variance + mean * mean
            shift, remainder = 0 * mean, 0 * mean
            if covariance is not None:
                mean = convert_like(mean, covariance)
                covariance = covariance + mean[..., None] * mean[..., None, :]
        normalization = counts.weight_sum / counts.divisor
        variance = abs(variance) * normalization
        if scale and center:  # scaling would amplify a constant column's rounding to unit variance
            variance = variance * astype(variation > 0, "float64")

        standardization = Standardization(shift, remainder, variance, scale, weights)
        if covariance is None:
            return standardization, None
        if (multiplier := standardization.multiplier) is None:
            return standardization, covariance * normalization
        multiplier = convert_like(multiplier, covariance)
        covariance = covariance * (normalization * multiplier)[..., None, :]
        return standardization, covariance * multiplier[..., None]


def get_diagonal(matrix: Array) -> Array:
    return get_namespace(matrix).linalg.diagonal(matrix)


def compute_rounding_tolerance(mean: Array, epsilon: Array | float) -> Array:
    """Return how far from its mean every value of a column may be, for it to count as constant."""
    xp = get_namespace(mean)
    tolerance = ROUNDING_EPSILONS * epsilon * abs(mean)
    return xp.where(tolerance < MAX_ROUNDING_TOLERANCE, tolerance, MAX_ROUNDING_TOLERANCE)


def find_underflow(variance: Array, dtype: FloatDtype, scale: bool) -> Array:
    """Return the mask of the `(..., d)` variances that underflow `dtype` and are not negligible.

    With `scale`, none is negligible.
    """
    threshold = UNDERFLOW_THRESHOLD[dtype]
    if scale:
        return variance < threshold
    largest = get_namespace(variance).max(variance, axis=-1, keepdims=True)
    return (variance < threshold) & (largest * NEGLIGIBLE_VARIANCE_RATIO[dtype] < threshold)


def find_possibly_constant(
    variance: Array, tolerance: Array, dtype: FloatDtype, scale: bool
) -> Array | None:
    """Return the mask of the columns whose `variation` must be read from the rows, or None.

    `tolerance` is from `compute_rounding_tolerance`.
    """
    mask = find_underflow(variance, dtype, scale)
    if scale:  # an unbiased variance is up to twice the largest squared deviation, for two rows
        mask = mask | (variance <= 2 * tolerance**2)
    return mask if get_namespace(mask).any(mask) else None


def require_no_underflow(
    variation: np.ndarray, variance: np.ndarray, dtype: FloatDtype, scale: bool
) -> None:
    threshold = UNDERFLOW_THRESHOLD[dtype]
    if variance.min() >= threshold:
        return
    has_underflow = (variation > 0) & find_underflow(variance, dtype, scale)
    if has_underflow.any():
        raise DtypeRangeError(
            f"Column {has_underflow.argmax()} of X varies by less than {threshold**0.5:.0e}, so "
            f"its variance underflows {dtype}. Multiply it by a constant first."
        )
