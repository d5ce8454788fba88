"""The fitted model, and the array attributes that it shares with `Models`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anypca._backends import enter_compute_context
from anypca._backends.arrays import (
    Array,
    cached_property,
    convert_like,
    divide_or_zero,
    get_dtype_name,
    get_namespace,
    sqrt_or_zero,
    supports_float64,
    to_float,
)
from anypca._backends.cuda.transfer import validate_device
from anypca._backends.global_state import with_interrupt_cleanup
from anypca._inputs import InputOptions
from anypca._inputs.axis import transform_input, validate_axis
from anypca._inputs.frames.frame import FrameLibrary
from anypca._inputs.frames.names import Names, select_score_labels
from anypca._inputs.source import RowMap
from anypca._model.imputation import ImputeTransform, MissingValueTransform
from anypca._model.ppca import count_active_features
from anypca._model.reconstruction import LogLikelihoodMap, ReconstructionErrorMap, ResidualMap
from anypca._model.state import ModelState
from anypca._model.summary import TableName, build_table, format_headline, format_summary
from anypca._model.transforms import InverseProjectionMap, ModelMap, ProjectionMap
from anypca._options import Target, Whiten, validate_whiten
from anypca._serialization.schema import (
    PathLike,
    pickle_model,
    read_model_file,
    unpickle_model,
    write_model_file,
)

FLOAT32_LIMITS = np.finfo(np.float32)


def exported_array_property(*, keep_range: bool = False) -> Callable[[Callable[[Any], Array]], Any]:
    """Make a property that computes on the state's device, and returns the model's array type."""

    def decorate(compute: Callable[[Any], Array]) -> property:
        @functools.wraps(compute)
        def get_array(model: "FittedAttributes") -> Array:
            with enter_compute_context(model._state.spectrum.components):
                if (array := compute(model)) is None:
                    return None
                return copy_to_model_array_type(
                    model, model._restore_shape(array), keep_range=keep_range
                )

        return property(get_array)

    return decorate


@dataclass(frozen=True, eq=False, repr=False)
class FittedAttributes:
    """The attributes of both `Model` and `Models`. `...` is the shape of a stack, if any."""

    _state: ModelState
    _template: Array  # an empty array with the library, device and dtype of the attributes

    @exported_array_property()
    def components(self) -> Array:
        """(..., k, d): orthonormal directions, by descending variance."""
        return self._state.spectrum.components

    @exported_array_property()
    def mean(self) -> Array:
        """(..., d): what is subtracted from each column; zeros with `center=False`."""
        return self._state.standardization.mean

    @exported_array_property()
    def scale(self) -> Array | None:
        """(..., d): what each column is divided by, 1 for a constant one; None unless scaled."""
        return self._state.standardization.scale_divisors

    @exported_array_property(keep_range=True)
    def explained_variance(self) -> Array:
        """(..., k): the variance along each component."""
        return self._state.spectrum.variances

    @exported_array_property()
    def explained_variance_ratio(self) -> Array:
        """(..., k): each component's fraction of the total variance."""
        return self._state.variance_ratios

    @exported_array_property(keep_range=True)
    def singular_values(self) -> Array:
        """(..., k): those of the centered, scaled and weighted data."""
        variances = self._state.spectrum.variances
        divisor = get_namespace(variances).zeros_like(variances[..., 0]) + self._state.divisor
        return sqrt_or_zero(variances) * sqrt_or_zero(divisor)[..., None]

    @exported_array_property()
    def loadings(self) -> Array:
        """(..., d, k): the components times their standard deviations."""
        components = self._state.spectrum.components
        std = convert_like(sqrt_or_zero(self._state.spectrum.variances), components)
        return get_namespace(components).matrix_transpose(components * std[..., None])

    @exported_array_property()
    def feature_variance_ratio(self) -> Array:
        """(..., d): each column's fraction of the total variance, before scaling."""
        variance = self._state.standardization.variance
        total = get_namespace(variance).sum(variance, axis=-1, keepdims=True)
        return divide_or_zero(variance, total)

    @property
    def n_features(self) -> int:
        return int(self._state.spectrum.components.shape[-1])

    @property
    def n_samples(self) -> int:
        """The number of rows in a fit, including those of weight 0."""
        return self._state.n_samples

    @property
    def whiten(self) -> Whiten:
        """Whether scores have unit variance, or "zca" if they are rotated back to the features."""
        return self._state.whiten

    def _restore_shape(self, array: Array) -> Array:
        return array


