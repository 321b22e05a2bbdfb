"""Search compared with TF-IDF and BM25, its latency on a million documents, and report size."""

import time
from statistics import median

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer

import topicmill
from benchmarks import ours, texts
from benchmarks.bench import SEEDS, Bench, format_table
from topicmill.analysis.search import ranking

TOPICS = 100
PASSAGES, PASSAGE_WORDS, QUERIES = 1_000_000, 40, 200


def _compute_precision(scores, train: list[dict], test: list[dict]) -> float:
    labels, best = np.array([r["label"] for r in train]), np.argsort(-scores.toarray())[:, :10]
    return np.mean(labels[best] == np.array([r["label"] for r in test])[:, np.newaxis])


def _score_baselines(train: list[dict], test: list[dict]) -> list[float]:
    """Return the precision of TF-IDF with cosine similarity, and of BM25 (k1 = 1.2, b = 0.75)."""
    documents, queries = ([r["text"] for r in split] for split in (train, test))
    tfidf, counter = TfidfVectorizer(sublinear_tf=True).fit(documents), CountVectorizer()
    counts = counter.fit_transform(documents).astype(float).tocoo()
    lengths, document_frequencies = np.bincount(counts.row, counts.data), np.bincount(counts.col)
    idf = np.log(1 + (len(train) - document_frequencies + 0.5) / (document_frequencies + 0.5))
    counts.data = (
        idf[counts.col]
        * 2.2
        * counts.data
        / (counts.data + 1.2 * (0.25 + 0.75 * lengths[counts.row] / lengths.mean()))
    )
    results = (
        tfidf.transform(queries) @ tfidf.transform(documents).T,
        counter.transform(queries) @ counts.T,
    )
    return [_compute_precision(scores, train, test) for scores in results]


def _prepare_splits(bench: Bench, source: str) -> tuple:
    records = texts.read_records(bench.data / f"{source}.jsonl.gz")
    train, test = ([r for r in records if r["split"] == split] for split in ("train", "test"))
    paths = (
        texts.write_records(bench.work / f"{name}.jsonl", subset)
        for name, subset in (("indexed", train), ("queries", test[::4]))
    )
    return *paths, _score_baselines(train, test[::4])


def run_precision(bench: Bench) -> str:
    run, topics_only = bench.work / "search.run", ("--lexical", 0)

    def measure_precisions(training: tuple, searches: list[tuple], seeds=SEEDS) -> list[str]:
        results = []
        for seed in seeds:
            ours.train(train, run, "--seed", seed, *training)
            results.append(
                [ours.evaluate(run, queries, "--search", *flags)["precision"] for flags in searches]
            )
        return [f"{median(value):.3f}" for value in zip(*results, strict=True)]

    main_rows, default_flags = [], ("--topics", TOPICS)
    for source in "ag_news", "20newsgroups":
        train, queries, lexical = _prepare_splits(bench, source)
        precisions = measure_precisions(
            default_flags,
            [("--lexical", 1), (*topics_only, "--feedback", 0), topics_only, ("--feedback", 0), ()],
        )
        baselines = (f"{value:.3f}" for value in lexical)
        main_rows.append([source, *baselines, *precisions[:-1], f"**{precisions[-1]}**"])
    effects = []
    for training, searches in [
        (("--topics", 20), [()]),
        (
            default_flags,
            [("--measure", name) for name in ("cosine", "euclidean", "manhattan", "kl")],
        ),
        ((*default_flags, "--phrases", "tokens"), [()]),
        ((*default_flags, "--model", "plsa"), [()]),
        ((*default_flags, "--model", "artm"), [()]),
        ((*default_flags, "--model", "artm", "--phrases", "modality"), [()]),
        (("--topics", f"20,{TOPICS}"), [(), ("--narrow",)]),
    ]:
        variants = [(*mode, *flags) for flags in searches for mode in (topics_only, ())]
        results = measure_precisions(training, variants, SEEDS[:1])
        for k, flags in enumerate(searches):
            effects.append(
                [f"`{' '.join(map(str, training + flags))}`", *results[2 * k : 2 * k + 2]]
            )
    header = [
        "Corpus",
        "TF-IDF",
        "BM25",
        "Words alone",
        "Topics, no feedback",
        "Topics alone",
        "Both, no feedback",
        "Default",
    ]
    effect_table = format_table(["Flags", "Topics alone", "With words"], effects)
    return f"{format_table(header, main_rows[::-1])}\n\n{effect_table}"


