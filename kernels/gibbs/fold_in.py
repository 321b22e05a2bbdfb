"""Deterministic EM inference of a new document's topic proportions under a trained LDA model.

θ_t ∝ α_t + Σ_w n_dw p(t | d, w). Only active topics, with n_wt > 0 for some word of the document,
are updated individually. The inactive topics are aggregated and stay proportional to α, so the cost
does not grow with the number of topics.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.em.e_step import Bags
from topicmill.kernels.jit import as_pointer, inline, kernel

MAX_STEPS = 50
TOLERANCE = 2e-3  # on the L1 change of θ


class SparsePhi(NamedTuple):
    """φ_wt = (n_wt + β) inverse_t, and the prior α."""

    n_topics: int
    n_wt: SparseRows  # n_words rows of float32
    inverse: np.ndarray  # float64 (n_topics,): 1 / (n_t + Wβ)
    beta: float
    alpha: np.ndarray  # float64 (n_topics,)
    alpha_sum: float
    alpha_inverse_sum: float  # Σ_t α_t inverse_t
    topic_order: np.ndarray  # uint32 (n_topics,): topics in descending order of α


class Scratch(NamedTuple):
    """Buffers for one document. All except `active_topics` are zeros between documents."""

    active_topics: np.ndarray  # uint32 (n_topics,)
    theta: np.ndarray  # float32 (n_topics,): unnormalized θ, in tokens
    scaled: np.ndarray  # float32 (n_topics,): θ_t inverse_t
    gradient: np.ndarray  # float32 (n_topics,): Σ_w n_dw n_wt / p(w | d)


class FoldInOutput(NamedTuple):
    """Each document's proportions: of all topics or, if `is_ranked`, of the top `width` topics."""

    width: int
    is_ranked: bool
    topics: np.ndarray  # int64 (n_documents, width) if `is_ranked`, otherwise unused
    proportions: np.ndarray  # float32 (n_documents, width)
    log_likelihoods: np.ndarray  # float64 (n_documents,), of the held-out words


def make_scratch(n_topics: int) -> Scratch:
    theta, scaled, gradient = np.zeros((3, n_topics), np.float32)
    return Scratch(np.zeros(n_topics, np.uint32), theta, scaled, gradient)


@inline
def _collect_topics(phi: Any, work: Any, bags: Any, d: Any) -> Any:
    """List the active topics of document `d` and set their θ to 1. Return their count and n_d."""
    n_active, length = 0, 0.0
    for i in range(bags.starts[d], bags.starts[d + 1]):
        w, length = bags.rows[i], length + bags.weights[i]
        for j in range(phi.n_wt.starts[w], phi.n_wt.starts[w + 1]):
            t = phi.n_wt.columns[j]
            if work.theta[t] == 0:
                work.theta[t], work.scaled[t] = 1, phi.inverse[t]
                work.active_topics[n_active], n_active = t, n_active + 1
    return n_active, length


@inline
def _accumulate_gradient(phi: Any, work: Any, bags: Any, d: Any, floor: Any) -> Any:
    """Add n_dw n_wt / p(w | d) to `work.gradient`, and return Σ n_dw / p(w | d)."""
    rows, ratio_sum = phi.n_wt, 0.0
    for i in range(bags.starts[d], bags.starts[d + 1]):
        w, p = bags.rows[i], float32(floor)
        for j in range(rows.starts[w], rows.starts[w + 1]):
            p += rows.values[j] * work.scaled[rows.columns[j]]
        ratio = bags.weights[i] / p
        for j in range(rows.starts[w], rows.starts[w + 1]):
            work.gradient[rows.columns[j]] += ratio * rows.values[j]
        ratio_sum += ratio
    return ratio_sum


