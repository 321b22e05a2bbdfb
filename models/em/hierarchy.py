"""Links between two levels of a topic hierarchy, as a parents x children matrix of token counts."""

from typing import TYPE_CHECKING

import numpy as np

from topicmill.models.matrices import normalize_sums

if TYPE_CHECKING:
    from topicmill.models.base import TopicModel

MIN_PARENT_COUNT = 0.01  # of a word in a parent's pseudo-document; most cells are far smaller
UNIFORM_FRACTION = 0.5  # of a parent's tokens at initialization, since EM keeps zeros at zero
MIN_LINK_FRACTION = 1e-3  # of a child's tokens


def _assign_parents(parent_sizes: np.ndarray, child_count: int) -> np.ndarray:
    """Return each child's parent, ascending: one child per parent, and the others by size."""
    extra_count = max(child_count - len(parent_sizes), 0)
    cumulative = np.cumsum(parent_sizes + 1e-9) / (parent_sizes + 1e-9).sum()
    extra_parents = cumulative.searchsorted((np.arange(extra_count) + 0.5) / max(extra_count, 1))
    return np.sort(np.append(np.arange(len(parent_sizes))[:child_count], extra_parents))


def initialize_links(parent: "TopicModel", topic_count: int, background_count: int) -> np.ndarray:
    """Return links that give each child a primary parent, towards which its random Φ converges.

    If both levels have background topics, background children get background parents.
    """
    sizes, subject_count = parent.topic_sizes, parent.n_topics - parent.n_background
    if background_count and parent.n_background:
        subject_parents = _assign_parents(sizes[:subject_count], topic_count - background_count)
        background_parents = _assign_parents(sizes[subject_count:], background_count)
        primary_parents = np.append(subject_parents, subject_count + background_parents)
    else:
        primary_parents = _assign_parents(sizes, topic_count)
    primary_fractions = normalize_sums(np.eye(len(sizes))[:, primary_parents], 1)
    fractions = (1 - UNIFORM_FRACTION) * primary_fractions + UNIFORM_FRACTION / topic_count
    return fractions * sizes[:, np.newaxis]


def sparsify_links(links: np.ndarray, strength: float) -> np.ndarray:
    """Move each p(parent | child) away from uniform, preserving the child's token count."""
    probabilities = normalize_sums(links, 0)
    weights = probabilities + strength * (probabilities - 1 / len(links))
    weights[weights < np.minimum(MIN_LINK_FRACTION * (strength > 0), weights.max(axis=0))] = 0
    return normalize_sums(weights, 0) * links.sum(axis=0)
