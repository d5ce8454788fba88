"""Seeded and real data, for the benchmarks, the demo and the tests."""

import os
import subprocess
import sys

import numpy as np

CHUNK_ELEMENTS = 1 << 24
# The range of the column means. A larger one would only increase the peers' rounding errors.
MAX_COLUMN_MEAN = 3.0
# 30,522 x 384 from the Sentence Transformers project, and 50,257 x 768 from Hugging Face's
# distilled GPT-2. Both models are under Apache 2.0.
TOKEN_TABLES = {
    "MiniLM tokens": (
        "sentence-transformers/all-MiniLM-L6-v2",
        "embeddings.word_embeddings.weight",
    ),
    "GPT-2 tokens": ("distilbert/distilgpt2", "transformer.wte.weight"),
}
WEIGHTS_FILENAME = "model.safetensors"
DOWNLOAD_SCRIPT = """
import sys
from huggingface_hub import hf_hub_download
try:
    for filename in sys.argv[2:]:
        hf_hub_download(sys.argv[1], filename)
except Exception as error:
    print(f"{type(error).__name__}: {' '.join(str(error).split())}")
    sys.exit(1)
"""


def make_planted(n, d, dtype="float32", seed=0):
    """Return data with 99% of its variance in a tenth of the directions, plus isotropic noise."""
    rank = max(min(n, d) // 10, 1)
    stds = np.sqrt(np.linspace(1.5, 0.5, rank) * 0.9915 * d / rank)
    return _make_gaussian(n, d, stds, np.sqrt(0.0085), dtype, seed)


def make_power_law(n, d, dtype="float32", seed=0, exponent=1.5):
    """Return data whose i-th variance is proportional to i ** -exponent: it has no eigengap."""
    variances = np.arange(1.0, min(n, d) + 1) ** -exponent
    return _make_gaussian(n, d, np.sqrt(variances * d / variances.sum()), 0.0, dtype, seed)


def make_patches(n, d, dtype="float32", seed=0):
    """Return the first d values, in [0, 1], of color patches of scikit-learn's two photographs.

    The photographs are from the Flickr users danielbuechele and vultilion, under CC BY 2.0.
    """
    from sklearn.datasets import load_sample_images

    rng = np.random.default_rng(seed)
    side = int(np.ceil(np.sqrt(d / 3)))
    images = np.stack(load_sample_images().images)
    windows = np.lib.stride_tricks.sliding_window_view(images, (side, side, 3), (1, 2, 3))

    def make_chunk(row_count):
        corners = tuple(rng.integers(size, size=row_count) for size in windows.shape[:4])
        return windows[corners].reshape(row_count, -1)[:, :d] / np.dtype(dtype).type(255)

    return _fill_in_chunks(make_chunk, n, d, dtype)


def load_token_embeddings(table="MiniLM tokens"):
    """Return a model's float32 token embeddings. The first call downloads the model."""
    from safetensors import safe_open

    model, tensor = TOKEN_TABLES[table]
    (path,) = download_files(model, [WEIGHTS_FILENAME])
    with safe_open(path, "numpy") as weights:
        return weights.get_tensor(tensor)


def download_files(model, filenames, timeout_seconds=1800):
    """Return the files' paths in the hub's cache. Any failure raises FileNotFoundError.

    A subprocess downloads them, because the hub's client has no overall timeout.
    """
    from huggingface_hub import try_to_load_from_cache

    def get_cached_paths():
        return [try_to_load_from_cache(model, filename) for filename in filenames]

    if not all(isinstance(path, str) for path in get_cached_paths()):
        command = [sys.executable, "-c", DOWNLOAD_SCRIPT, model, *filenames]
        # A huge value in the caller's environment can overflow a socket's timeout.
        environment = os.environ | {"HF_HUB_ETAG_TIMEOUT": str(timeout_seconds)}
        try:
            subprocess.check_output(command, env=environment, text=True, timeout=timeout_seconds)
        except subprocess.TimeoutExpired:
            reason = f"timed out after {timeout_seconds} s"
            raise FileNotFoundError(f"{model} could not be downloaded: {reason}") from None
        except subprocess.CalledProcessError as error:
            reason = error.output.strip()
            raise FileNotFoundError(f"{model} could not be downloaded: {reason}") from None
    return get_cached_paths()


def make_sparse_counts(n, d, density, seed=0, exponent=0.7):
    """Return float32 CSR counts. Column j has frequency j ** -exponent, as in Zipf's law."""
    import scipy.sparse

    rng = np.random.default_rng(seed)
    size = round(n * d * density)
    frequency = np.arange(1.0, d + 1) ** -exponent
    coordinates = rng.integers(n, size=size), rng.choice(d, size, p=frequency / frequency.sum())
    counts = rng.geometric(0.5, size).astype(np.float32)
    return scipy.sparse.csr_array((counts, tuple(np.int32(coordinates))), (n, d))


def _make_gaussian(n, d, stds, noise_std, dtype, seed):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.standard_normal((d, len(stds))))[0]
    mixing = (basis * stds).T.astype(dtype)
    offsets = rng.uniform(-MAX_COLUMN_MEAN, MAX_COLUMN_MEAN, d).astype(dtype)

    def make_chunk(row_count):
        block = rng.standard_normal((row_count, len(mixing)), dtype) @ mixing + offsets
        if noise_std:  # uniform, because it is four times as fast to generate
            block += (rng.random((row_count, d), dtype) - 0.5) * float(noise_std * np.sqrt(12))
        return block

    return _fill_in_chunks(make_chunk, n, d, dtype)


def _fill_in_chunks(make_chunk, n, d, dtype):
    X = np.empty((n, d), dtype)
    step = max(CHUNK_ELEMENTS // d, 1)
    for start in range(0, n, step):
        X[start : start + step] = make_chunk(min(step, n - start))
    return X


DATASETS = {"planted": make_planted, "power-law": make_power_law, "patches": make_patches}
