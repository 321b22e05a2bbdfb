"""The threads of a worker share one copy of the rows."""

import sys
import threading

import numpy as np
import pytest

from tests.conftest import (
    assert_counts_match_assignments,
    assert_same_model,
    read_timings,
    train_model,
)
from topicmill.kernels.count_rows import SparseRows, allocate_sparse_rows, extract_deltas
from topicmill.ps.stores import CountStore
from topicmill.workers.gibbs import plan, thread_state
from topicmill.workers.gibbs.slices import make_slices


def test_partitions_have_equal_loads_and_cover_every_token_once():
    counts = 10**6 // np.arange(1, 20_000)
    slices = make_slices(counts, 3, thread_count=16, min_units=8, is_dense=counts > 100)
    keys, rows, part_indices, part_counts = slices.units.T
    loads = np.add.reduceat(counts[slices.words[keys]] / part_counts, slices.unit_starts[:-1])
    assert loads.max() < 1.02 * loads.min()
    assert len(set(zip(keys, part_indices, strict=True))) == len(keys)
    assert np.array_equal(np.bincount(keys)[keys], part_counts)
    assert (part_indices < part_counts).all()
    assert len(set(keys)) == len(counts)
    for index, sources in enumerate(slices.replica_sources):
        units = slice(*slices.unit_starts[[32 * index, 32 * index + 32]])
        resolved = np.array([row if row >= 0 else sources[~row] for row in rows[units]])
        assert len(sources) > 0
        assert len(set(rows[units])) == len(resolved)
        assert np.array_equal(slices.starts[index] + resolved, keys[units])


def test_extract_deltas_matches_the_dense_difference():
    rng, totals, keys = np.random.default_rng(0), np.array([1, 3, 9, 500, 4]), np.arange(5)
    old, new = (rng.multinomial(totals, np.full(40, 1 / 40)) for _ in range(2))

    def to_rows(matrix):
        starts = np.r_[0, np.count_nonzero(matrix, axis=1).cumsum()]
        return SparseRows(starts, np.uint32(matrix.nonzero()[1]), np.int32(matrix[matrix != 0]))

    store, deltas = CountStore(totals, 40, np.int32), allocate_sparse_rows(5, 400, np.int32)
    store.add(keys, to_rows(new))
    extract_deltas(store.rows, keys, to_rows(old), np.zeros(40, np.int32), deltas)
    size, actual = deltas.starts[-1], np.zeros_like(old)
    actual[keys.repeat(np.diff(deltas.starts)), deltas.columns[:size]] = deltas.values[:size]
    assert np.array_equal(actual, new - old)
    assert size == np.count_nonzero(new - old)
    assert not store.rows.cells.any()


@pytest.mark.parametrize("sampler", ["dense", "sparse", "mh"])
@pytest.mark.parametrize("worker_count", [1, 2])
def test_many_threads_repeat_and_resume_bit_for_bit(
    planted, tmp_path, sampler, worker_count, set_local_workers, monkeypatch
):
    set_local_workers(worker_count)
    monkeypatch.setattr(plan, "MAX_TOTALS_PER_ROW", 32)
    settings = {"topics": 70, "threads": 12, "sampler": sampler, "anneal": False, "servers": 2}
    train_model(planted, tmp_path / "a", passes=8, **settings)
    train_model(planted, tmp_path / "b", passes=5, **settings)
    train_model(planted, tmp_path / "b", passes=8, resume=True, **settings)
    assert_same_model(tmp_path / "a", tmp_path / "b")
    assert_counts_match_assignments(tmp_path / "b", planted)


def test_a_failed_thread_releases_those_that_wait_in_the_kernel(planted, tmp_path, monkeypatch):
    process_slice = thread_state.ThreadState.process_slice

    def fail_on_one_thread(state, *arguments):
        if state._thread == 3:
            raise MemoryError
        process_slice(state, *arguments)

    monkeypatch.setattr(thread_state.ThreadState, "process_slice", fail_on_one_thread)
    with pytest.raises(MemoryError):
        train_model(planted, tmp_path, threads=6)


def test_pulled_bytes_do_not_grow_with_the_threads(planted, tmp_path, set_local_workers):
    set_local_workers(2)
    byte_counts = []
    for threads in 1, 16:
        train_model(
            planted, run := tmp_path / str(threads), passes=3, anneal=False, threads=threads
        )
        byte_counts.append(sum(row["received"] for row in read_timings(run) if row["pass"] == 2))
    assert 0 < byte_counts[1] < 1.2 * byte_counts[0]


def test_python_calls_grow_linearly_with_the_threads(planted, tmp_path):
    def count_calls(passes):
        events = []
        threading.setprofile(lambda _, event, __: events.append(event))
        try:
            train_model(planted, tmp_path, overwrite=True, passes=passes, anneal=False, threads=32)
        finally:
            threading.setprofile(sys.getprofile())
        return events.count("call") + events.count("c_call")

    count_calls(5)  # loads the kernels
    assert (count_calls(25) - count_calls(5)) / 20 < 20_000
