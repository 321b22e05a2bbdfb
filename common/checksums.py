"""Page checksums, which are appended to an HDF5 file and verified before HDF5 parses a byte.

HDF5 has no checksum for the heaps that hold text attributes, and can loop forever on a corrupt one.
It ignores bytes past its own end address, so the trailer is invisible to other HDF5 programs.
"""

import errno
import hashlib
import io
import os
import stat
import struct
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from topicmill.common.errors import CorruptFileError, TopicmillError, reporting_read_errors

PAGE_BYTES = 1 << 13
_CHECKSUM = struct.Struct("<I")
_FOOTER = struct.Struct("<Q16s8s")  # the HDF5 data's size, the checksum table's digest, _MAGIC
_MAGIC = b"TMCRC32\n"
# The superblock has its own checksum, and changes while another program has the file open to write.
_SUPERBLOCK_BYTES = 48
# A longer read is of an array's chunk or of metadata, which HDF5 verifies, or the rest of a heap.
# Its first page is still verified, because a chunk that is all zeros passes HDF5's Fletcher-32.
_MAX_VERIFIED_READ_BYTES = 1 << 15
_HEAP_SIGNATURE, _HEAP_READ_BYTES = b"GCOL\x01", 4096
_HEAP_HEADER = struct.Struct("<H6xQ")  # an object's index and size; for the heap itself, its size


def compute_checksums(pages: memoryview, offset: int) -> bytes:
    """Return the table entries of `pages`, which begin at the page boundary `offset`."""
    checksums = [
        zlib.crc32(pages[start if offset + start else _SUPERBLOCK_BYTES : start + PAGE_BYTES])
        for start in range(0, len(pages), PAGE_BYTES)
    ]
    return struct.pack(f"<{len(checksums)}I", *checksums)


