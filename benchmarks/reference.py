"""The float64 reference, against which every implementation's error is measured."""

import numpy as np
import scipy.sparse

from benchmarks.implementations import TARGET_VARIANCE

BLOCK_ROWS = 16_384
# Scores are checked on about this many evenly spaced rows.
CHECKED_ROW_COUNT = 2000


class Reference:
    """The spectrum of X, tiled `repeat_count` times along the rows."""

    def __init__(self, X, scale, repeat_count=1):
        n, d = X.shape
        self._rows = X
        self._mean = X.mean(axis=0, dtype=float)
        self._std = 1.0
        if n >= d:
            starts = range(0, n, BLOCK_ROWS)
            blocks = (X[start : start + BLOCK_ROWS] - self._mean for start in starts)
            product = sum(block.T @ block for block in blocks) / (n - 1 / repeat_count)
            if scale:
                self._std = np.sqrt(np.diag(product))
                product /= np.outer(self._std, self._std)
            self._compute_quotients = lambda V: np.sum((V @ product) * V, axis=1)
        else:
            factor = (X - self._mean) / np.sqrt(n - 1)
            if scale:
                self._std = np.linalg.norm(factor, axis=0)
                factor /= self._std
            product = factor @ factor.T
            self._compute_quotients = lambda V: np.sum((factor @ V.T) ** 2, axis=0)
        self.variances = np.linalg.eigvalsh(product)[::-1]
        cumulative_ratios = np.cumsum(self.variances) / np.trace(product)
        self.k = int(np.searchsorted(cumulative_ratios, TARGET_VARIANCE)) + 1

    def compute_variance_error(self, result):
        """Return the largest relative error of a reported variance or of a Rayleigh quotient."""
        components = to_host_float64(result.components)
        reported = to_host_float64(result.variances) / result.column_std**2
        expected = self.variances[: len(components)]
        return float(np.max(np.abs([reported, self._compute_quotients(components)] / expected - 1)))

    def compute_scores_error(self, result):
        return compute_projection_error(result, self._rows, self._mean, self._std)


def compute_projection_error(result, X, mean, std=1.0):
    """Return the scores' relative distance from the projection of X on `result.components`.

    The scores may be those of X tiled along the rows.
    """
    row_count = result.scores.shape[0]
    step = max(row_count // CHECKED_ROW_COUNT, 1)
    rows = X[np.arange(0, row_count, step) % X.shape[0]]
    V = to_host_float64(result.components) / std
    expected = rows @ V.T - mean @ V.T if scipy.sparse.issparse(X) else (rows - mean) @ V.T
    actual = to_host_float64(result.scores[::step]) / result.column_std
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def to_host_float64(array):
    array = array.cpu().double() if hasattr(array, "cpu") else array
    return np.asarray(array.get() if hasattr(array, "get") else array).astype(float)
