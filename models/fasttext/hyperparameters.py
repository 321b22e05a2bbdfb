"""The resolved hyperparameters of a fastText model, and their data-dependent defaults."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.kernels.fasttext.ngrams import NgramHashing
from topicmill.kernels.simd import round_up_to_lanes
from topicmill.models.fasttext.settings import VectorSettings

DEFAULT_LEARNING_RATE = 0.05
MAX_FLAT_LABELS = 1000  # with more, scoring every label in every step is too slow
UNSPACED_SCRIPT_BYTES = 18  # mean bytes per token; Russian has 12, Chinese 20 to hundreds


@dataclass(frozen=True)
class FastTextHyperparameters:
    """The defaults are those of fastText's embeddings. Model files store these field names."""

    model: str
    loss: str = "ns"
    dim: int = 100
    passes: int = 5
    lr: float | None = DEFAULT_LEARNING_RATE  # None for a classifier's normalized steps
    ws: int = 5
    neg: int = 5
    t: float = 1e-4
    min_count: int = 5
    minn: int = 3
    maxn: int = 6
    word_ngrams: int = 1
    bucket: int = 0
    label: str = ""  # the prefix of the labels in fastText's files

    @property
    def is_classifier(self) -> bool:
        return self.model == "classifier"

    def make_hashing(self, bucket_rows: np.ndarray) -> NgramHashing:
        return NgramHashing(self.minn, self.maxn, self.word_ngrams, bucket_rows)


class CorpusStatistics(NamedTuple):
    """The statistics that determine a classifier's defaults."""

    label_count: int
    multilabel_fraction: float  # of the labelled documents
    token_count: int
    token_bytes: float  # the mean per token


def choose_classifier_defaults(
    statistics: CorpusStatistics, settings: VectorSettings
) -> dict[str, Any]:
    flat_loss = "ova" if statistics.multilabel_fraction > 0.01 else "softmax"
    fasttext_defaults = {"min_count": 1, "maxn": 0}
    if settings.lr:
        return fasttext_defaults | {"loss": "softmax"}
    adaptive_defaults = {
        "lr": None,
        "loss": flat_loss if statistics.label_count <= MAX_FLAT_LABELS else "hs",
        # The scores are linear in the words, so more dimensions than labels add nothing.
        "dim": min(round_up_to_lanes(statistics.label_count), 100),
        "passes": int(np.clip(10**7 // statistics.token_count, 5, 25)),
    }
    if settings.dim or settings.pretrained_vectors:  # n-grams are expensive with wide rows
        return fasttext_defaults | adaptive_defaults
    # Subwords generalize over case, punctuation and inflection, and segment unspaced scripts.
    minn, maxn = (1, 2) if statistics.token_bytes > UNSPACED_SCRIPT_BYTES else (4, 4)
    return fasttext_defaults | adaptive_defaults | {"minn": minn, "maxn": maxn, "word_ngrams": 2}


def resolve_hyperparameters(
    model: str, settings: VectorSettings, defaults: dict[str, Any]
) -> FastTextHyperparameters:
    names = set(FastTextHyperparameters.__annotations__)
    explicit = settings.model_dump(include=names, exclude_none=True)
    values = vars(FastTextHyperparameters(model)) | defaults | explicit
    if settings.minn and settings.maxn is None:
        values["maxn"] = max(values["maxn"] or FastTextHyperparameters.maxn, settings.minn)
    values["minn"] = min(values["minn"], values["maxn"])
    if settings.bucket == 0 and settings.maxn is None:
        values["minn"] = values["maxn"] = 0
    if settings.bucket == 0 and settings.word_ngrams is None:
        values["word_ngrams"] = 1
    has_ngrams = values["maxn"] > 0 or values["word_ngrams"] > 1
    if has_ngrams and settings.bucket == 0:
        raise TopicmillError("--maxn and --word-ngrams need a --bucket above 0")
    if model != "classifier" and values["loss"] not in ("ns", "hs"):
        raise TopicmillError(f"--loss {settings.loss} is for classifiers; use ns or hs")
    if settings.neg and values["loss"] != "ns":
        raise TopicmillError("--neg needs --loss ns")
    values["bucket"] = (settings.bucket or 2_000_000) * has_ngrams
    return FastTextHyperparameters(**values)
