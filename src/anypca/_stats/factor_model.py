"""A Gaussian factor model, and the distribution of a row's missing entries given the others.

`PrecisionImputer` solves a system as large as the row's number of missing entries, and
`FactorImputer` one as large as the number of factors. Both take rows that are centered, divided by
the standard deviation of their noise, and zero where they are missing. With W the loadings in
those units, such rows have covariance W.T @ W + I.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from anypca._backends import get_backend
from anypca._backends.arrays import (
    Array,
    FloatDtype,
    astype,
    cached_property,
    convert_like,
    get_namespace,
    iter_slices,
    to_numpy,
)

# The lower bound on a column's noise, as a fraction of its variance. Duplicate columns would
# otherwise make a singular system, and this leaves float64 a few digits to solve it with.
MIN_NOISE = 1e-9
# The same while a factor model is fitted, whose regressions would lose all digits at MIN_NOISE.
MIN_FITTED_NOISE = 1e-7
# Rows with under half the missing entries of their batch's first row start a new batch, unless
# that leaves fewer rows than this.
MIN_BATCH_ROWS = 32


@dataclass(frozen=True)
class FactorModel:
    """A row is mean + z @ loadings + sqrt(noise) * e, for standard normal z and e.

    The arrays are NumPy float64, in the data's units. Stored models depend on their order.
    """

    shift: np.ndarray  # the mean is `shift + remainder`, as in `Standardization`
    remainder: np.ndarray
    loadings: np.ndarray  # (r, d)
    noise: np.ndarray  # positive, or zero for a column with no observed entry

    @property
    def is_observed(self) -> np.ndarray:
        return self.noise > 0

    def subtract_offset(self, offset: np.ndarray) -> "FactorModel":
        return replace(self, shift=self.shift - offset)

    def whiten(self, columns: np.ndarray, template: Array) -> tuple["ColumnScaler", Array]:
        """Return the scaler that gives `columns` unit noise, and the loadings W in those units."""
        scale = self.noise**0.5
        scaler = ColumnScaler(ColumnScaling(self.shift, self.remainder, scale, columns), template)
        return scaler, convert_like(self.loadings[:, columns] / scale[columns], template)


class ColumnScaling(NamedTuple):
    """The map (x - shift - remainder) / scale, restricted to the indices in `columns`."""

    shift: np.ndarray
    remainder: np.ndarray
    scale: np.ndarray
    columns: np.ndarray


class ColumnScaler:
    """Applies a `ColumnScaling` on the template's device."""

    def __init__(self, scaling: ColumnScaling, template: Array) -> None:
        *vectors, columns = scaling
        self._shift, self._remainder, self.scale = (
            convert_like(vector[columns], template) for vector in vectors
        )
        self._xp = get_namespace(template)
        self._columns = self._scatter_indices = None
        if len(columns) < len(scaling.shift):
            self._columns = convert_like(columns, template, "int64")
            scatter_indices = np.full(len(scaling.shift), len(columns))
            scatter_indices[columns] = np.arange(len(columns))
            self._scatter_indices = convert_like(scatter_indices, template, "int64")

    def standardize(self, block: Array, dtype: FloatDtype = "float64") -> tuple[Array, Array]:
        """Return the standardized rows, with zeros for NaN, and the mask of those entries."""
        xp = self._xp
        if self._columns is not None:
            block = xp.take(block, self._columns, axis=1)
        missing = xp.isnan(block)
        rows = astype(block, "float64") - self._shift
        rows -= self._remainder
        rows *= 1 / self.scale
        return xp.where(missing, 0.0, astype(rows, dtype)), missing

    def restore_units(self, rows: Array) -> Array:
        """Return standardized `rows` as deviations from the mean, with zeros in other columns."""
        xp, deviations = self._xp, rows * self.scale
        if self._scatter_indices is None:
            return deviations
        padded = xp.concat([deviations, xp.zeros_like(deviations[:, :1])], axis=1)
        return xp.take(padded, self._scatter_indices, axis=1)


