"""Recognizing a format from the first bytes of a file, by patterns that prose does not match."""

import json
import re
from itertools import islice

_BINARY_SIGNATURES = {
    "ZIP": (b"PK\3\4", b"PK\5\6"),
    "Parquet": (b"PAR1\x15",),
    "HDF5": (b"\x89HDF",),
    "Arrow": (b"ARROW1\0", b"\xff\xff\xff\xff"),
    "NumPy": (b"\x93NUMPY",),
    "Avro": (b"Obj\1",),
    "PDF": (b"%PDF-1.", b"%PDF-2."),
}
JAVASCRIPT_ASSIGNMENT = re.compile(r"\s*(?:window\.|(?:var|let|const) +)[\w.$]+ *=\s*(?=[\[{])")
_JSON_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_JSON_OBJECT = re.compile(rf"[\s\[]*+\{{\s*+{_JSON_STRING}\s*+:")
_JSON_ARRAY = re.compile(rf"\s*+\[[\s\[]*+(?:[-\d.]++\s*+,\s*+)*+{_JSON_STRING}\s*+[,\]]")
_JSON_LINE = re.compile(rf"\s*+\{{\s*+{_JSON_STRING}\s*+:.*\}}\s*")
_MARKUP_PROLOG = re.compile(r"(?:\s++|<\?xml[^>]*+>|<!--.*?-->)*+", re.S)
_HTML_PAGE = re.compile(r"<(?:!doctype\s+html|html|head|body)\b[^>]*+>\s*+(?:<|(?<=\n))", re.I)
_ROOT_ELEMENT = re.compile(r"<([A-Za-z][\w:.-]*+)(?:\s[^<>]*+)?>[ \t]*+[\n<]")
_HTML_ELEMENT = re.compile(r"div|p|h[1-6]|table|[ou]l|section|main|meta|title|span|style|script")
_BIBTEX_ENTRY = r"@\w++\s*+[{(]\s*+(?:[^,={}\n]*+,\s*+)?[\w-]++\s*+="
# For each format, a pattern for the start of a record, and one for its other lines.
_TAGGED_FORMATS = {
    "ris": (r"TY  ?- \S++\s*\n[A-Z][A-Z\d]  ?-", r"[A-Z][A-Z\d]  ?-"),
    "medline": (r"PMID- \d++\s*\n[A-Z][A-Z ]{3}- ", r"[A-Z][A-Z ]{3}- | {6}"),
    "wos": (r"FN .*\n+VR \d|PT [A-Z]\s*\n[A-Z]{2} ", r"[A-Z][A-Z\d]( |$)| {3}"),
    "bibtex": (_BIBTEX_ENTRY, r"\s*+([@}%]|[\w-]++\s*+=)"),
}
_RECORD_STARTS = "|".join(f"(?P<{name}>{start})" for name, (start, _) in _TAGGED_FORMATS.items())
_FIRST_RECORD, _LATER_RECORD = re.compile(_RECORD_STARTS), re.compile(f"\n(?:{_RECORD_STARTS})")
_MAX_PREAMBLE_WORDS = 10
_COMMENT_LINES = re.compile(r"(?:\s++|%.*+|@(?i:comment|preamble).*+)*+")
# Formats with no reader, by a pattern for the start of the file.
_UNSUPPORTED_HEADERS = {
    "RTF": r"\{\\rtf\d",
    "PostScript": r"%!PS",
    "LaTeX": r"(?:%.*+\s++)*+\\documentclass[\[{]",
    "mbox": r"From \S++ +(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun) .*\d{4}\n[\w-]++: ",
    "WARC": r"WARC/\d\.\d++\n",
    "ARFF": r"(?:%.*+\s++)*+@(?i:relation) .*+\s++(?:%.*+\s++)*+@(?i:attribute)\s",
    "WebVTT subtitles": r"WEBVTT\b.*+\n(?s:.*?) --> ",
    "SRT subtitles": r"\d++\n\d\d:\d\d:\d\d[,.]\d++ --> ",
    "EndNote's tagged format": r"%0 [A-Z].*+\n%\S ",
    "CoNLL-U": r"(?:#.*+\n)++1(?:-\d)?(?:\t[^\t\n]++){9}\n",
    "an SQL dump": r"--\s++(?:-- )?(?:MySQL|MariaDB|PostgreSQL database|phpMyAdmin SQL) [Dd]ump",
    "Python literals, which are not JSON": r"\[?\{u?'[^'\n]++': .*[,}\]]$",
    "a Git LFS pointer": r"version https://git-lfs\.",
}
_UNSUPPORTED = re.compile(
    r"\s*+(?:" + "|".join(f"({header})" for header in _UNSUPPORTED_HEADERS.values()) + ")", re.M
)
# Bags of words, by a pattern for every line.
_BAG_LINES = {
    "ldac or libsvm": re.compile(r"[-+]?\d++(?:\s++\d++:[\d.]++)++\s*+"),
    "vw": re.compile(r"(?:\S++ )?\|@?[A-Za-z_]\w*+ [^|]++(?:(?<= )\|[^|]*+)*+"),
}
_BAG_HEADERS = {
    "mm": re.compile(r"%%MatrixMarket matrix"),
    "uci": re.compile(r"(?:\d++\n){3}(?:\d++ \d++ \d++\n){2}"),
}


