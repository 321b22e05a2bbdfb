"""Word co-occurrence counts within a document or within a window."""

import numpy as np

from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.jit import as_pointer, kernel
from topicmill.kernels.simd import prefetch


@kernel
def count_document_cooccurrences(
    starts: np.ndarray,
    words: np.ndarray,
    pairs: SparseRows,
    doc_counts: np.ndarray,
    stamps: np.ndarray,
) -> None:
    """Count the documents that contain each word, and each of the word pairs in `pairs`.

    starts: int64 (n_documents + 1,), token offsets.
    words: uint32 (n_tokens,).
    pairs: n_words rows; row w lists the words paired with w. Its int64 values are incremented.
    doc_counts: int64 (n_words,). Incremented.
    stamps: int64 (n_words,). Scratch; zeros on entry, mutated.
    """
    for d in range(len(starts) - 1):
        present, counted = 2 * d + 1, 2 * d + 2
        for i in range(starts[d], starts[d + 1]):
            stamps[words[i]] = present
        for i in range(starts[d], starts[d + 1]):
            w = words[i]
            if stamps[w] == present:
                stamps[w] = counted
                doc_counts[w] += 1
                for j in range(pairs.starts[w], pairs.starts[w + 1]):
                    pairs.values[j] += stamps[pairs.columns[j]] >= present


@kernel
def count_window_cooccurrences(
    documents: tuple[np.ndarray, np.ndarray],
    postings: tuple[np.ndarray, np.ndarray, np.ndarray],
    centers: np.ndarray,
    window: int,
    zeros: np.ndarray,
    result: SparseRows,
) -> None:
    """Count in row i of `result` the other words within `window` tokens of word `centers[i]`.

    documents: token offsets, int64 (n_documents + 1,), and words, uint32 (n_tokens,).
    postings: each word's offset, int64 (n_words + 1,), in the two integer (n_tokens,) arrays that
        follow: the tokens' documents and the tokens' indices, both sorted by word.
    centers: integer (n_centers,).
    zeros: (n_words,). Scratch for counts; all zeros on entry and on return.
    result: n_centers rows of float32, from `allocate_sparse_rows`. Overwritten.
    """
    (starts, tokens), (word_starts, docs, positions) = documents, postings
    words, counts, out, n = as_pointer(tokens), as_pointer(zeros), as_pointer(result), 0
    for row in range(len(centers)):
        center = centers[row]
        counts[center] = 1  # non-zero, so that the center word is never emitted
        for k in range(word_starts[center], word_starts[center + 1]):
            prefetch(words, positions[min(k + 8, len(positions) - 1)])
            d, pos = docs[k], np.int64(positions[k])
            for i in range(max(pos - window, starts[d]), min(pos + window + 1, starts[d + 1])):
                out.columns[n] = words[i]
                n += counts[words[i]] == 0
                counts[words[i]] += 1
        for j in range(out.starts[row], n):
            out.values[j], counts[out.columns[j]] = counts[out.columns[j]], 0
        counts[center], out.starts[row + 1] = 0, n
