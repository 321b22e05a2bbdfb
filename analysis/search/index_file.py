"""Writing a search index: each document's topics, words, fields and text.

See docs/reference/files.md.
"""

import hashlib
import json
import secrets
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from topicmill.common.hdf5 import AppendableDataset, FileFormat
from topicmill.corpus.settings import TITLE_FIELD
from topicmill.corpus.string_dataset import StringDataset
from topicmill.corpus.tokens import Batch, Documents, Tokens, to_strings
from topicmill.kernels.em.bags import make_bags
from topicmill.kernels.ragged import compute_offsets
from topicmill.kernels.text.string_set import StringSet
from topicmill.kernels.text.strings import Strings
from topicmill.models.base import TopicModel
from topicmill.models.source import EncodedDocumentSource

INDEX_FORMAT = FileFormat("topicmill index", 2)
_CHUNK_SIZE = 1 << 14
# A topic is stored if √θ exceeds the square root of its scaled prior by more than MIN_ROOT_GAP.
MIN_ROOT_GAP = 0.01
MAX_DENSE_TOPICS = 300
MAX_STORED_TOPICS = 64  # per document, if the model has more than MAX_DENSE_TOPICS


def hash_model(model: TopicModel) -> str:
    content = json.dumps(model.training).encode() + model.topic_sizes.tobytes()
    return hashlib.sha256(content).hexdigest()


class SparseProportions(NamedTuple):
    """θ as each document's main topics. Any other topic has `residual_scales` × its prior."""

    main: Documents
    residual_scales: np.ndarray

    @classmethod
    def from_documents(cls, model: TopicModel, documents: Documents) -> "SparseProportions":
        if model.n_topics <= MAX_DENSE_TOPICS:
            proportions = model.infer_topics(documents, None, 1).proportions
            topics = np.broadcast_to(np.arange(model.n_topics), proportions.shape)
            prior = model.prior.astype(np.float32)
        else:
            topics, proportions, *_ = model.infer_topics(documents, MAX_STORED_TOPICS, 1)
            prior = model.prior[topics]
        residual_scales = (proportions / prior).min(axis=1, keepdims=True)
        is_main = np.sqrt(proportions) - np.sqrt(residual_scales * prior) > MIN_ROOT_GAP
        is_main[np.arange(len(is_main)), proportions.argmax(axis=1)] = True
        remaining_mass, remaining_prior = (
            1 - (matrix * is_main).sum(axis=1, dtype=float) for matrix in (proportions, prior)
        )
        residual_scales = np.maximum(remaining_mass, 0) / np.maximum(remaining_prior, 1e-6)
        starts = compute_offsets(is_main.sum(axis=1))
        main = Documents(starts, topics[is_main].astype(np.uint32), proportions[is_main])
        return cls(main, residual_scales.astype(np.float32))


def make_word_bags(tokens: Tokens) -> Tokens:
    words, documents = tokens
    bags = make_bags(documents, np.arange(documents.size), words.size)
    return Tokens(words, Documents(bags.starts, bags.rows, np.minimum(bags.weights, 60_000)))


class _RaggedWriter:
    """Appends a list of ids per document to an HDF5 group, with optional weights."""

    def __init__(self, group: h5py.Group, weight_dtype: type | None) -> None:
        self.group, self._sizes = group, AppendableDataset(group, "sizes", np.uint32, _CHUNK_SIZE)
        self._columns = [AppendableDataset(group, "numbers", np.uint32, 4 * _CHUNK_SIZE)]
        if weight_dtype:
            self._columns.append(AppendableDataset(group, "weights", weight_dtype, 4 * _CHUNK_SIZE))
        self.words = StringSet()

    def append(self, rows: Documents) -> None:
        self._sizes.append(rows.lengths)
        for column, values in zip(self._columns, (rows.words, rows.token_weights), strict=False):
            column.append(values)

    def append_tokens(self, tokens: Tokens) -> None:
        words, documents = tokens
        self.append(documents._replace(words=self.words.add(words)[documents.words]))


class _BatchEntries(NamedTuple):
    strings: dict[str, Strings]
    terms: Tokens
    fields: list[Tokens]
    levels: list[SparseProportions]
    lengths: np.ndarray


def _compute_entries(
    source: EncodedDocumentSource, fields: list[str], batch: Batch
) -> _BatchEntries:
    words, documents = source.tokenize_and_encode(batch)
    texts = to_strings(batch.get_modality(source.text_modality))
    strings = {"ids": batch.ids, "titles": to_strings(batch.get_field(TITLE_FIELD)), "texts": texts}
    date_field = source.input_settings.date_field
    field_tokens = [
        source.parse_dates(batch) if name == date_field else batch.get_field(name)
        for name in fields
    ]
    levels = [SparseProportions.from_documents(level, documents) for level in source.model.levels]
    return _BatchEntries(strings, make_word_bags(words), field_tokens, levels, documents.lengths)


def write_index(
    source: EncodedDocumentSource, path: Path, rebuild_options: dict[str, Any] | None
) -> None:
    """Write the index of `source`. For the training corpus, `rebuild_options` is not None."""
    model, settings = source.model, source.input_settings
    fields = [name for name in settings.metadata_fields if name not in settings.text_modality]
    with INDEX_FORMAT.create(path) as file:
        strings = {name: StringDataset(file, name) for name in ("ids", "titles", "texts")}
        terms = _RaggedWriter(file.create_group("terms"), np.float16)
        lengths = AppendableDataset(file, "lengths", np.uint32, _CHUNK_SIZE)
        field_writers = [
            _RaggedWriter(file.create_group(f"fields/{n}"), None) for n in range(len(fields))
        ]
        levels = [
            _RaggedWriter(file.create_group(f"levels/{n}"), np.float32)
            for n in range(len(model.levels))
        ]
        scale_datasets = [
            AppendableDataset(level.group, "rest", np.float32, _CHUNK_SIZE) for level in levels
        ]
        for entries in source.map_batches(lambda batch: _compute_entries(source, fields, batch)):
            for name, column in strings.items():
                column.append(entries.strings[name])
            terms.append_tokens(entries.terms)
            for writer, tokens in zip(field_writers, entries.fields, strict=True):
                writer.append_tokens(tokens)
            for level, scale_dataset, proportions in zip(
                levels, scale_datasets, entries.levels, strict=True
            ):
                level.append(proportions.main)
                scale_dataset.append(proportions.residual_scales)
            lengths.append(entries.lengths)
        for writer in terms, *field_writers:
            StringDataset(writer.group, "vocabulary").append(writer.words.strings)
        metadata = {
            "model": hash_model(model),
            "stamp": secrets.token_hex(8),
            "own": rebuild_options,
            "modality": source.text_modality,
            "fields": fields,
            "date_field": settings.date_field,
            "as_written": not source.is_packed,
        }
        file.attrs["about"] = json.dumps(metadata)
