"""A worker's access to the parts of the Φ table: directly in one process, otherwise by messages."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from topicmill.common.thread_pool import ThreadPool
from topicmill.kernels.float_rows import FloatRows, ReusableBuffer
from topicmill.kernels.simd import allocate_aligned_zeros
from topicmill.models.em.m_step_protocol import PhiRequest
from topicmill.models.em.phi_store import PhiStore
from topicmill.ps.blocks import slice_block
from topicmill.ps.client import Table

KeySpan = tuple[int, int, int]  # a part's index, and the bounds of its keys in a sorted key array


class PartRows(NamedTuple):
    """The rows `indices` of `rows`. Read them inside `with guard`, before the next request."""

    rows: FloatRows
    indices: np.ndarray
    guard: AbstractContextManager[Any]


class LocalParts:
    """Stores in this process. The pool's threads use different ones at a time, without copies."""

    def __init__(self, stores: list[PhiStore], pool: ThreadPool) -> None:
        self._stores, self._pool, self._count_buffer = stores, pool, ReusableBuffer()
        self._pending_counts: dict[int, tuple[np.ndarray, FloatRows]] = {}  # by part index

    def read_rows(self, keys: np.ndarray, spans: list[KeySpan]) -> list[PartRows]:
        stores = self._stores
        return [
            PartRows(stores[i].rows, keys[start:stop] - stores[i].keys.start, stores[i].buffer)
            for i, start, stop in spans
        ]

    def _add_pending_counts(self, index: int) -> None:
        if pending := self._pending_counts.pop(index, None):
            keys, counts = pending
            self._stores[index].add(keys - self._stores[index].keys.start, counts)

    def allocate_counts(self, size: int) -> np.ndarray:
        self._pool.map(self._add_pending_counts, [*self._pending_counts])
        return self._count_buffer.get_array(size)

    def add_counts(self, keys: np.ndarray, spans: list[KeySpan], counts: FloatRows) -> None:
        """Defer the addition to each part's next request, which saves waking the threads."""
        for index, start, stop in spans:
            rows = FloatRows(counts.starts[start : stop + 1], counts.cells)
            self._pending_counts[index] = keys[start:stop], rows

    def execute_requests(self, requests: dict[int, PhiRequest]) -> list[np.ndarray]:
        def execute_request(index: int) -> np.ndarray:
            self._add_pending_counts(index)
            return self._stores[index].execute_request(requests[index])

        return self._pool.map(execute_request, [*requests])


class RemoteParts:
    """Stores on server ranks. No method uses the pool, so all can overlap an E-step."""

    def __init__(self, tables: list[Table]) -> None:
        self._tables = tables

    def read_rows(self, keys: np.ndarray, spans: list[KeySpan]) -> list[PartRows]:
        """Block until all workers have added as many batches as this one, and pull the rows."""
        futures = [self._tables[index].pull(keys[start:stop]) for index, start, stop in spans]
        return [
            PartRows(future.wait(), np.arange(stop - start), nullcontext())
            for future, (_, start, stop) in zip(futures, spans, strict=True)
        ]

    def allocate_counts(self, size: int) -> np.ndarray:
        """Return cells for `add_counts`, which takes ownership of them."""
        return allocate_aligned_zeros(size, np.float32)

    def add_counts(self, keys: np.ndarray, spans: list[KeySpan], counts: FloatRows) -> None:
        """Push a batch's counts and advance every part's clock, without waiting for workers."""
        bounds = {index: (start, stop) for index, start, stop in spans}
        for index, table in enumerate(self._tables):
            if index in bounds:
                start, stop = bounds[index]
                table.push(keys[start:stop], slice_block(counts, start, stop), copy=False)
            table.clock()

    def execute_requests(self, requests: dict[int, PhiRequest]) -> list[np.ndarray]:
        """Return each part's response, once all workers have added as many batches as this one."""
        encoded = {index: request.encode() for index, request in requests.items()}
        futures = [self._tables[i].call(opcode, *arrays) for i, (opcode, arrays) in encoded.items()]
        return [future.wait() for future in futures]


def open_parts(tables: list[Table], pool: ThreadPool) -> LocalParts | RemoteParts:
    stores = [store for table in tables if isinstance(store := table.get_local_store(), PhiStore)]
    return LocalParts(stores, pool) if stores else RemoteParts(tables)
