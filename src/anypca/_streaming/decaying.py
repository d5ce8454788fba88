"""Exponentially weighted statistics, to which adding rows never waits for a GPU."""

import numpy as np

from anypca._backends import enter_compute_context, get_backend
from anypca._backends.arrays import (
    Array,
    astype,
    convert_like,
    get_namespace,
    get_working_dtype,
    to_numpy,
)
from anypca._blockwise.buffers import MAX_BUFFERED_MAGNITUDE, DenseBuffer, compute_max_magnitude
from anypca._blockwise.moments import sum_shifted_products
from anypca._blockwise.reader import BlockReader
from anypca._inputs import InputOptions, to_source
from anypca._stats.moments import (
    MomentStatistics,
    SampleCounts,
    compute_rounding_tolerance,
    get_diagonal,
)
from anypca._streaming.accumulator import merge_on_latest_batch_device


class DecayingAccumulator:
    """Each batch multiplies the weight of all earlier rows by `decay`.

    Whether a batch is finite stays on its device, as a weight of 1 or 0. Only `flush_rows` waits
    for the device, and it updates `statistics` and `skipped_batch_count`.
    """

    def __init__(
        self, decay: float, statistics: MomentStatistics | None = None, skipped_batch_count: int = 0
    ) -> None:
        self.decay = decay
        self.statistics = statistics
        self.skipped_batch_count = skipped_batch_count
        self._pending: _PendingRows | None = None

    def add_batch(self, batch: Array, *, scale: bool) -> None:
        """Add a 2-D array of at least one row. Call it in the batch's compute context.

        With `scale`, it tracks each column's range, which decides whether the column is constant.
        """
        reader = BlockReader(astype(batch, get_working_dtype(batch)))
        if self._pending and self._pending.buffer_key != DenseBuffer.get_compatibility_key(reader):
            self.flush_rows()
            self._pending = None
        self._pending = self._pending or _PendingRows(reader, self.statistics)
        self._pending.add_batch(reader, self.decay, scale)

    def flush_rows(self) -> MomentStatistics | None:
        """Merge the pending rows into `statistics`, and return those. None means no weight."""
        pending, previous = self._pending, self.statistics
        if not pending or pending.is_empty:
            return previous
        buffer = pending.buffer
        with enter_compute_context(buffer.template):
            decay, skipped_count, row_count = to_numpy(pending.counters).tolist()
            row_count += previous.counts.n_samples if previous else 0
            summed, has_overflowed = pending.compute_summed_statistics()
            total = MomentStatistics.merge_all([previous and previous.decay_weights(decay), summed])
            if buffer.row_count:
                block = to_source(buffer.get_rows(), InputOptions(weights=buffer.get_weights()))
                total = merge_on_latest_batch_device(total, block.compute_moments("float64"))
            self.statistics = None
            if total and total.counts.weight_sum:
                self.statistics = total.replace_sample_count(int(row_count))
            self.skipped_batch_count += int(skipped_count) + has_overflowed
            pending.clear(self.statistics)
        return self.statistics


