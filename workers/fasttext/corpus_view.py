"""Checking a corpus for fastText's models, and adding an initial classifier's labels to it."""

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.corpus.packed.corpus import PackedCorpus, format_counts
from topicmill.corpus.text.markup import ADDRESSES, LINKS, TAGS
from topicmill.corpus.text.word_rules import NUMBERS, SINGLE_CHARACTERS
from topicmill.workers.base import TrainingTask
from topicmill.workers.family import CorpusView

_NON_WORD_REASONS = LINKS, ADDRESSES, TAGS, NUMBERS, SINGLE_CHARACTERS  # inference drops these too


def _check_unfiltered(corpus: PackedCorpus, input_name: str) -> None:
    """Reject a filtered corpus, since inference would treat filtered words as unseen words."""
    filtered = {
        reason: count for reason, count in corpus.dropped.items() if reason not in _NON_WORD_REASONS
    }
    if filtered:
        raise TopicmillError(
            f"{input_name}: a classifier needs every token, and filters dropped"
            f" {format_counts(filtered)}; use --min-count,"
            " and pass --model classifier to `pack` too"
        )


def _describe_unlabelled(corpus: PackedCorpus, label_field: str) -> tuple[str, ...]:
    labels = corpus.read_documents([range(corpus.n_documents)], label_field)
    if not len(indices := np.flatnonzero(labels.lengths == 0)):
        return ()
    first_id = corpus.read_ids(range(indices[0], indices[0] + 1)).get_string(0)
    return (
        f"excluded: {len(indices):,} with no label; the first has the id or line number {first_id}",
    )


def create_corpus_view(task: TrainingTask) -> CorpusView:
    """Return the corpus of `task`, with the labels of its initial model."""
    corpus, label_field = task.corpus, task.input_settings.label_field or ""
    if corpus.is_weighted:
        raise TopicmillError(
            f"{task.input_name}: has fractional token weights, which only EM models support"
        )
    if task.model_name != "classifier":
        return CorpusView(corpus)
    _check_unfiltered(corpus, task.input_name)
    if task.initial_model:  # --min-count-label must not drop the labels of earlier batches
        labels = getattr(task.initial_model.loaded, "labels", [])
        corpus = corpus.extend_vocabulary(label_field, labels, task.settings.min_count_label)
    return CorpusView(corpus, _describe_unlabelled(corpus, label_field))
