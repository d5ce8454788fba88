"""The running statistics of a stream of batches."""

import math
import threading
from collections.abc import Iterable
from typing import Any

from anypca._backends import (
    enter_compute_context,
    has_eigh_memory,
    require_eigh_memory,
    require_memory,
)
from anypca._backends.arrays import Array, ComputeDtype, FloatDtype, make_template
from anypca._backends.blocks import show_progress
from anypca._inputs import ArraySource, InputOptions, MomentSource, RowSource, to_matrix_source
from anypca._inputs.batches import BatchStream
from anypca._inputs.buffering import BatchBuffer, RetainedRows
from anypca._inputs.frames.names import Names, find_column_indices, to_label_keys
from anypca._options import Options, Precision
from anypca._stats.moments import NO_ROUNDING_ERROR, MomentStatistics
from anypca._streaming.rounding_budget import RoundingBudget

# From this column count, rows are retained until they outnumber the columns. Below it, a
# covariance takes less than 2 MB, and is decomposed in a few milliseconds.
MIN_RETAINED_COLUMNS = 512
NO_ROWS_MESSAGE = "The stream has no rows yet. PCA needs at least two rows of positive weight."
WIDE_STREAM_HINT = (
    "Write the batches to one file, such as a zarr array or a memory map, and fit that with "
    "n_components: it is then read a block at a time. Or use fewer columns."
)


