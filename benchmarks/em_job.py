"""Runs in the peers' environment: train by EM, pausing after each requested pass count.

For each pass count on standard input, it saves the counts and prints the cumulative training time.
"""

import argparse
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from scipy import sparse

# Each trainer yields None once its input is prepared, and then after every pass a function that
# returns the words x topics counts.
Passes = Iterator[Callable[[], np.ndarray] | None]


def read_lines(part: str) -> list[str]:
    return Path(f"{args.prefix}.{part}.txt").read_text(encoding="utf-8").splitlines()


def read_bags() -> list[list[tuple[int, int]]]:
    ids = {word: i for i, word in enumerate(read_lines("vocab"))}
    return [sorted(Counter(map(ids.get, line.split())).items()) for line in read_lines("train")]


def write_vw_file() -> Path:
    path = Path(f"{args.prefix}.ids.vw")
    if not path.exists():
        path.write_text(
            "".join(f"d | {' '.join(f'{w}:{n}' for w, n in bag)}\n" for bag in read_bags())
        )
    return path


def train_bigartm(
    batch: int, online: dict | None = None, parent_levels: list[int] = (), source: str = ""
) -> Passes:
    import artm

    directory = Path(f"{args.prefix}.{source}batches{batch}")
    if not directory.exists():
        source_path = f"{args.prefix}.{source}.vw" if source else str(write_vw_file())
        options = {"data_format": "vowpal_wabbit", "target_folder": str(directory)}
        artm.BatchVectorizer(data_path=source_path, batch_size=batch, **options)
    batches = artm.BatchVectorizer(data_path=str(directory), data_format="batches")
    dictionary = artm.Dictionary()
    dictionary.gather(str(directory))

    def get_counts() -> np.ndarray:
        values, tokens, _ = model.get_phi_dense(model_name=model.model_nwt)
        result = np.zeros((len(read_lines("vocab")), args.topics), np.float32)
        result[[int(token) for _, token in tokens]] = values
        return result

    yield None
    options = {"num_processors": args.cores, "seed": args.seed}
    if parent_levels:
        hierarchy = artm.hARTM(**options, tmp_files_path=str(directory.parent))
        for size in parent_levels:
            level = hierarchy.add_level(size)
            level.initialize(dictionary)
            level.fit_offline(batches, args.passes)
        model = hierarchy.add_level(args.topics)
    else:
        model = artm.ARTM(num_topics=args.topics, **options)
    model.initialize(dictionary)
    while True:
        model.fit_online(batches, **online) if online else model.fit_offline(batches)
        yield get_counts


def train_gensim(**options: float) -> Passes:
    from gensim.models import LdaMulticore

    corpus, words = read_bags(), dict(enumerate(read_lines("vocab")))
    yield None
    priors = {"alpha": args.alpha, "eta": args.beta, "random_state": args.seed, "eval_every": None}
    model = LdaMulticore(
        None, args.topics, words, args.cores, passes=args.passes, **priors, **options
    )
    model.update(corpus)
    yield lambda: model.state.sstats.T


def train_sklearn(**options: float) -> Passes:
    from sklearn.decomposition import LatentDirichletAllocation

    entries = np.array([(d, *entry) for d, bag in enumerate(read_bags()) for entry in bag]).T
    shape = entries[0, -1] + 1, len(read_lines("vocab"))
    matrix = sparse.csr_matrix((entries[2].astype(np.float32), entries[:2]), shape)
    yield None
    priors = {"doc_topic_prior": args.alpha, "topic_word_prior": args.beta}
    model = LatentDirichletAllocation(
        args.topics, total_samples=shape[0], random_state=args.seed, **priors, **options
    )
    while True:
        model.partial_fit(matrix)
        yield lambda: np.maximum(model.components_.T - args.beta, 0)


def train_vowpal_wabbit(**options: float) -> Passes:
    from vowpalwabbit import Workspace

    n_words, model_path = len(read_lines("vocab")), f"{args.prefix}.vw-model"
    data = Path(f"{args.prefix}.bare.vw")
    data.write_text(write_vw_file().read_text().replace("d |", "|"))
    input_options = {
        "data": str(data),
        "bit_precision": n_words.bit_length(),
        "cache": True,
        "quiet": True,
    }
    Workspace(lda=1, **input_options).finish()  # writes the cache
    priors = {"lda_alpha": args.alpha, "lda_rho": args.beta, "lda_D": len(read_lines("train"))}
    options |= {"passes": args.passes, "holdout_off": True, "random_seed": args.seed}

    def get_counts() -> np.ndarray:
        model.finish()
        rows = [
            line
            for line in Path(model_path).read_text().splitlines()
            if line[:1].isdigit() and ":" not in line
        ]
        return np.maximum(np.loadtxt(rows[:n_words], np.float32)[:, 1:] - args.beta, 0)

    yield None
    model = Workspace(
        lda=args.topics, readable_model=model_path, **input_options, **priors, **options
    )
    yield get_counts


parser = argparse.ArgumentParser()
parser.add_argument("peer")
parser.add_argument("prefix")
parser.add_argument("settings", type=json.loads)
for name in "topics", "seed", "cores":
    parser.add_argument(f"--{name}", type=int)
for name in "alpha", "beta":
    parser.add_argument(f"--{name}", type=float)
args = parser.parse_args()
os.chdir(Path(args.prefix).parent)  # BigARTM writes its logs here

trainer, completed_passes, seconds = None, 0, 0.0
for args.passes in map(int, sys.stdin):
    # These two cannot resume training.
    must_restart = args.peer in ("gensim", "vowpal_wabbit")
    if must_restart or trainer is None:
        trainer, seconds = globals()[f"train_{args.peer}"](**args.settings), 0.0
        next(trainer)
    start_time = time.perf_counter()
    for _ in range(1 if must_restart else args.passes - completed_passes):
        get_counts = next(trainer)
    seconds, completed_passes = seconds + time.perf_counter() - start_time, args.passes
    np.save(f"{args.prefix}.counts.npy", get_counts())
    print(seconds, flush=True)
