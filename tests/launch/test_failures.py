"""Killed and unresponsive ranks, full disks and concurrent jobs."""

import contextlib
import fcntl
import math
import os
import random
import re
import resource
import signal
import subprocess
import sys
import time
from unittest import mock

import h5py
import numpy as np
import psutil
import pytest

import topicmill
from tests import conftest
from tests.conftest import (
    assert_counts_match_assignments,
    build_command,
    find_rank_process,
    read_metrics,
    run_cli,
    start_training_job,
    train_model,
    wait_until,
)
from topicmill import TopicmillError
from topicmill.analysis.report.run_history import read_json_lines
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.launch.loop import TrainingLoop
from topicmill.launch.storage.run_directory import RunDirectory

LONG_RUN_FLAGS = "--passes", 10**5, "--no-anneal"


def read_error_lines(job):
    return [line for line in job.stderr.read().splitlines() if line.startswith("topicmill: ")]


def get_pass_likelihood(run, pass_number):
    steps = [step for step in read_metrics(run) if math.ceil(step["pass"]) == pass_number]
    likelihoods = [step["log_likelihood"] for step in steps]
    return np.average(likelihoods, weights=[step["tokens"] for step in steps])


def assert_state_equals_snapshot(state, snapshot):
    """The only worker of a resumed job must hold exactly what the killed job's workers saved."""
    assert sorted(state.worker_state) == sorted(snapshot.state_names)
    for name, array in snapshot.arrays.items():
        assert np.array_equal(state.arrays[name], array)
    for name, chunks in state.worker_state.items():
        restored_keys = []
        for chunk in chunks:
            saved = snapshot.read_keys(name, chunk.keys)
            assert np.array_equal(chunk.starts, saved.starts)
            assert all(map(np.array_equal, chunk.fields, saved.fields))
            restored_keys += chunk.keys.tolist()
        saved_keys = [key for chunk in snapshot.iterate_chunks(name) for key in chunk.keys]
        assert sorted(restored_keys) == sorted(saved_keys) == sorted(set(saved_keys))


def resume_killed_run(run, corpus, snapshot, threads):
    """Resume in this process, and check the restored state and the log of steps."""
    run_steps, passes = TrainingLoop._run_steps, math.ceil(snapshot.passes) + 1

    def check_state_and_run_steps(loop, worker, *args):
        assert worker.passes == snapshot.passes
        assert_state_equals_snapshot(worker.get_snapshot_state(), snapshot)
        run_steps(loop, worker, *args)

    steps = read_json_lines(run / "metrics.jsonl")
    saved_steps = [step for step in steps if step["pass"] <= snapshot.passes]
    with mock.patch.object(TrainingLoop, "_run_steps", check_state_and_run_steps):
        model = train_model(corpus.path, run, resume=True, passes=passes, threads=threads)
    steps = read_metrics(run)
    positions = [step["pass"] for step in steps]
    assert steps[: len(saved_steps)] == saved_steps
    assert positions == sorted(set(positions))
    assert [position for position in positions if not position % 1] == [*range(1, passes + 1)]
    assert not list(run.glob("snapshots/damaged-*"))
    return model


def check_gibbs_model(model, corpus):
    assert_counts_match_assignments(model.path.parent, corpus.path)


def check_em_model(model, corpus):
    word_totals = model.word_topic_counts().sum(axis=1)
    if model.training["settings"]["update"] == "offline":
        assert np.allclose(word_totals, corpus.word_counts, rtol=1e-3)
    else:  # the rows are moving averages of the rounds' estimates
        assert word_totals.all()
        assert word_totals.sum() == pytest.approx(corpus.n_tokens, rel=0.02)
    passes = range(1, int(model.training["passes"]) + 1)
    likelihoods = [get_pass_likelihood(model.path.parent, number) for number in passes]
    assert np.diff(likelihoods).min() > -0.03  # a snapshot that lacked rows would lower it


def check_fasttext_model(model, corpus):
    rows = np.vstack([model.inputs, model.outputs])
    assert np.isfinite(rows).all() and rows.any(axis=1).all()
    untrained_loss = (model.recipe.neg + 1) * math.log(2)
    assert read_metrics(model.path.parent)[-1]["loss"] < 0.75 * untrained_loss