def _read_passages(bench: Bench) -> list[str]:
    articles = (
        r["text"].split()
        for part in (1, 2, 3)
        for r in texts.read_records(bench.data / f"enwiki.part{part}.jsonl.gz")
    )
    return [
        " ".join(words[start : start + PASSAGE_WORDS])
        for words in articles
        for start in range(0, len(words), PASSAGE_WORDS)
    ]


def run_latency(bench: Bench) -> str:
    passages, run, rows = _read_passages(bench), bench.work / "passages.run", []
    rng = np.random.default_rng(0)
    held_out = set(rng.choice(len(passages), QUERIES, replace=False).tolist())
    indexed = [{"text": text} for d, text in enumerate(passages) if d not in held_out][:PASSAGES]
    assert len(indexed) == PASSAGES
    corpus = texts.write_records(bench.work / "passages.jsonl", indexed)
    ours.train(corpus, run, "--topics", 200, "--passes", 40)
    indexing = ours.run_command("index", run)
    searching = ours.run_command("search", run, passages[0])
    search, max_candidates = topicmill.index(run), ranking.MAX_CANDIDATES
    passage_queries = [passages[d] for d in sorted(held_out)]
    articles = [r["text"][:3000] for r in texts.read_records(bench.data / "ap.jsonl.gz")[:QUERIES]]
    for name, queries, options in [
        ("a held-out passage", passage_queries, {}),
        ("the same, topics alone", passage_queries, {"lexical": 0}),
        (
            "its 3 longest words",
            [" ".join(sorted(text.split(), key=len)[-3:]) for text in passage_queries],
            {},
        ),
        ("a news article", articles, {}),
    ]:
        times, results = [], []
        for query in queries:
            start_time = time.perf_counter()
            try:
                results.append((query, {hit["number"] for hit in search.search(query, **options)}))
            except topicmill.TopicmillError:  # the query has no known word
                continue
            times.append(1000 * (time.perf_counter() - start_time))
        ranking.MAX_CANDIDATES = ranking.MAX_CANDIDATE_CELLS = 1 << 60  # exhaustive search
        exact = [
            {hit["number"] for hit in search.search(query, **options)} for query, _ in results[::8]
        ]
        ranking.MAX_CANDIDATES = max_candidates
        recall = np.mean(
            [len(a & b) / len(b) for (_, a), b in zip(results[::8], exact, strict=True)]
        )
        rows.append(
            [name, f"**{median(times):.1f}**", f"{np.percentile(times, 95):.1f}", f"{recall:.1%}"]
        )
    size = (run / "index.h5").stat().st_size / 1e6
    costs = (
        f"`index` takes {indexing.seconds:.0f} s and {indexing.peak_mb:.0f} MB,"
        f" and writes {size:.0f} MB."
        f" One `search` command takes {searching.seconds:.1f} s and {searching.peak_mb:.0f} MB."
    )
    header = ["Query", "Median ms", "95th percentile", "Of the exact top 10"]
    return f"{format_table(header, rows)}\n\n{costs}"


def run_report(bench: Bench) -> str:
    rows, run = [], bench.work / "report.run"
    for source, flags in (
        ("enwiki.part*", ("--topics", 1000)),
        (
            "reuters21578",
            ("--topics", "20,200,1000", "--date-field", "date", "--modality", "places"),
        ),
    ):
        ours.train(bench.data / f"{source}.jsonl.gz", run, *flags)
        first, repeated = (ours.run_command("report", run) for _ in range(2))
        size = (run / "report.html").stat().st_size / 1e6
        columns = f"{first.seconds:.1f}", f"{repeated.seconds:.1f}", f"{size:.1f}"
        rows.append([source, f"`{' '.join(map(str, flags))}`", *columns])
    return format_table(["Corpus", "Flags", "Seconds, with indexing", "Once indexed", "MB"], rows)
