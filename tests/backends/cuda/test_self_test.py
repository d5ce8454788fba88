"""A fast path that raises or is wrong is disabled with one warning, and results stay accurate."""

import subprocess
import sys
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anypca
from anypca import __main__ as report
from anypca._backends import get_backend, self_test
from anypca._backends.arrays import get_library_and_device
from anypca._backends.cuda import launcher, scatter
from anypca._backends.cuda import sparse as cusparse
from anypca._backends.cuda.eigensolver import EIGENSOLVER
from anypca._backends.cuda.projection import PROJECTION
from anypca._backends.cuda.quantization import QUANTIZATION, SHIFT_ESTIMATION
from anypca._backends.cuda.scatter import SLAB_PRODUCT
from anypca._backends.cuda.transfer import import_cuda_backend
from anypca._backends.sparse import to_sparse_blocks
from benchmarks.datasets import make_planted, make_power_law, make_sparse_counts
from tests.array_backends import get_library_name, to_host
from tests.contract import assert_contract, reduce_and_verify
from tests.cuda_emulator import trace
from tests.inputs.test_sparse import to_sparse  # noqa: F401

pytestmark = [
    pytest.mark.backends("torch-cuda", "cupy"),
    pytest.mark.every_case,
    pytest.mark.filterwarnings("ignore:Sparse.*:UserWarning"),
]
X = make_power_law(1100, 64, exponent=1.0)


@pytest.fixture(autouse=True)
def _reset_self_tests_and_lower_thresholds(monkeypatch):
    for name in ("fast_path_status", "_tested_variants", "_warned_reasons"):
        monkeypatch.setattr(self_test, name, type(getattr(self_test, name))())
    monkeypatch.setattr("anypca._blockwise.moments.MIN_16BIT_ROWS", 1000)


@pytest.fixture
def fast_paths(backend, tune_backend):
    tune_backend(backend([0.0]), min_float32_flops=0, min_fused_elements=1000)
    return {"quantization": QUANTIZATION, "product": SLAB_PRODUCT, "projection": PROJECTION}


@contextmanager
def expect_one_warning(match):
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    (warning,) = (item for item in caught if item.category is RuntimeWarning)
    assert match in str(warning.message)


def inject_fault(monkeypatch, path, apply_fault, condition=lambda first: True):
    original = path.fast

    def call_with_fault(first, *others):
        result = original(first, *others)
        if condition(first):
            scores = others[-1] if "projection" in path.name else result
            apply_fault(scores[0] if isinstance(scores, tuple) else scores)
        return result

    monkeypatch.setitem(vars(path), "fast", call_with_fault)


def scale_slightly(result):
    result *= 1.002


def zero_one_entry(result):
    result[(1,) * (result.ndim - 1) + (-9,)] = 0


def set_to_zero(result):
    result *= 0


def raise_launch_error(result):
    raise RuntimeError("too many resources requested for launch")


@pytest.mark.parametrize("name", ["quantization", "product", "projection"])
@pytest.mark.parametrize("fault", [scale_slightly, zero_one_entry, raise_launch_error])
def test_a_faulty_kernel(backend, fast_paths, monkeypatch, name, fault):
    inject_fault(monkeypatch, fast_paths[name], fault)
    with expect_one_warning("too many resources" if fault is raise_launch_error else f"{name}"):
        first = reduce_and_verify(backend, X, weights=np.arange(1100) % 3)
        second = reduce_and_verify(backend, X, weights=np.arange(1100) % 3)
    assert_array_equal(to_host(first.components), to_host(second.components))


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("product", set_to_zero),
        ("product", lambda result: result.__imul__(1.01)),
        ("projection", raise_launch_error),
    ],
)
def test_fault_that_passes_the_self_test(backend, fast_paths, monkeypatch, name, fault):
    inject_fault(
        monkeypatch, fast_paths[name], fault, condition=lambda first: first.shape[-1] < 100
    )
    with expect_one_warning("too many resources" if fault is raise_launch_error else "own sums"):
        reduce_and_verify(backend, X)
        reduce_and_verify(backend, X)


