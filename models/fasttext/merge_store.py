"""The servers' update rules for rows that several ranks have trained independently."""

import numpy as np

from topicmill.kernels.fasttext.merging import (
    TRAILER_LENGTH,
    Changes,
    accumulate_records,
    apply_changes,
    pack_responses,
)
from topicmill.ps.stores import Store

MAX_TOTAL_GAIN = 1.5  # of all ranks' corrections of one error. The merge is stable below 2


def compute_gains(progress: np.ndarray, rank_count: int) -> np.ndarray:
    """Return each row's gain, the fraction of the ranks' summed change that a merge applies.

    Between two merges of a row, one rank corrects at most 1 - exp(-progress) of its error.
    """
    total_correction = rank_count * -np.expm1(-progress)
    return (MAX_TOTAL_GAIN / np.maximum(total_correction, MAX_TOTAL_GAIN)).astype(np.float32)


class MergeStore(Store):
    """Merges the records that ranks push in one clock. A pull returns the merged rows.

    A rank's change d is its copy of a row minus the row X stored here, which starts at zero.
    X moves by gain · Σd. Along a direction of high curvature, all ranks correct the same error, and
    the gain keeps their sum from overshooting.
    """

    def __init__(self, keys: range, width: int) -> None:
        self._first_key, self._rows = keys.start, np.zeros((len(keys), width), np.float32)
        self._pushes: list[tuple[np.ndarray, np.ndarray]] = []

    def read(self, keys: np.ndarray) -> np.ndarray:
        return self._rows.take(keys, axis=0)

    def add(self, keys: np.ndarray, deltas: np.ndarray) -> None:
        self._pushes.append((keys, deltas))

    def advance_clock(self) -> None:
        self._merge_pushes()

    def _merge_pushes(self) -> Changes:
        is_pushed = np.zeros(len(self._rows), bool)
        for keys, _ in self._pushes:
            is_pushed[keys] = True
        changed_keys = np.flatnonzero(is_pushed)
        sums = np.empty((len(changed_keys), self._rows.shape[1] + TRAILER_LENGTH), np.float32)
        changes = Changes(changed_keys, sums, np.zeros(len(changed_keys), np.int32))
        for keys, records in self._pushes:
            accumulate_records(self._rows, keys, records, changes)
        self._pushes = []
        apply_changes(self._rows, changes)
        return changes


class ReplicaStore(MergeStore):
    """For rows of which every rank keeps a replica. Each rank must pull once after each clock.

    A rank continues from the new X plus a residual: (1 - gain) · d if it pushed the row, and d
    otherwise. Further training cancels the residuals along directions of high curvature. Along the
    others, later merges apply them, so X receives the full sum.
    """

    _changes: Changes  # of the last clock

    def read(self, keys: np.ndarray) -> np.ndarray:
        """Return the responses to the last clock for the rank that pushed `keys` in it.

        They cover the rows that changed, whichever rank pushed them.
        """
        responses = np.empty_like(self._changes.records)
        count = pack_responses(self._rows, self._changes, keys, self._first_key, responses)
        return responses[:count]

    def advance_clock(self) -> None:
        self._changes = self._merge_pushes()
