"""Plans a job's layout, and partitions the work into blocks that fit in memory."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path

from topicmill.common.errors import TopicmillError
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.launch.cluster.costs import Workload
from topicmill.launch.cluster.resources import RankResources
from topicmill.launch.cluster.roles import (
    assign_roles,
    choose_server_count,
    grow_geometrically,
    list_server_counts,
)
from topicmill.launch.settings import JobSettings
from topicmill.ps.transport.base import Layout
from topicmill.workers.base import MemoryEstimate, WorkPartition

MIN_TOKENS_PER_BLOCK = 100_000  # of one thread; below this, fixed costs dominate
INTERPRETER_BYTES = 260 << 20  # Python, the libraries, and the compiler in a first run
# Candidate fractions of table rows to keep in memory. The minimum block size scales with them.
RESIDENT_FRACTIONS = (1, 0.5, 0.2, 0.05, 0.01)
USABLE_MEMORY_FRACTION = 0.9  # of a host's memory
SCRATCH_BYTES_PER_TOKEN = 20  # of streamed blocks

MemoryEstimator = Callable[[WorkPartition], MemoryEstimate]


def format_size(size: float) -> str:
    return f"{size / 2**30:,.1f}G" if size >= 2**31 else f"{size / 2**20:,.0f}M"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def describe_layout(layout: Layout, ranks: list[RankResources]) -> str:
    threads = format_count(layout.thread_count, "thread")
    if len(ranks) == 1:
        return threads
    workers = format_count(len(layout.worker_ranks), "worker rank")
    servers = format_count(len(layout.server_ranks), "server")
    if layout.server_thread_count > 1:
        servers += f" of {layout.server_thread_count} threads"
    hosts = format_count(len({rank.host for rank in ranks}), "host")
    return f"{workers} of {threads} and {servers}, on {hosts}"


@dataclass(frozen=True)
class ResourcePlan:
    """A layout and a work partition, with the memory that they need on each rank."""

    ranks: list[RankResources]
    layout: Layout
    partition: WorkPartition
    memory_estimate: MemoryEstimate
    block_file_bytes: float  # in the scratch directory, for all worker ranks together
    row_file_bytes: float  # in the scratch directory, for all servers together

    @property
    def has_files_in_memory(self) -> bool:
        has_files = bool(self.block_file_bytes or self.row_file_bytes)
        return has_files and any(rank.is_scratch_in_memory for rank in self.ranks)

    @property
    def worker_bytes(self) -> float:
        estimate, thread_count = self.memory_estimate, self.layout.thread_count
        size = INTERPRETER_BYTES + estimate.rank_bytes + estimate.worker_bytes
        size += thread_count * estimate.thread_bytes
        return size + estimate.table_bytes * (len(self.ranks) == 1)

    @property
    def server_bytes(self) -> float:
        layout, estimate = self.layout, self.memory_estimate
        total_bytes = estimate.table_bytes + layout.worker_count * estimate.in_flight_bytes
        size = INTERPRETER_BYTES + estimate.rank_bytes + total_bytes / len(layout.server_ranks)
        return size * (len(self.ranks) > 1)

    @cached_property
    def rank_bytes(self) -> list[float]:
        """The peak memory of each rank, including its scratch files if they are on a tmpfs."""
        sizes = [self.server_bytes] * len(self.ranks)
        for index in self.layout.worker_ranks:
            sizes[index] = self.worker_bytes
        for indices, file_bytes in (
            (self.layout.worker_ranks, self.block_file_bytes),
            (self.layout.server_ranks, self.row_file_bytes),
        ):
            for index in indices:
                sizes[index] += self.ranks[index].is_scratch_in_memory * file_bytes / len(indices)
        return sizes

    @property
    def host_bytes(self) -> dict[str, float]:
        """The peak memory of each host."""
        sizes: dict[str, float] = defaultdict(float)
        for rank, size in zip(self.ranks, self.rank_bytes, strict=True):
            sizes[rank.host] += size
        return sizes

    def _get_peak_bytes(self, rank_indices: tuple[int, ...]) -> float:
        return max(self.rank_bytes[index] for index in rank_indices)

    def get_memory_violation(self, budget: int | None) -> str:
        """Describe the first exceeded memory limit, or return an empty string if none is."""
        for role, size in (
            ("a server rank", self._get_peak_bytes(self.layout.server_ranks)),
            ("a worker rank", self._get_peak_bytes(self.layout.worker_ranks)),
        ):
            if budget is not None and size > budget:
                subject = role if len(self.ranks) > 1 else "it"
                limit = f"--memory is {format_size(budget)}"
                return f"{subject} needs about {format_size(size)}, and {limit}"
        host_bytes = self.host_bytes
        for rank in self.ranks:
            if host_bytes[rank.host] > USABLE_MEMORY_FRACTION * rank.host_memory:
                limit = f"{rank.host} has {format_size(rank.host_memory)}"
                limit += " (Slurm's --mem or --mem-per-cpu)" * rank.is_slurm_memory_limit
                usable = f"of which {USABLE_MEMORY_FRACTION:.0%} is usable"
                required = format_size(host_bytes[rank.host])
                return f"it needs {required} or more, and {limit}, {usable}"
        return ""

    def describe(self) -> str:
        memory = format_size(self._get_peak_bytes(self.layout.worker_ranks))
        if len(self.ranks) > 1:
            server_memory = format_size(self._get_peak_bytes(self.layout.server_ranks))
            memory += f" for a worker rank and {server_memory} for a server"
        if self.has_files_in_memory:
            memory += ", including scratch files on a tmpfs"
        text = f"Layout: {describe_layout(self.layout, self.ranks)}. Memory: up to {memory}."
        if (block_count := self.partition.block_count) > 1:
            text += f" Each thread streams {block_count:,} blocks from disk."
        spilled_fraction = 1 - self.partition.resident_fraction
        if spilled_fraction and (self.row_file_bytes or self.partition.is_distributed):
            location = "on disk" if self.row_file_bytes else "on the servers"
            text += f" The least used {spilled_fraction:.0%} of the table's rows stay {location}."
        return text


class InsufficientMemoryError(TopicmillError):
    """No plan fits in memory. The message lists the remedies for the last candidate."""

    violation = ""  # the exceeded limit
    is_rank_limit = False  # whether that limit is --memory, rather than a host's
    advice = ""  # the family's remedy


def _create_memory_error(plan: ResourcePlan, job: JobSettings) -> InsufficientMemoryError:
    table_bytes, advice = plan.memory_estimate.table_bytes, plan.memory_estimate.advice
    violation = plan.get_memory_violation(job.memory_bytes)
    is_rank_limit, remedies = (
        violation != plan.get_memory_violation(None),
        ["allow more memory", advice],
    )
    if plan.has_files_in_memory:
        remedies.insert(0, "set --scratch to a directory on a disk (the current one is on a tmpfs)")
    if table_bytes > INTERPRETER_BYTES / 10:
        has_fixed_servers = job.servers and len(plan.ranks) > 1
        action = "raise --servers" if has_fixed_servers else "start more MPI ranks"
        if not is_rank_limit:
            action = "start more MPI ranks on more hosts"
        remedies.append(f"{action} to distribute the model's {format_size(table_bytes)}")
    if plan.layout.thread_count > 1:
        remedies.append("lower --threads")
    violation = f"even with streaming, {violation}"
    error = InsufficientMemoryError(
        f"the job does not fit in memory: {violation}; {', or '.join(remedies)}"
    )
    error.violation, error.advice = violation, advice
    error.is_rank_limit = is_rank_limit
    return error


def estimate_workload(corpus: PackedCorpus, estimate_memory: MemoryEstimator) -> Workload:
    """Return the size of a pass. Small blocks keep pending pushes out of the table's size."""
    partition = WorkPartition(2, 1, corpus.n_tokens // 1000 + 1, 1, Path(), is_distributed=True)
    word_count = sum(map(len, corpus.modalities.values()))
    return Workload.from_sizes(corpus.n_tokens, word_count, estimate_memory(partition).table_bytes)


def plan_resources(
    ranks: list[RankResources],
    job: JobSettings,
    workload: Workload,
    estimate_memory: MemoryEstimator,
    scratch_directory: Path,
) -> ResourcePlan:
    """Return the plan that fits with the most resident rows, then the fewest servers and blocks.

    The minimum number of servers is --servers, or else the cost model's choice.
    """

    def make_plan(layout: Layout, fraction: float, block_count: int) -> ResourcePlan:
        partition = WorkPartition(
            layout.worker_count, layout.thread_count, block_count, fraction, scratch_directory,
            is_distributed=len(ranks) > 1,
        )  # fmt: skip
        estimate, row_bytes = estimate_memory(partition), 0.0
        block_bytes = SCRATCH_BYTES_PER_TOKEN * workload.token_count * estimate.is_streaming
        if fraction < 1:  # if the table does not shrink, the rows have left only the workers
            resident_estimate = estimate_memory(replace(partition, resident_fraction=1))
            row_bytes = max(resident_estimate.table_bytes - estimate.table_bytes, 0)
        return ResourcePlan(ranks, layout, partition, estimate, block_bytes, row_bytes)

    def fits_in_memory(plan: ResourcePlan) -> bool:
        return not plan.get_memory_violation(job.memory_bytes)

    def find_fewest_blocks(layout: Layout, fraction: float) -> ResourcePlan:
        """Return the plan with the most blocks if none fits."""
        # On a tmpfs, one block may need less memory than many.
        if fits_in_memory(plan := make_plan(layout, fraction, 1)):
            return plan
        min_tokens = fraction * MIN_TOKENS_PER_BLOCK * plan.partition.total_thread_count
        counts = [*grow_geometrically(1, max(int(workload.token_count / min_tokens), 1))]
        if not fits_in_memory(plan := make_plan(layout, fraction, counts[-1])):
            return plan
        index = bisect_left(
            counts, True, key=lambda count: fits_in_memory(make_plan(layout, fraction, count))
        )
        return make_plan(layout, fraction, counts[index])

    min_server_count = job.servers or choose_server_count(ranks, job.threads, workload)
    server_counts = list_server_counts(
        ranks, min_server_count, job.servers or max(len(ranks) - 1, 1)
    )
    for fraction, server_count in product(RESIDENT_FRACTIONS, server_counts):
        layout = assign_roles(ranks, server_count, job.threads, workload)
        if fraction == 1 or make_plan(layout, 1, 1).memory_estimate.can_spill:
            plan = find_fewest_blocks(layout, fraction)
            if fits_in_memory(plan):
                return plan
    raise _create_memory_error(plan, job)
