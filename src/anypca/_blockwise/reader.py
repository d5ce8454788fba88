"""A matrix and its sample weights, prepared for passes over blocks of its rows."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from anypca._backends import get_backend, get_compute_view, get_float64_capable_view
from anypca._backends.arrays import (
    Array,
    LazyBlocks,
    astype,
    cached_property,
    convert_like,
    get_namespace,
    get_work_template,
    get_working_dtype,
    has_wide_integers,
    iter_slices,
    to_numpy,
)
from anypca._backends.base import BlockSchedule
from anypca._backends.blocks import run_blocks, schedule_thin_product
from anypca._backends.cpu.threads import select_thread_safe_backend
from anypca._backends.csr import SparseBlocks
from anypca._backends.cuda.transfer import DeviceTransfer, wrap_in_device_blocks
from anypca._blockwise.integers import choose_integer_offset, subtract_integer_offset
from anypca._stats.moments import SampleCounts, compute_weight_statistics, create_weights_error

# A sample of this many rows estimates a column's mean to about 1/16 of its standard deviation.
MAX_SAMPLE_ROWS = 256
MAX_SAMPLE_VALUES = 1 << 18
MIN_SAMPLE_STRIDE = 16
# A chunked file is sampled in this many contiguous slices, because each one decodes a whole chunk.
CHUNKED_SAMPLE_SLICES = 4
MACHINE_EPSILON = {"float32": 2.0**-23, "float64": 2.0**-52}
# It names the entry points that accept `missing`, which streams, sparse input and layers do not.
MISSING_VALUE_HINT = (
    "Fill in such entries, or drop their rows. To estimate them, pass all the rows as one dense "
    'array or frame to anypca.fit or anypca.sklearn.PCA, with missing="estimate".'
)


class MissingValueError(ValueError):
    """X has NaN or null entries."""


def validate_weights(
    weights: Array | None, row_count: int, template: Array
) -> tuple[SampleCounts, Array | None]:
    """Return the sample counts, and `weights` in float64 on the device of `template`."""
    if weights is None:
        return SampleCounts(row_count, row_count, float(row_count), 1.0), None
    if tuple(weights.shape) != (row_count,):
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, but X has {row_count} rows. "
            f"Pass one weight per row, with shape ({row_count},)."
        )
    xp = get_namespace(template)
    weights = convert_like(get_compute_view(weights)[...], template)
    sums = xp.stack([astype(xp.all(weights >= 0), "float64"), *compute_weight_statistics(weights)])
    is_nonnegative, nonzero_count, weight_sum, *other_sums = to_numpy(sums).tolist()
    if is_nonnegative and weight_sum < math.inf:
        return SampleCounts.from_sums(weights, nonzero_count, weight_sum, *other_sums), weights
    raise create_weights_error(to_numpy(weights))


class BlockReader:
    """Indexing `data` gives blocks of X minus `offset`, on the device of `template`.

    `offset` is None unless X has integers that float64 would round. If it is passed, X is already
    shifted by it. `epsilon` is the relative spacing of each column's values. `names`, `first_row`
    (NaN if unknown) and `first_column` locate an entry in error messages.
    """

    def __init__(
        self,
        X: Array,
        weights: Array | None = None,
        *,
        names: Sequence[Hashable] | None = None,
        transfer: DeviceTransfer | None = None,
        first_row: float = 0,
        first_column: int = 0,
        offset: np.ndarray | None = None,
        epsilon: Any = None,
    ) -> None:
        self.n, self.d = X.shape
        self.working_dtype = get_working_dtype(X)
        self._names = names
        self._first_row = first_row
        self._first_column = first_column
        if epsilon is None:
            epsilon = getattr(X, "epsilons", MACHINE_EPSILON[self.working_dtype])
        self.epsilon = epsilon

        data = get_float64_capable_view(X)
        self.template = transfer.work_template if transfer else get_work_template(data)
        self.xp = get_namespace(self.template)
        self.backend = get_backend(self.template)
        if isinstance(data, LazyBlocks):
            self.backend = select_thread_safe_backend(self.backend, data)
        self.counts, self.weights = validate_weights(weights, self.n, self.template)

        if offset is None and self.n and has_wide_integers(X):
            offset = choose_integer_offset(self._find_one_value_per_column(data))
            data = data if offset is None else subtract_integer_offset(X, offset)
        self.offset = offset
        self.data: Array = wrap_in_device_blocks(transfer, data) if transfer else data

    @classmethod
    def from_unvalidated_weights(cls, X: Array, weights: Array) -> Self:
        """Return a reader that neither validates nor normalizes `weights`, to avoid a GPU wait.

        Its `counts` do not describe the weights.
        """
        reader = cls(X)
        reader.weights = convert_like(get_compute_view(weights), reader.template)
        reader.counts = reader.counts._replace(n_nonzero=0)
        return reader

    @cached_property
    def sqrt_weights(self) -> Array | None:
        """The square roots of the weights, normalized to a mean square of 1."""
        if self.weights is None:
            return None
        return self.xp.sqrt(self.weights / (self.counts.weight_sum or 1.0) * self.n)

    def get_sqrt_weight_column(self, rows: slice, dtype: str) -> Array:
        """Return `sqrt_weights[rows]` as a column in `dtype`, or ones if there are no weights."""
        if self.sqrt_weights is None:
            return convert_like(np.ones((len(range(self.n)[rows]), 1)), self.template, dtype)
        return astype(self.sqrt_weights[rows, None], dtype)

    def apply_weights(self, block: Array, sqrt_weights: Array) -> Array:
        """Return `block * sqrt_weights`, overwriting `block`. A row of weight 0 loses any NaN."""
        block *= sqrt_weights
        if self.counts.n_nonzero < self.n:
            return self.xp.where(sqrt_weights > 0, block, 0.0)
        return block

    def map_blocks(
        self, function: Callable[[slice], Array], schedule: BlockSchedule
    ) -> list[Array]:
        """Return `function(rows)` for each block of `schedule`, in order, computed in parallel."""
        by_worker = run_blocks(self.backend, lambda slices: [*map(function, slices)], schedule)
        return [result for results in by_worker for result in results]

    def estimate_center(self, row_count: int) -> Array:
        """Return the unweighted means of about `row_count` rows. A constant column's is exact."""
        rows = self.select_sample_slices(min(row_count, self.n))[0]
        sample = astype(self.data[rows, :], "float64")
        # The mean of 2**k integers is exact, so subtracting it keeps integer data exact.
        size = 1 << (sample.shape[0].bit_length() - 1)
        first = sample[0, :]
        return first + self.xp.sum(sample[:size, :] - first, axis=0) / size

    def read_sample(self, min_rows: int) -> tuple[Array, Array | None]:
        """Return evenly spaced rows and their weights, if any. The first weight is positive."""
        row_count = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES // self.d, self.n // MIN_SAMPLE_STRIDE)
        slices = self.select_sample_slices(min(max(row_count, min_rows), self.n))
        if self.weights is None and len(slices) == 1:
            return self.data[slices[0], :], None
        slices.insert(0, self._select_max_weight_row())
        # Adding zero copies each part: a lazy block is valid only until the next one is read.
        sample = self.xp.concat([astype(self.data[rows, :], "float64") + 0.0 for rows in slices])
        if self.sqrt_weights is None:
            return sample, None
        return sample, self.xp.concat([self.sqrt_weights[rows] for rows in slices]) ** 2

    def select_sample_slices(self, row_count: int) -> list[slice]:
        """Return slices that select about `row_count` rows, distributed over the whole matrix."""
        if getattr(self.data, "is_chunked", False):
            length = max(row_count // CHUNKED_SAMPLE_SLICES, 1)
            parts = 2 * CHUNKED_SAMPLE_SLICES
            starts = [(self.n - length) * part // parts for part in range(1, parts, 2)]
            return [slice(start, start + length, 1) for start in starts]
        stride = self.n // row_count
        while math.gcd(stride, 2 * 3 * 5 * 7) > 1:  # avoids aliasing with periodic rows
            stride += 1
        return [slice(None, None, stride)]

    def require_finite(self, *, allow_missing: bool = False) -> None:
        """Raise for the first infinity, or NaN unless `allow_missing`, in a row with weight."""
        xp, data = self.xp, self.data
        for rows in self._iter_row_slices():
            if isinstance(data, SparseBlocks) and xp.all(xp.isfinite(data.slice_rows(rows).values)):
                continue
            block = astype(data[rows, :], self.working_dtype)
            is_invalid = xp.isinf(block) if allow_missing else ~xp.isfinite(block)
            if self.sqrt_weights is not None:
                is_invalid = is_invalid & (self.sqrt_weights[rows, None] > 0)
            if xp.any(is_invalid):
                row, column = divmod(int(xp.argmax(astype(is_invalid, "int8"))), self.d)
                raise self._create_entry_error(float(block[row, column]), rows.start + row, column)

    def compute_nonempty_row_weights(self) -> np.ndarray:
        """Return the weights on the host, with 0 for each row whose entries are all NaN."""
        xp = self.xp
        is_empty = [
            xp.all(xp.isnan(self.data[rows, :]), axis=1) for rows in self._iter_row_slices()
        ]
        weights = 1.0 if self.weights is None else to_numpy(self.weights)
        return np.where(to_numpy(xp.concat(is_empty)), 0.0, weights)

    def _iter_row_slices(self) -> Iterator[slice]:
        schedule = schedule_thin_product(self.backend, self.n, self.d, 1, self.working_dtype)
        return iter_slices(0, self.n, schedule.block_rows)

    def _select_max_weight_row(self) -> slice:
        index = 0 if self.weights is None else int(self.xp.argmax(self.weights))
        return slice(index, index + 1)

    def _find_one_value_per_column(self, data: Array) -> np.ndarray:
        """Return one value of each column from rows of positive weight, or NaN if it has none."""
        values = to_numpy(data[self._select_max_weight_row(), :][0, :]).astype(np.float64)
        columns = getattr(data, "integer_columns", None) or slice(None)
        start, block_rows = 0, 1
        while start < self.n and np.isnan(values[columns]).any():
            block_rows = min(8 * block_rows, max(MAX_SAMPLE_VALUES // self.d, 1))
            rows = slice(start, min(start + block_rows, self.n))
            block = data[rows, :]
            if self.weights is not None:
                block = block[to_numpy(self.weights[rows]) > 0]
            values = np.where(np.isnan(values), np.fmax.reduce(block, initial=np.nan), values)
            start = rows.stop
        return values

    def _create_entry_error(self, value: float, row: int, column: int) -> ValueError:
        row_label = f"{row} of a chunk" if math.isnan(self._first_row) else row + self._first_row
        column_label = repr(self._names[column]) if self._names else column + self._first_column
        location = f"at row {row_label}, column {column_label}"
        if math.isnan(value):
            description = "NaN" if self._names is None else "a missing value"
            return MissingValueError(f"X has {description} {location}. {MISSING_VALUE_HINT}")
        return ValueError(
            f"X has infinity ({value}) {location}. PCA needs finite values: fill in such "
            "entries, or drop their rows."
        )
