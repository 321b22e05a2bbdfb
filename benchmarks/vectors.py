"""Embeddings and classifiers compared with fastText and gensim, and model file compatibility."""

import sys
import time
from pathlib import Path

import numpy as np

import topicmill
from benchmarks import ours, process, texts
from benchmarks.bench import SEEDS, Bench, compute_medians, format_table
from benchmarks.peers import CORES
from topicmill.analysis.evaluation.word_scores import compute_word_scores

EVALUATION_SETS = "wordsim353.tsv", "EN-MEN-TR-3k.txt", "EN-RW-STANFORD.txt", "questions-words.txt"
CLUSTER = "4 workers, 2 servers"
CLASSIFIER_CASES = [
    ("ag", {"lr": 0.1, "epoch": 5}),
    ("ag", {"lr": 0.1, "epoch": 25, "wordNgrams": 2}),
    ("ng", {"lr": 1, "epoch": 25}),
    ("reuters", {"lr": 0.5, "epoch": 25, "loss": "ova"}),
]
EDGE_CASE_WORDS = ["the", "unseenword", "naïveté", "кошками", "猫", "🙂ok", "</s>"]


def _format_flags(settings: dict) -> list[object]:
    return [word for name, value in settings.items() for word in (f"-{name}", value)]


def _measure_embeddings(
    bench: Bench, trainer: str, text: Path, seed: int, **settings: object
) -> list[float]:
    path = bench.work / ("vectors.bin" if trainer in ("fastText", "gensim") else "vectors.run")
    if path.suffix == ".bin":
        job = {"fastText": "train_unsupervised", "gensim": "train_gensim"}[trainer]
        finished = bench.run_job(job, output=path, input=text, thread=CORES, seed=seed, **settings)
        seconds = finished.get_interval("Began", "Ended")
    else:
        server_flags = ["--servers", 2] * (trainer == CLUSTER)
        flags = "--pretokenized", "--seed", seed, *_format_flags(settings), *server_flags
        finished = ours.train(text, path, *flags, ranks=6 if trainer == CLUSTER else 1)
        seconds = finished.seconds
    sets = [bench.data / "eval" / name for name in EVALUATION_SETS]
    scores = compute_word_scores(topicmill.load(path), sets, "utf-8", 1).values()
    results = [seconds, finished.peak_mb, *(result["score"] or 0 for result in scores)]
    print(trainer, settings, seed, results, file=sys.stderr)
    return results


def run_embeddings(bench: Bench) -> str:
    rows = []
    for source, model_name in (
        ("enwiki.part3", "skipgram"),
        ("enwiki.part3", "cbow"),
        ("ru_news_ng", "skipgram"),
    ):
        text = texts.prepare_plain_text(source, bench.data, bench.work)
        is_english = "en" in source
        best = np.inf
        for trainer in ["fastText", "gensim", "topicmill", *[CLUSTER] * is_english]:
            seeds = SEEDS if is_english and trainer != "gensim" else SEEDS[:1]
            runs = [
                _measure_embeddings(bench, trainer, text, seed, model=model_name, epoch=2)
                for seed in seeds
            ]
            seconds, peak, *scores = compute_medians(runs)
            ratio = f"**{best / seconds:.1f}×**" if trainer == "topicmill" else ""
            best, formatted = min(best, seconds), (f"{x:.3f}" * is_english for x in scores)
            name = f"{'wiki' if is_english else 'ru'}, `{model_name}`"
            rows.append([name, trainer, f"{seconds:.1f}", ratio, f"{peak:.0f}", *formatted])
    score_names = "WordSim353", "MEN", "RW", "Analogies"
    return format_table(
        ["Corpus, model", "Trainer", "Seconds", "Ratio", "Peak MB", *score_names], rows
    )


def _compute_precision(model: Path, test: Path) -> float:
    return ours.evaluate(model, test)["precision"]


def _time_prediction(model: Path, source: Path) -> float:
    loaded, lines, times = topicmill.load(model), source.read_text().split("\n")[:-1], []
    for _ in range(3):
        start_time = time.perf_counter()
        loaded.predict(lines)
        times.append(time.perf_counter() - start_time)
    return min(times)


def run_classifiers(bench: Bench) -> str:
    training = []
    predicting = []
    peer_model = bench.work / "labels.bin"
    our_model = bench.work / "labels.run"
    for name, settings in CLASSIFIER_CASES:
        train, test = (
            texts.prepare_labelled_text(name, split, bench.data, bench.work)[0]
            for split in ("train", "test")
        )
        runs = []
        for seed in SEEDS:
            options = settings | {"thread": CORES, "seed": seed}
            peer = bench.run_job("train_supervised", output=peer_model, input=train, **options)
            command = "train", train, "-o", our_model, "--overwrite", "--model", "classifier"
            finished = process.run(*ours.PRELOADED_COMMAND, *command, *_format_flags(options))
            times = peer.get_interval("Began", "Ended"), finished.get_interval("Began", "Saved")
            precisions = [_compute_precision(model, test) for model in (peer_model, our_model)]
            runs.append([*times, finished.seconds, *precisions])
        peer_seconds, our_seconds, process_seconds, *scores = compute_medians(runs)
        case = f"{name}, `{' '.join(map(str, _format_flags(settings)))}`"
        formatted = (
            f"{t:.2f} ({p:.3f})" for t, p in zip((peer_seconds, our_seconds), scores, strict=True)
        )
        training.append(
            [case, *formatted, f"**{peer_seconds / our_seconds:.1f}×**", f"{process_seconds:.2f}"]
        )
        unlabelled = texts.strip_labels(train)
        peer = bench.run_job("time_prediction", model=peer_model, texts=unlabelled)
        peer_seconds = float(peer.lines[-1][1])
        our_seconds = _time_prediction(our_model, unlabelled)
        speedup = f"**{peer_seconds / our_seconds:.1f}×**"
        predicting.append([case, f"{peer_seconds:.3f}", f"{our_seconds:.3f}", speedup])
    header = ["fastText", "topicmill", "Ratio"]
    training_table = format_table(["Training", *header, "Whole process"], training)
    return f"{training_table}\n\n{format_table(['Predicting', *header], predicting)}"


