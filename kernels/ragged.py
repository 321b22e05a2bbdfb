"""Ragged arrays: variable-length items that are concatenated in one flat array."""

from itertools import pairwise

import numpy as np


def compute_offsets(sizes: np.ndarray) -> np.ndarray:
    """Return the int64 start offset of each item, followed by the sum of `sizes`."""
    starts = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=starts[1:])
    return starts


def compute_balanced_cuts(starts: np.ndarray, range_count: int) -> list[int]:
    """Return `range_count + 1` item indices that delimit ranges of about equal total size."""
    inner_cuts = starts.searchsorted(np.linspace(starts[0], starts[-1], range_count + 1)[1:-1])
    return [0, *inner_cuts.tolist(), len(starts) - 1]


def split_by_size(sizes: np.ndarray, limit: int) -> list[range]:
    """Split the items into consecutive ranges whose total size is at most about `limit`."""
    starts = compute_offsets(sizes)
    cuts = compute_balanced_cuts(starts, starts[-1] // limit + 1)
    return [range(*bounds) for bounds in pairwise(cuts)]


def concatenate_ranges(begins: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Concatenate `range(begin, begin + size)` for each pair of `begins` and `sizes`."""
    starts = compute_offsets(sizes)
    return np.arange(starts[-1]) + np.repeat(begins - starts[:-1], sizes)
