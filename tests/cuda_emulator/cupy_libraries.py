"""The libraries under CuPy: cuBLAS as documented, cuSPARSE on SciPy, and NVRTC as `c++`."""

import ctypes

import numpy as np
import scipy.sparse

from tests.cuda_emulator import build, emulator, trace
from tests.cuda_emulator.cupy_array import check_launch, unwrap_values, wrap_values

CUDA_TYPES = {0: np.float32, 1: np.float64, 2: np.float16}


def _view_column_major(pointer, cuda_type, batch, batch_stride, rows, columns, leading_dimension):
    assert leading_dimension >= max(rows, 1), "cuBLAS would reject this leading dimension"
    size = np.dtype(CUDA_TYPES[cuda_type]).itemsize
    extent = ((batch - 1) * batch_stride + (columns - 1) * leading_dimension + rows) * size
    memory, strides = (
        (ctypes.c_char * extent).from_address(pointer),
        np.array([batch_stride, 1, leading_dimension]),
    )
    return np.ndarray((batch, rows, columns), CUDA_TYPES[cuda_type], memory, strides=strides * size)


def gemm_strided_batched(handle, transpose_a, transpose_b, m, n, k, alpha, *arguments):
    """Emulate cublasGemmStridedBatchedEx."""
    a, a_type, lda, stride_a, b, b_type, ldb, stride_b, beta = arguments[:9]
    c, c_type, ldc, stride_c, batch, compute_type, _algorithm = arguments[9:]
    assert (a_type, b_type, c_type, compute_type) in [(2, 2, 0, 68), (0, 0, 0, 68), (1, 1, 1, 70)]
    assert [_view_column_major(p, c_type, 1, 0, 1, 1, 1).item() for p in (alpha, beta)] == [1, 0]
    A = _view_column_major(a, a_type, batch, stride_a, *((k, m) if transpose_a else (m, k)), lda)
    B = _view_column_major(b, b_type, batch, stride_b, *((n, k) if transpose_b else (k, n)), ldb)
    A = A.mT if transpose_a else A
    B = B.mT if transpose_b else B
    is_float16 = a_type == 2
    trace.record_launch(
        "gemm.float16" if is_float16 else "gemm",
        [trace.Operand(A.shape, a), trace.Operand(B.shape, b)],
    )
    with np.errstate(all="ignore"):
        product = emulator.multiply_slabs(A.mT, B) if is_float16 else A @ B
    _view_column_major(c, c_type, batch, stride_c, m, n, ldc)[...] = product


def launch_kernel(name, run_kernel, arguments):
    check_launch(name, arguments)
    run_kernel()


class ElementwiseKernel:
    """A kernel with one input `x` and one output `y`."""

    def __init__(self, in_params, out_params, operation, name):
        self.dtypes = [np.dtype(params.split()[0]) for params in (in_params, out_params)]
        self.operation, self.name = operation, name

    def __call__(self, array):
        assert array.dtype == self.dtypes[0]
        first, second = ({4: "float", 8: "double"}[dtype.itemsize] for dtype in self.dtypes)
        header = emulator.expand_includes("intrinsics.cuh", emulator.read_kernel_sources(), set())
        source = f"""{header}\nextern "C" void run_kernel({first}* xs, {second}* ys, long count) {{
            for (long i = 0; i < count; ++i) {{
                auto x = xs[i]; auto& y = ys[i]; {self.operation};
            }}
        }}"""
        values, out = np.ascontiguousarray(array.values), np.empty(array.shape, self.dtypes[1])
        build.compile_library(source, *emulator.FLAGS).run_kernel(
            values.ctypes, out.ctypes, ctypes.c_long(out.size)
        )
        return wrap_values(out, check_launch(f"elementwise.{self.name}", array))


class csr_matrix:
    __module__, ndim, format = "cupyx.scipy.sparse._csr", 2, "csr"

    def __init__(self, parts, shape=None):
        self._matrix = getattr(scipy.sparse, f"{self.format}_matrix")(
            unwrap_values(parts), shape=shape
        )
        self.shape, self.dtype = self._matrix.shape, self._matrix.dtype
        if self.dtype.char not in "?fdFD":
            raise ValueError("Only bool, float32, float64, complex64 and complex128 are supported")
        self.data = wrap_values(self._matrix.data, check_launch("sparse", parts))
        if self.format != "coo":
            indices = self._matrix.indices, self._matrix.indptr
            self.indices, self.indptr = wrap_values(indices, self.data.device)

    def _launch_on_matrix(self, name):
        check_launch(f"sparse.{name}", self.data)
        return self._matrix

    @property
    def has_canonical_format(self):
        return self._launch_on_matrix("has_canonical_format").has_canonical_format

    @property
    def T(self):
        with self.data.device:
            return csc_matrix(self._matrix.T)

    def tocsr(self):
        return self if self.format == "csr" else csr_matrix(self._launch_on_matrix("tocsr"))

    def copy(self):
        return type(self)(self._launch_on_matrix("copy").copy())

    def sum_duplicates(self):
        self._launch_on_matrix("sum_duplicates").sum_duplicates()
        self.__init__(self._matrix)

    def toarray(self):
        return wrap_values(self._launch_on_matrix("toarray").toarray(order="C"))

    def __matmul__(self, other):
        if isinstance(other, csr_matrix):
            return csr_matrix(self._launch_on_matrix("spgemm") @ other._launch_on_matrix("spgemm"))
        check_launch("sparse.spmm", self.data, other)
        # cuSPARSE's result is column-major.
        return wrap_values(np.asfortranarray(self._matrix @ unwrap_values(other)))


class csc_matrix(csr_matrix):
    __module__, format = "cupyx.scipy.sparse._csc", "csc"


class coo_matrix(csr_matrix):
    __module__, format = "cupyx.scipy.sparse._coo", "coo"
