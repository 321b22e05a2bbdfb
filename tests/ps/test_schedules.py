"""The consistency of each schedule when one worker is slow."""

import time
from collections import Counter

import numpy as np
import pytest

from tests.conftest import assert_counts_match_assignments, assert_same_model, run_cli, train_model
from topicmill.ps.schedules import MAX_EXCHANGES, Schedule, SliceScheduler
from topicmill.ps.shard import Shard
from topicmill.ps.stores import DenseStore
from topicmill.ps.tables import TableSpec
from topicmill.ps.transport.base import Layout
from topicmill.ps.transport.local import LocalTransport
from topicmill.workers.gibbs.worker import GibbsWorker


def run_schedule(schedule, worker_count=3, pass_count=8, server_count=2, delay=0.004):
    """Return the pulled rows, indexed by worker, pass and slice.

    A slice is one row, in which each worker counts its visits. Worker 0 is slow.
    """
    slice_count = 3 * worker_count
    pulled_rows = np.zeros((worker_count, pass_count, slice_count, worker_count), int)

    def make_store(keys):
        return DenseStore(len(keys), worker_count, np.int64)

    def run_worker(client):
        scheduler = SliceScheduler(client, "rows", "totals", schedule, 1)
        worker_index = client.worker_index

        def compute_deltas(index, rows, totals):
            pulled_rows[worker_index, pass_index, index] = rows[0]
            step = (index - 3 * worker_index) % slice_count
            assert totals[worker_index] == pass_index * slice_count + step
            totals[worker_index] += 1
            time.sleep(delay * (worker_index == 0))
            return np.eye(worker_count, dtype=np.int64)[[worker_index]]

        for pass_index in range(pass_count):  # noqa: B007
            scheduler.process_slices(list(np.arange(slice_count)[:, np.newaxis]), compute_deltas)

    loads = np.ones(slice_count, int)
    specs = {
        "rows": TableSpec(loads, make_store, schedule.orders_rows, range(1, slice_count)),
        "totals": TableSpec(np.ones(1, int), make_store, schedule.orders_totals),
    }
    LocalTransport().run_workers(
        specs, Layout((0,) * worker_count, 1, (0,) * server_count), run_worker
    )
    return pulled_rows


def test_rotate_pulls_include_all_earlier_workers_updates():
    visits = run_schedule(Schedule("rotate")).sum(axis=3).reshape(-1, 9)
    assert (np.sort(visits, axis=0) == np.arange(3 * 8)[:, np.newaxis]).all()


def test_sync_pulls_return_the_previous_pass():
    assert (run_schedule(Schedule("sync")) == np.arange(8).reshape(1, 8, 1, 1)).all()


@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_async_clock_gap_reaches_but_never_exceeds_the_staleness(staleness):
    pulled_rows = run_schedule(Schedule("async", staleness))
    assert (np.arange(8).reshape(1, 8, 1, 1) - pulled_rows).max() == staleness
    for worker in range(3):
        assert (pulled_rows[worker, :, :, worker] == np.arange(8)[:, np.newaxis]).all()


@pytest.mark.parametrize("staleness", [1, 3])
def test_gibbs_training_respects_the_staleness_bound_with_a_slow_worker(
    planted, tmp_path, monkeypatch, staleness, set_local_workers
):
    run_step, pass_counts, clock_gaps = GibbsWorker.run_step, [0, 0], []

    def record_clock_gap(worker):
        worker_index = worker._client.worker_index
        clock_gaps.append(pass_counts[worker_index] - min(pass_counts))
        time.sleep(0.03 * worker_index)
        report = run_step(worker)
        pass_counts[worker_index] += 1
        return report

    monkeypatch.setattr(GibbsWorker, "run_step", record_clock_gap)
    set_local_workers(2)
    train_model(planted, tmp_path, schedule="async", staleness=staleness, passes=30)
    assert max(clock_gaps) == staleness
    # If scoring or averaging were barriers, the clock gap would repeatedly drop to 0.
    assert Counter(clock_gaps)[staleness] > 15
    assert_counts_match_assignments(tmp_path, planted)


def test_server_load_is_linear_in_the_worker_count(monkeypatch):
    clock, call_counts, max_call_counts = Shard.clock, Counter(), {}

    def count_clock_call(shard, worker):
        call_counts[id(shard)] += 1
        clock(shard, worker)

    monkeypatch.setattr(Shard, "clock", count_clock_call)
    for worker_count in 16, 64:
        call_counts.clear()
        run_schedule(
            Schedule("rotate"), worker_count, pass_count=1, server_count=worker_count // 8, delay=0
        )
        max_call_counts[worker_count] = sorted(call_counts.values())[-2:]
    assert max_call_counts == {n: [n, n * MAX_EXCHANGES] for n in (16, 64)}


def test_sync_is_reproducible_over_mpi(planted, tmp_path, set_local_workers):
    flags = "--passes", 20, "--schedule", "sync", "--servers", 2, "--threads", 1
    run_cli("train", planted, "-o", tmp_path / "mpi", *flags, ranks=5)
    set_local_workers(3)
    train_model(planted, tmp_path / "local", passes=20, schedule="sync")
    assert_same_model(tmp_path / "mpi", tmp_path / "local")


@pytest.mark.slow
def test_async_stops_automatically_and_resumes_on_another_schedule(planted, tmp_path):
    flags = "--schedule", "async", "--staleness", 2, "--snapshot-every", 0.2, "--threads", 1
    run_cli("train", planted, "-o", tmp_path, *flags, ranks=4)
    assert_counts_match_assignments(tmp_path, planted)
    passes = train_model(planted, tmp_path, resume=True).training["passes"]
    model = train_model(
        planted, tmp_path, resume=True, passes=passes + 5, schedule="sync", threads=2
    )
    assert model.training["settings"]["schedule"] == "sync"
    assert_counts_match_assignments(tmp_path, planted)
