"""Color each patch of a photograph by its DINOv2 token: python -m examples.patch_tokens out.png

Needs torch and transformers, and downloads dinov2-small. Each image has a PCA of its own.
"""

import sys

import numpy as np
import torch
from matplotlib import pyplot
from sklearn.datasets import load_sample_images
from transformers import AutoModel

import anypca

PATCH_ROWS, PATCH_COLUMNS = 30, 45
# The network was trained on pixels standardized with ImageNet's statistics.
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])

network = AutoModel.from_pretrained("facebook/dinov2-small")
patch_size = network.config.patch_size
height, width = PATCH_ROWS * patch_size, PATCH_COLUMNS * patch_size
photos = np.stack(load_sample_images().images)[:, :height, :width]
pixels = (torch.from_numpy(photos) / 255 - MEAN) / STD
with torch.inference_mode():
    tokens = network(pixels.permute(0, 3, 1, 2)).last_hidden_state[:, 1:]  # without the class token

scores, models = anypca.reduce_each(tokens, 3, whiten=True)
colors = torch.sigmoid(1.5 * scores).reshape(-1, PATCH_ROWS, PATCH_COLUMNS, 3)

figure, axes = pyplot.subplots(len(photos), 2, figsize=(9, 6), layout="constrained")
for (left, right), photo, color, model in zip(axes, photos, colors, models, strict=True):
    left.imshow(photo)
    right.imshow(color)
    left.set_axis_off()
    right.set_axis_off()
    print(model)
figure.savefig(sys.argv[1], dpi=80)
