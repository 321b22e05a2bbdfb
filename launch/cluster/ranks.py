"""Creates the transport that connects this process to the job's other ranks."""

import atexit
import os
import time
from contextlib import suppress

import mpi4py

from topicmill.common.errors import TopicmillError
from topicmill.common.settings import Options, build_settings
from topicmill.launch.cluster.launcher import (
    SeparateJobsError,
    claim_rank,
    detect_launcher,
    has_sibling_exited,
    is_connection_closed,
    list_mpi_library_paths,
)
from topicmill.launch.cluster.resources import compute_cpus_per_rank, detect_resources
from topicmill.launch.interrupts import Terminated
from topicmill.launch.settings import JobSettings
from topicmill.ps.transport.base import Transport
from topicmill.ps.transport.local import LocalTransport
from topicmill.ps.transport.watchdog import exit_when

CLEANUP_SECONDS = 1.5


def create_transport(timeout: float = float("inf"), is_embedded: bool = False) -> Transport:
    """Connect to the launcher's other ranks, waiting at most `timeout` seconds for them."""
    rank, size, _ = detect_launcher()
    if size == 1:
        return LocalTransport()
    os.environ.setdefault("MPI4PY_LIBMPI", os.pathsep.join(list_mpi_library_paths()))
    mpi4py.rc.initialize = False  # MpiTransport initializes MPI, with a timeout
    try:
        from topicmill.ps.transport.monitor import get_report_delay
        from topicmill.ps.transport.mpi import MpiTransport, is_mpi_initialized
    except (ImportError, RuntimeError) as error:
        raise TopicmillError(
            f"started as {size or 'MPI'} ranks, but no MPI library was found;"
            " load the site's MPI module or install topicmill's [mpich] extra"
        ) from error
    if not is_mpi_initialized() and is_connection_closed():
        raise TopicmillError(
            "the launcher's connection (PMI_FD) is closed: each rank can run only one topicmill"
            " command. Give each command its own mpiexec or srun, or run it without one"
        )
    claim_rank()
    message = "topicmill: a rank exited before it joined the job"
    with exit_when(has_sibling_exited, get_report_delay(rank + 1), message, 1):
        transport = MpiTransport(timeout, rank, is_embedded)
    if transport.size != (size or transport.size) or rank >= transport.size:
        transport.close()
        raise SeparateJobsError(
            f"the launcher started {size or 'several'} separate jobs, not one: it does not match"
            " the MPI library. Use that library's mpiexec, or srun --mpi=pmi2 (MPICH) or pmix"
            " (Open MPI)"
        )
    if transport.size == 1:
        atexit.register(transport.close)
        return LocalTransport()
    return transport


def get_timeout(
    values: Options, default: float = JobSettings.model_fields["timeout"].default
) -> float:
    """Return the `timeout` setting for start-up. An invalid value is reported after start-up."""
    if values.get("timeout") is not None:
        with suppress(TopicmillError):
            return build_settings(JobSettings, {"timeout": values["timeout"]}).timeout
    return default


def wait_for_cleanup(error: BaseException) -> None:
    """A launcher signals all ranks. Let the others unwind before this one aborts the job."""
    if isinstance(error, KeyboardInterrupt | Terminated):
        time.sleep(CLEANUP_SECONDS)


def get_mpi_library_version() -> str:
    """Return the name and version of the MPI library that mpi4py loads, or an empty string."""
    mpi4py.rc.initialize = False
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        return ""
    return " ".join(MPI.Get_library_version().splitlines()[0].split(",")[0].split())


def count_packing_threads(transport: Transport, requested_count: int | None) -> int:
    """Return `requested_count`, or else the CPUs per rank. Collective; servers pack too."""
    cpu_count = compute_cpus_per_rank(transport.gather_results(detect_resources))
    return requested_count or max(int(cpu_count), 1)
