"""Word boundary rules for free text. Stored models depend on them: a change needs a new version.

Text is first split at ASCII punctuation. The Unicode rules then apply to its distinct fragments.
"""

import re
from collections import Counter
from collections.abc import Callable
from string import digits
from typing import NamedTuple

import numpy as np

from topicmill.corpus.text import languages
from topicmill.corpus.text.language_detection import LanguageStatistics, count_cjk
from topicmill.corpus.text.markup import remove_markup, select_positions
from topicmill.corpus.tokens import Texts, Tokens, to_strings
from topicmill.kernels.ragged import concatenate_ranges
from topicmill.kernels.text.string_set import StringSet
from topicmill.kernels.text.strings import Strings

NUMBERS, SINGLE_CHARACTERS = "numbers", "single characters"
APOSTROPHES = "'`’‘ʼ´′＇"

_VERSION_1_MAP = bytes(b if b > 127 or chr(b).isalnum() else 32 for b in range(256)).lower()
# Bytes that UTF-8 never uses stand for the separators in 2.4GHz and 1,000 until the split.
_DIGIT_SEPARATORS = {".": 0xFE, ",": 0xFF}
_KEPT_BYTES = {ord("'"): "'", ord("`"): "'"} | {b: c for c, b in _DIGIT_SEPARATORS.items()}
_BYTE_MAP = bytes(ord(_KEPT_BYTES.get(b, chr(mapped))) for b, mapped in enumerate(_VERSION_1_MAP))
_TURKIC_MAP = _BYTE_MAP[: ord("I")] + b"I" + _BYTE_MAP[ord("I") + 1 :]

