"""The size and the memory of a job on a whole corpus, projected from a sample of that corpus."""

import copy
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.corpus.settings import TEXT
from topicmill.corpus.text.settings import MAX_WORDS
from topicmill.launch.cluster.costs import Workload
from topicmill.launch.cluster.layout import MemoryEstimator, estimate_workload
from topicmill.workers.base import MemoryEstimate, TrainingTask, WorkPartition
from topicmill.workers.registry import get_family

MAX_HEAPS_EXPONENT = 0.5  # the vocabulary grows at most as this power of the tokens
MAX_ADDED_WORDS = 100_000  # in memory; the estimates for more words are extrapolated


class JobSize(NamedTuple):
    document_count: int
    word_count: int  # of the text
    workload: Workload
    estimate_memory: MemoryEstimator


def _estimate_heaps_exponent(counts: np.ndarray) -> float:
    """The number of words with at least c tokens falls as c to this power; 0 for a closed set."""
    common, frequent = (np.count_nonzero(counts >= count) + 1 for count in (10, 40))
    return min(math.log(common / frequent, 4), MAX_HEAPS_EXPONENT)


def _project_corpus(
    sample: PackedCorpus, scale: float, added_counts: dict[str, int], kept_fraction: float
) -> PackedCorpus:
    """Return a view with the statistics of a corpus `scale` times as large as `sample`.

    Each modality has `added_counts` rarer words, of which the view holds `kept_fraction` under
    synthetic names. Its documents are those of `sample`, so it is only valid for estimates.
    """
    view = copy.copy(sample)
    for name, counts in sample.modalities.items():
        words, tail = sample.read_words(name), np.zeros(0)
        if kept_count := int(kept_fraction * added_counts[name]):
            relative_ranks = 1 + np.linspace(0, added_counts[name] / len(counts), kept_count)
            tail = counts[counts > 0].min() * relative_ranks ** (
                -1 / _estimate_heaps_exponent(counts)
            )
            names = [f"{words[index % len(words)]}\x7f{index}" for index in range(kept_count)]
            view = view.extend_vocabulary(name, names)
        projected = np.ceil(scale * np.concatenate([counts, tail])).astype(np.int64)
        view.modalities = view.modalities | {name: projected}
        if name == TEXT:
            view.n_tokens = round(scale * (counts.sum() + tail.sum() / kept_fraction))
    histogram = sample.length_histogram
    view.length_histogram = histogram._replace(document_counts=scale * histogram.document_counts)
    view.n_documents = round(scale * sample.n_documents)
    view.n_empty_documents = round(scale * sample.n_empty_documents)
    vars(view)["split_into_ranges"] = lambda *_: [range(sample.n_documents)]
    return view


def _extrapolate_estimate(
    half: MemoryEstimate, full: MemoryEstimate, step_count: float
) -> MemoryEstimate:
    """Continue the growth from `half` to `full` for `step_count` more steps."""
    sizes = {
        name: size + step_count * max(size - getattr(half, name), 0)
        for name, size in vars(full).items()
        if name.endswith("_bytes")
    }
    return replace(full, **sizes)


def project_job(task: TrainingTask, scale: float, max_words: int | None) -> JobSize:
    """Return the size of `task` on a corpus `scale` times as large. It is exact if `scale` is 1."""
    sample, prepare_job = task.corpus, get_family(task.model_name).prepare_job
    added_counts = {}
    for name, counts in sample.modalities.items():
        word_count = int(len(counts) * scale ** _estimate_heaps_exponent(counts))
        limit = (name == TEXT and max_words) or MAX_WORDS
        added_counts[name] = max(min(word_count, limit) - len(counts), 0)
    fraction = MAX_ADDED_WORDS / max(sum(added_counts.values()), MAX_ADDED_WORDS)
    corpus = _project_corpus(sample, scale, added_counts, fraction) if scale > 1 else sample
    estimate_memory: MemoryEstimator = prepare_job(replace(task, corpus=corpus)).estimate_memory
    if fraction < 1:
        half_corpus = _project_corpus(sample, scale, added_counts, fraction / 2)
        estimators = prepare_job(replace(task, corpus=half_corpus)).estimate_memory, estimate_memory

        def extrapolate_memory(partition: WorkPartition) -> MemoryEstimate:
            half, full = (estimator(partition) for estimator in estimators)
            return _extrapolate_estimate(half, full, (1 - fraction) / (fraction / 2))

        estimate_memory = extrapolate_memory
    table_bytes = estimate_workload(corpus, estimate_memory).table_bytes
    word_count = sum(map(len, sample.modalities.values())) + sum(added_counts.values())
    workload = Workload.from_sizes(corpus.n_tokens, word_count, table_bytes)
    return JobSize(
        corpus.n_documents, sample.n_words + added_counts[TEXT], workload, estimate_memory
    )
