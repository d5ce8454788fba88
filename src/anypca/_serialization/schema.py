"""The stored forms of a model and of moments.

A model is named float64 arrays, and values that JSON can hold. Files, pickles and state dicts all
use that schema. Feature names are stored beside it: as objects in a pickle, and otherwise as JSON.
"""

import json
import os
import shutil
import uuid
import zlib
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anypca._backends.arrays import Array, to_numpy
from anypca._backends.base import RoundingErrorBound
from anypca._inputs.buffering import RetainedRows
from anypca._inputs.frames.names import (
    Names,
    attach_index_level_titles,
    decode_names,
    encode_names,
    get_index_level_titles,
)
from anypca._model.state import ModelState
from anypca._stats.factor_model import FactorModel
from anypca._stats.moments import MomentStatistics, SampleCounts, SampleSize, Standardization
from anypca._stats.spectrum import Spectrum
from anypca._streaming.accumulator import Accumulator

PathLike: TypeAlias = str | os.PathLike[str]

# Each format 2 only adds optional entries to format 1, so one reader serves both.
MODEL_FORMAT = 2
MOMENTS_FORMAT = 2
METADATA_KEY = "anypca"  # of the safetensors metadata that holds everything but the arrays
FEATURE_KEYS = ("shift", "remainder", "column_variance")
IMPUTATION_KEYS = ("gap_shift", "gap_remainder", "gap_loadings", "gap_noise")
SAMPLE_SIZE_KEYS = ("effective_sample_size", "independent_sample_size")  # of a weighted fit
VALUE_TYPES = {
    **dict.fromkeys(("scaled", "highest", "streamed", "whiten"), bool),
    **dict.fromkeys(("total", "discarded", "divisor"), float),
    **dict.fromkeys(("grade", "solver"), str),
    "n_samples": int,
}
OPTIONAL_VALUE_TYPES = {"zca": bool, "axis": int, **dict.fromkeys(SAMPLE_SIZE_KEYS, float)}
# Packed statistics start with four sample counts, the rounding bias and the feature count.
PACKED_HEADER_LENGTH = 6


class SerializedModel(NamedTuple):
    format: int
    arrays: dict[str, Any]
    values: dict[str, Any]


def require_supported_format_version(
    stored_format: int, supported_format: int, description: str
) -> None:
    """Raise ValueError if the object in `description` was stored by a later release."""
    if stored_format > supported_format:
        raise ValueError(
            f"{description} has format {stored_format}, so it was saved by a newer anypca. This "
            f"one reads formats up to {supported_format}. Upgrade anypca to open it."
        )


def serialize_model(state: ModelState) -> SerializedModel:
    state = state.to_numpy()
    standardization = state.standardization
    arrays = {
        "components": state.spectrum.components,
        "variances": state.spectrum.variances,
        "shift": standardization.shift,
        "remainder": standardization.remainder,
        "column_variance": standardization.variance,
    }
    values = {
        "scaled": bool(standardization.is_scaled),
        "total": state.spectrum.total_variance,
        "discarded": state.spectrum.discarded_variance,
        "divisor": state.divisor,
        "grade": state.working_dtype,
        "highest": state.is_highest_precision,
        "streamed": state.is_streamed,
        "n_samples": state.n_samples,
        "whiten": bool(state.whiten),
        "solver": state.solver,
    }
    if standardization.feature_weights is not None:
        arrays["feature_weights"] = standardization.feature_weights
    if factors := state.imputation_model:
        fields = factors.shift, factors.remainder, factors.loadings, factors.noise
        arrays.update(zip(IMPUTATION_KEYS, fields, strict=True))
    if state.whiten == "zca":
        values["zca"] = True
    if state.axis is not None:
        values["axis"] = state.axis
    if state.weighted_size:
        values.update(zip(SAMPLE_SIZE_KEYS, state.weighted_size, strict=True))
    return SerializedModel(MODEL_FORMAT, arrays, values)


def deserialize_model(serialized: SerializedModel, names: Names | None) -> ModelState:
    """Return the state, with NumPy copies of the arrays, which may be of any library."""
    require_supported_format_version(serialized.format, MODEL_FORMAT, "This Model")
    arrays = {key: to_numpy(array).copy() for key, array in serialized.arrays.items()}
    values = serialized.values
    shift, remainder, variance = (arrays[key] for key in FEATURE_KEYS)
    feature_weights = arrays.get("feature_weights")
    imputation_arrays = [arrays[key] for key in IMPUTATION_KEYS if key in arrays]
    sample_sizes = [values[key] for key in SAMPLE_SIZE_KEYS if key in values]
    # Float64 products of float32 rows never had the wider tolerances of a stream.
    has_exact_products = values["highest"] and values["grade"] == "float32"
    return ModelState(
        Standardization(shift, remainder, variance, values["scaled"], feature_weights),
        Spectrum(arrays["components"], arrays["variances"], values["total"], values["discarded"]),
        n_samples=values["n_samples"],
        divisor=values["divisor"],
        whiten="zca" if values.get("zca") else values["whiten"],
        solver=values["solver"],
        working_dtype=values["grade"],
        is_highest_precision=values["highest"],
        is_streamed=values["streamed"] and not has_exact_products,
        names=names,
        axis=values.get("axis"),
        imputation_model=FactorModel(*imputation_arrays) if imputation_arrays else None,
        weighted_size=SampleSize(*sample_sizes) if any(sample_sizes) else None,
    )


