"""How well a model reconstructs each row: residuals, squared errors and log-likelihoods."""

import math
from dataclasses import replace

from anypca._backends.arrays import Array, FloatDtype, astype, convert_like, get_namespace, to_float
from anypca._inputs.source import BlockMap, ProductMap
from anypca._model.ppca import PPCAGaussian, count_active_features
from anypca._model.state import ModelState
from anypca._model.transforms import AffineTransform, ModelMap

# For sparse rows, a distance is a difference of squares. A typical one must be at least this
# fraction of them, or cancellation costs too many digits.
MIN_DISTANCE_RATIO = 1e-6


class CenteringMap(ModelMap):
    name = "centering"

    @staticmethod
    def build_block_map(state: ModelState, template: Array, dtype: FloatDtype) -> BlockMap:
        parts = state.standardization.split_mean(dtype)
        shift, mean_low = (convert_like(part, template, dtype) for part in parts)
        return lambda block: astype(block, dtype) - shift - mean_low


class ResidualMap(ModelMap):
    name = "residual"

    @staticmethod
    def build_block_map(state: ModelState, template: Array, dtype: FloatDtype) -> BlockMap:
        center = CenteringMap.build_block_map(state, template, dtype)
        encoder, decoder = _compute_unrotated_encoder_decoder(state)
        encode = AffineTransform(None, encoder, None, template, dtype)
        decode = AffineTransform(None, decoder, None, template, dtype)

        def compute_residual(block: Array) -> Array:
            centered = center(block)
            return centered - decode(encode(centered))

        return compute_residual


class ReconstructionErrorMap(ModelMap):
    name = "reconstruction_error"
    has_scalar_result = True

    @staticmethod
    def build_block_map(state: ModelState, template: Array, dtype: FloatDtype) -> BlockMap:
        xp = get_namespace(template)
        compute_residual = ResidualMap.build_block_map(state, template, dtype)
        return lambda block: xp.sum(compute_residual(block) ** 2, axis=1, keepdims=True)

    def create_product_map(self, template: Array) -> ProductMap | None:
        return self.get_or_build_for_device(_build_sparse_squared_error_map, template, "float64")


class LogLikelihoodMap(ModelMap):
    name = "score_samples"
    has_scalar_result = True

    @staticmethod
    def build_block_map(state: ModelState, template: Array, dtype: FloatDtype) -> BlockMap:
        (components, variances, noise), multiplier, constant = _compute_density_parameters(state)
        center = CenteringMap.build_block_map(state, template, dtype)
        encode = AffineTransform(None, components.T, None, template, dtype)
        decode = AffineTransform(None, components, None, template, dtype)
        operands = multiplier, variances**0.5, noise**0.5, constant
        multiplier, score_std, noise_std, constant = (
            convert_like(operand, template, dtype) for operand in operands
        )
        xp, (k, d) = get_namespace(template), components.shape

        def compute_log_likelihood(block: Array) -> Array:
            standardized = center(block) * multiplier
            scores = encode(standardized)
            distance = xp.sum((scores / score_std) ** 2, axis=1, keepdims=True)
            if k < d:
                residual = (standardized - decode(scores)) / noise_std
                distance = distance + xp.sum(residual**2, axis=1, keepdims=True)
            return -0.5 * (distance + constant)

        return compute_log_likelihood

    def create_product_map(self, template: Array) -> ProductMap | None:
        return self.get_or_build_for_device(_build_sparse_log_likelihood, template, "float64")


def _compute_unrotated_encoder_decoder(state: ModelState) -> tuple[Array, Array]:
    """Return the encoder and decoder without ZCA's rotation, which cancels in their product."""
    state = replace(state, whiten=bool(state.whiten))
    return state.compute_encoder(), state.compute_decoder()


def _compute_density_parameters(state: ModelState) -> tuple[PPCAGaussian, Array, Array]:
    """Return the Gaussian, the multiplier that standardizes rows for it, and -2 log of its peak."""
    xp, d = get_namespace(state.spectrum.components), count_active_features(state)
    gaussian = PPCAGaussian.from_spectrum(state.spectrum, state.tolerances, d)
    constant = gaussian.compute_log_determinant(d) + d * math.log(2 * math.pi)
    if (multiplier := state.standardization.multiplier) is None:
        return gaussian, xp.ones_like(state.standardization.variance), constant
    log_jacobian = xp.sum(xp.log(xp.where(multiplier > 0, multiplier, 1.0)))
    return gaussian, multiplier, constant - 2 * log_jacobian


def _build_sparse_squared_error_map(
    state: ModelState, template: Array, dtype: FloatDtype
) -> ProductMap | None:
    encoder, decoder = _compute_unrotated_encoder_decoder(state)
    xp, variance = get_namespace(encoder), state.standardization.variance
    right = encoder @ (decoder @ decoder.T) - 2 * decoder.T
    typical = xp.sum(variance) * (1 - state.spectrum.retained_ratio)
    return _build_quadratic_form(state, template, xp.ones_like(variance), encoder, right, typical)


def _build_sparse_log_likelihood(
    state: ModelState, template: Array, dtype: FloatDtype
) -> ProductMap | None:
    (components, variances, noise), multiplier, constant = _compute_density_parameters(state)
    left = components.T * multiplier[:, None]
    right = left * (1 / variances - 1 / noise)
    has_noise = to_float(state.spectrum.retained_ratio) < 1
    typical = count_active_features(state) - components.shape[0] if has_noise else 0
    distance = _build_quadratic_form(state, template, multiplier**2 / noise, left, right, typical)
    if distance is None:
        return None
    compute_distance, constant = distance.combine_products, convert_like(constant, template)
    return distance._replace(
        combine_products=lambda products: -0.5 * (compute_distance(products) + constant)
    )


def _build_quadratic_form(
    state: ModelState, template: Array, diagonal: Array, left: Array, right: Array, typical: Array
) -> ProductMap | None:
    """Return the map from a centered row c to c**2 @ diagonal + (c @ left) . (c @ right).

    Returns None if cancellation would dominate its `typical` value.
    """
    xp, k = get_namespace(left), left.shape[1]
    shift, mean = state.standardization.split_large_mean()
    squares = xp.vecdot(mean**2 + state.standardization.variance, diagonal)
    if not typical > MIN_DISTANCE_RATIO * squares:
        return None
    matrix = xp.concat([left, right, (-2 * diagonal * mean)[:, None]], axis=1)
    bias = xp.concat([-mean @ matrix[:, :-1], xp.sum(diagonal * mean**2, keepdims=True)])
    matrix, diagonal, bias = (convert_like(array, template) for array in (matrix, diagonal, bias))
    shift = None if shift is None else convert_like(shift, template)

    def compute_distance(products: Array) -> Array:
        xp, linear = get_namespace(products), products[:, :-1] + bias
        distance = xp.vecdot(linear[:, :k], linear[:, k:-1]) + linear[:, -1] + products[:, -1]
        return xp.where(distance < 0, 0.0, distance)[:, None]

    return ProductMap(shift, matrix, diagonal[:, None], compute_distance)
