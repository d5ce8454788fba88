"""CuPy's array, implemented on NumPy with CuPy's restrictions.

It neither mixes with nor converts to a NumPy array. Reductions return arrays. Kernels flush float32
subnormals to zero, run on the current device, and cannot reach another device's memory.
"""

import operator
import sys
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np

from tests.cuda_emulator import streams, trace

DLPACK_HOST = (1, 0)  # kDLCPU, and its only device

_thread_state = threading.local()


class Device:
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = getattr(_thread_state, "ids", [0])[-1] if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __enter__(self):
        vars(_thread_state).setdefault("ids", [0]).append(self.id)
        return self

    def __exit__(self, *exception):
        _thread_state.ids.pop()


def wrap_values(values, device=None):
    if isinstance(values, list | tuple):
        return tuple(wrap_values(item, device) for item in values)
    array = object.__new__(ndarray)
    array.values, array.device = np.asarray(values), device or Device()
    if array.dtype.kind not in "biufc":
        raise ValueError(f"Unsupported dtype {array.dtype}")
    return array


def find_arrays(value):
    if isinstance(value, list | tuple):
        return [array for item in value for array in find_arrays(item)]
    return [value] if isinstance(value, ndarray) else []


def check_launch(name, *operands):
    """Record a launch, and return its device. Only a test's own calls may use another device."""
    arrays, current_device = [array for array in find_arrays(operands) if array.size], Device()
    trace.record_launch(name, (trace.Operand(array.shape, array.data.ptr) for array in arrays))
    other_devices = [array.device for array in arrays if array.device != current_device]
    if other_devices and trace.find_caller():
        raise ValueError(
            f"{name} was given an array on {other_devices[0]}, but {current_device} is current."
        )
    return other_devices[0] if other_devices else current_device


def unwrap_values(value, convert=lambda values: values):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if type(value) in (list, tuple):
        return type(value)(unwrap_values(item, convert) for item in value)
    return convert(value.values) if isinstance(value, ndarray) else value


def flush_subnormals(values):
    if getattr(values, "dtype", None) != np.float32:
        return values
    subnormal = (values.view(np.uint32) << 1) - np.uint32(1) < 0xFFFFFF
    return np.where(subnormal, np.float32(0), values) if subnormal.any() else values


def make_kernel(function, keywords="", *, computes=True, waits=False):
    """Wrap a NumPy function, with CuPy's keywords. If it `computes`, it flushes subnormals."""
    convert = flush_subnormals if computes else lambda values: values

    def call(*arguments, **options):
        if unknown := options.keys() - keywords.split():
            raise TypeError(f"CuPy's {function.__name__} does not take {unknown}")
        device = check_launch(function.__name__, arguments)
        if waits:
            streams.get_current_stream().synchronize(function.__name__)
        with np.errstate(all="ignore"):
            return wrap_values(
                convert(function(*unwrap_values(arguments, convert), **options)), device
            )

    return call


def make_view_function(function):
    return lambda array, *arguments, **options: wrap_values(
        function(array.values, *arguments, **options), array.device
    )


def _make_host_method(function):
    return lambda array: function(array.get())


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __hash__ = None
    shape, dtype, ndim, size, strides, itemsize, nbytes, flags = (
        property(operator.attrgetter(f"values.{name}"))
        for name in ("shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes", "flags")
    )
    data = property(lambda self: SimpleNamespace(ptr=self.values.ctypes.data))
    T, transpose, swapaxes = (
        property(make_view_function(np.transpose)),
        make_view_function(np.ndarray.transpose),
        make_view_function(np.swapaxes),
    )
    __bool__, __int__, __float__, __repr__ = map(_make_host_method, (bool, int, float, repr))
    __index__ = _make_host_method(operator.index)
    item, tolist = _make_host_method(np.ndarray.item), _make_host_method(np.ndarray.tolist)
    sum, mean = (make_kernel(item, "axis dtype keepdims") for item in (np.sum, np.mean))
    max, min, any, all = (
        make_kernel(item, "axis keepdims") for item in (np.max, np.min, np.any, np.all)
    )
    view = make_view_function(np.ndarray.view)

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __reduce__(self):
        return array, (self.get(),)  # so a pickle loads on the current device

    def __deepcopy__(self, memo):
        with self.device:
            return self.copy()

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """Only as a copy for the host, which CuPy makes when it is asked for that device."""
        if dl_device != DLPACK_HOST or copy is False:
            raise BufferError("The array is on a GPU.")
        return self.get().__dlpack__(max_version=max_version)

    def __array_ufunc__(self, ufunc, method, *inputs, out=None):
        # NumPy turns its scalars into arrays on their way to a comparison.
        inputs = [x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in inputs]
        result = make_kernel(ufunc)(*inputs)
        if out is None:
            return result
        with np.errstate(all="ignore"):
            np.copyto(out[0].values, result.values, casting="same_kind")
        return out[0]

    def __array_function__(self, function, types, arguments, options):
        cupy_function = getattr(sys.modules["cupy"], function.__name__, function)
        return NotImplemented if cupy_function is function else cupy_function(*arguments, **options)

    def __getitem__(self, index):
        if not (indices := find_arrays(index)):
            return wrap_values(self.values[index], self.device)
        masks = [item for item in indices if item.dtype == bool]
        return make_kernel(operator.getitem, computes=False, waits=bool(masks))(self, index)

    def __setitem__(self, index, value):
        check_launch("setitem", self, index, value)
        converts = getattr(value, "dtype", self.dtype) != self.dtype
        with np.errstate(all="ignore"):
            value = unwrap_values(value, lambda a: _cast_values(a, self.dtype) if converts else a)
        self.values[unwrap_values(index)] = value

    def get(self, stream=None, order="C", out=None, blocking=True):
        stream, values = stream or streams.get_current_stream(), self.values.copy(order)
        if out is not None:
            assert (type(out), out.shape, out.dtype) == (np.ndarray, self.shape, self.dtype)
            stream.enqueue(partial(np.copyto, out, values))
        if blocking:
            stream.synchronize("copy to the host")
        return values if out is None else out

    def set(self, source, stream=None):
        assert (type(source), source.shape, source.dtype) == (np.ndarray, self.shape, self.dtype)
        stream.enqueue(partial(np.copyto, self.values, source))

    def copy(self, order="C"):
        trace.record_launch("copy")
        return wrap_values(self.values.copy(order))

    def reshape(self, *shape, order="C"):
        values = self.values.reshape(*shape, order=order)
        shared = np.may_share_memory(values, self.values) or not self.size
        return wrap_values(values, self.device if shared else check_launch("reshape", self))

    def astype(self, dtype, order="K", copy=True):
        if self.dtype == dtype:
            return (
                wrap_values(self.values.copy(order), check_launch("astype", self)) if copy else self
            )
        with np.errstate(all="ignore"):
            return wrap_values(_cast_values(self.values, dtype), check_launch("astype", self))


def _cast_values(values, dtype):
    return flush_subnormals(flush_subnormals(values).astype(dtype))


def array(values, dtype=None, copy=True, order="K"):
    """CuPy stages host values in pinned memory, so the host does not wait."""
    if isinstance(values, ndarray):
        moved = values if values.device == Device() else values.copy(order)
        return moved.astype(dtype or values.dtype, order, bool(copy))
    trace.record_launch("copy to the GPU")
    return wrap_values(np.array(values, dtype, order=order))