@inline
def _fit_theta(phi: Any, work: Any, bags: Any, d: Any, n_active: Any, total: Any) -> Any:
    """Fit θ. Return θ_t / α_t of the inactive topics, and the β term of unnormalized p(w | d)."""
    rest_alpha, rest_scaled, scaled = phi.alpha_sum, phi.alpha_inverse_sum, 0.0
    for k in range(n_active):
        t = work.active_topics[k]
        rest_alpha -= phi.alpha[t]
        rest_scaled -= phi.alpha[t] * phi.inverse[t]
        scaled += work.scaled[t]
    has_inactive = n_active < phi.n_topics and rest_alpha > 0 and rest_scaled > 0
    rest_inverse, scale = (rest_scaled / rest_alpha if has_inactive else 0.0), 1.0
    for _ in range(MAX_STEPS):
        floor = phi.beta * (scaled + scale * rest_alpha * rest_inverse)
        beta_term = phi.beta * _accumulate_gradient(phi, work, bags, d, floor)
        scale, scaled, change = 1 + beta_term * scale * rest_inverse, 0.0, 0.0
        for k in range(n_active):
            t = work.active_topics[k]
            theta = phi.alpha[t] + work.scaled[t] * (work.gradient[t] + beta_term)
            change += abs(theta - work.theta[t])
            work.theta[t], work.scaled[t], work.gradient[t] = theta, theta * phi.inverse[t], 0
            scaled += work.scaled[t]
        if change < TOLERANCE * total:
            break
    return scale, phi.beta * (scaled + scale * rest_alpha * rest_inverse)


@inline
def _get_theta(phi: Any, work: Any, inactive_scale: Any, t: Any) -> Any:
    """Return the unnormalized θ of topic `t`, which may be inactive."""
    return work.theta[t] if work.theta[t] > 0 else inactive_scale * phi.alpha[t]


@inline
def _insert_ranked(out: Any, start: Any, t: Any, proportion: Any) -> None:
    """Insert topic `t` into the descending output row at `start`, dropping the smallest entry."""
    i = start + out.width
    while i > start and out.proportions[i - 1] < proportion:
        i -= 1
        if i + 1 < start + out.width:
            out.proportions[i + 1], out.topics[i + 1] = out.proportions[i], out.topics[i]
    if i < start + out.width:
        out.proportions[i], out.topics[i] = proportion, t


@kernel
def fold_in(
    model: SparsePhi, scratch: Scratch, observed: Bags, held_out: Bags, output: FoldInOutput
) -> None:
    """Fit each document's θ to its `observed` words, and score its `held_out` words.

    Mutates `scratch` and the arrays of `output`, which must be zeros on entry. The tuple classes
    state the shapes and dtypes.
    """
    phi, work, bags = as_pointer(model), as_pointer(scratch), as_pointer(observed)
    held, out = as_pointer(held_out), as_pointer(output)
    for d in range(len(observed.starts) - 1):
        n_active, length = _collect_topics(phi, work, bags, d)
        total, start = length + phi.alpha_sum, d * out.width
        scale, floor = _fit_theta(phi, work, bags, d, n_active, total)
        for i in range(held.starts[d], held.starts[d + 1]):
            p = floor
            for j in range(phi.n_wt.starts[held.rows[i]], phi.n_wt.starts[held.rows[i] + 1]):
                t = phi.n_wt.columns[j]
                p += phi.n_wt.values[j] * phi.inverse[t] * _get_theta(phi, work, scale, t)
            out.log_likelihoods[d] += held.weights[i] * math.log(p / total)
        for k in range(out.width):
            if not out.is_ranked:
                out.proportions[start + k] = _get_theta(phi, work, scale, k) / total
            elif work.theta[phi.topic_order[k]] == 0:
                t = phi.topic_order[k]
                _insert_ranked(out, start, t, float32(scale * phi.alpha[t] / total))
        for k in range(n_active):
            t = work.active_topics[k]
            if out.is_ranked:
                _insert_ranked(out, start, t, float32(work.theta[t] / total))
            work.theta[t], work.scaled[t] = 0, 0
