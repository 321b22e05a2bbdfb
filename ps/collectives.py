"""The server side of barriers and reductions, which checks that all workers make the same calls."""

import threading
from collections import Counter

import numpy as np

from topicmill.ps.blocks import RowBlock
from topicmill.ps.shard import Shard
from topicmill.ps.stores import Store

BARRIER_TABLE, SUM_TABLE = "barrier", "sums"  # every job has these tables


class CollectiveMismatchError(RuntimeError):
    """Two workers made different collective calls, which is a bug in the worker code."""


class CollectiveChecker:
    """Compares the workers' sequences of collective calls, across all collective tables."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._call_counts: Counter[int] = Counter()  # by worker
        # By call number, until all workers have made it: the workers so far, and their call.
        self._open_calls: dict[int, tuple[list[int], str]] = {}

    def check_call(self, worker: int, worker_count: int, call: str) -> None:
        """Raise CollectiveMismatchError if another worker's call with this number was different.

        Thread-safe, and does not wait for other workers.
        """
        with self._lock:
            self._call_counts[worker] += 1
            number = self._call_counts[worker]
            workers, expected = self._open_calls.setdefault(number, ([], call))
            if call != expected:
                raise CollectiveMismatchError(
                    f"collective call {number} is {expected} on worker {workers[0]} but {call} on"
                    f" worker {worker}; all workers must make the same calls in the same order"
                )
            workers.append(worker)
            if len(workers) == worker_count:
                del self._open_calls[number]


class CollectiveShard(Shard):
    """The only shard of the barrier table or of a reduction table.

    Calls are checked on arrival, because workers that wait in different tables would deadlock.
    """

    def __init__(
        self, store: Store, worker_count: int, table: str, checker: CollectiveChecker
    ) -> None:
        super().__init__(store, 0, True, worker_count)
        self._worker_count, self._table, self._checker = worker_count, table, checker

    def receive(self, worker: int, keys: np.ndarray, deltas: RowBlock) -> None:
        """Check a reduction's table and shape, then proceed as `Shard.receive`."""
        call = f"a reduction in table {self._table!r} of shape {deltas[0].shape}"
        self._checker.check_call(worker, self._worker_count, call)
        super().receive(worker, keys, deltas)

    def clock(self, worker: int) -> None:
        """Check a barrier, which pushes nothing, then proceed as `Shard.clock`."""
        if self._table == BARRIER_TABLE:
            self._checker.check_call(worker, self._worker_count, "a barrier")
        super().clock(worker)
