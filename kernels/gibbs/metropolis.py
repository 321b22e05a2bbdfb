"""LightLDA's Metropolis-Hastings sampler: O(1) per token, independent of the number of topics.

It alternates a word proposal, ∝ n_wt + β, and a document proposal, ∝ n_dt + α_t. Both exclude the
current token, so each cancels its factor in the acceptance ratio. (The published alias table
includes the token and becomes stale, which biases the sampler.) Only remote counts, those of other
threads, use an alias table: they are constant while this thread samples the word.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float64, int64

from topicmill.kernels.count_rows import CountRows, add_count, get_count, prefetch_count
from topicmill.kernels.draws import draw_bits, draw_uniform64
from topicmill.kernels.gibbs.rotation import acquire_partition, release_partition
from topicmill.kernels.gibbs.step import (
    SliceStep,
    begin_step,
    finish_step,
    get_tokens,
    load_word_counts,
    move_count,
)
from topicmill.kernels.jit import as_pointer, inline, kernel
from topicmill.kernels.simd import prefetch

CYCLE_COUNT = 2
_DRAWS_PER_TOKEN = 4 * CYCLE_COUNT


class AliasTable(NamedTuple):
    """Walker's table: bin i yields topics[i] with probability thresholds[i], else aliases[i]."""

    thresholds: np.ndarray  # float64 (n_topics,)
    topics: np.ndarray  # uint32 (n_topics,)
    aliases: np.ndarray  # uint32 (n_topics,)


class Proposals(NamedTuple):
    """The state of the sampler for one block of documents."""

    doc_starts: np.ndarray  # int64 (n_documents + 1,), token offsets
    doc_topics: np.ndarray  # uint16 or uint32 (n_tokens,): a copy of the topics in document order
    token_indices: np.ndarray  # uint32 or int64 (n_tokens,): each token's index in `doc_topics`
    n_dt: CountRows
    counts: np.ndarray  # int32 or int64 (n_topics,): n_wt of the current word, zeros between words
    remote: AliasTable  # the current word's remote counts
    prior: AliasTable  # α
    stack: np.ndarray  # uint32 (n_topics,): scratch for building alias tables


def allocate_alias_table(size: int) -> AliasTable:
    return AliasTable(np.zeros(size), np.zeros(size, np.uint32), np.zeros(size, np.uint32))


@inline
def _build_alias_table(table: Any, size: Any, stack: Any) -> Any:
    """Build the table in place from the weights in `table.thresholds`, and return their sum."""
    total, small, large = 0.0, 0, size  # underfull bins at stack[:small], overfull at stack[large:]
    for i in range(size):
        total += table.thresholds[i]
    for i in range(size):
        table.thresholds[i], table.aliases[i] = table.thresholds[i] * size / total, table.topics[i]
        if table.thresholds[i] < 1:
            stack[small], small = i, small + 1
        else:
            stack[large - 1], large = i, large - 1
    while small > 0 and large < size:
        underfull, overfull = stack[small - 1], stack[large]
        table.aliases[underfull] = table.topics[overfull]
        table.thresholds[overfull] -= 1 - table.thresholds[underfull]
        if table.thresholds[overfull] < 1:
            stack[small - 1], large = overfull, large + 1
        else:
            small -= 1
    return total


@inline
def _draw_alias(table: Any, size: Any, u: Any) -> Any:
    """Map `u`, uniform in [0, 1), to a topic of the alias table."""
    i = min(int64(u * size), size - 1)
    return int64(table.topics[i] if u * size - i < table.thresholds[i] else table.aliases[i])


@inline
def _build_remote_table(step: Any, state: Any, v: Any, entry_count: Any) -> Any:
    """Build the alias table of the remote counts of visit `v`. Return its size and total weight."""
    size, (start, end) = 0, get_tokens(step, v)
    for i in range(start, end):
        state.counts[step.topics[i]] -= 1
    for j in range(entry_count):
        t = step.entries.columns[j]
        state.remote.topics[size], state.remote.thresholds[size] = t, state.counts[t]
        size += state.counts[t] > 0
        state.counts[t] = step.entries.values[j]
    return size, _build_alias_table(state.remote, size, state.stack)


@inline
def _draw_uniform(step: Any, i: Any, draw_index: Any) -> Any:
    """Return the uniform random number `draw_index` of token `i`."""
    return draw_uniform64(draw_bits(step.seed, i * _DRAWS_PER_TOKEN + draw_index))


@inline
def _propose_from_word(step: Any, state: Any, v: Any, remote: Any, i: Any, cycle: Any) -> Any:
    """Draw a topic ∝ n_wt + β, excluding token `i`. `remote` is the alias table's size and sum."""
    (start, end), (size, weight) = get_tokens(step, v), remote
    n_local, beta = end - start - 1, float64(step.beta)
    x = _draw_uniform(step, i, 4 * cycle) * (n_local + weight + beta * step.n_topics)
    if x < n_local:
        j = start + int64(x)
        return int64(step.topics[j + (j >= i)])
    if x - n_local < weight:
        return _draw_alias(state.remote, size, (x - n_local) / weight)
    return min(int64((x - n_local - weight) / beta), step.n_topics - 1)


