"""Segmentation of concatenated held-out Wikipedia paragraphs, compared with NLTK's TextTiling."""

import json
import random
import re
from itertools import accumulate, product
from pathlib import Path
from statistics import mean

from benchmarks import ours, texts
from benchmarks.bench import Bench, format_table
from topicmill.corpus.text.languages import load_stop_words

DOCUMENTS, PARAGRAPHS, MIN_SENTENCES = 200, 8, 3
SEPARATOR = "\n\n"  # TextTiling splits only here; using it after every sentence hides paragraphs
PENALTIES = 2, 3, 4, 5, 6, 8, 10, 13, 16, 20
TILINGS = [
    {"w": w, "k": k, "cutoff_policy": policy}
    for w, k, policy in product((10, 20), (3, 6, 10), (0, 1))
]
Document = list[list[str]]  # paragraphs of sentences


def create_documents(bench: Bench, part: str) -> list[Document]:
    """Return synthetic documents in which each paragraph comes from a different article."""
    rng, paragraphs = random.Random(0), []
    for record in texts.read_records(bench.data / f"enwiki.{part}.jsonl.gz"):
        split_lines = (
            re.split(r"(?<=[a-z0-9)]{2}[.!?]) (?=[A-Z])", line)
            for line in record["text"].split("\n")
        )
        if candidates := [line for line in split_lines if len(line) >= MIN_SENTENCES]:
            paragraphs.append(rng.choice(candidates))
    rng.shuffle(paragraphs)
    return [paragraphs[d * PARAGRAPHS : (d + 1) * PARAGRAPHS] for d in range(DOCUMENTS)]


def _join_sentences(document: Document) -> str:
    return SEPARATOR.join(sentence for paragraph in document for sentence in paragraph)


def compute_window_diff(document: Document, starts: list[int]) -> float:
    """Return WindowDiff over sentences, with a window of half the mean paragraph length.

    `starts` are character offsets.
    """
    lengths = (len(sentence) + len(SEPARATOR) for paragraph in document for sentence in paragraph)
    ends = list(accumulate(lengths))[:-1]
    expected = set(accumulate(map(len, document)))
    predicted = {
        min(range(len(ends)), key=lambda i: abs(ends[i] - start)) + 1 for start in starts if start
    }
    k, gaps = max(round((len(ends) + 1) / len(document) / 2), 2), range(1, len(ends) + 1)
    windows = [set(gaps[i : i + k]) for i in range(len(gaps) - k + 1)]
    return mean(len(window & expected) != len(window & predicted) for window in windows)


def _compute_mean_score(documents: list[Document], starts: list[list[int]]) -> float:
    return mean(map(compute_window_diff, documents, starts))


def _write_documents(bench: Bench, documents: list[Document]) -> Path:
    records = [{"text": _join_sentences(document)} for document in documents]
    return texts.write_records(bench.work / "joined.jsonl", records)


def _score_topicmill(bench: Bench, run: Path, documents: list[Document], *flags: object) -> float:
    source, output = _write_documents(bench, documents), bench.work / "segments.jsonl"
    ours.run_command("segment", run, source, "-o", output, "--no-tokens", *flags)
    lines = map(json.loads, output.read_text().splitlines())
    starts = [[segment["start"] for segment in line["segments"]] for line in lines]
    return _compute_mean_score(documents, starts)


def _score_text_tiling(bench: Bench, documents: list[Document], settings: dict) -> float:
    output, stop_words = bench.work / "tiles.json", sorted(load_stop_words("en"))
    source = _write_documents(bench, documents)
    bench.run_job("run_text_tiling", source=source, output=output, stopwords=stop_words, **settings)
    return _compute_mean_score(documents, json.loads(output.read_text()))


def run_segmentation(bench: Bench) -> str:
    """Train, tune each segmenter and test on three disjoint sets of articles."""
    tuning = create_documents(bench, "part2")
    test = create_documents(bench, "part3")
    source = bench.data / "enwiki.part1.jsonl.gz"
    best = min(TILINGS, key=lambda settings: _score_text_tiling(bench, tuning[:40], settings))
    rows: list[list[object]] = [
        [
            "NLTK's TextTiling",
            f"w = {best['w']}, k = {best['k']}",
            f"{_score_text_tiling(bench, test, best):.3f}",
        ]
    ]
    ordered, unordered = bench.work / "ordered.run", bench.work / "unordered.run"
    ours.train(source, ordered, "--config", "word-order")
    ours.train(source, unordered, "--config", "word-order", "--smooth-order", 0)
    no_smoothing = "--smooth-order", 0
    for name, run, flags in [
        ("No regularizer", unordered, no_smoothing),
        ("In training alone", ordered, no_smoothing),
        ("In `segment` alone", unordered, ()),
    ]:
        penalty = min(
            PENALTIES, key=lambda p: _score_topicmill(bench, run, tuning, "--penalty", p, *flags)
        )
        score = _score_topicmill(bench, run, test, "--penalty", penalty, *flags)
        rows.append([name, f"its best penalty, {penalty}", f"{score:.3f}"])
    rows.append(
        ["`--config word-order`", "defaults", f"**{_score_topicmill(bench, ordered, test):.3f}**"]
    )
    return format_table(["Segmenter", "Settings", "WindowDiff"], rows)
