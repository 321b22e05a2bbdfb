"""Snapshots, signals and resuming."""

import os
import shutil
import signal

import pytest

from tests.conftest import (
    assert_counts_match_assignments,
    assert_same_model,
    find_rank_process,
    get_error_line,
    pack_texts,
    read_metrics,
    run_cli,
    start_training_job,
    train_model,
    wait_until,
)
from topicmill import TopicmillError
from topicmill.launch.storage import snapshots
from topicmill.launch.storage.run_directory import RunDirectory


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler": "dense", "passes": 25},
        {"sampler": "sparse", "passes": 25},
        {"sampler": "mh", "passes": 25, "topics": 3000},
        {"sampler": "sparse"},
    ],
    ids=str,
)
def test_resuming_from_any_stage_gives_the_uninterrupted_model(
    planted, tmp_path, monkeypatch, settings
):
    monkeypatch.setattr(snapshots, "RETAINED_SNAPSHOT_COUNT", 10**6)
    uninterrupted = tmp_path / "uninterrupted"
    train_model(planted, uninterrupted, threads=2, snapshot_every=0, **settings)
    monkeypatch.undo()
    directories = sorted((uninterrupted / "snapshots").iterdir())
    for index in 0, 6, 13, -16, -8, -3, -1:
        run = tmp_path / str(index)
        shutil.copytree(directories[index], run / "snapshots" / directories[index].name)
        shutil.copy(uninterrupted / "settings.toml", run)
        train_model(planted, run, resume=True, threads=2)
        assert_same_model(run, uninterrupted)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_killed_and_resumed_run_gives_the_uninterrupted_model(planted, tmp_path, ranks):
    flags = "--passes", 150, "--sampler", "sparse", "--threads", 2 if ranks == 1 else 1
    run = tmp_path / "killed"
    with start_training_job(
        planted, run, *flags, "--snapshot-every", 0, "--resume", ranks=ranks
    ) as job:
        (find_rank_process(job, 1) if ranks > 1 else job).kill()
        assert job.wait(30) != 0
    assert not (run / "model.h5").exists()
    result = run_cli("train", planted, "-o", run, "--resume", *flags, ranks=ranks)
    assert "Resuming" in result.stderr
    run_cli("train", planted, "-o", tmp_path / "uninterrupted", *flags, ranks=ranks)
    assert_same_model(run, tmp_path / "uninterrupted")
    assert [line["pass"] for line in read_metrics(run)] == list(range(1, 151))
    assert len(list((run / "snapshots").iterdir())) == snapshots.RETAINED_SNAPSHOT_COUNT


@pytest.mark.parametrize(
    ("signal_number", "ranks"),
    [(signal.SIGINT, 1), (signal.SIGTERM, 1), (signal.SIGINT, 3), (signal.SIGTERM, 3)],
)
def test_a_stop_signal_leaves_a_snapshot(planted, tmp_path, signal_number, ranks):
    flags = "--passes", 10**5, "--no-anneal", "--schedule", "async" if ranks > 1 else "rotate"
    with start_training_job(planted, tmp_path, *flags, ranks=ranks) as job:
        job.send_signal(signal_number)
        assert job.wait(30) == 128 + signal_number
        assert job.stderr.read().count("continue with --resume") == 1
    passes = RunDirectory(tmp_path).find_latest_snapshot().passes
    assert passes == len(read_metrics(tmp_path))
    train_model(planted, tmp_path, resume=True, passes=passes + 2)
    assert_counts_match_assignments(tmp_path, planted)


@pytest.mark.parametrize("ranks", [1, 3])
def test_sigusr1_saves_and_training_continues_with_the_directory_locked(planted, tmp_path, ranks):
    with start_training_job(
        planted, tmp_path, "--passes", 10**5, "--no-anneal", ranks=ranks
    ) as job:
        (find_rank_process(job, 2) if ranks > 1 else job).send_signal(signal.SIGUSR1)
        wait_until(RunDirectory(tmp_path).find_latest_snapshot)
        second_job = run_cli("train", planted, "-o", tmp_path, "--resume", ok=False)
        assert "another job" in get_error_line(second_job)
        assert job.poll() is None


