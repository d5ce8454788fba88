"""Old pickles load in a new process, and new ones name only public classes."""

import io
import pickle
import subprocess
import sys

import pytest
import torch

import anypca
import tests
from anypca._serialization.legacy import LEGACY_MODULES
from anypca.torch import PCA, OnlinePCA
from tests.data.write import FRAME, STEPS, TENSOR, WEIGHTS

FILES = sorted(path for suffix in ("pickle", "pt") for path in tests.DATA.rglob(f"*.{suffix}"))
# The libraries take seconds to import, so one process imports them and forks for each file.
LOAD_FILES_SCRIPT = """
import os, pickle, sys, pandas, sklearn.linear_model, torch, torch._dynamo

for path in sys.argv[1:]:
    if not os.fork():
        assert "anypca" not in sys.modules
        with open(path, "rb") as file:
            torch.load(file, weights_only=False) if path.endswith(".pt") else pickle.load(file)
        print(path, flush=True)
        os._exit(0)
    os.wait()
"""


def run_python(*arguments):
    return subprocess.check_output([sys.executable, "-c", *arguments], text=True)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.parametrize("release", ["earlier", pytest.param("0.3.0", marks=pytest.mark.slow)])
def test_a_fresh_process_opens_each_file(release):
    """The files of 0.3.0 name only public classes, and test_release_0_3.py loads each of them."""
    paths = [path for path in FILES if ("0.3.0" in path.parent.name) == (release == "0.3.0")]
    assert len(paths) > 20
    assert run_python(LOAD_FILES_SCRIPT, *paths).splitlines() == list(map(str, paths))


@pytest.mark.parametrize("module", ["_fit", "_model", "_moments", "_sources.weights"])
def test_a_legacy_module_resolves_before_anypca_is_imported_and_without_torch(module):
    (name,) = LEGACY_MODULES[module]
    script = f"import pickle, sys; pickle.loads(b'canypca.{module}\\n{name}\\n.')"
    assert run_python(f"{script}; print('torch' in sys.modules)").strip() == "False"


def train_layer(layer):
    for batch in STEPS[:8]:  # some rows are still buffered
        layer(batch)
    return layer


def load_old_layer(name):
    return torch.load(tests.DATA / "0.2.0" / f"layer-{name}.pt", weights_only=False)


BUILDERS = {
    "model": lambda: anypca.fit(FRAME.rename_axis(columns="part"), 2, weights=WEIGHTS),
    "moments": lambda: anypca.Moments().update(FRAME).update(TENSOR),
    "reduction": lambda: anypca.reduce(TENSOR, 2),
    "layer": lambda: PCA(4, 2).partial_fit(FRAME).finalize().partial_fit(TENSOR),
    "online layer": lambda: train_layer(OnlinePCA(4, 2, refresh_every=5)),
    "migrated layer": lambda: load_old_layer("fitted-gathering"),
    "migrated online layer": lambda: load_old_layer("online-overflowed"),
}
PUBLIC_CLASSES = {
    *(f"anypca.{name}" for name in ("Model", "Moments", "Reduction")),
    *(f"anypca.torch.{name}" for name in ("PCA", "OnlinePCA")),
}
PLAIN_DATA_PREFIXES = ("builtins.", "collections.", "numpy.", "torch.")


@pytest.mark.parametrize("case", BUILDERS)
def test_a_new_pickle_names_only_public_classes_and_plain_data(case):
    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            referenced.add(f"{module}.{name}")
            return super().find_class(module, name)

    value, referenced = BUILDERS[case](), set()
    assert type(RecordingUnpickler(io.BytesIO(pickle.dumps(value))).load()) is type(value)
    assert {
        name for name in referenced if not name.startswith(PLAIN_DATA_PREFIXES)
    } <= PUBLIC_CLASSES


@pytest.mark.parametrize("case", ["model", "moments", "layer", "online layer"])
def test_a_pickle_of_a_newer_format_is_refused(case):
    value = BUILDERS[case]()
    state = value.__getstate__()
    state["_format" if "layer" in case else "format"] += 1
    with pytest.raises(ValueError, match="newer anypca"):
        object.__new__(type(value)).__setstate__(state)


@pytest.mark.parametrize("release", ["0.3.0", "0.3.0+2e12a5a"])
@pytest.mark.parametrize("case", ["finalized", "online-trained"])
def test_a_migrated_layer_has_the_attributes_of_a_new_one(release, case):
    layer = torch.load(tests.DATA / release / f"layer-{case}.pt", weights_only=False).eval()
    assert vars(layer).keys() == vars(type(layer)(4, 2)).keys()
