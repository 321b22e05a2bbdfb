"""The simulator against cases with known answers, and the profiler against a known program."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.scaling.cluster import Hardware, MessageCosts, SimulatedJob, TableCosts
from benchmarks.scaling.runs import Case
from benchmarks.scaling.simulator import Costs, simulate_pass
from benchmarks.scaling.workloads import WAKE_SECONDS, WORKLOADS, scale_corpus, time_rotation
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.ps.schedules import Schedule, SliceScheduler
from topicmill.ps.stores import DenseStore
from topicmill.ps.tables import TableSpec
from topicmill.ps.transport.base import Layout

ROOT = Path(__file__).parents[1]


def simulate_sweep(hardware, server_thread_count=1, row_bytes=0, read_seconds=0):
    """Return the seconds in which two workers process six slices that take a second each."""
    job = SimulatedJob(Layout((0, 1), 1, (2,), server_thread_count), hardware, MessageCosts())
    specs = {
        "rows": TableSpec(np.ones(6, int), None, False, range(1, 6)),
        "totals": TableSpec(np.ones(1, int), lambda _: DenseStore(1, 1, int), True),
    }
    costs = TableCosts(*np.outer([row_bytes, 0, read_seconds, 0, 0], np.ones(6)))

    def run_worker(client):
        scheduler = SliceScheduler(client, "rows", "totals", Schedule(), 1)
        keys = list(np.arange(6)[:, np.newaxis])
        scheduler.process_slices(keys, lambda _, rows, __: job.compute(client, 1) or rows)

    job.run_workers(specs, {"rows": costs}, run_worker)
    return job.engine.now


@pytest.mark.parametrize(
    ("hardware", "options", "expected_seconds"),
    [
        (Hardware((0, 0, 0), 2), {}, 6),
        (Hardware((0, 0, 0), 1), {}, 12),
        # The server's link or its one thread handles 12 slices, and the last is then sampled.
        (Hardware((0, 1, 2), 1, bytes_per_second=1e6), {"row_bytes": 2e6}, 12 * 2 + 1),
        (Hardware((0, 1, 2), 4), {"read_seconds": 2}, 12 * 2 + 1),
        # Four threads read the first slices at once, and prefetching hides the other reads.
        (Hardware((0, 1, 2), 4), {"read_seconds": 0.9, "server_thread_count": 4}, 0.9 + 6),
    ],
)
def test_the_slowest_resource_determines_a_sweep(hardware, options, expected_seconds):
    assert simulate_sweep(hardware, **options) == pytest.approx(expected_seconds, rel=0.01)


def test_a_slow_partition_serializes_a_rotation():
    task_seconds = np.ones((2, 4, 8))
    task_seconds[1] = np.eye(8)[0]
    expected = [8, 4 + 3 * WAKE_SECONDS]
    assert time_rotation(task_seconds, 8) == pytest.approx(expected, abs=10 * WAKE_SECONDS)


@pytest.mark.parametrize("model", WORKLOADS)
def test_a_pass_without_overheads_scales_almost_linearly(planted, tmp_path, model):
    corpus = scale_corpus(PackedCorpus(planted), 10**9, 1000)
    workload = WORKLOADS[model](Case(planted, tmp_path, model, 8), corpus, Layout((0, 1), 4, (2,)))
    costs = Costs(1e-7, MessageCosts(), *[0] * 7)
    prediction = simulate_pass(workload, costs, Hardware((0, 1, 2), 4))
    assert prediction.seconds == pytest.approx(1e-7 * corpus.n_tokens / 8, rel=0.05)


def test_a_simulated_deadlock_raises():
    job = SimulatedJob(Layout((0, 1), 1, (2,)), Hardware((0, 0, 0), 1), MessageCosts())
    with pytest.raises(RuntimeError, match="deadlocked"):
        job.run_workers({}, {}, lambda client: client.is_root and client.wait_at_barrier())


PROFILED_SCRIPT = """
import time, numba
from benchmarks.scaling.instrumented import *
sampler = SerialSampler()
instrument_pool(KernelClock())
def sum_roots(count):
    total = 0.0
    for index in range(count):
        total += index**0.5
    return total
releasing, holding = numba.njit(sum_roots, nogil=True), numba.njit(sum_roots)
releasing(1), holding(1)
def run_task(index):
    holding(10**7)
    releasing(6 * 10**7)
before, start = Counter(sampler.get_counts()), time.process_time()
releasing(8 * 10**7)
ThreadPool(8).run(run_task)
counts, seconds = Counter(sampler.get_counts()) - before, time.process_time() - start
print(counts["serial_samples"] / counts["samples"], 1 - COUNTERS["kernel"] / seconds)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the profiler needs Linux's thread clocks")
def test_the_profiler_measures_a_known_serial_fraction():
    """An eighth of the work holds the GIL, and an eighth runs outside the pool."""
    command = [sys.executable, "-c", PROFILED_SCRIPT]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=120)
    assert [*map(float, output.split())] == pytest.approx([0.25, 0.25], abs=0.08)
