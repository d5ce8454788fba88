"""Views of the same memory as a `cuda` tensor and as a CPU tensor.

The `cuda` tensors are plain `torch.Tensor`s, because fused kernels do not take subclasses.
"""

import functools

import torch
from torch import Tensor

aten, CPU = torch.ops.aten, torch.device("cpu")


def make_dispatch_keys(name):
    return torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name))


CPU_DISPATCH_KEYS = make_dispatch_keys("CPU")


class _WrapperTensor(Tensor):
    """torch creates such a tensor on any device without allocating, and its alias is plain."""

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        return NotImplemented


def to_host(tensor):
    if not tensor.is_cuda:
        return tensor
    if tensor.layout != torch.strided:
        return _move_sparse(tensor, to_host, CPU)
    return _alias_storage(torch.empty(0, dtype=tensor.dtype, device=CPU), tensor)


def to_device(tensor, device):
    if tensor.layout != torch.strided:
        return _move_sparse(tensor, lambda part: to_device(part, device), device)
    return _alias_storage(aten.alias.default(_make_wrapper(tensor.dtype, device)), tensor)


@functools.cache
def _make_wrapper(dtype, device):
    with torch.inference_mode(False):
        return Tensor._make_wrapper_subclass(_WrapperTensor, (0,), dtype=dtype, device=device)


def propagate_resize(on_device, host):
    """Update `on_device` if an operator has resized its view `host`."""
    if on_device.layout == torch.strided and _get_extent(on_device) != _get_extent(host):
        _alias_storage(on_device, host)


def _get_extent(tensor):
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _alias_storage(target, source):
    memory = source.untyped_storage()
    if target.is_cpu and hasattr(memory, "owner"):
        shared = memory.owner  # which, unlike a borrowed address, can be resized
    else:
        wrap_pointer = torch._C._construct_storage_from_data_pointer
        shared = wrap_pointer(memory.data_ptr(), target.device, memory.nbytes())
        shared.owner = memory
    geometry = source.storage_offset(), source.shape, source.stride()
    aten.set_.source_Storage_storage_offset.redispatch(CPU_DISPATCH_KEYS, target, shared, *geometry)
    torch._C._set_neg(target, source.is_neg())
    return target


def _move_sparse(tensor, move, device):
    options = {"size": tensor.shape, "device": device, "check_invariants": False}
    if tensor.layout == torch.sparse_coo:
        parts = map(move, (tensor._indices(), tensor._values()))
        return torch.sparse_coo_tensor(*parts, is_coalesced=tensor.is_coalesced(), **options)
    if tensor.layout == torch.sparse_csr:
        indices = tensor.crow_indices(), tensor.col_indices()
    else:
        indices = tensor.ccol_indices(), tensor.row_indices()
    parts = map(move, (*indices, tensor.values()))
    return torch.sparse_compressed_tensor(*parts, layout=tensor.layout, **options)