@cache
def _get_shift_tables() -> list[list[int]]:
    """Return, for each byte of the CRC of A, its terms in crc(A + page) ^ crc(page)."""
    page, tables = bytes(PAGE_BYTES), [[0] for _ in range(4)]
    for bit in range(32):
        term, table = zlib.crc32(page, 1 << bit) ^ zlib.crc32(page), tables[bit // 8]
        table += [entry ^ term for entry in table]
    return tables


def _match_checksums(pages: memoryview, offset: int, entries: memoryview) -> bool:
    """Return whether `pages`, which begin at the page boundary `offset`, have these table entries.

    The entries of the full pages are combined, because a zlib call per page would make concurrent
    readers contend for the GIL.
    """
    *checksums, last_checksum = struct.unpack(f"<{len(entries) // _CHECKSUM.size}I", entries)
    combined, (a, b, c, d) = 0, _get_shift_tables()
    for checksum in checksums:
        shifted = a[combined & 255] ^ b[combined >> 8 & 255] ^ c[combined >> 16 & 255]
        combined = shifted ^ d[combined >> 24] ^ checksum
    start = 0 if offset else _SUPERBLOCK_BYTES
    split = max(len(checksums) * PAGE_BYTES, start)
    return (zlib.crc32(pages[start:split]), zlib.crc32(pages[split:])) == (combined, last_checksum)


def append_trailer(path: Path, table: bytes) -> None:
    """Append the checksum `table` and the footer to a complete HDF5 file."""
    with path.open("ab") as file:
        file.write(table + _FOOTER.pack(file.tell(), hashlib.sha256(table).digest(), _MAGIC))


def compute_checksum_table(path: Path) -> bytes:
    entries, offset = [], 0
    with path.open("rb") as file:
        while pages := file.read(32 * PAGE_BYTES):
            entries.append(compute_checksums(memoryview(pages), offset))
            offset += len(pages)
    return b"".join(entries)


class _ContentId(NamedTuple):
    """Identifies a file's content, on any host and under any name."""

    data_size: int  # without the trailer
    digest: bytes | None  # None if there is no trailer, as in format version 1
    modification_time: int | None  # only if there is no digest


def _identify_content(descriptor: int) -> _ContentId:
    status = os.fstat(descriptor)
    footer = os.pread(descriptor, _FOOTER.size, max(status.st_size - _FOOTER.size, 0))
    if len(footer) == _FOOTER.size:
        data_size, digest, magic = _FOOTER.unpack(footer)
        table_size = _CHECKSUM.size * -(-data_size // PAGE_BYTES)
        if magic == _MAGIC and data_size + table_size + _FOOTER.size == status.st_size:
            return _ContentId(data_size, digest, None)
    return _ContentId(status.st_size, None, status.st_mtime_ns)


class PinnedFile:
    """An open file, which keeps its content when `path` is replaced or deleted. Thread-safe.

    An unpickled copy opens `path` again, and accepts only the same content.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._content_id: _ContentId | None = None
        self._open_descriptor()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_descriptor": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with suppress(TopicmillError):  # the first read retries, and reports the error
            self._open_descriptor()

    @property
    def has_checksums(self) -> bool:
        return bool(self._content_id and self._content_id.digest)

    def _open_descriptor(self) -> int:
        if self._descriptor is not None:
            return self._descriptor
        with reporting_read_errors(self.path):
            if not is_regular_file(self.path):
                raise CorruptFileError(f"{self.path}: no such file")
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                self._content_id = self._content_id or _identify_content(descriptor)
                self._check_content(descriptor)
            except BaseException:
                os.close(descriptor)
                raise
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._descriptor = descriptor
        return descriptor

    def _check_content(self, descriptor: int) -> None:
        if _identify_content(descriptor) != self._content_id:
            raise TopicmillError(f"{self.path}: was replaced or modified while it was in use")

    @contextmanager
    def open_stream(self) -> Iterator["VerifiedStream"]:
        """Yield a verified stream for HDF5. Its first error replaces any that HDF5 derives from it.

        The content is identified before and after, to detect a file that is overwritten in place.
        """
        descriptor = self._open_descriptor()
        assert self._content_id
        stream = VerifiedStream(self.path, descriptor, self._content_id)
        with reporting_read_errors(self.path):
            self._check_content(descriptor)
            try:
                yield stream
            finally:
                self._check_content(descriptor)
                if stream.failure:
                    raise stream.failure


def is_regular_file(path: Path) -> bool:
    """Like Path.is_file, but an I/O or permission error raises OSError in every Python version."""
    try:
        return stat.S_ISREG(path.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


class VerifiedStream(io.RawIOBase):
    def __init__(self, path: Path, descriptor: int, content_id: _ContentId) -> None:
        self._path, self._descriptor, self._position = path, descriptor, 0
        self._size, self._has_checksums = content_id.data_size, content_id.digest is not None
        self.failure: BaseException | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer`, with zeros past the end of the file as HDF5's own driver does."""
        try:
            target = memoryview(buffer)
            start = min(self._position, self._size)
            end = min(start + len(target), self._size)
            self._read_checked(start, target[: end - start])
            target[end - start :] = bytes(len(target) - (end - start))
        except BaseException as error:
            self.failure = self.failure or error
            raise
        self._position += len(target)
        return len(target)

    def _read_checked(self, start: int, target: memoryview) -> None:
        if len(target) > _MAX_VERIFIED_READ_BYTES:
            self.read_verified(start, start + 1)
            self._read_exactly(start, target)
            return
        target[:] = self.read_verified(start, start + len(target))
        is_heap = len(target) == _HEAP_READ_BYTES and bytes(target).startswith(_HEAP_SIGNATURE)
        if is_heap and not self._is_heap_consistent(start):
            raise CorruptFileError(f"{self._path}: damaged: invalid attribute heap at byte {start}")

    def _read_exactly(self, start: int, target: memoryview) -> None:
        while target:
            if not (byte_count := os.preadv(self._descriptor, [target], start)):
                raise OSError(errno.EIO, f"short read at byte {start}")
            start, target = start + byte_count, target[byte_count:]

    def _read_range(self, start: int, end: int) -> memoryview:
        self._read_exactly(start, data := np.empty(end - start, np.uint8).data)
        return data

    def read_verified(self, start: int, end: int) -> memoryview:
        """Return the bytes from `start` to `end`, verified if the file has a trailer."""
        if not self._has_checksums or start == end:
            return self._read_range(start, end)
        first_page, end_page = start // PAGE_BYTES, -(-end // PAGE_BYTES)
        offset, limit = first_page * PAGE_BYTES, min(end_page * PAGE_BYTES, self._size)
        pages = self._read_range(offset, limit)
        table_range = (self._size + _CHECKSUM.size * page for page in (first_page, end_page))
        if not _match_checksums(pages, offset, self._read_range(*table_range)):
            raise CorruptFileError(
                f"{self._path}: damaged: checksum mismatch between bytes {offset} and {limit}"
            )
        return pages[start - offset : end - offset]

    def _is_heap_consistent(self, start: int) -> bool:
        """Verify the whole global heap at `start`, and return whether its objects fill it."""
        header_size = offset = _HEAP_HEADER.size
        _, heap_size = _HEAP_HEADER.unpack(self._read_range(start, start + header_size))
        if start + heap_size > self._size:
            return False
        heap = self.read_verified(start, start + heap_size)
        while offset + header_size <= heap_size:
            index, object_size = _HEAP_HEADER.unpack_from(heap, offset)
            if index == 0:  # the free space, which comes last and includes its header
                return bool(offset + object_size == heap_size)
            offset += header_size + -(-object_size // 8) * 8
        return bool(offset <= heap_size)
