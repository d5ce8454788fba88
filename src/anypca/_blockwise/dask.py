"""Tree reductions over the rows or the columns of a Dask array.

Dask has two array classes: graph arrays, and expression arrays (`array.query-planning`).
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from array_api_compat import is_dask_array

from anypca._backends.arrays import Array
from anypca._backends.blocks import start_progress

T = TypeVar("T")

# Each leaf of the tree yields a (d, d) matrix, so small chunks share a leaf up to these limits.
LEAF_BYTES = 64 << 20
LEAF_CHUNKS = 32
FAN_IN = 4
# The size of a panel of whole columns, so that a worker holds little of a wide array.
PANEL_BYTES = 16 << 20


def is_graph_array(X: Array) -> bool:
    from dask.array import core

    return isinstance(X, core.Array)


def to_graph_array(X: Array) -> Array:
    """Return a Dask array of the same tasks that has `to_delayed`, `blocks` and `itemsize`."""
    from dask.array import core

    if is_graph_array(X):
        return X
    X = X.optimize()
    return core.Array(X.__dask_graph__(), X.name, X.chunks, meta=X._meta)


def merge_leading_axes(X: Array, axis_count: int) -> Array:
    """Reshape a Dask array of either class so that its first `axis_count` axes become one."""
    if is_graph_array(X):
        return X.reshape(-1, *X.shape[axis_count:])
    merged_axes, factor = list(range(1, axis_count)), math.prod(X.shape[1:axis_count])
    X = X.rechunk(dict.fromkeys(merged_axes, -1))
    chunks = (tuple(size * factor for size in X.chunks[0]), *X.chunks[axis_count:])
    merge = partial(_merge_chunk_axes, axis_count)
    return X.map_blocks(merge, drop_axis=merged_axes, chunks=chunks, meta=merge(X._meta))


def _merge_chunk_axes(axis_count: int, chunk: Array) -> Array:
    return chunk.reshape(math.prod(chunk.shape[:axis_count]), *chunk.shape[axis_count:])


def merge_column_chunks(X: Array) -> Array:
    """Return X rechunked so that each row lies in one chunk."""
    if X.numblocks[-1] == 1:
        return X
    # Concatenating tall chunks side by side could put the whole array in one chunk.
    row_count = math.prod(map(max, X.chunks[:-1]))
    is_tall = X.ndim > 1 and row_count * X.shape[-1] * X.dtype.itemsize > 2 * LEAF_BYTES
    return X.rechunk({X.ndim - 1: -1, **({0: "auto"} if is_tall else {})})


def split_weights_by_chunk(weights: Array, X: Array) -> list[Any]:
    """Return a delayed vector of `weights` for each of X's chunks of rows."""
    import dask.array as da

    if not is_dask_array(weights):
        weights = da.from_array(weights, chunks=-1, name=False)
    weights = to_graph_array(weights)
    if math.isnan(sum(weights.shape)) and not math.isnan(X.shape[0]):
        weights = weights.copy().compute_chunk_sizes()
    if weights.ndim == 1 and weights.shape[0] == X.shape[0]:
        weights = weights.rechunk((X.chunks[0],))
    elif weights.numblocks != X.numblocks[:1] or not math.isnan(weights.shape[0] + X.shape[0]):
        raise ValueError(
            f"weights has shape {weights.shape}, but X has {X.shape[0]} rows. Pass one weight per "
            "row. If the row counts are not known, pass a Dask array that is chunked as X's rows."
        )
    return list(weights.to_delayed())


def reduce_chunks(
    X: Array,
    weights: Array | None,
    compute_leaf: Callable[[list[Any], list[Any], float], T],
    merge: Callable[..., T],
) -> T:
    """Merge `compute_leaf(chunks, their weights, first_row)` over groups of X's chunks of rows.

    `first_row` is NaN if it is unknown. The tasks are pure and the tree is fixed, so the result
    does not depend on which worker runs a task, or how often.
    """
    X = merge_column_chunks(to_graph_array(X))
    chunks, row_counts = X.to_delayed()[:, 0].tolist(), X.chunks[0]
    chunk_weights = [None] * len(chunks) if weights is None else split_weights_by_chunk(weights, X)
    group_size = 1
    if not math.isnan(X.shape[0]):
        chunk_bytes = max(max(row_counts) * X.shape[1] * X.itemsize, 1)
        group_size = min(max(LEAF_BYTES // chunk_bytes, 1), LEAF_CHUNKS)
    leaves, first_row = [], 0
    for start in range(0, len(chunks), group_size):
        group = slice(start, start + group_size)
        leaves.append(delay_function(compute_leaf)(chunks[group], chunk_weights[group], first_row))
        first_row += sum(row_counts[group])
    return _run_dask_tree_reduction(leaves, merge)


def reduce_panels(
    X: Array,
    weights: Array | None,
    make_leaf: Callable[[slice], Callable[[Any, Any], T]],
    merge: Callable[..., T],
) -> T:
    """Merge `make_leaf(columns)(X[:, columns], weights)` over panels of whole columns."""
    X, n = to_graph_array(X), X.shape[0]
    has_panels = X.numblocks[0] == 1 and X.numblocks[1] <= LEAF_CHUNKS and min(X.chunks[1]) > 0
    if not has_panels:
        # A panel of fewer than n columns would cost more to add up than to multiply.
        width = max(PANEL_BYTES // (n * X.itemsize), min(n, X.chunksize[1]), 1)
        X = X.rechunk((-1, width))
    weights = None if weights is None else split_weights_by_chunk(weights, X)[0]
    bounds = itertools.pairwise(itertools.accumulate(X.chunks[1], initial=0))
    leaves = [
        delay_function(make_leaf(slice(start, stop)))(panel, weights)
        for (start, stop), panel in zip(bounds, X.to_delayed()[0], strict=True)
    ]
    return _run_dask_tree_reduction(leaves, merge)


def delay_function(function: Callable[..., Any]) -> Any:
    """Return a `dask.delayed` function whose calls have unique keys, even under `delayed_pure`."""
    import dask

    return dask.delayed(function, pure=False)


def _run_dask_tree_reduction(nodes: list[Any], merge: Callable[..., T]) -> T:
    from dask.callbacks import Callback

    leaf_keys, advance = {node.key for node in nodes}, start_progress(len(nodes), "block")
    delayed_merge = delay_function(merge)
    while len(nodes) > 1:
        nodes = [delayed_merge(*nodes[i : i + FAN_IN]) for i in range(0, len(nodes), FAN_IN)]
    # The hooks are start, start_state, pretask, posttask and finish. `with Callback(...)` would
    # change Dask's process-wide set, which concurrent calls restore in the wrong order.
    hooks = None, None, None, lambda key, *_: advance(int(key in leaf_keys)), None
    result: T = nodes[0].compute(callbacks=[*Callback.active, hooks])
    return result
