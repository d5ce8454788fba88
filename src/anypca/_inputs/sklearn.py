"""scikit-learn's rules for reading and validating input. Only `anypca.sklearn` imports this."""

import numbers
from contextlib import suppress
from typing import Any

import numpy as np
from array_api_compat import device, is_array_api_obj, is_dask_array
from sklearn import get_config
from sklearn.utils.validation import check_array, validate_data

from anypca._backends import enter_compute_context
from anypca._backends.arrays import (
    Array,
    LazyBlocks,
    get_dtype_name,
    get_library_and_device,
    get_namespace,
    get_result_template,
    get_working_dtype,
    has_wide_integers,
    to_numpy,
)
from anypca._backends.sparse import is_sparse
from anypca._blockwise.files import is_stored_array, require_unmasked
from anypca._blockwise.reader import BlockReader
from anypca._blockwise.views import convert_foreign_masked_array
from anypca._inputs import to_array, to_source
from anypca._inputs.arrays import ArraySource
from anypca._inputs.containers import read_list_column
from anypca._inputs.frames.frame import (
    get_column_labels,
    get_coordinate,
    get_only_column,
    get_row_index,
    is_data_array,
    is_frame,
    is_series,
    wrap_arrow_array,
)
from anypca._inputs.frames.names import Names, find_score_indices, format_labels, to_label_keys
from anypca._inputs.source import InputOptions
from anypca._inputs.validation import (
    MAX_EXACT_INTEGER,
    check_matrix,
    reject_special_tensor,
    reject_string_weights,
)

# Non-finite values are detected from the results, which saves a pass.
CHECK_ARRAY_OPTIONS = {
    "dtype": [np.float64, np.float32],
    "accept_sparse": ("csr", "csc"),
    "ensure_all_finite": False,
}
# In the names of the dtypes that scikit-learn converts, in pandas, Polars and Arrow.
NUMERIC_DTYPE_PREFIXES = ("float", "double", "halffloat", "int", "uint", "bool", "<", ">")
ZERO_FILL_SUFFIXES = (", 0]", ", 0.0]", ", false]")  # in the names of pandas' sparse dtypes
DENSE_ONLY_SOLVERS = ("full", "randomized")


def validate_rows(
    X: Any, estimator: Any = None, *, reset: bool = False, min_rows: int = 1
) -> Array:
    """Return X as a matrix. `estimator`'s features are set from X with `reset`, or compared."""
    options = InputOptions(allow_missing=getattr(estimator, "missing", None) == "estimate")
    if estimator is not None:
        _validate_coordinate(X, estimator, reset)
    X, rows = _convert_input_for_sklearn(X, options)
    if isinstance(rows, LazyBlocks) or _should_skip_numpy_conversion(rows):
        check_matrix(tuple(rows.shape))
        if estimator is not None:
            validate_data(estimator, X, reset=reset, skip_check_array=True)
        return rows
    if estimator is None:
        return check_array(X, input_name="X", **CHECK_ARRAY_OPTIONS)
    rows = validate_data(
        estimator, X, reset=reset, ensure_min_samples=min_rows, **CHECK_ARRAY_OPTIONS
    )
    return _restore_wide_integers(X, rows, options)


