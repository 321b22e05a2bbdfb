"""Shards on other ranks: the messages, and the workers' proxies that send them."""

import itertools
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import partial

import numpy as np

from topicmill.ps.blocks import RowBlock, decode_block, encode_block
from topicmill.ps.shard import ClockState, Reader, Reply
from topicmill.ps.transport.byte_budget import ByteBudget
from topicmill.ps.transport.mailbox import Mailbox


class MessageKind(IntEnum):
    """The first integer of a message's header. The comments list the others."""

    PULL = auto()  # shard ID, request ID, ClockState
    CALL = auto()  # shard ID, request ID, ClockState, opcode
    REPLY = auto()  # request ID, block type tag
    PUSH = auto()  # shard ID, worker, block type tag
    CLOCK = auto()  # shard ID, worker
    PASS_END = auto()  # pass number
    DONE = auto()


@dataclass
class PendingRequests:
    """A worker rank's pushes in flight, and its unanswered pulls and calls."""

    push_budget: ByteBudget
    replies: dict[int, Reply] = field(default_factory=dict)  # by request ID
    request_ids: "itertools.count[int]" = field(default_factory=itertools.count)
    awaited_replies: set[Reply] = field(default_factory=set)  # those on which a thread is blocked

    def handle_reply(self, rank: int, header: list[int], arrays: list[np.ndarray]) -> None:
        """Complete a request without blocking. Ownership of `arrays` passes to the requester."""
        _, request_id, type_tag = header
        self.replies.pop(request_id).set_result(partial(decode_block, type_tag, arrays))


class _RemoteReply(Reply):
    """Makes the event loop poll more often while a thread is blocked on it."""

    def __init__(self, mailbox: Mailbox, awaited_replies: set[Reply]) -> None:
        super().__init__()
        self._mailbox, self._awaited_replies = mailbox, awaited_replies

    def result(self, timeout: float | None = None) -> Reader:
        if not self.done():
            self._awaited_replies.add(self)
            self._mailbox.wake()
        try:
            return super().result(timeout)
        finally:
            self._awaited_replies.discard(self)


@dataclass(frozen=True)
class RemoteShard:
    """A proxy for a `Shard` on another rank, which handles each thread's messages in order."""

    mailbox: Mailbox
    pending: PendingRequests
    rank: int
    shard_id: int

    def get_local_store(self) -> None:
        """Return None, because the store is on another rank."""

    def pull(self, keys: np.ndarray, min_state: ClockState) -> Reply:
        """Queue `Shard.pull` without blocking. `keys` is referenced until the reply."""
        return self._post_request(MessageKind.PULL, [*min_state], [keys])

    def call(self, opcode: int, arguments: list[np.ndarray], min_state: ClockState) -> Reply:
        """Queue `Shard.call` without blocking. `arguments` is referenced until the reply."""
        return self._post_request(MessageKind.CALL, [*min_state, opcode], arguments)

    def _post_request(
        self, kind: MessageKind, parameters: list[int], arrays: list[np.ndarray]
    ) -> Reply:
        request_id = next(self.pending.request_ids)
        reply = _RemoteReply(self.mailbox, self.pending.awaited_replies)
        self.pending.replies[request_id] = reply
        self.mailbox.post(self.rank, [kind, self.shard_id, request_id, *parameters], arrays)
        return reply

    def wait_for_send_capacity(self) -> None:
        """Block until this rank's pushes in flight are below their limit in bytes."""
        self.pending.push_budget.wait_for_capacity()

    def push(self, worker: int, keys: np.ndarray, deltas: RowBlock, copy: bool) -> None:
        """Queue the arrays, or if `copy` is true a copy of them, without blocking."""
        type_tag, arrays = encode_block(deltas)
        header = [MessageKind.PUSH, self.shard_id, worker, type_tag]
        self.mailbox.post(self.rank, header, [keys, *arrays], copy, self.pending.push_budget)

    def clock(self, worker: int) -> None:
        """Queue `Shard.clock` after this thread's earlier pushes, without blocking."""
        self.mailbox.post(self.rank, [MessageKind.CLOCK, self.shard_id, worker], [])
