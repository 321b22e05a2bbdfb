"""Merging the replicas of several ranks, and detecting divergence before a model is saved."""

import math

import numpy as np
import pytest

from tests.conftest import (
    generate_planted_texts,
    pack_texts,
    read_metrics,
    run_cli,
    train_model,
    write_lines,
)
from topicmill import TopicmillError
from topicmill.kernels.fasttext import merging
from topicmill.kernels.fasttext.layers import CLEAN, RESIDUAL, Layer
from topicmill.launch.storage import snapshots
from topicmill.models.fasttext.merge_store import ReplicaStore, compute_gains
from topicmill.workers.fasttext.plan import SgdPlan
from topicmill.workers.fasttext.trainers import BlockTrainer

WIDTH = 8


def exchange_replicas(store, replicas, gains, is_pushed=None, keeps_residuals=True):
    """Run one clock, and return the marks and each rank's number of responses.

    `replicas` has the shape (ranks, rows, WIDTH) and is updated in place.
    """
    row_ids, marks = np.arange(len(gains), dtype=np.int32), np.zeros(replicas.shape[:2], np.uint8)
    table = merging.TableRows(row_ids, np.zeros_like(row_ids), np.float32(gains))
    layers = [
        Layer(replica, WIDTH, None, row_marks)
        for replica, row_marks in zip(replicas, marks, strict=True)
    ]
    key_lists = list(map(np.flatnonzero, np.ones_like(marks) if is_pushed is None else is_pushed))
    for layer, keys in zip(layers, key_lists, strict=True):
        records = np.empty((len(keys), WIDTH + merging.TRAILER_LENGTH), np.float32)
        merging.pack_records(layer, table, keys, keeps_residuals, records)
        store.add(keys, records)
    store.advance_clock()
    responses = list(map(store.read, key_lists))
    for layer, records in zip(layers, responses, strict=True):
        merging.apply_responses(layer, table, records)
    return marks, list(map(len, responses))


def create_replicas(rank_count, row_count=1):
    """Return a store and replicas whose cells are all 1."""
    store = ReplicaStore(range(row_count), WIDTH)
    replicas, is_pushed = (
        np.zeros((rank_count, row_count, WIDTH), np.float32),
        np.zeros((rank_count, row_count)),
    )
    replicas[0] = is_pushed[0] = 1
    exchange_replicas(store, replicas, np.ones(row_count), is_pushed)
    assert (replicas == 1).all()
    return store, replicas


def test_sparse_merges_match_the_reference():
    rng, gains = np.random.default_rng(0), np.tile([1, 0.5, 0.2], 10)
    store, replicas = create_replicas(3, len(gains))
    server_rows, residuals = np.ones(replicas.shape[1:]), np.zeros(replicas.shape)
    for _ in range(10):
        is_pushed = rng.random(replicas.shape[:2]) < 0.3
        steps = rng.normal(size=replicas.shape) * is_pushed[..., np.newaxis]
        replicas += steps
        marks, response_counts = exchange_replicas(store, replicas, gains, is_pushed)
        applied = (residuals + steps) * (is_pushed * gains)[..., np.newaxis]
        server_rows, residuals = server_rows + applied.sum(axis=0), residuals + steps - applied
        assert replicas == pytest.approx(server_rows + residuals, abs=1e-5)
        assert (replicas[:, gains == 1] == replicas[0, gains == 1]).all()
        assert (marks == np.where(is_pushed & (gains < 1), RESIDUAL, CLEAN)).all()
        is_outdated = is_pushed.sum(axis=0) > (is_pushed & (gains == 1))
        assert response_counts == is_outdated.sum(axis=1).tolist()


@pytest.mark.parametrize("round_index", [-1, 0, 5])
def test_selected_keys_are_marked_and_due(round_index):
    rng, selected = np.random.default_rng(0), np.zeros(100, np.int64)
    rows, periods = (
        rng.permutation(300).astype(np.int32),
        1 << rng.integers(4, size=300, dtype=np.int32),
    )
    table, marks = (
        merging.TableRows(rows, periods - 1, np.ones(300, np.float32)),
        rng.integers(3, size=300, dtype=np.uint8),
    )
    count = merging.select_keys(table, marks, RESIDUAL, round_index, (1, 300, 3), selected)
    due = [
        key
        for key in range(1, 300, 3)
        if round_index < 0 or (key + round_index) % periods[key] == 0
    ]
    assert selected[:count].tolist() == [key for key in due if marks[rows[key]] == RESIDUAL]


@pytest.mark.parametrize("touch_probability", [1, 0.4])
@pytest.mark.parametrize("progress", [0.05, 0.5, 50])
@pytest.mark.parametrize("rank_count", [2, 3, 7, 16, 32])
def test_merging_converges_for_every_curvature_up_to_the_estimate(
    rank_count, progress, touch_probability
):
    gains = compute_gains(np.array([progress]), rank_count)
    (store, replicas), rng = create_replicas(rank_count), np.random.default_rng(0)
    contraction = np.exp(-np.geomspace(0.01, progress, WIDTH)).astype(np.float32)
    for _ in range(int(400 / touch_probability)):
        is_touched = rng.random((rank_count, 1)) < touch_probability
        replicas[is_touched] *= contraction
        exchange_replicas(store, replicas, gains, is_touched)
        assert np.abs(replicas).max() < 2
    assert np.abs(replicas).max() < 0.01


