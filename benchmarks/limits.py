"""Benchmarks of very many topics, inference, and startup time."""

import os
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import topicmill
from benchmarks import ours, process
from benchmarks.bench import Bench, Cell, format_table
from benchmarks.evaluation import BETA, compute_perplexity, compute_smoothed_phi
from benchmarks.peers import CORES

ZIPF_WORDS, ZIPF_LENGTH = 10**6, 200
INFERENCE_SWEEPS = 20  # training sweeps, for both libraries
INFERENCE_ITERATIONS = 10, 30, 100  # tomotopy's; 100 is its default


def create_zipf_corpus(work: Path, documents: int) -> Path:
    text, packed = work / "zipf.txt", work / f"zipf{documents}.h5"
    if not packed.exists():
        rng = np.random.default_rng(0)
        names = np.array([f"w{i:x}" for i in range(ZIPF_WORDS)], object)
        with text.open("w") as file:
            print(*names, sep="\n", file=file)  # so that every word occurs
            for _ in range(documents // 1000):
                ranks = (ZIPF_WORDS ** rng.random((1000, ZIPF_LENGTH))).astype(int)  # p ∝ 1 / rank
                file.writelines(" ".join(row) + "\n" for row in names[ranks - 1].tolist())
        process.run(ours.BIN / "topicmill", "pack", text, "--pretokenized", "-o", packed)
        text.unlink()
    return packed


def run_many_topics(bench: Bench) -> str:
    wiki, run, rows = ours.pack_dataset(bench.get_dataset("wiki")), bench.work / "scale.run", []
    for name, corpus, topics, passes, flags in [
        ("wiki", wiki, 10**5, 20, ()),
        ("wiki", wiki, 10**5, 10, ("--sampler", "mh")),
        ("Zipf: 101M tokens, 1M words", create_zipf_corpus(bench.work, 500_000), 10**6, 3, ()),
    ]:
        priors = "--alpha", 50 / topics, "--beta", BETA
        finished = ours.train(corpus, run, "--topics", topics, "--passes", passes, *priors, *flags)
        metrics = ours.read_metrics(run)
        speed = sum(m["tokens"] for m in metrics) / sum(m["seconds"] for m in metrics) / 1e6
        likelihoods = f"{metrics[0]['log_likelihood']:.2f} to {metrics[-1]['log_likelihood']:.2f}"
        sampler = " ".join(flags) or "default"
        columns = f"{speed:.1f}", likelihoods, f"{finished.peak_mb:.0f}"
        rows.append([name, f"{topics:,}", sampler, passes, *columns])
    header = ["Corpus", "Topics", "Sampler", "Passes", "M tokens/s", "Log-likelihood", "Peak MB"]
    return format_table(header, rows)


def run_inference(bench: Bench) -> str:
    """Infer θ from the observed half of each test document, and score the held-out half."""
    rows = []
    for cell in bench.cells or [Cell("ng", 100), Cell("ng", 1000)]:
        dataset = bench.get_dataset(cell.corpus)
        words = dataset.read_lines("vocab")
        texts = [" ".join(words[w] for w in observed) for observed, _ in dataset.halves]
        peer_results = bench.tomotopy.infer(
            dataset, cell.topics, INFERENCE_SWEEPS, texts, INFERENCE_ITERATIONS
        )

        ours.Topicmill(("--no-anneal",))(dataset, cell.topics, INFERENCE_SWEEPS, 1)
        model, seconds = topicmill.load(dataset.get_path("run")), []
        for _ in range(4):  # the first loads the kernel
            start_time = time.perf_counter()
            thetas = model.transform(texts, CORES)
            seconds.append(time.perf_counter() - start_time)
        phi = compute_smoothed_phi(dataset, model.vocabulary, model.word_topic_counts())
        our_seconds = median(seconds[1:])
        rows.append(
            [cell, f"{our_seconds:.3f} ({compute_perplexity(dataset, phi, thetas):.0f})"]
            + [
                f"{elapsed:.2f} ({score:.0f}), {elapsed / our_seconds:.1f}×"
                for elapsed, score in peer_results
            ]
        )
    peers = [f"tomotopy, {count} iterations" for count in INFERENCE_ITERATIONS]
    return format_table(["Corpus, topics", "topicmill", *peers], rows)


def run_startup(bench: Bench) -> str:
    small, run = bench.work / "small.txt", bench.work / "small.run"
    documents = bench.get_dataset("ag").read_lines("train")[:1000]
    small.write_text("\n".join(documents), encoding="utf-8")
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"NUMBA_CACHE_DIR": cache}
        cold, *warm = (ours.train(small, run, env=env).seconds for _ in range(4))
        mpi_seconds = [ours.train(small, run, ranks=3, env=env).seconds for _ in range(3)]
    help_seconds = [process.run(ours.BIN / "topicmill", "--help").seconds for _ in range(3)]
    seconds = {
        "`topicmill --help`": median(help_seconds),
        "`train` with defaults on 1,000 short documents of raw text": median(warm),
        "The same under `mpiexec -n 3`": median(mpi_seconds),
        "The same in one process, compiling the kernels first": cold,
    }
    rows = [[name, f"{value:.2f}"] for name, value in seconds.items()]
    return format_table(["Whole process", "Seconds"], rows)
