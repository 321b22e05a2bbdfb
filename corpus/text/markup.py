"""HTML entities, HTML tags, links and e-mail addresses in free text.

One pass finds the few bytes at which each can occur, and regular expressions run only there.
"""

import html
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from html.entities import html5
from string import ascii_letters, ascii_lowercase, digits
from typing import NamedTuple

import numpy as np

from topicmill.kernels.ragged import compute_offsets
from topicmill.kernels.text.strings import Strings, find_inner_bytes

LINKS, ADDRESSES, TAGS = "links", "e-mail addresses", "HTML tags"
MAX_PREFIX_BYTES = 64  # of a scheme, a host name or the local part of an address

_PUNCTUATION = b"&<:@.,"
_ALPHANUMERIC = ascii_letters + digits
_ENTITY = re.compile(rb"&(?:amp;)*(#\d{1,7};|#[xX][\da-fA-F]{1,6};|[A-Za-z][A-Za-z\d]{1,31};)")
_TAG = re.compile(
    rb"</?(?:a|b|blockquote|br|code|div|em|font|h[1-6]|hr|i|img|li|ol|p|pre|span|strong|sub|sup"
    rb"|table|tbody|td|th|tr|u|ul)(?:\s+[\w:-]+=[^<>]{0,2000}|\s*/?)>",
    re.IGNORECASE,
)
# A link ends at white space and, since Chinese has none, at CJK characters and wide punctuation.
_LINK_END = rb'[^\x00-\x20<>"\xc2\xe2-\xe9\xef]*'
_AFTER_SCHEME, _AFTER_WWW = re.compile(b"://" + _LINK_END), re.compile(rb"\.\w" + _LINK_END)
_AFTER_HOST = re.compile(
    rb"\.(?:(?:com|org|net|edu|gov|co\.uk|ac\.uk)(?:\.[a-z]{2})?(?![\w@])"
    rb"|(?:be|co|de|eu|fr|gl|info|io|ly|me|ru|tv|uk)(?=/))(/" + _LINK_END + b")?"
)
_DOMAIN = re.compile(rb"@(?:[\w-]{1,63}\.){1,8}[A-Za-z]{2,}")
# These match the reversed bytes before a position.
_SCHEME = re.compile(rb"s?ptth|s?ptf|[a-z\d]*", re.IGNORECASE)
_HOST = re.compile(rb"[\w-]*(?:\.[\w-]+)*")
_LOCAL_PART = re.compile(rb"[\w.%+-]*(?::otliam)?")


class CleanText(NamedTuple):
    """Texts with entities decoded, and with spaces in place of links, addresses and tags."""

    texts: Strings
    dropped: Counter[str]
    punctuation: np.ndarray  # byte offsets in `texts` of _PUNCTUATION, unless white space follows
    entity_ends: np.ndarray  # byte offsets in `texts`
    removed_bytes: np.ndarray  # [i] is the byte count that decoding removed from i entities

    def get_source_offsets(self, byte_offsets: np.ndarray) -> np.ndarray:
        """Map byte offsets in `texts` to byte offsets in the original texts."""
        entity_counts = self.entity_ends.searchsorted(byte_offsets, "right")
        return byte_offsets + self.removed_bytes[entity_counts]


def select_positions(
    utf8: np.ndarray, positions: np.ndarray, *classes: str, shift: int = 0
) -> np.ndarray:
    """Return the `positions` at which the bytes, from `shift` on, match successive `classes`."""
    for step, characters in enumerate(classes, shift):
        is_member = np.zeros(256, bool)
        is_member[list(characters.encode())] = True
        positions = positions[is_member[utf8.take(positions + step, mode="clip")]]
    return positions


