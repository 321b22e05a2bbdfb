"""The Huffman tree of hierarchical softmax. Nodes below n are leaves; node n + i has output row i.

Model files do not store the tree, so it must be identical to fastText's, including tie-breaking.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from topicmill.kernels.jit import as_pointer, inline, kernel, offset_pointer
from topicmill.kernels.vectors import dot


class HuffmanTree(NamedTuple):
    """A binary tree with n leaves."""

    parents: np.ndarray  # int32 (2n - 1,): 2 * parent's row, + 1 for a right child; -1 for the root
    children: np.ndarray  # int32 (n - 1, 2): the left and right child of each output row
    counts: np.ndarray  # int64 (2n - 1,): the total count of the leaves under each node


@kernel
def _merge_rarest_nodes(tree: HuffmanTree) -> None:
    """Build the inner nodes from the leaf counts. Mutates all three arrays of `tree`."""
    n_leaves = len(tree.children) + 1
    leaf, node = n_leaves - 1, n_leaves
    for row in range(n_leaves - 1):
        for side in range(2):
            if leaf >= 0 and (node == n_leaves + row or tree.counts[leaf] < tree.counts[node]):
                child, leaf = leaf, leaf - 1
            else:
                child, node = node, node + 1
            tree.children[row, side], tree.parents[child] = child, 2 * row + side
            tree.counts[n_leaves + row] += tree.counts[child]


def build_huffman_tree(counts: np.ndarray) -> HuffmanTree:
    """Build the tree for `counts`, which must be in descending order."""
    n_inner = len(counts) - 1
    totals = np.pad(counts.astype(np.int64), (0, n_inner))
    tree = HuffmanTree(np.full(len(totals), -1, np.int32), np.zeros((n_inner, 2), np.int32), totals)
    _merge_rarest_nodes(tree)
    return tree


@inline
def _sift_up(nodes: Any, keys: Any, i: int, node: Any, key: Any) -> None:
    """Insert `node` into the max-heap, starting from the free index `i`."""
    while i and keys[(i - 1) >> 1] < key:
        nodes[i], keys[i] = nodes[(i - 1) >> 1], keys[(i - 1) >> 1]
        i = (i - 1) >> 1
    nodes[i], keys[i] = node, key


@inline
def _pop_heap(nodes: Any, keys: Any, size: int) -> None:
    """Remove the root of the max-heap. `size` is the number of items after the removal."""
    i = 0
    while 2 * i + 1 < size:
        child = 2 * i + 1
        child += child + 1 < size and keys[child + 1] > keys[child]
        nodes[i], keys[i] = nodes[child], keys[child]
        i = child
    _sift_up(nodes, keys, i, nodes[size], keys[size])


@kernel
def find_most_probable_leaves(
    children: np.ndarray,
    outputs: np.ndarray,
    hidden: np.ndarray,
    heap: tuple[np.ndarray, np.ndarray],
    top_leaves: np.ndarray,
    probabilities: np.ndarray,
) -> None:
    """Find the k most probable leaves for each hidden vector by best-first search.

    children: int32 (n_leaves - 1, 2).
    outputs: float32 (>= n_leaves - 1, width), zero-padded.
    hidden: float32 (n_documents, width), zero-padded.
    heap: int32 and float32 (n_leaves + 1,). Scratch; both are overwritten.
    top_leaves: int64 (n_documents, k). Overwritten, in descending order of probability.
    probabilities: float32 (n_documents, k). Overwritten.
    """
    nodes, keys, n_leaves = as_pointer(heap[0]), as_pointer(heap[1]), len(children) + 1
    width = hidden.shape[1]
    for d in range(len(hidden)):
        nodes[0], keys[0], size, rank = 2 * n_leaves - 2, 1, 1, 0
        while rank < top_leaves.shape[1]:
            node, p, size = nodes[0], keys[0], size - 1
            _pop_heap(nodes, keys, size)
            if node < n_leaves:
                top_leaves[d, rank], probabilities[d, rank], rank = node, p, rank + 1
                continue
            row = offset_pointer(as_pointer(outputs), (node - n_leaves) * width)
            vector = offset_pointer(as_pointer(hidden), d * width)
            p_right = p / (float32(1) + math.exp(-dot(row, vector, width)))
            _sift_up(nodes, keys, size, children[node - n_leaves, 0], p - p_right)
            _sift_up(nodes, keys, size + 1, children[node - n_leaves, 1], p_right)
            size += 2
