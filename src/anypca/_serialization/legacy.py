"""Migration of what earlier releases stored.

Pickles of version 0.2.0 name private modules that no longer exist, and pickle imports those before
any anypca code can intervene. So importing anypca registers a stub under each old name. They also
name `_options.Options`, `torch._pca.PCA` and `torch._online.OnlinePCA`: if one moves, list it here.
"""

import json
import math
import sys
from dataclasses import replace
from types import ModuleType
from typing import Any, Self, TypeAlias

import numpy as np

from anypca._api import Reduction
from anypca._backends.arrays import Array, to_numpy
from anypca._inputs.frames.names import decode_names
from anypca._model.float16 import can_float16_represent_scores
from anypca._model.model import Model
from anypca._model.state import ModelState
from anypca._options import Options
from anypca._serialization import layers
from anypca._serialization.schema import SerializedModel, deserialize_model, unpack_statistics
from anypca._stats.moments import MomentStatistics
from anypca._streaming.moments import Moments

Attributes: TypeAlias = dict[str, Any]

# Rounding in float64 leaves a whitened projector off by under 1e-9. The first of these is well
# over that, and the second is well over the first.
PROJECTOR_TOLERANCE = 1e-6
MIN_SCALING_ASYMMETRY = 1e-3
# The layers' attributes up to pickle format 3, and their present names.
RENAMED_LAYER_ATTRIBUTES = {
    "_facts": "_scalars",
    "_fitted": "_is_fitted",
    "_float16_holds_operands": "_allows_float16_operands",
    "_float16_holds_scores": "_allows_float16_scores",
    "_gathered": "_moments",
    "_keep": "_decay",
    "_ranks_agree": "_has_resumed",
    "_rows_missing": "_has_untracked_rows",
    "_saved_on": "_origin",
    "_steps": "_step_count",
}
RENAMED_ESTIMATOR_ATTRIBUTES = {
    "_repeated": "_n_repeated_samples",
    "_request": "_fit_options",
    "_tally": "_sample_counts",
}
RENAMED_FIT_OPTIONS = {"request": "n_components", "under": "uses_arpack"}
# The keys of an `OnlinePCA`'s pickled `_record` up to format 3, in the order of `ONLINE_SLOTS`.
RECORD_KEYS = (
    *("steps", "skipped", "fitted", "stage", "scale", "whiten", "rank", "ranks"),
    *("float16_holds_operands", "float16_holds_scores", "n_components"),
)
FORMAT_1_HEADER_LENGTH = 5  # of an `OnlinePCA`'s vector: the format and four counters
FEATURE_NAMES_KEY = "model_names"  # in a `PCA`'s state dict of format 1 or 2


class ObjectStub:
    """Replaces an ordinary class, and holds only the attributes that were pickled."""


class NamedTupleStub(tuple[Any, ...]):
    def __new__(cls, *fields: Any) -> Self:
        return super().__new__(cls, fields)


LEGACY_MODULES: dict[str, dict[str, type]] = {
    "_fit": {"Reduction": Reduction},
    "_model": {"Model": Model},
    "_moments": {"Moments": Moments},
    "_running": {"Running": ObjectStub, "_Overflow": ObjectStub},
    "_spectrum": {"Target": ObjectStub},
    "_statistics": {"Statistics": NamedTupleStub},
    "_summary": {"Text": str},
    "_kernels": {},
    "_kernels.interface": {"Rounding": NamedTupleStub},
    "_sources": {},
    "_sources.weights": {"Tally": NamedTupleStub},
}


def register_legacy_modules() -> None:
    for name, classes in LEGACY_MODULES.items():
        module = sys.modules.setdefault(f"anypca.{name}", ModuleType(f"anypca.{name}"))
        vars(module).update(classes)


def _rename_keys(mapping: Attributes, new_names: dict[str, str]) -> Attributes:
    return {new_names.get(key, key): value for key, value in mapping.items()}


def migrate_estimator_state(pickled: Attributes) -> Attributes:
    """Return the attributes of a scikit-learn estimator of any release, by their present names."""
    state = _rename_keys(pickled, RENAMED_ESTIMATOR_ATTRIBUTES)
    if "_fit_options" in state:
        state["_fit_options"] = _rename_keys(state["_fit_options"], RENAMED_FIT_OPTIONS)
    elif "_moments" in state and "svd_solver" in state:  # early 0.2.0 solved with the parameters
        options = {name: state[name] for name in ("n_components", "scale", "whiten")}
        state["_fit_options"] = {**options, "uses_arpack": state["svd_solver"] == "arpack"}
    return state


