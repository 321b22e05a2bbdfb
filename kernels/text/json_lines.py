"""Decoding one string field of JSON Lines without the GIL. Python's parser reads the remainder.

Every line ends with a newline, which no token may contain, so no lookahead leaves the buffer.
"""

from typing import Any

import numpy as np

from topicmill.kernels.jit import as_pointer, inline, kernel
from topicmill.kernels.text.strings import Strings

_NEWLINE, _SPACE, _QUOTE, _BACKSLASH, _COLON, _LETTER_U = b'\n "\\:u'
_OPEN_BRACKET, _CLOSE_BRACKET, _OPEN_BRACE, _CLOSE_BRACE = b"[]{}"
_ESCAPED_BYTES = np.zeros(256, np.uint8)  # by the byte after a backslash; 0 if it is invalid
_ESCAPED_BYTES[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX_VALUES = np.full(256, -1, np.int8)
_HEX_VALUES[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


@inline
def _read_code_unit(source: Any, offset: int) -> int:
    """Return the value of the escape \\uXXXX at `offset`, or -1 if there is none."""
    if source[offset] != _BACKSLASH or source[offset + 1] != _LETTER_U:
        return -1
    value = 0
    for index in range(offset + 2, offset + 6):
        if _HEX_VALUES[source[index]] < 0:
            return -1
        value = 16 * value + _HEX_VALUES[source[index]]
    return value


@inline
def _count_utf8_bytes(code: int) -> int:
    return 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)


@inline
def _read_character(source: Any, offset: int) -> tuple[int, int]:
    """Decode an escape or a UTF-8 sequence. Return its code point, -1 if invalid, and its size."""
    first = np.int64(source[offset])
    if first == _BACKSLASH:
        if _ESCAPED_BYTES[source[offset + 1]]:
            return np.int64(_ESCAPED_BYTES[source[offset + 1]]), 2  # type: ignore[return-value]
        code = _read_code_unit(source, offset)
        if 0xD800 <= code < 0xDC00:
            low = _read_code_unit(source, offset + 6) - 0xDC00
            return (0x10000 + (code - 0xD800 << 10) + low if 0 <= low < 0x400 else -1), 12
        return code, 6
    if not 0xC0 <= first < 0xF8:
        return -1, 1
    size = 2 if first < 0xE0 else 3 if first < 0xF0 else 4
    code = first & 0x7F >> size
    for index in range(offset + 1, offset + size):
        if source[index] & 0xC0 != 0x80:
            return -1, 1
        code = code << 6 | source[index] & 0x3F
    return (code if _count_utf8_bytes(code) == size else -1), size


@inline
def _decode_string(source: Any, offset: int, target: Any, size: int) -> tuple[int, int]:
    """Write the string whose content begins at `offset` to `target`, from index `size` on.

    Return the offset of the closing quote, or -1 if the string is invalid, and the new size.
    """
    while source[offset] != _QUOTE:
        byte = source[offset]
        if _NEWLINE < byte < 0x80 and byte != _BACKSLASH:
            target[size], size, offset = byte, size + 1, offset + 1
            continue
        code, source_size = _read_character(source, offset)
        if not 0 <= code < 0x110000 or 0xD800 <= code < 0xE000:
            return -1, size
        count = _count_utf8_bytes(code)
        for index in range(size + count - 1, size, -1):
            target[index], code = 0x80 | code & 0x3F, code >> 6
        target[size] = code | 0xFF00 >> count & 0xFF if count > 1 else code
        size, offset = size + count, offset + source_size
    return offset, size


@inline
def _is_key(source: Any, start: int, end: int, key: Any) -> bool:
    if end - start != len(key):
        return False
    for index in range(len(key)):  # noqa: SIM110 (numba has no generator expressions)
        if source[start + index] != key[index]:
            return False
    return True


@inline
def _extract_value(source: Any, offset: int, key: Any, target: Any, size: int) -> Any:
    """Decode the top-level string `key` of the line at `offset` into `target`, from `size` on.

    Return the bounds of its content in `source`, which are -1 if it is declined, and the new size.
    """
    start, end, new_size, depth, string_start, string_end = -1, -1, size, 0, 0, 0
    is_value, has_key, has_escape = False, False, False
    while source[offset] != _NEWLINE:
        byte, offset = source[offset], offset + 1
        if byte == _QUOTE and is_value:
            start = offset
            end, new_size = _decode_string(source, offset, target, size)
            if end < 0 or (new_size > size and target[size] == _OPEN_BRACKET):
                return -1, -1, size
            offset = end + 1
        elif byte == _QUOTE:
            string_start, has_escape = offset, False
            while source[offset] != _QUOTE:
                if source[offset] == _BACKSLASH:
                    offset, has_escape = offset + 1, True
                if source[offset] == _NEWLINE:
                    return -1, -1, size
                offset += 1
            string_end, offset = offset, offset + 1
        elif byte == _COLON and depth == 1:
            is_value = _is_key(source, string_start, string_end, key)
            if has_escape or (is_value and has_key):  # the last duplicate of a key counts
                return -1, -1, size
            has_key = has_key or is_value
            continue
        elif byte == _OPEN_BRACE or byte == _OPEN_BRACKET:  # noqa: SIM109
            depth += 1
        elif byte == _CLOSE_BRACE or byte == _CLOSE_BRACKET:  # noqa: SIM109
            depth -= 1
        is_value = is_value and byte <= _SPACE
    return start, end, new_size


@kernel
def _extract_values(
    lines: np.ndarray, key: np.ndarray, values: Strings, remainder: np.ndarray
) -> int:
    """Move each line's value of `key` to `values`, and return the size of the remainder.

    lines: uint8 (n_bytes,), which ends with a newline.
    key: uint8 (key_size,).
    values: n_lines strings with room for n_bytes, and starts[0] = 0. Overwritten.
    remainder: uint8 (n_bytes,). Overwritten with the lines, without the values' content.
    """
    source, target, rest = as_pointer(lines), as_pointer(values.utf8), as_pointer(remainder)
    offset, size, rest_size = 0, 0, 0
    for line in range(len(values.starts) - 1):
        start, end, size = _extract_value(source, offset, key, target, size)
        values.starts[line + 1] = size
        while True:
            offset = end if offset == start else offset
            rest[rest_size], rest_size, offset = source[offset], rest_size + 1, offset + 1
            if source[offset - 1] == _NEWLINE:
                break
    return rest_size


def extract_json_strings(lines: bytes, line_count: int, key: str) -> tuple[Strings, bytes]:
    """Return each line's top-level string `key`, and the lines with "" in place of those strings.

    A line is unchanged, and its string is empty, if the value is absent, invalid or ambiguous, or
    begins with a bracket, as a list that is saved as a string does. No other syntax is validated.
    """
    starts, (utf8, remainder) = np.zeros(line_count + 1, np.int64), np.empty((2, len(lines)), "u1")
    source, key_bytes = (
        np.frombuffer(x, np.uint8) for x in (lines, key.encode(errors="surrogatepass"))
    )
    size = _extract_values(source, key_bytes, Strings(starts, utf8), remainder)
    return Strings(starts, utf8[: starts[-1]]), remainder[:size].tobytes()
