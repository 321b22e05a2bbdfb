"""Driver for BigARTM and the online variational trainers, which scores them during training."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from benchmarks.evaluation import ALPHA, BETA, Dataset, compute_perplexity, compute_smoothed_phi
from benchmarks.peers import CORES


class Point(NamedTuple):
    passes: int
    seconds: float
    perplexity: float


@dataclass(frozen=True)
class EmPeer:
    python: Path
    name: str  # em_job.py has the function train_<name>
    settings: dict[str, Any]

    def iterate_curve(
        self, dataset: Dataset, topics: int, passes: Iterable[int], seed: int
    ) -> Iterator[Point]:
        """Yield a point per pass count. The peer pauses during scoring, and exits on close."""
        command = (
            self.python, Path(__file__).with_name("em_job.py"), self.name,
            dataset.directory.resolve() / dataset.name, json.dumps(self.settings),
            "--topics", topics, "--seed", seed, "--cores", CORES, "--alpha", ALPHA, "--beta", BETA,
        )  # fmt: skip
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # more BLAS threads slow its workers
        with subprocess.Popen(list(map(str, command)), env=env, **pipes) as job:
            for count in passes:
                print(count, file=job.stdin, flush=True)
                seconds = float(job.stdout.readline())
                counts = sparse.csr_array(np.load(dataset.get_path("counts.npy")))
                phi = compute_smoothed_phi(dataset, list(dataset.word_ids), counts)
                point = Point(count, seconds, compute_perplexity(dataset, phi))
                print(
                    f"{dataset.name}, {topics}: {self.name} {self.settings}: {point}",
                    file=sys.stderr,
                )
                yield point
