"""Corrects a 16-bit scatter matrix with the exact variances, and measures its rounding error."""

from collections.abc import Callable

import numpy as np

from anypca._backends.arrays import Array, divide_or_zero, get_namespace
from anypca._backends.base import RoundingErrorBound, ScatterMoments
from anypca._backends.self_test import disable_fast_path

# Rounding both operands changes a product by under 1e-3, so a larger error indicates a fault.
MAX_ROUNDING_ERROR = 2e-3
# That bound holds for a column whose scaled mean square exceeds this, above float16's subnormals.
MIN_SCALED_MEAN_SQUARE = 1e-4
# A float32 sum of smaller squares has underflowed, and cannot serve as a reference.
MIN_MEAN_SQUARE = 1e-30


def correct_quantized_scatter(
    path_name: str,
    products: Array,
    n: int,
    moments: Array,
    scale: Array,
    get_min_rounding: Callable[[np.ndarray, np.ndarray], RoundingErrorBound],
    weight_products: Array | None = None,
) -> ScatterMoments:
    """Center the `products` of `n` quantized rows, and rescale them to the exact variances.

    `moments` holds each column's exact mean and mean square, and `products` is in units of `scale`.
    `weight_products` holds the mean products of the weights' quantized square roots with each
    column, and then with themselves; without it, the exact means center the products.
    `get_min_rounding` maps the moments to the a priori error. A fault disables `path_name`.
    """
    xp = get_namespace(products)
    mean, mean_square = moments[0, :], moments[1, :]
    diagonal = xp.linalg.diagonal(products) / n
    if weight_products is None:
        offset = mean / scale
    else:
        offset = weight_products[:-1] / weight_products[-1] ** 0.5
    variance, quantized_variance = mean_square - mean * mean, diagonal - offset * offset
    # 16-bit overflow or underflow makes `rescale` non-finite, which triggers the float32 fallback.
    rescale = xp.where(variance <= 0, 0.0, xp.sqrt(variance / quantized_variance))
    factor, rescaled_offset = rescale / n**0.5, rescale * offset
    covariance = products * factor
    covariance *= factor[:, None]
    covariance -= rescaled_offset[:, None] * rescaled_offset

    def estimate_rounding(
        moments: np.ndarray, scale: np.ndarray, diagonal: np.ndarray, offset: np.ndarray
    ) -> RoundingErrorBound | None:
        mean, mean_square = moments
        if not _matches_exact_moments(offset * scale, diagonal * scale**2, moments, scale):
            reason = f"{path_name} disagrees with the columns' own sums"
            disable_fast_path(path_name, covariance, reason)
            return None
        variance = mean_square - mean * mean
        ratios = divide_or_zero((diagonal - offset * offset) * scale**2, variance)
        measured = _estimate_rounding_bound(np.where(variance > 0, ratios - 1, 0.0))
        return get_min_rounding(mean, mean_square).combine(measured)

    variance, diagnostics = quantized_variance * rescale**2, (moments, scale, diagonal, offset)
    return ScatterMoments(mean, variance, covariance, estimate_rounding, diagnostics)


def _matches_exact_moments(
    mean: np.ndarray, mean_square: np.ndarray, exact_moments: np.ndarray, scale: np.ndarray
) -> bool:
    exact_mean, exact_square = exact_moments
    mean_errors = np.abs(mean - exact_mean) / np.sqrt(exact_square)
    errors = np.maximum(np.abs(mean_square / exact_square - 1), mean_errors)
    min_square = np.maximum(MIN_SCALED_MEAN_SQUARE * scale**2, MIN_MEAN_SQUARE)
    is_testable = (exact_square > min_square) & np.isfinite(mean_square + exact_square)
    return not np.any(is_testable & (errors > MAX_ROUNDING_ERROR))


def _estimate_rounding_bound(variance_errors: np.ndarray) -> RoundingErrorBound:
    """Return the bound that the relative errors of the diagonal imply.

    Their median is systematic, like a tensor core's truncation. The remainder is the rounding of
    the operands, which few rows, heavy tails, outliers and repeated rows all increase.
    """
    nonzero_errors = variance_errors[variance_errors != 0]
    bias = typical_std = 0.0
    if nonzero_errors.size:
        bias = float(np.median(nonzero_errors))
        typical_std = 1.5 * float(np.median(np.abs(nonzero_errors - bias)))
    error_std = np.maximum(np.abs(variance_errors - bias), typical_std)
    return RoundingErrorBound(abs(bias), min_tail_variance=100 * abs(bias), error_std=error_std)
