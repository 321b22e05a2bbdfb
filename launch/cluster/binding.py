"""Detects a launcher that has bound the workers to a small part of their hosts' CPUs."""

import os

from topicmill.launch.cluster.resources import RankResources, group_by_host, is_srun_task
from topicmill.ps.transport.base import Layout


def _get_remedy() -> str:
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return "Run Open MPI's mpirun with --bind-to none"
    if "MPI_LOCALNRANKS" in os.environ:
        return "Run MPICH's mpiexec with -bind-to none"
    if is_srun_task():
        return "Run srun with a larger --cpus-per-task, or without it and with --cpu-bind=none"
    return "Turn off the launcher's CPU binding"


def list_binding_warnings(
    ranks: list[RankResources], layout: Layout, requested_threads: int | None = None
) -> list[str]:
    """Return a warning for the first host whose workers have one CPU, or under half of its CPUs.

    Exactly half is accepted, since that may be one hardware thread of each core. So is a binding
    that leaves a CPU for each of the `requested_threads`.
    """
    for host, workers in group_by_host([ranks[rank] for rank in layout.worker_ranks]).items():
        bound_count = len(frozenset[int]().union(*(rank.cpus for rank in workers)))
        available_count = min(rank.unbound_cpu_count for rank in workers)
        if requested_threads and requested_threads * len(workers) <= bound_count:
            continue
        if 2 * bound_count < available_count or bound_count == 1 < available_count:
            subject = "the worker" if len(workers) == 1 else f"the {len(workers)} workers"
            return [
                f"Warning: the launcher has bound {subject} on {host} to {bound_count} of"
                f" {available_count} CPUs. {_get_remedy()}."
            ]
    return []
