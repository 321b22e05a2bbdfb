"""Operations on the rows of a float32 matrix. In training, `width` is a multiple of 8."""

from typing import Any

import numpy as np
from numpy import float32

from topicmill.kernels.jit import as_pointer, inline, kernel, offset_pointer, prevent_unrolling
from topicmill.kernels.simd import LANES, add, load, multiply, prefetch, splat, store, sum_lanes

PREFETCH_DISTANCE = 12  # in rows


@inline
def clear_row(target: Any, width: int) -> None:
    """Set `target[:width]` to 0."""
    for k in range(0, width, LANES):
        prevent_unrolling()
        store(target, k, splat(float32(0)))


@inline
def combine_rows(target: Any, base: Any, factor: Any, source: Any, width: int) -> None:
    """Compute `target = base + factor * source`."""
    factors = splat(float32(factor))
    for k in range(0, width, LANES):
        prevent_unrolling()
        store(target, k, add(load(base, k), multiply(factors, load(source, k))))


@inline
def add_scaled_row(target: Any, factor: Any, source: Any, width: int) -> None:
    """Compute `target += factor * source`."""
    combine_rows(target, target, factor, source, width)


@inline
def dot(a: Any, b: Any, width: int) -> Any:
    """Return the dot product of `a[:width]` and `b[:width]`."""
    sums = splat(float32(0))
    for k in range(0, width, LANES):
        sums = add(sums, multiply(load(a, k), load(b, k)))
    return sum_lanes(sums)


@inline
def approximate_exp_decay(x: Any) -> Any:
    """Approximate exp(-min(x, 48)) for x >= 0 with vectorizable arithmetic."""
    y = min(x, float32(48)) * float32(-1 / 32)
    square = y * y
    high_terms = float32(1 / 24) + y * float32(1 / 120) + square * float32(1 / 720)
    power = float32(1) + y + square * (float32(1 / 2) + y * float32(1 / 6) + square * high_terms)
    power *= power
    power *= power
    power *= power
    power *= power
    return power * power


@inline
def prefetch_row(row: Any, width: int) -> None:
    """Prefetch every cache line of `row[:width]`."""
    for k in range(0, width, 16):
        prevent_unrolling()
        prefetch(row, k)


@inline
def _get_term(matrix: Any, width: int, rows: Any, i: int, end: int, factor: Any) -> Any:
    """Return a pointer to row `rows[i]`, and `factor`, or 0 if `rows[i] < 0` or `i >= end`."""
    row = rows[min(i, end - 1)]
    pointer = offset_pointer(matrix, max(row, 0) * width)
    return pointer, float32(factor if i < end and row >= 0 else 0)


@inline
def add_rows(
    target: Any, factor: Any, matrix: Any, width: int, rows: Any, start: int, end: int, limit: int
) -> None:
    """Add `factor * matrix[rows[start:end]]` to `target`, four rows at a time.

    Prefetches up to `rows[limit]`. A negative row index is a row of zeros. `width` is arbitrary.
    """
    vector_width = width - width % LANES
    for i in range(start, end, 4):
        for j in range(i + PREFETCH_DISTANCE, i + PREFETCH_DISTANCE + 4):
            prefetch_row(offset_pointer(matrix, rows[min(j, limit)] * width), width)
        a, w = _get_term(matrix, width, rows, i, end, factor)
        b, x = _get_term(matrix, width, rows, i + 1, end, factor)
        c, y = _get_term(matrix, width, rows, i + 2, end, factor)
        d, z = _get_term(matrix, width, rows, i + 3, end, factor)
        for k in range(0, vector_width, LANES):
            prevent_unrolling()
            sum_ab = add(multiply(splat(w), load(a, k)), multiply(splat(x), load(b, k)))
            sum_cd = add(multiply(splat(y), load(c, k)), multiply(splat(z), load(d, k)))
            store(target, k, add(load(target, k), add(sum_ab, sum_cd)))
        for k in range(vector_width, width):
            prevent_unrolling()
            target[k] += w * a[k] + x * b[k] + y * c[k] + z * d[k]


@kernel
def sum_rows(matrix: np.ndarray, starts: np.ndarray, rows: np.ndarray, sums: np.ndarray) -> None:
    """Add the rows `matrix[rows[starts[i] : starts[i + 1]]]` to `sums[i]`.

    matrix: float32 (n_rows, width), of any width.
    starts: int64 (n_lists + 1,).
    rows: int32 (starts[-1],). A negative index is a row of zeros.
    sums: float32 (n_lists, width). Mutated.
    """
    cells, indices, width = as_pointer(matrix), as_pointer(rows), matrix.shape[1]
    for i in range(len(sums)):
        target = offset_pointer(as_pointer(sums), i * width)
        add_rows(target, 1, cells, width, indices, starts[i], starts[i + 1], len(rows) - 1)
