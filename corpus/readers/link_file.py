"""Reading a graph from lines of two tokens and an optional weight, which defaults to 1."""

import math
import unicodedata
from pathlib import Path

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.corpus.readers.short_rows import parse_number, read_rows
from topicmill.kernels.count_rows import SparseRows


def read_links(path: Path, words: list[str]) -> SparseRows:
    """Return the symmetric adjacency matrix over `words`.

    Leading lines that have neither a known token nor a weight are skipped as headers.
    """
    from scipy import sparse  # slow to import

    word_ids = {word: word_id for word_id, word in enumerate(words)}
    links = list[tuple[float, ...]]()
    for line, row in read_rows(path, "utf-8", 2):
        endpoints = [word_ids.get(unicodedata.normalize("NFC", name), -1) for name in row[:2]]
        weight = parse_number(row[2]) if len(row) == 3 else 1.0
        if not links and max(endpoints) < 0 and math.isnan(parse_number(row[-1])):
            continue
        if len(row) not in (2, 3) or not 0 <= weight < math.inf:
            cause = "expected two tokens and an optional non-negative weight"
            raise TopicmillError(f"{path}, line {line}: {cause}")
        if min(endpoints) < 0:
            name = row[endpoints.index(-1)]
            raise TopicmillError(f"{path}, line {line}: no document has the token {name!r}")
        links.append((*endpoints, weight))
    sources, targets, weights = np.array(links).reshape(-1, 3).T
    indices = sources.astype(int), targets.astype(int)
    directed = sparse.csr_array((weights, indices), (len(words),) * 2)
    return SparseRows.from_csr(directed + directed.T)
