"""Benchmarks of the time to reach a target perplexity, and of sweeps without annealing."""

import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from benchmarks.bench import SEEDS, Bench, Cell, format_table
from benchmarks.ours import Topicmill
from benchmarks.peers import CORES, Trainer

GRID = [Cell(corpus, topics) for corpus in ("ag", "ng", "wiki") for topics in (100, 1000)]
SWEEP_CELLS = [Cell(corpus, topics) for corpus in ("ng", "wiki") for topics in (20, 100, 1000)]
PASS_COUNTS = sorted({round(1.15**step) for step in range(60)})
TOLERANCE = 1.01  # the target is this multiple of the reference perplexity
# The search is slow, so each cell's reference perplexity and the peers' pass counts are cached.
# A peer whose count is null is clearly slower than another in that cell, and is not timed.
PASS_CACHE = Path(__file__).with_name("peer_passes.json")


def _reaches_target(bench: Bench, trainer: Trainer, cell: Cell, passes: int, target: float) -> bool:
    """Return whether the median seed reaches `target`. The third runs only to break a tie."""
    first, second = (
        bench.run(trainer, cell, passes, seed).perplexity <= target for seed in SEEDS[:2]
    )
    if first == second:
        return first
    return bench.run(trainer, cell, passes, SEEDS[2]).perplexity <= target


def find_min_passes(
    bench: Bench,
    trainer: Trainer,
    cell: Cell,
    target: float,
    estimate: int,
    max_passes: int = PASS_COUNTS[-1],
) -> int:
    step = PASS_COUNTS.index(min(PASS_COUNTS, key=lambda passes: abs(passes - estimate)))
    while not _reaches_target(bench, trainer, cell, PASS_COUNTS[step], target):
        step += 1
        if step == len(PASS_COUNTS) or PASS_COUNTS[step] > max_passes:
            sys.exit(f"{cell}: {trainer} does not reach {target:.0f} in {max_passes} passes")
    while step and _reaches_target(bench, trainer, cell, PASS_COUNTS[step - 1], target):
        step -= 1
    return PASS_COUNTS[step]


def _get_peer_passes(bench: Bench, cell: Cell) -> dict[str, Any]:
    """Return the cell's entry in PASS_CACHE, after searching for and storing missing values."""
    cache = json.loads(PASS_CACHE.read_text())
    if str(cell) not in cache:
        steps = [*(passes for passes in PASS_COUNTS if 0.3 < passes / cell.sweeps < 1), cell.sweeps]
        dataset = bench.get_dataset(cell.corpus)
        runs = [
            bench.tomotopy.score_checkpoints(dataset, cell.topics, steps, seed) for seed in SEEDS
        ]
        scores = [median(run[i].perplexity for run in runs) for i in range(len(steps))]
        min_passes = next(
            n for n, score in zip(steps, scores, strict=True) if score <= TOLERANCE * scores[-1]
        )
        cache[str(cell)] = {"reference": round(scores[-1], 1), "tomotopy": min_passes}
    entry = cache[str(cell)]
    for name in bench.peers.keys() - entry.keys():
        estimate = entry.get("tomotopy") or cell.sweeps
        estimate *= 3 if name == "WarpLDA" else 1
        entry[name] = find_min_passes(
            bench, bench.peers[name], cell, TOLERANCE * entry["reference"], estimate
        )
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in cache.items())
    PASS_CACHE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return entry


def run_time_to_quality(bench: Bench) -> str:
    trainer, ratios, rows, details = Topicmill(), [], [], []
    for cell in bench.cells or GRID:
        entry = _get_peer_passes(bench, cell)
        target = TOLERANCE * entry["reference"]
        estimate = 19 if cell.corpus == "wiki" else 33
        passes = find_min_passes(bench, trainer, cell, target, estimate)
        our_result = bench.measure(trainer, cell, passes)
        last_pass = bench.run(replace(trainer, averaged=False), cell, passes, SEEDS[0])
        counts = {name: entry[name] for name in bench.peers if entry[name]}
        peer_results = {
            name: bench.measure(bench.peers[name], cell, n) for name, n in counts.items()
        }
        formatted = dict.fromkeys(bench.peers, "slower")
        for name, result in peer_results.items():
            bound = "over " if result.perplexity > target else ""
            formatted[name] = f"{bound}{result.seconds:.1f} ({counts[name]})"
        row = [cell, f"{target:.0f}", *formatted.values(), f"{our_result.seconds:.2f} ({passes})"]
        if not peer_results:  # the fastest peers for this cell are not installed
            rows.append([*row, ""])
            continue
        best = min(peer_results.values(), key=lambda result: result.seconds)
        ratios.append(best.seconds / our_result.seconds)
        rows.append([*row, f"**{ratios[-1]:.1f}×**"])
        details.append(
            [cell, f"{our_result.perplexity:.0f}", f"{last_pass.perplexity:.0f}"]
            + [
                f"{getattr(our_result, name):{format_spec}} / {getattr(best, name):{format_spec}}"
                for name, format_spec in _DETAILS
            ]
        )
    header = ["Corpus, topics", "Target", *bench.peers, "topicmill", "Ratio"]
    detail_header = [
        "Corpus, topics",
        "Perplexity",
        "Last pass alone",
        "NPMI",
        "Whole process, s",
        "Peak MB",
    ]
    mean = f"Geometric mean: **{geometric_mean(ratios):.1f}×**." if ratios else ""
    note = f"{mean} Pairs below are ours / the fastest peer's."
    return "\n\n".join([format_table(header, rows), note, format_table(detail_header, details)])


_DETAILS = ("coherence", ".3f"), ("process_seconds", ".1f"), ("peak_mb", ".0f")


def run_plain_sweeps(bench: Bench) -> str:
    rows, layouts, cache = [], [], json.loads(PASS_CACHE.read_text())
    for cell in bench.cells or SWEEP_CELLS:
        measure = partial(bench.measure, cell=cell, passes=cell.sweeps, long_run=20)
        peer = measure(bench.tomotopy)
        reference = cache.get(str(cell), {}).get("reference", peer.perplexity)
        result = measure(Topicmill(("--no-anneal", "--threads", CORES)))
        difference = f"{result.perplexity / reference - 1:+.1%}"
        speedup = peer.seconds / result.seconds
        times = f"{peer.seconds:.1f}", f"{result.seconds:.1f}", f"**{speedup:.1f}×**"
        rows.append([cell, *times, difference, f"{result.coherence:.3f}", f"{result.peak_mb:.0f}"])
        if cell.topics >= 100:
            flags = "--no-anneal", "--threads", 1
            serial = bench.run(Topicmill(flags), cell, cell.sweeps, SEEDS[0])
            mpi = measure(Topicmill(flags, ranks=CORES + 1))
            speeds = (
                f"{serial.seconds / result.seconds:.2f}×",
                f"{result.seconds / mpi.seconds:.0%}",
            )
            difference = f"{mpi.perplexity / reference - 1:+.1%}"
            layouts.append([cell, *speeds, difference, f"{mpi.peak_mb:.0f}"])
    header = [
        "Corpus, topics",
        "tomotopy, s",
        "topicmill, s",
        "Ratio",
        "Perplexity",
        "NPMI",
        "Peak MB",
    ]
    detail_header = [
        "Corpus, topics",
        "2 threads over 1",
        "`mpiexec -n 3` over 2 threads",
        "Its perplexity",
        "Its peak MB",
    ]
    return f"{format_table(header, rows)}\n\n{format_table(detail_header, layouts)}"