def iter_row_batches(rows: Array, values_per_row: int) -> Iterator[slice]:
    """Yield slices of `rows` whose float64 scratch arrays fit in one block."""
    max_values = get_backend(rows).tuning.thin_block_bytes // 8
    return iter_slices(0, rows.shape[0], max(max_values // values_per_row, 1))


class PrecisionImputer:
    """With P the precision matrix, missing entries m have mean -inv(P[m, m]) @ (P @ row)[m].

    Their covariance is inv(P[m, m]).
    """

    def __init__(self, precision: Array) -> None:
        self.precision = precision
        self._xp, self._d = get_namespace(precision), precision.shape[0]

    def impute_rows(self, rows: Array, missing: Array) -> Array:
        """Return `rows` with the conditional mean of each missing entry."""
        xp, d = self._xp, self._d
        # Each entry's index in the concatenated solutions. Index 0 serves the observed entries.
        solution_indices = np.zeros((rows.shape[0], 2 * d), int)
        solutions, offset = [xp.zeros_like(rows[0, :1])], 1
        for batch, columns, systems in self._iter_systems(missing):
            rhs = xp.take(rows, self._to_device(batch), axis=0) @ self.precision
            rhs = xp.take_along_axis(rhs, self._to_device(columns % d), axis=1)
            solutions.append(xp.reshape(xp.linalg.solve(systems, rhs[:, :, None]), (-1,)))
            indices = np.arange(offset, offset + columns.size).reshape(columns.shape)
            solution_indices[batch[:, None], columns] = indices
            offset += columns.size
        means = xp.take(xp.concat(solutions), self._to_device(solution_indices[:, :d].ravel()))
        return rows - xp.reshape(means, rows.shape)

    def sum_covariances(self, missing: Array, weights: np.ndarray) -> Array:
        """Return the (d, d) weighted sum of the conditional covariances, skipping zero weights."""
        xp, d, size = self._xp, self._d, 2 * self._d
        selected = np.flatnonzero(weights)
        missing = xp.take(missing, self._to_device(selected), axis=0)
        total = np.zeros((d, d))
        for batch, columns, systems in self._iter_systems(missing):
            # The Array API has no scatter-add, and the rows are few, so the host adds them.
            inverses = to_numpy(xp.linalg.inv(systems)) * weights[selected[batch], None, None]
            entries = size * columns[:, :, None] + columns[:, None, :]
            sums = np.bincount(entries.ravel(), inverses.ravel(), size * size)
            total += sums.reshape(size, size)[:d, :d]
        return convert_like(total, self.precision)

    def _iter_systems(self, missing: Array) -> Iterator[tuple[np.ndarray, np.ndarray, Array]]:
        """Yield row indices with similar missing counts, their missing columns m, and P[m, m]."""
        xp, d, mask = self._xp, self._d, to_numpy(missing)
        counts = to_numpy(xp.count_nonzero(missing, axis=1))
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        while len(order):
            size = int(counts[order[0]])
            max_rows = max(get_backend(missing).tuning.thin_block_bytes // (8 * size * size), 1)
            similar_rows = int(np.count_nonzero(2 * counts[order] > size))
            batch, order = np.split(order, [min(max_rows, max(similar_rows, MIN_BATCH_ROWS))])
            columns = np.tile(d + np.arange(size), (len(batch), 1))
            columns[np.arange(size) < counts[batch, None]] = np.flatnonzero(mask[batch]) % d
            indices = self._to_device(columns)
            entries = xp.reshape((2 * d * indices)[:, :, None] + indices[:, None, :], (-1,))
            systems = xp.take(self._padded_precision, entries)
            yield batch, columns, xp.reshape(systems, (-1, size, size))

    @cached_property
    def _padded_precision(self) -> Array:
        """The flattened block diagonal of P and I, which pads a batch's systems to one size."""
        xp, zeros = self._xp, self._xp.zeros_like(self.precision)
        top = xp.concat([self.precision, zeros], axis=1)
        bottom = xp.concat([zeros, convert_like(np.eye(self._d), zeros)], axis=1)
        return xp.reshape(xp.concat([top, bottom]), (-1,))

    def _to_device(self, indices: np.ndarray) -> Array:
        return convert_like(indices, self.precision, "int64")


class FactorImputer:
    """With K the observed columns of W, z has precision A = I + K K.T and mean inv(A) W row."""

    def __init__(self, loadings: Array) -> None:
        self._xp, self._loadings = get_namespace(loadings), loadings
        self._identity = convert_like(np.eye(loadings.shape[0]), loadings)

    def impute_rows(self, rows: Array, missing: Array) -> Array:
        """Return `rows` with the conditional mean of each missing entry."""
        means = self._xp.concat([means for _, means, _ in self._infer_factors(rows, missing)])
        return self._xp.where(missing, means @ self._loadings, rows)

    def compute_log_density(self, rows: Array, missing: Array, scale: Array) -> Array:
        """Return the log density of each row's observed entries, before division by `scale`."""
        xp, deviances = self._xp, []
        log_normalizers = xp.log(2 * np.pi * scale**2)
        for batch, means, precisions in self._infer_factors(rows, missing):
            entry_terms = (rows[batch, :] - means @ self._loadings) ** 2 + log_normalizers
            entry_terms = xp.where(missing[batch, :], 0.0, entry_terms)
            factor_terms = means**2 + 2 * xp.log(xp.linalg.diagonal(xp.linalg.cholesky(precisions)))
            deviances.append(xp.sum(entry_terms, axis=1) + xp.sum(factor_terms, axis=1))
        return -0.5 * xp.concat(deviances)

    def _infer_factors(self, rows: Array, missing: Array) -> Iterator[tuple[slice, Array, Array]]:
        """Yield each batch of rows, with the posterior means and precisions of its factors."""
        xp, loadings = self._xp, self._loadings
        for batch in iter_row_batches(missing, loadings.shape[0] * loadings.shape[1]):
            observed = astype(~missing[batch, :], "float64")[:, None, :] * loadings
            precisions = observed @ xp.matrix_transpose(observed) + self._identity
            means = xp.linalg.solve(precisions, (rows[batch, :] @ loadings.T)[:, :, None])
            yield batch, means[:, :, 0], precisions
