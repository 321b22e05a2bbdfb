"""Benchmark topicmill against peer libraries, and update the tables in the performance pages."""

import argparse
import shlex
from pathlib import Path

from benchmarks import (
    agreement,
    cluster,
    commands,
    em,
    grid,
    limits,
    packing,
    search,
    segments,
    structure,
    vectors,
)
from benchmarks.bench import Bench, Cell, update_page
from benchmarks.peers import Mallet, Tomotopy, Trainer, WarpLda

SECTIONS = {
    "commands": commands.run_large,
    "small": commands.run_small,
    "quality": grid.run_time_to_quality,
    "sweeps": grid.run_plain_sweeps,
    "scale": limits.run_many_topics,
    "inference": limits.run_inference,
    "start": limits.run_startup,
    "schedules": cluster.run_schedules,
    "memory": cluster.run_memory,
    "network": cluster.run_network,
    "agreement": agreement.run_agreement,
    "bigartm": em.compare_with_bigartm,
    "variational": em.run_variational,
    "artm": em.run_default_artm,
    "large": em.run_large_models,
    "structure": structure.compare_with_bigartm,
    "coherence": structure.run_coherence,
    "pairs": structure.run_word_embeddings,
    "segments": segments.run_segmentation,
    "modalities": structure.run_modalities,
    "examples": structure.run_examples,
    "tuning": structure.run_tuning,
    "precision": search.run_precision,
    "latency": search.run_latency,
    "report": search.run_report,
    "embeddings": vectors.run_embeddings,
    "classifiers": vectors.run_classifiers,
    "defaults": vectors.run_default_classifiers,
    "compatibility": vectors.run_compatibility,
    "packing": packing.run_packing,
}


def _parse_cell(text: str) -> Cell:
    corpus, topics = text.split(":")
    return Cell(corpus, int(topics))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    add("--data", type=Path, required=True, help="the directory that contains the corpora")
    add("--work", type=Path, default=Path("build/bench"), help="a scratch directory")
    add("--tomotopy", type=Path, required=True, help="a Python interpreter with tomotopy")
    add("--em-peers", type=Path, required=True, help="a Python interpreter with the other peers")
    add("--mallet", type=Path, help="MALLET's directory, with class/ and lib/")
    add("--warplda", type=Path, help="WarpLDA's binary, with `format` in the same directory")
    add("--two-hosts", type=shlex.split, default=[], help="an mpiexec command for two hosts")
    add(
        "--cells",
        type=_parse_cell,
        nargs="+",
        help="CORPUS:TOPICS, such as ng:100; only print tables",
    )
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")

    tomotopy = Tomotopy(args.tomotopy)
    peers: dict[str, Trainer] = {"tomotopy": tomotopy}
    if args.mallet:
        peers["MALLET"] = Mallet(args.mallet)
    if args.warplda:
        peers["WarpLDA"] = WarpLda(args.warplda)
    bench = Bench(args.data, args.work, tomotopy, peers, args.em_peers, args.cells, args.two_hosts)
    for name in args.sections or SECTIONS:
        text = SECTIONS[name](bench)
        print(text, flush=True)
        if text and not args.cells:
            update_page(name, text)


main()
