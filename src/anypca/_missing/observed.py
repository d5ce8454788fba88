"""Statistics of the observed entries, and the checks that they determine the PCA."""

from functools import partial
from typing import NamedTuple

import numpy as np

from anypca._backends import get_backend
from anypca._backends.arrays import Array, astype, divide_or_zero, to_numpy
from anypca._blockwise.reader import BlockReader
from anypca._inputs import MissingValueSource
from anypca._inputs.frames.names import Names
from anypca._missing.em import TermFunction, map_reduce_blocks, sum_terms_over_row_blocks
from anypca._model.state import ModelState
from anypca._stats.factor_model import ColumnScaling, FactorModel
from anypca._stats.moments import (
    NO_ROUNDING_ERROR,
    MomentStatistics,
    SampleCounts,
    compute_rounding_tolerance,
)

# Column pairs are not counted if each must be observed in at least this fraction of the rows.
GUARANTEED_PAIR_FRACTION = 0.5
# For wide data, only the pairs of this many columns are counted.
MAX_PAIRED_COLUMNS = 600
# A group of columns may leave this much more of their variance undetermined than all columns do.
MAX_EXTRA_UNCERTAINTY = 0.15
# A pair of columns that is observed in fewer weighted rows than this is not linked.
MIN_LINK_ROWS = 0.1
# Rarely observed columns may add a relative standard error of MAX_STANDARD_ERROR to a component
# whose variance ratio is MAJOR_VARIANCE_RATIO.
MAX_STANDARD_ERROR, MAJOR_VARIANCE_RATIO = 0.25, 0.05
# A factor is undetectable under this variance ratio, times sqrt(n d) / observed entries.
DETECTION_LIMIT = 3
# Data with under SPARSE_OBSERVED_FRACTION of its entries is rejected if a component with a variance
# ratio of MAX_UNDETECTED_RATIO could go undetected.
SPARSE_OBSERVED_FRACTION, MAX_UNDETECTED_RATIO = 0.25, 0.45
MAX_LISTED_COLUMNS = 8


class ObservedColumnStats(NamedTuple):
    """Each array has one value for each column, computed from its observed entries."""

    counts: SampleCounts  # in which an empty row, with no observed entry, has weight 0
    has_empty_rows: bool
    entry_counts: np.ndarray
    weight_sums: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray
    epsilon: np.ndarray  # as in `BlockReader`

    @property
    def is_observed(self) -> np.ndarray:
        return self.entry_counts > 0

    @property
    def varying_columns(self) -> np.ndarray:
        """The indices of the columns that have two different values."""
        return np.flatnonzero(self.maximum > self.minimum)

    @property
    def missing_fraction(self) -> float:
        """Among the entries of the varying columns."""
        return 1 - float(self.entry_counts[self.varying_columns].mean()) / self.counts.n_nonzero

    @property
    def sample_size(self) -> float:
        """The effective number of rows, capped because repeats of a row add no information."""
        return min(self.counts.effective_sample_size, self.counts.n_nonzero)

    @property
    def row_weight(self) -> float:
        """The weight that has the information of one row."""
        return self.counts.weight_sum / self.sample_size

    @property
    def is_rarely_observed(self) -> np.ndarray:
        """The mask of the columns with under a quarter of the median observed weight."""
        return np.asarray(self.weight_sums < np.median(self.weight_sums[self.varying_columns]) / 4)

    @property
    def scaling(self) -> ColumnScaling:
        """It gives the observed entries of the varying columns mean 0 and variance 1."""
        return ColumnScaling(self.mean, 0 * self.mean, self.variance**0.5, self.varying_columns)

    def unstandardize_factors(
        self, mean: np.ndarray, loadings: np.ndarray, noise: np.ndarray
    ) -> FactorModel:
        """Return the model in the data's units, given that of the standardized varying columns."""
        shift, remainder, scale, columns = self.scaling
        all_loadings = np.zeros((len(loadings), len(shift)))
        model = FactorModel(shift, remainder, all_loadings, 1.0 * self.is_observed)
        model.remainder[columns] = mean * scale[columns]
        model.loadings[:, columns] = loadings * scale[columns]
        model.noise[columns] = noise * self.variance[columns]
        return model

    def unstandardize_moments(self, mean: np.ndarray, covariance: np.ndarray) -> MomentStatistics:
        """Return moments in the data's units, given those of the standardized varying columns."""
        shift, remainder, scale, columns = self.scaling
        remainder[columns] = mean * scale[columns]
        matrix = np.zeros((len(shift), len(shift)))
        matrix[np.ix_(columns, columns)] = covariance * scale[columns] * scale[columns, None]
        deviation = np.maximum(self.maximum - shift, shift - self.minimum)
        variation = np.where(self.is_observed, deviation, 0.0)
        variation -= compute_rounding_tolerance(shift, self.epsilon)
        variance = matrix.diagonal().copy()
        return MomentStatistics(
            self.counts, shift, remainder, variance, variation, matrix, NO_ROUNDING_ERROR
        )

    def merge(self, other: "ObservedColumnStats") -> "ObservedColumnStats":
        weight_sums = self.weight_sums + other.weight_sums
        fraction = divide_or_zero(other.weight_sums, weight_sums)
        difference = other.mean - self.mean
        between_variance = (fraction * difference) * ((1 - fraction) * difference)
        return ObservedColumnStats(
            self.counts.merge(other.counts),
            self.has_empty_rows or other.has_empty_rows,
            self.entry_counts + other.entry_counts,
            weight_sums,
            self.mean + fraction * difference,
            (1 - fraction) * self.variance + fraction * other.variance + between_variance,
            np.minimum(self.minimum, other.minimum),
            np.maximum(self.maximum, other.maximum),
            np.maximum(self.epsilon, other.epsilon),
        )


