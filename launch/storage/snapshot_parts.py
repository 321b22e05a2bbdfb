"""One worker's part of a snapshot: a data file of segments, and an HDF5 file that indexes them.

HDF5 runs one call at a time in a process. The segments are therefore kept outside it, so that all
threads can checksum, write and read them at once. See docs/reference/files.md.
"""

import errno
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import h5py
import numpy as np

from topicmill.common.checksums import is_regular_file
from topicmill.common.errors import CorruptFileError, reporting_read_errors
from topicmill.common.files import write_atomically
from topicmill.common.hdf5 import FileFormat, write_array
from topicmill.common.thread_pool import ThreadPool
from topicmill.kernels.ragged import compute_balanced_cuts, compute_offsets

if TYPE_CHECKING:
    from topicmill.workers.base import KeyedRaggedArray

PART_FORMAT = FileFormat("topicmill snapshot part", 2)
SEGMENT_BYTES = 1 << 20  # approximate, because a segment consists of whole rows
PENDING_SEGMENTS_PER_THREAD = 2
_OFFSET_DTYPE = np.dtype("<i8")


class Rows(NamedTuple):
    """Variable-length rows. In each field, row i is at `starts[i] : starts[i + 1]`."""

    starts: np.ndarray
    fields: tuple[np.ndarray, ...]


class PartId(NamedTuple):
    passes: float
    worker_index: int
    worker_count: int

    def get_path(self, directory: Path, suffix: str = ".h5") -> Path:
        return directory / f"worker-{self.worker_index}{suffix}"


def _cut_segments(starts: np.ndarray, dtypes: list[np.dtype]) -> list[int]:
    """Return the row indices that delimit segments of about SEGMENT_BYTES."""
    byte_offsets = np.arange(len(starts)) * _OFFSET_DTYPE.itemsize
    byte_offsets += starts * np.int64(sum(dtype.itemsize for dtype in dtypes))
    segment_count = (byte_offsets[-1] - byte_offsets[0]) // SEGMENT_BYTES + 1
    return sorted(set(compute_balanced_cuts(byte_offsets, segment_count)))


class _PendingSegment(NamedTuple):
    chunk: "KeyedRaggedArray"
    first_row: int
    end_row: int
    file_offset: int


def _write_segment(
    descriptor: int, dtypes: list[np.dtype], segment: _PendingSegment
) -> tuple[int, int, int, int]:
    """Return the segment's row of the index. The checksum and the writes release the GIL."""
    chunk, first_row, end_row, offset = segment
    starts, checksum = chunk.starts[first_row : end_row + 1], 0
    arrays = [starts - starts[0], *(field[starts[0] : starts[-1]] for field in chunk.fields)]
    for array, dtype in zip(arrays, [_OFFSET_DTYPE, *dtypes], strict=True):
        data = np.ascontiguousarray(array, dtype).view(np.uint8).data
        checksum = zlib.crc32(data, checksum)
        while data:
            if not (byte_count := os.pwrite(descriptor, data, offset)):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            data, offset = data[byte_count:], offset + byte_count
    return segment.file_offset, end_row - first_row, starts[-1] - starts[0], checksum


class _DataWriter:
    """Appends segments to an open data file, on the threads of `pool`."""

    def __init__(self, descriptor: int, pool: ThreadPool) -> None:
        self._descriptor, self._pool, self._size = descriptor, pool, 0

    def write_state(self, group: h5py.Group, chunks: Iterable["KeyedRaggedArray"]) -> None:
        """Write `chunks`, and index them in `group`. Several chunks are referenced at a time."""
        dtypes: list[np.dtype] = []
        pending: list[_PendingSegment] = []
        index: list[tuple[int, ...]] = []
        key_runs, written_size = [np.zeros((2, 0), np.int64)], self._size
        max_pending_size = self._pool.thread_count * PENDING_SEGMENTS_PER_THREAD * SEGMENT_BYTES
        write_segment = partial(_write_segment, self._descriptor, dtypes)
        for chunk in chunks:
            dtypes[:] = dtypes or [field.dtype for field in chunk.fields]
            run_starts = np.flatnonzero(np.diff(chunk.keys, prepend=-2) != 1)
            run_lengths = np.diff(run_starts, append=len(chunk.keys))
            key_runs.append(np.array([chunk.keys[run_starts], run_lengths], np.int64))
            pending += self._allocate_segments(chunk, dtypes)
            if self._size - written_size >= max_pending_size:
                index += self._pool.map(write_segment, pending)
                pending, written_size = [], self._size
        index += self._pool.map(write_segment, pending)
        for name, values in zip(("firsts", "counts"), np.hstack(key_runs), strict=True):
            write_array(group, name, values)
        write_array(group, "segments", np.array(index, np.int64).ravel())
        group.attrs["dtypes"] = " ".join(dtype.str for dtype in dtypes)

    def _allocate_segments(
        self, chunk: "KeyedRaggedArray", dtypes: list[np.dtype]
    ) -> list[_PendingSegment]:
        cuts = np.array(_cut_segments(chunk.starts, dtypes))
        sizes = np.diff(chunk.starts[cuts]) * sum(dtype.itemsize for dtype in dtypes)
        offsets = self._size + compute_offsets(sizes + (np.diff(cuts) + 1) * _OFFSET_DTYPE.itemsize)
        self._size = int(offsets[-1])
        bounds = zip(cuts.tolist(), cuts[1:].tolist(), offsets.tolist(), strict=False)
        return [_PendingSegment(chunk, *item) for item in bounds]


