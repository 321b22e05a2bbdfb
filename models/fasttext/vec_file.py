"""Reading .vec files: a header with the word count and dimension, then one word per line."""

import re
from itertools import chain, islice
from pathlib import Path

import numpy as np
import polars as pl

from topicmill.common.errors import TopicmillError
from topicmill.corpus.readers.lines import InputFile
from topicmill.corpus.text.tokenizer import WHITESPACE_TOKENIZER
from topicmill.kernels.text.strings import Strings
from topicmill.models.fasttext.model import VectorModel, create_word_only_model

_BATCH_CELLS = 1 << 21  # parsed at once


def _parse_lines(
    path: Path, lines: list[tuple[int, str]], dim: int
) -> tuple[list[str], np.ndarray]:
    stripped = pl.col("line").str.strip_chars_end()
    fields = stripped.str.replace_all("\t", " ", literal=True).str.split(" ")
    values = fields.list.slice(1).cast(pl.List(pl.Float32), strict=False)
    frame = pl.LazyFrame({"line": [line for _, line in lines]})
    table = frame.select(word=fields.list.first(), values=values).collect(engine="streaming")
    is_invalid = table["values"].list.len().to_numpy() != dim
    if not is_invalid.any():
        vectors = table["values"].explode().to_numpy().reshape(-1, dim)
        is_invalid = ~np.isfinite(vectors).all(axis=1)
    if is_invalid.any():
        raise TopicmillError(
            f"{path}, line {lines[is_invalid.argmax()][0]}: expected a word and {dim:,} numbers;"
            " the file is truncated or does not contain word vectors"
        )
    return table["word"].to_list(), vectors


def read_vec(file: InputFile) -> VectorModel:
    """Read word vectors in text format. The header is optional, as GloVe's files have none."""
    path = file.path
    lines = (line for line in enumerate(file.read_lines(), 1) if not line[1].isspace())
    first_line = next(lines, (1, ""))
    if header := re.fullmatch(r"\s*([0-9]+)\s+([0-9]+)\s*", first_line[1]):
        dim = int(header[2])
    else:
        dim = len(first_line[1].split()) - 1
        lines = (line for line in chain([first_line], lines))
    words, vector_batches = [], []
    while dim > 0 and (batch := list(islice(lines, _BATCH_CELLS // dim + 1))):
        batch_words, vectors = _parse_lines(path, batch, dim)
        words += batch_words
        vector_batches.append(vectors)
    if header and len(words) != int(header[1]):
        cause = "truncated" if len(words) < int(header[1]) else "corrupt"
        raise TopicmillError(
            f"{path}: {cause}: it has {len(words):,} words, but its header declares {header[1]}"
        )
    if not words:
        raise TopicmillError(f"{path}: contains no word vectors")
    vectors = np.concatenate(vector_batches)
    return create_word_only_model(path, WHITESPACE_TOKENIZER, Strings.from_iterable(words), vectors)
