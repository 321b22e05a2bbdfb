"""Table declarations, and the assignment of their key ranges to servers."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from topicmill.kernels.ragged import compute_balanced_cuts, compute_offsets
from topicmill.ps.collectives import BARRIER_TABLE, SUM_TABLE, CollectiveChecker, CollectiveShard
from topicmill.ps.shard import Shard
from topicmill.ps.stores import DenseStore, ReduceStore, Store


@dataclass(frozen=True)
class TableSpec:
    """The declaration of a table. The names "barrier" and "sums" are reserved.

    An ordered table applies a clock's pushes when all workers have completed that clock, in worker
    order, so the result of a pull does not depend on timing. Other tables apply pushes on arrival.
    """

    loads: np.ndarray  # each row's size, which is balanced across servers
    make_store: Callable[[range], Store]
    ordered: bool
    cuts: Sequence[int] = ()  # the first key of each part but the first; parts have separate clocks
    round_robin: bool = False  # assign entire parts to servers cyclically, ignoring `loads`
    is_collective: bool = False  # the barrier table or a reduction table


def _make_collective_spec(make_store: Callable[[range], Store]) -> TableSpec:
    # Equal loads put all collective tables on one server, where they share a CollectiveChecker.
    return TableSpec(np.ones(1, int), make_store, ordered=True, is_collective=True)


def make_reduction_spec(combine: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> TableSpec:
    """Declare a table for `Client.start_reduction`."""
    return _make_collective_spec(lambda _: ReduceStore(combine))


_BUILTIN_SPECS = {
    SUM_TABLE: make_reduction_spec(np.add),
    BARRIER_TABLE: _make_collective_spec(lambda _: DenseStore(1, 0, np.uint8)),
}


class ShardAssignment(NamedTuple):
    """The keys of one part of a table that one server stores."""

    table: str
    part: int
    server: int
    keys: range
    spec: TableSpec

    def create_shard(self, worker_count: int, checker: CollectiveChecker) -> Shard:
        """Allocate the shard in this process. All shards of a server must share `checker`."""
        store = self.spec.make_store(self.keys)
        if self.spec.is_collective:
            return CollectiveShard(store, worker_count, self.table, checker)
        return Shard(store, self.keys.start, self.spec.ordered, worker_count)


def assign_shards(specs: dict[str, TableSpec], server_count: int) -> Iterator[ShardAssignment]:
    """Yield all shards of a job, identically on every rank. Even an empty part has a shard."""
    for name, spec in (specs | _BUILTIN_SPECS).items():
        *first_keys, key_count = compute_balanced_cuts(compute_offsets(spec.loads), server_count)
        for part, (start, stop) in enumerate(pairwise([0, *spec.cuts, key_count])):
            if spec.round_robin:
                yield ShardAssignment(name, part, part % server_count, range(start, stop), spec)
                continue
            inner = first_keys[bisect_right(first_keys, start) : bisect_right(first_keys, stop - 1)]
            for shard_start, shard_stop in pairwise([start, *sorted(set(inner)), stop]):
                server = bisect_right(first_keys, shard_start) - 1
                yield ShardAssignment(name, part, server, range(shard_start, shard_stop), spec)