def describe_unsupported(name: str) -> str:
    if name == "ZIP":  # it is read only as a container of documents
        return "is a ZIP archive; extract it first"
    return f"cannot read this format ({name}); convert it to text, CSV or JSON Lines"


def match_signature(head: bytes) -> str | None:
    """Return the name of a common data format that starts with `head`, or None."""
    for name, signatures in _BINARY_SIGNATURES.items():
        if head.startswith(signatures):
            return name
    return None


def detect_binary_format(head: bytes) -> str | None:
    """Return the name of any binary format that starts with `head`, or None."""
    if name := match_signature(head):
        return name
    # Some magic numbers are ordinary letters, such as BM, so they count only in binary data.
    if b"\0" not in head:
        return None
    import puremagic

    try:
        matches = puremagic.magic_string(head)
    except puremagic.PureError:
        return None
    names = (match.name for match in matches if len(match.byte_match.strip(b"\0")) > 2)
    return next(names, None)


def _matches_most_lines(pattern: re.Pattern[str] | str, head: str) -> bool:
    """Return whether `pattern` matches the start of over half of the non-blank lines."""
    matches = [bool(re.match(pattern, line)) for line in head.split("\n") if line.strip()]
    return 2 * sum(matches) > len(matches)


def _detect_json(head: str, is_truncated: bool) -> str | None:
    if assignment := JAVASCRIPT_ASSIGNMENT.match(head):
        value = head[assignment.end() :]
        return "json" if _JSON_OBJECT.match(value) or value.strip("[]; \n") == "" else None
    if (is_object := _JSON_OBJECT.match(head)) or _JSON_ARRAY.match(head):
        head = head.strip()
        try:
            _, end = json.JSONDecoder(strict=False).raw_decode(head)
        except json.JSONDecodeError as error:
            is_incomplete = is_truncated and "\n" not in head[error.pos :]
            if is_incomplete or (is_object and error.pos > head.find("\n") >= 0):
                return "json"
        except (ValueError, RecursionError):
            return "json"
        else:
            remainder = head[end:].lstrip(", \t\n")
            if not remainder or _JSON_OBJECT.match(remainder) or _JSON_ARRAY.match(remainder):
                is_line = head[end : end + 1] == "\n" and "\n" not in head[:end]
                return "jsonl" if is_line else "json"
    # Damaged JSON Lines must reach the reader, which locates the error.
    return "jsonl" if '\n{"' in head and _matches_most_lines(_JSON_LINE, head) else None


def _detect_markup(head: str, is_truncated: bool) -> str | None:
    prolog = _MARKUP_PROLOG.match(head)
    body = head[prolog.end() if prolog else 0 :]
    if _HTML_PAGE.match(body):
        return "html"
    if re.match(r"<\?xml\s+version=[^>]*+>\s*+(<|$)|<!DOCTYPE [^>]*+>\s*+<", head.lstrip()):
        return "XML"
    root = _ROOT_ELEMENT.match(body)
    if not root or ("</" if is_truncated else f"</{root[1]}>") not in body:
        return None
    first_line, _, remainder = body.partition("\n")
    if f"</{root[1]}>" in first_line and not (
        first_line.rstrip().endswith(">") and remainder.lstrip()[:1] in ("", "<")
    ):
        return None  # prose with inline markup
    if not _HTML_ELEMENT.fullmatch(root[1].lower()):
        return "XML"
    # Fragments that are closed on their own line, such as posts, are one document each.
    return None if f"</{root[1]}>" in first_line and remainder.strip() else "html"


def _detect_tagged_format(head: str, is_member: bool) -> str | None:
    comments = _COMMENT_LINES.match(head)
    if first := _FIRST_RECORD.match(head, comments.end() if comments else 0):
        return first.lastgroup
    # Some databases write a preamble. One record after prose is only a citation.
    starts = list(islice(_LATER_RECORD.finditer(head), 2))
    if len(starts) < 2 or not (name := starts[0].lastgroup):
        return None
    if is_member and len(head[: starts[0].start()].split()) > _MAX_PREAMBLE_WORDS:
        return None  # a message that quotes some references
    return name if _matches_most_lines(_TAGGED_FORMATS[name][1], head) else None


def detect_text_format(head: str, is_truncated: bool, is_member: bool) -> str | None:
    """Return a value of --format, the name of a format that has no reader, or None.

    `head` is the start of the text, with \\n line ends. Delimited tables are not detected here.
    `is_member` is true if the file is in a directory, where plain text is one document.
    """
    if unsupported := _UNSUPPORTED.match(head):
        return list(_UNSUPPORTED_HEADERS)[(unsupported.lastindex or 1) - 1]
    if head.startswith("PT\t") and {"TI", "UT"} <= set(head.partition("\n")[0].split()):
        return "wos"
    return (
        _detect_json(head, is_truncated)
        or _detect_markup(head, is_truncated)
        or _detect_tagged_format(head, is_member)
    )


def detect_bag_format(head: str) -> str | None:
    """Return the --format values that match a bag-of-words file, or None."""
    for name, pattern in _BAG_HEADERS.items():
        if pattern.match(head):
            return name
    for name, pattern in _BAG_LINES.items():
        if pattern.match(head) and all(map(pattern.fullmatch, head.split("\n", 50)[:-1] or [head])):
            return name
    return None
