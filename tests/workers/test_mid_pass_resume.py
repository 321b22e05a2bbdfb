"""A pass that is resumed on other layouts uses each document exactly once."""

import shutil
from collections import Counter

import numpy as np
import pytest

from tests.conftest import pack_texts, read_metrics, train_model
from topicmill.launch.storage import snapshots
from topicmill.workers.em import batches as em_batches
from topicmill.workers.em import plan as em_plan

DOCUMENT_COUNT = 120


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Each document has one word of its own, and the documents differ in length."""
    texts = [f"own{index} " + "red blue " * (1 + index % 7) for index in range(DOCUMENT_COUNT)]
    return pack_texts(tmp_path_factory.mktemp("unique_words"), texts)


def keep_snapshot(run, index):
    """Delete all snapshots but the one at `index`, oldest first, and return its position."""
    directories = snapshots.list_snapshots(run / "snapshots")[::-1]
    for directory in set(directories) - {directories[index]}:
        shutil.rmtree(directory)
    return snapshots.Snapshot(directories[index]).passes


@pytest.mark.parametrize(
    ("settings", "layouts"),
    [
        ({"update": "online"}, [(1, 10**6), (3, 10**6), (2, 200)]),
        ({"update": "delayed"}, [(2, 200), (2, 10**6), (2, 10**6)]),
        ({"update": "online", "pairs": 0.5}, [(3, 10**6), (2, 300), (1, 10**6)]),
    ],
    ids=["online", "delayed", "pairs"],
)
def test_em_uses_each_document_once(corpus, tmp_path, monkeypatch, settings, layouts):
    monkeypatch.setattr(snapshots, "RETAINED_SNAPSHOT_COUNT", 1000)
    monkeypatch.setattr(em_batches, "MAX_TOKENS_PER_STEP", 1)
    of_round, visits = em_batches.BatchSchedule.iterate_round, []

    def record_round(batches, number):
        for batch in of_round(batches, number):
            rows = batch.documents.bags.rows if batch.documents else []
            words = [("document", word) for word in batch.keys[rows] if word > 1]
            if batch.pairs:
                words += [("centre", word) for word in batch.keys[batch.pairs.centers]]
            visits.append(((number + 1) / batches.rounds, words))
            yield batch

    monkeypatch.setattr(em_batches.BatchSchedule, "iterate_round", record_round)
    settings = settings | {"model": "plsa", "passes": 1, "round_size": 15, "snapshot_every": 0}
    use_counts = Counter()
    for step, (threads, block_tokens) in enumerate(layouts):
        monkeypatch.setattr(em_plan, "BLOCK_TOKENS", block_tokens)
        train_model(corpus, tmp_path, resume=True, threads=threads, topics=2, **settings)
        is_last = step == len(layouts) - 1
        position = keep_snapshot(tmp_path, -1 if is_last else 2)
        assert (position == 1) == is_last
        use_counts.update(word for end, words in visits if end <= position for word in words)
        visits.clear()
    assert len(use_counts) == DOCUMENT_COUNT + (DOCUMENT_COUNT + 2) * ("pairs" in settings)
    assert set(use_counts.values()) == {1}
    assert np.isfinite([line["log_likelihood"] for line in read_metrics(tmp_path)]).all()
