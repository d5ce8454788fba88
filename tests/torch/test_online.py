"""`OnlinePCA`: its statistics, its refreshes, and activation checkpointing."""

import copy
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anypca
from anypca._blockwise import buffers
from anypca.torch import OnlinePCA
from benchmarks.datasets import make_power_law
from tests.array_backends import forbid_host_reads, to_host
from tests.contract import make_noise

pytestmark = pytest.mark.backends("torch", "torch-cuda")
DATA = (make_power_law(40 * 64, 16) + np.float32(100)).reshape(40, 64, 16)


@pytest.fixture
def steps(backend):
    return backend(DATA)


def build_layer(steps, k=4, **options):
    return OnlinePCA(16, k, **{"refresh_every": 5, **options}).to(steps.device)


def run_steps(layer, steps):
    return torch.stack([layer(batch) for batch in steps])


@pytest.mark.parametrize("capacity", [10_000, 150, 50])
@pytest.mark.parametrize("options", [{}, {"scale": True, "whiten": True}])
def test_spans_the_subspace_of_exponentially_weighted_rows(steps, monkeypatch, capacity, options):
    monkeypatch.setattr(buffers, "MAX_BUFFER_ROWS", capacity)
    layer, rows = build_layer(steps, momentum=0.1, **options), DATA.reshape(-1, 16)
    run_steps(layer, steps)
    model = anypca.fit(rows, 4, weights=np.repeat(0.9 ** np.arange(39, -1, -1), 64), **options)
    scores, expected = layer.eval()(steps).flatten(0, 1), model.transform(rows)
    assert_allclose(
        to_host(scores).astype(float) @ to_host(scores)[:50].T,
        expected @ expected[:50].T,
        atol=2e-3,
    )
    assert_allclose(to_host(layer.inverse(scores)), model.inverse_transform(expected), atol=1e-3)


@pytest.mark.parametrize("whiten", [False, True])
def test_no_flips_or_swaps_while_variances_cross(backend, whiten):
    deviations = np.ones((200, 1, 16), np.float32) / 20
    deviations[:, 0, :3] = np.linspace([3, 2, 1], [1, 2, 3], 200)
    steps = backend(make_noise(200, 256, 16) * deviations @ np.linalg.qr(make_noise(16, 16))[0])
    layer, weights = build_layer(steps, 3, momentum=0.1, whiten=whiten), []
    for batch in steps:
        layer(batch)
        weights.append(torch.nn.functional.normalize(layer.encoder.float()))
    weights = torch.stack(weights)
    assert (weights[1:] * weights[:-1]).sum(-1).min() > 0.99


def test_follows_a_drifting_subspace(backend):
    angles = np.linspace(0, np.pi / 2, 100)
    directions = np.outer(np.cos(angles), np.eye(16)[0]) + np.outer(np.sin(angles), np.eye(16)[1])
    steps = backend(
        5 * make_noise(100, 64, 1) * directions[:, None] + make_noise(100, 64, 16) / 5, "float32"
    )
    layer = build_layer(steps, 1, momentum=0.3)
    run_steps(layer, steps)
    assert layer.encoder.float()[0, 1] > 0.99


def test_usable_from_the_first_batch_however_small(steps):
    layer = build_layer(steps, 8, whiten=True)
    outputs = [layer(batch[:size]) for batch, size in zip(steps, (0, 1, 3, 64), strict=False)]
    assert all(output.isfinite().all() for output in outputs)
    assert torch.linalg.matrix_rank(outputs[-1]) == 8


def test_eval_is_frozen(steps):
    layer = build_layer(steps)
    run_steps(layer, steps[:7])
    before = copy.deepcopy(layer.state_dict())
    run_steps(layer.eval(), steps * 3)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("capacity", [10_000, 150, 50])
@pytest.mark.parametrize("scale", [False, True])
def test_steps_between_refreshes_make_no_host_reads(steps, monkeypatch, capacity, scale):
    monkeypatch.setattr(buffers, "MAX_BUFFER_ROWS", capacity)
    layer = build_layer(steps, refresh_every=10, scale=scale)
    layer(steps.flatten(0, 1))  # enough rows to end the warm-up of `scale=True`
    with forbid_host_reads(steps.device):
        assert run_steps(layer, steps[1:9]).shape == (8, 64, 4)


