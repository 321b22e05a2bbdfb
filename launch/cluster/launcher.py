"""Detects this process's launcher, rank and job size from the environment, without MPI."""

import contextlib
import os
import select
import sys
from pathlib import Path
from typing import NamedTuple

from topicmill.common.errors import TopicmillError

# The name, the rank variable and the size variable, innermost launcher first.
# SLURM_NTASKS is unsuitable, because it is also set for commands that srun did not start.
_LAUNCHER_VARIABLES = (
    ("Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MPICH's mpiexec -pmi-port", "PMI_ID", None),
    ("MPICH's mpiexec, or srun --mpi=pmi2", "PMI_RANK", "PMI_SIZE"),
    ("a PMI launcher", "PMI_RANK", None),
    ("a PMIx launcher", "PMIX_RANK", None),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_RANK_OWNER_VARIABLE = "TOPICMILL_RANK_OWNER"


class SeparateJobsError(TopicmillError):
    """The launcher does not match the MPI library, so each rank forms a job of size 1."""


class LauncherInfo(NamedTuple):
    rank: int
    size: int | None  # None if unknown until MPI is initialized
    launcher: str


def _is_in_srun_shell() -> bool:
    """Return whether this process was started from `srun --pty bash`, and so is not a task.

    It inherits the step's variables. So do the tasks of an srun that is started from that shell,
    but they have no terminal, and only an interactive shell gives a command a new process group.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    if os.environ.keys() & {"OMPI_COMM_WORLD_SIZE", "MPI_LOCALRANKID"}:  # mpiexec, from that shell
        return False
    task_pid = os.environ.get("SLURM_TASK_PID")
    with contextlib.suppress(OSError):
        if not Path(f"/proc/{task_pid}/fd/0").readlink().is_relative_to("/dev/pts"):
            return False
    return task_pid != str(os.getpgrp())


def detect_launcher() -> LauncherInfo:
    """Return rank 0 of 1 if there is no launcher, or if an ancestor has claimed this rank."""
    variables = dict(os.environ) if not _is_in_srun_shell() else {}
    if variables.get("PMIX_NAMESPACE", "").startswith("slurm."):  # srun's variables have the size
        variables.pop("PMIX_RANK", None)
    for launcher, rank_variable, size_variable in _LAUNCHER_VARIABLES:
        if (size_variable or rank_variable) in variables:
            rank_count = int(variables[size_variable]) if size_variable else None
            info = LauncherInfo(int(variables.get(rank_variable, 0)), rank_count, launcher)
            owner_pid, _, claimed_info = variables.get(_RANK_OWNER_VARIABLE, "").partition(" ")
            if claimed_info == repr(info) and owner_pid != str(os.getpid()):
                break
            return info
    return LauncherInfo(0, 1, "none")


def claim_rank() -> None:
    """Make child processes, which inherit the launcher's variables, run as separate jobs."""
    os.environ[_RANK_OWNER_VARIABLE] = f"{os.getpid()} {detect_launcher()!r}"


def is_connection_closed() -> bool:
    """Return whether the socket to a PMI launcher is unusable, which would crash MPI_Init.

    MPI_Finalize in an earlier command closes it, and children of `subprocess` do not inherit it.
    """
    if "PMI_FD" not in os.environ or "PMIX_RANK" in os.environ:
        return False
    poller = select.poll()
    poller.register(int(os.environ["PMI_FD"]), select.POLLHUP)
    return bool(poller.poll(0))


def has_sibling_exited() -> bool:
    """Return whether another rank that MPICH's mpiexec started on this host has exited.

    Unlike other launchers, it ignores a rank that exits before MPI_Init, in which the others block.
    """
    with contextlib.suppress(OSError, KeyError):
        parent = Path(f"/proc/{os.getppid()}")
        if (parent / "comm").read_text().strip() == "hydra_pmi_proxy":
            children = (parent / "task" / parent.name / "children").read_text().split()
            # A zombie has no command line.
            live_count = sum(bool(Path(f"/proc/{pid}/cmdline").read_bytes()) for pid in children)
            return live_count < int(os.environ["MPI_LOCALNRANKS"])
    return False


def list_mpi_library_paths() -> list[str]:
    """Return mpi4py's library search path. By default it loads any library in the environment.

    Open MPI uses PMIx and MPICH uses PMI. Libraries that match the launcher's protocol come first:
    the one installed with the launcher, then the system's, then a wheel's. Any other comes last.
    """
    name = "libmpi.so.40" if "PMIX_RANK" in os.environ else "libmpi.so.12"
    wheel_directory = Path(sys.prefix, "lib")
    libraries = [name, str(wheel_directory / name), str(wheel_directory), ""]
    with contextlib.suppress(OSError):  # the parent may belong to root, as slurmstepd does
        launcher = Path(f"/proc/{os.getppid()}/exe").readlink()
        libraries.insert(0, str(launcher.parent.parent / "lib" / name))
    return libraries
