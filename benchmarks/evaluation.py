"""The corpus preprocessing and the evaluation metrics that every benchmarked trainer shares."""

import gzip
import json
import re
import sys
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numba import njit
from scipy import sparse

from topicmill.analysis.evaluation.coherence import CoherenceCounter
from topicmill.corpus.tokens import Documents
from topicmill.kernels.ragged import compute_offsets

ALPHA, BETA = 0.1, 0.01
SOURCES = {
    "ag": "ag_news.jsonl.gz",
    "ng": "20newsgroups.jsonl.gz",
    "wiki": "enwiki.part*.jsonl.gz",
    "reuters": "reuters21578.jsonl.gz",
    "sotu": "state_of_the_union.jsonl.gz",
    "ru": "ru_news_ng.jsonl.gz",
}
WORD = re.compile(r"[^\W\d_]{3,}")
MIN_DF, STOP_WORDS, TEST_DOCS, FOLD_IN_STEPS = 5, 100, 1000, 50


@dataclass(frozen=True)
class Dataset:
    """A prepared corpus: files of space-separated tokens in the scratch directory."""

    name: str
    directory: Path

    def get_path(self, suffix: str) -> Path:
        return self.directory / f"{self.name}.{suffix}"

    def read_lines(self, part: str) -> list[str]:
        return self.get_path(f"{part}.txt").read_text(encoding="utf-8").splitlines()

    @cached_property
    def word_ids(self) -> dict[str, int]:
        return {word: i for i, word in enumerate(self.read_lines("vocab"))}

    @cached_property
    def halves(self) -> list[list[np.ndarray]]:
        """Each test document's word ids, split at random into an observed and a held-out half."""
        rng = np.random.default_rng(0)
        docs = ([self.word_ids[word] for word in line.split()] for line in self.read_lines("test"))
        return [np.array_split(rng.permutation(doc), 2) for doc in docs]

    @cached_property
    def train(self) -> Documents:
        docs = [[self.word_ids[word] for word in line.split()] for line in self.read_lines("train")]
        return Documents(
            compute_offsets(np.array([len(doc) for doc in docs])), np.concatenate(docs)
        )


def prepare_dataset(name: str, data: Path, directory: Path) -> Dataset:
    """Keep lowercase words of 3+ letters and medium frequency, and split off a test set."""
    dataset = Dataset(name, directory)
    if dataset.get_path("vocab.txt").exists():
        return dataset
    sources = sorted(data.glob(SOURCES[name]))
    if not sources:
        sys.exit(f"{data} has no {SOURCES[name]}")
    docs = []
    for source in sources:
        with gzip.open(source, "rt", encoding="utf-8") as lines:
            texts = (json.loads(line)["text"].lower() for line in lines)
            docs += [list(map(sys.intern, WORD.findall(text))) for text in texts]
    df = Counter(word for doc in docs for word in set(doc))
    ranked = sorted(df, key=lambda word: (-df[word], word))
    vocabulary = [word for word in ranked[STOP_WORDS:] if df[word] >= MIN_DF]
    known = set(vocabulary)
    docs = [kept for doc in docs if len(kept := [word for word in doc if word in known]) >= 2]
    rows = [" ".join(docs[i]) for i in np.random.default_rng(0).permutation(len(docs))]
    test_count = min(TEST_DOCS, len(rows) // 10)
    directory.mkdir(parents=True, exist_ok=True)
    for part, content in (
        ("test", rows[:test_count]),
        ("train", rows[test_count:]),
        ("vocab", vocabulary),
    ):
        dataset.get_path(f"{part}.txt").write_text("\n".join(content) + "\n", encoding="utf-8")
    return dataset


@njit(fastmath=True, cache=True)
def _fold_in(observed: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    theta = np.full(observed.shape[1], 1 / observed.shape[1], np.float32)
    for _ in range(FOLD_IN_STEPS):
        counts = theta * ((repeats / (observed @ theta)) @ observed) + np.float32(ALPHA)
        theta = counts / counts.sum()
    return theta


def compute_smoothed_phi(dataset: Dataset, words: list[str], counts: sparse.sparray) -> np.ndarray:
    """p(word | topic) in the dataset's word order, from a trainer's words x topics counts.

    Counts are rescaled to the training token count, so that smoothing is the same for all trainers.
    """
    phi = np.zeros((len(dataset.word_ids), counts.shape[1]), np.float32)
    phi[[dataset.word_ids[word] for word in words]] = counts.astype(np.float32).toarray()
    phi *= np.float32(len(dataset.train.words) / phi.sum(dtype=np.float64))
    phi += np.float32(BETA)
    phi /= phi.sum(axis=0, dtype=np.float64).astype(np.float32)
    return phi


def compute_perplexity(
    dataset: Dataset, phi: np.ndarray, thetas: np.ndarray | None = None
) -> float:
    """Return document-completion perplexity. Unless given, θ is fitted on the observed halves."""
    total, tokens = 0.0, 0
    for d, (observed, held_out) in enumerate(dataset.halves):
        if thetas is None:
            words, repeats = np.unique(observed, return_counts=True)
            theta = _fold_in(phi[words], repeats.astype(np.float32))
        else:
            theta = thetas[d]
        total += np.log(phi[held_out] @ theta).sum(dtype=np.float64)
        tokens += len(held_out)
    return float(np.exp(-total / tokens))


def compute_coherence(dataset: Dataset, phi: np.ndarray) -> float:
    """Return the mean NPMI of each topic's top ten words, over the training documents."""
    counter = CoherenceCounter(np.argpartition(-phi.T, 10)[:, :10], len(phi))
    counter.add_documents(dataset.train)
    return counter.compute_mean_scores()["coherence_npmi"] or 0.0