@pytest.mark.parametrize("capacity", [10_000, 150, 50])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_batch_is_skipped_and_reported(steps, monkeypatch, capacity, value):
    monkeypatch.setattr(buffers, "MAX_BUFFER_ROWS", capacity)
    layer, clean = build_layer(steps), build_layer(steps, refresh_every=4)
    steps[2, 3, 4] = value
    run_steps(layer, steps[:4])
    with pytest.warns(RuntimeWarning, match="1 non-finite"):
        layer(steps[4])
    run_steps(clean, steps[[0, 1, 3, 4]])
    assert_close(layer.encoder, clean.encoder, atol=1e-5, rtol=0)
    assert run_steps(layer, steps[5:]).isfinite().all()


def test_a_non_finite_first_batch(steps):
    layer = build_layer(steps)
    with pytest.warns(RuntimeWarning):
        layer(steps[0] * torch.nan)
    assert_close(layer(steps[1]), build_layer(steps)(steps[1]))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_two_forward_passes_across_a_refresh(steps, compiled):
    layer = build_layer(steps, refresh_every=2)
    call = torch.compile(layer, backend="aot_eager") if compiled else layer
    first, second = (batch.clone().requires_grad_() for batch in steps[:2])
    loss, weight = call(first).sum(), layer.encoder.float()
    (loss + call(second).sum()).backward()
    assert_close(first.grad[0], weight.sum(0))
    assert_close(second.grad[0], layer.encoder.float().sum(0))
    assert not torch.equal(weight, layer.encoder.float())


def test_training_compiles_once(steps):
    with warnings.catch_warnings(action="ignore"):
        torch.compiler.reset()
        compiled = torch.compile(build_layer(steps), backend="aot_eager")
        outputs = [compiled(steps[0])]
        with torch.compiler.set_stance("fail_on_recompile"):
            outputs += [compiled(batch) for batch in steps[1:]]
    assert_close(torch.stack(outputs), run_steps(build_layer(steps), steps))


@pytest.mark.parametrize("stop", [0, 1, 10, 13])
def test_a_checkpoint_resumes_to_the_same_results(steps, stop):
    steps = steps[:21]  # two refreshes after the last stop
    layer, resumed = build_layer(steps, whiten=True), build_layer(steps, whiten=True)
    for batch in steps[:stop]:
        layer(batch)
    resumed.load_state_dict(copy.deepcopy(layer.state_dict()))
    rest = run_steps(layer, steps[stop:])
    assert torch.equal(run_steps(resumed, steps[stop:]), rest)
    assert_close(rest, run_steps(build_layer(steps, whiten=True), steps)[stop:], atol=1e-4, rtol=0)


def test_a_change_of_input_dtype_does_not_round_later_batches(steps):
    batches = steps[:5].double() * 1e-6 + 1  # float32 would round away most of the variation
    layer, reference = build_layer(steps), build_layer(steps)
    layer(batches[0].float())
    reference(batches[0].float().double())
    run_steps(layer, batches[1:])
    run_steps(reference, batches[1:])
    assert_close(layer.mean.sum(0), reference.mean.sum(0), rtol=0, atol=1e-13)


def test_bfloat16_under_autocast(steps):
    steps = (steps - 100).bfloat16()
    layer, reference = build_layer(steps), build_layer(steps)
    with torch.autocast(steps.device.type, torch.bfloat16):
        assert run_steps(layer, steps).dtype == torch.bfloat16
    run_steps(reference, steps.float())
    assert torch.equal(layer.encoder, reference.encoder)


