"""The vocabulary files of bag-of-words corpora that refer to words by number."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.corpus.readers.lines import (
    COMPRESSION_SUFFIXES,
    InputFile,
    read_numbered_lines,
    strip_compression_suffix,
)
from topicmill.corpus.settings import TEXT
from topicmill.corpus.tokens import Batch, Documents, Tokens
from topicmill.kernels.text.strings import Strings

_NUMBERED = re.compile(r"(\d{1,15})\t([^\t]+)(\t[\d.]+)?")  # as LightLDA and gensim write them


@dataclass(frozen=True)
class WordList:
    path: Path
    numbers: np.ndarray  # sorted, as the corpus file numbers the words
    words: Strings
    is_numbered: bool = False  # whether the vocabulary file has explicit numbers
    modalities: dict[str, np.ndarray] = field(default_factory=dict)  # a mask of `words` for each

    def find_indices(self, numbers: np.ndarray) -> np.ndarray:
        """Return the index in `words` of each word number, or -1 if it is unknown."""
        indices = np.minimum(self.numbers.searchsorted(numbers), len(self.numbers) - 1)
        return np.where(self.numbers[indices] == numbers, indices, -1)

    def is_transposed(self, rows: float, columns: float) -> int:
        """Return 1 if a matrix of this shape is words × documents, and otherwise 0."""
        return int(rows == self.words.size != columns)

    def make_tokens(self, documents: Documents) -> Tokens:
        return Tokens.from_words(*Tokens(self.words, documents).drop_unused_words())

    def create_batch(self, ids: Strings, documents: Documents, skipped: Mapping[str, int]) -> Batch:
        """Divide the tokens of `documents` among the modalities of their words."""
        if not self.modalities:
            return Batch(ids, self.make_tokens(documents), {}, skipped)
        fields = {
            name: self.make_tokens(documents.filter_tokens(mask[documents.words]))
            for name, mask in self.modalities.items()
        }
        return Batch(ids, fields.pop(TEXT, Tokens.create_empty(ids.size)), fields, skipped)


def _split_modalities(lines: list[str], text_field: str) -> tuple[list[str], dict[str, np.ndarray]]:
    """Return the words, and a mask for each modality if the lines are BigARTM's `token class`."""
    rows = [line.split() for line in lines]
    names = [row[1] if len(row) > 1 else "@default_class" for row in rows]
    declared = {row[1] for row in rows if len(row) > 1}
    has_classes = any(name.startswith("@") for name in declared) or (
        text_field in declared and min(map(len, rows)) == 2  # otherwise they are phrases
    )
    if not has_classes or max(map(len, rows)) > 2:
        return ["_".join(row) for row in rows], {}
    text_names = {text_field, "@default_class"} if text_field == TEXT else {text_field}
    classes = np.array([TEXT if name in text_names else name for name in names])
    return [row[0] for row in rows], {str(name): classes == name for name in np.unique(classes)}


def find_word_list(corpus_path: Path) -> Path | None:
    """Return the vocabulary file next to `corpus_path` that has a conventional name, or None."""
    base_path = strip_compression_suffix(corpus_path)
    is_uci = base_path.name.lower().startswith("docword")
    names = [re.sub("(?i)^docword", "vocab", base_path.name)] if is_uci else []
    names += [base_path.stem + suffix for suffix in (".vocab.txt", ".vocab", ".word_id.dict")]
    names += [f"{base_path.name}.vocab", "vocab.txt"]
    suffixes = "", *COMPRESSION_SUFFIXES
    paths = (corpus_path.with_name(name + suffix) for name in names for suffix in suffixes)
    return next(filter(Path.is_file, paths), None)


def read_word_list(
    file: InputFile, vocabulary_path: Path | None, first_number: int, text_field: str = TEXT
) -> WordList:
    """Read the vocabulary of `file`. Its words count from `first_number`, a vocabulary's from 0."""
    if not (path := vocabulary_path or find_word_list(file.path)):
        cause = "its words are numbers; specify the vocabulary file with --vocabulary"
        raise file.create_error("", cause)
    words = [line.strip() for _, line in read_numbered_lines(path, file.encoding)]
    while words and not words[-1]:
        words.pop()
    if not words:
        raise TopicmillError(f"{path}: the vocabulary is empty")
    rows = [_NUMBERED.fullmatch(word) for word in words[words[0].isdecimal() :]]
    if is_numbered := bool(rows and all(rows)):  # gensim begins with the number of documents
        numbered = {int(row[1]): row[2] for row in rows if row}
    else:
        numbered = dict(enumerate(words))
    for number in (number for number, word in numbered.items() if not word):
        raise TopicmillError(f"{path}, line {number + 1}: blank, so word numbers are ambiguous")
    numbers = sorted(numbered)
    words, modalities = _split_modalities([numbered[number] for number in numbers], text_field)
    bag_numbers = np.array(numbers, np.float64) + first_number
    return WordList(path, bag_numbers, Strings.from_iterable(words), is_numbered, modalities)
