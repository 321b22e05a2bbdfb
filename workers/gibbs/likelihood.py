"""Reducing one pass's count statistics over all workers, for the likelihood and the priors."""

from collections.abc import Callable

import numpy as np

from topicmill.corpus.packed.corpus import LengthHistogram
from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.gibbs.likelihood import sum_count_terms
from topicmill.models.gibbs.priors import Priors, PriorStatistics
from topicmill.ps.client import Client


class LikelihoodAccumulator:
    """Each thread adds to its own sums, which are reduced in a fixed order."""

    _wait_for_sums: Callable[[], np.ndarray]

    def __init__(
        self,
        pass_number: int,
        priors: Priors,
        lengths: LengthHistogram,
        should_fit_priors: bool,
        thread_count: int,
    ) -> None:
        self.pass_number, self.priors, self._lengths = pass_number, priors, lengths
        self.should_fit_priors = should_fit_priors
        self._doc_statistics, self._word_statistics = np.zeros(
            (2, thread_count, len(priors.alpha), 2)
        )
        self._beta, self._log_terms = np.full(len(priors.alpha), priors.beta), [0.0] * thread_count

    def add_documents(self, thread: int, n_dt: SparseRows) -> None:
        self._log_terms[thread] += sum_count_terms(
            n_dt, self.priors.alpha, self._doc_statistics[thread]
        )

    def add_words(self, thread: int, n_wt: SparseRows) -> None:
        self._log_terms[thread] += sum_count_terms(n_wt, self._beta, self._word_statistics[thread])

    def start_reduction(self, client: Client) -> None:
        # Use the topic totals of the accumulated rows, because n_t keeps changing under `async`.
        docs, words = self._doc_statistics.sum(axis=0), self._word_statistics.sum(axis=0)
        values = np.r_[docs[:, 1], words[:, 0], words[:, 1].sum(), sum(self._log_terms)]
        self._wait_for_sums = client.start_reduction(values)

    def wait_for_statistics(self, n_words: int) -> PriorStatistics:
        """Block until every worker has started this reduction, and return the summed statistics."""
        sums = self._wait_for_sums()
        doc_tables, totals = sums[:-2].reshape(2, -1)
        return PriorStatistics(
            sums[-1], doc_tables, sums[-2], totals.astype(np.int64), self._lengths, n_words
        )
