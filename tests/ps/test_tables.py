"""Tables, collective calls and the wire format, on both transports."""

import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.conftest import BIN_DIRECTORY
from tests.ps.job import SPECS, WIDTH, check_tables
from topicmill.common.thread_pool import ThreadPool
from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.float_rows import FloatRows
from topicmill.ps.blocks import decode_block, encode_block
from topicmill.ps.client import SINGLE_ROW_KEYS
from topicmill.ps.collectives import CollectiveMismatchError
from topicmill.ps.meter import Meter, Recorder
from topicmill.ps.shard import Shard
from topicmill.ps.stores import DenseStore
from topicmill.ps.tables import TableSpec, assign_shards, make_reduction_spec
from topicmill.ps.transport.base import Layout
from topicmill.ps.transport.local import LocalTransport
from topicmill.ps.transport.wire import (
    MIN_SEPARATE_BYTES,
    UNIT_BYTES,
    allocate_receive_buffer,
    decode_message,
    encode_message,
)
from topicmill.workers.gibbs.slices import make_slices
from topicmill.workers.spill_store import open_spill_store


def run_mpi_job(rank_count, *arguments):
    script = Path(__file__).with_name("job.py")
    command = map(
        str, [BIN_DIRECTORY / "mpiexec", "-n", rank_count, sys.executable, script, *arguments]
    )
    return subprocess.run(
        list(command), capture_output=True, text=True, timeout=60, stdin=subprocess.DEVNULL
    )


