"""The E-step for tokens that a bag of words cannot represent: transactions and ordered words.

An edge is a transaction or one ordered word. Its row is the product of its tokens' rows of Φ.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int64

from topicmill.kernels.float_rows import MIN_NONZERO_VALUE, FloatRows, get_sparse_row, is_dense
from topicmill.kernels.jit import as_pointer, inline, kernel, offset_pointer, prevent_unrolling
from topicmill.kernels.simd import (
    LANES,
    add,
    allocate_aligned_zeros,
    load,
    multiply,
    prefetch,
    splat,
    store,
    subtract,
    sum_lanes,
    zero_below_limit,
)
from topicmill.kernels.vectors import dot

PHI_FLOOR = float32(1e-10)  # added to φ, so that one φ_wt = 0 cannot exclude a topic permanently
SMOOTHING_ITERATIONS = 3


class Edges(NamedTuple):
    """Each document's edges. Those that begin with a text word come first, in text order."""

    starts: np.ndarray  # int64 (n_documents + 1,), edge offsets
    text_edge_counts: np.ndarray  # int64 (n_documents,): edges that begin with a text word
    token_starts: np.ndarray  # int64 (n_edges + 1,), offsets into `rows`
    rows: np.ndarray  # uint32 (n_tokens,): row indices of Φ
    weights: np.ndarray  # float32 (n_edges,): the mean of each edge's token weights

    def split_into_tokens(self) -> "Edges":
        """Return the same documents with one edge per token."""
        starts = self.token_starts[self.starts]
        weights = np.repeat(self.weights, np.diff(self.token_starts))
        text_counts = self.token_starts[self.starts[:-1] + self.text_edge_counts] - starts[:-1]
        return Edges(starts, text_counts, np.arange(len(self.rows) + 1), self.rows, weights)


class WordOrder(NamedTuple):
    """Parameters for smoothing each edge's topic posterior with those of its neighbours."""

    strength: float = 0.0  # τ; 0 disables smoothing
    decay: float = 0.0  # factor on a neighbour's weight per token of distance

    @classmethod
    def from_window(cls, strength: float, window: float) -> "WordOrder":
        return cls(float(strength), math.exp(-1 / window))


class EdgeWorkspace(NamedTuple):
    """Edges, and buffers for one document. `capacity` exceeds every document's edge count."""

    edges: Edges
    order: WordOrder
    width: int
    products: np.ndarray  # float32 (capacity * width,): each edge's row
    log_scales: np.ndarray  # float64 (capacity,): ln of the factor that each product was divided by
    product64: np.ndarray  # float64 (width,): the product being computed
    product_bits: np.ndarray  # int64 (width,): a view of `product64`
    context: np.ndarray  # float32 (width,): the decayed sum of the neighbours' posteriors


def get_max_row_size(starts: np.ndarray) -> int:
    """Return the largest size among the ragged rows with the offsets `starts`."""
    return int(np.diff(starts).max(initial=0))


def make_edge_workspace(
    edges: Edges, order: WordOrder, width: int, max_edge_count: int | None = None
) -> EdgeWorkspace:
    """Allocate buffers for `max_edge_count` edges, by default those of the longest document."""
    capacity = (get_max_row_size(edges.starts) if max_edge_count is None else max_edge_count) + 1
    products, context = (allocate_aligned_zeros(n * width, np.float32) for n in (capacity, 1))
    product64 = allocate_aligned_zeros(width, np.float64)
    buffers = products, np.zeros(capacity), product64, product64.view(int), context
    return EdgeWorkspace(edges, order, width, *buffers)


@inline
def _load_floored_row(phi: Any, row: Any, width: Any, out: Any) -> None:
    """Write row `row` of Φ plus PHI_FLOOR to the dense vector `out`."""
    start, size, columns = get_sparse_row(phi, row)
    if is_dense(phi, row, width):
        for t in range(0, width, LANES):
            store(out, t, add(load(phi.cells, start + t), splat(PHI_FLOOR)))
    else:
        for t in range(0, width, LANES):
            store(out, t, splat(PHI_FLOOR))
        for j in range(size):
            out[columns[j]] += phi.cells[start + j]


@inline
def _rescale_product(work: Any) -> Any:
    """Divide `work.product64` by its maximum, and return the logarithm of that maximum."""
    max_bits = int64(0)
    for t in range(work.width):  # positive floats have the same order as their bit patterns
        max_bits = max(max_bits, work.product_bits[t])
    factor = int64(max_bits).view(np.float64)
    inverse = 1 / factor
    for t in range(work.width):
        scaled = work.product64[t] * inverse
        work.product64[t] = scaled if scaled > 1e-200 else 0.0
    return math.log(factor)


