"""Hierarchies and transactions compared with BigARTM; word pairs, modalities and tuning."""

import random
from collections import Counter
from itertools import combinations
from pathlib import Path
from statistics import median

import numpy as np

import topicmill
from benchmarks import ours, texts
from benchmarks.bench import SEEDS, Bench, compute_median_result, format_table
from benchmarks.em_peers import EmPeer
from benchmarks.peers import score_model

PASSES, BATCH = 20, 1000
TRANSACTION_SIZE = 3  # words in a transaction


def _pack_transactions(bench: Bench, name: str):
    """Pack the word ids in BigARTM's syntax, with every 3 consecutive words as a transaction."""
    dataset, lines = bench.get_dataset(name), []
    for line in dataset.get_path("train.txt").read_text(encoding="utf-8").splitlines():
        words = [str(dataset.word_ids[word]) for word in line.split()]
        groups = (words[i : i + TRANSACTION_SIZE] for i in range(0, len(words), TRANSACTION_SIZE))
        lines.append("d ||run " + "".join(" ".join(group) + " || " for group in groups))
    source, packed = dataset.get_path("edges.vw"), dataset.get_path("edges.h5")
    source.write_text("\n".join(lines) + "\n")
    ours.run_command("pack", source, "-o", packed, "--overwrite")
    return packed


def compare_with_bigartm(bench: Bench) -> str:
    rows = []
    for feature, name, topics in [
        ("Hierarchy", "ng", "20,200"),
        ("Hierarchy", "ag", "10,50,250"),
        ("Transactions", "ng", "100"),
        ("Transactions", "ag", "100"),
    ]:
        dataset, levels, results = bench.get_dataset(name), list(map(int, topics.split(","))), []
        is_hierarchy = feature == "Hierarchy"
        corpus = ours.pack_dataset(dataset) if is_hierarchy else _pack_transactions(bench, name)
        for seed in SEEDS:
            flags = "--model", "plsa", "--topics", topics, "--passes", PASSES, "--seed", seed
            finished = ours.train(corpus, dataset.get_path("run"), *flags)
            model, vocabulary = topicmill.load(dataset.get_path("run")), list(dataset.word_ids)
            words = [word if is_hierarchy else vocabulary[int(word)] for word in model.vocabulary]
            counts, seconds = model.word_topic_counts(), ours.get_training_seconds(finished)
            results.append(score_model(dataset, words, counts, seconds, finished))
        options = {"parent_levels": levels[:-1]} if is_hierarchy else {"source": "edges"}
        options["batch"] = BATCH * (4 if name == "ag" else 1)
        peer = EmPeer(bench.em_peers, "bigartm", options)
        [peer_result] = peer.iterate_curve(dataset, levels[-1], [PASSES], SEEDS[0])
        our_result = compute_median_result(results)
        times = (f"{r.seconds:.1f} ({r.perplexity:.0f})" for r in (peer_result, our_result))
        speedup = peer_result.seconds / our_result.seconds
        rows.append([feature, f"{name}, {topics}", *times, f"**{speedup:.1f}×**"])
    return format_table(["What", "Corpus, topics", "BigARTM", "topicmill", "Ratio"], rows)


def _write_splits(bench: Bench, source: str, convert_record=lambda record: record) -> list:
    records = texts.read_records(bench.data / f"{source}.jsonl.gz")
    records = list(filter(None, map(convert_record, records)))
    return [
        texts.write_records(
            bench.work / f"{source}.{split}.jsonl", [r for r in records if r["split"] == split]
        )
        for split in ("train", "test")
    ]


def run_coherence(bench: Bench) -> str:
    rows, run = [], bench.work / "structure.run"
    for source, choices in {
        "ag_news": [
            ("--pairs", 1),
            ("--pairs", 0.5),
            ("--regularizer", "coherence 1"),
            ("--regularizer", "biterms 1"),
        ],
        "20newsgroups": [("--topics", "20,100"), ("--smooth-order", 0.5), ("--sentences",)],
    }.items():
        train, test = _write_splits(bench, source)
        for flags in [(), *choices]:
            results = []
            for seed in SEEDS:
                model_name = "artm" if "--regularizer" in flags else "plsa"
                ours.train(
                    train, run, "--model", model_name, "--topics", 100, "--seed", seed, *flags
                )
                train_scores, test_scores = ours.evaluate(run, train), ours.evaluate(run, test)
                results.append(
                    [
                        train_scores["coherence_npmi"],
                        test_scores["coherence_npmi"],
                        train_scores["diversity"],
                        test_scores["perplexity"],
                    ]
                )
            *scores, perplexity = map(median, zip(*results, strict=True))
            formatted = f"`{' '.join(map(str, flags))}`" if flags else "plain PLSA"
            rows.append(
                [source, formatted, *(f"{value:.3f}" for value in scores), f"{perplexity:.0f}"]
            )
    return format_table(
        ["Corpus", "Flags", "NPMI", "Held-out NPMI", "Diversity", "Perplexity"], rows
    )


