"""EM compared with BigARTM, gensim, scikit-learn and Vowpal Wabbit; sparse and large models."""

from collections.abc import Iterable
from statistics import median

import numpy as np

from benchmarks import ours
from benchmarks.bench import SEEDS, Bench, Cell, format_table
from benchmarks.em_peers import EmPeer, Point
from benchmarks.grid import GRID, PASS_COUNTS, TOLERANCE, find_min_passes
from benchmarks.limits import create_zipf_corpus
from benchmarks.ours import Topicmill
from topicmill.corpus.packed.corpus import PackedCorpus

PASSES, ONLINE_PASSES = 20, 5
PLSA = Topicmill(("--model", "plsa"), priors=())
ONLINE = Topicmill(("--model", "plsa", "--update", "online"), priors=())
VARIATIONAL = Topicmill(("--model", "lda-vb", "--update", "online"))
# The peers' best settings of those tried; docs/performance/em.md lists them.
BIGARTM_BATCH = {"ag": 2000, "wiki": 250}  # documents, if online; twice as many if offline
BIGARTM_ONLINE = {"update_every": 4, "tau0": 1, "kappa": 0.5}
VARIATIONAL_PEERS = {
    "gensim": {"chunksize": 1000, "iterations": 10},
    "sklearn": {
        "batch_size": 1024,
        "learning_offset": 1,
        "learning_decay": 0.5,
        "max_doc_update_iter": 10,
    },
    "vowpal_wabbit": {"minibatch": 256, "power_t": 0.5, "initial_t": 1, "lda_epsilon": 0.1},
}


def _iterate_curve(
    bench: Bench, cell: Cell, name: str, settings: dict, passes: Iterable[int]
) -> Iterable[Point]:
    peer = EmPeer(bench.em_peers, name, settings)
    return peer.iterate_curve(bench.get_dataset(cell.corpus), cell.topics, passes, SEEDS[0])


def _find_first_point(
    target: float, points: Iterable[Point], limit: float = np.inf
) -> Point | None:
    for point in points:
        if point.seconds > limit:
            break
        if point.perplexity <= target:
            return point
    return None


def _format_point(point: Point | None) -> str:
    return f"{point.seconds:.1f} ({point.passes})" if point else "slower"


def _compare_time_to_target(
    bench: Bench, cell: Cell, trainer: Topicmill, target: float, peer_points: list[Point | None]
) -> list[object]:
    passes = find_min_passes(bench, trainer, cell, target, estimate=1, max_passes=PASSES)
    result = bench.measure(trainer, cell, passes, 20)
    speedup = min(point.seconds for point in peer_points if point) / result.seconds
    columns = f"{result.seconds:.2f} ({passes})", f"{result.perplexity:.0f}", f"**{speedup:.1f}×**"
    return [cell, f"{target:.0f}", *map(_format_point, peer_points), *columns]


def compare_with_bigartm(bench: Bench) -> str:
    equal_pass_rows, target_rows = [], []
    for cell in bench.cells or GRID:
        batch = BIGARTM_BATCH.get(cell.corpus, 500)
        steps = [*(passes for passes in PASS_COUNTS if passes < PASSES), PASSES]
        offline = list(_iterate_curve(bench, cell, "bigartm", {"batch": 2 * batch}, steps))
        last, our_result = offline[-1], bench.measure(PLSA, cell, PASSES, long_run=20)
        times = (f"{result.seconds:.1f} ({result.perplexity:.0f})" for result in (last, our_result))
        speedup = f"**{last.seconds / our_result.seconds:.1f}×**"
        equal_pass_rows.append([cell, *times, speedup, f"{our_result.peak_mb:.0f}"])
        target = TOLERANCE * last.perplexity
        reached = _find_first_point(target, offline)
        settings = {"batch": batch, "online": BIGARTM_ONLINE}
        online = _iterate_curve(bench, cell, "bigartm", settings, PASS_COUNTS)
        peer_points = [reached, _find_first_point(target, online, reached.seconds)]
        target_rows.append(_compare_time_to_target(bench, cell, ONLINE, target, peer_points))
    header = ["Corpus, topics", "BigARTM", "topicmill", "Ratio", "Peak MB"]
    target_header = [
        "Corpus, topics",
        "Target",
        "BigARTM offline",
        "BigARTM online",
        "topicmill",
        "Its perplexity",
        "Ratio",
    ]
    return f"{format_table(header, equal_pass_rows)}\n\n{format_table(target_header, target_rows)}"


