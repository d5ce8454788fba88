"""`PCA` and `IncrementalPCA`."""

import numbers
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import decomposition
from sklearn.exceptions import NotFittedError
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.validation import check_is_fitted

from anypca._backends import enter_compute_context
from anypca._backends.arrays import Array, to_numpy
from anypca._blockwise.reader import validate_weights
from anypca._inputs import sklearn as inputs
from anypca._model.model import Model, copy_model_with_state, copy_to_model_array_type, get_state
from anypca._model.ppca import build_factor_model, compute_covariance_power
from anypca._model.state import reconstruct_moments, replace_noise_variance
from anypca._options import MissingPolicy, validate_choice
from anypca._serialization.legacy import migrate_estimator_state
from anypca._stats.moments import SampleCounts
from anypca._streaming.moments import Moments, create_moments_from_statistics
from anypca.sklearn._base import (
    BaseDecomposition,
    copy_model_with_state_fields,
    count_repeated_samples,
    fit_model,
    get_fitted_attributes,
    require_component_limit,
)

# So that `partial_fit` can follow it, `IncrementalPCA.fit` keeps the d x d scatter matrix, or the
# rows if they are fewer. It does so up to this many values, which are 512 MiB in float64.
MAX_RESUMABLE_VALUES = 8192**2


class _DeferredAttribute:
    """A fitted attribute that, after `partial_fit`, is computed on first access."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, estimator: "PCA | None", owner: type) -> Any:
        if estimator is None:
            return self
        if "_moments" not in vars(estimator) or "_model" in vars(estimator):
            raise NotFittedError(f"This PCA has no {self._name} yet. Call fit first.")
        try:
            estimator._fit_accumulated_moments()
        except ValueError as error:
            raise NotFittedError(f"partial_fit has not seen enough rows yet. {error}") from None
        return vars(estimator)[self._name]


class _AvailableIfExact:
    """Hides `partial_fit` where it could not be exact, since scikit-learn tests it by `hasattr`.

    scikit-learn's `available_if` would replace the message, which names the fix.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, estimator: "PCA | None", owner: type) -> Any:
        attributes = {} if estimator is None else vars(estimator)
        if attributes.get("missing") == "estimate":
            raise AttributeError('missing="estimate" needs all the rows at once. Call fit.')
        if "_moments" not in attributes and (model := attributes.get("_model")):
            is_scaled = get_state(model).standardization.is_scaled
            if model.retained_variance < 1 or is_scaled != attributes["scale"]:
                raise AttributeError(
                    "partial_fit cannot add exactly to a fit that kept only some of the variance, "
                    "or had another scale. Use it for every batch, from sklearn.clone(pca)."
                )
        return self._method.__get__(estimator, owner)