def run_default_classifiers(bench: Bench) -> str:
    rows, run, peer_model = [], bench.work / "labels.run", bench.work / "labels.bin"
    for name in "ag", "ng", "reuters", "ru":
        train, test = (
            texts.prepare_labelled_text(name, split, bench.data, bench.work)
            for split in ("train", "test")
        )
        bench.run_job("train_supervised", output=peer_model, input=train[0], thread=CORES)
        row = [name, f"{_compute_precision(peer_model, test[0]):.3f}"]
        for ranks, flags in (1, ()), (6, ("--servers", 2)):
            runs = []
            for seed in SEEDS if name in ("ag", "ng") else SEEDS[:1]:
                finished = ours.train(
                    train[1], run, "--model", "classifier", "--seed", seed, *flags, ranks=ranks
                )
                runs.append([_compute_precision(run, test[1]), finished.seconds])
            row.append("{:.3f} ({:.1f} s)".format(*compute_medians(runs)))
        rows.append(row)
    return format_table(["Corpus", "fastText's defaults", "topicmill", CLUSTER], rows)


def _compute_errors(bench: Bench, model_path: Path, peer_path: Path, lines: Path) -> list[str]:
    """Compare our outputs for `model_path` with the peers' outputs for `peer_path`."""
    model, output = topicmill.load(model_path), bench.work / "answers.npz"
    documents, top = lines.read_text().split("\n")[:-1], 3 * model.recipe.is_classifier
    our_outputs = {
        "words": model.word_vectors(EDGE_CASE_WORDS),
        "texts": model.transform(documents),
    }
    our_outputs |= {"probabilities": model.predict(documents, top)[1]} if top else {}
    bench.run_job(
        "save_outputs", model=peer_path, texts=lines, words=EDGE_CASE_WORDS, top=top, output=output
    )
    peer_outputs = np.load(output)
    errors = [
        f"{np.abs(peer_outputs[name] - values).max():.0e}" for name, values in our_outputs.items()
    ]
    if top:
        ties = np.diff(our_outputs["probabilities"])[:, 0] > -1e-4
        same = "__label__" + model.predict(documents)[0][:, 0] == peer_outputs["labels"]
        return [*errors, f"{np.mean(same | ties):.0%}", ""]
    bench.run_job("save_gensim_outputs", model=peer_path, words=EDGE_CASE_WORDS[:-1], output=output)
    gensim_error = np.abs(np.load(output)["words"] - our_outputs["words"][:-1]).max()
    return [*errors, "", "", f"{gensim_error:.0e}"]


def run_compatibility(bench: Bench) -> str:
    rows, work, small = [], bench.work, {"dim": 21, "bucket": 50_000, "epoch": 2, "thread": 10}
    train, test = (
        texts.prepare_labelled_text("ru", split, bench.data, work)[0] for split in ("train", "test")
    )
    (lines := work / "odd.txt").write_text(
        texts.strip_labels(test).read_text() + " ".join(EDGE_CASE_WORDS[:-1]) + "\n"
    )
    ngram_settings = {"lr": 1, "wordNgrams": 2, "minn": 2, "maxn": 3}
    for model_name, settings, quantize in [
        ("skipgram", {}, None),
        ("cbow", {"loss": "hs", "minn": 1, "maxn": 4}, None),
        *(
            ("classifier", ngram_settings | {"loss": loss}, None)
            for loss in ("softmax", "hs", "ova", "ns")
        ),
        ("classifier", ngram_settings, {}),
        ("classifier", ngram_settings, {"cutoff": 5000, "qnorm": True, "dsub": 4}),
    ]:
        options, suffix = small | settings, "bin" if quantize is None else "ftz"
        file, run = work / f"both.{suffix}", work / "both.run"
        case = f"`{model_name}`, {settings.get('loss', 'default')}, .{suffix}"
        case += ", pruned" * bool(quantize)
        if model_name == "classifier":
            bench.run_job(
                "train_supervised", output=file, input=train, quantize=quantize, **options
            )
        else:
            source = texts.strip_labels(train)
            bench.run_job(
                "train_unsupervised", output=file, input=source, model=model_name, **options
            )
        rows.append([case, "fastText", *_compute_errors(bench, file, file, lines)])
        flags = _format_flags(options | {"thread": CORES})
        ours.train(train, run, "--model", model_name, "--pretokenized", *flags)
        flags = [f"--{k}" + f"={v}" * (v is not True) for k, v in (quantize or {}).items()]
        flags += "--format", f"fasttext-{suffix}", "--overwrite"
        ours.run_command("export", run, "-o", file, *flags)
        errors = _compute_errors(bench, run if quantize is None else file, file, lines)
        rows.append([case, "topicmill", *errors])
    error_names = "Words", "Sentences", "Probabilities", "Same label", "Words in gensim"
    return format_table(["Model", "Written by", *error_names], rows)
