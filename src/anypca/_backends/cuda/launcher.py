"""Compiles the sources in kernels/ with NVRTC, caches the machine code on disk, and launches it.

A kernel runs through the CUDA driver, on its array's device and current stream.
"""

import ctypes
import functools
import hashlib
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from anypca._backends import get_backend
from anypca._backends.arrays import (
    Array,
    get_address,
    get_array_device,
    get_dtype_name,
    get_namespace,
    get_strides,
)
from anypca._backends.self_test import UnsupportedDeviceError, get_memory_layout

C_TYPES = {
    "float32": "float",
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "int16": "short",
    "uint16": "unsigned short",
    "int8": "signed char",
    "uint8": "unsigned char",
    "bool": "bool",
}
# The oldest architecture that every supported NVRTC targets.
MIN_COMPUTE_CAPABILITY = 75
# A thread that waits for another block times out after this many reads, which take about a second.
MAX_POLLS = 1 << 21
DIGEST_BYTES = hashlib.sha256().digest_size


class KernelModule(NamedTuple):
    """A source file in kernels/, and the values of its macros."""

    file_name: str
    macros: tuple[tuple[str, object], ...]


class Grid(NamedTuple):
    block_count: int
    thread_count: int  # per block
    shared_bytes: int = 0
    is_cooperative: bool = False  # if so, all blocks are resident at once, or the launch raises


class DeviceLimits(NamedTuple):
    compute_capability: int  # 90 for sm_90
    multiprocessor_count: int
    max_shared_bytes: int  # per block


def specify_module(file_name: str, **macros: object) -> KernelModule:
    return KernelModule(file_name, tuple(macros.items()))


def unwrap_cuda_result(result: tuple[Any, ...]) -> Any:
    """Return the value from a cuda-bindings call, or raise if its status is not success."""
    status, *values = result
    if status:
        raise RuntimeError(f"a CUDA call failed with {status.name}")
    return values[0] if values else None


@functools.cache
def read_kernel_sources() -> dict[str, bytes]:
    paths = sorted(files(__package__).joinpath("kernels").iterdir(), key=lambda path: path.name)
    return {path.name: path.read_bytes() for path in paths if path.name.endswith((".cu", ".cuh"))}


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "anypca")
    return Path(os.path.expanduser(os.environ.get("ANYPCA_CACHE_DIR") or default))


def load_or_compile_cubin(module: KernelModule, compute_capability: int) -> bytes:
    """Return the module's machine code, from the disk cache if it holds an intact copy."""
    from cuda.bindings import nvrtc

    key = repr((module, compute_capability, nvrtc.nvrtcVersion()[1:], read_kernel_sources()))
    path = get_cache_directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.cubin"
    with suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[DIGEST_BYTES:]).digest() == content[:DIGEST_BYTES]:
            return content[DIGEST_BYTES:]
    binary, _ = compile_module(module, compute_capability)
    with suppress(OSError):  # without a writable cache, each process compiles
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex}")
        temporary_path.write_bytes(hashlib.sha256(binary).digest() + binary)
        temporary_path.replace(path)
    return binary


def compile_module(module: KernelModule, compute_capability: int) -> tuple[bytes, str]:
    """Return the machine code, and the compiler's log with each kernel's resource usage."""
    from cuda.bindings import nvrtc

    sources, name = read_kernel_sources(), module.file_name
    headers = list(sources.values()), [header.encode() for header in sources]
    program = unwrap_cuda_result(
        nvrtc.nvrtcCreateProgram(sources[name], name.encode(), len(sources), *headers)
    )
    architecture = f"sm_{compute_capability}" + "a" * (compute_capability == 90)  # for wgmma
    options = [f"-arch={architecture}", "-std=c++17", "--ptxas-options=-v"]
    options += [f"-D{macro}={value}" for macro, value in module.macros]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        log = bytearray(unwrap_cuda_result(nvrtc.nvrtcGetProgramLogSize(program)))
        unwrap_cuda_result(nvrtc.nvrtcGetProgramLog(program, log))
        if status:
            raise RuntimeError(f"NVRTC cannot compile {name} for {architecture}: {log.decode()}")
        binary = bytearray(unwrap_cuda_result(nvrtc.nvrtcGetCUBINSize(program)))
        unwrap_cuda_result(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary), log.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def require_supported_gpu(
    array: Array, min_compute_capability: int = MIN_COMPUTE_CAPABILITY
) -> DeviceLimits:
    """Return the limits of the array's GPU, or raise if its architecture is unsupported."""
    device = _query_device_limits(_get_device_and_stream(array)[0])
    if device.compute_capability < min_compute_capability:
        raise UnsupportedDeviceError(f"it needs an NVIDIA GPU from sm_{min_compute_capability} on")
    return device