def test_extending_an_unannealed_run_equals_a_longer_one(planted, tmp_path):
    train_model(planted, tmp_path / "extended", passes=7, anneal=False)
    train_model(planted, tmp_path / "extended", resume=True, passes=20)
    train_model(planted, tmp_path / "long", passes=20, anneal=False)
    assert_same_model(tmp_path / "extended", tmp_path / "long")


@pytest.mark.parametrize("passes", [21, 22, 40])
def test_extending_on_another_layout_continues_at_the_final_priors(planted, tmp_path, passes):
    train_model(planted, tmp_path, passes=20, alpha=0.2, beta=0.03, sampler="sparse", threads=3)
    train_model(planted, tmp_path, resume=True, passes=passes, threads=2, servers=3)
    assert_counts_match_assignments(tmp_path, planted)
    assert read_metrics(tmp_path)[-1]["beta"] == 0.03
    assert {line["tokens"] for line in read_metrics(tmp_path)[20:]} == {
        read_metrics(tmp_path)[19]["tokens"]
    }


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[-2000] ^= 1
    path.write_bytes(data)


CORRUPTIONS = {
    "no manifest": lambda snapshot: (snapshot / "manifest.h5").unlink(),
    "truncated manifest": lambda snapshot: os.truncate(snapshot / "manifest.h5", 500),
    "flipped bit": lambda snapshot: flip_bit(snapshot / "worker-0.bin"),
    "truncated part": lambda snapshot: os.truncate(snapshot / "worker-0.bin", 20_000),
    "missing part": lambda snapshot: (snapshot / "worker-0.bin").unlink(),
    "truncated index": lambda snapshot: os.truncate(snapshot / "worker-0.h5", 2000),
    "missing index": lambda snapshot: (snapshot / "worker-0.h5").unlink(),
    "wrong part": lambda snapshot: shutil.copy(snapshot / "../pass-000009/worker-0.bin", snapshot),
    "wrong index": lambda snapshot: shutil.copy(snapshot / "../pass-000009/worker-0.h5", snapshot),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_damaged_snapshot_falls_back_to_the_previous_one(planted, tmp_path, corruption, capsys):
    train_model(planted, tmp_path / "uninterrupted", passes=10, snapshot_every=0, threads=2)
    shutil.copytree(tmp_path / "uninterrupted", tmp_path / "damaged")
    CORRUPTIONS[corruption](tmp_path / "damaged" / "snapshots" / "pass-000010")
    train_model(planted, tmp_path / "damaged", resume=True, threads=2)
    assert "pass-000010" in (stderr := capsys.readouterr().err)
    assert "Resuming after pass 9." in stderr
    assert_same_model(tmp_path / "damaged", tmp_path / "uninterrupted")


def test_all_ranks_verify_parts_and_a_run_without_an_intact_snapshot_is_kept(planted, tmp_path):
    run_cli("train", planted, "-o", tmp_path, "--passes", 10, "--snapshot-every", 0, ranks=3)
    parts = sorted(tmp_path.glob("snapshots/*/worker-1.bin"))
    for part in parts:
        flip_bit(part)
    result = run_cli("train", planted, "-o", tmp_path, "--resume", ranks=3, ok=False)
    assert "pass-000010/worker-1.bin: damaged" in get_error_line(result)
    flip_bit(parts[0])
    result = run_cli("train", planted, "-o", tmp_path, "--resume", ranks=3)
    assert "Resuming after pass 9." in result.stderr
    assert_counts_match_assignments(tmp_path, planted)


def test_rejected_requests_leave_the_run_unchanged(planted, tmp_path):
    run, other_corpus = tmp_path / "run", pack_texts(tmp_path, ["other words"])
    train_model(planted, run, topics=5, passes=10)
    contents = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for corpus, settings, message in [
        (planted, {}, "already holds a run"),
        (other_corpus, {"resume": True}, "different corpus"),
        (planted, {"resume": True, "topics": 6}, "--topics 6: in this run it is 5"),
        (planted, {"resume": True, "alpha": 0.1}, "--alpha 0.1: in this run it is not set"),
        (planted, {"resume": True, "passes": 9}, "needs at least 10"),
        (tmp_path / "missing.txt", {"overwrite": True}, "no such file"),
    ]:
        with pytest.raises(TopicmillError, match=message):
            train_model(corpus, run, **settings)
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == contents
    assert train_model(other_corpus, run, overwrite=True, passes=2).vocabulary == ["other", "words"]
