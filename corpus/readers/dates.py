"""Normalizing dates to ISO 8601 at day, month or year precision: 2024-02-01, 2024-02 or 2024."""

import re
from datetime import date, datetime, timedelta

from topicmill.common.errors import TopicmillError
from topicmill.corpus.readers.cells import MISSING_MARKERS

MAX_DATE_LENGTH = 100  # dateutil takes quadratic time
_MISSING_DATE_MARKERS = {*map(str.lower, MISSING_MARKERS), "none", "n.d.", "-", "0000-00-00"}
_TIMESTAMP = re.compile(r"(-?\d{9,19})(?:\.\d*)?")
_COMPACT_TIME = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d([0-5]\d){0,2}")
_YEAR_FIRST = re.compile(r"(\d{4})(?:([-/.]?)(\d\d?)(?:\2(\d\d?)(?:[T ].*)?)?)?")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?:,? .*)?")
# A component that the text omits differs between the results of parsing with these defaults.
_DEFAULT_DATES = datetime(2000, 1, 1), datetime(2004, 3, 3)


def _format_iso_date(year: int, month: int | None, day: int | None) -> str:
    iso_date = date(year, 1 if month is None else month, 1 if day is None else day).isoformat()
    return iso_date[: 4 if month is None else 7 if day is None else 10]


def _parse_textual_date(text: str) -> str:
    from dateutil import parser  # slow to import

    parsed, reparsed = (parser.parse(text, default=day, ignoretz=True) for day in _DEFAULT_DATES)
    if parsed.year != reparsed.year or not re.search(r"[A-Za-z]{3}", text):
        raise ValueError
    month = parsed.month if parsed.month == reparsed.month else None
    return _format_iso_date(parsed.year, month, parsed.day if parsed.day == reparsed.day else None)


def is_missing_date(text: str) -> bool:
    """Return whether `text` is a marker for a missing date."""
    return text.lower().removesuffix(" 00:00:00") in _MISSING_DATE_MARKERS


def _convert_timestamp(digits: str) -> str:
    """Return the date of 202402011230, or the UTC date of a Unix time in s, ms, µs or ns."""
    is_midnight_in_ms = len(digits) == 12 and int(digits) % 86_400_000 == 0
    if _COMPACT_TIME.fullmatch(digits) and not is_midnight_in_ms:
        return _format_iso_date(int(digits[:4]), int(digits[4:6]), int(digits[6:8]))
    # The unit is the coarsest that gives a year before 2287.
    units_per_second = 1000 ** ((len(digits.lstrip("-")) - 8) // 3)
    return (date(1970, 1, 1) + timedelta(int(digits) // units_per_second // 86_400)).isoformat()


def normalize_date(text: str) -> str:
    """Return `text` as an ISO date, or raise ValueError.

    A date such as 1/2/2024 is left for `apply_date_order`, because the order of day and month can
    be inferred only from the entire column.
    """
    try:
        if len(text) > MAX_DATE_LENGTH:
            raise ValueError
        if match := _TIMESTAMP.fullmatch(text):
            return _convert_timestamp(match[1])
        if (match := _YEAR_FIRST.fullmatch(text)) and (match[2] or len(text) in (4, 8)):
            month, day = (int(part) if part else None for part in match.group(3, 4))
            return _format_iso_date(int(match[1]), month, day)
        if not (match := _YEAR_LAST.fullmatch(text)):
            return _parse_textual_date(text)
        first, second = int(match[1]), int(match[3])
        year = datetime.strptime(match[4], "%Y" if len(match[4]) == 4 else "%y").year
        if match[2] == ".":  # dotted dates always have the day first
            return _format_iso_date(year, second, first)
        date(year, min(first, second), max(first, second))  # validates the date
        return f"{first}/{second}/{year}"
    except (ValueError, OverflowError):
        raise ValueError(f"holds {text[:40]!r}, which is not a date") from None


def _parse_ambiguous_dates(dates: list[str]) -> dict[str, list[int]]:
    return {text: list(map(int, text.split("/"))) for text in dates if "/" in text}


def infer_date_order(dates: list[str], explicit_order: str | None, source: str) -> str | None:
    """Return `dmy` or `mdy`, or None if the order does not matter. Raise if it is undetermined."""
    ambiguous = _parse_ambiguous_dates(dates).items()
    evidence = {"dmy" if a > b else "mdy": text for text, (a, b, _) in ambiguous if max(a, b) > 12}
    if len({*evidence, explicit_order} - {None}) > 1:
        cause = "the dates mix two orders:"
        if explicit_order:
            cause = f"--date-order {explicit_order} conflicts with the date"
        examples = [text for order, text in evidence.items() if order != explicit_order]
        raise TopicmillError(f"{source}: {cause} {' and '.join(examples)}")
    order = explicit_order or next(iter(evidence), None)
    for text in (text for text, (a, b, _) in ambiguous if a != b and not order):
        raise TopicmillError(
            f"{source}: the date {text} may have the day or the month first;"
            " specify --date-order dmy or mdy"
        )
    return order


def apply_date_order(dates: list[str], order: str | None) -> list[str]:
    """Convert the dates that `normalize_date` left ambiguous to ISO 8601, using `order`."""
    ambiguous, step = _parse_ambiguous_dates(dates).items(), -1 if order == "dmy" else 1
    resolved = {text: _format_iso_date(year, *[a, b][::step]) for text, (a, b, year) in ambiguous}
    return [resolved.get(text, text) for text in dates]
