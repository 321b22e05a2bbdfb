"""TF-IDF weights, and score accumulation for an inverted index."""

import math

import numpy as np

from topicmill.kernels.jit import as_pointer, kernel


@kernel
def compute_unit_weights(
    starts: np.ndarray,
    words: np.ndarray,
    counts: np.ndarray,
    tf_table: np.ndarray,
    idf_table: np.ndarray,
    result: np.ndarray,
) -> None:
    """Compute `tf_table[counts] * idf_table[words]`, with each document L2-normalized.

    starts: int64 (n_documents + 1,), entry offsets.
    words: integer (n_entries,).
    counts: uint16 (n_entries,), the bit patterns of float16 counts.
    tf_table: float32, indexed by those bit patterns.
    idf_table: float32 (n_words,).
    result: float32 (n_entries,). Overwritten.
    """
    word_ids, count_bits, tf = as_pointer(words), as_pointer(counts), as_pointer(tf_table)
    idf, out = as_pointer(idf_table), as_pointer(result)
    for d in range(len(starts) - 1):
        squared_norm = np.float32(1e-30)
        for i in range(starts[d], starts[d + 1]):
            out[i] = weight = tf[count_bits[i]] * idf[word_ids[i]]
            squared_norm += weight * weight
        scale = np.float32(1 / math.sqrt(squared_norm))
        for i in range(starts[d], starts[d + 1]):
            out[i] *= scale


@kernel
def add_scores(docs: np.ndarray, values: np.ndarray, factor: float, scores: np.ndarray) -> None:
    """Compute `scores[docs] += factor * values`, faster than NumPy's fancy indexing.

    docs: integer (n_postings,).
    values: floating-point (n_postings,).
    scores: float32 (n_documents,). Mutated.
    """
    target, scale = as_pointer(scores), np.float32(factor)
    for i in range(len(docs)):
        target[docs[i]] += scale * values[i]
