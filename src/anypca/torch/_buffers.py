"""How both layers keep their projection through refits, moves, casts, checkpoints and pickles."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from anypca._backends.arrays import Array, convert_like, supports_float64
from anypca._model.float16 import can_float16_represent_operands, can_float16_represent_scores
from anypca._model.state import ModelState
from anypca._options import Options, Target
from anypca._serialization.layers import LAYER_PICKLE_FORMAT, SENTINEL, WHITEN_CHOICES, Scalars
from anypca._serialization.legacy import migrate_layer_pickle
from anypca._serialization.schema import require_supported_format_version
from anypca.torch._recompute import Basis, BasisHistory

FLOAT32_RTOL, BFLOAT16_RTOL = 1e-6, 1e-2
# The layer computes these from the others, so state dicts from 0.3.0 and earlier load without them.
DERIVED_BUFFERS = ("_metadata", "shift", "_weight", "_bias")
LOSSY_CAST_MESSAGE = (
    "The float64 buffers of this {layer} were cast to {dtype}, which rounds its fit irreversibly. "
    "With FSDP, pass MixedPrecision(buffer_dtype=None) and build the model again. Do not cast a "
    "state dict: load it as saved, then call layer.to(dtype), which keeps the fit in float64."
)

Operands: TypeAlias = tuple[Tensor, Tensor, Tensor]  # scores = linear(x - shift, weight, bias)


class ProjectionBuffers(nn.Module):
    """Keeps the projection in float64 whatever the module's dtype, and derives its operands.

    Every buffer is persistent and floating-point, so libraries can copy, assign or average them
    without calling `load_state_dict`. `forward` must not wait for a device, so `dim`, the options
    and the flags are cached in attributes, which `_sync_with_buffers` updates.
    """

    _metadata: Tensor  # [SENTINEL, dim]
    encoder: Tensor  # (k, d)
    decoder: Tensor  # (k, d)
    mean: Tensor  # (2, d): a shift and a remainder
    shift: Tensor  # the mean in float32, which is subtracted before anything is rounded
    # Not `weight` and `bias`, which code that initializes a network would overwrite.
    _weight: Tensor  # the encoder in the module's dtype
    _bias: Tensor  # the projection of `shift` minus the mean

    def __init__(self, in_features: int, options: Options, dim: int) -> None:
        """The subclass registers its own buffers and then calls `reset_parameters`."""
        super().__init__()
        self.in_features, self._dim = operator.index(in_features), operator.index(dim)
        if self.in_features < 1:
            raise ValueError(f"in_features is {self.in_features}, but must be at least 1.")
        options.validate_shape(math.inf, self.in_features)
        self._options, self._history = options, BasisHistory()
        for name in ("_metadata", "encoder", "decoder", "mean"):
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))
        self.register_buffer("shift", torch.empty(0, dtype=torch.float32))
        self.register_buffer("_weight", torch.empty(0))
        self.register_buffer("_bias", torch.empty(0))

    @property
    def dim(self) -> int:
        """The feature axis."""
        return self._dim

    @dim.setter
    def dim(self, dim: int) -> None:
        self._dim = operator.index(dim)
        self._write_buffer("_metadata", np.array([SENTINEL, self._dim]))

    @property
    def _is_hf_initialized(self) -> bool:
        return bool(vars(self).get("_is_hf_initialized"))

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, value: bool) -> None:
        """`from_pretrained` sets this on each module last, and first on each tensor that it loads.

        It initializes the missing buffers of torch's own layers only. Those of this layer would be
        uninitialized memory, which may hold a freed layer's valid state.
        """
        vars(self)["_is_hf_initialized"] = value
        for buffer in self.buffers() if self._was_built_on_meta else ():
            if not getattr(buffer, "_is_hf_initialized", False):
                buffer.zero_()

    def reset_parameters(self) -> None:
        """Discard the fit and the statistics. The options stay."""
        self._history.save_basis(self._get_basis())
        self.dim = self._dim
        self._is_fitted = False
        self._was_built_on_meta = self.mean.is_meta  # until `_sync_with_buffers` finds data
        self._allows_float16_operands = self._allows_float16_scores = True
        for name, shape in self._get_initial_shapes().items():
            self._write_buffer(name, getattr(self, name).new_zeros(()).expand(shape))

    def train(self, mode: bool = True) -> Self:
        """Libraries that write to the buffers directly end with `eval()`, or leave it to users."""
        if not (mode and self.training):
            self._sync_with_buffers()
        return super().train(mode)

    def _get_initial_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the buffers' shapes. With a variance target, k is 0 until a fit."""
        d = self.in_features
        k = d if self._options.whiten == "zca" else self._options.target.n_components or 0
        matrices = dict.fromkeys(("encoder", "decoder", "_weight"), (k, d))
        return {**matrices, "mean": (2, d), "shift": (d,), "_bias": (k,)}

    def _sync_with_buffers(self) -> None:
        """Update the cached attributes from the buffers. It waits for a GPU."""
        is_traced = torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()
        if is_traced or not all(map(is_readable_buffer, self._buffers.values())):
            return
        self._require_float64_buffers()
        self._was_built_on_meta = False
        sentinel, dim = self._metadata.tolist()
        if has_metadata := self._matches_precision_sentinel(sentinel):
            self._dim = round(dim)
        else:
            self.dim = self._dim
        if self._read_state_buffers():
            return
        if has_metadata:
            raise ValueError(
                f"The buffers of this {type(self).__name__} are corrupt, or were saved by a newer "
                "anypca. Upgrade anypca, load another checkpoint, or call reset_parameters()."
            )
        self.reset_parameters()  # `from_pretrained` loaded a checkpoint that lacks this layer

    def _read_state_buffers(self) -> bool:
        """Read the subclass's buffers, and return whether they are valid.

        If they have changed, migrate any older format and call `_update_operands`: the operands
        may be missing, or may have been saved in another dtype.
        """
        raise NotImplementedError

    def _get_flags(self) -> Scalars:
        """Return the cached attributes that both layers store."""
        return {
            "is_fitted": self._is_fitted,
            "whiten": WHITEN_CHOICES.index(self._options.whiten),
            "allows_float16_operands": self._allows_float16_operands,
            "allows_float16_scores": self._allows_float16_scores,
        }

    def _set_flags(self, scalars: Scalars, **options: Any) -> None:
        """Invert `_get_flags`. A fit overrides the constructor's `whiten` and `options`.

        An averaged flag is a fraction: any fit counts, and float16 must suit every fit.
        """
        self._is_fitted = bool(scalars["is_fitted"] > 0)
        self._allows_float16_operands = math.isclose(scalars["allows_float16_operands"], 1)
        self._allows_float16_scores = math.isclose(scalars["allows_float16_scores"], 1)
        if self._is_fitted:
            whiten = WHITEN_CHOICES[round(scalars["whiten"])]
            self._options = replace(self._options, whiten=whiten, **options)

    def _matches_precision_sentinel(self, value: float) -> bool:
        """Return whether `value` is `SENTINEL`. Raise if it is `SENTINEL` rounded to 16 bits."""
        error = abs(value / SENTINEL - 1)
        if FLOAT32_RTOL < error < BFLOAT16_RTOL:
            raise ValueError(LOSSY_CAST_MESSAGE.format(layer=type(self).__name__, dtype="16 bits"))
        return error <= FLOAT32_RTOL

    def _require_float64_buffers(self) -> None:
        """FSDP assigns `buffer.data`, which bypasses `_apply`."""
        encoder: Any = self._buffers["encoder"]  # faster than `nn.Module.__getattr__`
        if (dtype := encoder.dtype) != torch.float64:
            raise ValueError(LOSSY_CAST_MESSAGE.format(layer=type(self).__name__, dtype=dtype))

    def _get_basis(self) -> Basis:
        return Basis(self.encoder, self.decoder, self.mean)

    def _write_projection(
        self, state: ModelState, encoder: np.ndarray, decoder: np.ndarray, weight_sum: float
    ) -> None:
        """Write a (d, k) `encoder` and a (k, d) `decoder`: those of `state`, perhaps rotated."""
        standardization, max_variance = state.standardization, float(state.spectrum.variances[0])
        variance = standardization.variance
        self._history.save_basis(self._get_basis())
        self._write_buffer("encoder", encoder.T)
        self._write_buffer("decoder", decoder)
        self._write_buffer("mean", np.stack([standardization.shift, standardization.remainder]))
        self._update_operands()
        self._allows_float16_operands = can_float16_represent_operands(
            encoder.T, variance, weight_sum
        )
        self._allows_float16_scores = can_float16_represent_scores(max_variance, bool(state.whiten))
        self._is_fitted = True

    def _update_operands(self) -> None:
        shift, _, bias = compute_operands(self.encoder, self.mean, torch.float32)
        self._write_buffer("shift", shift)
        self._write_buffer("_weight", self.encoder)
        self._write_buffer("_bias", bias)

    def _write_buffer(self, name: str, values: Array) -> None:
        """Write in place if the shape allows, because a CUDA graph replays fixed addresses."""
        buffer = getattr(self, name)
        with torch.inference_mode(False), torch.no_grad():
            if not isinstance(values, Tensor):
                values = convert_like(values, buffer)
            if buffer.shape != values.shape or buffer.is_inference():
                buffer = buffer.new_empty(values.shape)
                setattr(self, name, buffer)
            buffer.copy_(values)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every buffer follows a move, but only `_weight` and `_bias` follow a change of dtype."""
        weight, bias = self._weight, self._bias
        device_has_float64 = supports_float64(fn(self.shift[:0]))

        def convert_buffer(buffer: Tensor) -> Tensor:
            if buffer.dtype == torch.float64 and not device_has_float64:
                return buffer.cpu()
            result = fn(buffer)
            if result.dtype == buffer.dtype or buffer is weight or buffer is bias:
                return result
            return buffer.to(result.device)

        was_meta = all(buffer.is_meta for buffer in self.buffers())
        super()._apply(convert_buffer, recurse)  # type: ignore[no-untyped-call]
        if was_meta and not self._weight.is_meta:  # `to_empty`
            self.reset_parameters()
        elif self._is_fitted and not self._weight.is_meta:
            self._update_operands()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        self._require_float64_buffers()
        super()._save_to_state_dict(destination, prefix, *args)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        errors: list[str],
    ) -> None:
        saved = {
            name: state_dict[key] for name in self._buffers if (key := prefix + name) in state_dict
        }
        if mismatch := self._find_checkpoint_shape_mismatch(saved):
            name, expected_shape = mismatch
            errors.append(
                f"size mismatch for {prefix}{name}: the checkpoint has shape "
                f"{tuple(saved[name].shape)}, but the layer needs {expected_shape}."
            )
            return
        self._matches_precision_sentinel(read_first_value(saved.get("_metadata")))
        self._history.save_basis(self._get_basis())
        if saved and metadata.get("assign_to_params_buffers"):
            # Move and then copy, so that a later refit does not write to the checkpoint's tensors.
            device = next(iter(saved.values())).device
            with torch.inference_mode(False):
                self._apply(
                    lambda b: torch.empty_like(b, device=device) if b.is_meta else b.to(device)
                )
        optional_names = self._prepare_to_load(saved, state_dict, prefix)
        metadata = {**metadata, "assign_to_params_buffers": False}
        missing: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, metadata, strict, missing, unexpected_keys, errors
        )
        optional_names = () if "_metadata" in saved or not saved else optional_names
        missing_keys += [key for key in missing if key.removeprefix(prefix) not in optional_names]
        self._sync_with_buffers()
        self._update_operands()

    def _find_checkpoint_shape_mismatch(self, saved: dict[str, Tensor]) -> tuple[str, str] | None:
        """Raise for a newer format. Return the name and expected shape of a mismatched buffer."""
        raise NotImplementedError

    def _prepare_to_load(
        self, saved: dict[str, Tensor], state_dict: dict[str, Any], prefix: str
    ) -> tuple[str, ...]:
        """Resize buffers to `saved`. Return the names of those that older state dicts lack."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """Return plain data, so that a pickle names no private class.

        It stores the attributes' names: renaming one needs a new `LAYER_PICKLE_FORMAT`.
        """
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_history"]
        options = self._options
        state["_options"] = {
            "n_components": options.target.n_components,
            "variance": options.target.variance,
            "center": bool(options.center),
            "scale": bool(options.scale),
            "whiten": options.whiten,
        }
        return {**state, "_format": LAYER_PICKLE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.get("_format", 1)
        require_supported_format_version(
            version, LAYER_PICKLE_FORMAT, f"This {type(self).__name__}"
        )
        state = migrate_layer_pickle(state) if version < LAYER_PICKLE_FORMAT else state
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        del vars(self)["_format"]
        options = state["_options"]
        target = Target(options["n_components"], options["variance"])
        self._options = Options(target, options["center"], options["scale"], options["whiten"])
        self._history = BasisHistory()


def is_readable_buffer(buffer: Tensor | None) -> bool:
    """Return whether it has local values, unlike a meta tensor, a fake tensor or a DTensor."""
    return type(buffer) is Tensor and not buffer.is_meta


def read_first_value(saved: Tensor | None) -> float:
    """Return element 0 of a state dict's entry, or 0 if it is absent or has no data."""
    return float(saved[0]) if saved is not None and is_readable_buffer(saved) else 0.0


def compute_operands(encoder: Tensor, mean: Tensor, dtype: torch.dtype) -> Operands:
    """Return the operands in `dtype`, except the shift, which is at least float32."""
    shift = mean[0] if dtype == torch.float64 else mean.sum(0).float()
    return shift, encoder.to(dtype), (encoder @ (shift - mean[0] - mean[1])).to(dtype)
