"""Small operations on the rows of matrices."""

import numpy as np

from topicmill.kernels.vectors import sum_rows


def normalize_sums(counts: np.ndarray, axis: int) -> np.ndarray:
    sums = counts.sum(axis=axis, keepdims=True)
    return np.divide(counts, sums, out=np.zeros_like(counts), where=sums > 0)


def compute_reciprocals(totals: np.ndarray) -> np.ndarray:
    return np.divide(1, totals, out=np.zeros(len(totals)), where=totals > 0).astype(np.float32)


def sum_row_lists(matrix: np.ndarray, starts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the sum of `matrix[rows[starts[i] : starts[i + 1]]]` for each i."""
    sums = np.zeros((len(starts) - 1, matrix.shape[1]), np.float32)
    sum_rows(matrix, starts, rows.view(np.int32), sums)
    return sums


def normalize_lengths(vectors: np.ndarray) -> np.ndarray:
    """Scale the rows to unit length, in place. Zero rows are unchanged."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    vectors /= np.where(norms > 0, norms, 1)[:, np.newaxis]
    return vectors


def find_top_columns(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the columns of each row's `count` largest scores, in decreasing order."""
    if count <= 1:
        return scores.argmax(axis=1, keepdims=True)[:, :count]
    if 4 * count > scores.shape[1]:
        return np.argsort(-scores, kind="stable")[:, :count]
    columns = np.sort(np.argpartition(-scores, count)[:, :count])
    order = find_top_columns(np.take_along_axis(scores, columns, 1), count)
    return np.take_along_axis(columns, order, 1)
