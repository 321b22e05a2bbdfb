"""Divides a job's ranks into workers and servers, and chooses their thread counts."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, zip_longest

from topicmill.common.errors import TopicmillError
from topicmill.launch.cluster import costs
from topicmill.launch.cluster.costs import Workload
from topicmill.launch.cluster.resources import RankResources, compute_cpus_per_rank
from topicmill.launch.settings import JobSettings
from topicmill.ps.transport.base import Layout

MIN_TOKENS_PER_THREAD = 100_000  # below this, fixed costs dominate
# The cost model does not distinguish layouts whose passes differ by less than these.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE_SECONDS = 0.05, 0.05


def check_server_count(rank_count: int, job: JobSettings) -> None:
    """Raise if --servers leaves no rank as a worker."""
    if job.servers and 1 < rank_count <= job.servers:
        raise TopicmillError(
            f"--servers {job.servers} leaves none of the {rank_count} ranks as a worker"
        )


def grow_geometrically(first: int, last: int) -> Iterator[int]:
    """Yield integers from `first` to `last` inclusive, in steps of about 10%."""
    while first < last:
        yield first
        first += 1 + first // 10
    yield last


def list_server_counts(ranks: list[RankResources], first: int, last: int) -> list[int]:
    """Return candidates from `first` to `last`, including those that load all hosts equally."""
    host_count = len({rank.host for rank in ranks})
    multiples = (host_count * count for count in grow_geometrically(0, last // host_count))
    return sorted({*grow_geometrically(first, last), *(n for n in multiples if n > first)})


def assign_roles(
    ranks: list[RankResources], server_count: int, thread_count: int | None, workload: Workload
) -> Layout:
    """Choose servers round-robin over hosts, highest rank first, to balance network traffic."""
    by_host = defaultdict(list)
    for rank in range(len(ranks) - 1, 0, -1):
        by_host[ranks[rank].host].append(rank)
    candidates = [rank for rank in chain.from_iterable(zip_longest(*by_host.values())) if rank]
    server_ranks = tuple(sorted(candidates[:server_count])) or (0,) * server_count
    worker_ranks = (0, *sorted(candidates[server_count:]))
    # A server sleeps between requests, so both roles get all the CPUs that they share.
    worker_cpus, server_cpus = (
        int(compute_cpus_per_rank([ranks[rank] for rank in indices]))
        for indices in (worker_ranks, server_ranks)
    )
    max_threads = workload.token_count // (MIN_TOKENS_PER_THREAD * len(worker_ranks))
    thread_count = thread_count or max(1, min(worker_cpus, max_threads))
    layout = Layout(worker_ranks, thread_count, server_ranks)
    if len(ranks) == 1:
        return layout
    server_threads = min(costs.count_server_threads(ranks, layout, workload), server_cpus)
    return replace(layout, server_thread_count=max(server_threads, 1))


def choose_server_count(
    ranks: list[RankResources], thread_count: int | None, workload: Workload
) -> int:
    """Return the number of servers that leaves the CPUs least idle, at most half of the ranks.

    Of equally good layouts, it prefers the most computing CPUs and then the fewest servers.
    """
    counts = list_server_counts(ranks, 1, max(len(ranks) // 2, 1))
    layouts = {count: assign_roles(ranks, count, thread_count, workload) for count in counts}
    if len(layouts) == 1:
        return 1
    pass_costs = {n: costs.estimate_pass_cost(ranks, layouts[n], workload) for n in layouts}
    min_slowdown = min(cost.seconds / cost.all_cpus for cost in pass_costs.values())
    max_slowdown = min_slowdown * (1 + RELATIVE_TOLERANCE)
    best_counts = (
        count
        for count, cost in pass_costs.items()
        if cost.seconds <= max_slowdown * cost.all_cpus + ABSOLUTE_TOLERANCE_SECONDS
    )
    return max(best_counts, key=lambda count: costs.count_computing_cpus(ranks, layouts[count]))
