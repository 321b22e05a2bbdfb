"""Packing compared with scikit-learn, gensim and BigARTM, at ten times the size, and on 8 ranks."""

import gzip
import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks import ours, process
from benchmarks.bench import Bench, compute_medians, format_table


def _decompress(bench: Bench, name: str, pattern: str, copies: int = 1) -> Path:
    with (path := bench.work / f"{name}.jsonl").open("wb") as file:
        for source in sorted(bench.data.glob(pattern)) * copies:
            with gzip.open(source) as compressed:
                shutil.copyfileobj(compressed, file)
    return path


def _write_vowpal_wabbit(bench: Bench) -> Path:
    with (path := bench.work / "packing.vw").open("w") as file:
        for number, line in enumerate(bench.get_dataset("wiki").read_lines("train")):
            print(number, *(f"{w}:{n}" for w, n in Counter(line.split()).items()), file=file)
    return path


def _measure_packing(source: Path, runs: int = 3, ranks: int = 1) -> list[float]:
    """Return the median seconds after the imports, total seconds, and peak memory in MB."""
    launcher, output = [ours.BIN / "mpiexec", "-n", ranks] * (ranks > 1), source.with_suffix(".h5")
    command = *launcher, *ours.PRELOADED_COMMAND, "pack", source, "-o", output
    results = []
    for _ in range(runs):
        finished = process.run(*command)
        seconds = finished.lines[-1][0] - finished.get_line_time("Began")
        results.append([seconds, finished.seconds, finished.peak_mb])
        output.unlink()
    return compute_medians(results)


def _measure_cpu_seconds(source: Path, output: Path, ranks: int) -> np.ndarray:
    """Return an array (2, ranks) of the total CPU seconds, and of those spent polling."""
    launcher = [ours.BIN / "mpiexec", "-n", ranks] * (ranks > 1)
    finished = process.run(
        *launcher, sys.executable, "-m", "benchmarks.packing_job", source, output
    )
    output.unlink()
    return np.array(json.loads(finished.lines[-1][1])).T


def _compare_rank_counts(bench: Bench, wiki: Path) -> str:
    """Return a table of the CPU time on 8 ranks. On fewer cores, they poll much more."""
    parts = sorted(bench.data.glob("enwiki.part*.jsonl.gz"))
    for part in parts:
        _decompress(bench, f"packing.{part.name.split('.')[1]}", part.name)
    stream = bench.work / "packing.jsonl.gz"
    stream.write_bytes(b"".join(part.read_bytes() for part in parts))
    rows, output = [], bench.work / "ranks.h5"
    for name, source in [
        ("One file", wiki),
        (f"{len(parts)} files", bench.work / "packing.part*.jsonl"),
        (f"{len(parts)} gzip files", bench.data / "enwiki.part*.jsonl.gz"),
        ("One gzip file", stream),
    ]:
        single = _measure_cpu_seconds(source, output, 1)[0].sum()
        total, polling = _measure_cpu_seconds(source, output, 8)
        work = total - polling
        values = single, total.sum() / single, work.sum() / single, work.max() / work.mean()
        rows.append([name, *(f"{value:.2f}" for value in values)])
    header = [
        "Input",
        "CPU seconds, 1 process",
        "8 ranks / 1",
        "Without polling",
        "Busiest rank / mean",
    ]
    return format_table(header, rows)


def run_packing(bench: Bench) -> str:
    rows, wiki = [], _decompress(bench, "packing", "enwiki.part*.jsonl.gz")
    russian = _decompress(bench, "ru", "ru_news_ng.jsonl.gz", 10)
    for name, source, peers in [
        ("wiki, JSON Lines", wiki, ["count_vectorizer", "gensim_dictionary"]),
        ("ru, JSON Lines", russian, ["count_vectorizer"]),
        ("wiki, Vowpal Wabbit", _write_vowpal_wabbit(bench), ["bigartm_batches"]),
    ]:
        seconds, process_seconds, peak = _measure_packing(source)
        for peer in peers:
            peer_seconds = bench.run_job(peer, input=source).get_interval("Began", "Ended")
            times = f"{peer_seconds:.1f}", f"{seconds:.2f}", f"**{peer_seconds / seconds:.1f}×**"
            size = f"{source.stat().st_size / 1e6:.0f}"
            rows.append([name, size, f"`{peer}`", *times, f"{process_seconds:.2f}", f"{peak:.0f}"])
    tenfold = _decompress(bench, "tenfold", "enwiki.part*.jsonl.gz", 10)
    sizes = {
        "wiki": _measure_packing(wiki),
        "wiki, on 2 ranks": _measure_packing(wiki, ranks=2),
        "10 copies": _measure_packing(tenfold, 1),
    }
    tenfold.unlink()
    header = [
        "Input",
        "MB",
        "Peer",
        "Its seconds",
        "topicmill",
        "Ratio",
        "Whole process",
        "Peak MB",
    ]
    scale = [[name, f"{seconds:.1f}", f"{peak:.0f}"] for name, (seconds, _, peak) in sizes.items()]
    tables = format_table(header, rows), format_table(["Input", "Seconds", "Peak MB"], scale)
    return "\n\n".join([*tables, _compare_rank_counts(bench, wiki)])
