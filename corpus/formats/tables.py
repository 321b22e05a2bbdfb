"""Readers of tables: delimited text (CSV, TSV), spreadsheets and Parquet."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import Any

from topicmill.common.errors import TopicmillError
from topicmill.corpus.readers.cells import MISSING_MARKERS
from topicmill.corpus.readers.field_names import (
    get_nested_value,
    list_candidate_paths,
    normalize_name,
)
from topicmill.corpus.readers.lines import (
    MAX_DOCUMENT_BYTES,
    InputFile,
    PendingBatch,
    is_plain_file,
)
from topicmill.corpus.readers.records import (
    Record,
    SizedRecord,
    create_record_parser,
    find_text_fields,
    format_missing_text_message,
    to_text,
)
from topicmill.corpus.settings import TEXT, InputSettings

Row = tuple[int, list[str]]  # the line number and the cells
HEAD_ROWS = 50  # the header must be among this many first rows
_NO_SEPARATOR = "\0"  # a character that text never contains
_COLUMN_NAME = re.compile(r"(?:[^\W\d][\w.#/()-]*+(?: [\w.#/():-]++){0,3})?")
_TEXT_FORMAT_HINT = "If each line is a document, use --format text"


def _count_nonblank(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _has_numeric_text_field(settings: InputSettings) -> bool:
    return settings.text_field.replace(",", "").isdecimal()


def _find_header(head: list[Row], settings: InputSettings) -> Row | None:
    """Return the first row that names the text field, unless data rows precede it.

    Narrower rows above it are titles. A data cell can also contain "text" or "3".
    """
    rows = [row for row in head if _count_nonblank(row[1])]
    if _has_numeric_text_field(settings):  # pandas writes column numbers as a header
        return next((row for row in rows[:1] if "".join(row[1]).isdecimal()), None)
    candidates = [
        row for row in rows if find_text_fields((c for c in row[1] if len(c) < 200), settings)
    ]
    if not (header := max(candidates, key=lambda row: _count_nonblank(row[1]) > 1, default=None)):
        return None
    width_above = max((_count_nonblank(row[1]) for row in rows if row[0] < header[0]), default=0)
    has_id = normalize_name(settings.id_field) in map(normalize_name, header[1])
    return header if has_id or width_above < max(_count_nonblank(header[1]), 2) else None


def _has_merged_rows(cells: list[str], separator: str, width: int) -> bool:
    """Return whether two stray quotes have merged several rows into one multi-line row."""
    text = separator.join(cells)
    first_count = text.count(separator, 0, text.find("\n"))
    if first_count != width - 1 or text.count(separator, text.rfind("\n")) != width - 1:
        return False
    rows = [line.split(separator) for line in text.split("\n") if line]
    regular = [row for row in rows if len(row) == width]
    if len(rows) < 2 or len(regular) < 0.9 * len(rows):
        return False
    first_cells = [row[0] for row in regular]
    if separator == "\t":
        return all(first_cells) or not any(first_cells)  # indented lines are not rows
    # Prose has commas too, but a space follows them, and its lines do not begin with serial ids.
    if any(row[1].startswith(" ") for row in regular):
        return False
    numbers = [int(cell) for cell in first_cells if cell.isdecimal() and len(cell) < 20]
    return len(rows) > 3 or [b - a for a, b in pairwise(numbers)] == [1] * (len(rows) - 1)


def _convert_rows(
    file: InputFile,
    rows: Iterable[Row],
    names: list[str],
    unit: str,
    skipped: Counter[str],
    markers: Mapping[int, Collection[str]] = {},
    separator: str | None = None,
) -> Iterator[SizedRecord]:
    """Yield records. `markers` has missing-value markers by column; `separator` checks quotes."""
    width, markers_by_column = len(names), list(markers.items())
    for line, cells in rows:
        if not (text := "".join(cells)) or text.isspace():
            skipped["empty rows"] += 1
            continue
        if cells == names:
            skipped["repeated headers"] += 1
            continue
        if len(cells) == 1 and text == "```":  # the table was copied from Markdown
            skipped["code fences"] += 1
            continue
        if separator and "\n" in text and _has_merged_rows(cells, separator, width):
            last_line = line + text.count("\n")
            raise file.create_error(
                f"line {line}",
                f"a quote opens a cell that includes the rows up to line {last_line}. Remove the"
                " quote, or use --format plain-tsv if the file has tabs and quotes are only text,"
                " or --format csv if the cell is correct",
            )
        if len(cells) < width:
            cells += [""] * (width - len(cells))
        elif len(cells) > width and _count_nonblank(cells[width:]):
            has_header = names != _number_columns(width)
            expected = f"the header has {width}" if has_header else f"most rows have {width}"
            cause = f"{len(cells)} cells, and {expected}; quote cells that contain the separator"
            raise file.create_error(f"{unit} {line}", cause)
        for column, column_markers in markers_by_column:
            if len(cells[column]) < 5 and cells[column] in column_markers:
                cells[column] = ""
                skipped["missing-value markers"] += 1
        yield dict(zip(names, cells, strict=False)), line, len(text)


def _number_columns(width: int) -> list[str]:
    return [str(number + 1) for number in range(width)]


def _count_columns(head: list[Row]) -> int:
    """Return the most common width of a table without a header. Ties go to the smallest."""
    widths = Counter(len(cells) for _, cells in head if _count_nonblank(cells))
    return max(widths, key=lambda width: (width > 1, widths[width], -width))


def _count_survey_headers(names: list[str], rows: list[Row]) -> int:
    """Return how many of `rows` are Qualtrics' rows of questions and of import ids."""
    for count, (_, cells) in enumerate(rows[:2], 1):
        if any(cell.startswith('{"ImportId":') for cell in cells):
            return count
    first = dict(zip(names, rows[0][1], strict=False)) if rows else {}
    return int(first.get("ResponseId") == "Response ID")


