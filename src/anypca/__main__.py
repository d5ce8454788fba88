"""`python -m anypca`: what a bug report needs. It exits with 1 if an accuracy check fails."""

import importlib.metadata
import importlib.util
import os
import platform
import re
import sys
import traceback
import warnings

import numpy as np

import anypca
from anypca._accuracy import TOLERANCES, is_eigenvalue_resolved
from anypca._backends import get_backend, get_compute_view, self_test
from anypca._backends.arrays import Array, convert_like, get_library_and_device, to_numpy
from anypca._backends.cuda.transfer import (
    CUDA_LIBRARIES,
    create_verified_transfer,
    import_cuda_backend,
)

PACKAGE_PATTERN = (
    "numpy|scipy|array.api.compat|threadpoolctl|narwhals|llvmlite|"
    "torch|cuda.bindings|nvidia.cuda.nvrtc.*|cupy.*|dask|scikit.learn"
)
MAX_SCORE_ERROR = 1e-5
# The smallest problem that uses the tensor-core covariance and the fused projection.
TEST_ROW_COUNT, TEST_COLUMN_COUNT, TEST_COMPONENT_COUNT = 16_384, 256, 20


def main() -> int:
    print(f"anypca {anypca.__version__}, Python {platform.python_version()}, {platform.platform()}")
    versions = {item.name or "": item.version for item in importlib.metadata.distributions()}
    names = sorted(name for name in versions if re.fullmatch(PACKAGE_PATTERN, name, re.I))
    print(", ".join(f"{name} {versions[name]}" for name in names))

    cpu = f"{os.cpu_count()} {platform.machine()} cores"
    results = [_run_and_print_accuracy_test(f"NumPy on {cpu}", np.empty(0))]
    for library in sorted(CUDA_LIBRARIES, reverse=True):
        if not importlib.util.find_spec(library):
            print(f"\n{library}: not installed")
            continue
        try:
            if library == "torch":
                template = importlib.import_module(library).empty(0)
                results.append(_run_and_print_accuracy_test(f"torch on {cpu}", template))
            backend = import_cuda_backend(library)
            for index in range(max(backend.get_device_count(), 1)):
                template = create_verified_transfer(library, index).work_template
                title = f"{library} on cuda:{index} ({backend.describe_device(template)})"
                results.append(_run_and_print_accuracy_test(title, template))
        except Exception as error:
            print(f"\n{library} on CUDA: not available. {self_test.format_error(error)}")
    return 0 if all(results) else 1


def _run_and_print_accuracy_test(title: str, template: Array) -> bool:
    print(f"\n{title}", flush=True)
    try:
        with warnings.catch_warnings(action="ignore"):  # their reasons are listed below
            variance_error, score_error = _measure_test_fit_errors(template)
            _run_kernel_self_tests(get_compute_view(template))
    except Exception:
        print(f"  accuracy: FAILED\n{traceback.format_exc()}")
        return False
    for name, reason in self_test.fast_path_status.get(
        get_library_and_device(get_compute_view(template)), {}
    ).items():
        print(f"  {name}: {f'off ({reason})' if reason else 'on'}")
    passed = is_eigenvalue_resolved(1.0, variance_error, 0.0, TOLERANCES["float32"])
    passed = bool(passed and score_error <= MAX_SCORE_ERROR)
    print(
        f"  accuracy: {'ok' if passed else 'FAILED'} "
        f"(variances within {variance_error:.0e} of float64's, scores within {score_error:.0e})"
    )
    return passed


def _run_kernel_self_tests(template: Array) -> None:
    """A CPU's kernels would otherwise be self-tested only by a larger fit than this one."""
    ops = get_backend(template).ops
    ops.supports_16bit_matmul(template)
    ops.supports_kernels(template)


def _measure_test_fit_errors(template: Array) -> tuple[float, float]:
    rng = np.random.default_rng(0)
    n, d, k = TEST_ROW_COUNT, TEST_COLUMN_COUNT, TEST_COMPONENT_COUNT
    mixing = rng.standard_normal((d, d)) / np.arange(1, d + 1)[:, None] ** 0.5
    X = (rng.standard_normal((n, d)) @ mixing + 1000).astype(np.float32)
    scores, model = anypca.reduce(convert_like(X, template, "float32"), k)

    centered = X - X.mean(axis=0, dtype=float)
    expected = np.linalg.eigvalsh(centered.T @ centered / (n - 1))[::-1][:k]
    projected = centered @ to_numpy(model.components).T
    actual = np.stack([to_numpy(model.explained_variance), projected.var(axis=0, ddof=1)])
    score_error = np.linalg.norm(to_numpy(scores) - projected) / np.linalg.norm(projected)
    return float(np.abs(actual / expected - 1).max()), float(score_error)


if __name__ == "__main__":
    sys.exit(main())
