"""Adapters for unlabeled containers: lists, object arrays, files, sparse and Array API arrays.

An adapter takes an input and its options, and returns a source, or None for another type of input.
"""

from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj, is_torch_array

from anypca._backends.arrays import WIDE_INTEGER_DTYPES, Array, LazyBlocks, get_dtype_name
from anypca._backends.sparse import is_sparse, to_sparse_blocks
from anypca._blockwise.files import (
    StoredBlocks,
    StoredSparseBlocks,
    is_stored_array,
    is_stored_sparse,
    require_unmasked,
)
from anypca._blockwise.views import MaskedBlocks, convert_foreign_masked_array
from anypca._inputs.arrays import ArraySource, DenseSource, SparseSource, adapt_numpy
from anypca._inputs.frames.embeddings import read_embeddings
from anypca._inputs.frames.frame import align_row_features
from anypca._inputs.frames.values import ColumnBlocks, convert_objects_to_numbers
from anypca._inputs.source import DEFAULT_INPUT_OPTIONS, InputOptions
from anypca._inputs.validation import (
    MAX_EXACT_INTEGER,
    check_matrix,
    create_input_type_error,
    format_reshape_hint,
    resolve_working_dtype,
)


def adapt_array_api(X: Any, options: InputOptions) -> DenseSource | None:
    if getattr(type(X), "is_meta", False) and X.is_meta:
        raise ValueError(
            f"{options.name} is a meta tensor, which has no values. Pass a CPU or GPU tensor."
        )
    if is_array_api_obj(X) or isinstance(X, LazyBlocks):
        return DenseSource(X, options, is_writable=True)
    return None


def adapt_sparse(X: Any, options: InputOptions) -> ArraySource | None:
    if not is_sparse(X):
        return None
    if X.ndim == 1:  # a dense row is no larger than a component
        return DenseSource(X.to_dense() if is_torch_array(X) else X.toarray(), options)
    resolve_working_dtype(X.dtype, options.name)
    check_matrix(tuple(X.shape))
    blocks = to_sparse_blocks(X)
    is_64_bit_integer = get_dtype_name(X.dtype) in WIDE_INTEGER_DTYPES
    if not (is_64_bit_integer and (abs(blocks.values) >= MAX_EXACT_INTEGER).any()):
        return SparseSource(blocks, options)
    if is_torch_array(X):
        raise ValueError(
            f"{options.name} is a sparse tensor of integers beyond 2**53, which would be "
            "rounded. Pass its to_dense(), or its double() if their last digits do not matter."
        )
    # An offset can be subtracted exactly from dense blocks.
    return DenseSource(StoredSparseBlocks(X.tocsr(), options.name), options)


def adapt_file(X: Any, options: InputOptions) -> DenseSource | None:
    """Adapt HDF5, zarr, netCDF, anndata, or any other array whose slices are NumPy arrays."""
    if not is_stored_array(X):
        return None
    if is_stored_sparse(X):
        return DenseSource(StoredSparseBlocks(X, options.name), options)
    if options.is_output and type(X).__module__.startswith("xarray"):
        raise ValueError(
            "out is a file-backed xarray array, and assigning to one changes only a copy in "
            "memory. Pass the variable as netCDF4, h5py or zarr opens it, or pass out.load() and "
            "save that afterwards."
        )
    blocks = StoredBlocks(
        X, options.name, probe=not options.is_output, allow_missing=options.allow_missing
    )
    if blocks.ndim >= 2:
        source = DenseSource(blocks, options, is_writable=True)
        source.reshape_hint = format_reshape_hint(
            blocks.shape, "dask.array.from_array(X, lock=True)"
        )
        return source
    if options.is_output:
        raise ValueError(
            f"out has shape {blocks.shape} and is on disk, which needs 2-D X. Pass X[None] and an "
            "out of one row."
        )
    return set_reshape_hint(DenseSource(blocks[slice(None) if blocks.ndim else ()], options))