def run_variational(bench: Bench) -> str:
    rows, steps = [], range(1, ONLINE_PASSES + 1)
    for cell in bench.cells or [Cell("ng", 100)]:
        curves = [
            list(_iterate_curve(bench, cell, *peer, steps)) for peer in VARIATIONAL_PEERS.items()
        ]
        target = TOLERANCE * min(point.perplexity for curve in curves for point in curve)
        peer_points = [_find_first_point(target, curve) for curve in curves]
        rows.append(_compare_time_to_target(bench, cell, VARIATIONAL, target, peer_points))
    peers = "gensim", "scikit-learn", "Vowpal Wabbit"
    header = ["Corpus, topics", "Target", *peers, "topicmill", "Its perplexity", "Ratio"]
    return format_table(header, rows)


def run_default_artm(bench: Bench) -> str:
    rows = []
    for cell in bench.cells or [Cell("ng", 100), Cell("reuters", 100)]:
        for model_name in "plsa", "artm":
            trainer, results = Topicmill(("--model", model_name), priors=()), []
            for seed in SEEDS:
                result = trainer(bench.get_dataset(cell.corpus), cell.topics, 30, seed)
                metrics = ours.read_metrics(bench.get_dataset(cell.corpus).get_path("run"))[-1]
                scores = (
                    metrics[name] for name in ("sparsity_phi", "sparsity_theta", "coherence_npmi")
                )
                results.append([result.perplexity, *scores])
            score, phi, theta, npmi = map(median, zip(*results, strict=True))
            columns = f"{score:.0f}", f"{phi:.1%}", f"{theta:.1%}", f"{npmi:.3f}"
            rows.append([cell, f"`{model_name}`", *columns])
    header = ["Corpus, topics", "Model", "Perplexity", "Zeros in Φ", "Zeros in θ", "NPMI"]
    return format_table(header, rows)


def run_large_models(bench: Bench) -> str:
    rows, run, wiki = [], bench.work / "large.run", ours.pack_dataset(bench.get_dataset("wiki"))
    for name, corpus, topics, passes, flags in [
        ("wiki", wiki, 1000, 5, ()),
        ("wiki", wiki, 1000, 5, ("--init-zeros", 0.95)),
        (
            "Zipf: 11M tokens, 1M words",
            create_zipf_corpus(bench.work, 50_000),
            1280,
            2,
            ("--memory", "1G"),
        ),
    ]:
        size_flags = "--topics", topics, "--passes", passes
        finished = ours.train(corpus, run, "--model", "plsa", *size_flags, *flags)
        dense_bytes = 4 * PackedCorpus(corpus).n_words * topics
        sparsity = ours.read_metrics(run)[-1]["sparsity_phi"]
        formatted = f"`{' '.join(map(str, flags))}`" if flags else "none"
        seconds = ours.get_training_seconds(finished)
        sizes = f"{dense_bytes / 1e9:.2f}", f"{sparsity:.1%}", f"{seconds:.1f}"
        rows.append([name, f"{topics:,}", passes, formatted, *sizes, f"{finished.peak_mb:.0f}"])
    header = ["Corpus", "Topics", "Passes", "Flags", "Dense Φ, GB", "Zeros", "Seconds", "Peak MB"]
    return format_table(header, rows)