def pickle_model(state: ModelState, template: Array) -> dict[str, Any]:
    """Return the plain data that the pickle of a `Model` holds."""
    return {**serialize_model(state)._asdict(), "like": template, **_pickle_names(state.names)}


def unpickle_model(pickled: dict[str, Any]) -> tuple[ModelState, Array]:
    """Return the state and the result template."""
    serialized = SerializedModel(pickled["format"], pickled["arrays"], pickled["values"])
    return deserialize_model(serialized, _unpickle_names(pickled)), pickled["like"]


def _pickle_names(names: Names | None) -> dict[str, Any]:
    return {"names": names, "titles": get_index_level_titles(names)}


def _unpickle_names(pickled: dict[str, Any]) -> Names | None:
    return pickled.get("names") and attach_index_level_titles(
        pickled["names"], pickled.get("titles")
    )


def write_model_file(path: PathLike, state: ModelState) -> None:
    """Write a safetensors file with a checksum. After a failure, `path` is unchanged."""
    from safetensors.numpy import save

    version, arrays, values = serialize_model(state)
    values |= encode_names(state.names)
    # safetensors writes an array's memory in storage order, whatever its strides.
    arrays = {key: np.ascontiguousarray(array, "<f8") for key, array in arrays.items()}
    header = {"format": version, "values": values, "checksum": _compute_checksum(arrays, values)}
    contents = save(arrays, {METADATA_KEY: json.dumps(header)})

    target = Path(os.path.realpath(path))
    if (target.exists() and not target.is_file()) or os.fspath(path).endswith(os.sep):
        raise ValueError(f"path {target} is not a regular file. Pass the path of a file to write.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no directory {target.parent} for path. Create it first.")
    temporary_path = target.with_name(f".anypca-{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_model_file(path: PathLike) -> ModelState:
    """Return the state in a file. Raise ValueError if the file is invalid in any way."""
    from safetensors import SafetensorError, safe_open

    Path(path).open("rb").close()  # raises Python's own errors about the path
    try:
        file = safe_open(path, "numpy")
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, or is not a safetensors file ({error}). anypca.load opens what "
            "model.save wrote: copy or save that file again."
        ) from None
    corrupt_message = f"{path} was damaged or edited after it was saved. Copy or save it again."
    with file:
        metadata = file.metadata() or {}
        if METADATA_KEY not in metadata:
            raise ValueError(f"{path} holds no anypca model. Pass a file that model.save wrote.")
        try:
            header = json.loads(metadata[METADATA_KEY])
            state = None if header["format"] > MODEL_FORMAT else _parse_model_file(file, header)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, SafetensorError):
            raise ValueError(corrupt_message) from None
    require_supported_format_version(header["format"], MODEL_FORMAT, str(path))
    if state is None:
        raise ValueError(corrupt_message)
    return state


def _parse_model_file(file: Any, header: dict[str, Any]) -> ModelState | None:
    """Return None unless the checksum matches and every entry has the expected shape and type."""
    arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    values = header["values"]
    if header["checksum"] != _compute_checksum(arrays, values):
        return None
    k, d = arrays["components"].shape
    shapes = {"components": (k, d), "variances": (k,), **dict.fromkeys(FEATURE_KEYS, (d,))}
    if "feature_weights" in arrays:
        shapes["feature_weights"] = (d,)
    if "gap_noise" in arrays:
        factor_count = max(len(arrays["gap_loadings"]), 1)
        shapes |= {**dict.fromkeys(IMPUTATION_KEYS, (d,)), "gap_loadings": (factor_count, d)}
    types = VALUE_TYPES | {key: cls for key, cls in OPTIONAL_VALUE_TYPES.items() if key in values}
    names = decode_names(values)
    is_valid = (
        0 < k <= d
        and {key: array.shape for key, array in arrays.items()} == shapes
        and all(array.dtype == np.float64 for array in arrays.values())
        and all(type(values[key]) is cls for key, cls in types.items())
        and values["grade"] in ("float32", "float64")
        and isinstance(values["names"], list | None)
        and (names is None or len(names) == d)
    )
    serialized = SerializedModel(header["format"], arrays, values)
    return deserialize_model(serialized, names) if is_valid else None


