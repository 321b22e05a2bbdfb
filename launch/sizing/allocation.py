"""Chooses the CPUs, ranks and memory to request, and plans the job as its ranks will."""

import math
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from topicmill.launch.cluster.costs import NETWORK_BYTES_PER_SECOND, Workload
from topicmill.launch.cluster.layout import (
    InsufficientMemoryError,
    MemoryEstimator,
    ResourcePlan,
    plan_resources,
)
from topicmill.launch.cluster.resources import RankResources
from topicmill.launch.cluster.roles import (
    MIN_TOKENS_PER_THREAD,
    check_server_count,
    choose_server_count,
)
from topicmill.launch.cluster.slurm import (
    DEFAULT_CPUS_PER_NODE,
    MEGABYTES_PER_CPU,
    Allocation,
    SlurmSettings,
)
from topicmill.launch.settings import MAX_MEMORY_BYTES, JobSettings
from topicmill.launch.sizing.nodes import NodeType

# More threads wait longer for their rank's serial work, and more ranks pull more copies of a row.
MAX_THREADS_PER_WORKER = 32
PAGE_CACHE_FACTOR = 1.25  # requested memory relative to the job's; the excess is for read-ahead
MIN_NODE_MEGABYTES = 4000  # the minimum of the default request
MIN_RANK_MEGABYTES = 512  # packing raw text needs this regardless of --memory
ALLOCATABLE_MEMORY_FRACTION = 0.95  # of a node; sinfo includes what a site reserves for the system
MAX_SEARCHED_NODES = 1024  # if the size of the partition is unknown


