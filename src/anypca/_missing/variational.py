"""The two steps of variational Bayesian factor analysis, and the bound that they maximize.

Standardized entry j of a row is (1, z) @ w[j] + sqrt(noise[j]) * e, for standard normal z and e.
So w[j] is the column's mean followed by its loadings, and it has a Gaussian posterior. A packed
array has the upper triangle of one symmetric matrix in each row.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from anypca._backends import get_backend
from anypca._backends.arrays import Array, astype, convert_like, get_namespace
from anypca._backends.base import BlockSchedule
from anypca._inputs import MissingValueSource
from anypca._missing.em import TermFunction, add_terms, sum_terms_over_row_blocks
from anypca._missing.observed import ObservedColumnStats
from anypca._stats.factor_model import MIN_FITTED_NOISE, iter_row_batches

# Each column's noise is shrunk toward that of the others, with the weight of this many rows.
NOISE_PRIOR_ROWS = 2
# The prior variance of a column's mean. It only keeps the systems nonsingular.
MEAN_PRIOR_VARIANCE = 1e3
# The odds required of every factor, and of the strongest. In simulations, nearly all the factors
# that they removed were noise.
MIN_ODDS = 3
MIN_LEADING_ODDS = 8
# Those odds apply from this missing fraction, and fall in proportion below it.
FULL_ODDS_MISSING_FRACTION = 0.6


class Posterior(NamedTuple):
    coefficients: np.ndarray  # (d, r + 1): the mean of each w[j]
    covariances: np.ndarray  # (d, packed): the covariance of each w[j]
    noise: np.ndarray  # (d,)

    @property
    def rank(self) -> int:
        return int(self.coefficients.shape[1]) - 1

    @property
    def loadings(self) -> np.ndarray:
        return self.coefficients[:, 1:].T

    @property
    def predictive_noise(self) -> np.ndarray:
        """The variance of a new entry, given its row's factors."""
        rows, columns = get_packed_indices(self.rank + 1)
        return np.asarray(self.noise + self.covariances[:, rows == columns].sum(axis=1))

    def compute_second_moments(self) -> np.ndarray:
        """Return the packed expectation of each w[j]'s outer product with itself."""
        moments: np.ndarray = _pack_outer_products(self.coefficients)
        moments += self.covariances
        return moments

    def estimate_prior(self) -> tuple[np.ndarray, float]:
        """Return the maximum-likelihood covariance of a column's loadings, and the mean noise."""
        covariance_sum = unpack_triangles(self.covariances.sum(axis=0)[None])[0, 1:, 1:]
        covariance = (self.loadings @ self.loadings.T + covariance_sum) / len(self.noise)
        return covariance, 1 / float(np.mean(1 / self.noise))


class RowPosterior(NamedTuple):
    """The posterior of the factors of a batch of rows."""

    batch: slice
    means: Array  # (n, r + 1), with a first column of ones
    roots: Array  # (n, r, r): lower triangular, with covariances root.T @ root
    explained_squares: Array  # (n,): the sum of squares that the model explains, over the noise


class FactorInference:
    """Infers the factors of each row, on the template's device."""

    def __init__(self, posterior: Posterior, template: Array) -> None:
        moments = posterior.compute_second_moments()
        moments /= posterior.noise[:, None]
        self._moments = convert_like(moments, template)
        self._projection = convert_like(posterior.coefficients / posterior.noise[:, None], template)
        self._identity = convert_like(np.eye(posterior.rank), template)

    def infer_factors(self, rows: Array, missing: Array) -> Iterator[RowPosterior]:
        """`rows` are standardized, and zero where they are missing."""
        xp = get_namespace(rows)
        for batch in iter_row_batches(rows, self._projection.shape[1] ** 2):
            moments = unpack_triangles(astype(~missing[batch, :], "float64") @ self._moments)
            projected = rows[batch, :] @ self._projection
            rhs = projected - moments[:, :, 0]
            roots = _invert_triangular(xp.linalg.cholesky(moments[:, 1:, 1:] + self._identity))
            means = (xp.matrix_transpose(roots) @ (roots @ rhs[:, 1:, None]))[:, :, 0]
            explained_squares = xp.vecdot(means, rhs[:, 1:]) + rhs[:, 0] + projected[:, 0]
            means = xp.concat([xp.ones_like(means[:, :1]), means], axis=1)
            yield RowPosterior(batch, means, roots, explained_squares)


