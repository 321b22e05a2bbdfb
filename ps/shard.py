"""One server's key range of a table, and the clocks that determine when a pull is answered."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import numpy as np

from topicmill.ps.blocks import RowBlock, copy_block
from topicmill.ps.stores import Store

Reader = Callable[[], RowBlock]
Reply = Future[Reader]
# The clock that all workers have reached, and the number of workers that have passed it.
ClockState = tuple[int, int]
_Responder = Callable[[], Reader]  # called under the lock, once the request's ClockState is reached


class Shard:
    """Thread-safe. Methods block only on the shard's lock, never on another worker's clock."""

    def __init__(self, store: Store, first_key: int, ordered: bool, worker_count: int) -> None:
        self._store, self._first_key, self._is_ordered = store, first_key, ordered
        self._lock = threading.Lock()
        self._clocks = [0] * worker_count
        self._min_clock = 0
        self._reached_counts: Counter[int] = Counter()  # workers, for each clock above the minimum
        self._pushes: dict[int, list[tuple[int, np.ndarray, RowBlock]]] = defaultdict(list)
        self._requests: dict[ClockState, list[tuple[_Responder, Reply]]] = defaultdict(list)
        self._is_closed = False

    @property
    def _state(self) -> ClockState:
        return self._min_clock, self._reached_counts[self._min_clock + 1]

    def get_local_store(self) -> Store | None:
        """Return the store if there is only one worker, which then needs no lock."""
        return self._store if len(self._clocks) == 1 else None

    def pull(self, keys: np.ndarray, min_state: ClockState) -> Reply:
        """Return a future that completes at `min_state`, with a function that returns the rows.

        The shard references `keys` until then. The caller owns the rows.
        """
        eager = partial(self._read_eagerly, keys)
        # A deferred unordered read runs in the requesting thread, not in the one that clocks.
        reader = partial(self._run_locked, self._store.read, keys - self._first_key)
        return self._submit(min_state, eager, eager if self._is_ordered else lambda: reader)

    def call(self, opcode: int, arguments: list[np.ndarray], min_state: ClockState) -> Reply:
        """Return a future that completes at `min_state`, with a function that runs `Store.call`.

        The shard references `arguments` without copying them.
        """
        reader = partial(self._run_locked, self._store.call, opcode, arguments)
        return self._submit(min_state, lambda: reader, lambda: reader)

    def _submit(self, min_state: ClockState, immediate: _Responder, deferred: _Responder) -> Reply:
        reply: Reply = Future()
        with self._lock:
            if self._is_closed:
                reply.cancel()
            elif min_state > self._state:
                self._requests[min_state].append((deferred, reply))
            else:
                reply.set_result(immediate())
        return reply

    def wait_for_send_capacity(self) -> None:
        """Return immediately: a push within one process is never in flight."""

    def push(self, worker: int, keys: np.ndarray, deltas: RowBlock, copy: bool = True) -> None:
        """Like `receive`, but if `copy` is true, the caller may reuse its arrays on return."""
        self.receive(worker, keys, copy_block(deltas) if copy and self._is_ordered else deltas)

    def receive(self, worker: int, keys: np.ndarray, deltas: RowBlock) -> None:
        """Take ownership of `deltas`, and apply them: at once, or if ordered, after their clock."""
        with self._lock:
            if self._is_ordered:
                self._pushes[self._clocks[worker]].append((worker, keys - self._first_key, deltas))
            else:
                self._store.add(keys - self._first_key, deltas)

    def clock(self, worker: int) -> None:
        """Increment the worker's clock, and complete the requests that waited for that.

        If the minimum clock advances, buffered pushes are applied first, in worker order.
        """
        with self._lock:
            self._clocks[worker] += 1
            self._reached_counts[self._clocks[worker]] += 1
            if self._reached_counts[self._min_clock + 1] == len(self._clocks):
                self._advance_min_clock()
            ready = [self._requests.pop(key) for key in [*self._requests] if key <= self._state]
            results = [(reply, respond()) for requests in ready for respond, reply in requests]
        for reply, reader in results:
            reply.set_result(reader)

    def close(self) -> None:
        """Cancel pending and future requests, so that no worker waits for one that has failed."""
        with self._lock:
            self._is_closed = True
            while self._requests:
                for _, reply in self._requests.popitem()[1]:
                    reply.cancel()

    def _advance_min_clock(self) -> None:
        for _, keys, deltas in sorted(self._pushes.pop(self._min_clock, []), key=lambda p: p[0]):
            self._store.add(keys, deltas)
        self._store.advance_clock()
        self._min_clock += 1
        del self._reached_counts[self._min_clock]

    def _read_eagerly(self, keys: np.ndarray) -> Reader:
        rows = self._store.read(keys - self._first_key)
        return lambda: rows

    def _run_locked(self, function: Callable[..., RowBlock], *arguments: object) -> RowBlock:
        with self._lock:
            return function(*arguments)
