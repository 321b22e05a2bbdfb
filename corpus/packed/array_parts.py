"""Arrays of which each rank has written a consecutive part to a file of its own."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from topicmill.common.hdf5 import CHUNK_LENGTH
from topicmill.corpus.packed.workspace import Workspace
from topicmill.kernels.ragged import compute_offsets


class ArrayPart(NamedTuple):
    length: int
    path: str | None = None  # None if every value is the array's default


class PartWriter:
    """Appends to this rank's part of an array. Its file is open only during a call."""

    def __init__(self, workspace: Workspace, default: np.generic) -> None:
        self._workspace, self._default = workspace, default
        self.part = ArrayPart(0)

    def append(self, values: np.ndarray | None, size: int) -> None:
        """Append `size` values. None stands for the default."""
        length, path = self.part
        if path is None and values is not None and (values != self._default).any():
            with self._workspace.create_file("array") as file:
                for start in range(0, length, CHUNK_LENGTH):
                    file.write(np.full(min(CHUNK_LENGTH, length - start), self._default).data)
            path = file.name
        if path is not None:
            values = np.full(size, self._default) if values is None else values
            with Path(path).open("ab") as file:
                file.write(np.ascontiguousarray(values, self._default.dtype).data)
        self.part = ArrayPart(length + size, path)


class JoinedArray:
    """The concatenation of `parts`. `shifts`, if given, has a number to add to each part."""

    def __init__(
        self, default: np.generic, parts: list[ArrayPart], shifts: np.ndarray | None = None
    ) -> None:
        self._default, self._parts, self._shifts = default, parts, shifts
        self.offsets = compute_offsets(np.array([part.length for part in parts]))
        self.dtype, self.length = default.dtype, int(self.offsets[-1])
        self.is_default = not any(part.path for part in parts)

    def read_slice(self, start: int, stop: int) -> np.ndarray:
        values = np.empty(stop - start, self.dtype)
        first_index = self.offsets.searchsorted(start, "right") - 1
        for index in range(first_index, self.offsets.searchsorted(stop)):
            part_start, part_stop = self.offsets[index : index + 2].tolist()
            target = values[max(part_start - start, 0) : part_stop - start]
            if (path := self._parts[index].path) is None:
                target[:] = self._default
            else:
                with Path(path).open("rb") as file:
                    file.seek(max(start - part_start, 0) * self.dtype.itemsize)
                    if file.readinto(target.data) != target.nbytes:
                        raise OSError(f"{path} is truncated")
            if self._shifts is not None:
                target += self._shifts[index]
        return values
