"""The second half of the E-step: accumulate n_wt from the fitted documents, word by word.

A task owns a range of rows, so the threads share one matrix of counts without locks. Each row is
summed in document order, whatever the number of threads.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int64

from topicmill.kernels.em.e_step import (
    MIN_PROBABILITY,
    STAT_LOG_LIKELIHOOD,
    STAT_SCORED_TOKENS,
    STAT_UNEXPLAINED_TOKENS,
    Bags,
    Posteriors,
    dot_four_rows,
)
from topicmill.kernels.em.task_queue import TaskQueue, claim_task
from topicmill.kernels.float_rows import FloatRows, get_sparse_row, is_dense
from topicmill.kernels.jit import as_pointer, inline, kernel, offset_pointer, prevent_unrolling
from topicmill.kernels.simd import (
    LANES,
    add,
    gather,
    is_positive,
    load,
    multiply,
    splat,
    store,
    sum_lanes,
)
from topicmill.kernels.vectors import prefetch_row

_PREFETCH_ENTRIES, _PREFETCH_CELLS = 8, 128


class Postings(NamedTuple):
    """An inverted index for each tile of consecutive sources, which are documents or edge tokens.

    A tile's entries are sorted by row, and then by source.
    """

    tile_starts: np.ndarray  # int64 (n_tiles + 1,), entry offsets
    tile_sources: np.ndarray  # int64 (n_tiles + 1,), source offsets
    rows: np.ndarray  # uint32 (n_entries,): row indices of Φ
    sources: np.ndarray  # uint32 (n_entries,): relative to the tile's first source
    weights: np.ndarray  # float32 (n_entries,)

    def select_tiles(self, tiles: range) -> "Postings":
        bounds = slice(tiles.start, tiles.stop + 1)
        return Postings(self.tile_starts[bounds], self.tile_sources[bounds], *self[2:])


class CountOutput(NamedTuple):
    """The destination of the counts."""

    cells: np.ndarray  # float32, in the layout of Φ; incremented by scale · n_wt
    width: int
    scale: float


@kernel
def invert_tile(documents: Bags, tile: int, zeros: np.ndarray, result: Postings) -> None:
    """Write the entries of `documents` to tile `tile` of `result`, with a counting sort.

    zeros: int64 (n_rows + 1,), all zeros on entry. Mutated.
    """
    bags, offsets, out = as_pointer(documents), as_pointer(zeros), as_pointer(result)
    document_count = len(documents.starts) - 1
    for i in range(bags.starts[0], bags.starts[document_count]):
        offsets[int64(bags.rows[i]) + 1] += 1
    offsets[0] = out.tile_starts[tile]
    for row in range(len(zeros) - 1):
        offsets[row + 1] += offsets[row]
    for d in range(document_count):
        for i in range(bags.starts[d], bags.starts[d + 1]):
            row = bags.rows[i]
            j = offsets[row]
            out.rows[j], out.sources[j], out.weights[j] = row, d, bags.weights[i]
            offsets[row] = j + 1


@inline
def _find_entry(postings: Any, tile: Any, row: Any) -> Any:
    """Return the first entry of `tile` whose row is at least `row`, or the tile's end."""
    low, high = postings.tile_starts[tile], postings.tile_starts[tile + 1]
    while low < high:
        middle = (low + high) >> 1
        if postings.rows[middle] < row:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def _prefetch_next_row(postings: Any, phi: Any, out: Any, i: Any, end: Any) -> None:
    """Prefetch φ and the counts for a later entry than `i`, if that entry begins a new row."""
    j = i + _PREFETCH_ENTRIES
    if j < end and postings.rows[j] != postings.rows[j - 1]:
        start, size = phi.starts[postings.rows[j]], min(out.width, _PREFETCH_CELLS)
        prefetch_row(offset_pointer(phi.cells, start), size)
        prefetch_row(offset_pointer(out.cells, start), size)


@inline
def _score_entry(lanes: Any, weight: Any, scale: Any, is_text: Any, stats: Any) -> Any:
    """Add an entry whose p(w | d) is the sum of `lanes` to `stats`. Broadcast scale · n_dw / p."""
    p = sum_lanes(lanes)
    if weight == 0 or p <= MIN_PROBABILITY:
        stats[STAT_UNEXPLAINED_TOKENS] += weight * is_text
        return splat(float32(0))
    if is_text:
        stats[STAT_LOG_LIKELIHOOD] += weight * math.log(p)
        stats[STAT_SCORED_TOKENS] += weight
    return splat(weight * float32(scale) / p)


@inline
def _get_entry(postings: Any, thetas: Any, width: Any, i: Any, last: Any) -> Any:
    """Return the θ and the weight of entry `i`. An entry after `last` is padding of weight 0."""
    theta = offset_pointer(thetas, int64(postings.sources[min(i, last)]) * width)
    return theta, postings.weights[i] if i <= last else float32(0)