class Accumulator:
    """The state of a stream. `statistics` excludes the small batches that are still buffered.

    A wide stream has no statistics at first. It retains its rows, which take less memory.
    """

    _retained: list[RetainedRows]

    def __init__(
        self, device: str | None = None, precision: Precision = "auto", axis: int | None = None
    ) -> None:
        self.device, self.precision, self.axis = device, precision, axis
        self.lock = threading.RLock()  # held while rows are added, joined or flushed
        self.statistics: MomentStatistics | None = None
        self.n_features: int | None = None
        self.names: Names | None = None
        self.result_template: Array = None  # of the first batch's library and device
        self.working_dtype: FloatDtype = "float64"  # the narrowest of any batch
        self.buffer = BatchBuffer(device)
        self.rounding_budget: RoundingBudget | None = None  # without one, products are float64
        self._clear_retained_rows()

    @property
    def row_count(self) -> int:
        return self._accumulated_row_count + self._retained_row_count

    @property
    def _accumulated_row_count(self) -> int:
        return (self.statistics.counts.n_samples if self.statistics else 0) + self.buffer.row_count

    def add_batch(self, batch: Any, weights: Any = None, first_row: int = 0) -> None:
        """Add a 2-D batch, or raise and change nothing. `first_row` numbers rows in errors."""
        source = to_matrix_source(batch, InputOptions("X", self.names, weights, first_row))
        self._check_feature_count(source.original_width or source.shape[1])
        n, d = source.shape
        if n == 0:
            return
        with source.enter_compute_context():
            work_template = source.with_device(self.device).work_template
            if isinstance(source, ArraySource) and self._should_retain(source.array, work_template):
                self.retain_rows(RetainedRows.from_batch(source))
            else:
                self._flush_retained_rows(d, work_template)
                self._add_blocks(self.buffer.coalesce(source))
            template = make_template(source.result_template, source.working_dtype)
        self.update_metadata(template, d, source.working_dtype, source.names)

    def merge(self, other: "Accumulator") -> None:
        """Add the rows of `other`, whose columns are matched by name if both have names."""
        if (d := other.n_features) is None:
            return
        self._check_feature_count(d)
        order = None
        if self.names and other.names and to_label_keys(self.names) != to_label_keys(other.names):
            order = find_column_indices(self.names, other.names, "other")
        rows = other.join_retained_rows()
        if rows and self._should_retain(rows.values, rows.template):
            self.retain_rows(rows.reorder_features(order) if order else rows)
        else:
            added = other.compute_statistics()
            added = added.reorder_features(order) if order else added
            self._flush_retained_rows(d, added.covariance)
            with enter_compute_context((self.statistics or added).covariance):
                self.statistics = MomentStatistics.merge_all([self.statistics, added])
        self.update_metadata(other.result_template, d, other.working_dtype, other.names)

    def copy_state_from(self, other: "Accumulator", default_template: Array) -> None:
        """Replace the rows by those of `other`. The statistics stay on their present device."""
        if other.n_features is None:
            return
        rows = other.join_retained_rows()
        statistics = None if rows else other.compute_statistics()
        self._clear_retained_rows()
        if statistics and self._accumulated_row_count:
            covariance = self.compute_statistics().covariance
            with enter_compute_context(covariance):
                statistics = statistics.to_device(covariance)
        if rows:
            self.retain_rows(rows)
        self.statistics, self.names = statistics, other.names
        self.update_metadata(default_template, other.n_features, other.working_dtype, other.names)

    def update_metadata(
        self, template: Array, n_features: int, working_dtype: FloatDtype, names: Names | None
    ) -> None:
        """Record the properties of added rows. The first `template` and `names` are kept."""
        self.n_features = n_features
        self.working_dtype = min(self.working_dtype, working_dtype)
        self.names = self.names or names
        if self.result_template is None:
            self.result_template = template

    def compute_statistics(self, *, full: bool = True) -> MomentStatistics:
        """Return the statistics of every row. Without `full`, they may lack the covariance."""
        if self._retained:
            source = self.to_source()
            if full:
                hint = "A fit does not need the scatter."
                require_eigh_memory(source.work_template, source.shape[1], "the scatter", hint)
            with show_progress(False), source.enter_compute_context():
                return source.compute_moments("float64", full=full)
        with self.lock, show_progress(False):
            self._add_blocks(self.buffer.drain())
        if self.statistics is None:
            raise ValueError(NO_ROWS_MESSAGE)
        return self.statistics

    def to_source(self) -> MomentSource:
        """Return the input of a fit: the retained rows if there are any, or the statistics."""
        with self.lock:
            dtype, template, names = self.working_dtype, self.result_template, self.names
            if not (rows := self.join_retained_rows()):
                return StatisticsSource(self.compute_statistics(), dtype, template, names)
            source = rows.to_source(self.device)
            source.working_dtype, source.result_template, source.names = dtype, template, names
            return source

    def retain_rows(self, rows: RetainedRows) -> None:
        self._retained.append(rows)
        self._retained_row_count += rows.row_count
        self.retained_bytes += RetainedRows.estimate_bytes(rows.values)

    def join_retained_rows(self) -> RetainedRows | None:
        """Return all the rows as one block, or None if the stream no longer retains them."""
        if len(self._retained) > 1:
            self._retained = [RetainedRows.concatenate(self._retained)]
        return self._retained[0] if self._retained else None

    def check_remaining_memory(self, added_bytes: int) -> None:
        """Raise MemoryError if neither `added_bytes` more of rows nor a covariance would fit."""
        if self._retained:
            rows = self._retained[-1]
            if not has_eigh_memory(rows.template, d := rows.values.shape[1]):
                self._require_row_memory(added_bytes, d, rows.template)

    def _should_retain(self, values: Array, template: Array) -> bool:
        """Return whether to retain these rows, and not multiply them on the template's device."""
        n, d = values.shape
        if d < MIN_RETAINED_COLUMNS or self._accumulated_row_count:
            return False
        if has_eigh_memory(template, d):
            return bool(self._retained_row_count + n < d)
        self._require_row_memory(RetainedRows.estimate_bytes(values), d, template)
        return True

    def _require_row_memory(self, added_bytes: int, d: int, template: Array) -> None:
        purpose = f"This stream is too wide for a {d:,} x {d:,} covariance, and its rows"
        # Joining the rows for a fit copies them once more.
        require_memory(template, self.retained_bytes + 2 * added_bytes, purpose, WIDE_STREAM_HINT)

    def _flush_retained_rows(self, d: int, template: Array) -> None:
        """Switch from retaining rows to accumulating a d x d covariance, if it has not already."""
        if not self._accumulated_row_count:
            require_eigh_memory(template, d, "a stream", WIDE_STREAM_HINT)
        if rows := self.join_retained_rows():
            source = rows.to_source()
            with source.enter_compute_context():
                self._add_blocks(self.buffer.coalesce(source))
            self._clear_retained_rows()

    def _clear_retained_rows(self) -> None:
        self._retained = []
        self._retained_row_count = 0
        self.retained_bytes = 0

    def _add_blocks(self, blocks: Iterable[RowSource]) -> None:
        for block in blocks:
            with block.enter_compute_context():
                if self.rounding_budget:
                    added = self.rounding_budget.compute_block_statistics(block, self.statistics)
                else:
                    added = block.compute_moments("float64")
                self.statistics = merge_on_latest_batch_device(self.statistics, added)

    def _check_feature_count(self, n_features: int) -> None:
        if self.n_features not in (None, n_features):
            raise ValueError(
                f"The batch has {n_features} features, but those before had {self.n_features}. "
                "Give every batch the same columns, in the same order."
            )


