"""64-bit integers, such as nanosecond times: an offset is subtracted before they become float64."""

from typing import Any

import numpy as np

from anypca._backends import get_compute_view
from anypca._backends.arrays import (
    WIDE_INTEGER_DTYPES,
    Array,
    LazyBlocks,
    astype,
    convert_like,
    get_dtype_name,
    get_namespace,
    to_numpy,
)
from anypca._blockwise.views import BlockView, FrameBlocks, to_row_and_column_slices

# Float64 is exact up to 2**53, but near that a step of 1 would look like rounding error. A column
# whose typical value is below this is either exact, or has too large a variance for that to matter.
MIN_INTEGER_OFFSET = 2.0**48
# Without these last 11 bits, any 64-bit integer fits in the 53 bits of float64.
LOW_BITS_MASK = 2**11 - 1


def get_unrounded_64bit_integers(X: Array) -> Array | None:
    """Return X's unrounded values if they are all 64-bit integers, and otherwise None.

    Float blocks that have NaN for missing integers keep those in the attribute `integers`, with
    an arbitrary value for each missing entry.
    """
    if get_dtype_name(X.dtype) in WIDE_INTEGER_DTYPES:
        return X
    return getattr(X, "integers", None) if isinstance(X, LazyBlocks) else None


def choose_integer_offset(typical_values: Array) -> np.ndarray | None:
    """Return each column's typical value if it is large, and otherwise 0. None if none is large."""
    values = to_numpy(typical_values).astype(np.float64)
    is_large = np.isfinite(values) & (np.abs(values) >= MIN_INTEGER_OFFSET)
    return np.where(is_large, values, 0.0) if is_large.any() else None


def subtract_integer_offset(X: Array, offset: np.ndarray) -> Array:
    """Return X - offset in float64, as lazy blocks unless X is a single row."""
    if X.ndim != 1:
        return _ShiftedBlocks(X, offset)
    if isinstance(X, LazyBlocks):
        return _ShiftedBlocks(X, offset)[(slice(None),)]
    row = get_compute_view(X)
    return convert_like(subtract_without_rounding(row, convert_like(offset, row)), X)


def add_offset_to_split_mean(
    shift: np.ndarray, remainder: np.ndarray, offset: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (shift, remainder) of the mean offset + shift + remainder."""
    low_part = np.where(offset == 0, 0.0, shift)  # which adding the offset would round
    return offset + (shift - low_part), remainder + low_part


def subtract_without_rounding(values: Array, offset: Array) -> Array:
    """Return values - offset in float64, without first rounding 64-bit integers."""
    if get_dtype_name(values.dtype) not in WIDE_INTEGER_DTYPES:
        return astype(values, "float64") - offset
    low = values & LOW_BITS_MASK
    return (astype(values ^ low, "float64") - offset) + astype(low, "float64")


class _ShiftedBlocks(BlockView):
    def __init__(self, X: Array, offset: np.ndarray) -> None:
        super().__init__(X)
        self._offset = convert_like(offset, self.work_template)
        self.dtype = self._offset.dtype

    def __getitem__(self, index: Any) -> Array:
        X = self.array
        selects_columns = len(index) == self.ndim and isinstance(index[-1], slice)
        offset = self._offset[index[-1] if selects_columns else slice(None)]
        if isinstance(X, FrameBlocks):
            rows, columns = to_row_and_column_slices(index)
            block, selected = X[index] - offset, range(self.shape[1])[columns]
            for column in X.integer_columns:
                if column in selected and offset[j := selected.index(column)]:
                    exact = subtract_without_rounding(X.read_integers(rows, column), offset[j])
                    block[:, j] = np.where(np.isnan(block[:, j]), np.nan, exact)
            return block
        if (integers := getattr(X, "integers", None)) is None:
            return subtract_without_rounding(X[index], offset)
        return np.where(
            np.isnan(X[index]), np.nan, subtract_without_rounding(integers[index], offset)
        )


def round_to_integers(deviations: np.ndarray, offset: Any, dtype: np.dtype) -> np.ndarray:
    """Return the integers of `dtype` nearest to offset + deviations, clipped to its range."""
    limits = np.iinfo(dtype)
    high = np.clip(np.rint(offset + deviations), limits.min, np.nextafter(float(limits.max), 0))
    low = np.rint((offset - high) + deviations).clip(-LOW_BITS_MASK, LOW_BITS_MASK).astype(np.int64)
    base = high.astype(dtype)
    result = base + low.astype(dtype)  # which wraps around at the limits
    wrapped = np.where(low < 0, result > base, result < base)
    result[wrapped] = np.where(low[wrapped] < 0, dtype.type(limits.min), dtype.type(limits.max))
    return np.asarray(result)


def merge_observed_and_imputed(
    X: Array, deviations: Array, offset: np.ndarray, keep_integers: bool
) -> Array:
    """Return X with offset + deviations for its missing entries. It may overwrite `deviations`.

    With `keep_integers`, an array of 64-bit integers keeps its dtype, and an entry that has no
    estimate stays masked.
    """
    integers = get_unrounded_64bit_integers(X) if keep_integers else None
    if integers is None and not offset.any():
        return deviations
    full_index = tuple(slice(0, length) for length in X.shape)
    if integers is None:
        deviations += convert_like(offset, deviations, get_dtype_name(deviations.dtype))
        if get_dtype_name(X.dtype) in WIDE_INTEGER_DTYPES:
            return deviations
        values = X[full_index]
        return np.where(np.isnan(values), deviations, values)
    result = get_namespace(deviations).asarray(integers[full_index], copy=True)
    if integers is X:
        return result
    has_no_estimate = np.isnan(deviations)
    is_imputed = np.isnan(X[full_index]) & ~has_no_estimate
    offsets = np.broadcast_to(offset, X.shape)[is_imputed]
    result[is_imputed] = round_to_integers(deviations[is_imputed], offsets, result.dtype)
    return np.ma.MaskedArray(result, has_no_estimate) if has_no_estimate.any() else result
