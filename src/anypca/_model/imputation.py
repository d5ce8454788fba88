"""A model's transforms of rows that have missing values, which are NaN."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from anypca._backends.arrays import (
    Array,
    FloatDtype,
    astype,
    convert_like,
    get_namespace,
    get_working_dtype,
)
from anypca._inputs.source import BlockMap, RowMap
from anypca._inputs.validation import MAX_EXACT_INTEGER
from anypca._model.ppca import build_factor_model
from anypca._model.reconstruction import LogLikelihoodMap, ReconstructionErrorMap, ResidualMap
from anypca._model.state import ModelState
from anypca._model.transforms import InverseProjectionMap, ModelMap
from anypca._stats.factor_model import FactorImputer, FactorModel, PrecisionImputer

# A column is expected to stay within this many standard deviations of its mean.
MAX_IMPUTED_DEVIATIONS = 10
# With more factors than this fraction of the columns, a row usually has fewer missing entries than
# there are factors.
MAX_FACTOR_FRACTION = 0.25


class ImputeTransform(ModelMap):
    """Replaces each missing entry with its conditional mean. Any model has this transform."""

    name, output_labels, is_imputation = "impute", (), True

    def __init__(self, state: ModelState) -> None:
        super().__init__(replace(state, imputation_model=_get_factor_model(state)))
        mean, variance = state.standardization.mean, state.standardization.variance
        bounds = np.abs(mean) + MAX_IMPUTED_DEVIATIONS * np.sqrt(variance)
        self.preserves_integers = bool((bounds >= MAX_EXACT_INTEGER).any())

    @staticmethod
    def build_block_map(state: ModelState, template: Array, dtype: FloatDtype) -> BlockMap:
        xp, factors = get_namespace(template), _get_factor_model(state)
        # A column with no loadings is independent of the others, so it is left out of the systems.
        # One column always stays, so that no system is empty.
        is_included = np.count_nonzero(factors.loadings, axis=0) > 0
        is_included[np.argmax(factors.is_observed)] = True
        scaler, loadings = factors.whiten(np.flatnonzero(is_included), template)
        imputer: FactorImputer | PrecisionImputer
        if loadings.shape[0] <= MAX_FACTOR_FRACTION * loadings.shape[1]:
            imputer = FactorImputer(loadings)
        else:
            values, vectors = xp.linalg.eigh(loadings.T @ loadings)
            imputer = PrecisionImputer((vectors / (1 + xp.abs(values))) @ vectors.T)
        shift = convert_like(np.where(factors.is_observed, factors.shift, np.nan), template)
        remainder = convert_like(factors.remainder, template)

        def impute_block(block: Array) -> Array:
            deviations = scaler.restore_units(imputer.impute_rows(*scaler.standardize(block)))
            means = xp.astype(deviations + remainder + shift, block.dtype)
            return xp.where(xp.isnan(block), means, block)

        return impute_block

    def create_block_map(self, X: Array, dtype: Any, template: Array) -> BlockMap:
        xp = get_namespace(template)
        is_observed = convert_like(_get_factor_model(self.state).is_observed, template, "bool")

        def map_block(block: Array) -> Array:
            block = astype(block, get_working_dtype(block))
            if xp.all(xp.isfinite(block)) or not xp.any(_find_missing_entries(block) & is_observed):
                return xp.astype(block, block.dtype, copy=True)
            return self.get_block_map(template, "float64")(block)

        return map_block


class MissingValueTransform(RowMap):
    """Extends `row_map` to incomplete rows. A row with no observed entry gives NaN."""

    def __init__(self, row_map: ModelMap) -> None:
        self._row_map, self._is_observed = row_map, _get_factor_model(row_map.state).is_observed
        self.input_spec, self.output_width = row_map.input_spec, row_map.output_width
        self.output_labels, self.is_differentiable = row_map.output_labels, False
        if isinstance(row_map, InverseProjectionMap) and not self._is_observed.all():
            self.nan_offsets = np.where(self._is_observed, 0.0, np.nan)

    def split_offset(self) -> tuple[Array, RowMap] | None:
        if (split := self._row_map.split_offset()) is None:
            return None
        offset, shifted_map = split
        return offset, MissingValueTransform(cast(ModelMap, shifted_map))

    def create_block_map(self, X: Array, dtype: Any, template: Array) -> BlockMap:
        row_map = self._row_map
        map_complete_block = row_map.create_block_map(X, dtype, template)
        if isinstance(row_map, InverseProjectionMap):
            return map_complete_block
        xp, is_observed = get_namespace(template), convert_like(self._is_observed, template, "bool")
        # A sum over the columns must exclude an unobserved one, even if the block has its values.
        excludes_columns = self.output_width is None and not self._is_observed.all()

        def map_incomplete_block(block: Array, missing: Array) -> Array:
            if isinstance(row_map, LogLikelihoodMap):
                return row_map.get_or_build_for_device(
                    _build_marginal_likelihood, template, "float64"
                )(block)
            if xp.any(missing & is_observed):
                impute = row_map.get_or_build_for_device(
                    ImputeTransform.build_block_map, template, "float64"
                )
                block = impute(block)
            block = xp.where(is_observed, block, 0.0)
            if isinstance(row_map, ReconstructionErrorMap):
                residual = row_map.get_or_build_for_device(
                    ResidualMap.build_block_map, template, "float64"
                )
                squares = xp.where(~missing & is_observed, residual(block) ** 2, 0.0)
                return xp.sum(squares, axis=1, keepdims=True)
            result = map_complete_block(block)
            return xp.where(missing, xp.nan, result) if isinstance(row_map, ResidualMap) else result

        def map_block(block: Array) -> Array:
            block = astype(block, get_working_dtype(block))
            if xp.all(xp.isfinite(block)) and not (excludes_columns and block.shape[0]):
                return map_complete_block(block)
            missing = _find_missing_entries(block)
            has_entries = xp.any(~missing & is_observed, axis=1, keepdims=True)
            return xp.where(has_entries, map_incomplete_block(block, missing), xp.nan)

        return map_block


def _get_factor_model(state: ModelState) -> FactorModel:
    return state.imputation_model or build_factor_model(state)


def _find_missing_entries(block: Array) -> Array:
    """Return the mask of NaN. Raises ValueError if an entry is infinite."""
    xp = get_namespace(block)
    if xp.any(xp.isinf(block)):
        raise ValueError("X has infinity. If those entries are missing, replace them with NaN.")
    return xp.isnan(block)


def _build_marginal_likelihood(state: ModelState, template: Array, dtype: FloatDtype) -> BlockMap:
    """Return the map from a block to the log-likelihood of each row's observed entries."""
    is_observed = _get_factor_model(state).is_observed
    factors = build_factor_model(state, is_observed, for_new_rows=False)
    scaler, loadings = factors.whiten(np.flatnonzero(is_observed), template)
    compute_log_density = FactorImputer(loadings).compute_log_density
    return lambda block: compute_log_density(*scaler.standardize(block), scaler.scale)[:, None]
