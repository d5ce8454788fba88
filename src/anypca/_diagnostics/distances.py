"""Each row's distances from a model: T² within its components, and Q from their span.

A model has no variance by which to measure a change in a column that was constant in the fit. Such
a change adds a fixed penalty to Q.
"""

from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from anypca._backends import get_backend
from anypca._backends.arrays import (
    Array,
    FloatDtype,
    astype,
    convert_like,
    divide_or_zero,
    get_dtype_name,
    get_namespace,
    supports_float64,
)
from anypca._backends.blocks import show_progress
from anypca._blockwise.reader import MACHINE_EPSILON
from anypca._inputs import InputOptions, RowSource
from anypca._inputs.axis import transform_input
from anypca._inputs.frames.names import get_names_or_defaults
from anypca._inputs.source import BlockMap, ProductMap, RowMap
from anypca._missing.observed import ObservedColumnStats, compute_observed_stats
from anypca._model.imputation import ImputeTransform
from anypca._model.reconstruction import MIN_DISTANCE_RATIO, CenteringMap
from anypca._model.state import ModelState
from anypca._model.transforms import is_in_float32_range
from anypca._stats.moments import Standardization, compute_rounding_tolerance

EPSILONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, **MACHINE_EPSILON}

# Both statistics of each row, or each column's contribution to one of them.
Statistic: TypeAlias = Literal["both", "t2", "q"]


class InvariantColumns(NamedTuple):
    """The columns in which any change is an anomaly."""

    indices: np.ndarray
    offsets: np.ndarray  # each one's value minus the model's mean: zero unless `center=False`
    penalty: float  # what each change adds to Q


