"""Namespaces, dtypes, conversions and lazily read blocks, for every array library.

A template is an array whose library and device, and sometimes dtype, another array is to have.
"""

import contextlib
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import numpy as np
from array_api_compat import array_namespace, device, is_cupy_array, is_torch_array, to_device

T = TypeVar("T")
Array: TypeAlias = Any
FloatDtype: TypeAlias = Literal["float32", "float64"]
# The dtype of a matmul's operands. "float16" includes int16; both accumulate in 32 bits.
ComputeDtype: TypeAlias = Literal["float16", "float32", "float64"]

ITEM_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
# The lowest precision in which each supported input dtype is processed.
WORKING_DTYPES: dict[str, FloatDtype] = {
    **dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), "float32"),
    **dict.fromkeys(("float16", "bfloat16", "float32"), "float32"),
    **dict.fromkeys(("int32", "uint32", "int64", "uint64", "float64", "float128"), "float64"),
}

ACCUMULATION_DTYPES: dict[ComputeDtype, FloatDtype] = {
    "float16": "float32",
    "float32": "float32",
    "float64": "float64",
}
WIDE_INTEGER_DTYPES = ("int64", "uint64")  # float64 cannot represent all of their values

_NUMPY_TYPES = (np.ndarray, np.generic)
# The namespaces of torch and CuPy array types. A GPU is idle during some of a fit's lookups.
_namespace_cache: dict[type, Any] = {}


def get_namespace(array: Array) -> Any:
    # NumPy 2 conforms to the Array API, and its wrapper is slower to import and to call.
    if isinstance(array, _NUMPY_TYPES):
        return np
    if xp := _namespace_cache.get(type(array)):
        return xp
    xp = array_namespace(array)
    if is_torch_array(array) or is_cupy_array(array):
        _namespace_cache[type(array)] = xp
    return xp


def get_array_device(array: Array) -> Any:
    if isinstance(array, np.ndarray):
        return "cpu"
    return array.device if type(array) in _namespace_cache else device(array)


def get_library_and_device(array: Array) -> tuple[str, str]:
    """Return the names of `array`'s library and device."""
    if isinstance(array, np.ndarray):
        return "numpy", "cpu"
    return get_namespace(array).__name__, str(get_array_device(array))


