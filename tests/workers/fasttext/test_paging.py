"""Rows that stay on the servers, and the traffic between ranks and servers."""

import re

import numpy as np
import pytest

import topicmill
from tests.conftest import read_timings, run_cli, train_model, write_lines
from tests.workers.fasttext.test_vectors import (
    SMALL_SETTINGS,
    generate_labelled_lines,
    measure_accuracy,
    measure_purity,
)
from topicmill.workers.fasttext import exchange, plan, weights


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("paging") / "a.txt", generate_labelled_lines(600, 0))


@pytest.fixture
def small_units(monkeypatch):
    """Make a small model span many chunks, clocks and tasks."""
    monkeypatch.setattr(weights, "CHUNK_CELLS", 2000)
    monkeypatch.setattr(exchange, "_MIN_TASK_BYTES", 500)
    monkeypatch.setattr(plan, "MIN_CLOCK_BYTES", 8000)
    monkeypatch.setattr(plan, "CLOCK_BYTES_PER_THREAD", 1)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "skipgram", "t": 0.001},
        {"model": "cbow", "loss": "hs", "t": 0.001},
        {"model": "classifier"},
        {"model": "classifier", "loss": "ns", "lr": 0.2},
    ],
    ids=str,
)
def test_paging_does_not_change_the_model_of_one_thread(
    labelled, tmp_path, monkeypatch, set_layout, settings
):
    monkeypatch.setattr(plan, "ROUND_TOKENS", (500, 500))
    monkeypatch.setattr(weights, "CHUNK_CELLS", 20_000)
    monkeypatch.setattr(weights, "_SPARE_CAPACITY", 1)  # so that some round exceeds the capacity
    settings = settings | {"passes": 2, "threads": 1}
    expected = train_model(labelled, tmp_path / "resident", **settings)
    set_layout(1, resident_fraction=0.0005)
    paged = train_model(labelled, tmp_path / "paged", **settings)
    assert np.array_equal(paged.inputs, expected.inputs)
    assert np.array_equal(paged.outputs, expected.outputs)


def test_an_initial_model_is_loaded_in_chunks(labelled, tmp_path, monkeypatch, set_layout):
    monkeypatch.setattr(plan, "ROUND_TOKENS", (500, 500))
    train_model(labelled, origin := tmp_path / "first", model="classifier", passes=1, bucket=500)
    source = write_lines(tmp_path / "b.txt", [*generate_labelled_lines(50, 1), "__label__new a b"])
    expected = train_model(source, tmp_path / "whole", origin=origin, passes=1, threads=1)
    monkeypatch.setattr(weights, "CHUNK_CELLS", 7 * expected.dim)  # splits the labels too
    set_layout(1, resident_fraction=0.5)
    chunked = train_model(source, tmp_path / "chunked", origin=origin, passes=1, threads=1)
    assert np.array_equal(chunked.inputs, expected.inputs)
    assert np.array_equal(chunked.outputs, expected.outputs)


@pytest.mark.parametrize("resident_fraction", [1, 0.2])
def test_ranks_of_several_threads_learn(
    planted, tmp_path, set_layout, small_units, resident_fraction
):
    set_layout(3, resident_fraction)
    model = train_model(planted, tmp_path, model="skipgram", threads=2, **SMALL_SETTINGS)
    assert measure_purity(model) > 0.95


def test_every_rank_ends_with_the_saved_rows(
    planted, tmp_path, monkeypatch, set_layout, small_units
):
    synchronize_replicas, replicas = weights.RankWeights.synchronize_replicas, []

    def record_replica(rank_weights):
        synchronize_replicas(rank_weights)
        replicas.append(rank_weights.layer.weights[:, :20].copy())

    monkeypatch.setattr(weights.RankWeights, "synchronize_replicas", record_replica)
    set_layout(5)
    model = train_model(planted, tmp_path, model="cbow", threads=2, passes=1, **SMALL_SETTINGS)
    assert len(replicas) == 5
    assert (np.array(replicas) == np.vstack([model.inputs, model.outputs])).all()


def test_ranks_exchange_only_the_rows_that_changed(tmp_path, set_layout):
    """Each word is in one document, so one rank changes its row in one pass."""
    lines = [f"__label__{i % 2} " + " ".join(f"w{i}x{j}" for j in range(20)) for i in range(400)]
    set_layout(4)
    settings = {"model": "classifier", "dim": 200, "passes": 1, "threads": 1}
    model = train_model(write_lines(tmp_path / "a.txt", lines), tmp_path / "run", **settings)
    records = [line for line in read_timings(tmp_path / "run") if line["who"].startswith("worker")]
    sent, received = (sum(line[name] for line in records) for name in ("sent", "received"))
    assert sent < 1.1 * model.inputs.nbytes
    assert received < 3.1 * model.inputs.nbytes


def test_rows_stay_on_the_servers_under_a_memory_limit(labelled, tmp_path):
    flags = (
        "--model",
        "classifier",
        "--dim",
        1000,
        "--word-ngrams",
        2,
        "--passes",
        2,
        "--threads",
        1,
    )
    arguments = "train", labelled, "-o", tmp_path, *flags, "--servers", 3
    plan_text = run_cli(*arguments, "--dry-run", ranks=5).stderr
    megabytes = int(re.search(r"(\d+)M for a worker rank", plan_text)[1])
    result = run_cli(*arguments, "--memory", f"{megabytes - 10}M", ranks=5)
    assert "of the table's rows stay" in result.stderr
    assert measure_accuracy(topicmill.load(tmp_path), labelled) > 0.85
