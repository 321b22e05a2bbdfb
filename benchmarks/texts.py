"""Corpora for fastText's models, lowercased and tokenized as in its tutorials."""

import gzip
import json
import random
import re
from pathlib import Path

from benchmarks.evaluation import SOURCES

WORD, WORD_OR_PUNCTUATION = re.compile(r"[^\W_]+"), re.compile(r"\w+|[^\w\s]")


def read_records(path: Path) -> list[dict]:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return list(map(json.loads, lines))


def _write_lines(path: Path, lines: list[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def write_records(path: Path, records: list[dict]) -> Path:
    _write_lines(path, list(map(json.dumps, records)))
    return path


def prepare_plain_text(source: str, data: Path, work: Path) -> Path:
    """Return the path of a file with one tokenized article per line."""
    path = work / f"{source}.words.txt"
    if not path.exists():
        records = read_records(data / f"{source}.jsonl.gz")
        _write_lines(path, [" ".join(WORD.findall(record["text"].lower())) for record in records])
    return path


def _get_labels(record: dict) -> list[str]:
    return record["labels"] if "labels" in record else [record["label"]]


def _format_labelled_line(record: dict) -> str:
    labels = [f"__label__{label.replace(' ', '_')}" for label in _get_labels(record)]
    return " ".join(labels + WORD_OR_PUNCTUATION.findall(record["text"].lower()))


def prepare_labelled_text(name: str, split: str, data: Path, work: Path) -> tuple[Path, Path]:
    """Return the paths of the tokenized lines and of the raw records, shuffled for fastText."""
    lines, raw = (work / f"{name}.{split}.labelled.{suffix}" for suffix in ("txt", "jsonl"))
    if not raw.exists():
        records = read_records(data / SOURCES[name])
        for number, record in enumerate(records):
            record.setdefault("split", "train" if number % 4 else "test")
        records = [record for record in records if record["split"] == split and _get_labels(record)]
        random.Random(0).shuffle(records)
        _write_lines(lines, list(map(_format_labelled_line, records)))
        write_records(raw, [{"text": r["text"], "label": _get_labels(r)} for r in records])
    return lines, raw


def strip_labels(lines: Path) -> Path:
    path = lines.with_suffix(".bare")
    path.write_text(re.sub(r"__label__\S* ", "", lines.read_text(encoding="utf-8")), "utf-8")
    return path
