import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_iris

import anypca
import tests
from tests.contract import make_noise


def test_summary_text():
    summary = anypca.fit(load_iris(as_frame=True).data, 2).summary()
    assert repr(summary) == summary
    assert summary.splitlines() == [
        "4 features to 2 components, 97.77% of the variance, from 150 rows",
        "",
        "     variance   share  cumulative  leading features",
        "PC1     4.228  92.46%      92.46%  +0.86 petal length (cm), +0.36 sepal length (cm), +0.36 petal width (cm)",  # noqa: E501
        "PC2    0.2427   5.31%      97.77%  +0.73 sepal width (cm), +0.66 sepal length (cm), -0.17 petal length (cm)",  # noqa: E501
    ]


def test_scaling_hint_names_dominant_columns():
    cancer = load_breast_cancer(as_frame=True).data
    assert (
        "2 of 30 columns hold 99.1% of the variance: worst area, mean area."
        in anypca.fit(cancer).summary()
    )
    assert "scale=True" not in anypca.fit(cancer, scale=True).summary()
    assert "scale=True" not in anypca.fit(make_noise(100, 8)).summary()


def test_many_components_degenerate_data_and_any_backend(backend):
    lines = anypca.fit(backend(make_noise(300, 200)), 200).summary().splitlines()
    assert len(lines) == 35
    assert lines[-1].split()[::3][:2] == ["PC200", "100.00%"]
    assert "nan" not in anypca.fit(backend(np.ones((5, 3))), 2).summary()


def test_feature_names_are_escaped_and_shortened():
    frame = pd.DataFrame(make_noise(20, 2), columns=["two\nlines\x1b[31m", "long" * 99])
    lines = anypca.fit(frame, 2).summary().splitlines()
    assert len(lines) == 5
    assert all(line.isprintable() and len(line) < 110 for line in lines)


def test_ratio_and_cumulative_ratio_round_identically():
    def get_first_percentages(ratio):
        rows = np.r_[np.eye(2), -np.eye(2)] * np.sqrt([ratio, 1 - ratio])
        return anypca.fit(rows, 1).summary().splitlines()[3].split()[2:4]

    assert get_first_percentages(0.62006) == ["62.01%", "62.01%"]
    assert get_first_percentages(0.99999) == ["99.99%", "99.99%"]
    assert get_first_percentages(1.0) == ["100.00%", "100.00%"]


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (np.ones(200), "200 rows"),
        (np.full(200, 0.005), "200 rows"),
        (np.arange(200) < 40, "40 rows (the effective sample size; 200 were given)"),
        (np.full(200, 10), "2,000 rows (the effective sample size; 200 were given)"),
        (0.97 ** np.arange(200), "65.4 rows (the effective sample size; 200 were given)"),
    ],
)
def test_the_headline_has_the_effective_sample_size(weights, expected):
    X = make_noise(200, 4)
    stacked = anypca.fit_each(X[None], 2, weights=weights[None])[0]
    for model in (anypca.fit(X, 2, weights=weights), stacked):
        assert model.summary().splitlines()[0].endswith(f"from {expected}")


def test_the_headline_of_older_weighted_files():
    for name, expected in {
        "integer": "from 300 rows (the",
        "fractional": "from 150 rows\n",
    }.items():
        path = tests.DATA / "0.3.0" / f"model-{name}-weights.safetensors"
        assert expected in anypca.load(path).summary()
