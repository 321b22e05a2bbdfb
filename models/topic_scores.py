"""Scores of Φ alone, from statistics that can be accumulated shard by shard.

See docs/reference/scores.md.
"""

from typing import NamedTuple

import numpy as np

from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.text import topic_statistics as columns

TOP_WORD_COUNT = 10


class TopicStatistics(NamedTuple):
    sums: np.ndarray  # topics x columns
    top_entries: np.ndarray  # topics x ranks x (count, word)

    @classmethod
    def create_empty(cls, n_topics: int, ranks: int) -> "TopicStatistics":
        return cls(np.zeros((n_topics, columns.SUM_COLUMN_COUNT)), np.zeros((n_topics, ranks, 2)))

    def add_rows(self, counts: SparseRows, first_word: int) -> None:
        columns.accumulate_topic_statistics(counts, first_word, *self)

    @property
    def top_words(self) -> np.ndarray:
        return np.where(self.top_entries[..., 0] > 0, self.top_entries[..., 1], -1).astype(np.int64)

    def compute_kernel_scores(self, subject_count: int) -> dict[str, float]:
        """Return means over the first `subject_count` topics, excluding empty ones."""
        sums, top = self.sums[:subject_count], self.top_words[:subject_count]
        sums, top = sums[sums[:, columns.MASS] > 0], top[top >= 0]
        size, divisor = sums[:, columns.KERNEL_WORDS], max(len(sums), 1)
        contrasts = sums[:, columns.KERNEL_PROBABILITY_SUM] / np.maximum(size, 1)
        return {
            "diversity": len(np.unique(top)) / max(len(top), 1),
            "kernel_size": size.sum() / divisor,
            "kernel_purity": (sums[:, columns.KERNEL_MASS] / sums[:, columns.MASS]).sum() / divisor,
            "kernel_contrast": contrasts.sum() / divisor,
        }


def merge_top_entries(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    entries = np.concatenate([a, b], axis=1)
    order = np.lexsort((entries[..., 1], -entries[..., 0]))[:, : a.shape[1], np.newaxis]
    return np.take_along_axis(entries, order, axis=1)


def compute_mass_scores(
    mass: np.ndarray, nonzeros: np.ndarray, n_words: int, subject_count: int
) -> dict[str, float]:
    proportions = mass[mass > 0] / mass.sum()
    return {
        "sparsity_phi": 1 - nonzeros[:subject_count].mean() / n_words,
        "empty_topics": len(mass) - len(proportions),
        "effective_topics": np.exp(-proportions @ np.log(proportions)),
        "background_mass": mass[subject_count:].sum() / mass.sum(),
    }
