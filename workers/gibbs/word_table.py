"""A worker's access to n_wt: one copy of a slice's rows, which all its threads share."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, starmap
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from topicmill.common.thread_pool import ThreadPool
from topicmill.kernels import count_rows
from topicmill.kernels.count_rows import CountRows, SparseRows
from topicmill.kernels.counters import abort_counters, create_counters
from topicmill.kernels.gibbs.rotation import Rotation
from topicmill.kernels.gibbs.transfer import Transfer
from topicmill.kernels.ragged import compute_balanced_cuts, compute_offsets
from topicmill.ps.blocks import slice_block
from topicmill.ps.client import Client
from topicmill.ps.schedules import SliceScheduler
from topicmill.ps.stores import CountStore
from topicmill.workers.gibbs.samplers import MAX_CHUNK_ENTRIES

if TYPE_CHECKING:
    from topicmill.workers.gibbs.plan import GibbsPlan

# The target number of exchanges of n_t between the threads. Very many topics get fewer.
EPOCHS_PER_SWEEP, MAX_EPOCH_CELLS = 32, 1 << 22
_NO_KEYS = np.zeros(0, np.int64)
# Arguments: the slice index, the first four fields of a `SliceStep`, and the thread index.
SliceTask = Callable[[int, tuple[Rotation, Transfer, CountRows, CountRows], int], None]


def compute_epoch_length(partition_count: int, slice_count: int, n_topics: int) -> int:
    """Return the number of rotation steps between a rank's exchanges of n_t."""
    epoch_count = max(min(EPOCHS_PER_SWEEP / slice_count, MAX_EPOCH_CELLS / n_topics), 1)
    return int(np.ceil(partition_count / epoch_count))


