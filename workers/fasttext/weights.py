"""The rows that one rank holds: its resident rows and, during a round, the paged rows in use."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from topicmill.common.hdf5 import CHUNK_LENGTH
from topicmill.common.thread_pool import ThreadPool
from topicmill.kernels.fasttext.layers import CLEAN, TOUCHED, Layer
from topicmill.kernels.fasttext.merging import TableRows
from topicmill.kernels.simd import allocate_aligned_zeros
from topicmill.ps.client import Client
from topicmill.workers.fasttext.exchange import PAGED_TABLE, PagedTable, ReplicaTable
from topicmill.workers.fasttext.initial_weights import InitialWeights
from topicmill.workers.fasttext.merge_schedule import compute_merge_schedule

if TYPE_CHECKING:
    from topicmill.workers.fasttext.plan import SgdPlan

R = TypeVar("R")
CHUNK_CELLS = 2 * CHUNK_LENGTH  # the unit of initializing, saving and loading rows
_SPARE_CAPACITY = 4  # as a multiple of a round's paged rows. Unused pages take no memory


def _interleave_rows(rows: np.ndarray) -> np.ndarray:
    """Reorder runs of 64 rows, so that all key ranges have about the same traffic."""
    return rows[np.argsort((np.arange(len(rows)) // 64 % 251).astype(np.uint8), kind="stable")]


class RankWeights:
    """`layer` has the resident rows, followed by the paged rows or by the threads' private copies.

    Without paging, a row's slot is its index. Only the pool's thread 0 may call the methods.
    """

    def __init__(self, plan: "SgdPlan", client: Client, pool: ThreadPool) -> None:
        self._plan, self._client, self._pool = plan, client, pool
        self._chunk_size = CHUNK_CELLS // plan.hyperparameters.dim
        copy_count = len(plan.thread_local_rows) * pool.thread_count
        extra_count = (
            _SPARE_CAPACITY * int(plan.estimate_paged_rows(plan.round_tokens)) + copy_count
        )
        self.layer = Layer(self._allocate_weights(extra_count), plan.rows.width)
        self._replicas: ReplicaTable | None = None
        self._paged: PagedTable | None = None
        if plan.is_replicated or plan.is_paged:
            self._create_tables()
        self._load_rows()

    def _allocate_weights(self, extra_count: int) -> np.ndarray:
        width = self._plan.rows.width
        cell_count = (self._plan.resident_count + extra_count) * width
        return allocate_aligned_zeros(cell_count, np.float32).reshape(-1, width)

    def _create_tables(self) -> None:
        plan, client, pool, size = self._plan, self._client, self._pool, self._plan.rows.size
        resident, paged, slots = np.arange(size, dtype=np.int32), np.zeros(0, np.int32), None
        if plan.is_paged:
            ranked = np.argsort(-plan.rows.compute_expected_steps(), kind="stable").astype(np.int32)
            resident, paged = map(np.sort, np.split(ranked, [plan.resident_count]))
            slots = np.full(size, plan.resident_count, np.int32)
            slots[resident] = np.arange(len(resident))
        self.layer = self.layer._replace(slots=slots, marks=np.zeros(size, np.uint8))
        periods, gains = compute_merge_schedule(
            plan.rows, client.worker_count, plan.rounds_per_pass, paged
        )

        def describe_table(rows: np.ndarray) -> tuple[list[int], TableRows]:
            return plan.list_part_cuts(len(rows)), TableRows(rows, periods[rows] - 1, gains[rows])

        if plan.is_replicated:
            cuts, rows = describe_table(_interleave_rows(resident))
            self._replicas = ReplicaTable(
                client, pool, cuts, rows, plan.clock_bytes / plan.record_bytes
            )
        if plan.is_paged:
            self._paged = PagedTable(client, pool, PAGED_TABLE, *describe_table(paged))

    def _split_into_batches(self, span: range, batch_size: int) -> Iterator[list[range]]:
        """Cut `span` into chunks, and yield `batch_size` of them at a time."""
        starts = span[:: self._chunk_size]
        for first in range(0, len(starts), batch_size):
            batch = starts[first : first + batch_size]
            yield [range(start, min(start + self._chunk_size, span.stop)) for start in batch]

    def _load_rows(self) -> None:
        """Initialize the rows, or read them from the snapshot. Each rank loads its share."""
        plan, client, snapshot = self._plan, self._client, self._plan.task.snapshot

        def read_snapshot_rows(span: range, values: np.ndarray) -> None:
            assert snapshot
            (cells,) = snapshot.read_keys("rows", np.arange(span.start, span.stop)).fields
            values[:] = cells.reshape(values.shape)

        fill_rows = (
            read_snapshot_rows if snapshot else InitialWeights(plan.rows, plan.seed).fill_rows
        )
        batch_size = plan.partition.total_thread_count if self._paged else plan.rows.size
        for batch in self._split_into_batches(range(plan.rows.size), batch_size):
            share = batch[client.worker_index :: client.worker_count]
            self._pool.map(lambda span: self._load_chunk(span, fill_rows), share)
            if self._paged:  # the servers buffer the pushes of a clock, so no rank may run ahead
                self._paged.clock()
                self._paged.pull_rows(np.zeros(0, np.int64), self.layer.weights)
        if self._replicas:
            self._replicas.broadcast_rows(self.layer)

    def _load_chunk(self, span: range, fill_rows: Callable[[range, np.ndarray], None]) -> None:
        (weights, width, slots, marks), dim = self.layer, self._plan.hyperparameters.dim
        rows = slice(span.start, span.stop)
        values = weights[rows, :dim] if slots is None else np.zeros((len(span), dim), np.float32)
        fill_rows(span, values)
        if len(marks):
            is_nonzero = values.any(axis=1)  # the servers and the other ranks start with zeros
            marks[rows] = is_nonzero * TOUCHED
        if self._paged and slots is not None:
            is_resident = slots[rows] < self._plan.resident_count
            weights[slots[rows][is_resident], :dim] = values[is_resident]
            indices = np.flatnonzero(is_nonzero & ~is_resident)
            marks[span.start + indices] = CLEAN
            self._paged.push_initial_rows(span.start + indices, values[indices], width)

    def pull_marked_rows(self) -> None:
        """Fetch the paged rows that are marked, and clear their marks. May replace `layer`."""
        assert self._paged
        assert self.layer.slots is not None
        keys, first_slot = self._paged.select_touched_keys(self.layer), self._plan.resident_count
        rows = self._paged.rows.rows[keys]
        self.layer.slots[rows], self.layer.marks[rows] = first_slot + np.arange(len(keys)), CLEAN
        if first_slot + len(keys) > len(self.layer.weights):  # after an unusually long document
            weights = self._allocate_weights(_SPARE_CAPACITY * len(keys))
            weights[:first_slot] = self.layer.weights[:first_slot]
            self.layer = self.layer._replace(weights=weights)
        self._paged.pull_rows(keys, self.layer.weights[first_slot:])

    def push_paged_rows(self) -> None:
        """Send the paged rows that training has touched. Collective, but does not block."""
        assert self._paged
        self._paged.push_touched_rows(self.layer)
        self._paged.clock()

    def merge_due_rows(self, round_index: int) -> None:
        """Merge the resident rows that are scheduled for `round_index`. Collective."""
        if self._replicas:
            self._replicas.merge_due_rows(self.layer, round_index)

    def synchronize_replicas(self) -> None:
        """Make the resident rows identical on all ranks. Collective."""
        if self._replicas:
            self._replicas.synchronize_replicas(self.layer)

    def map_chunks(self, convert: Callable[[range, np.ndarray], R], span: range) -> Iterator[R]:
        """Yield `convert(rows, values)` for the chunks of `span`, computed on the pool.

        `values` is a contiguous array of shape (len(rows), dim). The replicas must be synchronized.
        """
        dim = self._plan.hyperparameters.dim
        for batch in self._split_into_batches(span, self._pool.thread_count):
            first, values = batch[0].start, self._read_rows(range(batch[0].start, batch[-1].stop))
            chunks = [(rows, values[rows.start - first :][: len(rows), :dim]) for rows in batch]
            yield from self._pool.map(lambda chunk: convert(chunk[0], chunk[1].copy()), chunks)

    def _read_rows(self, span: range) -> np.ndarray:
        weights, width, slots, _ = self.layer
        if not self._paged or slots is None:
            return weights[span.start : span.stop]
        slots = slots[span.start : span.stop]
        is_paged = slots >= self._plan.resident_count
        keys = self._paged.rows.rows.searchsorted(np.int32(span.start)) + np.arange(is_paged.sum())
        self._paged.pull_rows(keys, paged_values := np.empty((len(keys), width), np.float32))
        values = np.empty((len(span), width), np.float32)
        values[is_paged], values[~is_paged] = paged_values, weights[slots[~is_paged]]
        return values