class PCA(BaseDecomposition):
    """`sklearn.decomposition.PCA`, within anypca's accuracy contract and on any device.

    The parameters, attributes and methods are that class's. Every `svd_solver` gives the exact
    result by the fastest method, so `tol`, `iterated_power`, `n_oversamples`,
    `power_iteration_normalizer` and `random_state` have no effect. X is never overwritten.

    Parameters
    ----------
    n_components : int, float, "mle" or None
        A count, a fraction of the variance, Minka's estimate, or all.
    scale : bool
        Divide each column by its standard deviation, which is stored in `scale_`.
    missing : {"error", "estimate"}
        As in `anypca.fit`. `partial_fit` cannot estimate, since it reads each row once.

    Attributes
    ----------
    model_ : anypca.Model
        For `summary`, `save` and `anypca.plot`.

    Examples
    --------
    >>> PCA(0.9).fit([[1.0, 2.0], [2.0, 4.1], [3.0, 6.0]]).n_components_
    1
    """

    __module__ = "anypca.sklearn"  # so that pickles name no private module
    _parameter_constraints: ClassVar = {
        **decomposition.PCA._parameter_constraints,
        "scale": ["boolean"],
        "missing": [str],
    }
    _requires_same_location = True
    missing = "error"  # for `IncrementalPCA`, and for pickles from before it was a parameter

    # scikit-learn's class takes no weights, so they are routed here only on request.
    __metadata_request__fit: ClassVar = {"sample_weight": False}
    __metadata_request__partial_fit: ClassVar = {"sample_weight": False}

    _n_repeated_samples: int  # the rows seen, with weights as repeats
    _sample_counts: tuple[Any, ...]  # of the last `fit`, as a plain tuple for the sake of pickles

    components_ = _DeferredAttribute()
    explained_variance_ = _DeferredAttribute()
    explained_variance_ratio_ = _DeferredAttribute()
    singular_values_ = _DeferredAttribute()
    mean_ = _DeferredAttribute()
    scale_ = _DeferredAttribute()
    n_components_ = _DeferredAttribute()
    n_samples_ = _DeferredAttribute()
    noise_variance_ = _DeferredAttribute()

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
        scale: bool = False,
        missing: str = "error",
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.scale = scale
        self.missing = missing

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit X, replacing any earlier fit. `sample_weight` is `anypca.fit`'s `weights`."""
        self._fit(X, sample_weight)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        X = self._fit(X, sample_weight)
        return self._model.transform(X)[:, : self.n_components_]

    @_AvailableIfExact
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add a batch of any size. The result is that of one fit to all the rows so far."""
        with self._roll_back_on_error():
            is_first = "_model" not in vars(self) and "_moments" not in vars(self)
            X, weights = self._validate_fit_inputs(X, sample_weight, reset=is_first, min_rows=1)
            if is_first:
                self._moments, self._n_repeated_samples = Moments(), 0
            elif "_moments" not in vars(self):
                state = get_state(self._model)
                statistics = reconstruct_moments(state, SampleCounts(*self._sample_counts))
                template = copy_to_model_array_type(self._model, np.empty(0))
                self._moments = create_moments_from_statistics(
                    statistics, template, state.working_dtype
                )
            self._moments.update(X, weights)
            self._n_repeated_samples += count_repeated_samples(X.shape[0], weights)
            self._delete_fitted_attributes("_model")
            self._fit_options = self._get_fit_options(uses_arpack=self.svd_solver == "arpack")
        return self

    def score_samples(self, X: Any) -> Array:
        """Return each row's log-likelihood under probabilistic PCA."""
        model = self._get_density_model()
        X = inputs.cast_to_promoted_dtype(inputs.validate_rows(X, self), self.components_)
        log_likelihoods = model.score_samples(X)
        if model.missing == "error":
            inputs.require_finite_rows(X, log_likelihoods)
        return log_likelihoods

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean log-likelihood."""
        return float(to_numpy(self.score_samples(X)).mean(dtype=float))

    def get_covariance(self) -> Array:
        """Return the covariance of probabilistic PCA, in X's units."""
        model = self._get_density_model()
        return copy_to_model_array_type(model, compute_covariance_power(get_state(model), 1))

    def get_precision(self) -> Array:
        """Return the inverse of `get_covariance()`."""
        model = self._get_density_model()
        return copy_to_model_array_type(model, compute_covariance_power(get_state(model), -1))

    @property
    def model_(self) -> Model:
        """The fitted model, rebuilt if the fitted attributes or `whiten` have been modified."""
        check_is_fitted(self)
        variances, scale = getattr(self, "explained_variance_", None), getattr(self, "scale_", None)
        arrays = self.components_, variances, self.mean_, scale
        if self._is_model_current(arrays):
            model = self._model
        else:
            noise = float(getattr(self, "noise_variance_", 0.0))
            model = self._build_model(arrays, noise, getattr(self, "n_samples_", 2))
            if self.missing == "estimate":  # imputation still follows the fitted rows, if any
                factors = "_model" in vars(self) and get_state(self._model).imputation_model
                factors = factors or build_factor_model(get_state(model))
                model = copy_model_with_state_fields(model, imputation_model=factors)
        whiten = bool(self.whiten)
        return (
            model if model.whiten == whiten else copy_model_with_state_fields(model, whiten=whiten)
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = True
        tags.input_tags.allow_nan = self.missing == "estimate"
        is_dense_only = self.svd_solver in inputs.DENSE_ONLY_SOLVERS
        tags.input_tags.sparse = self.missing == "error" and not is_dense_only
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate_estimator_state(state))

    def _fit(self, X: Any, sample_weight: Any) -> Array:
        with self._roll_back_on_error():
            X, weights = self._validate_fit_inputs(X, sample_weight, reset=True, min_rows=2)
            if self.svd_solver == "arpack":
                require_component_limit(self.n_components or 0, min(X.shape), uses_arpack=True)
            self._delete_fitted_attributes("_moments")
            n, template = X.shape[0], np.empty(0)
            with enter_compute_context(template):
                self._sample_counts = tuple(validate_weights(weights, n, template)[0])
            self._n_repeated_samples = count_repeated_samples(n, weights)
            uses_arpack = inputs.is_arpack_selected(self.svd_solver, X)
            self._fit_data(X, n, weights=weights, **self._get_fit_options(uses_arpack=uses_arpack))
        return X

    def _validate_fit_inputs(self, X: Any, sample_weight: Any, **checks: Any) -> tuple[Array, Any]:
        self._validate_params()
        validate_choice("missing", self.missing, MissingPolicy)
        weights = inputs.convert_sample_weight(sample_weight, X)
        X = inputs.validate_rows(X, self, **checks)
        inputs.validate_svd_solver(self.svd_solver, self.n_components, X)
        # Later batches can add rows, but no features.
        if isinstance(self.n_components, numbers.Integral) and self.n_components > X.shape[1]:
            uses_arpack = self.svd_solver == "arpack"
            require_component_limit(self.n_components, min(X.shape), uses_arpack=uses_arpack)
        return X, weights

    def _get_fit_options(self, *, uses_arpack: bool) -> dict[str, Any]:
        """Return the current parameters, as keyword arguments of `fit_model`."""
        return {
            "n_components": self.n_components,
            "uses_arpack": uses_arpack,
            "scale": self.scale,
            "whiten": self.whiten,
            "missing": self.missing,
        }

    def _fit_data(self, data: Any, n_samples: int, **options: Any) -> None:
        """Set the fitted attributes from `data`, which is a matrix or a `Moments`."""
        shape = n_samples, self.n_features_in_
        model, k = fit_model(data, shape, self._n_repeated_samples, **options)
        self.__dict__.update(get_fitted_attributes(model, k, self._n_repeated_samples))
        self._model: Model = self._attach_feature_names(model)

    def _fit_accumulated_moments(self) -> None:
        self._fit_data(self._moments, self._moments.count, **self._fit_options)

    def _delete_fitted_attributes(self, *private_names: str) -> None:
        names = (name for name, value in vars(PCA).items() if isinstance(value, _DeferredAttribute))
        for name in (*private_names, *names):
            self.__dict__.pop(name, None)

    def _get_density_model(self) -> Model:
        """Return `model_` with `noise_variance_`, which differs if rows are fewer than columns."""
        model = self.model_
        state = replace_noise_variance(get_state(model), float(self.noise_variance_))
        return model if state is get_state(model) else copy_model_with_state(model, state)


