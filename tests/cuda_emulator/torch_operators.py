"""A CUDA kernel for each of torch's operators: its CPU kernel, on the same memory."""

from contextlib import contextmanager
from functools import partial

import torch

from tests.cuda_emulator import emulator, streams, trace
from tests.cuda_emulator.torch_memory import (
    CPU,
    aten,
    make_dispatch_keys,
    propagate_resize,
    to_device,
    to_host,
)

# These only change metadata, so their CPU kernels take `cuda` tensors as they are.
METADATA_OPERATORS = {
    *("set_", "is_set_to", "sparse_dim", "dense_dim", "_nnz", "is_coalesced", "_coalesced_"),
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors"),
}
ALLOCATION_OPERATORS = {"empty", "empty_strided", "resize_"}
INDEXING_OPERATORS = {"index", "_index_put_impl_"}
# Each of these reads cuSOLVER's status back.
SOLVER_OPERATORS = {"_linalg_eigh", "_linalg_svd"}
DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

capturing_graphs = []  # the steps of each graph that is being captured


def register_kernels(library):
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, full = name.partition("::")
        base, _, overload = full.partition(".")
        for kind in ("", "Sparse", "SparseCsr") if namespace == "aten" else ():
            if torch._C._dispatch_has_kernel_for_dispatch_key(name, f"{kind}CPU"):
                operator = getattr(getattr(aten, base), overload or "default")
                if operator.is_view or base in METADATA_OPERATORS or (kind and base == "empty"):
                    kernel = partial(_redispatch_to_cpu, operator, make_dispatch_keys(f"{kind}CPU"))
                else:
                    kernel = partial(
                        run_operator, base, _make_python_callable(operator), operator.tags
                    )
                library.impl(operator, kernel, f"{kind}CUDA")
    library.impl(
        aten.bmm.dtype, partial(run_operator, "bmm.float16", _multiply_on_tensor_cores, ()), "CUDA"
    )
    library.impl(aten.copy_.default, _copy_tensor, "CUDA")


@contextmanager
def disable_dispatch_modes():
    """Disable modes, autocast and autograd, which have already processed this operator."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def _map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) is dict:
        return {key: _map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    return value


def _redispatch_to_cpu(operator, cpu_keys, *arguments, **options):
    with disable_dispatch_modes():
        return operator.redispatch(cpu_keys, *arguments, **options)


def _make_python_callable(operator):
    takes_tensor = [isinstance(item.type, torch.TensorType) for item in operator._schema.arguments]

    def call(*arguments, **options):
        if operator is aten._efficientzerotensor.default:  # it would have no memory to share
            return aten.zeros(*arguments, **options)
        # A number passed for a tensor arrives as a number, which may need another overload.
        has_numbers = any(
            expects_tensor and not torch.is_tensor(value)
            for expects_tensor, value in zip(takes_tensor, arguments, strict=False)
        )
        packet = operator.overloadpacket
        other = has_numbers and not torch._C._should_allow_numbers_as_tensors(packet.__name__)
        return (packet if other else operator)(*arguments, **options)

    return call


def run_operator(name, function, tags, /, *arguments, **options):
    with disable_dispatch_modes():
        _map_tensors((tensors := []).append, (arguments, options))
        checked = [arguments[0], *arguments[2:3]] if name in INDEXING_OPERATORS else tensors
        device = _get_common_device(name, checked, options.get("device"))
        if _requires_synchronization(name, tags, arguments):
            streams.get_current_stream().synchronize(name)
        if name not in ALLOCATION_OPERATORS:
            trace.record_launch(name, map(_describe_operand, tensors))
            if streams.get_current_stream() is not streams.DEFAULT_STREAM:
                # A kernel follows the copies on its own stream.
                streams.get_current_stream().execute_pending()

        hosts = {id(tensor): to_host(tensor) for tensor in tensors}
        arguments, options = _map_tensors(lambda tensor: hosts[id(tensor)], (arguments, options))
        if "device" in options:
            options["device"] = CPU
        step = partial(function, *arguments, **options)
        result = step()
        if capturing_graphs and name not in ALLOCATION_OPERATORS:
            capturing_graphs[-1].append((step, result))
        originals = {id(hosts[id(tensor)]): tensor for tensor in tensors}
        for tensor in tensors:
            propagate_resize(tensor, hosts[id(tensor)])
        return _map_tensors(
            lambda host: originals[id(host)] if id(host) in originals else to_device(host, device),
            result,
        )


def _get_common_device(name, tensors, requested):
    devices = {item.device for item in tensors if item.is_cuda or item.ndim}
    if len(devices) > 1 and name != "copy_":
        raise RuntimeError(f"Expected all tensors to be on the same device in {name}: {devices}")
    device = requested or next(item for item in devices if item.type == "cuda")
    if (device.index or 0) >= torch.cuda.device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def _requires_synchronization(name, tags, arguments):
    if name in INDEXING_OPERATORS:
        indices = [item for item in arguments[1] if item is not None]
        return any(item.is_cpu or item.dtype == torch.bool for item in indices)
    return name in SOLVER_OPERATORS or bool(DATA_DEPENDENT_TAGS.intersection(tags))


def _describe_operand(tensor):
    return trace.Operand(tuple(tensor.shape), tensor.layout == torch.strided and tensor.data_ptr())


def _copy_tensor(target, source, non_blocking=False):
    stream, is_transfer = (
        streams.get_current_stream(),
        target.is_cuda != source.is_cuda and target.numel(),
    )
    if is_transfer and not non_blocking:
        stream.synchronize("copy to the GPU" if target.is_cuda else "copy to the host")
    elif is_transfer and (target.is_cpu or stream is not streams.DEFAULT_STREAM):
        with disable_dispatch_modes():
            values = to_host(source).clone() if source.is_cuda else source
            stream.enqueue(partial(to_host(target).copy_, values))
        return target
    return run_operator("copy_", aten.copy_.default, (), target, source)


def _multiply_on_tensor_cores(left, right, dtype):
    assert (left.dtype, left.itemsize, dtype) == (right.dtype, 2, torch.float32)
    if left.dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        raise RuntimeError("bfloat16 with a float32 output needs compute capability 8.0")
    assert left.stride(1) == right.stride(2) == 1, "torch would copy these for cuBLAS"
    return torch.from_numpy(emulator.multiply_slabs(left.mT.float().numpy(), right.float().numpy()))
