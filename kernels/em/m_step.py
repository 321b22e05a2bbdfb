"""The M-step, and random initialization."""

from typing import Any

import numpy as np
from numpy import float32

from topicmill.kernels.draws import draw_bits, draw_uniform32
from topicmill.kernels.float_rows import FloatRows, compute_row_size, get_sparse_row, pack_row
from topicmill.kernels.jit import as_pointer, as_uint32_pointer, inline, kernel, offset_pointer
from topicmill.kernels.simd import (
    LANES,
    add,
    count_at_most,
    is_positive,
    load,
    multiply,
    splat,
    store,
    sum_lanes,
    zero_below_limit,
)

# Smaller fractions of a word's total are below float32 precision. Zeroing them makes rows sparse.
MIN_RELATIVE_COUNT = float32(1e-10)
_FLUSH_INTERVAL = 64


@inline
def _keep_largest(row: Any, counts: Any, width: Any, out: Any) -> None:
    """Set `out` to (row + counts) / 2 in the column where that is largest, and to 0 elsewhere."""
    argmax = 0
    for t in range(width):
        argmax = t if row[t] + counts[t] > row[argmax] + counts[argmax] else argmax
    for t in range(width):
        out[t] = (row[t] + counts[t]) / 2 if t == argmax else 0


@kernel
def blend_rows(
    table: FloatRows,
    new_counts: np.ndarray,
    rho: float,
    fallback: np.ndarray,
    stays_dense: bool,
    scratch: np.ndarray,
    column_sums: np.ndarray,
) -> None:
    """Set rows = max(0, (1 - ρ) rows + ρ new_counts), and accumulate column statistics.

    table: its `starts` and `cells` are mutated. Unless `stays_dense`, the rows are repacked in the
        faster format, and then end at `starts[-1]`.
    new_counts: float32, in the layout of `table`, or `table.cells` itself. Set to zeros.
    fallback: float32 in the layout of `table`, whose rows must then be dense, or empty. If it is
        not empty, a row that would become all zeros keeps the column in which rows + fallback is
        largest.
    scratch: float32 (4, width), all zeros on entry. Mutated.
    column_sums: float64 (>= 2 * width,). Incremented by each column's sum in [:width], and by its
        number of non-zeros in [width : 2 * width].
    """
    rows, width, row_count = as_pointer(table), scratch.shape[1], len(table.starts) - 1
    decay, rate = splat(float32(1 - rho)), splat(float32(rho))
    # Partial sums in float32 are faster to add to than `column_sums`.
    totals, nonzeros = as_pointer(scratch[0]), as_pointer(scratch[1])
    blended, old_columns = as_pointer(scratch[2]), as_uint32_pointer(as_pointer(scratch[3]))
    end = rows.starts[0]
    for i in range(row_count):
        start, end = end, rows.starts[i + 1]  # `rows.starts[i]` is already the new offset
        is_dense_row = end - start == width
        size = width if is_dense_row else (end - start) >> 1
        row, new = offset_pointer(rows.cells, start), offset_pointer(as_pointer(new_counts), start)
        sums, count = splat(float32(0)), 0
        for t in range(0, size, LANES):
            cells = add(multiply(load(row, t), decay), multiply(load(new, t), rate))
            store(blended, t, cells)
            sums = add(sums, zero_below_limit(cells, float32(0)))
        threshold = max(MIN_RELATIVE_COUNT * sum_lanes(sums), float32(1e-20))
        if len(fallback) and sum_lanes(sums) == 0:
            _keep_largest(row, offset_pointer(as_pointer(fallback), start), width, blended)
            threshold = float32(0)
        for t in range(0, size, LANES):
            cells = zero_below_limit(load(blended, t), threshold)
            store(blended, t, cells)
            store(new, t, splat(float32(0)))
            count += LANES - count_at_most(cells, float32(0))
            if is_dense_row:
                store(totals, t, add(load(totals, t), cells))
                store(nonzeros, t, add(load(nonzeros, t), is_positive(cells)))
        for j in range(0 if is_dense_row else size):
            old_columns[j] = column = as_uint32_pointer(row)[size + j]
            totals[column] += blended[j]
            nonzeros[column] += blended[j] > 0
        new_size = width if stays_dense else compute_row_size(count, width)
        rows.starts[i + 1] = rows.starts[i] + new_size
        pack_row(blended, size, rows, i, width)
        if not is_dense_row:  # `pack_row` has stored indices into the old row
            _, entry_count, columns = get_sparse_row(rows, i)
            for j in range(entry_count):
                columns[j] = old_columns[columns[j]]
        if i % _FLUSH_INTERVAL == 0 or i + 1 == row_count:
            for t in range(width):
                column_sums[t] += totals[t]
                column_sums[width + t] += nonzeros[t]
                totals[t] = nonzeros[t] = 0


@kernel
def fill_random_rows(seed: np.uint64, first_word: int, sparsity: float, result: np.ndarray) -> None:
    """Fill `result` with uniform numbers that depend only on `seed`, the word and the topic.

    An expected fraction `sparsity` of them is 0, but every row has at least one non-zero.

    result: float32 (n_rows, n_topics). Overwritten; row i belongs to word `first_word + i`.
    """
    n_topics = result.shape[1]
    for i in range(len(result)):
        bits = draw_bits(seed, first_word + i)
        row = offset_pointer(as_pointer(result), i * n_topics)
        for t in range(n_topics):
            u = draw_uniform32(draw_bits(bits, t))
            row[t] = max(u - float32(sparsity), 0) / float32(1 - sparsity)
        nonzero_topic = bits % np.uint64(n_topics)
        row[nonzero_topic] = row[nonzero_topic] if row[nonzero_topic] > 0 else 0.5