def adapt_list(X: Any, options: InputOptions) -> DenseSource | None:
    if not isinstance(X, list | tuple):
        return None
    names = None if callable(options.columns) else options.columns
    return set_reshape_hint(
        DenseSource(_convert_list_to_array(align_row_features(X, names), options), options)
    )


def adapt_object_array(X: Any, options: InputOptions) -> DenseSource | None:
    if not (isinstance(X, np.ndarray) and X.dtype.kind == "O"):
        return None
    items = _unmask_objects(X, options)
    rows = read_list_column(items, options) if items.ndim == 1 else None
    return DenseSource(_read_object_scalars(items, options.name) if rows is None else rows, options)


# The first match is used. A sparse tensor or a NumPy array would also match `adapt_array_api`.
CONTAINER_ADAPTERS = (
    adapt_numpy,
    adapt_object_array,
    adapt_file,
    adapt_list,
    adapt_sparse,
    adapt_array_api,
)


def to_array_source(X: Any, options: InputOptions = DEFAULT_INPUT_OPTIONS) -> ArraySource:
    """Return the source for an unlabeled container in this process, such as a Dask chunk."""
    for adapt in CONTAINER_ADAPTERS:
        if (source := adapt(X, options)) is not None:
            return source
    raise create_input_type_error(X, options.name)


def set_reshape_hint(source: DenseSource) -> DenseSource:
    """Set the hint for an input that has no `reshape` method, and return `source`."""
    if len(source.shape) != 2:
        source.reshape_hint = format_reshape_hint(source.shape, "numpy.asarray(X)")
    return source


def read_list_column(column: Any, options: InputOptions) -> Array | None:
    """Return a series of equal-length vectors as a matrix, or None if it has other items."""
    rows = read_embeddings(column, options.name)
    return _convert_list_to_array(rows, options) if isinstance(rows, list) else rows


def _convert_list_to_array(rows: Any, options: InputOptions) -> Array:
    try:
        array = _stack_items(rows)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"{options.name} is a list that does not form an array. Give it rows of plain numbers, "
            "all of the same length, or stack its items into one array first."
        ) from error
    if array.dtype == np.float64 and (np.abs(np.asarray(array)) >= MAX_EXACT_INTEGER).any():
        array = _stack_items(rows, object)  # NumPy rounds integers that are mixed with floats
    if array.dtype == object:
        return _read_object_scalars(_unmask_objects(array, options), options.name)
    if options.allow_missing and np.ma.is_masked(array) and array.dtype.kind in "biuf":
        return MaskedBlocks(array)
    return require_unmasked(array, options.name)


def _stack_items(items: Any, dtype: Any = None) -> np.ndarray:
    """Return nested lists as one array, which is masked if any array in them is."""
    first = items[0] if items else None
    if isinstance(first, list | tuple) and first and np.ndim(first[0]):
        items = [_stack_items(item, dtype) for item in items]
    if not any(hasattr(item_type, "filled") for item_type in set(map(type, items))):
        return np.asarray(items, dtype)
    return np.ma.stack([np.ma.asarray(convert_foreign_masked_array(item), dtype) for item in items])


def _unmask_objects(items: np.ndarray, options: InputOptions) -> np.ndarray:
    """Return a plain array with NaN for masked items. Raise for those unless `allow_missing`."""
    if options.allow_missing and np.ma.is_masked(items):
        return np.where(np.ma.getmaskarray(items), np.nan, items)
    return require_unmasked(items, options.name)


def _read_object_scalars(items: np.ndarray, name: str) -> Array:
    """Return numbers and nulls as float blocks, and other objects unchanged."""
    try:
        values = convert_objects_to_numbers(items, name)
    except ValueError:  # large integers and floats may be in separate columns
        if items.ndim != 2:
            raise
        columns: list[Any] = [convert_objects_to_numbers(column, name) for column in items.T]
        return ColumnBlocks(columns, len(items))
    if values is None:
        return items
    return MaskedBlocks(values) if np.ma.is_masked(values) else np.asarray(values)
