"""The modules `cupy` and `cupyx`, with only names and keywords that CuPy 14 has."""

import sys
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace

import numpy as np
import scipy.linalg

from tests.cuda_emulator import cupy_libraries as libraries
from tests.cuda_emulator import emulator, streams
from tests.cuda_emulator.cupy_array import (
    Device,
    array,
    make_kernel,
    make_view_function,
    ndarray,
    wrap_values,
)

MEMORY_BYTES = 8 << 30
_RAISES_LINALG_ERRORS = ContextVar("whether a solver's failure is raised", default=False)
SHARED_WITH_NUMPY = """bool_ int8 int16 int32 int64 intp uint8 uint16 uint32 uint64 float16 float32
    float64 complex64 complex128 dtype finfo iinfo integer floating complexfloating issubdtype
    isdtype nan inf"""
ELEMENTWISE = """abs arccos arccosh arcsin arcsinh arctan arctan2 arctanh ceil conj exp floor invert
    isfinite isinf isnan left_shift log log2 matmul maximum minimum power right_shift round sign
    sqrt trunc where"""
MEMORY_POOL = SimpleNamespace(
    malloc=object(),
    free_bytes=int,
    total_bytes=int,
    used_bytes=int,
    get_limit=int,
    free_all_blocks=int,
)


def _make_kernels(source, names, keywords="", **traits):
    return {name: make_kernel(getattr(source, name), keywords, **traits) for name in names.split()}


def _allocate_empty(shape, dtype=float, order="C"):
    """Return an array of sentinel values, which expose a read of uninitialized memory."""
    values = np.empty(shape, dtype, order)
    if values.nbytes < 1 << 30:
        values[...] = np.nan if values.dtype.kind == "f" else 77
    return wrap_values(values)


@contextmanager
def _enter_errstate(*, linalg):
    token = _RAISES_LINALG_ERRORS.set(linalg == "raise")
    try:
        yield
    finally:
        _RAISES_LINALG_ERRORS.reset(token)


def _compute_cholesky(matrix):
    try:
        return make_kernel(np.linalg.cholesky, waits=_RAISES_LINALG_ERRORS.get())(matrix)
    except np.linalg.LinAlgError:
        if _RAISES_LINALG_ERRORS.get():
            raise
        return wrap_values(np.tril(matrix.values), matrix.device)  # as cuSOLVER, a partial result


def _register_module(name, *tables, **contents):
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    for table in (*tables, contents):
        vars(module).update(table)
    if "." in name:
        parent, child = name.rsplit(".", 1)
        setattr(sys.modules[parent], child, module)


def install():
    emulator.launch_hooks["cupy"] = libraries.launch_kernel
    _register_module(
        "cupy",
        {name: getattr(np, name) for name in SHARED_WITH_NUMPY.split()},
        {
            name: make_view_function(getattr(np, name))
            for name in ("swapaxes", "moveaxis", "flip", "diagonal", "broadcast_to")
        },
        {name: getattr(ndarray, name) for name in ("sum", "mean", "max", "min", "any", "all")},
        _make_kernels(np, ELEMENTWISE),
        _make_kernels(
            np, "zeros ones full eye arange zeros_like ones_like", "dtype M k order shape stop step"
        ),
        _make_kernels(np, "argmax argmin count_nonzero std", "axis keepdims ddof"),
        _make_kernels(np, "cumsum argsort sort searchsorted", "axis dtype kind side"),
        _make_kernels(np, "concatenate stack take take_along_axis tile", "axis", computes=False),
        _make_kernels(np, "nonzero", waits=True),
        __version__="14.2.0",
        ndarray=ndarray,
        asnumpy=ndarray.get,
        array=array,
        asarray=lambda values, dtype=None, order="K": array(values, dtype, False, order),
        empty=_allocate_empty,
        reshape=lambda values, newshape, order="C": values.reshape(newshape, order=order),
        broadcast_arrays=lambda *arrays: [
            make_view_function(np.broadcast_to)(
                item, np.broadcast_shapes(*(a.shape for a in arrays))
            )
            for item in arrays
        ],
        ElementwiseKernel=libraries.ElementwiseKernel,
        get_default_memory_pool=lambda: MEMORY_POOL,
    )
    _register_module(
        "cupy.linalg",
        # Each reads cuSOLVER's status back, as anypca asks for failures to be raised.
        _make_kernels(np.linalg, "inv solve eigh qr svd lstsq", "mode full_matrices", waits=True),
        _make_kernels(np.linalg, "norm", "ord axis keepdims"),
        cholesky=_compute_cholesky,
        LinAlgError=np.linalg.LinAlgError,
    )
    _register_module("cupy.fft")
    _register_module(
        "cupy.cuda",
        Device=Device,
        Stream=streams.Stream,
        Event=streams.Event,
        get_current_stream=streams.get_current_stream,
        is_available=lambda: True,
        get_allocator=lambda: MEMORY_POOL.malloc,
    )
    _register_module("cupy.cuda.device", Device=Device, get_cublas_handle=int)
    _register_module(
        "cupy.cuda.runtime",
        is_hip=False,
        getDeviceCount=lambda: 2,
        getDeviceProperties=lambda number: {
            "name": b"emulated GPU",
            "totalGlobalMem": MEMORY_BYTES,
        },
        memGetInfo=lambda: (MEMORY_BYTES, MEMORY_BYTES),
        runtimeGetVersion=lambda: 13000,
        driverGetVersion=lambda: 13000,
        deviceSynchronize=streams.synchronize_device,
        CUDA_R_32F=0,
        CUDA_R_64F=1,
        CUDA_R_16F=2,
    )
    _register_module(
        "cupy.cuda.cublas",
        gemmStridedBatchedEx=libraries.gemm_strided_batched,
        CUBLAS_OP_N=0,
        CUBLAS_OP_T=1,
        CUBLAS_GEMM_DEFAULT=-1,
        CUBLAS_COMPUTE_32F=68,
        CUBLAS_COMPUTE_64F=70,
    )
    _register_module("cupyx", errstate=_enter_errstate, empty_pinned=np.empty)
    _register_module("cupyx.scipy")
    _register_module(
        "cupyx.scipy.linalg", _make_kernels(scipy.linalg, "solve_triangular", "lower check_finite")
    )
    _register_module(
        "cupyx.scipy.sparse",
        {name: getattr(libraries, name) for name in ("csr_matrix", "csc_matrix", "coo_matrix")},
        spmatrix=libraries.csr_matrix,
    )
