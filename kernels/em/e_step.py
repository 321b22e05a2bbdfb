"""The E-step of the EM family: fit each document's θ with Φ fixed. `word_counts` continues it."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int64

from topicmill.kernels.em.edges import (
    EdgeWorkspace,
    compute_document_posteriors,
    multiply_rows,
)
from topicmill.kernels.em.task_queue import TaskQueue, claim_task
from topicmill.kernels.float_rows import (
    MIN_NONZERO_VALUE,
    SPARSE_COST,
    FloatRows,
    get_sparse_row,
    is_dense,
)
from topicmill.kernels.jit import (
    as_pointer,
    as_uint32_pointer,
    inline,
    kernel,
    offset_pointer,
    prevent_unrolling,
)
from topicmill.kernels.simd import (
    LANES,
    add,
    allocate_aligned_zeros,
    gather,
    load,
    multiply,
    prefetch,
    round_up_to_lanes,
    splat,
    store,
    subtract,
    sum_lanes,
    zero_below_limit,
)
from topicmill.kernels.vectors import approximate_exp_decay

MIN_PROBABILITY = float32(1e-24)  # of p(w | d), so that sums of its inverse cannot overflow
(
    STAT_LOG_LIKELIHOOD,
    STAT_SCORED_TOKENS,
    STAT_UNEXPLAINED_TOKENS,
    STAT_DOCUMENTS,
    STAT_THETA_NONZEROS,
    STAT_EMPTIED_DOCUMENTS,
) = range(6)
STAT_COUNT = 16  # with padding, so that the statistics of two tasks share no cache line


class Bags(NamedTuple):
    """Documents as bags of words: distinct row indices of Φ with weights, in CSR format."""

    starts: np.ndarray  # int64 (n_documents + 1,)
    rows: np.ndarray  # uint32 (n_entries,)
    weights: np.ndarray  # float32 (n_entries,): n_dw
    text_row_count: int  # rows below this index belong to the text modality


class ThetaUpdate(NamedTuple):
    """θ_t ∝ max(0, scale_t n_td + shift_t + per_token_t n_d), or exp ψ of that if variational."""

    steps: int
    n_topics: int
    variational: bool
    scale: np.ndarray  # float32 (width,), zero-padded
    shift: np.ndarray  # float32 (width,), zero-padded
    per_token: np.ndarray  # float32 (width,), zero-padded
    tolerance: float = 0.0  # iteration stops once the L1 change of θ is smaller


def make_theta_update(steps: int, variational: bool, terms: np.ndarray) -> ThetaUpdate:
    """Build the update from `terms`, of shape (3, n_topics): scale, shift and per_token."""
    vectors = np.zeros((3, round_up_to_lanes(terms.shape[1])), np.float32)
    vectors[:, : terms.shape[1]] = terms
    return ThetaUpdate(steps, terms.shape[1], variational, vectors[0], vectors[1], vectors[2])


class WarmStart(NamedTuple):
    """Each document's initial θ is p(t | w) of its center word, or uniform if there are none."""

    centers: np.ndarray = np.zeros(0, np.int64)  # (n_documents,): row indices of Φ
    totals: np.ndarray = np.zeros(0, np.float32)  # (width,): n_t


class Posteriors(NamedTuple):
    """What the word counts need from consecutive documents. The arrays are empty in inference."""

    first_document: int = 0
    thetas: np.ndarray = np.zeros(0, np.float32)  # (n_documents * width,), normalized
    edge_posteriors: np.ndarray = np.zeros(0, np.float32)  # (n_edge_tokens * width,)
    token_offsets: np.ndarray = np.zeros(0, np.int64)  # (n_edge_tokens,): into `edge_posteriors`


class EStepOutput(NamedTuple):
    """The arrays that `fit_thetas` mutates."""

    statistics: np.ndarray  # float64 (n_tasks, STAT_COUNT), indexed by the STAT_ constants
    samples: np.ndarray  # float32 (n_samples, n_topics): unnormalized θ of evenly spaced documents
    posteriors: Posteriors = Posteriors()


