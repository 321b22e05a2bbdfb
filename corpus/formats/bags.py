"""Bag-of-words formats with a separate vocabulary file: UCI, Matrix Market, LDA-C and libsvm."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import tee
from pathlib import Path

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.corpus.formats.item_lines import ItemLines, expand_weighted_items, parse_numbers
from topicmill.corpus.formats.word_lists import WordList, read_word_list
from topicmill.corpus.readers import lines
from topicmill.corpus.readers.lines import BlockTask, InputFile, LineBlock, PendingBatch
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.tokens import Batch, Documents
from topicmill.kernels.ragged import split_by_size

MAX_DOCUMENTS = 1 << 31  # the largest count that a header may declare


def _load_vocabulary(file: InputFile, settings: InputSettings, first_number: int) -> WordList:
    path = Path(settings.vocabulary) if settings.vocabulary else None
    return read_word_list(file, path, first_number, settings.text_field)


def _parse_pairs(vocabulary: WordList, has_pair_counts: bool, block: LineBlock) -> Batch:
    """Parse `number:count` lines, which begin with the pair count (LDA-C) or an id (libsvm)."""
    items = ItemLines.from_block(block)
    names, weights = items.split_weights()
    numbers = parse_numbers(names)
    is_bare, word_indices = names.sizes == items.words.sizes, vocabulary.find_indices(numbers)
    leading, pairs = items.split_leading_items(is_bare)
    items.check_items(is_bare | ~(weights >= 0) | np.isnan(numbers), pairs, "is not number:count")
    cause = f"has a word number that is not in {vocabulary.path}"
    items.check_items(word_indices < 0, pairs, cause)
    if has_pair_counts:
        for line in np.flatnonzero((leading < 0) | (numbers[leading] != pairs.lengths))[:1]:
            cause = f"does not begin with its number of pairs, {pairs.lengths[line]}"
            raise items.create_error(line, cause)
        leading[:] = -1
    documents = expand_weighted_items(pairs, word_indices, weights, items.create_error)
    return vocabulary.create_batch(items.get_ids(leading), documents, items.skipped)


def _detect_first_number(file: InputFile, blocks: Iterable[LineBlock], vocabulary: WordList) -> int:
    """Return the first word number of a libsvm file: 0 for LightLDA's, 1 for SVMlight's."""
    past_last, has_pairs = int(vocabulary.numbers[-1]) + 1, False
    for block in blocks:
        has_pairs = has_pairs or b":" in block.validate_utf8()
        for first_number, boundary in (0, 0), (1, past_last):
            if any(b"%c%d:" % (space, boundary) in block.raw_bytes for space in b" \t"):
                return first_number
    if vocabulary.is_numbered or not has_pairs:
        return 0
    raise file.create_error(
        "",
        f"its words may be numbered from 0 or from 1, since neither 0 nor {past_last} occurs. Begin"
        f" each line of {vocabulary.path} with the word's number and a tab",
    )


def _read_pairs(
    has_pair_counts: bool, file: InputFile, settings: InputSettings
) -> Iterator[PendingBatch]:
    vocabulary, blocks = _load_vocabulary(file, settings, 0), file.read_blocks()
    if not has_pair_counts:
        # A pipe cannot be reread, so blocks are buffered until the numbering is determined.
        blocks, scanned = (blocks, file.read_blocks()) if file.path.is_file() else tee(blocks)
        first_number = _detect_first_number(file, scanned, vocabulary)
        vocabulary = replace(vocabulary, numbers=vocabulary.numbers + first_number)
        del scanned
    parse_block = partial(_parse_pairs, vocabulary, has_pair_counts)
    for block in blocks:
        yield PendingBatch(block.size, BlockTask(parse_block, block))


read_lda_c, read_libsvm = partial(_read_pairs, True), partial(_read_pairs, False)


def _convert_entries(
    file: InputFile, vocabulary: WordList, batch_ids: range, rows: np.ndarray
) -> Batch:
    def create_error(document: int, cause: str) -> TopicmillError:
        return file.create_error(f"document {batch_ids[document]}", cause)

    starts = rows[:, 0].searchsorted(np.arange(batch_ids.start, batch_ids.stop + 1))
    items = Documents(starts, np.arange(len(rows), dtype=np.uint32))
    tokens = expand_weighted_items(items, rows[:, 1].astype(np.uint32), rows[:, 2], create_error)
    return vocabulary.create_batch(file.make_ids(batch_ids), tokens, {})


def _batch_entries(
    file: InputFile, vocabulary: WordList, entries: np.ndarray, document_ids: range
) -> Iterator[PendingBatch]:
    """Batch `entries`, the sorted (document id, word index, count) rows of `document_ids`."""
    for first_id in document_ids[:: (step := lines.BATCH_BYTES // 16 + 1)]:
        stop_id = min(first_id + step, document_ids.stop)
        starts = entries[:, 0].searchsorted(np.arange(first_id, stop_id + 1))
        for span in filter(None, split_by_size(np.diff(starts), step)):
            rows = entries[starts[span.start] : starts[span.stop]]
            batch_ids = range(first_id + span.start, first_id + span.stop)
            parse = partial(_convert_entries, file, vocabulary, batch_ids, rows)
            yield PendingBatch(12 * (len(rows) + len(span)), parse)


def _read_header(items: ItemLines, vocabulary: WordList, header: list[float]) -> int:
    """Extend `header` to three numbers, and return the lines consumed. `%` starts a comment."""
    for line in range(len(items.lines)):
        if len(header) == 3:
            return line
        fields = items.words.take(items.documents.take_range(range(line, line + 1)).words)
        first_field, last_field = fields.get_string(0), fields.get_string(fields.size - 1)
        if first_field.startswith("%%") and last_field.endswith("symmetric"):
            raise items.create_error(line, "a symmetric matrix is not a document-term matrix")
        if not first_field.startswith("%"):
            header += parse_numbers(fields).tolist()
            if len(header) > 3 or not all(0 <= x < 2**53 and x == int(x) for x in header):
                raise items.create_error(line, "expected the document, word and entry counts")
            if max(header[:2]) > MAX_DOCUMENTS:
                raise items.create_error(line, f"over the limit of {MAX_DOCUMENTS:,} documents")
            # A vocabulary may end with words that the matrix lacks, as that of UCI's KOS does.
            if len(header) == 3 and header[0] != (size := vocabulary.words.size) < header[1]:
                cause = f"has {header[1]:,.0f} words, and {vocabulary.path} has {size:,}"
                raise items.create_error(line, cause)
    return len(items.lines)


def _parse_entries(
    items: ItemLines, header_lines: int, vocabulary: WordList, header: list[float]
) -> np.ndarray:
    def check_lines(is_invalid: np.ndarray, cause: str) -> None:
        if is_invalid.any():
            raise items.create_error(header_lines + int(is_invalid.argmax()), cause)

    starts, tokens, *_ = items.documents
    transposed = vocabulary.is_transposed(*header[:2])
    starts = starts[header_lines:]
    check_lines(np.diff(starts) != 3, "not three numbers: a document, a word and a count")
    entries = parse_numbers(items.words)[tokens[starts[0] :]].reshape(-1, 3)
    ids, counts = entries[:, transposed], entries[:, 2]
    word_indices = vocabulary.find_indices(entries[:, 1 - transposed])
    last = int(header[transposed])
    is_invalid = (ids < 1) | (ids > last) | (ids != np.floor(ids))
    check_lines(is_invalid, f"has no document from 1 to {last:,}")
    check_lines(word_indices < 0, f"has a word number that is not in {vocabulary.path}")
    check_lines(~(counts >= 0), "the count is not a non-negative number")
    return np.stack([ids, word_indices, counts], axis=1)


def _read_entries(file: InputFile, vocabulary: WordList) -> Iterator[np.ndarray]:
    """Yield the document count, and then the entries of each block."""
    header, count = list[float](), 0
    for items in map(ItemLines.from_block, file.read_blocks()):
        had_header, header_lines = len(header) == 3, _read_header(items, vocabulary, header)
        if len(header) == 3:
            if not had_header:
                yield np.array(header[vocabulary.is_transposed(*header[:2])])
            entries = _parse_entries(items, header_lines, vocabulary, header)
            count += len(entries)
            yield entries
    if header and header[2:] != [count]:
        cause = f"its header declares {header[-1]:,.0f} entries, and it has {count:,}"
        raise file.create_error("", f"truncated or damaged: {cause}")


def read_uci(file: InputFile, settings: InputSettings) -> Iterator[PendingBatch]:
    """Stream a UCI file, whose entries are sorted by document."""
    vocabulary = _load_vocabulary(file, settings, 1)
    blocks, pending, last_complete = _read_entries(file, vocabulary), np.zeros((0, 3)), 0
    count = int(next(blocks, 0))
    for entries in filter(len, blocks):
        entries = np.concatenate([pending, entries])
        for index in np.flatnonzero(np.diff(entries[:, 0]) < 0)[:1]:
            cause = "its entries are out of order; --format mm accepts unsorted entries"
            raise file.create_error(f"document {entries[index + 1, 0]:.0f}", cause)
        last = int(entries[-1, 0])  # this document may continue in the next block
        yield from _batch_entries(file, vocabulary, entries, range(last_complete + 1, last))
        pending, last_complete = entries[entries[:, 0].searchsorted(last) :], last - 1
    yield from _batch_entries(file, vocabulary, pending, range(last_complete + 1, count + 1))


def read_matrix_market(file: InputFile, settings: InputSettings) -> Iterator[PendingBatch]:
    """Read a Matrix Market file entirely into memory, since its entries may be unsorted."""
    vocabulary = _load_vocabulary(file, settings, 1)
    count, *blocks = [*_read_entries(file, vocabulary)] or [np.array(0)]
    entries = np.concatenate([np.zeros((0, 3)), *blocks])
    entries = entries[entries[:, 0].argsort(kind="stable")]
    return _batch_entries(file, vocabulary, entries, range(1, int(count) + 1))
