"""JSON objects that contain many documents: pandas' orients, and responses like {"data": [...]}."""

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain
from typing import Any

from topicmill.corpus.readers.field_names import MAX_DEPTH, iterate_leaves, normalize_name
from topicmill.corpus.readers.records import Record, find_text_fields, infer_text_fields
from topicmill.corpus.settings import InputSettings

# In a sequence of objects, only these keys mark an API response page. Other lists are fields.
_PAGE_KEYS = {"data", "results", "items", "hits", "records", "response", "statuses"}


def _add_ids(ids: Iterable[Any], records: Iterable[Record]) -> Iterator[Record]:
    """Add the table's index to each record as its id, unless it has an `id` column."""
    for index, record in zip(ids, records, strict=True):
        yield record if "id" in map(normalize_name, record) else {"id": index, **record}


def _read_table(value: Record, settings: InputSettings) -> Iterable[Record] | None:
    """Return the rows of pandas' `split`, `columns` and `index` orients, or of lists as columns."""
    names, rows = value.get("columns"), value.get("data")
    if isinstance(names, list) and isinstance(rows, list) and rows and isinstance(rows[0], list):
        names, index = list(map(str, names)), value.get("index")
        for number, row in enumerate(rows, 1):
            if not isinstance(row, list) or len(row) != len(names):
                raise ValueError(f"row {number} of 'data' does not have {len(names)} cells")
        records = (dict(zip(names, row, strict=True)) for row in rows)
        has_index = isinstance(index, list) and len(index) == len(rows)
        return _add_ids(value["index"], records) if has_index else records
    columns = list(value.values())
    column_types, has_text = set(map(type, columns)), find_text_fields(value, settings)
    if column_types == {list} and (has_text or len(columns) == 1):
        text_column = value.get(has_text[0], []) if has_text else columns[0]
        if len(set(map(len, columns))) == 1 and dict not in map(type, text_column):
            names = list(value) if has_text else [settings.text_field]
            return (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
    if column_types == {dict}:
        keys = list(dict.fromkeys(chain.from_iterable(columns)))
        is_aligned = bool(keys) and all(2 * len(column) > len(keys) for column in columns)
        if infer_text_fields(columns[0], settings):
            is_keyed = len(columns) > 1 or next(iter(value)).isdecimal()
            if is_keyed and all(infer_text_fields(row, settings) for row in columns[:2]):
                return _add_ids(value, columns)
        elif is_aligned and (has_text or all(map(str.isdecimal, keys))):
            return _add_ids(keys, ({name: value[name].get(key) for name in value} for key in keys))
    if column_types == {str} and not has_text and all(any(map(str.isdigit, key)) for key in value):
        return _add_ids(value, ({settings.text_field: text} for text in columns))  # a Series
    return None


def _nest_record(path: tuple[str, ...], record: Any) -> Record:
    return reduce(lambda child, key: {key: child}, reversed(path), record)


def _read_wrapped_array(value: Record, settings: InputSettings) -> Iterable[Record] | None:
    """Return the items of the least nested array of objects that have the text."""
    level: list[tuple[tuple[str, ...], Any]] = [((key,), child) for key, child in value.items()]
    for _ in range(MAX_DEPTH):
        arrays = [
            (path, items)
            for path, items in level
            if isinstance(items, list) and items and set(map(type, items)) == {dict}
        ]
        matches = [array for array in arrays if infer_text_fields(array[1][0], settings)]
        if len(matches) > 1:
            paths = [".".join([*p, infer_text_fields(a[0], settings)[0]]) for p, a in matches]
            cause = f"has several arrays of documents; specify one of {paths} as --text-field"
            raise ValueError(cause)
        if matches:
            return matches[0][1]
        for path, items in arrays:  # --text-field may include the array's path
            if infer_text_fields(_nest_record(path, items[0]), settings):
                return (_nest_record(path, item) for item in items)
        level = [
            ((*path, key), child)
            for path, parent in level
            if isinstance(parent, dict)
            for key, child in parent.items()
        ]
    return None


def unpack_records(value: Record, settings: InputSettings, is_only: bool) -> list[Record] | None:
    """Return the documents in a top-level object, or None if it is itself one document.

    `is_only` is true if the file has no other value. Raise ValueError for an ambiguous layout.
    """
    if is_only and value and (rows := _read_table(value, settings)) is not None:
        return list(rows)
    scalars = [name for name, child in iterate_leaves(value) if name in value and child != []]
    is_page = value.keys() & _PAGE_KEYS and "id" not in map(normalize_name, value)
    if (is_only or is_page) and not find_text_fields(scalars, settings, is_strict=True):
        records = _read_wrapped_array(value, settings)
        if records is not None:
            return list(records)
        if is_page and any(value[key] == [] for key in value.keys() & _PAGE_KEYS):
            return None if infer_text_fields(value, settings) else []  # an empty page
    return None
