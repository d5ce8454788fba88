"""The fitted state of one problem or a stack, and its encoder and decoder matrices."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from anypca._accuracy import Tolerances, get_tolerances
from anypca._backends import get_backend
from anypca._backends.arrays import (
    Array,
    FloatDtype,
    convert_like,
    divide_or_zero,
    get_dtype_name,
    get_library_and_device,
    get_namespace,
    get_working_dtype,
    sqrt_or_zero,
    to_float,
    to_numpy,
)
from anypca._inputs import MomentSource
from anypca._inputs.frames.names import Names
from anypca._options import Options, Target, Whiten
from anypca._stats.factor_model import FactorModel
from anypca._stats.moments import (
    NO_ROUNDING_ERROR,
    MomentStatistics,
    SampleCounts,
    SampleSize,
    Standardization,
    compute_rounding_tolerance,
)
from anypca._stats.spectrum import Spectrum

# A noise variance that has been rounded to float32 is within this of the fitted one.
NOISE_VARIANCE_RTOL = 1e-6


@dataclass(frozen=True)
class ModelState:
    """scores = (x - mean) @ encoder, and x is approximately scores @ decoder + mean.

    One problem's arrays are NumPy's, unless they carry gradients or it `has_components_on_gpu`.
    A stack's have a leading axis of problems, and stay on their device: there may be millions.
    """

    standardization: Standardization
    spectrum: Spectrum
    n_samples: int
    divisor: Array | float  # of every variance: n - 1 for unweighted rows
    whiten: Whiten
    solver: Array | str  # in a stack, a NumPy array of names
    working_dtype: FloatDtype
    is_highest_precision: bool  # whether its transforms are float64 throughout
    is_streamed: bool  # whether it meets the tolerances for rows that are read once
    names: Names | None
    axis: int | None = None  # of the features, in the input of its transforms
    imputation_model: FactorModel | None = None  # with missing="estimate"
    # None if the weights were all 1, or if the model was stored before sample sizes were.
    weighted_size: SampleSize | None = None
    weight_sums: np.ndarray | None = (
        None  # in a weighted stack, each problem's `compute_weight_statistics`
    )

    @classmethod
    def from_source(
        cls,
        source: MomentSource,
        counts: SampleCounts,
        standardization: Standardization,
        spectrum: Spectrum,
        options: Options,
        solver: Array | str,
    ) -> "ModelState":
        return cls(
            standardization,
            spectrum,
            counts.n_samples,
            counts.divisor,
            options.whiten,
            solver,
            source.working_dtype,
            is_highest_precision=options.precision == "highest",
            is_streamed=source.is_streamed,
            names=options.feature_names or source.names,
            axis=options.axis,
            weighted_size=counts.weighted_size,
        )

    @property
    def sample_size(self) -> SampleSize:
        """If none was stored, it follows from the divisor, which is exact for integer weights."""
        count = to_float(self.divisor) + 1
        return self.weighted_size or SampleSize(count, min(count, self.n_samples))

    @property
    def tolerances(self) -> Tolerances:
        return get_tolerances(self.working_dtype, streamed=self.is_streamed)

    @property
    def is_differentiable(self) -> bool:
        return bool(getattr(self.spectrum.components, "requires_grad", False))

    @property
    def has_components_on_gpu(self) -> bool:
        """Whether the components alone are on the GPU that computed them."""
        is_mean_on_host = isinstance(self.standardization.shift, np.ndarray)
        return is_mean_on_host and not isinstance(self.spectrum.components, np.ndarray)

    @property
    def variance_ratios(self) -> Array:
        """(..., k): each component's fraction of the total variance."""
        variance = self.standardization.standardized_variance
        total = get_namespace(variance).sum(variance, axis=-1, keepdims=True)
        return divide_or_zero(self.spectrum.variances, total)

    def compute_encoder(self) -> Array:
        """Return a `(..., d, k)` matrix, or `(..., d, d)` for ZCA."""
        components = matrix = self.spectrum.components
        if (multiplier := self.standardization.multiplier) is not None:
            matrix = matrix * multiplier[..., None, :]
        if self.whiten:
            matrix = matrix * divide_or_zero(1.0, sqrt_or_zero(self.spectrum.variances))[..., None]
        matrix = get_namespace(matrix).matrix_transpose(matrix)
        return matrix @ components if self.whiten == "zca" else matrix

    def compute_decoder(self) -> Array:
        """Return a `(..., k, d)` matrix, or `(..., d, d)` for ZCA."""
        components = matrix = self.spectrum.components
        if (inverse_multiplier := self.standardization.inverse_multiplier) is not None:
            matrix = matrix * inverse_multiplier[..., None, :]
        if self.whiten:
            matrix = matrix * sqrt_or_zero(self.spectrum.variances)[..., None]
        if self.whiten == "zca":
            return get_namespace(matrix).matrix_transpose(components) @ matrix
        return matrix

    def compute_affine(self) -> tuple[Array, Array]:
        """Return one problem's weight and bias, for which scores = x @ weight.T + bias."""
        encoder, standardization = self.compute_encoder(), self.standardization
        return encoder.T, -(standardization.shift @ encoder) - standardization.remainder @ encoder

    def truncate(self, target: Target) -> "ModelState":
        return replace(self, spectrum=self.spectrum.truncate(target, self.tolerances))

    def subtract_offset(self, offset: np.ndarray) -> "ModelState":
        """Return the state that maps `rows - offset` as this one maps `rows`."""
        standardization = self.standardization.subtract_offset(offset)
        imputation_model = self.imputation_model and self.imputation_model.subtract_offset(offset)
        return replace(self, standardization=standardization, imputation_model=imputation_model)

    def list_arrays(self) -> list[Array]:
        """Return the fields that have a stack's leading axis. Some may be floats or None."""
        standardization, spectrum = self.standardization, self.spectrum
        return [
            standardization.shift,
            standardization.remainder,
            standardization.variance,
            standardization.feature_weights,
            spectrum.components,
            spectrum.variances,
            spectrum.total_variance,
            spectrum.discarded_variance,
            spectrum.counts,
            self.divisor,
        ]

    def replace_arrays(self, arrays: Iterable[Array]) -> "ModelState":
        """Return the state whose `list_arrays` gives `arrays`."""
        shift, remainder, variance, feature_weights, *spectrum_arrays, divisor = arrays
        is_scaled = self.standardization.is_scaled
        standardization = Standardization(shift, remainder, variance, is_scaled, feature_weights)
        spectrum = Spectrum(*spectrum_arrays)
        return replace(self, standardization=standardization, spectrum=spectrum, divisor=divisor)

    def map_arrays(self, function: Callable[[Array], Array]) -> "ModelState":
        return self.replace_arrays(
            value if isinstance(value, float | int | None) else function(value)
            for value in self.list_arrays()
        )

    def to_device(self, template: Array) -> "ModelState":
        """Return the state with every array in `template`'s library and on its device."""
        return self.map_arrays(
            lambda array: convert_like(array, template, get_dtype_name(array.dtype))
        )

    def to_numpy(self) -> "ModelState":
        """Return the state with NumPy arrays and floats, and so with no gradients."""
        if not self.has_components_on_gpu:
            return self.map_arrays(lambda array: to_numpy(array) if array.ndim else to_float(array))
        components = self.spectrum.components
        components = get_backend(components).runtime.copy_constant(components)
        return replace(self, spectrum=replace(self.spectrum, components=components))

    def colocate_arrays(self, template: Array) -> "ModelState":
        """Return the state with all arrays on one device: `template`'s, if it is resident there."""
        if not self.has_components_on_gpu:
            return self
        is_local = get_library_and_device(template) == get_library_and_device(
            self.spectrum.components
        )
        if is_local and not get_backend(template).runtime.is_traced(template):
            return self.to_device(template)
        return self.to_numpy()


