"""The demo, the benchmark command and the manual's examples work as written."""

import json
import re
import subprocess
import sys

import pytest
from matplotlib import pyplot

import tests
from benchmarks import internals
from tests import cuda_emulator
from tests.hub import MINILM, require_model

ROOT = tests.ROOT
MANUAL_PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python\n" in page.read_text()
]


def run_python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True)


def test_demo():
    to_2d, to_99, photos = run_python("-m", "examples.demo").splitlines()
    assert "(569, 30) -> (569, 2): 63.2%" in to_2d
    assert "(569, 30) -> (569, 17): 99.1%" in to_99
    assert re.search(r"\(50000, 972\) -> \(50000, \d+\): 99.0%", photos)


@pytest.mark.slow
def test_benchmark_command_on_the_cpu(tmp_path):
    run_python(
        "-m",
        "benchmarks",
        "--device=cpu",
        "--suite=quick",
        "--skip-tests",
        f"--output-directory={tmp_path}",
    )
    results = json.loads((tmp_path / "cpu-quick.json").read_text())
    assert [step["outcome"] for step in results["steps"]] == ["passed", "passed"]
    assert {"numpy", "torch"} <= set(results["versions"])
    assert all(row["seconds"] > 0 for row in results["records"])
    names = {row["name"] for row in results["records"]}
    assert {"anypca", "anypca without fast", "scikit-learn", "textbook", "torch-pca"} <= names
    assert "geometric mean" in (tmp_path / "cpu-quick.md").read_text()
    assert (tmp_path / "cpu-quick.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.skipif(bool(cuda_emulator.install()), reason="needs the CUDA emulator")
def test_tuning_suite_dry_run(tmp_path):
    options = "--device=cuda", "--suite=tuning", "--skip-tests", "--dry-run", "--timeout-minutes=60"
    run_python("-m", "benchmarks", *options, f"--output-directory={tmp_path}")
    table = (tmp_path / "dry-run-tuning.md").read_text()
    sweeps = internals.BASIC_SWEEPS + internals.EXTENDED_SWEEPS
    assert all(f"{sweep}, torch-cuda" in table for sweep in sweeps)
    assert table.count("(current)") == len(sweeps)
    assert all(solver in table for solver in ("on chip", "float64 eigh", "float32 eigh"))
    assert not re.search("failed|inaccurate|fell back", table)


@pytest.mark.slow
@pytest.mark.skipif(bool(cuda_emulator.install()), reason="needs the CUDA emulator")
def test_layers_suite_dry_run(tmp_path):
    options = "--device=cuda", "--suite=layers", "--skip-tests", "--dry-run"
    run_python("-m", "benchmarks", *options, f"--output-directory={tmp_path}")
    records = json.loads((tmp_path / "dry-run-layers.json").read_text())["records"]
    assert [row["error"] < 1e-4 for row in records if row["name"] == "anypca"] == [True] * 3


@pytest.mark.parametrize("page", MANUAL_PAGES, ids=lambda page: page.name)
def test_examples_in_the_manual(page, tmp_path, monkeypatch):
    """A page's blocks run in order. A line `expression  # == value` is checked."""
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    code, check_count = re.subn(
        r"^(\S.*?) +# == (.*)$", r"assert (\1) == (\2), (\1)", code, flags=re.M
    )
    assert check_count
    exec(compile(code, page.name, "exec"), {"__name__": "manual"})
    pyplot.close("all")


@pytest.mark.slow
def test_pictures_example(tmp_path):
    run_python("-m", "examples.pictures", tmp_path / "pictures.png")
    assert (tmp_path / "pictures.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.network
@pytest.mark.slow
def test_embeddings_example(monkeypatch):
    require_model(MINILM, "config.json", "tokenizer.json", "tokenizer_config.json")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    recalls = re.findall(
        r"recall@10 ([\d.]+)%", run_python("-m", "examples.compress_embeddings", "300")
    )
    assert sorted(map(float, recalls)) == [*map(float, recalls)]
    assert float(recalls[-1]) > 90


@pytest.mark.slow
def test_serving_example():
    differences = re.findall(r"by (\S+)", run_python("-m", "examples.serve"))
    assert len(differences) == 2
    assert max(map(float, differences)) < 1e-4


@pytest.mark.slow
def test_classifier_example():
    lines = re.findall(
        r"(\d+) features: accuracy ([\d.]+)%", run_python("-m", "examples.train_classifier")
    )
    (raw_width, raw_accuracy), (reduced_width, accuracy) = [(int(d), float(a)) for d, a in lines]
    assert reduced_width < raw_width / 5
    assert accuracy > max(raw_accuracy - 3, 50)
