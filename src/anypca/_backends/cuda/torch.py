"""The CUDA backend for torch tensors."""

import numpy as np
import torch
from torch import Tensor

from anypca._backends.cuda import make_cuda_backend
from anypca._backends.cuda.transfer import DeviceTransfer
from anypca._backends.torch import TORCH_BACKEND


def _supports_kernels(tensor: Tensor) -> bool:
    # For a subclass or a lazy negation, the memory does not hold the tensor's values.
    return type(tensor) is Tensor and not tensor.is_neg()


def _can_multiply_slabs(tensor: Tensor) -> bool:
    if tensor.dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(tensor.device) >= (8, 0)
    return tensor.dtype == torch.float16


def _get_cuda_stream(tensor: Tensor) -> tuple[int, int] | None:
    index = tensor.get_device()
    return None if torch.version.hip else (index, torch.cuda.current_stream(index).cuda_stream)


def _get_free_memory(tensor: Tensor) -> float:
    free, total = torch.cuda.mem_get_info(tensor.device)
    if torch.cuda.get_allocator_backend() == "pluggable":  # such as RMM, whose pool is opaque
        return total
    statistics = torch.cuda.memory_stats_as_nested_dict(tensor.device)  # flattening takes 0.25 ms
    reserved, allocated = (statistics[f"{name}_bytes"]["all"] for name in ("reserved", "allocated"))
    return float(free + reserved["current"] - allocated["current"])


def get_device_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def describe_device(tensor: Tensor) -> str:
    gpu = torch.cuda.get_device_properties(tensor.device)
    return (
        f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB, "
        f"CUDA {torch.version.cuda}"
    )


def create_transfer(device_index: int | None) -> DeviceTransfer:
    index = torch.cuda.current_device() if device_index is None else device_index
    device = torch.device("cuda", index)

    def allocate_pinned(size: int, dtype: str) -> np.ndarray:
        return torch.empty(size, dtype=getattr(torch, dtype), device="cpu", pin_memory=True).numpy()

    def allocate_on_device(size: int, dtype: str) -> Tensor:
        return torch.empty(size, dtype=getattr(torch, dtype), device=device)

    def copy_to_device(target: Tensor, source: np.ndarray, stream: torch.cuda.Stream) -> None:
        with torch.cuda.stream(stream):
            target.copy_(torch.from_numpy(source), non_blocking=True)

    def copy_to_host(target: np.ndarray, source: Tensor) -> None:
        torch.from_numpy(target).copy_(source, non_blocking=True)

    return DeviceTransfer(
        work_template=torch.empty(0, device=device),
        allocate_pinned=allocate_pinned,
        allocate_on_device=allocate_on_device,
        create_stream=lambda: torch.cuda.Stream(device),
        get_current_stream=lambda: torch.cuda.current_stream(device),
        create_event=torch.cuda.Event,
        copy_to_device=copy_to_device,
        copy_to_host=copy_to_host,
    )


BACKEND = make_cuda_backend(
    TORCH_BACKEND.replace(
        get_free_memory=_get_free_memory,
        synchronize=lambda tensor: torch.cuda.current_stream(tensor.device).synchronize(),
        is_capturing_graph=lambda: torch.cuda.is_current_stream_capturing(),
        get_cuda_stream=_get_cuda_stream,
        supports_kernels=_supports_kernels,
        multiply_slabs=lambda left, right: torch.bmm(left.mT, right, out_dtype=torch.float32),
        can_multiply_slabs=_can_multiply_slabs,
    ),
    lambda tensor: create_transfer(tensor.get_device()),
)
