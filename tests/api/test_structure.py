"""The package exports only its documented names, and a call visits few modules."""

import sys
from pathlib import Path

import anypca
from benchmarks.datasets import make_power_law

SUBPACKAGES = {"plot", "sklearn", "torch"}


def test_only_documented_names_are_exported():
    public_names = {name for name in vars(anypca) if not name.startswith("_")}
    assert public_names - SUBPACKAGES == set(anypca.__all__)


def test_a_warm_reduce_visits_few_modules():
    X = make_power_law(5000, 200)
    anypca.reduce(X, progress=False)
    filenames = set()
    sys.setprofile(lambda frame, event, argument: filenames.add(frame.f_code.co_filename))
    try:
        anypca.reduce(X, progress=False)
    finally:
        sys.setprofile(None)
    package_directory = str(Path(anypca.__file__).parent)
    assert 0 < sum(name.startswith(package_directory) for name in filenames) <= 25
