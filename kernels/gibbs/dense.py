"""Exact Gibbs sampling in O(n_topics) per token, for small numbers of topics.

Sampling one token is a long dependency chain, so it is latency-bound. Several streams therefore
each iterate over the tokens of one word, and their current tokens, which have distinct words and
documents, are sampled together as one blocked Gibbs step. They interact only through n_t, when two
draw the same topic; a rejection test on the block corrects for that exactly.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int64, uint32

from topicmill.kernels.draws import (
    draw_bits,
    draw_uniform32,
    draw_uniform64,
    get_cumulative_weight,
    get_total_weight,
    pick_item,
    reflect_target,
)
from topicmill.kernels.gibbs.rotation import acquire_partition, release_partition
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
from topicmill.kernels.jit import as_pointer, inline, kernel, offset_pointer
from topicmill.kernels.simd import (
    LANES,
    add,
    allocate_aligned_zeros,
    divide,
    load,
    multiply,
    prefetch,
    round_up_to_lanes,
    splat,
    store,
)

STREAM_COUNT = 8
_STAMP_COUNT = 4096
# Offsets in `cursors` of each stream's visit (or -1), next token, end token, n_dt row (or -1), new
# topic, and whether its row is hashed.
_VISIT, _TOKEN, _END, _DOC, _DRAWN, _IS_HASHED = range(0, 6 * STREAM_COUNT, STREAM_COUNT)
_STRIDE = STREAM_COUNT * LANES


class Streams(NamedTuple):
    """Scratch buffers. `smoothed` and `cumulative` interleave streams: see `_get_cell_index`."""

    size: int  # the number of active streams, at most STREAM_COUNT
    width: int
    cursors: np.ndarray  # int64 (6 * STREAM_COUNT,)
    counts: np.ndarray  # int32 or int64 (STREAM_COUNT * width,): n_wt, one row per stream
    smoothed: np.ndarray  # float32 (STREAM_COUNT * width,): n_wt + β
    cumulative: np.ndarray  # float32 (_STRIDE + STREAM_COUNT * width,): zeros, then prefix sums
    totals: np.ndarray  # float32 (width,): n_t at the start of the partition
    total_deltas: np.ndarray  # int32 or int64 (width,): the change of n_t within the partition
    stamps: np.ndarray  # uint32 (_STAMP_COUNT,): a document's latest block, by its id's low bits


def make_streams(size: int, n_topics: int, count_dtype: type) -> Streams:
    width = round_up_to_lanes(n_topics)
    return Streams(
        size,
        width,
        cursors=allocate_aligned_zeros(6 * STREAM_COUNT, np.int64),
        counts=allocate_aligned_zeros(STREAM_COUNT * width, count_dtype),
        smoothed=allocate_aligned_zeros(STREAM_COUNT * width, np.float32),
        cumulative=allocate_aligned_zeros(STREAM_COUNT * width + _STRIDE, np.float32),
        totals=allocate_aligned_zeros(width, np.float32),
        total_deltas=allocate_aligned_zeros(width, count_dtype),
        stamps=allocate_aligned_zeros(_STAMP_COUNT, np.uint32),
    )


@inline
def _get_cell_index(j: Any, t: Any) -> Any:
    """Return the index of topic `t` of stream `j`, with streams interleaved vector by vector."""
    return (t >> 3) * _STRIDE + j * LANES + (t & 7)


@inline
def _update_counts(step: Any, work: Any, n_dt: Any, j: Any, doc: Any, t: Any, delta: Any) -> None:
    """Add `delta` to the counts of topic `t` for the token of stream `j`."""
    count = work.counts[j * work.width + t] + delta
    work.counts[j * work.width + t] = count
    work.smoothed[_get_cell_index(j, t)] = float32(count) + step.beta
    n_dt[doc + t] += delta
    work.total_deltas[t] += delta


@inline
def _switch_visit(step: Any, work: Any, j: Any, v: Any) -> None:
    """Write back stream `j`'s row if it is dense, and load the row of visit `v` unless it is -1.

    A hash row has few tokens, so each of them updates it directly.
    """
    cursors, counts = work.cursors, offset_pointer(work.counts, j * work.width)
    if cursors[_VISIT + j] >= 0 and not cursors[_IS_HASHED + j]:
        cells = get_dense_cells(step, cursors[_VISIT + j])[1]
        for t in range(step.n_topics):
            cells[t] = counts[t]
    cursors[_VISIT + j] = v
    if v >= 0:
        cursors[_TOKEN + j], cursors[_END + j] = get_tokens(step, v)
        is_dense, cells = get_dense_cells(step, v)
        cursors[_IS_HASHED + j] = not is_dense
        if is_dense:
            for t in range(step.n_topics):
                counts[t] = cells[t]
        else:
            for t in range(step.n_topics):
                counts[t] = 0
            load_word_counts(step, v, counts)
        for t in range(0, work.width, LANES):
            store(work.smoothed, _get_cell_index(j, t), add(load(counts, t), splat(step.beta)))


@inline
def _sum_block(step: Any, work: Any, n_dt: Any) -> None:
    """Compute all streams' cumulative weights. Including idle streams is faster than branching."""
    cursors = work.cursors
    docs = (
        max(cursors[_DOC], 0), max(cursors[_DOC + 1], 0), max(cursors[_DOC + 2], 0),
        max(cursors[_DOC + 3], 0), max(cursors[_DOC + 4], 0), max(cursors[_DOC + 5], 0),
        max(cursors[_DOC + 6], 0), max(cursors[_DOC + 7], 0),
    )  # fmt: skip
    for t in range(0, work.width, LANES):
        n_t = add(add(load(work.totals, t), load(work.total_deltas, t)), splat(step.beta_sum))
        inverse, alpha = divide(splat(float32(1)), n_t), load(step.alpha, t)
        for j in range(STREAM_COUNT):
            cell = t * STREAM_COUNT + j * LANES
            doc_term = add(load(n_dt, docs[j] + t), alpha)
            weights = multiply(doc_term, multiply(load(work.smoothed, cell), inverse))
            store(work.cumulative, cell + _STRIDE, add(load(work.cumulative, cell), weights))


