"""Counting and sorting of tokens.

Document d is `words[starts[d] : starts[d + 1]]`. `strides` selects every strides[d]-th token of it.
"""

import numpy as np
from numpy import int64

from topicmill.kernels.draws import draw_bits, draw_uniform64
from topicmill.kernels.jit import as_pointer, kernel, prevent_unrolling


@kernel
def count_word_frequencies(starts: np.ndarray, words: np.ndarray, counts: np.ndarray) -> None:
    """Count each word's tokens in `counts[:, 0]`, and its documents in `counts[:, 1]`.

    starts: int64 (n_documents + 1,).
    words: uint32 (n_tokens,).
    counts: int64 (n_words, 3), zeros on entry. Mutated; column 2 is scratch.
    """
    for d in range(len(starts) - 1):
        for i in range(starts[d], starts[d + 1]):
            w = words[i]
            counts[w, 0] += 1
            counts[w, 1] += counts[w, 2] != d + 1
            counts[w, 2] = d + 1


@kernel
def add_row_counts(rows: np.ndarray, counts: np.ndarray, sums: np.ndarray) -> None:
    """Compute `sums[rows] += counts`, faster than NumPy's fancy indexing.

    rows: int64 (n_rows,).
    counts: int64 (n_rows, 2).
    sums: int64 (n_words, 2). Mutated.
    """
    for i in range(len(rows)):
        sums[rows[i], 0] += counts[i, 0]
        sums[rows[i], 1] += counts[i, 1]


@kernel
def count_words(
    starts: np.ndarray, words: np.ndarray, strides: np.ndarray, counts: np.ndarray
) -> None:
    """Count the tokens that `strides` selects, by word.

    starts: int64 (n_documents + 1,).
    words: uint32 (n_tokens,).
    strides: int64 (n_documents,).
    counts: int64 (n_words,). Incremented.
    """
    tokens = as_pointer(words)
    for d in range(len(strides)):
        for i in range(starts[d], starts[d + 1], strides[d]):
            counts[tokens[i]] += 1


@kernel
def sort_by_word(
    starts: np.ndarray,
    words: np.ndarray,
    strides: np.ndarray,
    cursors: np.ndarray,
    docs: np.ndarray,
    positions: np.ndarray,
) -> None:
    """Sort the tokens that `strides` selects by word (the scatter step of a counting sort).

    starts: int64 (n_documents + 1,).
    words: uint32 (n_tokens,).
    strides: int64 (n_documents,).
    cursors: int64 (n_words,), each word's first output index. Advanced to its end.
    docs: integer (>= n_selected,). Overwritten with each sorted token's document.
    positions: integer (n_selected,). Overwritten with each sorted token's index in `words`.
    """
    tokens, out_docs, out_positions = as_pointer(words), as_pointer(docs), as_pointer(positions)
    for d in range(len(strides)):
        for i in range(starts[d], starts[d + 1], strides[d]):
            j = cursors[tokens[i]]
            out_docs[j], out_positions[j], cursors[tokens[i]] = d, i, j + 1


@kernel
def permute_topics(
    by_document: np.ndarray, positions: np.ndarray, topics: np.ndarray, inverse: bool
) -> None:
    """Set `topics[:] = by_document[positions]`, or the reverse if `inverse`, faster than NumPy.

    by_document: uint16 or uint32 (n_tokens,). Mutated if `inverse` is true.
    positions: uint32 or int64 (n_selected,).
    topics: (n_selected,), with the dtype of `by_document`. Overwritten if `inverse` is false.
    """
    doc_order, indices = as_pointer(by_document), as_pointer(positions)
    word_order = as_pointer(topics)
    for i in range(len(positions)):
        if inverse:
            doc_order[indices[i]] = word_order[i]
        else:
            word_order[i] = doc_order[indices[i]]


@kernel
def assign_random_topics(
    starts: np.ndarray,
    words: np.ndarray,
    strides: np.ndarray,
    candidate_counts: np.ndarray,
    n_topics: int,
    seeds: np.ndarray,
    topics: np.ndarray,
) -> None:
    """Assign each token that `strides` selects a random topic from its word's candidate set.

    starts: int64 (n_documents + 1,).
    words: uint32 (n_tokens,).
    strides: int64 (n_documents,).
    candidate_counts: float64 (n_words,), the size of each word's set.
    seeds: uint64 (2,). seeds[0] determines the sets, and is equal in all workers; seeds[1]
        determines each token's choice.
    topics: uint16 or uint32 (n_tokens,). Overwritten for the selected tokens.
    """
    for d in range(len(strides)):
        for i in range(starts[d], starts[d + 1], strides[d]):
            choice = int64(draw_uniform64(draw_bits(seeds[1], i)) * candidate_counts[words[i]])
            bits = draw_bits(draw_bits(seeds[0], words[i]), choice)
            topics[i] = int64(draw_uniform64(bits) * n_topics)


@kernel
def expand_words(
    starts: np.ndarray,
    words: np.ndarray,
    part_starts: np.ndarray,
    parts: np.ndarray,
    out_starts: np.ndarray,
    out: np.ndarray,
) -> None:
    """Replace each word w with `parts[part_starts[w] : part_starts[w + 1]]`, usually 0 or 1 words.

    starts: int64 (n_documents + 1,).
    words: uint32 (n_tokens,).
    part_starts: int64 (n_words + 1,).
    parts: uint32 (part_starts[-1] + 1,); the last element is padding.
    out_starts: int64 (n_documents + 1,), with out_starts[0] = 0. Overwritten with token offsets.
    out: uint32 (n_output_tokens + 1,). Overwritten; the last element is padding.
    """
    tokens, begins, source = as_pointer(words), as_pointer(part_starts), as_pointer(parts)
    target, size = as_pointer(out), 0
    for d in range(len(starts) - 1):
        for i in range(starts[d], starts[d + 1]):
            start, count = begins[tokens[i]], begins[tokens[i] + 1] - begins[tokens[i]]
            target[size] = source[start]
            for k in range(1, count):
                prevent_unrolling()
                target[size + k] = source[start + k]
            size += count
        out_starts[d + 1] = size
