"""The most distinctive words of each topic, and topic names composed of them."""

from typing import NamedTuple

import numpy as np

from topicmill.corpus.settings import PHRASES, TEXT
from topicmill.models.base import TopicModel

CANDIDATE_COUNT, RELEVANCE_WEIGHT, NAME_WORD_COUNT = 50, 0.6, 3


class TopWordStatistics(NamedTuple):
    """Each topic's most probable words, as topics x ranks. Unused ranks have probability 0."""

    words: np.ndarray
    probabilities: np.ndarray  # p(w | t)
    marginal_probabilities: np.ndarray  # p(w)

    @classmethod
    def from_model(cls, model: TopicModel, count: int, modality: str = TEXT) -> "TopWordStatistics":
        counts = model.word_topic_counts(modality=modality)
        top_entries = model.compute_topic_statistics(count, modality).top_entries
        words = top_entries[..., 1].astype(np.int64)
        topic_sizes = np.maximum(counts.sum(axis=0), 1e-30)
        probabilities = top_entries[..., 0] / topic_sizes[:, np.newaxis]
        return cls(words, probabilities, counts.sum(axis=1)[words] / topic_sizes.sum())

    def rank_by_relevance(self, relevance: float) -> np.ndarray:
        """Rank by Sievert and Shirley's relevance: p(w | t) at 1, and p(w | t) / p(w) at 0."""
        return np.argsort(
            -self.probabilities / np.maximum(self.marginal_probabilities, 1e-30) ** (1 - relevance),
            stable=True,
        )


def _format_name(words: list[str]) -> str:
    """Join the first words, skipping those that share a 5-character prefix with an earlier one."""
    selected: list[str] = []
    for word in words:
        prefixes = {part[:5] for previous in selected for part in previous.split("_")}
        is_distinct = prefixes.isdisjoint(part[:5] for part in word.split("_"))
        if is_distinct and len(selected) < NAME_WORD_COUNT:
            selected.append(word)
    return ", ".join(selected).replace("_", " ") or "(empty)"


def _list_relevant_words(model: TopicModel, modality: str) -> list[list[str]]:
    statistics = TopWordStatistics.from_model(model, CANDIDATE_COUNT, modality)
    vocabulary = model.encoders[modality].words
    orders = statistics.rank_by_relevance(RELEVANCE_WEIGHT)
    return [
        [vocabulary[statistics.words[t, k]] for k in order[:12] if statistics.probabilities[t, k]]
        for t, order in enumerate(orders)
    ]


def generate_topic_names(model: TopicModel) -> list[str]:
    words = _list_relevant_words(model, TEXT)
    if PHRASES in model.encoders:
        pairs = zip(_list_relevant_words(model, PHRASES), words, strict=True)
        words = [phrases[:1] + topic_words for phrases, topic_words in pairs]
    return list(map(_format_name, words))
