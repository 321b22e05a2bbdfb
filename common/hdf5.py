"""Versioned, checksummed HDF5 files and their array and string datasets."""

import atexit
import errno
import io
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py._objects import phil as h5py_lock

from topicmill.common.checksums import PinnedFile, append_trailer, compute_checksum_table
from topicmill.common.errors import CorruptFileError, TopicmillError
from topicmill.common.files import write_atomically
from topicmill.common.hdf5_chunks import FLETCHER_BYTES, ChunkLayout

CHUNK_LENGTH = 1 << 18  # elements in an HDF5 chunk, the unit of reading and of checksums
# What h5py and our readers raise for invalid content.
_PARSING_ERRORS = OSError, LookupError, RuntimeError, TypeError, ValueError
_PLACEHOLDER_PREFIX = os.urandom(16)  # marks a chunk that is allocated but not written


class _DeferredErrorFile(io.FileIO):
    """A file that hides write errors from HDF5, and raises the first one on exit.

    HDF5 crashes if a write fails while it closes an object.
    """

    _failure: OSError | None = None

    def write(self, data: Any) -> int:
        remaining = memoryview(data)
        if remaining[: len(_PLACEHOLDER_PREFIX)].tobytes() == _PLACEHOLDER_PREFIX:
            return len(data)  # HDF5 seeks before every write
        try:
            while remaining and not self._failure:
                if not (byte_count := super().write(remaining)):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                remaining = remaining[byte_count:]
        except OSError as error:
            self._failure = error
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
        return size or 0

    def __exit__(self, *_: object) -> None:
        self.close()
        if self._failure:
            raise self._failure


_open_files: dict[int, h5py.File] = {}


@contextmanager
def _open_hdf5(stream: io.RawIOBase, mode: str, **options: Any) -> Iterator[h5py.File]:
    with h5py_lock:
        try:
            file = _open_files[id(stream)] = h5py.File(stream, mode, **options)
        except BaseException as error:
            # h5py's frames hold a property list that refers to `stream`; see _close_open_files.
            traceback.clear_frames(error.__traceback__)
            raise
    try:
        yield file
    finally:
        with h5py_lock:
            del _open_files[id(stream)]
            file.close()


@atexit.register
def _close_open_files() -> None:
    """Close the files that daemon threads have open after another thread's failure.

    HDF5 would close them after the interpreter has ended, and crash calling their Python streams.
    The lock is not released, so those threads make no further HDF5 calls.
    """
    h5py_lock.acquire()
    for file in list(_open_files.values()):
        file.close()


@dataclass(frozen=True)
class FileFormat:
    """One kind of HDF5 file, and the newest version of it that this release supports."""

    name: str
    version: int

    @contextmanager
    def create(self, path: Path) -> Iterator[h5py.File]:
        with write_atomically(path) as temporary:
            with self.create_without_trailer(temporary) as file:
                yield file
            append_trailer(temporary, compute_checksum_table(temporary))

    @contextmanager
    def create_without_trailer(self, temporary: Path) -> Iterator[h5py.File]:
        """Write the HDF5 data to the existing empty file `temporary`."""
        # The 1.10 layout checksums HDF5's own metadata, for readers that ignore the trailer.
        with (
            _DeferredErrorFile(temporary, "r+") as stream,
            _open_hdf5(stream, "w", libver="v110") as file,
        ):
            file.attrs.update(format=self.name, format_version=self.version)
            yield file

    @contextmanager
    def open(self, source: Path | PinnedFile) -> Iterator[h5py.File]:
        """Open `source` for reading, without locks.

        Within the block, corrupt content raises CorruptFileError and an I/O error raises ReadError.
        """
        pinned = source if isinstance(source, PinnedFile) else PinnedFile(source)
        path = pinned.path
        with pinned.open_stream() as stream:
            try:
                with _open_hdf5(stream, "r", rdcc_nbytes=8 * CHUNK_LENGTH) as file:
                    self._check_format(path, file)
                    yield file
            except _PARSING_ERRORS as error:
                if isinstance(error, OSError) and error.errno:
                    raise
                raise CorruptFileError(f"{path}: damaged, or not a {self.name}: {error}") from error

    def _check_format(self, path: Path, file: h5py.File) -> None:
        if (actual := file.attrs.get("format", "foreign HDF5 file")) != self.name:
            raise CorruptFileError(f"{path}: this is a {actual}, not a {self.name}")
        if file.attrs["format_version"] > self.version:
            raise TopicmillError(f"{path}: written by a newer topicmill; upgrade to open it")


class AppendableDataset:
    """A checksummed array in an HDF5 file, written incrementally."""

    def __init__(
        self, group: h5py.Group, name: str, dtype: object, expected_length: int = CHUNK_LENGTH
    ) -> None:
        chunk_length = min(max(expected_length, 1), CHUNK_LENGTH)
        self._dataset = group.create_dataset(
            name, (0,), dtype, maxshape=(None,), chunks=(chunk_length,), fletcher32=True
        )

    def __len__(self) -> int:
        return len(self._dataset)

    def append(self, values: np.ndarray) -> None:
        end = len(self._dataset)
        self._dataset.resize((end + len(values),))
        self._dataset[end:] = values

    def allocate_chunks(self, length: int) -> ChunkLayout:
        """Give the empty dataset `length` values, and leave their chunks for the caller to write.

        HDF5's own early allocation would write a fill value to every chunk of a filtered dataset.
        """
        dataset, (chunk_length,) = self._dataset, self._dataset.chunks
        dataset.resize((length,))
        size = chunk_length * dataset.dtype.itemsize + FLETCHER_BYTES
        placeholder = _PLACEHOLDER_PREFIX.ljust(size, b"\0")[:size]
        for start in range(0, length, chunk_length):
            dataset.id.write_direct_chunk((start,), placeholder)
        layout = ChunkLayout.from_dataset(dataset)
        assert (np.diff(layout.offsets) > 0).all()
        return layout


def write_array(group: h5py.Group, name: str, values: np.ndarray) -> None:
    AppendableDataset(group, name, values.dtype, len(values)).append(values)