class IncrementalPCA(PCA):
    """`sklearn.decomposition.IncrementalPCA`, with the result of one exact fit to all the rows.

    The parameters, attributes and methods are that class's. Neither `batch_size` nor the size and
    order of the batches changes the result. X is never overwritten.

    Examples
    --------
    >>> pca = IncrementalPCA(1).partial_fit([[1.0, 2.0]]).partial_fit([[3.0, 2.0]])
    >>> pca.n_samples_seen_, pca.var_.tolist()
    (2, [1.0, 0.0])
    """

    __module__ = "anypca.sklearn"  # so that pickles name no private module
    _parameter_constraints: ClassVar = decomposition.IncrementalPCA._parameter_constraints
    __metadata_request__partial_fit: ClassVar = {"check_input": UNUSED}

    svd_solver, scale = "auto", False

    def __init__(
        self,
        n_components: int | None = None,
        *,
        whiten: bool = False,
        copy: bool = True,
        batch_size: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.copy = copy
        self.batch_size = batch_size

    def fit(self, X: Any, y: Any = None) -> Self:  # type: ignore[override]
        """Fit X, replacing any earlier fit."""
        with self._roll_back_on_error():
            self._validate_params()
            n, d = inputs.validate_rows(X, self, reset=True, min_rows=2).shape
            if min(n, d) * d > MAX_RESUMABLE_VALUES:
                super().fit(X)
            else:
                self._delete_fitted_attributes("_moments", "_model")
                super().partial_fit(X)
                self._fit_accumulated_moments()
            self.n_samples_seen_, self.batch_size_ = n, self.batch_size or 5 * d
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Array:  # type: ignore[override]
        return self.fit(X).transform(X)

    def partial_fit(self, X: Any, y: Any = None, check_input: bool = True) -> Self:
        """Add a batch of any size. X is validated even with `check_input=False`."""
        if "_model" in vars(self) and "_moments" not in vars(self):
            raise ValueError(
                f"fit did not keep the scatter matrix of {self.n_features_in_:,} columns, so "
                "partial_fit cannot add to it exactly. Use partial_fit for every batch, starting "
                "from sklearn.clone(pca)."
            )
        super().partial_fit(X)
        self.n_samples_seen_ = self._moments.count
        return self

    @property
    def var_(self) -> Array:
        """Each column's variance, with divisor n."""
        check_is_fitted(self, "components_")
        state = get_state(self._model)
        variances = state.standardization.variance * (state.divisor / state.n_samples)
        return copy_to_model_array_type(self._model, variances, keep_range=True)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = decomposition.IncrementalPCA().__sklearn_tags__().array_api_support
        return tags