class SufficientStats(NamedTuple):
    """Weighted sums over the rows, in which `z` includes its leading 1."""

    evidence: np.ndarray  # (1,): `explained_squares`, minus the precision's log-determinant
    mean_products: np.ndarray  # (r + 1, r + 1): the outer products of the means of z
    moments: np.ndarray  # (1, packed): the second moments of z
    column_moments: np.ndarray  # (d, packed): the same, over the rows that have each column
    cross_products: np.ndarray  # (d, r + 1): the products of each column with z


def compute_sufficient_stats(
    source: MissingValueSource, stats: ObservedColumnStats, posterior: Posterior, row_weight: float
) -> SufficientStats:
    """The E-step: one pass, in which a weight of `row_weight` counts as one row."""
    make_terms = partial(_make_sufficient_stats_function, posterior, row_weight)
    return SufficientStats(*sum_terms_over_row_blocks(source, stats.scaling, make_terms)[1:])


def _make_sufficient_stats_function(
    posterior: Posterior, row_weight: float, template: Array
) -> TermFunction:
    xp, inference = get_namespace(template), FactorInference(posterior, template)

    def compute_terms(rows: Array, missing: Array, weights: Array) -> list[Array]:
        totals: list[Array] = []
        for batch, means, roots, explained_squares in inference.infer_factors(rows, missing):
            batch_weights = weights[batch][:, None] / row_weight
            weighted_means = means * batch_weights
            evidence = explained_squares + 2 * xp.sum(xp.log(xp.linalg.diagonal(roots)), axis=1)
            covariances = pack_triangles(xp.matrix_transpose(roots) @ roots)
            # The first packed row has the products with the constant 1.
            moments = xp.concat([means, _pack_outer_products(means[:, 1:]) + covariances], axis=1)
            moments *= batch_weights
            terms = [
                evidence @ batch_weights,
                means.T @ weighted_means,
                xp.sum(moments, axis=0, keepdims=True),
                astype(~missing[batch, :], "float64").T @ moments,
                rows[batch, :].T @ weighted_means,
            ]
            totals = add_terms(totals, terms) if totals else terms
        return totals

    return compute_terms


def compute_evidence_bound(
    posterior: Posterior, entropy: float, sums: SufficientStats, row_counts: np.ndarray
) -> float:
    """Up to a constant. `entropy` is the coefficients', and `row_counts` are each column's."""
    noise = posterior.noise
    prior_covariance, prior_noise = posterior.estimate_prior()
    deviance = row_counts @ (1 / noise + np.log(noise)) - sums.evidence[0]
    penalty = len(noise) * np.linalg.slogdet(prior_covariance)[1]
    penalty += NOISE_PRIOR_ROWS * np.log(noise / prior_noise).sum()
    return entropy - float(deviance + penalty) / 2


