import pickle

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import anypca
import anypca.sklearn
from anypca._missing import em, expectation, full_covariance
from anypca._model.model import get_state
from anypca._serialization import schema
from benchmarks.datasets import make_patches, make_planted, make_power_law
from tests.array_backends import to_host
from tests.contract import assert_contract, make_noise
from tests.missing.data import fit_with_missing, insert_missing_values

TALL, WIDE = (
    insert_missing_values(make_planted(200, 30, "float64")),
    insert_missing_values(make_planted(30, 80, "float64")),
)
parametrize_shapes = pytest.mark.parametrize("X", [TALL, WIDE], ids=["tall", "wide"])


@pytest.mark.parametrize("data", [make_planted, make_power_law, make_patches])
@pytest.mark.parametrize("by_value", [pytest.param(False, marks=pytest.mark.slow), True])
def test_variances_match_complete_data(data, by_value):
    X = data(3000, 18)
    incomplete = insert_missing_values(
        X, np.where(X[:, :1] > np.median(X[:, 0]), 0.4, 0) if by_value else 0.2
    )
    incomplete[:, 0] = X[:, 0]
    model, complete = fit_with_missing(incomplete), anypca.fit(X, 3)
    assert_allclose(model.explained_variance, complete.explained_variance, rtol=0.05)
    assert model.retained_variance == pytest.approx(complete.retained_variance, abs=0.01)


@pytest.mark.parametrize("data", [make_planted, make_power_law])
def test_wide_variances_match_complete_data(data):
    X = data(60, 400)
    model, complete = fit_with_missing(insert_missing_values(X), 6), anypca.fit(X, 6)
    assert_allclose(model.explained_variance, complete.explained_variance, rtol=0.05)
    assert model.retained_variance == pytest.approx(complete.retained_variance, abs=0.01)


@pytest.mark.parametrize(("data", "ratio"), [(make_planted, 1.001), (make_power_law, 0.9)])
def test_imputation_error_is_at_most_statsmodels(data, ratio):
    """statsmodels assumes the model that generated the planted data, so a tie is optimal there."""
    from statsmodels.multivariate.pca import PCA

    X = data(2000, 30, "float64")
    incomplete = insert_missing_values(X - X.mean(axis=0))
    reference = PCA(incomplete, 3, standardize=False, missing="fill-em", method="eig").projection
    error, reference_error = (
        (imputed - X + X.mean(axis=0))[np.isnan(incomplete)]
        for imputed in (fit_with_missing(incomplete).impute(incomplete), reference)
    )
    assert np.linalg.norm(error) <= ratio * np.linalg.norm(reference_error)


@parametrize_shapes
def test_backends_match_numpy(backend, X):
    X = X.copy()
    X[3], X[:, 5] = np.nan, np.nan
    scores, model = anypca.reduce(backend(X), 3, missing="estimate", scale=True, whiten=True)
    expected = fit_with_missing(X, scale=True, whiten=True)
    assert backend.owns_array(model.components)
    assert_allclose(to_host(scores), expected.transform(X), atol=1e-6)
    for name in ("impute", "score_samples", "reconstruction_error"):
        result = getattr(model, name)(backend(X))
        assert backend.owns_array(result)
        assert_allclose(to_host(result), getattr(expected, name)(X), atol=1e-5)
    assert np.isnan(to_host(model.inverse_transform(scores))[:, 5]).all()


def test_approximate_e_step_matches_exact(backend, monkeypatch):
    X = insert_missing_values(make_power_law(1500, 12, "float64"))
    X[::50, 1:], weights = np.nan, np.arange(1500) % 4
    expected = fit_with_missing(X, weights=weights).explained_variance
    monkeypatch.setattr(expectation, "MIN_APPROXIMATE_ENTRIES", 0)
    monkeypatch.setattr(full_covariance, "MIN_WARMUP_ROWS", 150)
    assert_allclose(
        to_host(fit_with_missing(backend(X), weights=weights).explained_variance),
        expected,
        rtol=0.01,
    )


