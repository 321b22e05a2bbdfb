"""Exchanging rows between the ranks' replicas and the servers. Widths are multiples of 8.

Both directions send records: float32 rows of `width + TRAILER_LENGTH` cells. The trailer begins
with the retention, the fraction of its own change that a rank keeps after the merge. It ends with
the gain in a push, and with the row's uint32 key in a response.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32

from topicmill.kernels.fasttext.layers import CLEAN, RESIDUAL, Layer, get_row
from topicmill.kernels.jit import as_pointer, as_uint32_pointer, kernel, offset_pointer
from topicmill.kernels.simd import LANES, add, load, multiply, splat, store, subtract
from topicmill.kernels.vectors import combine_rows, prefetch_row

TRAILER_LENGTH = 2
_PREFETCH_DISTANCE = 4  # in rows


class TableRows(NamedTuple):
    """The rows of the model that one table holds, indexed by key."""

    rows: np.ndarray  # int32 (n_keys,): the row of the model
    period_masks: np.ndarray  # int32 (n_keys,): the merge period, a power of 2, minus 1
    gains: np.ndarray  # float32 (n_keys,)


class Changes(NamedTuple):
    """The rows that a server's shard merges in one clock."""

    keys: np.ndarray  # int64 (n_changed,), ascending
    records: np.ndarray  # float32 (n_changed, width + TRAILER_LENGTH)
    push_counts: np.ndarray  # int32 (n_changed,)


@kernel
def select_keys(
    table: TableRows,
    marks: np.ndarray,
    mark: int,
    round_index: int,
    candidates: tuple[int, int, int],
    selected: np.ndarray,
) -> int:
    """List the keys in `range(*candidates)` that are due and have `mark`. Return their count.

    marks: uint8 (n_rows,).
    round_index: negative to make every key due.
    selected: int64, with capacity for all candidates. Overwritten.
    """
    keyed, row_marks, count = as_pointer(table), as_pointer(marks), 0
    for key in range(candidates[0], candidates[1], candidates[2]):
        if round_index < 0 or (key + round_index) & keyed.period_masks[key] == 0:
            as_pointer(selected)[count] = key
            count += row_marks[keyed.rows[key]] == mark
    return count


@kernel
def pack_records(
    layer: Layer, table: TableRows, keys: np.ndarray, keeps_residuals: bool, records: np.ndarray
) -> None:
    """Write the rows of `keys` to `records` for a push, and reset their `layer.marks`.

    keys: int64 (n_keys,).
    records: float32 (n_keys, width + TRAILER_LENGTH). Overwritten.
    """
    replica, keyed, width = as_pointer(layer), as_pointer(table), layer.width
    for i in range(len(keys)):
        next_key = keys[min(i + _PREFETCH_DISTANCE, len(keys) - 1)]
        prefetch_row(get_row(replica, keyed.rows[next_key]), width)
        row, gain = keyed.rows[keys[i]], keyed.gains[keys[i]]
        source = get_row(replica, row)
        record = offset_pointer(as_pointer(records), i * (width + TRAILER_LENGTH))
        for k in range(0, width, LANES):
            store(record, k, load(source, k))
        record[width], record[width + 1] = (float32(1) - gain) * float32(keeps_residuals), gain
        replica.marks[row] = RESIDUAL if record[width] else CLEAN


@kernel
def accumulate_records(
    matrix: np.ndarray, keys: np.ndarray, records: np.ndarray, changes: Changes
) -> None:
    """Add one push to `changes`, whose records then hold each row plus its ranks' summed changes.

    matrix: float32 (n_rows, width), the server's rows.
    keys: int64 (n_keys,), an ascending subset of `changes.keys`.
    records: float32 (n_keys, width + TRAILER_LENGTH).
    changes: `push_counts` is zero before the first push. It and `records` are mutated.
    """
    merged, width, j = as_pointer(changes), matrix.shape[1], 0
    for i in range(len(keys)):
        while merged.keys[j] != keys[i]:
            j += 1
        record = offset_pointer(as_pointer(records), i * (width + TRAILER_LENGTH))
        total = offset_pointer(merged.records, j * (width + TRAILER_LENGTH))
        if merged.push_counts[j]:
            old = offset_pointer(as_pointer(matrix), keys[i] * width)
            for k in range(0, width, LANES):
                store(total, k, add(load(total, k), subtract(load(record, k), load(old, k))))
        else:  # a copy has no rounding error, so a row's only sender needs no response
            for k in range(0, width, LANES):
                store(total, k, load(record, k))
            total[width], total[width + 1] = record[width], record[width + 1]
        merged.push_counts[j] += 1


