"""Rule-based sentence splitting."""

import re

import numpy as np

from topicmill.kernels.text.strings import Strings

# Latin letters, and Cyrillic capitals.
_INITIALS = rb"(?<!\b[A-Za-z]\.)(?<!(?<![\x80-\xbf])\xd0[\x90-\xaf]\.)"
_TITLES = rb"(?<!\b(?:Mr|Ms|Dr|St|vs)\.)(?<!\bMrs\.)"
_SEPARATOR = "(?:[\"')\\]]|”|»|’)*(?:\\s|\xa0)+".encode()  # with any closing quotes or brackets
_FULL_WIDTH = [f"{mark}(?:”|」)?".encode() for mark in "。！？"]
_TERMINATORS = [
    rb"\." + _INITIALS + _TITLES + _SEPARATOR,
    b"!" + _SEPARATOR,
    rb"\?" + _SEPARATOR,
    *_FULL_WIDTH,
]
# A single newline does not end a sentence, because text is often hard-wrapped.
_SENTENCE_END = re.compile(b"|".join([*_TERMINATORS, rb"\n\s*\n"]))


def split_sentences(texts: Strings) -> tuple[Strings, np.ndarray]:
    """Return `(sentences, offsets)`, without copying the bytes.

    Text i consists of the sentences from `offsets[i]` to `offsets[i + 1]` (exclusive).
    """
    ends = np.fromiter((match.end() for match in _SENTENCE_END.finditer(texts.utf8.data)), np.int64)
    starts = np.union1d(texts.starts, ends)
    return Strings(starts, texts.utf8), starts.searchsorted(texts.starts)
