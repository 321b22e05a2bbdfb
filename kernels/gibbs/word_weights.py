"""q_t = (n_wt + β) / (n_t + Wβ) for the current word, with α_t q_t in a sum tree, as in F+LDA."""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, float64

from topicmill.kernels.draws import accumulate_weights, draw_bits, draw_uniform32
from topicmill.kernels.jit import inline, prevent_unrolling
from topicmill.kernels.ragged import compute_offsets
from topicmill.kernels.simd import (
    LANES,
    add,
    allocate_aligned_zeros,
    count_at_most,
    divide,
    load,
    multiply,
    round_up_to_lanes,
    splat,
    store,
    sum_lanes,
)

FANOUT_BITS = 5
TREE_FANOUT = 1 << FANOUT_BITS  # topics per block, and children per node


class WordWeights(NamedTuple):
    """Scratch buffers of the sparse sampler. Here `width` is a multiple of TREE_FANOUT."""

    counts: np.ndarray  # int32 or int64 (width,): n_wt
    q: np.ndarray  # float32 (width + TREE_FANOUT,)
    denominators: np.ndarray  # float32, shaped like `q`: n_t + Wβ, padded with infinity
    depth: int
    level_starts: np.ndarray  # int64 (depth + 1,); level 0 has the blocks, level `depth` the root
    tree: np.ndarray  # float64 (n_nodes,); the precision makes accumulated error negligible
    gathered: np.ndarray  # float32, shaped like `q`: q_t for each pair of the current topic list
    cumulative: np.ndarray  # float32, shaped like `q`: per-lane prefix sums of n_dt q_t
    slots: np.ndarray  # uint16 (n_tokens,): the last known list slot of each token's topic


def make_word_weights(n_topics: int, count_dtype: type, n_tokens: int) -> WordWeights:
    width = round_up_to_lanes(n_topics, TREE_FANOUT)
    levels = [round_up_to_lanes(width // TREE_FANOUT, TREE_FANOUT)]
    while levels[-1] > TREE_FANOUT:
        levels.append(round_up_to_lanes(levels[-1] // TREE_FANOUT, TREE_FANOUT))
    q, gathered, cumulative = (
        allocate_aligned_zeros(width + TREE_FANOUT, np.float32) for _ in range(3)
    )
    tree = allocate_aligned_zeros(sum(levels) + 1, np.float64)
    counts = allocate_aligned_zeros(width, count_dtype)
    starts, slots = compute_offsets(np.array(levels)), np.zeros(n_tokens, np.uint16)
    denominators = allocate_aligned_zeros(len(q), np.float32)
    denominators[:] = np.inf
    return WordWeights(
        counts, q, denominators, len(levels), starts, tree, gathered, cumulative, slots
    )


@inline
def get_prior_mass(word: Any) -> Any:
    """Return Σ α_t q_t."""
    return float32(word.tree[word.level_starts[word.depth]])


@inline
def compute_prior_mass_with(step: Any, word: Any, t: Any, q: Any) -> Any:
    """Return Σ α_t q_t with `q` substituted for the q_t of topic `t`."""
    delta = float64(step.alpha[t]) * (float64(q) - float64(word.q[t]))
    return float32(word.tree[word.level_starts[word.depth]] + delta)


@inline
def compute_decremented_q(step: Any, word: Any, t: Any) -> Any:
    """Return q_t with one token removed from topic `t`."""
    return (float32(word.counts[t] - 1) + step.beta) / (float32(step.totals[t] - 1) + step.beta_sum)


@inline
def refresh_topic(step: Any, word: Any, t: Any) -> Any:
    """Recompute q_t from the counts, update the tree, and return q_t."""
    q = (float32(word.counts[t]) + step.beta) / word.denominators[t]
    delta = float64(step.alpha[t]) * (float64(q) - float64(word.q[t]))
    word.q[t] = q
    word.tree[t >> FANOUT_BITS] += delta
    word.tree[word.level_starts[word.depth]] += delta
    node, level = t >> FANOUT_BITS, 1
    while level < word.depth:
        prevent_unrolling()
        node >>= FANOUT_BITS
        word.tree[word.level_starts[level] + node] += delta
        level += 1
    return q


@inline
def update_word_count(step: Any, word: Any, t: Any, delta: Any) -> Any:
    """Add `delta` to n_wt and n_t, and return the new q_t."""
    word.counts[t] += delta
    step.totals[t] += delta
    word.denominators[t] = float32(step.totals[t]) + step.beta_sum
    return refresh_topic(step, word, t)


@inline
def refresh_denominators(step: Any, word: Any) -> None:
    """Recompute the denominators from `step.totals`. This invalidates q and the tree."""
    for t in range(step.n_topics):
        word.denominators[t] = float32(step.totals[t]) + step.beta_sum


@inline
def rebuild_weights(step: Any, word: Any) -> None:
    """Recompute all of q and the tree from `word.counts`, with vector instructions."""
    node_count = (step.n_topics + TREE_FANOUT - 1) >> FANOUT_BITS
    for block in range(node_count):
        sums = splat(float32(0))
        for lane in range(0, TREE_FANOUT, LANES):
            t = block * TREE_FANOUT + lane
            q = divide(add(load(word.counts, t), splat(step.beta)), load(word.denominators, t))
            store(word.q, t, q)
            sums = add(sums, multiply(load(step.alpha, t), q))
        word.tree[block] = sum_lanes(sums)
    for level in range(word.depth):
        start, parent_start = word.level_starts[level], word.level_starts[level + 1]
        for first in range(0, node_count, TREE_FANOUT):
            total = 0.0
            for node in range(start + first, start + min(first + TREE_FANOUT, node_count)):
                total += word.tree[node]
            word.tree[parent_start + (first >> FANOUT_BITS)] = total
        node_count = (node_count + TREE_FANOUT - 1) >> FANOUT_BITS


@inline
def draw_from_prior(step: Any, word: Any, bits: Any) -> Any:
    """Draw a topic ∝ α_t q_t. Each level uses a new random number to retain full precision."""
    node, level, weight = 0, word.depth - 1, get_prior_mass(word)
    while level >= 0:
        start, target = word.level_starts[level], draw_uniform32(draw_bits(bits, level)) * weight
        child, carry = node * TREE_FANOUT, splat(float32(0))
        for i in range(0, TREE_FANOUT, LANES):
            child_weights = load(word.tree, start + node * TREE_FANOUT + i)
            cumulative, carry = accumulate_weights(child_weights, carry)
            child += count_at_most(cumulative, target)
        node = min(child, (step.n_topics - 1) >> (FANOUT_BITS * (level + 1)))
        level, weight = level - 1, float32(word.tree[start + node])
    target = draw_uniform32(draw_bits(bits, -1)) * weight
    t, carry = node * TREE_FANOUT, splat(float32(0))
    for i in range(0, TREE_FANOUT, LANES):
        alpha = load(step.alpha, node * TREE_FANOUT + i)
        weights = multiply(alpha, load(word.q, node * TREE_FANOUT + i))
        cumulative, carry = accumulate_weights(weights, carry)
        t += count_at_most(cumulative, target)
    return min(t, step.n_topics - 1)
