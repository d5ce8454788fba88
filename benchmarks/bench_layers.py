"""One batch of 256 x 1000 through each torch layer, to 100 components."""

import numpy as np
import pytest
import torch

from anypca.torch import PCA, OnlinePCA
from benchmarks.backends import DEVICE_BACKENDS
from benchmarks.datasets import make_patches
from benchmarks.implementations import Result
from benchmarks.reference import Reference, to_host_float64
from benchmarks.timing import TOLERANCES, measure_call, record_measurement

# (batch size, d, k)
SIZE = 256, 1000, 100
DRY_RUN_SIZE = 16, 32, 4
# (steps between solves, steps in one timed call). The second is the layer's default.
SCHEDULES = [(1, 8), (50, 50)]
# So small that all rows have equal weight, as in IncrementalPCA, and both have one reference.
MOMENTUM = 1e-9


@pytest.fixture
def backend_name(pytestconfig):
    names = DEVICE_BACKENDS[pytestconfig.getoption("device")]
    return next(name for name in names if "torch" in name)


def convert_to_linear(layer):
    """Return the equivalent `nn.Linear`, with the centering folded into its bias."""
    model = layer.model
    module = torch.nn.Linear(*reversed(model.components.shape), device=model.components.device)
    module.load_state_dict({"weight": model.components, "bias": -model.components @ model.mean})
    return module.requires_grad_(False)


@pytest.mark.parametrize("name", ["anypca", "nn.Linear"])
def test_forward(record, load_backend, max_rounds, is_dry_run, backend_name, name):
    backend = load_backend(backend_name)
    batch_size, d, k = DRY_RUN_SIZE if is_dry_run else SIZE
    record.update(workload=f"forward, {batch_size} x {d} patches", category="forward")
    record.update(backend=backend_name, name=name)
    X = make_patches(8 * batch_size, d)
    rows = backend.from_numpy(X)
    layer = PCA(d, k).to(rows.device).fit(rows)
    module = layer if name == "anypca" else convert_to_linear(layer)
    batch = rows[:batch_size]
    scores, seconds, peak_bytes = measure_call(backend, lambda: module(batch), max_rounds)

    result = Result(scores, layer.model.components, layer.model.explained_variance)
    reference = Reference(X, scale=False)
    record_measurement(
        record,
        seconds,
        peak_bytes,
        k,
        reference.compute_variance_error(result),
        TOLERANCES["float32"],
        scores=scores,
        scores_error=reference.compute_scores_error(result),
    )


def prepare_online_pca(X, batch_size, k, refresh_every, backend):
    """Return a function that trains on every batch, and one that then projects all rows."""
    rows = backend.from_numpy(X)
    layer = OnlinePCA(X.shape[1], k, momentum=MOMENTUM, refresh_every=refresh_every)
    layer.to(rows.device)
    batches = rows.split(batch_size)
    return lambda: [layer(batch) for batch in batches], lambda: layer.eval()(rows)


def prepare_incremental_pca(X, batch_size, k, refresh_every, backend):
    """Return the same. `partial_fit` always solves, so it takes `refresh_every` batches at once."""
    from sklearn.decomposition import IncrementalPCA

    estimator = IncrementalPCA(k)
    chunks = np.split(X, len(X) // (batch_size * refresh_every))
    return (
        lambda: [estimator.partial_fit(chunk).transform(chunk) for chunk in chunks],
        lambda: estimator.transform(X),
    )


@pytest.mark.parametrize("name", ["anypca", "IncrementalPCA"])
@pytest.mark.parametrize(("refresh_every", "step_count"), SCHEDULES)
def test_training(
    record, load_backend, max_rounds, is_dry_run, backend_name, refresh_every, step_count, name
):
    backend = load_backend(backend_name)
    batch_size, d, k = DRY_RUN_SIZE if is_dry_run else SIZE
    frequency = "at every step" if refresh_every == 1 else f"in {refresh_every} steps"
    category = f"training, a solve {frequency}"
    record.update(workload=f"{category}, {batch_size} x {d} patches", category=category)
    record.update(backend=backend_name if name == "anypca" else "numpy", name=name)
    X = make_patches(batch_size * step_count, d)
    prepare = prepare_online_pca if name == "anypca" else prepare_incremental_pca
    train, project = prepare(X, batch_size, k, refresh_every, backend)
    _, seconds, peak_bytes = measure_call(backend, train, max_rounds)

    # The layer's outputs are a rotation of the scores, which preserves these eigenvalues.
    variances = np.linalg.eigvalsh(np.cov(to_host_float64(project()), rowvar=False))[::-1]
    error = float(np.max(np.abs(variances / Reference(X, scale=False).variances[:k] - 1)))
    step_seconds = seconds and seconds / step_count
    record_measurement(record, step_seconds, peak_bytes, k, error, TOLERANCES["float32"])
