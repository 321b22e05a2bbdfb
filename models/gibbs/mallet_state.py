"""Reading MALLET's state file as a model: its priors and the counts of its topic assignments."""

import re
from itertools import chain, islice

import numpy as np
from scipy import sparse

from topicmill.corpus.formats.item_lines import ItemLines, parse_numbers
from topicmill.corpus.readers.lines import InputFile, LineBlock
from topicmill.corpus.readers.short_rows import parse_number
from topicmill.corpus.settings import TEXT
from topicmill.corpus.text.tokenizer import Tokenizer
from topicmill.corpus.vocabulary import Vocabulary
from topicmill.kernels.text.string_set import StringSet
from topicmill.models.gibbs.model import LdaModel

STATE_HEADER = "#doc source pos typeindex type topic"


def _parse_priors(file: InputFile, lines: list[str]) -> list[np.ndarray]:
    priors = []
    for line_number, name in (2, "alpha"), (3, "beta"):
        line = lines[line_number - 1] if len(lines) >= line_number else ""
        match = re.match(rf"#{name} *:(.*)", line)
        priors.append(np.array(list(map(parse_number, match[1].split() if match else []))))
        if not (len(priors[-1]) and (priors[-1] > 0).all() and np.isfinite(priors[-1]).all()):
            raise file.create_error(
                f"line {line_number}", f"not MALLET's `#{name} :` with positive numbers"
            )
    return priors


def _parse_assignments(
    block: LineBlock, words: StringSet, n_topics: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return word ids and topics. They are the last two fields; the source may contain spaces."""
    items = ItemLines.from_block(block)
    token_lines = np.flatnonzero(items.lines + block.first_line > 3)
    for index in token_lines[items.documents.lengths[token_lines] < 6]:
        raise items.create_error(index, f"expected the fields of a token: {STATE_HEADER[1:]}")
    line_ends = items.documents.starts[token_lines + 1]
    word_fields, topic_fields = (items.documents.words[line_ends - offset] for offset in (2, 1))
    topics = parse_numbers(items.words.take(topic_fields))
    for index in token_lines[~np.isin(topics, np.arange(n_topics))]:
        raise items.create_error(index, f"the topic is not an integer from 0 to {n_topics - 1}")
    return words.add(items.words.take(word_fields)), topics.astype(np.int64)


def read_mallet_state(file: InputFile) -> LdaModel:
    path, words = file.path, StringSet()
    first_block = next(blocks := file.read_blocks())
    alpha, beta = _parse_priors(file, list(islice(file.read_lines(), 3)))
    counts = sparse.csr_array((0, len(alpha)), dtype=np.int64)
    for block in chain([first_block], blocks):
        coordinates = _parse_assignments(block, words, len(alpha))
        counts.resize(words.size, len(alpha))
        ones = np.ones(len(coordinates[0]), np.int64)
        counts += sparse.csr_array((ones, coordinates), counts.shape)
    if not words.size:
        raise file.create_error("", "has no tokens")
    order = np.argsort(-counts.sum(axis=1), stable=True)
    counts, sorted_words = counts[order], words.strings.take(order)
    # If the default tokenizer would change many of the tokens, treat input as pretokenized.
    tokenized = Tokenizer(False).tokenize_without_phrases(sorted_words).words
    is_preserved = StringSet(tokenized).find(sorted_words) >= 0
    tokenizer = Tokenizer(bool(np.average(is_preserved, weights=counts.sum(axis=1)) < 0.8))
    settings = {"model": "lda", "pretokenized": tokenizer.pretokenized}
    training = {"settings": settings, "corpus": None}
    encoders = {TEXT: Vocabulary(sorted_words.decode_all(), tokenizer)}
    return LdaModel(path, training, encoders, {}, {TEXT: counts}, float(beta[0]), alpha, counts)
