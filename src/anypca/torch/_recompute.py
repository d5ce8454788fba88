"""Activation checkpointing runs a forward pass again, and the basis may have changed since."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

# Forward passes that await their backward pass. Each may hold a basis, so their number is limited.
MAX_PENDING_PASSES = 128
# A retained graph can be recomputed again, so a pass is kept for this many further ones.
RECENT_PASS_COUNT = 8
_MODULE_TRACKER = ModuleTracker()


class Basis(NamedTuple):
    """A layer's projection, in float64."""

    encoder: Tensor
    decoder: Tensor
    mean: Tensor


@dataclass
class _ForwardPass:
    signature: object  # the input's shape, dtype and device
    digest: Tensor
    basis: Basis | None = None  # None while it is the layer's current one
    is_recomputed: bool = False


def is_recomputing() -> bool:
    return bool(_MODULE_TRACKER.is_bw)


class BasisHistory:
    """The basis of each checkpointed forward pass through a layer.

    torch does not say which pass it is recomputing, so each is identified by its input.
    """

    def __init__(self) -> None:
        self._passes: list[_ForwardPass] = []

    def record_pass_or_find_saved_basis(self, x: Tensor) -> Basis | None:
        """Record a checkpointed pass, or return the earlier basis that a recomputed one used."""
        if is_recomputing():
            return self._find_basis(x) if self._passes and x.numel() else None
        if _is_in_activation_checkpoint() and x.numel():
            older, recent = self._passes[:-RECENT_PASS_COUNT], self._passes[-RECENT_PASS_COUNT:]
            pending = [entry for entry in older if not entry.is_recomputed]
            current = _ForwardPass(_get_shape_dtype_and_device(x), _compute_digest(x))
            self._passes = [*pending, *recent, current][-MAX_PENDING_PASSES:]
        return None

    def save_basis(self, basis: Basis) -> None:
        """Copy the current `basis` for the passes that used it. Call it before that changes."""
        if entries := [entry for entry in self._passes if entry.basis is None]:
            snapshot = Basis(*(matrix.clone() for matrix in basis))
            for entry in entries:
                entry.basis = snapshot

    def _find_basis(self, x: Tensor) -> Basis | None:
        matches = [
            entry for entry in self._passes if entry.signature == _get_shape_dtype_and_device(x)
        ]
        may_have_evicted = len(self._passes) == MAX_PENDING_PASSES
        # Comparing inputs makes the host wait for a GPU, so it is done only if it can matter.
        if may_have_evicted or any(entry.basis for entry in matches):
            digest = _compute_digest(x)
            norms = [(entry.digest - digest).abs().sum() for entry in matches]
            distances = torch.stack(norms).tolist() if norms else []
            # The nearest is accepted, since a GPU may not repeat its rounding exactly.
            nearest = 0 if may_have_evicted else min(distances)
            matches = [entry for i, entry in enumerate(matches) if distances[i] == nearest]
        elif not matches:
            return None
        matches = [entry for entry in matches if not entry.is_recomputed] or matches[-1:]
        if len({id(entry.basis) for entry in matches}) != 1:
            raise RuntimeError(
                "Activation checkpointing is recomputing a batch, and the layer cannot identify "
                "its original basis: the same batch came before and after a change of basis, or "
                f"over {MAX_PENDING_PASSES} passes await their backward pass. Call the layer "
                "outside the checkpointed function, or run each backward pass before the next "
                "forward pass."
            )
        matches[-1].is_recomputed = True
        return matches[-1].basis


def _is_in_activation_checkpoint() -> bool:
    if not torch.is_grad_enabled():
        # The reentrant form runs inside an autograd.Function, which turns off forward mode too.
        return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    try:  # the other form sets hooks, and torch refuses to disable hooks that are set
        with torch.autograd.graph.disable_saved_tensors_hooks("Hooks are set."):
            return False
    except RuntimeError:
        return True


def _get_shape_dtype_and_device(x: Tensor) -> object:
    return x.shape, x.dtype, x.device


def _compute_digest(x: Tensor) -> Tensor:
    """Return the column sums, and two rows, which distinguish centered or reordered batches."""
    rows = x.detach().reshape(-1, x.shape[-1])
    sums = rows.sum(0, dtype=torch.promote_types(x.dtype, torch.float32))
    return torch.stack([sums, rows[0], rows[-1]]).nan_to_num(0.0, 0.0, 0.0)
