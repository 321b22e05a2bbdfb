"""Each token's topic, and each document's segments, as offsets into its text."""

import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from topicmill.common.errors import TopicmillError
from topicmill.corpus.settings import TEXT
from topicmill.corpus.text.spans import TokenSpans, find_token_spans
from topicmill.corpus.tokens import Batch, Documents, Tokens
from topicmill.kernels.em.bags import make_edges
from topicmill.kernels.em.edges import WordOrder, compute_edge_posteriors, make_edge_workspace
from topicmill.kernels.ragged import compute_offsets, split_by_size
from topicmill.kernels.simd import round_up_to_lanes
from topicmill.kernels.text.segments import find_segment_boundaries
from topicmill.kernels.text.strings import Strings
from topicmill.models.base import MAX_DENSE_CELLS, TopicModel
from topicmill.models.matrices import normalize_sums, sum_row_lists
from topicmill.models.settings import SegmentSettings
from topicmill.models.source import EncodedDocumentSource

MAX_SENTENCE_TOKENS = 50  # in-vocabulary tokens; a longer sentence can be split at its multiples
_MAX_CHUNK_CELLS = 1 << 22  # elements of p(t | d, w) per chunk, unless one document has more


class Segmentation(NamedTuple):
    """The tokens and segments of texts, as rows of (text index, start, end, topic)."""

    tokens: np.ndarray
    segments: np.ndarray
    proportions: np.ndarray  # for each segment, the proportion of its topic


def compute_token_posteriors(
    model: TopicModel, documents: Documents, thetas: np.ndarray, order: WordOrder
) -> tuple[np.ndarray, np.ndarray]:
    """Return p(t | d, edge) as SIMD-padded rows, and each token's edge index."""
    is_used = np.zeros(len(model.vocabulary), bool)
    is_used[documents.words] = True
    used_words, words = np.flatnonzero(is_used), compute_offsets(is_used)[documents.words]
    marks = documents.marks if model.tokenizer.sentences else None
    local_documents = Documents(documents.starts, words.astype(np.uint32), None, marks)
    edges = make_edges(local_documents, np.arange(local_documents.size), len(used_words))
    width = round_up_to_lanes(model.n_topics)
    posteriors = np.empty((len(edges.weights), width), np.float32)
    thetas = np.pad(thetas, ((0, 0), (0, width - model.n_topics)))
    compute_edge_posteriors(
        make_edge_workspace(edges, order, width), model.get_phi_rows(used_words), thetas, posteriors
    )
    return posteriors, np.repeat(
        np.arange(len(posteriors), dtype=np.int32), np.diff(edges.token_starts)
    )


def _find_sentence_starts(documents: Documents) -> np.ndarray:
    """Return the index of each sentence's first token, followed by the token count."""
    marks = documents.token_marks
    starts = np.flatnonzero(np.diff(marks, prepend=0))
    positions = np.arange(len(marks)) - np.repeat(starts, np.diff(starts, append=len(marks)))
    return np.append(np.flatnonzero(positions % MAX_SENTENCE_TOKENS == 0), len(marks))


def _find_segment_starts(
    documents: Documents, posteriors: np.ndarray, edges: np.ndarray, penalty: float
) -> np.ndarray:
    starts = _find_sentence_starts(documents)
    sizes = np.diff(starts).astype(np.float32)
    is_boundary = np.zeros(len(starts) - 1, bool)
    vectors = np.sqrt(normalize_sums(sum_row_lists(posteriors, starts, edges), 1))
    scratch = (
        np.zeros(posteriors.shape[1], np.float32),
        np.zeros(len(starts)),
        np.zeros_like(starts),
    )
    find_segment_boundaries(
        starts.searchsorted(documents.starts), vectors, sizes, penalty, scratch, is_boundary
    )
    return np.append(starts[:-1][is_boundary], len(edges))


