"""The forward pass and its inverse, which both layers share."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from anypca._backends.torch import is_traced
from anypca._inputs.validation import check_width, reject_special_tensor
from anypca._model.float16 import FLOAT16_MAX
from anypca.torch._buffers import Operands, ProjectionBuffers, compute_operands
from anypca.torch._recompute import Basis

CPU_BLOCK_ELEMENTS = 1 << 20  # a block that stays in the cache
GPU_BLOCK_ELEMENTS = 1 << 26  # a block that hides the launch overhead


def require_tensor(value: Any, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}. Convert it first.")


def is_capturing_graph() -> bool:
    """Return whether a CUDA graph is being captured. A replay runs no Python, and so no fit."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class ProjectionLayer(ProjectionBuffers):
    """Projects in the dtype that suits the layer and its input."""

    _FIT_HINT = ""
    _OVERFLOW_MESSAGE = (
        f"Some scores exceed float16's largest value, {FLOAT16_MAX:,.0f}. Use bfloat16 or float32 "
        "for this layer, or fit it with scale=True or whiten=True."
    )
    __constants__ = ("_FIT_HINT", "_OVERFLOW_MESSAGE")

    def forward(self, x: Tensor) -> Tensor:
        """Map the `in_features` along `dim` to `out_features`."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._project_scripted(x)
        else:  # TorchScript compiles all that is not in this branch
            require_tensor(x, "x")
            self._require_fitted()
            rows = self._validate_input(x, "x", self.in_features)
            return self._restore_feature_axis(self._project(rows, *self._get_operands(rows)), x)

    @torch.jit.export
    def inverse(self, z: Tensor) -> Tensor:
        """Map scores back to features, in at least float32 so that the mean is not rounded."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            scores = self._validate_scripted_input(z, self.decoder.shape[0])
            return self._restore_feature_axis(self._decode(scores, self.decoder, self.mean), z)
        else:
            require_tensor(z, "z")
            self._require_fitted()
            scores = self._validate_input(z, "z", len(self.decoder))
            _, decoder, mean = self._record_pass_or_find_saved_basis(scores) or self._get_basis()
            with torch.autocast(z.device.type, enabled=False):
                return self._restore_feature_axis(self._decode(scores, decoder, mean), z)

    @torch.jit.unused
    def to_linear(self) -> nn.Linear:
        """Return the projection as a new `nn.Linear`, in the layer's dtype and on its device.

        It does not center first, so it loses precision if the mean is many deviations from zero.
        """
        self._require_fitted()
        layer = nn.Linear(self.in_features, len(self.encoder), device="meta")
        layer.weight = nn.Parameter(self.encoder.to(self._weight, copy=True))
        layer.bias = nn.Parameter(-(self.encoder @ self.mean.sum(0)).to(self._weight))
        return layer

    def _move_features_last(self, x: Tensor) -> Tensor:
        return x if self._dim == -1 or x.dim() < 2 else x.movedim(self._dim, -1)

    def _restore_feature_axis(self, result: Tensor, x: Tensor) -> Tensor:
        """Return `result` with its last axis moved to `dim`, and contiguous if `x` is."""
        if self._dim == -1 or x.dim() < 2:
            return result
        result = result.movedim(-1, self._dim)
        return result.contiguous() if x.is_contiguous() else result

    def _decode(self, z: Tensor, decoder: Tensor, mean: Tensor) -> Tensor:
        dtype = torch.float64 if self._needs_float64(z) else torch.float32
        centered = z.to(dtype) @ decoder.to(z.device, dtype, copy=True)
        return centered + mean.sum(0).to(z.device, dtype)

    def _needs_float64(self, x: Tensor) -> bool:
        return x.dtype == torch.float64 or self._weight.dtype == torch.float64

    def _should_avoid_float16(self, x: Tensor) -> bool:
        """Return whether to multiply in float32. A CPU always does, so that scores are checked."""
        return _is_host_readable(x) or not self._allows_float16_operands

    def _record_pass_or_find_saved_basis(self, x: Tensor) -> Basis | None:
        return None if is_traced(x) else self._history.record_pass_or_find_saved_basis(x)

    def _get_operands(self, x: Tensor) -> Operands:
        shift, weight, bias = self.shift, self._weight, self._bias
        earlier_basis, dtype = self._record_pass_or_find_saved_basis(x), weight.dtype
        if x.dtype == torch.float64:
            dtype = torch.float64
        elif dtype == torch.float16 and self._should_avoid_float16(x):
            dtype = torch.float32
        if earlier_basis or dtype != weight.dtype or dtype == torch.float64:
            encoder, _, mean = earlier_basis or self._get_basis()
            operands = compute_operands(encoder, mean, dtype)
            shift, weight, bias = (operand.to(shift.device) for operand in operands)
        # A refit, or DDP's broadcast, writes to the buffers while a backward pass may need them.
        return shift, weight.clone() if x.requires_grad else weight, bias

    def _project(self, x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        layer_dtype, autocast_dtype = self._weight.dtype, _get_autocast_dtype(x)
        if weight.dtype == torch.float64 or torch.float16 not in (layer_dtype, autocast_dtype):
            return _project_in_blocks(x, shift, weight, bias)
        dtype = autocast_dtype or layer_dtype
        if dtype == torch.float16 and not (self._allows_float16_scores or _is_host_readable(x)):
            raise ValueError(self._OVERFLOW_MESSAGE)
        if not self._should_avoid_float16(x):
            return _project_in_blocks(x, shift, weight, bias).to(dtype)
        with torch.autocast(x.device.type, enabled=False):
            scores = _project_in_blocks(x, shift, weight, bias)
        if dtype == torch.float16 and _is_host_readable(x):
            magnitudes = abs(scores.detach().numpy())  # an infinity from the input is no error
            if ((magnitudes > FLOAT16_MAX) & (magnitudes < math.inf)).any():
                raise ValueError(self._OVERFLOW_MESSAGE)
        return scores.to(dtype)

    def _project_scripted(self, x: Tensor) -> Tensor:
        """Run the forward pass in the subset of Python that TorchScript compiles."""
        rows = self._validate_scripted_input(x, self.in_features)
        dtype = torch.float64 if self._needs_float64(rows) else self._weight.dtype
        if dtype == torch.float16 and not self._allows_float16_scores:
            raise ValueError(self._OVERFLOW_MESSAGE)
        shift, weight, bias = self.shift, self._weight, self._bias
        if dtype == torch.float64:
            shift, weight, bias = compute_operands(self.encoder, self.mean, dtype)
        elif dtype == torch.float16 and not self._allows_float16_operands:
            shift, weight, bias = compute_operands(self.encoder, self.mean, torch.float32)
        scores = _project_block(rows, shift, weight, bias)
        return self._restore_feature_axis(scores if weight.dtype == dtype else scores.to(dtype), x)

    def _validate_scripted_input(self, tensor: Tensor, size: int) -> Tensor:
        if not self._is_fitted:
            raise RuntimeError("The layer was scripted before its fit. " + self._FIT_HINT)
        rows = self._move_features_last(tensor)
        if rows.shape[-1] != size:
            raise ValueError(f"dim={self._dim} has size {rows.shape[-1]}, but needs {size}.")
        return rows

    def __prepare_scriptable__(self) -> Self:
        """`torch.jit.script` calls this before it copies the cached attributes."""
        self._sync_with_buffers()
        return self

    # The decorator makes dynamo run it eagerly, at trace time.
    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def _sync_if_unfitted(self) -> None:
        """`AveragedModel` or `torch.distributed.checkpoint` may have written a fit in place."""
        if not self._is_fitted:
            self._sync_with_buffers()

    def _require_fitted(self) -> None:
        self._sync_if_unfitted()
        self._require_float64_buffers()
        if not self._is_fitted:
            raise RuntimeError(f"This {type(self).__name__} is not fitted yet. {self._FIT_HINT}")

    def _validate_input(self, tensor: Tensor, name: str, size: int) -> Tensor:
        """Return `tensor` with its feature axis last, which must have length `size`."""
        # A DTensor works if `distribute_module` has made the buffers DTensors too.
        is_special = type(tensor) is not Tensor or tensor.is_nested or tensor.is_quantized
        if (is_special or tensor.is_mkldnn) and not hasattr(self.shift, "full_tensor"):
            reject_special_tensor(tensor, name)
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} is sparse. Pass {name}.to_dense(), or use model.transform.")
        rows = self._move_features_last(tensor)
        description = name if rows is tensor else f"With dim {self._dim} moved last, {name}"
        check_width(rows, size, description, "features" if name == "x" else "components")
        return rows


def _get_autocast_dtype(x: Tensor) -> torch.dtype | None:
    device_type = "cpu" if x.is_cpu or x.is_meta else x.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def _is_host_readable(x: Tensor) -> bool:
    """Return whether values can be read without waiting for a device or breaking a graph."""
    return x.is_cpu and not is_traced(x) and type(x) in (Tensor, nn.Parameter)


def _project_block(x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return linear((x - shift).to(weight.dtype), weight, bias)


def _project_in_blocks(x: Tensor, *operands: Tensor) -> Tensor:
    """Split a large `x`, so that centering does not copy it whole. A compiler fuses that."""
    max_elements = CPU_BLOCK_ELEMENTS if x.is_cpu else GPU_BLOCK_ELEMENTS
    if is_traced(x) or x.ndim < 2 or x.numel() <= max_elements:
        return _project_block(x, *operands)
    blocks = x.split(max(max_elements * len(x) // x.numel(), 1))
    return torch.cat([_project_block(block, *operands) for block in blocks])
