"""The batch script's requeue policy and requests, and the limits that a Slurm job imposes."""

import os
import signal
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from tests.conftest import wait_until
from topicmill import TopicmillError
from topicmill.common.settings import build_settings
from topicmill.launch.cluster import layout, resources
from topicmill.launch.cluster.costs import Workload
from topicmill.launch.cluster.resources import RankResources
from topicmill.launch.cluster.slurm import SlurmSettings, generate_batch_script
from topicmill.launch.settings import JobSettings
from topicmill.launch.sizing.allocation import Allocator
from topicmill.launch.sizing.nodes import NodeType
from topicmill.workers.base import MemoryEstimate

MIB, GIB = 2**20, 2**30
RUNNING = "   JobState=RUNNING Reason=None"
PREEMPTIBLE = f"{RUNNING}\n   PreemptEligibleTime=2026-01-01T10:00:00 PreemptTime=None"
PREEMPTED = PREEMPTIBLE.replace("PreemptTime=None", "PreemptTime=2026-01-01T11:00:00")
CANCELLED = "   JobState=COMPLETING Reason=None"
TIMEOUT = "topicmill: rank 2 on n2 has not answered for 60 s"
KILLED = "srun: error: n1: task 1: Killed\nsrun: error: n2: tasks 2-3: Terminated"
STOPPED = "srun: error: n1: tasks 0-1: Exited with exit code 143"
TERMINATED = "topicmill: terminated"
TRACEBACK = "Traceback (most recent call last):"


@pytest.fixture(autouse=True)
def clear_slurm_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM")]:
        monkeypatch.delenv(name)


def generate_script(inputs=("corpus.h5",), run="run", memory=None, node=None, **settings):
    slurm = build_settings(SlurmSettings, settings)
    job = build_settings(JobSettings, settings | {"memory": memory})
    allocation = Allocator(slurm, job, node).allocate(slurm.nodes)
    return generate_batch_script(list(map(Path, inputs)), Path(run), {}, slurm, allocation, "MPICH")


