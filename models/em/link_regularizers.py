"""Regularizers that move a word's topic distribution towards those of its linked words."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from pydantic import Field

from topicmill.corpus.readers.link_file import read_links
from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.em.links import accumulate_joint_e_step, add_linked_rows
from topicmill.kernels.ragged import compute_offsets
from topicmill.models.em.regularizers import Regularizer

UNLIMITED_WINDOW = 2**31  # covers any document


class LinkRegularizer(Regularizer):
    """A regularizer whose term needs rows from several servers, so workers compute it."""

    window: int = Field(5, ge=1, le=UNLIMITED_WINDOW)

    def read_explicit_links(self, get_words: Callable[[], list[str]]) -> SparseRows | None:
        """Return a row of links for every word, or None to use co-occurrences in the corpus."""
        return None

    def select_links(self, pairs: SparseRows, word_counts: np.ndarray) -> SparseRows:
        """Return the entries of the co-occurrence counts `pairs` that become links."""
        return pairs

    def compute_link_term(
        self, links: SparseRows, sources: np.ndarray, targets: np.ndarray, prior: np.ndarray
    ) -> np.ndarray:
        """Return the contribution of `links` to the term, with the shape of `sources`.

        `sources` and `targets` hold p(t | w) for the rows and columns of `links`; `prior` is p(t).
        """
        sums = np.zeros_like(sources)
        add_linked_rows(links, targets, sums)
        return sums


class Coherence(LinkRegularizer):
    keep: int = Field(30, ge=1, le=10_000)

    def select_links(self, pairs: SparseRows, word_counts: np.ndarray) -> SparseRows:
        """Return the `keep` neighbors of each center word with the highest count × PMI."""
        row_count = len(pairs.starts) - 1
        rows = np.repeat(np.arange(row_count), np.diff(pairs.starts))
        totals = np.bincount(rows, pairs.values, row_count)
        expected = totals[rows] * (word_counts / word_counts.sum())[pairs.columns]
        scores = pairs.values * np.log(pairs.values / expected)
        eligible = np.flatnonzero((scores > 0) & (pairs.values > 1))
        ranked = eligible[np.lexsort((pairs.columns[eligible], -scores[eligible], rows[eligible]))]
        ranked_starts = compute_offsets(np.bincount(rows[ranked], minlength=row_count))
        selected = ranked[np.arange(len(ranked)) - ranked_starts[rows[ranked]] < self.keep]
        starts = compute_offsets(np.minimum(np.diff(ranked_starts), self.keep))
        return SparseRows(starts, pairs.columns[selected], pairs.values[selected])


class Biterms(Coherence):
    def compute_link_term(
        self, links: SparseRows, sources: np.ndarray, targets: np.ndarray, prior: np.ndarray
    ) -> np.ndarray:
        sums = np.zeros_like(sources)
        lifts = np.divide(sources, prior, np.zeros_like(sources), where=prior > 0)
        accumulate_joint_e_step(links, lifts, targets, sums, sums[:0])
        return sums * lifts


class Graph(LinkRegularizer):
    window: int = Field(UNLIMITED_WINDOW, ge=1, le=UNLIMITED_WINDOW)
    file: str | None = None

    def read_explicit_links(self, get_words: Callable[[], list[str]]) -> SparseRows | None:
        return read_links(Path(self.file), get_words()) if self.file else None

    def compute_link_term(
        self, links: SparseRows, sources: np.ndarray, targets: np.ndarray, prior: np.ndarray
    ) -> np.ndarray:
        degrees = np.diff(np.append(0, np.cumsum(links.values, dtype=np.float64))[links.starts])
        neighbor_sums = super().compute_link_term(links, sources, targets, prior)
        return neighbor_sums - degrees[:, np.newaxis].astype(np.float32) * sources


LINK_REGULARIZERS: dict[str, type[Regularizer]] = {
    "coherence": Coherence,
    "biterms": Biterms,
    "graph": Graph,
}
