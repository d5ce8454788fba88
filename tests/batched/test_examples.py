import re
import subprocess
import sys

import pytest

import tests
from tests.hub import require_model


def run_module(*arguments):
    return subprocess.check_output([sys.executable, "-m", *arguments], cwd=tests.ROOT, text=True)


def test_point_normals():
    assert float(re.search(r"([\d.]+) degrees", run_module("examples.point_normals"))[1]) < 2


@pytest.mark.network
@pytest.mark.slow
def test_patch_tokens(tmp_path, monkeypatch):
    require_model("facebook/dinov2-small", "config.json")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    output = run_module("examples.patch_tokens", tmp_path / "tokens.png")
    percentages = re.findall(r"384 features to 3 components, ([\d.]+)%", output)
    assert [float(percentage) > 20 for percentage in percentages] == [True, True]
    assert (tmp_path / "tokens.png").read_bytes().startswith(b"\x89PNG")
