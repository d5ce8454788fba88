"""The CUDA backend for CuPy arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import cupy
import cupyx
import numpy as np
from cupy.cuda import cublas, runtime

from anypca._backends.arrays import Array, dispatch_astype
from anypca._backends.base import GENERIC_BACKEND, ignore_float_errors
from anypca._backends.cuda import make_cuda_backend
from anypca._backends.cuda.transfer import DeviceTransfer
from anypca._backends.self_test import FastPath

CUDA_TYPE_BY_ITEM_SIZE = {2: runtime.CUDA_R_16F, 4: runtime.CUDA_R_32F, 8: runtime.CUDA_R_64F}
OTHER_FLOAT_DTYPE = {"float32": "float64", "float64": "float32"}

# CuPy compiles every kernel to flush float32 subnormals (below 1.2e-38) to zero, conversions
# included. Such data is processed in float64, so only these two conversions have to preserve them.
# A subnormal equals its 23 low bits times 2^-149.
TO_FLOAT64_KERNEL = cupy.ElementwiseKernel(
    "float32 x",
    "float64 y",
    """const int bits = __float_as_int(x);
    y = bits & 0x7f800000 ? (double)x
        : (bits & 0x7fffff) * (bits < 0 ? -1.401298464324817e-45 : 1.401298464324817e-45)""",
    "anypca_to_float64",
)
TO_FLOAT32_KERNEL = cupy.ElementwiseKernel(
    "float64 x",
    "float32 y",
    """const double steps = fabs(x) * 7.1362384635298e44;
    y = steps < 8388608.0 ? __int_as_float((int)rint(steps) | (x < 0 ? 0x80000000u : 0u))
        : (float)x""",
    "anypca_to_float32",
)


def _convert_float_on_host(array: Array) -> Array:
    with np.errstate(all="ignore"):
        return cupy.asarray(array.get().astype(OTHER_FLOAT_DTYPE[array.dtype.name]))


def _make_conversion_test_arguments(array: Array) -> tuple[Array]:
    magnitudes = np.r_[0, np.geomspace(1e-46, 1e-36, 40), 0.1, 3e38, np.inf]
    return (cupy.asarray(np.r_[magnitudes, -magnitudes].astype(array.dtype)),)


FLOAT_CONVERSION = FastPath(
    "the conversion kernel",
    lambda array: (TO_FLOAT64_KERNEL if array.dtype == np.float32 else TO_FLOAT32_KERNEL)(array),
    _convert_float_on_host,
    lambda array: array.dtype,
    _make_conversion_test_arguments,
    is_close=lambda actual, expected: np.array_equal(actual.get(), expected.get()),
)


@dispatch_astype.register(cupy.ndarray)
def _cast_preserving_subnormals(array: Array, dtype: str) -> Array:
    with array.device:
        if OTHER_FLOAT_DTYPE.get(array.dtype.name) == dtype:
            return FLOAT_CONVERSION(array)
        return array.astype(dtype, copy=False)


def _multiply_with_cublas(left: Array, right: Array) -> Array:
    """Return left @ right for 2-D or 3-D operands of one dtype. float16 operands give float32.

    CuPy's own matmul would obey CUPY_TF32, and copy a transposed 3-D operand.
    """
    if left.ndim == 2:
        return _multiply_with_cublas(left[None], right[None])[0]
    batch_size, row_count, inner_size = left.shape
    column_count = right.shape[2]
    is_float64 = left.dtype == np.float64
    out = cupy.empty((batch_size, row_count, column_count), "float64" if is_float64 else "float32")
    alpha, beta = np.ones((), out.dtype), np.zeros((), out.dtype)
    # cuBLAS is column-major, so it computes the transpose, right.T @ left.T.
    a, operation_a, lda = _prepare_cublas_operand(right)
    b, operation_b, ldb = _prepare_cublas_operand(left)
    cublas.gemmStridedBatchedEx(
        cupy.cuda.device.get_cublas_handle(),
        *(operation_a, operation_b, column_count, row_count, inner_size),
        alpha.ctypes.data,
        *(a.data.ptr, CUDA_TYPE_BY_ITEM_SIZE[a.itemsize], lda, a.strides[0] // a.itemsize),
        *(b.data.ptr, CUDA_TYPE_BY_ITEM_SIZE[b.itemsize], ldb, b.strides[0] // b.itemsize),
        beta.ctypes.data,
        *(out.data.ptr, CUDA_TYPE_BY_ITEM_SIZE[out.itemsize]),
        *(column_count, row_count * column_count, batch_size),
        cublas.CUBLAS_COMPUTE_64F if is_float64 else cublas.CUBLAS_COMPUTE_32F,
        cublas.CUBLAS_GEMM_DEFAULT,
    )
    return out


def _prepare_cublas_operand(batch: Array) -> tuple[Array, int, int]:
    """Return `batch` in a layout that cuBLAS accepts, its operation and its leading dimension."""
    _, row_count, column_count = batch.shape
    batch_stride, row_stride, column_stride = (size // batch.itemsize for size in batch.strides)
    if batch_stride >= 0 and column_stride == 1 and column_count <= row_stride < 2**31:
        return batch, cublas.CUBLAS_OP_N, row_stride
    if batch_stride >= 0 and row_stride == 1 and row_count <= column_stride < 2**31:
        return batch, cublas.CUBLAS_OP_T, column_stride
    return batch.copy(order="C"), cublas.CUBLAS_OP_N, column_count


@contextmanager
def _enter_cupy_context(array: Array) -> Iterator[None]:
    # CuPy computes on the current device, and by default ignores cuSOLVER's failures.
    with ignore_float_errors(array), array.device, cupyx.errstate(linalg="raise"):
        yield


def _get_free_memory(array: Array) -> float:
    free, total = runtime.memGetInfo()
    pool = cupy.get_default_memory_pool()
    if cupy.cuda.get_allocator() != pool.malloc:  # such as RMM, whose pool is opaque
        return float(total)
    return float(min(free + pool.free_bytes(), (pool.get_limit() or total) - pool.used_bytes()))


def _compute_cholesky(matrix: Array) -> Array:
    with cupyx.errstate(linalg="ignore"):  # reading cuSOLVER's status would synchronize
        return cupy.linalg.cholesky(matrix)


def _solve_lower_triangular(lower: Array, rhs: Array) -> Array:
    from cupyx.scipy.linalg import solve_triangular

    return solve_triangular(lower, rhs, lower=True, check_finite=False)


def _get_cuda_stream(array: Array) -> tuple[int, int] | None:
    index = array.device.id
    return None if runtime.is_hip else (index, cupy.cuda.get_current_stream(index).ptr)


def get_device_count() -> int:
    return int(runtime.getDeviceCount())


def describe_device(array: Array) -> str:
    gpu = runtime.getDeviceProperties(array.device.id)
    return (
        f"{gpu['name'].decode()}, sm_{array.device.compute_capability}, "
        f"{gpu['totalGlobalMem'] / 2**30:.0f} GiB, CUDA runtime {runtime.runtimeGetVersion()}, "
        f"driver {runtime.driverGetVersion()}"
    )


def create_transfer(device_index: int | None) -> DeviceTransfer:
    """Return the transfer. Its functions need the compute context, which sets the device."""
    with cupy.cuda.Device(device_index):
        work_template = cupy.empty(0)
    return DeviceTransfer(
        work_template=work_template,
        allocate_pinned=cupyx.empty_pinned,
        allocate_on_device=cupy.empty,
        create_stream=partial(cupy.cuda.Stream, non_blocking=True),
        get_current_stream=cupy.cuda.get_current_stream,
        create_event=partial(cupy.cuda.Event, disable_timing=True),
        copy_to_device=lambda target, source, stream: target.set(source, stream),
        copy_to_host=lambda target, source: source.get(out=target, blocking=False),
    )


BACKEND = make_cuda_backend(
    GENERIC_BACKEND.replace(
        enter_compute_context=_enter_cupy_context,
        get_free_memory=_get_free_memory,
        synchronize=lambda array: cupy.cuda.get_current_stream().synchronize(),
        is_capturing_graph=lambda: cupy.cuda.get_current_stream().is_capturing(),
        get_cuda_stream=_get_cuda_stream,
        matmul=_multiply_with_cublas,
        multiply_slabs=lambda left, right: _multiply_with_cublas(left.swapaxes(1, 2), right),
        cholesky=_compute_cholesky,
        solve_lower=_solve_lower_triangular,
        supports_kernels=lambda array: True,
        compute_qr_factor=partial(cupy.linalg.qr, mode="r"),
    ),
    lambda array: create_transfer(array.device.id),
)
