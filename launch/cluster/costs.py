"""A cost model of one pass on a layout. docs/how-to/cluster.md explains it.

The layout determines a run's random draws, so the model uses constants and never a timing.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from topicmill.launch.cluster.resources import RankResources, count_total_cpus
from topicmill.ps.transport.base import Layout

SECONDS_PER_TOKEN = 60e-9  # on a worker thread
SECONDS_PER_TOKEN_AND_ROW_BYTE = 0.1e-9  # in addition, for each byte of table per word
SERVER_SECONDS_PER_BYTE = 2e-9  # which a server's threads share
SERVER_SECONDS_PER_MESSAGE = 40e-6  # on the one thread that calls MPI
MESSAGES_PER_WORKER_PAIR = 12  # per block: 3 table parts for each worker, and 4 messages for each
NETWORK_BYTES_PER_SECOND = 25e9 / 8  # of a host


@dataclass(frozen=True)
class Workload:
    """The size of one pass."""

    token_count: int
    word_count: int
    table_bytes: float
    compute_seconds: float  # the CPU time of all workers

    @classmethod
    def from_sizes(cls, token_count: int, word_count: int, table_bytes: float) -> Self:
        row_seconds = SECONDS_PER_TOKEN_AND_ROW_BYTE * table_bytes / word_count
        compute_seconds = token_count * (SECONDS_PER_TOKEN + row_seconds)
        return cls(token_count, word_count, table_bytes, compute_seconds)

    def compute_traffic_bytes(self, block_count: int) -> float:
        """Return the bytes of `block_count` blocks, which each exchange the rows of their words."""
        return self.table_bytes * min(block_count, self.token_count / self.word_count)


class PassCost(NamedTuple):
    """Lower bounds on the seconds of one pass, one for each resource."""

    workers: float
    servers: float
    network: float
    all_cpus: float  # if the workers' and servers' work were spread evenly over the job's CPUs

    @property
    def seconds(self) -> float:
        return max(self)


def count_computing_cpus(ranks: list[RankResources], layout: Layout) -> float:
    """Return the number of CPUs that the workers' threads can occupy."""
    cpu_count = count_total_cpus([ranks[rank] for rank in layout.worker_ranks])
    return min(layout.worker_count * layout.thread_count, cpu_count)


def estimate_pass_cost(
    ranks: list[RankResources], layout: Layout, workload: Workload, block_count: int = 1
) -> PassCost:
    """Return the cost of a pass in which each thread processes `block_count` blocks."""
    worker_seconds = workload.compute_seconds / count_computing_cpus(ranks, layout)
    if len(ranks) == 1:
        return PassCost(worker_seconds, 0, 0, 0)
    total_block_count = layout.worker_count * block_count
    traffic_bytes = workload.compute_traffic_bytes(total_block_count)
    row_seconds = SERVER_SECONDS_PER_BYTE * traffic_bytes
    message_count = MESSAGES_PER_WORKER_PAIR * layout.worker_count * total_block_count
    message_seconds = SERVER_SECONDS_PER_MESSAGE * message_count
    servers = [ranks[rank] for rank in layout.server_ranks]
    server_cpus = min(len(servers) * layout.server_thread_count, count_total_cpus(servers))
    remote_bytes = traffic_bytes * (1 - 1 / len({rank.host for rank in ranks}))
    return PassCost(
        worker_seconds,
        row_seconds / server_cpus + message_seconds / len(servers),
        remote_bytes / (NETWORK_BYTES_PER_SECOND * len({rank.host for rank in servers})),
        (workload.compute_seconds + row_seconds + message_seconds) / count_total_cpus(ranks),
    )


def count_server_threads(ranks: list[RankResources], layout: Layout, workload: Workload) -> int:
    """Return the threads with which a server's work on rows takes a tenth of the workers' time.

    Workers wait for part of that work, such as an update of the whole table between passes.
    """
    row_seconds = SERVER_SECONDS_PER_BYTE * workload.compute_traffic_bytes(layout.worker_count)
    worker_seconds = workload.compute_seconds / count_computing_cpus(ranks, layout)
    return math.ceil(10 * row_seconds / (len(layout.server_ranks) * worker_seconds))
