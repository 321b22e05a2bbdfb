"""Similarities of two θ, from 0 to 1. Each is a function of a sum over topics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

KL_FLOOR = 1e-4  # added to the document's proportions, which may be 0


class SimilarityMeasure(NamedTuple):
    term: Callable[[Any, np.ndarray], np.ndarray]  # of the query's and a document's proportion
    # Maps the sums of terms, the query's θ and the documents' Σ θ² to the similarities.
    finalize: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

    def __call__(self, query: np.ndarray, thetas: np.ndarray) -> np.ndarray:
        squares = np.einsum("dt,dt->d", thetas, thetas)
        return self.finalize(self.term(query, thetas).sum(axis=1), query, squares)


def _finalize_euclidean(sums: np.ndarray, query: np.ndarray, squares: np.ndarray) -> np.ndarray:
    return 1 - np.sqrt(np.maximum((squares + query @ query) / 2 - sums, 0))


def _finalize_kl(sums: np.ndarray, query: np.ndarray, _: np.ndarray) -> np.ndarray:
    return np.exp(sums - query @ np.log1p(query / KL_FLOOR))


SIMILARITY_MEASURES = {
    # 1 - distance²
    "hellinger": SimilarityMeasure(lambda q, d: np.sqrt(q * d), lambda sums, *_: sums),
    "cosine": SimilarityMeasure(
        np.multiply, lambda sums, q, squares: sums / np.sqrt(squares * (q @ q))
    ),
    "euclidean": SimilarityMeasure(np.multiply, _finalize_euclidean),  # 1 - distance / √2
    "manhattan": SimilarityMeasure(np.minimum, lambda sums, *_: sums),  # 1 - distance / 2
    # exp(-KL(query ‖ document))
    "kl": SimilarityMeasure(lambda q, d: q * np.log1p(d / KL_FLOOR), _finalize_kl),
}
