"""The torch backend on any device: it disables reduced-precision modes and supports autograd."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from anypca._backends.arrays import Array, HostBlocks
from anypca._backends.base import GENERIC_BACKEND, ignore_float_errors
from anypca._backends.global_state import GlobalSetting, UndoStack

_HAS_FP32_PRECISION_FLAGS = torch.__version__ >= "2.9"


def _set_full_precision(undo_stack: UndoStack) -> None:
    backends: Any = torch.backends
    if backends.cuda.matmul.allow_fp16_accumulation:  # torch would refuse a float32 result
        undo_stack.append(partial(setattr, backends.cuda.matmul, "allow_fp16_accumulation", True))
        backends.cuda.matmul.allow_fp16_accumulation = False
    all_flags = (backends.cuda.matmul, backends.mkldnn.matmul) if _HAS_FP32_PRECISION_FLAGS else ()
    reduced_flags = [flags for flags in all_flags if flags.fp32_precision not in ("none", "ieee")]
    for flags in all_flags if reduced_flags else ():
        undo_stack.append(partial(_restore_precision, flags, flags.fp32_precision))
    # torch has two APIs for this setting, and its getters raise while they disagree.
    with suppress(RuntimeError):
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            undo_stack.append(partial(torch.set_float32_matmul_precision, precision))
            torch.set_float32_matmul_precision("highest")
    for flags in reduced_flags:
        flags.fp32_precision = "ieee"


def _restore_precision(flags: Any, precision: str) -> None:
    flags.fp32_precision = "none"  # an inherited value must stay inherited
    if flags.fp32_precision != precision:
        flags.fp32_precision = precision


FULL_PRECISION = GlobalSetting(_set_full_precision)


@contextmanager
def enter_torch_context(tensor: torch.Tensor) -> Iterator[None]:
    with (
        ignore_float_errors(tensor),
        FULL_PRECISION,
        torch.autocast(tensor.device.type, enabled=False),
        ExitStack() as stack,
    ):
        if torch.is_inference_mode_enabled():  # inference tensors break a later backward pass
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        yield


def get_tensor_view(tensor: torch.Tensor) -> Array:
    """Return a detached view: on a CPU, NumPy's, whose syrk is 3x as fast as torch's matmul."""
    if not tensor.is_cpu:
        return tensor.detach()
    if tensor.dtype == torch.bfloat16:
        return HostBlocks(tensor.detach())
    return tensor.numpy(force=True)


def copy_constant(tensor: torch.Tensor) -> np.ndarray:
    # Under torch.func every operation wraps its result, including those inside `Tensor.numpy`.
    return np.from_dlpack(torch.func.debug_unwrap(tensor.cpu())).copy()


def is_traced(tensor: torch.Tensor) -> bool:
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch.func.debug_unwrap(tensor) is not tensor
    )


def is_autograd_tracked(tensor: torch.Tensor) -> bool:
    return (
        (tensor.requires_grad and torch.is_grad_enabled())
        or is_traced(tensor)
        or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    )


def get_tensor_splitter(tensor: torch.Tensor, requires_grad: bool) -> Callable[..., Any] | None:
    is_recorded = is_autograd_tracked(tensor) or (requires_grad and torch.is_grad_enabled())
    return torch.split if is_recorded else None


class _ZeroWithIdentityGradient(torch.autograd.Function):
    """Zero in the forward pass, and the identity in the backward pass."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(tensor)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True is not supported: a fit has first derivatives only. "
                "Pass create_graph=False."
            )
        return gradient


TORCH_BACKEND = GENERIC_BACKEND.replace(
    enter_compute_context=enter_torch_context,
    get_compute_view=get_tensor_view,
    copy_constant=copy_constant,
    is_traced=is_traced,
    is_autograd_tracked=is_autograd_tracked,
    get_block_splitter=get_tensor_splitter,
    compute_qr_factor=lambda matrix: torch.linalg.qr(matrix, mode="r").R,
    cholesky=lambda matrix: torch.linalg.cholesky_ex(matrix).L,
    solve_lower=partial(torch.linalg.solve_triangular, upper=False),
    make_tangent=_ZeroWithIdentityGradient.apply,
)
