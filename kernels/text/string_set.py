"""A hash table that assigns consecutive ids to strings, and splitting of texts into word ids.

White space is scanned 64 bytes at a time and words are read 16 bytes at a time, so that few
branches depend on the length of a word.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types
from numpy import int64, uint32, uint64

from topicmill.kernels.jit import as_pointer, inline, kernel, prevent_unrolling, primitive
from topicmill.kernels.simd import prefetch
from topicmill.kernels.text.strings import Strings

CHUNK_BYTES, SCAN_BYTES = 16, 64
_I64, _BYTE = ir.IntType(64), ir.IntType(8)
IDENTITY_BYTE_MAP, _PREFETCH_DISTANCE = bytes(range(256)), 12
_ZERO, _ONE = uint64(0), uint64(1)
_MULTIPLIERS = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9


def _load_bytes(builder: Any, pointer: Any, offset: Any, size: int = CHUNK_BYTES) -> Any:
    vector = ir.VectorType(_BYTE, size)
    address = builder.bitcast(builder.gep(pointer, [offset]), vector.as_pointer())
    return builder.load(address, align=1)


def _splat_byte(byte: int, size: int = CHUNK_BYTES) -> Any:
    return ir.Constant(ir.VectorType(_BYTE, size), [byte] * size)


@primitive
def _get_space_mask(_: Any, utf8: Any, offset: Any) -> Any:
    """Return a bit mask of the white space in 64 bytes. As in fastText, that is 0, 9-13 and 32."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = _load_bytes(builder, args[0], args[1], SCAN_BYTES)
        shifted = builder.sub(x, _splat_byte(9, SCAN_BYTES))
        mask = builder.icmp_unsigned("<", shifted, _splat_byte(5, SCAN_BYTES))
        for byte in 0, 32:
            mask = builder.or_(mask, builder.icmp_unsigned("==", x, _splat_byte(byte, SCAN_BYTES)))
        return builder.bitcast(mask, _I64)

    return types.uint64(utf8, types.int64), codegen


