"""Converting records with named fields to documents, independently of the file format."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from topicmill.corpus.formats.item_lines import MAX_WEIGHT
from topicmill.corpus.readers import lines
from topicmill.corpus.readers.cells import parse_list_cell
from topicmill.corpus.readers.dates import is_missing_date, normalize_date
from topicmill.corpus.readers.field_names import (
    MISSING,
    find_nested_name,
    get_nested_value,
    iterate_leaves,
    list_candidate_paths,
)
from topicmill.corpus.readers.field_names import normalize_name as normalize_name
from topicmill.corpus.readers.lines import InputFile, PendingBatch
from topicmill.corpus.settings import TEXT, TITLE_FIELD, InputSettings
from topicmill.corpus.tokens import Batch, Documents, Tokens
from topicmill.kernels.ragged import compute_offsets
from topicmill.kernels.text.strings import Strings

T = TypeVar("T")
Record = dict[str, Any]
SizedRecord = tuple[Record, int, int]  # with its position in the file and its approximate bytes
TEXT_NAMES = {"content", "contents", "body", "document", "fulltext", "rawtext", "abstract"}
NO_TEXT = ""  # the text field's name if a file has only --text-modality fields
_INTEGRAL_FLOAT = re.compile(r"(-?\d+)\.00?")  # 1.000 could be one thousand


def find_text_fields(
    names: Iterable[str], settings: InputSettings, is_strict: bool = False
) -> list[str]:
    """Return the field names among `names` that hold the text, or [] if that is ambiguous.

    Unless `is_strict` is true, the only field that has no other role is also accepted.
    """
    fields = {normalize_name(name): name for name in names if name.strip()}
    for requested in (parts for name in settings.text_names for parts in ([name], name.split(","))):
        matches = [
            fields.get(normalize_name(name))
            or (requested != [TEXT] and find_nested_name(fields.values(), [name]))
            for name in requested
        ]
        if all(matches):
            return list(map(str, matches))
    if settings.text_field != TEXT:
        return []
    unused = fields.keys() - set(map(normalize_name, (*settings.id_names, *settings.fields)))
    if not (candidates := unused & TEXT_NAMES):
        if settings.transaction:  # an event log has no text
            first_column = settings.transaction_columns[settings.transaction[0]][0]
            return [first_column] if normalize_name(first_column) in fields else []
        if fields.keys() & map(normalize_name, settings.text_modality):
            return [NO_TEXT]
        if nested := find_nested_name(unused, [TEXT, *TEXT_NAMES]):
            return [fields[nested]]
        if len(fields) > len(unused) and not is_strict:
            candidates = unused
    return [fields[name] for name in candidates if len(candidates) == 1]


def infer_text_fields(record: Mapping[str, Any], settings: InputSettings) -> list[str]:
    """Return the paths of the text in a possibly nested record, or [] if that is ambiguous."""
    leaves = dict(iterate_leaves(record))
    fields = find_text_fields(leaves, settings)
    if fields and settings.text_names[0] == TEXT and isinstance(text := leaves.get(fields[0]), str):
        # Reject a nested field, such as an image caption, if a less nested one has longer prose.
        outer = (value for name, value in leaves.items() if name.count(".") < fields[0].count("."))
        if any(
            isinstance(other, str) and other.count(" ") > text.count(" ") + 3 for other in outer
        ):
            return []
    return fields


def format_missing_text_message(names: Iterable[str], settings: InputSettings) -> str:
    available = [name[:40] for name in names][:100]
    for columns in settings.transaction_columns.values():
        return f"no column {columns[0]!r} among {available}"
    return f"no field {settings.text_field!r} among {available}; specify one with --text-field"


def to_text(value: Any) -> str:
    if isinstance(value, float):  # pandas stores integers with missing values as 2020.0 and NaN
        if value.is_integer() and abs(value) < 1e21:
            return str(int(value))
        return "" if math.isnan(value) else str(value)
    return "" if value is None or value is MISSING else str(value)


def _convert_id(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, dict) and len(value) == 1:  # MongoDB's {"$oid": ...}
        [value] = value.values()
    return to_text(value)


def _to_prose(value: Any) -> str:
    if isinstance(value, str):
        if not value.startswith(("['", '["')):
            return value
        with suppress(ValueError):  # prose may begin with a quotation in brackets
            value = parse_list_cell(value) or value  # a token list saved by pandas
    if isinstance(value, list) and all(isinstance(part, str | None) for part in value):
        return " ".join(filter(None, value))
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"holds {type(value).__name__}, not text")
    return to_text(value)


def _convert_items(value: Any, separator: str | None) -> list[Any]:
    if isinstance(value, str) and (parsed := parse_list_cell(value)) is not None:
        return parsed
    if isinstance(value, str) and separator:
        return list(value.split(separator))
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict | bytes) for item in items):
        raise ValueError("should hold a value or a list of values")
    return items


def _normalize_weight(text: str) -> str:
    if re.fullmatch(r"\d+,(\d\d?|\d{4,})|0,\d+", text):  # a decimal comma; 1,500 is ambiguous
        text = text.replace(",", ".")
    if not re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text) or float(text) > MAX_WEIGHT:
        raise ValueError(f"holds {text[:40]!r}, which is not a weight from 0 to {MAX_WEIGHT:,}")
    return text


@dataclass(frozen=True)
class RecordParser:
    file: InputFile
    settings: InputSettings
    text_fields: list[str]
    unit: str  # what a record's position counts in error messages, such as "line"
    column_names: Sequence[str] = ()  # if the records are rows of a table

    def parse_batch(
        self,
        records: list[Record],
        positions: Sequence[int],
        default_ids: Sequence[int],
        skipped: Mapping[str, int],
    ) -> Batch:
        """Convert `records` to a batch. `default_ids` are used for records without an id."""
        settings, keys = self.settings, sorted(set().union(*records))
        text_field = self.text_fields[0] if self.text_fields else TEXT

        def get_column(name: str, is_required: bool) -> list[Any]:
            values: list[Any] = [MISSING] * len(records)
            matching_keys = [key for key in keys if normalize_name(key) == normalize_name(name)]
            for key in sorted(matching_keys, key=name.__eq__):  # an exact match takes precedence
                values = [record.get(key, old) for record, old in zip(records, values, strict=True)]
            if not matching_keys and "." in name + text_field:
                for path in list_candidate_paths(name, text_field):
                    values = [
                        get_nested_value(record, path) if value is MISSING else value
                        for record, value in zip(records, values, strict=True)
                    ]
            if is_required and MISSING in values:
                index = values.index(MISSING)
                available = list(dict(iterate_leaves(records[index])))[:100]
                cause = f"no field {name!r} among {available}"
                raise self.file.create_error(f"{self.unit} {positions[index]}", cause)
            return values

        def convert_column(name: str, convert: Callable[[Any], T], is_required: bool) -> list[T]:
            results: list[T] = []
            try:
                results.extend(map(convert, get_column(name, is_required)))
            except ValueError as error:
                location = f"{self.unit} {positions[len(results)]}"
                raise self.file.create_error(location, f"field {name!r} {error}") from error
            return results

        *inherited_id_fields, id_field = settings.id_names
        for name in inherited_id_fields:
            if any(value is not MISSING for value in get_column(name, False)):
                id_field = name
                break
        explicit_ids = convert_column(id_field, _convert_id, settings.id_field != "id")
        ids = [
            explicit_id if explicit_id.strip() else f"{self.file.id_prefix}{default_id}"
            for explicit_id, default_id in zip(explicit_ids, default_ids, strict=True)
        ]
        fields = {
            name: Tokens.from_texts(Strings.from_iterable(convert_column(name, _to_prose, False)))
            if name in settings.text_modality
            else tokens_from_lists(convert_column(name, self._create_cell_parser(name), False))
            for name in settings.fields
        }
        if settings.reads_titles:
            titles = convert_column(
                settings.title_field, _to_prose, settings.title_field != "title"
            )
            title_lists = [[title] * bool(title) for title in map(str.strip, titles)]
            fields[TITLE_FIELD] = tokens_from_lists(title_lists)
        columns = chain.from_iterable(settings.transaction_columns.values())
        matches = (name for name in columns if normalize_name(name) == normalize_name(text_field))
        if tokens := fields.pop(next(matches, TEXT), None):  # a transaction column is the text
            return Batch(Strings.from_iterable(ids), tokens, fields, skipped)
        is_required = not (settings.text_modality or settings.transaction)
        text_columns = [convert_column(name, _to_prose, is_required) for name in self.text_fields]
        texts = Strings.from_iterable(map("\n".join, zip(*text_columns, strict=True)))
        return Batch(Strings.from_iterable(ids), texts, fields, skipped)

    def _create_cell_parser(self, name: str) -> Callable[[Any], list[str]]:
        """Return a memoized parser. A list yields a token per item, any other value one token."""
        is_date, cache = name == self.settings.date_field, dict[str, list[str]]()
        is_weight = name == self.settings.weight_field
        normalize = normalize_date if is_date else _normalize_weight if is_weight else str

        def parse_cell(value: Any) -> list[str]:
            if (key := repr(value)) not in cache:
                items = _convert_items(value, None if is_date else self.settings.list_separator)
                texts = [unicodedata.normalize("NFC", " ".join(to_text(x).split())) for x in items]
                texts = [m[1] if (m := _INTEGRAL_FLOAT.fullmatch(text)) else text for text in texts]
                tokens = (
                    text for text in texts if text and not (is_date and is_missing_date(text))
                )
                cache[key] = list(map(normalize, tokens))
            return cache[key]

        return parse_cell

    def split_into_batches(
        self, sized_records: Iterable[SizedRecord], skipped: dict[str, int], first_id: int = 1
    ) -> Iterator[PendingBatch]:
        """Batch the records. Counts that their iterator adds to `skipped` move to each batch."""
        records, positions, size, next_id = list[Record](), list[int](), 0, first_id

        def create_batch() -> PendingBatch:
            default_ids = range(next_id, next_id + len(records))
            batch_skipped = dict(skipped)
            skipped.clear()
            parse = partial(self.parse_batch, records, positions, default_ids, batch_skipped)
            return PendingBatch(size, parse, self.column_names)

        for record, position, record_size in sized_records:
            if record_size > lines.MAX_DOCUMENT_BYTES:
                cause = lines.format_size_limit_message()
                raise self.file.create_error(f"{self.unit} {position}", cause)
            records.append(record)
            positions.append(position)
            if (size := size + record_size + 64) >= lines.BATCH_BYTES:
                yield create_batch()
                records, positions, size, next_id = [], [], 0, next_id + len(records)
        yield create_batch()


def tokens_from_lists(lists: list[list[str]]) -> Tokens:
    tokens = list(chain.from_iterable(lists))
    word_ids = {token: word_id for word_id, token in enumerate(dict.fromkeys(tokens))}
    starts = compute_offsets(np.fromiter(map(len, lists), np.int64, len(lists)))
    words = np.fromiter(map(word_ids.__getitem__, tokens), np.uint32, len(tokens))
    return Tokens.from_words(Strings.from_iterable(word_ids), Documents(starts, words))


def create_record_parser(
    file: InputFile,
    settings: InputSettings,
    names: list[str] | Mapping[str, Any],
    unit: str,
    location: str = "",
) -> RecordParser:
    """Return a parser for a file. `names` is its list of field names or its first record."""
    if isinstance(names, Mapping):
        fields = infer_text_fields(names, settings)
        names = list(dict(iterate_leaves(names)))
    else:
        fields = find_text_fields(names, settings)
    if not fields:
        raise file.create_error(location, format_missing_text_message(names, settings))
    return RecordParser(file, settings, fields, unit)
