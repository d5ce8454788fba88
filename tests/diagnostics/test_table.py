import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris, load_wine

import anypca

WINE = load_wine(as_frame=True).data


@pytest.mark.parametrize("scale", [False, True])
def test_correlations_match_pandas(scale):
    scores, model = anypca.reduce(WINE, 4, scale=scale, whiten=True)
    expected = WINE.join(scores).corr().loc[WINE.columns, scores.columns]
    pd.testing.assert_frame_equal(model.table("correlations"), expected)
    pd.testing.assert_frame_equal(model.table("cos2"), expected**2)
    assert_allclose(model.table("contributions").sum(), 1)
    assert_allclose(model.table("loadings"), model.loadings)
    assert_allclose(model.table("components"), model.components.T)


def test_variance_table_on_any_backend(backend):
    X = load_iris().data
    table = anypca.fit(backend(X), 3, scale=True).table("variance")
    values = np.linalg.eigvalsh(np.corrcoef(X.T))[:0:-1]
    assert (list(table.index), list(table)) == (
        ["PC1", "PC2", "PC3"],
        ["variance", "share", "cumulative"],
    )
    assert_allclose(table, np.c_[values, values / 4, np.cumsum(values) / 4])


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_frames_without_index_have_labels_in_first_column(library):
    model = anypca.fit(WINE, 2)
    table = model.table("loadings", library)
    assert type(table).__module__.startswith(library)
    assert table.to_pandas().set_index("feature").to_dict() == model.table("loadings").to_dict()


def test_table_is_a_labeled_copy_with_zeros_for_constant_columns():
    columns = pd.MultiIndex.from_product([["a", "b"], [1, 2]], names=["site", "depth"])
    model = anypca.fit(pd.DataFrame(load_iris().data * [1, 1, 0, 1], columns=columns), 2)
    table = model.table("components")
    pd.testing.assert_index_equal(table.index, columns)
    table.iloc[:] = 0
    assert model.components.any()
    assert not model.table("correlations").loc["b", 1].any()
    assert list(anypca.fit(WINE.to_numpy(), 1).table("cos2").index[:2]) == ["x0", "x1"]


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="one of 'components', 'loadings'"):
        anypca.fit(WINE).table("rotation")
    with pytest.raises(ValueError, match="one of 'pandas'"):
        anypca.fit(WINE).table("cos2", "numpy")
