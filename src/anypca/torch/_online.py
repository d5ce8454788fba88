"""A layer that follows drifting features, as batch normalization does."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anypca._backends import enter_compute_context
from anypca._backends.arrays import Array, FloatDtype, get_working_dtype, to_numpy
from anypca._inputs import to_source
from anypca._options import Options, Target, Whiten
from anypca._pca import compute_pca
from anypca._serialization import layers, legacy
from anypca._serialization.layers import Scalars
from anypca._serialization.schema import require_supported_format_version
from anypca._stats.moments import MomentStatistics
from anypca._streaming.accumulator import StatisticsSource
from anypca._streaming.decaying import DecayingAccumulator
from anypca.torch._buffers import DERIVED_BUFFERS, Operands, is_readable_buffer, read_first_value
from anypca.torch._distributed import (
    RankAndSize,
    gather_from_ranks,
    get_rank_and_size,
    has_checkpoint_from_every_rank,
    has_other_ranks,
    merge_across_ranks,
)
from anypca.torch._projection import ProjectionLayer, is_capturing_graph, require_tensor
from anypca.torch._recompute import is_recomputing

# The stages, which are stored. The basis is refreshed at every step while each adds directions,
# and then at doubling intervals while a component has no variance or a column's scale is uncertain.
RANK_DEFICIENT, WARMUP, STEADY = range(3)
# In this many rows, a column that is nonzero in 1 row of 200 has about 10 nonzero values.
MIN_ROWS_TO_SCALE = 2000


class OnlinePCA(ProjectionLayer):
    """Updates its statistics in `train()`, and is frozen in `eval()`.

    Each new basis is rotated to match the last, so later layers see no sign flips or swaps. The
    outputs therefore span the principal subspace, but are **not ordered** by variance.

    Parameters
    ----------
    momentum : float in (0, 1]
        Each batch multiplies the weight of all earlier rows by `1 - momentum`.
    dim : int
        The feature axis: 1 for (B, C, H, W).
    refresh_every : int
        The basis is computed at the first step and at each multiple of this, and more often while
        there have been few rows.
    """

    __module__ = "anypca.torch"  # so that pickles outlive any private module
    __jit_unused_properties__ = ("_is_hf_initialized", "dim", "momentum")
    __constants__ = (*ProjectionLayer.__constants__, "_FROZEN_MESSAGE")  # type: ignore[assignment]

    _FIT_HINT = "Pass it a batch in train() mode first, or load a state dict."
    _FROZEN_MESSAGE = (
        "OnlinePCA cannot learn in a CUDA graph, a traced, scripted or exported module, or a "
        "replica made by nn.DataParallel. Call eval() on it first, or train it outside those."
    )

    # The counters and statistics. Training updates a per-rank copy in attributes, which DDP's
    # broadcast cannot overwrite, and writes it here at each refresh and in `state_dict`.
    _extra_state: Tensor

    def __init__(
        self,
        in_features: int,
        n_components: int,
        *,
        momentum: float = 0.01,
        refresh_every: int = 50,
        scale: bool = False,
        whiten: Whiten = False,
        dim: int = -1,
    ) -> None:
        if n_components is None:
            raise TypeError("n_components is None, but the layers after OnlinePCA need its size.")
        options = Options(Target.from_arguments(n_components, None), True, scale, whiten)
        if not 0 < momentum <= 1:
            raise ValueError(f"momentum is {momentum}, but must be in (0, 1], such as 0.01.")
        if not isinstance(refresh_every, int) or refresh_every < 1:
            raise ValueError(f"refresh_every is {refresh_every!r}, but must be a positive integer.")
        super().__init__(in_features, options, dim)
        self.register_buffer("_extra_state", torch.empty(0, dtype=torch.float64))
        self.refresh_every = refresh_every
        self._decay = 1 - momentum
        self.reset_parameters()
        self.out_features = len(self.encoder)

    @property
    def momentum(self) -> float:
        return 1 - self._decay

    def reset_parameters(self) -> None:
        """Discard the basis and the statistics. The options stay."""
        super().reset_parameters()
        vars(self).pop("_legacy_rows", None)
        self._accumulator = DecayingAccumulator(self._decay)
        self._merged: MomentStatistics | None = None  # of all ranks' rows, at the last refresh
        self._step_count, self._stage = 0, RANK_DEFICIENT
        self._origin: RankAndSize | None = None  # of a loaded checkpoint, until the next step
        self._has_resumed, self._check_buffers_at_next_step = False, True
        self._write_state_buffer()

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            if self.training:
                raise RuntimeError(self._FROZEN_MESSAGE)
            return self._project_scripted(x)
        else:  # TorchScript compiles all that is not in this branch
            if not self.training:
                return super().forward(x)
            if torch.compiler.is_exporting():
                raise RuntimeError(self._FROZEN_MESSAGE)
            require_tensor(x, "x")
            rows, operands = self._run_training_step(x)
            return self._restore_feature_axis(self._project(rows, *operands), x)

    def extra_repr(self) -> str:
        dim = "" if self.dim == -1 else f", dim={self.dim}"
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"momentum={self.momentum:g}, refresh_every={self.refresh_every}{dim}"
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_training_step(self, x: Tensor) -> tuple[Tensor, Operands]:
        """Update the statistics. Return `x` with its features last, and the operands for it."""
        is_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        if is_tracing or is_capturing_graph() or getattr(self, "_is_replica", False):
            raise RuntimeError(self._FROZEN_MESSAGE)
        self._require_float64_buffers()
        if self._check_buffers_at_next_step:
            self._sync_with_buffers()
            self._check_buffers_at_next_step = False
        x = self._validate_input(x, "x", self.in_features)
        if not is_recomputing():
            with enter_compute_context(x), torch.no_grad():
                if not self._has_resumed:
                    self._accumulator.statistics = self._select_resumed_statistics()
                    self._origin, self._has_resumed = None, True
                if x.numel():
                    rows = x.detach().reshape(-1, self.in_features)
                    self._accumulator.add_batch(rows, scale=self._options.scale)
                self._step_count += 1
                if self._is_refresh_due():
                    self._refresh_basis(get_working_dtype(x))
        return x, self._get_operands(x)

    def _select_resumed_statistics(self) -> MomentStatistics | None:
        """Return this rank's part of the loaded rows, so that the next merge counts each once."""
        local = self._accumulator.flush_rows()
        step_counts = gather_from_ranks(self._step_count)
        if len(set(step_counts)) > 1:  # they would refresh at different steps, and deadlock
            raise RuntimeError(
                f"The ranks' OnlinePCA layers have taken {step_counts} steps. "
                "Load the checkpoint on every rank."
            )
        origins: list[Any] = gather_from_ranks(self._origin)
        if not all(origins):  # some rank loaded nothing
            return local
        rank, size = get_rank_and_size()
        if has_checkpoint_from_every_rank(
            origins
        ):  # ranks that loaded the same checkpoint split its rows
            index, copy_count = origins[:rank].count(self._origin), origins.count(self._origin)
            return local and local.get_part_for_rank(index, copy_count)
        # Some ranks' rows since the last refresh are lost, and the others would be biased.
        return self._merged and self._merged.get_part_for_rank(rank, size)

    def _is_refresh_due(self) -> bool:
        if self._stage == RANK_DEFICIENT or self._step_count % self.refresh_every == 0:
            return True
        return self._stage == WARMUP and self._step_count.bit_count() == 1

    def _refresh_basis(self, working_dtype: FloatDtype) -> None:
        accumulator = self._accumulator
        if merged := merge_across_ranks(accumulator.flush_rows()):
            # Each rank keeps an equal part of the history, so that the next merge counts it once.
            accumulator.statistics = merged.get_part_for_rank(*get_rank_and_size())
            self._merged = merged
            if merged.counts.has_positive_dof:
                self._fit_statistics(merged, working_dtype)
        skipped_count, accumulator.skipped_batch_count = accumulator.skipped_batch_count, 0
        self._write_state_buffer()
        if skipped_count:
            warnings.warn(
                f"OnlinePCA left {skipped_count} non-finite batch(es) out of its statistics. "
                "Check the layers before it for NaN, infinity or overflow.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _fit_statistics(self, statistics: MomentStatistics, working_dtype: FloatDtype) -> None:
        k, counts = self._options.target.n_components or 0, statistics.counts
        template = to_source(self.mean).work_template  # so that the layer's device does the work
        # Rows of zero weight pad the count, so that the fit has k components from the first batch.
        padded = statistics._replace(counts=counts._replace(n_samples=max(counts.n_samples, k)))
        source = StatisticsSource(padded.to_device(template), working_dtype, template)
        state = compute_pca(source, self._options).state
        encoder, decoder = state.compute_encoder(), state.compute_decoder()
        if self._is_fitted and state.whiten != "zca":  # whose scores do not depend on the basis
            # This is the old scores in terms of the new. Its polar factor is the closest rotation.
            left, _, right = np.linalg.svd(decoder @ to_numpy(self.encoder).T)
            rotation = left @ right
            encoder, decoder = encoder @ rotation, rotation.T @ decoder
        self._write_projection(state, encoder, decoder, counts.weight_sum)
        has_uncertain_scale = self._options.scale and counts.n_samples < MIN_ROWS_TO_SCALE
        if counts.n_samples <= k:
            self._stage = RANK_DEFICIENT
        else:
            has_zero_variance = state.spectrum.variances[-1] == 0
            self._stage = WARMUP if has_zero_variance or has_uncertain_scale else STEADY

    def _get_initial_shapes(self) -> dict[str, tuple[int, ...]]:
        length = layers.compute_online_state_length(self.in_features)
        return {**super()._get_initial_shapes(), "_extra_state": (length,)}

    def _write_state_to_vector(self, vector: Array) -> None:
        """Write the counters and the flushed statistics to an array or a tensor."""
        rank, world_size = self._origin or get_rank_and_size()
        scalars = {
            **self._get_flags(),
            "step_count": self._step_count,
            "skipped_batch_count": self._accumulator.skipped_batch_count,
            "stage": self._stage,
            "scale": self._options.scale,
            "n_components": self._options.target.n_components,
            "rank": rank,
            "world_size": world_size,
        }
        statistics = [self._accumulator.statistics, self._merged]
        layers.write_online_vector(vector, scalars, statistics, self.in_features)

    def _write_state_buffer(self) -> None:
        self._fingerprint: list[float] | None = None  # of `_extra_state`, as last written
        if not is_readable_buffer(self._extra_state):
            return
        if self._extra_state.is_inference():
            self._write_buffer("_extra_state", self._extra_state)
        self._write_state_to_vector(self._extra_state)
        self._fingerprint = layers.read_online_fingerprint(self._extra_state, self.in_features)

    def _read_state_buffers(self) -> bool:
        # Not in `__setstate__`, since `torch.load` may fill tensors after that returns.
        if rows := vars(self).pop("_legacy_rows", None):
            statistics, skipped_count = legacy.merge_legacy_rows(rows, self._accumulator.statistics)
            self._accumulator.statistics = statistics
            self._accumulator.skipped_batch_count += skipped_count
        vector, d = self._extra_state, self.in_features
        if legacy.is_legacy_online_vector(vector, d):
            self._restore_state(legacy.migrate_online_vector(self._buffers, self._options))
        elif self._fingerprint == layers.read_online_fingerprint(vector, d):
            return True
        elif not layers.is_valid_online_vector(vector, d):
            return False
        elif self._has_resumed and has_other_ranks():
            # Ranks that are training must not reload independently: their collectives would differ.
            self._restore_options(layers.decode_online_scalars(vector))
        else:
            self._restore_state(vector)
        self._update_operands()
        return True

    def _restore_options(self, scalars: Scalars) -> None:
        target = Target(round(scalars["n_components"]), None)
        self._set_flags(scalars, target=target, scale=bool(round(scalars["scale"])))

    def _restore_state(self, vector: Array) -> None:
        """Invert `_write_state_to_vector`, and rewrite `_extra_state`."""
        scalars = layers.decode_online_scalars(vector)
        local, self._merged = layers.decode_online_statistics(vector)
        skipped_count = round(scalars["skipped_batch_count"])
        self._accumulator = DecayingAccumulator(self._decay, local, skipped_count)
        self._step_count, self._stage = round(scalars["step_count"]), round(scalars["stage"])
        self._origin = round(scalars["rank"]), round(scalars["world_size"])
        self._has_resumed, self._check_buffers_at_next_step = False, True
        self._restore_options(scalars)
        if self._extra_state.shape != vector.shape:
            self._write_buffer("_extra_state", self.mean.new_zeros(()).expand(vector.shape))
        self._write_state_buffer()

    def _flush_state(self) -> None:
        self._sync_with_buffers()
        self._accumulator.flush_rows()
        self._write_state_buffer()

    def set_extra_state(self, state: Tensor) -> None:
        """transformers calls this for the key `_extra_state`, instead of assigning the buffer."""
        if self._extra_state.is_meta and not state.is_meta:
            self._extra_state = state
            vars(state)["_is_hf_initialized"] = True  # as transformers marks other loaded buffers

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        self._flush_state()
        self._check_buffers_at_next_step = True  # the caller may load into the returned tensors
        super()._save_to_state_dict(destination, prefix, *args)

    def _find_checkpoint_shape_mismatch(self, saved: dict[str, Tensor]) -> tuple[str, str] | None:
        version = round(read_first_value(saved.get("_extra_state")))
        require_supported_format_version(version, layers.ONLINE_FORMAT, "This checkpoint")
        if "encoder" in saved and saved["encoder"].shape != self.encoder.shape:
            return "encoder", str(tuple(self.encoder.shape))
        return None

    def _prepare_to_load(
        self, saved: dict[str, Tensor], state_dict: dict[str, Any], prefix: str
    ) -> tuple[str, ...]:
        if (vector := saved.get("_extra_state")) is not None:
            self._fingerprint, self._has_resumed = None, False
            if legacy.is_legacy_online_vector(vector, self.in_features):
                self._write_buffer("_extra_state", vector)
        return DERIVED_BUFFERS

    def __getstate__(self) -> dict[str, Any]:
        """An array replaces `_extra_state`: `torch.load` may fill tensors after `__setstate__`."""
        self._flush_state()
        state = super().__getstate__()
        del state["_accumulator"], state["_merged"]
        vector = np.empty(layers.compute_online_state_length(self.in_features))
        self._write_state_to_vector(vector)
        buffers = {name: buffer for name, buffer in self._buffers.items() if name != "_extra_state"}
        return {**state, "_buffers": buffers, "_state_vector": vector}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.register_buffer("_extra_state", self.mean.new_empty(0))
        self._restore_state(vars(self).pop("_state_vector"))
