"""Bibliographic exports: RIS, MEDLINE, Web of Science and BibTeX.

A record's fields are the export's original tags, and standard fields that all formats share.
"""

import logging
import re
import string
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import chain, islice, product
from typing import Any

from topicmill.corpus.formats import tables
from topicmill.corpus.readers import lines
from topicmill.corpus.readers.dates import normalize_date
from topicmill.corpus.readers.lines import InputFile, PendingBatch
from topicmill.corpus.readers.records import Record, create_record_parser
from topicmill.corpus.settings import TEXT, InputSettings

Entry = tuple[int, Record]  # with the number of its first line
# For each standard field, the tags that may hold it, in order of preference.
_RIS_TAGS = {
    "id": "ID AN DO", "title": "TI T1", "abstract": "AB N2", "authors": "AU A1", "keywords": "KW",
    "journal": "JF T2 JO JA", "doi": "DO", "year": "PY Y1 DA", "date": "DA Y1 PY",
}  # fmt: skip
_MEDLINE_TAGS = {
    "id": "PMID", "title": "TI BTI", "abstract": "AB OAB", "authors": "FAU AU",
    "keywords": "OT MH", "journal": "JT TA", "doi": "doi", "year": "DP", "date": "DP",
}  # fmt: skip
_WOS_TAGS = {
    "id": "UT", "title": "TI", "abstract": "AB", "authors": "AF AU", "keywords": "DE ID",
    "journal": "SO", "doi": "DI", "year": "PY EA", "date": "PD",
}  # fmt: skip
_BIBTEX_TAGS = {
    "id": "id", "title": "title", "abstract": "abstract", "authors": "author",
    "keywords": "author_keywords keywords", "journal": "journal journaltitle booktitle",
    "doi": "doi", "year": "year date", "date": "date month",
}  # fmt: skip
_LIST_FIELDS = {"authors", "keywords"}
_WOS_LINE_LISTS = {"AU", "AF", "BA", "BF", "BE", "CA", "GP", "CR", "C1"}  # an item on each line
_WOS_SEMICOLON_LISTS = {"DE", "ID", "WC", "SC"}
_HEAD_RECORDS = 1000  # the tag named by --text-field must occur in this many first records


@lru_cache(maxsize=1 << 14)
def _complete_date(year: str, date: str) -> str:
    """Return the most precise date in `2020/03//`, `2020 Mar-Apr` or `MAR 15`, or else `year`."""
    numeric = re.fullmatch(rf"{year}[-/]\d\d?(?:[-/]\d\d?)?|\d\d?", date.rstrip("/"))
    month = re.match(r"(?:\d{4} )?([A-Za-z]{3})[a-z]*\.?( \d\d?\b)?", date)
    with suppress(ValueError):
        if numeric:
            return normalize_date(numeric[0] if len(numeric[0]) > 2 else f"{year}-{numeric[0]}")
        if month:
            return normalize_date(f"{month[1]}{month[2] or ''} {year}")
    return year


def _standardize(entry: Record, tags: dict[str, str]) -> Record:
    record = {}
    for name, alternatives in tags.items():
        value = next(filter(None, map(entry.get, alternatives.split())), "")
        is_joined = isinstance(value, list) and name not in _LIST_FIELDS
        record[name] = " ".join(value).strip() if is_joined else value
    year = re.search(r"\b\d{4}", record["year"])
    record["year"] = year[0] if year else ""
    record["date"] = _complete_date(year[0], record["date"][:40]) if year else ""
    record[TEXT] = f"{record['title']}\n{record['abstract']}".strip()
    return entry | record


def _create_batches(
    file: InputFile,
    settings: InputSettings,
    entries: Iterable[Entry],
    tags: dict[str, str],
    skipped: Counter[str],
) -> Iterator[PendingBatch]:
    standardized = ((line, _standardize(entry, tags)) for line, entry in entries)
    if not (head := list(islice(standardized, _HEAD_RECORDS))):
        if skipped:
            cause = "has no bibliographic records; specify its format with --format"
            raise file.create_error("", cause)
        return
    names = list(dict.fromkeys(name for _, record in head for name in record))
    parser = create_record_parser(file, settings, names, "line")
    defaults = dict.fromkeys(parser.text_fields, "")  # an export omits empty tags
    sized_records = (
        (defaults | record, line, len(record[TEXT]) + 100 * len(record))
        for line, record in chain(head, standardized)
    )
    yield from parser.split_into_batches(sized_records, skipped)


