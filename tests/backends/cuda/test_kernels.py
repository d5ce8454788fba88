"""Each kernel of a pass over the rows against float64, through its real launch code."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from anypca._backends import enter_compute_context
from anypca._backends.base import AffineMap, estimate_shift
from anypca._backends.cuda import launcher, scatter
from anypca._backends.cuda.projection import PROJECTION
from anypca._backends.cuda.quantization import QUANTIZATION, SHIFT_ESTIMATION, Quantizer
from tests.array_backends import to_host
from tests.contract import make_noise

pytestmark = [
    pytest.mark.backends("torch-cuda", "cupy"),
    pytest.mark.usefixtures("_enter_compute_context"),
]
SLAB_ROWS = 256


@pytest.fixture
def _enter_compute_context(backend):
    """The tests call `fast`, which has no fallback, and which needs the compute context."""
    with enter_compute_context(backend([0.0])):
        yield


def make_padded_view(to_backend, X, left, right):
    """Return X as a view into NaN, which exposes any out-of-bounds read."""
    filler = np.nan if X.dtype.kind == "f" else 1
    padded = np.pad(X, ((4, 1), (left, right)), constant_values=filler)
    return to_backend(padded)[4:-1, left : left + X.shape[1]]


LAYOUTS = {
    "rows": lambda to_backend, X: to_backend(X),
    "columns": lambda to_backend, X: to_backend(X.T.copy()).T,
    "padded": lambda to_backend, X: make_padded_view(to_backend, X, 8, 8),
    "unaligned": lambda to_backend, X: make_padded_view(to_backend, X, 1, 3),
    "unaligned columns": lambda to_backend, X: make_padded_view(to_backend, X.T.copy(), 1, 2).T,
    "strided": lambda to_backend, X: to_backend(X.repeat(2, 0).repeat(3, 1))[::2, ::3],
}
DTYPES = ["float32", "float16", "bfloat16", "uint8", "int8", "int16", "uint16", "bool"]


def convert_to_dtype(backend, X, dtype):
    """Return X in `dtype` on the backend, and its exact values on the host."""
    if dtype == "bfloat16":
        if not isinstance(rows := backend(X), torch.Tensor):
            pytest.skip("this library has no bfloat16 dtype")
        return rows.bfloat16(), to_host(rows.bfloat16())
    X = X > 3 if dtype == "bool" else (X * 20 if "u" not in dtype else abs(X) * 20).astype(dtype)
    return backend(X), X


def make_quantizer(backend, X, sqrt_weights):
    """Return a quantizer on the device, its float32 rows before scaling, and its scales."""
    shifts, scales = make_noise(X.shape[1]), np.exp2(-np.arange(X.shape[1]) % 3)
    w = np.ones((len(X), 1), np.float32) if sqrt_weights is None else sqrt_weights[:, None]
    y = np.where(w > 0, (X.astype(np.float32) - shifts) * w, 0)
    sqrt_weights = None if sqrt_weights is None else backend(sqrt_weights)
    return Quantizer(backend(shifts, float), backend(scales), sqrt_weights), y, scales


def assert_moments(moments, y, sqrt_weights):
    sums, squares = to_host(moments)
    w = 1.0 if sqrt_weights is None else sqrt_weights[:, None].astype(float)
    assert_allclose(squares, np.sum(y.astype(float) ** 2, axis=0), rtol=2e-6)
    assert_allclose(sums, np.sum(y * w, axis=0, dtype=float), atol=1e-6 * np.abs(y).sum(0).max())


def check_quantization(backend, rows, X, sqrt_weights=None):
    (n, d), gains = X.shape, np.float32([1, 1.5, 1.25])[: math.ceil(len(X) / SLAB_ROWS)]
    quantizer, y, scales = make_quantizer(backend, X, sqrt_weights)
    slabs, moments = QUANTIZATION.fast(rows, quantizer, backend(gains), SLAB_ROWS, True)
    padded = np.pad(np.float32(y / scales), ((0, -n % SLAB_ROWS), (0, 0))).reshape(-1, SLAB_ROWS, d)
    assert_array_equal(to_host(slabs), np.float16(padded * gains[:, None, None]))
    assert_moments(moments, y, sqrt_weights)


def check_fused_scatter(backend, rows, X, sqrt_weights=None):
    if launcher.require_supported_gpu(rows).compute_capability != 90:
        pytest.skip("the kernel needs sm_90")
    quantizer, y, scales = make_quantizer(backend, X, sqrt_weights)
    actual, moments = scatter.FUSED_SCATTER.fast(rows, quantizer, 128)
    assert_moments(moments, y, sqrt_weights)
    expected = (y / scales).T @ (y / scales)
    norms = np.sqrt(expected.diagonal())
    assert np.abs((to_host(actual) - expected) / norms / norms[:, None]).max() < 1e-3
    assert_array_equal(to_host(actual), to_host(actual).T)


for_both_quantizers = pytest.mark.parametrize("check", [check_quantization, check_fused_scatter])


@for_both_quantizers
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 1), (300, 64), (515, 135)])
def test_quantization_in_every_layout(backend, check, layout, shape):
    X = make_noise(*shape) + 3
    check(backend, LAYOUTS[layout](backend, X), X)


@for_both_quantizers
@pytest.mark.parametrize("dtype", DTYPES)
def test_quantization_of_every_dtype(backend, check, dtype):
    check(backend, *convert_to_dtype(backend, make_noise(300, 24) + 3, dtype))


@for_both_quantizers
def test_quantization_ignores_rows_of_zero_weight(backend, check):
    X, sqrt_weights = make_noise(300, 70), np.float32(np.arange(300) % 3)
    X[::3] = np.nan
    check(backend, backend(X), X, sqrt_weights)


def test_fused_scatter_with_several_launches_and_ring_wraparound(backend, monkeypatch):
    monkeypatch.setattr(scatter, "MAX_SLABS_PER_LAUNCH", 9)
    monkeypatch.setattr(scatter, "RING_FACTOR", 0)
    X = make_noise(3001, 260) + 3
    check_fused_scatter(backend, backend(X), X, np.float32(np.arange(len(X)) % 3))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_shift_kernel_equals_the_reference(backend, layout, dtype):
    X = np.c_[make_noise(77, 9) + 3, np.full(77, 0.1, np.float32)]
    sample, values = convert_to_dtype(lambda array: LAYOUTS[layout](backend, array), X, dtype)
    expected = estimate_shift(values, None, "float32")
    assert_array_equal([*map(to_host, SHIFT_ESTIMATION.fast(sample))], expected)


def run_projection(backend, rows, affine, out):
    return to_host(PROJECTION.fast(rows, AffineMap(*map(backend, affine)), out))


def project_and_check(backend, rows, affine, dtype=np.float32):
    out = backend(np.full((len(rows) + 1, affine.matrix.shape[1]), 77, dtype))
    squares = run_projection(backend, rows, affine, out[:-1]).sum(axis=0, dtype=float)
    assert np.all(to_host(out)[-1] == 77)
    if dtype == np.float32 and np.abs(to_host(out)).max() < 1e18:
        assert_allclose(squares, np.sum(to_host(out)[:-1].astype(float) ** 2, axis=0), rtol=1e-6)
    return to_host(out)[:-1]


def make_affine_map(d, k, shift=3.0, stds=1.0):
    return AffineMap(
        np.full(d, shift), np.ones(d) * stds**2, make_noise(d, k, seed=1, dtype=float), np.zeros(k)
    )


def assert_float32_accuracy(scores, X, affine):
    """Each score is within a few roundings of its own terms."""
    centered = X.astype(float) - affine.shift
    terms = np.sqrt(centered**2 @ affine.matrix**2) + np.abs(affine.bias)
    assert np.all(np.abs(scores - centered @ affine.matrix - affine.bias) <= 2e-6 * terms)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("n", "d"), [(1, 1), (132, 72), (45, 99)])
def test_projection_in_every_layout(backend, layout, n, d):
    X, affine = make_noise(n, d) + 3, make_affine_map(d, 5)._replace(bias=np.arange(5.0))
    assert_float32_accuracy(
        project_and_check(backend, LAYOUTS[layout](backend, X), affine), X, affine
    )


@pytest.mark.parametrize("k", [1, 17, 100, 129, 300])
def test_projection_to_any_number_of_components(backend, k):
    X, affine = make_noise(130, 40) + 3, make_affine_map(40, k)
    assert_float32_accuracy(project_and_check(backend, backend(X), affine), X, affine)


@pytest.mark.parametrize("dtype", DTYPES)
def test_projection_of_every_dtype(backend, dtype):
    (rows, X), affine = (
        convert_to_dtype(backend, make_noise(40, 24) + 3, dtype),
        make_affine_map(24, 5),
    )
    assert_float32_accuracy(project_and_check(backend, rows, affine), X, affine)


@pytest.mark.parametrize("stored_count", [0, 3, 130])
def test_scores_that_are_not_stored_are_still_measured(backend, stored_count):
    X, affine = make_noise(70, 40) + 3, make_affine_map(40, 133)._replace(bias=np.arange(133.0))
    out, expected = (
        backend(np.zeros((70, stored_count), np.float32)),
        (X - 3.0) @ affine.matrix + affine.bias,
    )
    squares = run_projection(backend, backend(X), affine, out)
    assert_allclose(squares.sum(axis=0), np.sum(expected**2, axis=0), rtol=2e-6)
    assert_allclose(to_host(out), expected[:, :stored_count], atol=1e-4)


def test_float16_scores_are_rounded_once(backend):
    X, affine = backend(make_noise(40, 24)), make_affine_map(24, 5)
    assert_array_equal(
        project_and_check(backend, X, affine, np.float16),
        np.float16(project_and_check(backend, X, affine)),
    )


def test_rows_far_from_the_fitted_range(backend):
    affine = make_affine_map(70, 5, shift=0.0)
    X = make_noise(60, 70) * np.logspace(-25, 25, 60, dtype=np.float32)[:, None]
    X[7] = 0
    assert_float32_accuracy(project_and_check(backend, backend(X), affine), X, affine)


def test_columns_of_widely_different_scales(backend):
    stds = np.logspace(-11, 11, 70)
    X, affine = np.float32(make_noise(40, 70) * stds), make_affine_map(70, 5, 0.0, stds)
    affine = affine._replace(matrix=affine.matrix / stds[:, None])
    assert_float32_accuracy(project_and_check(backend, backend(X), affine), X, affine)


def test_small_component_beside_a_large_one(backend):
    stds = np.logspace(0, -7, 8)
    X = np.float32(make_noise(40, 8) * stds)
    affine = make_affine_map(8, 8, 0.0, stds)._replace(matrix=np.eye(8))
    assert_allclose(project_and_check(backend, backend(X), affine) / stds, X / stds, atol=2e-6)


@pytest.mark.parametrize("std", [0, 1e-30, 1e-12])
def test_large_value_in_a_column_fitted_as_constant(backend, std):
    X, affine = make_noise(40, 20) + 3, make_affine_map(20, 5)
    affine.variance[2], affine.matrix[2], X[:, 2] = std**2, std, 1e12
    assert_float32_accuracy(project_and_check(backend, backend(X), affine), X, affine)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_stays_in_its_row(backend, value):
    X = make_noise(40, 70)
    X[9, 69] = value
    finite = np.isfinite(project_and_check(backend, backend(X), make_affine_map(70, 5)))
    assert_array_equal(finite, np.broadcast_to(np.arange(40)[:, None] != 9, (40, 5)))


def test_long_sum_of_positive_terms_has_no_truncation_bias(backend):
    X, affine = abs(make_noise(3, 4000)) + 3, make_affine_map(4000, 5)
    affine = affine._replace(matrix=abs(affine.matrix))
    assert_allclose(
        project_and_check(backend, backend(X), affine),
        (X - affine.shift) @ affine.matrix,
        rtol=1e-6,
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_offsets_past_32_bits(backend, transposed):
    """On the emulator, only the pages that are written take host memory."""
    values, shape = np.uint8(abs(make_noise(8, 8)) * 20), (8, 2**29)
    if backend.name == "cupy":
        X = pytest.importorskip("cupy").empty(shape, np.uint8)[:, :8]
    else:
        X = backend(values).new_empty(shape)[:, :8]
    X[...] = backend(values)
    X, values, affine = *((X.T, values.T) if transposed else (X, values)), make_affine_map(8, 5)
    check_quantization(backend, X, values)
    assert_float32_accuracy(project_and_check(backend, X, affine), values, affine)
    check_fused_scatter(backend, X, values)


@pytest.mark.parametrize(("slabs", "width"), [(1, 8), (3, 136), (2, 264), (1, 520)])
def test_block_triangle_gives_the_full_product(backend, slabs, width):
    operands, weights = (
        make_noise(slabs, SLAB_ROWS, width, dtype=np.float16),
        np.float32([1, 0.5, 0.3])[:slabs],
    )
    total = to_host(scatter.SLAB_PRODUCT.fast(backend(operands), backend(weights)))
    expected = np.tensordot(weights, operands.mT.astype(float) @ operands, 1)
    assert_allclose(total, expected, atol=3e-6 * expected.max())
    assert_array_equal(total[256:, :256], total[:256, 256:].T)