CONTAINERS = {
    "masked": lambda X: np.ma.array(np.nan_to_num(X, nan=1e30), mask=np.isnan(X)),
    "pandas": lambda X: pd.DataFrame(X).convert_dtypes(convert_integer=False),
    "polars": lambda X: pl.DataFrame(X, nan_to_null=True),
    "dask": lambda X: da.from_array(X, (120, 50)),
    "masked dask": lambda X: da.ma.masked_invalid(da.from_array(X, (120, -1))),
}


@parametrize_shapes
@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_match_ndarray(container, X):
    X = X.copy()
    X[3] = np.nan
    scores, model = anypca.reduce(CONTAINERS[container](X), 3, missing="estimate")
    expected = fit_with_missing(X)
    assert_allclose(np.asarray(scores), expected.transform(X), atol=1e-6)
    assert_allclose(
        np.asarray(model.impute(CONTAINERS[container](X)), float), expected.impute(X), atol=1e-6
    )


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
def test_netcdf_mask_is_read_as_missing(tmp_path):
    import netCDF4

    X = np.round(TALL * 100)
    X[0] = 7
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        file.createDimension("n", 200), file.createDimension("d", 30)
        variable = file.createVariable("x", "i2", ("n", "d"))
        variable[:] = np.ma.array(np.nan_to_num(X).astype("i2"), mask=np.isnan(X))
        assert_allclose(
            fit_with_missing(variable).impute(variable), fit_with_missing(X).impute(X), atol=1e-3
        )


@pytest.mark.parametrize("container", [np.asarray, CONTAINERS["masked"], CONTAINERS["dask"]])
@pytest.mark.parametrize("shape", [(200, 30), (30, 80)])
def test_empty_rows_and_columns_are_excluded_exactly(container, shape, monkeypatch):
    monkeypatch.setattr(em, "MAX_EM_ITERATIONS", 0)
    observed = make_power_law(*shape) + np.float32(1000)
    X = np.insert(np.insert(observed, 4, np.nan, axis=0), [2, 9], np.nan, axis=1)
    scores, model = anypca.reduce(container(X), 3, missing="estimate", scale=True)
    expected, scores, is_unobserved = (
        anypca.fit(observed, 3, scale=True),
        np.asarray(scores),
        np.isnan(X[0]),
    )
    assert_allclose(model.components[:, ~is_unobserved], expected.components, atol=1e-5)
    assert not model.components[:, is_unobserved].any()
    assert model.noise_variance == pytest.approx(expected.noise_variance)
    assert np.isnan(scores[4]).all()
    assert_allclose(np.delete(scores, 4, 0), expected.transform(observed), atol=1e-3)
    assert_allclose(model.score_samples(X[:4]), expected.score_samples(observed[:4]), rtol=1e-4)
    assert_array_equal(np.isnan(model.inverse_transform(scores[0])), is_unobserved)
    assert_array_equal(model.impute(X[0]), X[0])


@parametrize_shapes
def test_fit_is_invariant_to_offsets_units_and_zero_weight_rows(X):
    expected = fit_with_missing(X, scale=True).explained_variance
    rescaled = X * np.geomspace(1e-3, 1e6, X.shape[1]) + 1e6
    assert_allclose(fit_with_missing(rescaled, scale=True).explained_variance, expected, rtol=1e-5)
    padded, weights = np.vstack([X, X[:1] * np.inf]), np.r_[np.ones(len(X)), 0]
    assert_allclose(
        fit_with_missing(padded, scale=True, weights=weights).explained_variance, expected
    )
    assert_allclose(fit_with_missing(X, center=False).mean, 0)
    assert fit_with_missing(X, None, variance=0.9).retained_variance >= 0.9


def test_integer_weights_equal_repeated_rows():
    weights = np.arange(200) % 3
    repeated = fit_with_missing(np.repeat(TALL, weights, axis=0))
    assert_allclose(
        fit_with_missing(TALL, weights=weights).explained_variance, repeated.explained_variance
    )


