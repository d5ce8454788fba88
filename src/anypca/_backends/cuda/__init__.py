"""CUDA: one set of kernels, for the arrays of torch and of CuPy."""

from collections.abc import Callable

from anypca._backends.arrays import Array
from anypca._backends.base import SEQUENTIAL_SUM_ROUNDING, Backend
from anypca._backends.cuda import eigensolver, projection, quantization, scatter
from anypca._backends.cuda.transfer import DeviceTransfer


def make_cuda_backend(backend: Backend, get_transfer: Callable[[Array], DeviceTransfer]) -> Backend:
    """Return a library's `backend` with the CUDA kernels and tuning constants."""
    return backend.replace(
        # An H100 reads such a block in about 0.1 ms, which hides the launch latency.
        block_bytes=256 << 20,
        thin_block_bytes=256 << 20,
        float32_rounding=SEQUENTIAL_SUM_ROUNDING,
        min_float32_flops=50_000_000,
        flops_per_millisecond=2.5e10,  # the published float32 rate of an H100
        square_product_speedup=5.0,  # from published rates: tensor cores against float32
        # Lanczos synchronizes at every step, and is reported to be faster only from this size.
        min_lanczos_size=5000,
        # Below this, a third of the size is too narrow a block, and `eigh` is fast anyway.
        min_chebyshev_size=384,
        max_eigh_size=25_000,  # cuSOLVER's Xsyevd is reported to fail slightly above this
        min_fused_elements=1 << 22,  # below this, the launch latency dominates
        start_download=lambda vector: get_transfer(vector).start_download(vector),
        estimate_shift=quantization.estimate_shift_on_gpu,
        compute_16bit_scatter=scatter.compute_float16_scatter,
        compute_eigenpairs=eigensolver.compute_gpu_eigenpairs,
        get_eigensolver=eigensolver.get_eigensolver,
        make_projector=projection.make_gpu_projector,
    )
