"""anypca.torch.PCA behaves as torch's own layers do."""

import copy
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

import anypca
import tests
from anypca.torch import PCA, OnlinePCA
from benchmarks.datasets import make_power_law
from tests.array_backends import forbid_host_reads, to_host
from tests.contract import assert_contract, assert_streamed, make_noise
from tests.torch.networks import load_state_from, save_and_load

pytestmark = pytest.mark.backends("torch", "torch-cuda")
DATA = make_power_law(600, 20) + np.float32(1000)


@pytest.fixture
def X(backend):
    return backend(DATA)


@pytest.fixture(params=["fixed", "online"])
def make_layer(request, X):
    """Return a factory of either layer, fitted or not."""

    def make_layer(fitted=True):
        is_fixed = request.param == "fixed"
        layer = (PCA(20, variance=0.95) if is_fixed else OnlinePCA(20, 6)).to(X.device)
        if fitted:
            layer.fit(X) if is_fixed else layer(X)
        return layer.eval()

    return make_layer


@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}])
def test_fit_meets_the_accuracy_contract(X, options):
    layer = PCA(20, variance=0.99, **options)
    assert layer.fit(X.reshape(30, 20, 20)) is layer
    assert layer.out_features == layer.model.n_components
    assert not list(layer.parameters())
    assert_contract(DATA, layer.model, layer(X), variance=0.99, **options)


def test_fit_takes_a_loader_of_token_batches(X):
    loader = DataLoader(TensorDataset(X.reshape(60, 10, 20), torch.arange(60)), 7)
    layer = PCA(20, 5).fit(loader)
    assert_streamed(DATA, layer.model, layer(X))


def test_partial_fit_with_a_padding_mask(X):
    tokens, mask = (
        X.reshape(30, 20, 20).clone(),
        torch.arange(600, device=X.device).view(30, 20) % 7 > 1,
    )
    tokens[~mask] = torch.nan
    layer = PCA(20, 5)
    layer.partial_fit(tokens[:10], mask[:10]).finalize()
    layer.partial_fit(tokens[10:], mask[10:]).finalize()
    assert_contract(DATA[to_host(mask).ravel()], layer.model)
    layer.reset_statistics()
    assert layer.partial_fit(X[:50]).finalize().model.n_samples == 50


def test_from_model_and_inverse(X):
    model = anypca.fit(DATA, 20, scale=True, whiten=True)
    layer = PCA.from_model(model).to(X.device)
    assert_allclose(to_host(layer(X)), model.transform(DATA), atol=1e-4)
    assert_close(layer.inverse(layer(X)), X)
    assert_allclose(to_host(layer.model.components), model.components)


def test_forward_maps_leading_axes_with_gradients_and_no_host_reads(X, make_layer):
    layer, tokens = make_layer(), X.reshape(3, 200, 20).requires_grad_()
    with forbid_host_reads(X.device):
        scores = layer(tokens)
        layer.inverse(scores)
    assert_close(scores[1, 5], layer(X[205]), atol=1e-5, rtol=0)
    scores.sum().backward()
    assert_close(tokens.grad[0, 0], layer.encoder.float().sum(0))


def test_state_dict_loads_strictly_into_a_new_layer(X, make_layer):
    fitted, new = nn.Sequential(make_layer()), nn.Sequential(make_layer(fitted=False))
    unfitted_state = copy.deepcopy(new.state_dict())
    new.load_state_dict(save_and_load(fitted.state_dict()), strict=True)
    assert torch.equal(new(X), fitted(X))
    assert new[0].out_features == fitted[0].out_features
    assert all(isinstance(value, torch.Tensor) for value in new.state_dict().values())
    new.load_state_dict(unfitted_state)
    with pytest.raises(RuntimeError, match="not fitted"):
        new(X)


def test_loading_into_a_meta_layer(X, make_layer):
    new = make_layer(fitted=False).to("meta")
    new.load_state_dict(make_layer().state_dict(), assign=True)
    assert torch.equal(new(X), make_layer()(X))


def test_a_checkpoint_of_another_size_is_refused(X):
    for layer in (PCA(20, 4), PCA(19)):
        with pytest.raises(RuntimeError, match="size mismatch"):
            layer.load_state_dict(PCA(20, 5).fit(X).state_dict())


def test_opens_checkpoints_of_format_1(backend):
    layers, rows = (
        nn.ModuleList([PCA(4), OnlinePCA(4, 2)]).eval(),
        torch.from_numpy(load_iris().data),
    )
    layers.load_state_dict(torch.load(tests.DATA / "layers-format-1.pt"))
    for layer in layers:
        assert_close(layer(rows), anypca.reduce(rows, 2).scores)
    assert layers[1].train()(rows).shape == (150, 2)