class FitResult(NamedTuple):
    state: ModelState
    scores: Array | None = None  # of the fitted rows, if the fit computed them


def build_state_from_attributes(
    components: Array, variances: Array, mean: Array, scale: Array, noise: float, n_samples: int
) -> ModelState:
    """Return the state that an estimator's attributes describe.

    `noise` is the mean variance of the min(n_samples, d) - k discarded directions. With no
    components, one arbitrary component has that variance. `variances` and `scale` may be None.
    """
    working_dtype, d = get_working_dtype(components), components.shape[1]
    if components.shape[0] == 0:
        components, variances = np.eye(1, d), np.full(1, noise)
    k = components.shape[0]
    components, mean = _copy_to_host(components), _copy_to_host(mean)
    variances = np.ones(k) if variances is None else _copy_to_host(variances)[:k]
    discarded = noise * max(min(n_samples, d) - k, 0)
    if scale is None:  # each feature has the variance that probabilistic PCA gives it
        isotropic = discarded / max(d - k, 1)
        feature_variances = np.abs((variances - isotropic) @ components**2 + isotropic)
    else:
        feature_variances = _copy_to_host(scale) ** 2
    return ModelState(
        Standardization(mean, np.zeros_like(mean), feature_variances, is_scaled=scale is not None),
        Spectrum(components, variances, float(variances.sum()) + discarded, discarded),
        n_samples,
        divisor=n_samples - 1.0,
        whiten=False,
        solver="given",
        working_dtype=working_dtype,
        is_highest_precision=False,
        is_streamed=False,
        names=None,
    )


def _copy_to_host(array: Array) -> np.ndarray:
    return to_numpy(array).astype(np.float64)


def replace_noise_variance(state: ModelState, noise: float) -> ModelState:
    """Give each discarded direction the variance `noise`. Returns `state` if that is so."""
    k, d = state.spectrum.components.shape
    discarded = noise * (d - k)
    if math.isclose(discarded, state.spectrum.discarded_variance, rel_tol=NOISE_VARIANCE_RTOL):
        return state
    return replace(state, spectrum=replace(state.spectrum, discarded_variance=discarded))


def reconstruct_moments(state: ModelState, counts: SampleCounts) -> MomentStatistics:
    """Return the moments of the fitted rows, from a `state` that discarded no variance."""
    standardization, spectrum = state.standardization, state.spectrum
    variance = standardization.variance
    column_scale = np.sqrt(variance) if standardization.is_scaled else variance > 0
    loadings = spectrum.components * np.sqrt(spectrum.variances)[:, None] * column_scale
    covariance = loadings.T @ loadings * (counts.divisor / counts.weight_sum)
    tolerance = compute_rounding_tolerance(standardization.mean, np.finfo(state.working_dtype).eps)
    return MomentStatistics(
        counts,
        standardization.shift,
        standardization.remainder,
        variance=covariance.diagonal().copy(),
        variation=np.where(variance > 0, variance, -tolerance),
        covariance=covariance,
        rounding=NO_ROUNDING_ERROR,
    )
