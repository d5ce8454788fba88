"""Estimate a point cloud's normals: each is the last principal component of a neighborhood."""

import numpy as np
from scipy.spatial import KDTree

import anypca

POINT_COUNT = 50_000
MAX_NEIGHBORS = 24
RADIUS = 0.25

# A noisy torus, at map coordinates that are millions of times its size.
rng = np.random.default_rng(0)
theta, phi = rng.uniform(0, 2 * np.pi, (2, POINT_COUNT))
ring = np.stack([np.cos(theta), np.sin(theta), np.zeros(POINT_COUNT)], axis=1)
true_normals = np.cos(phi)[:, None] * ring + np.sin(phi)[:, None] * [0, 0, 1]
points = 5 * ring + 2 * true_normals + rng.normal(0, 0.005, (POINT_COUNT, 3)) + [5e5, 4e6, 100]

# A search within a radius gives ragged groups. The tree pads them with an index past the end.
distances, indices = KDTree(points).query(points, MAX_NEIGHBORS, distance_upper_bound=RADIUS)
groups = points.take(indices, axis=0, mode="clip")
models = anypca.fit_each(groups, 3, weights=np.isfinite(distances))
normals = models.components[:, 2]

cosines = np.abs(np.vecdot(normals, true_normals)).clip(max=1)
print(models)
print(f"median error of the normals: {np.degrees(np.median(np.arccos(cosines))):.2f} degrees")
