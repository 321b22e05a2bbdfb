"""A transport in virtual time, under the product's own clients, tables, shards and clocks.

Rows have no columns. A table's `TableCosts` gives the bytes and the CPU time that they stand for.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from benchmarks.scaling.events import Callback, Engine, Executor, Processor, Task
from topicmill.ps.blocks import RowBlock
from topicmill.ps.client import QUEUED_BYTES_PER_THREAD, Client
from topicmill.ps.collectives import CollectiveChecker
from topicmill.ps.meter import Meter, Recorder
from topicmill.ps.shard import ClockState, Reader, Reply, Shard
from topicmill.ps.stores import Store
from topicmill.ps.tables import TableSpec, assign_shards
from topicmill.ps.transport.base import Layout
from topicmill.ps.transport.polling import extend_idle_sleep, get_poll_sleep

# Sends a request to a shard, and returns its reply if it has one.
Operation = Callable[[], Reply | None]


@dataclass(frozen=True)
class Hardware:
    rank_hosts: tuple[int, ...]  # the host of each rank
    cores_per_host: int
    bytes_per_second: float = 12.5e9  # of a host, in each direction
    latency_seconds: float = 20e-6
    shares_cores: bool = False  # whether the hosts are network namespaces of one machine


@dataclass(frozen=True)
class MessageCosts:
    """CPU time. Each end of a message spends it on its MPI thread."""

    seconds_per_message: float = 0  # a server spends this once more, on its pool
    client_seconds: float = 0  # per message, on the worker's own thread
    seconds_per_byte: float = 0
    polling_cores: float = 0  # that a rank uses for polls that find nothing


@dataclass(frozen=True)
class TableCosts:
    """Arrays with a value for each key."""

    pull_bytes: np.ndarray
    push_bytes: np.ndarray
    read_seconds: np.ndarray
    add_seconds: np.ndarray
    call_seconds: np.ndarray


class _CostStore(Store):
    """Appends the cost of each operation to `charges`."""

    def __init__(self, costs: TableCosts, charges: list[float], keys: range) -> None:
        self._costs, self._charges, self._keys = costs, charges, keys

    def read(self, keys: np.ndarray) -> np.ndarray:
        self._charges.append(self._costs.read_seconds[self._keys.start + keys].sum())
        return np.zeros((len(keys), 0))

    def add(self, keys: np.ndarray, deltas: RowBlock) -> None:
        self._charges.append(self._costs.add_seconds[self._keys.start + keys].sum())

    def call(self, opcode: int, arguments: list[np.ndarray]) -> np.ndarray:
        self._charges.append(self._costs.call_seconds[self._keys.start : self._keys.stop].sum())
        return np.zeros(0)


class SimulatedJob:
    """The hosts, links and threads of one job."""

    def __init__(self, layout: Layout, hardware: Hardware, message_costs: MessageCosts) -> None:
        self.engine, self.layout, self._hardware = Engine(), layout, hardware
        self.message_costs, self.store_charges = message_costs, list[float]()
        hosts = [0 if hardware.shares_cores else host for host in hardware.rank_hosts]
        processors = {
            host: Processor(
                self.engine,
                hardware.cores_per_host,
                hosts.count(host) * message_costs.polling_cores,
            )
            for host in hosts
        }
        self._processors = [processors[host] for host in hosts]
        self._mpi_threads = [Executor(processor, 1) for processor in self._processors]
        self.server_pools = {
            rank: Executor(self._processors[rank], layout.server_thread_count)
            for rank in layout.server_ranks
        }
        self._link_free_times: dict[tuple[str, int], float] = defaultdict(float)
        self._client_message_counts: dict[int, int] = defaultdict(int)  # by rank
        self.client_seconds = 0.0
        self._poll_times = [0.0] * len(hosts)  # of each rank's last poll that finds a message

    def compute(self, client: Client, seconds: float, thread_count: float = 1) -> None:
        """Block the worker while `thread_count` of its threads compute for `seconds`."""
        processor = self._processors[self.layout.worker_ranks[client.worker_index]]
        self.engine.block(partial(processor.execute, seconds, thread_count))

    def take_client_seconds(self, client: Client) -> float:
        """Return the worker's time for its messages since the last call, for it to spend."""
        message_count = self._client_message_counts.pop(
            self.layout.worker_ranks[client.worker_index], 0
        )
        self.client_seconds += (seconds := message_count * self.message_costs.client_seconds)
        return seconds

    def send(self, source: int, target: int, byte_count: float, on_received: Callback) -> None:
        """Deliver a message without blocking, after the earlier ones between the same ranks."""
        costs, layout = self.message_costs, self.layout
        seconds = costs.seconds_per_message + byte_count * costs.seconds_per_byte
        is_server = target in self.server_pools
        self._client_message_counts[source if is_server else target] += 1
        sleep = get_poll_sleep(layout.server_thread_count if is_server else layout.thread_count)

        def receive_message() -> Task:
            yield seconds
            on_received()

        def wait_for_poll() -> None:
            if (idle_seconds := self.engine.now - self._poll_times[target]) > 0:
                delay = min(extend_idle_sleep(sleep, idle_seconds), idle_seconds) / 2
                self._poll_times[target] = self.engine.now + delay
            submit = partial(self._mpi_threads[target].submit, receive_message())
            self.engine.schedule(self._poll_times[target], submit)

        def send_message() -> Task:
            yield seconds
            self.engine.schedule(self._reserve_link(source, target, byte_count), wait_for_poll)

        if source == target:
            self.engine.schedule(self.engine.now, on_received)
        else:
            self._mpi_threads[source].submit(send_message())

    def _reserve_link(self, source: int, target: int, byte_count: float) -> float:
        """Return the arrival time. A link carries one message at a time in each direction."""
        hardware, start = self._hardware, self.engine.now
        links = ("out", hardware.rank_hosts[source]), ("in", hardware.rank_hosts[target])
        if links[0][1] == links[1][1]:
            return start
        seconds = byte_count / hardware.bytes_per_second
        for link in links:
            start = max(start, self._link_free_times[link])
            self._link_free_times[link] = start + seconds
        return start + seconds + hardware.latency_seconds

    def run_workers(
        self,
        specs: dict[str, TableSpec],
        costs: dict[str, TableCosts],
        work: Callable[[Client], None],
    ) -> None:
        """Call `work` for each worker. The tables of `costs` get rows without columns."""
        layout, checker = self.layout, CollectiveChecker()
        specs = specs | {
            name: replace(specs[name], make_store=partial(_CostStore, cost, self.store_charges))
            for name, cost in costs.items()
        }
        workers = [_WorkerRank(self, rank) for rank in layout.worker_ranks]
        routes: list[dict] = [defaultdict(list) for _ in workers]
        collective_queue = None
        for assignment in assign_shards(specs, len(layout.server_ranks)):
            shard = assignment.create_shard(layout.worker_count, checker)
            queue = _ShardQueue(self, layout.server_ranks[assignment.server])
            if assignment.spec.is_collective:
                queue = collective_queue = collective_queue or queue
            for worker, worker_routes in zip(workers, routes, strict=True):
                link = _ShardLink(worker, queue, shard, costs.get(assignment.table))
                worker_routes[assignment.table, assignment.part].append((assignment.keys, link))
        meter = Meter("", "compute", Recorder())
        clients = (Client(r, index, len(workers), meter) for index, r in enumerate(routes))
        self.engine.run([partial(work, client) for client in clients])


