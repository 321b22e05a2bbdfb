"""The in-process transport: worker threads call the shards directly."""

import atexit
import sys
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, NoReturn

from topicmill.common.threads import (
    RUNNING_TASKS,
    SIGNAL_POLL_SECONDS,
    run_in_thread,
    wait_until_done,
)
from topicmill.ps.client import ShardRoutes
from topicmill.ps.collectives import CollectiveChecker
from topicmill.ps.shard import Shard
from topicmill.ps.tables import TableSpec, assign_shards
from topicmill.ps.transport.base import Layout, Transport, WorkerFunction
from topicmill.ps.transport.watchdog import (
    TICK_SECONDS,
    IdleTimer,
    JobTimeoutError,
    Ticker,
    describe_stall,
)

CANCEL_SECONDS = 2.0  # how long a failed run waits for its other workers before raising the error


def _wait_for_workers(futures: Collection[Future[Any]], timeout: float) -> None:
    """Wait for all workers. Raise the first error, or JobTimeoutError if all are blocked."""
    ticker, idle_timer, running = Ticker(), IdleTimer(), set(futures)
    while running:
        finished, running = wait(running, SIGNAL_POLL_SECONDS, FIRST_EXCEPTION)
        for future in finished:
            future.result()
        if running and ticker.advance():
            idle_timer.record_tick()
            if idle_timer.seconds > timeout:
                raise JobTimeoutError(describe_stall(timeout))


def _close_shards(shards: list[Shard]) -> None:
    for shard in shards:
        shard.close()


def _join_cancelled_tasks() -> None:
    """Interpreter shutdown can deadlock or crash while a daemon thread is in HDF5 or a kernel."""
    idle_timer = IdleTimer()
    while RUNNING_TASKS and idle_timer.seconds < CANCEL_SECONDS:
        wait_until_done(RUNNING_TASKS.copy(), TICK_SECONDS)
        idle_timer.record_tick()


class LocalTransport(Transport):
    """A job of one process. `Transport` documents the methods."""

    _timeout = float("inf")

    def run_workers(
        self, specs: dict[str, TableSpec], layout: Layout, work: WorkerFunction
    ) -> None:
        routes: ShardRoutes = defaultdict(list)
        shards, checker = [], CollectiveChecker()
        for assignment in assign_shards(specs, len(layout.server_ranks)):
            shards.append(assignment.create_shard(layout.worker_count, checker))
            routes[assignment.table, assignment.part].append((assignment.keys, shards[-1]))
        futures = []
        try:
            futures = self._start_workers(routes, layout, work)
            _wait_for_workers(futures, self._timeout)
        except BaseException:
            # On a thread, since a worker that is blocked in an update rule holds the shard's lock.
            close_future = run_in_thread(lambda: _close_shards(shards))
            atexit.unregister(_join_cancelled_tasks)  # registered last, it runs before h5py's
            atexit.register(_join_cancelled_tasks)
            wait_until_done([close_future, *futures], CANCEL_SECONDS)
            raise

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds

    def notify_root(self, notice: int) -> None:
        self.on_notice(notice)

    def abort(self, message: str, status: int) -> NoReturn:
        print(message, file=sys.stderr)
        sys.exit(status)
