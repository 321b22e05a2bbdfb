"""Writing a subset of a packed corpus's documents as a new packed corpus."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.corpus.packed.workspace import open_workspace
from topicmill.corpus.packed.writer import write_corpus
from topicmill.corpus.tokens import Documents
from topicmill.corpus.vocabulary import VocabularySelection
from topicmill.kernels.text.strings import Strings


def write_subset(corpus: PackedCorpus, mask: np.ndarray, path: Path) -> None:
    """Write the documents for which `mask` is true, and omit the words that none contains."""
    words = {name: corpus.read_word_strings(name) for name in corpus.fields}

    def iterate_batches() -> Iterator[tuple[Strings, dict[str, Documents]]]:
        for span in corpus.split_into_batch_ranges():
            indices = np.flatnonzero(mask[span.start : span.stop])
            fields = {name: corpus.read_documents([span], name).take(indices) for name in words}
            yield corpus.read_ids(span).take(indices), fields

    counts = {name: np.zeros(strings.size, np.int64) for name, strings in words.items()}
    for _, batch in iterate_batches():
        for name, documents in batch.items():
            counts[name] += np.bincount(documents.words, minlength=words[name].size)
    selections, new_ids = {}, {}
    for name, word_counts in counts.items():
        order = np.argsort(-word_counts, kind="stable")
        new_ids[name] = np.where(word_counts > 0, order.argsort(), -1)
        order = order[: np.count_nonzero(word_counts)]
        kept_words = words[name].take(order)
        selections[name] = VocabularySelection(kept_words, word_counts[order], corpus.dropped)
    encoded = (
        (ids, {name: batch[name].remap_words(new_ids[name]) for name in batch})
        for ids, batch in iterate_batches()
    )
    metadata: dict[str, object] = {"settings": corpus.settings, "languages": corpus.languages}
    metadata |= {"in_order": corpus.has_word_order, "skipped": {}, "sources": {}}
    with open_workspace(path) as workspace:
        write_corpus(workspace, corpus.tokenizers, selections, encoded, metadata)
