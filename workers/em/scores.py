"""The training metrics of the EM family, which are written to metrics.jsonl."""

import math
import threading
from copy import copy
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from topicmill.analysis.evaluation.coherence import CoherenceCounter
from topicmill.common.thread_pool import ThreadPool
from topicmill.corpus.packed.corpus import format_counts
from topicmill.corpus.tokens import Documents
from topicmill.kernels.em import e_step
from topicmill.models.em.m_step_protocol import MStepResult
from topicmill.models.topic_scores import TOP_WORD_COUNT, compute_mass_scores
from topicmill.ps.client import Client
from topicmill.workers.em.batches import BatchSchedule
from topicmill.workers.em.config import EmConfig
from topicmill.workers.em.phi_table import PhiTable
from topicmill.workers.em.tiles import TILE_TOKENS


def compute_fit_scores(
    config: EmConfig, result: MStepResult, statistics: np.ndarray
) -> dict[str, float]:
    """Return scores from the last M-step's `result` and all workers' summed E-step `statistics`."""
    topic_count, text = config.settings.n_topics, config.modalities[0]
    unexplained = statistics[e_step.STAT_UNEXPLAINED_TOKENS]
    # A token of probability 0 in all topics is scored as if its word occurred once in the corpus.
    total = statistics[e_step.STAT_LOG_LIKELIHOOD] - unexplained * math.log(config.corpus.n_tokens)
    log_likelihood = total / (statistics[e_step.STAT_SCORED_TOKENS] + unexplained or 1)
    document_count = statistics[e_step.STAT_DOCUMENTS] or 1
    topic_sizes = result.totals[0, :topic_count]
    subject_count = topic_count - config.background_count
    return {
        "log_likelihood": log_likelihood,
        "perplexity": math.exp(-log_likelihood),
        **compute_mass_scores(topic_sizes, result.nonzeros[0], text.size, subject_count),
        "sparsity_theta": 1 - statistics[e_step.STAT_THETA_NONZEROS] / document_count / topic_count,
        "emptied_documents": int(statistics[e_step.STAT_EMPTIED_DOCUMENTS]),
        "unexplained_tokens": round(unexplained / text.weight),
    }


def compute_regularizer_effects(
    config: EmConfig, result: MStepResult, theta_terms: dict[str, np.ndarray], token_weight: float
) -> dict[str, float]:
    """Return each regularizer's Σ |term|, as a fraction of the corpus's total `token_weight`."""
    names = (bound.name for bound in config.m_step.regularizers)
    norms = dict(zip(names, result.effects.sum(axis=0), strict=True))
    document_count = config.corpus.n_documents - config.corpus.n_empty_documents
    for name, term in theta_terms.items():
        scale, shift, per_token = np.abs(term)
        norms[name] += scale @ result.totals.sum(axis=0)[: len(scale)]
        norms[name] += shift.sum() * document_count + per_token.sum() * token_weight
    return {f"effect {name}": norm / token_weight for name, norm in norms.items()}


class _SharedCoherenceCounter(CoherenceCounter):
    """Threads may add documents concurrently."""

    _lock = threading.Lock()

    def add_documents(self, documents: Documents) -> None:
        private = copy(self)
        private._pairs = self._pairs._replace(values=np.zeros_like(self._pairs.values))
        private._word_dfs, private._document_count = np.zeros_like(self._word_dfs), 0
        CoherenceCounter.add_documents(private, documents)
        with self._lock:
            self._pairs.values[:] += private._pairs.values
            self._word_dfs += private._word_dfs
            self._document_count += private._document_count

    def add_bags(self, bags: e_step.Bags, word_ids: np.ndarray, bounds: tuple[int, int]) -> None:
        """Add the documents within `bounds`, whose rows are indices into `word_ids`."""
        starts, rows, *_ = Documents(bags.starts, bags.rows).take_range(range(*bounds))
        has_all_words = len(word_ids) == len(self._word_dfs)
        self.add_documents(Documents(starts, rows if has_all_words else word_ids.take(rows)))


def compute_top_word_scores(
    config: EmConfig, batches: BatchSchedule, phi: PhiTable, client: Client, pool: ThreadPool
) -> dict[str, Any]:
    """Return the coherence and kernel scores of the subject topics. Collective."""
    corpus, subject_count = config.corpus, config.settings.n_topics - config.background_count
    statistics = phi.compute_topic_statistics(0, TOP_WORD_COUNT)
    coherence = _SharedCoherenceCounter(statistics.top_words[:subject_count], config.word_count)
    if config.is_plain_text and config.settings.pairs < 1:  # HDF5 reads on one thread at a time
        for keys, documents, _ in map(batches.load_batch, range(len(batches))):
            if documents:
                tiles = list(pairwise(documents.words.postings.tile_sources.tolist()))
                pool.map(partial(coherence.add_bags, documents.bags, keys.astype(np.uint32)), tiles)
    else:
        selection = slice(client.worker_index, None, client.worker_count)
        ranges = corpus.split_into_ranges(
            corpus.n_tokens // TILE_TOKENS + client.worker_count, selection
        )
        pool.map(lambda span: coherence.add_documents(corpus.read_documents([span])), ranges)
    coherence.reduce_across_workers(client.allreduce_sum)
    scores = coherence.compute_mean_scores()
    del scores["coherence_coverage"]
    return scores | statistics.compute_kernel_scores(subject_count)


def describe_fallbacks(metrics: dict[str, float]) -> tuple[str, ...]:
    """Return a warning if strong regularizers left topics, documents or tokens without mass."""
    names = "empty_topics", "emptied_documents", "unexplained_tokens"
    counts = {name.replace("_", " "): n for name in names if (n := int(metrics.get(name, 0)))}
    return (f"The last pass had {format_counts(counts)}.",) if counts else ()
