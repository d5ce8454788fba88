"""The backend for NumPy arrays and views of torch CPU tensors: BLAS, LAPACK and compiled kernels.

The reference matmul needs no replacement, because NumPy dispatches `B.T @ B` to syrk.
"""

import numpy as np

from anypca._backends.base import Backend, Operations, RoundingErrorBound, Runtime, Tuning
from anypca._backends.cpu import eigh, memory, projection, scatter, threads

CPU_BACKEND: Backend = Backend(
    Operations(
        compute_eigenpairs=eigh.compute_partial_eigenpairs,
        compute_qr_factor=lambda matrix: np.linalg.qr(matrix, mode="r"),
        compute_16bit_scatter=scatter.compute_int16_scatter,
        supports_16bit_matmul=scatter.INT16_SCATTER.is_verified,
        make_projector=projection.make_cpu_projector,
        supports_kernels=projection.CPU_PROJECTION.is_verified,
    ),
    Runtime(
        run_parallel=threads.run_parallel,
        limit_threads_if_small=threads.limit_threads_if_small,
        get_free_memory=lambda array: memory.get_available_host_memory(),
    ),
    Tuning(
        # At 1000 columns, mirroring and accumulating each block's product costs 2% with 4096 rows.
        block_bytes=16 << 20,
        # A block of this size is still in cache when it is multiplied.
        thin_block_bytes=4 << 20,
        # The worst case is a column with few distinct values, whose rounding errors have one sign.
        float32_rounding=RoundingErrorBound(bias=3e-6, min_tail_variance=1e-6),
        min_float32_flops=4_000_000,
        square_product_speedup=1.0,
        min_lanczos_size=300,
        min_fused_elements=0,  # `min_compiled_flops` decides
        # Loading and compiling take 0.15 s, once. From this size, each fit saves 0.1 s of CPU time.
        min_compiled_flops=1.6e10,
        effective_row_factor=4,
    ),
)