_INVISIBLE = r"[\p{Default_Ignorable_Code_Point}\u0640--\u200b]"  # U+200B separates words
# NFKC would turn these into characters of the adjacent word: ™, №, ₨, ², ½, º, …
_SYMBOLS = r"[\p{So}\p{Sc}\p{No}\p{Po}\p{Me}ºª--[.,'·′＇]--[\p{Han}₀-₉]]|ᵀᴹ"
_SEPARATORS = r"[^\p{L}\p{M}\p{Nd}\p{Han}'·.,\n]+"
_NON_WORD = r"\s'·\u2e80-\U0003ffff"  # next to CJK characters, an apostrophe is a quotation mark
_OUTER_PUNCTUATION = re.compile(rf"'(?<![^{_NON_WORD}]')|'(?![^{_NON_WORD}])|·(?<!l·)|·(?!l)")
_ENGLISH_CLITICS = re.compile(r"(?:'(?:s|re|ve|ll|d|m))+(?!\S)")
_ELISIONS = re.compile(
    r"(?<!\S)(?:[cdjlmnst]|(?:jus|lors|puis|quoi)?qu|(?:a|co|da|de|ne|que|su)ll|quest|un|anch)'"
    r"(?=[aeiouyhà-üœ\d])"
)
_TURKIC_SUFFIXES = re.compile(r"'\S*")
_NUMBER = re.compile(r"[\d.,]+(?:st|nd|rd|th|er|re|[eè]me|[年月日년월일])?")
_HAN_CHARACTER = (
    "[\u2e80-\u2fdf々〇〡-〩〸-〻\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)
_HAN, _HAN_RUN = re.compile(_HAN_CHARACTER), re.compile(_HAN_CHARACTER + "+")
_CHARACTER_SIZES = 1 + np.searchsorted([0xC0, 0xE0, 0xF0], np.arange(256), "right")  # by first byte


class ScanResult(NamedTuple):
    """The tokens of some texts, and the counts collected during tokenization."""

    tokens: Tokens
    dropped: Counter[str]  # tokens, by reason
    statistics: LanguageStatistics


def extract_version_1_words(texts: Texts, han_pattern: str) -> Tokens:
    """Extract matches of `han_pattern`, and runs of two or more letters, marks and digits.

    A run must not start with a digit. Replacing all other text with spaces is faster than
    extracting the matches.
    """
    fragments = Tokens.from_texts(texts, _VERSION_1_MAP)
    if isinstance(texts, Strings) and fragments.words.utf8.max(initial=0) < 128:  # ASCII only
        first_bytes = fragments.words.utf8[fragments.words.starts[:-1]]
        is_word = (fragments.words.sizes > 1) & (first_bytes > ord("9"))
        return fragments.keep_words(np.flatnonzero(is_word))
    import polars as pl  # slow to import

    # Each fragment gets a line, with a tab on either side.
    lines = pl.Series([b"\t" + fragments.words.join_terminated(b"\t\n\t")]).cast(pl.String)
    lines = lines.str.replace_all("\xad", "", literal=True).str.normalize("NFKC").str.to_lowercase()
    for pattern, replacement in [
        (r"[^\p{L}\p{M}\p{Nd}\p{Han}\t\n]+", "  "),
        (han_pattern, "  $0  "),  # two spaces: the last pattern consumes the one after a match
        (r"[\t ][\p{M}--\p{Han}]+", " "),
        (r"[\t ](\p{Nd}\S*|[\p{L}--\p{Han}])[\t ]", " "),
    ]:
        lines = lines.str.replace_all(pattern, replacement)
    return fragments.replace_words(Strings.from_lines(lines.cast(pl.Binary).item()))


def _find_digit_separators(texts: Strings, punctuation: np.ndarray, character: str) -> np.ndarray:
    """Return the byte offsets at which `character` lies between two ASCII digits of one text."""
    positions = select_positions(texts.utf8, punctuation, digits, character, digits, shift=-1)
    following_starts = texts.starts[texts.starts.searchsorted(positions)]
    return positions[following_starts > positions + 1]


def _rewrite_strings(
    strings: Strings, byte_mask: np.ndarray, rewrite: Callable[[bytes, bool], bytes], option: bool
) -> Strings:
    """Apply `rewrite(lines, option)` to the strings that have a byte in `byte_mask`.

    `strings` may be overwritten.
    """
    if not byte_mask.any():
        return strings
    indices = np.flatnonzero(np.logical_or.reduceat(byte_mask, strings.starts[:-1]))
    lines = Strings.from_lines(rewrite(strings.take(indices).join_terminated(b"\n"), option))
    lines.utf8[lines.starts[1:] - 1] = ord(" ")  # a later rewrite needs one line for each string
    starts, sizes = strings.starts[indices], strings.sizes[indices]
    if 8 * len(indices) < strings.size and (lines.sizes - 1 <= sizes).all():  # faster in place
        strings.utf8[concatenate_ranges(starts, sizes)] = ord(" ")
        content = np.delete(lines.utf8, lines.starts[1:] - 1)
        strings.utf8[concatenate_ranges(starts, lines.sizes - 1)] = content
        return strings
    sources = np.arange(strings.size)
    sources[indices] = strings.size + np.arange(len(indices))
    return Strings.concatenate([strings, lines]).take(sources)


def _normalize_lines(lines: bytes, is_turkic: bool) -> bytes:
    """Apply NFKC and lower-casing, and replace word separators with spaces."""
    import polars as pl  # slow to import

    text = pl.Series([b"\n" + lines]).cast(pl.String)
    for pattern, replacement in (_INVISIBLE, ""), (_SYMBOLS, " "), (f"[{APOSTROPHES[2:]}]", "'"):
        text = text.str.replace_all(pattern, replacement)
    # NFKC splits the vowel AM of Thai and of Lao in two.
    replacements = {"İ": "i", "\u0e4d\u0e32": "\u0e33", "\u0ecd\u0eb2": "\u0eb3"}
    replacements |= {"I": "ı"} if is_turkic else {}
    text = text.str.normalize("NFKC").str.replace_many(replacements)
    text = text.str.replace_all(_SEPARATORS, " ").str.to_lowercase()
    text = text.str.replace_all(r"([\n '·])[\p{M}--\p{Han}]+", "$1")
    return text.cast(pl.Binary).item()[1:]


def _resolve_apostrophes(lines: bytes, is_turkic: bool) -> bytes:
    """Keep won't, o'clock and col·lecció intact; remove quotes, 's, 'll, l' and Turkic suffixes."""
    text = _OUTER_PUNCTUATION.sub(" ", lines.decode())
    if is_turkic:
        return _TURKIC_SUFFIXES.sub("", text).encode()
    return _ELISIONS.sub("", _ENGLISH_CLITICS.sub("", text)).encode()


def _split_han(lines: bytes, segments: bool) -> bytes:
    """Put spaces around each Chinese word if `segments` is true, or else each Han character."""
    segment = languages.get_chinese_segmenter() if segments else list
    return _HAN_RUN.sub(lambda run: f" {' '.join(segment(run[0]))} ", lines.decode()).encode()


def _classify_words(words: Strings, keeps_han: bool) -> dict[str, np.ndarray]:
    """Return a mask of the words to drop for each reason."""
    starts = words.starts[:-1]
    first_sizes = _CHARACTER_SIZES[first_bytes := words.utf8[starts]]
    is_number, is_single = first_bytes <= ord("9"), words.sizes == first_sizes
    # Other scripts' digits, and Han characters, begin at U+0660.
    indices, initials = np.flatnonzero(first_bytes >= 0xD9), StringSet()
    first_indices = initials.add(words.take_spans(starts[indices], (starts + first_sizes)[indices]))
    characters = initials.strings.decode_all()
    is_number[indices] = np.array([c.isdecimal() for c in characters], bool)[first_indices]
    if keeps_han:
        is_single[indices] &= np.array([not _HAN.match(c) for c in characters], bool)[first_indices]
    if len(indices := np.flatnonzero(is_number)):
        candidates = words.take(indices)
        indices = indices[np.maximum.reduceat(candidates.utf8, candidates.starts[:-1]) > ord("9")]
        lines = words.take(indices).join_terminated(b"\n").decode().split()
        is_number[indices] = list(map(bool, map(_NUMBER.fullmatch, lines)))
    return {NUMBERS: is_number, SINGLE_CHARACTERS: is_single & ~is_number}


def scan_words(texts: Texts, is_turkic: bool, segments: bool, presegmented: bool) -> ScanResult:
    """Tokenize by the rules of version 2, which docs/reference/tokenization.md states."""
    if isinstance(texts, Tokens):
        scan = scan_words(to_strings(texts), is_turkic, segments, presegmented)
        if texts.documents.weights is None and texts.documents.marks is None:
            return scan
        words, word_parts = scan_words(texts.words, is_turkic, segments, presegmented).tokens
        return scan._replace(tokens=Tokens(words, texts.documents.expand_words(word_parts)))
    clean, dropped, punctuation, *_ = remove_markup(texts)
    for character, placeholder in _DIGIT_SEPARATORS.items():
        clean.utf8[_find_digit_separators(clean, punctuation, character)] = placeholder
    fragments, documents = Tokens.from_texts(clean, _TURKIC_MAP if is_turkic else _BYTE_MAP)
    fragment_counts = documents.count_words(fragments.size)[:, 0]

    is_unicode = (fragments.utf8 > 127) | (fragments.utf8 == ord("I"))
    fragments = _rewrite_strings(fragments, is_unicode, _normalize_lines, is_turkic)
    is_inner = fragments.utf8 == ord("'")
    is_inner[1:] |= (fragments.utf8[:-1] == 0xC2) & (fragments.utf8[1:] == 0xB7)  # the middle dot
    fragments = _rewrite_strings(fragments, is_inner, _resolve_apostrophes, is_turkic)
    cjk_counts = count_cjk(fragments, fragment_counts)
    if not presegmented:
        fragments = _rewrite_strings(fragments, fragments.utf8 >= 0xE2, _split_han, segments)

    parts = Tokens.from_texts(fragments)  # a document for each fragment
    weights = np.repeat(fragment_counts, parts.documents.lengths)
    counts = np.bincount(parts.documents.words, weights, parts.words.size).astype(np.int64)
    token_count = int(fragment_counts.sum())
    statistics = LanguageStatistics.from_counts(parts.words, counts, token_count, cjk_counts)
    is_kept = np.ones(parts.words.size, bool)
    for reason, mask in _classify_words(parts.words, keeps_han=not segments).items():
        dropped[reason] = int(counts[mask].sum())
        is_kept &= ~mask
    words, kept_parts = parts.keep_words(np.flatnonzero(is_kept))
    documents = documents.expand_words(kept_parts, int(counts[is_kept].sum()))
    return ScanResult(Tokens(words, documents), +dropped, statistics)
