"""A layer that is fitted once, and then stays fixed."""

import copy
import math
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from anypca._api import fit
from anypca._inputs.batches import flatten_batch, flatten_batches
from anypca._model.model import Model, get_state
from anypca._model.state import ModelState
from anypca._options import Options, Target, Whiten
from anypca._serialization import layers, legacy
from anypca._serialization.layers import PCA_FORMAT, PCA_SCALARS_KEY, Scalars
from anypca._serialization.schema import require_supported_format_version
from anypca._streaming.moments import Moments
from anypca.torch._buffers import DERIVED_BUFFERS, read_first_value
from anypca.torch._distributed import (
    RankAndSize,
    all_reduce,
    gather_from_ranks,
    get_rank_and_size,
    has_checkpoint_from_every_rank,
    has_other_ranks,
)
from anypca.torch._projection import ProjectionLayer, is_capturing_graph

RESIZABLE_BUFFERS = {
    *("encoder", "decoder", "_weight", "_bias"),
    *("model_components", "model_variances", "model_feature_names"),
}
UNKNOWN_ROW_COUNT = -1  # saved by a layer that itself loaded a state dict without its rows


class PCA(ProjectionLayer):
    """PCA as an `nn.Module` with no parameters. The options are those of `anypca.fit`.

    The features lie along the axis `dim`, which is 1 for (B, C, H, W).

    Fit it, build the layers after it from `out_features`, wrap the network in DDP, then compile.
    """

    __module__ = "anypca.torch"  # so that pickles outlive any private module
    __jit_unused_properties__ = ("_is_hf_initialized", "dim", "model", "out_features")

    _FIT_HINT = "Call fit(data), or partial_fit(batch) and then finalize(), or load a state dict."

    model_components: Tensor
    model_feature_weights: Tensor

    def __init__(
        self,
        in_features: int,
        n_components: int | None = None,
        *,
        variance: float | None = None,
        center: bool = True,
        scale: bool = False,
        whiten: Whiten = False,
        dim: int = -1,
    ) -> None:
        options = Options(Target.from_arguments(n_components, variance), center, scale, whiten)
        super().__init__(in_features, options, dim)
        self._register_model_buffers()
        self.reset_parameters()

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return a fitted layer from a `model` of any backend, on its device if that is torch."""
        if not isinstance(model, Model):
            raise TypeError(
                f"model must be an anypca.Model, not {type(model).__name__}. For an anypca.sklearn "
                "estimator, pass estimator.model_. For a fitted scikit-learn pca, first call "
                "estimator = anypca.sklearn.PCA(); vars(estimator).update(vars(pca))."
            )
        if model.missing == "estimate":
            raise ValueError(
                'model has missing="estimate", but a layer cannot score rows with missing values. '
                "Fill them in with model.impute, and fit the layer to those rows."
            )
        layer = cls(
            model.n_features,
            model.n_components,
            center=bool(model.to_numpy().mean.any()),
            scale=model.scale is not None,
            whiten=model.whiten,
            dim=-1 if model.axis is None else model.axis,
        )
        layer._load_model(model)
        layer._has_untracked_rows = True
        return layer

    @property
    def out_features(self) -> int:
        self._sync_if_unfitted()
        k = len(self._weight) if self._is_fitted else self._options.target.n_components
        k = self.in_features if self._options.whiten == "zca" else k
        if k is None:
            raise RuntimeError(f"out_features is not known until the fit. {self._FIT_HINT}")
        return k

    @property
    def model(self) -> Model:
        """The fitted `anypca.Model`, on the layer's device."""
        self._sync_with_buffers()
        self._require_fitted()
        state = layers.decode_model_buffers(self._buffers, None if self.dim == -1 else self.dim)
        return Model(state, self._weight.new_empty(0, dtype=getattr(torch, state.working_dtype)))

    def fit(self, data: Any, weights: Any = None) -> Self:
        """Fit from scratch to `(..., in_features)` data or a loader of it, on this rank alone.

        `weights` is `(...)`. For a loader, it is the index of each batch's item that holds them.
        """
        _reject_graph_capture("fit")
        self._sync_with_buffers()
        if not isinstance(data, Moments):
            data, weights = flatten_batches(data, self.in_features, self.dim, weights)
        self._load_model(self._fit_model(data, weights))
        self._clear_statistics()
        self._has_untracked_rows = True
        return self

    def partial_fit(self, batch: Any, weights: Any = None) -> Self:
        """Accumulate a `(..., in_features)` batch. `weights`, such as a mask, is `(...)`."""
        _reject_graph_capture("partial_fit")
        if not self._moments.count:
            self._sync_with_buffers()
        if self._has_untracked_rows:
            raise RuntimeError(
                "partial_fit cannot add to this layer's earlier rows, because fit, from_model and "
                "a state dict keep no statistics of them. Call reset_statistics(), and then give "
                "partial_fit all the rows that the next model should have."
            )
        names = self._moments.feature_names
        self._moments.update(*flatten_batch(batch, self.in_features, self.dim, weights, names))
        return self

    def finalize(self) -> Self:
        """Fit all the rows that `partial_fit` has accumulated, on every rank."""
        _reject_graph_capture("finalize")
        self._sync_with_buffers()
        origins = [origin for origin in gather_from_ranks(self._origin) if origin]
        had_rows = any(row_count for _, row_count in origins)
        if had_rows and not has_checkpoint_from_every_rank([rank for rank, _ in origins]):
            raise RuntimeError(
                "The layer was saved while several ranks accumulated rows, and only some of their "
                "copies were loaded. Give each rank the copy that it saved, or call "
                "reset_statistics() and accumulate again."
            )
        moments = all_reduce(copy.copy(self._moments)) if has_other_ranks() else self._moments
        if moments.count == 0:
            raise RuntimeError("There is nothing to finalize. Call partial_fit(batch) first.")
        self._load_model(self._fit_model(moments))
        self._has_untracked_rows = False
        return self

    def reset_statistics(self) -> None:
        """Make `partial_fit` start from no rows. The projection stays until `finalize`."""
        self._sync_with_buffers()
        self._clear_statistics()

    def reset_parameters(self) -> None:
        """Discard the fit and the statistics. The options stay."""
        self._clear_fit()
        self._clear_statistics()

    def extra_repr(self) -> str:
        target = self._options.target
        has_size = self._is_fitted or target.n_components
        size = f"out_features={self.out_features}" if has_size else f"variance={target.variance}"
        dim = "" if self.dim == -1 else f", dim={self.dim}"
        return f"in_features={self.in_features}, {size}{dim}, fitted={self._is_fitted}"

    def _fit_model(self, rows: Any, weights: Any = None) -> Model:
        options = self._options
        # A refit keeps the feature weights, as it keeps `center` and `scale`.
        has_feature_weights = round(self._scalars["has_feature_weights"])
        model = fit(
            rows,
            options.target.n_components,
            variance=options.target.variance,
            center=options.center,
            scale=options.scale,
            whiten=options.whiten,
            weights=weights,
            feature_weights=self.model_feature_weights if has_feature_weights else None,
        )
        names = self.model.feature_names if has_feature_weights else None
        if names and model.feature_names not in (None, names):
            raise ValueError(
                "The layer's feature_weights are for other columns, or another order. Give the "
                "frame the columns of layer.model.feature_names, or make a new layer."
            )
        return model

    def _load_model(self, model: Model) -> None:
        if self._weight.is_cpu and isinstance(mean := model.mean, Tensor):
            with torch.inference_mode(False):
                self.to(mean.device)
        self._write_fit(get_state(model).to_numpy())

    def _clear_fit(self) -> None:
        super().reset_parameters()
        self._write_scalars({})

    def _clear_statistics(self) -> None:
        self._moments = Moments()  # not a buffer, which DDP would overwrite with rank 0's
        self._has_untracked_rows = False  # whether it has seen rows that are not in `_moments`
        self._origin: tuple[RankAndSize, int] | None = None  # of its pickle, and the row count

    def _register_model_buffers(self) -> None:
        """Keep those that an older pickle has, in the order that `AveragedModel` pairs them by."""
        for name in layers.get_model_buffer_shapes(0, self.in_features):
            buffer = self._buffers.pop(name, None)
            self.register_buffer(name, self.mean.new_empty(0) if buffer is None else buffer)

    def _get_initial_shapes(self) -> dict[str, tuple[int, ...]]:
        k = self._options.target.n_components or 0
        return super()._get_initial_shapes() | layers.get_model_buffer_shapes(k, self.in_features)

    def _write_fit(self, state: ModelState) -> None:
        buffers, scalars = layers.encode_model_buffers(state)
        for name, array in buffers.items():
            self._write_buffer(name, array)
        scale = state.standardization.is_scaled
        self._options = replace(self._options, scale=scale, whiten=state.whiten)
        encoder, decoder = state.compute_encoder(), state.compute_decoder()
        self._write_projection(state, encoder, decoder, state.n_samples)
        self._write_scalars(scalars)

    def _write_scalars(self, fit_scalars: Scalars) -> None:
        options = {"center": self._options.center, "scaled": self._options.scale}
        k = len(self.model_components)
        scalars = {**fit_scalars, **self._get_flags(), **options, "n_components": k}
        vector = layers.encode_pca_scalars(scalars)
        self._write_buffer(PCA_SCALARS_KEY, vector)
        self._scalars = layers.decode_pca_scalars(vector)  # as last written or read

    def _read_state_buffers(self) -> bool:
        vector = self._buffers[PCA_SCALARS_KEY]
        previous, scalars = self._scalars, layers.decode_pca_scalars(vector)
        if scalars == previous:
            return True
        if math.isclose(scalars["format"], PCA_FORMAT):
            row_count = scalars["accumulated_row_count"]
            self._restore_scalars(scalars)
        elif parsed := legacy.parse_json_scalars(vector):
            header, row_count = parsed
            self._migrate_buffers(header)
        else:
            return False
        if previous and not np.allclose([*previous.values()], [*self._scalars.values()], 1e-6, 0):
            self._has_untracked_rows = self._is_fitted  # the buffers hold another layer's state
        self._has_untracked_rows |= row_count not in (0, self._moments.count)
        return True

    def _restore_scalars(self, scalars: Scalars) -> None:
        k = round(scalars["n_components"])
        if scalars["is_fitted"] and k != len(self.model_components):
            raise ValueError(
                f"The copied fit has {k} components, but only load_state_dict can resize this "
                f"layer's buffers. Build the layer with n_components={k}."
            )
        center, scale = (bool(round(scalars[slot])) for slot in ("center", "scaled"))
        self._set_flags(scalars, center=center, scale=scale)
        self._scalars = scalars
        shapes = self._get_initial_shapes().items()
        is_resized = any(getattr(self, name).shape != shape for name, shape in shapes)
        if not self._is_fitted and (scalars["accumulated_row_count"] or is_resized):
            self._clear_fit()
        self._update_operands()

    def _migrate_buffers(self, header: dict[str, Any]) -> None:
        """Rewrite the buffers of format 1 or 2, which have no encoder or decoder."""
        names = vars(self).pop("_legacy_names", None)
        with torch.inference_mode(False):
            setattr(self, PCA_SCALARS_KEY, getattr(self, PCA_SCALARS_KEY).double())
        if "values" in header:
            center = header.get("center", self._options.center)
            self._options = replace(self._options, center=center)
            self._write_fit(legacy.migrate_model_buffers(header, self._buffers, names))
        else:
            self._clear_fit()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        """An unfitted layer records that it has accumulated rows, which a state dict omits."""
        if not (self._is_fitted and self._scalars):
            self._sync_with_buffers()
        super()._save_to_state_dict(destination, prefix, *args)
        row_count = UNKNOWN_ROW_COUNT if self._has_untracked_rows else self._moments.count
        if row_count and not self._is_fitted:
            scalars = {**self._scalars, "accumulated_row_count": row_count}
            key = prefix + PCA_SCALARS_KEY
            destination[key] = destination[key].new_tensor(layers.encode_pca_scalars(scalars))

    def _find_checkpoint_shape_mismatch(self, saved: dict[str, Tensor]) -> tuple[str, str] | None:
        version = round(read_first_value(saved.get(PCA_SCALARS_KEY)))
        if version < ord("{"):  # with which the JSON of formats 1 and 2 starts
            require_supported_format_version(version, PCA_FORMAT, "This checkpoint")
        k, components = self._options.target.n_components, saved.get("model_components")
        if components is not None and (
            components.shape[1:] != (self.in_features,) or (k and len(components) not in (0, k))
        ):
            return "model_components", f"({k or 'any'}, {self.in_features})"
        return None

    def _prepare_to_load(
        self, saved: dict[str, Tensor], state_dict: dict[str, Any], prefix: str
    ) -> tuple[str, ...]:
        """The checkpoint determines k for a variance target, and `whiten` the output size."""
        for name in RESIZABLE_BUFFERS & saved.keys():
            if saved[name].shape[1:] == getattr(self, name).shape[1:]:
                self._write_buffer(name, saved[name])
        if (names := state_dict.pop(prefix + legacy.FEATURE_NAMES_KEY, None)) is not None:
            self._legacy_names = names
        optional = ("encoder", "decoder", "mean", "model_feature_weights", "model_feature_names")
        return (*DERIVED_BUFFERS, *optional)

    def __getstate__(self) -> dict[str, Any]:
        self._sync_with_buffers()
        state = super().__getstate__()
        if has_other_ranks() and not (self._origin and self._origin[1]):
            state["_origin"] = get_rank_and_size(), self._moments.count
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not self._scalars:  # an older format, which lacks some buffers
            self._register_model_buffers()


def _reject_graph_capture(method: str) -> None:
    if is_capturing_graph():
        raise RuntimeError(
            f"{method} cannot be captured in a CUDA graph, because a replay would not fit "
            "anything. Call it outside the graph, and capture only the forward pass."
        )
