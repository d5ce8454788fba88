"""Missing values together with axes, ZCA, feature weights, the rank rules, and a monitor."""

import pickle

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anypca
from anypca.torch import PCA


def make_factor_data(n, d=12, k=3, seed=0):
    """Return complete rows, and a copy in which a fifth of the entries are NaN."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, k)) @ np.random.default_rng(0).normal(size=(k, d)) + 5
    X += 0.5 * random.normal(size=X.shape)
    return X, np.where(random.random(X.shape) < 0.2, np.nan, X)


COMPLETE, X = make_factor_data(600)


@pytest.mark.parametrize("container", ["array", "masked", "file"])
def test_axis_matches_flattened_rows(container, tmp_path):
    scores, model = anypca.reduce(X, 3, missing="estimate")
    stack = np.ascontiguousarray(X.reshape(20, 30, 12).mT)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        containers = {
            "masked": np.ma.masked_invalid(stack),
            "file": file.create_dataset("x", data=stack),
        }
        stack_scores, stack_model = anypca.reduce(
            containers.get(container, stack), 3, axis=1, missing="estimate"
        )
        imputed = stack_model.impute(containers.get(container, stack))
    assert_allclose(stack_scores.mT.reshape(-1, 3), scores, atol=1e-6)
    assert_allclose(imputed.mT.reshape(-1, 12), model.impute(X), atol=1e-6)


def test_zca_and_feature_weights_survive_saving(tmp_path):
    options = {"whiten": "zca", "feature_weights": np.arange(1.0, 13)}
    scores, model = anypca.reduce(X, 3, missing="estimate", **options)
    assert_allclose(scores, model.transform(model.impute(X)), atol=1e-9)
    expected = anypca.fit(COMPLETE, 3, **options).explained_variance
    assert_allclose(model.explained_variance, expected, rtol=0.05)
    model.save(tmp_path / "model")
    for restored in (anypca.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_allclose(restored.transform(X), scores, atol=1e-12)


def test_residuals_cover_observed_entries():
    model = anypca.fit(X, 3, missing="estimate")
    residual = model.residual(X)
    assert_array_equal(np.isnan(residual), np.isnan(X))
    assert_allclose(np.nansum(residual**2, axis=1), model.reconstruction_error(X))


@pytest.mark.parametrize("rule", ["parallel", "mle"])
@pytest.mark.parametrize(("n", "d", "k"), [(600, 12, 2), (400, 25, 4), (60, 30, 2)])
def test_rank_rules_recover_factor_count(rule, n, d, k):
    incomplete = make_factor_data(n, d, k)[1]
    incomplete[3] = np.nan
    assert anypca.fit(incomplete, rule, missing="estimate").n_components == k


def test_monitor_false_alarm_rate_with_and_without_missing_values():
    monitor = anypca.Monitor(anypca.fit(X, 3, missing="estimate"), X, 0.95)
    complete, incomplete = make_factor_data(4000, seed=1)
    assert 0.03 < np.mean(monitor.check(incomplete).q > monitor.q_limit) < 0.07
    assert np.mean(monitor.check(complete).q > monitor.q_limit) < 0.07
    assert_allclose(monitor.contributions(incomplete).q.sum(axis=1), monitor.check(incomplete).q)


def test_torch_layer_rejects_imputation_model():
    with pytest.raises(ValueError, match=r"missing values.*impute"):
        PCA.from_model(anypca.fit(X, 3, missing="estimate"))
