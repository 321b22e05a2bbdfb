"""Detection of the rank and the job size from the launcher's environment variables."""

import os
import pty
import subprocess
from pathlib import Path

import pytest

from topicmill.launch.cluster.launcher import claim_rank, detect_launcher, list_mpi_library_paths

SRUN = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4"}
SRUN_PTY = SRUN | {"SLURM_PTY_PORT": "4000"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, (0, 1)),
        (SRUN, (0, 4)),
        (SRUN_PTY, (0, 1)),
        (SRUN_PTY | {"PMI_RANK": "0", "PMI_SIZE": "4"}, (0, 1)),
        (SRUN_PTY | {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1"}, (1, 2)),
        (SRUN_PTY | {"SLURM_PROCID": "3"}, (3, 4)),
        (SRUN_PTY | {"SLURM_TASK_PID": str(os.getpgrp())}, (0, 4)),
        (SRUN | {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.7.0"}, (0, 4)),
        (SRUN | {"PMI_ID": "2", "PMI_PORT": "node:1"}, (2, None)),
        ({"PMIX_RANK": "2", "PMIX_NAMESPACE": "prterun-1"}, (2, None)),
    ],
)
def test_rank_and_size(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert detect_launcher()[:2] == expected


@pytest.mark.parametrize(("has_terminal", "expected_size"), [(True, 1), (False, 4)])
def test_only_a_task_with_a_terminal_is_a_shell(monkeypatch, has_terminal, expected_size):
    descriptors = pty.openpty() if has_terminal else os.pipe()
    with subprocess.Popen(["sleep", "60"], stdin=descriptors[has_terminal]) as task:
        monkeypatch.setattr(os, "environ", SRUN_PTY | {"SLURM_TASK_PID": str(task.pid)})
        size = detect_launcher().size
        task.kill()
    for descriptor in descriptors:
        os.close(descriptor)
    assert size == expected_size


def test_a_child_of_a_rank_is_not_that_rank(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(SRUN))
    claim_rank()
    assert detect_launcher().size == 4
    monkeypatch.setattr(os, "getpid", os.getppid)
    assert detect_launcher().size == 1


def test_the_parent_process_may_be_unreadable(monkeypatch):
    def raise_permission_error(_):
        raise PermissionError

    monkeypatch.setattr(Path, "readlink", raise_permission_error)
    assert list_mpi_library_paths()[0] == "libmpi.so.12"