def test_each_variant_is_self_tested_once(backend, fast_paths, monkeypatch):
    calls = []
    inject_fault(
        monkeypatch,
        fast_paths["projection"],
        scale_slightly,
        lambda first: calls.append(1) or first.itemsize == 2,
    )
    model = anypca.fit(X, 5)
    for _ in range(3):
        model.transform(backend(X))
    assert len(calls) == 1 + 3
    with expect_one_warning("projection"):
        scores = model.transform(backend(X, np.float16))
    assert np.mean(to_host(scores) == model.transform(X.astype(np.float16))) > 0.99


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8", "bool"])
def test_self_test_matrix_has_the_layout_of_the_input(backend, dtype):
    base = backend(np.ones((48, 96)), dtype)
    for rows in (base, base.T, base[:, 4:76], base[:, 1:], base[::2, ::3], base[:, :70].T):
        with get_backend(rows).runtime.enter_compute_context(rows):
            assert self_test.get_memory_layout(
                self_test.make_test_matrix(rows)
            ) == self_test.get_memory_layout(rows)


def test_out_of_memory_does_not_disable_a_kernel(backend, fast_paths, monkeypatch):
    def raise_memory_error(result):
        raise MemoryError

    inject_fault(monkeypatch, fast_paths["quantization"], raise_memory_error)
    with pytest.raises(MemoryError):
        anypca.fit(backend(X))
    assert self_test.is_fast_path_enabled(fast_paths["quantization"].name, backend(X))


@pytest.mark.parametrize("fault", [scale_slightly, raise_launch_error])
@pytest.mark.parametrize("path", [SHIFT_ESTIMATION, EIGENSOLVER], ids=lambda path: path.name)
def test_a_faulty_shift_or_eigensolver(backend, fast_paths, monkeypatch, path, fault):
    inject_fault(monkeypatch, path, fault)
    with expect_one_warning("too many resources" if fault is raise_launch_error else path.name):
        reduce_and_verify(backend, X)


@pytest.mark.parametrize("fault", [set_to_zero, zero_one_entry, raise_launch_error])
def test_a_faulty_fused_scatter(backend, fast_paths, monkeypatch, attempted_precisions, fault):
    if launcher.require_supported_gpu(backend(X)).compute_capability != 90:
        pytest.skip("the kernel needs sm_90")
    monkeypatch.setattr(scatter, "MIN_FUSED_COLUMNS", 0)
    inject_fault(monkeypatch, scatter.FUSED_SCATTER, fault)
    with expect_one_warning(
        "too many resources" if fault is raise_launch_error else "fused scatter"
    ):
        reduce_and_verify(backend, X, 3)
    assert attempted_precisions == ["float16"]


@pytest.mark.parametrize("missing", ["cuda-bindings", "NVRTC"])
def test_library_operations_replace_missing_dependencies(backend, fast_paths, monkeypatch, missing):
    def fail_to_load():
        raise RuntimeError("Failure finding libnvrtc.so")

    for name in ("_load_driver", "_query_device_limits"):
        monkeypatch.setattr(launcher, name, getattr(launcher, name).__wrapped__)
    if missing == "NVRTC":
        monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", fail_to_load)
    else:
        monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with expect_one_warning("cuda12 or cuda13 extra"):
        reduce_and_verify(backend, X)


def test_rocm_needs_no_warning(backend, fast_paths, monkeypatch):
    if backend.name == "cupy":
        # Patch only anypca's reference: CuPy's eigh also reads is_hip, and then rejects cuSOLVER.
        runtime = SimpleNamespace(**vars(sys.modules["cupy"].cuda.runtime) | {"is_hip": True})
        monkeypatch.setattr("anypca._backends.cuda.cupy.runtime", runtime)
    else:
        monkeypatch.setattr("torch.version.hip", "7.0")
    with trace.record_calls() as calls:
        reduce_and_verify(backend, X)
    assert not [call for call in calls.launches if call.name.startswith("kernel.")]
    assert (
        "NVIDIA"
        in self_test.fast_path_status[get_library_and_device(backend(X))]["the projection kernel"]
    )


def test_old_gpu_needs_no_warning(backend, fast_paths, emulate_gpu):
    emulate_gpu(75, 8)
    reduce_and_verify(backend, X)
    assert (
        "sm_80"
        in self_test.fast_path_status[get_library_and_device(backend(X))]["the projection kernel"]
    )


@pytest.mark.backends("torch-cuda")
def test_bfloat16_on_an_old_gpu_leaves_tensor_cores_on(
    backend, fast_paths, emulate_gpu, attempted_precisions
):
    emulate_gpu(75, 8)
    rows = backend(X - X.mean(axis=0)).bfloat16()
    assert_contract(to_host(rows), anypca.fit(rows, 3))
    assert attempted_precisions == ["float16"]
    assert self_test.is_fast_path_enabled(SLAB_PRODUCT.name, rows)


