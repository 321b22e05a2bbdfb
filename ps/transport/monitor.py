"""A rank's control thread: heartbeats, timeouts, notices, aborts and the shutdown handshake.

It has its own communicator, so it responds regardless of the rank's other threads. Rank 0 monitors
every other rank, and every other rank monitors rank 0.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NoReturn

import numpy as np
from mpi4py import MPI

from topicmill.ps.transport.mailbox import MPI_LOCK, Mailbox
from topicmill.ps.transport.watchdog import TICK_SECONDS, IdleTimer, Ticker, describe_stall

POLL_SECONDS = 50e-3
ABORT_GRACE_SECONDS = 2.0


class ControlKind(IntEnum):
    """The first integer of a control message's header."""

    HEARTBEAT = auto()
    NOTICE = auto()
    FAILED = auto()
    CLOSING = auto()  # to rank 0: the sender will start no further collective
    CLOSED = auto()  # the sender's last message; rank 0 sends it when all ranks are closing


@dataclass
class _Peer:
    host: str
    heartbeat_age: float = 0  # seconds since its last message
    idle_seconds: float = 0
    collective_count: int = 0
    is_closing: bool = False
    exit_status: int = 0


def get_report_delay(rank: int) -> float:
    """Return the seconds to wait before printing an error, so the lowest live rank is first."""
    return ABORT_GRACE_SECONDS * rank.bit_length()