@inline
def _draw_topic(step: Any, work: Any, j: Any) -> Any:
    """Draw a topic for the token of stream `j`."""
    i, sums = work.cursors[_TOKEN + j], load(work.cumulative, work.width * STREAM_COUNT + j * LANES)
    old, u = int64(step.topics[i]), draw_uniform32(draw_bits(step.seed, i))
    if step.overrelax and old != step.n_topics:
        low = work.cumulative[_get_cell_index(j, old)]
        high = work.cumulative[_get_cell_index(j, old) + _STRIDE]
        old_target = get_cumulative_weight(sums, old, low) + u * (high - low)
        target = reflect_target(old_target, get_total_weight(sums))
    else:
        target = u * get_total_weight(sums)
    return pick_item(work.cumulative, _STRIDE + j * LANES, _STRIDE, step.n_topics, sums, target)


@inline
def _is_rejected(step: Any, work: Any, u: Any) -> Any:
    """Apply the rejection test that corrects n_t for tokens of the block with the same topic."""
    cursors, acceptance = work.cursors, 1.0
    for j in range(STREAM_COUNT):
        if cursors[_DOC + j] >= 0:
            t, collisions = cursors[_DRAWN + j], 0
            for k in range(j):
                collisions += (cursors[_DOC + k] >= 0) & (cursors[_DRAWN + k] == t)
            n_t = step.totals[t] + work.total_deltas[t] + np.float64(step.beta_sum)
            acceptance *= n_t / (n_t + collisions)
    return u < 1 - acceptance


