"""`Monitor`'s false alarm rates, by seeded simulation."""

import numpy as np
import pytest

import anypca

CONFIDENCE = 0.99
WEIGHTS = {
    "none": lambda n, rng: None,
    "zero": lambda n, rng: np.arange(n) < n // 5,
    "integer": lambda n, rng: rng.integers(1, 6, n),
    "bootstrap": lambda n, rng: rng.poisson(1, n),
    "uniform": lambda n, rng: rng.random(n),
    "lognormal": lambda n, rng: rng.lognormal(size=n),
    "decaying": lambda n, rng: (1 - 6 / n) ** np.arange(n),
}
REFERENCES = {
    "fitted": lambda X, sample: X,
    "all but one": lambda X, sample: X[:-1],
    "subset": lambda X, sample: X[: len(X) // 2],
    "overlapping": lambda X, sample: np.r_[X[: len(X) // 2], sample(len(X) // 2)],
    "disjoint": lambda X, sample: sample(len(X)),
    "ten new rows": lambda X, sample: sample(10),
}
CASES = [
    *((weights, "fitted") for weights in WEIGHTS),
    *(("zero", "subset"), ("decaying", "subset"), ("integer", "overlapping")),
    *(("none", "overlapping"), ("bootstrap", "disjoint")),
]


def make_sampler(rng, column_count, rank=3):
    mixing = rng.normal(size=(rank, column_count))
    return lambda n: rng.normal(size=(n, rank)) @ mixing + 0.3 * rng.normal(size=(n, column_count))


def simulate_rates(shape, weights, reference, seed_count=3, **options):
    """Return the mean fractions of new rows over the limits of T² and of Q."""
    rates = []
    for seed in range(seed_count):
        rng = np.random.default_rng(seed)
        sample = make_sampler(rng, shape[1])
        X = sample(shape[0])
        model = anypca.fit(X, weights=WEIGHTS[weights](len(X), rng), **options)
        monitor = anypca.Monitor(model, REFERENCES[reference](X, sample), CONFIDENCE)
        t2, q, _ = monitor.check(sample(1500))
        rates.append([(t2 > monitor.t2_limit).mean(), (q > monitor.q_limit).mean()])
    return np.mean(rates, axis=0)


@pytest.mark.parametrize(("weights", "reference"), CASES)
def test_false_alarm_rates_of_tall_fit(weights, reference):
    t2_rate, q_rate = simulate_rates((200, 40), weights, reference, n_components=10)
    assert t2_rate < 0.01  # seven of the components are noise, whose variances are overstated
    assert 0.003 < q_rate < 0.022


@pytest.mark.parametrize(
    ("weights", "reference"),
    [
        ("zero", "fitted"),
        ("integer", "subset"),
        ("uniform", "overlapping"),
        ("decaying", "disjoint"),
    ],
)
def test_false_alarm_rates_of_wide_fit(weights, reference):
    t2_rate, q_rate = simulate_rates((100, 150), weights, reference, n_components=3)
    assert t2_rate < 0.022
    # With 20 rows of positive weight, Q has a heavier tail than its chi-square approximation.
    assert 0.002 < q_rate < (0.03 if weights == "zero" else 0.02)


@pytest.mark.parametrize("weights", WEIGHTS)
def test_t2_false_alarm_rate_of_small_sample(weights):
    """The limit of T² needs no reference, and a large one is not cross-validated."""
    rates = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        X, new_rows = rng.normal(size=(60, 4)), rng.normal(size=(1000, 4))
        monitor = anypca.Monitor(anypca.fit(X, 4, weights=WEIGHTS[weights](60, rng)), X, CONFIDENCE)
        rates.append(monitor.check(new_rows).outlier.mean())
    assert 0.004 < np.mean(rates) < 0.016


@pytest.mark.parametrize("reference", ["fitted", "all but one", "overlapping", "disjoint"])
def test_false_alarm_rates_of_full_rank_wide_model(reference):
    t2_rate, q_rate = simulate_rates((50, 500), "none", reference, variance=1.0)
    assert t2_rate < 0.01
    assert 0.003 < q_rate < 0.025


def test_q_false_alarm_rate_with_ten_reference_rows():
    rates = simulate_rates((5000, 10), "none", "ten new rows", seed_count=30, n_components=3)
    assert 0.003 < rates[1] < 0.022


def test_small_fitted_reference_raises_and_new_rows_are_accepted():
    rng = np.random.default_rng(0)
    sample = make_sampler(rng, 500)
    X = sample(50)
    model = anypca.fit(X, variance=1.0)
    with pytest.raises(ValueError, match="rows that were not fitted, or all those that were"):
        anypca.Monitor(model, X[:10])
    assert anypca.Monitor(model, sample(10)).check(sample(500)).outlier.mean() < 0.1


@pytest.mark.parametrize("weights", ["integer", "lognormal", "decaying"])
def test_false_alarm_rates_with_more_components_than_sample_size(weights):
    t2_rate, q_rate = simulate_rates((50, 200), weights, "fitted", variance=1.0)
    assert t2_rate < 0.01
    assert 0.003 < q_rate < 0.025