class Scratch(NamedTuple):
    """Buffers for one document. An entry is a word or an edge; `capacity` bounds their number."""

    width: int
    theta: np.ndarray  # float32 (width + LANES,); padding columns index the last LANES cells
    gradient: np.ndarray  # float32 (width + LANES,): Σ_w n_dw φ_wt / p(w | d)
    counts: np.ndarray  # float32 (width + LANES,): unnormalized θ
    entries: np.ndarray  # int64 (capacity,): indices into the bags, dense rows first
    offsets: np.ndarray  # int64 (capacity,): the start offset of each entry's row
    weights: np.ndarray  # float32 (capacity,): n_dw
    p: np.ndarray  # float32 (capacity,): p(w | d)
    ratios: np.ndarray  # float32 (capacity,): weights / p
    sums: np.ndarray  # float32 (capacity * LANES,): partial sums of p, one vector per entry
    # The document's sparse rows, concatenated so that one loop processes them all.
    values: np.ndarray  # float32 (n_cells,)
    columns: np.ndarray  # uint32 (n_cells,)
    owners: np.ndarray  # uint32 (n_cells // LANES,): the entry of each vector of `values`


def make_scratch(width: int, max_word_count: int, max_edge_count: int = 0) -> Scratch:
    """Allocate buffers for a document with these numbers of distinct words and of edges."""
    capacity, n_cells = max_word_count + max_edge_count + 8, max_word_count * (width // SPARSE_COST)
    theta, gradient, counts = (allocate_aligned_zeros(width + LANES, np.float32) for _ in range(3))
    entries, offsets = np.zeros((2, capacity), int)
    weights, p, ratios = np.zeros((3, capacity), np.float32)
    sums = allocate_aligned_zeros(capacity * LANES, np.float32)
    values = np.empty(n_cells, np.float32)
    columns, owners = np.empty(n_cells, np.uint32), np.empty(n_cells // LANES, np.uint32)
    return Scratch(
        width, theta, gradient, counts, entries, offsets, weights, p, ratios, sums,
        values, columns, owners,
    )  # fmt: skip


@inline
def _compute_digamma_gap(x: Any) -> Any:
    """Return ψ(x + 4) - ψ(x)."""
    a, b = x * (x + float32(1)), (x + float32(2)) * (x + float32(3))
    return (x + x + float32(1)) / a + (x + x + float32(5)) / b


@inline
def exp_digamma(source: Any, target: Any, size: Any, width: Any, prior: Any) -> None:
    """Write exp ψ(source + prior) to `target[:size]`, and zeros to `target[size:width]`.

    The arithmetic is vectorizable. Only ratios matter, so all results are scaled up by a common
    factor if the largest would be close to underflow.
    """
    max_bits, bits = np.uint32(0), as_uint32_pointer(source)
    for t in range(width):  # positive floats have the same order as their bit patterns
        max_bits = max(max_bits, bits[t])
    min_gap = _compute_digamma_gap(np.uint32(max_bits).view(float32) + prior)
    log_scale = max(min_gap - float32(10), float32(0))
    for t in range(width):
        target[t] = _compute_digamma_gap(source[t] + prior) - log_scale
    for t in range(width):
        z = source[t] + prior + float32(3.5)
        inverse = float32(1) / z
        series = z + inverse * (float32(1 / 24) - inverse * inverse * float32(37 / 5760))
        target[t] = series * approximate_exp_decay(target[t])
    for t in range(size, width):
        target[t] = 0


@inline
def _collect_rows(bags: Any, phi: Any, work: Any, d: Any) -> Any:
    """Load document `d` into `work`. Return its dense entry, total entry and sparse cell counts.

    The dense entries are padded to a multiple of 4 with entries of weight 0.
    """
    n, n_dense = 0, 0
    for dense_phase in True, False:
        for i in range(bags.starts[d], bags.starts[d + 1]):
            row = bags.rows[i]
            work.entries[n], work.offsets[n], work.weights[n] = i, phi.starts[row], bags.weights[i]
            for t in range(0, min(work.width, 128) * dense_phase, 16):
                prefetch(phi.cells, work.offsets[n] + t)
            n += is_dense(phi, row, work.width) == dense_phase
        if dense_phase:
            while n & 3:
                work.entries[n], work.offsets[n] = work.entries[0], work.offsets[0]
                work.weights[n] = 0
                n += 1
            n_dense = n
    n_cells = 0
    for k in range(n_dense, n):
        start, size, columns = get_sparse_row(phi, bags.rows[work.entries[k]])
        for j in range(0, size, LANES):
            prevent_unrolling()
            work.owners[(n_cells + j) >> 3] = k
            store(work.values, n_cells + j, load(phi.cells, start + j))
            for lane in range(LANES):  # repeated additions to one column would stall the CPU
                is_padding = phi.cells[start + j + lane] == 0
                column = work.width + lane if is_padding else columns[j + lane]
                work.columns[n_cells + j + lane] = column
        n_cells += size
    return n_dense, n, n_cells


@inline
def _compute_ratio(work: Any, k: Any, lanes: Any) -> Any:
    """Store the sum of `lanes` as p(w | d) of entry `k`. Return n_dw / p, or 0 if p underflows."""
    work.p[k] = p = sum_lanes(lanes)
    return work.weights[k] / p if p > MIN_PROBABILITY else float32(0)


@inline
def dot_four_rows(a: Any, b: Any, c: Any, d: Any, vector: Any, width: Any) -> Any:
    """Return each row's dot product with `vector`, as lanes that have yet to be summed."""
    pa = pb = pc = pd = splat(float32(0))
    for t in range(0, width, LANES):
        prevent_unrolling()
        lanes = load(vector, t)
        pa, pb = add(pa, multiply(load(a, t), lanes)), add(pb, multiply(load(b, t), lanes))
        pc, pd = add(pc, multiply(load(c, t), lanes)), add(pd, multiply(load(d, t), lanes))
    return pa, pb, pc, pd


@inline
def _process_dense_rows(cells: Any, work: Any, start: Any, end: Any, accumulate: Any) -> None:
    """Compute p(w | d) for dense entries `start:end`, and add to the gradient if `accumulate`.

    Four rows are processed together to amortize the loads of θ and the stores of the gradient.
    """
    for k in range(start, end, 4):
        a, b = offset_pointer(cells, work.offsets[k]), offset_pointer(cells, work.offsets[k + 1])
        c = offset_pointer(cells, work.offsets[k + 2])
        d = offset_pointer(cells, work.offsets[k + 3])
        pa, pb, pc, pd = dot_four_rows(a, b, c, d, work.theta, work.width)
        pa, pb = splat(_compute_ratio(work, k, pa)), splat(_compute_ratio(work, k + 1, pb))
        pc, pd = splat(_compute_ratio(work, k + 2, pc)), splat(_compute_ratio(work, k + 3, pd))
        for t in range(0, work.width * accumulate, LANES):
            prevent_unrolling()
            sums_a = add(load(work.gradient, t), multiply(load(a, t), pa))
            sums_ab = add(sums_a, multiply(load(b, t), pb))
            sums_abc = add(sums_ab, multiply(load(c, t), pc))
            store(work.gradient, t, add(sums_abc, multiply(load(d, t), pd)))


@inline
def _process_sparse_rows(work: Any, start: Any, end: Any, n_cells: Any, accumulate: Any) -> None:
    """Compute p(w | d) for sparse entries `start:end`, and add to the gradient if `accumulate`."""
    for j in range(0, n_cells, LANES):
        offset = int64(work.owners[j >> 3]) * LANES
        products = multiply(load(work.values, j), gather(work.theta, work.columns, j))
        store(work.sums, offset, add(load(work.sums, offset), products))
    for k in range(start, end):
        work.ratios[k] = _compute_ratio(work, k, load(work.sums, k * LANES))
        store(work.sums, k * LANES, splat(float32(0)))
    for j in range(0, n_cells * accumulate, LANES):
        ratio = work.ratios[work.owners[j >> 3]]
        for lane in range(LANES):
            work.gradient[work.columns[j + lane]] += ratio * work.values[j + lane]


@inline
def _sum_vector(vector: Any, width: Any) -> Any:
    """Return the sum of `vector[:width]`."""
    sums = splat(float32(0))
    for t in range(0, width, LANES):
        sums = add(sums, load(vector, t))
    return sum_lanes(sums)


@inline
def _update_theta(update: Any, work: Any, length: Any) -> Any:
    """Update θ. Return its L1 change and whether the regularizers set all of it to 0.

    In that case, θ is computed without the regularizers.
    """
    for t in range(0, work.width, LANES):
        n_td = multiply(load(work.gradient, t), load(work.theta, t))
        offset = add(load(update.shift, t), multiply(load(update.per_token, t), splat(length)))
        store(work.gradient, t, n_td)
        regularized = add(multiply(load(update.scale, t), n_td), offset)
        store(work.counts, t, zero_below_limit(regularized, float32(0)))
    is_empty = _sum_vector(work.counts, work.width) <= 0
    if is_empty:
        source = work.gradient if _sum_vector(work.gradient, work.width) > 0 else work.theta
        for t in range(work.width):
            work.counts[t] = source[t]
    weights = work.counts
    if update.variational:
        exp_digamma(work.counts, work.gradient, update.n_topics, work.width, float32(0))
        weights = work.gradient
    inverse = splat(float32(1) / _sum_vector(weights, work.width))
    increases = splat(float32(0))
    for t in range(0, work.width, LANES):
        theta = zero_below_limit(multiply(load(weights, t), inverse), MIN_NONZERO_VALUE)
        increase = zero_below_limit(subtract(theta, load(work.theta, t)), float32(0))
        increases = add(increases, increase)
        store(work.theta, t, theta)
        store(work.gradient, t, splat(float32(0)))
    return 2 * sum_lanes(increases), is_empty and length > 0


@inline
def _initialize_theta(phi: Any, row: Any, totals: Any, work: Any) -> None:
    """Set θ to p(t | w) for the word of `row`, or to zeros if that row is all zeros."""
    start, size, columns = get_sparse_row(phi, row)
    is_dense_row = is_dense(phi, row, work.width)
    for t in range(work.width):
        work.theta[t] = phi.cells[start + t] * totals[t] if is_dense_row else float32(0)
    for j in range(0 if is_dense_row else size):
        work.theta[columns[j]] += phi.cells[start + j] * totals[columns[j]]
    total = _sum_vector(work.theta, work.width)
    inverse = splat(float32(1) / total if total > 0 else float32(0))
    for t in range(0, work.width, LANES):
        theta = multiply(load(work.theta, t), inverse)
        store(work.theta, t, zero_below_limit(theta, MIN_NONZERO_VALUE))


@inline
def _collect_edges(edge_work: Any, phi: Any, work: Any, d: Any, n: Any) -> Any:
    """Append document `d`'s edges at entry `n`, padded to a multiple of 4, and return the end."""
    start = edge_work.edges.starts[d]
    count = edge_work.edges.starts[d + 1] - edge_work.edges.starts[d]
    multiply_rows(edge_work, phi, d)
    for k in range((count + 3) & -4):
        work.offsets[n + k] = min(k, count - 1) * work.width
        work.weights[n + k] = edge_work.edges.weights[start + k] if k < count else 0
    return n + ((count + 3) & -4)


@inline
def _score_edges(edge_work: Any, work: Any, d: Any, n: Any, stats: Any) -> None:
    """Add the log-likelihood and token counts of the text edges of document `d` to `stats`."""
    for k in range(edge_work.edges.text_edge_counts[d]):
        x, weight, p = edge_work.edges.starts[d] + k, work.weights[n + k], work.p[n + k]
        n_tokens = edge_work.edges.token_starts[x + 1] - edge_work.edges.token_starts[x]
        statistic = STAT_SCORED_TOKENS if p > MIN_PROBABILITY else STAT_UNEXPLAINED_TOKENS
        stats[statistic] += weight * n_tokens
        if p > MIN_PROBABILITY:
            stats[STAT_LOG_LIKELIHOOD] += weight * (math.log(p) + edge_work.log_scales[k])


@inline
def _store_edge_posteriors(edge_work: Any, theta: Any, d: Any, out: Any) -> None:
    """Write the posteriors of document `d`'s edges to `out`, from the row of its first token on."""
    edges, width = edge_work.edges, edge_work.width
    first_token = edges.token_starts[edges.starts[out.first_document]]
    offset = (edges.token_starts[edges.starts[d]] - first_token) * width
    compute_document_posteriors(edge_work, theta, d, offset_pointer(out.edge_posteriors, offset))
    for x in range(edges.starts[d], edges.starts[d + 1]):
        for token in range(edges.token_starts[x], edges.token_starts[x + 1]):
            out.token_offsets[token - first_token] = offset + (x - edges.starts[d]) * width


@kernel
def fit_thetas(
    documents: Bags,
    edges: EdgeWorkspace | None,
    phi_rows: FloatRows,
    theta_update: ThetaUpdate,
    warm_start: WarmStart,
    scratch: Scratch,
    output: EStepOutput,
    queue: TaskQueue,
) -> None:
    """Fit the θ of the documents of each task that this thread claims from `queue`.

    Adds to `output.statistics`, and overwrites those documents' rows in the other arrays of
    `output`, and the buffers of `scratch` and `edges`. `documents` and `edges` describe the same
    documents and index `phi_rows`, whose width is `scratch.width`. The tuple classes state the
    shapes and dtypes.
    """
    bags, phi, update = as_pointer(documents), as_pointer(phi_rows), as_pointer(theta_update)
    work, out, samples = as_pointer(scratch), as_pointer(output.posteriors), output.samples
    stride = (len(documents.starts) - 1) // len(samples) if len(samples) else 0
    is_training = len(output.posteriors.thetas) > 0
    while True:
        task = claim_task(queue)
        if task >= len(queue.bounds):
            return
        stats = as_pointer(output.statistics[task])
        for d in range(queue.bounds[task, 0], queue.bounds[task, 1]):
            n_dense, n, n_cells = _collect_rows(bags, phi, work, d)
            length, is_emptied, end = float32(0), False, n
            if edges is not None:
                end = _collect_edges(as_pointer(edges), phi, work, d, n)
            for k in range(end):
                length += work.weights[k]
            for t in range(work.width):
                work.theta[t] = float32(t < update.n_topics) / float32(update.n_topics)
            if len(warm_start.centers):
                _initialize_theta(phi, warm_start.centers[d], as_pointer(warm_start.totals), work)
            for _ in range(update.steps):
                _process_dense_rows(phi.cells, work, 0, n_dense, True)
                _process_sparse_rows(work, n_dense, n, n_cells, True)
                if edges is not None:
                    _process_dense_rows(as_pointer(edges.products), work, n, end, True)
                change, is_step_emptied = _update_theta(update, work, length)
                is_emptied |= is_step_emptied
                if change < update.tolerance:
                    break
            if is_training:
                theta = offset_pointer(out.thetas, (d - out.first_document) * work.width)
                for t in range(work.width):
                    theta[t] = work.theta[t]
                if edges is not None:
                    _process_dense_rows(as_pointer(edges.products), work, n, end, False)
                    _score_edges(as_pointer(edges), work, d, n, stats)
                    _store_edge_posteriors(as_pointer(edges), work.theta, d, out)
            if end:
                nonzero_count = 0
                for t in range(work.width):
                    nonzero_count += work.theta[t] > 0
                stats[STAT_DOCUMENTS] += 1
                stats[STAT_THETA_NONZEROS] += nonzero_count
                stats[STAT_EMPTIED_DOCUMENTS] += is_emptied
            if stride and d % stride == 0 and d // stride < len(samples):
                for t in range(update.n_topics):
                    samples[d // stride, t] = work.counts[t]


@kernel
def compute_word_probabilities(
    documents: Bags, phi_rows: FloatRows, scratch: Scratch, thetas: np.ndarray, out: np.ndarray
) -> None:
    """Compute p(w | d) for every entry of `documents`. Mutates `scratch` and `out`.

    thetas: float32 (n_documents, n_topics), normalized.
    out: float64 (n_entries,).
    """
    bags, phi, work = as_pointer(documents), as_pointer(phi_rows), as_pointer(scratch)
    for d in range(len(thetas)):
        for t in range(thetas.shape[1]):
            work.theta[t] = thetas[d, t]
        n_dense, n, n_cells = _collect_rows(bags, phi, work, d)
        _process_dense_rows(phi.cells, work, 0, n_dense, False)
        _process_sparse_rows(work, n_dense, n, n_cells, False)
        for k in range(n):
            out[work.entries[k]] = work.p[k]


@kernel
def normalize_phi(
    table: FloatRows,
    keys: np.ndarray,
    inverse: np.ndarray,
    n_topics: int,
    beta: float,
    result: FloatRows,
    new_counts: np.ndarray,
) -> None:
    """Compute φ_wt = n_wt × inverse_t or, if `beta` > 0, exp ψ(n_wt + β) × inverse_t.

    Row i of `result` is overwritten with φ for row `keys[i]` of `table`, and has the same size.
    `beta` > 0 requires dense rows.

    keys: int64 (n_keys,).
    inverse: float32 (width,).
    new_counts: float32, with the shape of `result.cells`. The same rows are overwritten with
        zeros in the layout of φ.
    """
    rows, scale, width = as_pointer(table), as_pointer(inverse), len(inverse)
    for i in range(len(keys)):
        start, size, columns = get_sparse_row(rows, keys[i])
        source = offset_pointer(rows.cells, start)
        target = offset_pointer(as_pointer(result.cells), result.starts[i])
        counts = offset_pointer(as_pointer(new_counts), result.starts[i])
        if is_dense(rows, keys[i], width):
            if beta > 0:
                exp_digamma(source, target, n_topics, width, float32(beta))
                source = target
            for t in range(0, width, LANES):
                normalized = multiply(load(source, t), load(scale, t))
                store(target, t, zero_below_limit(normalized, MIN_NONZERO_VALUE))
                store(counts, t, splat(float32(0)))
        else:
            for j in range(size):
                phi = source[j] * scale[int64(columns[j])]
                target[j], counts[j] = phi if phi > MIN_NONZERO_VALUE else float32(0), 0
                target[size + j] = counts[size + j] = source[size + j]
