"""Transactions: groups of tokens, of any modalities, that have a common topic.

A token's mark is the 1-based index of its transaction within its document, or 0 if it has none. The
field TRANSACTION_TYPE_FIELD has one token per transaction: the word is the transaction's type, and
the token weight is the transaction's weight.
"""

from collections.abc import Mapping

import numpy as np

from topicmill.corpus.formats.item_lines import parse_numbers
from topicmill.corpus.settings import TITLE_FIELD, TRANSACTION_TYPE_FIELD, InputSettings
from topicmill.corpus.tokens import Batch, Documents, Tokens
from topicmill.kernels.ragged import compute_offsets
from topicmill.kernels.text.string_set import StringSet
from topicmill.kernels.text.strings import Strings


def apply_transaction_weights(
    documents: Documents, types: Tokens, weights: Mapping[str, float]
) -> Documents:
    """Multiply each token's weight by its transaction's weight and that of its type."""
    names, (starts, type_ids, *_) = types
    if documents.marks is None or not len(type_ids):
        return documents
    type_weights = np.array([weights.get(name, 1) for name in names.decode_all()], np.float32)
    transaction_weights = 1 if types.documents.weights is None else types.documents.weights
    factors = np.append(np.float32(1), type_weights[type_ids] * transaction_weights)
    indices = np.where(documents.marks, starts[documents.document_indices] + documents.marks, 0)
    return documents._replace(weights=documents.token_weights * factors[indices])


def _group_rows(parts: list[Tokens], doc_ids: np.ndarray, document_count: int) -> Tokens:
    """Append row r of each part to document `doc_ids[r]`, keeping the order of the rows."""
    words, rows = Tokens.concatenate(parts)
    keys = np.tile(doc_ids * len(doc_ids) + np.arange(len(doc_ids)), len(parts))
    order = np.argsort(keys, stable=True)
    offsets = compute_offsets(len(parts) * np.bincount(doc_ids, minlength=document_count))
    return Tokens(words, rows.take(order).merge_documents(offsets))


def _build_type_tokens(rows: Batch, settings: InputSettings, default_type: str) -> Tokens:
    """Return one weighted type token per row. Rows without a type get `default_type`."""
    row_count, (type_names, types) = rows.ids.size, rows.get_field(settings.type_field or "")
    words = np.full(row_count, type_names.size, np.uint32)
    weights = np.ones(row_count, np.float32)
    words[types.document_indices] = types.words
    weight_strings, weight_tokens = rows.get_field(settings.weight_field or "")
    weights[weight_tokens.document_indices] = parse_numbers(weight_strings)[weight_tokens.words]
    names = Strings.concatenate([type_names, Strings.from_iterable([default_type])])
    return Tokens.from_words(names, Documents(np.arange(row_count + 1), words, weights))


def group_transaction_rows(rows: Batch, settings: InputSettings) -> Batch:
    """Merge rows with the same id into documents, and mark the configured transactions."""
    ids, row_count, transactions = StringSet(), rows.ids.size, settings.transaction_columns
    doc_ids = ids.add(rows.ids)
    row_indices = np.empty(row_count, np.int64)  # each row's index within its document
    row_indices[np.argsort(doc_ids, stable=True)] = np.arange(row_count)
    row_indices -= compute_offsets(np.bincount(doc_ids))[doc_ids]

    def mark_tokens(tokens: Tokens, names: set[str]) -> Tokens:
        positions = [
            n for n, columns in enumerate(transactions.values(), 1) if names & set(columns)
        ]
        offsets = len(transactions) * row_indices[tokens.documents.document_indices]
        marks = ((offsets + n).astype(np.uint32) for n in positions)
        parts = [Tokens(tokens.words, tokens.documents._replace(marks=array)) for array in marks]
        return _group_rows(parts or [tokens], doc_ids, ids.size)

    fields = {
        name: mark_tokens(tokens, {name})
        for name, tokens in rows.fields.items()
        if name in (*settings.metadata_fields, TITLE_FIELD)
    }
    text_columns = {name for columns in transactions.values() for name in columns} - fields.keys()
    types = [_build_type_tokens(rows, settings, name) for name in transactions]
    fields[TRANSACTION_TYPE_FIELD] = _group_rows(types, doc_ids, ids.size)
    texts = mark_tokens(Tokens.from_texts(rows.texts), text_columns)
    return Batch(ids.strings, texts, fields, rows.skipped)