@dataclass(frozen=True, eq=False, repr=False)
class Model(FittedAttributes):
    """Principal components and their statistics, as returned by `fit` and `reduce`.

    It is immutable: each array attribute is a new copy, in the fitted data's library and on its
    device. The methods take any backend's arrays, and map over all axes but the features':
    the last, or the one that `axis` names in the fit or in the call.
    """

    __module__ = "anypca"  # so that pickles name no private module

    @property
    def n_components(self) -> int:
        return int(self._state.spectrum.components.shape[0])

    @property
    def axis(self) -> int | None:
        """The axis of the features in the fitted data, which the methods assume too."""
        return self._state.axis

    @exported_array_property()
    def feature_weights(self) -> Array | None:
        """(d,): the multiplier of each column's variance; None unless they were given."""
        return self._state.standardization.feature_weights

    @property
    def missing(self) -> str:
        """It is "estimate" if the methods use each row's observed entries, or else "error"."""
        return "estimate" if self._state.imputation_model else "error"

    @property
    def solver(self) -> str:
        """The solver that produced the result."""
        return self._state.solver

    @property
    def feature_names(self) -> Names | None:
        """The fitted frame's columns or DataArray's coordinate, to which later ones are matched."""
        return self._state.names

    @property
    def retained_variance(self) -> float:
        """The fraction of the variance that the components keep."""
        return to_float(self._state.spectrum.retained_ratio)

    @property
    def total_variance(self) -> float:
        """The sum of the columns' variances, after scaling."""
        return to_float(self._state.spectrum.total_variance)

    @property
    def noise_variance(self) -> float:
        """The mean variance of the d - k discarded directions."""
        discarded_count = count_active_features(self._state) - self.n_components
        return to_float(self._state.spectrum.discarded_variance) / max(discarded_count, 1)

    def transform(
        self,
        X: Any,
        *,
        out: Any = None,
        dtype: Any = None,
        device: Any = None,
        axis: int | None = None,
    ) -> Array:
        """Project `(..., d)` rows to `(..., k)` scores, of X's type and on its device.

        The scores have X's floating dtype, or `dtype`. A NaN in X stays in its row. `out`, which
        may be on disk, receives them a block at a time. `device` streams host data through a GPU.
        """
        device = validate_device(device)
        return self._apply_map(ProjectionMap, X, axis, dtype=dtype, out=out, device=device)

    def inverse_transform(self, Z: Any, *, axis: int | None = None) -> Array:
        """Map `(..., k)` scores back to `(..., d)` rows in the data's own units."""
        names, k, d = self.feature_names, self.n_components, self.n_features
        is_zca = self.whiten == "zca"
        columns = names if is_zca else functools.partial(select_score_labels, k, names, d)
        return self._apply_map(InverseProjectionMap, Z, axis, InputOptions("Z", columns))

    def residual(self, X: Any, *, axis: int | None = None) -> Array:
        """Return each row minus its reconstruction, in X's units."""
        options = InputOptions("X", self.feature_names, has_per_feature_result=True)
        return self._apply_map(ResidualMap, X, axis, options)

    def reconstruction_error(self, X: Any, *, axis: int | None = None) -> Array:
        """Return the squared distance from each row to its reconstruction, in X's units."""
        return self._apply_map(ReconstructionErrorMap, X, axis)

    def score_samples(self, X: Any, *, axis: int | None = None) -> Array:
        """Return each row's log-likelihood under probabilistic PCA, as a density in X's units."""
        return self._apply_map(LogLikelihoodMap, X, axis)

    def impute(self, X: Any, *, axis: int | None = None) -> Array:
        """Return X with each NaN, masked or null entry replaced by its expectation, given its row.

        Observed values are unchanged, and so are a frame's other columns and their order.
        """
        names = self.feature_names
        options = InputOptions("X", names, allow_missing=True, has_per_feature_result=True)
        return self._apply_map(ImputeTransform, X, axis, options)

    def truncate(
        self, n_components: int | None = None, *, variance: float | None = None
    ) -> "Model":
        """Return the model with fewer components, chosen as `fit` would. It reads no data."""
        target = Target.from_arguments(n_components, variance)
        return copy_model_with_state(self, self._state.truncate(target))

    def whitened(self, how: Whiten = True) -> "Model":
        """Return the same fit with another `whiten`: False, True or "zca". It reads no data."""
        return copy_model_with_state(self, replace(self._state, whiten=validate_whiten(how)))

    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        """Return NumPy's float64 `(weight, bias)`, for which `scores = x @ weight.T + bias`."""
        weight, bias = self._state.to_numpy().compute_affine()
        return weight.copy(), bias

    def to_numpy(self) -> "Model":
        """Return the model with NumPy arrays, which unpickles with no other library or device."""
        return create_numpy_model(self._state.to_numpy())

    def summary(self) -> str:
        """Return a table of each component's variance, variance ratio and leading features."""
        return format_summary(self._state.to_numpy())

    def table(self, name: TableName, library: FrameLibrary = "pandas") -> Any:
        """Return a float64 frame, with a row for each feature and a column for each component.

        `name` is "components", "loadings", "correlations" (of feature with score), "cos2" (their
        squares) or "contributions" (each column sums to 1). "variance" has a row per component.
        """
        return build_table(self._state.to_numpy(), name, library)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file, atomically. `anypca.load` opens it with NumPy alone."""
        write_model_file(path, self._state)

    def __repr__(self) -> str:
        return f"<anypca.Model: {format_headline(self._state)}>"

    def __getstate__(self) -> dict[str, Any]:
        return pickle_model(self._state, self._template)

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        state, template = unpickle_model(pickled)
        vars(self).update(_state=state, _template=template)

    @with_interrupt_cleanup
    def _apply_map(
        self,
        map_type: type[ModelMap],
        X: Any,
        axis: int | None,
        options: InputOptions | None = None,
        **output_options: Any,
    ) -> Any:
        options = options or InputOptions("X", self._state.names)
        if self._state.imputation_model:
            options = options._replace(allow_missing=True)
        axis = self._state.axis if axis is None else validate_axis(axis)
        return transform_input(X, get_row_map(self, map_type), options, axis=axis, **output_options)

    @cached_property
    def _row_maps(self) -> dict[type[ModelMap], RowMap]:
        return {}

    @cached_property
    def _state_with_host_components(self) -> ModelState:
        return self._state.to_numpy() if self._state.has_components_on_gpu else self._state


def load(path: PathLike) -> Model:
    """Open a file that `Model.save` wrote. Its arrays are NumPy's, and no code in it is run."""
    return create_numpy_model(read_model_file(path))


