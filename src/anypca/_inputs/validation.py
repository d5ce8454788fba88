"""Checks of shapes and dtypes that apply to every type of input."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from array_api_compat import is_torch_array

from anypca._backends.arrays import (
    ITEM_SIZES,
    WORKING_DTYPES,
    Array,
    FloatDtype,
    get_dtype_name,
    get_namespace,
    get_result_template,
    supports_float64,
)

# Float64 represents every integer up to this exactly.
MAX_EXACT_INTEGER = 2**53


def create_input_type_error(value: Any, name: str) -> TypeError:
    hint = _suggest_conversion(value, name)
    return TypeError(
        f"{name} must be an array (NumPy, torch, CuPy, HDF5, zarr, Array API), a data frame "
        f"or nested lists of numbers, not {type(value).__name__}. {hint}"
    )


def _suggest_conversion(value: Any, name: str) -> str:
    """Return a hint for an unsupported input, whose library is recognized without an import."""
    value_type = type(value)
    if hasattr(value_type, "obs_names"):  # AnnData
        return f"Pass its matrix, {name}.X, or one of {name}.layers."
    if hasattr(value_type, "data_vars"):  # xarray's Dataset
        return f"Pick one variable, as in {name}[name], or join them with {name}.to_dataarray().T."
    if hasattr(value_type, "read_row_group"):  # pyarrow's ParquetFile
        return f"Pass {name}.read(), or to fit it a batch at a time, {name}.iter_batches()."
    if hasattr(value_type, "to_table"):  # pyarrow's Dataset or Scanner
        return f"Pass {name}.to_table(), or to fit it a batch at a time, {name}.to_batches()."
    if hasattr(value_type, "read_pandas"):  # pyarrow's ParquetDataset
        return f"Pass {name}.read()."
    if hasattr(value_type, "to_pandas"):  # such as an astropy Table
        return f"Pass {name}.to_pandas()."
    if isinstance(value, dict):
        return (
            f"If it maps names to columns, pass pandas.DataFrame({name}), and if it is one record, "
            f"pandas.DataFrame([{name}]). If it is a batch, pick out the features, as in "
            "(batch[key] for batch in loader)."
        )
    if isinstance(value, Mapping) or hasattr(value_type, "variables"):  # an HDF5 or netCDF file
        return f"Pass one of its arrays, as {name}[key]."
    if isinstance(value, str | os.PathLike):
        return (
            'Open the file first, as with numpy.load(path, mmap_mode="r"), pandas.read_csv(path) '
            "or pandas.read_parquet(path)."
        )
    if any(base.__name__ == "Dataset" for base in value_type.__mro__):
        return "Pass a DataLoader over it to fit."
    if name in ("X", "Z") and isinstance(value, Iterable) and not isinstance(value, range):
        return "Pass one batch at a time, and of an [x, y] batch, only x."
    if isinstance(value, Iterable):
        return f"Convert it with numpy.array(list({name}))."
    if hasattr(value_type, "__array__"):
        return f"Convert it with numpy.asarray({name})."
    return "Pass the array that holds its values."


def reject_special_tensor(value: Any, name: str = "X") -> None:
    """Raise for a torch tensor whose values are not one dense or sparse array in this process."""
    if not hasattr(type(value), "is_nested") or not is_torch_array(value):
        return
    if value.is_nested:
        raise TypeError(
            f"{name} is a nested tensor. Pass its rows as one tensor, torch.cat({name}.unbind())."
        )
    if hasattr(type(value), "full_tensor"):
        raise TypeError(
            f"{name} is a DTensor. Pass {name}.full_tensor() on every rank. If it is sharded by "
            f"rows, you can instead transform {name}.to_local(), or fit "
            f"anypca.torch.all_reduce(anypca.Moments().update({name}.to_local()))."
        )
    if hasattr(type(value), "get_mask"):
        raise TypeError(
            f"{name} is a MaskedTensor. Pass {name}.get_data().where({name}.get_mask(), torch.nan) "
            'to anypca.fit with missing="estimate", or to that model.'
        )
    if value.is_mkldnn:
        raise TypeError(f"{name} has the MKL-DNN layout. Pass {name}.to_dense().")
    if value.is_quantized:
        raise TypeError(f"{name} is a quantized tensor. Pass {name}.dequantize().")


def reject_string_weights(weights: Any) -> None:
    if isinstance(weights, str):
        raise TypeError(
            f"weights takes one number for each row, not a name. Pass the column itself, as in "
            f"frame[{weights!r}], and leave it out of X."
        )


def resolve_working_dtype(dtype: Any, name: str) -> FloatDtype:
    """Return the working dtype for the argument `name`, or raise unless it holds real numbers."""
    dtype_label = get_dtype_name(dtype)
    if dtype_label in WORKING_DTYPES:
        return WORKING_DTYPES[dtype_label]
    if dtype_label.startswith("complex") and name != "X":
        hint = "Pass real values."
    elif dtype_label.startswith("complex"):
        hint = (
            "Complex PCA is not supported: use the SVD of the centered matrix, "
            "numpy.linalg.svd(X - X.mean(axis=0), full_matrices=False). To treat the real part "
            "and the imaginary part as separate features, which gives other components, pass "
            "numpy.concat([X.real, X.imag], axis=-1)."
        )
    elif dtype_label.startswith(("str", "bytes", "String")):
        hint = "Encode its strings as numbers, or drop those columns."
    elif getattr(dtype, "names", None):
        hint = f"Pass its fields as the columns of a frame, pandas.DataFrame({name})."
    elif dtype_label.startswith(("datetime", "timedelta")):
        hint = f'Convert it with {name}.astype("int64"), which keeps every digit.'
    else:
        hint = "Convert it to float32 or float64, and drop any column that is not numeric."
    raise TypeError(f"{name} has dtype {dtype_label}, but PCA needs real numbers. {hint}")


def check_matrix(shape: tuple[int, ...], reshape_hint: str | None = None) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"X must be 2-D, rows by features, but has shape {shape}. "
            f"Use {reshape_hint or format_reshape_hint(shape)}."
        )
    if shape[1] == 0:
        raise ValueError(f"X has no columns (shape {shape}). Pass at least one feature.")


def format_reshape_hint(shape: tuple[int, ...], expression: str = "X") -> str:
    """Return how to make a 2-D array of `expression`, which has this `shape`."""
    if len(shape) < 2:
        return (
            f"{expression}.reshape(-1, 1) if it is a single feature, or "
            f"{expression}.reshape(1, -1) if it is a single row"
        )
    return (
        f"{expression}.reshape(-1, {shape[-1]}) if the last axis holds the features, or "
        f"{expression}.reshape({shape[0]}, -1) if each item on the first axis is one row. With no "
        "reshaping, axis= names the features' axis, and anypca.fit_each fits each matrix of a stack"
    )


def check_width(array: Array, width: int, name: str, entry_label: str) -> None:
    """Raise unless the last axis has `width` entries. `entry_label` is such as "features"."""
    if array.ndim == 0 or array.shape[-1] != width:
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}, but the model has {width} {entry_label}. "
            f"Pass an array whose last axis holds those {width} {entry_label}, in the fitted order."
        )


def validate_out_array(out: Array, shape: tuple[int, ...], dtype: Any) -> None:
    """Raise unless `out` has this `shape`, and a floating dtype that is `dtype` if that is set."""
    if tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the scores need {shape}.")
    name = get_dtype_name(out.dtype)
    if name not in ITEM_SIZES or (dtype is not None and get_dtype_name(dtype) != name):
        raise TypeError(
            f"out has dtype {name}, and dtype={dtype!r}. Give it a floating dtype, and omit dtype."
        )


def get_result_dtype(array: Array, requested: Any = None) -> Any:
    """Return the `requested` dtype or the default one for `array`'s results, in its library."""
    input_name, template = get_dtype_name(array.dtype), get_result_template(array)
    if requested is not None:
        name = get_dtype_name(requested)
    else:
        name = input_name if input_name in ITEM_SIZES else WORKING_DTYPES[input_name]
        if name == "float64" and not supports_float64(template):
            name = "float32"
    if name == input_name == "bfloat16":  # which NumPy's namespace lacks
        return array.dtype
    xp = get_namespace(template)
    if name not in ITEM_SIZES or not hasattr(xp, name):
        raise TypeError(
            f"dtype must be a floating dtype of X's library, such as 'float32', not {requested!r}."
        )
    return getattr(xp, name)