def _split_records(
    file: InputFile, text: Iterable[str], start: str, end: str | None, skipped: Counter[str]
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the non-blank lines of each record.

    The parsing libraries load the entire file, and silently drop a record without its `end` tag.
    """
    record, first_line, size = list[str](), 0, 0
    for number, line in enumerate(text, 1):
        line = line.lstrip("\ufeff")  # concatenated exports have a byte-order mark each
        if line.startswith(start):
            if record and end:
                break
            if record:
                yield first_line, record
            record, first_line, size = [line], number, 0
        elif line.isspace():
            continue
        elif record:
            record.append(line)
            if (size := size + len(line)) > lines.MAX_DOCUMENT_BYTES:
                raise file.create_error(f"line {first_line}", lines.format_size_limit_message())
            if end and line.rstrip() == end:
                yield first_line, record
                record = []
        elif end and line.rstrip() == end:
            cause = f"ends a record that has no {start.strip()!r} line"
            raise file.create_error(f"line {number}", cause)
        elif not line.startswith(("FN ", "VR ", "EF")):
            skipped["lines outside records"] += 1
    if record and end:
        cause = f"the record does not end with an {end!r} line"
        raise file.create_error(f"line {first_line}", cause)
    if record:
        yield first_line, record


def _parse_tagged_lines(parser_class: Any, records: Iterable[Any]) -> Iterator[Entry]:
    """Parse with every tag unrenamed and list-valued, since rispy otherwise drops repeated tags."""
    characters = string.ascii_uppercase + string.digits
    tags = {"".join(pair): "".join(pair) for pair in product(characters, repeat=2)}
    parser = parser_class(mapping=tags, list_tags=set(tags), delimiter_tags_mapping={})
    for line, record in records:
        [entry] = parser.parse_lines(iter(record))
        yield line, {tag: value for tag, value in entry.items() if not isinstance(value, dict)}


def read_ris(file: InputFile, settings: InputSettings) -> Iterator[PendingBatch]:
    from rispy import RisParser

    skipped = Counter[str]()
    records = _split_records(file, file.read_lines(), "TY  -", "ER  -", skipped)
    entries = _parse_tagged_lines(RisParser, records)
    return _create_batches(file, settings, entries, _RIS_TAGS, skipped)


def read_medline(file: InputFile, settings: InputSettings) -> Iterator[PendingBatch]:
    from Bio import Medline

    def parse_entry(line: int, record: list[str]) -> Entry:
        for text in (text for text in record if text[4:5] != "-" and text[:6] != " " * 6):
            cause = f"the record's line {text[:40]!r} has no MEDLINE tag"
            raise file.create_error(f"line {line}", cause)
        entry = dict(Medline.read(record))  # type: ignore[no-untyped-call]
        dois = [value[:-6] for value in entry.get("AID", []) if value.endswith(" [doi]")]
        return line, entry | {"doi": dois[:1]}

    skipped = Counter[str]()
    records = _split_records(file, file.read_lines(), "PMID-", None, skipped)
    entries = (parse_entry(*record) for record in records)
    return _create_batches(file, settings, entries, _MEDLINE_TAGS, skipped)


def _split_items(text: str, separator: str = ";") -> list[str]:
    return [item.strip() for item in text.split(separator) if item.strip()]


def _convert_wos_value(tag: str, value: str | list[str]) -> str | list[str]:
    if isinstance(value, list) and tag in _WOS_LINE_LISTS:
        return value
    text = " ".join(value) if isinstance(value, list) else value
    return _split_items(text) if tag in _WOS_LINE_LISTS or tag in _WOS_SEMICOLON_LISTS else text


def read_web_of_science(file: InputFile, settings: InputSettings) -> Iterator[PendingBatch]:
    """Read the plain-text or the tab-delimited export."""
    from rispy import WokParser

    skipped, text = Counter[str](), file.read_lines()
    first_line = next(text, "")
    text = chain([first_line], text)
    entries: Iterable[Entry]
    if first_line.startswith("PT\t"):
        entries = tables.read_unquoted_records(file, text, skipped)
    else:
        entries = _parse_tagged_lines(WokParser, _split_records(file, text, "PT ", "ER", skipped))
    converted = (
        (line, {tag: _convert_wos_value(tag, value) for tag, value in entry.items()})
        for line, entry in entries
    )
    return _create_batches(file, settings, converted, _WOS_TAGS, skipped)


@cache
def _load_latex_converter() -> Callable[[str], str]:
    from pylatexenc.latex2text import LatexNodes2Text

    return LatexNodes2Text().latex_to_text


def _decode_latex(value: str) -> str:
    if "\\" in value:
        # Databases do not escape these, and a bare % would start a comment.
        escaped = re.sub(r"(?<!\\)[%&#]", r"\\\g<0>", value)
        with suppress(LookupError, AttributeError, TypeError, ValueError, RecursionError):
            return " ".join(_load_latex_converter()(escaped).split())
        value = re.sub(r"\\[A-Za-z]*", " ", value)  # a macro lacks its arguments
    return " ".join(value.replace("{", "").replace("}", "").split())


def _parse_bibtex(file: InputFile, skipped: Counter[str]) -> Iterator[Entry]:
    from bibtexparser import model
    from bibtexparser.entrypoint import parse_string

    for name in "bibtexparser", "pylatexenc":  # their warnings duplicate the error below
        logging.getLogger(name).setLevel(logging.CRITICAL)
    macros = dict[str, str]()

    def decode_value(value: str) -> str:
        if value[:1] == value[-1:] == '"':
            return _decode_latex(value[1:-1])
        return _decode_latex(value) if value[:1] == "{" else macros.get(value.lower(), value)

    block: Any
    for block in parse_string("".join(file.read_lines()), parse_stack=[]).blocks:
        line = block.start_line + 1
        while isinstance(block, model.ParsingFailedBlock):  # a repeated key or field is readable
            if block.ignore_error_block is None:
                cause = " ".join(str(getattr(block.error, "abort_reason", block.error)).split())
                raise file.create_error(f"line {line}", f"broken BibTeX ({cause})")
            block = block.ignore_error_block
        if isinstance(block, model.String):
            macros[block.key.lower()] = decode_value(block.value)
        elif isinstance(block, model.ImplicitComment):
            skipped["lines outside records"] += block.comment.count("\n") + 1
        elif isinstance(block, model.Entry):
            entry: Record = {field.key.lower(): decode_value(field.value) for field in block.fields}
            entry["author"] = _split_items(entry.get("author", ""), " and ")
            for name in entry.keys() & {"keywords", "author_keywords"}:
                entry[name] = _split_items(entry[name], ";" if ";" in entry[name] else ",")
            yield line, entry | {"id": block.key, "entry_type": block.entry_type}


def read_bibtex(file: InputFile, settings: InputSettings) -> Iterator[PendingBatch]:
    skipped = Counter[str]()
    return _create_batches(file, settings, _parse_bibtex(file, skipped), _BIBTEX_TAGS, skipped)
