"""Training runs of one model on several layouts, and their per-pass records."""

import json
import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import ours, process
from benchmarks.evaluation import ALPHA, BETA
from topicmill.common.settings import format_flag

LOCAL_LAUNCHER = str(ours.BIN / "mpiexec"), "-n", "{ranks}"


@dataclass(frozen=True)
class Run:
    directory: Path
    output: list[str]
    # Without pass 1, which loads kernels, and the last pass, which saves a snapshot.
    records: list[dict]

    def average(self, role: str = "") -> Counter[str]:
        """Return a mean pass's counters, summed over the ranks whose name starts with `role`."""
        pass_count, sums = len({record["pass"] for record in self.records}), Counter[str]()
        for record in self.records:
            if record["who"].startswith(role):
                numbers = (item for item in record.items() if not isinstance(item[1], str))
                sums.update({name: value / pass_count for name, value in numbers})
        return sums

    @property
    def pass_seconds(self) -> float:
        return self.average("worker 0")["seconds"]

    @property
    def layout(self) -> str:
        line = next(line for line in self.output if line.startswith("Layout: "))
        return line.removeprefix("Layout: ").split(". ")[0]

    @property
    def total_thread_count(self) -> int:
        worker_count = len({r["who"] for r in self.records if r["who"].startswith("worker")})
        return worker_count * int(re.findall(r"(\d+) thread", self.layout)[0])

    @property
    def totals(self) -> Counter[str]:
        """The counters of an instrumented single process, for the whole run."""
        line = next(line for line in self.output if line.startswith("Totals "))
        return Counter(json.loads(line.removeprefix("Totals ")))


@dataclass(frozen=True)
class Case:
    corpus: Path
    directory: Path  # of every run, each of which overwrites the previous one
    model: str
    topics: int
    options: dict[str, object] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"`{self.model}`, {self.topics:,}"

    def get_settings(self, pass_count: int | None) -> dict[str, object]:
        """Return the defaults or, if `pass_count` is given, settings with uniform passes."""
        settings = {"model": self.model, "topics": self.topics} | self.options
        if pass_count and self.model == "lda":
            settings |= {"anneal": False, "average": 1, "alpha": ALPHA, "beta": BETA}
        return settings | ({"passes": pass_count} if pass_count else {})

    def train(
        self,
        pass_count: int | None,
        *flags: object,
        rank_count: int = 1,
        launcher: Sequence[str] = LOCAL_LAUNCHER,
        counters: str | None = None,
    ) -> Run:
        """Run `topicmill train`. `counters` is a mode of instrumented.py."""
        command = [word.format(ranks=rank_count) for word in launcher] if rank_count > 1 else []
        module = ("benchmarks.scaling.instrumented", counters) if counters else ("topicmill",)
        command += [sys.executable, "-m", *module, "train", self.corpus, "-o", self.directory]
        for name, value in self.get_settings(pass_count).items():
            command += [f"--no-{name}"] if value is False else [format_flag(name), value]
        result = process.run(*command, "--overwrite", *flags)
        records = ours.read_timings(self.directory)
        last_pass = max(record["pass"] for record in records)
        records = [record for record in records if 1 < record["pass"] < last_pass]
        run = Run(self.directory, [line for _, line in result.lines], records)
        print(f"{self}, {run.layout}: {result.seconds:.1f} s", file=sys.stderr)
        return run
