"""One interface for ranking labels: by a classifier, or by a topic model for one modality."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from topicmill.corpus.tokens import Batch
from topicmill.models.fasttext.classifier import Classifier
from topicmill.models.source import EncodedDocumentSource

# Documents x ranks: label ids and their probabilities, in descending order of probability.
Ranking = tuple[np.ndarray, np.ndarray]
INITIAL_RANKS, RANK_GROWTH = 16, 8


class Predictor(NamedTuple):
    labels: list[str]
    field: str  # the input field with the true labels
    cells_per_document: int  # the working memory in array elements, excluding the results
    is_normalized: bool  # whether a document's probabilities sum to 1
    # Encodes a batch once, and returns a function from a number of ranks to the batch's ranking.
    prepare_batch: Callable[[Batch], Callable[[int], Ranking]]

    def limit_ranks(self, top: int, threshold: float) -> int:
        """Return an upper bound, at most `top`, on a document's labels that reach `threshold`."""
        bound = 1 / threshold + 1 if threshold > 0 and self.is_normalized else top
        return int(min(top, len(self.labels), bound))

    def rank_labels(self, batch: Batch, top: int, threshold: float = 0) -> Ranking:
        """Rank at most `top` labels. Ranks at which no document reaches `threshold` are omitted."""
        rank_labels, limit = self.prepare_batch(batch), self.limit_ranks(top, threshold)
        if not threshold > 0:
            return rank_labels(limit)
        rank_count = INITIAL_RANKS
        while True:
            label_ids, probabilities = rank_labels(min(rank_count, limit))
            used_count = np.count_nonzero((probabilities >= threshold).any(axis=0))
            if used_count < rank_count or rank_count >= limit:
                return label_ids[:, :used_count], probabilities[:, :used_count]
            rank_count *= RANK_GROWTH


def create_classifier_predictor(model: Classifier, field: str, threads: int | None) -> Predictor:
    def prepare_batch(batch: Batch) -> Callable[[int], Ranking]:
        return partial(model.rank_labels, batch.texts, threads=threads)

    return Predictor(model.labels, field, 0, model.recipe.loss in ("softmax", "hs"), prepare_batch)


def create_modality_predictor(
    source: EncodedDocumentSource, modality: str, threads: int | None
) -> Predictor:
    """Return a predictor of the tokens of `modality`, which `source` must exclude."""
    model, labels = source.model, source.model.encoders[modality].words

    def prepare_batch(batch: Batch) -> Callable[[int], Ranking]:
        thetas = model.infer_topics(source.encode_batch(batch), None, threads).proportions
        return partial(model.rank_tokens, thetas, modality)

    return Predictor(labels, modality, len(labels) + model.n_topics, True, prepare_batch)
