"""A server rank: the MPI thread queues the messages, and a pool of threads applies them."""

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue

import numpy as np

from topicmill.common.threads import run_in_thread
from topicmill.ps.blocks import decode_block, encode_block
from topicmill.ps.client import QUEUED_BYTES_PER_THREAD
from topicmill.ps.collectives import CollectiveShard
from topicmill.ps.meter import Meter
from topicmill.ps.shard import Reply, Shard
from topicmill.ps.transport.base import Layout
from topicmill.ps.transport.byte_budget import ByteBudget
from topicmill.ps.transport.mailbox import Mailbox
from topicmill.ps.transport.remote import MessageKind


@dataclass
class _ShardQueue:
    """Messages in arrival order, which one thread at a time processes."""

    messages: deque[tuple[int, list[int], list[np.ndarray]]] = field(default_factory=deque)
    ready_replies: deque[tuple[int, int, Reply]] = field(default_factory=deque)
    is_scheduled: bool = False


class Server:
    """Processes different shards concurrently, and each shard's messages in arrival order."""

    def __init__(
        self, mailbox: Mailbox, shards: dict[int, Shard], layout: Layout, meter: Meter
    ) -> None:
        self._mailbox, self._shards, self._meter = mailbox, shards, meter
        self._thread_count = layout.server_thread_count
        self._active_ranks = set(layout.worker_ranks)  # those that have not sent DONE
        self.receive_budget = ByteBudget(QUEUED_BYTES_PER_THREAD * self._thread_count)
        collective_queue = _ShardQueue()  # CollectiveChecker needs the order across tables
        self._queues = {
            shard_id: collective_queue if isinstance(shard, CollectiveShard) else _ShardQueue()
            for shard_id, shard in shards.items()
        }
        self._scheduled_queues: SimpleQueue[_ShardQueue | None] = SimpleQueue()
        self._lock = threading.Lock()  # guards `is_scheduled`

    def start_threads(self) -> list[Future[None]]:
        """Start the pool. A thread ends with its error, or after the workers' last messages."""
        return [run_in_thread(self._process_queues) for _ in range(self._thread_count)]

    def handle_message(self, rank: int, header: list[int], arrays: list[np.ndarray]) -> None:
        """Queue a message without blocking, and take ownership of `arrays`."""
        self._meter.record_message("received", arrays)
        match header:
            case [MessageKind.PASS_END, pass_number]:
                self._meter.finish_pass(pass_number)
            case [MessageKind.DONE]:
                self._active_ranks.remove(rank)
                for _ in range(0 if self._active_ranks else self._thread_count):
                    self._scheduled_queues.put(None)
            case [_, shard_id, *_]:
                if arrays:
                    self.receive_budget.add(sum([array.nbytes for array in arrays]))
                queue = self._queues[shard_id]
                with self._lock:
                    queue.messages.append((rank, header, arrays))
                    if not queue.is_scheduled:
                        queue.is_scheduled = True
                        self._scheduled_queues.put(queue)

    def _process_queues(self) -> None:
        while queue := self._scheduled_queues.get():
            is_scheduled = True
            while is_scheduled:
                self._apply_message(queue, *queue.messages.popleft())
                while queue.ready_replies:  # not in the callbacks, whose errors a Future suppresses
                    self._send_reply(*queue.ready_replies.popleft())
                with self._lock:
                    is_scheduled = queue.is_scheduled = bool(queue.messages)

    def _apply_message(
        self, queue: _ShardQueue, rank: int, header: list[int], arrays: list[np.ndarray]
    ) -> None:
        """Never waits for another message: a request whose clock is not reached is deferred."""
        kind, shard_id, *parameters = header
        shard, reply = self._shards[shard_id], None
        with self._meter.measure_shared_span("compute", MessageKind(kind).name.lower()):
            match kind, *parameters:
                case MessageKind.PULL, request_id, min_clock, ahead_count:
                    reply = shard.pull(arrays[0], (min_clock, ahead_count))
                case MessageKind.CALL, request_id, min_clock, ahead_count, opcode:
                    reply = shard.call(opcode, arrays, (min_clock, ahead_count))
                case MessageKind.PUSH, worker, type_tag:
                    shard.receive(worker, arrays[0], decode_block(type_tag, arrays[1:]))
                case MessageKind.CLOCK, worker:
                    shard.clock(worker)
        if reply:
            # Capturing `reply` would create a reference cycle that retains its rows after sending.
            reply.add_done_callback(
                lambda done: queue.ready_replies.append((rank, request_id, done))
            )
        if arrays:
            self.receive_budget.add(-sum([array.nbytes for array in arrays]))

    def _send_reply(self, rank: int, request_id: int, reply: Reply) -> None:
        with self._meter.measure_shared_span("compute", "answer"):
            type_tag, arrays = encode_block(reply.result()())
            self._meter.record_message("sent", arrays)
            self._mailbox.post(rank, [MessageKind.REPLY, request_id, type_tag], arrays)
