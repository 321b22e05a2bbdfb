"""Detects the CPUs and host memory available to a rank, within container and Slurm limits."""

import contextlib
import os
import re
import socket
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from topicmill.common.threads import get_usable_cpus
from topicmill.launch.cluster.launcher import detect_launcher

CGROUP_ROOT, PROCESS_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
MOUNT_TABLE = Path("/proc/self/mountinfo")
SCONTROL_TIMEOUT = 5  # seconds


@dataclass(frozen=True)
class RankResources:
    host: str
    cpus: frozenset[int]  # the affinity mask, which other ranks may share
    host_cpus: float  # the CPU quota or Slurm allocation of all ranks on the host
    rank_cpus: float  # the CPU limit of this rank
    host_memory: int  # bytes
    is_slurm_memory_limit: bool = False  # whether host_memory is the Slurm allocation
    is_scratch_in_memory: bool = False  # whether the scratch directory is on a tmpfs
    unbound_cpu_count: int = 0  # without the launcher's binding; 0 if there is no launcher


def _read_limits(controller: str, *file_names: str) -> Iterator[list[int]]:
    """Yield the integers in these files, for each enclosing cgroup that sets such a limit."""
    with contextlib.suppress(OSError):
        for line in PROCESS_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            for group in Path(path), *Path(path).parents:
                directory = CGROUP_ROOT / controllers / group.relative_to("/")
                with contextlib.suppress(OSError, ValueError):  # "max" means no limit
                    text = " ".join((directory / name).read_text() for name in file_names)
                    values = [int(value) for value in text.split()]
                    if values[0] > 0:  # -1 also means no limit
                        yield values


def _get_integer_variable(name: str) -> int:
    """Return the value of environment variable `name`, or 0 if it is unset or not a number."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def _get_mpiexec_local_size() -> int:
    """Return the number of ranks that mpiexec started on this host, or 0 under another launcher."""
    return max(map(_get_integer_variable, ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")))


def is_srun_task() -> bool:
    return "SLURM_STEP_NUM_TASKS" in os.environ and not _get_mpiexec_local_size()


def _get_host_name() -> str:
    """Return Slurm's node name in a task of srun, and otherwise the host name.

    Several Slurm nodes may share a host name. But mpiexec's ssh launcher copies the batch host's
    SLURMD_NODENAME to the ranks on every host.
    """
    return (is_srun_task() and os.environ.get("SLURMD_NODENAME")) or socket.gethostname()


def _list_job_cpu_counts() -> list[int]:
    """Return the CPU counts of the Slurm job's nodes, from a value such as "8(x2),4"."""
    counts = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    return list(map(int, counts))


def _get_slurm_cpu_count() -> int:
    """Return the number of CPUs that Slurm allocated on this node, or 0 outside a job.

    Under mpiexec, SLURM_CPUS_ON_NODE may be another node's. The result is then the smallest of
    the job's per-node counts that is sufficient for this node's ranks.
    """
    rank_count, cpu_counts = _get_mpiexec_local_size(), _list_job_cpu_counts()
    if not (rank_count and cpu_counts):
        return _get_integer_variable("SLURM_CPUS_ON_NODE")
    required_count = rank_count * (_get_integer_variable("SLURM_CPUS_PER_TASK") or 1)
    return min(cpu_counts, key=lambda count: (count < required_count, abs(count - required_count)))


def _count_unbound_cpus(cpu_quota: float) -> int:
    """Return the CPUs that the launcher could give this rank, or 0 if there is no launcher."""
    if detect_launcher().launcher == "none" or not hasattr(os, "sched_getaffinity"):
        return 0
    # srun may confine a step, with its slurmstepd, to a part of the job's CPUs.
    cpu_count = os.cpu_count() if is_srun_task() else len(os.sched_getaffinity(os.getppid()))
    return int(min(cpu_count or 0, cpu_quota, *_list_job_cpu_counts()))


