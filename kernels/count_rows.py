"""Rows of counts in one flat array: dense where that is smaller, hashed otherwise.

A hash row is an open-addressing table of (column, count) pairs, where count 0 marks a free slot.
Robin Hood probing, with ties broken by column, makes the layout independent of the order of
updates, so a table restored from a snapshot returns its entries in the same order.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import int64

from topicmill.kernels.jit import as_pointer, inline, kernel, offset_pointer
from topicmill.kernels.ragged import compute_offsets
from topicmill.kernels.simd import prefetch


class SparseRows(NamedTuple):
    """Rows in CSR format: row i has the entries `starts[i] : starts[i + 1]`."""

    starts: np.ndarray  # int64 (n_rows + 1,)
    columns: np.ndarray  # uint32 (n_entries,)
    values: np.ndarray  # int32, int64 or float32 (n_entries,)

    @classmethod
    def from_csr(cls, csr: Any) -> "SparseRows":
        """Convert a SciPy CSR array, with float32 values."""
        dtypes = np.int64, np.uint32, np.float32
        return cls(*map(np.asarray, (csr.indptr, csr.indices, csr.data), dtypes))


class CountRows(NamedTuple):
    """Row i is `cells[starts[i] : starts[i + 1]]`. It is dense if its length is `width`."""

    starts: np.ndarray  # int64 (n_rows + 1,)
    cells: np.ndarray  # (>= starts[-1],); int32 or int64 for n_wt, uint16 or uint32 for n_dt
    width: int


def allocate_sparse_rows(row_count: int, entry_count: int, dtype: Any) -> SparseRows:
    """Allocate a kernel's output, with one extra entry because kernels write past the last."""
    capacity = entry_count + 1
    starts = np.zeros(row_count + 1, np.int64)
    return SparseRows(starts, np.empty(capacity, np.uint32), np.empty(capacity, dtype))


def trim_rows(rows: SparseRows) -> SparseRows:
    """Return a view of `rows` without the unused capacity."""
    return SparseRows(rows.starts, rows.columns[: rows.starts[-1]], rows.values[: rows.starts[-1]])


def select_count_dtype(max_count: int) -> type:
    """Return a dtype that holds the sum of a few counts of at most `max_count`."""
    return np.int32 if max_count < 2**30 else np.int64


def compute_row_cell_counts(row_totals: np.ndarray, width: int) -> np.ndarray:
    """Return each row's length. A row whose counts sum to n has at most n non-zero columns."""
    slot_counts = row_totals + row_totals // 2 + 1
    return np.minimum(2 * slot_counts, width)


def allocate_count_rows(row_totals: np.ndarray, width: int, dtype: type) -> CountRows:
    starts = compute_offsets(compute_row_cell_counts(row_totals, width))
    return CountRows(starts, np.zeros(starts[-1], dtype), width)


@inline
def _get_home_slot(column: Any, size: Any) -> Any:
    """Return the first slot to probe for `column` in a hash row of `size` cells."""
    return ((int64(column) * 0x9E3779B1 & 0xFFFFFFFF) * (size >> 1) >> 32) * 2


@inline
def _get_next_slot(slot: Any, size: Any) -> Any:
    """Return the slot after `slot`, wrapping around at `size`."""
    return slot + 2 if slot + 2 < size else 0


@inline
def _get_probe_distance(column: Any, slot: Any, size: Any) -> Any:
    """Return the cyclic distance, in cells, from the home slot of `column` to `slot`."""
    distance = slot - _get_home_slot(column, size)
    return distance if distance >= 0 else distance + size


@inline
def _find_slot(cells: Any, start: Any, size: Any, column: Any) -> Any:
    """Return the slot of `column` in the hash row at `start`, or a free slot if it is absent."""
    slot = _get_home_slot(column, size)
    while cells[start + slot + 1] != 0 and cells[start + slot] != column:
        slot = _get_next_slot(slot, size)
    return slot