@pytest.fixture
def run_job(tmp_path, monkeypatch):
    """Return a function that runs a script once, with mocks of srun, scancel and scontrol."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def run_script(script, srun, description=RUNNING, restart_count=0, is_at_time_limit=False):
        """Return `(exit_status, start_count, is_requeued)`."""
        mocks = {
            "srun": f"echo $$ >> starts; {srun}",
            "scancel": 'kill "$(< starts)"',
            "scontrol": f"[[ $1 == show ]] && echo '{description}' || touch requeued",
        }
        for name, body in mocks.items():
            Path(name).write_text(f"#!/bin/bash\n{body}\n")
            Path(name).chmod(0o755)
        Path("starts").write_text("")
        for name in "requeued", "ready":
            Path(name).unlink(missing_ok=True)
        variables = {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restart_count)}
        with subprocess.Popen(["bash", "-c", script], env=os.environ | variables) as job:
            if is_at_time_limit:
                wait_until(Path("ready").exists)
                job.send_signal(signal.SIGUSR1)
            exit_status = job.wait(30)
        return exit_status, len(Path("starts").read_text().split()), Path("requeued").exists()

    return run_script


# The statuses and messages are those of Slurm 22.05's srun.
@pytest.mark.parametrize(
    ("status", "stderr", "description", "expected"),
    [
        pytest.param(0, "", RUNNING, (0, 1, False), id="success"),
        pytest.param(75, "", RUNNING, (0, 1, True), id="timeout by status"),
        pytest.param(137, TIMEOUT, RUNNING, (0, 1, True), id="timeout with MPI_Abort"),
        pytest.param(143, KILLED, RUNNING, (0, 6, True), id="killed rank"),
        pytest.param(
            137, f"{TRACEBACK}\nmpi4py.MPI.Exception: x", RUNNING, (0, 6, True), id="lost rank"
        ),
        pytest.param(143, STOPPED, PREEMPTED, (0, 1, True), id="preemption"),
        pytest.param(143, STOPPED, "", (0, 1, True), id="SIGTERM without a job description"),
        pytest.param(143, STOPPED, PREEMPTIBLE, (143, 1, False), id="scancel --signal=TERM"),
        pytest.param(137, f"{KILLED}\n{TERMINATED}", RUNNING, (0, 6, True), id="killed in pack"),
        pytest.param(137, f"{TERMINATED}\n{KILLED}", RUNNING, (137, 1, False), id="TERM in pack"),
        pytest.param(143, "MPI_Init_thread failed", RUNNING, (143, 6, False), id="wrong --mpi"),
        pytest.param(130, "", RUNNING, (130, 1, False), id="scancel --signal=INT"),
        pytest.param(137, KILLED, CANCELLED, (137, 1, False), id="scancel"),
        pytest.param(1, "topicmill: a.txt: not found", RUNNING, (1, 1, False), id="user error"),
        pytest.param(137, "topicmill: disk full", RUNNING, (137, 1, False), id="aborting error"),
        pytest.param(137, TRACEBACK, RUNNING, (137, 1, False), id="exception"),
        pytest.param(143, STOPPED.replace("143", "255"), RUNNING, (143, 6, False), id="no image"),
        pytest.param(253, "", RUNNING, (253, 1, False), id="out of memory"),
        pytest.param(2, "execve(): not found", RUNNING, (2, 6, False), id="missing program"),
    ],
)
def test_only_transient_failures_are_requeued(
    run_job, capfd, status, stderr, description, expected
):
    srun = f"echo '{stderr}' >&2; exit {status}"
    assert run_job(generate_script(), srun, description) == expected
    assert stderr in capfd.readouterr().err


def test_requeues_are_bounded_and_those_at_the_time_limit_are_exempt(run_job, capfd):
    script = generate_script(max_requeues=2, grace=10)
    assert run_job(script, "exit 75") == (0, 1, True)
    for count in 1, 2, 3:
        srun = f"mkdir -p run/{count}; touch run/{count}/manifest.h5 ready; exec sleep 30"
        assert run_job(script, srun, restart_count=count, is_at_time_limit=True) == (0, 1, True)
    assert run_job(script, "exit 75", restart_count=4) == (0, 1, True)
    assert run_job(script, "exit 75", restart_count=5) == (75, 1, False)
    assert "reached --max-requeues 2" in capfd.readouterr().err
    assert run_job(script, "exit 0", restart_count=6) == (1, 0, False)  # Slurm requeued it


def test_paths_reach_the_command_unchanged_and_add_no_directive(run_job):
    names = ["a\n#PBS -l walltime=1", "b\r\n'\\", os.fsdecode(b"caf\xe9"), "$(touch x) é", "[1]=*"]
    script = generate_script(names, run=names[0])
    assert not any(line.startswith("#PBS") for line in script.splitlines())
    assert b"\r" not in script.encode()
    run_job(script, r"printf '%s\0' " + '"$@" > arguments')
    arguments = os.fsdecode(Path("arguments").read_bytes()).split("\0")[:-1]
    assert arguments[-7:] == [f"--output={names[0]}", "--", *names]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["14400M"]),
        ({"ntasks_per_node": 2, "cpus_per_task": 4}, ["14400M"]),
        ({"ntasks_per_node": 1}, ["4000M"]),
        ({"memory": "2G"}, ["2560M"]),
        ({"memory": "2G", "ntasks_per_node": 8}, ["20480M"]),
        ({"memory": "300M", "ntasks_per_node": 8}, ["4096M"]),
        ({"node": NodeType(64, 1000 * GIB, 1)}, ["115200M"]),
        ({"node": NodeType(64, 10_000 * MIB, 1)}, ["9500M"]),
        ({"memory": "2G", "mem": "64G"}, ["64G"]),
        ({"mem": "0"}, ["0"]),
        ({"mem": "site"}, []),
    ],
)
def test_memory_request(settings, expected):
    lines = generate_script(**settings).splitlines()
    assert [line.split("=")[1] for line in lines if line.startswith("#SBATCH --mem")] == expected


@pytest.mark.parametrize(
    ("node_cpus", "settings", "task_count", "cpu_directive"),
    [
        (None, {}, 1, "mincpus=8"),
        (None, {"nodes": 2, "cpus_per_node": 24}, 2, "mincpus=24"),
        (64, {}, 1, "mincpus=64"),
        (64, {"servers": 1}, 2, "mincpus=64"),
        (64, {"nodes": 16}, 3, "mincpus=64"),
        (80, {"nodes": 16}, 5, "mincpus=80"),
        (64, {"nodes": 2, "threads": 8, "servers": 4}, 10, "mincpus=64"),
        (64, {"threads": 1}, 64, "mincpus=64"),
        (64, {"ntasks_per_node": 32}, 32, "cpus-per-task=1"),
        (64, {"cpus_per_task": 4}, 8, "cpus-per-task=4"),
        (64, {"cpus_per_task": 32}, 2, "cpus-per-task=32"),
    ],
)
def test_cpu_request(run_job, monkeypatch, node_cpus, settings, task_count, cpu_directive):
    script = generate_script(node=node_cpus and NodeType(node_cpus, 0, 100), **settings)
    assert f"#SBATCH --ntasks-per-node={task_count}\n#SBATCH --{cpu_directive}\n" in script
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "5")
    run_job(script, 'echo "$3 $SLURM_CPUS_PER_TASK" > arguments')
    expected = "--cpu-bind=none" if "mincpus" in cpu_directive else "--cpus-per-task=5 5"
    assert Path("arguments").read_text().strip() == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"cpus_per_node": 4, "ntasks_per_node": 2},
        {"mem": "9999999T"},
        *({name: 10**6} for name in ("nodes", "ntasks_per_node", "cpus_per_task", "max_requeues")),
        {"time": "366-0"},
        {"mem": "64"},
        {"mem": "1G\n#SBATCH --x"},
        {"partition": "debug\n"},
    ],
    ids=str,
)
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(TopicmillError, match=next(iter(settings)).replace("_", "-")):
        generate_script(**settings)


@pytest.mark.parametrize(
    ("variables", "expected_megabytes"),
    [
        ({"SLURM_MEM_PER_NODE": "300"}, 300),
        ({"SLURM_MEM_PER_CPU": "50"}, 400),
        ({"SLURM_MEM_PER_CPU": "50", "SLURM_MEM_PER_NODE": "300"}, 300),
        ({"SLURM_MEM_PER_CPU": "50", "MPI_LOCALNRANKS": "2"}, 100),
        ({"SLURM_MEM_PER_CPU": "50", "MPI_LOCALNRANKS": "2", "SLURM_CPUS_PER_TASK": "2"}, 400),
        ({"SLURM_MEM_PER_CPU": "50", "OMPI_COMM_WORLD_LOCAL_SIZE": "20"}, 400),
        ({"SLURM_MEM_PER_NODE": "0"}, None),
        ({"SLURM_MEM_PER_NODE": ""}, None),
        ({"SLURM_MEM_PER_NODE": str(2**40)}, None),
    ],
)
def test_slurm_limits_the_host_memory(monkeypatch, variables, expected_megabytes):
    unlimited = resources.detect_resources().host_memory
    allocation = {"SLURM_CPUS_ON_NODE": "8", "SLURM_JOB_CPUS_PER_NODE": "8(x3),2"}
    for name, value in (allocation | variables).items():
        monkeypatch.setenv(name, value)
    detected = resources.detect_resources()
    assert detected.host_memory == (expected_megabytes * MIB if expected_megabytes else unlimited)
    assert detected.is_slurm_memory_limit == bool(expected_megabytes)


@pytest.mark.parametrize(
    ("request_text", "expected"),
    [("Node=1.50G", 1536 * MIB), ("CPU=100M", 400 * MIB), ("Node=0", 0)],
)
def test_scontrol_reports_the_limit_that_srun_does_not_export(
    tmp_path, monkeypatch, request_text, expected
):
    unlimited, mock = resources.detect_resources().host_memory, tmp_path / "scontrol"
    mock.write_text(f"#!/bin/sh\necho MinCPUsNode=1 MinMemory{request_text} MinTmpDiskNode=0\n")
    mock.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in "SLURM_JOB_ID", "SLURM_STEP_NUM_TASKS", "SLURM_CPUS_ON_NODE":
        monkeypatch.setenv(name, "4")
    resources._query_memory_request.cache_clear()
    assert resources.detect_resources().host_memory == (expected or unlimited)


def test_an_inherited_node_name_is_ignored(monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "batch-host")
    assert resources.detect_resources().host == socket.gethostname()
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert resources.detect_resources().host == "batch-host"
    monkeypatch.setenv("MPI_LOCALNRANKS", "1")  # mpiexec, started from a shell of srun
    assert resources.detect_resources().host == socket.gethostname()


@pytest.mark.parametrize(("file_system", "expected"), [("tmpfs", True), ("ext4", False)])
def test_a_tmpfs_is_detected(tmp_path, monkeypatch, file_system, expected):
    device, table = tmp_path.stat().st_dev, tmp_path / "mountinfo"
    table.write_text(
        "20 1 999:1 / /dev/shm rw - tmpfs tmpfs rw\n"
        f"21 1 {os.major(device)}:{os.minor(device)} / /a rw shared:1 - {file_system} tmpfs rw\n"
    )
    monkeypatch.setattr(resources, "MOUNT_TABLE", table)
    assert resources.detect_resources(tmp_path).is_scratch_in_memory == expected
    assert not resources.detect_resources(tmp_path / "missing").is_scratch_in_memory


DISK_HOST = RankResources("a", frozenset([0]), 1, 1, 64 * GIB)
TMPFS_HOST = replace(DISK_HOST, is_scratch_in_memory=True)


def make_plan(ranks, table_bytes=0, memory=None, min_streamed_blocks=2):
    """Plan for 2**28 tokens, which take 4 GiB in memory and 5 GiB in scratch files."""

    def estimate_memory(partition):
        return MemoryEstimate(
            rank_bytes=0,
            thread_bytes=4 * GIB / partition.total_thread_count / partition.block_count,
            table_bytes=table_bytes * partition.resident_fraction,
            in_flight_bytes=0,
            is_streaming=partition.block_count >= min_streamed_blocks,
            can_spill=table_bytes > 0,
        )

    job, workload = JobSettings(memory=memory), Workload.from_sizes(2**28, 10**5, table_bytes=0)
    return layout.plan_resources(ranks, job, workload, estimate_memory, Path())


def test_blocks_on_a_tmpfs_count_as_memory():
    assert make_plan([DISK_HOST], memory="2G").partition.block_count > 1
    assert make_plan([TMPFS_HOST], memory="4.5G").partition.block_count == 1
    with pytest.raises(TopicmillError, match=r"needs about 5.3G.*--scratch.*tmpfs"):
        make_plan([TMPFS_HOST], memory="2G")
    never_streamed = make_plan([TMPFS_HOST], memory="2G", min_streamed_blocks=float("inf"))
    assert never_streamed.partition.block_count > 1
    always_streamed = make_plan([TMPFS_HOST], min_streamed_blocks=1)
    assert "up to 9.3G, including scratch files on a tmpfs" in always_streamed.describe()


def test_rows_on_a_tmpfs_count_as_memory():
    assert make_plan([DISK_HOST], table_bytes=100 * GIB).partition.resident_fraction == 0.5
    with pytest.raises(TopicmillError, match="tmpfs"):
        make_plan([TMPFS_HOST], table_bytes=100 * GIB)


def test_the_memory_error_names_the_host_with_the_tmpfs_and_its_slurm_limit():
    limited = replace(DISK_HOST, host="b", host_memory=2 * GIB, is_slurm_memory_limit=True)
    assert make_plan([limited, TMPFS_HOST, TMPFS_HOST]).partition.block_count > 1
    with pytest.raises(TopicmillError, match=r"b has 2.0G \(Slurm's --mem"):
        make_plan([replace(limited, is_scratch_in_memory=True), DISK_HOST, DISK_HOST])