def run_word_embeddings(bench: Bench) -> str:
    run = bench.work / "structure.run"
    sets = ["wordsim353.tsv", "EN-MEN-TR-3k.txt", "simlex999.txt", "EN-RW-STANFORD.txt"]
    finished = ours.train(bench.data / "enwiki.part*.jsonl.gz", run, "--config", "word-embeddings")
    results = ours.evaluate(run, *(bench.data / "eval" / name for name in sets), "--words").values()
    zeros = np.mean(topicmill.load(run).embeddings.inputs == 0)
    scores = (
        f"{result['score']:.3f} ({result['used']:,} of {result['of']:,})" for result in results
    )
    header = ["WordSim353", "MEN", "SimLex", "RW", "Zeros", "Seconds", "Peak MB"]
    return format_table(
        header, [[*scores, f"{zeros:.0%}", f"{finished.seconds:.0f}", f"{finished.peak_mb:.0f}"]]
    )


def _create_label_filter(bench: Bench):
    records = texts.read_records(bench.data / "reuters21578.jsonl.gz")
    counts = Counter(label for r in records if r["split"] == "train" for label in r["labels"])
    largest = dict(counts.most_common(10))

    def convert_record(record: dict) -> dict | None:
        labels = [label for label in record["labels"] if label in largest]
        return record | {"label": labels} if labels else None

    return convert_record