def _choose_markers(
    names: list[str], rows: list[Row], fields: Iterable[str]
) -> dict[int, Collection[str]]:
    """Return the missing-value markers of each column that is in `fields`."""
    markers, normalized_fields = dict[int, Collection[str]](), set(map(normalize_name, fields))
    for column in (n for n, name in enumerate(names) if normalize_name(name) in normalized_fields):
        values = {cells[column] for _, cells in rows if len(cells) > column} - {"NA"}
        has_codes = any(re.fullmatch("[A-Z]{2}", value) for value in values)  # EU, NA, US
        markers[column] = MISSING_MARKERS - {"NA"} if has_codes else MISSING_MARKERS
    return markers


def _batch_rows(
    file: InputFile,
    rows: Iterator[Row],
    settings: InputSettings,
    unit: str,
    separator: str | None = None,
) -> Iterator[PendingBatch]:
    head, skipped = list(islice(rows, HEAD_ROWS)), Counter[str]()
    if not any(_count_nonblank(cells) for _, cells in head):
        head += islice((row for row in rows if _count_nonblank(row[1])), HEAD_ROWS)
    widest = max((cells for _, cells in head), key=_count_nonblank, default=[])
    if not _count_nonblank(widest):
        return
    if header := _find_header(head, settings):
        line, names = header
        skipped["rows above the header"] = sum(_count_nonblank(c) > 0 for n, c in head if n < line)
    elif _has_numeric_text_field(settings):
        line, names = 0, _number_columns(_count_columns(head))
    else:
        cause = format_missing_text_message(widest, settings)
        cause += ", or its column number if there is no header"
        raise file.create_error("", f"{cause}. {_TEXT_FORMAT_HINT}" if unit == "line" else cause)
    parser = replace(create_record_parser(file, settings, names, unit), column_names=names)
    counts = Counter(map(normalize_name, names))
    for name in *parser.text_fields, settings.id_field, *settings.fields:
        if counts[normalize_name(name)] > 1:
            raise file.create_error(f"{unit} {line}", f"several columns are named {name!r}")
    data_rows = [row for row in head if row[0] > line]
    if count := _count_survey_headers(names, data_rows):
        skipped["survey header rows"], data_rows = count, data_rows[count:]
    markers = _choose_markers(names, data_rows, [*parser.text_fields, *settings.fields])
    separator = separator if len(names) > 1 else None
    records = _convert_rows(file, chain(data_rows, rows), names, unit, skipped, markers, separator)
    yield from parser.split_into_batches(records, skipped)