@primitive
def _find_lowest_bit(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit."""
    return types.int64(types.uint64), lambda c, b, s, args: b.cttz(args[0], ir.IntType(1)(0))


@primitive
def _load_chunk(_: Any, utf8: Any, offset: Any, count: Any) -> Any:
    """Load 16 bytes as two uint64, with all but the first `count` <= 16 bytes set to 0."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        count = builder.insert_element(_splat_byte(0), builder.trunc(args[2], _BYTE), _I64(0))
        zero_indices = ir.VectorType(ir.IntType(32), CHUNK_BYTES)(None)
        counts = builder.shuffle_vector(count, count, zero_indices)
        mask = builder.icmp_signed("<", counts.type(list(range(CHUNK_BYTES))), counts)
        masked = builder.select(mask, _load_bytes(builder, args[0], args[1]), _splat_byte(0))
        pair = builder.bitcast(masked, ir.VectorType(_I64, 2))
        halves = [builder.extract_element(pair, _I64(i)) for i in range(2)]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(types.uint64, 2)(utf8, types.int64, types.int64), codegen


class _HashTable(NamedTuple):
    """A hash table of strings, with linear probing."""

    starts: np.ndarray  # int64 (capacity + 1,), offsets into `utf8`
    utf8: np.ndarray  # uint8 (byte_capacity + CHUNK_BYTES,)
    slots: np.ndarray  # uint32 (4 * capacity,): pairs of id + 1 (0 if free) and hash
    mask: int  # len(slots) - 1


@inline
def _hash_bytes(utf8: Any, start: int, end: int) -> Any:
    """Return a uint32 hash of `utf8[start:end]`."""
    digest = uint64(end - start)
    for offset in range(start, end, CHUNK_BYTES):
        prevent_unrolling()
        for half in _load_chunk(utf8, offset, min(end - offset, CHUNK_BYTES)):
            digest = (digest ^ half) * uint64(_MULTIPLIERS[0])
            digest ^= digest >> uint64(32)
    return uint32(digest * uint64(_MULTIPLIERS[1]) >> uint64(32))


@inline
def _is_equal(table: Any, string_id: Any, utf8: Any, start: int, end: int) -> bool:
    """Return whether string `string_id` of `table` equals `utf8[start:end]`."""
    shift, differences = table.starts[string_id] - start, uint64(0)
    if table.starts[string_id + 1] - shift != end:
        return False
    for i in range(start, end, CHUNK_BYTES):
        prevent_unrolling()
        count = min(end - i, CHUNK_BYTES)
        (a, b), (c, d) = _load_chunk(utf8, i, count), _load_chunk(table.utf8, i + shift, count)
        differences |= (a ^ c) | (b ^ d)
    return differences == 0


@inline
def _find_id(table: Any, size: int, utf8: Any, start: int, end: int, insert: bool) -> Any:
    """Return the id of `utf8[start:end]`. If absent, add it as id `size` if `insert`, else -1."""
    digest = _hash_bytes(utf8, start, end)
    slot = 2 * int64(digest) & table.mask
    while table.slots[slot]:
        string_id = int64(table.slots[slot]) - 1
        if table.slots[slot + 1] == digest and _is_equal(table, string_id, utf8, start, end):
            return string_id
        slot = (slot + 2) & table.mask
    if not insert:
        return -1
    shift = table.starts[size] - start
    for offset in range(start, end):
        prevent_unrolling()
        table.utf8[offset + shift] = utf8[offset]
    table.starts[size + 1], table.slots[slot], table.slots[slot + 1] = end + shift, size + 1, digest
    return size


@kernel
def _find_ids(
    hash_table: _HashTable, size: int, queries: Strings, insert: bool, ids: np.ndarray
) -> int:
    """Look up `queries` in a table of `size` strings, and return the table's new size.

    If `insert` is true, absent strings are added, which mutates `hash_table`.

    queries: padded by `_pad_strings`.
    ids: int64 (n_queries,). Overwritten with each string's id, or -1 if it is absent.
    """
    table, strings = as_pointer(hash_table), as_pointer(queries)
    for i in range(len(ids)):
        j = min(i + _PREFETCH_DISTANCE, len(ids) - 1)  # a large table misses the cache
        digest = _hash_bytes(strings.utf8, strings.starts[j], strings.starts[j + 1])
        prefetch(table.slots, 2 * int64(digest) & table.mask)
        start, end = strings.starts[i], strings.starts[i + 1]
        ids[i] = _find_id(table, size, strings.utf8, start, end, insert)
        if ids[i] == size:
            size += 1
    return size


@kernel
def _split_texts(
    hash_table: _HashTable, texts: Strings, starts: np.ndarray, words: np.ndarray
) -> int:
    """Split `texts` at white space. Return the number of distinct words, or -1 on table overflow.

    hash_table: empty on entry. Mutated: the distinct words are inserted.
    texts: padded by `_pad_strings`.
    starts: int64 (n_texts + 1,), with starts[0] = 0. Overwritten with token offsets.
    words: uint32 (>= n_tokens,). Overwritten with each token's word id.
    """
    table, utf8, out = as_pointer(hash_table), as_pointer(texts.utf8), as_pointer(words)
    size, n_tokens = 0, 0
    for d in range(len(starts) - 1):
        end, start, carry = texts.starts[d + 1], 0, _ZERO
        for base in range(texts.starts[d], end + 1, SCAN_BYTES):
            word_mask = ~_get_space_mask(utf8, base)
            if end - base < SCAN_BYTES:
                word_mask &= (_ONE << uint64(end - base)) - _ONE
            shifted_mask = word_mask << _ONE | carry
            begins, ends = word_mask & ~shifted_mask, shifted_mask & ~word_mask
            if not carry:
                start, begins = base + _find_lowest_bit(begins), begins & begins - _ONE
            carry = word_mask >> uint64(SCAN_BYTES - 1)
            while ends:
                word_id = _find_id(table, size, utf8, start, base + _find_lowest_bit(ends), True)
                out[n_tokens], n_tokens, ends = word_id, n_tokens + 1, ends & ends - _ONE
                start, begins = base + _find_lowest_bit(begins), begins & begins - _ONE
                if word_id == size:
                    size += 1
                    if size == len(hash_table.starts) - 1:
                        return -1
        starts[d + 1] = n_tokens
    return size


@kernel
def _map_bytes(utf8: np.ndarray, byte_map: np.ndarray) -> None:
    """Replace each byte b of `utf8` with `byte_map[b]`.

    utf8: uint8 (n_bytes,). Mutated.
    byte_map: uint8 (256,).
    """
    for offset in range(len(utf8)):
        utf8[offset] = byte_map[utf8[offset]]


def _pad_strings(strings: Strings) -> Strings:
    """Return a copy with zero padding, so that vector loads may read past the last string."""
    return Strings(strings.starts, np.concatenate([strings.utf8, np.zeros(SCAN_BYTES, np.uint8)]))


def _allocate_table(string_count: int, n_bytes: int) -> _HashTable:
    """Return an empty table with at least the given capacities."""
    capacity = 1 << string_count.bit_length()
    starts, slots = np.zeros(capacity + 1, np.int64), np.zeros(4 * capacity, np.uint32)
    return _HashTable(starts, np.empty(n_bytes + CHUNK_BYTES, np.uint8), slots, 4 * capacity - 1)


def _get_strings(table: _HashTable, count: int) -> Strings:
    """Return a view of the first `count` strings of `table`."""
    return Strings(table.starts[: count + 1], table.utf8[: table.starts[count]])


def split_words(texts: Strings, byte_map: bytes) -> tuple[Strings, np.ndarray, np.ndarray]:
    """Apply `byte_map` and split. Return the distinct words, token offsets and token word ids."""
    n_bytes, capacity = len(texts.utf8), len(texts.utf8) // 48 + texts.size + 64
    texts = _pad_strings(texts)
    if byte_map != IDENTITY_BYTE_MAP:
        _map_bytes(texts.utf8, np.frombuffer(byte_map, np.uint8))
    starts, words = np.zeros_like(texts.starts), np.empty(n_bytes // 2 + texts.size, np.uint32)
    while (
        count := _split_texts(table := _allocate_table(capacity, n_bytes), texts, starts, words)
    ) < 0:
        capacity *= 4
    return _get_strings(table, count), starts, words[: starts[-1]]


class StringSet:
    """A set of strings that assigns consecutive ids in insertion order."""

    def __init__(self, initial: Strings | None = None) -> None:
        self.size, self._table = 0, _allocate_table(0, 0)
        if initial:
            self.add(initial)

    @property
    def strings(self) -> Strings:
        return _get_strings(self._table, self.size)

    def get_hashes(self) -> np.ndarray:
        """Return the uint32 hash of each string, which is the same in every process."""
        slots, hashes = self._table.slots.reshape(-1, 2), np.empty(self.size + 1, np.uint32)
        hashes[slots[:, 0]] = slots[:, 1]  # free slots go to index 0
        return hashes[1:]

    def find(self, queries: Strings) -> np.ndarray:
        """Return the int64 id of each string, or -1 if it is absent."""
        ids = np.empty(queries.size, np.int64)
        _find_ids(self._table, self.size, _pad_strings(queries), False, ids)
        return ids

    def add(self, strings: Strings) -> np.ndarray:
        """Insert the absent strings, and return the int64 id of every string."""
        existing, ids = self.strings, np.empty(strings.size, np.int64)
        count, n_bytes = self.size + strings.size, len(existing.utf8) + len(strings.utf8)
        if count >= len(self._table.starts) or n_bytes + CHUNK_BYTES > len(self._table.utf8):
            self._table = _allocate_table(count, 2 * n_bytes)
            _find_ids(self._table, 0, _pad_strings(existing), True, np.empty(self.size, np.int64))
        self.size = _find_ids(self._table, self.size, _pad_strings(strings), True, ids)
        return ids
