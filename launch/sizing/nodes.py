"""The sizes of a Slurm partition's nodes, from sinfo."""

import os
import re
import subprocess
from collections import Counter
from typing import NamedTuple

from topicmill.common.errors import TopicmillError
from topicmill.launch.cluster.layout import format_count, format_size
from topicmill.launch.cluster.slurm import SlurmSettings

SINFO_TIMEOUT = 10  # seconds
_SINFO_LINE = re.compile(r"^(\S+?)(\*?) (\d+) (\d+) (\d+)$", re.MULTILINE)


class NodeType(NamedTuple):
    cpu_count: int
    memory_bytes: int
    node_count: int  # of the partition's nodes that are at least this large


def _count_nodes_by_size(partition: str | None) -> Counter[tuple[int, int]]:
    """Count the nodes of each (CPUs, bytes) in `partition`, by default in the default one."""
    command = ["sinfo", "--noheader", "--exact", "--format=%P %D %c %m"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SINFO_")}
    try:
        output = subprocess.check_output(
            command, stderr=subprocess.DEVNULL, timeout=SINFO_TIMEOUT, env=environment, text=True
        )
    except (OSError, subprocess.SubprocessError):  # a script may be generated on any machine
        return Counter()
    counts = Counter[tuple[int, int]]()
    for name, default_mark, node_count, cpu_count, megabytes in _SINFO_LINE.findall(output):
        if name in partition.split(",") if partition else default_mark:
            # A cluster that does not schedule memory reports 1M.
            memory_bytes = int(megabytes) << 20 if int(megabytes) > 1 else 0
            counts[int(cpu_count), memory_bytes] += int(node_count)
    return counts


def find_node_type(slurm: SlurmSettings) -> NodeType | None:
    """Return the partition's most common node size that meets the request, or None if unknown.

    Its `memory_bytes` is 0 if that is unknown. Raises TopicmillError if no size meets the request.
    """
    if not (counts := _count_nodes_by_size(slurm.partition)):
        return None
    min_cpus = slurm.cpus_per_node or (slurm.ntasks_per_node or 1) * (slurm.cpus_per_task or 1)
    for (cpu_count, memory_bytes), _ in counts.most_common():
        node_count = sum(n for (c, m), n in counts.items() if c >= cpu_count and m >= memory_bytes)
        has_memory = not memory_bytes or memory_bytes >= slurm.mem_bytes
        if cpu_count >= min_cpus and has_memory and node_count >= slurm.nodes:
            return NodeType(cpu_count, memory_bytes, node_count)
    partition = f"the partition {slurm.partition}" if slurm.partition else "the default partition"
    sizes = ", ".join(_describe_nodes(count, *size) for size, count in counts.most_common(5))
    raise TopicmillError(
        f"the job requests {_describe_nodes(slurm.nodes, min_cpus, slurm.mem_bytes)}, but"
        f" {partition} has {sizes}; request less, or choose another --partition"
    )


def _describe_nodes(node_count: int, cpu_count: int, memory_bytes: int) -> str:
    memory = f" and {format_size(memory_bytes)}" if memory_bytes else ""
    return f"{format_count(node_count, 'node')} of {format_count(cpu_count, 'CPU')}{memory}"