def _parse_rows(
    file: InputFile, lines: Iterable[str], separator: str, quoting: Any
) -> Iterator[Row]:
    csv.field_size_limit(MAX_DOCUMENT_BYTES)
    reader = csv.reader(
        lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise file.create_error(
            f"line {line}",
            f"a quoted cell does not end correctly ({error}). If the file is tab-separated and"
            " quotes are literal text, use --format plain-tsv",
        ) from error


def read_unquoted_records(
    file: InputFile, lines: Iterable[str], skipped: Counter[str]
) -> Iterator[tuple[int, Record]]:
    """Yield the line number and the record of each row under a tab-separated header."""
    rows = _parse_rows(file, lines, "\t", csv.QUOTE_NONE)
    names = [name.strip() for name in next(rows)[1]]
    records = _convert_rows(file, rows, names, "line", skipped)
    return ((line, record) for record, line, _ in records)


def _split_head(lines: list[str], separator: str, quoting: Any) -> list[list[str]]:
    rows = list[list[str]]()
    with suppress(csv.Error):
        rows.extend(csv.reader(lines, delimiter=separator, quoting=quoting))
    return [cells for cells in rows if "".join(cells).strip()]


def _is_regular_table(
    rows: list[list[str]], separator: str, settings: InputSettings, is_member: bool
) -> bool:
    widths = Counter(map(len, rows))
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    first = next((row for row in rows[:5] if len(row) == width and _count_nonblank(row) > 1), None)
    if not first or len(rows) < 2:
        return bool(first and separator == "\t" and TEXT in first)  # a header alone
    is_header = all(_COLUMN_NAME.fullmatch(c.strip() if separator == "\t" else c) for c in first)
    if is_header and find_text_fields(first, settings):
        return widths[width] > max(len(rows) / 2, 1)
    if widths[width] < 0.9 * len(rows) or widths[width] * width < 6:
        return False
    if separator == "\t":  # a file of verses or of a dialogue has two columns
        return not is_member or (width > 2 and first is rows[0])
    # In prose, a space follows a comma, unless the comma is in a number.
    pairs = (pair for cells in rows for pair in pairwise(cells))
    is_prose = any(b[:1] == " " or (a[-1:].isdigit() and re.match(r"\d+ ", b)) for a, b in pairs)
    return not is_prose and not is_member and widths[width] > 2 and (is_header or width > 2)


def is_table(head: str, settings: InputSettings, is_member: bool) -> bool:
    """Return whether text without a table's file extension is a delimited table, and not prose.

    A directory's member needs more evidence, since it is otherwise one document.
    """
    start = "\n".join(head.lstrip()[:2000].split("\n", 8)[:8])
    for separator in "\t,;|":
        # In a table, a comma is seldom followed by a space, so most prose is not parsed.
        spaced_count = start.count(f"{separator} ") + start.count(f"{separator}\n")
        if start.count(separator) <= (0 if separator == "\t" else spaced_count):
            continue
        lines = [f"{line}\n" for line in head.split("\n", 200)[:200]]
        for quoting in [csv.QUOTE_MINIMAL] + [csv.QUOTE_NONE] * (separator == "\t"):
            rows = _split_head(lines, separator, quoting)
            if _is_regular_table(rows, separator, settings, is_member):
                return True
    return False


def read_delimited(file: InputFile, settings: InputSettings) -> Iterator[PendingBatch]:
    """Read delimited text, using the separator that yields the widest header."""
    lines, is_plain = file.read_lines(), settings.format == "plain-tsv"
    head = list(islice(lines, HEAD_ROWS))
    quoting = csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL

    def score_separator(separator: str) -> tuple[int, int]:
        rows: list[Row] = []
        with suppress(TopicmillError):  # the head may end within a cell
            rows.extend(_parse_rows(file, head, separator, quoting))
        header = _find_header(rows, settings)
        widths = Counter(len(cells) for _, cells in rows)
        regular = max((count for width, count in widths.items() if width > 1), default=0)
        return (_count_nonblank(header[1]), 0) if header else (0, regular)

    separator = "\t" if is_plain else max(_NO_SEPARATOR + "\t,;|", key=score_separator)
    rows = _parse_rows(file, chain(head, lines), separator, quoting)
    checked_separator = None if settings.format == "csv" else separator
    return _batch_rows(file, rows, settings, "line", checked_separator)


@contextmanager
def open_seekable(file: InputFile, format_name: str) -> Iterator[Any]:
    """Yield a seekable stream, and report the parsing library's errors as a damaged file."""
    with file.open_binary() as stream:
        try:
            yield stream if is_plain_file(stream) else io.BytesIO(stream.read())
        except (TopicmillError, MemoryError, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:  # a Rust panic does not derive from Exception
            raise file.create_error("", f"damaged, or not {format_name}: {error}") from error


def _read_sheet(sheet: Any, count: int | None = None) -> Iterator[Row]:
    cells = sheet.to_python(skip_empty_area=False, nrows=count)
    return enumerate((list(map(to_text, row)) for row in cells), 1)


def read_spreadsheet(file: InputFile, settings: InputSettings) -> Iterator[PendingBatch]:
    """Read the sheet named by --sheet, or else the only sheet that has the text field."""
    from python_calamine import CalamineWorkbook

    with open_seekable(file, "a spreadsheet") as stream:
        workbook = CalamineWorkbook.from_filelike(stream)
        names = workbook.sheet_names
        if settings.sheet:
            names = [n for n in names if normalize_name(n) == normalize_name(settings.sheet)]
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names]
        nonempty = [sheet for sheet in sheets if sheet.height]
        with_header = [
            s for s in nonempty if _find_header(list(_read_sheet(s, HEAD_ROWS)), settings)
        ]
        if len(chosen := with_header or nonempty) > 1 or not names:
            cause = f"has the sheets {workbook.sheet_names}; select one with --sheet"
            raise file.create_error("", cause)
        rows = _read_sheet(chosen[0]) if chosen else iter(())
    return _batch_rows(file, rows, settings, "row")


def _list_parquet_paths(name: str, dtype: Any) -> Iterator[str]:
    """Yield the column's name, or the paths within its structs."""
    if fields := getattr(getattr(dtype, "inner", dtype), "fields", None):
        for field in fields:
            yield from _list_parquet_paths(f"{name}.{field.name}", field.dtype)
    else:
        yield name


def read_parquet(file: InputFile, settings: InputSettings) -> Iterator[PendingBatch]:
    import polars as pl  # slow to import

    with open_seekable(file, "Parquet") as stream:
        table = pl.scan_parquet(stream)
        paths = [list(_list_parquet_paths(*column)) for column in table.collect_schema().items()]
        parser = create_record_parser(file, settings, list(chain.from_iterable(paths)), "row")
        fields = *parser.text_fields, *settings.id_names, *settings.fields, settings.title_field
        candidates = (list_candidate_paths(name, parser.text_fields[0]) for name in fields)
        required = set(map(normalize_name, chain.from_iterable(candidates)))
        columns = [n for n, names in enumerate(paths) if required & set(map(normalize_name, names))]
        if "." not in parser.text_fields[0]:
            parser = replace(parser, column_names=list(chain.from_iterable(paths)))
        table = table.select(pl.nth(columns))

        def read_rows() -> Iterator[SizedRecord]:
            frames = table.collect_batches(chunk_size=1000)
            for number, row in enumerate(chain.from_iterable(f.to_dicts() for f in frames), 1):
                texts = (get_nested_value(row, name) for name in parser.text_fields)
                yield row, number, sum(len(str(text)) for text in texts)

        yield from parser.split_into_batches(read_rows(), {})
