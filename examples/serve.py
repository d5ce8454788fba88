"""Export a model for programs without anypca: as an ONNX file, and as a matrix and a bias.

Needs torch, onnxscript and onnxruntime.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from sklearn.datasets import load_digits

import anypca
from anypca.torch import PCA

X = load_digits().data.astype(np.float32)
scores, model = anypca.reduce(X, 16, whiten=True)

with tempfile.TemporaryDirectory() as directory:
    path, layer = Path(directory, "pca.onnx"), PCA.from_model(model).eval()
    dynamic_shapes = ({0: torch.export.Dim("rows")},)
    torch.onnx.export(
        layer,
        (torch.from_numpy(X[:2]),),
        path,
        input_names=["x"],
        dynamic_shapes=dynamic_shapes,
        dynamo=True,
        verbose=False,
    )
    (onnx_scores,) = onnxruntime.InferenceSession(path).run(None, {"x": X})
print(f"ONNX Runtime differs from anypca by {np.abs(onnx_scores - scores).max():.0e}")

# A vector index applies this to each vector before it stores it, and to each query.
weight, bias = model.affine()
print(f"x @ weight.T + bias differs by {np.abs(X @ weight.T + bias - scores).max():.0e}")