def write_part(
    directory: Path,
    part_id: PartId,
    state: Mapping[str, Iterable["KeyedRaggedArray"]],
    pool: ThreadPool,
) -> None:
    """Write and sync both files. The chunks are produced on the calling thread."""
    with PART_FORMAT.create(part_id.get_path(directory)) as file:
        file.attrs["place"] = tuple(part_id)
        with (
            write_atomically(part_id.get_path(directory, ".bin")) as temporary_path,
            temporary_path.open("wb", buffering=0) as data_file,
        ):
            writer = _DataWriter(data_file.fileno(), pool)
            for name, chunks in state.items():
                writer.write_state(file.create_group(name), chunks)


@dataclass(frozen=True)
class StoredState(ABC):
    """The index of one state in one part. Any thread may read its segments."""

    path: Path  # of the file with the values
    first_keys: np.ndarray  # of each run of consecutive keys
    run_lengths: np.ndarray
    dtypes: list[np.dtype]
    segment_starts: np.ndarray  # the first row of each segment, and then the row count

    @abstractmethod
    def read_segment(self, index: int) -> Rows:
        """Return the verified rows of a segment, in new arrays."""


@dataclass(frozen=True)
class _SegmentedState(StoredState):
    segments: np.ndarray  # for each: the file offset, row count, value count and CRC-32

    def read_segment(self, index: int) -> Rows:
        offset, row_count, value_count, expected_checksum = self.segments[index].tolist()
        starts, checksum = np.empty(row_count + 1, _OFFSET_DTYPE), 0
        fields = tuple(np.empty(value_count, dtype) for dtype in self.dtypes)
        with reporting_read_errors(self.path):
            if not is_regular_file(self.path):
                raise CorruptFileError(f"{self.path}: no such file")
            with self.path.open("rb") as file:
                file.seek(offset)
                for array in starts, *fields:
                    if file.readinto(data := array.view(np.uint8).data) < len(data):
                        raise CorruptFileError(f"{self.path}: damaged: the file is truncated")
                    checksum = zlib.crc32(data, checksum)
        if checksum != expected_checksum:
            raise CorruptFileError(
                f"{self.path}: damaged: checksum mismatch in the segment at byte {offset}"
            )
        return Rows(starts, fields)


@dataclass(frozen=True)
class _InlineState(StoredState):
    """The layout of format version 1, whose values are arrays in the HDF5 file."""

    name: str

    def read_segment(self, index: int) -> Rows:
        first_row, end_row = self.segment_starts[index : index + 2]
        with PART_FORMAT.open(self.path) as file:
            group = file[self.name]
            starts = group["starts"][first_row : end_row + 1]
            fields = tuple(group[str(i)][starts[0] : starts[-1]] for i in range(len(self.dtypes)))
        return Rows(starts - starts[0], fields)


def _read_state_index(path: Path, name: str, group: h5py.Group) -> StoredState:
    key_runs = group["firsts"][:], group["counts"][:]
    if "segments" not in group:
        dtypes = [group[field].dtype for field in group if field.isdigit()]
        cuts = np.array(_cut_segments(group["starts"][:], dtypes))
        return _InlineState(path, *key_runs, dtypes, cuts, name)
    dtypes = list(map(np.dtype, group.attrs["dtypes"].split()))
    if any(dtype.kind not in "biuf" for dtype in dtypes):
        raise ValueError(f"the dtypes {dtypes} are not numeric")
    segments = group["segments"][:].reshape(-1, 4)
    segment_starts = compute_offsets(segments[:, 1])
    return _SegmentedState(path.with_suffix(".bin"), *key_runs, dtypes, segment_starts, segments)


def read_part_index(directory: Path, part_id: PartId) -> dict[str, StoredState]:
    """Return the index of each state of a part, by name."""
    path = part_id.get_path(directory)
    with PART_FORMAT.open(path) as file:
        if file.attrs["place"].tolist() != list(part_id):
            raise CorruptFileError(f"{path}: belongs to another snapshot")
        return {name: _read_state_index(path, name, group) for name, group in file.items()}
