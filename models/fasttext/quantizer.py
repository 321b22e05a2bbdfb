"""Product quantization: each row's subvectors are stored as indices of 256 centroids."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from topicmill.common.threads import get_usable_cpus
from topicmill.kernels.fasttext.centroids import CENTROID_COUNT, find_nearest_centroids

KMEANS_ITERATIONS, MAX_SAMPLE_SIZE = 25, 256 * CENTROID_COUNT  # as in fastText


class QuantizedMatrix(NamedTuple):
    codes: np.ndarray  # uint8, of shape (rows, subspaces)
    centroids: list[np.ndarray]  # for each subspace, of shape (256, subspace width)

    def decode(self) -> np.ndarray:
        ends = np.cumsum([subspace.shape[1] for subspace in self.centroids])
        matrix = np.empty((len(self.codes), ends[-1]), np.float32)
        for start in range(0, len(matrix), step := 1 << 12):  # chunks fit in the CPU cache
            rows, codes = matrix[start : start + step], self.codes[start : start + step]
            for subspace, column, end in zip(self.centroids, codes.T, ends, strict=True):
                rows[:, end - subspace.shape[1] : end] = subspace.take(column, axis=0)
        return matrix


def _encode_points(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    codes = np.empty(len(points), np.uint8)
    find_nearest_centroids(points, centroids.T.copy(), np.empty(CENTROID_COUNT, np.float32), codes)
    return codes


def _run_kmeans(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the code of each row of `columns`, and the centroids."""
    points, rng = np.array(columns, order="C"), np.random.default_rng(0)
    sample = points[rng.choice(len(points), min(len(points), MAX_SAMPLE_SIZE), replace=False)]
    centroids = np.resize(sample, (CENTROID_COUNT, points.shape[1]))
    for _ in range(KMEANS_ITERATIONS if len(points) > CENTROID_COUNT else 0):
        codes = _encode_points(sample, centroids)
        sizes = np.bincount(codes, minlength=CENTROID_COUNT)
        sums = np.stack([np.bincount(codes, column, CENTROID_COUNT) for column in sample.T], axis=1)
        centroids[:] = sums / np.maximum(sizes, 1)[:, np.newaxis]
        if len(empty := np.flatnonzero(sizes == 0)):  # reseed them at the worst-fitted points
            errors = np.square(sample - centroids[codes]).sum(axis=1)
            centroids[empty] = sample[np.argpartition(-errors, len(empty))[: len(empty)]]
    return _encode_points(points, centroids), centroids


def quantize_matrix(matrix: np.ndarray, width: int) -> QuantizedMatrix:
    """Quantize `matrix` in subspaces of `width` columns; the last may be narrower."""
    subspaces = [matrix[:, start : start + width] for start in range(0, matrix.shape[1], width)]
    with ThreadPoolExecutor(len(get_usable_cpus())) as pool:
        codes, centroids = zip(*pool.map(_run_kmeans, subspaces), strict=True)
    return QuantizedMatrix(np.stack(codes, axis=1), list(centroids))
