"""`TruncatedSVD`: PCA without centering."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn import decomposition
from sklearn.utils.validation import check_is_fitted

from anypca._api import reduce
from anypca._backends.arrays import Array, divide_or_zero, to_numpy
from anypca._inputs import to_source
from anypca._inputs.sklearn import validate_rows
from anypca._model.model import Model, copy_to_model_array_type
from anypca.sklearn._base import BaseDecomposition


class TruncatedSVD(BaseDecomposition):
    """`sklearn.decomposition.TruncatedSVD`, within anypca's accuracy contract and on any device.

    The parameters, attributes and methods are that class's. The result is exact, so only
    `n_components` changes it.

    Attributes
    ----------
    model_ : anypca.Model
        The result of `anypca.fit(X, n_components, center=False)`.

    Examples
    --------
    >>> TruncatedSVD(1).fit([[3.0, 0.0], [4.0, 0.0], [0.0, 1.0]]).singular_values_.round(6)
    array([5.])
    """

    __module__ = "anypca.sklearn"  # so that pickles name no private module
    _parameter_constraints: ClassVar = decomposition.TruncatedSVD._parameter_constraints

    def __init__(
        self,
        n_components: int = 2,
        *,
        algorithm: str = "randomized",
        n_iter: int = 5,
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
        tol: float = 0.0,
    ) -> None:
        self.n_components = n_components
        self.algorithm = algorithm
        self.n_iter = n_iter
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.tol = tol

    def fit(self, X: Any, y: Any = None) -> Self:
        self._fit(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Array:
        return self._fit(X)

    @property
    def model_(self) -> Model:
        """The fitted model, rebuilt if `components_` has been modified."""
        check_is_fitted(self)
        if self._is_model_current((self.components_,)):
            return self._model
        mean = np.zeros(self.components_.shape[1])
        return self._build_model((self.components_, None, mean, None), noise=0.0, n_samples=2)

    def _fit(self, X: Any) -> Array:
        self._validate_params()
        with self._roll_back_on_error():
            X = validate_rows(X, self, reset=True, min_rows=2)
            if self.n_components > X.shape[1]:
                raise ValueError(
                    f"n_components({self.n_components}) must be <= n_features({X.shape[1]}). "
                    "Reduce n_components."
                )
            scores, model = reduce(X, min(self.n_components, X.shape[0]), center=False)
            # scikit-learn reports the variances of the scores about their mean.
            variances = _compute_column_variances(scores)
            ratios = divide_or_zero(variances, _compute_column_variances(X).sum(keepdims=True))
            self.components_, self.singular_values_ = model.components, model.singular_values
            self.explained_variance_ = copy_to_model_array_type(model, variances, keep_range=True)
            self.explained_variance_ratio_ = copy_to_model_array_type(model, ratios)
            self._model = self._attach_feature_names(model)
        return scores


def _compute_column_variances(X: Array) -> np.ndarray:
    """The divisor is the number of rows."""
    source = to_source(X)
    with source.enter_compute_context():
        return to_numpy(source.compute_moments("float64", full=False).variance)