def _segment_chunk(
    model: TopicModel,
    spans: TokenSpans,
    thetas: np.ndarray,
    settings: SegmentSettings,
    first_index: int,
) -> Segmentation:
    """Segment a chunk of texts whose first index is `first_index`."""
    documents, token_texts = spans.documents, spans.documents.document_indices
    order = WordOrder.from_window(settings.smooth_order, settings.order_window)
    posteriors, edges = compute_token_posteriors(model, documents, thetas, order)
    tokens = first_index + token_texts, spans.begins, spans.ends, posteriors.argmax(axis=1)[edges]

    starts = _find_segment_starts(documents, posteriors, edges, settings.penalty)
    proportions = normalize_sums(sum_row_lists(posteriors, starts, edges), 1)
    text_indices = token_texts[starts[:-1]]
    topics = proportions[:, : model.n_topics - model.n_background].argmax(axis=1)
    is_mid_sentence = np.diff(documents.token_marks, prepend=0) == 0
    begins = np.where(is_mid_sentence, spans.begins, spans.sentence_begins)[starts[:-1]]
    begins[np.diff(text_indices, prepend=-1) != 0] = 0
    ends = np.where(
        np.diff(text_indices, append=-1) != 0, spans.lengths[text_indices], np.roll(begins, -1)
    )
    segments = np.stack([first_index + text_indices, begins, ends, topics], axis=1)
    return Segmentation(
        np.stack(tokens, axis=1), segments, proportions[np.arange(len(topics)), topics]
    )


def segment_texts(
    model: TopicModel, texts: Strings, documents: Documents, settings: SegmentSettings
) -> Segmentation:
    """Segment `texts`. `documents` is their encoding by the model, with any other modalities."""
    parts = []
    for chunk in split_by_size(documents.lengths + 1, _MAX_CHUNK_CELLS // model.n_topics + 1):
        spans = find_token_spans(model.encoders[TEXT], texts.take_range(chunk))
        thetas = model.infer_topics(documents.take_range(chunk), None, 1).proportions
        parts.append(_segment_chunk(model, spans, thetas, settings, chunk.start))
    return Segmentation(*map(np.concatenate, zip(*parts, strict=True)))


def _format_json_lines(ids: Strings, segmentation: Segmentation, with_tokens: bool) -> bytes:
    def group_by_text(text_indices: np.ndarray, items: pl.Series) -> pl.Series:
        rows = pl.DataFrame([pl.Series("text", text_indices).set_sorted(), items])
        lists = rows.group_by("text").agg(items.name)
        all_texts = pl.DataFrame({"text": np.arange(ids.size)})
        return all_texts.join(lists, "text", "left", maintain_order="left")[items.name].fill_null(
            []
        )

    text_indices, starts, ends, topics = segmentation.segments.T
    proportions = segmentation.proportions.astype(float).round(4)
    segments = pl.DataFrame({"start": starts, "end": ends, "topic": topics, "share": proportions})
    columns = [
        pl.Series("id", ids.decode_all(), pl.String),
        group_by_text(text_indices, segments.to_struct("segments")),
    ]
    if with_tokens:
        columns.append(
            group_by_text(
                segmentation.tokens[:, 0], pl.Series("tokens", segmentation.tokens[:, 1:].copy())
            )
        )
    pl.DataFrame(columns).write_ndjson(lines := io.BytesIO())
    return lines.getvalue()


def generate_segment_lines(
    source: EncodedDocumentSource, settings: SegmentSettings, with_tokens: bool
) -> Iterator[bytes]:
    def segment_batch(batch: Batch) -> bytes:
        if isinstance(batch.texts, Tokens):
            raise TopicmillError(f"{source.name}: `segment` needs the original text, not tokens")
        documents, max_tokens = source.encode_batch(batch), MAX_DENSE_CELLS // source.model.n_topics
        for d in np.flatnonzero(documents.lengths > max_tokens).tolist():
            raise TopicmillError(
                f"{source.name}, document {batch.ids.get_string(d)}:"
                f" over the limit of {max_tokens:,} tokens for"
                f" `segment` with {source.model.n_topics:,} topics; split the document"
            )
        segmentation = segment_texts(source.model, batch.texts, documents, settings)
        return _format_json_lines(batch.ids, segmentation, with_tokens)

    return source.map_batches(segment_batch)
