"""A search index, loaded into memory except for the texts."""

import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from scipy import sparse

from topicmill.analysis.search.index_file import INDEX_FORMAT, hash_model, make_word_bags
from topicmill.common.checksums import PinnedFile
from topicmill.common.errors import TopicmillError
from topicmill.corpus.readers.field_names import normalize_name
from topicmill.corpus.string_dataset import read_strings
from topicmill.corpus.tokens import Documents, Tokens
from topicmill.corpus.vocabulary import StringIndex
from topicmill.kernels.ragged import compute_offsets
from topicmill.kernels.text.postings import compute_unit_weights
from topicmill.kernels.text.string_set import StringSet
from topicmill.models.base import TopicModel

RESIDUAL_LEVELS = 64
# Counts are float16, so 1 + ln(count) is a table lookup by the count's bit pattern.
_COUNTS = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)  # finite values
_TF_TABLE = np.resize(np.log(np.maximum(_COUNTS, 1)) + np.minimum(_COUNTS, 1), 1 << 16)


def _read_ragged_array(group: h5py.Group, width: int) -> Documents:
    starts = compute_offsets(group["sizes"][:])
    ids = group["numbers"][:].astype(np.uint32, copy=False)
    if starts[-1] != len(ids) or (len(ids) and ids.max() >= width):
        raise ValueError("list sizes or ids are out of range")  # kernels do not check bounds
    weights = group["weights"][:] if "weights" in group else None
    return Documents(starts, ids, weights)


def _read_tokens(group: h5py.Group) -> Tokens:
    words = read_strings(group["vocabulary"])
    return Tokens(words, _read_ragged_array(group, words.size))


def to_csr_matrix(rows: Documents, width: int) -> sparse.csr_array:
    starts, words = rows.starts, rows.words.astype(np.uint32, copy=False).view(np.int32)
    arrays = rows.token_weights, words, starts.astype(np.int32) if len(words) < 2**31 else starts
    return sparse.csr_array(arrays, (rows.size, width))


class ColumnReader:
    """Column access to a CSR matrix. The full transpose is deferred until the second call."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self._matrix, self._was_read = matrix, False

    @cached_property
    def _transposed(self) -> sparse.csc_array:
        return self._matrix.tocsc()

    def get_columns(self, columns: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Return an iterator over the row indices and the values of each of `columns`."""
        if self._was_read:
            csc = self._transposed
        else:
            csc, columns = self._matrix[:, columns].tocsc(), np.arange(len(columns))
        self._was_read = True
        spans = map(slice, csc.indptr[columns], csc.indptr[columns + 1])
        return ((csc.indices[span], csc.data[span]) for span in spans)