@pytest.mark.backends("torch-cuda")
def test_a_capture_before_the_self_test_leaves_the_kernel_on(backend, fast_paths):
    import torch

    model, rows, graph = anypca.fit(X, 5), backend(X), torch.cuda.CUDAGraph()
    column_major = rows.T.contiguous().T
    with (
        pytest.raises(RuntimeError, match="before the capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        model.transform(rows + 0)
    model.transform(rows)
    with torch.cuda.graph(graph):
        results = model.transform(rows), model.transform(column_major)  # an untested variant
    rows *= 2
    column_major *= 2
    graph.replay()
    for scores in results:
        assert_allclose(to_host(scores), model.transform(2 * X), atol=1e-4)
    assert self_test.is_fast_path_enabled(PROJECTION.name, rows)


@pytest.mark.backends("cupy")
def test_a_faulty_conversion(backend, monkeypatch):
    inject_fault(monkeypatch, import_cuda_backend("cupy").FLOAT_CONVERSION, zero_one_entry)
    with expect_one_warning("conversion"):
        reduce_and_verify(backend, X[:50, :5] * np.float32(1e-38))


@pytest.mark.parametrize(
    "product", ["compute_scatter", "sum_column_squares", "matmul", "transposed_matmul"]
)
def test_a_faulty_sparse_product(to_sparse, monkeypatch, product):  # noqa: F811
    matrix = make_sparse_counts(900, 300, 0.02)
    path = getattr(to_sparse_blocks(to_sparse(matrix)).operations, product)
    only_when_large = not product.endswith("matmul")
    inject_fault(
        monkeypatch, path, set_to_zero, lambda first: first.shape[0] > 100 * only_when_large
    )
    with expect_one_warning("cuSPARSE"):
        scores, model = anypca.reduce(to_sparse(matrix), 5, solver="covariance")
    assert_contract(matrix.toarray(), model, scores)


def test_sparse_scatter_is_computed_in_bounded_blocks(to_sparse, monkeypatch):  # noqa: F811
    matrix, sizes = make_sparse_counts(900, 300, 0.02), []
    monkeypatch.setattr(cusparse, "MAX_INTERMEDIATE_PRODUCTS", 5000)
    blocks = to_sparse_blocks(to_sparse(matrix))
    slice_rows = type(blocks).slice_rows
    monkeypatch.setattr(
        type(blocks),
        "slice_rows",
        lambda self, rows: (
            sizes.append(np.sum(np.diff(self.host_indptr)[rows] ** 2.0) * (self.shape[0] == 900))
            or slice_rows(self, rows)
        ),
    )
    assert_contract(matrix.toarray(), anypca.fit(to_sparse(matrix), 5, solver="covariance"))
    assert sum(sizes) > 30_000
    assert max(sizes) < 5000 + np.diff(matrix.indptr).max() ** 2


def test_report_lists_disabled_kernels_with_reasons(backend, fast_paths, monkeypatch, capsys):
    monkeypatch.setattr(report, "TEST_ROW_COUNT", 1100)
    monkeypatch.setattr(report, "CUDA_LIBRARIES", [get_library_name(backend.name)])
    inject_fault(monkeypatch, fast_paths["projection"], raise_launch_error)
    assert report.main() == 0
    text = capsys.readouterr().out.partition("on cuda:0")[2]
    assert "the quantization kernel: on" in text
    assert "the projection kernel: off (RuntimeError: too many resources" in text
    assert "accuracy: ok" in text

    monkeypatch.setitem(
        vars(fast_paths["projection"]), "reference", lambda block, mapping, out: out[:1]
    )
    assert report.main() == 1
    assert "accuracy: FAILED" in capsys.readouterr().out


@pytest.mark.backends("numpy")
def test_the_report_as_a_command(backend):
    text = subprocess.check_output([sys.executable, "-m", "anypca"], text=True)
    assert f"numpy {np.__version__}" in text
    assert text.count("accuracy: ok") >= 2


@pytest.mark.backends("torch-cuda")
def test_self_tests_pass_on_a_non_default_stream(backend, monkeypatch, attempted_precisions):
    import torch

    monkeypatch.setattr("anypca._backends.self_test._tested_variants", set())
    X = make_planted(16_384, 64)
    with torch.cuda.stream(torch.cuda.Stream()):
        model = anypca.fit(backend(X))
    assert attempted_precisions == ["float16"]
    assert_contract(X, model, variance=0.99)
