"""The assignment step of k-means, for product quantization."""

import numpy as np
from numpy import float32, uint32

from topicmill.kernels.jit import as_pointer, as_uint32_pointer, kernel
from topicmill.kernels.simd import LANES, add, load, multiply, splat, store, subtract

CENTROID_COUNT = 256


@kernel
def find_nearest_centroids(
    points: np.ndarray, centroids: np.ndarray, scratch: np.ndarray, codes: np.ndarray
) -> None:
    """Write the index of each point's nearest centroid, by Euclidean distance, to `codes`.

    points: float32 (n_points, dim).
    centroids: float32 (dim, CENTROID_COUNT).
    scratch: float32 (CENTROID_COUNT,). Overwritten.
    codes: uint8 (n_points,). Overwritten.
    """
    distances, coordinates = as_pointer(scratch), as_pointer(centroids)
    for i in range(len(points)):
        for j in range(points.shape[1]):
            x = splat(points[i, j])
            for k in range(0, CENTROID_COUNT, LANES):
                difference = subtract(load(coordinates, j * CENTROID_COUNT + k), x)
                partial = load(distances, k) if j else splat(float32(0))
                store(distances, k, add(partial, multiply(difference, difference)))
        # A vectorizable argmin: non-negative floats sort by their bits; the low 8 hold the index.
        min_key = uint32(2**32 - 1)
        for k in range(CENTROID_COUNT):
            key = uint32(as_uint32_pointer(distances)[k] & uint32(2**32 - 256) | uint32(k))
            min_key = min(min_key, key)
        codes[i] = min_key & 255
