"""Values that were converted to text when a table was saved: lists and missing-value markers."""

import ast
import json
import re

# The representations of a missing value in R, pandas, Excel and databases.
MISSING_MARKERS = frozenset(
    {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "\\N"}
)
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_LITERAL = rf"u?(?:{_QUOTED})|[-+]?\.?\d[\d.]*+(?:e[-+]?\d++)?|True|False|true|false"
_ITEM = re.compile(
    rf"\s*+(?:(?:np\.\w++\()?(?:({_LITERAL})|None|null|nan|NaN|<NA>|(\.\.\.))\)?)(?:\s*+,|\s++|\Z)",
    re.S,
)
_ARRAY = re.compile(r"array\((\[.*\])(?:,\s*+dtype=[^()]*+)?\)", re.S)
_BRACKETS = {"[]", "()", "{}"}


def _decode_literal(literal: str) -> str:
    if literal[-1] not in "'\"":
        return literal.removesuffix(".")  # NumPy prints 2.0 as 2.
    literal = literal.removeprefix("u")
    if "\\" not in literal:
        return literal[1:-1]
    for decode in json.loads, ast.literal_eval:
        try:
            return decode(literal)
        except (ValueError, SyntaxError):
            continue
    return literal[1:-1]


def parse_list_cell(text: str) -> list[str] | None:
    """Return the items of a list printed by Python, JSON, NumPy or Spark, or None if not a list."""
    text = text.strip()
    if array := _ARRAY.fullmatch(text):
        text = array[1]
    if text[:1] + text[-1:] not in _BRACKETS:
        return None
    body, items, position = text[1:-1].strip(), [], 0
    if text[0] != "[" and not body.startswith(("'", '"')):
        return None  # a parenthetical comment or an interval
    while match := _ITEM.match(body, position):
        if match[2] and position:
            raise ValueError("holds a list that was abbreviated with '...' when it was saved")
        if match[1]:
            items.append(_decode_literal(match[1]))
        position = match.end()
    if position == len(body):
        return items
    if re.match(r"""[\[({]['"\d]""", body) or (text[0] == "{" and ":" in body):
        raise ValueError("should hold a value or a list of values")
    is_unquoted_list = text[0] == "[" and ", " in body and not re.search(r"""[\[\]]|^['"]""", body)
    return body.split(", ") if is_unquoted_list else None
