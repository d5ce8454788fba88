"""`PCA` compared with scikit-learn's class."""

import inspect
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import clone, config_context
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.decomposition import PCA as SklearnPCA
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import check_array, estimator_checks

import tests
from anypca.sklearn import PCA
from benchmarks.datasets import make_planted, make_power_law
from tests.array_backends import has_gpu, to_host
from tests.contract import assert_contract, make_noise, split_batches

X = make_power_law(120, 9, "float64")
FITTED_ATTRIBUTES = [
    "components_",
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
    "mean_",
    "noise_variance_",
    "n_components_",
    "n_samples_",
    "n_features_in_",
]


def assert_estimators_match(actual, expected, tolerance=1e-8):
    for name in FITTED_ATTRIBUTES:
        assert_allclose(
            getattr(actual, name), getattr(expected, name), tolerance, tolerance, err_msg=name
        )


@estimator_checks.parametrize_with_checks(
    [PCA(), PCA(1, whiten=True, scale=True), PCA(0.9, svd_solver="full")]
)
def test_check_estimator(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # or the Array API checks are skipped
    if "cuda" in map(str, getattr(check, "keywords", {}).values()) and not has_gpu("torch-cuda"):
        pytest.skip("scikit-learn asks only whether torch was built for a GPU")
    check(estimator)


@pytest.mark.parametrize(
    "name",
    [
        "dataframe_column_names_consistency",
        "set_output_transform",
        "set_output_transform_pandas",
        "set_output_transform_polars",
        "transformer_get_feature_names_out",
        "transformer_get_feature_names_out_pandas",
        "param_validation",
    ],
)
@pytest.mark.filterwarnings("ignore:X (does not have valid|has) feature names")
def test_additional_estimator_checks(name):
    getattr(estimator_checks, f"check_{name}")("PCA", PCA())


def test_public_interface_matches_sklearn():
    assert PCA().get_params() == {**SklearnPCA().get_params(), "scale": False, "missing": "error"}
    assert list(inspect.signature(PCA).parameters)[:-2] == list(
        inspect.signature(SklearnPCA).parameters
    )
    public = [name for name in dir(SklearnPCA(2).fit(X)) if name[0] != "_"]
    assert [name for name in public if not hasattr(PCA(2).fit(X), name)] == []


@pytest.mark.parametrize(
    "data", [X, X[:7], X.round().astype(np.int8), X.tolist()], ids=["tall", "wide", "int8", "lists"]
)
@pytest.mark.parametrize("n_components", [1, 4, 0.9])
def test_results_match_sklearn(data, n_components):
    actual, expected = PCA(n_components), SklearnPCA(n_components, svd_solver="full")
    assert_allclose(
        actual.fit_transform(data), expected.fit_transform(data), atol=1e-9, strict=True
    )
    assert_estimators_match(actual, expected)
    Z = expected.transform(X)
    for method, arguments in {
        "transform": [X],
        "inverse_transform": [Z],
        "score_samples": [X],
        "score": [X],
        "get_covariance": [],
        "get_precision": [],
    }.items():
        assert_allclose(
            getattr(actual, method)(*arguments),
            getattr(expected, method)(*arguments),
            atol=1e-8,
            strict=True,
        )
    assert_array_equal(actual.get_feature_names_out(), expected.get_feature_names_out())


@pytest.mark.parametrize("solver", ["auto", "full", "covariance_eigh", "arpack", "randomized"])
def test_every_svd_solver_matches_sklearn(solver):
    actual, expected = (
        estimator_type(svd_solver=solver, whiten=True, random_state=0)
        for estimator_type in (PCA, SklearnPCA)
    )
    assert_allclose(actual.fit_transform(X), expected.fit_transform(X), atol=1e-8)
    assert_estimators_match(actual, expected)


def test_zero_components_match_sklearn():
    actual, expected = PCA(0).fit(X), SklearnPCA(0).fit(X)
    assert_estimators_match(actual, expected)
    assert actual.transform(X).shape == actual.fit_transform(X).shape == (120, 0)
    assert_allclose(actual.score_samples(X), expected.score_samples(X))


@pytest.mark.parametrize("seed", range(6))
def test_mle_matches_sklearn(seed):
    cases = [
        make_planted(300, 40, "float64", seed),
        make_power_law(30 + 20 * seed, 12, "float64", seed),
        make_noise(50, 6, seed=seed, dtype=float),
    ]
    for data in cases:
        assert_estimators_match(PCA("mle").fit(data), SklearnPCA("mle").fit(data))
    assert PCA("mle").fit(np.tile(X[:, :3], 3)).n_components_ == 3


@pytest.mark.parametrize("fit_dtype", ["float32", "float64"])
@pytest.mark.parametrize("input_dtype", ["float16", "float32", "float64", "uint8"])
def test_dtypes_match_sklearn(fit_dtype, input_dtype):
    actual, expected, rows = (
        PCA(2).fit(X.astype(fit_dtype)),
        SklearnPCA(2).fit(X.astype(fit_dtype)),
        abs(X).astype(input_dtype),
    )
    assert actual.transform(rows).dtype == expected.transform(rows).dtype
    # Older releases of scikit-learn leave this conversion out of inverse_transform.
    scores = check_array(rows[:, :2], dtype=[np.float64, np.float32])
    assert actual.inverse_transform(rows[:, :2]).dtype == expected.inverse_transform(scores).dtype
    for name in FITTED_ATTRIBUTES[:6]:
        assert getattr(actual, name).dtype == getattr(expected, name).dtype


@pytest.mark.parametrize("n_components", [None, 3])
def test_sparse_input_matches_sklearn(n_components):
    sparse = scipy.sparse.csr_array(np.maximum(X, 0) + (X < -3))
    actual, expected = (
        PCA(n_components).fit(sparse),
        SklearnPCA(n_components, random_state=0).fit(sparse),
    )
    assert_estimators_match(actual, expected)
    assert_allclose(actual.transform(sparse), expected.transform(sparse), atol=1e-8)


@pytest.mark.parametrize(
    ("options", "data"),
    [
        ({"n_components": 10}, X),
        ({"n_components": 6}, X[:5]),
        ({"n_components": -1}, X),
        ({"n_components": 1.0}, X),
        ({"n_components": "mle"}, X[:5]),
        ({"n_components": 0.5, "svd_solver": "randomized"}, X),
        ({"n_components": 9, "svd_solver": "arpack"}, X),
        ({"svd_solver": "full"}, scipy.sparse.csr_array(X)),
        ({}, np.where(X > 5, np.nan, X)),
        ({}, X[0]),
    ],
)
def test_errors_match_sklearn_and_preserve_state(options, data):
    with pytest.raises((ValueError, TypeError)) as reference_error:
        SklearnPCA(**options).fit(data)
    actual = PCA(2).fit(X[:, :4]).set_params(**{"n_components": None, **options})
    with pytest.raises(reference_error.type):
        actual.fit(data)
    assert_allclose(actual.transform(X[:, :4]), SklearnPCA(2).fit_transform(X[:, :4]), atol=1e-9)


def test_modified_attributes_match_sklearn():
    actual, expected, assigned = PCA(3).fit(X), SklearnPCA(3).fit(X), PCA()
    for estimator in (actual, expected):
        estimator.components_[1] *= -1
        estimator.mean_ = np.zeros(9)
    assigned.components_, assigned.mean_ = expected.components_, expected.mean_
    assert_allclose(assigned.transform(X), expected.transform(X))
    for estimator in (actual, expected):
        estimator.set_params(whiten=True)
    assert_allclose(actual.transform(X), expected.transform(X))
    assert_allclose(actual.inverse_transform(X[:, :3]), expected.inverse_transform(X[:, :3]))


def test_whitening_and_scaling_do_not_distort_the_density():
    assert_allclose(PCA(3, whiten=True).fit(X).score(X), SklearnPCA(3).fit(X).score(X))
    scaled = PCA(scale=True).fit(X)
    assert_allclose(scaled.get_covariance(), np.cov(X.T))
    assert_allclose(scaled.get_precision(), np.linalg.inv(np.cov(X.T)))
    assert_allclose(scaled.scale_, X.std(axis=0, ddof=1))


def test_large_offset_survives_pickle():
    data = np.float32(X + 10_000)
    fitted = pickle.loads(pickle.dumps(PCA(3).fit(data)))
    assert_contract(data, fitted.model_, fitted.transform(data))


def test_format_1_pickles_load():
    data = load_iris().data
    fitted, partially_fitted = pickle.loads(
        (tests.DATA / "estimators-format-1.pickle").read_bytes()
    )
    for saved in (fitted, partially_fitted.partial_fit(data[100:])):
        assert_estimators_match(saved, SklearnPCA(2).fit(data))
        assert_allclose(saved.transform(data), SklearnPCA(2).fit_transform(data), atol=1e-9)


def test_pickles_name_only_public_classes_and_plain_data():
    class_names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            class_names.add(f"{module}.{name}")
            return super().find_class(module, name)

    frame, weights = pd.DataFrame(X).add_prefix("x"), np.arange(120) % 3
    fitted = PCA(scale=True).fit(frame, sample_weight=weights)
    solved = PCA(2).partial_fit(frame)
    solved.score(frame)
    for estimator in (
        fitted,
        solved,
        PCA(2).partial_fit(frame),
        PCA().fit(frame).partial_fit(frame),
    ):
        restored = RecordingUnpickler(io.BytesIO(pickle.dumps(estimator))).load()
        assert_allclose(restored.transform(frame), estimator.transform(frame), atol=1e-12)
    anypca_names = {name for name in class_names if not name.startswith("numpy.")}
    assert anypca_names == {"anypca.sklearn.PCA", "anypca.Model", "anypca.Moments"}


@pytest.mark.parametrize("n_components", [None, 4, 0.9, "mle"])
@pytest.mark.parametrize("size", [1, 50])
def test_partial_fit_is_exact(n_components, size):
    weights, streamed = np.arange(120) % 3, PCA(n_components, scale=True)
    for batch, part in zip(split_batches(X, size), split_batches(weights, size), strict=True):
        streamed = pickle.loads(pickle.dumps(streamed.partial_fit(batch, sample_weight=part)))
        getattr(streamed, "components_", None)
    assert_estimators_match(streamed, clone(streamed).fit(X, sample_weight=weights))


def test_partial_fit_after_fit_is_exact_or_unavailable():
    assert_estimators_match(PCA(scale=True).fit(X[:6]).partial_fit(X[6:]), PCA(scale=True).fit(X))
    with pytest.raises(AttributeError, match="for every batch"):
        PCA(2).fit(X).partial_fit(X)
    assert not hasattr(PCA().fit(X).set_params(scale=True), "partial_fit")
    with pytest.raises(NotFittedError, match=r"not seen enough.*n_components=4"):
        PCA(4).partial_fit(X[:3]).transform(X)


def test_rejected_batch_preserves_state():
    streamed = PCA(3).partial_fit(X[:60])
    with pytest.raises(ValueError, match="NaN"):
        streamed.partial_fit(X * np.nan)
    assert_estimators_match(streamed.partial_fit(X[60:]), SklearnPCA(3).fit(X))


@pytest.mark.backends("strict", "torch-cuda", "cupy")
def test_device_arrays_stay_on_device_without_dispatch(backend):
    rows, expected = backend(X), SklearnPCA(3).fit(X)
    for actual in (PCA(3).fit(rows), PCA(3).partial_fit(rows, sample_weight=backend(np.ones(120)))):
        results = (
            actual.transform(rows),
            actual.components_,
            actual.get_precision(),
            actual.score_samples(rows),
        )
        assert all(map(backend.owns_array, results))
        assert_allclose(to_host(results[0]), expected.transform(X), atol=1e-9)
        assert actual.score(rows) == pytest.approx(expected.score(X))
        assert_allclose(actual.transform(X), expected.transform(X), atol=1e-9)
        with pytest.raises(ValueError, match="NaN at row 0"):
            actual.transform(rows * np.nan)
    for dtype in ("float32", "float64"):
        assert PCA("mle").fit(backend(X, dtype)).score(rows) == pytest.approx(
            SklearnPCA("mle").fit(X).score(X)
        )


@pytest.mark.backends("strict", "torch-cuda", "cupy")
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.every_case
@pytest.mark.parametrize("history", ["fitted", "resumed", "edited", "reopened", "wide"])
def test_device_methods_match_host(backend, scale, history):
    def compute_results(to_backend):
        rows, pca = to_backend(X), PCA(3, scale=scale, whiten=True)
        if history == "resumed":
            pca.set_params(n_components=None).fit(to_backend(X[:6])).set_params(n_components=3)
            pca.partial_fit(to_backend(X[6:60])).partial_fit(
                to_backend(X[60:]), None, to_backend(np.ones(60))
            )
        elif history == "reopened":
            with backend.select_device():
                pca = pickle.loads(pickle.dumps(pca.partial_fit(to_backend(X[:60]))))
            pca.partial_fit(to_backend(X[60:]))
        else:
            pca.fit_transform(to_backend(X[:6]) if history == "wide" else rows)
        if history == "edited":
            pca.components_, pca.mean_ = (
                to_backend(-to_host(pca.components_)),
                to_backend(np.zeros(9)),
            )
        Z = pca.transform(rows)
        matrices = pca.get_covariance(), pca.get_precision(), pca.model_.components
        return Z, pca.inverse_transform(Z), pca.score_samples(rows), *matrices

    for actual, expected in zip(compute_results(backend), compute_results(np.asarray), strict=True):
        assert backend.owns_array(actual)
        assert_allclose(to_host(actual), expected, atol=1e-8)


@pytest.mark.backends("cupy")
def test_model_follows_attributes_to_another_device(backend):
    import cupy

    pca = PCA(3).fit(cupy.asarray(X))
    for name in ("components_", "explained_variance_", "mean_"):
        setattr(pca, name, backend(to_host(getattr(pca, name))))
    assert backend.owns_array(pca.model_.components)
    assert_allclose(to_host(pca.transform(backend(X))), SklearnPCA(3).fit_transform(X), atol=1e-9)


def test_chunked_data_array_is_computed_as_in_sklearn():
    rows = xarray.DataArray(X).chunk(50)
    assert_allclose(PCA(2).fit_transform(rows), SklearnPCA(2).fit_transform(X), atol=1e-9)


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, scipy.sparse.csr_array])
def test_nan_error_names_row_and_column(container):
    fitted, rows = PCA(2).fit(X), X.copy()
    rows[7, 1] = np.nan
    for method in (fitted.transform, fitted.score):
        with pytest.raises(ValueError, match="NaN at row 7, column 1"):
            method(container(rows))


