"""Conversion of documents to the inputs of the E-step: bags of words, and edges."""

from typing import Protocol

import numpy as np

from topicmill.kernels.em.e_step import Bags
from topicmill.kernels.em.edges import Edges
from topicmill.kernels.jit import as_pointer, kernel


class Documents(Protocol):
    """The fields of a batch of documents that the conversion reads."""

    @property
    def starts(self) -> np.ndarray: ...
    @property
    def words(self) -> np.ndarray: ...
    @property
    def weights(self) -> np.ndarray | None: ...
    @property
    def marks(self) -> np.ndarray | None: ...


def _get_weights(documents: Documents) -> np.ndarray:
    return np.zeros(0, np.float32) if documents.weights is None else documents.weights


def make_bags(documents: Documents, docs: np.ndarray, n_words: int) -> Bags:
    """Return the distinct words of documents `docs`, with summed token weights (by default 1)."""
    starts = documents.starts
    capacity = int((starts[docs + 1] - starts[docs]).sum())
    rows, sums = np.empty(capacity, np.uint32), np.empty(capacity, np.float32)
    bags = Bags(np.zeros(len(docs) + 1, np.int64), rows, sums, 0)
    _fill_bags(starts, documents.words, _get_weights(documents), docs, np.full(n_words, -1), bags)
    return bags._replace(
        rows=rows[: bags.starts[-1]].copy(), weights=sums[: bags.starts[-1]].copy()
    )


def make_edges(documents: Documents, docs: np.ndarray, n_text_words: int) -> Edges:
    """Group the tokens of each transaction into an edge. Any other token is a separate edge."""
    starts, words = documents.starts, documents.words
    lengths, marks = starts[docs + 1] - starts[docs], documents.marks
    marks = np.zeros(len(words), np.uint32) if marks is None else marks
    capacity = int(lengths.sum())
    edges = Edges(
        *(np.zeros(size, np.int64) for size in (len(docs) + 1, len(docs), capacity + 2)),
        *(np.zeros(capacity, dtype) for dtype in (np.uint32, np.float32)),
    )
    scratch = np.full(int(marks.max(initial=0)) + 1, -1), np.empty(lengths.max(initial=0), np.int64)
    _fill_edges(starts, words, _get_weights(documents), marks, docs, n_text_words, scratch, edges)
    count = edges.starts[-1]
    return edges._replace(
        token_starts=edges.token_starts[: count + 1].copy(), weights=edges.weights[:count].copy()
    )


@kernel
def _fill_edges(
    starts: np.ndarray,
    words: np.ndarray,
    weights: np.ndarray,
    marks: np.ndarray,
    docs: np.ndarray,
    n_text_words: int,
    scratch: tuple[np.ndarray, np.ndarray],
    result: Edges,
) -> None:
    """Write the edges of documents `docs` to `result`, whose arrays are zeros on entry.

    starts: int64 (n_documents + 1,), token offsets.
    words: uint32 (n_tokens,). Ids below `n_text_words` belong to the text modality.
    weights: float32 (n_tokens,), or empty for weights of 1.
    marks: uint32 (n_tokens,), each token's transaction id, or 0 for none.
    docs: int64 (n_selected,).
    scratch: int64 (max(marks) + 1,), filled with -1, and int64 (max_length,). Both are mutated.
    """
    out, (mark_edges, token_edges), n = as_pointer(result), scratch, 0
    for k in range(len(docs)):
        start, end = starts[docs[k]], starts[docs[k] + 1]
        for i in range(start, end):  # token_starts[x + 2] counts the tokens of edge x
            if marks[i] == 0 or mark_edges[marks[i]] < out.starts[k]:
                out.text_edge_counts[k] += words[i] < n_text_words
                mark_edges[marks[i]], n = n, n + 1
            token_edges[i - start] = mark_edges[marks[i]]
            out.token_starts[token_edges[i - start] + 2] += 1
        for x in range(out.starts[k], n):
            out.token_starts[x + 2] += out.token_starts[x + 1]
        total = out.token_starts[n + 1]
        for i in range(start, end):  # token_starts[x + 1] advances to the end of edge x
            x = token_edges[i - start]
            out.rows[out.token_starts[x + 1]] = words[i]
            out.weights[x] += weights[i] if len(weights) else np.float32(1)
            out.token_starts[x + 1] += 1
        for x in range(out.starts[k], n):
            out.weights[x] /= out.token_starts[x + 1] - out.token_starts[x]
        out.starts[k + 1], out.token_starts[n + 1] = n, total


@kernel
def _fill_bags(
    starts: np.ndarray,
    words: np.ndarray,
    weights: np.ndarray,
    docs: np.ndarray,
    word_entries: np.ndarray,
    result: Bags,
) -> None:
    """Write the bags of documents `docs` to `result`, which has capacity for all their tokens.

    starts: int64 (n_documents + 1,), token offsets.
    words: uint32 (n_tokens,).
    weights: float32 (n_tokens,), or empty for weights of 1.
    docs: int64 (n_selected,).
    word_entries: int64 (n_words,), filled with -1. Mutated: each word's most recent entry.
    """
    bags, entries, n = as_pointer(result), as_pointer(word_entries), 0
    for k in range(len(docs)):
        for i in range(starts[docs[k]], starts[docs[k] + 1]):
            # Branchless: entry n is always written, but n advances only for a new word.
            word, is_new = words[i], entries[words[i]] < bags.starts[k]
            bags.rows[n], bags.weights[n] = word, 0
            entries[word] = n if is_new else entries[word]
            bags.weights[entries[word]] += weights[i] if len(weights) else np.float32(1)
            n += is_new
        bags.starts[k + 1] = n
