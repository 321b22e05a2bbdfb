"""A table workload for both transports. Usage as a script: job.py THREADS SERVERS [CASE].

THREADS applies to the workers and to the servers.
"""

import gc
import sys
import threading
import time
import tracemalloc
from concurrent.futures import Future

import numpy as np

from topicmill.kernels.count_rows import SparseRows
from topicmill.ps.client import QUEUED_BYTES_PER_THREAD, SINGLE_ROW_KEYS
from topicmill.ps.stores import CountStore, DenseStore
from topicmill.ps.tables import TableSpec
from topicmill.ps.transport.base import Layout

ROW_COUNT, WIDTH = 30, 20_000  # dense pulls are large enough for MPI's rendezvous mode
TOTALS = np.where(np.arange(ROW_COUNT) % 2, 50, 10**6)
LOADS = np.ones(ROW_COUNT, int)
SPECS = {
    "dense": TableSpec(LOADS, lambda keys: DenseStore(len(keys), WIDTH, np.float32), True),
    "counts": TableSpec(LOADS, lambda keys: CountStore(TOTALS[keys], WIDTH, np.int32), True),
}


def check_tables(client):
    dense, counts = client.get_table("dense"), client.get_table("counts")
    keys = np.arange(1, ROW_COUNT, 3)
    ones = np.ones(len(keys), np.int32)
    for clock in range(1, 5):
        dense.push(keys, np.outer(keys, np.ones(WIDTH)).astype(np.float32))
        counts.push(keys, SparseRows(np.arange(len(keys) + 1), (7 * keys).astype(np.uint32), ones))
        dense.clock()
        counts.clock()
        responses = dense.pull(np.arange(ROW_COUNT)), counts.pull(keys), counts.pull(keys[:0])
        push_count = clock * client.worker_count
        expected = np.where(np.arange(ROW_COUNT) % 3 == 1, np.arange(ROW_COUNT), 0) * push_count
        assert (responses[0].wait() == expected[:, np.newaxis]).all()
        assert np.array_equal(responses[1].wait().columns, 7 * keys)
        assert np.array_equal(responses[1].wait().values, ones * push_count)
        assert responses[2].wait().starts.tolist() == [0]
        sums = client.allreduce_sum([1, client.worker_index])
        assert sums.tolist() == [client.worker_count, sum(range(client.worker_count))]


class LargeRowStore(DenseStore):
    def read(self, keys):
        rows = np.zeros((1, 2**31 + 1000), np.uint8)
        rows[0, -1] = 7
        return rows


def pull_large_row(client):
    rows = client.get_table("large").pull(np.arange(1)).wait()
    assert (rows.shape, rows[0, -1], np.count_nonzero(rows)) == ((1, 2**31 + 1000), 7, 1)


class ConcurrentStore(DenseStore):
    """A call returns the pushed values in order, but only while another shard's call runs."""

    barrier = threading.Barrier(2, timeout=20)

    def add(self, keys, deltas):
        self._rows = np.append(self._rows, deltas)

    def call(self, opcode, arguments):
        self.barrier.wait()
        return self._rows


def call_two_shards(client):
    tables = [client.get_table("rows", part) for part in range(2)]
    for value in range(200):
        for part, table in enumerate(tables):
            table.push(SINGLE_ROW_KEYS + part, np.array([[value]]))
    for response in [table.call(0) for table in tables]:
        assert response.wait().tolist() == list(range(200))


class SlowStore(DenseStore):
    def add(self, keys, deltas):
        assert (deltas == deltas[0, 0]).all()
        time.sleep(0.01)
        self._rows += deltas[0, 0]


def push_to_slow_server(client):
    """Push 20 times the limit from one reused buffer."""
    table, deltas = client.get_table("rows"), np.empty((1, QUEUED_BYTES_PER_THREAD // 4), np.uint8)
    for value in range(80):
        deltas.fill(value)
        table.push(SINGLE_ROW_KEYS, deltas)
    assert table.pull(SINGLE_ROW_KEYS).wait() == sum(range(80))


def main(thread_count, server_count, case=None):
    from topicmill.launch.cluster.ranks import create_transport

    def raise_error(*_):
        raise ValueError("injected failure")

    def run_worker(client):
        if case == "all-workers" or (case == "worker" and client.worker_index == 1):
            raise_error()
        if case == "blocked-worker" and client.is_root:
            threading.Event().wait()
        if case == "mismatch" and client.is_root:
            client.wait_at_barrier()
        elif case == "mismatch":
            client.allreduce_sum([0])
        check_tables(client)
        client.wait_at_barrier()

    def busy_wait_once(_):
        DenseStore.advance_clock, deadline = lambda _: None, time.monotonic() + 2.5
        while time.monotonic() < deadline:
            pass

    if case == "server":
        DenseStore.add = raise_error
    if case == "slow-server":
        DenseStore.advance_clock = busy_wait_once
    transport = create_transport()
    if case in ("blocked-worker", "slow-server"):
        transport.set_timeout(1)
    try:
        ranks, worker_rank_count = tuple(range(transport.size)), transport.size - int(server_count)
        thread_count = int(thread_count)
        layout = Layout(
            ranks[:worker_rank_count], thread_count, ranks[worker_rank_count:], thread_count
        )
        if case == "large":
            spec = TableSpec(np.ones(1, int), lambda _: LargeRowStore(1, 1, np.uint8), False)
            transport.run_workers({"large": spec}, layout, pull_large_row)
        elif case == "concurrent":
            spec = TableSpec(np.ones(2, int), lambda _: ConcurrentStore(0, 1, int), False, [1])
            transport.run_workers({"rows": spec}, layout, call_two_shards)
        elif case == "bounded":
            tracemalloc.start()
            spec = TableSpec(np.ones(1, int), lambda _: SlowStore(1, 1, int), False)
            transport.run_workers({"rows": spec}, layout, push_to_slow_server)
            peak_bytes = tracemalloc.get_traced_memory()[1]
            assert peak_bytes < 4 * QUEUED_BYTES_PER_THREAD, (transport.rank, peak_bytes)
        else:
            gc.disable()  # answered pulls must be freed by reference counting alone
            transport.run_workers(SPECS, layout, run_worker)
            assert sum(isinstance(item, Future) for item in gc.get_objects()) <= thread_count
        transport.close()
    except Exception as error:
        transport.abort(repr(error), 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
