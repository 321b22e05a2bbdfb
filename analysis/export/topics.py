"""Exporting a topic model for other tools: φ, pyLDAvis's input, and MALLET's state file."""

import gzip
from collections.abc import Callable
from typing import BinaryIO

import numpy as np
import polars as pl

from topicmill.analysis.export.spaced_words import UNICODE_SEPARATORS, escape_separators
from topicmill.analysis.export.tables import TableBatches, write_space_separated
from topicmill.analysis.infer import MAX_COLUMNS
from topicmill.analysis.segments import compute_token_posteriors
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.corpus.settings import TEXT
from topicmill.corpus.tokens import Documents
from topicmill.kernels.em.edges import WordOrder
from topicmill.kernels.ragged import split_by_size
from topicmill.models.base import TopicModel
from topicmill.models.gibbs.mallet_state import STATE_HEADER
from topicmill.models.source import EncodedDocumentSource

_MAX_BATCH_CELLS = 1 << 22
TopicAssigner = Callable[[range, Documents], np.ndarray]


def generate_phi_tables(model: TopicModel, modality: str) -> TableBatches:
    """Yield φ with one row per word, or above MAX_COLUMNS topics one per nonzero count."""
    counts = model.word_topic_counts(modality=modality)
    words = model.encoders[modality].word_set.strings
    inverse_totals, is_wide = model.inverse_totals[modality], model.n_topics <= MAX_COLUMNS
    row_costs = np.full(words.size, model.n_topics) if is_wide else 8 * np.diff(counts.indptr)
    for span in split_by_size(row_costs, _MAX_BATCH_CELLS):
        batch = counts[span.start : span.stop].astype(np.float32)
        if is_wide:
            phi = (batch.toarray() + np.float32(model.beta)) * inverse_totals
            yield {"word": words.take_range(span), "topic": phi}
        else:
            cells = batch.tocoo()
            phi = (cells.data + np.float32(model.beta)) * inverse_totals[cells.col]
            cell_words = words.take(span.start + cells.row)
            yield {"word": cell_words, "topic": cells.col, "probability": phi}


def generate_pyldavis_tables(source: EncodedDocumentSource, threads: int | None) -> TableBatches:
    """Yield the arguments of `pyLDAvis.prepare`, which rejects empty documents and zeros."""
    model, counts = source.model, source.model.word_topic_counts().tocsc()
    yield {"sort_topics": np.array(False), "start_index": np.array(0)}  # keep the topic numbers
    yield {"vocab": model.encoders[TEXT].word_set.strings, "term_frequency": counts.sum(axis=1)}
    for span in split_by_size(np.full(model.n_topics, counts.shape[0]), _MAX_BATCH_CELLS):
        rows = counts[:, span.start : span.stop].toarray().T.astype(float) + (model.beta or 1e-10)
        yield {"topic_term_dists": rows / rows.sum(axis=1, keepdims=True)}
    for _, documents in source.iterate_encoded_batches(model.n_topics):
        lengths = documents.filter_tokens(documents.words < counts.shape[0]).lengths
        proportions = model.infer_topics(documents, None, threads).proportions
        thetas = proportions[lengths > 0].astype(float) + 1e-10
        yield {
            "doc_topic_dists": thetas / thetas.sum(axis=1, keepdims=True),
            "doc_lengths": lengths[lengths > 0],
        }


def create_topic_assigner(model: TopicModel, threads: int | None) -> TopicAssigner:
    """Return a function that assigns each token its most probable topic under the inferred θ."""

    def assign_topics(_: range, documents: Documents) -> np.ndarray:
        thetas, batches = model.infer_topics(documents, None, threads).proportions, []
        for span in split_by_size(documents.lengths + 1, _MAX_BATCH_CELLS // model.n_topics + 1):
            posteriors, edges = compute_token_posteriors(
                model, documents.take_range(span), thetas[span], WordOrder()
            )
            batches.append(posteriors.argmax(axis=1)[edges])
        return np.concatenate(batches)

    return assign_topics


def write_mallet_state(
    model: TopicModel, corpus: PackedCorpus, assign_topics: TopicAssigner, file: BinaryIO
) -> None:
    """Write a gzipped state file. Priors are positive, and word ids follow first occurrence."""
    alpha = " ".join(map(repr, np.maximum(model.alpha, 0.01 * (model.alpha <= 0)).tolist()))
    words = escape_separators(corpus.read_words(), UNICODE_SEPARATORS)
    type_indices = np.full(len(words), -1)
    ranges = corpus.split_into_ranges(corpus.n_tokens * 4 // _MAX_BATCH_CELLS + 1)
    with gzip.GzipFile("", "wb", 1, file) as state:
        state.write(f"{STATE_HEADER}\n#alpha : {alpha} \n#beta : {model.beta or 0.01!r}\n".encode())
        for span in ranges:
            documents = corpus.read_documents([span])
            word_ids, first_indices = np.unique(documents.words, return_index=True)
            is_new = type_indices[word_ids] < 0
            new_ids = word_ids[is_new][first_indices[is_new].argsort()]
            type_indices[new_ids] = type_indices.max() + 1 + np.arange(len(new_ids))
            ids = pl.Series(corpus.read_ids(span).decode_all(), dtype=pl.String)
            doc_indices = documents.document_indices
            columns = {
                "doc": span.start + doc_indices,
                "source": ids.str.replace_all(f"{UNICODE_SEPARATORS}|^$", "_").gather(doc_indices),
                "pos": np.arange(len(doc_indices)) - documents.starts[doc_indices],
                "typeindex": type_indices[documents.words],
                "type": words.gather(documents.words),
                "topic": assign_topics(span, documents),
            }
            write_space_separated(pl.DataFrame(columns), state)
