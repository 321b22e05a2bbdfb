"""Pairwise topic similarity, and a two-dimensional embedding of the topics."""

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

_BATCH_CELLS = 1 << 23
MAX_MDS_TOPICS = 30  # classical scaling preserves the distances of up to this many topics


def compute_topic_overlaps(phi: sparse.csr_array) -> np.ndarray:
    """Return Σ_w √(φ_ws φ_wt) for all topic pairs: 1 if identical, 0 if no word is common."""
    sums, step = np.zeros((phi.shape[1],) * 2, np.float32), _BATCH_CELLS // phi.shape[1] + 1
    for start_row in range(0, phi.shape[0], step):
        roots = phi[start_row : start_row + step].astype(np.float32).sqrt()
        is_sparse = roots.nnz < 0.02 * np.prod(roots.shape)
        sums += (roots.T @ roots).toarray() if is_sparse else (dense := roots.toarray()).T @ dense
    return np.minimum(sums, 1)


def compute_topic_coordinates(overlaps: np.ndarray) -> np.ndarray:
    """Return coordinates (topics, 2) in [0, 1], by classical scaling and, if many, then t-SNE."""
    squares, count = 1 - overlaps.astype(np.float64), len(overlaps)
    np.fill_diagonal(squares, 0)
    centred = squares - squares.mean(axis=0) - squares.mean(axis=1, keepdims=True) + squares.mean()
    values, vectors = np.linalg.eigh(-centred)
    points = np.zeros((count, 2))
    points[:, :count] = (vectors * np.sqrt(np.abs(values)))[:, ::-1][:, :2]
    if count > MAX_MDS_TOPICS:
        from sklearn.manifold import TSNE  # slow to import

        initial = points / (points.std() or 1) * 1e-4
        options = {"perplexity": min(count / 6, 20), "max_iter": 500, "random_state": 0}
        # OpenMP threads busy-wait at every iteration's barriers when they share a CPU.
        with threadpool_limits(1):
            tsne = TSNE(metric="precomputed", init=initial, **options)
            points = tsne.fit_transform(np.sqrt(squares))
    spans, ranks = np.ptp(points, axis=0), points.argsort(axis=0).argsort(axis=0)
    shifted = points - points.min(axis=0)
    scaled = np.divide(shifted, spans, np.full_like(points, 0.5), where=spans > 1e-9)
    # Averaging with the ranks prevents a few outliers from compressing the other topics.
    return (scaled + (ranks + 0.5) / count) / 2