def test_host_tensors_become_numpy_as_in_sklearn():
    assert type(PCA(2).fit_transform(torch.from_numpy(X))) is np.ndarray


def test_grid_search_over_frame_pipeline():
    data, target = load_breast_cancer(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(PCA(scale=True), LogisticRegression()).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"pca__n_components": [1, 0.95]}, cv=3).fit(data, target)
    assert (search.best_params_["pca__n_components"], search.best_score_ > 0.96) == (0.95, True)
    fitted = search.best_estimator_[0]
    assert isinstance(fitted.transform(data), pd.DataFrame)
    assert fitted.model_.feature_names == tuple(data)
    assert "PCA" in search._repr_html_()


def test_weights_are_routed():
    weights, (data, target) = np.arange(150) % 3, load_iris(return_X_y=True)
    with config_context(enable_metadata_routing=True):
        steps = (
            PCA(2).set_fit_request(sample_weight=True),
            LogisticRegression().set_fit_request(sample_weight=False),
        )
        pipeline = make_pipeline(*steps).fit(data, target, sample_weight=weights)
    assert_allclose(pipeline[0].components_, SklearnPCA(2).fit(data.repeat(weights, 0)).components_)


def test_mle_is_invariant_to_reliability_weight_scale():
    data = make_planted(300, 40, "float64")
    assert PCA("mle").fit(data, sample_weight=np.full(300, 1 / 300)).n_components_ == 4


