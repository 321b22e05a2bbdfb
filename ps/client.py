"""A worker's interface to the tables, which is the same for every transport.

Any of the worker's threads may pull, push, call and wait. `Table.clock` must not overlap another
call on the same `Table`, and only one thread makes the collective calls. Each shard handles a
worker's requests in the order in which they were made. There is no ordering between shards, even on
one server, or between workers except through clocks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from topicmill.ps.blocks import RowBlock, block_to_arrays, concatenate_blocks, slice_block
from topicmill.ps.collectives import BARRIER_TABLE, SUM_TABLE
from topicmill.ps.meter import Meter
from topicmill.ps.shard import ClockState, Reply
from topicmill.ps.stores import Store

SINGLE_ROW_KEYS = np.zeros(1, np.int64)
# Bounds a worker's pushes in flight and a server's unprocessed messages, to within one push.
QUEUED_BYTES_PER_THREAD = 16 << 20


class ShardLink(Protocol):
    """A `Shard` in this process or a `RemoteShard` proxy. Those classes document the calls."""

    def pull(self, keys: np.ndarray, min_state: ClockState) -> Reply: ...
    def call(self, opcode: int, arguments: list[np.ndarray], min_state: ClockState) -> Reply: ...
    def push(self, worker: int, keys: np.ndarray, deltas: RowBlock, copy: bool) -> None: ...
    def clock(self, worker: int) -> None: ...
    def wait_for_send_capacity(self) -> None: ...
    def get_local_store(self) -> Store | None: ...


ShardRoutes = dict[tuple[str, int], list[tuple[range, ShardLink]]]  # by table name and part index


@dataclass(frozen=True)
class ResponseFuture:
    """The pending result of `Table.pull` or `Table.call`."""

    replies: list[Reply]
    table_name: str
    meter: Meter

    def wait(self) -> Any:
        """Block until every shard has replied, and return the rows in the order of their keys.

        The caller owns the returned arrays. Call this once: in one process, a second call may
        repeat the read or the `Store.call`. Raises CancelledError if the shards were closed.
        Any thread may call it, concurrently with waits for other futures.
        """
        with self.meter.measure_shared_span("wait", self.table_name):
            readers = [reply.result() for reply in self.replies]
        blocks = [read() for read in readers]
        for block in blocks:
            self.meter.record_message("received", block_to_arrays(block))
        return concatenate_blocks(blocks)


class Table:
    """One part of a table, with this worker's clock for it. Keys are ascending int64 arrays."""

    def __init__(
        self, name: str, shards: list[tuple[range, ShardLink]], worker_index: int, meter: Meter
    ) -> None:
        self._name, self._worker_index, self._meter, self._clock = name, worker_index, meter, 0
        self._first_keys = np.array([keys.start for keys, _ in shards])
        self._shards = [shard for _, shard in shards]

    def _split_keys(self, keys: np.ndarray) -> list[tuple[ShardLink, int, int]]:
        bounds = [*keys.searchsorted(self._first_keys).tolist(), len(keys)]
        return list(zip(self._shards, bounds, bounds[1:], strict=False))

    def get_local_store(self) -> Store | None:
        """Return the store if it holds this whole part, in this process, for a single worker.

        The worker may then read and update it directly, while it has no pull or call pending.
        Keys are relative to the part's first key. Sends no message.
        """
        return self._shards[0].get_local_store() if len(self._shards) == 1 else None

    def pull(self, keys: np.ndarray, lag: int = 0, ahead_count: int = 0) -> ResponseFuture:
        """Request the rows of `keys`, without blocking.

        A shard replies once every worker has reached this worker's clock minus `lag`, and
        `ahead_count` workers have passed that value. In an unordered table, the rows include all
        of this worker's earlier pushes; in an ordered table, only the pushes of clocks that every
        worker has completed. Do not modify `keys` until `wait` has returned.
        """
        replies = []
        for shard, start, stop in self._split_keys(keys):
            self._meter.record_message("sent", [keys[start:stop]])
            replies.append(shard.pull(keys[start:stop], (self._clock - lag, ahead_count)))
        return ResponseFuture(replies, self._name, self._meter)

    def push(self, keys: np.ndarray, deltas: RowBlock, copy: bool = True) -> None:
        """Send one row of `deltas` for each key, as part of this worker's current clock.

        Blocks while the rank's pushes in flight exceed QUEUED_BYTES_PER_THREAD for each thread, but
        never waits for another worker's clock. `TableSpec.ordered` determines when the deltas take
        effect.

        The caller may reuse both arguments on return, unless `copy` is false: the table then owns
        `deltas`, which the caller must never access again, and `keys` must stay unmodified.
        """
        with self._meter.measure_shared_span("wait", "to send"):
            self._shards[0].wait_for_send_capacity()  # all shards share the rank's limit
        for shard, start, stop in self._split_keys(keys):
            if start < stop:
                block = slice_block(deltas, start, stop)
                self._meter.record_message("sent", [keys[start:stop], *block_to_arrays(block)])
                shard.push(self._worker_index, keys[start:stop], block, copy)

    def call(self, opcode: int, *arguments: np.ndarray) -> ResponseFuture:
        """Request `Store.call` on a part that has one shard, without blocking.

        It runs once every worker has reached this worker's clock: on the server rank or, in one
        process, inside `wait`. Do not modify `arguments` until `wait` has returned.
        """
        (shard,) = self._shards
        self._meter.record_message("sent", list(arguments))
        reply = shard.call(opcode, list(arguments), (self._clock, 0))
        return ResponseFuture([reply], self._name, self._meter)

    def clock(self) -> None:
        """Complete this worker's current clock, after all its earlier pushes.

        Does not wait for other workers. In one process, the last worker to complete a clock
        applies an ordered table's pushes before it returns.
        """
        self._clock += 1
        for shard in self._shards:
            self._meter.record_message("sent", [])
            shard.clock(self._worker_index)


