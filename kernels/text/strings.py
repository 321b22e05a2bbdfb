"""An array of UTF-8 strings, stored as offsets and concatenated bytes."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from topicmill.kernels.jit import as_pointer, kernel
from topicmill.kernels.ragged import compute_offsets


@kernel
def _copy_spans(
    values: np.ndarray, begins: np.ndarray, starts: np.ndarray, out: np.ndarray
) -> None:
    """Copy the span of `values` at `begins[i]` to `out[starts[i] : starts[i + 1]]`.

    values: one-dimensional, of any dtype.
    begins: int64 (n_spans,).
    starts: int64 (n_spans + 1,).
    out: (starts[-1],), with the dtype of `values`. Overwritten.
    """
    source, target = as_pointer(values), as_pointer(out)
    for i in range(len(begins)):
        shift = begins[i] - starts[i]
        for j in range(starts[i], starts[i + 1]):
            target[j] = source[j + shift]


@kernel
def _find_inner_bytes(utf8: np.ndarray, is_target: np.ndarray, positions: np.ndarray) -> int:
    """Find the target bytes that are followed by a byte above 32, and return their count.

    utf8: uint8 (n_bytes,).
    is_target: uint8 (256,), 1 or 0 for each byte value.
    positions: int64 (n_bytes,). Overwritten with the offsets of the matches.
    """
    source, table, target, count = as_pointer(utf8), as_pointer(is_target), as_pointer(positions), 0
    for i in range(len(utf8) - 1):
        target[count] = i
        count += table[source[i]] & (source[i + 1] > 32)
    return count


def find_inner_bytes(utf8: np.ndarray, characters: bytes) -> np.ndarray:
    """Return the offsets of `characters`, except before white space or at the end."""
    is_target, positions = np.zeros(256, np.uint8), np.empty(len(utf8), np.int64)
    is_target[list(characters)] = 1
    return positions[: _find_inner_bytes(utf8, is_target, positions)].copy()


def copy_spans(values: np.ndarray, begins: np.ndarray, ends: np.ndarray) -> tuple[Any, Any]:
    """Return the offsets and the concatenation of the spans `values[begins[i] : ends[i]]`."""
    starts = compute_offsets(ends - begins)
    _copy_spans(values, begins, starts, out := np.empty(starts[-1], values.dtype))
    return starts, out


class Strings(NamedTuple):
    """String i is `utf8[starts[i] : starts[i + 1]]`."""

    starts: np.ndarray  # int64 (size + 1,)
    utf8: np.ndarray  # uint8 (n_bytes,)

    @classmethod
    def from_iterable(cls, strings: Iterable[str]) -> "Strings":
        # A lone surrogate, such as half of a truncated emoji, cannot be encoded in UTF-8.
        return cls.from_bytes([string.encode("utf-8", "replace") for string in strings])

    @classmethod
    def from_bytes(cls, encoded: list[bytes]) -> "Strings":
        sizes = np.fromiter(map(len, encoded), np.int64, len(encoded))
        return cls(compute_offsets(sizes), np.frombuffer(bytearray().join(encoded), np.uint8))

    @classmethod
    def from_lines(cls, text: bytes) -> "Strings":
        """Split `text` into lines that keep their newline. An unterminated last line is dropped."""
        utf8 = np.frombuffer(bytearray(text), np.uint8)
        starts = np.append(0, np.flatnonzero(utf8 == ord("\n")) + 1)
        return cls(starts, utf8[: starts[-1]])

    @classmethod
    def concatenate(cls, parts: Sequence["Strings"]) -> "Strings":
        sizes = np.concatenate([part.sizes for part in parts])
        return cls(compute_offsets(sizes), np.concatenate([part.utf8 for part in parts]))

    @property
    def size(self) -> int:
        return len(self.starts) - 1

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    def to_bytes_list(self) -> list[bytes]:
        data = self.utf8.tobytes()
        return [data[a:b] for a, b in pairwise(self.starts.tolist())]

    def decode_all(self) -> list[str]:
        return [string.decode("utf-8", "replace") for string in self.to_bytes_list()]

    def get_string(self, index: int) -> str:
        return self.take_range(range(index, index + 1)).decode_all()[0]

    def take_range(self, indices: range) -> "Strings":
        starts = self.starts[indices.start : indices.stop + 1]
        return Strings(starts - starts[0], self.utf8[starts[0] : starts[-1]])

    def take_spans(self, begins: np.ndarray, ends: np.ndarray) -> "Strings":
        """Return a copy of the byte ranges `utf8[begins[i] : ends[i]]` as strings."""
        return Strings(*copy_spans(self.utf8, begins, ends))

    def take(self, indices: np.ndarray) -> "Strings":
        return self.take_spans(self.starts[:-1][indices], self.starts[1:][indices])

    def find_character(self, character: str) -> np.ndarray:
        """Return the offset in `utf8` of each string's first ASCII `character`, or of its end."""
        offsets = np.append(np.flatnonzero(self.utf8 == ord(character)), len(self.utf8))
        return np.minimum(offsets[offsets.searchsorted(self.starts[:-1])], self.starts[1:])

    def find_prefixed(self, prefix: bytes) -> np.ndarray:
        """Return the indices of the strings that start with `prefix`."""
        indices = np.flatnonzero(self.sizes >= len(prefix))
        for offset, byte in enumerate(prefix):
            indices = indices[self.utf8[self.starts[indices] + offset] == byte]
        return indices

    def argsort(self) -> np.ndarray:
        """Return the indices in bytewise order. Python sorts only ties in the first 8 bytes."""
        padded = np.concatenate([self.utf8, np.zeros(8, np.uint8)])
        prefixes = np.ndarray(len(self.utf8) + 1, ">u8", padded, strides=(1,))[self.starts[:-1]]
        excess_bits = (8 * np.maximum(8 - self.sizes, 0)).astype(np.uint64)
        order = (keys := prefixes >> excess_bits << excess_bits).argsort()
        is_tie = np.diff(keys[order]) == 0
        tied = np.flatnonzero(np.append(is_tie, False) | np.append(False, is_tie))
        tied_strings = self.take(order[tied]).to_bytes_list()
        order[tied] = order[tied][sorted(range(len(tied)), key=tied_strings.__getitem__)]
        return order

    def join_terminated(self, terminator: bytes) -> bytes:
        """Concatenate the strings, with `terminator` after each."""
        table, size = Strings.concatenate([self, Strings.from_bytes([terminator])]), self.size
        indices = np.stack([np.arange(size), np.full(size, size)], 1).ravel()
        return table.take(indices).utf8.tobytes()
