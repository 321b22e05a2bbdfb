"""Driver for topicmill, which runs through its command line like any peer."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import topicmill
from benchmarks import process
from benchmarks.evaluation import ALPHA, BETA, Dataset
from benchmarks.peers import CORES, Result, score_model

BIN = Path(sys.executable).parent
PRELOADED_COMMAND = sys.executable, "-m", "benchmarks.imported"


def run_command(*arguments: object) -> process.ProcessResult:
    return process.run(BIN / "topicmill", *arguments)


def evaluate(run: Path, *arguments: object) -> dict:
    return json.loads(run_command("evaluate", run, *arguments, "--json").lines[-1][1])


def pack_dataset(dataset: Dataset) -> Path:
    path = dataset.get_path("h5")
    if not path.exists():
        run_command("pack", dataset.get_path("train.txt"), "--pretokenized", "-o", path)
    return path


def train(
    corpus: Path, run: Path, *flags: object, ranks: int = 1, env: dict[str, str] | None = None
) -> process.ProcessResult:
    launcher = [BIN / "mpiexec", "-n", ranks] if ranks > 1 else []
    return process.run(
        *launcher, BIN / "topicmill", "train", corpus, "-o", run, "--overwrite", *flags, env=env
    )


def get_training_seconds(finished: process.ProcessResult) -> float:
    """Return the time from open corpus to saved model, including kernel loading and snapshot."""
    start_time = next(at for at, line in finished.lines if line.startswith("Training"))
    return finished.get_line_time("Saved") - start_time


def read_metrics(run: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def read_timings(run: Path, role: str = "") -> list[dict]:
    lines = (line for path in run.glob("timings/*") for line in path.read_text().splitlines())
    return [timing for timing in map(json.loads, lines) if timing["who"].startswith(role)]


@dataclass(frozen=True)
class Topicmill:
    flags: tuple[object, ...] = ("--threads", CORES)
    ranks: int = 1
    averaged: bool = True
    priors: tuple[object, ...] = ("--alpha", ALPHA, "--beta", BETA)

    def __call__(self, dataset: Dataset, topics: int, passes: int, seed: int) -> Result:
        run = dataset.get_path("run")
        flags = "--topics", topics, "--passes", passes, "--seed", seed, *self.priors
        finished = train(pack_dataset(dataset), run, *flags, *self.flags, ranks=self.ranks)
        model, seconds = topicmill.load(run), get_training_seconds(finished)
        counts = model.word_topic_counts() if self.averaged else model.word_topic_counts(False)
        return score_model(dataset, model.vocabulary, counts, seconds, finished)
