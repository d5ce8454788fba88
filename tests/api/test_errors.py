"""Bad input gets an error that names the cause and the remedy."""

import numpy as np
import pytest
import scipy.sparse

import anypca
from tests.array_backends import to_host
from tests.contract import make_noise


@pytest.mark.parametrize("shape", [(50, 8), (40_000, 30), (30, 500)])
@pytest.mark.parametrize(
    ("value", "value_name"), [(np.nan, "NaN"), (np.inf, "inf"), (-np.inf, "-inf")]
)
@pytest.mark.parametrize("solver", ["auto", "svd"])
def test_first_non_finite_value_is_named(backend, shape, value, value_name, solver):
    X, row = make_noise(*shape), shape[0] - 9
    X[row, 5] = X[row, 7] = X[-1, 0] = value
    array = backend(X)
    with pytest.raises(
        ValueError, match=rf"{value_name}.* at row {row}, column 5.*drop their rows"
    ):
        anypca.fit(array, solver=solver)
    np.testing.assert_array_equal(to_host(array), X)


def test_nan_stays_in_its_row_in_transform(backend):
    X = make_noise(20, 4)
    model = anypca.fit(X, 2)
    X[3, 1] = np.nan
    assert np.flatnonzero(np.isnan(to_host(model.transform(backend(X)))).any(axis=1)).tolist() == [
        3
    ]


@pytest.mark.parametrize(
    ("X", "error", "message"),
    [
        (np.ones((5, 3), complex), TypeError, "complex128.*real part"),
        (np.ones((0, 3)), ValueError, "no rows.*at least two"),
        (np.ones((3, 0)), ValueError, "no columns"),
        (np.ones((1, 3)), ValueError, "one row.*transform"),
        (np.ones(5), ValueError, r"2-D.*reshape\(-1, 1\).*reshape\(1, -1\)"),
        (np.ones((4, 5, 6)), ValueError, r"2-D.*reshape\(-1, 6\).*reshape\(4, -1\)"),
        (make_noise(9, 2, dtype=float) * 1e200, ValueError, "overflows float64.*Divide"),
        (make_noise(9, 2, dtype=float) * 1e-200, ValueError, "Column 0.*underflows.*Multiply"),
    ],
)
def test_bad_arrays(backend, X, error, message):
    with pytest.raises(error, match=message):
        anypca.reduce(backend(X))


@pytest.mark.parametrize(
    ("X", "error", "message"),
    [
        (np.ma.masked_equal([[1, 2], [3, 4]], 3), ValueError, r"masked.*\(1, 0\).*filled"),
        (list(np.ma.masked_equal([[1, 2], [3, 4]], 3)), ValueError, "masked"),
        ([["a", "b"], ["c", "d"]], TypeError, "real numbers.*strings"),
        ([[1, None], [2, 3]], ValueError, "NaN at row 0, column 1"),
        ([[1, {}], [2, 3]], TypeError, "object.*Convert"),
        (np.zeros((3, 2), "datetime64[D]"), TypeError, "datetime64.*Convert"),
        ([[1, 2], [3]], ValueError, "same length"),
        ("data.csv", TypeError, "not str.*numpy.load"),
        ({"x": np.eye(3)}, TypeError, r"not dict.*batch\[key\]"),
        (None, TypeError, "not NoneType"),
        (scipy.sparse.eye_array(4), ValueError, "Sparse.*n_components"),
    ],
)
def test_non_numeric_inputs_are_rejected(X, error, message):
    with pytest.raises(error, match=message):
        anypca.reduce(X)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_components": 0.99}, TypeError, "variance=0.99"),
        ({"n_components": True}, TypeError, "must be an integer"),
        ({"n_components": 0}, ValueError, "at least 1"),
        ({"n_components": 5}, ValueError, "at most 4"),
        ({"n_components": 2, "variance": 0.9}, ValueError, "not both"),
        ({"variance": 99}, ValueError, "variance=0.99"),
        ({"variance": 0}, ValueError, r"in \(0, 1\]"),
        ({"variance": np.nan}, ValueError, r"in \(0, 1\]"),
        ({"variance": "99%"}, TypeError, "such as 0.99"),
        ({"scale": "no"}, TypeError, "scale must be True or False"),
        ({"solver": "arpack"}, ValueError, "'covariance'"),
        ({"precision": "high"}, ValueError, "'highest'"),
        ({"weights": np.ones(9)}, ValueError, "one weight per row"),
        ({"weights": np.ones((10, 1))}, ValueError, "one weight per row"),
        ({"weights": np.arange(10) - 1}, ValueError, r"weights\[0\] is -1"),
        ({"weights": [1] * 9 + [np.nan]}, ValueError, r"weights\[9\] is nan"),
        ({"weights": np.zeros(10)}, ValueError, "All weights are zero"),
        ({"weights": np.eye(10)[3] / 2}, ValueError, "only one row"),
        ({"weights": np.full(10, 1e308)}, ValueError, "overflows"),
    ],
)
def test_bad_options(backend, options, error, message):
    with pytest.raises(error, match=message):
        anypca.reduce(backend(make_noise(10, 4)), **options)


def test_wrong_width(backend):
    model = anypca.fit(make_noise(10, 4), 2)
    for method in (model.transform, model.reconstruction_error, model.score_samples):
        with pytest.raises(ValueError, match=r"\(10, 3\).*4 features"):
            method(backend(make_noise(10, 3)))
    with pytest.raises(ValueError, match=r"\(10, 4\).*2 components"):
        model.inverse_transform(backend(make_noise(10, 4)))


def test_scores_must_be_floating():
    with pytest.raises(TypeError, match="floating dtype"):
        anypca.fit(make_noise(10, 4)).transform(make_noise(10, 4), dtype=np.int32)


def test_scores_too_large_for_float16():
    X = (np.sign(make_noise(50, 1)) * np.full(16, 30_000)).astype(np.float16)
    with pytest.raises(ValueError, match=r"float16.*dtype="):
        anypca.reduce(X)
    with pytest.raises(ValueError, match="float16"):
        anypca.fit(X / 10_000).transform(X)
    assert np.abs(anypca.fit(X).transform(X, dtype="float32")).max() > 100_000


@pytest.mark.backends("numpy", "torch", "torch-cuda", "cupy")
def test_solvers_too_large_for_memory_are_refused(backend):
    with pytest.raises(MemoryError, match=r'1,000,000 x 1,000,000.*GB.*solver="auto"'):
        anypca.fit(backend(make_noise(1_000_000, 2)), solver="gram")


def test_results_too_large_for_memory_are_refused():
    with pytest.raises(MemoryError, match=r"8,000.0 GB.*out="):
        anypca.fit(make_noise(10, 4), 2).transform(np.broadcast_to(make_noise(4), (10**12, 4)))


def test_hint_for_a_loader():
    X = make_noise(10, 4)
    with pytest.raises(TypeError, match="one batch at a time"):
        anypca.fit(X).transform(iter([X]))