@inline
def _propose_from_document(step: Any, state: Any, alpha_sum: Any, i: Any, cycle: Any) -> Any:
    """Return (index of another token of the document, unused), or (-1, uniform draw for α)."""
    start = state.doc_starts[step.docs[i]]
    n_other = state.doc_starts[step.docs[i] + 1] - start - 1
    x = _draw_uniform(step, i, 4 * cycle + 1) * (n_other + alpha_sum)
    index = start + int64(x)
    other_index = index + (index >= state.token_indices[i]) if x < n_other else -1
    return other_index, (x - n_other) / alpha_sum


@inline
def _prefetch_token(step: Any, state: Any, v: Any, remote: Any, alpha_sum: Any, i: Any) -> None:
    """Compute the proposals of a later token `i` to prefetch; most lookups miss the cache."""
    if i < step.n_tokens:
        d = int64(step.docs[i])
        prefetch(state.doc_topics, state.token_indices[i])
        prefetch_count(state.n_dt, d, int64(step.topics[i]))
        for cycle in range(CYCLE_COUNT):
            prefetch(state.doc_topics, _propose_from_document(step, state, alpha_sum, i, cycle)[0])
            if i < get_tokens(step, v)[1]:
                prefetch_count(state.n_dt, d, _propose_from_word(step, state, v, remote, i, cycle))


@inline
def _sample_token(step: Any, state: Any, v: Any, remote: Any, alpha_sum: Any, i: Any) -> None:
    """Resample token `i` with CYCLE_COUNT pairs of proposals, and update the counts."""
    d, old = int64(step.docs[i]), int64(step.topics[i])
    state.counts[old] -= 1
    step.totals[old] -= 1
    s, beta, beta_sum = old, float64(step.beta), float64(step.beta_sum)
    for cycle in range(CYCLE_COUNT):
        t = _propose_from_word(step, state, v, remote, i, cycle)
        if t != s:
            p_t = get_count(state.n_dt, d, t) - (t == old) + float64(step.alpha[t])
            p_s = get_count(state.n_dt, d, s) - (s == old) + float64(step.alpha[s])
            ratio = p_t * (step.totals[s] + beta_sum) / (p_s * (step.totals[t] + beta_sum))
            s = t if _draw_uniform(step, i, 4 * cycle + 2) < ratio else s
        j, u = _propose_from_document(step, state, alpha_sum, i, cycle)
        t = int64(state.doc_topics[j]) if j >= 0 else _draw_alias(state.prior, step.n_topics, u)
        p_t, p_s = state.counts[t] + beta, state.counts[s] + beta
        ratio = p_t * (step.totals[s] + beta_sum) / (p_s * (step.totals[t] + beta_sum))
        s = t if _draw_uniform(step, i, 4 * cycle + 3) < ratio else s
    state.counts[s] += 1
    step.totals[s] += 1
    if s != old:
        move_count(step, v, old, s)
        step.topics[i], state.doc_topics[state.token_indices[i]] = s, s
        add_count(state.n_dt, d, old, int64(-1))
        add_count(state.n_dt, d, s, int64(1))


@inline
def _sample_visit(step: Any, state: Any, v: Any, alpha_sum: Any) -> None:
    """Sample the tokens of visit `v`, and leave `state.counts` all zeros."""
    entry_count, (start, end) = load_word_counts(step, v, state.counts), get_tokens(step, v)
    remote = _build_remote_table(step, state, v, entry_count)
    for i in range(start, end):
        prefetch(state.doc_starts, step.docs[i + 8])
        prefetch(state.n_dt.starts, step.docs[i + 8])
        _prefetch_token(step, state, v, remote, alpha_sum, i + 4)
        _sample_token(step, state, v, remote, alpha_sum, i)
    for j in range(entry_count):
        state.counts[step.entries.columns[j]] = 0
    for i in range(start, end):
        state.counts[step.topics[i]] = 0


@kernel
def sample_mh(slice_step: SliceStep, proposals: Proposals) -> None:
    """Resample the thread's tokens of the slice. Every token must already have a topic.

    Mutates the fields that `SliceStep` states, and every field of `proposals` except `doc_starts`
    and `token_indices`. The tuple classes state the shapes and dtypes.
    """
    step, state = as_pointer(slice_step), as_pointer(proposals)
    for t in range(step.n_topics):
        state.prior.topics[t], state.prior.thresholds[t] = t, step.alpha[t]
    alpha_sum = _build_alias_table(state.prior, step.n_topics, state.stack)
    if not begin_step(slice_step):
        return
    for k in range(step.rotation.n_partitions):
        first, last = acquire_partition(step, k)
        if first < 0:
            return
        for v in range(first, last):
            _sample_visit(step, state, v, alpha_sum)
        release_partition(step, k)
    finish_step(slice_step)
