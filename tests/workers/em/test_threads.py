"""The threads of an EM worker share one copy of the rows, and do not affect the result."""

import itertools
import threading

import numpy as np
import pytest

import topicmill
from tests.conftest import (
    generate_planted_texts,
    get_weighted_counts,
    pack_texts,
    read_timings,
    run_cli,
    train_model,
    write_lines,
)
from topicmill.workers.em import tiles
from topicmill.workers.em.worker import EmWorker

FAILING_REGULARIZER_SOURCE = """
import topicmill

class Failing(topicmill.Regularizer):
    def phi(self, rows):
        return float("nan")
"""


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """One document has a third of the tokens, and some have one or none."""
    texts = generate_planted_texts(200, 30, seed=0)
    return pack_texts(
        tmp_path_factory.mktemp("uneven"), [*texts, " ".join(texts[:100]), "", "t0w0"]
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"topics": 60, "init_zeros": 0.85},
        {"update": "online", "round_size": 40},
        {"update": "delayed", "round_size": 70, "pairs": 0.5, "smooth_order": 0.5},
    ],
    ids=["sparse", "online", "structured"],
)
def test_64_threads_give_the_model_of_one(uneven, tmp_path, monkeypatch, settings):
    monkeypatch.setattr(tiles, "GROUP_LOAD", 1000)
    settings = settings | {"model": "plsa", "passes": 3}
    one, many = (train_model(uneven, tmp_path / str(n), threads=n, **settings) for n in (1, 64))
    assert np.array_equal(get_weighted_counts(one), get_weighted_counts(many))


def test_a_pass_on_32_threads_makes_few_python_calls(planted, tmp_path, monkeypatch):
    events, readings, run_step = itertools.count(), [], EmWorker.run_step

    def count_call(frame, event, argument):
        if event in ("call", "c_call"):
            next(events)

    def record_step(worker):
        readings.append(next(events))
        return run_step(worker)

    monkeypatch.setattr(EmWorker, "run_step", record_step)
    threading.setprofile(count_call)
    try:
        train_model(planted, tmp_path, model="plsa", passes=3, threads=32)
    finally:
        threading.setprofile(None)
    assert 32 < readings[2] - readings[1] < 5000


@pytest.mark.slow
def test_a_rank_receives_the_same_rows_for_any_thread_count(planted, tmp_path):
    received, counts = [], []
    for threads in 1, 16:
        run, flags = tmp_path / str(threads), ("--model", "plsa", "--passes", 3)
        run_cli("train", planted, "-o", run, *flags, "--threads", threads, ranks=3)
        records = {(record["who"], record["pass"]): record for record in read_timings(run)}
        received.append(records["worker 1", 2]["received"])
        counts.append(get_weighted_counts(topicmill.load(run)))
    assert received[0] == received[1] > 0
    assert np.array_equal(*counts)


def test_ranks_without_documents(tmp_path):
    corpus, run = pack_texts(tmp_path, ["a b a", ""]), tmp_path / "run"
    flags = "--model", "plsa", "--topics", 2, "--update", "delayed", "--round-size", 1
    run_cli("train", corpus, "-o", run, *flags, "--passes", 2, "--threads", 2, ranks=4)
    assert get_weighted_counts(topicmill.load(run)).sum(axis=1) == pytest.approx([2, 1], rel=0.2)


def test_an_error_on_a_pool_thread_ends_the_run(planted, tmp_path):
    source = write_lines(tmp_path / "failing.py", [FAILING_REGULARIZER_SOURCE])
    with pytest.raises(topicmill.TopicmillError, match="failing returned NaN"):
        train_model(planted, tmp_path / "run", regularizer=[f"{source}:Failing 1"], threads=8)
