"""The threads and the memory with which each rank packs a corpus."""

from typing import NamedTuple

from topicmill.common.errors import TopicmillError
from topicmill.corpus.packed.packing import MIN_MEMORY_BYTES
from topicmill.launch.cluster.layout import INTERPRETER_BYTES, USABLE_MEMORY_FRACTION, format_size
from topicmill.launch.cluster.ranks import count_packing_threads
from topicmill.launch.cluster.resources import detect_resources, group_by_host
from topicmill.launch.settings import JobSettings
from topicmill.ps.transport.base import Transport

MIN_RANK_BYTES = INTERPRETER_BYTES + MIN_MEMORY_BYTES


class PackingResources(NamedTuple):
    thread_count: int
    memory_bytes: float  # for data, beside the interpreter


def plan_packing(transport: Transport, job: JobSettings) -> PackingResources:
    """Apply --threads and --memory, within each rank's share of its host. Collective."""
    hosts = group_by_host(transport.gather_results(detect_resources)).values()
    limits = [USABLE_MEMORY_FRACTION * ranks[0].host_memory / len(ranks) for ranks in hosts]
    limit = min(*limits, float("inf") if job.memory_bytes is None else job.memory_bytes)
    return PackingResources(
        count_packing_threads(transport, job.threads), limit - INTERPRETER_BYTES
    )


def check_packing_memory(job: JobSettings) -> None:
    if job.memory_bytes is not None and job.memory_bytes < MIN_RANK_BYTES:
        required, limit = format_size(MIN_RANK_BYTES), format_size(job.memory_bytes)
        raise TopicmillError(f"packing needs {required} on each rank, and --memory is {limit}")