def migrate_layer_pickle(pickled: Attributes) -> Attributes:
    """Return the attributes of a layer of pickle format 1, 2 or 3 in the newest format."""
    if "_format" not in pickled:
        pickled = _migrate_format_1_layer(pickled)
    state = _rename_keys(pickled, RENAMED_LAYER_ATTRIBUTES)
    state.setdefault("_was_built_on_meta", False)
    if state["_format"] == 2:
        dim = state.pop("dim", -1)
        metadata = state["_buffers"]["mean"].new_tensor([layers.SENTINEL, dim])
        buffers = {"_metadata": metadata, **state["_buffers"]}
        state.update(_dim=dim, _buffers=buffers, _non_persistent_buffers_set=set())
    if "_record" in state:
        record = {"n_components": state["_options"]["n_components"], **state.pop("_record")}
        state["_state_vector"] = _convert_record_to_online_vector(record, state["in_features"])
    elif state.get("_scalars"):
        state["_scalars"] = dict(zip(layers.PCA_SLOTS, state["_scalars"].values(), strict=True))
    else:  # the buffers are migrated on first use, since `torch.load` may fill tensors later
        state["_scalars"] = {}
        state.setdefault("_legacy_names", state["_buffers"].pop(FEATURE_NAMES_KEY, None))
    return state


def _migrate_format_1_layer(pickled: Attributes) -> Attributes:
    """Return the attributes that format 2 would have."""
    buffers = _rename_keys(pickled["_buffers"], {"weight": "_weight", "bias": "_bias"})
    options = {**vars(pickled["_options"]), **vars(vars(pickled["_options"])["target"])}
    state = {**pickled, "_format": 2, "_buffers": buffers, "_options": options}
    is_fitted = state["_fitted"]
    if "_running" in state:
        running = vars(state.pop("_running"))
        packed = _pack_legacy_statistics(*running["statistics"]) if running["statistics"] else None
        counters = state["_steps"], running["skipped"], is_fitted, state["_stage"]
        flags = options["scale"], options["whiten"]
        state["_record"] = _build_legacy_online_record(
            counters, flags, to_numpy(buffers["encoder"]), packed
        )
        state["_keep"] = running["keep"]
        state["_legacy_rows"] = None if running["_rows"] is None else running
        return state
    max_variance = float(buffers["model_variances"].abs().max()) if is_fitted else 0.0
    state["_legacy_names"] = state.pop("_feature_names", None)
    state["_rows_missing"] = is_fitted and state["_gathered"].count == 0
    state["_saved_on"] = None
    state["_float16_holds_operands"] = False  # which is always safe, and only slower
    state["_float16_holds_scores"] = can_float16_represent_scores(max_variance, options["whiten"])
    return state


def parse_json_scalars(buffer: Array) -> tuple[Attributes, int | None] | None:
    """Parse a `PCA`'s scalars of format 1 or 2, which were JSON bytes. Return None if invalid.

    The second result is the number of rows that `partial_fit` had accumulated, or None if unknown.
    """
    try:
        header = _parse_json(buffer)
    except (ValueError, OverflowError):
        return None
    if not isinstance(header, dict):
        return None
    return header, (header["gathered"] or None) if "gathered" in header else 0


def migrate_model_buffers(header: Attributes, buffers: Attributes, names: Any) -> ModelState:
    """Return the fit of format 1 or 2. `names` is JSON bytes in a tensor, a tuple, or None."""
    if not isinstance(names, tuple | None):
        names = decode_names(_parse_json(names))
    arrays = {key: buffers[f"model_{key}"] for key in layers.MODEL_ARRAY_KEYS}
    state = deserialize_model(SerializedModel(header["format"], arrays, header["values"]), names)
    weights = to_numpy(buffers["model_feature_weights"]).copy()
    if header["format"] == 1 or not weights.any():
        return state
    # Format 2 means feature weights, ZCA or both. If the checkpoint had no weights, the buffer's
    # values are unrelated to the fit, and do not reproduce its total variance.
    with np.errstate(all="ignore"):
        weighted = replace(state.standardization, feature_weights=weights)
        total = float(weighted.standardized_variance.sum())
    is_consistent = total > 0 and math.isclose(total, state.spectrum.total_variance, rel_tol=1e-4)
    if state.whiten == "zca" and not is_consistent:
        return state
    return replace(state, standardization=weighted)


def _parse_json(buffer: Array) -> Any:
    return json.loads(bytes(map(int, buffer.tolist())).strip(b"\0") or b"{}")


def is_legacy_online_vector(vector: Array, d: int) -> bool:
    """Return whether it has the length of format 1, or of format 2 before its last slot."""
    format_1_length = FORMAT_1_HEADER_LENGTH + layers.compute_packed_length(d)
    return vector.shape in ((format_1_length,), (layers.compute_online_state_length(d) - 1,))


def migrate_online_vector(buffers: Attributes, options: Options) -> np.ndarray:
    """Return an `OnlinePCA`'s vector in the newest format. `options` are the loading layer's."""
    keys = "_extra_state", "encoder", "decoder"
    vector, encoder, decoder = (to_numpy(buffers[key]) for key in keys)
    k, d = options.target.n_components or 0, encoder.shape[1]
    if len(vector) == layers.compute_online_state_length(d) - 1:
        return np.insert(vector, layers.ONLINE_SLOTS.index("n_components"), k)
    header, packed = np.split(vector, [FORMAT_1_HEADER_LENGTH])
    _, step_count, skipped_count, is_fitted, stage = header
    flags = options.scale, bool(options.whiten)
    if is_fitted:
        flags = _infer_scale_and_whiten(
            encoder, decoder, unpack_statistics(packed).variance, *flags
        )
    record = _build_legacy_online_record(
        (step_count, skipped_count, is_fitted, stage), flags, encoder, packed
    )
    return _convert_record_to_online_vector({**record, "n_components": k}, d)


