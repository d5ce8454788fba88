"""Converts any supported input to a source, and checks that it supports the requested options.

`source.py` defines the sources' interfaces. `axis.py` and `batches.py` build on this module, for
features along another axis and for iterables of batches.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from array_api_compat import is_torch_array

from anypca._backends import (
    MEMORY_CHECK_MIN_BYTES,
    get_backend,
    get_compute_view,
    require_eigh_memory,
)
from anypca._backends.arrays import Array
from anypca._backends.sparse import is_sparse
from anypca._blockwise.transform import require_result_memory
from anypca._inputs.arrays import ArraySource, DenseSource, SparseSource, adapt_numpy
from anypca._inputs.containers import to_array_source
from anypca._inputs.dask import DaskSource, adapt_dask
from anypca._inputs.frames.frame import align_to_rows, is_frame, is_series, wrap_arrow_array
from anypca._inputs.frames.names import Names
from anypca._inputs.labeled import (
    adapt_data_array,
    adapt_frame,
    adapt_list_columns,
    adapt_series,
    is_list_column,
)
from anypca._inputs.source import (
    DEFAULT_INPUT_OPTIONS,
    InputOptions,
    MissingValueSource,
    MomentSource,
    RowSource,
)
from anypca._inputs.validation import (
    check_matrix,
    get_result_dtype,
    reject_special_tensor,
    reject_string_weights,
)

__all__ = [
    "ArraySource",
    "DenseSource",
    "InputOptions",
    "MissingValueSource",
    "MomentSource",
    "RowSource",
    "SparseSource",
]

# Each returns a source, or None for another type of input. `to_array_source` takes what remains.
INPUT_ADAPTERS = (
    adapt_numpy,
    adapt_frame,
    adapt_series,
    adapt_list_columns,
    adapt_data_array,
    adapt_dask,
)


def to_source(X: Any, options: InputOptions = DEFAULT_INPUT_OPTIONS) -> RowSource:
    """Return the source for X, with `options.weights` as an array in the order of X's rows."""
    reject_special_tensor(X, options.name)
    for adapt in INPUT_ADAPTERS:
        if (source := adapt(X, options)) is not None:
            break
    else:
        source = to_array_source(X, options)
    if options.weights is not None:
        weights = _convert_weights(options.weights, X, allow_dask=isinstance(source, DaskSource))
        source.options = options._replace(weights=weights)
    return source


def _convert_weights(weights: Any, X: Any, *, allow_dask: bool) -> Array:
    reject_string_weights(weights)
    weights = align_to_rows(weights, X, "weights")
    if allow_dask:
        return to_source(weights, InputOptions("weights")).array
    return to_array(weights, "weights")


def to_matrix_source(
    X: Any, options: InputOptions = DEFAULT_INPUT_OPTIONS, device: str | None = None
) -> RowSource:
    """Return the source for a 2-D X, whose products are computed on `device` if that is set."""
    source = to_source(X, options)
    if device is not None:
        source = source.with_device(device)
    if isinstance(source, DaskSource):
        return source.with_supported_solvers()
    check_matrix(source.shape, source.reshape_hint)
    return source


def to_array(
    value: Any, name: str = "X", *, columns: Names | None = None, allow_missing: bool = False
) -> Array:
    """Return the argument `name` as an array or `LazyBlocks`, sharing its memory if possible."""
    source = to_source(value, InputOptions(name, columns, allow_missing=allow_missing))
    if isinstance(source, DaskSource):
        raise TypeError(f"{name} is a Dask array, but must be in memory. Call {name}.compute().")
    return source.array


def to_output_array(out: Any) -> Array:
    """Return an array or `LazyBlocks` through which results can be written to `out`."""
    if hasattr(out, "__setitem__") and not isinstance(out, list):
        with suppress(TypeError):
            source = to_source(out, InputOptions("out", is_output=True))
            if isinstance(source, DenseSource) and source.is_writable:
                return source.array
    raise TypeError(f"out must be an array that can be written to, not {type(out).__name__}.")


def is_batch_iterable(value: Any) -> bool:
    """Return whether `value` is an iterable of batches, rather than an array or its rows."""
    if isinstance(value, list | tuple):
        first = value[0] if value else None
        reject_special_tensor(first)
        if is_list_column(first):
            return True
        first = first[0] if isinstance(first, list | tuple) and first else first
        reject_special_tensor(first)
        return len(getattr(first, "shape", ())) >= 2
    # A netCDF dataset has `variables`. The type is tested first, because a property may raise.
    if hasattr(type(value), "shape") or hasattr(type(value), "variables") or is_frame(value):
        return False
    if hasattr(value, "shape") or isinstance(value, str | bytes | Mapping | range):
        return False
    return isinstance(value, Iterable) and not is_series(wrap_arrow_array(value))


def require_missing_value_support(source: object) -> MissingValueSource:
    """Return `source`, or raise if `missing="estimate"` cannot be used with it."""
    if isinstance(source, SparseSource) or (
        isinstance(source, DaskSource) and source.has_sparse_chunks
    ):
        raise ValueError(
            'missing="estimate" does not take sparse X, whose absent entries are zeros. If they '
            "are unknown, pass a dense array with NaN in their place. Otherwise omit missing."
        )
    if not isinstance(source, MissingValueSource):
        raise ValueError(
            'missing="estimate" reads the rows many times, but loaders and Moments give them '
            "once. Join the batches into one array, file or Dask array, or fit only complete rows."
        )
    return source


def require_default_target_feasible(source: object) -> None:
    """Raise if the default target, `variance=0.99`, would need too much memory for `source`."""
    if isinstance(source, SparseSource):
        raise ValueError(
            "Sparse X needs n_components or variance: 99% of its variance often takes thousands "
            f"of dense components. Pass n_components={min(100, *source.shape)}, for example."
        )
    if isinstance(source, DaskSource):
        size = min(source.shape) if "gram" in source.supported_solvers else source.shape[1]
        hint = "Pass n_components, and the fit will iterate over the chunks instead."
        require_eigh_memory(source.work_template, size, "a stream of chunks", hint)


def require_scores_memory(source: RowSource, width: int) -> None:
    """Raise if scores with `width` columns cannot be allocated. A Dask array's are lazy."""
    shape = (source.shape[0], width)
    if 8 * shape[0] * width >= MEMORY_CHECK_MIN_BYTES and isinstance(source, ArraySource):
        X = source.array
        require_result_memory(get_compute_view(X), shape, get_result_dtype(X))


def require_differentiable(X: Any, device: str | None) -> None:
    """Raise unless gradients can flow through a fit of X."""
    if not is_torch_array(X) or is_sparse(X) or device:
        raise TypeError(
            "differentiable=True needs X as one torch tensor, dense and on the compute device, "
            f"and device=None. X is a {type(X).__name__}, and device={device!r}."
        )
    if get_backend(X).runtime.is_traced(X):
        raise RuntimeError("A fit cannot run under torch.func. Use backward or autograd.grad.")
