"""Strong scaling, and the overheads that limit it, which do not depend on the number of cores."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchmarks import ours
from benchmarks.bench import format_table
from benchmarks.scaling.runs import Case

MANY_THREADS = 32
SAMPLED_PASSES = 20


def measure_strong_scaling(
    cases: list[Case],
    pass_count: int,
    thread_counts: list[int],
    rank_counts: list[int],
    launcher: Sequence[str],
) -> str:
    """Time one process with each thread count, then each rank count with its default layout."""
    rows = []
    for case in cases:
        runs = [case.train(pass_count, "--threads", count) for count in thread_counts]
        runs += [case.train(pass_count, rank_count=n, launcher=launcher) for n in rank_counts]
        for run in runs:
            speedup, worker = runs[0].pass_seconds / run.pass_seconds, run.average("worker")
            efficiency = speedup * runs[0].total_thread_count / run.total_thread_count
            figures = f"{run.pass_seconds:.3f}", f"{speedup:.2f}", f"{efficiency:.0%}"
            rows.append([case, run.layout, *figures, f"{worker['wait'] / worker['seconds']:.1%}"])
    header = ["Model, topics", "Layout", "Seconds per pass", "Speed-up", "Efficiency", "Waiting"]
    return format_table(header, rows)


def _get_pass_flags(run_passes: int | None) -> list[object]:
    return ["--passes", run_passes] if run_passes else []


def _format_serial_fraction(counters: Counter[str], sample_count: float) -> str:
    """Return the sampled fraction of serial CPU time, with its standard error."""
    fraction = counters["serial_samples"] / counters["samples"]
    return f"{fraction:.2%} ± {(fraction / sample_count) ** 0.5:.2%}"


def measure_overheads(cases: list[Case], pass_count: int) -> str:
    rows = []
    for case in cases:
        calls = case.train(pass_count, "--threads", MANY_THREADS, counters="calls").average()
        few, many = (case.train(pass_count, "--threads", n).average()["cpu"] for n in (2, 64))
        one, sixteen = (
            case.train(pass_count, "--threads", n, rank_count=2).average("worker")["received"]
            for n in (1, 16)
        )
        cpu_time = f"{many:.2f} / {few:.2f} s = {many / few:.2f}"
        traffic = f"{sixteen / 1e6:.1f} / {one / 1e6:.1f} MB = {sixteen / one:.2f}"
        rows.append([case, f"{calls['calls']:,.0f}", cpu_time, traffic])
    header = ["Model, topics", f"Python calls, {MANY_THREADS} threads", "CPU time, 64 / 2 threads"]
    return format_table([*header, "Bytes to a rank, 16 threads / 1"], rows)


def measure_serial_time(cases: list[Case], run_passes: int | None) -> str:
    """Profile plain passes, and a whole run with the default settings."""
    rows = []
    for case in cases:
        flags = "--threads", MANY_THREADS
        plain = case.train(
            min(run_passes or SAMPLED_PASSES, SAMPLED_PASSES), *flags, counters="samples"
        )
        totals = case.train(None, *_get_pass_flags(run_passes), *flags, counters="samples").totals
        mean_pass = plain.average()
        pass_cell = _format_serial_fraction(mean_pass, mean_pass["samples"] * len(plain.records))
        rows.append([case, pass_cell, _format_serial_fraction(totals, totals["samples"])])
    return format_table(["Model, topics", "Of a pass", "Of a run"], rows)


def measure_perplexity(cases: list[Case], run_passes: int | None, held_out: Path) -> str:
    rows = []
    for case in cases:
        one, many = (
            ours.evaluate(
                case.train(None, *_get_pass_flags(run_passes), *flags, rank_count=n).directory,
                held_out,
            )["perplexity"]
            for n, flags in [(1, ["--threads", 1]), (5, ["--threads", 16, "--servers", 1])]
        )
        rows.append([case, f"{one:.1f}", f"{many:.1f}", f"{many / one - 1:+.2%}"])
    return format_table(["Model, topics", "One thread", "4 ranks × 16 threads", "Change"], rows)
