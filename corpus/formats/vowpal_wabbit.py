"""Vowpal Wabbit's format as BigARTM reads it: `id word word:2 |modality token`."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from topicmill.corpus.formats.item_lines import MAX_WEIGHT, ItemLines, expand_weighted_items
from topicmill.corpus.readers.lines import BlockTask, InputFile, LineBlock, PendingBatch
from topicmill.corpus.settings import TEXT, TRANSACTION_TYPE_FIELD, InputSettings
from topicmill.corpus.tokens import Batch, Documents, Tokens
from topicmill.kernels.ragged import compute_offsets
from topicmill.kernels.text.string_set import StringSet
from topicmill.kernels.text.strings import Strings

DEFAULT_TYPE = "@default_transaction"
# Before the first bar: a signed label, or a label with an importance weight, a base or a tag.
_LABEL = re.compile(rb"\n(?:[-+]1(?:\.0)?|[-+]?[\d.]++(?: ++[-+]?[\d.]++| ++'\S*+){1,3}) ++\|")


def _compute_modality_masks(
    items: ItemLines, documents: Documents, is_separator: np.ndarray, text_field: str
) -> dict[str, np.ndarray]:
    """Return a mask of the tokens in `documents` for each modality."""
    default = TEXT if text_field == TEXT else "@default_class"
    aliases = {"|": default, "|@default_class": default, f"|{TEXT}": "|text"}
    aliases[f"|{text_field}"] = TEXT
    separators, modality_ids = np.flatnonzero(is_separator), {default: 0}
    item_modalities = np.zeros(items.words.size, np.int32)
    for separator, item in zip(separators, items.words.take(separators).decode_all(), strict=True):
        name = default if item.startswith("||") else aliases.get(item, item[1:])
        item_modalities[separator] = modality_ids.setdefault(name, len(modality_ids))
    boundaries = np.union1d(documents.starts, np.flatnonzero(is_separator[documents.words]))
    token_modalities = np.repeat(
        item_modalities[documents.words[boundaries[:-1]]], np.diff(boundaries)
    )
    return {name: token_modalities == modality_id for name, modality_id in modality_ids.items()}


def _parse_transactions(
    items: Tokens, is_separator: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, Tokens]:
    """Return each item's transaction number within its document (0 if none), and their types.

    `||type` sets the type, and a bare `||` closes the preceding tokens as one transaction. An
    unclosed token is a separate transaction. A transaction has the weight of its first token.
    """
    words, documents = items
    starts, tokens, document_indices = documents.starts, documents.words, documents.document_indices
    bars = words.find_prefixed(b"||")
    names = [item[2:] for item in words.take(bars).decode_all()]
    type_ids = np.full(words.size, -1)
    type_ids[bars] = np.arange(len(bars))
    is_closing = np.isin(tokens, bars[[not name for name in names]])
    is_bar, positions = type_ids[tokens] >= 0, np.arange(len(tokens))
    last_type_bar = np.maximum.accumulate(np.where(is_bar & ~is_closing, positions, -1))
    types = np.where(
        last_type_bar >= starts[document_indices], type_ids[tokens[last_type_bar]], len(bars)
    )
    next_bar = np.minimum.accumulate(np.where(is_bar, positions, len(tokens))[::-1])[::-1]
    is_closed = (next_bar < starts[document_indices + 1]) & np.append(is_closing, False)[next_bar]
    is_typed = np.array([name != DEFAULT_TYPE for name in names] + [False])[types]
    members = np.flatnonzero(~is_separator[tokens] & (is_closed | is_typed))
    has_same_bar = np.diff(next_bar[members], prepend=-1) == 0
    has_same_document = np.diff(document_indices[members], prepend=-1) == 0
    is_first = ~(is_closed[members] & has_same_bar & has_same_document)
    firsts = members[is_first]
    offsets = compute_offsets(np.bincount(document_indices[firsts], minlength=documents.size))
    transaction_ids = np.zeros(len(tokens), np.uint32)
    transaction_ids[members] = np.cumsum(is_first) - offsets[document_indices[members]]
    first_weights = weights[tokens[firsts]].astype(np.float32)
    transactions = Documents(offsets, types[firsts].astype(np.uint32), first_weights)
    type_names = Strings.from_iterable([*names, DEFAULT_TYPE])
    return transaction_ids, Tokens.from_words(type_names, transactions).drop_unused_words()


def _parse_block(text_names: list[str], block: LineBlock) -> Batch:
    if label := _LABEL.search(b"\n" + block.raw_bytes):
        start = label[0][1:60].decode(errors="replace")
        cause = f"{start!r} is a label, a weight or a tag, which are not read; begin with an id"
        raise block.create_error(block.raw_bytes.count(b"\n", 0, label.start()), cause)
    items = ItemLines.from_block(block)
    words, bars = items.words, items.words.find_character("|")
    is_separator = bars == words.starts[:-1]
    leading, documents = items.split_leading_items(~is_separator)
    names, weights = items.split_weights()
    is_invalid = is_separator & (names.sizes < words.sizes)
    items.check_items(is_invalid, documents, "has a weight; use --modality or --type-weight")
    is_invalid = ~is_separator & (bars < words.starts[1:])
    items.check_items(is_invalid, documents, "needs a space before |; a label or tag is not read")
    cause = "is not a token or token:weight with a non-negative weight; a token cannot hold a colon"
    items.check_items((names.sizes == 0) | ~(weights >= 0), documents, cause)
    if (weights == 0).any():
        items.skipped["tokens of weight 0"] = int((weights == 0)[documents.words].sum())
    weights[is_separator] = 0

    word_ids = (distinct := StringSet()).add(names)
    present_names = (name for name in text_names if len(words.find_prefixed(f"|{name}".encode())))
    text_field = next(present_names, text_names[-1])
    masks, fields = _compute_modality_masks(items, documents, is_separator, text_field), {}
    if len(words.find_prefixed(b"||")):
        transaction_ids, fields[TRANSACTION_TYPE_FIELD] = _parse_transactions(
            Tokens(words, documents), is_separator, weights
        )
        items.check_items(weights > MAX_WEIGHT, documents, f"is over the limit of {MAX_WEIGHT:,}")
        # The weight belongs to the transaction, so its tokens map to duplicate items of weight 1.
        item_ids = documents.words + np.uint32(words.size) * (transaction_ids > 0)
        documents = Documents(documents.starts, item_ids, None, transaction_ids)
        word_ids = np.tile(word_ids, 2)
        weights = np.append(weights, np.ones(words.size))

    def expand_items(selected: Documents) -> Tokens:
        expanded = expand_weighted_items(selected, word_ids, weights, items.create_error)
        return Tokens(distinct.strings, expanded)

    if len(masks) == 1:
        modalities = dict.fromkeys(masks, expand_items(documents))
    else:
        modalities = {
            name: expand_items(documents.filter_tokens(mask)).drop_unused_words()
            for name, mask in masks.items()
        }
    text = modalities.pop(TEXT, Tokens.create_empty(len(leading)))
    return Batch(items.get_ids(leading), text, modalities | fields, items.skipped)


def read_vowpal_wabbit(file: InputFile, settings: InputSettings) -> Iterator[PendingBatch]:
    for block in file.read_blocks():
        yield PendingBatch(block.size, BlockTask(partial(_parse_block, settings.text_names), block))
