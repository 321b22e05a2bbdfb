"""Drivers for the other LDA trainers. Each uses both cores and input prepared in advance."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks import process
from benchmarks.evaluation import (
    ALPHA,
    BETA,
    Dataset,
    compute_coherence,
    compute_perplexity,
    compute_smoothed_phi,
)

CORES = 2


@dataclass(frozen=True)
class Result:
    seconds: float  # training only, including initialization
    perplexity: float
    coherence: float
    process_seconds: float
    peak_mb: float


def score_model(
    dataset: Dataset,
    words: list[str],
    counts: sparse.sparray,
    seconds: float,
    finished: process.ProcessResult,
) -> Result:
    phi = compute_smoothed_phi(dataset, words, counts)
    scores = compute_perplexity(dataset, phi), compute_coherence(dataset, phi)
    return Result(seconds, *scores, finished.seconds, finished.peak_mb)


Trainer = Callable[[Dataset, int, int, int], Result]  # topics, passes, seed


def _parse_rows(rows: Iterable[list[str]], topics: int) -> sparse.sparray:
    """Return the count matrix for one list of 'topic:count' strings per word."""
    pairs, starts = [], [0]
    for row in rows:
        pairs += [pair.split(":") for pair in row]
        starts.append(len(pairs))
    topic, count = np.array(pairs, np.int64).T
    return sparse.csr_array((count, topic, starts), shape=(len(starts) - 1, topics))


@dataclass(frozen=True)
class Tomotopy:
    python: Path

    def __call__(self, dataset: Dataset, topics: int, passes: int, seed: int) -> Result:
        return self.score_checkpoints(dataset, topics, [passes], seed)[0]

    def _run_job(
        self, dataset: Dataset, topics: int, passes: list[int], seed: int, *extra_flags: object
    ) -> Iterator[tuple[Any, list[str], sparse.sparray, process.ProcessResult]]:
        output, job = dataset.get_path("tomotopy"), Path(__file__).with_name("tomotopy_job.py")
        finished = process.run(
            self.python, job, dataset.get_path("train.txt"), output, "--topics", topics,
            "--seed", seed, "--cores", CORES, "--alpha", ALPHA, "--beta", BETA,
            "--sweeps", *passes, *extra_flags,
        )  # fmt: skip
        for path in (Path(f"{output}.{sweeps}.npz") for sweeps in passes):
            with np.load(path) as saved:
                words, coordinates = list(saved["vocabulary"]), (saved["words"], saved["topics"])
                ones = np.ones(len(coordinates[0]), np.float32)
                yield (
                    saved,
                    words,
                    sparse.coo_array((ones, coordinates), (len(words), topics)),
                    finished,
                )
            path.unlink()

    def score_checkpoints(
        self, dataset: Dataset, topics: int, passes: list[int], seed: int
    ) -> list[Result]:
        """Return a result for each pass count of a single run, which avoids many long runs."""
        return [
            score_model(dataset, words, counts, float(saved["seconds"]), finished)
            for saved, words, counts, finished in self._run_job(dataset, topics, passes, seed)
        ]

    def infer(
        self,
        dataset: Dataset,
        topics: int,
        passes: int,
        texts: list[str],
        iterations: Iterable[int],
    ) -> list[tuple[float, float]]:
        """Return the seconds and the perplexity for each number of iterations."""
        path, results = dataset.get_path("seen.txt"), []
        path.write_text("\n".join(texts), encoding="utf-8")
        extra_flags = "--infer", path, "--iterations", *iterations
        for saved, words, counts, _ in self._run_job(dataset, topics, [passes], 1, *extra_flags):
            phi = compute_smoothed_phi(dataset, words, counts)
            scores = (compute_perplexity(dataset, phi, thetas) for thetas in saved["thetas"])
            results += zip(saved["infer_seconds"], scores, strict=True)
        return results


@dataclass(frozen=True)
class Mallet:
    home: Path  # contains class/ and lib/

    def _run_java(self, main: str, *args: object) -> process.ProcessResult:
        # bin/mallet fixes the heap at 1 GB, too little for the larger corpora.
        classes = f"{self.home}/class:{self.home}/lib/mallet-deps.jar"
        return process.run("java", "-Xmx8g", "-server", "-cp", classes, f"cc.mallet.{main}", *args)

    def __call__(self, dataset: Dataset, topics: int, passes: int, seed: int) -> Result:
        packed, output = dataset.get_path("mallet"), dataset.get_path("mallet.counts")
        if not packed.exists():
            self._run_java(
                "classify.tui.Csv2Vectors", "--input", dataset.get_path("train.txt"),
                "--output", packed, "--keep-sequence", "--token-regex", r"\S+", "--preserve-case",
                "--line-regex", "^(.*)$", "--data", 1, "--name", 0, "--label", 0,
            )  # fmt: skip
        finished = self._run_java(
            "topics.tui.TopicTrainer", "--input", packed, "--num-topics", topics,
            "--alpha", ALPHA * topics, "--beta", BETA, "--num-iterations", passes,
            "--num-threads", CORES, "--random-seed", seed, "--show-topics-interval", 0,
            "--word-topic-counts-file", output,
        )  # fmt: skip
        rows = [line.split() for line in output.read_text(encoding="utf-8").splitlines()]
        counts = _parse_rows((row[2:] for row in rows), topics)
        seconds = finished.get_interval("Data loaded", "Total time")
        return score_model(dataset, [row[1] for row in rows], counts, seconds, finished)


@dataclass(frozen=True)
class WarpLda:
    binary: Path  # its `format` program must be in the same directory

    def __call__(self, dataset: Dataset, topics: int, passes: int, seed: int) -> Result:
        """WarpLDA takes no seed."""
        prefix = dataset.get_path("warp")
        if not dataset.get_path("warp.bin").exists():
            source = dataset.get_path("train.txt")
            process.run(
                self.binary.with_name("format"), "-input", source, "-prefix", prefix, "-skip", 0
            )
        finished = process.run(
            self.binary, "-prefix", prefix, "-k", topics, "-niter", passes,
            "-alpha", ALPHA * topics, "-beta", BETA, "-nodumpz", "-nowriteinfo",
            env=os.environ | {"OMP_NUM_THREADS": str(CORES)},
        )  # fmt: skip
        words = dataset.get_path("warp.vocab").read_text(encoding="utf-8").split()
        lines = dataset.get_path("warp.model").read_text().splitlines()[1:]
        counts = _parse_rows((line.split()[1:] for line in lines), topics)
        return score_model(dataset, words, counts, finished.get_line_time("Iteration"), finished)
