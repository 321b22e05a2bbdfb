"""Averaging n_wt over the final passes. Each worker averages a subset of the slices."""

from collections.abc import Iterable, Iterator

import numpy as np

from topicmill.kernels.count_rows import SparseRows, allocate_sparse_rows, sum_rows, trim_rows
from topicmill.workers.base import KeyedRaggedArray, SnapshotReader
from topicmill.workers.spill_store import Slot, SpillStore


class CountAverager:
    """The counts of the key ranges `chunks`, summed over the passes that the model averages.

    `words` has the word id of each table key. Threads may update different chunks concurrently.
    """

    def __init__(
        self, words: np.ndarray, chunks: Iterable[range], width: int, spill_store: SpillStore
    ) -> None:
        self._words, self._width, self.pass_count = words, width, 0
        self._slots: dict[range, Slot[SparseRows]] = {
            chunk: spill_store.create_slot() for chunk in chunks if chunk
        }

    def _get_words(self, chunk: range) -> np.ndarray:
        return self._words[chunk.start : chunk.stop]

    def add(self, chunk: range, rows: SparseRows) -> None:
        row_count, slot = len(chunk), self._slots[chunk]
        sums = slot.get() if self.pass_count else allocate_sparse_rows(row_count, 0, np.int64)
        out = allocate_sparse_rows(row_count, len(sums.values) + len(rows.values), np.int64)
        sum_rows(sums, rows, np.zeros(self._width, np.int64), out)
        slot.put(trim_rows(out))

    def iterate_chunks(self) -> Iterator[KeyedRaggedArray]:
        """Yield the sums for a snapshot, after an empty chunk that defines the dtypes."""
        starts, *fields = trim_rows(allocate_sparse_rows(0, 0, np.int64))
        yield KeyedRaggedArray(self._words[:0], starts, tuple(fields))
        for chunk, slot in self._slots.items():
            starts, *fields = slot.get()
            yield KeyedRaggedArray(self._get_words(chunk), starts, tuple(fields))

    def restore(self, snapshot: SnapshotReader) -> None:
        self.pass_count = snapshot.metadata["summed"]
        for chunk, slot in self._slots.items():
            slot.put(snapshot.read_keys("sums", self._get_words(chunk)).rows)