def test_a_constant_first_batch_does_not_zero_later_scores(steps):
    layer = build_layer(steps, refresh_every=50, whiten=True)
    layer(torch.full_like(steps[0], 100))
    assert layer(steps[1]).std(0).min() > 0.1


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_counts_each_batch_once(steps, reentrant):
    layer, reference = build_layer(steps, refresh_every=2), build_layer(steps, refresh_every=2)
    for batch in steps[:6]:
        rows = batch.clone().requires_grad_()
        checkpoint(layer, rows, use_reentrant=reentrant).sum().backward()
        reference(batch)
        assert torch.equal(layer.encoder.float(), reference.encoder.float())
        assert_close(rows.grad[0], reference.encoder.float().sum(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_inverse_and_eval_passes_keep_their_basis_across_a_refresh(steps, dtype):
    layer, rows = build_layer(steps, refresh_every=2), steps[0].to(dtype).requires_grad_()
    loss = layer.inverse(layer(rows)).sum() + layer.eval()(rows).sum()
    expected = layer.encoder.T @ (layer.decoder.sum(1) + 1)
    layer.train()(steps[1])
    loss.backward()
    assert_close(rows.grad[0], expected.to(dtype))


@pytest.mark.parametrize("options", [{"scale": True}, {"whiten": True}, {}])
def test_a_checkpoint_restores_its_options(steps, options):
    layer = build_layer(steps, **options)
    other = build_layer(steps, **{name: name not in options for name in ("scale", "whiten")})
    run_steps(layer, steps[:7])
    other.load_state_dict(layer.state_dict())
    assert torch.equal(run_steps(other, steps[7:]), run_steps(layer, steps[7:]))


def compute_gradients(steps, wrap, *, passes, region):
    """Return those of the inputs and of a later layer, with `passes` forwards to a backward."""
    layer, gradients = build_layer(steps, refresh_every=2, momentum=0.5, whiten=True), []
    head = torch.ones(4, device=steps.device, requires_grad=True)
    for step_batches in steps[:12].split(passes):
        rows = step_batches.clone().requires_grad_()
        loss = sum(wrap(lambda x: region(layer, head, x), x) for x in rows)
        loss.backward(retain_graph=True)
        loss.backward()
        gradients += [rows.grad, head.grad.clone()]
    return gradients


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("passes", [2, 5])
@pytest.mark.parametrize(
    "region",
    [
        lambda layer, head, x: (layer(x) @ head).square().mean(),
        lambda layer, head, x: (layer(x[:32]) * layer(x[32:]) @ head).square().mean(),
        lambda layer, head, x: layer.inverse(layer(x) * head).square().mean(),
    ],
    ids=["once", "twice", "inverse"],
)
def test_checkpointed_passes_keep_their_basis_across_refreshes(steps, reentrant, passes, region):
    def run_checkpointed(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    expected = compute_gradients(
        steps, lambda function, x: function(x), passes=passes, region=region
    )
    assert_close(compute_gradients(steps, run_checkpointed, passes=passes, region=region), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_one_batch_may_be_checkpointed_at_every_step(steps, reentrant):
    layer = build_layer(steps, refresh_every=2, whiten=True)
    run_steps(layer, steps[:3])
    for _ in range(6):
        rows = steps[3].clone().requires_grad_()
        checkpoint(layer, rows, use_reentrant=reentrant).sum().backward()
        assert_close(rows.grad[0], layer.encoder.float().sum(0))


def test_an_ambiguous_recomputed_batch_is_refused(steps, monkeypatch):
    monkeypatch.setattr("anypca.torch._recompute.MAX_PENDING_PASSES", 3)
    for order in ([0, 0], [0, 1, 2, 3]):
        layer, rows = build_layer(steps, refresh_every=2), steps[order].requires_grad_()
        loss = sum(checkpoint(layer, x, use_reentrant=False).sum() for x in rows)
        with pytest.raises(RuntimeError, match="outside the checkpointed function"):
            loss.backward()


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
def test_training_raises_when_traced_scripted_exported_or_replicated(steps):
    layer, batch = build_layer(steps), steps[0]
    layer(batch)
    for freeze in (
        lambda: torch.jit.trace(layer, batch),
        lambda: torch.jit.script(layer)(batch),
        lambda: torch.export.export(layer, (batch,)),
        lambda: layer._replicate_for_data_parallel()(batch),
    ):
        with pytest.raises((RuntimeError, torch.jit.Error), match=r"cannot learn.*eval\(\)"):
            freeze()
