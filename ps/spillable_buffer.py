"""A store's values and accumulators, in memory or, for rarely used rows, in a mapped file."""

import mmap
import os
import tempfile
from pathlib import Path

import numpy as np

from topicmill.common.files import translate_write_errors


class SpillableBuffer:
    """Two float32 arrays of equal length: `values`, a copy of `chunks`, and `sums`, zeroed.

    With a `directory`, the constructor blocks until they are written to a file there. Access
    the arrays inside `with`: on exit, a spilled buffer's pages leave this process's resident set.
    """

    def __init__(self, chunks: list[np.ndarray], directory: Path | None) -> None:
        self._mapping: mmap.mmap | None = None
        if directory is None or not sum(map(len, chunks)):
            self.values: np.ndarray = np.concatenate(chunks)
            self.sums: np.ndarray = np.zeros(len(self.values), np.float32)
            return
        # The zeros are written explicitly: in a sparse file, a full disk would raise SIGBUS.
        with translate_write_errors(directory), tempfile.TemporaryFile(dir=directory) as file:
            file.writelines(chunk.data for chunk in chunks)
            file.writelines(bytes(chunk.nbytes) for chunk in chunks)
            file.flush()
            os.fsync(file.fileno())  # NFS reports a full disk or an exceeded quota only here
            self._mapping = mmap.mmap(file.fileno(), 0)
        self.values, self.sums = np.frombuffer(self._mapping, np.float32).reshape(2, -1)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self._mapping:
            self._mapping.madvise(mmap.MADV_DONTNEED)