@inline
def _count_dense_entries(
    postings: Any, phi: Any, thetas: Any, out: Any, i: Any, last: Any, is_text: Any, stats: Any
) -> None:
    """Count entries `i` to `last` inclusive, which are at most four and have the same dense row."""
    start, width = phi.starts[postings.rows[i]], out.width
    row, target = offset_pointer(phi.cells, start), offset_pointer(out.cells, start)
    a, weight_a = _get_entry(postings, thetas, width, i, last)
    b, weight_b = _get_entry(postings, thetas, width, i + 1, last)
    c, weight_c = _get_entry(postings, thetas, width, i + 2, last)
    d, weight_d = _get_entry(postings, thetas, width, i + 3, last)
    pa, pb, pc, pd = dot_four_rows(a, b, c, d, row, width)
    pa = _score_entry(pa, weight_a, out.scale, is_text, stats)
    pb = _score_entry(pb, weight_b, out.scale, is_text, stats)
    pc = _score_entry(pc, weight_c, out.scale, is_text, stats)
    pd = _score_entry(pd, weight_d, out.scale, is_text, stats)
    for t in range(0, width, LANES):
        prevent_unrolling()
        sums_ab = add(multiply(load(a, t), pa), multiply(load(b, t), pb))
        sums = add(add(sums_ab, multiply(load(c, t), pc)), multiply(load(d, t), pd))
        store(target, t, add(load(target, t), multiply(load(row, t), sums)))


@inline
def _count_sparse_entry(
    postings: Any, phi: Any, thetas: Any, out: Any, i: Any, is_text: Any, stats: Any
) -> None:
    """Count entry `i`, whose row is sparse."""
    start, size, columns = get_sparse_row(phi, postings.rows[i])
    theta, weight = _get_entry(postings, thetas, out.width, i, i)
    sums = splat(float32(0))
    for j in range(0, size, LANES):
        prevent_unrolling()
        sums = add(sums, multiply(load(phi.cells, start + j), gather(theta, columns, j)))
    ratio = _score_entry(sums, weight, out.scale, is_text, stats)
    for j in range(0, size, LANES):
        prevent_unrolling()
        products = multiply(load(phi.cells, start + j), gather(theta, columns, j))
        store(out.cells, start + j, add(load(out.cells, start + j), multiply(products, ratio)))


@kernel
def count_words(
    tiles: Postings,
    phi_rows: FloatRows,
    fitted: Posteriors,
    output: CountOutput,
    queue: TaskQueue,
    text_row_count: int,
    statistics: np.ndarray,
) -> None:
    """Add scale · n_dw φ_wt θ_td / p(w | d) to `output.cells`, for the rows of each task.

    The sources of `tiles` are documents, the first of which has the first θ of `fitted`.

    statistics: float64 (n_tasks, STAT_COUNT). Incremented for the rows below `text_row_count`.
    """
    postings, phi, out = as_pointer(tiles), as_pointer(phi_rows), as_pointer(output)
    while True:
        task = claim_task(queue)
        if task >= len(queue.bounds):
            return
        stats = as_pointer(statistics[task])
        for tile in range(len(tiles.tile_starts) - 1):
            first_document = postings.tile_sources[tile] - postings.tile_sources[0]
            thetas = offset_pointer(as_pointer(fitted.thetas), first_document * out.width)
            i = _find_entry(postings, tile, queue.bounds[task, 0])
            end = _find_entry(postings, tile, queue.bounds[task, 1])
            while i < end:
                row, last = postings.rows[i], i
                is_text = row < text_row_count
                _prefetch_next_row(postings, phi, out, i, end)
                if is_dense(phi, row, out.width):
                    while last + 1 < min(i + 4, end) and postings.rows[last + 1] == row:
                        last += 1
                        _prefetch_next_row(postings, phi, out, last, end)
                    _count_dense_entries(postings, phi, thetas, out, i, last, is_text, stats)
                else:
                    _count_sparse_entry(postings, phi, thetas, out, i, is_text, stats)
                i = last + 1


@inline
def _add_posterior(phi: Any, row: Any, posterior: Any, weight: Any, out: Any) -> None:
    """Add weight · posterior to the counts of `row`, except where φ is 0."""
    start, size, columns = get_sparse_row(phi, row)
    mask, target = offset_pointer(phi.cells, start), offset_pointer(out.cells, start)
    if is_dense(phi, row, out.width):
        for t in range(0, out.width, LANES):
            prevent_unrolling()
            weights = multiply(is_positive(load(mask, t)), splat(weight))
            store(target, t, add(load(target, t), multiply(load(posterior, t), weights)))
    else:
        for j in range(size):
            target[j] += weight * posterior[columns[j]] * float32(mask[j] > 0)


@kernel
def count_edge_tokens(
    tiles: Postings, phi_rows: FloatRows, fitted: Posteriors, output: CountOutput, queue: TaskQueue
) -> None:
    """Add each token's weighted posterior to `output.cells`, for the rows of each task.

    The sources of `tiles` are the tokens of edges, starting with the first token of `fitted`.
    """
    postings, phi, out = as_pointer(tiles), as_pointer(phi_rows), as_pointer(output)
    posteriors = as_pointer(fitted.edge_posteriors)
    while True:
        task = claim_task(queue)
        if task >= len(queue.bounds):
            return
        for tile in range(len(tiles.tile_starts) - 1):
            first_token = postings.tile_sources[tile] - postings.tile_sources[0]
            offsets = offset_pointer(as_pointer(fitted.token_offsets), first_token)
            end = _find_entry(postings, tile, queue.bounds[task, 1])
            for i in range(_find_entry(postings, tile, queue.bounds[task, 0]), end):
                _prefetch_next_row(postings, phi, out, i, end)
                next_offset = offsets[postings.sources[min(i + _PREFETCH_ENTRIES, end - 1)]]
                prefetch_size = min(out.width, _PREFETCH_CELLS)
                prefetch_row(offset_pointer(posteriors, next_offset), prefetch_size)
                posterior = offset_pointer(posteriors, offsets[postings.sources[i]])
                weight = postings.weights[i] * float32(out.scale)
                _add_posterior(phi, postings.rows[i], posterior, weight, out)
