"""Inspecting a run that has not finished: `status`, and the models of its snapshots."""

import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import asdict

import numpy as np
import pytest
from click.testing import CliRunner

import topicmill
from tests.conftest import start_training_job, train_model, wait_until, write_lines
from topicmill import TopicmillError
from topicmill.analysis.report.run_history import read_last_json_lines
from topicmill.cli.main import cli
from topicmill.launch import loop
from topicmill.launch.storage import job_record, previews
from topicmill.launch.storage.lock import RunDirectoryLock
from topicmill.launch.storage.run_directory import RunDirectory


def invoke(*args):
    return CliRunner().invoke(cli, list(map(str, args)), catch_exceptions=False)


@pytest.fixture
def observe_steps(monkeypatch):
    """Return a function that sets a callback, which the root calls after each step's snapshot."""
    monkeypatch.setattr(loop, "MAX_PREVIEW_TIME_FRACTION", float("inf"))
    monkeypatch.setattr(job_record, "MIN_WRITE_INTERVAL", 0)
    record_timings = loop.TrainingLoop._record_timings

    def set_callback(callback):
        def record_and_call(self, client, passes):
            record_timings(self, client, passes)
            callback(passes)

        monkeypatch.setattr(loop.TrainingLoop, "_record_timings", record_and_call)

    return set_callback


def interrupt_training(observe_steps, corpus, run, last_pass, **settings):
    def fail_at_last_pass(passes):
        if passes == last_pass:
            raise TopicmillError("injected failure")

    observe_steps(fail_at_last_pass)
    with pytest.raises(TopicmillError, match="injected failure"):
        train_model(corpus, run, snapshot_every=0, **settings)


def test_a_live_job_is_inspected_and_then_stopped(planted, tmp_path):
    with start_training_job(planted, tmp_path, "--passes", 10**5, "--no-anneal", ranks=3) as job:
        wait_until(lambda: topicmill.get_status(tmp_path).seconds_left)
        status = json.loads(invoke("status", tmp_path, "--json").stdout)
        assert (status["state"], status["host"]) == ("training", socket.gethostname())
        assert status["passes"] >= 4 and status["tokens_per_second"] > 0
        assert (status["snapshot_passes"], status["rank_count"]) == (None, 3)
        assert 200 < status["next_snapshot_seconds"] < 300
        assert status["slowest_rank"]["busy_fraction"] >= status["median_busy_fraction"] > 0
        assert status["slowest_rank"]["host"] == status["host"]
        command = f"kill -USR1 {status['process_id']}"
        with pytest.raises(TopicmillError, match=f"no snapshot .* due in 0:0.*`{command}` on "):
            invoke("topics", tmp_path)
        os.kill(status["process_id"], signal.SIGUSR1)
        wait_until(RunDirectory(tmp_path).preview.exists)
        passes = topicmill.get_status(tmp_path).snapshot_passes
        assert f"showing pass {passes}." in invoke("topics", tmp_path).stderr
        job.send_signal(signal.SIGINT)
        assert job.wait(30) == 130
    status, model = topicmill.get_status(tmp_path), topicmill.load(tmp_path, snapshot=True)
    assert (status.state, status.seconds_left, status.host) == ("stopped", None, None)
    assert status.passes == status.snapshot_passes == model.training["passes"] > passes
    assert "stopped; continue it with --resume" in str(status)


def test_a_killed_job_stays_killed_until_the_run_is_resumed(planted, tmp_path):
    flags = "--passes", 10**5, "--no-anneal", "--snapshot-every", 0
    with start_training_job(planted, tmp_path, *flags) as job:
        job.kill()
        job.wait(30)
    with pytest.raises(TopicmillError, match="already holds a run"):
        train_model(planted, tmp_path)
    status = topicmill.get_status(tmp_path)
    assert (status.state, status.process_id, status.snapshot_command) == ("killed", job.pid, None)
    train_model(planted, tmp_path, resume=True, passes=status.snapshot_passes + 1)
    assert topicmill.get_status(tmp_path).state == "finished"
    assert not [*tmp_path.glob(".*"), *tmp_path.rglob("*preview*")]


