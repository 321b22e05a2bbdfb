"""The roles and thread counts of ranks, the cost model, and the warning about CPU binding."""

import os
import subprocess
from dataclasses import replace

import pytest

from tests.conftest import BIN_DIRECTORY
from topicmill.launch.cluster import costs, resources
from topicmill.launch.cluster.binding import list_binding_warnings
from topicmill.launch.cluster.costs import Workload
from topicmill.launch.cluster.resources import RankResources
from topicmill.launch.cluster.roles import assign_roles, choose_server_count

GIB, INF = 2**30, float("inf")
SMALL_TABLE = Workload.from_sizes(10**11, 10**6, table_bytes=GIB / 100)
LARGE_TABLE = Workload.from_sizes(10**10, 10**6, table_bytes=2 * GIB)
TINY_CORPUS = Workload.from_sizes(60_000, 400, table_bytes=10**5)


def make_ranks(hosts, cpus=range(8), host_cpus=INF, rank_cpus=INF, memory=64 * GIB):
    return [RankResources(host, frozenset(cpus), host_cpus, rank_cpus, memory) for host in hosts]


def make_bound_ranks(hosts, rank_count):
    """Return `rank_count` ranks on each host, each with a CPU of its own."""
    return [make_ranks(host, [cpu])[0] for host in hosts for cpu in range(rank_count)]


def choose_layout(ranks, workload):
    return assign_roles(ranks, choose_server_count(ranks, None, workload), None, workload)


@pytest.mark.parametrize("hosts", ["aaaabbbbcccc", "abcabcabcabc"])
def test_servers_are_distributed_over_hosts(hosts):
    roles = assign_roles(make_ranks(hosts), 3, None, SMALL_TABLE)
    assert sorted(hosts[rank] for rank in roles.server_ranks) == ["a", "b", "c"]
    assert sorted(roles.worker_ranks + roles.server_ranks) == list(range(12))
    assert roles.worker_ranks[0] == 0


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        (make_ranks("a"), 8),
        (make_ranks("aaa"), 4),
        (make_ranks("abc"), 8),
        (make_ranks("a", host_cpus=2.5), 2),
        (make_ranks("aaa", rank_cpus=3), 3),
        (make_ranks("a", [0]) + make_ranks("a", [1]), 1),
        (make_ranks("a" * 20), 1),
    ],
)
def test_the_thread_count_follows_the_available_cpus(ranks, expected):
    assert assign_roles(ranks, 1, None, SMALL_TABLE).thread_count == expected


@pytest.mark.parametrize("workload", [SMALL_TABLE, LARGE_TABLE, TINY_CORPUS])
@pytest.mark.parametrize("rank_count", [2, 3, 5, 9])
def test_ranks_that_share_two_cores_have_one_server(workload, rank_count):
    layout = choose_layout(make_ranks("a" * rank_count, range(2)), workload)
    assert (layout.worker_count, len(layout.server_ranks)) == (rank_count - 1, 1)


@pytest.mark.parametrize("workload", [SMALL_TABLE, LARGE_TABLE])
@pytest.mark.parametrize("host_count", [2, 13, 16])
def test_every_core_computes_if_a_server_shares_each_node(workload, host_count):
    ranks = make_ranks([f"n{index // 3}" for index in range(3 * host_count)], range(64))
    layout = choose_layout(ranks, workload)
    assert (layout.worker_count, layout.thread_count) == (2 * host_count, 32)
    assert len({ranks[rank].host for rank in layout.server_ranks}) == host_count


def test_servers_and_their_threads_grow_with_the_traffic():
    ranks = make_bound_ranks("abcd", 32)
    assert choose_server_count(ranks, None, SMALL_TABLE) == 1
    layout = choose_layout(ranks, LARGE_TABLE)
    cost = costs.estimate_pass_cost(ranks, layout, LARGE_TABLE)
    assert cost.servers == pytest.approx(cost.workers, rel=0.2)
    assert layout.server_thread_count == 1  # it has one CPU
    shared = make_ranks("aaabbb", range(64))
    assert choose_layout(shared, SMALL_TABLE).server_thread_count == 1
    assert 1 < choose_layout(shared, LARGE_TABLE).server_thread_count < 64


def test_a_slow_network_spreads_the_servers_over_the_hosts(monkeypatch):
    ranks = make_bound_ranks("abcd", 32)
    monkeypatch.setattr(costs, "NETWORK_BYTES_PER_SECOND", 10**6)
    assert choose_server_count(ranks, None, SMALL_TABLE) >= 4


def test_the_slurm_allocation_limits_the_cpus_of_a_host(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    assert resources.detect_resources().host_cpus == 1


@pytest.mark.parametrize(
    ("variable", "remedy"),
    [
        ("OMPI_COMM_WORLD_SIZE", "mpirun with --bind-to none"),
        ("MPI_LOCALNRANKS", "mpiexec with -bind-to none"),
        ("SLURM_STEP_NUM_TASKS", "--cpu-bind=none"),
    ],
)
def test_the_binding_warning_has_the_launchers_remedy(monkeypatch, variable, remedy):
    monkeypatch.setattr(os, "environ", {variable: "3"})
    ranks = [replace(rank, unbound_cpu_count=64) for rank in make_bound_ranks("a", 3)]
    layout = assign_roles(ranks, 1, None, SMALL_TABLE)
    (warning,) = list_binding_warnings(ranks, layout)
    assert "the 2 workers on a to 2 of 64 CPUs" in warning
    assert remedy in warning
    assert list_binding_warnings(ranks, layout, requested_threads=2)
    assert not list_binding_warnings(ranks, layout, requested_threads=1)
    assert not list_binding_warnings([replace(r, unbound_cpu_count=3) for r in ranks], layout)


@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2,
    reason="needs CPU affinity and two CPUs",
)
def test_train_and_doctor_report_a_bound_rank(planted, tmp_path):
    def run_mpiexec(binding, *arguments):
        launcher = [BIN_DIRECTORY / "mpiexec", "-bind-to", binding, "-n", "1"]
        command = [*launcher, BIN_DIRECTORY / "topicmill", *arguments]
        result = subprocess.run(command, check=True, capture_output=True, text=True, timeout=90)
        return result.stdout + result.stderr

    train = "train", planted, "-o", tmp_path, "--dry-run"
    assert "mpiexec with -bind-to none" in run_mpiexec("hwthread", *train)
    assert "mpiexec with -bind-to none" in run_mpiexec("hwthread", "doctor")
    assert "Warning" not in run_mpiexec("none", "doctor")
