"""Ranking an index's documents for a query.

Inverted lists give every document an approximate score. The top candidates are scored exactly, and
then rescored with pseudo-relevance feedback, which moves the query towards the top results.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from topicmill.analysis.search.index import SearchIndex, TopicProportions
from topicmill.analysis.search.measures import SIMILARITY_MEASURES
from topicmill.kernels.text.postings import add_scores
from topicmill.models.matrices import find_top_columns
from topicmill.models.settings import SearchSettings

MAX_CANDIDATES, MAX_CANDIDATE_CELLS = 2600, 1 << 23
APPROXIMATION_TOPICS = 16  # the query's largest topics, which approximate scores use
MAX_DOCUMENT_FRACTION = 0.1  # approximate scores skip words in a larger fraction of a large index
FEEDBACK_DOCUMENTS = 3, 6  # in each feedback round
HALF_FEEDBACK_LENGTH = 8  # the query length that halves feedback; short queries are meant literally
MIN_TOPIC_PROPORTION = 0.1  # the minimum proportion for a document or query to match a topic


class Query(NamedTuple):
    thetas: list[np.ndarray]  # per level; empty if no word is in the model's vocabulary
    words: sparse.csr_array  # the TF-IDF vector, as one row


class Ranking(NamedTuple):
    document_indices: np.ndarray
    scores: np.ndarray


def match_topics(proportions: TopicProportions, topics: np.ndarray) -> np.ndarray:
    """Return a mask of the documents that match any of `topics`."""
    mask = np.zeros(proportions.main_topics.shape[0], bool)
    for doc_ids, values in proportions.by_topic.get_columns(topics):
        mask[doc_ids[values >= MIN_TOPIC_PROPORTION]] = True
    return mask


def _select_top_indices(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest scores, unordered. A sample prefilters them."""
    indices, sample = np.arange(0), scores[::64]
    if (rank := count // 32 + 8) < len(sample):
        indices = np.flatnonzero(scores >= np.partition(sample, -rank)[-rank])
    if len(indices) < count:
        indices = np.arange(len(scores))
    return indices[np.argpartition(scores[indices], -min(count, len(indices)))[-count:]]


class Ranker:
    def __init__(self, index: SearchIndex, settings: SearchSettings) -> None:
        self._index, self._settings = index, settings
        self._measure = SIMILARITY_MEASURES[settings.measure]
        self._level = (settings.level or len(index.levels)) - 1
        index.model.level(self._level + 1)  # raises if the model lacks this level
        self._proportions = index.levels[self._level]

    def _approximate_scores(self, query: Query) -> np.ndarray:
        index = self._index
        lexical = self._settings.lexical
        scores = np.zeros(self._index.size, np.float32)
        if query.thetas and lexical < 1:
            theta, term = query.thetas[self._level], self._measure.term
            residuals, residual_rows = self._proportions.residuals
            terms = term(theta, residuals)
            scores = terms.sum(axis=1).take(residual_rows)
            baseline = terms[residual_rows[::1024]].mean(axis=0)
            topics = find_top_columns(theta[np.newaxis], APPROXIMATION_TOPICS)[0]
            postings = self._proportions.by_topic.get_columns(topics)
            for topic, (doc_ids, values) in zip(topics, postings, strict=True):
                add_scores(doc_ids, term(theta[topic], values) - baseline[topic], 1.0, scores)
            scores = self._measure.finalize(scores, theta, self._proportions.squared_norms)
            scores *= np.float32(1 - lexical)
        if lexical:
            words, weights = query.words.indices, lexical * query.words.data
            max_frequency = max(MAX_DOCUMENT_FRACTION * index.size, 20_000)
            is_rare = index.terms.document_frequencies[words] <= max_frequency
            postings = index.terms.by_word.get_columns(words[is_rare])
            for weight, (doc_ids, values) in zip(weights[is_rare].tolist(), postings, strict=True):
                add_scores(doc_ids, values, weight, scores)
        return scores

    def _narrow_by_hierarchy(self, query: Query, allowed: np.ndarray | None) -> np.ndarray | None:
        """Restrict `allowed` to the documents that match a query topic at each upper level."""
        for level, theta in zip(self._index.levels[: self._level], query.thetas, strict=False):
            threshold = min(MIN_TOPIC_PROPORTION, theta.max())
            mask = match_topics(level, np.flatnonzero(theta >= threshold))
            allowed = mask if allowed is None else allowed & mask
        return allowed

    def rank_documents(self, query: Query, top: int, allowed: np.ndarray | None = None) -> Ranking:
        """Return the `top` documents among the mask `allowed`. Those that score 0 are omitted."""
        index, settings = self._index, self._settings
        allowed = self._narrow_by_hierarchy(query, allowed) if settings.narrow else allowed
        limit = min(MAX_CANDIDATES, MAX_CANDIDATE_CELLS // self._proportions.model.n_topics)
        candidate_count = max(limit, 2 * top)
        if index.size <= candidate_count:
            doc_ids = np.arange(index.size)
        else:
            estimates = self._approximate_scores(query)
            estimates = estimates if allowed is None else np.where(allowed, estimates, -1)
            doc_ids = np.sort(_select_top_indices(estimates, candidate_count))
        doc_ids = doc_ids if allowed is None else doc_ids[allowed[doc_ids]]
        if not len(doc_ids):
            return Ranking(doc_ids, np.zeros(0))
        thetas = self._proportions.get_dense_rows(doc_ids)
        vectors = index.terms.vectors[doc_ids]
        has_topics = index.lengths[doc_ids] > 0

        def compute_scores(theta: np.ndarray | None, words: np.ndarray) -> np.ndarray:
            topic_scores = 0 if theta is None else self._measure(theta, thetas) * has_topics
            return (1 - settings.lexical) * topic_scores + settings.lexical * (vectors @ words)

        theta = query.thetas[self._level] if query.thetas else None
        words = query.words.toarray()[0]
        gain = settings.feedback * query.words.nnz / (query.words.nnz + HALF_FEEDBACK_LENGTH)
        scores = compute_scores(theta, words)
        for size in FEEDBACK_DOCUMENTS * bool(gain and scores.any()):
            rows = find_top_columns(scores[np.newaxis], size)[0]
            weights = (gain * scores[rows] / scores[rows].sum()).astype(np.float32)
            expanded_words = (1 - gain) * words + weights @ vectors[rows]
            expanded_words /= np.linalg.norm(expanded_words)
            expanded_theta = None if theta is None else (1 - gain) * theta + weights @ thetas[rows]
            scores = compute_scores(expanded_theta, expanded_words)
        order = find_top_columns(scores[np.newaxis], top)[0]
        order = order[scores[order] > 0]
        return Ranking(doc_ids[order], scores[order])