@kernel
def apply_changes(matrix: np.ndarray, changes: Changes) -> None:
    """Add gain · summed changes to each row, and overwrite its record's values with the old row.

    matrix: float32 (n_rows, width). Mutated.
    changes: the result of `accumulate_records`. `records` is mutated.
    """
    merged, width, count = as_pointer(changes), matrix.shape[1], len(changes.keys)
    for j in range(count):
        next_key = merged.keys[min(j + _PREFETCH_DISTANCE, count - 1)]
        prefetch_row(offset_pointer(as_pointer(matrix), next_key * width), width)
        row = offset_pointer(as_pointer(matrix), merged.keys[j] * width)
        total = offset_pointer(merged.records, j * (width + TRAILER_LENGTH))
        gain, complement = splat(total[width + 1]), splat(float32(1) - total[width + 1])
        for k in range(0, width, LANES):
            old = load(row, k)
            store(row, k, add(multiply(complement, old), multiply(gain, load(total, k))))
            store(total, k, old)


@kernel
def pack_responses(
    matrix: np.ndarray,
    changes: Changes,
    pushed_keys: np.ndarray,
    first_key: int,
    responses: np.ndarray,
) -> int:
    """Write new row - retention · old row for each row that a rank lacks, and return their count.

    A rank that did not push a row retains all of its residual, if ranks keep residuals of that row.

    matrix: float32 (n_rows, width).
    changes: the result of `apply_changes`.
    pushed_keys: int64, the ascending subset of `changes.keys` that the rank pushed.
    first_key: the offset of the shard's keys in the table.
    responses: float32 (n_changed, width + TRAILER_LENGTH). Overwritten.
    """
    merged, width, i, count = as_pointer(changes), matrix.shape[1], 0, 0
    for j in range(len(changes.keys)):
        old = offset_pointer(merged.records, j * (width + TRAILER_LENGTH))
        retention = old[width]
        if i < len(pushed_keys) and pushed_keys[i] == merged.keys[j]:
            i += 1
            if merged.push_counts[j] == 1 and old[width + 1] == 1:
                continue
        elif retention:
            retention = float32(1)
        response = offset_pointer(as_pointer(responses), count * (width + TRAILER_LENGTH))
        row = offset_pointer(as_pointer(matrix), merged.keys[j] * width)
        combine_rows(response, row, -retention, old, width)
        response[width] = retention
        as_uint32_pointer(response)[width + 1] = first_key + merged.keys[j]
        count += 1
    return count


@kernel
def apply_responses(layer: Layer, table: TableRows, responses: np.ndarray) -> None:
    """Set each response's row to the response plus retention · row. Mutates `layer.weights`.

    responses: float32 (n_responses, width + TRAILER_LENGTH).
    """
    replica, rows, width = as_pointer(layer), as_pointer(table.rows), layer.width
    cells, length = as_pointer(responses), width + TRAILER_LENGTH
    keys = offset_pointer(as_uint32_pointer(cells), width + 1)
    for i in range(len(responses)):
        next_key = keys[min(i + _PREFETCH_DISTANCE, len(responses) - 1) * length]
        prefetch_row(get_row(replica, rows[next_key]), width)
        row, response = get_row(replica, rows[keys[i * length]]), offset_pointer(cells, i * length)
        combine_rows(row, response, response[width], row, width)
