"""The MPI transport: server ranks store the shards, and worker ranks send them messages."""

import ctypes
import os
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from typing import NoReturn

import numpy as np
from mpi4py import MPI

from topicmill.common.errors import CollectiveError
from topicmill.ps.client import QUEUED_BYTES_PER_THREAD, ShardRoutes
from topicmill.ps.collectives import CollectiveChecker
from topicmill.ps.meter import Meter
from topicmill.ps.tables import ShardAssignment, TableSpec, assign_shards
from topicmill.ps.transport.base import Layout, T, Transport, WorkerFunction
from topicmill.ps.transport.byte_budget import ByteBudget
from topicmill.ps.transport.mailbox import MPI_LOCK, Handler, Mailbox
from topicmill.ps.transport.monitor import Monitor, get_report_delay
from topicmill.ps.transport.polling import IDLE_SLEEP, POLL_SLEEP, get_poll_sleep
from topicmill.ps.transport.remote import MessageKind, PendingRequests, RemoteShard
from topicmill.ps.transport.server import Server
from topicmill.ps.transport.watchdog import (
    IO_TIMEOUT_FACTOR,
    exit_immediately,
    exit_when,
    extend_timeout,
)

MIN_STARTUP_TIMEOUT = 10.0  # ranks load their libraries at different speeds
_FINALIZED_MESSAGE = "cannot fit on several ranks after MPI.Finalize()"


def _reject_message(rank: int, header: list[int], arrays: list[np.ndarray]) -> None:
    raise RuntimeError(f"unexpected message {header} from rank {rank}")


def is_mpi_initialized() -> bool:
    """Return whether this process has initialized MPI. Does not communicate."""
    return MPI.Is_initialized()


def _call_without_gil(name: str, *arguments: object) -> None:
    """mpi4py holds the GIL in MPI_Init_thread and MPI_Finalize, which would block the timeout."""
    if code := getattr(ctypes.CDLL(MPI.__file__), name)(*arguments):
        raise MPI.Exception(code)


def _enforce_timeout(phase: str, timeout: float, rank: int) -> AbstractContextManager[None]:
    """Apply a timeout to blocking MPI calls, during which there are no heartbeats."""
    timeout = max(timeout, MIN_STARTUP_TIMEOUT)
    message = f"topicmill: a rank has not answered for {timeout:g} s during MPI {phase} (--timeout)"
    return exit_when(lambda: True, timeout + get_report_delay(rank), message, os.EX_TEMPFAIL)


