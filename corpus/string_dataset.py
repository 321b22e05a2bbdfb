"""Lists of strings in HDF5 files."""

import h5py
import numpy as np

from topicmill.common.hdf5 import AppendableDataset
from topicmill.kernels.text.strings import Strings

BYTE_CHUNK_LENGTH, OFFSET_CHUNK_LENGTH = 1 << 14, 1 << 12


class StringDataset:
    """Strings as UTF-8 bytes and offsets, because HDF5 cannot checksum its own string type."""

    def __init__(self, parent: h5py.Group, name: str) -> None:
        group = parent.create_group(name)
        self._bytes = AppendableDataset(group, "utf8", np.uint8, BYTE_CHUNK_LENGTH)
        self._starts = AppendableDataset(group, "starts", np.int64, OFFSET_CHUNK_LENGTH)
        self._starts.append(np.zeros(1))

    def append(self, strings: Strings) -> None:
        self._starts.append(strings.starts[1:] + len(self._bytes))
        self._bytes.append(strings.utf8)


def read_strings(group: h5py.Group, start: int = 0, stop: int | None = None) -> Strings:
    """Read the strings with indices from `start` to `stop` (exclusive) of a `StringDataset`."""
    starts = group["starts"][start : None if stop is None else stop + 1].astype(np.int64)
    utf8 = group["utf8"][starts[0] : starts[-1]].astype(np.uint8)
    # The kernels use these offsets without bounds checks.
    if (np.diff(starts) < 0).any() or len(utf8) != starts[-1] - starts[0]:
        raise ValueError("string offsets are decreasing or out of bounds")
    return Strings(starts - starts[0], utf8)
