"""Reading small files with a few fields per line, such as word pairs, links or relevance labels."""

import csv
import math
from pathlib import Path

from topicmill.common.errors import TopicmillError
from topicmill.corpus.readers.lines import read_numbered_lines


def _split_fields(line: str, min_fields: int) -> list[str]:
    for separator in "\t;,|":
        if line.count(separator) >= min_fields - 1:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            return [cell.strip() for cell in cells if cell.strip()]
    return line.split()


def read_rows(path: Path, encoding: str, min_fields: int) -> list[tuple[int, list[str]]]:
    """Return the line number and the fields of each line that is not a comment.

    The separator is the first that yields at least `min_fields` fields, or else whitespace.
    """
    rows = []
    for number, line in read_numbered_lines(path, encoding):
        try:
            if (line := line.strip())[:1] not in "#:" and (row := _split_fields(line, min_fields)):
                rows.append((number, row))
        except csv.Error as error:
            raise TopicmillError(f"{path}, line {number}: {error}") from error
    return rows


def parse_number(text: str) -> float:
    """Return `text` as a float, or NaN if it is not a number. A decimal comma is accepted."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan
