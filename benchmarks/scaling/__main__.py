"""Measure how training scales over threads and ranks, and project it to a larger cluster."""

import argparse
import shlex
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import update_page
from benchmarks.scaling import measurements, predictions
from benchmarks.scaling.runs import LOCAL_LAUNCHER, Case
from topicmill.common.threads import get_usable_cpus

SECTIONS = "strong", "overheads", "serial", "perplexity", "validation", "projection"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    add, cpu_count = parser.add_argument, len(get_usable_cpus())
    thread_counts = sorted({cpu_count, *(1 << power for power in range(cpu_count.bit_length()))})
    add("corpus", type=Path, help="a packed corpus")
    add("--sections", nargs="+", choices=SECTIONS, default=SECTIONS[:2])
    add("--models", nargs="+", choices=["lda", "plsa"], default=["lda", "plsa"])
    add("--topics", nargs="+", type=int, default=[100, 1000])
    add("--passes", type=int, default=6, help="per run; the first and the last are not measured")
    add("--run-passes", type=int, help="of the sections serial and perplexity, if not the default")
    add("--threads", nargs="*", type=int, default=thread_counts, help="of one process")
    add("--ranks", nargs="*", type=int, default=[3], help="of the jobs that --launcher starts")
    add("--launcher", type=shlex.split, default=LOCAL_LAUNCHER, help="such as 'srun -n {ranks}'")
    add("--held-out", type=Path, help="the documents for the section perplexity")
    add("--two-hosts", type=shlex.split, help="a launcher for two network namespaces")
    add("--mbit", type=float, default=1000, help="the rate of the link between the two hosts")
    add("--work", type=Path, default=Path("build/bench"), help="a directory that all ranks see")
    add("--update-docs", action="store_true", help="write docs/performance/scaling.md's tables")
    args = parser.parse_args()
    if args.passes < 3:
        parser.error("--passes must be at least 3")
    if "perplexity" in args.sections and not args.held_out:
        parser.error("the section perplexity needs --held-out")
    if max(args.ranks, default=1) > 1 and "{ranks}" not in " ".join(args.launcher):
        parser.error("--launcher must contain {ranks}")
    return args


def _run_sections(args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    directory = args.work / "scaling.run"
    cases = [Case(args.corpus, directory, m, topics) for m in args.models for topics in args.topics]
    if "strong" in args.sections:
        sizes = args.passes, args.threads, args.ranks
        yield "strong", measurements.measure_strong_scaling(cases, *sizes, args.launcher)
    if "overheads" in args.sections:
        yield "overheads", measurements.measure_overheads(cases, args.passes)
    if "serial" in args.sections:
        yield "serial", measurements.measure_serial_time(cases, args.run_passes)
    if "perplexity" in args.sections:
        yield "perplexity", measurements.measure_perplexity(cases, args.run_passes, args.held_out)
    if {"validation", "projection"} & {*args.sections}:
        calibrations = [predictions.Calibration(case, args.passes) for case in cases]
    if "validation" in args.sections:
        two_hosts = args.two_hosts and predictions.TwoHosts(
            [*args.two_hosts, "-n", "{ranks}"], args.mbit * 1e6 / 8
        )
        rows = [calibration.validate(two_hosts) for calibration in calibrations]
        yield "validation", predictions.format_validation(rows)
    if "projection" in args.sections:
        rows = [row for calibration in calibrations for row in calibration.project()]
        yield "projection", predictions.format_projection(rows)


def main() -> None:
    args = _parse_arguments()
    args.work.mkdir(parents=True, exist_ok=True)
    for name, table in _run_sections(args):
        print(table, end="\n\n", flush=True)
        if args.update_docs:
            update_page(f"scaling-{name}", table)


main()