def get_strides(array: Array) -> tuple[int, ...] | None:
    """Return the strides in elements, or None if the library does not expose them."""
    if is_torch_array(array):
        return tuple(array.stride())
    strides = getattr(array, "strides", None)
    return strides and tuple([stride // array.itemsize for stride in strides])


def get_address(array: Array | None) -> int:
    """Return the device pointer of a torch or CuPy array, or a null pointer for None."""
    if array is None:
        return 0
    return int(array.data_ptr() if hasattr(array, "data_ptr") else array.data.ptr)


@functools.lru_cache(typed=True)
def get_dtype_name(dtype: Any) -> str:
    """Return a name, such as "float32", that depends on neither library nor byte order."""
    if isinstance(dtype, np.dtype | type):
        return np.dtype(dtype).name
    return str(dtype).rpartition(".")[2]


def get_working_dtype(array: Array) -> FloatDtype:
    return WORKING_DTYPES[get_dtype_name(array.dtype)]


def has_wide_integers(X: Array) -> bool:
    """Return whether any column of X holds 64-bit integers."""
    if get_dtype_name(X.dtype) in WIDE_INTEGER_DTYPES:
        return True
    return isinstance(X, LazyBlocks) and (X.integers is not None or bool(X.integer_columns))


def supports_float64(array: Array) -> bool:
    """Return whether `array`'s library has float64 on `array`'s device."""
    if isinstance(array, np.ndarray) or is_cupy_array(array):
        return True
    if is_torch_array(array):
        if array.is_xpu:  # some Intel GPUs have it, and Arc's A series does not
            return bool(sys.modules["torch"].xpu.get_device_properties(array.device).has_fp64)
        return bool(array.device.type != "mps")
    info = get_namespace(array).__array_namespace_info__()
    return "float64" in info.dtypes(device=get_array_device(array), kind="real floating")


def make_template(array: Array, dtype: str) -> Array:
    """Return an empty array on `array`'s device, in `dtype`, or in float32 if it lacks float64."""
    if isinstance(array, np.ndarray):
        return np.empty(0, dtype)
    xp = get_namespace(array)
    dtype = dtype if supports_float64(array) else "float32"
    # CuPy allocates on the current device.
    with array.device if is_cupy_array(array) else contextlib.nullcontext():
        return xp.empty((0,), dtype=getattr(xp, dtype), device=get_array_device(array))


def astype(array: Array, dtype: str) -> Array:
    """Return `array` in the named `dtype`, without a copy if it already has that dtype."""
    if isinstance(array, _NUMPY_TYPES):  # five times as fast as the dispatch
        return array.astype(dtype, copy=False)
    return dispatch_astype(array, dtype)


@functools.singledispatch
def dispatch_astype(array: Array, dtype: str) -> Array:
    xp = get_namespace(array)
    return xp.astype(array, getattr(xp, dtype), copy=False)


def to_numpy(array: Array) -> np.ndarray:
    """Return a NumPy view of host memory, or a copy of device memory. bfloat16 becomes float32."""
    if isinstance(array, _NUMPY_TYPES):
        return np.asarray(array)
    if get_dtype_name(array.dtype) == "bfloat16":
        array = astype(array, "float32")
    if is_torch_array(array):
        return np.asarray(array.numpy(force=True))
    if is_cupy_array(array):
        return np.asarray(array.get())
    return np.from_dlpack(array, device="cpu")


def to_float(value: Array | float) -> float:
    """Return a Python float, even for a tensor that requires gradients."""
    return float(value if isinstance(value, float) else to_numpy(value))


def convert_like(array: Array, template: Array, dtype: str = "float64") -> Array:
    """Return `array` in `dtype`, with `template`'s library and device. It may share memory."""
    if type(array) is type(template) is np.ndarray:
        return array.astype(dtype, copy=False)
    xp = get_namespace(template)
    if get_namespace(array) is xp and supports_float64(template):
        return to_device(astype(array, dtype), get_array_device(template))
    # torch accepts neither read-only memory nor negative strides.
    values = np.require(to_numpy(array), dtype, ["C", "W"])
    if min(values.strides, default=0) < 0:  # an axis of length 1 is contiguous with any stride
        values = values.copy()
    if is_torch_array(template) and template.is_cuda:
        # CUDA has staged pageable memory by the time this returns, so `values` may be freed.
        return xp.from_numpy(values).to(template.device, non_blocking=True)
    return xp.asarray(values, device=get_array_device(template))


def divide_or_zero(numerator: Array | float, denominator: Array) -> Array:
    """Return the quotient, or zero where `denominator` is not positive."""
    xp, is_positive = get_namespace(denominator), denominator > 0
    return xp.where(is_positive, numerator / xp.where(is_positive, denominator, 1.0), 0.0)


def sqrt_or_zero(array: Array) -> Array:
    """Return the square root, or zero, with zero derivative, where `array` is not positive."""
    xp, is_positive = get_namespace(array), array > 0
    return xp.where(is_positive, xp.sqrt(xp.where(is_positive, array, 1.0)), 0.0)


def rsqrt_or_zero(array: Array) -> Array:
    """Return the reciprocal square root, or zero where `array` is not positive."""
    xp, is_positive = get_namespace(array), array > 0
    return xp.where(is_positive, 1.0 / xp.sqrt(xp.where(is_positive, array, 1.0)), 0.0)


def iter_slices(start: int, stop: int, length: int) -> Iterator[slice]:
    """Return consecutive slices of `length` from `start` to `stop`. The last may be shorter."""
    stops = itertools.chain(range(start + length, stop, length), [stop])
    return map(slice, range(start, stop, length), stops)


class cached_property(Generic[T]):
    """`functools.cached_property`, without the lock that Python 3.11 shares among instances."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


class LazyBlocks:
    """An array that is read, converted or transferred one block at a time, by indexing."""

    work_template: Array = np.empty(0)  # the library and device of its blocks
    result_template: Array = work_template  # those of the results that are returned for it
    is_chunked = False  # scattered rows cost much more to read than consecutive ones
    calls_user_code = False  # indexing may block, or call anypca
    is_thread_safe = True
    # If float blocks stand for 64-bit integers: all of them, or the indices of their columns.
    integers: Array = None
    integer_columns: Sequence[int] = ()

    def __init__(self, array: Array) -> None:
        self.array = array
        self.shape, self.ndim = tuple(array.shape), len(array.shape)
        self.dtype: Any = array.dtype

    def __getitem__(self, index: Any) -> Array:
        raise NotImplementedError

    def get_kernel_block(self, rows: slice) -> "Array | ColumnPointers":
        """Return `rows` for a compiled kernel, which can read separately stored columns."""
        return self[rows, :]


class HostBlocks(LazyBlocks):
    """An array that NumPy cannot view, such as a bfloat16 tensor, converted block by block."""

    def __init__(self, array: Array) -> None:
        super().__init__(array)
        self.dtype = np.dtype(get_working_dtype(array))
        self._lock = threading.Lock()  # not every library is thread-safe

    def __getitem__(self, index: Any) -> np.ndarray:
        with self._lock:
            return to_numpy(self.array[index])

    def __setitem__(self, index: Any, block: np.ndarray) -> None:
        with self._lock:
            self.array[index] = convert_like(block, self.array, get_dtype_name(block.dtype))


class ColumnPointers:
    """A range of rows of `blocks`, whose contiguous float32 columns start at `addresses`."""

    def __init__(self, blocks: LazyBlocks, addresses: np.ndarray, rows: range) -> None:
        self._blocks, self._base_addresses, self._rows = blocks, addresses, rows
        self.shape = (len(rows), len(addresses))
        self.addresses = addresses + 4 * rows.start

    def __getitem__(self, rows: slice) -> "ColumnPointers":
        return ColumnPointers(self._blocks, self._base_addresses, self._rows[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._blocks[self._rows.start : self._rows.stop, :], dtype)


def get_kernel_block(data: Array, rows: slice) -> Array | ColumnPointers:
    return data.get_kernel_block(rows) if isinstance(data, LazyBlocks) else data[rows, :]


def get_work_template(data: Array) -> Array:
    return data.work_template if isinstance(data, LazyBlocks) else data


def get_result_template(data: Array) -> Array:
    return data.result_template if isinstance(data, LazyBlocks) else data