KILLED_MODELS = [
    ("--sampler sparse --no-anneal", check_gibbs_model),
    ("--model plsa --update offline", check_em_model),
    ("--model plsa --update online --round-size 50", check_em_model),
    ("--model skipgram --dim 8 --bucket 500 --t 0", check_fasttext_model),
]
KILLS_PER_RUN = 5  # then a new run starts, so that kills also hit models that are still changing
# Short steps make online EM and fastText save in the middle of a pass, as on a large corpus.
SHORT_STEP_PROGRAM = """
import sys
from topicmill.workers import base
base.MAX_TOKENS_PER_STEP = 5000
if "skipgram" in sys.argv:
    from topicmill.workers.fasttext import plan
    plan.ROUND_TOKENS = 1000, 2000
from topicmill.cli.main import main
main()
"""


def build_short_step_command(*args, ranks):
    *launcher, _ = build_command(ranks=ranks)
    return [*launcher, sys.executable, "-c", SHORT_STEP_PROGRAM, *map(str, args)]


def kill_random_rank(rng, corpus, run, flags):
    """Train on a random layout, saving after every step, and kill a rank at a random time."""
    ranks = rng.choice([1, 1, 2, 3, 3, 4])
    servers = rng.randint(1, min(ranks - 1, 2) or 2)
    flags = *flags, "--servers", servers, "--threads", rng.choice([1, 2, 3, 8])
    flags += "--resume", "--passes", 10**5, "--snapshot-every", 0
    print(f"{ranks} ranks:", *flags)  # shown if the test fails
    with start_training_job(corpus.path, run, *flags, ranks=ranks) as job:
        time.sleep(rng.uniform(0, 0.3))
        processes = psutil.Process(job.pid).children(recursive=True)
        (find_rank_process(job, rng.randrange(ranks)) if ranks > 1 else job).kill()
        assert job.wait(30) != 0
        assert "damaged" not in job.stderr.read()
    wait_until(lambda: not any(map(is_running, processes)))


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.timeout(0 if "KILLS" in os.environ else 180)
def test_every_kill_leaves_a_run_that_resumes(planted, tmp_path, monkeypatch):
    """KILLS=200 makes this a soak test, and KILL_SEED selects other layouts."""
    monkeypatch.setattr(conftest, "build_command", build_short_step_command)
    rng, corpus = random.Random(os.environ.get("KILL_SEED", "0")), PackedCorpus(planted)
    for kill_index in range(int(os.environ.get("KILLS", len(KILLED_MODELS)))):
        cycle, model_index = divmod(kill_index, len(KILLED_MODELS))
        flags, check_model = KILLED_MODELS[model_index]
        if check_model is check_gibbs_model:
            flags += f" --schedule {rng.choice(['rotate', 'async', 'sync'])}"
        run = tmp_path / f"model-{model_index}-run-{cycle // KILLS_PER_RUN}"
        kill_random_rank(rng, corpus, run, flags.split())
        snapshot = RunDirectory(run).find_latest_snapshot()
        steps = read_json_lines(run / "metrics.jsonl")
        # Only the step that was being saved is repeated. Under `async`, decisions are a step late.
        assert sum(step["pass"] > snapshot.passes for step in steps) <= 1 + ("async" in flags)
        check_model(resume_killed_run(run, corpus, snapshot, rng.choice([1, 2, 5])), corpus)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_that_stops_answering_ends_the_job(planted, tmp_path, rank):
    with start_training_job(planted, tmp_path, *LONG_RUN_FLAGS, "--timeout", 4, ranks=3) as job:
        stopped = find_rank_process(job, rank)
        stopped.suspend()
        assert job.wait(30) == os.EX_TEMPFAIL
        (message,) = read_error_lines(job)
        assert message.startswith(f"topicmill: rank {rank} on ")
        assert "has not answered for 4 s" in message
        assert not psutil.wait_procs([stopped], 10)[1] or stopped.status() == "zombie"


def test_a_job_continues_after_all_ranks_were_suspended(planted, tmp_path):
    with start_training_job(planted, tmp_path, *LONG_RUN_FLAGS, "--timeout", 4, ranks=3) as job:
        ranks = [find_rank_process(job, rank) for rank in range(3)]
        for action, pause in (psutil.Process.suspend, 5), (psutil.Process.resume, 1):
            for rank in ranks:
                action(rank)
            time.sleep(pause)
        job.send_signal(signal.SIGINT)
        assert job.wait(30) == 130


