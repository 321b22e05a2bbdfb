"""Exact Gibbs sampling in time proportional to the number of distinct topics in a document.

p(t) ∝ n_dt q_t + α_t q_t. The first term is summed over the document's topic list, once for all
occurrences of a word in the document. The second is maintained in a sum tree (`word_weights`).
"""

from typing import Any

from numpy import float32, int64

from topicmill.kernels.draws import (
    draw_bits,
    draw_uniform32,
    get_cumulative_weight,
    get_total_weight,
    pick_item,
    reflect_target,
)
from topicmill.kernels.gibbs.rotation import acquire_partition, is_epoch_start, release_partition
from topicmill.kernels.gibbs.step import (
    SliceStep,
    begin_step,
    finish_step,
    get_dense_cells,
    get_tokens,
    load_word_counts,
    move_count,
    prefetch_row,
)
from topicmill.kernels.gibbs.topic_lists import (
    PAIRS_PER_CHUNK,
    TopicLists,
    find_or_append_topic,
    find_topic,
)
from topicmill.kernels.gibbs.word_weights import (
    WordWeights,
    compute_decremented_q,
    compute_prior_mass_with,
    draw_from_prior,
    get_prior_mass,
    rebuild_weights,
    refresh_denominators,
    refresh_topic,
    update_word_count,
)
from topicmill.kernels.jit import as_pointer, inline, kernel, offset_pointer, prevent_unrolling
from topicmill.kernels.simd import (
    LANES,
    add,
    gather_by_key,
    load,
    load_pair_values,
    multiply,
    prefetch,
    splat,
    store,
)

# With fewer topics, a dense row may lose most of its mass in one move, and then the float32 sums of
# `rebuild_weights` would be inaccurate.
_MIN_REBUILT_TOPICS = 64


@inline
def _compute_weights(word: Any, pairs: Any, slot: Any, should_gather: Any) -> Any:
    """Return n_dt q_t for eight pairs. `word.gathered` caches q_t for the word's repeats."""
    if should_gather:
        store(word.gathered, slot, gather_by_key(word.q, pairs, slot))
    return multiply(load_pair_values(pairs, slot), load(word.gathered, slot))


@inline
def _sum_list(word: Any, pairs: Any, size: Any, next_pairs: Any, should_gather: Any) -> Any:
    """Fill `word.cumulative` and return the lane totals. Two vectors per step halve the latency.

    If `should_gather` is true, also prefetch as many entries of the next document's `next_pairs`.
    """
    sums = splat(float32(0))
    for slot in range(0, size, PAIRS_PER_CHUNK):
        prevent_unrolling()
        if should_gather:
            prefetch(next_pairs, 2 * slot)
        low = _compute_weights(word, pairs, slot, should_gather)
        high = _compute_weights(word, pairs, slot + LANES, should_gather)
        store(word.cumulative, slot, add(sums, low))
        sums = add(sums, add(low, high))
        store(word.cumulative, slot + LANES, sums)
    return sums


@inline
def _move_token(
    step: Any, word: Any, pairs: Any, size: Any, v: Any, i: Any, old_slot: Any, slot: Any
) -> Any:
    """Move token `i` of visit `v` from `old_slot` to `slot`, and return the list's new size.

    `old_slot` is -1 for an unassigned token. If `slot` is -1, the topic is drawn ∝ α_t q_t.
    """
    if old_slot >= 0:
        word.gathered[old_slot] = update_word_count(step, word, int64(step.topics[i]), -1)
        pairs[2 * old_slot + 1] -= 1
    if slot < 0:
        t = draw_from_prior(step, word, draw_bits(step.seed, i))
        slot = find_or_append_topic(pairs, size, t)
        size += slot == size
    move_count(step, v, step.topics[i], pairs[2 * slot])
    step.topics[i], word.slots[i] = pairs[2 * slot], slot
    word.gathered[slot] = update_word_count(step, word, int64(pairs[2 * slot]), 1)
    pairs[2 * slot + 1] += 1
    if old_slot >= 0 and pairs[2 * old_slot + 1] == 0:
        size -= 1
        pairs[2 * old_slot], pairs[2 * old_slot + 1] = pairs[2 * size], pairs[2 * size + 1]
        pairs[2 * size + 1], word.gathered[old_slot] = 0, word.gathered[size]
    return size


