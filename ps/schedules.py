"""Schedules for processing the slices of a table. See docs/reference/internals.md."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from topicmill.ps.blocks import RowBlock
from topicmill.ps.client import Client, ResponseFuture

# With workers 3 slices apart, one finishes a slice a full step before the next prefetches it.
MIN_SLICES_PER_WORKER = 3
# The slice count grows with the worker count, and the totals do not. Limiting their exchanges per
# sweep keeps their servers' load linear in the worker count.
MAX_EXCHANGES = 48
_UNBOUNDED_LAG = 2**62


@dataclass(frozen=True)
class Schedule:
    """A consistency model: `rotate`, `sync` or `async`."""

    name: str = "rotate"
    staleness: int = 0  # passes by which a worker may be ahead of the slowest; only for `async`

    @property
    def orders_rows(self) -> bool:
        """Whether the table of rows must be ordered."""
        return self.name == "sync"

    @property
    def orders_totals(self) -> bool:
        """Whether the table of totals must be ordered."""
        return self.name != "async"


@dataclass(frozen=True)
class SliceScheduler:
    """Sweeps a table whose parts are slices, and updates a table of its column totals.

    The totals are split into `totals_row_count` rows, so that several servers can store them.
    """

    client: Client
    rows_table: str
    totals_table: str
    schedule: Schedule
    sweeps_per_pass: int
    totals_row_count: int = 1

    def pull(
        self, index: int, keys: np.ndarray, staleness: int, ahead_count: int = 0
    ) -> ResponseFuture:
        """Call `Table.pull`, which does not block, on slice `index`. `staleness` is in passes."""
        lag = staleness * self.sweeps_per_pass
        return self.client.get_table(self.rows_table, index).pull(keys, lag, ahead_count)

    def process_slices(
        self, keys: Sequence[np.ndarray], compute: Callable[[int, RowBlock, np.ndarray], RowBlock]
    ) -> None:
        """Pull, compute, push and clock each slice once, cyclically from this worker's offset.

        All workers must call this equally often. It blocks on other workers as the schedule
        requires, and prefetches the next slice during `compute`.

        `compute(index, rows, totals)` owns `rows`, updates `totals` in place and returns the rows'
        deltas, which it must not modify afterwards. `totals` holds the result of the exchange
        before last, plus this worker's changes since then.
        """
        client, schedule, slice_count = self.client, self.schedule, len(keys)
        spacing, totals = slice_count // client.worker_count, client.get_table(self.totals_table)
        order = np.roll(np.arange(slice_count), -client.worker_index * spacing).tolist()
        stride = slice_count if schedule.name == "sync" else -(-slice_count // MAX_EXCHANGES)
        totals_keys = np.arange(self.totals_row_count)
        totals_lag = 0 if schedule.orders_totals else _UNBOUNDED_LAG

        def prefetch_slice(step: int) -> ResponseFuture:
            ahead_count = step // spacing if schedule.name == "rotate" else 0
            return self.pull(order[step], keys[order[step]], schedule.staleness, ahead_count)

        next_rows = prefetch_slice(0)
        next_totals = totals.pull(totals_keys, totals_lag)
        totals_delta = 0
        for first_step in range(0, slice_count, stride):
            pulled_totals = next_totals
            if first_step + stride < slice_count:
                next_totals = totals.pull(totals_keys, totals_lag)
            initial_totals = pulled_totals.wait() + totals_delta
            updated_totals = initial_totals.copy()
            for step, index in enumerate(order[first_step : first_step + stride], first_step):
                pulled_rows, table = next_rows, client.get_table(self.rows_table, index)
                if step + 1 < slice_count:
                    next_rows = prefetch_slice(step + 1)
                deltas = compute(index, pulled_rows.wait(), updated_totals.ravel())
                table.push(keys[index], deltas, copy=False)
                table.clock()
            totals.push(totals_keys, totals_delta := updated_totals - initial_totals)
            totals.clock()
