"""A pass that is resumed on other layouts trains each document exactly once."""

from collections import Counter

import numpy as np
import pytest

from tests.conftest import pack_texts, train_model
from tests.workers.test_mid_pass_resume import keep_snapshot
from topicmill.launch.storage import snapshots
from topicmill.workers.fasttext import plan
from topicmill.workers.fasttext.trainers import EmbeddingTrainer
from topicmill.workers.fasttext.worker import SgdWorker

DOCUMENT_COUNT = 120
SETTINGS = {"model": "skipgram", "dim": 4, "bucket": 50, "passes": 2, "snapshot_every": 0}


@pytest.fixture
def corpus(tmp_path_factory, monkeypatch):
    """Each document starts with a word of its own, and each round ends with a retained snapshot."""
    monkeypatch.setattr(snapshots, "RETAINED_SNAPSHOT_COUNT", 1000)
    monkeypatch.setattr(plan, "MAX_TOKENS_PER_STEP", 1)
    texts = [f"own{index} " + "red blue " * (1 + index % 7) for index in range(DOCUMENT_COUNT)]
    return pack_texts(tmp_path_factory.mktemp("unique_words"), texts)


@pytest.mark.parametrize(
    "layouts",  # each has the workers, the threads, the resident fraction and the round's tokens
    [
        [(1, 3, 1, 60), (1, 2, 1, 60), (1, 4, 1, 60)],
        [(2, 2, 1, 70), (1, 3, 0.5, 40), (3, 1, 0.2, 60)],
    ],
    ids=["threads", "paged"],
)
def test_sgd_uses_each_document_once(corpus, tmp_path, monkeypatch, set_layout, layouts):
    train_batch, run_step = EmbeddingTrainer.train_batch, SgdWorker.run_step
    visits, step_starts = [], {}

    def record_step(worker):
        step_starts.update({loader.trainer: worker.passes for loader in worker._runner._loaders})
        return run_step(worker)

    def record_batch(trainer, layer, batch, rates):
        if any(rates):
            starts, words, *_ = trainer._documents
            visits.append((step_starts[trainer], words[starts[batch.doc_indices]].tolist()))
        return train_batch(trainer, layer, batch, rates)

    monkeypatch.setattr(SgdWorker, "run_step", record_step)
    monkeypatch.setattr(EmbeddingTrainer, "train_batch", record_batch)
    use_counts = Counter()
    for layout, snapshot_index in zip(layouts, [1, 1, -1], strict=True):
        worker_count, threads, resident_fraction, round_tokens = layout
        set_layout(worker_count, resident_fraction)
        monkeypatch.setattr(plan, "ROUND_TOKENS", (round_tokens, round_tokens))
        train_model(corpus, tmp_path, resume=True, threads=threads, **SETTINGS)
        position = keep_snapshot(tmp_path, snapshot_index)
        assert (position < 1) == (snapshot_index > 0)
        kept = [(int(start), words) for start, words in visits if start < position]
        use_counts.update((pass_index, word) for pass_index, words in kept for word in words)
        visits.clear()
    assert len(use_counts) == 2 * DOCUMENT_COUNT
    assert set(use_counts.values()) == {1}


@pytest.mark.parametrize("resident_fraction", [1, 0.3])
def test_resuming_on_the_same_ranks_gives_identical_bits(
    corpus, tmp_path, monkeypatch, set_layout, resident_fraction
):
    monkeypatch.setattr(plan, "ROUND_TOKENS", (120, 120))
    set_layout(3, resident_fraction)
    settings = SETTINGS | {"threads": 1, "t": 0, "min_count": 1}
    expected = train_model(corpus, tmp_path, **settings)
    assert keep_snapshot(tmp_path, 1) < 1
    resumed = train_model(corpus, tmp_path, resume=True, **settings)
    assert np.array_equal(resumed.inputs, expected.inputs)
    assert np.array_equal(resumed.outputs, expected.outputs)