@cache
def _query_memory_request(job_id: str) -> tuple[int, int]:
    """Return the job's MiB per node and per CPU from scontrol, with 0 for none or on failure."""
    command, description = ["scontrol", "show", "job", job_id], ""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        description = subprocess.check_output(
            command, stderr=subprocess.DEVNULL, timeout=SCONTROL_TIMEOUT, errors="replace"
        )
    match = re.search(r"MinCPUsNode=\d+ MinMemory(Node|CPU)=(\d+\.?\d*)([MGT]) ", description)
    if not match:
        return 0, 0
    megabytes = int(float(match[2]) * 1024 ** "MGT".index(match[3]))
    return (megabytes, 0) if match[1] == "Node" else (0, megabytes)


def _get_slurm_memory_limits() -> list[int]:
    """Return Slurm's limits for this node in bytes, which many sites enforce without cgroups.

    Slurm exports --mem, --mem-per-cpu or the site's default in MiB; 0 means the whole node.
    """
    per_node = _get_integer_variable("SLURM_MEM_PER_NODE")
    per_cpu = _get_integer_variable("SLURM_MEM_PER_CPU")
    # In Slurm 22.05, an srun that creates its own allocation exports neither variable.
    is_step = os.environ.keys() >= {"SLURM_JOB_ID", "SLURM_STEP_NUM_TASKS", "SLURM_CPUS_ON_NODE"}
    if is_step and not (per_node or per_cpu) and os.environ.get("ENVIRONMENT") != "BATCH":
        per_node, per_cpu = _query_memory_request(os.environ["SLURM_JOB_ID"])
    return [limit << 20 for limit in (per_node, per_cpu * _get_slurm_cpu_count()) if limit]


def _is_in_memory(directory: Path) -> bool:
    """Return whether `directory` exists on a file system that stores its files in RAM."""
    try:
        device, mounts = directory.stat().st_dev, MOUNT_TABLE.read_bytes()
    except OSError:
        return False
    pattern = rb"^\d+ \d+ %d:%d .* - (tmpfs|ramfs|devtmpfs) " % (os.major(device), os.minor(device))
    return bool(re.search(pattern, mounts, re.MULTILINE))


def detect_resources(scratch_directory: Path | None = None) -> RankResources:
    """Return this rank's resources. Limits and the scratch file system can vary by host."""
    quotas = [*_read_limits("cpu", "cpu.max")]
    quotas += _read_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # cgroup v1
    cpu_quota = min((quota / period for quota, period in quotas), default=float("inf"))
    limits = [*_read_limits("memory", "memory.max")]
    limits += _read_limits("memory", "memory.limit_in_bytes")  # cgroup v1
    physical_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    slurm_limits = _get_slurm_memory_limits()
    host_memory = min([physical_memory, *slurm_limits, *(limit for (limit,) in limits)])
    return RankResources(
        host=_get_host_name(),
        cpus=frozenset(get_usable_cpus()),
        host_cpus=min(cpu_quota, _get_slurm_cpu_count() or cpu_quota),
        rank_cpus=_get_integer_variable("SLURM_CPUS_PER_TASK") or float("inf"),
        host_memory=host_memory,
        is_slurm_memory_limit=host_memory in slurm_limits,
        is_scratch_in_memory=scratch_directory is not None and _is_in_memory(scratch_directory),
        unbound_cpu_count=_count_unbound_cpus(cpu_quota),
    )


def compute_cpus_per_rank(ranks: list[RankResources]) -> float:
    """Return the minimum CPU count of any rank. Ranks with one affinity mask divide it evenly."""
    host_ranks = Counter(r.host for r in ranks)
    mask_ranks = Counter((r.host, r.cpus) for r in ranks)
    return min(
        min(len(r.cpus) / mask_ranks[r.host, r.cpus], r.host_cpus / host_ranks[r.host], r.rank_cpus)
        for r in ranks
    )


def group_by_host(ranks: list[RankResources]) -> dict[str, list[RankResources]]:
    groups = defaultdict(list)
    for rank in ranks:
        groups[rank.host].append(rank)
    return groups


def count_total_cpus(ranks: list[RankResources]) -> float:
    """Return the number of CPUs that `ranks` can use together."""
    return sum(
        min(
            len(frozenset[int]().union(*{rank.cpus for rank in group})),
            sum(rank.rank_cpus for rank in group),
            group[0].host_cpus,
        )
        for group in group_by_host(ranks).values()
    )
