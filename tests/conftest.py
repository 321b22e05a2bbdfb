import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest

import topicmill
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.corpus.packed.packing import pack_corpus
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.text.settings import TextSettings
from topicmill.launch.cluster import layout
from topicmill.launch.console import CONSOLE_LOGGER
from topicmill.launch.request import TrainRequest
from topicmill.launch.storage.run_directory import RunDirectory
from topicmill.launch.train import run_training
from topicmill.ps.transport.local import LocalTransport

BIN_DIRECTORY = Path(sys.executable).parent
PLANTED_TOPICS, PLANTED_WORDS = 10, 40

# A shell starts background jobs with SIGINT ignored, which the tests' subprocesses would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def mark_slow(values):
    """Return parameters that only `make test-all` runs."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def build_command(*args, ranks=1):
    launcher = [BIN_DIRECTORY / "mpiexec", "-n", ranks] if ranks > 1 else []
    return [str(word) for word in (*launcher, BIN_DIRECTORY / "topicmill", *args)]


def run_cli(*args, ranks=1, ok=True, env=None):
    result = subprocess.run(
        build_command(*args, ranks=ranks),
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
    )
    assert (result.returncode == 0) == ok, result.stderr
    return result


def get_error_line(result):
    """Return the only line that a failed command printed."""
    lines = [line for line in result.stderr.splitlines() if not line.startswith("Compiling")]
    assert len(lines) == 1, result.stderr
    assert lines[0].startswith("topicmill: ")
    return lines[0]


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def train_model(corpus, run, resume=False, overwrite=False, origin=None, **settings):
    """Train in this process, and load the model."""
    request = TrainRequest(
        [Path(corpus)], RunDirectory(run), settings, resume, overwrite, initial_model_path=origin
    )
    assert run_training(LocalTransport(), request, CONSOLE_LOGGER) == 0
    return topicmill.load(run)


@contextlib.contextmanager
def start_training_job(corpus, run, *flags, ranks=1):
    """Start a job, and yield its process once it has run a few passes."""
    command = build_command("train", corpus, "-o", run, *flags, ranks=ranks)
    log = run / "metrics.jsonl"
    initial_line_count = len(log.read_text().splitlines()) if log.exists() else 0
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, stdin=subprocess.DEVNULL, text=True
    ) as job:
        try:
            wait_until(
                lambda: (
                    job.poll()
                    or (log.exists() and log.read_text().count("\n") > initial_line_count + 3)
                )
            )
            assert job.returncode is None, job.stderr.read()
            yield job
        finally:
            with contextlib.suppress(psutil.Error):
                for process in *psutil.Process(job.pid).children(recursive=True), job:
                    process.kill()


def find_rank_process(job, rank):
    children = psutil.Process(job.pid).children(recursive=True)
    return next(child for child in children if child.environ().get("PMI_RANK") == str(rank))


def read_timings(run):
    lines = [line for path in (run / "timings").iterdir() for line in path.read_text().splitlines()]
    return list(map(json.loads, lines))


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def assert_counts_match_assignments(run, corpus_path):
    """The model's counts were pulled from the servers; the snapshot has the tokens' topics."""
    corpus, model = PackedCorpus(corpus_path), topicmill.load(run)
    snapshot = RunDirectory(run).find_latest_snapshot()
    docs = np.arange(corpus.n_documents)
    assert sorted(
        np.concatenate([chunk.keys for chunk in snapshot.iterate_chunks("topics")])
    ) == list(docs)
    topics = snapshot.read_keys("topics", docs).fields[0]
    words = corpus.read_documents([range(corpus.n_documents)]).words
    cells, recount = np.unique(words.astype(np.int64) * model.n_topics + topics, return_counts=True)
    counts = model.word_topic_counts(averaged=False).tocoo()
    assert np.array_equal(counts.row.astype(np.int64) * model.n_topics + counts.col, cells)
    assert np.array_equal(counts.data, recount)
    assert np.allclose(model.word_topic_counts().sum(axis=1), corpus.word_counts)


def assert_same_model(a, b):
    a, b = topicmill.load(a), topicmill.load(b)
    for averaged in True, False:
        assert (a.word_topic_counts(averaged) != b.word_topic_counts(averaged)).nnz == 0
    assert np.array_equal(a.alpha, b.alpha)
    assert (a.beta, a.training["passes"]) == (b.beta, b.training["passes"])


def generate_planted_texts(documents, length, seed, alpha=0.1):
    """Topic t owns the words t{t}w0, t{t}w1, ..., with Zipf-like frequencies."""
    rng = np.random.default_rng(seed)
    weights = 1 / np.arange(2, PLANTED_WORDS + 2)
    texts = []
    for theta in rng.dirichlet(np.broadcast_to(alpha, PLANTED_TOPICS), documents):
        size = rng.integers(length // 2, 3 * length // 2)
        topics = rng.choice(PLANTED_TOPICS, size, p=theta)
        words = rng.choice(PLANTED_WORDS, size, p=weights / weights.sum())
        texts.append(" ".join(f"t{t}w{w}" for t, w in zip(topics, words, strict=True)))
    return texts


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def get_weighted_counts(model):
    """Every modality's counts, with their weights, as one dense array."""
    counts = (m.weight * model.word_topic_counts(modality=m.name) for m in model.modalities)
    return np.vstack([matrix.toarray() for matrix in counts]).astype(np.float64)


def pack_texts(directory, texts):
    source = write_lines(directory / "texts.txt", texts)
    return pack_corpus(
        [source], directory / "packed.h5", InputSettings(), TextSettings(pretokenized=True)
    ).path


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Every plan in this process streams three blocks, though the corpus is small."""
    monkeypatch.setattr(layout, "MIN_TOKENS_PER_BLOCK", 100)
    monkeypatch.setattr(
        layout.ResourcePlan,
        "get_memory_violation",
        lambda plan, budget: "" if plan.partition.block_count > 2 else "no",
    )


@pytest.fixture
def set_local_workers(monkeypatch):
    """A function that makes jobs in this process run several workers, as if they were ranks."""

    def set_worker_count(worker_count):
        def assign_roles(ranks, server_count, thread_count, *_):
            return layout.Layout((0,) * worker_count, thread_count or 1, (0,) * server_count)

        monkeypatch.setattr(layout, "assign_roles", assign_roles)

    return set_worker_count


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """Its documents are long enough to be thinned, and it has an empty and a one-word one."""
    texts = [*generate_planted_texts(300, 200, seed=0), "", "t0w0"]
    return pack_texts(tmp_path_factory.mktemp("planted"), texts)


@pytest.fixture(scope="session")
def records(tmp_path_factory):
    """JSON Lines whose tags name each document's two largest topics."""
    lines = []
    for number, text in enumerate(generate_planted_texts(120, 60, seed=1)):
        largest = Counter(word.split("w")[0] for word in text.split()).most_common(2)
        tags, year = [tag for tag, _ in largest], 2005 + number * 5 % 12
        lines.append(json.dumps({"text": text, "tags": tags, "year": year}))
    return write_lines(tmp_path_factory.mktemp("records") / "records.jsonl", lines)


@pytest.fixture(scope="session")
def planted_run(planted, tmp_path_factory):
    run = tmp_path_factory.mktemp("planted_run")
    train_model(planted, run, topics=PLANTED_TOPICS, passes=60, restarts=3)
    return run
