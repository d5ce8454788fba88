"""The stored state of the torch layers: float64 vectors, whose shapes depend only on d and k.

`AveragedModel` averages buffers, which truncates integer dtypes and would corrupt text. So every
scalar has a slot of its own, integers are rounded when read, and a flag may be a fraction.
"""

import json
import zlib
from typing import Any, TypeAlias

import numpy as np

from anypca._backends.arrays import Array, convert_like, get_namespace, to_numpy
from anypca._inputs.frames.names import Names, decode_names, encode_names
from anypca._model.state import ModelState
from anypca._options import Whiten
from anypca._serialization.schema import (
    FEATURE_KEYS,
    MODEL_FORMAT,
    PACKED_HEADER_LENGTH,
    SAMPLE_SIZE_KEYS,
    VALUE_TYPES,
    SerializedModel,
    deserialize_model,
    pack_statistics,
    serialize_model,
    unpack_statistics,
)
from anypca._stats.moments import MomentStatistics

Scalars: TypeAlias = dict[str, Any]

LAYER_PICKLE_FORMAT = 4
# The first element of `_metadata`. A 16-bit float cannot represent it, so it reveals a lossy cast.
# It is absent if a library loaded a checkpoint that lacks this buffer.
SENTINEL = 1 / 3
WHITEN_CHOICES: tuple[Whiten, ...] = (False, True, "zca")  # stored as an index into this

PCA_FORMAT = 3
PCA_SCALARS_KEY = "model_facts"
# Formats 1 and 2 were this many bytes of JSON, and `from_pretrained` needs an equal shape.
PCA_SCALARS_LENGTH = 512
# In stored order. The unused slots are zero.
PCA_SLOTS = (
    *("format", "is_fitted", "accumulated_row_count", "n_components", "center", "whiten"),
    *("has_feature_weights", "allows_float16_operands", "allows_float16_scores"),
    *("scaled", "highest", "streamed", "total", "discarded", "divisor", "grade", "solver"),
    *("n_samples", *SAMPLE_SIZE_KEYS),
)
# Each of these strings is stored as its index.
STRING_CHOICES = {
    "grade": ("float32", "float64"),
    "solver": ("covariance", "gram", "svd", "iterative", "given"),
}
MODEL_ARRAY_KEYS = ("components", "variances", *FEATURE_KEYS)
# Feature names are compressed JSON, two bytes to an element. The buffer grows if they exceed it.
NAME_ELEMENTS_PER_FEATURE = 8
MIN_NAME_ELEMENTS = 512
UNIT_NORM_TOLERANCE = 1e-3
AVERAGED_FITS_MESSAGE = (
    "This layer's buffers are an average of different fits, which is not a PCA model. Read the "
    "source layer's model, or pass use_buffers=False to AveragedModel."
)

ONLINE_FORMAT = 2
# The vector of an `OnlinePCA` is these, and then two packed statistics: this rank's, and those of
# all ranks at the last refresh.
ONLINE_SLOTS = (
    *("format", "step_count", "skipped_batch_count", "is_fitted", "stage", "scale", "whiten"),
    *("rank", "world_size", "allows_float16_operands", "allows_float16_scores", "n_components"),
)
FEATURE_COUNT_INDEX = PACKED_HEADER_LENGTH - 1


def get_model_buffer_shapes(k: int, d: int) -> dict[str, tuple[int, ...]]:
    return {
        "model_components": (k, d),
        "model_variances": (k,),
        **{f"model_{key}": (d,) for key in FEATURE_KEYS},
        PCA_SCALARS_KEY: (PCA_SCALARS_LENGTH,),
        "model_feature_weights": (d,),
        "model_feature_names": (MIN_NAME_ELEMENTS + NAME_ELEMENTS_PER_FEATURE * d,),
    }


def encode_model_buffers(state: ModelState) -> tuple[dict[str, np.ndarray], Scalars]:
    """Return the arrays by buffer name, and the entries of `PCA_SLOTS` that describe the fit."""
    _, arrays, values = serialize_model(state)
    d = len(arrays["shift"])
    buffers = {f"model_{key}": arrays[key] for key in MODEL_ARRAY_KEYS}
    buffers["model_feature_weights"] = arrays.get("feature_weights", np.zeros(d))
    buffers["model_feature_names"] = _compress_names(state.names, d)
    indices = {key: choices.index(values[key]) for key, choices in STRING_CHOICES.items()}
    return buffers, {**values, **indices, "has_feature_weights": "feature_weights" in arrays}


