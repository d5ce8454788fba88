"""Every kind of object that version 0.3.0 stored loads, and gives that version's outputs."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tests
from tests.data.write import compute_outputs, load_file

# The second holds the forms that changed between that release and that commit.
DIRECTORIES = [tests.DATA / "0.3.0", tests.DATA / "0.3.0+2e12a5a"]
EXPECTED_OUTPUTS = {
    f"{directory.name}/{name}": outputs
    for directory in DIRECTORIES
    for name, outputs in pickle.loads((directory / "outputs.pickle").read_bytes()).items()
}
# Relative to an output's largest entry. Resumed objects solve again, on another machine's BLAS.
TOLERANCES = {"float32": 2e-5, "float64": 1e-9}
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def assert_same_outputs(actual_outputs, expected_outputs):
    for name, expected in expected_outputs.items():
        actual = actual_outputs[name]
        if not isinstance(expected, np.ndarray | float):
            assert actual == expected, name
        elif tolerance := TOLERANCES.get(np.asarray(expected).dtype.name):
            atol = tolerance * np.abs(expected).max()
            assert_allclose(actual, expected, rtol=0, atol=atol, err_msg=name, strict=True)
        else:
            assert_array_equal(actual, expected, err_msg=name, strict=True)


def test_every_file_has_expected_outputs():
    paths = {path for directory in DIRECTORIES for path in directory.iterdir()}
    expected_paths = {directory / "outputs.pickle" for directory in DIRECTORIES}
    assert paths == expected_paths | {tests.DATA / name for name in EXPECTED_OUTPUTS}


@pytest.mark.parametrize("file_name", EXPECTED_OUTPUTS)
def test_stored_file_gives_the_same_outputs_and_resumes(file_name):
    loaded = load_file(tests.DATA / file_name)
    saved_again = pickle.dumps(loaded)
    assert_same_outputs(compute_outputs(loaded), EXPECTED_OUTPUTS[file_name])
    assert_same_outputs(compute_outputs(pickle.loads(saved_again)), EXPECTED_OUTPUTS[file_name])
