"""The parts that every model.h5 has. See docs/reference/files.md.

`status` imports this module, so it must not import numba at the top level.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from topicmill.common.hdf5 import AppendableDataset, FileFormat
from topicmill.kernels.ragged import compute_offsets

if TYPE_CHECKING:
    from topicmill.corpus.text.tokenizer import Tokenizer
    from topicmill.kernels.count_rows import SparseRows
    from topicmill.kernels.text.strings import Strings

MODEL_FORMAT = FileFormat("topicmill model", 2)
MODEL_NAME, SETTINGS_NAME, CORPUS_NAME = "model.h5", "settings.toml", "corpus.h5"
FINISHED_REPLACEMENT_NAME = ".replacement-finished"  # see launch/storage/replacement.py
FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")  # begins its .bin and .ftz files
WordRows = Iterable[tuple[np.ndarray, "SparseRows"]]


@contextmanager
def create_model_file(
    path: Path, words: "Strings", tokenizer: "Tokenizer", training: dict[str, Any]
) -> Iterator[h5py.File]:
    from topicmill.corpus.packed.corpus import write_vocabulary

    with MODEL_FORMAT.create(path) as file:
        file.attrs.update(model=training["settings"]["model"], training=json.dumps(training))
        write_vocabulary(file, words, tokenizer)
        yield file


def write_rows(group: h5py.Group, chunks: WordRows, shape: tuple[int, int], dtype: type) -> None:
    """Append the rows with their word ids, chunk by chunk, to bound memory."""
    n_words, n_topics = shape
    words, sizes = (
        AppendableDataset(group, name, np.uint32, n_words) for name in ("words", "sizes")
    )
    topics = AppendableDataset(
        group, "topics", np.uint16 if n_topics <= 2**16 else np.uint32, 4 * n_words
    )
    counts = AppendableDataset(group, "counts", dtype, 4 * n_words)
    for word_ids, rows in chunks:
        words.append(word_ids)
        sizes.append(np.diff(rows.starts))
        topics.append(rows.columns)
        counts.append(rows.values)


def read_rows(group: h5py.Group, shape: tuple[int, int]) -> Any:
    """Return the rows that `write_rows` stored, as a SciPy CSR array in the order of word ids."""
    from scipy import sparse  # slow to import

    starts, words = compute_offsets(group["sizes"][:]), group["words"][:]
    index_dtype = np.int32 if starts[-1] < 2**31 else np.int64
    stored = group["counts"][:], group["topics"][:].astype(index_dtype), starts.astype(index_dtype)
    rows = sparse.csr_array(stored, shape=shape)
    rows.check_format()  # kernels trust the indices
    return rows if (np.diff(words) == 1).all() else rows[np.argsort(words)]