class _ShardQueue:
    """One shard's messages, which one thread of the server's pool processes at a time."""

    def __init__(self, job: SimulatedJob, rank: int) -> None:
        self.rank, self._job = rank, job
        self._operations = deque[tuple[Operation, Callable[[RowBlock], None] | None]]()
        self._ready_replies = deque[tuple[Reply, Callable[[RowBlock], None]]]()

    def put(self, operation: Operation, on_reply: Callable[[RowBlock], None] | None = None) -> None:
        self._operations.append((operation, on_reply))
        if len(self._operations) == 1:
            self._job.server_pools[self.rank].submit(self._process_operations())

    def _take_charges(self) -> float:
        seconds = self._job.message_costs.seconds_per_message + sum(self._job.store_charges)
        self._job.store_charges.clear()
        return seconds

    def _process_operations(self) -> Task:
        while self._operations:
            operation, on_reply = self._operations[0]
            if reply := operation():
                reply.add_done_callback(lambda r, to=on_reply: self._ready_replies.append((r, to)))
            yield self._take_charges()
            while self._ready_replies:
                reply, on_reply = self._ready_replies.popleft()
                rows = reply.result()()
                yield self._take_charges()
                on_reply(rows)
            self._operations.popleft()


class _WorkerRank:
    """A worker's messages in flight, and the conditions on them that it waits for."""

    def __init__(self, job: SimulatedJob, rank: int) -> None:
        self.job, self.rank, self.unsent_bytes = job, rank, 0.0
        self._resume: Callback | None = None
        self._is_done: Callable[[], bool] = bool

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        self._is_done = is_done
        if not is_done():
            self.job.engine.block(partial(setattr, self, "_resume"))

    def notify(self) -> None:
        if (resume := self._resume) and self._is_done():
            self._resume = None
            resume()


