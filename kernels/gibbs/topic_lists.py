"""n_dt as a list of (topic, count) pairs for each document."""

from typing import Any, NamedTuple

import numpy as np
from numpy import int64

from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.jit import as_pointer, inline, kernel, offset_pointer
from topicmill.kernels.ragged import compute_offsets
from topicmill.kernels.simd import LANES, allocate_aligned_zeros, find_key

PAIRS_PER_CHUNK = 2 * LANES  # lists are read this many pairs at a time


class TopicLists(NamedTuple):
    """Document d has `sizes[d]` pairs at `cells[starts[d]:]`. Unused pairs have count 0."""

    n_topics: int
    starts: np.ndarray  # int64 (n_documents + 1,)
    sizes: np.ndarray  # uint32 (n_documents,)
    cells: np.ndarray  # uint16 or uint32 (starts[-1],): interleaved topics and counts


def estimate_list_length(lengths: np.ndarray, doc_counts: np.ndarray, n_topics: int) -> float:
    """Estimate the token-weighted mean list length from a histogram of document lengths."""
    token_counts = lengths * doc_counts.astype(np.float64)
    return (np.minimum(lengths, n_topics) * token_counts).sum() / max(token_counts.sum(), 1) / 3


def compute_list_cell_counts(doc_lengths: np.ndarray, n_topics: int) -> np.ndarray:
    """Return each list's capacity in cells: whole chunks, with at least one unused pair."""
    chunk_counts = (np.minimum(doc_lengths, n_topics) + PAIRS_PER_CHUNK) // PAIRS_PER_CHUNK
    return 2 * (chunk_counts * PAIRS_PER_CHUNK)


def allocate_topic_lists(doc_lengths: np.ndarray, n_topics: int, dtype: type) -> TopicLists:
    starts = compute_offsets(compute_list_cell_counts(doc_lengths, n_topics))
    sizes, cells = np.zeros(len(doc_lengths), np.uint32), allocate_aligned_zeros(starts[-1], dtype)
    return TopicLists(n_topics, starts, sizes, cells)


@inline
def find_topic(pairs: Any, topic: Any) -> Any:
    """Return the slot of `topic`, which must be in the list."""
    slot, index = 0, find_key(pairs, 0, topic)
    while index >= PAIRS_PER_CHUNK:
        slot += PAIRS_PER_CHUNK
        index = find_key(pairs, slot, topic)
    return slot + index


@inline
def find_or_append_topic(pairs: Any, size: Any, topic: Any) -> Any:
    """Return the slot of `topic`. If it is absent, it is written to slot `size`."""
    pairs[2 * size] = topic
    return find_topic(pairs, topic)


@kernel
def count_into_lists(
    topic_lists: TopicLists, starts: np.ndarray, topics: np.ndarray, count: int
) -> None:
    """Add `count` to n_dt for each topic t in `topics[starts[d] : starts[d + 1]]`.

    Mutates `topic_lists.sizes` and `topic_lists.cells`.

    starts: int64 (n_documents + 1,).
    topics: uint16 or uint32 (starts[-1],). The value `n_topics` means unassigned and is skipped.
    """
    lists = as_pointer(topic_lists)
    for d in range(len(starts) - 1):
        pairs, size = offset_pointer(lists.cells, lists.starts[d]), int64(lists.sizes[d])
        for i in range(starts[d], starts[d + 1]):
            if topics[i] != lists.n_topics:
                slot = find_or_append_topic(pairs, size, int64(topics[i]))
                pairs[2 * slot + 1] += count
                size += slot == size
        lists.sizes[d] = size


@kernel
def read_lists(topic_lists: TopicLists, docs: np.ndarray, result: SparseRows) -> None:
    """Copy the list of document `docs[i]` to row i of `result`, preserving its order.

    docs: int64 (n_selected,).
    result: n_selected rows, from `allocate_sparse_rows`. Overwritten.
    """
    lists, out, n = as_pointer(topic_lists), as_pointer(result), 0
    for i in range(len(docs)):
        pairs = offset_pointer(lists.cells, lists.starts[docs[i]])
        for slot in range(lists.sizes[docs[i]]):
            out.columns[n], out.values[n] = pairs[2 * slot], pairs[2 * slot + 1]
            n += 1
        out.starts[i + 1] = n