def transfer_message(header, arrays):
    received = []
    for buffer in encode_message(header, arrays, copy=False):
        received.append(allocate_receive_buffer(len(buffer) // UNIT_BYTES))
        received[-1][:-UNIT_BYTES] = buffer
    return decode_message(received)


@pytest.mark.parametrize(("worker_count", "server_count"), [(1, 1), (3, 1), (2, 5)])
def test_tables_in_one_process(worker_count, server_count):
    LocalTransport().run_workers(
        SPECS, Layout((0,) * worker_count, 1, (0,) * server_count), check_tables
    )


@pytest.mark.parametrize(
    ("worker_rank_count", "thread_count", "server_count"), [(1, 1, 1), (2, 2, 3)]
)
def test_tables_over_mpi(worker_rank_count, thread_count, server_count):
    result = run_mpi_job(worker_rank_count + server_count, thread_count, server_count)
    assert result.returncode == 0, result.stderr


def test_a_server_runs_shards_concurrently_and_each_in_order():
    result = run_mpi_job(2, 2, 1, "concurrent")
    assert result.returncode == 0, result.stderr


def test_a_slow_server_bounds_the_memory_of_both_ranks():
    result = run_mpi_job(2, 1, 1, "bounded")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("copy", [False, True])
def test_a_large_array_is_copied_only_on_request(copy):
    array = np.ones(MIN_SEPARATE_BYTES + 1)
    buffer, envelope = encode_message([1], [array], copy)
    assert np.shares_memory(buffer, array) != copy
    assert len(envelope) == 2 * UNIT_BYTES


@pytest.mark.parametrize(("worker_count", "server_count"), [(1, 1), (2, 1), (1, 2)])
def test_only_a_single_worker_gets_the_store_of_a_whole_part(worker_count, server_count):
    def run_worker(client):
        table = client.get_table("dense")
        store = table.get_local_store()
        assert (store is not None) == (worker_count == server_count == 1)
        if store:
            store.add(SINGLE_ROW_KEYS, np.float32(3))
            assert (table.pull(SINGLE_ROW_KEYS).wait() == 3).all()

    layout = Layout((0,) * worker_count, 1, (0,) * server_count)
    LocalTransport().run_workers(SPECS, layout, run_worker)


def test_waits_on_pool_threads_count_once():
    def run_worker(client):
        table = client.get_table("dense")
        if not client.is_root:
            all_waiting.wait(10)
            time.sleep(0.1)
        table.clock()
        if client.is_root:
            responses = [table.pull(SINGLE_ROW_KEYS + index) for index in range(4)]
            with ThreadPool(4) as pool:
                pool.run(lambda index: index and (all_waiting.wait(10), responses[index].wait()))
            record = client.meter.finish_pass(1)
            assert record["received"] == 3 * WIDTH * 4
            assert 0 < record["wait"] <= record["seconds"]

    all_waiting = threading.Barrier(4)
    LocalTransport().run_workers(SPECS, Layout((0, 0), 1, (0,)), run_worker)


@pytest.mark.skipif(psutil.virtual_memory().available < 7 << 30, reason="needs 7 GB")
def test_a_message_over_2_gb():
    result = run_mpi_job(2, 1, 1, "large")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("case", ["worker", "all-workers", "server"])
def test_a_failure_ends_the_mpi_job_with_one_message(case):
    result = run_mpi_job(3, 2, 1, case)
    assert result.returncode != 0
    assert result.stderr.count("injected failure") == 1


def test_a_failing_thread_unblocks_the_other_workers():
    unblocked = threading.Event()

    def run_worker(client):
        if client.worker_index == 1:
            raise ValueError("injected failure")
        try:
            client.allreduce_sum([1])
        finally:
            unblocked.set()

    with pytest.raises(ValueError, match="injected failure"):
        LocalTransport().run_workers({}, Layout((0, 0), 1, (0,)), run_worker)
    assert unblocked.wait(10)


def run_two_workers(worker_function):
    specs = {"maxima": make_reduction_spec(np.maximum)}
    LocalTransport().run_workers(specs, Layout((0, 0), 1, (0,) * 3), worker_function)


def test_a_barrier_waits_for_all_workers_and_keeps_pending_reductions():
    arrivals = []

    def run_worker(client):
        for index in range(3):
            get_sum = client.start_reduction([index, 1])
            time.sleep(0.02 * client.worker_index)
            arrivals.append(index)
            client.wait_at_barrier()
            assert arrivals.count(index) == 2
            assert get_sum().tolist() == [2 * index, 2]

    run_two_workers(run_worker)


@pytest.mark.parametrize(
    ("mismatched_call", "description"),
    [
        (lambda client: client.wait_at_barrier(), "a barrier"),
        (lambda client: client.allreduce_sum([0]), "a reduction in table 'sums' of shape (1,)"),
        (lambda client: client.allreduce_sum([[1, 2]]), "table 'sums' of shape (1, 2)"),
        (lambda client: client.start_reduction([1, 2], "maxima")(), "'maxima' of shape (2,)"),
    ],
)
def test_mismatched_collective_calls_raise(mismatched_call, description):
    def run_worker(client):
        client.wait_at_barrier()
        if client.is_root:
            client.allreduce_sum([1, 2])
        else:
            mismatched_call(client)

    with pytest.raises(CollectiveMismatchError, match="collective call 2 is") as caught:
        run_two_workers(run_worker)
    assert "a reduction in table 'sums' of shape (2,) on worker 0" in str(caught.value)
    assert f"{description} on worker 1" in str(caught.value)


def test_mismatched_collective_calls_end_the_mpi_job():
    result = run_mpi_job(3, 1, 1, "mismatch")
    assert result.returncode != 0
    assert result.stderr.count("a barrier on worker 0") == 1


@pytest.mark.parametrize(
    "block",
    [
        np.ones((2, 3)),
        FloatRows(np.array([0, 2]), np.float32([1, 2])),
        SparseRows(np.array([0, 1]), np.uint32([5]), np.int32([7])),
    ],
)
def test_the_type_tag_restores_a_block(block):
    type_tag, arrays = encode_block(block)
    (received_tag,), received = transfer_message([type_tag], arrays)
    decoded = decode_block(received_tag, received)
    assert type(decoded) is type(block)
    np.testing.assert_equal(decoded, block)


def test_an_ordered_table_applies_complete_clocks_in_worker_order():
    shard = Shard(DenseStore(1, 1, np.float32), 0, ordered=True, worker_count=3)
    reply = shard.pull(SINGLE_ROW_KEYS, (1, 0))
    for worker, delta in (2, 1), (0, 1e10), (1, -1e10):
        assert not reply.done()
        shard.push(worker, SINGLE_ROW_KEYS, np.float32([[delta]]))
        shard.clock(worker)
        shard.push(worker, SINGLE_ROW_KEYS, np.float32([[100]]))
    assert reply.result()() == 1  # in arrival order, the 1 would be lost to rounding


def test_messages_keep_their_types_and_shapes():
    arrays = [np.arange(5, dtype=np.uint16), np.zeros((0, 3)), np.ones((2, 40), np.float32)[:, ::2]]
    large_arrays = [np.arange(MIN_SEPARATE_BYTES + extra, dtype=np.int32) for extra in (0, 3)]
    large_arrays += [np.arange(3), np.arange(MIN_SEPARATE_BYTES).reshape(4, -1).T]
    header, decoded = transfer_message([7, -(2**40)], arrays + large_arrays)
    assert header == [7, -(2**40)]
    for sent, received in zip(arrays + large_arrays, decoded, strict=True):
        np.testing.assert_array_equal(received, sent, strict=True)


def test_slices_and_servers_have_equal_loads():
    counts = 10**5 // np.arange(30, 20_000)
    slices = make_slices(counts, 12)
    assert np.array_equal(slices.words[slices.keys], np.arange(len(counts)))
    token_counts = np.add.reduceat(counts[slices.words], slices.starts[:-1])
    assert token_counts.max() < 1.01 * token_counts.min()
    spec = TableSpec(counts[slices.words], None, ordered=False, cuts=slices.starts[1:-1])
    shards = [shard for shard in assign_shards({"rows": spec}, 5) if shard.table == "rows"]
    assert [key for shard in shards for key in shard.keys] == list(range(len(counts)))
    assert all(shard.keys.stop <= slices.starts[shard.part + 1] for shard in shards)
    shard_loads = [spec.loads[shard.keys].sum() for shard in shards]
    loads = np.bincount([shard.server for shard in shards], shard_loads)
    assert max(loads) < 1.05 * min(loads)


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_a_spill_slot_returns_the_last_stored_value(tmp_path, is_on_disk):
    meter = Meter("", "compute", Recorder())
    with open_spill_store(tmp_path if is_on_disk else None, meter) as store:
        slots = store.create_slot(), store.create_slot()
        for size in 0, 5, 1000, 3:
            for index, slot in enumerate(slots):
                slot.put(SparseRows(np.arange(size) + index, np.ones(size, np.uint32), index))
                slot.prefetch()
            for index, slot in enumerate(slots):
                starts, columns, scalar = slot.get()
                assert np.array_equal(starts, np.arange(size) + index)
                assert (columns.dtype, columns.sum(), scalar) == (np.uint32, size, index)
        assert not list(tmp_path.iterdir())
