"""Exchanging rows with the servers. Every worker must complete the same sequence of clocks."""

from collections.abc import Callable
from itertools import pairwise
from typing import TypeVar

import numpy as np

from topicmill.common.thread_pool import ThreadPool
from topicmill.kernels.fasttext import merging
from topicmill.kernels.fasttext.layers import RESIDUAL, TOUCHED, Layer
from topicmill.kernels.fasttext.merging import TRAILER_LENGTH, TableRows
from topicmill.ps.client import Client, ResponseFuture

R = TypeVar("R")
REPLICA_TABLE, PAGED_TABLE = "replicas", "paged rows"
_EVERY_ROUND = -1
_MIN_TASK_BYTES = 1 << 19  # of memory traffic; a smaller task takes less time than waking a thread


def map_slices(
    pool: ThreadPool, task: Callable[[slice], R], item_count: int, item_bytes: int
) -> list[R]:
    """Call `task` on consecutive slices of the items, on as many threads as their size warrants."""
    task_count = min(item_count * item_bytes // _MIN_TASK_BYTES + 1, pool.thread_count)
    cuts = [item_count * index // task_count for index in range(task_count + 1)]
    return pool.map(task, [slice(*bounds) for bounds in pairwise(cuts)])


class RowTable:
    """A worker's view of all parts of a table. Keys are ascending int64 arrays."""

    def __init__(
        self, client: Client, pool: ThreadPool, name: str, cuts: list[int], rows: TableRows
    ) -> None:
        self.rows, self._pool, self._cuts = rows, pool, cuts
        self._parts = [client.get_table(name, part) for part in range(len(cuts) - 1)]

    def _split_keys(self, keys: np.ndarray) -> list[slice]:
        return [slice(*bounds) for bounds in pairwise(keys.searchsorted(self._cuts).tolist())]

    def _select_keys(
        self, layer: Layer, mark: int, round_index: int, stripe: int = 0, stripe_count: int = 1
    ) -> np.ndarray:
        """Return the keys congruent to `stripe` whose rows are due and have `mark`."""
        candidates = range(stripe, len(self.rows.rows), stripe_count)

        def select_slice(indices: slice) -> np.ndarray:
            span = candidates[indices]
            keys, bounds = np.empty(len(span), np.int64), (span.start, span.stop, span.step)
            return keys[
                : merging.select_keys(self.rows, layer.marks, mark, round_index, bounds, keys)
            ]

        return np.concatenate(map_slices(self._pool, select_slice, len(candidates), 8))

    def _push_rows(
        self, layer: Layer, keys: np.ndarray, rows: TableRows, keeps_residuals: bool
    ) -> None:
        records = np.empty((len(keys), layer.width + TRAILER_LENGTH), np.float32)

        def pack_slice(indices: slice) -> None:
            merging.pack_records(layer, rows, keys[indices], keeps_residuals, records[indices])

        map_slices(self._pool, pack_slice, len(keys), 4 * layer.width)
        self._push_records(keys, records)

    def _push_records(self, keys: np.ndarray, records: np.ndarray) -> None:
        for part, indices in zip(self._parts, self._split_keys(keys), strict=True):
            part.push(keys[indices], records[indices], copy=False)

    def clock(self) -> None:
        for part in self._parts:
            part.clock()

    def _pull_parts(self, keys: np.ndarray) -> list[tuple[slice, ResponseFuture]]:
        parts = zip(self._parts, self._split_keys(keys), strict=True)
        return [(indices, part.pull(keys[indices])) for part, indices in parts]


class ReplicaTable(RowTable):
    """The rows that every rank keeps. Each method blocks until the servers have responded.

    Training during an exchange would correct the same errors again, which is unstable.
    """

    def __init__(
        self,
        client: Client,
        pool: ThreadPool,
        cuts: list[int],
        rows: TableRows,
        max_clock_rows: float,
    ) -> None:
        super().__init__(client, pool, REPLICA_TABLE, cuts, rows)
        # A large exchange takes several clocks, whose number is odd and so coprime to the periods.
        due_count = (1 / (rows.period_masks + 1)).sum()
        self._round_clock_count = int(due_count / max_clock_rows + 1) | 1
        self._full_clock_count = int(len(rows.rows) / max_clock_rows + 1)

    def _exchange_rows(
        self, layer: Layer, mark: int, round_index: int, fixed_gain: float | None = None
    ) -> None:
        """Push the due rows that have `mark`, and receive the rows that any rank has pushed.

        With `fixed_gain`, no rank keeps a residual.
        """
        rows, is_full = self.rows, round_index == _EVERY_ROUND
        if fixed_gain is not None:
            rows = rows._replace(gains=np.full_like(rows.gains, fixed_gain))
        clock_count = self._full_clock_count if is_full else self._round_clock_count
        for stripe in range(clock_count):
            keys = self._select_keys(layer, mark, round_index, stripe, clock_count)
            self._push_rows(layer, keys, rows, keeps_residuals=fixed_gain is None)
            self.clock()
            for _, response in self._pull_parts(keys):
                self._apply_responses(layer, response.wait())

    def _apply_responses(self, layer: Layer, responses: np.ndarray) -> None:
        def apply_slice(indices: slice) -> None:
            merging.apply_responses(layer, self.rows, responses[indices])

        map_slices(self._pool, apply_slice, len(responses), 4 * layer.width)

    def broadcast_rows(self, layer: Layer) -> None:
        """Copy the touched rows to the servers and the other ranks, which must not touch them."""
        self._exchange_rows(layer, TOUCHED, _EVERY_ROUND, fixed_gain=1)

    def merge_due_rows(self, layer: Layer, round_index: int) -> None:
        """Merge the rows that are scheduled for `round_index`, counted from the run's start."""
        self._exchange_rows(layer, TOUCHED, round_index)

    def synchronize_replicas(self, layer: Layer) -> None:
        """Make all replicas identical: merge every touched row, then discard the residuals.

        A merge can already use all of MAX_TOTAL_GAIN. Adding the mean residual would raise the
        total gain by up to 1, beyond the stability limit of 2.
        """
        self._exchange_rows(layer, TOUCHED, _EVERY_ROUND)
        self._exchange_rows(layer, RESIDUAL, _EVERY_ROUND, fixed_gain=0)


class PagedTable(RowTable):
    """The rows that stay on the servers, in the order of the model's rows."""

    def select_touched_keys(self, layer: Layer) -> np.ndarray:
        return self._select_keys(layer, TOUCHED, _EVERY_ROUND)

    def pull_rows(self, keys: np.ndarray, target: np.ndarray) -> None:
        """Block until all ranks reach this clock, and copy the rows of `keys` to `target`."""
        for indices, response in self._pull_parts(keys):
            self._copy_rows(response.wait(), target[indices])

    def _copy_rows(self, source: np.ndarray, target: np.ndarray) -> None:
        def copy_slice(indices: slice) -> None:
            target[indices] = source[indices]

        map_slices(self._pool, copy_slice, len(source), 4 * source.shape[1])

    def push_touched_rows(self, layer: Layer) -> None:
        """Send the touched rows as part of the current clock, without waiting for other ranks."""
        self._push_rows(layer, self.select_touched_keys(layer), self.rows, keeps_residuals=False)

    def push_initial_rows(self, rows: np.ndarray, values: np.ndarray, width: int) -> None:
        """Send the `values` of the model's `rows`, which no other rank sends. Thread-safe."""
        records = np.zeros((len(rows), width + TRAILER_LENGTH), np.float32)
        records[:, : values.shape[1]], records[:, -1] = values, 1
        self._push_records(self.rows.rows.searchsorted(rows.astype(np.int32)), records)
