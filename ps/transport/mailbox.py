"""Point-to-point messages between ranks. Any thread may post; one thread runs the event loop.

MPI's blocking calls busy-wait, and large sends progress only during MPI calls. The event loop
therefore polls with exponential backoff, concurrently with the workers' kernels.
"""

import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable

import numpy as np
from mpi4py import MPI

from topicmill.ps.transport.byte_budget import ByteBudget
from topicmill.ps.transport.polling import MIN_SLEEP, extend_idle_sleep
from topicmill.ps.transport.wire import (
    MIN_SEPARATE_BYTES,
    UNIT_BYTES,
    allocate_receive_buffer,
    decode_message,
    encode_message,
)

Handler = Callable[[int, list[int], list[np.ndarray]], None]
_Receive = tuple[MPI.Request, np.ndarray, int]  # with the tag, which counts the buffers that follow
MPI_LOCK = threading.RLock()  # held for every MPI call, so MPI_THREAD_SERIALIZED is sufficient


def _test_request(request: MPI.Request) -> bool:
    with MPI_LOCK:
        return request.Test()


class Mailbox:
    """Only `post` and `wake` may be called concurrently with another method."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm, self._datatype = comm, MPI.BYTE.Create_contiguous(UNIT_BYTES).Commit()
        self._outbox: deque[tuple[int, list[np.ndarray], ByteBudget | None]] = deque()
        self.polling_seconds = 0.0  # CPU time spent on polls that made no progress
        # Released to wake the event loop. SimpleQueue can miss a short timeout and block forever.
        self._wakeup_lock = threading.Lock()
        self._pending_sends: list[tuple[MPI.Request, np.ndarray, ByteBudget | None]] = []
        self._pending_receives: dict[int, deque[_Receive]] = defaultdict(deque)  # by source rank
        self._partial_messages: dict[int, list[np.ndarray]] = defaultdict(list)  # by source rank

    def post(
        self,
        rank: int,
        header: list[int],
        arrays: list[np.ndarray],
        copy: bool = False,
        budget: ByteBudget | None = None,
    ) -> None:
        """Queue a message without blocking. The receiver handles messages in the order of posting.

        Unless `copy` is true, `arrays` must stay unmodified until they are sent. Their bytes count
        against `budget` until then.
        """
        buffers = encode_message(header, arrays, copy)
        if budget:
            budget.add(sum(map(len, buffers)))
        self._outbox.append((rank, buffers, budget))
        self.wake()

    def wake(self) -> None:
        """Interrupt the event loop's sleep, without blocking."""
        with contextlib.suppress(RuntimeError):  # a wakeup is already pending
            self._wakeup_lock.release()

    def run_event_loop(
        self,
        handler: Handler,
        is_done: Callable[[], bool],
        get_max_sleep: Callable[[], float],
        budget: ByteBudget | None = None,
    ) -> None:
        """Send and receive until `is_done()` is true and all posted messages have been sent.

        `handler(rank, header, arrays)` runs on this thread, in each sender's order, and owns
        `arrays`. `get_max_sleep()` limits the seconds between polls, through `extend_idle_sleep`.
        While `budget` has no capacity, no receive is started, which eventually blocks the senders.
        """
        sleep, idle_seconds, cpu_seconds = 0.0, 0.0, time.thread_time()
        while not is_done() or self._pending_sends or self._outbox:
            is_active = self._wakeup_lock.acquire(timeout=sleep)
            is_active |= self._start_sends() | self._finish_sends()
            if not budget or budget.has_capacity():
                is_active |= self._start_receives()
            is_active |= self._finish_receives(handler)
            idle_seconds = 0.0 if is_active else idle_seconds + sleep
            max_sleep = extend_idle_sleep(get_max_sleep(), idle_seconds)
            if self._pending_sends or self._pending_receives:
                max_sleep = min(max_sleep, 2 * MIN_SLEEP)
            sleep = 0.0 if is_active else min(max(2 * sleep, MIN_SLEEP), max_sleep)
            previous_cpu_seconds, cpu_seconds = cpu_seconds, time.thread_time()
            if not is_active and not self._pending_receives:
                self.polling_seconds += cpu_seconds - previous_cpu_seconds

    def wait_for_request(self, request: MPI.Request, max_sleep: float) -> None:
        """Block until `request` completes, polling it. Incoming messages stay queued."""
        sleep, cpu_seconds = 0.0, time.thread_time()
        while not _test_request(request):
            time.sleep(sleep)
            sleep = min(max(2 * sleep, MIN_SLEEP), max_sleep)
            previous_cpu_seconds, cpu_seconds = cpu_seconds, time.thread_time()
            self.polling_seconds += cpu_seconds - previous_cpu_seconds

    def flush_sends(self, seconds: float) -> None:
        """Block for `seconds` while sending posted messages. Incoming messages stay queued."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._start_sends()
            self._finish_sends()
            time.sleep(0.01)

    def _start_sends(self) -> bool:
        if not self._outbox:
            return False
        with MPI_LOCK:
            while self._outbox:
                rank, buffers, budget = self._outbox.popleft()
                for count, buffer in enumerate(buffers, 1):
                    request = self._comm.Isend([buffer, self._datatype], rank, len(buffers) - count)
                    self._pending_sends.append((request, buffer, budget))
        return True

    def _finish_sends(self) -> bool:
        if not self._pending_sends:
            return False
        with MPI_LOCK:
            finished = MPI.Request.Testsome([send[0] for send in self._pending_sends]) or []
            for index in sorted(finished, reverse=True):
                _, buffer, budget = self._pending_sends.pop(index)
                if budget:
                    budget.add(-len(buffer))
        return bool(finished)

    def _start_receives(self) -> bool:
        """Return whether it stopped at a large buffer, for the caller to check its budget again."""
        status = MPI.Status()
        with MPI_LOCK:
            # The first probe may only advance MPI's progress engine, so that the second matches.
            while message := self._comm.Improbe(status=status) or self._comm.Improbe(status=status):
                buffer = allocate_receive_buffer(status.Get_count(self._datatype))
                request = message.Irecv([buffer, self._datatype])
                self._pending_receives[status.source].append((request, buffer, status.tag))
                if len(buffer) > MIN_SEPARATE_BYTES:
                    return True
        return False

    def _finish_receives(self, handler: Handler) -> bool:
        is_active = False
        for rank, queue in list(self._pending_receives.items()):
            while queue and _test_request(queue[0][0]):
                _, buffer, remaining_count = queue.popleft()
                self._partial_messages[rank].append(buffer)
                if not remaining_count:
                    handler(rank, *decode_message(self._partial_messages.pop(rank)))
                is_active = True
            if not queue:
                del self._pending_receives[rank]
        return is_active
