"""Memory plans and streaming."""

import re
import shutil
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import (
    assert_counts_match_assignments,
    assert_same_model,
    read_timings,
    run_cli,
    train_model,
)
from tests.launch.cluster.test_roles import make_ranks
from tests.workers.gibbs.test_training import match_planted_topics
from topicmill import TopicmillError
from topicmill.corpus.packed import corpus as packed
from topicmill.launch.cluster import layout, resources
from topicmill.launch.cluster.costs import Workload
from topicmill.launch.settings import JobSettings
from topicmill.launch.storage import snapshot_parts, snapshots
from topicmill.workers.base import MemoryEstimate

GIB = 2**30


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max",
                          "job/step/cpu.max": "max 100", "cpu.max": "150 100"}),
        ("4:memory:/job\n1:cpu,cpuacct:/job",
         {"memory/job/memory.limit_in_bytes": "4096", "cpu,cpuacct/cpu.cfs_quota_us": "150",
          "cpu,cpuacct/cpu.cfs_period_us": "100", "cpu,cpuacct/job/cpu.cfs_quota_us": "-1",
          "cpu,cpuacct/job/cpu.cfs_period_us": "100"}),
    ],
)  # fmt: skip
def test_cgroup_limits_are_detected(tmp_path, monkeypatch, groups, files):
    for name, text in (files | {"cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "PROCESS_CGROUPS", tmp_path / "cgroup")
    detected = resources.detect_resources()
    assert (detected.host_cpus, detected.host_memory) == (1.5, 4096)


def make_plan(ranks, **options):
    def estimate_memory(partition):
        return MemoryEstimate(
            rank_bytes=0,
            thread_bytes=100 * GIB / partition.total_thread_count / partition.block_count,
            table_bytes=6 * GIB,
            in_flight_bytes=0,
        )

    workload = Workload.from_sizes(10**10, 10**6, table_bytes=0)
    return layout.plan_resources(ranks, JobSettings(**options), workload, estimate_memory, Path())


def test_a_plan_adds_servers_and_blocks_until_it_fits():
    unlimited = make_plan(make_ranks("abcdefgh"))
    limited = make_plan(make_ranks("abcdefgh"), memory="2 GiB")
    assert (len(unlimited.layout.server_ranks), unlimited.partition.block_count) == (1, 1)
    assert len(limited.layout.server_ranks) == 4
    assert 1.8 * GIB < limited.worker_bytes <= 2 * GIB
    assert make_plan(make_ranks("a")).partition.block_count == 2
    with pytest.raises(TopicmillError, match=r"server rank needs about 3.3G.*raise --servers"):
        make_plan(make_ranks("abcdefgh"), memory="2g", servers=2)
    with pytest.raises(TopicmillError, match=r"a has 4.0G.*start more MPI ranks"):
        make_plan(make_ranks("a", memory=4 * GIB))


@pytest.mark.parametrize(("does_shrink", "location"), [(True, "disk"), (False, "the servers")])
def test_the_plan_says_where_nonresident_rows_are(does_shrink, location):
    def estimate_memory(partition):
        resident_bytes = 6 * GIB * partition.resident_fraction
        table_bytes = resident_bytes if does_shrink else 6 * GIB
        return MemoryEstimate(
            0, 0, table_bytes, 0, worker_bytes=resident_bytes, can_spill=partition.is_distributed
        )

    ranks, workload = make_ranks("abcde"), Workload.from_sizes(10**6, 10**3, table_bytes=0)
    job = JobSettings(memory="4G", servers=2)
    plan = layout.plan_resources(ranks, job, workload, estimate_memory, Path())
    assert plan.row_file_bytes == 3 * GIB * does_shrink
    assert plan.describe().endswith(f"50% of the table's rows stay on {location}.")


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler": "dense", "schedule": "rotate"},
        {"sampler": "sparse", "schedule": "async"},
        {"sampler": "mh", "schedule": "sync", "passes": 150},
    ],
    ids=str,
)
def test_streaming_recovers_planted_topics(planted, tmp_path, tiny_blocks, settings):
    model = train_model(planted, tmp_path, **{"topics": 14, "passes": 50, "threads": 2} | settings)
    assert match_planted_topics(model)[1] > 0.97
    assert_counts_match_assignments(tmp_path, planted)
    assert all(record["disk"] > 0 for record in read_timings(tmp_path))


def test_a_streamed_run_resumes_to_the_same_model_or_in_memory(
    planted, tmp_path, tiny_blocks, monkeypatch
):
    monkeypatch.setattr(snapshots, "RETAINED_SNAPSHOT_COUNT", 10**6)
    monkeypatch.setattr(snapshot_parts, "SEGMENT_BYTES", 1000)  # so that it has many segments
    uninterrupted = tmp_path / "uninterrupted"
    train_model(planted, uninterrupted, threads=2, passes=25, sampler="sparse", snapshot_every=0)
    for name in "pass-000003", "pass-000022":
        for run in tmp_path / name, tmp_path / f"{name}-in-memory":
            shutil.copytree(uninterrupted / "snapshots" / name, run / "snapshots" / name)
        train_model(planted, tmp_path / name, resume=True, threads=2, scratch=str(tmp_path))
        assert_same_model(tmp_path / name, uninterrupted)
        run_cli("train", planted, "-o", run, "--resume", "--threads", 3)
        assert_counts_match_assignments(run, planted)


def test_document_ranges_do_not_depend_on_the_chunk_length(planted, monkeypatch):
    unchunked = packed.PackedCorpus(planted)
    ranges = {count: unchunked.split_into_ranges(count) for count in (1, 13, 1000)}
    monkeypatch.setattr(packed, "SAMPLE_STRIDE", 7)
    monkeypatch.setattr(packed, "CHUNK_LENGTH", 14)  # a multiple of the stride
    chunked = packed.PackedCorpus(planted)
    assert np.array_equal(chunked.length_histogram, unchunked.length_histogram)
    for count in ranges:
        assert chunked.split_into_ranges(count) == ranges[count]
        assert list(chain.from_iterable(ranges[count])) == list(range(unchunked.n_documents))


def test_a_dry_run_prints_the_plan_and_changes_nothing(planted, planted_run, tmp_path):
    modification_times = {path: path.stat().st_mtime_ns for path in planted_run.rglob("*")}
    texts = planted.with_name("texts.txt")
    for run, ranks in (planted_run, 1), (tmp_path / "new", 3):
        result = run_cli("train", texts, "-o", run, "--overwrite", "--dry-run", ranks=ranks)
        assert re.search(r"Layout: .* thread.*\. Memory: up to \d+M", result.stderr)
    assert {path: path.stat().st_mtime_ns for path in planted_run.rglob("*")} == modification_times
    assert not list(tmp_path.iterdir())
