"""Scoring a model on held-out documents. docs/reference/scores.md defines the scores."""

import math
from collections.abc import Mapping

import numpy as np

from topicmill.analysis.evaluation.coherence import CoherenceCounter
from topicmill.common.errors import TopicmillError
from topicmill.kernels.text.topic_statistics import MASS, NONZEROS
from topicmill.models.source import EncodedDocumentSource
from topicmill.models.topic_scores import TOP_WORD_COUNT, compute_mass_scores

Scores = dict[str, float | None]
# Unknown words share their probability equally among this many. It must not depend on the model or
# on the input, or models with different vocabularies would be scored on different events.
UNKNOWN_WORD_COUNT = 10**7


def compute_open_perplexity(perplexity: float, known_fraction: float) -> float:
    """Return the perplexity of all tokens from that of the known ones, a `known_fraction`."""
    unknown_fraction = 1 - known_fraction
    if unknown_fraction <= 0:
        return perplexity
    known_factor = math.pow(perplexity / known_fraction, known_fraction)
    return known_factor * math.pow(UNKNOWN_WORD_COUNT / unknown_fraction, unknown_fraction)


def compute_topic_scores(source: EncodedDocumentSource, threads: int | None) -> Scores:
    model, rng = source.model, np.random.default_rng(0)
    statistics = model.compute_topic_statistics(TOP_WORD_COUNT)
    subject_count = model.n_topics - model.n_background
    n_words = len(model.vocabulary)
    coherence = CoherenceCounter(statistics.top_words[:subject_count], n_words)
    log_likelihood = held_weight = zero_count = fit_count = known_weight = total_weight = 0.0
    for documents, known, total in source.map_batches(source.encode_with_coverage):
        known_weight, total_weight = known_weight + known, total_weight + total
        is_text = documents.words < n_words
        coherence.add_documents(documents.filter_tokens(is_text))
        is_held_out = (rng.random(len(documents.words)) < 0.5) & is_text
        observed = documents.filter_tokens(~is_held_out)
        held_out = documents.filter_tokens(is_held_out)
        inferred = model.infer_topics(observed, 0, threads, held_out)
        log_likelihood += inferred.log_likelihoods.sum()
        weights = held_out.weights
        held_weight += len(held_out.words) if weights is None else weights.sum(dtype=float)
        zero_count += inferred.zero_counts[observed.lengths > 0].sum()
        fit_count += np.count_nonzero(observed.lengths)
    if not source.counts["tokens"]:
        raise TopicmillError(f"{source.name}: none of its words is in the model's vocabulary")
    perplexity = math.exp(-log_likelihood / held_weight) if held_weight else None
    sums = statistics.sums
    return {
        "perplexity": perplexity,
        "open_perplexity": perplexity
        and compute_open_perplexity(perplexity, known_weight / total_weight),
        **coherence.compute_mean_scores(),
        **statistics.compute_kernel_scores(subject_count),
        **compute_mass_scores(sums[:, MASS], sums[:, NONZEROS], n_words, subject_count),
        "sparsity_theta": zero_count / fit_count / model.n_topics if fit_count else None,
        "documents": source.counts["documents"],
        "tokens": source.counts["tokens"],
    }


def format_scores(scores: Mapping[str, float | None]) -> str:
    return "\n".join(
        f"{name:<20}{'too little text' if value is None else round(value, 4)}"
        for name, value in scores.items()
    )
