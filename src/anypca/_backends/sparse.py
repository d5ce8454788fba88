"""Converts a sparse matrix of SciPy, CuPy or torch to canonical CSR form."""

import functools
import warnings
from typing import Any

from array_api_compat import is_torch_array

from anypca._backends import enter_compute_context
from anypca._backends.arrays import astype, get_working_dtype, to_numpy
from anypca._backends.csr import SparseBlocks, SparseOperations
from anypca._backends.cuda.sparse import make_sparse_operations
from anypca._backends.global_state import FORK_LOCK


def is_sparse(value: Any) -> bool:
    return hasattr(value, "tocsr") or "sparse" in str(getattr(value, "layout", ""))


def to_sparse_blocks(X: Any) -> SparseBlocks:
    """Return X with duplicates summed and indices sorted. It is copied only if that changes it."""
    if is_torch_array(X):
        return _convert_sparse_tensor(X)
    if not type(X).__module__.startswith("cupyx"):
        return _convert_sparse_matrix(X, _load_scipy_operations())
    with enter_compute_context(X.data):
        return _convert_sparse_matrix(X, _load_cupy_operations())


def _convert_sparse_matrix(X: Any, operations: SparseOperations) -> SparseBlocks:
    matrix = X.tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    arrays = astype(matrix.data, get_working_dtype(X)), matrix.indices, matrix.indptr
    return SparseBlocks(arrays, matrix.shape, operations, result_template=arrays[0][:0])


def _convert_sparse_tensor(X: Any) -> SparseBlocks:
    import torch

    if X.dense_dim():
        raise ValueError(
            f"X is a hybrid sparse tensor, with dense_dim()={X.dense_dim()}. "
            "Pass X.to_dense(), or a tensor whose dimensions are both sparse."
        )
    entries = X.detach().to_sparse_coo().to(getattr(torch, get_working_dtype(X)))
    # A tensor converted from CSR is marked as coalesced even if it has duplicates, so rebuild it.
    parts, shape = (entries._indices(), entries._values()), (X.shape[0], X.shape[1])
    entries = torch.sparse_coo_tensor(*parts, shape, **_get_sparse_tensor_options(X)).coalesce()
    values, (rows, indices) = entries.values(), entries.indices()
    # `to_sparse_csr` would compute this too, but it warns.
    indptr = torch.searchsorted(rows, torch.arange(shape[0] + 1, device=X.device))
    result_template = values.new_empty(0)
    if X.is_cpu:
        arrays = to_numpy(values), to_numpy(indices), to_numpy(indptr)
        return SparseBlocks(arrays, shape, _load_scipy_operations(), result_template)
    return SparseBlocks((values, indices, indptr), shape, _load_torch_operations(), result_template)


def _get_sparse_tensor_options(template: Any) -> dict[str, Any]:
    """torch warns if `check_invariants` is omitted, and sets its global flag to the value given."""
    import torch

    is_checking = torch.sparse.check_sparse_tensor_invariants.is_enabled()
    return {"device": template.device, "check_invariants": is_checking}


def _load_scipy_operations() -> SparseOperations:
    with FORK_LOCK:
        from scipy.sparse import csr_matrix

    return SparseOperations(csr_matrix)


@functools.cache
def _load_cupy_operations() -> SparseOperations:
    from cupyx.scipy.sparse import csr_matrix

    # A product with a transposed view would sum in a nondeterministic order.
    return make_sparse_operations(csr_matrix, lambda matrix: matrix.T.tocsr(), csr_matrix.toarray)


@functools.cache
def _load_torch_operations() -> SparseOperations:
    import torch

    def make_matrix(arrays: Any, shape: tuple[int, int]) -> Any:
        values, indices, indptr = arrays
        return torch.sparse_csr_tensor(
            indptr, indices, values, shape, **_get_sparse_tensor_options(values)
        )

    # torch warns once per process that CSR is in beta. Triggering that here means that no later
    # call needs `catch_warnings`, which is not thread-safe.
    with FORK_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        torch.zeros(1, 1, device="cpu").to_sparse_csr()
    return make_sparse_operations(
        make_matrix, lambda matrix: matrix.t().to_sparse_csr(), torch.Tensor.to_dense
    )
