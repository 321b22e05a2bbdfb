"""`topicmill doctor`: reports a job's environment and tests communication between its ranks."""

import platform
import time
from importlib.metadata import version

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.kernels.jit import CACHE_DIRECTORY
from topicmill.launch.cluster import layout
from topicmill.launch.cluster.binding import list_binding_warnings
from topicmill.launch.cluster.costs import Workload
from topicmill.launch.cluster.launcher import detect_launcher
from topicmill.launch.cluster.ranks import get_mpi_library_version
from topicmill.launch.cluster.resources import (
    RankResources,
    count_total_cpus,
    detect_resources,
    group_by_host,
)
from topicmill.launch.cluster.roles import assign_roles, choose_server_count
from topicmill.ps.client import SINGLE_ROW_KEYS, Client
from topicmill.ps.stores import DenseStore
from topicmill.ps.tables import TableSpec
from topicmill.ps.transport.base import Layout, Transport

ROW_BYTES, BARRIER_COUNT = 1 << 22, 20
# The layout depends on the corpus, so the report shows that of a large one.
TYPICAL_WORKLOAD = Workload.from_sizes(10**10, word_count=10**6, table_bytes=2**30)


def _describe_hosts(ranks: list[RankResources]) -> list[str]:
    return [
        f"Host {host}: {layout.format_count(len(group), 'rank')},"
        f" {count_total_cpus(group):g} CPUs, {layout.format_size(group[0].host_memory)}"
        for host, group in group_by_host(ranks).items()
    ]


def _measure_round_trip(transport: Transport, roles: Layout) -> str:
    """Time pulls and barriers. Each worker adds ones to one server's row and verifies the sum."""
    server_count, width, report = len(roles.server_ranks), ROW_BYTES // 4, [""]
    loads = np.ones(server_count, int)
    spec = TableSpec(loads, lambda keys: DenseStore(len(keys), width, np.int32), ordered=False)

    def run_worker(client: Client) -> None:
        table, worker = client.get_table("test"), client.worker_index
        keys = SINGLE_ROW_KEYS + worker % server_count
        expected = len(range(keys[0], client.worker_count, server_count))
        table.push(keys, np.ones((1, width), np.int32))
        table.clock()
        table.pull(keys[:0]).wait()
        start_time = time.perf_counter()
        if (table.pull(keys).wait() != expected).any():
            raise TopicmillError(f"worker {worker} pulled a sum other than {expected}")
        seconds = client.allreduce_sum([time.perf_counter() - start_time])[0] / client.worker_count
        start_time = time.perf_counter()
        for _ in range(BARRIER_COUNT):
            client.wait_at_barrier()
        latency = (time.perf_counter() - start_time) / BARRIER_COUNT * 1e3
        rate = ROW_BYTES / seconds / 1e6
        report[0] = f"Round trip: OK, {rate:,.0f} MB/s per worker, {latency:.1f} ms per barrier"

    transport.run_workers({"test": spec}, roles, run_worker)
    return report[0]


def run_diagnostics(transport: Transport) -> list[str]:
    """Return the lines of the report, which is complete only on rank 0. Collective."""
    ranks = transport.run_on_all(detect_resources)
    server_count = choose_server_count(ranks, None, TYPICAL_WORKLOAD)
    roles = assign_roles(ranks, server_count, None, TYPICAL_WORKLOAD)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numba", "h5py", "mpi4py"))
    return [
        f"topicmill {version('topicmill')}, Python {platform.python_version()}, {libraries}",
        f"Launcher: {detect_launcher().launcher}",
        f"MPI library: {get_mpi_library_version() or 'none found; topicmill runs in one process'}",
        f"Kernel cache: {CACHE_DIRECTORY}",
        *_describe_hosts(ranks),
        f"Layout: {layout.describe_layout(roles, ranks)}",
        *list_binding_warnings(ranks, roles),
        _measure_round_trip(transport, roles),
    ]
