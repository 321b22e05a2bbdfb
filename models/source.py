"""Documents to analyse, read in batches."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np

from topicmill.common.threads import map_in_order
from topicmill.corpus.packed.corpus import format_counts, open_if_packed
from topicmill.corpus.readers import dates
from topicmill.corpus.readers.reader import CorpusReader, Inputs, R, get_input_paths
from topicmill.corpus.settings import TEXT, TRANSACTION_TYPE_FIELD, InputSettings, parse_weights
from topicmill.corpus.tokens import Batch, Documents, Tokens
from topicmill.corpus.transactions import apply_transaction_weights

if TYPE_CHECKING:  # SciPy is slow to import
    from topicmill.models.base import TopicModel


_MAX_RESULT_CELLS = 1 << 22  # result cells that are held at once


def _split_range(size: int, cells: int) -> list[range]:
    length = _MAX_RESULT_CELLS // cells + 1 if cells else size + 1
    return [range(size)[start : start + length] for start in range(0, size, length)]


class DocumentSource:
    def __init__(self, inputs: Inputs, settings: InputSettings, threads: int | None) -> None:
        self._reader = CorpusReader(inputs, settings, False)
        self._packed = open_if_packed(get_input_paths(inputs))
        self.name, self.input_settings, self._threads = self._reader.name, settings, threads
        self.is_packed, self.counts = bool(self._packed), Counter(documents=0)

    def map_batches(self, function: Callable[[Batch], R]) -> Iterator[R]:
        """Apply `function` to the batches on a thread pool, and yield the results in order."""

        def apply_and_count(batch: Batch) -> tuple[int, R]:
            return batch.ids.size, function(batch)

        if self._packed:
            results = map_in_order(apply_and_count, self._packed.iterate_batches(), self._threads)
        else:
            results = self._reader.map_batches(apply_and_count, self._threads)
        for size, result in results:
            self.counts["documents"] += size
            yield result

    def iterate_batches(self, cells: int) -> Iterator[Batch]:
        """Yield batches that are small enough to allocate `cells` cells per document."""
        for batch in self.map_batches(lambda batch: batch):
            yield from map(batch.take_range, _split_range(batch.ids.size, cells))

    def format_summary(self) -> str:
        """Summarize the documents that have been read."""
        skipped = {f"{name} skipped": count for name, count in self._reader.skipped.items()}
        counts = dict(self.counts) | skipped
        return format_counts({name: count for name, count in counts.items() if count})


class EncodedDocumentSource(DocumentSource):
    """Documents encoded with a model's vocabulary, in all modalities or those in `only`."""

    def __init__(
        self,
        model: "TopicModel",
        inputs: Inputs,
        settings: InputSettings,
        threads: int | None,
        only: Collection[str] = (),
        fields: Collection[str] = (),
    ) -> None:
        """`fields` are read besides the model's."""
        names = [*dict.fromkeys([*model.encoders, *fields])]
        super().__init__(inputs, settings.model_copy(update={"modality": names}), threads)
        self.model = model
        self.modalities = set(only or model.encoders)
        self._counts_lock = Lock()
        text_names = (name for name in (TEXT, *settings.text_modality) if name in self.modalities)
        self.text_modality = next(text_names, TEXT)  # the modality that has the running text

    def parse_dates(self, batch: Batch) -> Tokens:
        tokens = batch.get_field(self.input_settings.date_field or "")
        order = dates.infer_date_order(
            tokens.words.decode_all(), self.input_settings.date_order, self.name
        )
        return tokens.map_words(partial(dates.apply_date_order, order=order))

    def _encode(self, batch: Batch) -> tuple[dict[str, Tokens], Documents]:
        texts = {name: batch.get_modality(name) for name in self.modalities}
        if self.input_settings.date_field in texts:
            texts[self.input_settings.date_field] = self.parse_dates(batch)
        words = self.model.tokenize_modalities(texts, self.is_packed)
        documents, unknown_count = self.model.encode_tokens(words, self.is_packed)
        weights = parse_weights(self.model.training["settings"].get("type_weight", []))
        documents = apply_transaction_weights(
            documents, batch.get_field(TRANSACTION_TYPE_FIELD), weights
        )
        with self._counts_lock:
            self.counts.update({
                "tokens": len(documents.words),
                "more tokens outside the vocabulary": unknown_count,
                "documents with no known word": int(np.count_nonzero(documents.lengths == 0)),
            })  # fmt: skip
        return words, documents

    def encode_batch(self, batch: Batch) -> Documents:
        return self._encode(batch)[1]

    def encode_with_coverage(self, batch: Batch) -> tuple[Documents, float, float]:
        """Also return the total weight of the text's known tokens, and that of all its tokens."""
        words, documents = self._encode(batch)
        if (text := words.get(TEXT)) is None:
            return documents, 0, 0
        if not self.is_packed:
            text = self.model.tokenizer.apply_phrases(text)[TEXT]
        known = self.model.encoders[TEXT].encode_tokens(text)
        weights = (part.token_weights.sum(dtype=float) for part in (known, text.documents))
        return documents, next(weights), next(weights)

    def tokenize_and_encode(self, batch: Batch) -> tuple[Tokens, Documents]:
        """Return the running text's tokens, including unknown ones, and the encoded documents."""
        words, documents = self._encode(batch)
        if self.text_modality not in words:  # it is searched even if inference ignores it
            words = self.model.tokenize_modalities({TEXT: batch.texts}, self.is_packed)
        return words[self.text_modality], documents

    def iterate_encoded_batches(self, cells: int = 0) -> Iterator[tuple[Batch, Documents]]:
        """Like `iterate_batches`, with the encoded documents of each batch."""
        for batch, documents in self.map_batches(lambda batch: (batch, self.encode_batch(batch))):
            for span in _split_range(documents.size, cells):
                yield batch.take_range(span), documents.take_range(span)
