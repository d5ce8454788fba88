"""Every problem of a stack meets the accuracy contract independently."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anypca
from anypca._backends.cpu import eigh as jacobi
from tests.array_backends import load_backend, to_host
from tests.contract import assert_contract, make_noise, make_with_spectrum


def make_ill_conditioned_stack(n, d, dtype):
    """Return problems with very different offsets, units, ranks and spectra."""
    size, magnitude = min(n - 1, d), 1e100 if dtype == np.float64 else 1e15
    base = make_noise(n, d, dtype=float)
    problems = [
        base,
        base + (1e12 if dtype == np.float64 else 1e5),
        base * magnitude,
        base / magnitude,
        base * np.geomspace(1, 1e-10, d),
        base * np.geomspace(1e-10, 1, d),
        make_with_spectrum(n, d, np.geomspace(1, 1e-10, size)),
        make_with_spectrum(n, d, np.geomspace(1, 1e-15, size), seed=1) + 3,
        make_with_spectrum(n, d, np.r_[1, np.full(size - 1, 1e-5**0.5)]),
        make_with_spectrum(n, d, np.ones(size)),
        make_with_spectrum(n, d, [2.0]),
        np.where(np.arange(d) % 2, base, 0.1),
        np.full((n, d), 0.1),
        np.zeros((n, d)),
    ]
    return np.stack(problems).astype(dtype)


def reduce_and_check(backend, X, k=None, weights=None, checked_count=None, **options):
    device_weights = None if weights is None else backend(weights)
    scores, models = anypca.reduce_each(backend(X), k, weights=device_weights, **options)
    assert backend.owns_array(scores)
    assert backend.owns_array(models.components)
    scores, counts, components = map(to_host, (scores, models.n_components, models.components))
    assert scores.shape == (*X.shape[:-1], counts.max())
    for i in range(len(X))[:checked_count]:
        weight_options = {} if weights is None else {"weights": weights[i]}
        assert_contract(X[i], models[i], scores[i, :, : counts[i]], **weight_options, **options)
        assert not scores[i, :, counts[i] :].any()
        assert not components[i, counts[i] :].any()
    return models


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(40, 9), (8, 20), (6, 6)])
@pytest.mark.parametrize(
    "options",
    [{"k": 2}, {"k": 6}, {"variance": 0.9}, {"variance": 1.0}, {"k": 6, "scale": True}],
    ids=str,
)
def test_ill_conditioned_problems_share_a_stack(backend, dtype, shape, options):
    reduce_and_check(backend, make_ill_conditioned_stack(*shape, dtype), **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(12, 5), (5, 12)])
@pytest.mark.parametrize("options", [{}, {"center": False}, {"scale": True}], ids=str)
def test_weights(backend, dtype, shape, options):
    X = make_ill_conditioned_stack(*shape, dtype)
    weights = np.random.default_rng(0).uniform(0.1, 3, X.shape[:-1])
    weights[:, 0] = 0
    reduce_and_check(backend, X, 5, weights, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(16, 1), (16, 2), (16, 3), (16, 4), (3, 7)])
def test_jacobi_sweeps(shape, dtype):
    ill_conditioned = make_ill_conditioned_stack(*shape, dtype)
    X = np.concatenate(
        [ill_conditioned, make_noise(jacobi.MIN_JACOBI_BATCH_SIZE, *shape, dtype=dtype)]
    )
    reduce_and_check(load_backend("numpy"), X, min(shape), checked_count=len(ill_conditioned) + 5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "d", "k"), [(70, 50, 1), (70, 50, 10), (60, 90, 12)])
def test_partial_eigenvectors_of_large_matrices(n, d, k, dtype):
    steep = [
        make_with_spectrum(n, d, np.geomspace(1, smallest, k + 1)) for smallest in (3e-4, 1e-9)
    ]
    X = np.concatenate([make_ill_conditioned_stack(n, d, dtype), np.stack(steep).astype(dtype)])
    for part in (X, *X[:, None]):  # alone, no other problem triggers refinement
        reduce_and_check(load_backend("numpy"), part, k)


@pytest.mark.parametrize("shape", [(30, 5), (6, 11)])
@pytest.mark.parametrize(
    "options", [{"variance": 0.8}, {"variance": 1.0, "whiten": True, "scale": True}], ids=str
)
def test_each_model_matches_a_single_fit(backend, shape, options):
    X = make_noise(2, 3, *shape, dtype=float) * make_noise(2, 3, 1, shape[1], seed=1) ** 2 + 5
    scores, models = anypca.reduce_each(backend(X), **options)
    restored = to_host(models.inverse_transform(scores))
    assert_allclose(to_host(models.transform(backend(X))), to_host(scores), atol=1e-10)
    names = """components mean explained_variance explained_variance_ratio singular_values loadings
        feature_variance_ratio n_components retained_variance total_variance noise_variance"""
    arrays = {name: to_host(getattr(models, name)) for name in names.split()}
    for index in np.ndindex(2, 3):
        expected, model = anypca.reduce(X[index], **options)
        assert_allclose(to_host(scores)[index][:, : model.n_components], expected, atol=1e-9)
        assert_allclose(restored[index], model.inverse_transform(expected), atol=1e-9)
        for name, array in arrays.items():
            expected_value = getattr(model, name)
            assert_allclose(
                array[*index, *map(slice, np.shape(expected_value))], expected_value, atol=1e-9
            )
            assert_allclose(getattr(models[index].to_numpy(), name), expected_value, atol=1e-9)


@pytest.mark.parametrize("d", [3, 12])
@pytest.mark.parametrize("options", [{}, {"scale": True, "whiten": True}], ids=str)
def test_ragged_groups_padded_with_nan(backend, d, options):
    lengths = np.array([8, 5, 2, 1, 0])
    mask = np.arange(8)[::-1] < lengths[:, None]
    X = np.where(mask[..., None], make_noise(5, 8, d, dtype=float) + 100, np.nan)
    scores, models = anypca.reduce_each(backend(X), 3, weights=backend(mask), **options)
    assert_array_equal(np.isfinite(to_host(scores)).all(axis=2), mask)
    V = to_host(models.components)
    assert_allclose(V @ V.mT, np.broadcast_to(np.eye(3), (5, 3, 3)), atol=1e-12)
    for i in range(3):
        assert_contract(X[i, mask[i]], models[i], scale="scale" in options)
    assert not to_host(models.explained_variance)[3:].any()
    assert_array_equal(to_host(models.mean)[3:], [X[3, -1], np.zeros(d)])
    assert "3 components" in repr(models[4])


def test_one_row_with_a_dominant_weight():
    models = anypca.fit_each([[[0.0], [2.0]]] * 2, weights=[[1, 1], [1, 1e-30]])
    assert_allclose(models.explained_variance, [[2], [2]])


def test_wide_integers_are_shifted_before_they_are_rounded(backend):
    X = np.arange(100)[None, :, None] + np.array([0, 17 * 10**17, -(10**18)])[:, None, None]
    scores, models = anypca.reduce_each(backend(X), 1)
    assert_allclose(to_host(models.explained_variance), np.full((3, 1), 100 * 101 / 12))
    for actual in (scores, models.transform(backend(X))):
        assert_allclose(to_host(actual)[..., 0], np.tile(np.arange(100) - 49.5, (3, 1)))


def test_a_column_that_varies_in_its_last_bits_is_constant(backend):
    X = make_noise(2, 20, 2, dtype=float)
    X[1, :, 1] = np.where(X[0, :, 0] > 0, 0.3, 0.1 + 0.2)
    models = anypca.fit_each(backend(X), variance=1.0, scale=True)
    assert to_host(models.n_components).tolist() == [2, 1]


@pytest.mark.parametrize("limit", ["thin_block_bytes", "block_bytes"])
def test_blocks_of_problems_and_problems_larger_than_a_block(backend, tune_backend, limit):
    X = make_noise(3, 30, 4, 5).transpose(0, 2, 1, 3) * make_noise(3, 4, 1, 5, seed=1) ** 3
    weights = np.ones((3, 4, 30))
    weights[1, 2] = 0
    expected, reference_models = anypca.reduce_each(X, variance=0.9, weights=weights)
    for array in (X, backend(X)):
        tune_backend(array, **{limit: 5 * 8 * 150 if limit == "thin_block_bytes" else 8 * 100})
    scores, models = anypca.reduce_each(backend(X), variance=0.9, weights=backend(weights))
    assert_array_equal(to_host(models.n_components), reference_models.n_components)
    has_weight = weights > 0
    for actual in (scores, models.transform(backend(X))):
        assert_allclose(to_host(actual)[has_weight], expected[has_weight], atol=1e-4)
    X[2, 1, 7, 3] = np.nan
    with pytest.raises(ValueError, match=r"X\[2, 1\].* NaN at row 7, column 3"):
        anypca.fit_each(backend(X))
