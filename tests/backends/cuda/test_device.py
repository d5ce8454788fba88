"""Host data streamed through a GPU, or through the emulator, which defers every async copy."""

import pickle
import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import anypca
from anypca._backends import require_memory
from anypca._backends.cuda import scatter, transfer
from anypca._blockwise import buffers
from benchmarks.datasets import make_power_law
from tests.contract import (
    assert_contract,
    assert_streamed,
    make_noise,
    make_with_spectrum,
    split_batches,
)

pytestmark = pytest.mark.backends("torch-cuda", "cupy")
X = make_power_law(20_000, 64, exponent=1.0)


@pytest.fixture
def small_gpu_blocks(backend, monkeypatch, tune_backend):
    """Make `device="cuda"` select this backend, with many small blocks."""
    monkeypatch.setattr(transfer, "CUDA_LIBRARIES", ["cupy" if backend.name == "cupy" else "torch"])
    monkeypatch.setattr(scatter, "CUBLAS_SCRATCH_BYTES", 2 << 20)
    tune_backend(backend([0.0]), block_bytes=1 << 19, thin_block_bytes=1 << 19)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (X, {}),
        (np.asfortranarray(X[:9000]).astype(">f4")[::-1], {"scale": True}),
        (X[:9000], {"weights": np.arange(9000) % 3}),
        ((X[:9000] * 9 + 99).astype(np.uint8), {}),
        (make_power_law(40, 9000), {}),
        (make_with_spectrum(9000, 12, np.logspace(0, -9, 12)), {"variance": 1.0}),
    ],
)
def test_results_are_returned_on_the_host(small_gpu_blocks, data, options):
    scores, model = anypca.reduce(data, device="cuda", **options)
    assert type(scores) is type(model.components) is np.ndarray
    assert not re.search(b"torch|cupy", pickle.dumps(model))
    assert_contract(data, model, scores, **options)


def test_the_gpu_holds_two_blocks_at_a_time(small_gpu_blocks, attempted_precisions, monkeypatch):
    sizes, make_blocks = [], transfer.DeviceBlocks

    def make_recorded_blocks(data, device_transfer):
        def allocate_and_record(size, dtype):
            sizes.append(size)
            return device_transfer.allocate_on_device(size, dtype)

        return make_blocks(data, device_transfer._replace(allocate_on_device=allocate_and_record))

    monkeypatch.setattr(transfer, "DeviceBlocks", make_recorded_blocks)
    anypca.reduce(X, device="cuda")
    assert attempted_precisions == ["float16"]
    assert 0 < max(sizes) <= X.size / 4


@pytest.mark.backends("cupy")
@pytest.mark.parametrize(
    "broken_function", ["get_device_count", "matmul"], ids=["no driver", "no cuBLAS"]
)
def test_torch_is_tried_when_cupy_cannot_work(backend, monkeypatch, broken_function):
    def raise_load_error(*arguments):
        raise OSError("libcublas.so.13: cannot open shared object file")

    module = transfer.import_cuda_backend("cupy")
    monkeypatch.setitem(
        vars(module.BACKEND.ops if broken_function == "matmul" else module),
        broken_function,
        raise_load_error,
    )
    monkeypatch.setattr(transfer, "_verified_locations", set())
    assert_contract(X[:999], anypca.fit(X[:999], device="cuda"))
    monkeypatch.setattr(transfer, "CUDA_LIBRARIES", ["cupy"])
    with pytest.raises(RuntimeError, match=r"cupy: OSError: libcublas.*leave device out"):
        anypca.fit(X, device="cuda")


def test_external_allocator_pool_counts_as_free_memory(backend, monkeypatch):
    template, get_exhausted_memory = backend([0.0]), lambda *_: (0, 10**10)
    if backend.name == "cupy":
        monkeypatch.setattr("cupy.cuda.runtime.memGetInfo", get_exhausted_memory)
        monkeypatch.setattr("cupy.cuda.get_allocator", lambda: print)
    else:
        monkeypatch.setattr("torch.cuda.mem_get_info", get_exhausted_memory)
        monkeypatch.setattr("torch.cuda.get_allocator_backend", lambda: "pluggable")
    require_memory(template, 10**9, "", "")
    with pytest.raises(MemoryError):
        require_memory(template, 10**11, "", "")


def test_transform_from_memmap_to_memmap(small_gpu_blocks, tmp_path):
    np.save(tmp_path / "X.npy", X)
    model = anypca.fit(X, 5)
    out = np.lib.format.open_memmap(tmp_path / "Z.npy", "w+", np.float32, (len(X), 5))
    model.transform(np.load(tmp_path / "X.npy", mmap_mode="r"), out=out, device="cuda:0")
    assert_allclose(out, model.transform(X), atol=1e-4)
    assert_allclose(model.transform(X[0], device="cuda"), out[0], atol=1e-4)


@pytest.mark.backends("torch-cuda")
def test_cpu_tensors_stay_cpu_tensors(backend):
    scores, model = anypca.reduce(torch.from_numpy(X), device=torch.device("cuda"))
    assert scores.is_cpu
    assert model.components.is_cpu
    assert_contract(X, model, scores)


@pytest.mark.parametrize(
    ("has_outlier", "expected"), [(False, ["float16"]), (True, ["float16", "float64"])]
)
def test_stream_selects_the_precision_per_block(
    small_gpu_blocks, monkeypatch, moment_passes, has_outlier, expected
):
    monkeypatch.setattr(buffers, "MAX_BUFFER_BLOCKS", 100)
    rows = make_power_law(50_000, 64, exponent=1.0)
    rows[7] *= 300 if has_outlier else 1
    model = anypca.fit(split_batches(rows, 1000), 3, device="cuda")
    assert [compute_dtype for _, compute_dtype in moment_passes] == expected
    assert type(model.components) is np.ndarray
    assert_streamed(rows, model)


def test_data_already_on_the_gpu_stays_there(backend):
    assert backend.owns_array(anypca.reduce(backend(make_noise(50, 4)), device="cuda").scores)


@pytest.mark.backends("numpy")
def test_invalid_or_missing_device_raises(backend):
    with pytest.raises(ValueError, match="'cuda:1'"):
        anypca.fit(X, device="gpu")
    with pytest.raises(RuntimeError, match=r"cuda:99.*leave device out"):
        anypca.fit(X, device="cuda:99")
