"""A NumPy reference of EM with transactions, word order, word pairs, parents and links."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tests.workers.em.reference import normalize

MIN_PROBABILITY, ORDER_ROUNDS, PAIR_STEPS, STEPS = 1e-10, 3, 3, 10


class Edge(NamedTuple):
    rows: list[int]
    weight: float = 1.0
    in_text: bool = False  # whether word-order smoothing applies to it


def count_cooccurrences(documents, size, window):
    counts = np.zeros((size, size))
    for words in documents:
        for i, center in enumerate(words):
            np.add.at(counts[center], words[max(i - window, 0) : i + window + 1], 1)
    return counts - np.diag(np.diag(counts))


def select_top_links(pairs, counts, keep):
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = pairs * np.log(pairs / np.outer(pairs.sum(axis=1), counts / counts.sum()))
    scores = np.where((scores > 0) & (pairs > 1), scores, 0)
    ranks = np.argsort(np.argsort(-scores, kind="stable"))
    return pairs * (scores > 0) * (ranks < keep)


def smooth_posteriors(products, theta, sizes, strength, window):
    """Return p(t | d, edge) for the edges of a text, whose token counts are `sizes`."""
    unsmoothed = posteriors = normalize(products * theta, 1)
    ends = np.cumsum(sizes)
    gaps = np.tril(ends[:, None] - sizes[:, None] - ends + sizes, -1)  # from a neighbor's far end
    gaps = gaps + np.triu(ends - ends[:, None], 1)
    weights = np.exp(-gaps / window) * (1 - np.eye(len(sizes)))
    for _ in range(ORDER_ROUNDS * (len(sizes) > 1)):
        posteriors = (1 - strength) * unsmoothed + strength * normalize(
            products * (weights @ posteriors), 1
        )
    return posteriors


@dataclass
class StructureReference:
    documents: list[list[Edge]]
    modalities: list[slice]
    order: tuple[float, float] | None = None  # strength and window
    pair_fraction: float = 0
    pairs: np.ndarray | None = None
    parents: np.ndarray | None = None  # words x parents
    parent_weight: float = 1
    link_sparsity: float = 0
    phi_terms: list = field(default_factory=list)  # functions of the counts before the update

    def compute_phi(self, counts):
        return np.vstack([normalize(counts[rows], 0) for rows in self.modalities])

    def fit_document(self, phi, edges):
        """Return θ and each edge's topic posterior."""
        log_products = np.array(
            [np.log(phi[edge.rows] + MIN_PROBABILITY).sum(axis=0) for edge in edges]
        )
        products = np.exp(log_products - log_products.max(axis=1, keepdims=True))
        weights = [e.weight for e in edges]
        theta = np.ones(phi.shape[1])
        for _ in range(STEPS):
            theta = normalize(weights @ normalize(products * theta, 1), 0)
        posteriors, is_text = normalize(products * theta, 1), [edge.in_text for edge in edges]
        if self.order and any(is_text):
            sizes = np.array([len(edge.rows) for edge in edges])[is_text]
            posteriors[is_text] = smooth_posteriors(products[is_text], theta, sizes, *self.order)
        return theta, posteriors

    def _count_documents(self, phi):
        n_wt = np.zeros_like(phi)
        for edges in filter(None, self.documents):
            for edge, posteriors in zip(edges, self.fit_document(phi, edges)[1], strict=True):
                np.add.at(n_wt, edge.rows, edge.weight * posteriors)
        return n_wt

    def _count_pairs(self, phi, counts):
        text, n_wt = self.modalities[0], np.zeros_like(phi)
        theta = normalize(counts[text], 1)
        for step in range(PAIR_STEPS + 1):
            p = theta @ phi[text].T
            ratios = np.divide(self.pairs, p, out=np.zeros_like(p), where=p > 0)
            if step < PAIR_STEPS:
                theta = normalize(theta * (ratios @ phi[text]), 1)
        n_wt[text] = phi[text] * (ratios.T @ theta)
        return n_wt / self.pairs.sum()

    def _count_parents(self, phi, links):
        psi = normalize(links, 1)
        p = phi @ psi.T
        ratios = np.divide(self.parents, p, out=np.zeros_like(p), where=p > 0)
        links = psi * (ratios.T @ phi)
        sparsed = normalize(links, 0) * (1 + self.link_sparsity) - self.link_sparsity / len(links)
        sparsed[sparsed < 1e-3 * (self.link_sparsity > 0)] = 0
        return phi * (ratios @ psi), normalize(sparsed, 0) * links.sum(axis=0)

    def train(self, counts, links, passes):
        token_weight = sum(
            edge.weight * len(edge.rows) for edges in self.documents for edge in edges
        )
        for _ in range(passes):
            phi = self.compute_phi(counts)
            n_wt = (
                (1 - self.pair_fraction) * self._count_documents(phi)
                if self.pair_fraction < 1
                else 0
            )
            if self.pair_fraction:
                n_wt = n_wt + self.pair_fraction * token_weight * self._count_pairs(phi, counts)
            if self.parents is not None:
                parent_counts, links = self._count_parents(phi, links)
                n_wt = (n_wt + self.parent_weight * parent_counts) / (1 + self.parent_weight)
            counts = np.maximum(n_wt + sum(term(counts) for term in self.phi_terms), 0)
        return counts, links
