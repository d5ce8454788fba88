"""The public accumulator: a count, a mean and a scatter matrix, which merge exactly."""

from typing import Any

from anypca._backends import enter_compute_context
from anypca._backends.arrays import Array, FloatDtype, convert_like, supports_float64
from anypca._backends.cuda.transfer import validate_device
from anypca._backends.global_state import with_interrupt_cleanup
from anypca._inputs.axis import flatten_to_rows, validate_axis
from anypca._inputs.frames.names import Names
from anypca._options import Precision, validate_choice
from anypca._serialization.schema import pickle_accumulator, unpickle_accumulator
from anypca._stats.moments import MomentStatistics
from anypca._streaming.accumulator import NO_ROWS_MESSAGE, Accumulator


class Moments:
    """The count, mean and scatter of all the rows seen so far. `fit` turns them into a model.

    Batches may come in any order and size, from any backend. It can be fitted at any point, and
    pickled to resume later. Threads may share it, one update at a time. While a wide stream has
    fewer rows than columns, it retains the rows instead of their scatter.

    Parameters
    ----------
    axis : int, optional
        The feature axis of each batch. All other axes are flattened into rows.
    precision : {"auto", "highest"}
        As in `fit`. The products are float64 either way, since the target is not known yet.
    device : str, optional
        Multiply host batches on this GPU, such as "cuda".

    Examples
    --------
    >>> moments = Moments().update([[1.0, 10.0], [2.0, 20.0]]).update([[6.0, 0.0]])
    >>> moments.count, moments.mean.tolist()
    (3, [3.0, 10.0])
    """

    __module__ = "anypca"  # so that pickles outlive any private module

    def __init__(
        self, *, axis: int | None = None, precision: Precision = "auto", device: Any = None
    ) -> None:
        validate_choice("precision", precision, Precision)
        self._accumulator = Accumulator(validate_device(device), precision, validate_axis(axis))

    @property
    def count(self) -> int:
        """The number of rows seen."""
        return self._accumulator.row_count

    @property
    def n_features(self) -> int | None:
        """The number of columns, or None before the first batch."""
        return self._accumulator.n_features

    @property
    def feature_names(self) -> Names | None:
        """The columns of the first data frame, to which later frames are matched."""
        return self._accumulator.names

    @property
    def mean(self) -> Array:
        """(d,): the weighted mean, in float64."""
        statistics = self._compute_nonempty_statistics(full=False)
        return self._export_array(statistics.shift + statistics.remainder)

    @property
    def scatter(self) -> Array:
        """(d, d): the weighted sum of the centered rows' outer products, in float64."""
        statistics = self._compute_nonempty_statistics(full=True)
        covariance: Array = statistics.covariance
        with enter_compute_context(covariance):
            return self._export_array(covariance * statistics.counts.weight_sum)

    @with_interrupt_cleanup
    def update(self, batch: Any, weights: Any = None) -> "Moments":
        """Add `batch` in place, and return self. A batch that raises an error changes nothing."""
        accumulator = self._accumulator
        with accumulator.lock:
            accumulator.add_batch(*flatten_to_rows(batch, accumulator.axis, weights))
        return self

    def merge(self, other: "Moments") -> "Moments":
        """Add the rows of `other` in place, and return self. `other` is unchanged."""
        if not isinstance(other, Moments):
            raise TypeError(
                f"other must be a Moments, not {type(other).__name__}. For rows, use update."
            )
        target, source = self._accumulator, other._accumulator
        # In a fixed order, so that a.merge(b) and b.merge(a) cannot deadlock.
        first_lock, second_lock = sorted((target.lock, source.lock), key=id)
        with first_lock, second_lock:
            if target.n_features is None and target.axis is None:
                target.axis = source.axis
            target.merge(source)
        return self

    def __repr__(self) -> str:
        n_features = self.n_features or "any number of"
        return f"<anypca.Moments: {self.count:,} rows of {n_features} features>"

    def __getstate__(self) -> dict[str, Any]:
        with self._accumulator.lock:
            return pickle_accumulator(self._accumulator)

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._accumulator = unpickle_accumulator(pickled)

    def _compute_nonempty_statistics(self, *, full: bool) -> MomentStatistics:
        statistics = self._accumulator.compute_statistics(full=full)
        if not statistics.counts.weight_sum:
            raise ValueError(NO_ROWS_MESSAGE)
        return statistics

    def _export_array(self, array: Array) -> Array:
        """Convert `array` to the first batch's library and device."""
        template = self._accumulator.result_template
        with enter_compute_context(template):
            dtype: FloatDtype = "float64" if supports_float64(template) else "float32"
            return convert_like(array, template, dtype)


def get_accumulator(moments: Moments) -> Accumulator:
    return moments._accumulator


def create_moments_from_statistics(
    statistics: MomentStatistics, template: Array, working_dtype: FloatDtype
) -> Moments:
    """Return a `Moments` that continues from `statistics`, with results like `template`."""
    moments = Moments()
    moments._accumulator.statistics = statistics
    moments._accumulator.update_metadata(template, len(statistics.shift), working_dtype, None)
    return moments
