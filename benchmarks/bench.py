"""Utilities that all sections share: corpora, peers, medians over seeds, and Markdown tables."""

import json
import re
import sys
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import process
from benchmarks.evaluation import Dataset, prepare_dataset
from benchmarks.peers import Result, Tomotopy, Trainer

SEEDS = 1, 2, 3
PAGES = list((Path(__file__).parents[1] / "docs" / "performance").glob("*.md"))


class Cell(NamedTuple):
    corpus: str
    topics: int

    def __str__(self) -> str:
        return f"{self.corpus}, {self.topics:,}"

    @property
    def sweeps(self) -> int:
        """The number of tomotopy sweeps that defines the reference perplexity."""
        return 50 if self.corpus == "wiki" else 200


def compute_medians(runs: list) -> list[float]:
    return list(map(median, zip(*runs, strict=True)))


def compute_median_result(results: list[Result]) -> Result:
    return Result(*compute_medians(list(map(astuple, results))))


@dataclass(frozen=True, eq=False)
class Bench:
    data: Path
    work: Path
    tomotopy: Tomotopy
    peers: dict[str, Trainer]
    em_peers: Path  # an interpreter with BigARTM, fastText, gensim, scikit-learn and Vowpal Wabbit
    cells: list[Cell] | None  # overrides each section's default cells
    two_hosts: list[str]  # a launcher command that distributes ranks over two hosts

    @cache  # noqa: B019 (there is one Bench)
    def get_dataset(self, name: str) -> Dataset:
        return prepare_dataset(name, self.data, self.work)

    @cache  # noqa: B019
    def run(self, trainer: Trainer, cell: Cell, passes: int, seed: int) -> Result:
        result = trainer(self.get_dataset(cell.corpus), cell.topics, passes, seed)
        print(f"{cell}: {trainer}, {passes} passes, seed {seed}: {result}", file=sys.stderr)
        return result

    def run_job(self, name: str, **arguments: object) -> process.ProcessResult:
        """Run a function of peer_job.py."""
        script = Path(__file__).with_name("peer_job.py")
        return process.run(self.em_peers, script, name, json.dumps(arguments, default=str))

    def measure(self, trainer: Trainer, cell: Cell, passes: int, long_run: float = 55) -> Result:
        """Return the median over seeds, or only the first if it takes over `long_run` seconds."""
        is_slow = self.run(trainer, cell, passes, SEEDS[0]).seconds > long_run
        seeds = SEEDS[:1] if is_slow else SEEDS
        return compute_median_result([self.run(trainer, cell, passes, seed) for seed in seeds])


def update_page(name: str, text: str) -> None:
    """Replace the text between the comments `name` and `/name` in its performance page."""
    page = next(page for page in PAGES if f"<!-- {name} -->" in page.read_text())
    before, _, after = re.split(f"<!-- /?{name} -->", page.read_text())
    page.write_text(f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}")


def format_table(header: list[str], rows: list[list[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
