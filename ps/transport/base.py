"""The transport interface, and the layout of workers and servers over a job's ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, TypeVar

from topicmill.common.communicator import Communicator
from topicmill.common.threads import run_in_thread
from topicmill.ps.client import Client, ShardRoutes
from topicmill.ps.meter import Meter, Recorder
from topicmill.ps.tables import TableSpec

T = TypeVar("T")
WorkerFunction = Callable[[Client], None]


@dataclass(frozen=True)
class Layout:
    """The rank of each worker and server. Rank 0 runs worker 0, the root.

    In a single-process job, every entry is 0.
    """

    worker_ranks: tuple[int, ...]
    thread_count: int  # of each worker
    server_ranks: tuple[int, ...]
    server_thread_count: int = 1  # of each server rank, beside the thread that calls MPI

    @property
    def worker_count(self) -> int:
        return len(self.worker_ranks)


class Transport(Communicator, ABC):
    """Connects a job's workers to its servers. All ranks make collective calls in one order."""

    def __init__(self) -> None:
        self.on_notice: Callable[[int], None] = lambda _: None
        self.recorder = Recorder()
        self.exit_status = 0  # if nonzero, `close` aborts the job unless all ranks close promptly
        self.reads_stream = False  # whether a task of `gather_results` may block indefinitely

    @abstractmethod
    def run_workers(
        self, specs: dict[str, TableSpec], layout: Layout, work: WorkerFunction
    ) -> None:
        """Create the tables, and call `work` on a new thread of each worker rank. Collective.

        Blocks until this rank's workers have returned or, on a server rank, until all have. Raises
        the first error on this rank. The tables exist only during the call.
        """

    @abstractmethod
    def notify_root(self, notice: int) -> None:
        """Call `on_notice` on rank 0, without waiting for it. Safe in a signal handler.

        Notices are not ordered relative to table messages.
        """

    @abstractmethod
    def abort(self, message: str, status: int) -> NoReturn:
        """Print `message` once and terminate all ranks. Not collective."""

    @abstractmethod
    def set_timeout(self, seconds: float) -> None:
        """Fail the job if a rank sends no heartbeat, or all workers are blocked, for `seconds`.

        Does not block, and sends no message.
        """

    # The remaining public methods have nothing to do in a single process.
    def record_server_timings(self, layout: Layout, pass_number: int) -> None:
        """Make each server record a pass when this message arrives. Does not block."""

    def enter_call(self, timeout: float | None = None) -> AbstractContextManager[None]:
        """Enclose each API call of a program that may use MPI itself between calls.

        Does not wait for other ranks. `timeout` applies from this point, provided that the MPI
        thread level allows heartbeats between calls.
        """
        return nullcontext()

    def close(self) -> None:
        """Block until all ranks have called this. It must be each rank's last collective call."""

    def _start_workers(
        self, routes: ShardRoutes, layout: Layout, work: WorkerFunction
    ) -> list[Future[None]]:
        def run_worker(worker_index: int) -> None:
            meter = Meter(f"worker {worker_index}", "compute", self.recorder)
            work(Client(routes, worker_index, layout.worker_count, meter))

        indices = [index for index, rank in enumerate(layout.worker_ranks) if rank == self.rank]
        return [run_in_thread(partial(run_worker, index)) for index in indices]