class TopicProportions:
    """The documents' θ at one level."""

    def __init__(self, group: h5py.Group, model: TopicModel) -> None:
        self.model, self._residual_scales = model, group["rest"][:]
        self.main_topics = to_csr_matrix(_read_ragged_array(group, model.n_topics), model.n_topics)
        self.by_topic = ColumnReader(self.main_topics)

    @cached_property
    def squared_norms(self) -> np.ndarray:
        """Each document's approximate Σ θ²."""
        main, n_topics = self.main_topics, self.model.n_topics
        squared = sparse.csr_array((main.data**2, main.indices, main.indptr), main.shape)
        return np.maximum(squared @ np.ones(n_topics, np.float32), np.float32(1 / n_topics))

    @cached_property
    def residuals(self) -> tuple[np.ndarray, np.ndarray]:
        """θ without main topics at RESIDUAL_LEVELS quantized scales, and each document's level."""
        roots = np.sqrt(np.minimum(self._residual_scales, 1))
        scales = np.linspace(0, 1, RESIDUAL_LEVELS) ** 2
        rows = np.outer(scales, self.model.prior).astype(np.float32)
        return rows, np.rint(roots * (RESIDUAL_LEVELS - 1)).astype(np.intp)

    def get_dense_rows(self, doc_ids: np.ndarray) -> np.ndarray:
        main = self.main_topics[doc_ids].toarray()
        residuals = np.outer(self._residual_scales[doc_ids], self.model.prior.astype(np.float32))
        return np.where(main > 0, main, residuals)

    def get_topic_documents(self, topic: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the documents that have `topic` as a main topic, and its proportion in each."""
        return next(self.by_topic.get_columns(np.array([topic])))


class TermVectors:
    """The documents' unit-length TF-IDF vectors, with term frequency 1 + ln(count)."""

    def __init__(self, tokens: Tokens) -> None:
        self.words, self.bags = StringSet(tokens.words), tokens.documents
        self.document_frequencies = self.bags.count_words(tokens.words.size)[:, 1]
        inverse_frequencies = (1 + self.bags.size) / (1 + self.document_frequencies)
        self.idf = (np.log(inverse_frequencies) + 1).astype(np.float32)

    def _compute_tf_idf(self, bags: Documents) -> sparse.csr_array:
        bits = bags.token_weights.astype(np.float16, copy=False).view(np.uint16)
        weights = np.empty(len(bits), np.float32)
        compute_unit_weights(bags.starts, bags.words, bits, _TF_TABLE, self.idf, weights)
        return to_csr_matrix(bags._replace(weights=weights), self.words.size)

    @cached_property
    def vectors(self) -> sparse.csr_array:
        return self._compute_tf_idf(self.bags)

    @cached_property
    def by_word(self) -> ColumnReader:
        return ColumnReader(self.vectors)

    def vectorize_tokens(self, tokens: Tokens) -> sparse.csr_array:
        words, bags = make_word_bags(tokens)
        return self._compute_tf_idf(bags.remap_words(self.words.find(words)))


class SearchIndex:
    def __init__(self, path: Path, model: TopicModel) -> None:
        self.path, self.model = path, model
        self._file = PinnedFile(path)
        with INDEX_FORMAT.open(self._file) as file:
            self.metadata: dict[str, Any] = json.loads(file.attrs["about"])
            if self.metadata["model"] != hash_model(model):
                raise TopicmillError(
                    f"{path}: is the index of another model; rebuild it with `index`"
                )
            self.ids = read_strings(file["ids"])
            self.titles = read_strings(file["titles"])
            self.lengths, self._text_starts = file["lengths"][:], file["texts/starts"][:]
            self.terms = TermVectors(_read_tokens(file["terms"]))
            self.fields = {
                name: _read_tokens(file[f"fields/{n}"])
                for n, name in enumerate(self.metadata["fields"])
            }
            self.levels = [
                TopicProportions(file[f"levels/{n}"], level) for n, level in enumerate(model.levels)
            ]
        self.size = self.ids.size

    def read_texts(self, doc_ids: Iterable[int], max_bytes: int) -> list[str]:
        """Return the first `max_bytes` bytes of each document's text."""
        with INDEX_FORMAT.open(self._file) as file:
            utf8, spans = file["texts/utf8"], (self._text_starts[d : d + 2] for d in doc_ids)
            prefixes = (utf8[start : min(end, start + max_bytes)] for start, end in spans)
            return [prefix.tobytes().decode(errors="ignore") for prefix in prefixes]

    @cached_property
    def id_index(self) -> StringIndex:
        return StringIndex(self.ids)

    def get_field(self, name: str) -> Tokens:
        for field_name, tokens in self.fields.items():
            if normalize_name(field_name) == normalize_name(name) and len(tokens.documents.words):
                return tokens
        raise TopicmillError(
            f"{self.path}: no document has the field {name!r}; pass it to `index` with --field"
        )

    def match_documents(self, tokens: Tokens, mask: np.ndarray) -> np.ndarray:
        """Return a mask of the documents that have any of the `tokens` that `mask` selects."""
        return np.diff(compute_offsets(mask[tokens.documents.words])[tokens.documents.starts]) > 0
