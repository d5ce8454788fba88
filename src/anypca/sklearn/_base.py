"""The estimators' base class, and conversions between a `Model` and scikit-learn's conventions."""

import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin

from anypca._api import fit
from anypca._backends import enter_compute_context
from anypca._backends.arrays import (
    Array,
    get_dtype_name,
    get_library_and_device,
    get_namespace,
    get_working_dtype,
    make_template,
)
from anypca._inputs import sklearn as inputs
from anypca._model.model import Model, copy_model_with_state, get_state
from anypca._model.state import build_state_from_attributes

# A weighted row counts as its repeats toward the number of components, up to this many.
MAX_ROW_REPEATS = 5

# Each model's components, variances, mean and scale, which its properties copy on every access.
_MODEL_ARRAYS: WeakKeyDictionary[Model, tuple[Array, ...]] = WeakKeyDictionary()


class BaseDecomposition(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A transformer that projects rows with its `model_`, which a subclass provides."""

    __dict__: dict[str, Any]
    _requires_same_location = False  # whether X must be on the model's device, with dispatch on

    def transform(self, X: Any) -> Array:
        model, X = self.model_, inputs.validate_rows(X, self)
        if self._requires_same_location:
            inputs.require_same_location(X, self.components_, "transform")
        scores = model.transform(X, dtype=inputs.get_promoted_dtype(X, self.components_))
        if model.missing == "error":
            inputs.require_finite_rows(X, scores)
        return scores[:, : self._n_features_out]

    def inverse_transform(self, X: Any) -> Array:
        model = self.model_
        X = inputs.validate_scores(X, model.n_components, model.feature_names)
        if self._requires_same_location:
            inputs.require_same_location(X, self.components_, "inverse_transform")
        X = inputs.cast_to_promoted_dtype(X, self.components_)
        rows = model.inverse_transform(X)
        if model.missing == "error":
            inputs.require_finite_rows(X, rows)
        return rows

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        return tags

    @property
    def _n_features_out(self) -> int:
        return int(self.components_.shape[0])

    @contextmanager
    def _roll_back_on_error(self) -> Iterator[None]:
        """Restore the attributes after an exception. Validating X has already set some."""
        attributes = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = attributes
            raise

    def _attach_feature_names(self, model: Model) -> Model:
        names = vars(self).get("feature_names_in_")
        return (
            model
            if names is None
            else copy_model_with_state_fields(model, names=tuple(map(str, names)))
        )

    def _is_model_current(self, arrays: tuple[Array, ...]) -> bool:
        """Return whether `arrays` equal the fitted components, variances, mean and scale."""
        if (model := vars(self).get("_model")) is None:
            return False
        if model not in _MODEL_ARRAYS:
            variances = model.explained_variance
            _MODEL_ARRAYS[model] = model.components, variances, model.mean, model.scale
        with enter_compute_context(_MODEL_ARRAYS[model][0]):
            return all(map(_are_arrays_equal, arrays, _MODEL_ARRAYS[model]))

    def _build_model(self, arrays: tuple[Array, ...], noise: float, n_samples: int) -> Model:
        """Return a model of these components, variances, mean and scale, on the first's device."""
        components, variances, mean, scale = arrays
        with enter_compute_context(components):
            state = build_state_from_attributes(
                components, variances, mean, scale, noise, n_samples
            )
            model = Model(state, make_template(components, get_working_dtype(components)))
        return self._attach_feature_names(model)


def _are_arrays_equal(actual: Array, expected: Array) -> bool:
    if actual is None or type(actual) is not type(expected) or actual.shape != expected.shape:
        return actual is expected
    is_same_location = get_library_and_device(actual) == get_library_and_device(expected)
    return is_same_location and bool(get_namespace(actual).all(actual == expected))


def copy_model_with_state_fields(model: Model, **fields: Any) -> Model:
    """Return a copy of `model` with these fields of its `ModelState` replaced."""
    return copy_model_with_state(model, replace(get_state(model), **fields))


def count_repeated_samples(row_count: int, weights: np.ndarray | None) -> int:
    if weights is None:
        return row_count
    return round(float(np.clip(weights[weights > 0], 1, MAX_ROW_REPEATS).sum()))


def require_component_limit(n_components: Any, max_rank: int, *, uses_arpack: bool = False) -> None:
    """Raise ValueError if `n_components` exceeds `max_rank`, or reaches it with ARPACK."""
    if n_components <= max_rank - uses_arpack:
        return
    bound = f"min(n_samples, n_features)={max_rank}"
    if uses_arpack:
        bound = f"min(n_samples, n_features) - 1 = {max_rank - 1} with svd_solver='arpack'"
    raise ValueError(f"n_components={n_components} must be between 0 and {bound}. Reduce it.")


def fit_model(
    data: Any,
    shape: tuple[int, int],
    n_repeated_samples: int,
    *,
    n_components: Any,
    uses_arpack: bool,
    **options: Any,
) -> tuple[Model, int]:
    """Return the model for scikit-learn's `n_components`, and its component count, which may be 0.

    With `uses_arpack`, None means one fewer than all, which is ARPACK's limit.
    """
    n, d = shape
    if isinstance(n_components, str):
        if n < d:
            raise ValueError(
                f"n_components='mle' is only supported if n_samples >= n_features, not {n} < {d}."
            )
        model = fit(data, "mle", **options)
        return model, min(model.n_components, d - 1)
    if n_components is None:
        k = max(min(n_repeated_samples, d) - uses_arpack, 1)
    elif isinstance(n_components, numbers.Integral):
        k = int(n_components)
    else:
        model = fit(data, variance=float(n_components), **options)
        return model, model.n_components
    require_component_limit(k, min(max(n_repeated_samples, n), d))
    model = fit(data, max(min(k, n), 1), **options)
    return copy_model_with_state_fields(
        model, spectrum=get_state(model).spectrum.complete_basis(max(k, 1))
    ), k


def get_fitted_attributes(model: Model, k: int, n_repeated_samples: int) -> dict[str, Any]:
    variances = model.explained_variance
    discarded = get_state(model).spectrum.discarded_variance if k else model.total_variance
    # scikit-learn averages the noise over min(n, d) - k directions.
    direction_count = min(n_repeated_samples, model.n_features) - k
    noise = discarded / direction_count if direction_count > 0 else 0.0
    return {
        "components_": model.components[:k, :],
        "explained_variance_": variances[:k],
        "explained_variance_ratio_": model.explained_variance_ratio[:k],
        "singular_values_": model.singular_values[:k],
        "mean_": model.mean,
        "scale_": model.scale,
        "n_components_": k,
        "n_samples_": model.n_samples,
        "noise_variance_": np.dtype(get_dtype_name(variances.dtype)).type(noise),
    }