def update_posterior(
    posterior: Posterior, sums: SufficientStats, row_counts: np.ndarray
) -> tuple[Posterior, float]:
    """The M-step: return the next posterior, and the entropy of its coefficients."""
    d, size = posterior.coefficients.shape
    prior_covariance, prior_noise = posterior.estimate_prior()
    prior_precision = np.eye(size) / MEAN_PRIOR_VARIANCE
    prior_precision[1:, 1:] = np.linalg.inv(prior_covariance)
    # Absorbing the factors' mean and covariance in the coefficients is a step that EM takes slowly.
    moments = unpack_triangles(sums.moments)[0] / sums.moments[0, 0]
    values, vectors = np.linalg.eigh(moments[1:, 1:] - np.outer(moments[0, 1:], moments[0, 1:]))
    basis = np.eye(size)
    basis[1:, 0] = moments[0, 1:]
    basis[1:, 1:] = (vectors * values**0.5) @ vectors.T
    update = Posterior(*(np.empty_like(array) for array in posterior))

    def regress_columns(batches: Iterator[slice]) -> float:
        entropy = 0.0
        for batch in batches:
            gram, cross = unpack_triangles(sums.column_moments[batch]), sums.cross_products[batch]
            noise, counts = posterior.noise[batch, None], row_counts[batch]
            precisions = gram / noise[:, :, None] + prior_precision
            roots = _invert_triangular(np.linalg.cholesky(precisions))
            means = (roots.mT @ (roots @ cross[:, :, None]))[:, :, 0] / noise
            squares = counts + np.vecdot(means, (gram @ means[:, :, None])[:, :, 0] - 2 * cross)
            squares += np.einsum("ijk,ijk->i", roots @ gram, roots) + NOISE_PRIOR_ROWS * prior_noise
            noise = squares / (counts + NOISE_PRIOR_ROWS)
            update.noise[batch] = np.maximum(noise, MIN_FITTED_NOISE)
            update.coefficients[batch] = means @ basis
            entropy += np.log(np.linalg.diagonal(roots)).sum()
            roots = (roots.reshape(-1, size) @ basis).reshape(roots.shape)
            update.covariances[batch] = pack_triangles(roots.mT @ roots)
        return entropy

    backend = get_backend(row_counts)
    block_bytes = backend.tuning.thin_block_bytes
    batch_size = max(block_bytes // (32 * size * size), 1)
    schedule = BlockSchedule(d, batch_size, 50 * d * size**3, 4 * block_bytes)
    entropies = backend.runtime.run_parallel(regress_columns, schedule)
    return update, sum(entropies) + d * np.log(values).sum() / 2


class FactorReliability(NamedTuple):
    """For each principal factor, the fraction of its variance that the data determine."""

    fractions: np.ndarray
    is_significant: np.ndarray
    directions: np.ndarray  # as columns


def compute_factor_reliability(
    posterior: Posterior, sums: SufficientStats, missing_fraction: float
) -> FactorReliability:
    values, vectors = np.linalg.eigh(posterior.estimate_prior()[0])
    loading_fractions = np.mean((vectors.T @ posterior.loadings) ** 2, axis=1) / values
    score_squares = (vectors.T @ sums.mean_products[1:, 1:] @ vectors).diagonal()
    score_fractions = np.minimum(score_squares / sums.moments[0, 0], 1)
    fractions = loading_fractions * score_fractions
    # The product of the two fractions' odds is 1 for the strongest direction of noise, at any
    # shape. With few entries missing, a false factor inflates no variance, so lower odds suffice.
    uncertainty = (1 - loading_fractions) * (1 - score_fractions)
    uncertainty *= min(missing_fraction / FULL_ODDS_MISSING_FRACTION, 1)
    has_signal = (fractions > MIN_LEADING_ODDS * uncertainty).any()
    return FactorReliability(fractions, has_signal & (fractions > MIN_ODDS * uncertainty), vectors)


def _invert_triangular(lower: Array) -> Array:
    """Invert a stack by blocks, which takes half the time of `inv` on a CPU at sizes 3 to 200.

    A covariance that is formed from an inverse Cholesky factor stays positive semidefinite.
    """
    xp, half = get_namespace(lower), lower.shape[-1] // 2
    if not half:
        return 1 / lower
    first = _invert_triangular(lower[:, :half, :half])
    second = _invert_triangular(lower[:, half:, half:])
    top = xp.concat([first, lower[:, :half, half:]], axis=2)
    bottom = xp.concat([-second @ lower[:, half:, :half] @ first, second], axis=2)
    return xp.concat([top, bottom], axis=1)


@cache
def get_packed_indices(size: int) -> tuple[np.ndarray, ...]:
    """Return the row and column of each entry of the upper triangle, in row-major order."""
    return np.triu_indices(size)


def pack_triangles(matrices: Array) -> Array:
    xp = get_namespace(matrices)
    count, size, _ = matrices.shape
    rows, columns = get_packed_indices(size)
    indices = convert_like(rows * size + columns, matrices, "int64")
    return xp.take(xp.reshape(matrices, (count, -1)), indices, axis=1)


def unpack_triangles(packed: Array) -> Array:
    xp, size = get_namespace(packed), int((2 * packed.shape[1]) ** 0.5)
    rows, columns = get_packed_indices(size)
    indices = np.empty((size, size), int)
    indices[rows, columns] = indices[columns, rows] = np.arange(len(rows))
    entries = xp.take(packed, convert_like(indices.ravel(), packed, "int64"), axis=1)
    return xp.reshape(entries, (-1, size, size))


def _pack_outer_products(vectors: Array) -> Array:
    xp = get_namespace(vectors)
    rows, columns = get_packed_indices(vectors.shape[1])
    products = xp.take(vectors, convert_like(rows, vectors, "int64"), axis=1)
    products *= xp.take(vectors, convert_like(columns, vectors, "int64"), axis=1)
    return products
