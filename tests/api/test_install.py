"""A wheel and a git URL each install into a clean environment, with only what is required."""

import shutil
import subprocess
import sys

import pytest

import tests

ROOT = tests.ROOT
SMOKE_TEST = """
import importlib.resources
import numpy as np
import anypca

X = np.random.default_rng(0).normal(size=(3000, 100)) / np.arange(1, 101)
scores, model = anypca.reduce(X, variance=0.9, progress=True)
model.save("model.safetensors")
assert np.array_equal(anypca.load("model.safetensors").transform(X), scores)
assert importlib.resources.files("anypca").joinpath("_backends/cuda/kernels/project.cu").is_file()
print(model.summary())
for extra in ("plot", "sklearn", "torch"):
    try:
        getattr(anypca, extra)
    except ImportError as error:
        print(error)
"""


@pytest.mark.network
@pytest.mark.parametrize("method", ["wheel", "git"])
def test_a_clean_install(method, tmp_path):
    def run_command(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    run_command(sys.executable, "-m", "venv", "--without-pip", "clean")
    python = shutil.which(
        "python", path=tmp_path / "clean" / ("Scripts" if sys.platform == "win32" else "bin")
    )
    pip, source = (sys.executable, "-m", "pip", "--quiet"), f"git+{ROOT.as_uri()}"
    if method == "wheel":
        run_command(*pip, "wheel", "--no-deps", ROOT)
        (source,) = tmp_path.glob("anypca-*.whl")
    run_command(*pip, "--python", python, "install", "--no-compile", source)

    output = run_command(python, "-c", SMOKE_TEST)
    assert "PC1" in output
    for extra in ("plot", "sklearn", "torch"):
        assert f'".[{extra}]"' in output
