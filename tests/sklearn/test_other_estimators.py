"""`TruncatedSVD` and `IncrementalPCA` compared with scikit-learn's classes."""

import inspect
import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn import decomposition
from sklearn.datasets import load_digits, load_wine
from sklearn.utils import estimator_checks

from anypca.sklearn import IncrementalPCA, TruncatedSVD
from tests.array_backends import has_gpu
from tests.contract import make_noise

X = load_digits().data[:300]
parametrize_estimators = pytest.mark.parametrize("estimator_type", [TruncatedSVD, IncrementalPCA])


def assert_estimators_match(actual, expected, excluded=()):
    for name in vars(expected).keys() - set(excluded):
        if name.endswith("_"):
            assert_allclose(
                getattr(actual, name), getattr(expected, name), 1e-7, 1e-7, err_msg=name
            )
    scores = expected.transform(X)
    assert_allclose(actual.transform(X), scores, atol=1e-6)
    assert_allclose(actual.inverse_transform(scores), expected.inverse_transform(scores), atol=1e-6)
    assert list(actual.get_feature_names_out()) == list(expected.get_feature_names_out())


@estimator_checks.parametrize_with_checks([TruncatedSVD(), IncrementalPCA()])
def test_check_estimator(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # or the Array API checks are skipped
    if "cuda" in map(str, getattr(check, "keywords", {}).values()) and not has_gpu("torch-cuda"):
        pytest.skip("scikit-learn asks only whether torch was built for a GPU")
    check(estimator)


@parametrize_estimators
def test_parameters_match_sklearn(estimator_type):
    reference_type = getattr(decomposition, estimator_type.__name__)
    assert estimator_type().get_params() == reference_type().get_params()
    assert list(inspect.signature(estimator_type).parameters) == list(
        inspect.signature(reference_type).parameters
    )


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_truncated_svd_matches_sklearn(convert):
    actual, expected = TruncatedSVD(6), decomposition.TruncatedSVD(6, algorithm="arpack")
    assert_allclose(actual.fit_transform(convert(X)), expected.fit_transform(convert(X)), atol=1e-7)
    assert_estimators_match(actual, expected)
    actual.components_, expected.components_ = -actual.components_[:2], -expected.components_[:2]
    assert_estimators_match(actual, expected)


@pytest.mark.parametrize("whiten", [False, True])
def test_incremental_pca_matches_sklearn_single_batch(whiten):
    expected = decomposition.IncrementalPCA(6, whiten=whiten).fit(X)
    assert_estimators_match(IncrementalPCA(6, whiten=whiten).fit(X), expected)
    streamed = IncrementalPCA(6, whiten=whiten)
    for batch in np.split(X, [1, 3, 100]):
        streamed.partial_fit(batch, check_input=False)
    resumed = IncrementalPCA(6, whiten=whiten, batch_size=7).fit(X[::-1] * 2).fit(X[:50])
    resumed = pickle.loads(pickle.dumps(resumed)).partial_fit(scipy.sparse.csr_array(X[50:]))
    for actual in (streamed, resumed):
        assert_estimators_match(actual, expected, excluded=["batch_size_"])


def test_wide_fit_stores_no_scatter_matrix():
    wide = make_noise(10, 3000)
    pca = IncrementalPCA(2).fit(wide)
    assert len(pickle.dumps(pca)) < 1e6
    assert_allclose(pca.var_, wide.var(axis=0), 1e-5)
    assert pca.partial_fit(wide).n_samples_seen_ == 20


@parametrize_estimators
def test_feature_names_survive_failed_fit_and_pickle(estimator_type):
    frame = load_wine(as_frame=True).data
    fitted = estimator_type(13).set_output(transform="pandas").fit(frame)
    with pytest.raises(ValueError, match="n_components"):
        fitted.fit(X[:, :5])
    saved = pickle.dumps(fitted)
    assert b"anypca._" not in saved
    assert b"sklearn._" not in saved
    fitted = pickle.loads(saved)
    assert fitted.model_.feature_names == tuple(frame)
    assert_allclose(fitted.inverse_transform(fitted.transform(frame).iloc[:, ::-1]), frame)
