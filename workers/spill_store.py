"""Storage for a worker's inactive blocks, in memory or in a scratch file."""

import errno
import os
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

import numpy as np

from topicmill.common.errors import reporting_read_errors
from topicmill.common.files import translate_write_errors
from topicmill.kernels.simd import allocate_aligned_zeros
from topicmill.ps.meter import Meter

T = TypeVar("T")
_READ_AHEAD_BYTES = 1 << 18  # bytes per read


class Slot(Generic[T]):
    """Holds one value. Changes to the result of `get` persist only if it is passed to `put`.

    Different threads may use different slots of a store concurrently.
    """

    _value: Any = None

    def put(self, value: T) -> None:
        self._value = value

    def get(self) -> T:
        return self._value

    def clear(self) -> None:
        self._value = None

    def prefetch(self) -> None:
        """Start reading the value in the background, ahead of `get`."""


class SpillStore:
    def create_slot(self) -> Slot[Any]:
        return Slot()


@dataclass
class _DiskStore(SpillStore):
    """The kernel writes the file back asynchronously, and a thread reads ahead.

    Both use the page cache, which is evicted under memory pressure.
    """

    directory: Path
    file: IO[bytes]
    reader: ThreadPoolExecutor
    meter: Meter
    _end_offset: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def allocate_bytes(self, size: int) -> int:
        """Reserve `size` bytes of the file, and return their offset."""
        with self._lock:
            self._end_offset += size
            return self._end_offset - size

    def create_slot(self) -> Slot[Any]:
        return _DiskSlot(self)

    def read_ahead(self, start: int, size: int) -> None:
        for offset in range(start, start + size, _READ_AHEAD_BYTES):
            os.pread(self.file.fileno(), _READ_AHEAD_BYTES, offset)


class _DiskSlot(Slot[T]):
    """A value's array buffers go to the file, and the rest of its pickle stays in memory."""

    def __init__(self, store: _DiskStore) -> None:
        self._store, self._start, self._capacity = store, 0, 0
        self._sizes: list[int] = []

    def put(self, value: T) -> None:
        store = self._store
        buffers: list[pickle.PickleBuffer] = []
        self._value = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        self._sizes = [buffer.raw().nbytes for buffer in buffers]
        if sum(self._sizes) > self._capacity:
            self._capacity = max(sum(self._sizes), 2 * self._capacity)
            self._start = store.allocate_bytes(self._capacity)
        with store.meter.measure_span("disk"), translate_write_errors(store.directory):
            self._transfer_buffers(os.pwritev, [buffer.raw() for buffer in buffers])

    def _transfer_buffers(self, transfer: Callable[..., int], buffers: list[memoryview]) -> None:
        """Call `os.preadv` or `os.pwritev`, which may each transfer less than a whole buffer."""
        offset = self._start
        for buffer in buffers:
            while buffer.nbytes:
                if not (size := transfer(self._store.file.fileno(), [buffer], offset)):
                    raise OSError(errno.EIO, "the scratch file is shorter than what was written")
                buffer, offset = buffer[size:], offset + size

    def get(self) -> T:
        buffers = [allocate_aligned_zeros(size, np.uint8) for size in self._sizes]
        with self._store.meter.measure_span("disk"), reporting_read_errors(self._store.directory):
            self._transfer_buffers(os.preadv, [buffer.data for buffer in buffers])
        return pickle.loads(self._value, buffers=buffers)

    def prefetch(self) -> None:
        self._store.reader.submit(self._store.read_ahead, self._start, sum(self._sizes))


@contextmanager
def open_spill_store(directory: Path | None, meter: Meter) -> Iterator[SpillStore]:
    """Yield a store in `directory`, or in memory if that is None.

    The scratch file is unlinked, so it is freed even after SIGKILL.
    """
    if directory is None:
        yield SpillStore()
        return
    with translate_write_errors(directory):
        file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115 (closed below)
    with file, ThreadPoolExecutor(1) as pool:
        yield _DiskStore(directory, file, pool, meter)