@inline
def _insert_pair(cells: Any, start: Any, size: Any, column: Any, count: Any) -> None:
    """Insert an absent `column` into the hash row at `start`."""
    slot = _get_home_slot(column, size)
    while cells[start + slot + 1] != 0:
        occupant = int64(cells[start + slot])
        distance = _get_probe_distance(column, slot, size)
        distance_difference = distance - _get_probe_distance(occupant, slot, size)
        if distance_difference > 0 or (distance_difference == 0 and column < occupant):
            cells[start + slot], column = column, occupant
            cells[start + slot + 1], count = count, int64(cells[start + slot + 1])
        slot = _get_next_slot(slot, size)
    cells[start + slot], cells[start + slot + 1] = column, count


@inline
def _remove_pair(cells: Any, start: Any, size: Any, free: Any) -> None:
    """Delete the pair in slot `free` by shifting the following pairs backward."""
    slot = _get_next_slot(free, size)
    while cells[start + slot + 1] != 0 and _get_home_slot(cells[start + slot], size) != slot:
        cells[start + free], cells[start + free + 1] = cells[start + slot], cells[start + slot + 1]
        free, slot = slot, _get_next_slot(slot, size)
    cells[start + free + 1] = 0


@inline
def get_count(table: Any, key: Any, column: Any) -> Any:
    """Return the count of `column` in row `key`."""
    start, size = table.starts[key], table.starts[key + 1] - table.starts[key]
    if size == table.width:
        return table.cells[start + column]
    return table.cells[start + _find_slot(table.cells, start, size, column) + 1]


@inline
def prefetch_count(table: Any, key: Any, column: Any) -> None:
    """Prefetch the first cell that `get_count` would read."""
    start, size = table.starts[key], table.starts[key + 1] - table.starts[key]
    prefetch(table.cells, start + (column if size == table.width else _get_home_slot(column, size)))


@inline
def add_count(table: Any, key: Any, column: Any, delta: Any) -> None:
    """Add `delta` to the count of `column` in row `key`."""
    cells = table.cells
    start, size = table.starts[key], table.starts[key + 1] - table.starts[key]
    if size == table.width:
        cells[start + column] += delta
        return
    slot = _find_slot(cells, start, size, column)
    if cells[start + slot + 1] == 0:
        _insert_pair(cells, start, size, column, delta)
    elif cells[start + slot + 1] + delta == 0:
        _remove_pair(cells, start, size, slot)
    else:
        cells[start + slot + 1] += delta


@kernel
def add_rows(table: CountRows, keys: np.ndarray, deltas: SparseRows) -> None:
    """Add row i of `deltas` to row `keys[i]` of `table`. Mutates `table.cells`.

    No count may become negative, and no row's sum may exceed the total that it was allocated for.

    keys: int64 (n_keys,).
    deltas: n_keys rows of integers.
    """
    rows, entries = as_pointer(table), as_pointer(deltas)
    for i in range(len(keys)):
        key = keys[i]
        # Apply decrements first: a hash row cannot hold both its old and its new columns.
        is_hashed = rows.starts[key + 1] - rows.starts[key] != rows.width
        for phase in range(1 + is_hashed):
            for j in range(entries.starts[i], entries.starts[i + 1]):
                delta = int64(entries.values[j])
                if not is_hashed or (delta > 0 if phase else delta < 0):
                    add_count(rows, key, int64(entries.columns[j]), delta)


@inline
def read_row(table: Any, key: Any, out: Any, n: Any) -> Any:
    """Copy the non-zero counts of row `key` to the entries of `out` from `n`. Return their end."""
    start, end = table.starts[key], table.starts[key + 1]
    # Branchless: every cell is written, but n advances only for non-zero counts.
    if end - start == table.width:
        for j in range(start, end):
            count = table.cells[j]
            out.columns[n], out.values[n] = j - start, count
            n += count != 0
    else:
        for j in range(start, end, 2):
            count = table.cells[j + 1]
            out.columns[n], out.values[n] = table.cells[j], count
            n += count != 0
    return n


