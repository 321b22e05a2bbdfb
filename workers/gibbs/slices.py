"""Partitioning the vocabulary into slices for the workers, and slices for a worker's threads."""

import heapq
from dataclasses import dataclass

import numpy as np

from topicmill.kernels.ragged import compute_offsets, concatenate_ranges
from topicmill.ps.schedules import MIN_SLICES_PER_WORKER
from topicmill.workers.base import WorkPartition

# Limits on a slice's n_wt entries, for every 4 threads that share it. Small slices cost time, and
# large slices cost memory.
MAX_SLICE_ENTRIES, MAX_STREAMED_SLICE_ENTRIES = 1 << 22, 1 << 20
# With 2 partitions per thread, a thread can lead its neighbour by a step. A few threads get more,
# because they exchange n_t only between partitions.
MIN_PARTITIONS_PER_THREAD, MIN_PARTITIONS = 2, 8
_GREEDY_ITEMS_PER_BIN = 64


@dataclass(frozen=True)
class Slices:
    """A vocabulary partition. Each slice has consecutive table keys, so it spans few servers.

    A partition consists of units of work. A unit is a word or, for a very frequent word, one
    of `count` equal parts of its tokens, which has its own replica of the word's row.
    """

    words: np.ndarray  # the word id of each table key
    keys: np.ndarray  # the table key of each word id
    starts: np.ndarray  # each slice's first key
    partition_count: int  # per slice
    # The columns: table key; the row within the slice, or ~replica; the part's index; `count`.
    units: np.ndarray
    unit_starts: np.ndarray  # each partition's first unit, slice by slice
    replica_sources: list[np.ndarray]  # for each slice, the row that each replica copies

    def __len__(self) -> int:
        return len(self.starts) - 1

    def get_keys(self, index: int) -> np.ndarray:
        return np.arange(self.starts[index], self.starts[index + 1])

    def get_words(self, index: int) -> np.ndarray:
        return self.words[self.starts[index] : self.starts[index + 1]]


def has_local_table(partition: WorkPartition) -> bool:
    """Return whether the only worker updates the table in place, without pulls and pushes."""
    return partition.worker_count == 1 and not partition.is_distributed


def count_slices(table_entry_count: int, partition: WorkPartition) -> int:
    if has_local_table(partition):
        return 1
    limit = MAX_SLICE_ENTRIES if partition.block_count == 1 else MAX_STREAMED_SLICE_ENTRIES
    worker_count, limit = partition.worker_count, limit * max(partition.thread_count // 4, 1)
    return worker_count * max(
        MIN_SLICES_PER_WORKER, -(-table_entry_count // (limit * worker_count))
    )


def count_partitions(thread_count: int) -> int:
    per_thread = max(MIN_PARTITIONS_PER_THREAD, -(-MIN_PARTITIONS // thread_count))
    return thread_count * per_thread if thread_count > 1 else 1


def _assign_bins(loads: np.ndarray, bin_count: int) -> np.ndarray:
    """Return a bin for each of the descending `loads`, with equal loads and item counts."""
    # Small items are assigned in zigzag order; large items go to the least loaded bin.
    phase = np.arange(len(loads)) % (2 * bin_count)
    bins = np.minimum(phase, 2 * bin_count - 1 - phase)
    heap = [(0, index) for index in range(bin_count)]
    for item, load in enumerate(loads[: _GREEDY_ITEMS_PER_BIN * bin_count].tolist()):
        bin_load, bins[item] = least_loaded = heap[0]
        heapq.heapreplace(heap, (bin_load + load, least_loaded[1]))
    return bins


def make_slices(
    word_counts: np.ndarray,
    slice_count: int,
    thread_count: int = 1,
    min_units: int = 1,
    is_dense: np.ndarray | bool = False,
) -> Slices:
    """Partition the words, sorted by descending count, into slices of equal tokens and bytes.

    With several threads, each word that `is_dense` is split until it has at most 1 / `min_units` of
    a partition's tokens. Otherwise it would serialize the threads.
    """
    partition_count, slice_indices = (
        count_partitions(thread_count),
        _assign_bins(word_counts, slice_count),
    )
    max_load = word_counts.sum() / (slice_count * partition_count * min_units)
    is_split = is_dense & (word_counts > max(max_load, 1)) & (thread_count > 1)
    part_counts = np.where(is_split, np.ceil(word_counts / max(max_load, 1)), 1).astype(np.int64)
    words = np.argsort(slice_indices, kind="stable")
    starts = compute_offsets(np.bincount(slice_indices, minlength=slice_count))
    units, unit_counts, replica_sources = [], [], []
    for start, slice_words in zip(starts, np.split(words, starts[1:-1]), strict=False):
        counts = part_counts[slice_words]
        unit_words = np.repeat(np.arange(len(counts)), counts)  # each unit's index in `slice_words`
        part_indices = concatenate_ranges(np.zeros_like(counts), counts)
        loads = (word_counts[slice_words] / counts)[unit_words]
        by_load = np.argsort(-loads, kind="stable")
        partitions = _assign_bins(loads[by_load], partition_count)
        order = by_load[np.argsort(partitions, kind="stable")]
        unit_words, part_indices = unit_words[order], part_indices[order]
        # Rows are in partition order, so that threads rarely write to the same cache line.
        row_words = unit_words[part_indices == 0]
        rows, is_replica = np.argsort(row_words)[unit_words], counts[unit_words] > 1
        slice_words[:] = slice_words[row_words]
        replica_sources.append(rows[is_replica])
        targets = np.where(is_replica, ~(is_replica.cumsum() - 1), rows)
        units.append(np.column_stack([start + rows, targets, part_indices, counts[unit_words]]))
        unit_counts.append(np.bincount(partitions, minlength=partition_count))
    keys = np.empty(len(words), np.uint32)
    keys[words] = np.arange(len(words))
    unit_starts = compute_offsets(np.concatenate(unit_counts))
    return Slices(
        words, keys, starts, partition_count, np.vstack(units), unit_starts, replica_sources
    )
