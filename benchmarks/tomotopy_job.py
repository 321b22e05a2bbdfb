"""Runs in the peers' environment: train tomotopy, and save its counts at each of --sweeps."""

import argparse
import time
from pathlib import Path

import numpy as np
import tomotopy


def get_assignments(model: tomotopy.LDAModel) -> dict[str, object]:
    """Return one (word, topic) pair per token, from which the counts follow exactly."""
    words = np.concatenate([doc.words for doc in model.docs])
    topics = np.concatenate([doc.topics for doc in model.docs])
    return {"vocabulary": list(model.used_vocabs), "words": words, "topics": topics}


def run_inference(model: tomotopy.LDAModel, args: argparse.Namespace) -> dict[str, object]:
    thetas, seconds = [], []
    for iterations in args.iterations:
        lines = args.infer.read_text(encoding="utf-8").splitlines()
        docs = [model.make_doc(line.split()) for line in lines]
        start_time = time.perf_counter()
        # Without `together`, each document costs O(words x topics).
        thetas.append(model.infer(docs, iterations, workers=args.cores, together=True)[0])
        seconds.append(time.perf_counter() - start_time)
    return {"thetas": thetas, "infer_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("train", type=Path)
    parser.add_argument("out")
    for name in "topics", "seed", "cores":
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in "alpha", "beta":
        parser.add_argument(f"--{name}", type=float, required=True)
    parser.add_argument("--sweeps", type=int, nargs="+", required=True)
    parser.add_argument("--infer", type=Path)
    parser.add_argument("--iterations", type=int, nargs="+", default=[])
    args = parser.parse_args()

    model = tomotopy.LDAModel(k=args.topics, alpha=args.alpha, eta=args.beta, seed=args.seed)
    model.optim_interval = 0  # otherwise it re-estimates alpha
    with args.train.open(encoding="utf-8") as lines:
        for line in lines:
            model.add_doc(line.split())
    seconds = 0.0
    for sweeps in args.sweeps:
        start_time = time.perf_counter()
        model.train(sweeps - model.global_step, workers=args.cores)
        seconds += time.perf_counter() - start_time
        np.savez(
            f"{args.out}.{sweeps}",
            seconds=seconds,
            **get_assignments(model),
            **run_inference(model, args),
        )


if __name__ == "__main__":
    main()
