"""A run's training curves and per-rank timeline, downsampled for the report."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

METRICS_NAME, TIMINGS_NAME = "metrics.jsonl", "timings"
CURVE_METRICS = (
    "log_likelihood", "coherence_npmi", "sparsity_phi", "sparsity_theta", "alpha_sum", "beta",
    "seconds",
)  # fmt: skip
MAX_POINTS, MAX_LANES, MAX_BARS = 200, 64, 120
ACTIVITIES = "compute", "wait", "serve", "disk", "snapshot"


def _parse_lines(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        with contextlib.suppress(ValueError):  # still being written, or truncated by a kill
            yield json.loads(line)


def read_json_lines(path: Path) -> Iterator[dict[str, Any]]:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        yield from _parse_lines(file)


def read_last_json_lines(path: Path, count: int) -> list[dict[str, Any]]:
    """Return the last `count` records, at a cost that is independent of the file's length."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        start, tail = file.seek(0, os.SEEK_END), b""
        while start and tail.count(b"\n") <= count:
            size = min(start, max(len(tail), 4096))
            start = file.seek(start - size)
            tail = file.read(size) + tail
        return list(_parse_lines(tail.splitlines()[bool(start) :]))[-count:]
    return []


def read_training_curves(run_directory: Path) -> dict[str, list[list[float]]]:
    records, curves = list(read_json_lines(run_directory / METRICS_NAME)), {}
    for name in CURVE_METRICS:
        points = [
            [record["pass"], float(f"{record[name]:.5g}")]
            for record in records
            if record.get(name) is not None
        ]
        if len(points) > 1:
            curves[name] = points[::-1][:: len(points) // MAX_POINTS + 1][::-1]
    return curves


def read_timeline(run_directory: Path) -> list[dict[str, Any]]:
    """Return a lane per worker and server, with each activity's seconds per group of passes."""
    lanes = defaultdict(list)
    paths = (run_directory / TIMINGS_NAME).glob("rank-*.jsonl")
    ordered_paths = sorted(paths, key=lambda path: (len(path.name), path.name))
    for path in ordered_paths[:: len(ordered_paths) // MAX_LANES + 1]:
        for record in read_json_lines(path):
            name = f"{path.stem.replace('-', ' ')}, {record['who']}"
            lanes[name].append([record.get(activity, 0) for activity in ACTIVITIES])
    step = max(map(len, lanes.values()), default=0) // MAX_BARS + 1
    names = sorted(lanes, key=lambda name: (len(name), name))[:: len(lanes) // MAX_LANES + 1]
    sums = {name: np.add.reduceat(lanes[name], range(0, len(lanes[name]), step)) for name in names}
    return [{"name": name, "bars": bars.round(4).tolist()} for name, bars in sums.items()]
