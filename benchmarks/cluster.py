"""Benchmarks of many workers, a memory budget, and a slow network."""

from pathlib import Path
from statistics import mean

from benchmarks import ours, process
from benchmarks.bench import Bench, Cell, format_table
from benchmarks.evaluation import ALPHA, BETA

WORKERS, SERVERS, COPIES = 16, 4, 10
PRIORS = "--alpha", ALPHA, "--beta", BETA
SNAPSHOT_EVERY = 300  # the default


def run_schedules(bench: Bench) -> str:
    rows, one_thread = [], ("--threads", 1)
    for cell in bench.cells or [Cell("ng", 100), Cell("ng", 1000)]:
        baseline = bench.measure(ours.Topicmill(one_thread), cell, 100, long_run=20)
        rows.append([cell, f"{baseline.perplexity:.0f}"])
        for schedule in "rotate", "async", "sync":
            flags = *one_thread, "--servers", SERVERS, "--schedule", schedule
            trainer = ours.Topicmill(flags, WORKERS + SERVERS)
            distributed = bench.measure(trainer, cell, 100, long_run=20)
            rows[-1].append(f"{distributed.perplexity / baseline.perplexity - 1:+.1%}")
    return format_table(["Corpus, topics", "One worker", "`rotate`", "`async`", "`sync`"], rows)


def _pack_copies(bench: Bench) -> Path:
    packed = bench.work / f"wiki{COPIES}.h5"
    if not packed.exists():
        text = packed.with_suffix(".txt")
        text.write_bytes(bench.get_dataset("wiki").get_path("train.txt").read_bytes() * COPIES)
        process.run(ours.BIN / "topicmill", "pack", text, "--pretokenized", "-o", packed)
        text.unlink()
    return packed


def run_memory(bench: Bench) -> str:
    corpus, run, rows = _pack_copies(bench), bench.work / "memory.run", []
    budget, servers = ("--memory", "1G"), ("--servers", SERVERS)
    for topics, flags, ranks in [
        (100, (), 1),
        (100, budget, 1),
        (1000, (), 1),
        (1000, budget, 1),
        (1000, budget + servers, 2 + SERVERS),
    ]:
        size_flags = "--topics", topics, "--passes", 10
        finished = ours.train(corpus, run, *size_flags, *PRIORS, *flags, ranks=ranks)
        seconds = ours.get_training_seconds(finished)
        if not flags:
            in_memory_seconds = seconds
        snapshot = max(timing.get("snapshot", 0) for timing in ours.read_timings(run, "worker"))
        rows.append(
            [
                f"{topics:,}",
                f"`{' '.join(map(str, flags))}`" if flags else "none",
                f"{seconds:.1f}",
                f"{in_memory_seconds / seconds:.0%}",
                ", ".join(f"{peak:.0f}" for peak in finished.peaks_mb if peak > 50),
                f"{snapshot:.1f} ({snapshot / SNAPSHOT_EVERY:.1%})",
            ]
        )
    header = ["Topics", "Flags", "Seconds", "Speed", "Each rank's peak MB", "Snapshot, s"]
    return format_table(header, rows)


def run_network(bench: Bench) -> str:
    if not bench.two_hosts:
        return ""
    corpus, run, rows = ours.pack_dataset(bench.get_dataset("wiki")), bench.work / "network.run", []
    for schedule in "rotate", "async", "sync":
        flags = "--topics", 1000, "--passes", 25, "--no-anneal", "--schedule", schedule
        train = ours.BIN / "topicmill", "train", corpus, "-o", run, "--overwrite", "--threads", 1
        process.run(*bench.two_hosts, "-n", 3, *train, *flags, *PRIORS)
        workers, server = (
            [timing for timing in ours.read_timings(run, role) if timing["pass"] > 5]
            for role in ("worker", "server")
        )
        by_worker = ([t for t in workers if t["who"] == f"worker {n}"] for n in (0, 1))
        wait_fractions = [
            sum(t["wait"] for t in timings) / sum(t["seconds"] for t in timings)
            for timings in by_worker
        ]
        seconds, received, sent, messages = (
            mean(timing[name] for timing in workers)
            for name in ("seconds", "received", "sent", "messages")
        )
        rows.append(
            [
                f"`{schedule}`",
                f"{seconds:.2f}",
                " and ".join(f"{wait:.1%}" for wait in wait_fractions),
                f"{received / 1e6:.1f} / {sent / 1e6:.1f}",
                f"{messages:.0f}",
                f"{mean(timing['compute'] for timing in server):.3f}",
            ]
        )
    header = ["Schedule", "Seconds", "Workers wait", "MB in / out", "Messages", "Server busy, s"]
    return format_table(header, rows)
