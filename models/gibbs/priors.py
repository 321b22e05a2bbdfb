"""The joint likelihood of LDA's words and topic assignments, and the optimization of its priors."""

from dataclasses import dataclass

import numpy as np

from topicmill.corpus.packed.corpus import LengthHistogram
from topicmill.kernels.gibbs.likelihood import sum_total_terms

LEARNED_PRIOR_RANGE = 1e-9, 100.0
_FIXED_POINT_ITERATIONS = 5


@dataclass(frozen=True)
class Priors:
    alpha: np.ndarray  # one for each topic
    beta: float


@dataclass(frozen=True)
class PriorStatistics:
    """Statistics of the counts under fixed priors, from `sum_count_terms`.

    The `tables` fields are expected table counts of the Chinese restaurant process.
    """

    log_terms: float
    doc_tables: np.ndarray  # for each topic
    word_tables: float
    topic_totals: np.ndarray
    doc_lengths: LengthHistogram
    n_words: int

    @property
    def _topic_sizes(self) -> LengthHistogram:
        return LengthHistogram(self.topic_totals, np.ones_like(self.topic_totals))

    def compute_log_likelihood(self, priors: Priors) -> float:
        """Return ln p(words, topics) per token."""
        doc_terms, _ = sum_total_terms(*self.doc_lengths, priors.alpha.sum())
        word_terms, _ = sum_total_terms(*self._topic_sizes, priors.beta * self.n_words)
        return float((self.log_terms - doc_terms - word_terms) / self.topic_totals.sum())

    def fit_alpha(self, alpha: np.ndarray) -> np.ndarray:
        # A weak Gamma hyperprior keeps α positive, so that an empty topic can recover.
        tables = self.doc_tables + min(0.1, 0.01 * self.doc_tables.mean())
        prior_sum = _fit_prior_sum(self.doc_lengths, tables.sum(), alpha.sum())
        fitted: np.ndarray = np.clip(prior_sum * tables / tables.sum(), *LEARNED_PRIOR_RANGE)
        return fitted

    def fit_beta(self, beta: float) -> float:
        prior_sum = _fit_prior_sum(self._topic_sizes, self.word_tables, beta * self.n_words)
        return float(np.clip(prior_sum / self.n_words, *LEARNED_PRIOR_RANGE))


def _fit_prior_sum(totals: LengthHistogram, tables: float, prior_sum: float) -> float:
    """Run Minka's fixed-point iteration for `prior_sum`, with the insensitive `tables` fixed."""
    for _ in range(_FIXED_POINT_ITERATIONS):
        prior_sum *= tables / sum_total_terms(*totals, prior_sum)[1]
    return prior_sum