@pytest.mark.parametrize("gain", [1, 0.5, 0.1])
def test_repeated_merges_apply_the_full_sum_of_the_changes(gain):
    gains = np.float32([gain])
    store, replicas = create_replicas(4)
    changes = np.random.default_rng(0).normal(size=replicas.shape).astype(np.float32)
    replicas += changes
    for _ in range(100):
        exchange_replicas(store, replicas, gains)
    for replica in replicas:
        assert replica == pytest.approx(1 + changes.sum(axis=0), abs=1e-3)


def test_a_merge_with_zero_gain_discards_the_residuals():
    (store, replicas), has_residual = create_replicas(5), np.arange(5)[:, np.newaxis] < 3
    replicas[has_residual] += np.random.default_rng(0).normal(size=(3, WIDTH))
    exchange_replicas(store, replicas, [0], has_residual, keeps_residuals=False)
    assert (replicas == 1).all()


@pytest.mark.parametrize(
    ("model_name", "worker_count", "thread_count", "t"),
    [("skipgram", 8, 4, 0), ("cbow", 16, 2, 1e-4)],
)
def test_a_snapshot_after_every_merge_does_not_diverge(
    planted, tmp_path, monkeypatch, set_local_workers, model_name, worker_count, thread_count, t
):
    """A pass is one round, and the learning rate is constant, as at the start of a long run."""
    set_local_workers(worker_count)
    monkeypatch.setattr(
        SgdPlan, "compute_learning_rates", lambda plan, *_: (plan.learning_rate,) * 2
    )
    settings = {"dim": 8, "bucket": 500, "t": t, "passes": 6, "snapshot_every": 0, "seed": 1}
    train_model(planted, tmp_path, model=model_name, threads=thread_count, servers=1, **settings)
    assert read_metrics(tmp_path)[-1]["loss"] < 0.7 * 6 * math.log(2)


@pytest.mark.slow
def test_skipgram_on_nine_ranks_stays_below_the_untrained_loss(tmp_path):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("etaoinshrdlu"), rng.integers(3, 9))) for _ in range(8000)]
    word_indices = (8000 ** rng.random((1500, 400))).astype(int) - 1
    corpus = pack_texts(tmp_path, [" ".join(words[i] for i in row) for row in word_indices])
    flags = "--model", "skipgram", "--dim", 8, "--passes", 3, "--threads", 1, "--seed", 1
    run_cli("train", corpus, "-o", tmp_path / "run", *flags, ranks=9)
    losses = [line["loss"] for line in read_metrics(tmp_path / "run")]
    assert max(losses) < 6 * math.log(2)
    assert losses[-1] < 2.8


@pytest.mark.parametrize("corrupted_pass", [2, 3])
@pytest.mark.parametrize(
    ("model_name", "loss"),
    [("skipgram", "ns"), ("cbow", "hs"), ("classifier", "softmax"), ("classifier", "ova")],
)
def test_weights_that_diverge_after_the_last_step_are_not_saved(
    tmp_path, monkeypatch, model_name, loss, corrupted_pass
):
    texts, passes = generate_planted_texts(300, 30, 0), iter(range(1, 4))
    source = write_lines(tmp_path / "a.txt", [f"__label__{text[1]} {text}" for text in texts])

    def corrupt_weights(trainer, layer):
        if next(passes) == corrupted_pass:
            layer.weights[:] = np.random.default_rng(0).normal(0, 3, layer.weights.shape)

    for trainer_class in BlockTrainer.__subclasses__():
        monkeypatch.setattr(trainer_class, "flush_local_rows", corrupt_weights)
    settings = {"passes": 3, "dim": 16, "maxn": 0, "threads": 1, "snapshot_every": 0}
    settings |= {} if model_name == "classifier" else {"t": 0}
    with pytest.raises(TopicmillError, match=f"diverged by pass {corrupted_pass}: the loss is"):
        train_model(source, tmp_path / "run", model=model_name, loss=loss, **settings)
    assert not (tmp_path / "run" / "model.h5").exists()
    assert (
        snapshots.find_latest_snapshot(tmp_path / "run" / "snapshots").passes == corrupted_pass - 1
    )


@pytest.mark.parametrize("loss", ["softmax", "hs", "ova", "ns"])
def test_labels_that_cannot_be_learned_are_not_a_divergence(tmp_path, loss):
    source = write_lines(tmp_path / "a.txt", [f"__label__{i % 3} same text" for i in range(3000)])
    settings = {"model": "classifier", "loss": loss, "passes": 3, "snapshot_every": 0}
    assert len(train_model(source, tmp_path / "run", **settings).labels) == 3
