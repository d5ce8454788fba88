"""Train a classifier with and without PCA: python -m examples.train_classifier

The features are the 972 values of an 18 x 18 color patch from scikit-learn's two photographs.
The task is to tell which third of which photograph it came from.
"""

import time

import torch
from sklearn.datasets import load_sample_images
from torch import nn

from anypca.torch import PCA

PATCH_SIZE = 18
STRIPE_WIDTH = 40
EPOCH_COUNT = 8
BATCH_SIZE = 256
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def sample_patches(count, is_test):
    """Every fourth vertical stripe is held out, so no test pixel is seen in training."""
    images = torch.stack([torch.tensor(image) for image in load_sample_images().images]) / 255
    windows = images.unfold(1, PATCH_SIZE, 1).unfold(2, PATCH_SIZE, 1)
    left_edges = torch.arange(windows.shape[2])
    is_within_stripe = left_edges % STRIPE_WIDTH <= STRIPE_WIDTH - PATCH_SIZE
    is_in_test_stripe = left_edges // STRIPE_WIDTH % 4 == 1
    left_edges = left_edges[is_within_stripe & (is_in_test_stripe == is_test)]
    image, top, left = (torch.randint(n, (count,)) for n in (2, windows.shape[1], len(left_edges)))
    labels = 3 * image + 3 * top // windows.shape[1]
    return windows[image, top, left_edges[left]].flatten(1).to(DEVICE), labels.to(DEVICE)


def train_and_evaluate(name, input_layer, feature_count, training, test):
    network = nn.Sequential(
        input_layer, nn.Linear(feature_count, 512), nn.ReLU(), nn.Linear(512, 6)
    ).to(DEVICE)
    optimizer = torch.optim.Adam(network.parameters())
    X, y = training
    start_time = time.perf_counter()
    for _ in range(EPOCH_COUNT):
        for rows in torch.randperm(len(X), device=DEVICE).split(BATCH_SIZE):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(network(X[rows]), y[rows])
            loss.backward()
            optimizer.step()
    loss.item()  # synchronizes a GPU
    seconds = (time.perf_counter() - start_time) / EPOCH_COUNT
    with torch.no_grad():
        accuracy = (network(test[0]).argmax(1) == test[1]).float().mean()
    print(
        f"{name:<12} {feature_count:>4} features: accuracy {accuracy:.1%}, "
        f"{seconds:.2f} s per epoch"
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    training = sample_patches(12_000, is_test=False)
    test = sample_patches(4000, is_test=True)
    train_and_evaluate("without PCA", nn.Identity(), training[0].shape[1], training, test)
    pca = PCA(training[0].shape[1], variance=0.98).fit(training[0])  # never on the test split
    train_and_evaluate("with PCA", pca, pca.out_features, training, test)
