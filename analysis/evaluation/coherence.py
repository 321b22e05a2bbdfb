"""Topic coherence, from the document co-occurrence of each topic's top words."""

from collections.abc import Callable

import numpy as np

from topicmill.corpus.tokens import Documents
from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.ragged import compute_offsets
from topicmill.kernels.text.cooccurrence import count_document_cooccurrences


class CoherenceCounter:
    def __init__(self, top_words: np.ndarray, n_words: int) -> None:
        """`top_words` has the shape (topics, ranks), and is padded with -1."""
        higher, lower = np.triu_indices(top_words.shape[1], 1)
        self._topics, pair_indices = np.nonzero(top_words[:, lower] >= 0)
        self._higher = top_words[self._topics, higher[pair_indices]]
        self._lower = top_words[self._topics, lower[pair_indices]]
        self._n_topics, self._top_words = len(top_words), top_words[top_words >= 0]
        # A pair is counted once, under its rarer word, however many topics share it.
        rarer = np.maximum(self._higher, self._lower)
        commoner = np.minimum(self._higher, self._lower)
        codes, self._pair_indices = np.unique(rarer * n_words + commoner, return_inverse=True)
        starts = compute_offsets(np.bincount(codes // n_words, minlength=n_words))
        self._pairs = SparseRows(starts, (codes % n_words).astype(np.uint32), np.zeros_like(codes))
        self._word_dfs, self._document_count = np.zeros(n_words, np.int64), 0

    def add_documents(self, documents: Documents) -> None:
        scratch = np.zeros_like(self._word_dfs)
        count_document_cooccurrences(*documents[:2], self._pairs, self._word_dfs, scratch)
        self._document_count += int(np.count_nonzero(documents.lengths))

    def reduce_across_workers(self, allreduce_sum: Callable[[np.ndarray], np.ndarray]) -> None:
        """Replace the local counts with their sum over all workers."""
        pairs = len(self._pairs.values)
        sums = allreduce_sum(
            np.r_[self._pairs.values, self._word_dfs[self._top_words], self._document_count]
        )
        self._pairs.values[:], self._word_dfs[self._top_words] = sums[:pairs], sums[pairs:-1]
        self._document_count = int(sums[-1])

    def compute_topic_scores(self) -> dict[str, np.ndarray]:
        """Return each topic's mean over the pairs whose words both occur, or NaN."""
        higher, lower = self._word_dfs[self._higher], self._word_dfs[self._lower]
        is_seen = (higher > 0) & (lower > 0)
        higher = higher[is_seen]
        lower = lower[is_seen]
        joint = self._pairs.values[self._pair_indices][is_seen]
        pairs = np.bincount(topics := self._topics[is_seen], minlength=self._n_topics)
        with np.errstate(divide="ignore", invalid="ignore"):
            pmi = np.log(joint / higher * self._document_count / lower)
            npmi = pmi / np.log(self._document_count / joint)
        by_pair = {
            "coherence_npmi": np.select([joint == 0, joint == self._document_count], [-1, 1], npmi),
            "coherence_ppmi": np.maximum(pmi, 0),
            "coherence_umass": np.log((joint + 1) / higher),
        }
        divisors = np.where(pairs, pairs, np.nan)
        return {name: np.bincount(topics, by_pair[name], len(pairs)) / divisors for name in by_pair}

    def compute_mean_scores(self) -> dict[str, float | None]:
        """Return the means over topics."""
        means = {
            name: None if np.isnan(scores).all() else float(np.nanmean(scores))
            for name, scores in self.compute_topic_scores().items()
        }
        coverage = np.count_nonzero(self._word_dfs[self._top_words]) / max(len(self._top_words), 1)
        return means | {"coherence_coverage": coverage}