class MpiTransport(Transport):
    """A job of several MPI ranks. `Transport` documents the methods.

    It uses private communicators, so the program's own messages never match its receives.
    """

    def __init__(
        self, timeout: float = float("inf"), rank: int = 0, is_embedded: bool = False
    ) -> None:
        """Initialize MPI unless the program has, and block until all ranks have connected.

        `rank` is this process's rank according to the launcher. If `is_embedded` is true, the
        program may call MPI itself while the monitor thread runs.
        """
        super().__init__()
        if MPI.Is_finalized():
            raise CollectiveError(_FINALIZED_MESSAGE)
        self._owns_mpi, self._is_closed = not is_mpi_initialized(), False
        with _enforce_timeout("start-up", timeout, rank):
            if self._owns_mpi:
                level = MPI.THREAD_MULTIPLE if is_embedded else MPI.THREAD_SERIALIZED
                provided = ctypes.byref(ctypes.c_int())
                _call_without_gil("MPI_Init_thread", None, None, level, provided)
                for comm in MPI.COMM_SELF, MPI.COMM_WORLD:  # as mpi4py does
                    comm.Set_errhandler(MPI.ERRORS_RETURN)
            self._comm = MPI.COMM_WORLD.Dup()
            self.rank, self.size = self._comm.rank, self._comm.size
            self._mailbox = Mailbox(self._comm)
            self._monitor = Monitor(
                self._comm.Dup(),
                lambda notice: self.on_notice(notice),
                lambda: self._mailbox.polling_seconds,
            )
        self._allows_concurrent_calls = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        # MPI_Finalize deletes the attributes of COMM_SELF first, while MPI is still usable.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=self._close_monitor), True)
        self._monitor.start()

    def gather_results(self, task: Callable[[], T]) -> list[T]:
        """Run `task`, block until all ranks have, and return unpickled results in rank order."""
        with self._enter_collective():
            with extend_timeout(float("inf") if self.reads_stream else IO_TIMEOUT_FACTOR):
                payload = np.frombuffer(pickle.dumps(task(), pickle.HIGHEST_PROTOCOL), np.uint8)
            payload_size, sizes = np.array([len(payload)], np.int64), np.empty(self.size, np.int64)
            # A blocking call would busy-wait on CPUs that rank 0 needs for a long task.
            self._run_collective(
                lambda: self._comm.Iallgather(payload_size, sizes), IDLE_SLEEP / 10
            )
            results = np.empty(sizes.sum(), np.uint8)
            receive_buffer = [results, sizes.tolist()]
            self._run_collective(lambda: self._comm.Iallgatherv(payload, receive_buffer), 0)
        bounds = pairwise([0, *sizes.cumsum()])
        return [pickle.loads(results[start:stop].data) for start, stop in bounds]

    def _run_collective(self, start: Callable[[], MPI.Request], max_sleep: float) -> None:
        """Start a nonblocking collective and poll it. Table messages stay queued."""
        with MPI_LOCK:
            request = start()
        self._mailbox.wait_for_request(request, max_sleep)

    @contextmanager
    def _enter_collective(self) -> Iterator[None]:
        self._monitor.collective_count += 1
        self._monitor.is_in_collective = True
        try:
            yield
        finally:
            self._monitor.is_in_collective = False

    def run_workers(
        self, specs: dict[str, TableSpec], layout: Layout, work: WorkerFunction
    ) -> None:
        assignments = list(assign_shards(specs, len(layout.server_ranks)))
        with self._enter_collective():
            if self.rank in layout.server_ranks:
                self._run_server(assignments, layout)
            else:
                self._run_worker_rank(assignments, layout, work)

    def _run_worker_rank(
        self, assignments: list[ShardAssignment], layout: Layout, work: WorkerFunction
    ) -> None:
        pending = PendingRequests(ByteBudget(QUEUED_BYTES_PER_THREAD * layout.thread_count))
        routes: ShardRoutes = defaultdict(list)
        for shard_id, assignment in enumerate(assignments):
            server_rank = layout.server_ranks[assignment.server]
            proxy = RemoteShard(self._mailbox, pending, server_rank, shard_id)
            routes[assignment.table, assignment.part].append((assignment.keys, proxy))

        def get_max_sleep() -> float:
            if pending.awaited_replies:
                return get_poll_sleep(layout.thread_count)
            return POLL_SLEEP if pending.replies else IDLE_SLEEP

        futures = self._start_workers(routes, layout, work)
        self._poll_until_complete(futures, pending.handle_reply, get_max_sleep)
        for rank in layout.server_ranks:
            self._mailbox.post(rank, [MessageKind.DONE], [])
        self._mailbox.run_event_loop(_reject_message, lambda: True, lambda: POLL_SLEEP)

    def _run_server(self, assignments: list[ShardAssignment], layout: Layout) -> None:
        server_index, checker = layout.server_ranks.index(self.rank), CollectiveChecker()
        shards = {
            shard_id: assignment.create_shard(layout.worker_count, checker)
            for shard_id, assignment in enumerate(assignments)
            if assignment.server == server_index
        }
        meter = Meter(f"server {server_index}", "wait", self.recorder)
        server = Server(self._mailbox, shards, layout, meter)
        max_sleep = get_poll_sleep(layout.server_thread_count)
        self._poll_until_complete(
            server.start_threads(), server.handle_message, lambda: max_sleep, server.receive_budget
        )

    def _poll_until_complete(
        self,
        futures: list[Future[None]],
        handler: Handler,
        get_max_sleep: Callable[[], float],
        budget: ByteBudget | None = None,
    ) -> None:
        """Run the event loop until all `futures` are done. Raise the first one's error."""
        finished: list[Future[None]] = []

        def is_done() -> bool:
            return len([future.result() for future in finished]) == len(futures)

        for future in futures:
            future.add_done_callback(finished.append)
            future.add_done_callback(lambda _: self._mailbox.wake())
        try:
            self._mailbox.run_event_loop(handler, is_done, get_max_sleep, budget)
        finally:
            finished.clear()  # the callbacks make a reference cycle

    def set_timeout(self, seconds: float) -> None:
        self._monitor.timeout = seconds

    @contextmanager
    def enter_call(self, timeout: float | None = None) -> Iterator[None]:
        if self._is_closed:
            raise CollectiveError(_FINALIZED_MESSAGE)
        if timeout and self._allows_concurrent_calls:
            self.set_timeout(timeout)
        self._monitor.start()
        try:
            yield
        finally:
            if not self._allows_concurrent_calls:
                self.set_timeout(float("inf"))
                self._monitor.stop()

    def _close_monitor(self, *_: object) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._monitor.close(self.exit_status)

    def close(self) -> None:
        self._close_monitor()
        if self._owns_mpi and not MPI.Is_finalized():
            with _enforce_timeout("shutdown", self._monitor.timeout, self.rank):
                _call_without_gil("MPI_Finalize")

    def record_server_timings(self, layout: Layout, pass_number: int) -> None:
        for rank in layout.server_ranks:
            self._mailbox.post(rank, [MessageKind.PASS_END, pass_number], [])

    def notify_root(self, notice: int) -> None:
        if self.rank == 0:
            self.on_notice(notice)
        else:
            self._monitor.send_notice(notice)

    def abort(self, message: str, status: int) -> NoReturn:
        if self._is_closed:  # no rank waits for this one, and MPI may be finalized
            exit_immediately(message, status)
        self._monitor.abort(message, status)