class _PendingRows:
    """The rows since the last flush: the latest in a buffer, and the others as running sums."""

    def __init__(self, first: BlockReader, statistics: MomentStatistics | None) -> None:
        self.buffer_key, self.buffer = DenseBuffer.get_compatibility_key(first), DenseBuffer(first)
        # Full size: a smaller buffer fills more often, which made CPU steps up to 40% slower.
        self._capacity = DenseBuffer.compute_capacity(first, first.template, fraction=1.0)
        self.clear(statistics)

    def clear(self, statistics: MomentStatistics | None) -> None:
        """Discard the rows. Later sums are taken about the mean of `statistics`."""
        template = self.buffer.template
        self.is_empty = True
        self.buffer.clear()
        # The flushed statistics' decay factor, the skipped batch count and the row count.
        self.counters = convert_like(np.array([1.0, 0, 0]), template)
        self._sums: list[Array] = []  # of w^2, w, w y and w y y^T, where y is a row minus the shift
        self._sums_decay = convert_like(np.ones(1), template)  # not yet applied to `_sums`
        self._extremes: Array = None  # (2, d): each column's maximum and negated minimum
        self._shift: Array = None
        if statistics:
            self._shift = convert_like(statistics.shift + statistics.remainder, template)

    def add_batch(self, reader: BlockReader, decay: float, scale: bool) -> None:
        xp, n, buffer = reader.xp, reader.n, self.buffer
        if buffer.row_count and buffer.row_count + n > self._capacity:
            self._add_to_sums(buffer.get_rows(), buffer.get_weights())
            buffer.clear()

        batch = reader.data[0:n, :]
        if scale:
            extremes = astype(xp.stack([xp.max(batch, axis=0), -xp.min(batch, axis=0)]), "float64")
            is_finite = xp.max(extremes) < MAX_BUFFERED_MAGNITUDE
            extremes = xp.where(is_finite, extremes, -np.inf)
            previous = extremes if self._extremes is None else self._extremes
            self._extremes = xp.maximum(previous, extremes)
        else:  # one reduction over the whole batch is faster than one per column
            is_finite = astype(compute_max_magnitude(batch), "float64") < MAX_BUFFERED_MAGNITUDE
        weight = astype(is_finite, "float64")
        factor = 1 - weight * (1 - decay)  # a skipped batch decays nothing
        skipped_count = self.counters[1] + (1 - weight)
        row_count = self.counters[2] + weight * n
        self.counters = xp.stack([self.counters[0] * factor, skipped_count, row_count])
        self._sums_decay = self._sums_decay * factor
        self.is_empty = False
        buffer.scale_weights(factor)
        if n > self._capacity:
            self._add_to_sums(batch, xp.broadcast_to(weight, (n,)))
        else:
            buffer.add_unchecked(reader, weight, self._capacity)

    def compute_summed_statistics(self) -> tuple[MomentStatistics | None, bool]:
        """Return the statistics of the running sums, and whether those overflowed."""
        if not self._sums:
            return None, False
        *vectors, products = self._compute_decayed_sums()
        if not get_namespace(products).isfinite(products.sum()):
            return None, True
        squared_weights, weights, sums, shift = map(to_numpy, (*vectors, self._shift))
        if not (weight_sum := weights.item()):
            return None, False
        mean = sums / weight_sum
        device_mean = convert_like(mean, products)
        covariance = products / weight_sum - device_mean[:, None] * device_mean
        variance = to_numpy(get_diagonal(covariance)).copy()
        if self._extremes is None:  # only the underflow check reads it, so an estimate suffices
            max_deviation = 2 * np.sqrt(np.abs(variance))
        else:
            maximum, negated_minimum = to_numpy(self._extremes)
            max_deviation = np.maximum(maximum - shift - mean, negated_minimum + shift + mean)
        variation = max_deviation - compute_rounding_tolerance(shift + mean, self.buffer.epsilon)
        counts = SampleCounts(0, 0, weight_sum, squared_weights.item() / weight_sum)
        bound = get_backend(products).get_rounding_bound("float64")
        return MomentStatistics(counts, shift, mean, variance, variation, covariance, bound), False

    def _add_to_sums(self, block: Array, weights: Array) -> None:
        xp, reader = get_namespace(block), BlockReader.from_unvalidated_weights(block, weights)
        if self._shift is None:
            self._shift = xp.where(weights[0] > 0, astype(block[0, :], "float64"), 0.0)
        moments = sum_shifted_products(reader, "float64", self._shift, full=True)
        sums = [xp.sum(weights * weights), xp.sum(weights), *moments]
        if self._sums:
            sums = [old + new for old, new in zip(self._compute_decayed_sums(), sums, strict=True)]
        self._sums = sums
        self._sums_decay = xp.ones_like(self._sums_decay)

    def _compute_decayed_sums(self) -> list[Array]:
        squared_weights, *linear_sums = self._sums
        factor = self._sums_decay
        return [squared_weights * factor**2, *(total * factor for total in linear_sums)]