def _compute_checksum(arrays: dict[str, np.ndarray], values: dict[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(values).encode())
    for key in sorted(arrays):
        checksum = zlib.crc32(arrays[key].tobytes(), checksum)
    return checksum


def pack_statistics(statistics: MomentStatistics) -> np.ndarray:
    """Return one float64 vector: the header, three vectors of length d, and the covariance.

    It omits the optional fields of the sample counts, which a `Moments` pickle stores beside it.
    """
    header = [*statistics.counts[:4], statistics.rounding.bias, len(statistics.shift)]
    vectors = statistics.shift, statistics.remainder, statistics.variation
    return np.concatenate([header, *vectors, to_numpy(statistics.covariance).ravel()])


def unpack_statistics(packed: np.ndarray) -> MomentStatistics:
    """Invert `pack_statistics`. Integers are rounded, since torch may have averaged vectors."""
    header, body = np.split(packed, [PACKED_HEADER_LENGTH])
    n_samples, n_nonzero, weight_sum, dof_correction, bias, n_features = header.tolist()
    counts = SampleCounts(round(n_samples), round(n_nonzero), weight_sum, dof_correction)
    (shift, remainder, variation), covariance = np.split(body.reshape(-1, round(n_features)), [3])
    variance = covariance.diagonal().copy()
    rounding = RoundingErrorBound(bias, 0.0)
    return MomentStatistics(counts, shift, remainder, variance, variation, covariance, rounding)


def pickle_accumulator(accumulator: Accumulator) -> dict[str, Any]:
    """Return the plain data that the pickle of a `Moments` holds."""
    rows = accumulator.join_retained_rows()
    has_statistics = accumulator.n_features is not None and not rows
    statistics = accumulator.compute_statistics() if has_statistics else None
    return {
        "format": MOMENTS_FORMAT,
        **({"rows": rows.to_plain_data(), "bytes": accumulator.retained_bytes} if rows else {}),
        "statistics": statistics and pack_statistics(statistics),
        "tally": statistics and tuple(statistics.counts),
        **_pickle_names(accumulator.names),
        "precision": accumulator.precision,
        "axis": accumulator.axis,
        "device": accumulator.device,
        "width": accumulator.n_features,
        "like": accumulator.result_template,
        "grade": accumulator.working_dtype,
        "highest": not (statistics and statistics.is_reduced_precision),
    }


def unpickle_accumulator(pickled: dict[str, Any]) -> Accumulator:
    require_supported_format_version(pickled["format"], MOMENTS_FORMAT, "This Moments")
    accumulator = Accumulator(pickled["device"], pickled["precision"], pickled.get("axis"))
    if "rows" in pickled:
        accumulator.retain_rows(RetainedRows.from_plain_data(pickled["rows"]))
    elif pickled["statistics"] is not None:
        statistics = unpack_statistics(pickled["statistics"])
        counts = SampleCounts(*pickled.get("tally", statistics.counts))
        accumulator.statistics = statistics._replace(counts=counts)
    if pickled["width"] is not None:
        names = _unpickle_names(pickled)
        accumulator.update_metadata(pickled["like"], pickled["width"], pickled["grade"], names)
    return accumulator


# The stored form of `Models`.
MODELS_FORMAT = 1
# The stored keys of `Standardization`'s and `Spectrum`'s arrays, in the order of their fields.
STANDARDIZATION_KEYS = ("shift", "remainder", "column_variance")
SPECTRUM_KEYS = ("components", "variances", "total", "discarded", "counts")


def pickle_models(
    state: ModelState, template: Array, shape: tuple[int, ...], labels: tuple[Any, ...]
) -> dict[str, Any]:
    keys = (*STANDARDIZATION_KEYS, *SPECTRUM_KEYS, "divisor")
    arrays = [array for array in state.to_numpy().list_arrays() if array is not None]
    record = {
        "arrays": dict(zip(keys, arrays, strict=True)),
        "solvers": state.solver,
        "n_samples": state.n_samples,
        "scaled": state.standardization.is_scaled,
        "whiten": state.whiten,
        "working_dtype": state.working_dtype,
        "highest": state.is_highest_precision,
        "weight_sums": state.weight_sums,
    }
    pickled = {"format": MODELS_FORMAT, "record": record, "like": template, "shape": shape}
    return {**pickled, "labels": labels} if any(labels) else pickled


def unpickle_models(
    pickled: dict[str, Any],
) -> tuple[ModelState, Array, tuple[int, ...], tuple[Any, ...]]:
    """Return the arguments of `pickle_models`."""
    require_supported_format_version(pickled["format"], MODELS_FORMAT, "This Models")
    record, arrays = pickled["record"], pickled["record"]["arrays"]
    shift, remainder, variance = (arrays[key] for key in STANDARDIZATION_KEYS)
    state = ModelState(
        Standardization(shift, remainder, variance, record["scaled"]),
        Spectrum(*(arrays[key] for key in SPECTRUM_KEYS)),
        record["n_samples"],
        arrays["divisor"],
        record["whiten"],
        record["solvers"],
        record["working_dtype"],
        is_highest_precision=record["highest"],
        is_streamed=False,
        names=None,
        weight_sums=record.get("weight_sums"),
    )
    return state, pickled["like"], pickled["shape"], pickled.get("labels", ())