@inline
def _sample_block(step: Any, work: Any, n_dt: Any, block: Any) -> None:
    """Sample the current token of every active stream, and update the counts."""
    cursors = work.cursors
    _sum_block(step, work, n_dt)
    min_total = float32(np.inf)
    for j in range(STREAM_COUNT):
        if cursors[_DOC + j] >= 0:
            t = _draw_topic(step, work, j)
            cursors[_DRAWN + j] = t
            min_total = min(min_total, work.totals[t] + float32(work.total_deltas[t]))
    # The rejection probability is independent of the old topics, so keeping them is exact.
    # It is below STREAM_COUNT² / n_t, so almost every block skips the full test.
    u = draw_uniform64(draw_bits(step.seed, -block))
    is_rejected = u * min_total < STREAM_COUNT**2 and _is_rejected(step, work, u)
    for j in range(STREAM_COUNT):
        if cursors[_DOC + j] >= 0:
            i, t = cursors[_TOKEN + j], cursors[_DRAWN + j]
            if is_rejected and step.topics[i] != step.n_topics:
                t = int64(step.topics[i])
            if cursors[_IS_HASHED + j] and t != step.topics[i]:
                move_count(step, cursors[_VISIT + j], step.topics[i], t)
            step.topics[i], cursors[_TOKEN + j] = t, i + 1
            _update_counts(step, work, n_dt, j, cursors[_DOC + j], t, 1)


@inline
def _sample_partition(step: Any, work: Any, n_dt: Any, v: Any, last: Any, block: Any) -> Any:
    """Sample the visits `v:last`. `block` counts the blocks so far; return its new value."""
    cursors, width = work.cursors, work.width
    for t in range(step.n_topics):
        work.totals[t], work.total_deltas[t] = step.totals[t], 0
    for j in range(STREAM_COUNT):
        cursors[_VISIT + j], cursors[_TOKEN + j] = -1, 0
        cursors[_END + j], cursors[_DOC + j] = 0, -1
    while True:
        block, has_tokens = block + 1, False
        for j in range(work.size):
            cursors[_DOC + j] = -1
            if cursors[_TOKEN + j] == cursors[_END + j]:
                _switch_visit(step, work, j, v if v < last else -1)
                if v == last:
                    continue
                v += 1
                prefetch_row(step, min(v + 2, last - 1))
            i, has_tokens = cursors[_TOKEN + j], True
            d = step.docs[i]
            if work.stamps[d & (_STAMP_COUNT - 1)] == uint32(block):  # it may be in this block
                continue
            work.stamps[d & (_STAMP_COUNT - 1)], cursors[_DOC + j] = block, d * width
            prefetch_start = step.docs[i + 2] * width
            for t in range(0, width + 24, 32):
                prefetch(n_dt, prefetch_start + t)
            if step.topics[i] != step.n_topics:
                _update_counts(step, work, n_dt, j, d * width, int64(step.topics[i]), -1)
        if not has_tokens:
            break
        _sample_block(step, work, n_dt, block)
    for t in range(step.n_topics):
        step.totals[t] += work.total_deltas[t]
    return block


@kernel
def sample_dense(slice_step: SliceStep, scratch: Streams, doc_topic_counts: np.ndarray) -> None:
    """Resample the thread's tokens of the slice. `SliceStep` states which of its fields change.

    scratch: from `make_streams`. Mutated.
    doc_topic_counts: uint16 or uint32 (>= n_documents * width,), n_dt in dense rows. Mutated.
    """
    step, work, n_dt = as_pointer(slice_step), as_pointer(scratch), as_pointer(doc_topic_counts)
    for slot in range(_STAMP_COUNT):
        work.stamps[slot] = 0
    # Each slice gets its own random numbers for the rejection tests.
    block = step.visit_starts[0] << 32
    if not begin_step(slice_step):
        return
    for k in range(step.rotation.n_partitions):
        first, last = acquire_partition(step, k)
        if first < 0:
            return
        block = _sample_partition(step, work, n_dt, first, last, block)
        release_partition(step, k)
    finish_step(slice_step)