# The rest of the package reaches a model's private attributes through these functions alone.


def get_state(model: Model) -> ModelState:
    """Return a state that is not resident. The first call copies any components from the GPU."""
    return model._state_with_host_components


def copy_model_with_state(model: Model, state: ModelState) -> Model:
    """Return a model of `state`, whose attributes have the library and device of `model`'s."""
    return Model(state, model._template)


def create_numpy_model(state: ModelState) -> Model:
    return Model(state, np.empty(0, state.working_dtype))


def get_row_map(model: Model, map_type: type[ModelMap]) -> RowMap:
    """Return `model`'s cached map of this type, which handles missing values if the fit did."""
    row_maps = model._row_maps
    if map_type not in row_maps:
        if map_type is ImputeTransform:
            row_maps[map_type] = ImputeTransform(get_state(model).to_numpy())
        elif model._state.imputation_model:
            row_maps[map_type] = MissingValueTransform(map_type(get_state(model)))
        else:
            row_maps[map_type] = map_type(model._state)
    return row_maps[map_type]


def copy_to_model_array_type(
    model: FittedAttributes, array: Array, *, keep_range: bool = False
) -> Array:
    """Return a copy of `array` with the library, device and dtype of `model`'s attributes.

    With `keep_range`, the copy is float64 if float32 would overflow or underflow.
    """
    template, xp = model._template, get_namespace(array)
    dtype = get_dtype_name(template.dtype)
    with enter_compute_context(template):
        if keep_range and supports_float64(template):
            underflows = (array > 0) & (array < float(FLOAT32_LIMITS.tiny))
            if xp.any(underflows | (array > float(FLOAT32_LIMITS.max))):
                dtype = "float64"
        return convert_like(xp.astype(array, array.dtype, copy=True), template, dtype)