def merge_on_latest_batch_device(
    previous: MomentStatistics | None, added: MomentStatistics
) -> MomentStatistics:
    """Return the merged statistics, on the device of `added` unless it has no weight."""
    if previous is None:
        return added
    first, second = (added, previous) if added.counts.weight_sum else (previous, added)
    with enter_compute_context(first.covariance):
        return first.merge(second)


class StatisticsSource(MomentSource):
    """A source that has only the moments of its rows."""

    def __init__(
        self,
        statistics: MomentStatistics,
        working_dtype: FloatDtype,
        result_template: Array,
        names: Names | None = None,
    ) -> None:
        self._statistics = statistics
        self.shape = statistics.counts.n_samples, len(statistics.shift)
        self.working_dtype, self.result_template, self.names = working_dtype, result_template, names
        # Float64 products of float32 rows lose nothing, so those keep an array's tolerances.
        self.is_streamed = working_dtype == "float64" or statistics.is_reduced_precision

    @property
    def work_template(self) -> Array:
        return self._statistics.covariance

    def compute_moments(
        self, compute_dtype: ComputeDtype, *, full: bool = True, scale: bool = True
    ) -> MomentStatistics:
        return self._statistics


def accumulate_batches(batches: BatchStream, options: Options, device: str | None) -> MomentSource:
    """Read `batches` once. The returned source is accurate only for a fit with these `options`."""
    accumulator = Accumulator(device)
    accumulator.buffer.is_transient = True
    k = options.target.n_components
    if k and not options.rescales_columns and options.precision == "auto":
        accumulator.rounding_budget = RoundingBudget(k)
    min_batch_bytes = math.inf
    for index, parts in enumerate(batches.iter_batches()):
        previous_bytes = accumulator.retained_bytes
        try:
            with show_progress(False):
                for rows, weights in parts:
                    accumulator.add_batch(rows, weights, first_row=accumulator.row_count)
        except (ValueError, TypeError) as error:
            error_type = TypeError if isinstance(error, TypeError) else ValueError
            raise error_type(f"In batch {index}: {error}") from error
        # These checks come after each batch, so that a long stream fails early.
        options.validate_shape(math.inf, accumulator.n_features or math.inf)
        min_batch_bytes = min(min_batch_bytes, accumulator.retained_bytes - previous_bytes)
        if batches.batch_count:
            remaining_count = max(batches.batch_count - index - 2, 0)  # the last may be short
            accumulator.check_remaining_memory(int(min_batch_bytes) * remaining_count)
    if not accumulator.join_retained_rows():
        # The budget has shown that any rounding is too small to need wider tolerances.
        statistics = accumulator.compute_statistics()
        accumulator.statistics = statistics._replace(rounding=NO_ROUNDING_ERROR)
    return accumulator.to_source()