def decode_model_buffers(buffers: dict[str, Array], axis: int | None) -> ModelState:
    """Return the fit in a layer's buffers. Raise RuntimeError if they average different fits."""
    scalars = decode_pca_scalars(buffers[PCA_SCALARS_KEY])
    values = {key: scalars[key] for key in SAMPLE_SIZE_KEYS}
    values |= {"axis": axis, "zca": WHITEN_CHOICES[round(scalars["whiten"])] == "zca"}
    for key, cls in VALUE_TYPES.items():
        value = scalars[key] if cls is float else round(scalars[key])
        values[key] = STRING_CHOICES[key][value] if cls is str else cls(value)
    arrays = {key: buffers[f"model_{key}"] for key in MODEL_ARRAY_KEYS}
    if round(scalars["has_feature_weights"]):
        arrays["feature_weights"] = buffers["model_feature_weights"]
    names = _decompress_names(buffers["model_feature_names"])
    state = deserialize_model(SerializedModel(MODEL_FORMAT, arrays, values), names)
    norm_errors = abs(np.linalg.norm(state.spectrum.components, axis=1) - 1)
    # Components that a user assigned to an estimator may have any norm.
    if state.solver != "given" and norm_errors.max() > UNIT_NORM_TOLERANCE:
        raise RuntimeError(AVERAGED_FITS_MESSAGE)
    return state


def encode_pca_scalars(scalars: Scalars) -> np.ndarray:
    vector = np.zeros(PCA_SCALARS_LENGTH)
    vector[: len(PCA_SLOTS)] = [PCA_FORMAT, *(scalars.get(slot, 0) for slot in PCA_SLOTS[1:])]
    return vector


def decode_pca_scalars(vector: Array) -> Scalars:
    return dict(zip(PCA_SLOTS, vector[: len(PCA_SLOTS)].tolist(), strict=True))


def _compress_names(names: Names | None, d: int) -> np.ndarray:
    data = zlib.compress(json.dumps(encode_names(names)).encode()) if names else b""
    (capacity,) = get_model_buffer_shapes(0, d)["model_feature_names"]
    length = max(capacity, (len(data) + 1) // 2)
    return np.frombuffer(data.ljust(2 * length, b"\0"), "<u2").astype(float)


def _decompress_names(buffer: Array) -> Names | None:
    elements = to_numpy(buffer).round().astype("<u2")
    if not elements.any():
        return None
    try:
        return decode_names(json.loads(zlib.decompress(elements.tobytes())))
    except zlib.error:
        raise RuntimeError(AVERAGED_FITS_MESSAGE) from None


def compute_packed_length(d: int) -> int:
    return PACKED_HEADER_LENGTH + (3 + d) * d


def compute_online_state_length(d: int) -> int:
    return len(ONLINE_SLOTS) + 2 * compute_packed_length(d)


def write_online_vector(
    vector: Array, scalars: Scalars, statistics: list[MomentStatistics | None], d: int
) -> None:
    """Overwrite an array or a tensor. A covariance on its device does not visit the host."""
    header = np.array([ONLINE_FORMAT, *(scalars[slot] for slot in ONLINE_SLOTS[1:])], dtype=float)
    vector[: len(header)] = convert_like(header, vector)
    for section, moments in zip(_get_packed_statistics_views(vector), statistics, strict=True):
        if moments is None:
            section[:] = 0
            section[FEATURE_COUNT_INDEX] = d
        else:
            prefix = pack_statistics(moments._replace(covariance=np.empty(0)))
            section[: len(prefix)] = convert_like(prefix, vector)
            section[len(prefix) :].reshape(d, d)[...] = convert_like(moments.covariance, vector)


def decode_online_scalars(vector: Array) -> Scalars:
    return dict(zip(ONLINE_SLOTS, vector[: len(ONLINE_SLOTS)].tolist(), strict=True))


def decode_online_statistics(vector: Array) -> list[MomentStatistics | None]:
    """Return host copies of the local and the merged statistics. None means no weight."""
    unpacked = [
        unpack_statistics(to_numpy(section).copy())
        for section in _get_packed_statistics_views(vector)
    ]
    return [moments if moments.counts.weight_sum else None for moments in unpacked]


def is_valid_online_vector(vector: Array, d: int) -> bool:
    if vector.shape != (compute_online_state_length(d),):
        return False
    actual = [
        vector[0].item(),
        *_get_packed_statistics_views(vector)[:, FEATURE_COUNT_INDEX].tolist(),
    ]
    return np.allclose(actual, [ONLINE_FORMAT, d, d])


def read_online_fingerprint(vector: Array, d: int) -> list[float]:
    """Return the format, the step count, and the merged counts and mean: equal on all ranks."""
    start = compute_online_state_length(d) - compute_packed_length(d)
    merged = vector[start : start + PACKED_HEADER_LENGTH + 2 * d]
    return list(get_namespace(vector).concat([vector[:2], merged]).tolist())


def _get_packed_statistics_views(vector: Array) -> Array:
    """Return a view with one row for each packed statistics."""
    return vector[len(ONLINE_SLOTS) :].reshape(2, -1)