def test_set_params_after_partial_fit_applies_to_next_fit():
    assert PCA(2).partial_fit(X).set_params(n_components=3).transform(X).shape == (120, 2)


@pytest.mark.parametrize("data", [X, X[:6]], ids=["tall", "wide"])
def test_flipping_signs_preserves_variance_ratios(data):
    fitted = PCA(2).fit(data)
    fitted.components_ *= -1
    assert_allclose(fitted.model_.explained_variance_ratio, fitted.explained_variance_ratio_)


def test_weights_for_later_step_are_not_routed_to_pca():
    weights, (data, target) = np.arange(150) % 3, load_iris(return_X_y=True)
    with config_context(enable_metadata_routing=True):
        actual, expected = (
            make_pipeline(
                estimator_type(2), LogisticRegression().set_fit_request(sample_weight=True)
            ).fit(data, target, sample_weight=weights)
            for estimator_type in (PCA, SklearnPCA)
        )
        assert PCA().get_metadata_routing().partial_fit.requests == {"sample_weight": False}
    assert_allclose(actual.predict_proba(data), expected.predict_proba(data), atol=1e-6)


def test_weights_match_by_position_unless_index_is_permuted():
    frame, weights = pd.DataFrame(X)[::-1], pd.Series(np.arange(120) % 7)
    for method in (PCA().fit, PCA().fit_transform, PCA().partial_fit):
        with pytest.raises(ValueError, match=r"another order.*sample_weight.loc\[X.index\]"):
            method(frame, sample_weight=weights)
        with pytest.raises(TypeError, match="not a name"):
            method(frame, sample_weight="w")
    expected = PCA(2).fit(X, sample_weight=weights)
    assert_estimators_match(PCA(2).fit(frame, sample_weight=weights.loc[frame.index]), expected)
    assert_estimators_match(
        PCA(2).fit(pd.DataFrame(X, range(7, 127)), sample_weight=weights), expected
    )


def test_score_columns_are_matched_by_name():
    data = load_iris(as_frame=True).data
    fitted = PCA().set_output(transform="pandas").fit(data)
    scores = fitted.transform(data)
    for input_value in (
        scores.iloc[:, ::-1],
        pd.DataFrame(scores.to_numpy(), columns=list("abcd")),
    ):
        assert_allclose(fitted.inverse_transform(input_value), data)
    with pytest.raises(ValueError, match="look like features"):
        fitted.inverse_transform(data)
