"""Kaiser's varimax: the rotation under which each component loads on few features."""

from typing import NamedTuple

import numpy as np

from anypca._backends import enter_compute_context
from anypca._backends.arrays import Array
from anypca._backends.global_state import with_interrupt_cleanup
from anypca._diagnostics import validate_model
from anypca._model.model import Model, copy_to_model_array_type, get_state
from anypca._stats.spectrum import normalize_signs

# The search ends at a step that increases the criterion by less than this fraction. The criterion
# is stationary at its maximum, so the loadings are then accurate to about the square root of this.
MIN_RELATIVE_INCREASE = 1e-13
# Five times R's limit, since that tolerance is tighter than R's default.
MAX_STEPS = 5000
# If the components explain less of a feature's variance, its loadings are rounding error.
MIN_COMMUNALITY = 1e-20


class Rotation(NamedTuple):
    """The result of `varimax`."""

    loadings: Array  # (d, k)
    rotation: Array  # (k, k)
    explained_variance: Array  # (k,)


Rotation.__module__ = "anypca"  # so that pickles name no private module


@with_interrupt_cleanup
def varimax(model: Model, normalize: bool = True) -> Rotation:
    """Rotate a model's loadings so that each feature loads on few components.

    Parameters
    ----------
    model : Model
        All of its components are rotated together. Use `truncate` to rotate fewer.
    normalize : bool
        Kaiser's normalization: every feature has equal weight, whatever its communality.

    Returns
    -------
    loadings : array of shape (d, k)
        `model.loadings @ rotation`, by descending variance, with each largest entry positive.
    rotation : array of shape (k, k)
        Orthogonal. Whitened scores times it are the rotated scores.
    explained_variance : array of shape (k,)
    """
    state = get_state(validate_model(model)).to_numpy()
    if not isinstance(normalize, bool | np.bool_):
        raise TypeError(f"normalize must be True or False, not {normalize!r}.")
    variances = state.spectrum.variances
    feature_variances = state.standardization.standardized_variance
    loadings = state.spectrum.components.T * np.sqrt(variances)
    rotation = np.eye(len(variances))
    nonzero = np.flatnonzero(variances)  # the other components have no whitened scores to rotate
    with enter_compute_context(loadings):
        if len(nonzero) > 1:
            communality, is_included = np.vecdot(loadings, loadings), feature_variances > 0
            if normalize:
                is_included &= communality > MIN_COMMUNALITY * feature_variances
            norms = np.sqrt(communality[is_included, None] if normalize else communality.max())
            normalized = loadings[is_included][:, nonzero] / norms
            rotation[np.ix_(nonzero, nonzero)] = _find_varimax_rotation(normalized)
        rotated = loadings @ rotation
    explained_variance = np.vecdot(rotated.T, rotated.T)
    order = np.argsort(-explained_variance, kind="stable")
    signs = np.where((normalize_signs(rotated.T) == rotated.T).all(axis=1), 1, -1)
    return Rotation(
        copy_to_model_array_type(model, (rotated * signs)[:, order]),
        copy_to_model_array_type(model, (rotation * signs)[:, order]),
        copy_to_model_array_type(model, explained_variance[order], keep_range=True),
    )


def _find_varimax_rotation(loadings: np.ndarray) -> np.ndarray:
    """Maximize the criterion from the identity, by projecting its gradient onto the rotations.

    That is R's algorithm, so it reaches the same local maximum. Where it stagnates elsewhere, as on
    two scaled features, a plane rotation continues the search.
    """
    rotation = np.eye(loadings.shape[1])
    criterion, gradient = _compute_varimax_criterion(loadings)
    for _ in range(MAX_STEPS):
        left, _, right = np.linalg.svd(loadings.T @ gradient)
        candidate = left @ right
        new_criterion, gradient = _compute_varimax_criterion(loadings @ candidate)
        if new_criterion <= criterion * (1 + MIN_RELATIVE_INCREASE):
            candidate = rotation @ _find_best_plane_rotation(loadings @ rotation)
            new_criterion, gradient = _compute_varimax_criterion(loadings @ candidate)
            if new_criterion <= criterion * (1 + MIN_RELATIVE_INCREASE):
                return np.asarray(candidate)
        rotation, criterion = candidate, new_criterion
    return rotation


def _compute_varimax_criterion(loadings: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the total scatter of each component's squared loadings, and 1/4 of its gradient."""
    deviations = loadings * loadings
    deviations -= deviations.mean(axis=0)
    return float(np.vdot(deviations, deviations)), deviations * loadings


def _find_best_plane_rotation(loadings: np.ndarray) -> np.ndarray:
    """Return the rotation of two components that increases the criterion most.

    For components x and y, let u = x**2 - y**2 and v = 2 x y, each centered. Rotating them by an
    angle a adds (u.u - v.v) (cos(4a) - 1) / 4 + 2 u.v sin(4a) / 4.
    """
    d, k = loadings.shape
    squares = loadings * loadings
    deviations = squares - squares.mean(axis=0)
    scatter, cross_terms = deviations.T @ deviations, (deviations * loadings).T @ loadings
    uu = scatter.diagonal()[:, None] + scatter.diagonal() - 2 * scatter
    vv = 4 * (squares.T @ squares - (loadings.T @ loadings) ** 2 / d)
    cosine, sine = uu - vv, 4 * (cross_terms - cross_terms.T)
    pairs = np.triu_indices(k, 1)
    best_pair = np.argmax((np.hypot(cosine, sine) - cosine)[pairs])
    i, j = pairs[0][best_pair], pairs[1][best_pair]
    angle = np.arctan2(sine[i, j], cosine[i, j]) / 4
    rotation = np.eye(k)
    rotation[i, i] = rotation[j, j] = np.cos(angle)
    rotation[i, j], rotation[j, i] = -np.sin(angle), np.sin(angle)
    return rotation
