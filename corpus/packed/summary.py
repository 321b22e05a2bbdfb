"""The summary of a packed corpus that `pack` and `train` print."""

from collections import defaultdict

from topicmill.corpus.packed.corpus import CORPUS_FORMAT, PackedCorpus, format_counts
from topicmill.corpus.packed.writer import MAX_COMPARED_IDS
from topicmill.corpus.readers.field_names import normalize_name
from topicmill.corpus.settings import TRANSACTION_TYPE_FIELD


def format_summary(corpus: PackedCorpus) -> str:
    lines = [
        f"{corpus.n_documents:,} documents, {corpus.n_tokens:,} tokens, {corpus.n_words:,} words"
    ]
    for name, counts in list(corpus.modalities.items())[1:]:
        lines.append(f"  {name!r}: {counts.sum():,.0f} tokens, {len(counts):,} words")
        is_label = name == corpus.settings["label_field"]
        if is_label and (similar := _find_similar_labels(corpus.read_words(name))):
            lines.append(f"    distinct labels with similar spellings: {'; '.join(similar[:3])}")
    if corpus.n_transactions:
        types = ", ".join(map(repr, corpus.read_words(TRANSACTION_TYPE_FIELD)[:10]))
        lines.append(f"  {corpus.n_transactions:,} transactions, of the types {types}")
    if corpus.tokenizer.phrases_as:
        lines.append(f"  phrases found: {len(corpus.tokenizer.phrases):,}")
    if corpus.languages:
        lines.append(f"  stop words of: {', '.join(corpus.languages)}")
    if corpus.dropped:
        lines.append(f"  tokens dropped: {format_counts(corpus.dropped)}")
    if corpus.skipped:
        lines.append(f"  skipped: {format_counts(corpus.skipped)}")
    if corpus.n_empty_documents:
        lines.append(f"  documents with no words: {corpus.n_empty_documents:,}")
    with CORPUS_FORMAT.open(corpus.path) as file:
        repeated_count = int(file.attrs.get("repeated_ids", 0))
    if repeated_count:
        bound = "at least " * (corpus.n_documents > MAX_COMPARED_IDS)
        lines.append(f"  documents that repeat an earlier id: {bound}{repeated_count:,}")
    return "\n".join(lines)


def _find_similar_labels(labels: list[str]) -> list[str]:
    """Return the groups of labels that may be different spellings of the same label."""
    spellings = defaultdict(list)
    for label in labels:
        spellings[normalize_name(label).strip(".[]")].append(repr(label))
    return [" and ".join(group) for group in spellings.values() if len(group) > 1]
