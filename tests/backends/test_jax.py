"""JAX, whose arrays are immutable and by default have no float64."""

import subprocess
import sys

import pytest

import tests

# JAX starts threads, after which it warns at every fork, so it gets its own process.
FIT_SCRIPT = """
import pickle
import jax
import jax.numpy as jnp
import numpy as np
import anypca
from benchmarks.datasets import make_power_law
from tests.contract import assert_contract, assert_streamed

X = make_power_law(300, 8, "float64" if jax.config.jax_enable_x64 else "float32") + 1000
rows, weights = jnp.asarray(X), np.arange(300) % 3
for solver in ("auto", "gram", "svd", "iterative"):
    scores, model = anypca.reduce(rows, 3, scale=True, weights=jnp.asarray(weights), solver=solver)
    assert_contract(X, model.to_numpy(), np.asarray(scores), scale=True, weights=weights)
model = pickle.loads(pickle.dumps(model))
results = model.components, model.inverse_transform(scores), model.score_samples(rows)
assert all(isinstance(A, jax.Array) and A.dtype == X.dtype for A in (scores, *results))
np.testing.assert_allclose(results[1], model.to_numpy().inverse_transform(np.asarray(scores)), 1e-6)
assert_streamed(X, anypca.fit([rows[:100], rows[100:]], 3).to_numpy())
"""


@pytest.mark.parametrize("x64", ["0", "1"])
def test_fits_meet_the_contract_and_results_are_jax_arrays(x64, monkeypatch):
    monkeypatch.setenv("JAX_ENABLE_X64", x64)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    subprocess.run([sys.executable, "-c", FIT_SCRIPT], cwd=tests.ROOT, check=True)


MISSING_VALUES_SCRIPT = """
import jax.numpy as jnp
import numpy as np
from tests.missing.data import fit_with_missing, insert_missing_values, make_low_rank

X = insert_missing_values(make_low_rank(6, 8, rank=1), 0.1)
actual, expected = (fit_with_missing(rows, 1).explained_variance for rows in (jnp.asarray(X), X))
np.testing.assert_allclose(actual, expected, 1e-6)
"""


@pytest.mark.slow  # JAX compiles each operation for each shape
def test_a_factor_model_writes_to_no_array(monkeypatch):
    monkeypatch.setenv("JAX_ENABLE_X64", "1")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    subprocess.run([sys.executable, "-c", MISSING_VALUES_SCRIPT], cwd=tests.ROOT, check=True)
