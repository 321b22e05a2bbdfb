"""Each topic's representative documents, and an extractive summary from their sentences."""

import re
from typing import NamedTuple

import numpy as np
from scipy import sparse

from topicmill.analysis.search.index import SearchIndex, to_csr_matrix
from topicmill.analysis.search.searcher import truncate_text
from topicmill.corpus.settings import TEXT
from topicmill.corpus.text.sentences import split_sentences
from topicmill.corpus.tokens import Documents
from topicmill.kernels.em.bags import make_bags
from topicmill.kernels.ragged import concatenate_ranges
from topicmill.kernels.text.strings import Strings

SOURCE_COUNT = 6  # documents per topic from which sentences are extracted
MAX_TOTAL_BYTES = 16_000_000  # read from the source documents of all topics
DOCUMENT_COUNT, SENTENCE_COUNT, SNIPPET_LENGTH = 4, 3, 220
SMOOTHING_TOKENS = 20  # the topic proportions of a shorter document are unreliable
MIN_SENTENCE_BYTES, MAX_SENTENCE_BYTES = 40, 600  # other sentences are penalized
_TERMINATOR = re.compile(r"[.!?。！？]\W*$")


class Excerpts(NamedTuple):
    documents: list[dict[str, object]]
    sentences: list[str]


def _select_sources(index: SearchIndex, level: int, topic: int) -> list[tuple[int, float]]:
    """Return the index and the topic proportion of the topic's most representative documents."""
    doc_ids, proportions = index.levels[level].get_topic_documents(topic)
    lengths = index.lengths[doc_ids]
    scores = proportions * lengths / (lengths + SMOOTHING_TOKENS)
    order = np.argsort(-scores, stable=True)[:SOURCE_COUNT]
    return [(int(doc_ids[k]), float(proportions[k])) for k in order]


def _compute_sentence_weights(sentences: Strings) -> np.ndarray:
    """Normalize for length, and penalize headings, lists and fragments."""
    is_terminated = np.array(
        [bool(_TERMINATOR.search(s[-20:])) for s in sentences.decode_all()], bool
    )
    sizes = sentences.sizes
    is_well_formed = is_terminated & (sizes >= MIN_SENTENCE_BYTES) & (sizes <= MAX_SENTENCE_BYTES)
    return np.where(is_well_formed, 1, 0.01) / np.sqrt(sizes + 100)


def _select_sentences(
    bags: sparse.csr_array, sentence_weights: np.ndarray, word_weights: np.ndarray
) -> list[int]:
    """Greedily select the sentences that cover the topic's words. Mutates both weight arrays."""
    selected = []
    for _ in range(SENTENCE_COUNT):
        if not (scores := bags @ word_weights * sentence_weights).any():
            break
        selected.append(best := int(scores.argmax()))
        bag = bags[[best]]
        word_weights[bag.indices] *= 0.2
        # Exclude this sentence and its near duplicates, such as quotations.
        sentence_weights[(bags @ bag.T).toarray()[:, 0] >= 0.8 * bag.nnz] = 0
    return selected


def select_excerpts(
    index: SearchIndex, level: int, topics: np.ndarray, phi: sparse.csr_array
) -> list[Excerpts]:
    """Return the excerpts of each of `topics`. `phi` has one column for each of them."""
    model, topic_sources = index.model, [_select_sources(index, level, topic) for topic in topics]
    doc_ids = np.unique([d for sources in topic_sources for d, _ in sources]).astype(np.int64)
    texts = index.read_texts(doc_ids, min(MAX_TOTAL_BYTES // max(len(doc_ids), 1), 100_000))
    sentences, offsets = split_sentences(Strings.from_iterable(texts))
    encoded = model.encoders[TEXT].encode_tokens(model.tokenizer.tokenize(sentences))
    starts, words, *_ = make_bags(encoded, np.arange(encoded.size), len(model.vocabulary))
    bags = to_csr_matrix(Documents(starts, words), len(model.vocabulary))
    results, columns, weights = [], phi.tocsc(), _compute_sentence_weights(sentences)
    for k, sources in enumerate(topic_sources):
        text_indices = doc_ids.searchsorted([d for d, _ in sources])
        candidates = concatenate_ranges(offsets[text_indices], np.diff(offsets)[text_indices])
        word_weights = np.sqrt(columns[:, [k]].toarray()[:, 0])
        selected = candidates[
            _select_sentences(bags[candidates], weights[candidates], word_weights)
        ]
        documents = [
            {
                "number": d,
                "id": truncate_text(index.ids.get_string(d), 100),
                "title": truncate_text(index.titles.get_string(d), 120),
                "share": round(proportion, 2),
                "snippet": truncate_text(texts[i], SNIPPET_LENGTH),
            }
            for (d, proportion), i in zip(sources[:DOCUMENT_COUNT], text_indices, strict=False)
        ]
        summary = [truncate_text(sentences.get_string(s), SNIPPET_LENGTH + 80) for s in selected]
        results.append(Excerpts(documents, summary * index.metadata["as_written"]))
    return results