@kernel
def read_rows(table: CountRows, keys: np.ndarray, out: SparseRows) -> None:
    """Copy the non-zero counts of row `keys[i]` of `table` to row i of `out`.

    keys: int64 (n_keys,).
    out: n_keys rows, with capacity for one more entry than the result. Overwritten.
    """
    rows, result = as_pointer(table), as_pointer(out)
    result.starts[0] = 0
    for i in range(len(keys)):
        result.starts[i + 1] = read_row(rows, keys[i], result, result.starts[i])


@kernel
def count_columns(table: CountRows, starts: np.ndarray, columns: np.ndarray, ignored: int) -> None:
    """Count the occurrences of each column in `columns[starts[i] : starts[i + 1]]` into row i.

    Mutates `table.cells`. Columns equal to `ignored` are not counted.

    starts: int64 (n_rows + 1,).
    columns: uint16 or uint32 (starts[-1],).
    """
    rows = as_pointer(table)
    for key in range(len(starts) - 1):
        for j in range(starts[key], starts[key + 1]):
            if columns[j] != ignored:
                add_count(rows, key, int64(columns[j]), int64(1))


@inline
def emit_nonzero(scratch: Any, column: Any, out: Any, n: Any) -> Any:
    """Move `scratch[column]` to entry `n` of `out`. Return `n + 1`, or `n` if the value is 0."""
    value = scratch[column]
    out.columns[n], out.values[n], scratch[column] = column, value, 0
    return n + (value != 0)


@kernel
def extract_deltas(
    table: CountRows, keys: np.ndarray, old_rows: SparseRows, zeros: np.ndarray, out: SparseRows
) -> None:
    """Write row `keys[i]` of `table` minus row i of `old_rows` to row i of `out`, and clear it.

    keys: int64 (n_keys,).
    zeros: (width,), with the dtype of `table.cells`. Scratch; all zeros on entry and on return.
    out: n_keys rows, with capacity for both inputs' entries. Overwritten.
    """
    cells, old, scratch = as_pointer(table.cells), as_pointer(old_rows), as_pointer(zeros)
    result, n = as_pointer(out), 0
    for i in range(len(keys)):
        start, end = table.starts[keys[i]], table.starts[keys[i] + 1]
        if end - start == table.width:
            row = offset_pointer(cells, start)
            for j in range(old.starts[i], old.starts[i + 1]):
                row[old.columns[j]] -= old.values[j]
            for column in range(table.width):
                n = emit_nonzero(row, column, result, n)
        else:  # a free slot has a valid column and the count 0, so it needs no branch
            for j in range(start, end, 2):
                scratch[cells[j]] += cells[j + 1]
            for j in range(old.starts[i], old.starts[i + 1]):
                scratch[old.columns[j]] -= old.values[j]
                n = emit_nonzero(scratch, old.columns[j], result, n)
            for j in range(start, end, 2):
                n = emit_nonzero(scratch, cells[j], result, n)
                cells[j] = cells[j + 1] = 0
        result.starts[i + 1] = n


@kernel
def sum_rows(first: SparseRows, second: SparseRows, zeros: np.ndarray, result: SparseRows) -> None:
    """Write `first + second` to `result`, omitting zeros. All three have the same row count.

    zeros: (width,), with the dtype of `result.values`. Scratch; all zeros on entry and on return.
    result: from `allocate_sparse_rows`, with capacity for both inputs' entries. Overwritten.
    """
    a, b, scratch = as_pointer(first), as_pointer(second), as_pointer(zeros)
    out, n = as_pointer(result), 0
    for i in range(len(first.starts) - 1):
        for j in range(a.starts[i], a.starts[i + 1]):
            scratch[a.columns[j]] = a.values[j]
        for j in range(b.starts[i], b.starts[i + 1]):
            scratch[b.columns[j]] += b.values[j]
        for j in range(a.starts[i], a.starts[i + 1]):
            n = emit_nonzero(scratch, a.columns[j], out, n)
        for j in range(b.starts[i], b.starts[i + 1]):
            n = emit_nonzero(scratch, b.columns[j], out, n)
        out.starts[i + 1] = n
