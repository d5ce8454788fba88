"""`IncrementalPCA.partial_fit` after `fit`, on data with more columns than rows."""

import pickle

import numpy as np
import pytest
from scipy.sparse import csr_array

from anypca.sklearn import IncrementalPCA
from tests.contract import assert_contract, make_noise

ROWS = (
    make_noise(80, 3, dtype=float) @ make_noise(3, 3000, seed=1) + make_noise(80, 3000, seed=2) / 10
)


@pytest.mark.parametrize("convert", [np.asarray, np.float32, csr_array])
def test_partial_fit_continues_a_wide_fit(convert):
    estimator = pickle.loads(pickle.dumps(IncrementalPCA(3).fit(convert(ROWS[:50]))))
    assert estimator.partial_fit(convert(ROWS[50:])).n_samples_seen_ == 80
    assert_contract(ROWS.astype(estimator.components_.dtype), estimator.model_)


def test_a_fit_above_the_size_limit_is_not_continued(monkeypatch):
    monkeypatch.setattr("anypca.sklearn._pca.MAX_RESUMABLE_VALUES", 49 * 3000)
    estimator = IncrementalPCA(3).fit(ROWS[:50])
    with pytest.raises(ValueError, match="partial_fit for every batch"):
        estimator.partial_fit(ROWS[50:])