class WordTable:
    """In one process the threads update the store itself, and otherwise a pulled working copy."""

    def __init__(self, plan: "GibbsPlan", client: Client, pool: ThreadPool) -> None:
        self._slices, self._pool, self._dtype = plan.slices, pool, plan.shape.count_dtype
        self._width = width = plan.settings.n_topics
        slices, block_count = plan.slices, plan.partition.block_count
        self._scheduler = SliceScheduler(
            client, "n_wt", "n_t", plan.consistency, block_count, plan.totals_row_count
        )
        store = client.get_table("n_wt").get_local_store() if len(slices) == 1 else None
        self._store, totals = cast("CountStore | None", store), plan.row_totals[slices.words]
        self._entry_starts = compute_offsets(np.minimum(totals, width))  # upper bounds
        if self._store:
            self._rows = [self._store.rows]
        else:  # all slices share the cells, which are zeros between slices
            lengths = np.split(
                count_rows.compute_row_cell_counts(totals, width), slices.starts[1:-1]
            )
            cells: np.ndarray = np.zeros(max(map(np.sum, lengths)), self._dtype)
            self._rows = [CountRows(compute_offsets(part), cells, width) for part in lengths]
        self._thread_ranges = list(starmap(self._split_among_threads, pairwise(slices.starts)))
        capacity = 0 if self._store else max(offsets[-1] for _, offsets in self._thread_ranges)
        row_count = np.diff(slices.starts).max() + pool.thread_count
        self._buffer = count_rows.allocate_sparse_rows(row_count, capacity, self._dtype)
        replica_count = max(map(len, slices.replica_sources))
        replica_totals = np.full(replica_count, width)
        self._replicas = count_rows.allocate_count_rows(replica_totals, width, self._dtype)
        self._epoch_length = compute_epoch_length(slices.partition_count, len(slices), width)
        epoch_count = -(-slices.partition_count // self._epoch_length)
        self._counters = create_counters(pool.thread_count + epoch_count + 1)
        self._total_deltas = np.zeros((epoch_count, width), np.int64)

    def split_keys(self, is_used: np.ndarray) -> list[np.ndarray]:
        """Return the keys to pull from each slice, given a flag for each table key."""
        if self._store:
            return [_NO_KEYS]
        keys = np.flatnonzero(is_used)
        return np.split(keys, keys.searchsorted(self._slices.starts[1:-1]))

    def process_slices(self, keys: list[np.ndarray], task: SliceTask) -> None:
        """Run `task` on all threads for each slice, and push the changes of `keys`. Collective."""
        self._scheduler.process_slices(keys, partial(self._process_slice, keys, task))

    def apply_pending_pushes(self) -> None:
        """Sweep no keys, which completes a clock under every consistency schedule. Collective."""
        self._scheduler.process_slices([_NO_KEYS] * len(self._slices), lambda _, rows, __: rows)

    def _create_transfer(self, index: int, keys: np.ndarray, pulled: SparseRows) -> Transfer:
        (cuts, buffer_starts), slices = self._thread_ranges[index], self._slices
        capacity = buffer_starts[-1] if len(keys) else 0
        return Transfer(
            self._pool.thread_count, slices.replica_sources[index], keys - slices.starts[index],
            pulled, keys.searchsorted(cuts), buffer_starts, self._buffer,
            count_rows.allocate_sparse_rows(len(keys), capacity, self._dtype),
        )  # fmt: skip

    def _split_among_threads(self, first_key: int, end_key: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each thread's first key, and its offset in a buffer for the deltas of the keys."""
        starts, thread_count = self._entry_starts[first_key : end_key + 1], self._pool.thread_count
        cuts = np.array(compute_balanced_cuts(starts, thread_count))
        # A row's deltas have at most twice its entries, and a kernel writes one entry more.
        return first_key + cuts, 2 * (starts[cuts] - starts[0]) + np.arange(thread_count + 1)

    def _process_slice(
        self, keys: list[np.ndarray], task: SliceTask, index: int, pulled: Any, totals: np.ndarray
    ) -> SparseRows:
        transfer, pool = self._create_transfer(index, keys[index], pulled), self._pool
        self._counters[:, 0] = self._total_deltas[:] = 0
        sizes = pool.thread_count, self._slices.partition_count, self._epoch_length
        rotation = Rotation(*sizes, self._counters, totals, self._total_deltas)
        shared_fields = rotation, transfer, self._rows[index], self._replicas
        pool.run(partial(task, index, shared_fields), partial(abort_counters, self._counters))
        totals[: self._width] += self._total_deltas.sum(axis=0)
        return count_rows.trim_rows(transfer.deltas)

    def split_into_chunks(self, index: int) -> list[range]:
        """Split a slice into key ranges of bounded size, equally many for each thread."""
        first, last = self._slices.starts[index : index + 2]
        starts, thread_count = self._entry_starts[first : last + 1], self._pool.thread_count
        chunks_per_thread = (starts[-1] - starts[0]) // (MAX_CHUNK_ENTRIES * thread_count) + 1
        cuts = compute_balanced_cuts(starts, chunks_per_thread * thread_count)
        return [range(first + start, first + stop) for start, stop in pairwise(cuts)]

    def iterate_readers(
        self, indices: range, staleness: int = 0
    ) -> Iterator[Callable[[range], SparseRows]]:
        """Yield a thread-safe reader of the chunks of each slice, and prefetch the next slice."""
        if store := self._store:
            yield lambda chunk: store.read(np.arange(chunk.start, chunk.stop))
            return
        pull, slices = self._scheduler.pull, self._slices
        futures = (pull(index, slices.get_keys(index), staleness) for index in indices)
        next_future = next(futures, None)
        for index in indices:
            future, next_future = next_future, next(futures, None)
            assert future
            yield partial(_select_chunk, future.wait(), slices.starts[index])


def _select_chunk(rows: SparseRows, first_key: int, chunk: range) -> SparseRows:
    start, stop = chunk.start - first_key, chunk.stop - first_key
    return cast(SparseRows, slice_block(rows, start, stop))