class Monitor:
    """Other threads may set the public attributes and call the public methods."""

    def __init__(
        self,
        comm: MPI.Intracomm,
        on_notice: Callable[[int], None],
        get_polling_seconds: Callable[[], float],
    ) -> None:
        self.timeout = float("inf")
        self.collective_count = 0  # the collective calls that this rank has started
        self.is_in_collective = False  # otherwise it runs its caller's code, which may be idle
        self._comm, self._rank, self._mailbox = comm, comm.rank, Mailbox(comm)
        self._on_notice, self._get_polling_seconds = on_notice, get_polling_seconds
        hosts = enumerate(comm.allgather(MPI.Get_processor_name()))
        self._peers = {rank: _Peer(host) for rank, host in hosts if (rank == 0) != (comm.rank == 0)}
        self._ticker, self._idle_timer = Ticker(), IdleTimer()
        self._is_stopping = self._is_closing = self._is_closed = False
        self._exit_status, self._seconds_since_failure = 0, 0.0
        self._abort_lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Start the control thread unless it is running. Does not block."""
        if not self._thread:
            self._is_stopping = False
            self._thread = threading.Thread(target=self._run_thread, name="monitor", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        """Block until the control thread has sent its queued messages and exited."""
        if self._thread:
            self._is_stopping = True
            self._mailbox.wake()
            self._thread.join()
            self._thread = None

    def send_notice(self, notice: int) -> None:
        """Queue a notice for rank 0 without blocking. It is dropped after `close`."""
        if not self._is_closing:
            self._mailbox.post(0, [ControlKind.NOTICE, notice], [])

    def close(self, exit_status: int) -> None:
        """Block until every rank has called this and every control message has been received."""
        self.stop()
        self._is_closing, self._exit_status = True, exit_status
        if self._rank:
            self._mailbox.post(0, [ControlKind.CLOSING, self.collective_count, exit_status], [])
        else:
            self._poll_until(lambda: all(peer.is_closing for peer in self._peers.values()))
            self._send_closed()
        self._poll_until(lambda: not self._peers)

    def abort(self, message: str, status: int) -> NoReturn:
        """Print `message` once for the job and terminate all ranks. Not collective."""
        self._abort_lock.acquire()  # never released: a second failure prints nothing
        try:
            if self._rank:
                # Rank 0 prints and aborts, since many ranks may have the same error. This rank
                # continues only if rank 0 has not done so within the delay.
                text = np.frombuffer(message.encode(errors="replace"), np.uint8)
                self._mailbox.post(0, [ControlKind.FAILED, status], [text])
                self._mailbox.flush_sends(get_report_delay(self._rank))
            with suppress(OSError):
                print(message, file=sys.stderr, flush=True)
            time.sleep(0.1)  # lets the launcher forward the message before it ends the job
            with MPI_LOCK:
                MPI.COMM_WORLD.Abort(status)
        finally:
            os._exit(status)

    def _run_thread(self) -> None:
        try:
            self._poll_until(lambda: self._is_stopping)
        except Exception:
            self.abort(traceback.format_exc().rstrip(), 1)

    def _poll_until(self, is_done: Callable[[], bool]) -> None:
        def check_and_get_max_sleep() -> float:
            if self._ticker.advance():
                self._send_heartbeats()
                self._check_peers()
            return POLL_SECONDS

        self._mailbox.run_event_loop(self._handle_message, is_done, check_and_get_max_sleep)

    def _send_closed(self) -> None:
        self._is_closed = True
        for rank in self._peers:
            self._mailbox.post(rank, [ControlKind.CLOSED], [])

    def _handle_message(self, rank: int, header: list[int], arrays: list[np.ndarray]) -> None:
        peer = self._peers[rank]
        peer.heartbeat_age = 0
        match header:
            case [ControlKind.HEARTBEAT, collective_count, idle_milliseconds]:
                peer.collective_count = collective_count
                peer.idle_seconds = idle_milliseconds / 1000
            case [ControlKind.NOTICE, notice]:
                self._on_notice(notice)
            case [ControlKind.FAILED, status]:
                self.abort(arrays[0].tobytes().decode(), status)
            case [ControlKind.CLOSING, collective_count, exit_status]:
                peer.exit_status = exit_status
                peer.collective_count, peer.is_closing = collective_count, True
            case [ControlKind.CLOSED]:
                if not self._is_closed:
                    self._send_closed()
                del self._peers[rank]

    def _send_heartbeats(self) -> None:
        self._idle_timer.record_tick(self._get_polling_seconds())
        if not self.is_in_collective:
            self._idle_timer.seconds = 0
        idle_milliseconds = int(self._idle_timer.seconds * 1000)
        header = [ControlKind.HEARTBEAT, self.collective_count, idle_milliseconds]
        for rank in () if self._is_closed else self._peers:
            self._mailbox.post(rank, header, [])

    def _check_peers(self) -> None:
        for rank, peer in self._peers.items():
            has_timeout = self.timeout < float("inf")
            peer.heartbeat_age = peer.heartbeat_age + TICK_SECONDS if has_timeout else 0
            if peer.heartbeat_age > self.timeout:
                cause = f"rank {rank} on {peer.host} has not answered for {self.timeout:g} s"
                self.abort(f"topicmill: {cause} (--timeout)", os.EX_TEMPFAIL)
        if self._rank == 0 and not self._is_closed:
            root = _Peer(
                host="",
                idle_seconds=self._idle_timer.seconds,
                collective_count=self.collective_count,
                is_closing=self._is_closing,
                exit_status=self._exit_status,
            )
            self._check_job({0: root} | self._peers)

    def _check_job(self, ranks: dict[int, _Peer]) -> None:
        """Abort if a rank has failed or exited while others wait for it, or if all are idle."""
        started_count = max(peer.collective_count for peer in ranks.values())
        if any(peer.exit_status for peer in ranks.values()):
            self._seconds_since_failure += TICK_SECONDS  # others may be about to exit too
        for rank, peer in ranks.items():
            if peer.exit_status and self._seconds_since_failure > ABORT_GRACE_SECONDS:
                status = peer.exit_status
                self.abort(f"topicmill: rank {rank} exited with status {status}", status)
            if peer.is_closing and peer.collective_count < started_count:
                message = f"topicmill: rank {rank} exited while other ranks wait for it"
                self.abort(message, peer.exit_status or 1)
        # An unresponsive rank makes the others idle. The margin lets its timeout expire first.
        if min(peer.idle_seconds for peer in ranks.values()) > self.timeout + 2 * TICK_SECONDS:
            self.abort(f"topicmill: {describe_stall(self.timeout)}", os.EX_TEMPFAIL)