class Client:
    """One worker's tables and collective calls. A worker is a rank, with all its threads.

    All workers must make the same barriers and reductions, with the same shapes and in the same
    order. Otherwise the job fails with CollectiveMismatchError.
    """

    def __init__(
        self, routes: ShardRoutes, worker_index: int, worker_count: int, meter: Meter
    ) -> None:
        self.worker_index, self.worker_count, self.meter = worker_index, worker_count, meter
        self._tables = {key: Table(key[0], routes[key], worker_index, meter) for key in routes}

    @property
    def is_root(self) -> bool:
        """Whether this is worker 0, which runs on rank 0."""
        return self.worker_index == 0

    def get_table(self, name: str, part: int = 0) -> Table:
        """Return a part of a table. Sends no message, and always returns the same object."""
        return self._tables[name, part]

    def start_reduction(self, values: Any, table_name: str = SUM_TABLE) -> Callable[[], np.ndarray]:
        """Contribute `values`, as float64, to a reduction, without waiting for other workers.

        The returned function blocks until all have contributed, and returns an array that the
        caller owns. Contributions are combined in worker order, so every worker gets the same
        bits. Several reductions may be pending. The caller may reuse `values` on return.
        """
        table = self.get_table(table_name)
        table.push(SINGLE_ROW_KEYS, np.asarray(values, np.float64)[np.newaxis])
        table.clock()
        response = table.pull(SINGLE_ROW_KEYS)
        return lambda: response.wait()[0]

    def allreduce_sum(self, values: Any) -> np.ndarray:
        """Block until all workers have called this, and return the sum. See `start_reduction`."""
        return self.start_reduction(values)()

    def wait_at_barrier(self) -> None:
        """Block until all workers have called this.

        Pushes may still be in flight afterwards; only clocks order those.
        """
        table = self.get_table(BARRIER_TABLE)
        table.clock()
        table.pull(SINGLE_ROW_KEYS).wait()
