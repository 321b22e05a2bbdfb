"""Direct access to the chunks of HDF5 arrays. It needs neither h5py's lock nor a single writer."""

import struct
from collections.abc import Callable
from typing import NamedTuple

import h5py
import numpy as np

from topicmill.common.checksums import VerifiedStream

FLETCHER_BYTES = 4  # after each chunk's values
_FLETCHER_MODULUS, _ROW_LENGTH = 65535, 1024


def compute_fletcher32(data: np.ndarray) -> bytes:
    """Return the checksum that HDF5's filter appends to `data`, which is uint8 and below 128 MB.

    For the 16-bit words x_i, its halves are Σ x_i and Σ (n - i) x_i. Row and column sums give both.
    """
    word_count = (len(data) + 1) // 2
    if padding := -len(data) % (2 * _ROW_LENGTH):
        data = np.concatenate([data, np.zeros(padding, np.uint8)])
    words = data.view("<u2").reshape(-1, _ROW_LENGTH)
    row_sums, column_sums = (words.sum(axis, np.uint32).astype(np.int64) for axis in (1, 0))
    if not (total := int(row_sums.sum())):
        return bytes(FLETCHER_BYTES)
    index_sum = _ROW_LENGTH * int(row_sums @ np.arange(len(words)))
    index_sum += int(column_sums @ np.arange(_ROW_LENGTH))
    # HDF5 reads big-endian words, which multiplies a residue by 256, and writes 0 as 65535.
    sums = total, word_count * total - index_sum
    return struct.pack("<HH", *((256 * value - 1) % _FLETCHER_MODULUS + 1 for value in sums))


class ChunkLayout(NamedTuple):
    """The location of a one-dimensional dataset whose only filter is Fletcher-32."""

    dtype: np.dtype
    length: int
    chunk_length: int
    offsets: np.ndarray  # int64, of each chunk in the file; the last chunk has the full size too

    @classmethod
    def from_dataset(cls, dataset: h5py.Dataset) -> "ChunkLayout":
        offsets: list[int] = []
        dataset.id.chunk_iter(lambda chunk: offsets.append(chunk.byte_offset))  # in index order
        (length,), (chunk_length,) = dataset.shape, dataset.chunks
        if len(offsets) != -(-length // chunk_length):
            raise ValueError(f"{dataset.name} has missing chunks")
        return cls(dataset.dtype, length, chunk_length, np.array(offsets, np.int64))

    def read_slice(self, stream: VerifiedStream, start: int, stop: int) -> np.ndarray:
        """Return the values from index `start` to `stop`. Only their pages are read."""
        pieces, stop, item_size = (
            [np.zeros(0, np.uint8)],
            min(stop, self.length),
            self.dtype.itemsize,
        )
        while start < stop:
            chunk_index, first_index = divmod(start, self.chunk_length)
            count = min(stop - start, self.chunk_length - first_index)
            offset = int(self.offsets[chunk_index]) + first_index * item_size
            pieces.append(np.asarray(stream.read_verified(offset, offset + count * item_size)))
            start += count
        return np.concatenate(pieces).view(self.dtype)

    def fill_region(
        self, region: np.ndarray, region_offset: int, read_values: Callable[[int, int], np.ndarray]
    ) -> None:
        """Write this dataset's bytes into `region`, the file's bytes from `region_offset` on.

        `read_values(start, stop)` returns a slice of the dataset. `offsets` must be ascending.
        """
        value_bytes = self.chunk_length * self.dtype.itemsize
        bounds = region_offset - value_bytes - FLETCHER_BYTES + 1, region_offset + len(region)
        for chunk_index in range(*self.offsets.searchsorted(bounds)):
            start = chunk_index * self.chunk_length
            data = read_values(start, min(start + self.chunk_length, self.length)).view(np.uint8)
            if len(data) < value_bytes:
                data = np.concatenate([data, np.zeros(value_bytes - len(data), np.uint8)])
            offset = int(self.offsets[chunk_index]) - region_offset
            for piece in data, np.frombuffer(compute_fletcher32(data), np.uint8):
                first, end = max(offset, 0), min(offset + len(piece), len(region))
                if first < end:
                    region[first:end] = piece[first - offset : end - offset]
                offset += len(piece)