def test_another_host_relies_on_the_heartbeat_and_takes_no_lock(tmp_path, monkeypatch):
    with RunDirectoryLock(tmp_path).acquire():
        (path,) = tmp_path.glob(".job-*")
        record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"host": "node7", "process_id": 2**30}))
    monkeypatch.delattr(fcntl, "flock")
    assert topicmill.get_status(tmp_path).state == "packing"
    with pytest.raises(TopicmillError, match="training has not started"):
        invoke("report", tmp_path)
    os.utime(path, (0, time.time() - 90))
    expected = "killed; last heartbeat 0:01:30 ago (process 1073741824 on node7)"
    assert expected in invoke("status", tmp_path).stdout
    path.write_text("")
    assert topicmill.get_status(tmp_path).state == "killed"


def test_a_job_sends_heartbeats_during_a_long_step(tmp_path, monkeypatch):
    monkeypatch.setattr(job_record, "HEARTBEAT_INTERVAL", 0.01)
    with RunDirectoryLock(tmp_path).acquire():
        os.utime(*tmp_path.glob(".job-*"), (0, 0))
        wait_until(lambda: topicmill.get_status(tmp_path).state == "packing", 30)


@pytest.mark.parametrize(("task_pid_offset", "expected"), [(0, "scancel"), (1, "kill")])
def test_scancel_is_advised_only_if_the_rank_is_the_slurm_task(
    tmp_path, monkeypatch, task_pid_offset, expected
):
    variables = {"JOB_ID": 12, "STEP_ID": 3, "TASK_PID": os.getpid() + task_pid_offset}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(signal, "getsignal", lambda _: print)
    with RunDirectoryLock(tmp_path).acquire():
        command = topicmill.get_status(tmp_path).snapshot_command
    commands = {"scancel": "scancel --signal=USR1 12.3", "kill": f"kill -USR1 {os.getpid()}"}
    assert command == commands[expected]


def test_levels_and_restarts_of_a_replacement_are_followed(planted, tmp_path, observe_steps):
    train_model(planted, tmp_path, topics=5, passes=1)
    observations = []

    def observe(passes):
        if passes == 2:
            status = topicmill.get_status(tmp_path)
            assert (status.state, status.is_replacing) == ("training", True)
            assert status.passes == status.snapshot_passes == 2
            total_seconds = job_record.find_job(tmp_path).record.total_seconds
            assert (status.seconds_left >= total_seconds) == (status.restart == 1)
            assert "--snapshot shows" in invoke("topics", tmp_path).stderr
            assert topicmill.load(tmp_path).n_topics == 5
            message = invoke("topics", tmp_path, "--snapshot").stderr.split("showing ")[1]
            topic_count = topicmill.load(tmp_path, snapshot=True).n_topics
            observations.append((status.level, status.restart, topic_count, message.strip()))

    observe_steps(observe)
    settings = {"model": "artm", "topics": "2,3", "restarts": 2, "passes": 3, "snapshot_every": 0}
    train_model(planted, tmp_path, overwrite=True, **settings)
    assert observations == [
        (level, restart, level + 1, f"pass 2 of start {restart} of level {level}.")
        for level in (1, 2)
        for restart in (1, 2)
    ]
    status = topicmill.get_status(tmp_path)
    assert (status.state, status.passes, status.is_replacing) == ("finished", 3, False)
    assert not list(tmp_path.rglob("*preview*"))


def test_an_extended_run_is_stopped_although_it_has_a_model(planted, tmp_path, observe_steps):
    train_model(planted, tmp_path, passes=2, anneal=False)
    interrupt_training(observe_steps, planted, tmp_path, 4, resume=True, passes=9)
    status = topicmill.get_status(tmp_path)
    assert (status.state, status.passes, status.snapshot_passes) == ("stopped", 4, 4)
    assert topicmill.load(tmp_path).training["passes"] == 2
    assert topicmill.load(tmp_path, snapshot=True).training["passes"] == 4


def get_parameters(model):
    return model.inputs if hasattr(model, "inputs") else model.word_topic_counts().toarray()


@pytest.mark.parametrize(
    "settings",
    [
        {"anneal": False, "threads": 2},
        {"model": "lda-vb", "update": "delayed", "round_size": 100, "threads": 2},
        {"model": "skipgram", "dim": 4, "bucket": 50, "threads": 1},
    ],
    ids=["gibbs", "em", "fasttext"],
)
def test_previews_do_not_change_the_model(planted, tmp_path, observe_steps, settings):
    expected, preview_passes = train_model(planted, tmp_path / "plain", passes=4, **settings), []

    def load_preview(passes):
        if 0 < passes < 4:
            preview_passes.append(topicmill.load(run, snapshot=True).training["passes"])

    observe_steps(load_preview)
    actual = train_model(planted, run := tmp_path / "run", passes=4, snapshot_every=0, **settings)
    assert preview_passes == [1, 2, 3]
    assert np.array_equal(get_parameters(actual), get_parameters(expected))