def _convert_input_for_sklearn(X: Any, options: InputOptions) -> tuple[Any, Any]:
    """Convert the inputs that scikit-learn rejects or misreads, and return others unchanged.

    The results are the object that has the feature names, and the rows.
    """
    if type(X) is np.ndarray and X.dtype != object:
        return X, X
    reject_special_tensor(X)
    if (is_dask_array(X) or (is_data_array(X) and X.chunks)) and not _should_skip_numpy_conversion(
        X
    ):
        X = X.compute()  # as scikit-learn would, but with the chunks' masks
    is_table = is_frame(X)
    column = get_only_column(X, "X") if is_table else wrap_arrow_array(X)
    is_vector = is_series(column) or (isinstance(column, np.ndarray) and column.ndim == 1)
    if is_vector and (rows := read_list_column(column, options)) is not None:
        return rows, rows
    if is_table and _has_unsupported_columns(X, options):
        with suppress(TypeError):  # scikit-learn also takes strings of digits
            if isinstance(rows := to_source(X, options).array, LazyBlocks):
                if not any("float32" in name for name in _get_dtype_names(X)):
                    rows.dtype = np.dtype(np.float64)  # as scikit-learn converts booleans
                return X, rows
    # scikit-learn would drop a mask, fail on pandas.NA, and read a file whole and with no lock.
    elif isinstance(X, np.ndarray) or is_stored_array(X) or _has_masked_rows(X):
        with suppress(TypeError):  # scikit-learn has its own errors for other dtypes
            source = to_source(X, options)
            if isinstance(source, ArraySource) and type(X) is not np.matrix:
                return source.array, source.array
    return X, X


def _has_masked_rows(X: Any) -> bool:
    row_types = set(map(type, X)) if isinstance(X, list | tuple) else ()
    return any(hasattr(row_type, "filled") for row_type in row_types)


def _get_dtype_names(frame: Any) -> set[str]:
    if (dtypes := getattr(frame, "dtypes", None)) is None:  # as for an Arrow table
        dtypes = getattr(getattr(frame, "schema", None), "types", ())
    return {"float32" if str(dtype) == "float" else str(dtype).lower() for dtype in set(dtypes)}


def _has_unsupported_columns(frame: Any, options: InputOptions) -> bool:
    """Return whether any column is other than dense numbers, unless they form a sparse matrix."""
    names = _get_dtype_names(frame)
    if all(name.startswith("sparse") and name.endswith(ZERO_FILL_SUFFIXES) for name in names):
        return options.allow_missing
    return not all(name.startswith(NUMERIC_DTYPE_PREFIXES) for name in names)


def _validate_coordinate(X: Any, estimator: Any, reset: bool) -> None:
    """Record or compare a DataArray's feature coordinate, like a frame's column names."""
    if reset:
        vars(estimator).pop("_coordinate", None)
    if (coordinate := get_coordinate(X, -1)) is None:
        return
    labels = to_label_keys(coordinate.tolist())
    if reset:
        estimator._coordinate = labels
    fitted = vars(estimator).get("_coordinate", getattr(estimator, "feature_names_in_", labels))
    if tuple(fitted) != labels:
        raise ValueError(
            f"X's coordinate {coordinate.name!r} is {format_labels(labels)}, but the fitted "
            f"features were {format_labels(fitted)}. Select those labels in that order with X.sel, "
            "or pass X.to_numpy() to match by position."
        )


def _restore_wide_integers(X: Any, rows: Array, options: InputOptions) -> Array:
    """Return `rows`, or X's exact values if the conversion to `rows` rounded 64-bit integers."""
    dtypes = [X.dtype] if hasattr(X, "dtype") else getattr(X, "dtypes", ["int64"])
    if not any("int64" in str(dtype).lower() for dtype in set(dtypes)):
        return rows
    values = rows.data if is_sparse(rows) else rows
    minimum, maximum = (ufunc.reduce(values, None, initial=0) for ufunc in (np.fmin, np.fmax))
    if max(maximum, -minimum) >= MAX_EXACT_INTEGER:
        with suppress(TypeError):  # scikit-learn also takes objects, such as strings of digits
            if has_wide_integers(exact_rows := to_source(X, options).array):
                return exact_rows
    return rows


def validate_scores(X: Any, k: int, feature_names: Names | None) -> Array:
    """Return X as a matrix of scores. Columns that `set_output` labeled are matched by name."""
    scores = validate_rows(X)
    labels = get_column_labels(X, "X") if is_frame(X) else get_coordinate(X, -1)
    if labels is None or not scores.shape[1] == len(labels) == k:
        return scores
    indices = find_score_indices(tuple(labels), k, feature_names or (), k)
    return scores[0 : scores.shape[0], :][:, indices]


