"""JSON Lines, and other JSON: arrays, sequences of objects, and JavaScript data files."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.corpus.formats.json_layouts import unpack_records
from topicmill.corpus.formats.signatures import JAVASCRIPT_ASSIGNMENT
from topicmill.corpus.readers import lines
from topicmill.corpus.readers.field_names import normalize_name
from topicmill.corpus.readers.lines import (
    BlockTask,
    InputFile,
    LineBlock,
    PendingBatch,
    count_newlines,
)
from topicmill.corpus.readers.records import Record, RecordParser, SizedRecord, create_record_parser
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.tokens import Batch
from topicmill.kernels.text.json_lines import extract_json_strings
from topicmill.kernels.text.strings import Strings

MIN_KERNEL_BYTES = 1 << 20  # of a block, so that a small file does not wait for the compiler
_DECODER = json.JSONDecoder(strict=False)  # raw tabs in strings are common
_JSON_LINES_HINT = "each line must be one complete object; for other JSON, use --format json"
_NON_SEPARATOR = re.compile(r"[^\s,;]")


def _to_record(value: Any, settings: InputSettings) -> Record:
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {settings.text_field: value}
    raise ValueError("not a JSON object")


def _decode_lines(block: LineBlock, settings: InputSettings) -> Iterator[tuple[int, Record]]:
    for number, line in enumerate(block.iterate_lines()):
        if not line.isspace():
            try:
                yield block.first_line + number, _to_record(_DECODER.decode(line), settings)
            except json.JSONDecodeError as error:
                cause = f"broken JSON ({error.msg}: column {error.pos + 1}); {_JSON_LINES_HINT}"
                raise block.create_error(number, cause) from error
            except (ValueError, RecursionError) as error:
                raise block.create_error(number, f"{error}; {_JSON_LINES_HINT}") from error


def _parse_lines(
    parser: RecordParser, block: LineBlock, line_count: int
) -> tuple[Batch, list[int]]:
    """Return the documents of `block`, and their line numbers."""
    records = dict(_decode_lines(block, parser.settings))
    numbers, skipped = list(records), {"blank lines": line_count - len(records)}
    return parser.parse_batch(list(records.values()), numbers, numbers, skipped), numbers


def _get_exclusive_text_field(parser: RecordParser) -> str | None:
    """Return the text field, if there is one and it has no other role."""
    settings, names = parser.settings, parser.text_fields
    others = map(normalize_name, (*settings.fields, *settings.id_names, settings.title_field))
    return names[0] if len(names) == 1 and normalize_name(names[0]) not in others else None


def _parse_block(parser: RecordParser, block: LineBlock) -> Batch:
    """A kernel decodes the texts, which are most of the bytes, so that threads run in parallel."""
    line_count = count_newlines(block.raw_bytes)
    if len(block.raw_bytes) >= MIN_KERNEL_BYTES and (name := _get_exclusive_text_field(parser)):
        texts, remainder = extract_json_strings(block.raw_bytes, line_count, name)
        with suppress(TopicmillError):  # the original lines give the right column for the error
            batch, numbers = _parse_lines(parser, block._replace(raw_bytes=remainder), line_count)
            parsed = batch.texts
            assert isinstance(parsed, Strings)
            if len(numbers) < line_count or len(parsed.utf8):
                indices = np.array(numbers, np.int64) - block.first_line
                indices = np.where(parsed.sizes, line_count + np.arange(parsed.size), indices)
                texts = Strings.concatenate([texts, parsed]).take(indices)
            return batch._replace(texts=texts)
    return _parse_lines(parser, block, line_count)[0]


def read_json_lines(file: InputFile, settings: InputSettings) -> Iterator[PendingBatch]:
    parser, blocks = RecordParser(file, settings, [], "line"), file.read_blocks()
    for block in blocks:
        if not parser.text_fields and (first := next(_decode_lines(block, settings), None)):
            location = f"line {first[0]}"
            if _unpack_records(file, first[1], settings, False, location) is not None:
                chunks = (later_block.raw_bytes for later_block in chain([block], blocks))
                yield from _read_json(file, settings, chunks)  # each line is an API response page
                return
            parser = create_record_parser(file, settings, first[1], "line", location)
        yield PendingBatch(block.size, BlockTask(partial(_parse_block, parser), block))


def _unpack_records(
    file: InputFile, value: Record, settings: InputSettings, is_only: bool, location: str
) -> list[Record] | None:
    try:
        return unpack_records(value, settings, is_only)
    except ValueError as error:
        raise file.create_error(location, error) from error


def _decode_values(
    file: InputFile, settings: InputSettings, chunks: Iterable[bytes]
) -> Iterator[tuple[Record, bool, int]]:
    """Yield each value, whether it is an array item, and its size. Arrays are streamed."""
    blocks = codecs.iterdecode(chunks, "utf-8")
    text, position, number, in_array = "", 0, 1, False

    def read_more() -> bool:
        nonlocal text, position
        text, position, old_length = text[position:], 0, len(text) - position
        try:
            while len(text) <= 2 * old_length and (chunk := next(blocks, "")):
                text += chunk
        except UnicodeError as error:
            raise file.create_error(f"from record {number}", file.encoding_message) from error
        return len(text) > old_length

    def skip_separators() -> bool:
        nonlocal position
        while not (match := _NON_SEPARATOR.search(text, position)):
            position = len(text)
            if not read_more():
                return False
        position = match.start()
        return True

    if skip_separators() and (assignment := JAVASCRIPT_ASSIGNMENT.match(text, position)):
        position = assignment.end()
    while skip_separators():
        if text[position] == ("]" if in_array else "["):
            in_array, position = not in_array, position + 1
            continue
        try:
            value, end = _DECODER.raw_decode(text, position)
            if isinstance(value, list):  # a row without a header
                value = {str(column): cell for column, cell in enumerate(value, 1)}
            yield _to_record(value, settings), in_array, end - position
            position, number = end, number + 1
        except json.JSONDecodeError as error:
            if len(text) - position > lines.MAX_DOCUMENT_BYTES:
                limit = lines.format_size_limit_message()
                cause = f"broken JSON, or an object {limit}; save it as JSON Lines"
                raise file.create_error(f"record {number}", cause) from error
            if not read_more():
                raise file.create_error(f"record {number}", f"broken JSON ({error.msg})") from error
        except (ValueError, RecursionError) as error:
            raise file.create_error(f"record {number}", error) from error
    if in_array:
        raise file.create_error(f"record {number}", "broken JSON: the array is truncated")


def _iterate_records(
    file: InputFile, settings: InputSettings, chunks: Iterable[bytes]
) -> Iterator[SizedRecord]:
    """Yield each document's record, number and approximate size."""
    values, number = _decode_values(file, settings, chunks), 1
    head = list(islice(values, 2))
    is_container = True  # determined from the first value
    for value, is_item, size in chain(head, values):
        records = None
        if is_container and not is_item:
            records = _unpack_records(file, value, settings, len(head) == 1, f"record {number}")
        if records is None:
            is_container = is_container and number > 1
            records = [value]
        for record in records:
            yield record, number, size // len(records)
            number += 1


def _read_json(
    file: InputFile, settings: InputSettings, chunks: Iterable[bytes]
) -> Iterator[PendingBatch]:
    sized_records = _iterate_records(file, settings, chunks)
    if first := next(sized_records, None):
        parser = create_record_parser(file, settings, first[0], "record", "record 1")
        yield from parser.split_into_batches(chain([first], sized_records), {})


def read_json_values(file: InputFile, settings: InputSettings) -> Iterator[PendingBatch]:
    return _read_json(file, settings, file.read_chunks())
