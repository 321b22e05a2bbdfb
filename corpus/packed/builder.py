"""Building the packed corpus from spooled tokens: count, select the vocabulary, and encode."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.corpus.packed.corpus import format_counts
from topicmill.corpus.packed.spool import Spool
from topicmill.corpus.packed.tokenizer_choice import TextPipeline
from topicmill.corpus.packed.word_shuffle import WordShuffle
from topicmill.corpus.packed.writer import write_corpus
from topicmill.corpus.readers import dates
from topicmill.corpus.settings import PHRASES, TEXT, TRANSACTION_TYPE_FIELD, InputSettings
from topicmill.corpus.text import phrases
from topicmill.corpus.text.settings import TextSettings
from topicmill.corpus.text.tokenizer import Tokenizer
from topicmill.corpus.tokens import Batch, Documents, Tokens
from topicmill.corpus.vocabulary import (
    Candidates,
    VocabularyFilter,
    VocabularySelection,
    count_frequent_documents,
)
from topicmill.kernels.text.string_set import StringSet
from topicmill.kernels.text.strings import Strings


@dataclass
class CorpusBuilder:
    """Makes several passes over `spool` to write the packed corpus. Every rank has a builder."""

    name: str  # of the input
    spool: Spool
    pipelines: dict[str, TextPipeline]
    input_settings: InputSettings
    protected_words: Mapping[str, Strings]  # of each modality of an initial model
    memory_bytes: float  # for the words on each rank
    _reorders_dates: bool = False

    @property
    def tokenizer(self) -> Tokenizer:
        return self.pipelines[TEXT].tokenizer

    def _get_modalities(self, batch: Batch) -> dict[str, Tokens]:
        tokens = Tokens.from_texts(batch.texts)
        modalities = dict(batch.fields) | self.tokenizer.apply_phrases(tokens)
        if self._reorders_dates and (name := self.input_settings.date_field) in modalities:
            reorder_dates = partial(dates.apply_date_order, order=self.input_settings.date_order)
            modalities[name] = modalities[name].map_words(reorder_dates)
        return modalities

    def _build_stop_set(self, name: str) -> StringSet:
        pipeline = self.pipelines[name]
        return pipeline.stop_words.build_token_set(pipeline.tokenizer)

    def _create_filter(self, name: str, document_count: int) -> VocabularyFilter:
        if name not in self.pipelines:
            unfiltered = TextSettings.model_validate({"pretokenized": True})
            return VocabularyFilter(unfiltered, StringSet(), StringSet(), document_count)
        settings, protected = self.pipelines[name].settings, self.protected_words.get(name)
        stop_words = self._build_stop_set(name)
        return VocabularyFilter(settings, stop_words, StringSet(protected), document_count)

    def _count_words(self) -> tuple[dict[str, VocabularyFilter], dict[str, Candidates]]:
        """Return the filter and the candidates of each modality with tokens, the text's first."""
        shuffle = WordShuffle(self.name, self.spool, self.memory_bytes)
        document_counts = shuffle.write_counts(self._get_modalities)
        names = TEXT, *sorted(document_counts.keys() - {TEXT})
        filters = {name: self._create_filter(name, document_counts[name]) for name in names}
        return filters, shuffle.find_candidates(filters)

    def _count_documents(self, name: str, words: Strings, thresholds: np.ndarray) -> np.ndarray:
        def count_batch(batch: Batch) -> np.ndarray:
            tokens = self._get_modalities(batch).get(name) or Tokens.create_empty(batch.ids.size)
            return count_frequent_documents(tokens, words, thresholds)

        def count_share() -> np.ndarray:
            return sum(self.spool.map_share(count_batch), np.zeros(words.size, np.int64))

        return np.sum(self.spool.workspace.run_on_all(count_share), axis=0)

    def _find_phrases(self, token_count: int) -> list[str]:
        stride = token_count // phrases.SAMPLE_TOKENS + 1
        parts = self.spool.map_sample(lambda batch: Tokens.from_texts(batch.texts), stride)
        return phrases.find_phrases(Tokens.concatenate(list(parts)), self._build_stop_set(TEXT))

    def _fit_transforms(self, candidates: dict[str, Candidates]) -> bool:
        """Detect phrases and the date order. Return whether the words must be counted again."""
        run_on_root = self.spool.workspace.run_on_root
        if finds_phrases := bool(self.tokenizer.phrases_as and not self.tokenizer.phrases):
            pairs = run_on_root(partial(self._find_phrases, candidates[TEXT].token_count))
            tokenizer = replace(self.tokenizer, phrases=pairs)
            self.pipelines[TEXT] = replace(self.pipelines[TEXT], tokenizer=tokenizer)
        if (name := self.input_settings.date_field) in candidates:
            values = candidates[name].regular.words.decode_all()
            given_order = self.input_settings.date_order
            order = run_on_root(lambda: dates.infer_date_order(values, given_order, self.name))
            self.input_settings = self.input_settings.model_copy(update={"date_order": order})
            self._reorders_dates = any("/" in value for value in values)
        return finds_phrases or self._reorders_dates

    def _select_vocabularies(self) -> dict[str, VocabularySelection]:
        filters, candidates = self._count_words()
        if self._fit_transforms(candidates):
            filters, candidates = self._count_words()
        masks = {
            name: filters[name].resolve_common_words(found, partial(self._count_documents, name))
            for name, found in candidates.items()
        }

        def rank_words() -> dict[str, VocabularySelection]:
            selections = {}
            for name, found in candidates.items():
                selection = filters[name].select_vocabulary(found, masks[name])
                dropped = dict(sorted(self.spool.index.dropped[name].items())) | selection.dropped
                selections[name] = selection._replace(dropped=dropped)
            self._check_selections(selections)
            return selections

        return self.spool.workspace.run_on_root(rank_words)

    def _check_selections(self, selections: dict[str, VocabularySelection]) -> None:
        text = (fields := dict(selections)).pop(TEXT)
        if not text.words.size:
            summary = format_counts(text.dropped)
            cause = f"filtering dropped every token: {summary}" if summary else "no words"
            has_others = fields and TRANSACTION_TYPE_FIELD not in fields
            hint = f"; name one of {list(fields)} with --text-field" if has_others else ""
            raise TopicmillError(f"{self.name}: nothing to train on: {cause}{hint}")
        required = {*self.input_settings.modality_weights, self.input_settings.date_field or TEXT}
        nonempty = (name for name, selection in fields.items() if selection.words.size)
        required -= {PHRASES} if self.tokenizer.phrases_as else set()
        for name in sorted(required - {TEXT, *nonempty, *self.protected_words}):
            raise TopicmillError(f"{self.name}: no document has tokens in {name!r}")

    def write_corpus(self, metadata: dict[str, Any]) -> None:
        """Write the workspace's output, with the root rank's `metadata`. Collective."""
        selections = self._select_vocabularies()
        word_sets = {name: StringSet(selection.words) for name, selection in selections.items()}

        def encode_batch(batch: Batch) -> tuple[Strings, dict[str, Documents]]:
            tokens, empty = self._get_modalities(batch), Tokens.create_empty(batch.ids.size)
            encoded = {}
            for name, word_set in word_sets.items():
                words, documents = tokens.get(name, empty)
                encoded[name] = documents.remap_words(word_set.find(words))
            return batch.ids, encoded

        settings = dict(self.input_settings) | dict(self.pipelines[TEXT].settings)
        stop_words = (p.stop_words for name, p in self.pipelines.items() if name in selections)
        codes = list(dict.fromkeys(code for words in stop_words for code in words.codes))
        metadata = metadata | {"settings": settings, "languages": codes}
        tokenizers = {name: pipeline.tokenizer for name, pipeline in self.pipelines.items()}
        batches = self.spool.map_share(encode_batch)
        write_corpus(self.spool.workspace, tokenizers, selections, batches, metadata)