def _score_translations(bench: Bench, seed: int) -> tuple[float, int]:
    """Return English-to-Russian recall at 10 on a held-out fifth of the sections, and its size."""
    records = texts.read_records(bench.data / "parallel_debian_handbook.jsonl.gz")
    records = [record for record in records if "text_ru" in record]
    sections, run = sorted({r["section"] for r in records}), bench.work / "structure.run"
    held_out = set(random.Random(seed).sample(sections, len(sections) // 5))
    train = texts.write_records(
        bench.work / "handbook.jsonl", [r for r in records if r["section"] not in held_out]
    )
    ours.train(train, run, "--config", "multilingual", "--text-modality", "text_ru", "--seed", seed)
    model, test = topicmill.load(run), [r for r in records if r["section"] in held_out]
    english, russian = (
        np.sqrt(model.transform([r[f] for r in test], modality=f)) for f in ("text", "text_ru")
    )
    scores = english @ russian.T
    return np.mean((scores >= np.diag(scores)[:, np.newaxis]).sum(axis=1) <= 10), len(test)


def run_modalities(bench: Bench) -> str:
    rows, run = [], bench.work / "structure.run"
    for name, measure, (train, test), flags in [
        ("20 Newsgroups", "accuracy", _write_splits(bench, "20newsgroups"), ()),
        (
            "Reuters, ten largest classes",
            "micro-F1",
            _write_splits(bench, "reuters21578", _create_label_filter(bench)),
            ("--threshold", 0.3),
        ),
    ]:
        results = []
        for seed in SEEDS:
            ours.train(train, run, "--config", "labels", "--seed", seed)
            results.append(ours.evaluate(run, test, "--modality", "label", *flags)["f1"])
        rows.append([name, measure, *(f"{value:.3f}" for value in results)])
    formatted = (
        f"{recall:.3f} (among {count})"
        for recall, count in (_score_translations(bench, seed) for seed in SEEDS)
    )
    rows.append(["Debian handbook, English to Russian", "translation in the top 10", *formatted])
    return format_table(["Corpus", "Measure", *(f"Seed {seed}" for seed in SEEDS)], rows)


def _evaluate_baskets(bench: Bench, run: Path) -> str:
    """Hide one item of each held-out basket, and measure its recall among the top 5 predictions."""
    rng, records = random.Random(0), texts.read_records(bench.data / "groceries.jsonl.gz")
    train = texts.write_records(
        bench.work / "baskets.jsonl", [{"items": r["items"]} for r in records[:8000]]
    )
    flags = "--config", "transactions", "--transaction", "items", "--steps", 1, "--topics", 8
    ours.train(train, run, *flags)
    model = topicmill.load(run)
    tests = [rng.sample(r["items"], len(r["items"])) for r in records[8000:] if len(r["items"]) > 1]
    remainders = texts.write_records(
        bench.work / "rests.jsonl", [{"items": basket[1:]} for basket in tests]
    )
    output = bench.work / "rests.npz"
    flags = "--format", "npz", "--matrix", "theta", "-o", output, "--overwrite"
    ours.run_command("export", run, remainders, *flags)
    word_ids = model.rank_tokens(np.load(output)["topic"], "text", 50)[0]
    predictions = np.array(model.vocabulary)[word_ids]

    def compute_hit_rate(ranked: list) -> float:
        return np.mean(
            [
                hidden in [item for item in ranking if item not in remainder][:5]
                for (hidden, *remainder), ranking in zip(tests, ranked, strict=True)
            ]
        )

    rate, baseline = map(compute_hit_rate, (predictions, [model.vocabulary] * len(tests)))
    return (
        f"a hidden item is among 5 guesses in {rate:.0%} of baskets; by popularity, {baseline:.0%}"
    )


def _evaluate_place_graph(bench: Bench, run: Path) -> str:
    source, similarities = bench.data / "reuters21578.jsonl.gz", []
    pairs = {
        pair for record in texts.read_records(source) for pair in combinations(record["places"], 2)
    }
    for strength in 0, 0.2:
        flags = "--topics", 50, "--modality", "places=10"
        ours.train(source, run, *flags, "--regularizer", f"graph {strength} modalities=places")
        model = topicmill.load(run)
        counts = model.word_topic_counts(modality="places").toarray()
        roots = np.sqrt(counts / counts.sum(axis=1, keepdims=True))
        first, second = (
            roots[model.encoders["places"].get_word_ids(side)] for side in zip(*pairs, strict=True)
        )
        similarities.append((first * second).sum(axis=1).mean())
    return "the topics of linked places overlap by {:.2f} at strength 0, and {:.2f} at 0.2".format(
        *similarities
    )


def _find_trend_peaks(bench: Bench, run: Path) -> str:
    ours.train(
        bench.data / "state_of_the_union.jsonl.gz", run, "--topics", 40, "--date-field", "date"
    )
    ours.run_command("trends", run, "-o", output := bench.work / "trends.csv")
    model = topicmill.load(run)
    rows = np.loadtxt(output, delimiter=",", skiprows=1)
    words = ["slavery", "soviet", "iraq"]
    topics = model.word_topic_counts()[model.encoders["text"].get_word_ids(words)].argmax(axis=1)
    return "the main topic of " + ", of ".join(
        f"{word} peaks in {rows[rows[:, 2 + t].argmax(), 0]:.0f}"
        for word, t in zip(words, topics, strict=True)
    )


def run_examples(bench: Bench) -> str:
    run = bench.work / "structure.run"
    rows = [
        [
            "Rows as transactions",
            "groceries (Hahsler, Hornik, Reutterer)",
            _evaluate_baskets(bench, run),
        ],
        ["`graph`", "Reuters' places", _evaluate_place_graph(bench, run)],
        ["`trends`", "State of the Union addresses", _find_trend_peaks(bench, run)],
    ]
    return format_table(["What", "Corpus", "Result"], rows)


def run_tuning(bench: Bench) -> str:
    train, test = _write_splits(bench, "20newsgroups")
    run = bench.work / "structure.run"
    directory = bench.work / "tuning"
    ours.run_command("tune", train, "-o", directory, "--overwrite", "--budget", "5m")
    rows, trials = [], len((directory / "trials.csv").read_text().splitlines()) - 1
    for name, flags in (
        ("defaults", ()),
        (f"the best of {trials} trials", ("--config", directory / "best.toml")),
    ):
        ours.train(train, run, *flags)
        results = ours.evaluate(run, test)
        rows.append(
            [
                name,
                topicmill.load(run).n_topics,
                f"{results['perplexity']:.0f}",
                f"{results['coherence_npmi']:.3f}",
            ]
        )
    return format_table(["Settings", "Topics", "Perplexity", "NPMI"], rows)
