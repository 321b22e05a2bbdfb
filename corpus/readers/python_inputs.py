"""Classifying the objects that a Python caller passes as documents."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy import sparse

from topicmill.corpus.readers.in_memory import InMemoryDocuments, to_paths
from topicmill.corpus.readers.reader import Inputs

TEXT_INPUT_MESSAGE = (
    "the model was trained on word ids, such as the columns of a matrix without names, so it cannot"
    " read text; pass counts with the same ids, or train on the text"
)
MATRIX_INPUT_MESSAGE = "the model was fitted to text, so a matrix needs words as its column names"
_SAMPLE_SIZE = 100


def is_matrix(documents: Any) -> bool:
    """Return whether `documents` is a matrix of counts, rather than text."""
    if sparse.issparse(documents):
        return True
    if hasattr(documents, "columns"):
        return all(
            t.is_numeric() if hasattr(t, "is_numeric") else t.kind in "iufbc"
            for t in documents.dtypes
        )
    if not isinstance(documents, list | tuple) and not hasattr(documents, "__array__"):
        return False
    rows = documents if isinstance(documents, list | tuple) else np.asarray(documents)
    if isinstance(rows, np.ndarray) and rows.dtype.kind != "O":
        return rows.dtype.kind in "iufbc"
    first = _get_first_token(rows[:_SAMPLE_SIZE])
    return not isinstance(first, str) and not _is_pair(first)


def _get_first_token(documents: Iterable[Any]) -> Any:
    rows = (row for row in documents if isinstance(row, list | tuple | np.ndarray))
    return next((cell for row in rows for cell in row[:1]), "")


def _is_pair(item: Any) -> bool:
    return (
        isinstance(item, list | tuple)
        and len(item) == 2
        and isinstance(item[0], Integral | str)
        and isinstance(item[1], Real)
    )


def _convert_bags(bags: Iterable[Any]) -> InMemoryDocuments:
    """Convert gensim's lists of (word id, count) pairs. A word is accepted instead of its id."""
    columns, indices, counts, starts = dict[str, int](), list[int](), list[float](), [0]
    for index, bag in enumerate(bags):
        if not isinstance(bag, list | tuple) or not all(map(_is_pair, bag)):
            raise TypeError(f"expected document {index} as a list of (word id, count) pairs")
        indices += (columns.setdefault(str(word), len(columns)) for word, _ in bag)
        counts += (count for _, count in bag)
        starts.append(len(indices))
    matrix = sparse.csr_array((counts, indices, starts), (len(starts) - 1, len(columns)), float)
    return InMemoryDocuments(matrix, list(columns))


def convert_documents(documents: Any) -> Inputs:
    """Return the reader's input for anything but a matrix. An iterator is consumed only once."""
    if paths := to_paths(documents):
        return paths
    if isinstance(documents, Mapping):  # iterating over it would yield its keys as the texts
        raise TypeError("expected a list of texts or records, or a data frame, not one dict")
    if hasattr(documents, "columns"):
        return InMemoryDocuments(documents)
    if isinstance(documents, np.ndarray) and documents.shape[1:] == (1,):
        documents = documents[:, 0]
    iterator: Iterator[Any] = iter(documents)
    sample = list(islice(iterator, _SAMPLE_SIZE))
    convert = _convert_bags if _is_pair(_get_first_token(sample)) else InMemoryDocuments
    return convert(chain(sample, iterator))


def convert_matrix(matrix: Any, accepts_word_ids: bool) -> InMemoryDocuments:
    """Return the reader's input for counts. Words are the column names, or else the indices."""
    names = list(getattr(matrix, "columns", ()))
    counts = sparse.csr_array(matrix if sparse.issparse(matrix) else np.asarray(matrix, float))
    if counts.ndim != 2:
        raise TypeError("expected a list of texts, or a matrix of counts with two dimensions")
    if not names or not all(isinstance(name, str) for name in names):
        if not accepts_word_ids:
            raise ValueError(MATRIX_INPUT_MESSAGE)
        names = list(map(str, range(counts.shape[1])))
    return InMemoryDocuments(counts, names)


def are_word_ids(words: Iterable[str]) -> bool:
    """Return whether a vocabulary consists of numbers only."""
    return all(map(str.isdecimal, words))