def test_periodic_previews_keep_within_their_time_budget(
    planted, tmp_path, observe_steps, monkeypatch
):
    monkeypatch.setattr(loop, "MAX_PREVIEW_TIME_FRACTION", 1e-9)
    interrupt_training(observe_steps, planted, tmp_path, 3, passes=9, anneal=False)
    assert topicmill.get_status(tmp_path).snapshot_passes == 3
    expected = train_model(planted, tmp_path / "short", passes=1, anneal=False)
    actual = topicmill.load(tmp_path, snapshot=True)
    assert np.array_equal(get_parameters(actual), get_parameters(expected))


def test_the_report_of_a_snapshot_leaves_nothing_of_a_finished_run(
    planted, tmp_path, observe_steps
):
    interrupt_training(observe_steps, planted, tmp_path, 3, passes=9, restarts=2)
    paths = set(tmp_path.rglob("*"))
    assert "showing pass 3 of start 1." in invoke("report", tmp_path).stderr
    html = topicmill.report(tmp_path).html
    assert set(tmp_path.rglob("*")) - paths == {tmp_path / "preview.html"}
    assert html == (tmp_path / "preview.html").read_text()
    assert f"<title>{tmp_path.name} (unfinished, pass 3 of start 1)" in html
    assert '"seconds":[[1,' in html and "rank 0, worker 0" in html
    with pytest.raises(TopicmillError, match="training has not finished"):
        invoke("index", tmp_path)


def test_a_preview_that_is_deleted_meanwhile_gives_way_to_the_model(
    planted, tmp_path, observe_steps, monkeypatch
):
    interrupt_training(observe_steps, planted, tmp_path, 2, passes=4)
    load_model = previews.load_model

    def finish_and_load(path):
        if path.name == "preview.h5":
            train_model(planted, tmp_path, resume=True)
        return load_model(path)

    monkeypatch.setattr(previews, "load_model", finish_and_load)
    assert topicmill.load(tmp_path, snapshot=True).training["passes"] == 4


def test_the_slowest_rank_is_the_one_that_waits_least_in_the_current_job(planted, tmp_path):
    train_model(planted, tmp_path, passes=1)
    for rank, waits in enumerate([[0] * 9 + [6] * 5, [9] * 9 + [1] * 5, [8], [0]]):
        step = {"who": f"worker {rank}", "host": f"node{rank}", "pass": 1, "seconds": 12}
        lines = (json.dumps(step | {"wait": wait, "snapshot": 2}) for wait in waits)
        write_lines(tmp_path / f"timings/rank-{rank}.jsonl", lines)
    os.utime(tmp_path / "timings/rank-3.jsonl", (0, 0))  # of an earlier layout
    status = topicmill.get_status(tmp_path)
    expected = "1 on node1 (worker 1), busy 90% of the time; the median of 3 ranks is 40%"
    assert expected in str(status)
    assert json.loads(invoke("status", tmp_path, "--json").stdout).keys() == asdict(status).keys()


@pytest.mark.parametrize("padding", [0, 10_000])
def test_only_the_end_of_a_log_is_read(tmp_path, padding):
    records = [{"pass": index, "padding": "x" * padding} for index in range(500)]
    with (path := tmp_path / "log").open("wb") as file:
        file.seek(1 << 40)  # a sparse file, which is too large to read
        file.write("".join(f"\n{json.dumps(record)}" for record in records).encode() + b'\n{"pa')
    assert read_last_json_lines(path, 5) == records[-5:]
    path.unlink()


def test_status_does_not_import_numba(planted_run):
    command = [sys.executable, "-X", "importtime", "-m", "topicmill", "status", planted_run]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert result.stdout.split()[:4] == ["state", "finished", "pass", "60"]
    assert "numba" not in result.stderr


def test_status_rejects_other_paths(tmp_path):
    for path, cause in (tmp_path, "is not a run directory"), (tmp_path / "x", "no such directory"):
        with pytest.raises(TopicmillError, match=f"{path}: {cause}"):
            topicmill.get_status(path)
