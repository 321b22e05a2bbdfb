"""Rows of float32 in one flat array: dense, or sparse where that is faster.

A row of `width` cells is dense. Any other row holds n values followed by their n columns, as uint32
in ascending order. n is padded to a multiple of 8 with zeros that repeat the last column.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int64

from topicmill.kernels.count_rows import SparseRows, allocate_sparse_rows, trim_rows
from topicmill.kernels.jit import as_pointer, as_uint32_pointer, inline, kernel, offset_pointer
from topicmill.kernels.ragged import compute_offsets
from topicmill.kernels.simd import LANES, allocate_aligned_zeros

# Smaller probabilities are set to 0, so that products of two are never denormal, which is slow.
MIN_NONZERO_VALUE = float32(1e-16)
SPARSE_COST = 6  # the cost of a sparse entry relative to a cell of a dense row


class FloatRows(NamedTuple):
    """Row i is `cells[starts[i] : starts[i + 1]]`."""

    starts: np.ndarray  # int64 (n_rows + 1,)
    cells: np.ndarray  # float32 (starts[-1],)


def allocate_float_rows(sizes: np.ndarray) -> FloatRows:
    starts = compute_offsets(sizes)
    return FloatRows(starts, allocate_aligned_zeros(starts[-1], np.float32))


class ReusableBuffer:
    """A float32 buffer that is reused, because every newly allocated page costs a page fault."""

    def __init__(self) -> None:
        self._cells = np.zeros(0, np.float32)

    def get_array(self, size: int) -> np.ndarray:
        """Return `size` cells with arbitrary contents. The next call may return the same memory."""
        if not size <= len(self._cells) <= 2 * size:
            self._cells = allocate_aligned_zeros(size + size // 16, np.float32)
        return self._cells[:size]


@inline
def compute_row_size(nonzero_count: Any, width: int) -> Any:
    """Return a row's length in cells, in the faster format. In Python, it accepts an array."""
    entry_count = -(-nonzero_count // LANES) * LANES
    return width + (2 * entry_count - width) * (entry_count * SPARSE_COST <= width)


def view_dense_rows(dense: np.ndarray) -> FloatRows:
    return FloatRows(np.arange(len(dense) + 1) * dense.shape[1], dense.ravel())


def from_dense(dense: np.ndarray, sizes: np.ndarray) -> FloatRows:
    """Pack `dense` into rows of `sizes` cells. The result is a view if all rows are dense."""
    if (sizes == dense.shape[1]).all():
        return view_dense_rows(dense)
    rows = allocate_float_rows(sizes)
    _pack_rows(dense, rows)
    return rows


def to_dense(rows: FloatRows, values: np.ndarray, first: int, last: int, width: int) -> np.ndarray:
    """Return rows `first:last` of `values`, which has the layout of `rows`. May return a view."""
    start, end = rows.starts[first], rows.starts[last]
    if end - start == (last - first) * width:
        return values[start:end].reshape(-1, width)
    dense = np.zeros((last - first, width), np.float32)
    _unpack_rows(FloatRows(rows.starts[first : last + 1], rows.cells), values, dense)
    return dense


def to_sparse_rows(rows: FloatRows, width: int) -> SparseRows:
    """Return the non-zero cells in CSR format."""
    out = allocate_sparse_rows(len(rows.starts) - 1, rows.starts[-1] - rows.starts[0], np.float32)
    _list_entries(rows, width, out)
    return trim_rows(out)


def take_rows(rows: FloatRows, keys: np.ndarray) -> FloatRows:
    """Return a copy of the rows with indices `keys`."""
    starts = np.zeros(len(keys) + 1, np.int64)
    extend_offsets(rows, keys, starts)
    out = FloatRows(starts, np.empty(starts[-1], np.float32))
    _copy_rows(rows, keys, out)
    return out


@inline
def get_sparse_row(rows: Any, i: Any) -> Any:
    """Return the start offset of row `i` and, if it is sparse, its size and column pointer."""
    start = rows.starts[i]
    size = (rows.starts[i + 1] - start) >> 1
    return start, size, as_uint32_pointer(offset_pointer(rows.cells, start + size))


@inline
def is_dense(rows: Any, i: Any, width: Any) -> Any:
    """Return whether row `i` is stored densely."""
    return rows.starts[i + 1] - rows.starts[i] == width


@inline
def pack_row(source: Any, source_size: Any, out: Any, i: Any, width: Any) -> None:
    """Write the dense vector `source[:source_size]` to row `i` of `out`, in that row's format."""
    start, size, columns = get_sparse_row(out, i)
    if is_dense(out, i, width):
        for t in range(width):
            out.cells[start + t] = source[t]
        return
    n = 0
    for t in range(source_size):
        if n == size:
            break
        out.cells[start + n], columns[n] = source[t], t
        n += source[t] != 0
    for j in range(n, size):
        out.cells[start + j], columns[j] = 0, columns[n - 1]


@kernel
def extend_offsets(table: FloatRows, keys: np.ndarray, starts: np.ndarray) -> None:
    """Fill `starts[1:]` with the end offsets of the rows `keys`, if stored from `starts[0]` on.

    keys: int64 (n_keys,).
    starts: int64 (n_keys + 1,). Mutated.
    """
    rows, out = as_pointer(table), as_pointer(starts)
    for i in range(len(keys)):
        out[i + 1] = out[i] + rows.starts[keys[i] + 1] - rows.starts[keys[i]]


@kernel
def _copy_rows(table: FloatRows, keys: np.ndarray, result: FloatRows) -> None:
    """Copy row `keys[i]` of `table` to row i of `result`. Overwrites `result.cells`.

    keys: int64 (n_keys,).
    """
    rows, out = as_pointer(table), as_pointer(result)
    for i in range(len(keys)):
        source = offset_pointer(rows.cells, rows.starts[keys[i]])
        target = offset_pointer(out.cells, out.starts[i])
        for j in range(out.starts[i + 1] - out.starts[i]):
            target[j] = source[j]


@kernel
def _pack_rows(dense: np.ndarray, result: FloatRows) -> None:
    """Write `dense` to `result.cells`, in the layout that `result.starts` defines.

    dense: float32 (n_rows, width).
    """
    out, width = as_pointer(result), dense.shape[1]
    for i in range(len(dense)):
        pack_row(offset_pointer(as_pointer(dense), i * width), width, out, i, width)


@kernel
def _unpack_rows(layout: FloatRows, cells: np.ndarray, dense: np.ndarray) -> None:
    """Expand `cells`, which has the row offsets and columns of `layout`, into `dense`.

    cells: float32, with the shape of `layout.cells`.
    dense: float32 (n_rows, width), zeros on entry. Mutated.
    """
    rows, values, width = as_pointer(layout), as_pointer(cells), dense.shape[1]
    for i in range(len(dense)):
        row = offset_pointer(as_pointer(dense), i * width)
        start, size, columns = get_sparse_row(rows, i)
        if is_dense(rows, i, width):
            for t in range(width):
                row[t] = values[start + t]
        else:
            for j in range(size):
                row[columns[j]] += values[start + j]


@kernel
def _list_entries(layout: FloatRows, width: int, result: SparseRows) -> None:
    """Write the non-zero cells of `layout` to `result`, which has the same row count."""
    rows, values, out, n = as_pointer(layout), as_pointer(layout.cells), as_pointer(result), 0
    for i in range(len(layout.starts) - 1):
        (start, size, columns), is_dense_row = get_sparse_row(rows, i), is_dense(rows, i, width)
        for j in range(width if is_dense_row else size):
            column = j if is_dense_row else int64(columns[j])
            out.columns[n], out.values[n] = column, values[start + j]
            n += values[start + j] != 0
        out.starts[i + 1] = n


@kernel
def add_deltas(
    layout: FloatRows, sums: np.ndarray, keys: np.ndarray, delta_rows: FloatRows, width: int
) -> None:
    """Add row i of `delta_rows` to row `keys[i]` of `sums`, dropping columns absent from `layout`.

    sums: float32, with the shape, row offsets and columns of `layout.cells`. Mutated.
    keys: int64 (n_keys,).
    """
    rows, deltas = as_pointer(layout), as_pointer(delta_rows)
    for i in range(len(keys)):
        start, size, columns = get_sparse_row(rows, keys[i])
        delta_start, delta_size, delta_columns = get_sparse_row(deltas, i)
        target = offset_pointer(as_pointer(sums), start)
        source = offset_pointer(deltas.cells, delta_start)
        if is_dense(rows, keys[i], width) and is_dense(deltas, i, width):
            for t in range(width):
                target[t] += source[t]
        elif is_dense(rows, keys[i], width):
            for j in range(delta_size):
                target[delta_columns[j]] += source[j]
        elif is_dense(deltas, i, width):
            for k in range(size):
                target[k] += source[columns[k]] * float32(rows.cells[start + k] != 0)
        else:
            k = 0
            for j in range(delta_size):
                while k < size and columns[k] < delta_columns[j]:
                    k += 1
                if k < size and columns[k] == delta_columns[j]:
                    target[k] += source[j]
