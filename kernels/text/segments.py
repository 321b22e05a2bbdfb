"""Topic segmentation of sequences of sentences."""

import numpy as np
from numpy import float32

from topicmill.kernels.jit import as_pointer, kernel, offset_pointer
from topicmill.kernels.vectors import add_scaled_row, clear_row, dot

MAX_SEGMENT_SENTENCES = 200


@kernel
def find_segment_boundaries(
    starts: np.ndarray,
    vectors: np.ndarray,
    sizes: np.ndarray,
    penalty: float,
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray],
    is_boundary: np.ndarray,
) -> None:
    """Find each document's optimal segmentation by dynamic programming.

    It minimizes the squared distances of the sentence vectors from their segment's mean, weighted
    by `sizes`, plus `penalty` per segment.

    starts: int64 (n_documents + 1,), sentence offsets.
    vectors: float32 (n_sentences, width).
    sizes: float32 (n_sentences,).
    scratch: float32 (width,), float64 (n_sentences + 1,) and int64 (n_sentences + 1,). Mutated.
    is_boundary: bool (n_sentences,), false on entry. Set for each segment's first sentence.
    """
    (sums, scores, previous), width = scratch, vectors.shape[1]
    for d in range(len(starts) - 1):
        scores[starts[d]] = 0
        for end in range(starts[d] + 1, starts[d + 1] + 1):
            scores[end], size = -np.inf, float32(0)
            clear_row(as_pointer(sums), width)
            for start in range(end - 1, max(starts[d], end - MAX_SEGMENT_SENTENCES) - 1, -1):
                vector = offset_pointer(as_pointer(vectors), start * width)
                add_scaled_row(as_pointer(sums), sizes[start], vector, width)
                size += sizes[start]
                squared_norm = dot(as_pointer(sums), as_pointer(sums), width)
                score = scores[start] + squared_norm / size - penalty
                if score > scores[end]:
                    scores[end], previous[end] = score, start
        end = starts[d + 1]
        while end > starts[d]:
            end = previous[end]
            is_boundary[end] = True
