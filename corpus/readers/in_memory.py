"""In-memory documents from a Python caller: strings, token lists, records, frames or a matrix."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.corpus.formats.item_lines import MAX_WEIGHT, expand_weighted_items
from topicmill.corpus.readers import lines
from topicmill.corpus.readers.field_names import get_nested_value
from topicmill.corpus.readers.lines import InputFile, PendingBatch
from topicmill.corpus.readers.records import create_record_parser, to_text, tokens_from_lists
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.tokens import Batch, Documents, Texts, Tokens
from topicmill.kernels.ragged import split_by_size
from topicmill.kernels.text.strings import Strings

IN_MEMORY_INPUT = InputFile(Path("X"))


def to_paths(documents: Any) -> list[Path]:
    """Return `documents` as paths, or [] if it is not paths. Strings in a list are texts."""
    if isinstance(documents, str) and " " in documents and not Path(documents[:200]).exists():
        raise TypeError("one string is interpreted as a path; pass a list of texts")
    if isinstance(documents, str | PathLike):
        return [Path(documents)]
    if isinstance(documents, list | tuple) and documents and isinstance(documents[0], PathLike):
        return list(map(Path, documents))
    return []


def _iterate_frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    """Yield the rows of a pandas or polars frame, with missing values as None."""
    if hasattr(frame, "iter_rows"):
        return frame.iter_rows(named=True)
    cells = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    names = list(map(str, frame.columns))
    return (
        dict(zip(names, (c.tolist() if isinstance(c, np.ndarray) else c for c in row), strict=True))
        for row in cells
    )


def _convert_texts(items: list[Any], first_index: int, as_tokens: bool) -> Texts:
    for index, item in enumerate(items, first_index):
        is_missing = (
            item is None
            or (isinstance(item, float) and np.isnan(item))
            or type(item).__name__ == "NAType"
        )
        if is_missing:
            items[index - first_index] = () if as_tokens else ""
        elif not isinstance(item, (list, tuple, np.ndarray) if as_tokens else str):
            expected = "a list of tokens, like the first document" if as_tokens else "a string"
            raise TypeError(f"expected document {index} as {expected}, not {type(item).__name__}")
    if not as_tokens:
        return Strings.from_iterable(items)
    return tokens_from_lists([[t if isinstance(t, str) else to_text(t) for t in x] for x in items])


@dataclass
class InMemoryDocuments:
    """Documents that can be iterated only once. `labels` has one list for each document."""

    items: Any  # an iterable, or a scipy CSR array of counts
    columns: Sequence[str] | None = None  # the word of each matrix column
    labels: Iterable[list[str]] | None = None

    def __post_init__(self) -> None:
        self._first_item: Any = None
        if self.columns is None:
            is_frame = hasattr(self.items, "columns")
            items = _iterate_frame_rows(self.items) if is_frame else iter(self.items)
            head = list(islice(items, 100))
            self._first_item = next((item for item in head if isinstance(item, Iterable)), "")
            self.items = chain(head, items)

    @property
    def has_tokens(self) -> bool:
        return not isinstance(self._first_item, str | Mapping)

    def _batch_matrix(self, words: Strings) -> Iterator[Batch]:
        def create_error(row: int, cause: str) -> TopicmillError:
            return IN_MEMORY_INPUT.create_error(f"row {row_range.start + row}", cause)

        lengths = np.minimum(self.items.sum(axis=1), MAX_WEIGHT).astype(int)
        for row_range in split_by_size(lengths + 8, lines.BATCH_BYTES // 4):
            rows = self.items[row_range.start : row_range.stop]
            items = Documents(rows.indptr.astype(np.int64), np.arange(rows.nnz, dtype=np.uint32))
            weights = rows.data.astype(float)
            documents = expand_weighted_items(items, rows.indices, weights, create_error)
            yield Batch(IN_MEMORY_INPUT.make_ids(row_range), Tokens(words, documents))

    def _batch_items(self) -> Iterator[Batch]:
        start, size, items = 0, 0, list[Any]()
        for item in chain(self.items, [StopIteration]):
            if items and (item is StopIteration or size >= lines.BATCH_BYTES):
                ids = IN_MEMORY_INPUT.make_ids(range(start, start + len(items)))
                yield Batch(ids, _convert_texts(items, start, self.has_tokens))
                start, size, items = start + len(items), 0, []
            items.append(item)
            size += 64 + (len(item) * (1 + 5 * self.has_tokens) if hasattr(item, "__len__") else 0)

    def _batch_records(self, settings: InputSettings) -> Iterator[Batch]:
        parser = create_record_parser(IN_MEMORY_INPUT, settings, self._first_item, "row")
        sized_records = (
            (row, index, sum(len(str(get_nested_value(row, name))) for name in parser.text_fields))
            for index, row in enumerate(self.items)
        )
        batches = parser.split_into_batches(sized_records, {}, first_id=0)
        return (pending.parse() for pending in batches if pending.size)

    def split_into_batches(self, settings: InputSettings) -> Iterator[PendingBatch]:
        if self.columns is not None:
            batches = self._batch_matrix(Strings.from_iterable(self.columns))
        elif isinstance(self._first_item, Mapping):
            batches = self._batch_records(settings)
        else:
            batches = self._batch_items()
        labels, count = None if self.labels is None else iter(self.labels), 0
        for batch in batches:
            count += batch.ids.size
            if labels:
                if len(batch_labels := list(islice(labels, batch.ids.size))) < batch.ids.size:
                    raise ValueError("X has more documents than y has labels")
                label_fields = {settings.label_field or "": tokens_from_lists(batch_labels)}
                batch = batch._replace(fields={**batch.fields, **label_fields})
            yield PendingBatch.from_batch(lines.BATCH_BYTES, batch)
        if labels and next(labels, None) is not None:
            raise ValueError(f"y has more labels than X has documents, {count}")