@pytest.mark.parametrize("size_limit", [3_000, 30_000, 100_000])
def test_a_failed_write_leaves_the_last_snapshot_intact(planted, tmp_path, size_limit):
    train_model(planted, tmp_path, passes=2, threads=1)
    for log in tmp_path.glob("timings/*"):
        log.unlink()
    paths = [*tmp_path.rglob("*.h5"), *tmp_path.rglob("*.bin")]
    saved = {path: path.read_bytes() for path in paths}
    result = subprocess.run(
        build_command("train", planted, "-o", tmp_path, "--resume", "--passes", 4, "--threads", 1),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit)),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 1
    assert re.search(r"worker-0\.(bin|h5): cannot write: File too large$", result.stderr)
    assert "Traceback" not in result.stderr
    paths = [*tmp_path.rglob("*.h5"), *tmp_path.rglob("*.bin")]
    assert {path: path.read_bytes() for path in paths} == saved
    train_model(planted, tmp_path, resume=True, passes=4)
    assert_counts_match_assignments(tmp_path, planted)


def test_without_locks_the_second_job_takes_ownership(planted, tmp_path, monkeypatch):
    def fail_to_lock(*_):
        raise OSError("this file system has no locks")

    monkeypatch.setattr(fcntl, "flock", fail_to_lock)
    with start_training_job(planted, tmp_path, *LONG_RUN_FLAGS) as first:
        with pytest.raises(TopicmillError, match="no such file"):
            train_model(tmp_path / "missing.txt", tmp_path, overwrite=True)
        time.sleep(0.2)
        assert first.poll() is None
        train_model(planted, tmp_path, overwrite=True, passes=50)
        assert first.wait(30) == 1
        assert "another job has taken ownership of this run" in read_error_lines(first)[0]
    assert_counts_match_assignments(tmp_path, planted)


def test_hdf5_files_open_without_a_file_lock(planted_run):
    with (planted_run / "model.h5").open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(OSError, match="lock"):
            h5py.File(planted_run / "model.h5", locking=True)
        assert "t0w0" in topicmill.load(planted_run).vocabulary


@pytest.mark.slow
def test_ranks_fill_a_cold_compile_cache_together(planted, tmp_path):
    command = "train", planted, "-o", tmp_path / "run", "--passes", 2, "--no-anneal", "--overwrite"
    env = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert "Compiling" in run_cli(*command, ranks=4, env=env).stderr
    assert "Compiling" not in run_cli(*command, ranks=4, env=env).stderr
    assert_counts_match_assignments(tmp_path / "run", planted)


def test_ranks_that_do_not_share_the_run_directory_are_refused(planted, tmp_path):
    directories = [tmp_path / name for name in "ab"]
    for directory in directories:
        directory.mkdir()
    launcher, _, _, *command = build_command("train", planted, "-o", "run", ranks=2)
    rank_commands = [["-n", "1", "-wdir", directory, *command] for directory in directories]
    result = subprocess.run(
        [launcher, *rank_commands[0], ":", *rank_commands[1]],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert "cannot see it; all ranks need one file system" in result.stderr
    assert not list(tmp_path.glob("*/run"))


def test_training_continues_when_standard_error_is_closed(planted, tmp_path):
    command = build_command("train", planted, "-o", tmp_path, "--passes", 3)
    with subprocess.Popen(command, stderr=subprocess.PIPE) as job:
        job.stderr.close()
        assert job.wait(60) == 0
    assert_counts_match_assignments(tmp_path, planted)


def test_other_commands_run_once_under_mpiexec(planted_run):
    assert run_cli("topics", planted_run, ranks=3).stdout == run_cli("topics", planted_run).stdout


@pytest.mark.slow
def test_a_killed_em_job_resumes_to_the_same_model(planted, tmp_path):
    options = "--model", "lda-map", "--update", "delayed", "--round-size", 100, "--threads", 1
    with start_training_job(
        planted, tmp_path, "--passes", 10**5, "--snapshot-every", 0, *options, ranks=3
    ) as job:
        find_rank_process(job, 2).kill()
        assert job.wait(30) != 0
    passes = RunDirectory(tmp_path).find_latest_snapshot().passes + 2
    runs = tmp_path, tmp_path / "uninterrupted"
    for run in runs:
        run_cli("train", planted, "-o", run, "--resume", "--passes", passes, *options, ranks=3)
    resumed, uninterrupted = map(topicmill.load, runs)
    assert (resumed.word_topic_counts() != uninterrupted.word_topic_counts()).nnz == 0