@dataclass(frozen=True)
class Allocator:
    """The user's request and the partition's nodes."""

    slurm: SlurmSettings
    job: JobSettings
    node: NodeType | None
    workload: Workload | None = None  # None if the job could not be sized

    def _count_shared_cpus(self, node_count: int) -> int:
        """Return all of a node's CPUs, unless the corpus is too small for that many threads."""
        if self.slurm.cpus_per_node or not self.node:
            return self.slurm.cpus_per_node or max(DEFAULT_CPUS_PER_NODE, self.job.threads or 0)
        token_count = self.workload.token_count if self.workload else math.inf
        useful_count = token_count / (MIN_TOKENS_PER_THREAD * node_count)
        useful_count = max(useful_count, DEFAULT_CPUS_PER_NODE, self.job.threads or 0)
        return int(min(self.node.cpu_count, useful_count))

    def _count_workers(self, node_count: int, cpu_count: int) -> int:
        """Return the workers of each node, preferably a divisor of its `cpu_count`."""
        if self.job.threads:
            return max(cpu_count // self.job.threads, 1)
        if node_count == 1:  # one process updates its tables in place
            return 1
        min_count = math.ceil(cpu_count / MAX_THREADS_PER_WORKER)
        if workload := self.workload:
            traffic_bytes = workload.compute_traffic_bytes(min_count * node_count)
            if traffic_bytes / NETWORK_BYTES_PER_SECOND > workload.compute_seconds / cpu_count:
                return 1  # the network is the bottleneck, and each worker adds to the traffic
        return min(range(min_count, 2 * min_count), key=lambda count: cpu_count % count)

    def _allocate_cpus(self, node_count: int) -> Allocation:
        slurm = self.slurm
        if slurm.ntasks_per_node or slurm.cpus_per_task:
            task_cpus = slurm.cpus_per_task or 1
            max_task_count = self.node.cpu_count // task_cpus if self.node else math.inf
            task_count = slurm.ntasks_per_node or int(min(DEFAULT_CPUS_PER_NODE, max_task_count))
            return Allocation(node_count, task_count, task_count * task_cpus, task_cpus)
        cpu_count = self._count_shared_cpus(node_count)
        worker_count = self._count_workers(node_count, cpu_count)
        server_count = math.ceil((self.job.servers or 0) / node_count)
        task_count = worker_count + (server_count or int(node_count * worker_count > 1))
        # Slurm allocates a CPU for every task, even if the tasks then share their CPUs.
        if task_count > cpu_count > 1:
            task_count = cpu_count
        return Allocation(node_count, task_count, cpu_count, cpus_per_task=None)

    def allocate(self, node_count: int, required_bytes: float = 0) -> Allocation:
        """Return the request for `node_count` nodes, on each of which the job needs that memory.

        Some sites' default memory is less than the interpreter needs, so it is not the default.
        """
        allocation = self._allocate_cpus(node_count)
        if self.slurm.mem:
            return replace(allocation, mem=None if self.slurm.mem == "site" else self.slurm.mem)
        if self.job.memory_bytes:
            rank_megabytes = int(PAGE_CACHE_FACTOR * self.job.memory_bytes) >> 20
            megabytes = allocation.task_count * max(rank_megabytes, MIN_RANK_MEGABYTES)
        else:
            megabytes = max(allocation.cpu_count * MEGABYTES_PER_CPU, MIN_NODE_MEGABYTES)
            if self.node and self.node.memory_bytes:
                megabytes = max(megabytes, int(PAGE_CACHE_FACTOR * required_bytes) >> 20)
        if self.node and self.node.memory_bytes:
            limit = int(ALLOCATABLE_MEMORY_FRACTION * self.node.memory_bytes) >> 20
            megabytes = min(megabytes, limit)
        return replace(allocation, mem=f"{megabytes}M")

    def list_ranks(self, node_count: int) -> list[RankResources]:
        """Return the resources that the ranks would detect in the largest possible request."""
        allocation = self.allocate(node_count, required_bytes=MAX_MEMORY_BYTES)
        node_bytes = self.node.memory_bytes if self.node else 0
        memory_bytes = allocation.mem_bytes or node_bytes or MAX_MEMORY_BYTES
        cpu_count, task_count = allocation.cpu_count, allocation.task_count
        masks = [frozenset(range(cpu_count))] * task_count
        if size := allocation.cpus_per_task:
            masks = [frozenset(range(first, first + size)) for first in range(0, cpu_count, size)]
        hosts = (f"node {index + 1}" for index in range(node_count))
        return [
            RankResources(host, mask, cpu_count, math.inf, memory_bytes)
            for host in hosts
            for mask in masks
        ]


@dataclass(frozen=True)
class Planner:
    """Plans one job on any number of nodes."""

    allocator: Allocator
    estimate_memory: MemoryEstimator

    @property
    def workload(self) -> Workload:
        assert self.allocator.workload
        return self.allocator.workload

    def plan_job(self, node_count: int) -> ResourcePlan:
        """Return the plan that the job will choose, or raise InsufficientMemoryError."""
        ranks, job = self.allocator.list_ranks(node_count), self.allocator.job
        check_server_count(len(ranks), job)
        return plan_resources(ranks, job, self.workload, self.estimate_memory, Path())

    def _does_fit(self, node_count: int, allows_streaming: bool) -> bool:
        ranks, job = self.allocator.list_ranks(node_count), self.allocator.job
        if job.servers and 1 < len(ranks) <= job.servers:
            return False
        if not (
            job.servers or job.memory
        ):  # only the balance of the servers changes a node's total
            server_count = choose_server_count(ranks, job.threads, self.workload)
            server_count = min(server_count + -server_count % node_count, max(len(ranks) - 1, 1))
            job = job.model_copy(update={"servers": server_count})
        with suppress(InsufficientMemoryError):
            plan = plan_resources(ranks, job, self.workload, self.estimate_memory, Path())
            is_resident = plan.partition.block_count == plan.partition.resident_fraction == 1
            return allows_streaming or is_resident
        return False

    @property
    def max_node_count(self) -> int:
        return self.allocator.node.node_count if self.allocator.node else MAX_SEARCHED_NODES

    def find_fewest_nodes(self, allows_streaming: bool) -> int | None:
        """Return the fewest nodes on which the job fits, up to `max_node_count`, or None."""
        lower = 0
        while lower < self.max_node_count:
            upper = min(max(2 * lower, 1), self.max_node_count)
            if self._does_fit(upper, allows_streaming):
                return bisect_left(
                    range(upper), True, lower + 1, key=lambda n: self._does_fit(n, allows_streaming)
                )
            lower = upper
        return None
