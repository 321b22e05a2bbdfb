"""The registry of input formats, format detection by name and content, and plain text readers."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from zipfile import ZipFile

from topicmill.corpus.formats import bags, bibliographies, json_files, tables
from topicmill.corpus.formats.html_files import read_html
from topicmill.corpus.formats.signatures import (
    describe_unsupported,
    detect_bag_format,
    detect_text_format,
    match_signature,
)
from topicmill.corpus.formats.vowpal_wabbit import read_vowpal_wabbit
from topicmill.corpus.formats.word_lists import find_word_list
from topicmill.corpus.readers import archives, lines
from topicmill.corpus.readers.lines import (
    BlockTask,
    InputFile,
    LineBlock,
    PendingBatch,
    strip_compression_suffix,
)
from topicmill.corpus.readers.records import RecordParser, SizedRecord
from topicmill.corpus.settings import LABEL_FIELD, TEXT, InputSettings
from topicmill.corpus.tokens import Batch
from topicmill.kernels.text.strings import Strings


def _parse_text_block(block: LineBlock) -> Batch:
    texts = Strings.from_lines(block.validate_utf8())
    return Batch(block.file.make_ids(range(block.first_line, block.first_line + texts.size)), texts)


def _read_text_lines(file: InputFile, settings: InputSettings) -> Iterator[PendingBatch]:
    for block in file.read_blocks():
        yield PendingBatch(len(block.raw_bytes), BlockTask(_parse_text_block, block))


def _read_as_document(file: InputFile, settings: InputSettings) -> Iterator[PendingBatch]:
    text = bytearray()
    for block in file.read_blocks():
        text += block.validate_utf8()
        if len(text) > lines.MAX_DOCUMENT_BYTES:
            raise file.create_error("", lines.format_size_limit_message())
    batch = Batch(Strings.from_iterable([file.id_prefix[:-1]]), Strings.from_bytes([bytes(text)]))
    yield PendingBatch.from_batch(256 + len(text), batch)


def _read_mallet(file: InputFile, settings: InputSettings) -> Iterator[PendingBatch]:
    names, skipped = (settings.id_field, LABEL_FIELD, TEXT), Counter[str]()

    def read_records() -> Iterator[SizedRecord]:
        for number, line in enumerate(file.read_lines(), 1):
            cells = line.split("\t" if line.count("\t") > 1 else None, 2)
            if line.isspace():
                skipped["blank lines"] += 1
            elif len(cells) < 2:
                raise file.create_error(f"line {number}", "expected a name, a label and a text")
            else:
                yield dict(zip(names, [*cells, ""], strict=False)), number, len(line)

    return RecordParser(file, settings, [TEXT], "line").split_into_batches(read_records(), skipped)


Reader = Callable[[InputFile, InputSettings], Iterator[PendingBatch]]
# Each format's reader and file name pattern. The first matching pattern takes precedence.
INPUT_FORMATS: dict[str, tuple[Reader, str]] = {
    "jsonl": (json_files.read_json_lines, r".*\.(jsonl|ndjson)"),
    "json": (json_files.read_json_values, r".*\.json"),
    "csv": (tables.read_delimited, r".*\.csv"),
    "tsv": (tables.read_delimited, r".*\.(tsv|tab)"),
    "plain-tsv": (tables.read_delimited, ""),
    "xlsx": (tables.read_spreadsheet, r".*\.(xls[xmb]?|ods)"),
    "parquet": (tables.read_parquet, r".*\.(parquet|pq)"),
    "ris": (bibliographies.read_ris, r".*\.ris"),
    "medline": (bibliographies.read_medline, r".*\.(nbib|medline)"),
    "wos": (bibliographies.read_web_of_science, r".*\.(ciw|isi)"),
    "bibtex": (bibliographies.read_bibtex, r".*\.bib(tex)?"),
    "html": (read_html, r".*\.(x?html|htm)"),
    "vw": (read_vowpal_wabbit, r".*\.vw(\.txt)?"),
    "mallet": (_read_mallet, r".*\.mallet(\.txt)?"),
    "uci": (bags.read_uci, r"docword[._].*|.*\.uci"),
    "mm": (bags.read_matrix_market, r".*\.(mm|mtx)"),
    "ldac": (bags.read_lda_c, r".*\.(lda-?c|blei)"),
    "libsvm": (bags.read_libsvm, r".*\.(libsvm|svmlight)"),
    "text": (_read_text_lines, ".*"),
}
BAG_OF_WORDS_FORMATS = {"uci", "mm", "ldac", "libsvm"}
BAG_FORMATS = {"vw", *BAG_OF_WORDS_FORMATS}
_FILE_NAMES = re.compile(
    "|".join(f"(?P<f{n}>{v[1]})" for n, v in enumerate(INPUT_FORMATS.values())), re.S
)
_UNSUPPORTED_SUFFIXES = {".xml": "XML", ".yaml": "YAML", ".yml": "YAML", ".ipynb": "a notebook"}
_FASTTEXT_LINE = r"[^\s,;]++[ \t]"  # after the label prefix


def detect_format(path: Path, settings: InputSettings) -> str:
    """Return the format from --format or the file name. `text` defers to content detection."""
    name = strip_compression_suffix(path).name.lower()
    if settings.format:
        return settings.format
    if name.endswith(".dat") and (settings.vocabulary or find_word_list(path)):
        return "ldac"
    match = _FILE_NAMES.fullmatch(name)
    group = match and match.lastgroup
    format_name = list(INPUT_FORMATS)[int(group[1:])] if group else "text"
    return "tsv" if format_name == "text" and _has_column_settings(settings) else format_name


def _has_column_settings(settings: InputSettings) -> bool:
    return settings.text_field != TEXT or settings.id_field != "id" or bool(settings.transaction)


def _detect_content_format(
    file: InputFile, format_name: str, settings: InputSettings, is_member: bool
) -> str:
    """Return the format of a text file whose name suggests `format_name`. Raise if unsupported."""
    head = file.decode_head()
    if settings.format or format_name not in ("text", "csv", "tsv") or "\0" in head:
        return format_name
    suffix = strip_compression_suffix(file.path).suffix.lower()
    detected = detect_text_format(head, file.is_head_truncated, is_member)
    detected = detected or _UNSUPPORTED_SUFFIXES.get(suffix)
    if detected in INPUT_FORMATS:
        return detected
    if detected:
        raise file.create_error("", f"{describe_unsupported(detected)}, or use --format text")
    fasttext_line = re.escape(settings.label) + _FASTTEXT_LINE
    if not _has_column_settings(settings) and re.match(fasttext_line, head):
        return "text" if format_name == "text" else "lines"
    if format_name != "text":
        return format_name
    if bag_format := detect_bag_format(head):
        cause = f"holds bags of words; use --format {bag_format}, or --format text for plain lines"
        raise file.create_error("", cause)
    return "tsv" if tables.is_table(head, settings, is_member) else "text"


def _parse_with_skipped(pending: PendingBatch, skipped: Counter[str]) -> Batch:
    batch = pending.parse()
    return batch._replace(skipped=skipped + Counter(batch.skipped))


def _read_zip(file: InputFile, settings: InputSettings, is_member: bool) -> Iterator[PendingBatch]:
    with tables.open_seekable(file, "a ZIP archive") as stream, ZipFile(stream) as archive:
        if (container := archives.detect_container_format(archive)) == "xlsx":
            stream.seek(0)
            yield from tables.read_spreadsheet(replace(file, stream=stream), settings)
            return
        if container:
            raise file.create_error("", describe_unsupported(container))
        members, skip_reasons = archives.list_members(archive)
        is_directory, skipped = is_member or len(members) > 1, Counter(skip_reasons)
        for member in archives.open_members(file, archive, members):
            format_name = detect_format(member.path, settings)
            if format_name in BAG_FORMATS:
                cause = f"the format {format_name} is not read from ZIP; extract it first"
                raise member.create_error("", cause)
            for pending in _read_file(member, format_name, settings, is_directory, is_in_zip=True):
                yield pending._replace(parse=partial(_parse_with_skipped, pending, skipped))
                skipped = Counter()


def _read_file(
    file: InputFile,
    format_name: str,
    settings: InputSettings,
    is_member: bool,
    is_in_zip: bool = False,
) -> Iterator[PendingBatch]:
    if format_name in (*BAG_FORMATS, "xlsx", "parquet"):
        yield from INPUT_FORMATS[format_name][0](file, settings)
        return
    with file.open_with_head() as opened:
        binary_format = match_signature(opened.head)
        if binary_format == "ZIP" and is_in_zip:
            cause = "is a ZIP archive or an Office file within ZIP; extract it first"
            raise file.create_error("", cause)
        if binary_format == "ZIP":
            yield from _read_zip(opened, settings, is_member)
        elif binary_format == "Parquet":
            yield from tables.read_parquet(opened, settings)
        else:
            detected = _detect_content_format(opened, format_name, settings, is_member)
            if detected == "text" and is_member:
                yield from _read_as_document(opened, settings)
            else:
                yield from INPUT_FORMATS["text" if detected == "lines" else detected][0](
                    opened, settings
                )


def _parse_member(file: InputFile, format_name: str, settings: InputSettings) -> Batch:
    batches = [pending.parse() for pending in _read_file(file, format_name, settings, True)]
    batches = batches or [Batch(Strings.from_iterable([]), Strings.from_iterable([]))]
    return Batch.concatenate(batches)


def read_batches(
    file: InputFile, format_name: str, settings: InputSettings, is_member: bool
) -> Iterator[PendingBatch]:
    """Read a file whose name suggests `format_name`. If `is_member`, plain text is one document."""
    # A small member is opened only by the thread and the rank that parse it.
    if is_member and format_name in ("text", "html") and file.path.suffix.lower() != ".zip":
        with file.translate_errors():
            size = file.path.stat().st_size
        is_uncompressed = strip_compression_suffix(file.path) == file.path
        if size < lines.BATCH_BYTES and (size < 1 << 16 or is_uncompressed):
            return iter(
                [PendingBatch(256 + size, partial(_parse_member, file, format_name, settings))]
            )
    return _read_file(file, format_name, settings, is_member)