def _should_skip_numpy_conversion(X: Any) -> bool:
    """Return whether X is not converted. scikit-learn converts host arrays to NumPy or SciPy."""
    if is_sparse(X):
        return not type(X).__module__.startswith("scipy")
    if isinstance(X, np.ndarray) or not is_array_api_obj(X):
        return False
    return get_config()["array_api_dispatch"] or "cpu" not in str(device(X)).lower()


def get_promoted_dtype(X: Array, components: Array) -> str | None:
    """Return "float64" if scikit-learn would promote the results to it, and otherwise None."""
    has_float64 = "float64" in (get_dtype_name(X.dtype), get_dtype_name(components.dtype))
    return "float64" if has_float64 and not _should_skip_numpy_conversion(X) else None


def cast_to_promoted_dtype(X: Array, components: Array) -> Array:
    """Return X in the promoted dtype, for a `Model` method that takes no `dtype`."""
    if not (dtype := get_promoted_dtype(X, components)) or get_working_dtype(X) == dtype:
        return X
    return (X[0 : X.shape[0], :] if isinstance(X, LazyBlocks) else X).astype(dtype)


def require_same_location(X: Array, components: Array, method: str) -> None:
    """With `array_api_dispatch`, scikit-learn does not move a model to the data's device."""
    if not get_config()["array_api_dispatch"] or is_sparse(X):
        return
    actual, expected = (
        get_library_and_device(get_result_template(X)),
        get_library_and_device(components),
    )
    if actual != expected:
        raise ValueError(
            f"With array_api_dispatch, PCA.{method}() must use the same namespace and device as "
            f"fit did, {expected}, but X has {actual}. Move X, or call model_.{method}."
        )


def require_finite_rows(X: Array, results: Array) -> None:
    """Raise ValueError if X has NaN or infinity. X is scanned only if its `results` have any."""
    xp = get_namespace(results)
    with enter_compute_context(results):
        if not xp.all(xp.isfinite(results[:, 0] if results.ndim == 2 else results)):
            BlockReader(to_array(X)).require_finite()


def convert_sample_weight(sample_weight: Any, X: Any) -> np.ndarray | None:
    """Return float64 weights that match X by position, as in the other steps of a pipeline."""
    if sample_weight is None:
        return None
    index, row_index = get_row_index(sample_weight), get_row_index(X)
    has_indexes = index is not None and row_index is not None
    if has_indexes and not index.equals(row_index) and set(index) == set(row_index):
        raise ValueError(
            "sample_weight has X's index in another order, but scikit-learn matches rows by "
            "position. Pass sample_weight.loc[X.index], with a DataArray's row coordinate in "
            "place of X.index, or sample_weight.to_numpy() as it is."
        )
    reject_string_weights(sample_weight)
    if isinstance(sample_weight, np.ndarray):
        sample_weight = require_unmasked(
            convert_foreign_masked_array(sample_weight), "sample_weight"
        )
    if is_array_api_obj(sample_weight):
        sample_weight = to_numpy(sample_weight)
    return np.asarray(sample_weight, float)


def is_arpack_selected(svd_solver: str, X: Array) -> bool:
    return svd_solver == "arpack" or (svd_solver == "auto" and is_sparse(X))


def validate_svd_solver(svd_solver: str, n_components: Any, X: Array) -> None:
    """Raise if scikit-learn's `svd_solver` does not take this X or this kind of `n_components`."""
    if is_sparse(X) and svd_solver in DENSE_ONLY_SOLVERS:
        raise TypeError(f"svd_solver={svd_solver!r} does not take sparse input. Use 'auto'.")
    is_count = isinstance(n_components, numbers.Integral) and n_components != 0
    if svd_solver in ("arpack", "randomized") and n_components is not None and not is_count:
        raise ValueError(
            f"n_components={n_components!r} must be a positive integer with "
            f"svd_solver={svd_solver!r}. Use svd_solver='auto'."
        )
