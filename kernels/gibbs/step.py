"""The input of all Gibbs samplers, one thread's tokens of a slice, and their access to n_wt.

A visit is a run of one thread's tokens of one word, with the row that they update. A very frequent
word has several dense replicas of its row, so that several threads can sample it at once.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import int64

from topicmill.kernels.count_rows import (
    CountRows,
    SparseRows,
    add_count,
    allocate_sparse_rows,
    read_row,
)
from topicmill.kernels.gibbs.rotation import Rotation, acquire_partition, release_partition
from topicmill.kernels.gibbs.transfer import Transfer, load_slice, unload_slice
from topicmill.kernels.jit import as_pointer, inline, kernel, offset_pointer
from topicmill.kernels.simd import prefetch


class SliceStep(NamedTuple):
    """One thread's input for sampling one vocabulary slice.

    Token arrays cover the thread's whole block, sorted by word. A sampler mutates `topics`, the
    cells of `rows` and `replicas`, the outputs of `rotation` and `transfer`, and its scratch.
    """

    # The same for all threads.
    rotation: Rotation
    transfer: Transfer
    rows: CountRows  # the slice's n_wt
    replicas: CountRows  # dense rows
    n_topics: int
    alpha: np.ndarray  # float32 (width,), zero-padded; the sparse sampler reads whole tree blocks
    beta: np.float32
    beta_sum: np.float32
    overrelax: bool
    # This thread's tokens.
    thread: int
    seed: np.uint64
    visit_starts: np.ndarray  # int64 (> n_partitions,), offsets in `visits`
    visits: np.ndarray  # int64 (n_visits, 3): the row, or ~replica, and the bounds of the tokens
    n_tokens: int
    docs: np.ndarray  # uint32 (n_tokens + padding,); samplers read past the end to prefetch
    topics: np.ndarray  # uint16 or uint32 (n_tokens,); `n_topics` means unassigned
    # This thread's scratch arrays, from `allocate_step_scratch`.
    totals: np.ndarray  # int64 (n_topics,): its copy of n_t
    base_totals: np.ndarray  # int64 (n_topics,): `totals` at the start of the epoch
    previous_deltas: np.ndarray  # int64 (n_topics,): its change of n_t in the previous epoch
    zeros: np.ndarray  # (n_topics,), with the dtype of the counts
    entries: SparseRows  # the non-zero counts of one row


def allocate_step_scratch(n_topics: int, count_dtype: type) -> tuple[Any, ...]:
    """Return the last five fields of a `SliceStep`."""
    entries = allocate_sparse_rows(1, n_topics, count_dtype)
    return *np.zeros((3, n_topics), np.int64), np.zeros(n_topics, count_dtype), entries


@inline
def begin_step(step: Any) -> Any:
    """Run `load_slice` on a step that has arrays, not pointers. Return False if it was aborted."""
    return load_slice(step.transfer, step.rotation.counters, step.rows, step.replicas, step.thread)


@inline
def finish_step(step: Any) -> None:
    """Run `unload_slice` on a step that has arrays, not pointers."""
    counters = step.rotation.counters
    unload_slice(step.transfer, counters, step.rows, step.replicas, step.thread, step.zeros)


@inline
def get_tokens(step: Any, v: Any) -> Any:
    """Return the bounds of the tokens of visit `v`."""
    return step.visits[3 * v + 1], step.visits[3 * v + 2]


@inline
def get_row(step: Any, v: Any) -> Any:
    """Return the table and the key of the row of visit `v`."""
    key = step.visits[3 * v]
    return (step.rows, key) if key >= 0 else (step.replicas, ~key)


@inline
def get_dense_cells(step: Any, v: Any) -> Any:
    """Return whether the row of visit `v` is dense, and a pointer to its cells."""
    table, key = get_row(step, v)
    is_dense = table.starts[key + 1] - table.starts[key] == table.width
    return is_dense, offset_pointer(table.cells, table.starts[key])


@inline
def prefetch_row(step: Any, v: Any) -> None:
    """Prefetch the start of the row of visit `v`, which another core usually wrote last."""
    table, key = get_row(step, v)
    start = table.starts[key]
    for cell in range(start, min(table.starts[key + 1], start + 128), 16):
        prefetch(table.cells, cell)


@inline
def load_word_counts(step: Any, v: Any, counts: Any) -> Any:
    """Copy the row of visit `v` to `step.entries` and into the zeros `counts`. Return its size."""
    table, key = get_row(step, v)
    size = read_row(table, key, step.entries, 0)
    for j in range(size):
        counts[step.entries.columns[j]] = step.entries.values[j]
    return size


@inline
def move_count(step: Any, v: Any, old: Any, new: Any) -> None:
    """Move one count of the row of visit `v` from topic `old`, unless unassigned, to `new`."""
    table, key = get_row(step, v)
    if old != step.n_topics:
        add_count(table, key, int64(old), int64(-1))
    add_count(table, key, int64(new), int64(1))


@kernel
def count_tokens(slice_step: SliceStep) -> None:
    """Add the assigned tokens to the rows and the totals. Mutates what a sampler does."""
    step = as_pointer(slice_step)
    if not begin_step(slice_step):
        return
    for k in range(step.rotation.n_partitions):
        first, last = acquire_partition(step, k)
        if first < 0:
            return
        for v in range(first, last):
            start, end = get_tokens(step, v)
            for i in range(start, end):
                if step.topics[i] != step.n_topics:
                    move_count(step, v, step.n_topics, step.topics[i])
                    step.totals[step.topics[i]] += 1
        release_partition(step, k)
    finish_step(slice_step)


@kernel
def list_visits(
    units: np.ndarray,
    unit_starts: np.ndarray,
    token_starts: np.ndarray,
    visits: np.ndarray,
    visit_starts: np.ndarray,
    is_used: np.ndarray,
) -> None:
    """List a visit for each unit of work for which a block has tokens.

    units: int64 (n_units, 4), and unit_starts: int64 (n_partitions + 1,). See `Slices`.
    token_starts: int64 (n_words + 1,), the offset of each table key's tokens in the block.
    visits: int64 (>= n_visits, 3), and visit_starts: int64 (n_partitions + 1,). Overwritten.
    is_used: bool (n_words,). Set for the table keys that are visited.
    """
    n = visit_starts[0] = 0
    for partition in range(len(unit_starts) - 1):
        for u in range(unit_starts[partition], unit_starts[partition + 1]):
            key, row, index, count = units[u, 0], units[u, 1], units[u, 2], units[u, 3]
            start, end = token_starts[key], token_starts[key + 1]
            if count > 1:
                size = end - start
                start, end = start + size * index // count, start + size * (index + 1) // count
            if start < end:
                visits[n, 0], visits[n, 1], visits[n, 2], is_used[key] = row, start, end, True
                n += 1
        visit_starts[partition + 1] = n