@pytest.mark.parametrize("shape", [(300, 20), (40, 200)])
def test_noiseless_data_is_recovered(shape):
    X = make_noise(shape[0], 3, dtype=float) @ make_noise(3, shape[1], seed=1, dtype=float)
    assert_allclose(
        fit_with_missing(insert_missing_values(X)).impute(insert_missing_values(X)), X, atol=0.02
    )


def test_complete_data_meets_accuracy_contract():
    X = make_power_law(100, 8)
    scores, model = anypca.reduce(X, 3, missing="estimate")
    assert_contract(X, model, scores)
    assert model.missing == "estimate"
    assert np.isfinite(model.transform(insert_missing_values(X))).all()


@pytest.mark.parametrize("k", [2, 6, 12])
def test_imputation_and_density_match_conditional_gaussian(k):
    X = make_power_law(100, 12, "float64")
    estimator = anypca.sklearn.PCA(k, scale=True, missing="estimate").fit(X)
    covariance, mean, rows = (
        estimator.get_covariance(),
        estimator.mean_,
        insert_missing_values(X[:9]),
    )
    filled = anypca.fit(X, k, scale=True).impute(rows)
    for row, result, density in zip(rows, filled, estimator.score_samples(rows), strict=True):
        is_observed = ~np.isnan(row)
        marginal = covariance[np.ix_(is_observed, is_observed)]
        coefficients = np.linalg.solve(marginal, (row - mean)[is_observed])
        assert_allclose(result, mean + covariance[:, is_observed] @ coefficients)
        assert_array_equal(result[is_observed], row[is_observed])
        distribution = scipy.stats.multivariate_normal(mean[is_observed], marginal)
        assert_allclose(density, distribution.logpdf(row[is_observed]))


def test_imputation_model_survives_serialization(tmp_path):
    (model := fit_with_missing(TALL)).save(tmp_path / "m")
    for restored in (
        anypca.load(tmp_path / "m"),
        pickle.loads(pickle.dumps(model)),
        fit_with_missing(TALL),
    ):
        assert_array_equal(restored.transform(TALL), model.transform(TALL))
    assert_allclose(model.truncate(2).transform(TALL), model.transform(TALL)[:, :2])
    serialized = schema.serialize_model(get_state(model))
    assert serialized.format == 2
    assert "gap_noise" in serialized.arrays
    assert "gap_noise" not in schema.serialize_model(get_state(anypca.fit(make_noise(9, 3)))).arrays


@pytest.mark.parametrize("container", [np.asarray, CONTAINERS["masked"], CONTAINERS["pandas"]])
def test_sklearn_estimator_matches_fit(container):
    estimator = anypca.sklearn.PCA(3, missing="estimate")
    expected = fit_with_missing(TALL).transform(TALL)
    assert_allclose(estimator.fit_transform(container(TALL)), expected, atol=1e-8)
    assert_allclose(estimator.transform(container(TALL)), expected, atol=1e-8)
    assert not hasattr(estimator, "partial_fit")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: anypca.fit(TALL), 'missing="estimate"'),
        (lambda: anypca.fit(CONTAINERS["masked"](TALL)), 'missing="estimate"'),
        (lambda: anypca.fit(TALL, missing="drop"), "'error', 'estimate'"),
        (lambda: fit_with_missing(np.vstack([TALL, np.full(30, np.inf)])), "infinity.*row 200"),
        (lambda: fit_with_missing(TALL).impute(np.full(30, np.inf)), "infinity"),
        (lambda: fit_with_missing(iter([TALL])), "one array"),
        (lambda: fit_with_missing(anypca.Moments()), "one array"),
        (lambda: fit_with_missing(scipy.sparse.eye_array(9)), "dense array"),
        (lambda: fit_with_missing(TALL * np.nan), "fewer than two rows"),
    ],
)
def test_invalid_inputs_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@parametrize_shapes
def test_convergence_error_names_rarest_column(X, monkeypatch):
    monkeypatch.setattr(em, "MAX_EM_ITERATIONS", 2)
    rarest = np.isnan(X).sum(axis=0).argmax()
    with pytest.raises(RuntimeError, match=f"did not converge.*columns {rarest},"):
        fit_with_missing(X)