@inline
def _sample_repeats(
    step: Any, word: Any, pairs: Any, size: Any, v: Any, start: Any, end: Any, next_pairs: Any
) -> Any:
    """Sample the tokens `start:end` of one word and document, and return the list's new size.

    The cumulative weights include the current token and the target is corrected for it, so a token
    that keeps its topic causes no updates.
    """
    sums = _sum_list(word, pairs, size, next_pairs, should_gather=True)
    for i in range(start, end):
        old, u = int64(step.topics[i]), draw_uniform32(draw_bits(step.seed, i))
        if old == step.n_topics:
            old_slot, doc_mass = -1, get_total_weight(sums)
            target = u * (doc_mass + get_prior_mass(word))
            is_in_list = target < doc_mass
            slot = pick_item(word.cumulative, 0, LANES, size, sums, target) if is_in_list else -1
        else:
            old_slot, q = int64(word.slots[i]), compute_decremented_q(step, word, old)
            alpha = step.alpha[old]
            if old_slot >= size or pairs[2 * old_slot] != old:
                word.slots[i] = old_slot = find_topic(pairs, old)
            count = float32(pairs[2 * old_slot + 1] - 1)
            old_mass, summed_mass = count * q, (count + float32(1)) * word.q[old]
            old_end = get_cumulative_weight(sums, old_slot, word.cumulative[old_slot])
            old_start = old_end - summed_mass
            doc_mass = get_total_weight(sums) - summed_mass + old_mass
            tree_mass = compute_prior_mass_with(step, word, old, q)
            target = u * (doc_mass + tree_mass)
            if step.overrelax:  # the old topic has mass in both terms; the tree is one interval
                excess = u * (count + alpha) - count
                list_target = old_start + old_mass + excess * q
                tree_target = doc_mass + excess / alpha * tree_mass
                old_target = list_target if excess < 0 else tree_target
                target = reflect_target(old_target, doc_mass + tree_mass)
            if abs(float32(2) * (target - old_start) - old_mass) < old_mass:
                continue
            slot = -1
            if target < doc_mass:
                target += float32(target >= old_start) * (summed_mass - old_mass)
                slot = pick_item(word.cumulative, 0, LANES, size, sums, target)
        size = _move_token(step, word, pairs, size, v, i, old_slot, slot)
        if i + 1 < end:
            sums = _sum_list(word, pairs, size, next_pairs, should_gather=False)
    return size


@inline
def _sample_word(step: Any, word: Any, lists: Any, v: Any) -> None:
    """Sample the tokens of visit `v`, grouped by document."""
    start, word_end = get_tokens(step, v)
    while start < word_end:
        d, end = step.docs[start], start + 1
        while end < word_end and step.docs[end] == d:
            prevent_unrolling()
            end += 1
        prefetch(lists.starts, step.docs[end + 6])
        prefetch(lists.sizes, step.docs[end + 6])
        prefetch(lists.cells, lists.starts[step.docs[end + 3]])
        next_pairs = offset_pointer(lists.cells, lists.starts[step.docs[end]])
        pairs, size = offset_pointer(lists.cells, lists.starts[d]), int64(lists.sizes[d])
        lists.sizes[d] = _sample_repeats(step, word, pairs, size, v, start, end, next_pairs)
        start = end


@inline
def _clear_topic(step: Any, word: Any, t: Any) -> None:
    """Remove the current word's count of topic `t` from the weights."""
    if word.counts[t]:
        word.counts[t] = 0
        refresh_topic(step, word, int64(t))


@inline
def _sample_visit(step: Any, word: Any, lists: Any, v: Any, is_cleared: Any) -> Any:
    """Load the weights of visit `v` and sample it. Return the new value of `is_cleared`.

    If `is_cleared` is true, the weights are those of an all-zero row, to which a sparse row can be
    added. A dense row overwrites all the weights instead.
    """
    is_dense, cells = get_dense_cells(step, v)
    is_rebuilt, size = is_dense and step.n_topics >= _MIN_REBUILT_TOPICS, 0
    if is_rebuilt:
        for t in range(step.n_topics):
            word.counts[t] = cells[t]
    elif not is_cleared:
        for t in range(step.n_topics):
            word.counts[t] = 0
    if is_rebuilt or not is_cleared:
        rebuild_weights(step, word)
    if not is_rebuilt:
        size = load_word_counts(step, v, word.counts)
        for j in range(size):
            refresh_topic(step, word, int64(step.entries.columns[j]))
    _sample_word(step, word, lists, v)
    if not is_rebuilt:
        for j in range(size):
            _clear_topic(step, word, step.entries.columns[j])
        start, end = get_tokens(step, v)
        for i in range(start, end):
            _clear_topic(step, word, step.topics[i])
    return not is_rebuilt


@kernel
def sample_sparse(slice_step: SliceStep, scratch: WordWeights, topic_lists: TopicLists) -> None:
    """Resample the thread's tokens of the slice. `SliceStep` states which of its fields change.

    Also mutates `scratch`, and the sizes and cells of `topic_lists`. The tuple classes state the
    shapes and dtypes.
    """
    step, word, lists = as_pointer(slice_step), as_pointer(scratch), as_pointer(topic_lists)
    is_cleared = False
    if not begin_step(slice_step):
        return
    for k in range(step.rotation.n_partitions):
        first, last = acquire_partition(step, k)
        if first < 0:
            return
        if is_epoch_start(step, k):
            refresh_denominators(step, word)
            is_cleared = False
        for v in range(first, last):
            prefetch_row(step, min(v + 1, last - 1))
            is_cleared = _sample_visit(step, word, lists, v, is_cleared)
        release_partition(step, k)
    finish_step(slice_step)
