"""The work of all threads before and after the rotation: loading rows, and extracting deltas.

It is part of the sampler's kernel call, because starting the threads again would be serial work.
"""

from typing import Any, NamedTuple

import numpy as np

from topicmill.kernels.count_rows import CountRows, SparseRows, add_rows, extract_deltas
from topicmill.kernels.counters import advance_counter, wait_for_counter
from topicmill.kernels.jit import as_pointer, inline, kernel, offset_pointer


class Transfer(NamedTuple):
    """The shared input and output of one slice. `keys` is empty if the table is local."""

    n_threads: int
    replica_sources: np.ndarray  # int64 (n_replicas,): the dense row that each replica copies
    keys: np.ndarray  # int64 (n_keys,): the rows that were pulled, within the slice
    pulled: SparseRows  # n_keys rows
    key_starts: np.ndarray  # int64 (n_threads + 1,): each thread's range of `keys`
    buffer_starts: np.ndarray  # int64 (n_threads + 1,): each thread's offset in `buffer`
    buffer: SparseRows  # scratch; `starts` has n_keys + n_threads elements
    deltas: SparseRows  # n_keys rows, overwritten


@inline
def _wait_at_barrier(counters: Any, n_threads: Any, number: Any) -> Any:
    """Wait until all threads have reached their `number`th barrier. Return False if aborted."""
    index = len(counters) - 1
    advance_counter(as_pointer(counters), index, 1)
    return wait_for_counter(as_pointer(counters), index, number * n_threads)


@inline
def _get_pulled_rows(transfer: Any, thread: Any) -> Any:
    """Return the keys and the pulled rows that `thread` loads and extracts."""
    first, last, pulled = (
        transfer.key_starts[thread],
        transfer.key_starts[thread + 1],
        transfer.pulled,
    )
    starts = pulled.starts[first : last + 1]
    return transfer.keys[first:last], SparseRows(starts, pulled.columns, pulled.values)


@inline
def _get_cells(table: Any, key: Any) -> Any:
    return offset_pointer(as_pointer(table.cells), table.starts[key])


@kernel
def load_slice(
    transfer: Transfer, counters: np.ndarray, rows: CountRows, replicas: CountRows, thread: int
) -> bool:
    """Add the pulled rows to the zeros of `rows`, and fill `replicas`. All threads call this.

    Returns False if the counters were aborted.
    """
    sources, n_threads = transfer.replica_sources, transfer.n_threads
    if not len(transfer.keys) + len(sources):
        return True
    keys, pulled = _get_pulled_rows(transfer, thread)
    add_rows(rows, keys, pulled)
    if not _wait_at_barrier(counters, n_threads, 1):
        return False
    for r in range(thread, len(sources), n_threads):
        row, replica = _get_cells(rows, sources[r]), _get_cells(replicas, r)
        for t in range(rows.width):
            replica[t] = row[t]
    return bool(_wait_at_barrier(counters, n_threads, 2))


@inline
def _merge_replicas(transfer: Any, rows: Any, replicas: Any, thread: Any) -> None:
    """Add each replica's change to its source, for the sources that belong to `thread`."""
    for phase in range(2):
        for r, source in enumerate(transfer.replica_sources):
            if source % transfer.n_threads == thread:
                row, replica = _get_cells(rows, source), _get_cells(replicas, r)
                for t in range(rows.width):
                    if phase:
                        row[t] += replica[t]
                    else:
                        replica[t] -= row[t]


@kernel
def unload_slice(
    transfer: Transfer,
    counters: np.ndarray,
    rows: CountRows,
    replicas: CountRows,
    thread: int,
    zeros: np.ndarray,
) -> None:
    """Merge the replicas, write `transfer.deltas` and clear its rows. All threads call this.

    zeros: (width,), with the dtype of `rows.cells`. Scratch; all zeros on entry and on return.
    """
    n_threads, buffer, deltas = transfer.n_threads, transfer.buffer, transfer.deltas
    if not len(transfer.keys) + len(transfer.replica_sources):
        return
    if not _wait_at_barrier(counters, n_threads, 3):
        return
    _merge_replicas(transfer, rows, replicas, thread)
    if not len(transfer.keys) or not _wait_at_barrier(counters, n_threads, 4):
        return
    # The offset of thread 0 in the result is known, so it needs no buffer.
    first, offset = transfer.key_starts[thread], transfer.buffer_starts[thread]
    starts, target = buffer.starts[first + thread :], buffer if thread else deltas
    out = SparseRows(starts, target.columns[offset:], target.values[offset:])
    keys, pulled = _get_pulled_rows(transfer, thread)
    starts[0] = 0
    extract_deltas(rows, keys, pulled, zeros, out)
    if not _wait_at_barrier(counters, n_threads, 5):
        return
    offset = 0
    for other in range(thread):
        offset += buffer.starts[transfer.key_starts[other + 1] + other]
    for i in range(len(keys)):
        deltas.starts[first + i + 1] = offset + starts[i + 1]
    source, result = as_pointer(out), as_pointer(deltas)
    for j in range(starts[len(keys)] if thread else 0):
        result.columns[offset + j], result.values[offset + j] = source.columns[j], source.values[j]
