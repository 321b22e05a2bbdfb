"""fastText's labels: the tokens of a text that begin with a prefix, such as __label__sport."""

import numpy as np

from topicmill.corpus.tokens import Batch, Documents, Texts, Tokens

NO_LABELS_MESSAGE = (
    "no document has a label, either as a token like {prefix}sport or in the field {field!r};"
    " specify another prefix with --label, or another field with --label-field"
)


def split_labels(texts: Texts, prefix: str) -> tuple[Tokens, Tokens | None]:
    """Return the non-label tokens, and the labels without `prefix` (None if there are none)."""
    tokens, prefix_bytes = Tokens.from_texts(texts), prefix.encode(errors="replace")
    if not len(label_ids := tokens.words.find_prefixed(prefix_bytes)):
        return tokens, None
    names, labels = tokens.keep_words(label_ids)
    names = names.take_spans(names.starts[:-1] + len(prefix_bytes), names.starts[1:])
    word_map = np.arange(tokens.words.size)
    word_map[label_ids] = -1
    return Tokens(tokens.words, tokens.documents.remap_words(word_map)), Tokens(names, labels)


def extract_labels(batch: Batch, field: str, prefix: str) -> Batch:
    """Move the labels in the text to `field`, and deduplicate each document's labels."""
    texts, text_labels = batch.texts, None
    if isinstance(texts, Tokens) or prefix.encode(errors="replace") in texts.utf8.tobytes():
        texts, text_labels = split_labels(texts, prefix)
    text_labels = text_labels or Tokens.create_empty(texts.size)
    names, merged = Tokens.concatenate([batch.get_field(field), text_labels])
    label_count = max(names.size, 1)
    keys = np.unique(merged.document_indices % texts.size * label_count + merged.words)
    document_indices, label_ids = np.divmod(keys, label_count)
    starts = document_indices.searchsorted(np.arange(texts.size + 1))
    labels = Tokens(names, Documents(starts, label_ids.astype(np.uint32)))
    return batch._replace(texts=texts, fields={**batch.fields, field: labels})