def launch_kernel(module: KernelModule, name: str, grid: Grid, arguments: Sequence[Array]) -> None:
    """Queue a kernel on the device of its first argument. The others are arrays, ints or None."""
    driver = _load_driver()
    device_index, stream = _get_device_and_stream(arguments[0])
    # A little-endian 8-byte slot serves as an int, a long long or a pointer.
    slots = (ctypes.c_int64 * len(arguments))(
        *(value if isinstance(value, int) else get_address(value) for value in arguments)
    )
    start = ctypes.addressof(slots)
    pointers = (ctypes.c_void_p * len(slots))(*range(start, start + 8 * len(slots), 8))
    unwrap_cuda_result(driver.cuCtxPushCurrent(_retain_primary_context(device_index)))
    try:
        function = _load_function(device_index, module, name)
        dimensions = grid.block_count, 1, 1, grid.thread_count, 1, 1
        launch = function, *dimensions, grid.shared_bytes, stream, ctypes.addressof(pointers)
        if grid.is_cooperative:
            unwrap_cuda_result(driver.cuLaunchCooperativeKernel(*launch))
        else:
            unwrap_cuda_result(driver.cuLaunchKernel(*launch, 0))
    finally:
        driver.cuCtxPopCurrent()


def allocate_array(template: Array, dtype: str, *shape: int, zeroed: bool = False) -> Array:
    xp = get_namespace(template)
    create = xp.zeros if zeroed else xp.empty
    return create(shape, dtype=getattr(xp, dtype), device=get_array_device(template))


def get_matrix_arguments(matrix: Array) -> tuple[Any, ...]:
    """Return the matrix, its strides and its shape, as the kernels take them."""
    return matrix, *(get_strides(matrix) or ()), *matrix.shape


def get_input_macros(matrix: Array) -> dict[str, object]:
    """Return the macros that rows.cuh documents."""
    _, axis, line_alignment, start_alignment = get_memory_layout(matrix)
    is_vectorized = line_alignment % 4 == start_alignment % 4 == 0
    return {"Input": get_c_type(matrix), "VECTOR_AXIS": axis if is_vectorized else -1}


def get_c_type(array: Array) -> str:
    return C_TYPES[get_dtype_name(array.dtype)]


def _get_device_and_stream(array: Array) -> tuple[int, int]:
    if (stream := get_backend(array).runtime.get_cuda_stream(array)) is None:
        raise UnsupportedDeviceError("it needs an NVIDIA GPU")
    return stream


@functools.cache
def _load_driver() -> Any:
    try:
        from cuda.bindings import driver, nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            "the CUDA kernels need cuda-bindings and NVRTC. Install anypca's cuda12 or cuda13 "
            f"extra, to match the CUDA version of torch or CuPy. ({error})"
        ) from error
    unwrap_cuda_result(driver.cuInit(0))
    return driver


@functools.cache
def _query_device_limits(device_index: int) -> DeviceLimits:
    driver = _load_driver()
    handle = unwrap_cuda_result(driver.cuDeviceGet(device_index))

    def get_attribute(name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(unwrap_cuda_result(driver.cuDeviceGetAttribute(attribute, handle)))

    return DeviceLimits(
        10 * get_attribute("COMPUTE_CAPABILITY_MAJOR") + get_attribute("COMPUTE_CAPABILITY_MINOR"),
        get_attribute("MULTIPROCESSOR_COUNT"),
        get_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    )


@functools.cache
def _retain_primary_context(device_index: int) -> Any:
    """Return the device's primary context, which torch and CuPy use too."""
    driver = _load_driver()
    return unwrap_cuda_result(
        driver.cuDevicePrimaryCtxRetain(unwrap_cuda_result(driver.cuDeviceGet(device_index)))
    )


@functools.cache
def _load_module(device_index: int, module: KernelModule) -> Any:
    binary = load_or_compile_cubin(module, _query_device_limits(device_index).compute_capability)
    return unwrap_cuda_result(_load_driver().cuModuleLoadData(binary))


@functools.cache
def _load_function(device_index: int, module: KernelModule, name: str) -> Any:
    driver = _load_driver()
    function = unwrap_cuda_result(
        driver.cuModuleGetFunction(_load_module(device_index, module), name.encode())
    )
    attributes = driver.CUfunction_attribute
    static_bytes = driver.cuFuncGetAttribute(
        attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function
    )
    limit = _query_device_limits(device_index).max_shared_bytes - unwrap_cuda_result(static_bytes)
    attribute = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    unwrap_cuda_result(driver.cuFuncSetAttribute(function, attribute, limit))
    return function
