"""The initial model of incremental training (`--from`)."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from topicmill.common.errors import TopicmillError
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.corpus.settings import TEXT
from topicmill.corpus.vocabulary import Vocabulary
from topicmill.models.fasttext.settings import VECTOR_MODELS

if TYPE_CHECKING:
    from topicmill.models.base import TopicModel
    from topicmill.models.fasttext.model import VectorModel

EM_COUNT_TOLERANCE = 0.05  # the fraction of tokens that smoothing regularizers may add


@dataclass(frozen=True)
class InitialModel:
    """A reference to a model file. Each rank loads the entire model on first use."""

    path: Path
    level: int | None = None  # of its hierarchy; by default the lowest
    _training: str | None = field(default=None, repr=False)  # its metadata as first loaded

    @classmethod
    def load(cls, path: Path) -> Self:
        """Load the model in the run directory or file `path`."""
        model = cls(path).loaded
        return cls(model.path, None, json.dumps(model.training))._share_model(model)

    def _share_model(self, model: "TopicModel | VectorModel") -> Self:
        vars(self)["loaded"] = model
        return self

    def verify_copy(self, path: Path) -> None:
        """Raise unless the file at `path` holds this model."""
        from topicmill.models.loading import load_model  # SciPy is slow to import

        if json.dumps(load_model(path).training) != self._training:
            raise TopicmillError(f"{self.path}: the model given to --from was replaced by another")

    def select_level(self, number: int) -> Self | None:
        """Return the level `number` of its hierarchy, counted from 1, or None if it has fewer."""
        if number > len(self.topic_model.levels):
            return None
        return replace(self, level=number)._share_model(self.loaded)

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "level": self.level, "_training": self._training}

    @cached_property
    def loaded(self) -> "TopicModel | VectorModel":
        from topicmill.models.loading import load_model  # SciPy is slow to import

        model = load_model(self.path)
        training = json.dumps(model.training)  # as text, since NaN differs from itself
        if self._training not in (None, training):
            raise TopicmillError(f"{self.path}: the model given to --from was replaced by another")
        return model

    @property
    def topic_model(self) -> "TopicModel":
        model = cast("TopicModel", self.loaded)
        return model.level(self.level) if self.level else model

    @property
    def vector_model(self) -> "VectorModel":
        return cast("VectorModel", self.loaded)

    def get_vocabularies(self) -> Mapping[str, Vocabulary]:
        """Return the tokenizer and the words, which are exempt from vocabulary filters."""
        return getattr(self.loaded, "encoders", None) or {
            TEXT: Vocabulary([], self.loaded.tokenizer)
        }

    def is_trained_on(self, corpus: PackedCorpus) -> bool:
        """A MALLET state identifies no corpus, so it is assumed to match, as MALLET does."""
        return self.loaded.training.get("corpus") in (corpus.fingerprint, None)

    def get_retention_weight(self, corpus: PackedCorpus, remember: float | None) -> float:
        """Return the fraction of the old counts to retain: `remember`, or else the default.

        The default is 0 only if they all come from `corpus`, so no other batch is ever dropped.
        """
        if remember is not None:
            return remember
        return float(set(self.get_batches(corpus)) != {corpus.fingerprint})

    def get_batches(self, corpus: PackedCorpus) -> list[str | None]:
        """Return the fingerprints of the corpora in its counts. None is an unidentified corpus."""
        training = self.loaded.training
        if "batches" in training:
            return training["batches"]
        if not self.is_trained_on(corpus) or training["settings"]["model"] in VECTOR_MODELS:
            return [None]
        return [None] * self._has_excess_counts(corpus) + [corpus.fingerprint]

    def _has_excess_counts(self, corpus: PackedCorpus) -> bool:
        """Return whether a model last trained on `corpus` has more counts than that explains."""
        training = self.loaded.training
        if not training["corpus"] or training["settings"].get("remember") == 0:
            return False
        totals = self.get_aligned_counts(corpus, TEXT).sum(axis=1, dtype=float)
        tolerance = 1e-9 if training["settings"]["model"] == "lda" else EM_COUNT_TOLERANCE
        has_other_words = totals[corpus.word_counts == 0].any()
        return bool(has_other_words or totals.sum() > corpus.n_tokens * (1 + tolerance))

    def get_aligned_counts(self, corpus: PackedCorpus, modality: str) -> Any:
        """Return the counts as a SciPy array, with a row for each word of `corpus`."""
        from scipy import sparse

        words, model = corpus.read_words(modality), self.topic_model
        if modality not in model.encoders:
            return sparse.csr_array((len(words), model.n_topics))
        counts = model.word_topic_counts(modality=modality)
        counts.resize(counts.shape[0] + 1, model.n_topics)  # new words take this empty last row
        return counts[model.encoders[modality].get_word_ids(words)]