def test_dtype_changes_are_lossless(X, make_layer):
    layer = make_layer()
    expected, double = layer(X), layer(X.double())
    assert layer.bfloat16().shift.dtype == torch.float32
    assert layer(X).dtype == torch.bfloat16
    assert (layer(X) - expected).norm() < 0.01 * expected.norm()  # the offset is 1000 deviations
    assert layer.inverse(layer(X)).dtype == torch.float32
    assert torch.equal(layer.double()(X), double)
    assert torch.equal(layer.half().float()(X), expected)
    assert_close(double.float(), expected, atol=1e-5, rtol=0)


def test_autocast_subtracts_the_mean_first(X, make_layer):
    expected = make_layer()(X)
    with torch.autocast(X.device.type, torch.bfloat16):
        scores = make_layer()(X)
    assert scores.dtype == torch.bfloat16
    assert (scores - expected).norm() < 0.01 * expected.norm()


def test_fitted_under_inference_mode(X, make_layer):
    with torch.inference_mode():
        layer = make_layer()
    layer(X.requires_grad_()).sum().backward()
    assert X.grad.abs().sum() > 0


def test_deepcopy_is_independent(X, make_layer):
    layer = make_layer()
    clone, expected = copy.deepcopy(layer), layer(X)
    layer.load_state_dict(make_layer(fitted=False).state_dict())
    assert torch.equal(clone(X), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_compiles_as_a_full_graph_and_exports(X, make_layer):
    layer = make_layer()
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(X), layer(X))
    exported = torch.export.export(layer, (X,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert_close(exported.module()(X[:7]), layer(X[:7]))


def test_a_refit_keeps_addresses_and_earlier_models(X):
    layer = PCA(20, 5).fit(X)
    model, addresses = layer.model, [buffer.data_ptr() for buffer in layer.buffers()]
    layer.fit(X * 2)
    assert [buffer.data_ptr() for buffer in layer.buffers()] == addresses
    assert_contract(DATA, model)


@pytest.mark.backends("torch-cuda")
def test_a_cuda_graph_follows_a_refit(X):
    layer, graph = PCA(20, 5).fit(X), torch.cuda.CUDAGraph()
    layer(X)
    with torch.cuda.graph(graph):
        scores = layer(X)
    layer.fit(X[:100])
    graph.replay()
    assert_close(scores, layer(X))


def test_errors_name_the_cause_and_the_fix(X):
    for call, error, message in [
        (lambda: PCA(20)(X), RuntimeError, r"fit\(data\).*finalize"),
        (lambda: PCA(20).out_features, RuntimeError, "until the fit"),
        (lambda: PCA(20).model, RuntimeError, "not fitted"),
        (lambda: PCA(20).finalize(), RuntimeError, "partial_fit"),
        (lambda: PCA(20, 21), ValueError, "at most 20"),
        (lambda: PCA(20, 0.9), TypeError, "variance=0.9"),
        (lambda: PCA(10).fit(X), ValueError, "10 features"),
        (lambda: PCA(20).fit(X)(X[:, :1]), ValueError, "20 features"),
        (lambda: PCA(20).partial_fit(X, torch.ones(600, 1)), ValueError, r"shape \(600,\)"),
        (lambda: OnlinePCA(20, 5).eval()(X), RuntimeError, r"train\(\)"),
        (lambda: OnlinePCA(20, None), TypeError, "n_components"),
        (lambda: OnlinePCA(20, 5, momentum=0), ValueError, "momentum"),
        (lambda: OnlinePCA(20, 5, refresh_every=0), ValueError, "refresh_every"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert PCA(20, 3).out_features == 3


@pytest.mark.parametrize("shape", [(50, 6), (5, 10, 6)])
def test_blockwise_projection_gives_the_same_scores_and_gradients(monkeypatch, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    layer = PCA(6, 3).fit(x)
    expected = layer(x)
    monkeypatch.setattr("anypca.torch._projection.CPU_BLOCK_ELEMENTS", 40)
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(z.square().sum(), x) for z in (layer(x), expected))
    )


def test_initializing_a_network_does_not_change_the_fit(X, make_layer):
    def zero_parameters(module):
        for name in ("weight", "bias"):
            if hasattr(module, name):
                nn.init.zeros_(getattr(module, name))

    assert torch.equal(nn.Sequential(make_layer()).apply(zero_parameters)(X), make_layer()(X))


@pytest.mark.parametrize(
    "build_layer",
    [
        lambda X: PCA(20, 5).fit(X),
        lambda X: PCA(20, 5).fit(X.split(100)),
        lambda X: PCA.from_model(anypca.fit(X, 5)),
        lambda X: copy.deepcopy(PCA(20, 5).fit(X)),
        lambda X: load_state_from(PCA(20, 5), PCA(20, 5).partial_fit(X).finalize()),
        lambda X: load_state_from(PCA(20, 5), PCA(20, 5).partial_fit(X)),
        lambda X: load_state_from(
            PCA(20, 5), load_state_from(PCA(20, 5), PCA(20, 5).partial_fit(X))
        ),
    ],
)
def test_partial_fit_never_drops_earlier_rows(X, build_layer):
    layer = build_layer(X[:300])
    with pytest.raises(RuntimeError, match="reset_statistics"):
        layer.partial_fit(X[300:])
    layer.reset_statistics()
    assert_streamed(DATA[300:], layer.partial_fit(X[300:]).finalize().model)


def test_accumulation_continues_after_a_layer_loads_its_own_state(X):
    layer = PCA(20, 5).partial_fit(X[:200])
    load_state_from(layer, layer).partial_fit(X[200:400]).finalize()
    assert_streamed(DATA, load_state_from(layer, layer).partial_fit(X[400:]).finalize().model)


def test_fit_refuses_one_ranks_shard(X):
    shard, unsharded = (DistributedSampler(X, ranks, 0) for ranks in (2, 1))
    batches = BatchSampler(shard, 50, drop_last=False)
    for loader in (
        DataLoader(X, 50, sampler=shard),
        DataLoader(X, batch_sampler=batches),
        DataLoader(X, None, sampler=batches),
        iter(DataLoader(X, 50, sampler=shard)),
    ):
        with pytest.raises(ValueError, match=r"DistributedSampler.*partial_fit.*finalize"):
            PCA(20, 5).fit(loader)
    assert PCA(20, 5).fit(DataLoader(X, 50, sampler=unsharded)).model.n_samples == 600


def test_a_state_dict_keeps_the_feature_names():
    names = (*(f"column {index} " * 9 for index in range(17)), "é", 7, ("a", 1.5))
    frame = pd.DataFrame(DATA, columns=pd.Index(names, dtype=object, tupleize_cols=False))
    source = PCA(20, 5).fit(frame)
    layer = load_state_from(PCA(20), source)
    assert layer.model.feature_names == names
    assert_allclose(layer.model.transform(frame.iloc[:, ::-1]), source.model.transform(frame))
    assert load_state_from(layer, PCA(20, 5).fit(DATA)).model.feature_names is None


def test_a_state_dict_keeps_the_options_for_a_refit(X):
    options = {"center": False, "scale": True, "whiten": True}
    source = PCA(20, 5, **options).fit(X)
    assert torch.equal(load_state_from(PCA(20, 5), source).fit(X[:99])(X), source.fit(X[:99])(X))


def test_assigning_a_state_dict_moves_the_whole_layer(X, make_layer):
    source = make_layer()
    for saved, layer in [
        (source, make_layer(fitted=False).cpu()),
        (make_layer().cpu(), make_layer()),
    ]:
        layer.load_state_dict(saved.state_dict(), assign=True)
        rows = X.to(saved.shift.device)
        assert {buffer.device for buffer in layer.buffers()} == {rows.device}
        assert torch.equal(layer(rows), saved(rows))


def test_a_refit_does_not_write_to_an_assigned_state_dict(X, make_layer):
    layer, state = make_layer(fitted=False), make_layer().state_dict()
    layer.load_state_dict(state, assign=True)
    layer.fit(X * 2) if isinstance(layer, PCA) else [layer.train()(X * 2) for _ in range(50)]
    assert_close(state, make_layer().state_dict(), rtol=0, atol=0)


def test_a_refused_checkpoint_changes_nothing(X, make_layer):
    layer, other = make_layer(), PCA(19, 2).fit(X[:, :19])
    if isinstance(layer, OnlinePCA):
        (other := OnlinePCA(20, 2).to(X.device))(X[:50])
    with pytest.raises(RuntimeError, match="size mismatch"):
        layer.load_state_dict(other.state_dict())
    assert_close(layer.state_dict(), make_layer().state_dict(), rtol=0, atol=0)


def test_a_pickled_layer_names_only_public_classes(X, make_layer):
    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            referenced.add(f"{module}.{name}")
            return super().find_class(module, name)

    layer, referenced = make_layer(), set()
    layer.train()(X[:50])
    clone = RecordingUnpickler(io.BytesIO(pickle.dumps(layer))).load()
    anypca_names = {name for name in referenced if name.startswith("anypca")}
    assert anypca_names - {"anypca.Moments"} == {f"anypca.torch.{type(layer).__name__}"}
    assert torch.equal(clone(X), layer(X))
    assert_close(clone.state_dict(), layer.state_dict(), rtol=0, atol=0)


def test_a_meta_layer_can_be_copied(X, make_layer):
    new = copy.deepcopy(make_layer(fitted=False).to("meta"))
    assert torch.equal(
        load_state_from(new.to_empty(device=X.device), make_layer())(X), make_layer()(X)
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_scripted_layer_round_trips_through_a_file(X, make_layer, dtype):
    layer, file = make_layer().to(dtype), io.BytesIO()
    torch.jit.save(torch.jit.script(nn.Sequential(layer)), file)
    network = torch.jit.load(io.BytesIO(file.getvalue()))
    assert_close(network(X.view(3, 200, 20)), layer(X.view(3, 200, 20)))
    assert_close(network(X.double()), layer(X.double()))
    assert_close(torch.jit.script(layer).inverse(layer(X)), layer.inverse(layer(X)))
    with pytest.raises(torch.jit.Error, match="needs 20"):
        network(X[:, :1])


def fit_layer(rows, layer_class, **options):
    if layer_class is PCA:
        return PCA(6, 3, **options).fit(rows).eval()
    (layer := OnlinePCA(6, 3, **options).to(rows.device))(rows)
    return layer.eval()


def run_in_float16(layer, rows, method):
    if method == "autocast":
        with torch.autocast(rows.device.type, torch.float16), forbid_host_reads(rows.device):
            return layer(rows)
    if method == "exported":
        return torch.export.export(layer.half(), (rows,)).module()(rows)
    if method == "scripted":
        return torch.jit.script(layer.half())(rows)
    if method == "loaded":
        layer = load_state_from(type(layer)(6, 3).eval().to(rows.device), layer)
    layer.half()
    with forbid_host_reads(rows.device):
        return layer(rows)


FLOAT16_METHODS = ["half", "loaded", "autocast", "exported", "scripted"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("layer_class", [PCA, OnlinePCA])
@pytest.mark.parametrize("method", FLOAT16_METHODS)
@pytest.mark.parametrize(
    ("units", "options"),
    [
        (1, {}),
        (1e6, {"whiten": True}),
        (1e-7, {"whiten": True}),
        ([1e6, 1e-7] * 3, {"scale": True}),
    ],
)
def test_float16_scores_are_accurate_at_any_scale(backend, layer_class, method, units, options):
    rows = backend(make_noise(200, 6) * units, "float32")
    layer = fit_layer(rows, layer_class, **options)
    expected, scores = layer(rows), run_in_float16(layer, rows, method)
    assert scores.dtype == torch.float16
    assert (scores - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("layer_class", [PCA, OnlinePCA])
@pytest.mark.parametrize("method", FLOAT16_METHODS)
def test_scores_beyond_float16_are_refused(backend, layer_class, method):
    rows = backend(make_noise(200, 6) * 30_000)
    layer = fit_layer(rows, layer_class)
    with pytest.raises(torch.jit.Error if method == "scripted" else ValueError, match="65,504"):
        run_in_float16(layer, rows, method)
    assert layer.bfloat16()(rows).isfinite().all()


def test_on_a_cpu_each_float16_score_is_checked():
    rows = torch.from_numpy(make_noise(200, 6))
    layer = PCA(6, 3).fit(rows).half()
    with pytest.raises(ValueError, match="65,504"):
        layer(rows * 1e5)
    assert layer(rows * torch.nan).isnan().all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_pass_keeps_its_basis_across_a_refit(X, reentrant):
    layer, rows = PCA(20, 5).fit(X), X.clone().requires_grad_()
    loss, expected = checkpoint(layer, rows, use_reentrant=reentrant).sum(), layer.encoder.sum(0)
    layer.fit(X.flip(1))
    loss.backward()
    assert_close(rows.grad[0], expected.float())


@pytest.mark.backends("torch-cuda")
def test_fitting_raises_during_cuda_graph_capture(X, monkeypatch):
    fixed, online = PCA(20, 5).partial_fit(X).finalize(), OnlinePCA(20, 5).to(X.device)
    expected = online(X)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    for call in (fixed.fit, fixed.partial_fit, lambda _: fixed.finalize(), online):
        with pytest.raises(RuntimeError, match="CUDA graph"):
            call(X)
    assert_close(online.eval()(X), expected)
    assert fixed(X).shape == (600, 5)
