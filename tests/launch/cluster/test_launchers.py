"""`doctor`, Slurm scripts, Open MPI and timing traces."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from tests.conftest import (
    BIN_DIRECTORY,
    assert_same_model,
    read_metrics,
    read_timings,
    run_cli,
    train_model,
    wait_until,
)
from topicmill.launch.cluster.slurm import EXAMPLE_SCRIPT_PATH
from topicmill.launch.storage.run_directory import RunDirectory


@pytest.mark.parametrize(("ranks", "layout"), [(1, "thread"), (3, "2 worker ranks of")])
def test_doctor(ranks, layout):
    report = run_cli("doctor", ranks=ranks).stdout
    assert report.count("Round trip: OK") == 1
    assert "MPI library: MPICH" in report
    assert layout in report


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="needs Debian's openmpi-bin")
def test_the_sites_open_mpi_is_used_although_mpich_is_installed(planted, tmp_path):
    def run_open_mpi(*arguments):
        launcher = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "3"]
        command = [*launcher, BIN_DIRECTORY / "topicmill", *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True, text=True, timeout=90)

    assert "MPI library: Open MPI" in run_open_mpi("doctor").stdout
    command = "train", planted, "--passes", 10, "--threads", 1, "-o"
    run_open_mpi(*command, tmp_path / "open_mpi")
    run_cli(*command, tmp_path / "mpich", ranks=3)
    assert_same_model(tmp_path / "open_mpi", tmp_path / "mpich")


@pytest.fixture
def fake_slurm(tmp_path, monkeypatch):
    """Mock Slurm: srun runs one rank, scancel signals it, and scontrol logs requeue requests."""
    scripts = {
        "srun": f'echo $$ > {tmp_path}/pid; while [[ $1 == --* ]]; do shift; done; exec "$@"',
        "sinfo": "echo 'batch* 4 16 64000'",
        "scancel": f'kill -"${{1#--signal=}}" "$(< {tmp_path}/pid)"',
        "scontrol": '[[ $1 == show ]] && echo JobState=RUNNING || echo "$@" >> scontrol.log',
    }
    (tmp_path / "bin").mkdir()
    for name, text in scripts.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "scontrol.log"


def run_batch_script(script, should_signal=None):
    """Run a batch script as Slurm would, and return its exit status."""
    with subprocess.Popen(["bash", "-c", script], start_new_session=True) as job:
        try:
            if should_signal:
                wait_until(should_signal)
                job.send_signal(signal.SIGUSR1)
            return job.wait(60)
        finally:
            subprocess.run(["kill", "--", f"-{job.pid}"], check=False, capture_output=True)


def has_metrics(run):
    return (run / "metrics.jsonl").exists() and read_metrics(run)


def test_a_batch_script_saves_requeues_and_finishes(planted, tmp_path, fake_slurm):
    corpus, name = "-it's $(touch x).h5", 'my "run" `touch x`\n#SBATCH --x'
    shutil.copy(planted, corpus)
    flags = "--passes", 400, "--no-anneal", "--trace", "--memory", "1G", "--time", "1-0"
    script, run = run_cli("slurm", "-o", name, *flags, "--", corpus).stdout, tmp_path / name
    assert "#SBATCH --mem=1280M\n" in script
    assert run_batch_script(script, lambda: has_metrics(run)) == 0
    assert fake_slurm.read_text() == "requeue incomplete 7\n"
    assert 0 < RunDirectory(run).find_latest_snapshot().passes < 400
    assert run_batch_script(script) == 0
    assert fake_slurm.read_text() == "requeue incomplete 7\n"
    train_model(planted, tmp_path / "uninterrupted", passes=400, anneal=False)
    assert_same_model(run, tmp_path / "uninterrupted")
    assert not (tmp_path / "x").exists()


def test_a_hierarchy_is_requeued_in_its_top_level(planted, tmp_path, fake_slurm):
    script = run_cli("slurm", planted, "-o", "run", "--topics", "2,4", "--passes", 10**5).stdout
    level = tmp_path / "run" / "levels" / "1"
    assert run_batch_script(script, lambda: has_metrics(level)) == 0
    assert fake_slurm.read_text() == "requeue incomplete 7\n"


def test_a_job_that_fails_or_saves_no_snapshot_is_not_requeued(tmp_path, fake_slurm):
    (tmp_path / "bin" / "topicmill").write_text("#!/bin/bash\ntouch started; exec sleep 60\n")
    (tmp_path / "bin" / "topicmill").chmod(0o755)
    assert run_batch_script(EXAMPLE_SCRIPT_PATH.read_text(), (tmp_path / "started").exists) == 143
    (tmp_path / "bin" / "topicmill").write_text("#!/bin/bash\necho >> starts; exit 1\n")
    assert run_batch_script(EXAMPLE_SCRIPT_PATH.read_text()) == 1
    assert (tmp_path / "starts").read_text() == "\n" * 6
    assert not fake_slurm.exists()


def test_every_rank_records_its_passes_and_the_trace_shows_them(planted, tmp_path):
    run_cli("train", planted, "-o", tmp_path, "--passes", 6, "--trace", "--threads", 2, ranks=3)
    records, names = read_timings(tmp_path), ["server 0", *(f"worker {n}" for n in range(2))]
    assert sorted((record["who"], record["pass"]) for record in records) == [
        (name, number) for name in names for number in range(7)
    ]
    for record in records:
        total_seconds = record["compute"] + record["wait"] + record.get("snapshot", 0)
        assert total_seconds == pytest.approx(record["seconds"], abs=1e-4)
    sent = sum(record["sent"] for record in records if record["who"] != "server 0")
    received = sum(record["received"] for record in records if record["who"] == "server 0")
    assert received == pytest.approx(sent, rel=0.1)
    events = json.loads((tmp_path / "trace.json").read_text())
    assert {event["pid"] for event in events} == {0, 1, 2}
    assert {"pass 6", "wait n_wt", "compute answer", "snapshot"} < {
        event["name"] for event in events
    }
    assert all(event["dur"] >= 0 for event in events if event["ph"] == "X")
