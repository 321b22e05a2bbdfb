"""The character offsets of tokens and sentences within their texts."""

import unicodedata
from typing import NamedTuple

import numpy as np

from topicmill.corpus.settings import TEXT
from topicmill.corpus.text.markup import remove_markup
from topicmill.corpus.text.sentences import split_sentences
from topicmill.corpus.text.tokenizer import Tokenizer
from topicmill.corpus.text.word_rules import APOSTROPHES
from topicmill.corpus.tokens import Documents, Tokens
from topicmill.corpus.vocabulary import Vocabulary
from topicmill.kernels.text.strings import Strings


class TokenSpans(NamedTuple):
    """In-vocabulary tokens and their character offsets.

    A token's mark is the 1-based index of its sentence among the sentences of all the texts.
    """

    documents: Documents
    lengths: np.ndarray  # of the texts, in characters
    begins: np.ndarray
    ends: np.ndarray
    sentence_begins: np.ndarray  # of each token's sentence


def _is_word_character(character: str, tokenizer: Tokenizer) -> bool:
    if tokenizer.pretokenized:
        return character not in "\0\t\n\v\f\r "
    if tokenizer.version > 1 and unicodedata.category(character) in ("Cf", "Cn"):
        return character != "\u200b"  # most are invisible, and ignored
    categories = (unicodedata.category(c)[0] for c in unicodedata.normalize("NFKC", character))
    return character == "\xad" or any(category in "LMN" for category in categories)


def _find_word_runs(
    text: str, text_starts: np.ndarray, tokenizer: Tokenizer
) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and ends of the runs of word characters, split at `text_starts`."""
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    table = np.bincount(codes[codes > 127], minlength=128) > 0
    table[:128] = True
    table[table] = [_is_word_character(chr(code), tokenizer) for code in np.flatnonzero(table)]
    in_word = table.take(codes)
    if tokenizer.version > 1:  # punctuation that may be inside a word: won't, col·lecció, 2.4GHz
        middle, is_digit = codes[1:-1], codes - ord("0") < 10
        is_apostrophe = np.isin(middle, [*map(ord, APOSTROPHES + "·")])
        is_separator = ((middle == ord(".")) | (middle == ord(","))) & is_digit[:-2] & is_digit[2:]
        in_word[1:-1] |= (is_apostrophe & in_word[:-2] & in_word[2:]) | is_separator
    is_joined = np.append(False, np.append(in_word[:-1] & in_word[1:], False))[: len(codes) + 1]
    is_joined[text_starts] = False
    return np.flatnonzero(in_word & ~is_joined[:-1]), np.flatnonzero(in_word & ~is_joined[1:]) + 1


def _locate_tokens(
    tokenizer: Tokenizer, text: str, runs: Strings, begins: np.ndarray, ends: np.ndarray
) -> tuple[Tokens, np.ndarray, np.ndarray]:
    """Tokenize each run, and return the tokens with their start and end offsets.

    A token that is only part of its run, as in Chinese, is located by substring search.
    """
    words, documents = tokens = tokenizer.split_words(runs)
    run_indices = documents.document_indices
    begins, ends = begins[run_indices], ends[run_indices]
    is_partial = documents.lengths[run_indices] > 1
    if not tokenizer.reduce:
        is_partial |= words.sizes[documents.words] != runs.sizes[run_indices]
    strings, cursor = words.decode_all() if is_partial.any() else [], 0
    for token in np.flatnonzero(is_partial).tolist():
        word, cursor = strings[documents.words[token]], max(cursor, begins[token])
        window = text[cursor : min(ends[token], cursor + len(word) + 1000)]
        if (offset := window.lower().find(word)) >= 0:
            cursor = min(cursor + offset + len(word), ends[token])
            begins[token], ends[token] = max(cursor - len(word), begins[token]), cursor
    return tokens, begins, ends


def _get_character_offsets(texts: Strings) -> np.ndarray:
    """Return the byte offset of each character, and then the number of bytes."""
    return np.append(np.flatnonzero(texts.utf8 & 0xC0 != 0x80), len(texts.utf8))


def find_token_spans(vocabulary: Vocabulary, texts: Strings) -> TokenSpans:
    """Tokenize `texts`, and locate the tokens that are in `vocabulary`."""
    tokenizer = vocabulary.tokenizer
    clean = remove_markup(texts) if tokenizer.version > 1 else None
    scanned = clean.texts if clean else texts
    text, byte_offsets = scanned.utf8.tobytes().decode(), _get_character_offsets(scanned)
    text_starts = byte_offsets.searchsorted(scanned.starts)
    begins, ends = _find_word_runs(text, text_starts, tokenizer)
    runs = scanned.take_spans(byte_offsets[begins], byte_offsets[ends])
    first_runs = begins.searchsorted(text_starts)
    (words, documents), begins, ends = _locate_tokens(tokenizer, text, runs, begins, ends)
    if clean and len(clean.entity_ends):  # decoding entities shifted the offsets
        source_bytes = [clean.get_source_offsets(byte_offsets[array]) for array in (begins, ends)]
        byte_offsets = _get_character_offsets(texts)
        begins, ends, text_starts = map(byte_offsets.searchsorted, (*source_bytes, texts.starts))
    numbered = documents._replace(marks=np.arange(len(documents.words), dtype=np.uint32))
    joined = tokenizer.apply_phrases(Tokens(words, numbered.merge_documents(first_runs)))[TEXT]
    first_tokens = joined.documents.token_marks  # a phrase has its first word's mark
    last_tokens = np.zeros(len(documents.words), np.int64)
    last_tokens[first_tokens] = np.append(first_tokens, len(last_tokens))[1:] - 1
    encoded = vocabulary.encode_tokens(joined)
    begins, ends = begins[encoded.token_marks], ends[last_tokens[encoded.token_marks]]
    sentence_starts = byte_offsets.searchsorted(split_sentences(texts)[0].starts)
    marks = sentence_starts.searchsorted(begins, "right")
    origins = text_starts[encoded.document_indices]
    offsets = (array - origins for array in (begins, ends, sentence_starts[marks - 1]))
    encoded = encoded._replace(marks=marks.astype(np.uint32))
    return TokenSpans(encoded, np.diff(text_starts), *offsets)
