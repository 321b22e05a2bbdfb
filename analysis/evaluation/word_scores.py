"""Scoring word vectors on files of rated pairs and of analogies. See docs/reference/scores.md."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.common.threads import get_usable_cpus
from topicmill.corpus.readers.reader import expand_patterns
from topicmill.corpus.readers.short_rows import parse_number, read_rows
from topicmill.kernels.text.strings import Strings
from topicmill.models.fasttext.model import VectorModel
from topicmill.models.matrices import normalize_lengths

CANDIDATE_COUNT = 300_000  # the most frequent words, which may answer an analogy
_MAX_CELLS = 1 << 22  # cosines per thread


def read_test_set(path: Path, encoding: str) -> list[list[str]]:
    """Return rows of two words and a rating, or of four words. Leading lines are titles."""
    rows = read_rows(path, encoding, 3)
    pairs = [n for n, row in rows if len(row) >= 3 and math.isfinite(parse_number(row[2]))]
    analogies = [
        n for n, row in rows if len(row) == 4 and np.isnan([*map(parse_number, row)]).all()
    ]
    valid = max(pairs, analogies, key=len)
    if not valid or 2 * len(valid) < len(rows) - 2:
        raise TopicmillError(
            f"{path}: word vectors are scored on lines of two words and a rating, or of four words"
        )
    valid_lines = set(valid)
    for number in (n for n, _ in rows if n > valid[0] and n not in valid_lines):
        expected = "two words and a rating" if valid is pairs else "four words"
        raise TopicmillError(f"{path}, line {number}: not {expected}, as the other lines are")
    return [row[: 3 + (valid is analogies)] for number, row in rows if number in valid_lines]


def score_word_similarity(model: VectorModel, rows: list[list[str]]) -> dict[str, Any]:
    from scipy.stats import rankdata  # slow to import

    first, second = (
        normalize_lengths(model.word_vectors(model.normalize_words([row[i] for row in rows])))
        for i in (0, 1)
    )
    is_known = first.any(axis=1) & second.any(axis=1)
    ratings = np.array([parse_number(row[2]) for row in rows])
    ranks = [rankdata(values[is_known]) for values in ((first * second).sum(axis=1), ratings)]
    has_variance = all(len(set(values)) > 1 for values in ranks)
    score = float(np.corrcoef(ranks)[0, 1]) if has_variance else None
    return {"measure": "spearman", "score": score, "used": int(is_known.sum()), "of": len(rows)}


def _score_analogies(
    model: VectorModel, rows: list[list[str]], threads: int | None
) -> dict[str, Any]:
    words = model.normalize_words([word for row in rows for word in row])
    questions = model.lexicon.get_word_ids(Strings.from_iterable(words)).reshape(-1, 4)
    vectors = model.unit_vectors[:CANDIDATE_COUNT]
    questions = questions[((questions >= 0) & (questions < CANDIDATE_COUNT)).all(axis=1)]

    def count_correct(chunk: np.ndarray) -> int:
        a, b, c, expected = chunk.T
        cosines = (vectors[b] - vectors[a] + vectors[c]) @ vectors.T
        np.put_along_axis(cosines, chunk[:, :3], -np.inf, axis=1)
        return int(np.count_nonzero(cosines.argmax(axis=1) == expected))

    chunks = np.array_split(questions, len(questions) // max(_MAX_CELLS // len(vectors), 64) + 1)
    with ThreadPoolExecutor(threads or len(get_usable_cpus())) as pool:
        score = sum(pool.map(count_correct, chunks)) / len(questions) if len(questions) else None
    return {"measure": "accuracy", "score": score, "used": len(questions), "of": len(rows)}


def compute_word_scores(
    model: VectorModel, paths: list[Path], encoding: str, threads: int | None
) -> dict[str, dict[str, Any]]:
    sets = {str(path): read_test_set(path, encoding) for path in expand_patterns(paths)}
    return {
        name: score_word_similarity(model, rows)
        if len(rows[0]) == 3
        else _score_analogies(model, rows, threads)
        for name, rows in sets.items()
    }


def format_word_scores(scores: dict[str, dict[str, Any]]) -> str:
    width, lines = max(map(len, scores)), []
    for name, entry in scores.items():
        value = "too few known words" if entry["score"] is None else f"{entry['score']:.4f}"
        lines.append(
            f"{name:<{width}}  {entry['measure']} {value}  on {entry['used']:,} of {entry['of']:,}"
        )
    return "\n".join(lines)
