"""A series whose items are lists or arrays of one length, read as the rows of a matrix."""

from typing import Any

import numpy as np

from anypca._backends.arrays import LazyBlocks
from anypca._blockwise.views import MaskedBlocks, to_row_and_column_slices
from anypca._inputs.frames.values import is_null, is_numeric_dtype, read_column


def read_embeddings(column: Any, name: str) -> LazyBlocks | list[Any] | None:
    """Return a series or 1-D object array of vectors as rows, or None if it has other items.

    A null item is a row of NaN. Items that are not NumPy arrays are returned as a list of rows.
    """
    dtype = getattr(column, "dtype", None)
    if isinstance(dtype, np.dtype):
        return _read_object_vectors(np.asarray(column), name) if dtype.kind == "O" else None
    import narwhals.stable.v2 as nw

    if hasattr(dtype, "pyarrow_dtype"):  # pandas, backed by Arrow
        column = column.array.__arrow_array__()
    if hasattr(getattr(column, "type", None), "storage_type"):  # as in Arrow's tensor type
        column = column.cast(column.type.storage_type)
    series = nw.from_native(column, series_only=True)
    if series.dtype == nw.Object:
        return _read_object_vectors(series.to_numpy(), name)
    if not (isinstance(series.dtype, nw.List | nw.Array) and is_numeric_dtype(series.dtype.inner)):
        return None
    if isinstance(series.dtype, nw.List):
        width = _get_common_length(series.list.len().to_numpy(), name)
    elif len(series.dtype.shape) == 1:
        width = series.dtype.size
    else:
        return None
    return MaskedBlocks(_ListBlocks(series, width))


def _read_object_vectors(items: np.ndarray, name: str) -> LazyBlocks | list[Any] | None:
    if not _is_vector(next((item for item in items if not is_null(item)), None)):
        return None
    vectors = [item for item in items if not is_null(item)]
    if not all(map(_is_vector, vectors)):
        return None
    width = _get_common_length(np.array([np.nan if is_null(x) else len(x) for x in items]), name)
    if set(map(type, vectors)) == {np.ndarray}:
        dtypes = {vector.dtype for vector in vectors}
        if all(dtype.kind in "biuf" for dtype in dtypes):
            return MaskedBlocks(_ObjectBlocks(items, width, np.result_type(*dtypes)))
    return [[None] * width if is_null(item) else item for item in items]


def _is_vector(item: Any) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", None) == 1


def _get_common_length(lengths: np.ndarray, name: str) -> int:
    """Return the one value in `lengths`, ignoring the NaN of each null item."""
    rows = np.flatnonzero(~np.isnan(lengths))
    if not len(rows):
        raise ValueError(
            f"{name} is a column of lists with no item that is not null, so their length is "
            "unknown. Cast it to a fixed-size list type, or pass an array."
        )
    mismatched_rows = rows[lengths[rows] != lengths[rows[0]]]
    if len(mismatched_rows):
        first, other = rows[0], mismatched_rows[0]
        raise ValueError(
            f"{name} is a column of lists whose lengths differ: {lengths[first]:.0f} at row "
            f"{first}, and {lengths[other]:.0f} at row {other}. Give every row the same length, or "
            "drop the rows that have another."
        )
    return int(lengths[rows[0]])


def _insert_masked_rows(values: np.ndarray, null_mask: np.ndarray) -> np.ndarray:
    """Return `values` with a masked row wherever `null_mask` is true."""
    if not null_mask.any():
        return values
    block = np.ma.MaskedArray(np.zeros((len(null_mask), values.shape[1]), values.dtype), True)
    block[~null_mask] = values
    return block


class _ObjectBlocks(LazyBlocks):
    """An object array of 1-D NumPy arrays and nulls."""

    def __init__(self, items: np.ndarray, width: int, dtype: np.dtype) -> None:
        self.array, self.shape, self.ndim, self.dtype = items, (len(items), width), 2, dtype
        self._null_mask = np.fromiter(map(is_null, items), bool, len(items))

    def __getitem__(self, index: Any) -> np.ndarray:
        rows, columns = to_row_and_column_slices(index)
        null_mask, width = self._null_mask[rows], len(range(self.shape[1])[columns])
        vectors = [vector[columns] for vector in self.array[rows][~null_mask]]
        return _insert_masked_rows(np.array(vectors, self.dtype).reshape(-1, width), null_mask)


class _ListBlocks(LazyBlocks):
    """A narwhals series over a Polars or Arrow column of lists. A block is a view if it can be."""

    def __init__(self, series: Any, width: int) -> None:
        self.array, self.shape, self.ndim = series, (len(series), width), 2
        self.dtype = self._read_entries(series[:0]).dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        rows, columns = to_row_and_column_slices(index)
        indices = range(self.shape[0])[rows]
        if indices.step != 1:  # Arrow's `take` would concatenate all of the column's chunks
            return np.ma.vstack([self[i : i + 1, columns] for i in indices])
        part = self.array[indices.start : indices.stop]
        block = self._read_entries(part).reshape(-1, self.shape[1])[:, columns]
        return _insert_masked_rows(block, part.is_null().to_numpy()) if part.null_count() else block

    @staticmethod
    def _read_entries(part: Any) -> np.ndarray:
        """Return the entries of the lists that are not null, concatenated."""
        import narwhals.stable.v2 as nw

        native = part.to_native()
        if part.implementation.is_polars():
            native = native.drop_nulls()
            native = native.explode()[: None if len(native) else 0]  # no rows give one null
        else:
            import pyarrow.compute

            native = pyarrow.compute.list_flatten(native)
        entries = nw.from_native(native, series_only=True)
        if entries.null_count() and entries.dtype.is_integer():
            return np.ma.MaskedArray(entries.fill_null(0).to_numpy(), entries.is_null().to_numpy())
        return np.asanyarray(read_column(entries, "X"))
