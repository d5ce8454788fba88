"""Fast paths, which run only after they have matched a reference on the user's own device."""

import math
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from anypca import _backends
from anypca._backends.arrays import (
    Array,
    convert_like,
    get_address,
    get_dtype_name,
    get_library_and_device,
    get_namespace,
    get_strides,
    get_work_template,
    to_numpy,
)

# The allowed difference from the reference, relative to the column's root mean square. Float32 sums
# of a few hundred terms in different orders differ by up to about 2e-6.
SELF_TEST_RTOL = {"float64": 1e-12, "float32": 1e-5}
# Two such float32 results round to adjacent 16-bit values in well under this fraction of entries.
MAX_MISMATCH_FRACTION = 0.02
EPSILON_16BIT = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
# No kernel is specialized for an alignment of more than this many bytes or elements.
MAX_ALIGNMENT = 16

# (library, device) -> the name of each tested path -> why it is disabled, or None if it is enabled.
fast_path_status: dict[tuple[str, str], dict[str, str | None]] = {}
_tested_variants: set[Hashable] = set()
_warned_reasons: dict[str, object] = {}


class UnsupportedDeviceError(Exception):
    """The hardware or the extra that a fast path needs is absent. It is disabled silently."""


def is_close_to_reference(actual: Array, expected: Array) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    dtype = get_dtype_name(expected.dtype)
    column_count = expected.shape[-1] if expected.ndim > 1 else 1
    expected = to_numpy(expected).astype(float).reshape(-1, column_count)
    error = np.abs(to_numpy(actual).reshape(-1, column_count) - expected)
    rtol = SELF_TEST_RTOL.get(dtype, SELF_TEST_RTOL["float32"])
    tolerance = rtol * np.sqrt(np.mean(expected**2, axis=0))
    is_within_ulp = error <= tolerance + EPSILON_16BIT.get(dtype, 0) * np.abs(expected)
    return bool(is_within_ulp.all() and np.mean(error > tolerance) <= MAX_MISMATCH_FRACTION)


@dataclass(frozen=True)
class FastPath:
    """Calls `fast` if it has passed its self-test, and otherwise the equivalent `reference`.

    A call's first argument determines the device. Paths with the same name are disabled together.
    """

    name: str
    fast: Callable[..., Any]
    reference: Callable[..., Any]
    # (*arguments) -> the key that determines which code is compiled for them.
    get_variant: Callable[..., Hashable]
    # (*arguments) -> small arguments of the same variant that cover the edge cases.
    make_test_arguments: Callable[..., tuple[Any, ...]]
    # (result, *arguments) -> whether the result is plausible. It runs after every call.
    check_postcondition: Callable[..., bool] = lambda *_: True
    # (result, *arguments) -> the arrays that the self-test compares.
    list_outputs: Callable[..., tuple[Array, ...]] = lambda result, *_: (
        result if isinstance(result, tuple) else (result,)
    )
    is_close: Callable[[Array, Array], bool] = is_close_to_reference

    def __call__(self, *arguments: Any) -> Any:
        result = (
            self.call_or_disable(self.fast, *arguments) if self.is_verified(*arguments) else None
        )
        if result is not None:
            if self.check_postcondition(result, *arguments):
                return result
            reason = f"{self.name} gave a result that violates its postcondition"
            disable_fast_path(self.name, get_work_template(arguments[0]), reason)
        return self.reference(*arguments)

    def is_verified(self, *arguments: Any) -> bool:
        """Return whether `fast` is enabled. The first call for each variant runs the self-test."""
        template = get_work_template(arguments[0])
        key = self.fast, get_library_and_device(template), self.get_variant(*arguments)
        if key not in _tested_variants and is_fast_path_enabled(self.name, template):
            if _backends.get_backend(template).runtime.is_capturing_graph():
                return False  # the self-test copies its result to the host
            self._run_self_test(template, arguments)
            _tested_variants.add(key)
        return is_fast_path_enabled(self.name, template)

    def call_or_disable(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, or None if this path is disabled. An error disables it."""
        template = get_work_template(arguments[0])
        try:
            return function(*arguments) if is_fast_path_enabled(self.name, template) else None
        except UnsupportedDeviceError as error:
            fast_path_status.setdefault(get_library_and_device(template), {})[self.name] = str(
                error
            )
        except Exception as error:  # compilers and drivers raise many exception types
            if isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__:
                raise
            disable_fast_path(self.name, template, format_error(error))
        return None

    def _run_self_test(self, template: Array, arguments: tuple[Any, ...]) -> None:
        def compute_outputs(function: Callable[..., Any]) -> tuple[Array, ...]:
            test_arguments = self.make_test_arguments(*arguments)
            return self.list_outputs(function(*test_arguments), *test_arguments)

        # The reference's errors propagate. Synchronizing raises its asynchronous errors here too.
        expected = compute_outputs(self.reference)
        to_numpy(expected[-1])
        actual = self.call_or_disable(lambda _: compute_outputs(self.fast), template)
        if actual is None:
            return
        if all(map(self.is_close, actual, expected)):
            fast_path_status.setdefault(get_library_and_device(template), {}).setdefault(
                self.name, None
            )
        else:
            reason = f"{self.name} gave a wrong result in its self-test"
            disable_fast_path(self.name, template, reason)


def is_fast_path_enabled(name: str, template: Array) -> bool:
    return not fast_path_status.get(get_library_and_device(template), {}).get(name)


def disable_fast_path(name: str, template: Array, reason: str) -> None:
    """Disable `name` on `template`'s device until the process ends. Warn once for each `reason`."""
    fast_path_status.setdefault(get_library_and_device(template), {})[name] = reason
    if _warned_reasons.setdefault(reason, token := object()) is token:  # atomic, unlike a set
        warnings.warn(
            f"anypca is using slower library operations on this device, with the same accuracy: "
            f"{reason.rstrip('.')}. `python -m anypca` prints what a bug report needs.",
            RuntimeWarning,
            stacklevel=2,
        )


def format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def get_memory_layout(matrix: Array) -> tuple[str, int | None, int, int]:
    """Return the dtype, the contiguous axis or None, and the stride's and address's alignments."""
    strides = get_strides(matrix) or ()
    axis = 1 if strides[1] == 1 else 0 if strides[0] == 1 else None
    stride_alignment = 1
    if axis is not None:
        stride_alignment = math.gcd(matrix.shape[axis], strides[1 - axis], MAX_ALIGNMENT)
    address_alignment = math.gcd(get_address(matrix), MAX_ALIGNMENT) // matrix.itemsize
    return get_dtype_name(matrix.dtype), axis, stride_alignment, address_alignment


def make_test_matrix(matrix: Array, scale: int = 1) -> Array:
    """Return random values in `matrix`'s layout, with about `scale` times 300 rows and 140 columns.

    The result has partial tiles, and is a view of a larger array, to expose out-of-bounds reads.
    """
    dtype, axis, stride_alignment, start = get_memory_layout(matrix)
    outer_size, inner_size = (141, 288) if axis == 0 else (301, 128)
    step = 2 if axis is None else 1
    inner_extent = step * (scale * inner_size + stride_alignment)
    padded_shape = (scale * outer_size + 1, inner_extent + 2 * MAX_ALIGNMENT)
    values = np.random.default_rng(0).normal(40, 12, padded_shape)
    values = (values > 40).astype(float) if dtype == "bool" else values.clip(0, 127)
    padded = get_namespace(matrix).astype(convert_like(values, matrix, "float32"), matrix.dtype)
    view = padded[:-1, start : start + inner_extent : step]
    return view.T if axis == 0 else view
