"""Stores: the storage format and the update rule of a shard's rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from topicmill.kernels.count_rows import (
    SparseRows,
    add_rows,
    allocate_count_rows,
    allocate_sparse_rows,
    read_rows,
    trim_rows,
)
from topicmill.ps.blocks import RowBlock


class Store(ABC):
    """One shard's rows. Keys are relative to the shard's first key.

    The shard calls every method under its lock, so a store needs no locking of its own, and must
    not wait for a worker.
    """

    @abstractmethod
    def read(self, keys: np.ndarray) -> RowBlock:
        """Return a copy of the rows of `keys`, which the caller then owns."""

    @abstractmethod
    def add(self, keys: np.ndarray, deltas: Any) -> None:
        """Apply one push.

        In an ordered table, pushes arrive in worker order and the store may keep `deltas`.
        Otherwise they arrive in any order, and `deltas` is valid only during the call.
        """

    def advance_clock(self) -> None:  # noqa: B027 (optional hook)
        """Called when all workers have completed a clock, before any pull that waits for it."""

    def call(self, opcode: int, arguments: list[np.ndarray]) -> RowBlock:
        """Run a store-specific operation for `Table.call`, and return arrays that the caller owns.

        `arguments` may be the worker's own arrays.
        """
        raise NotImplementedError


class CountStore(Store):
    """Integer counts whose row sums are known in advance, stored as dense rows and hash rows.

    Several threads may call `read` concurrently.
    """

    def __init__(self, row_totals: np.ndarray, width: int, dtype: type) -> None:
        self.rows = allocate_count_rows(row_totals, width, dtype)
        self._max_entry_counts = np.minimum(row_totals, width)

    def read(self, keys: np.ndarray) -> SparseRows:
        capacity = self._max_entry_counts[keys].sum()
        rows = allocate_sparse_rows(len(keys), capacity, self.rows.cells.dtype)
        read_rows(self.rows, keys, rows)
        return trim_rows(rows)

    def add(self, keys: np.ndarray, deltas: SparseRows) -> None:
        add_rows(self.rows, keys, deltas)


class DenseStore(Store):
    """A zero-initialized matrix, to which deltas are added."""

    def __init__(self, row_count: int, width: int, dtype: type) -> None:
        self._rows: np.ndarray = np.zeros((row_count, width), dtype)

    def read(self, keys: np.ndarray) -> np.ndarray:
        return self._rows[keys]

    def add(self, keys: np.ndarray, deltas: np.ndarray) -> None:
        self._rows[keys] += deltas


class ReduceStore(Store):
    """One row of any shape: the pushes of the last completed clock, reduced with `combine`."""

    def __init__(self, combine: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> None:
        self._combine, self._result = combine, np.zeros((1, 0))
        self._partial: np.ndarray | None = None

    def read(self, keys: np.ndarray) -> np.ndarray:
        return self._result.copy()

    def add(self, keys: np.ndarray, deltas: np.ndarray) -> None:
        row = deltas[0]
        self._partial = row if self._partial is None else self._combine(self._partial, row)

    def advance_clock(self) -> None:
        assert self._partial is not None
        self._result, self._partial = self._partial[np.newaxis], None
