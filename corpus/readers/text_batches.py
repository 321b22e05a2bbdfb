"""Batching the documents that a Python caller passes to a trained model."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any, TypeGuard, TypeVar, cast

import numpy as np
from threadpoolctl import threadpool_limits

from topicmill.common.threads import get_usable_cpus, map_in_order
from topicmill.corpus.packed.corpus import open_if_packed
from topicmill.corpus.readers.file_settings import select_file_settings
from topicmill.corpus.readers.python_inputs import convert_documents, convert_matrix, is_matrix
from topicmill.corpus.readers.reader import CorpusReader, Inputs, get_input_paths
from topicmill.corpus.settings import InferenceInputSettings
from topicmill.corpus.tokens import Texts, Tokens
from topicmill.kernels.ragged import split_by_size
from topicmill.kernels.text.strings import Strings

T = TypeVar("T")
_TASK_BYTES = 1 << 16, 1 << 21  # the minimum that justifies a thread, and the maximum


def validate_texts(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str):
        raise TypeError("expected a list of texts, not one string")
    texts = list(texts)
    for item_type in set(map(type, texts)):
        if not issubclass(item_type, str):
            raise TypeError(f"expected each document as a string, not {item_type.__name__}")
    return texts


def resolve_documents(documents: Any, accepts_word_ids: bool = False) -> list[str] | Inputs:
    """Return `documents` as a list of strings if it is one, since those need no reader.

    `accepts_word_ids` tells whether the model can read a matrix without column names.
    """
    if is_matrix(documents):
        return convert_matrix(documents, accepts_word_ids)
    is_array = isinstance(documents, np.ndarray) and documents.ndim > 1
    if not (isinstance(documents, str | PathLike | Mapping) or hasattr(documents, "columns")):
        documents = documents if is_array else list(documents)
        if all(issubclass(item_type, str) for item_type in set(map(type, documents))):
            return documents
    return convert_documents(documents)


def are_strings(documents: list[str] | Inputs) -> TypeGuard[list[str]]:
    """Return whether a result of `resolve_documents` needs no reader."""
    return isinstance(documents, list) and (not documents or isinstance(documents[0], str))


def get_input_settings(
    training: Mapping[str, Any], inputs: Inputs, overrides: Mapping[str, Any] = {}
) -> InferenceInputSettings:
    """Return the settings that read `inputs` as the model with this `training` metadata did."""
    training_values = InferenceInputSettings.extract_values(training.get("settings", {}))
    return InferenceInputSettings.from_values(
        {**training_values, **select_file_settings(training, get_input_paths(inputs)), **overrides}
    )


def map_text_batches(
    task: Callable[[Texts], T],
    documents: Any,
    overhead: int,
    threads: int | None,
    training: Mapping[str, Any] = {},
) -> list[T]:
    """Return the result of `task` for each batch of texts, in order.

    A text's cost is estimated as its size in bytes plus `overhead`.
    Files, frames and records are read with the input settings in `training`.
    """
    if isinstance(documents, Strings | Tokens):
        return _map_texts(task, documents, overhead, threads)
    if are_strings(resolved := resolve_documents(documents)):
        return _map_texts(task, resolved, overhead, threads)
    inputs = cast("Inputs", resolved)
    if packed := open_if_packed(get_input_paths(inputs)):
        batches = packed.iterate_batches()
    else:
        reader = CorpusReader(inputs, get_input_settings(training, inputs), False)
        batches = reader.map_batches(lambda batch: batch, threads)
    return [
        result for batch in batches for result in _map_texts(task, batch.texts, overhead, threads)
    ]


def _map_texts(
    task: Callable[[Texts], T], texts: list[str] | Texts, overhead: int, threads: int | None
) -> list[T]:
    sizes = np.fromiter(map(len, texts), np.int64) if isinstance(texts, list) else texts.sizes
    sizes, threads = sizes + overhead, threads or len(get_usable_cpus())

    def process_range(text_range: range) -> T:
        if isinstance(texts, list):
            return task(Strings.from_iterable(texts[text_range.start : text_range.stop]))
        return task(texts.take_range(text_range))

    ranges = split_by_size(sizes, int(np.clip(sizes.sum() // threads + 1, *_TASK_BYTES)))
    if len(ranges) == 1:
        return [process_range(ranges[0])]
    with threadpool_limits(1, "blas"):  # BLAS threads would busy-wait and compete with the pool
        return list(map_in_order(process_range, ranges, threads))
