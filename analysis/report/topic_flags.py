"""Flagging background, low-quality and duplicate topics, each with a reason."""

from collections.abc import Iterator

import numpy as np

from topicmill.analysis.evaluation.coherence import CoherenceCounter
from topicmill.analysis.search.index import SearchIndex
from topicmill.models.base import TopicModel

MAX_TOPIC_OVERLAP, MAX_CORPUS_OVERLAP = 0.8, 0.85
MIN_RELATIVE_SIZE = 0.05  # of the mean topic size
TOP_DOCUMENT_COUNT = 3
MAX_COHERENCE_DOCUMENTS = 200_000


def compute_topic_coherences(model: TopicModel, index: SearchIndex) -> np.ndarray:
    """Return each topic's NPMI in the indexed documents, or NaN if its words are absent."""
    counter, bags = CoherenceCounter(model.top_words(), len(model.vocabulary)), index.terms.bags
    sample = bags.take(np.arange(0, bags.size, bags.size // MAX_COHERENCE_DOCUMENTS + 1))
    word_ids = model.encoders["text"].word_set.find(index.terms.words.strings)
    counter.add_documents(sample.remap_words(word_ids))
    return counter.compute_topic_scores()["coherence_npmi"]


def _is_concentrated(index: SearchIndex, level: int, topic: int) -> bool:
    """Return whether TOP_DOCUMENT_COUNT documents hold over half of the topic's tokens."""
    doc_ids, proportions = index.levels[level].get_topic_documents(topic)
    token_counts = np.sort(proportions * index.lengths[doc_ids])
    top_count = token_counts[-TOP_DOCUMENT_COUNT:].sum()
    return bool(index.size >= 100 and top_count > 0.5 * token_counts.sum())


def flag_topics(
    model: TopicModel,
    topics: np.ndarray,
    overlaps: np.ndarray,
    npmi: np.ndarray,
    index: SearchIndex | None,
) -> list[list[dict[str, str]]]:
    """Return the flags of each of `topics`.

    `overlaps` has their pairwise overlaps, and in its last row their overlaps with the corpus.
    """
    sizes = model.topic_sizes / model.topic_sizes.mean()
    subject_count = model.n_topics - model.n_background

    def generate_flags(k: int, topic: int) -> Iterator[tuple[str, str]]:
        if topic >= subject_count:
            yield "background", "It is a background topic, which models the common words."
            return
        if sizes[topic] < MIN_RELATIVE_SIZE:
            yield "junk", "It has very few tokens."
        elif index and _is_concentrated(index, len(model.levels) - 1, topic):
            yield "junk", f"Most of its tokens are in {TOP_DOCUMENT_COUNT} documents or fewer."
        if npmi[topic] < 0:
            yield "junk", "Its top words co-occur less often than by chance."
        if overlaps[-1, k] > MAX_CORPUS_OVERLAP and model.n_topics > 4:
            yield "junk", "Its word distribution is close to that of the whole corpus."
        similar = topics[overlaps[k, :-1] > MAX_TOPIC_OVERLAP]
        if duplicates := [str(other) for other in similar if other != topic]:
            yield "duplicate", f"It has nearly the same words as topic {', '.join(duplicates[:5])}."

    return [
        [{"kind": kind, "why": reason} for kind, reason in generate_flags(k, topic)]
        for k, topic in enumerate(topics.tolist())
    ]