@inline
def multiply_rows(work: Any, phi: Any, d: Any) -> None:
    """Fill `products` and `log_scales` for document `d`, in float64 to avoid underflow."""
    edges, width, end = work.edges, work.width, work.edges.token_starts[work.edges.starts[d + 1]]
    for k in range(edges.starts[d + 1] - edges.starts[d]):
        first = edges.token_starts[edges.starts[d] + k]
        last = edges.token_starts[edges.starts[d] + k + 1]
        out, work.log_scales[k] = offset_pointer(work.products, k * width), 0.0
        for t in range(width * (last - first > 1)):
            work.product64[t] = 1
        for j in range(first, last):
            for t in range(0, min(width, 128), 16):
                prefetch(phi.cells, phi.starts[edges.rows[min(j + 4, end - 1)]] + t)
            _load_floored_row(phi, edges.rows[j], width, out)
            for t in range(width * (last - first > 1)):
                work.product64[t] *= out[t]
            if j > first and (j + 1 == last or (j - first) & 7 == 7):
                work.log_scales[k] += _rescale_product(work)
        for t in range(width * (last - first > 1)):
            out[t] = work.product64[t] if work.product64[t] > MIN_NONZERO_VALUE else 0.0


@inline
def _divide_or_zero(numerator: Any, denominator: Any) -> Any:
    """Broadcast `numerator / denominator`, or 0 if the denominator is at most 1e-30."""
    return splat(float32(numerator) / denominator if denominator > float32(1e-30) else float32(0))


@inline
def _get_decay(work: Any, x: Any) -> Any:
    """Broadcast the decay factor across the tokens of edge `x`."""
    size = work.edges.token_starts[x + 1] - work.edges.token_starts[x]
    return splat(float32(work.order.decay if size == 1 else work.order.decay**size))


@inline
def _smooth_posteriors(work: Any, theta: Any, first: Any, count: Any, posteriors: Any) -> None:
    """Set p̃ = (1 - τ) norm(φ θ) + τ norm(φ q), where q is the decayed sum of the neighbours' p̃."""
    width, context, strength = work.width, work.context, work.order.strength
    for t in range(width):
        context[t] = 0
    for k in range(count - 1, -1, -1):  # replace each row with its decayed suffix sum
        row, decay = offset_pointer(posteriors, k * width), _get_decay(work, first + k)
        for t in range(0, width, LANES):
            prevent_unrolling()
            sums = add(load(row, t), load(context, t))
            store(row, t, sums)
            store(context, t, zero_below_limit(multiply(sums, decay), MIN_NONZERO_VALUE))
    for t in range(width):
        context[t] = 0
    for k in range(count):
        row = offset_pointer(posteriors, k * width)
        product = offset_pointer(work.products, k * width)
        next_row, decay = offset_pointer(row, width * (k + 1 < count)), _get_decay(work, first + k)
        next_decay = _get_decay(work, first + k + 1) if k + 1 < count else splat(float32(0))
        context_sums = theta_sums = splat(float32(0))
        for t in range(0, width, LANES):
            prevent_unrolling()
            right, left = multiply(load(next_row, t), next_decay), load(context, t)
            posterior = subtract(load(row, t), right)
            decayed = multiply(add(left, posterior), decay)
            store(context, t, zero_below_limit(decayed, MIN_NONZERO_VALUE))
            q = add(left, zero_below_limit(right, MIN_NONZERO_VALUE))
            weights = multiply(load(product, t), q)
            store(row, t, weights)
            context_sums = add(context_sums, weights)
            theta_sums = add(theta_sums, multiply(load(product, t), load(theta, t)))
        context_scale = _divide_or_zero(strength, sum_lanes(context_sums))
        theta_scale = _divide_or_zero(1 - strength, sum_lanes(theta_sums))
        if sum_lanes(context_sums) <= float32(1e-30):
            theta_scale = _divide_or_zero(1, sum_lanes(theta_sums))
        for t in range(0, width, LANES):
            prevent_unrolling()
            theta_term = multiply(multiply(load(product, t), load(theta, t)), theta_scale)
            smoothed = add(theta_term, multiply(load(row, t), context_scale))
            store(row, t, zero_below_limit(smoothed, MIN_NONZERO_VALUE))


@inline
def compute_document_posteriors(work: Any, theta: Any, d: Any, posteriors: Any) -> None:
    """Write p(t | d, edge) to a row of `posteriors` for each edge, from `work.products`."""
    edges, width = work.edges, work.width
    for k in range(edges.starts[d + 1] - edges.starts[d]):
        row = offset_pointer(posteriors, k * width)
        product = offset_pointer(work.products, k * width)
        inverse = _divide_or_zero(1, dot(product, theta, width))
        for t in range(0, width, LANES):
            prevent_unrolling()
            posterior = multiply(multiply(load(product, t), load(theta, t)), inverse)
            store(row, t, zero_below_limit(posterior, MIN_NONZERO_VALUE))
    for _ in range(SMOOTHING_ITERATIONS * (work.order.strength > 0)):
        _smooth_posteriors(work, theta, edges.starts[d], edges.text_edge_counts[d], posteriors)


@kernel
def compute_edge_posteriors(
    workspace: EdgeWorkspace, phi_rows: FloatRows, thetas: np.ndarray, out: np.ndarray
) -> None:
    """Compute p(t | d, edge) for every edge. Mutates `out` and the buffers of `workspace`.

    thetas: float32 (n_documents, width), zero-padded.
    out: float32 (n_edges, width).
    """
    work, phi = as_pointer(workspace), as_pointer(phi_rows)
    for d in range(len(thetas)):
        multiply_rows(work, phi, d)
        theta = offset_pointer(as_pointer(thetas), d * work.width)
        target = offset_pointer(as_pointer(out), work.edges.starts[d] * work.width)
        compute_document_posteriors(work, theta, d, target)
