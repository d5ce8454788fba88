"""Iterables of batches, such as data loaders, and the `(..., d)` batches of the torch layers."""

from collections.abc import Iterator, Sized
from typing import Any

from array_api_compat import is_dask_array

from anypca._backends.blocks import start_progress
from anypca._inputs import is_batch_iterable, to_array
from anypca._inputs.axis import (
    flatten_to_rows,
    flatten_weights,
    move_feature_axis,
    require_frame_axis,
)
from anypca._inputs.frames.frame import align_to_rows, is_data_array, is_frame
from anypca._inputs.frames.names import Names
from anypca._inputs.unpacking import BatchUnpacker, extract_batch_features, is_item_index
from anypca._inputs.validation import check_width

# Attributes that lead to a sampler from a loader, a batch sampler, iter(loader) and tqdm(loader).
SAMPLER_ATTRIBUTES = ("sampler", "batch_sampler", "_index_sampler", "iterable")


class BatchStream:
    """An iterable of batches, which is read exactly once.

    `weights` is the index of each batch's item that holds its weights. If `axis` is set, each batch
    is flattened to rows along it. `width` is a layer's feature count, which each batch must have.
    """

    supported_solvers = ("covariance",)

    def __init__(
        self, batches: Any, weights: Any, axis: int | None, width: int | None = None
    ) -> None:
        if weights is not None and not is_item_index(weights):
            raise ValueError(
                f"weights has type {type(weights).__name__}, but X is an iterable. Weights for "
                "batches go with each batch. For batches like (x, weights), pass weights=1, the "
                "index of that item. Or use Moments.update(batch, weights)."
            )
        self._batches, self._weights_index = batches, weights
        self._axis, self._width = axis, width
        try:
            self._length = len(batches) if isinstance(batches, Sized) else None
        except TypeError:  # a loader over an iterable dataset has a __len__ that raises
            self._length = None
        # Set only if the batches have similar sizes, as a loader's do and a list's may not.
        self.batch_count = None if isinstance(batches, list | tuple) else self._length

    def iter_batches(self) -> Iterator[Iterator[tuple[Any, Any]]]:
        """Yield an iterator of `(rows, weights)` pairs for each batch."""
        if _is_sharded(self._batches):
            raise ValueError(
                "The loader has a DistributedSampler, so fit would see only this rank's rows. On "
                "every rank, call moments.update(batch) for each batch, and then "
                "fit(anypca.torch.all_reduce(moments)). With a layer, call partial_fit(batch) for "
                "each batch, and then finalize()."
            )
        advance_progress = start_progress(self._length, "batch")
        unpacker = BatchUnpacker(self._batches, -1 if self._axis is None else self._axis)
        for batch in self._batches:
            yield self._unpack_batch(unpacker, batch)
            advance_progress(1)

    __iter__ = iter_batches  # so that `is_batch_iterable` holds when a layer passes it to `fit`

    def _unpack_batch(self, unpacker: BatchUnpacker, batch: Any) -> Iterator[tuple[Any, Any]]:
        """A generator, so that an unpacking error is distinct from one that the loader raises."""
        for features, weights in unpacker.unpack_weighted(batch, self._weights_index):
            if self._width is None or self._axis is None:
                yield flatten_to_rows(features, self._axis, weights)
            else:
                yield flatten_batch(features, self._width, self._axis, weights)


def to_batch_stream(batches: Any, weights: Any, axis: int | None) -> BatchStream:
    """Return `batches` as a stream, unless `flatten_batches` has already made it one."""
    return batches if isinstance(batches, BatchStream) else BatchStream(batches, weights, axis)


def _is_sharded(loader: Any) -> bool:
    """Return whether a `DistributedSampler` gives `loader` only one rank's rows."""
    children = (getattr(loader, name, None) for name in SAMPLER_ATTRIBUTES)
    return getattr(loader, "num_replicas", 1) > 1 or any(
        _is_sharded(child) for child in children if child is not None
    )


def flatten_batches(data: Any, width: int, axis: int, weights: Any = None) -> tuple[Any, Any]:
    """Return a layer's batch or iterable of batches, and its weights, as arguments for `fit`."""
    if is_batch_iterable(data):
        return BatchStream(data, weights, axis, width), None
    return flatten_batch(data, width, axis, weights)


def flatten_batch(
    batch: Any, width: int, axis: int, weights: Any = None, names: Names | None = None
) -> tuple[Any, Any]:
    """Return a layer's batch as 2-D rows of `width` features, and one weight for each row.

    Rows that are pandas series are put in the order of `names`.
    """
    unpacker = BatchUnpacker(axis=axis)
    if is_item_index(weights):
        pairs = unpacker.unpack_weighted(batch, weights)
        batch, weights = pairs[0] if len(pairs) == 1 else map(list, zip(*pairs, strict=True))
    parts = unpacker.unpack(batch, has_weights=weights is not None)
    if len(parts) == 1:
        rows, shape = _flatten_features(parts[0], width, axis, names)
    else:
        rows, shape = _flatten_features(extract_batch_features(batch, axis), width, -1, names)
    if weights is None or is_frame(rows):  # a frame's weights are matched by index later
        return rows, weights
    weights = align_to_rows(weights, parts[0], "weights", axis)
    return rows, flatten_weights(weights, shape[:-1], axis)


def _flatten_features(
    features: Any, width: int, axis: int, names: Names | None
) -> tuple[Any, tuple[int, ...]]:
    """Return `features` as 2-D rows, and their shape with `axis` moved last."""
    if is_data_array(features) and features.ndim > 1:  # its coordinate is matched later
        rows = flatten_to_rows(features, axis)[0]
        moved = features.transpose(..., features.dims[axis])
        check_width(moved, width, "The batch", "features")
        return rows, moved.shape
    if is_frame(features):  # its columns are matched later
        require_frame_axis(axis)
        names = None
    array = features if is_dask_array(features) else to_array(features, columns=names)
    name = "The batch"
    if array.ndim > 1 and (moved := move_feature_axis(array, axis)) is not array:
        features = array = moved
        name = f"With dim {axis} moved last, the batch"
    check_width(array, width, name, "features")
    shape = tuple(array.shape)
    if array.ndim != 2:
        return flatten_to_rows(array if array.ndim > 1 else array[None], -1)[0], shape
    # Only a list is replaced, so that a frame keeps its names and a sparse matrix its format.
    return array if isinstance(features, list | tuple) else features, shape