def compute_observed_stats(reader: BlockReader) -> ObservedColumnStats:
    """Return the statistics from one pass. Raises ValueError if an entry is infinite."""
    map_block = partial(_compute_block_stats, reader)
    stats = map_reduce_blocks(reader, map_block, ObservedColumnStats.merge)
    if np.isinf([stats.minimum, stats.maximum])[:, stats.is_observed].any():
        reader.require_finite(allow_missing=True)
    if (offset := reader.offset) is None:
        return stats
    return stats._replace(
        mean=stats.mean + offset, minimum=stats.minimum + offset, maximum=stats.maximum + offset
    )


def _compute_block_stats(reader: BlockReader, values: Array, weights: Array) -> ObservedColumnStats:
    xp = reader.xp
    missing = xp.isnan(values)
    observed = astype(~missing, "float64")
    entry_counts, weight_sums = xp.ones_like(weights) @ observed, weights @ observed
    # Sums are relative to a column's first observed value, so a constant column's mean is exact.
    first = xp.take_along_axis(values, xp.argmin(astype(missing, "int8"), axis=0)[None, :], axis=0)
    first = xp.where(xp.isnan(first), 0.0, first)[0, :]
    filled, shift = xp.where(missing, first, values), astype(first, "float64")
    minimum = xp.where(entry_counts > 0, astype(xp.min(filled, axis=0), "float64"), xp.inf)
    maximum = xp.where(entry_counts > 0, astype(xp.max(filled, axis=0), "float64"), -xp.inf)
    deviations = astype(filled, "float64") - shift
    remainder = divide_or_zero(weights @ deviations, weight_sums)
    deviations -= remainder
    deviations *= observed
    deviations *= deviations
    variance = divide_or_zero(weights @ deviations, weight_sums)
    fields = xp.stack([entry_counts, weight_sums, shift + remainder, variance, minimum, maximum])

    used_weights = xp.where(xp.all(missing, axis=1), 0.0, weights)
    weights, used_weights = to_numpy(xp.stack([weights, used_weights]))
    counts = SampleCounts.from_weights(used_weights)
    has_empty_rows = int(np.count_nonzero(weights)) > counts.n_nonzero
    host_fields = *to_numpy(fields), np.broadcast_to(reader.epsilon, reader.d)
    return ObservedColumnStats(counts, has_empty_rows, *host_fields)


