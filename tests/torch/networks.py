"""Small networks around each layer, for the tests of libraries that copy and restore buffers."""

import io

import torch
from torch import nn

from anypca.torch import PCA, OnlinePCA
from benchmarks.datasets import make_power_law

BATCHES = torch.from_numpy(make_power_law(20 * 32, 16) + 100).float().view(20, 32, 16)
X = BATCHES[0]
LAYERS = {
    "PCA": lambda **options: PCA(16, 4, **options),
    "OnlinePCA": lambda **options: OnlinePCA(16, 4, refresh_every=5, momentum=0.1, **options),
}


def build_network(layer_type, **options):
    layer = LAYERS[layer_type](**options)
    head = nn.Linear(layer.out_features, 2, bias=False)
    with torch.no_grad():
        head.weight.copy_(torch.linspace(-1, 1, head.weight.numel()).view(2, -1))
    return nn.Sequential(layer, head)


def train_layer(layer, batches=BATCHES[:8]):
    """An `OnlinePCA` ends between refreshes, with rows that it has not multiplied yet."""
    if isinstance(layer, PCA):
        return layer.fit(batches)
    for batch in batches:
        layer.train()(batch)
    return layer


def build_trained_network(layer_type, **options):
    network = build_network(layer_type, **options)
    train_layer(network[0])
    return network


def save_and_load(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def load_state_from(layer, source):
    layer.load_state_dict(save_and_load(source.state_dict()))
    return layer


def assert_equal_layers(actual, expected, x=X):
    """Check that the outputs are identical, now and after more training."""
    for _ in range(2):
        scores = actual.eval()(x)
        assert torch.equal(scores, expected.eval()(x))
        assert torch.equal(actual.inverse(scores), expected.inverse(scores))
        for layer in (actual, expected):
            train_layer(layer, BATCHES[8:])