def _build_legacy_online_record(
    counters: tuple[Any, ...], flags: tuple[bool, bool], encoder: np.ndarray, packed: Any
) -> Attributes:
    """Return the `_record` of format 2. `flags` are `scale` and `whiten`."""
    max_variance = 0.0
    if packed is not None:
        covariance = unpack_statistics(packed).covariance
        max_variance = abs(np.sum(encoder @ covariance * encoder, axis=1).max())
    return {
        **dict(zip(RECORD_KEYS, (*counters, *flags), strict=False)),
        "rank": 0,
        "ranks": 1,
        "float16_holds_operands": False,
        "float16_holds_scores": can_float16_represent_scores(max_variance, whiten=False),
        "own": packed,
        "merged": packed,
    }


def _convert_record_to_online_vector(record: Attributes, d: int) -> np.ndarray:
    scalars = dict(zip(layers.ONLINE_SLOTS[1:], (record[key] for key in RECORD_KEYS), strict=True))
    sections = record["own"], record["merged"]
    statistics = [None if packed is None else unpack_statistics(packed) for packed in sections]
    vector = np.empty(layers.compute_online_state_length(d))
    layers.write_online_vector(vector, scalars, statistics, d)
    return vector


def _infer_scale_and_whiten(
    encoder: np.ndarray, decoder: np.ndarray, variance: np.ndarray, scale: bool, whiten: bool
) -> tuple[bool, bool]:
    """Return `scale` and `whiten`, which format 1 omits, changed if the basis contradicts them."""
    # This projects onto the subspace, and is symmetric unless the columns were scaled.
    projector = encoder.T @ decoder
    contrast = (variance[:, None] - variance) / (variance[:, None] + variance + math.ulp(0))
    if np.abs(projector - projector.T).max() > PROJECTOR_TOLERANCE:
        scale = True
    elif np.abs(projector * contrast).max() > MIN_SCALING_ASYMMETRY:  # scaling would be detected
        scale = False

    # Without whitening, each column of the decoder is a multiple of the encoder's.
    norm_products = np.linalg.norm(encoder, axis=0) * np.linalg.norm(decoder, axis=0)
    if np.any(np.diag(projector) < (1 - PROJECTOR_TOLERANCE**2) * norm_products):
        whiten = True
    elif round(np.trace(projector)) > 1:  # with one component, they are multiples either way
        whiten = False
    elif not scale:
        whiten = not np.allclose(encoder, decoder)
    return scale, whiten


def merge_legacy_rows(
    running: Attributes, previous: MomentStatistics | None
) -> tuple[MomentStatistics | None, int]:
    """Return `previous` merged with the pending rows of a 0.2.0 pickle, and the skipped count."""
    parts = [previous and previous.decay_weights(float(running["_decay"]))]
    overflow = vars(running["_overflow"])
    if overflow["_sums"]:
        decay = float(overflow["decay"])
        squared_weights, *linear_sums = map(to_numpy, overflow["_sums"])
        sums = [squared_weights * decay**2, *(total * decay for total in linear_sums)]
        bias = 3e-5 if overflow["_dtype"] == "float32" else 0.0  # the worst of any device
        parts.append(_convert_sums_to_statistics(to_numpy(overflow["_shift"]), sums, bias))

    weights = to_numpy(running["_weights"][: running["_count"]])
    rows = to_numpy(running["_rows"][: running["_count"]])[weights > 0].astype(float)
    if len(rows):
        w, y = weights[weights > 0], rows - rows[0]
        sums = [w @ w, w.sum(), w @ y, y.T * w @ y]
        parts.append(_convert_sums_to_statistics(rows[0], sums, 0.0))

    skipped_count, row_count = map(int, running["_tallies"].tolist())
    row_count += previous.counts.n_samples if previous else 0
    total = MomentStatistics.merge_all(parts)
    return total and total.replace_sample_count(row_count), skipped_count


def _convert_sums_to_statistics(
    shift: np.ndarray, sums: list[Any], bias: float
) -> MomentStatistics | None:
    """`sums` are those of w^2, w, w y and w y y^T, where y is a row minus `shift`."""
    squared_weights, weight_sum, row_sum, products = sums
    if weight_sum == 0 or not np.isfinite(products).all():
        return None
    mean = row_sum / weight_sum
    covariance = products / weight_sum - np.outer(mean, mean)
    counts = 0, 0, weight_sum, squared_weights / weight_sum
    return unpack_statistics(
        _pack_legacy_statistics(counts, shift, mean, covariance, 0 * mean, [bias])
    )


def _pack_legacy_statistics(
    counts: Any, shift: Array, remainder: Array, covariance: Array, variation: Array, rounding: Any
) -> np.ndarray:
    """Return the packed vector of the fields of a 0.2.0 `Statistics`."""
    arrays = (to_numpy(array).ravel() for array in (shift, remainder, variation, covariance))
    return np.concatenate([[*counts, rounding[0], len(shift)], *arrays])
