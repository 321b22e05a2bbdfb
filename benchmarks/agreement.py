"""Check that EM reproduces BigARTM's and scikit-learn's Φ from the same initial model."""

import json
import shutil
from pathlib import Path

import numpy as np

import topicmill
from benchmarks import ours, process
from benchmarks.bench import Bench, format_table
from benchmarks.evaluation import ALPHA, BETA

DOCUMENTS, TOPICS, PASSES = 3000, 20, 5
WEIGHTS = {"text": 1, "tag": 5, "day": 2}
TEXT_MODALITY = {"class_ids": ["text"]}
FIRST_TOPICS = {"topic_names": [f"topic_{t}" for t in range(10)]}
CASES = {
    "smooth-phi 0": ("", {}),
    "smooth-phi 0.1": ("SmoothSparsePhi", {"tau": 0.1, **TEXT_MODALITY}),
    "sparse-phi 0.1 topics=0-9": (
        "SmoothSparsePhi",
        {"tau": -0.1, **TEXT_MODALITY, **FIRST_TOPICS},
    ),
    "smooth-theta 0.5": ("SmoothSparseTheta", {"tau": 0.5}),
    "sparse-theta 0.5 topics=0-9": ("SmoothSparseTheta", {"tau": -0.5, **FIRST_TOPICS}),
    "seed-words 100 words=space,orbit topics=0-9": (
        "SmoothSparsePhi",
        {"tau": 100, "seeds": ["space", "orbit"], **TEXT_MODALITY, **FIRST_TOPICS},
    ),
    "decorrelate 1e5": ("DecorrelatorPhi", {"tau": 1e5, **TEXT_MODALITY}),
    "select-topics 0.1": ("TopicSelectionTheta", {"tau": 0.1}),
    "labels 100 modalities=tag": ("LabelRegularizationPhi", {"tau": 100, "class_ids": ["tag"]}),
    "smooth-time 100 modalities=day": ("SmoothTimeInTopicsPhi", {"tau": 100, "class_id": "day"}),
}


def _load_phi(run: Path) -> np.ndarray:
    model = topicmill.load(run)
    parts = [model.word_topic_counts(modality=name).toarray() for name in model.encoders]
    return np.vstack([part / np.maximum(part.sum(axis=0, dtype=float), 1e-30) for part in parts])


def run_agreement(bench: Bench) -> str:
    directory = bench.work / "agreement"
    texts = bench.get_dataset("ng").read_lines("train")[:DOCUMENTS]
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    vw_corpus, text_corpus, run = (directory / name for name in ("docs.vw", "docs.txt", "run"))
    # BigARTM orders days as the vocabulary does. Zero padding makes that order chronological.
    lines = (
        f"d{d} |text {x} |tag {x[0]} |day {d * 30 // DOCUMENTS:02}\n" for d, x in enumerate(texts)
    )
    vw_corpus.write_text("".join(lines))
    text_corpus.write_text("\n".join(texts))
    weights = [f"--modality={name}={weight}" for name, weight in WEIGHTS.items()]
    initial_runs = {vw_corpus: directory / "start", text_corpus: directory / "plain-start"}
    base_flags = "--model", "plsa", "--topics", TOPICS, "--passes", 3
    ours.train(vw_corpus, initial_runs[vw_corpus], *base_flags, *weights)
    ours.train(text_corpus, initial_runs[text_corpus], *base_flags, "--pretokenized")
    initial_model = topicmill.load(initial_runs[vw_corpus])
    topic_sizes = sum(
        w * initial_model.word_topic_counts(modality=name).sum(axis=0)
        for name, w in WEIGHTS.items()
    )
    encoders = initial_model.encoders.items()
    task = {
        "tokens": [(name, word) for name, encoder in encoders for word in encoder.words],
        "regularizers": list(CASES.values()),
        "sizes": topic_sizes.tolist(),
        "weights": WEIGHTS,
        "passes": PASSES,
        "texts": texts,
        "alpha": ALPHA,
        "beta": BETA,
    }
    (directory / "task.json").write_text(json.dumps(task))
    np.save(directory / "start.npy", _load_phi(initial_runs[vw_corpus]))
    counts = topicmill.load(initial_runs[text_corpus]).word_topic_counts()
    np.save(directory / "counts.npy", counts.toarray())
    process.run(bench.em_peers, Path(__file__).with_name("agreement_job.py"), directory)

    def compute_errors(name: object, corpus: Path, *flags: object) -> list[str]:
        ours.train(corpus, run, "--from", initial_runs[corpus], "--passes", PASSES, *flags)
        our_phi, peer_phi = _load_phi(run), np.load(directory / f"{name}.npy")
        unregularized = np.load(directory / "0.npy")[: len(our_phi)]
        return [
            f"{np.abs(our_phi - other).sum() / our_phi.sum():.0e}"
            for other in (peer_phi, unregularized)
        ]

    artm, priors = ("--model", "artm", "--regularizer"), ("--alpha", ALPHA, "--beta", BETA)
    rows = [
        ["BigARTM", f"`{spec}`", *compute_errors(number, vw_corpus, *artm, f"{spec} absolute")]
        for number, spec in enumerate(CASES)
    ]
    variational = compute_errors("variational", text_corpus, "--model", "lda-vb", *priors)
    rows.append(["scikit-learn", "`--model lda-vb`", variational[0], ""])
    return format_table(["Peer", "Regularizer", "Gap", "Gap to no regularizer"], rows)