class DistanceMap(RowMap):
    """Computes T² and Q in standardized units, whatever the model's `whiten`.

    T² is undefined along a component with no variance, so distance along it counts toward Q.
    """

    uses_working_dtype = True  # squares would overflow 16 bits
    is_differentiable = False

    def __init__(
        self,
        state: ModelState,
        statistic: Statistic = "both",
        invariants: InvariantColumns | None = None,
    ) -> None:
        self.state = state
        self._statistic = statistic
        self._invariants = invariants
        spectrum, imputation_model = state.spectrum, state.imputation_model
        d = spectrum.components.shape[1]
        self.input_spec = d, "features"
        if statistic == "both":
            self.output_width, self.output_labels = 2, ("t2", "q")
        else:
            self.output_width, self.output_labels = d, get_names_or_defaults(state.names, d)
        self._standardization = _assign_constant_column_scales(state.standardization)
        self._components = spectrum.components[spectrum.variances > 0]
        self._inverse_std = spectrum.variances[spectrum.variances > 0] ** -0.5
        self._is_observed = imputation_model.is_observed if imputation_model else np.full(d, True)

    def transform(self, X: Any, name: str = "X") -> Any:
        """Return the distances in the container of `X`. Errors refer to it by `name`."""
        state, is_per_row = self.state, self._statistic == "both"
        allow_missing = state.imputation_model is not None
        options = InputOptions(
            name, state.names, allow_missing=allow_missing, has_per_feature_result=not is_per_row
        )
        return transform_input(X, self, options, axis=state.axis, keeps_result_axis_last=is_per_row)

    def create_block_map(self, X: Array, dtype: Any, template: Array) -> BlockMap:
        state, statistic, invariants = self.state, self._statistic, self._invariants
        xp, matmul = get_namespace(template), get_backend(template).ops.matmul
        compute_dtype = self._select_compute_dtype(dtype, template)
        standardize = self._create_standardization_map(template, compute_dtype)
        components = convert_like(self._components, template, compute_dtype)
        inverse_std = convert_like(self._inverse_std, template, compute_dtype)
        is_full_rank = components.shape[0] == components.shape[1]

        impute = None
        if state.imputation_model:
            impute = ImputeTransform(state).create_block_map(X, dtype, template)
            is_modeled = convert_like(self._is_observed, template, "bool")
        if invariants:
            compute_penalties = _create_penalty_map(state, invariants, X, template, compute_dtype)
        if invariants and statistic == "q":
            mask = np.isin(np.arange(self.input_spec[0]), invariants.indices)
            is_invariant = convert_like(mask, template, "bool")
            penalty_indices = convert_like(np.cumsum(mask).clip(1) - 1, template, "int64")

        def compute_distances(block: Array) -> Array:
            standardized = standardize(impute(block) if impute else block)
            scores = matmul(standardized, components.T)
            whitened = scores * inverse_std
            if statistic == "t2":  # rotating to the features' coordinates preserves the norm
                return matmul(whitened, components) ** 2
            if is_full_rank:
                residual = standardized * 0  # which propagates NaN
            else:
                residual = standardized - matmul(scores, components)
            if impute:  # scale the observed entries' residual up to the whole row
                is_observed = ~xp.isnan(astype(block, compute_dtype)) & is_modeled
                weights = astype(is_observed, compute_dtype)
                fraction = xp.sum(weights, axis=1, keepdims=True) / int(self._is_observed.sum())
                residual = residual * weights / xp.sqrt(fraction)
            if statistic == "both":
                q = xp.vecdot(residual, residual)
                q = q + xp.sum(compute_penalties(block), axis=1) if invariants else q
                return xp.stack([xp.vecdot(whitened, whitened), q], axis=1)
            if not invariants:
                return residual**2
            penalties = xp.take(compute_penalties(block), penalty_indices, axis=1)
            return residual**2 + xp.where(is_invariant, penalties, 0.0)

        return compute_distances

    def create_product_map(self, template: Array) -> ProductMap | None:
        """Compute Q as the squared norm of the row, minus that of its scores."""
        state, multiplier = self.state, self._standardization.multiplier
        if state.imputation_model or self._invariants or self._statistic != "both":
            return None
        shift, mean = state.standardization.split_large_mean()
        multiplier = np.ones_like(mean) if multiplier is None else multiplier
        weights = multiplier**2
        mean_squared_norm = (mean**2 + state.standardization.variance) @ weights
        if not state.spectrum.discarded_variance > MIN_DISTANCE_RATIO * mean_squared_norm:
            return None
        encoder = (self._components * multiplier).T
        matrix = convert_like(np.c_[encoder, -2 * weights * mean], template)
        bias = convert_like(np.r_[-mean @ encoder, weights @ mean**2], template)
        inverse_variances = convert_like(self._inverse_std**2, template)

        def combine_products(products: Array) -> Array:
            xp, linear = get_namespace(products), products[:, :-1] + bias
            scores = linear[:, :-1]
            t2 = xp.vecdot(scores**2, inverse_variances)
            q = products[:, -1] + linear[:, -1] - xp.vecdot(scores, scores)
            return xp.stack([t2, xp.where(q < 0, 0.0, q)], axis=1)

        shift = None if shift is None else convert_like(shift, template)
        return ProductMap(shift, matrix, convert_like(weights[:, None], template), combine_products)

    def split_offset(self) -> tuple[Array, RowMap] | None:
        if (split := CenteringMap(self.state).split_offset()) is None:
            return None
        offset, centering = split
        assert isinstance(centering, CenteringMap)
        return offset, DistanceMap(centering.state, self._statistic, self._invariants)

    def _select_compute_dtype(self, result_dtype: Any, template: Array) -> FloatDtype:
        use_float32 = (
            get_dtype_name(result_dtype) == "float32"
            and not self.state.is_highest_precision
            and is_in_float32_range(self._standardization)
        )
        return "float32" if use_float32 or not supports_float64(template) else "float64"

    def _create_standardization_map(self, template: Array, dtype: FloatDtype) -> BlockMap:
        xp, multiplier = get_namespace(template), self._standardization.multiplier
        center = CenteringMap.build_block_map(self.state, template, dtype)
        multiplier = None if multiplier is None else convert_like(multiplier, template, dtype)
        is_modeled = None
        if not self._is_observed.all():
            is_modeled = convert_like(self._is_observed, template, "bool")

        def standardize(block: Array) -> Array:
            standardized = center(block)
            if multiplier is not None:
                standardized *= multiplier
            return standardized if is_modeled is None else xp.where(is_modeled, standardized, 0.0)

        return standardize