def _iterate_text_bounds(texts: Strings, positions: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Yield each position with the start and the end of the text that contains it."""
    indices = texts.starts.searchsorted(positions, "right")
    columns = positions, texts.starts[indices - 1], texts.starts[indices]
    return zip(*(column.tolist() for column in columns), strict=True)


def _decode_entities(
    texts: Strings, punctuation: np.ndarray
) -> tuple[Strings, np.ndarray, np.ndarray]:
    """Return writable decoded texts, and `CleanText`'s `entity_ends` and `removed_bytes`."""
    data, parts, ends, removed_sizes = texts.utf8.data, list[bytes | memoryview](), [0], []
    candidates = select_positions(texts.utf8, punctuation, "&", ascii_letters + "#", _ALPHANUMERIC)
    for position, _, end in _iterate_text_bounds(texts, candidates):
        if match := _ENTITY.match(data, position, end):
            name = match[1].decode()
            is_known = name[0] == "#" or name in html5
            decoded = (
                html.unescape("&" + name).encode() if is_known else match[0].replace(b"amp;", b"")
            )
            parts += data[ends[-1] : position], decoded
            ends.append(match.end())
            removed_sizes.append(len(match[0]) - len(decoded))
    utf8 = np.frombuffer(bytearray().join([*parts, data[ends[-1] :]]), np.uint8)
    source_ends = np.array(ends[1:], np.int64)
    removed = compute_offsets(np.array(removed_sizes, np.int64))
    starts = texts.starts - removed[source_ends.searchsorted(texts.starts, "right")]
    return Strings(starts, utf8), source_ends - removed[1:], removed


def _find_markup(texts: Strings, punctuation: np.ndarray) -> Iterator[tuple[str | None, int, int]]:
    """Yield the kind, start and end of each match. The caller blanks it before the next search."""
    data, select = texts.utf8.data, partial(select_positions, texts.utf8, punctuation)

    def get_prefix(pattern: re.Pattern[bytes], start: int, position: int) -> bytes:
        before = bytes(data[max(start, position - MAX_PREFIX_BYTES) : position])
        return match[0] if (match := pattern.match(before[::-1])) else b""

    for position, _, end in _iterate_text_bounds(texts, select("<", ascii_letters + "/")):
        if match := _TAG.match(data, position, end):
            yield TAGS, *match.span()
    for position, start, end in _iterate_text_bounds(texts, select(*"://")):
        if match := _AFTER_SCHEME.match(data, position, end):
            yield LINKS, position - len(get_prefix(_SCHEME, start, position)), match.end()
    for position, start, end in _iterate_text_bounds(texts, select("@", _ALPHANUMERIC)):
        match = _DOMAIN.match(data, position, end)
        if match and (local_part := get_prefix(_LOCAL_PART, start, position)):
            yield ADDRESSES, position - len(local_part), match.end()
    dots = np.union1d(
        select(".", ascii_lowercase, ascii_lowercase), select("wW", "wW", ".", shift=-2)
    )
    for position, start, end in _iterate_text_bounds(texts, dots):
        is_www = bytes(data[max(start, position - 3) : position]).lower() == b"www"
        if match := (_AFTER_WWW if is_www else _AFTER_HOST).match(data, position, end):
            host = get_prefix(_HOST, start, position)
            if host.lower() == b"www" or b"." in host or match.lastindex:
                yield LINKS, position - len(host), match.end()
            elif not is_www:  # a name such as Amazon.com has only its suffix removed
                yield None, *match.span()


def remove_markup(texts: Strings) -> CleanText:
    """Return a cleaned copy of `texts`."""
    punctuation = find_inner_bytes(texts.utf8, _PUNCTUATION)
    decoded, entity_ends, removed_bytes = _decode_entities(texts, punctuation)
    if len(entity_ends):
        punctuation = find_inner_bytes(decoded.utf8, _PUNCTUATION)
    dropped = Counter[str]()
    for kind, start, end in _find_markup(decoded, punctuation):
        decoded.utf8[start:end] = ord(" ")
        if kind:
            dropped[kind] += 1
    return CleanText(decoded, dropped, punctuation, entity_ends, removed_bytes)
