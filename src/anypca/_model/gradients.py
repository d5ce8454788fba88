"""Gradients through a fit, for one problem or a stack.

The values are an ordinary fit's. To each is added a term that is exactly zero, and whose derivative
is first-order perturbation theory. That divides only by eigengaps to a kept eigenvalue, so it stays
finite when discarded ones repeat, where the derivative of a full eigendecomposition would not.
"""

from dataclasses import replace

from anypca._backends import get_backend
from anypca._backends.arrays import Array, astype, convert_like, divide_or_zero, get_namespace
from anypca._model.state import ModelState
from anypca._stats.moments import compute_weight_statistics

# Eigenvalues within this relative distance are one repeated value. A rotation within its eigenspace
# changes nothing, so it has no derivative.
MIN_RELATIVE_EIGENGAP = 1e-12


def attach_gradients(
    state: ModelState, full_state: ModelState, X: Array, weights: Array | None, center: bool
) -> ModelState:
    """Return `state` as a function of the `(..., n, d)` rows `X` and their `weights`.

    `full_state` is the same fit with every component.
    """
    xp, make_tangent = get_namespace(X), get_backend(X).ops.make_tangent
    state = state.to_device(X)
    standardization, spectrum = state.standardization, state.spectrum
    shift, remainder = standardization.shift, standardization.remainder
    rows = astype(X, "float64") - shift[..., None, :] - remainder[..., None, :]
    weights = xp.ones_like(rows[..., 0]) if weights is None else convert_like(weights, X)
    rows = xp.where((weights[..., None] > 0) | xp.isfinite(rows * rows), rows, 0.0)

    _, weight_sum, dof_correction, _ = compute_weight_statistics(weights)
    divisor = state.divisor + make_tangent(weight_sum - dof_correction)
    # The scatter is minimal about the mean, so the mean's own derivative does not enter it.
    if center:
        mean_weights = divide_or_zero(weights, weight_sum[..., None])[..., None, :]
        remainder = remainder + make_tangent((mean_weights @ rows)[..., 0, :])
    scatter_weights = divide_or_zero(weights, divisor[..., None])[..., None, :]
    variance = standardization.variance + make_tangent((scatter_weights @ rows**2)[..., 0, :])
    standardization = replace(standardization, remainder=remainder, variance=variance)
    if (multiplier := standardization.multiplier) is not None:
        rows = rows * multiplier[..., None, :]

    # With C the standardized covariance, this is components @ dC.
    perturbation = make_tangent(((spectrum.components @ rows.mT) * scatter_weights) @ rows)
    basis = convert_like(full_state.spectrum.components, X)
    variances = spectrum.variances[..., None]
    eigengaps = variances - convert_like(full_state.spectrum.variances, X)[..., None, :]
    distances = xp.where(abs(eigengaps) > MIN_RELATIVE_EIGENGAP * variances, abs(eigengaps), 0.0)
    couplings = perturbation @ basis.mT
    rotation = (couplings * xp.sign(eigengaps) * divide_or_zero(1.0, distances)) @ basis
    if basis.shape[-2] < basis.shape[-1]:  # with n < d, the other directions have no variance
        rotation = rotation + (perturbation - couplings @ basis) * divide_or_zero(1.0, variances)

    variance_tangents = xp.sum(perturbation * spectrum.components, axis=-1)
    total_tangent = make_tangent(xp.sum(standardization.standardized_variance, axis=-1))
    discarded_tangent = total_tangent - xp.sum(variance_tangents, axis=-1)
    spectrum = replace(
        spectrum,
        components=spectrum.components + rotation,
        variances=spectrum.variances + variance_tangents,
        total_variance=spectrum.total_variance + total_tangent,
        discarded_variance=spectrum.discarded_variance + discarded_tangent,
    )
    return replace(state, standardization=standardization, spectrum=spectrum, divisor=divisor)