def find_invariant_columns(
    state: ModelState, reference: RowSource, confidence: float, penalty: float
) -> InvariantColumns | None:
    """Return the columns that have one value in both the fitted and the reference rows."""
    columns = state.standardization
    is_centered = columns.mean.any()
    rounding = 0.0 if columns.is_scaled else _compute_change_tolerance(state, columns.mean, 0.0)
    is_invariant = columns.variance <= rounding**2
    if is_centered and not is_invariant.any():
        return None
    row_counts, mean, variance = _compute_column_moments(reference, bool(state.imputation_model))
    offsets = np.zeros_like(mean) if is_centered else mean
    if not is_centered:  # a constant column's variance about zero is its square, times n / (n - 1)
        n = state.sample_size.effective
        is_invariant = np.isclose(columns.variance * (1 - 1 / n), mean**2, rtol=1e-5, atol=0)
    values = columns.mean + offsets
    tolerance = _compute_change_tolerance(state, values, EPSILONS[reference.working_dtype])
    deviation = np.hypot(mean - values, variance**0.5)
    is_invariant &= (row_counts == 0) | (deviation <= tolerance + np.spacing(abs(mean)))
    if columns.feature_weights is not None:
        is_invariant &= columns.feature_weights > 0
    if state.imputation_model:
        is_invariant &= state.imputation_model.is_observed
    # In sparse data, a normal row often has the first nonzero entry of some column. The Good-Turing
    # estimate of that frequency counts the columns with exactly one nonzero entry.
    is_singleton = np.isclose(divide_or_zero(mean**2 * (row_counts - 1), variance), 1, rtol=1e-4)
    if is_singleton.sum() > max((1 - confidence) * reference.shape[0], 1):
        is_invariant &= values != 0
    indices = np.flatnonzero(is_invariant)
    return InvariantColumns(indices, offsets[indices], penalty) if len(indices) else None


def _assign_constant_column_scales(columns: Standardization) -> Standardization:
    """Give a scaled model's constant columns a scale, so that Q includes them.

    It is the largest standard deviation, or the column's own magnitude if that is larger. A smaller
    one would let a single reference row dominate the limit of Q.
    """
    if not columns.is_scaled:
        return columns
    variance = np.maximum(columns.variance.max() or 1.0, np.minimum(abs(columns.mean), 1e150) ** 2)
    return replace(columns, variance=np.where(columns.variance > 0, columns.variance, variance))


def _create_penalty_map(
    state: ModelState, invariants: InvariantColumns, X: Array, template: Array, dtype: FloatDtype
) -> BlockMap:
    """Return the map from a block to each invariant column's penalty, or zero if unchanged."""
    xp, indices = get_namespace(template), invariants.indices
    epsilons = getattr(X, "epsilons", EPSILONS.get(get_dtype_name(X.dtype), 0.0))
    epsilons = np.broadcast_to(epsilons, X.shape[-1])[indices]
    columns = state.standardization.map_arrays(lambda array: array[indices])
    columns = replace(columns, shift=columns.shift + invariants.offsets)
    shift, mean_low = (convert_like(part, template, dtype) for part in columns.split_mean(dtype))
    tolerance = _compute_change_tolerance(state, columns.mean, epsilons)
    tolerance = convert_like(tolerance, template, dtype)
    penalties = convert_like(np.full(len(indices), invariants.penalty), template, dtype)
    device_indices = convert_like(indices, template, "int64")

    def compute_penalties(block: Array) -> Array:
        deviation = astype(xp.take(block, device_indices, axis=1), dtype) - shift - mean_low
        return xp.where(xp.abs(deviation) > tolerance, penalties, 0.0)

    return compute_penalties


def _compute_change_tolerance(
    state: ModelState, values: np.ndarray, epsilon: np.ndarray | float
) -> np.ndarray:
    """Return how far rounding can move `values`, in the fit or in an input of this `epsilon`."""
    tolerance = compute_rounding_tolerance(values, EPSILONS[state.working_dtype])
    return np.asarray(np.maximum(tolerance, epsilon / 2 * abs(values)))


def _compute_column_moments(source: RowSource, allow_missing: bool) -> tuple[np.ndarray, ...]:
    """Return each column's count of observed entries, their mean and their biased variance."""
    with source.enter_compute_context(), show_progress(False):
        if allow_missing:
            stats = source.map_reduce_rows(compute_observed_stats, ObservedColumnStats.merge)
            return stats.entry_counts, stats.mean, stats.variance
        moments = source.compute_moments("float64", full=False)
    row_counts = np.full(source.shape[1], source.shape[0])
    return row_counts, moments.shift + moments.remainder, abs(moments.variance)
