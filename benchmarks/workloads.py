"""The workloads that each suite times, with their data and float64 references."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from benchmarks.datasets import DATASETS, TOKEN_TABLES, load_token_embeddings
from benchmarks.reference import Reference

# The emulator processes data of this shape in under a second.
DRY_RUN_SHAPE = 512, 64
SYNTHETIC_DATASETS = ("planted", "power-law")


class Workload(NamedTuple):
    n: int
    d: int
    dataset: str = "planted"
    k: int | None = None  # if None, 99% of the variance is kept
    scale: bool = False
    dtype: str = "float32"
    order: str = "C"
    is_centered: bool = False  # in advance, as a network's activations nearly are
    includes_cpu_tensor: bool = False  # anypca is timed on a torch tensor as well as on an array
    repeat_count: int = 1  # the rows are a tiling of fewer rows, which are faster to generate
    includes_fit: bool = True  # if not, only `transform` is timed

    def __str__(self):
        labels = [
            self.dataset,
            self.target,
            "scaled" * self.scale,
            "centered" * self.is_centered,
            self.dtype * (self.dtype != "float32"),
            "Fortran order" * (self.order == "F"),
            "transform" * (not self.includes_fit),
        ]
        return f"{self.n:,} x {self.d:,} {', '.join(filter(None, labels))}"

    @property
    def target(self):
        return f"k = {self.k}" if self.k else "99%"

    @property
    def category(self):
        """The speed-ups of the workloads in one category are averaged."""
        origin = "synthetic" if self.dataset in SYNTHETIC_DATASETS else "real"
        return f"{origin} data, {self.target}"

    def shrink_for_dry_run(self):
        n, d = DRY_RUN_SHAPE
        return self._replace(n=n, d=d, k=self.k and d // 4, repeat_count=min(self.repeat_count, 2))

    def load_rows(self, backend):
        X = np.asarray(self._load_problem()[0], order=self.order)
        rows = backend.from_numpy(X, self.repeat_count)
        return rows.bfloat16() if self.dtype == "bfloat16" else rows

    def load_reference(self):
        return self._load_problem()[1]

    def _load_problem(self):
        # These fields do not affect the data, so they are left out of the cache key.
        key = self._replace(k=None, order="C", includes_cpu_tensor=False, includes_fit=True)
        return _generate_problem(key)


@functools.lru_cache(3)  # a suite returns to its data sets with another target
def _generate_problem(workload):
    """Return the NumPy rows before tiling, and their `Reference`."""
    n, d = workload.n // workload.repeat_count, workload.d
    dtype = workload.dtype.replace("bfloat16", "float32")
    if workload.dataset in TOKEN_TABLES:
        try:
            X = load_token_embeddings(workload.dataset)[:n, :d].astype(dtype)
        except OSError as error:
            pytest.skip(f"{workload.dataset} could not be downloaded ({type(error).__name__})")
    else:
        X = DATASETS[workload.dataset](n, d, dtype)
    if workload.is_centered:
        X -= X.mean(axis=0, dtype=float).astype(dtype)
    if workload.dtype == "bfloat16":
        X.view("u4")[...] &= 0xFFFF0000  # truncates to values that are exact in bfloat16
    return X, Reference(X, workload.scale, workload.repeat_count)


PATCHES = Workload(50_000, 1000, "patches")
GPT2_TOKENS = Workload(50_257, 768, "GPT-2 tokens")
MINILM_TOKENS = Workload(30_522, 384, "MiniLM tokens")
HEADLINE = [
    PATCHES._replace(k=100, includes_cpu_tensor=True),
    PATCHES._replace(k=100, order="F"),
    GPT2_TOKENS._replace(k=100),
    MINILM_TOKENS._replace(k=100),
    PATCHES,
    GPT2_TOKENS,
    MINILM_TOKENS,
    Workload(50_000, 1000),
]
GRID = [
    Workload(600, 30, "patches", scale=True, includes_cpu_tensor=True),
    Workload(10_000, 1000, "patches"),
    Workload(20_000, 1000, "patches", k=100, dtype="float64"),
    Workload(1000, 10_000, "patches", k=100),
    Workload(2000, 1000),
    Workload(10_000, 1000),
    Workload(1_000_000, 50),
    Workload(14_000, 3500),
]
MILLION = [
    Workload(1_000_000, 1000, "patches", k=100),
    Workload(1_000_000, 1000, "patches"),
    Workload(1_000_000, 1000),
]
LARGE = [
    Workload(1_000_000, 1000, repeat_count=10, includes_fit=False),
    Workload(1_000_000, 1000, dtype="bfloat16", repeat_count=10),
    Workload(10_000_000, 1000, repeat_count=100),
]
QUICK = [
    Workload(4000, 100, "patches", k=10, order="F", includes_cpu_tensor=True),
    Workload(500, 100, scale=True),
    Workload(
        4000, 100, dtype="bfloat16", includes_cpu_tensor=True, repeat_count=2, includes_fit=False
    ),
]
CUDA_HEADLINE = [
    *MILLION[:2],
    Workload(100_000, 1000, "patches", k=100),
    GPT2_TOKENS._replace(k=100),
    MILLION[2],
    Workload(100_000, 1000),
]
# The suites of bench_reduce.py, with their workloads on each device.
REDUCE_SUITES = {
    "headline": {"cpu": HEADLINE, "cuda": CUDA_HEADLINE},
    "grid": {"cpu": GRID, "cuda": GRID},
    "quick": {"cpu": QUICK, "cuda": QUICK},
    "million": {"cuda": MILLION},
    "large": {"cuda": LARGE},
}
# Any other bench_NAME.py is the suite NAME, except the one that only `benchmarks.gpu` runs.
MODULE_SUITES = sorted(
    {path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")}
    - {"reduce", "accuracy"}
)
SUITES = [*REDUCE_SUITES, *MODULE_SUITES]