class PairCounts(NamedTuple):
    """The rows in which two columns are both observed, in units of `row_weight`."""

    min_count: float  # a lower bound for any two counted columns
    # The 5th percentile, over pairs (i, j), of the squared fraction of i's rows that observe j.
    coverage: float
    columns: np.ndarray  # those counted, as indices into `varying_columns`
    counts: np.ndarray  # for each pair of `columns`, with a diagonal of zeros


def count_observed_pairs(
    source: MissingValueSource, stats: ObservedColumnStats, *, all_columns: bool
) -> PairCounts:
    """Without `all_columns`, at most MAX_PAIRED_COLUMNS columns are counted."""
    n, row_counts = stats.sample_size, stats.weight_sums[stats.varying_columns] / stats.row_weight
    order = np.argsort(row_counts, kind="stable")
    lower_bound = n - (n - row_counts[order[:2]]).sum()
    if lower_bound >= GUARANTEED_PAIR_FRACTION * n or len(order) < 2:
        return PairCounts(lower_bound, lower_bound / n, order[:0], np.zeros((0, 0)))
    columns = np.arange(len(order))
    if not all_columns and len(order) > MAX_PAIRED_COLUMNS:
        # The columns that link two groups are observed most often.
        evenly_spaced = np.linspace(0, len(order) - 1, 2 * MAX_PAIRED_COLUMNS // 3).astype(int)
        columns = np.union1d(evenly_spaced, order[-MAX_PAIRED_COLUMNS // 3 :])
    scaling = stats.scaling._replace(columns=stats.varying_columns[columns])
    make_terms = partial(_make_pair_count_term_function, stats.row_weight)
    _, counts = sum_terms_over_row_blocks(source, scaling, make_terms, dtype="float32")
    diagonal = counts.diagonal()
    fractions = divide_or_zero(counts, np.minimum(diagonal, diagonal[:, None]))
    coverage = np.quantile(fractions, 0.05) ** 2
    return PairCounts(counts.min(), coverage, columns, counts - np.diag(diagonal))


def _make_pair_count_term_function(row_weight: float, template: Array) -> TermFunction:
    def compute_terms(rows: Array, missing: Array, weights: Array) -> list[Array]:
        sqrt_weights = astype((weights[:, None] / row_weight) ** 0.5, "float32")
        observed = astype(~missing, "float32") * sqrt_weights
        return [get_backend(template).ops.matmul(observed.T, observed)]

    return compute_terms


def require_co_observed_columns(
    pairs: PairCounts,
    loadings: np.ndarray,
    rank: int,
    stats: ObservedColumnStats,
    names: Names | None,
) -> None:
    """Raise ValueError unless the observed pairs determine the covariances of the other pairs.

    `loadings` are (r, d), of standardized columns, and `rank` of their factors matter. A group
    starts from one column's neighbors. Another column joins it once its pairs with the group
    determine the factors about as well as all its pairs do.
    """
    # A pair links its columns if it has the rows to fit the factors, or a typical number of rows.
    min_rows = np.clip(pairs.counts.max(axis=1, initial=0) / 4, MIN_LINK_ROWS, rank + 1)
    links = pairs.counts * (pairs.counts >= np.minimum(min_rows, min_rows[:, None]))
    degrees = np.count_nonzero(links, axis=1)
    if np.all(degrees == len(degrees) - 1):
        return
    vectors, shape = loadings.T[pairs.columns], (-1, len(loadings), len(loadings))
    outer_products = (vectors[:, :, None] * vectors[:, None, :]).reshape(len(links), -1)
    covariances = ((links > 0) @ outer_products / np.maximum(degrees, 1)[:, None]).reshape(shape)

    def compute_uncertainty(candidates: np.ndarray, group: np.ndarray) -> np.ndarray:
        weights = links[candidates] * group
        # The divisor discounts the information that the loadings' own errors would seem to give.
        divisors = 3 * np.sqrt(np.maximum(np.count_nonzero(weights, axis=1, keepdims=True), 1))
        precisions = (weights @ outer_products / divisors).reshape(shape) + np.eye(len(loadings))
        return np.asarray(np.linalg.trace(np.linalg.solve(precisions, covariances[candidates])))

    all_columns = np.full(len(links), True)
    max_uncertainty = compute_uncertainty(all_columns, all_columns) + MAX_EXTRA_UNCERTAINTY
    columns = stats.varying_columns[pairs.columns]
    row_counts = stats.weight_sums[columns] / stats.row_weight
    seed = np.argmin(np.where(stats.is_rarely_observed[columns], np.inf, degrees))
    group = (links[seed] > 0) | (np.arange(len(links)) == seed)
    while not group.all():
        strengths = links[~group] @ group
        joins = (compute_uncertainty(~group, group) <= max_uncertainty[~group]) & (strengths > 0)
        if not joins.any():
            # A small group can stall by chance. A real partition has far fewer pairs than expected.
            expected_counts = row_counts[group] * row_counts[~group].sum() / stats.sample_size
            is_separated = pairs.counts[group] @ ~group < expected_counts / 4
            if not strengths.any() or np.count_nonzero(is_separated) >= min(2, group.sum() - 1):
                first, second = (
                    format_column_labels(columns[mask], names) for mask in (group, ~group)
                )
                raise ValueError(
                    f"The observed entries of X do not determine the covariance of {first} with "
                    f"{second}: too few rows or columns link these groups. Fit each group "
                    "separately, or add rows that have entries in both."
                )
            joins = strengths >= strengths.max() / 2
        group[~group] = joins


def require_enough_observed_entries(
    state: ModelState, stats: ObservedColumnStats, rank: int
) -> None:
    """Raise ValueError if a model of `rank` significant factors rests on too few entries."""
    spectrum, columns = state.spectrum, stats.varying_columns
    rare_columns = columns[stats.is_rarely_observed[columns]]
    is_major = spectrum.variances >= MAJOR_VARIANCE_RATIO * spectrum.total_variance
    # The error of each component's variance, from that of each rare column's sample variance.
    squared_errors = spectrum.components[is_major][:, rare_columns] ** 4
    squared_errors *= 2 / stats.entry_counts[rare_columns]
    if (squared_errors.sum(axis=1) > MAX_STANDARD_ERROR**2).any():
        column_errors = squared_errors.max(axis=0)
        labels = format_column_labels(
            rare_columns[column_errors >= column_errors.max() / 4], state.names
        )
        raise ValueError(
            f"The observed entries of X do not determine a component that lies mostly in {labels}, "
            "for lack of observed rows. Drop such columns, or give them a feature_weights of 0."
        )

    n, d = stats.counts.n_nonzero, len(columns)
    observed_fraction = 1 - stats.missing_fraction
    is_sparse = observed_fraction < SPARSE_OBSERVED_FRACTION and len(spectrum.variances) > rank
    if is_sparse and DETECTION_LIMIT / (observed_fraction * (n * d) ** 0.5) > MAX_UNDETECTED_RATIO:
        raise ValueError(
            f"The observed entries of X do not determine more than {rank} components: only "
            f"{observed_fraction:.0%} of {n} x {d} entries are observed. Add rows or observed "
            "entries, or drop the rows and columns that have the fewest."
        )


def format_column_labels(indices: np.ndarray, names: Names | None) -> str:
    labels = [repr(names[index]) if names else str(index) for index in indices]
    if len(labels) > MAX_LISTED_COLUMNS:
        labels[MAX_LISTED_COLUMNS - 2 : -1] = ["..."]
    return f"column{'s' * (len(labels) > 1)} {', '.join(labels)}"