class _SimulatedReply(Reply):
    def __init__(self, worker: _WorkerRank) -> None:
        super().__init__()
        self._worker = worker

    def result(self, timeout: float | None = None) -> Reader:
        self._worker.wait_until(self.done)
        return super().result()


@dataclass(frozen=True)
class _ShardLink:
    """A `ShardLink` from one worker."""

    worker: _WorkerRank
    queue: _ShardQueue
    shard: Shard
    costs: TableCosts | None

    def _send(self, byte_count: float, operation: Operation, on_reply: object = None) -> None:
        worker = self.worker
        worker.unsent_bytes += byte_count

        def on_received() -> None:
            worker.unsent_bytes -= byte_count
            worker.notify()
            self.queue.put(operation, on_reply)

        worker.job.send(worker.rank, self.queue.rank, byte_count, on_received)

    def _send_request(self, byte_count: float, reply_bytes: float, operation: Operation) -> Reply:
        worker, reply = self.worker, _SimulatedReply(self.worker)

        def complete_reply(rows: RowBlock) -> None:
            reply.set_result(lambda: rows)
            worker.notify()

        def send_reply(rows: RowBlock) -> None:
            size = reply_bytes + rows.nbytes
            worker.job.send(self.queue.rank, worker.rank, size, partial(complete_reply, rows))

        self._send(byte_count, operation, send_reply)
        return reply

    def pull(self, keys: np.ndarray, min_state: ClockState) -> Reply:
        size = self.costs.pull_bytes[keys].sum() if self.costs else 0
        return self._send_request(0, size, partial(self.shard.pull, keys, min_state))

    def call(self, opcode: int, arguments: list[np.ndarray], min_state: ClockState) -> Reply:
        return self._send_request(0, 0, partial(self.shard.call, opcode, arguments, min_state))

    def push(self, worker: int, keys: np.ndarray, deltas: np.ndarray, copy: bool) -> None:
        size = self.costs.push_bytes[keys].sum() if self.costs else deltas.nbytes
        self._send(size, partial(self.shard.receive, worker, keys, deltas.copy()))

    def clock(self, worker: int) -> None:
        self._send(0, partial(self.shard.clock, worker))

    def wait_for_send_capacity(self) -> None:
        limit = QUEUED_BYTES_PER_THREAD * self.worker.job.layout.thread_count
        self.worker.wait_until(lambda: self.worker.unsent_bytes < limit)
