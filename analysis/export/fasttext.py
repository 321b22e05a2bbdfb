"""Writing a model as fastText's .bin, .ftz or .vec. docs/reference/files.md has the layouts."""

import struct
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.kernels.fasttext.losses import LOSSES
from topicmill.kernels.fasttext.ngrams import PRUNED_BUCKET
from topicmill.kernels.text.strings import Strings
from topicmill.models.fasttext.classifier import Classifier
from topicmill.models.fasttext.fasttext_file import (
    ARGUMENT_NAMES,
    ENTRY_LAYOUT,
    FORMAT_VERSION,
    HEADER_LAYOUT,
    MODEL_NAMES,
    SIZES_LAYOUT,
)
from topicmill.models.fasttext.lexicon import END_OF_SENTENCE, Lexicon, assign_bucket_rows
from topicmill.models.fasttext.model import VectorModel
from topicmill.models.fasttext.quantizer import QuantizedMatrix, quantize_matrix
from topicmill.models.fasttext.settings import QuantizeSettings
from topicmill.models.matrices import sum_row_lists
from topicmill.models.model_file import FASTTEXT_MAGIC

TOKENIZATION_WARNING = (
    "This model's vocabulary is lower case and has no punctuation. fastText splits only at"
    " whitespace, so normalize its input in the same way."
)
_BATCH_CELLS = 1 << 21  # written at once
_LR_UPDATE_RATE = 100  # fastText's default; only its training reads it


def write_vec(model: VectorModel, file: BinaryIO) -> None:
    import polars as pl  # slow to import

    from topicmill.analysis.export.spaced_words import ASCII_SEPARATORS, escape_separators
    from topicmill.analysis.export.tables import write_space_separated

    words, batch_size = model.lexicon.words, _BATCH_CELLS // model.dim + 1
    escaped = escape_separators(model.vocabulary, ASCII_SEPARATORS).alias("word")
    file.write(f"{words.size} {model.dim}\n".encode())
    for start in range(0, words.size, batch_size):
        batch = words.take(np.arange(start, min(start + batch_size, words.size)))
        table = pl.DataFrame(model.compute_word_vectors(batch), orient="row")
        table = table.insert_column(0, escaped.slice(start, batch_size))
        write_space_separated(table, file)


def _write_dictionary(model: VectorModel, file: BinaryIO, is_pruned: bool) -> None:
    params = model.recipe
    entries = model.lexicon.words.to_bytes_list()
    # Entries end with NUL, and may contain spaces. Renaming a word would change its n-gram hashes.
    if word := next((entry for entry in entries if b"\0" in entry), None):
        raise TopicmillError(
            f"{model.path}: the word {word.decode(errors='replace')!r} contains a NUL character,"
            " which fastText's binary formats cannot store; use --format vec"
        )
    counts = model.word_counts.tolist()
    values = vars(params) | {
        "model": MODEL_NAMES.index(params.model) + 1,
        "loss": LOSSES.index(params.loss) + 1,
    }
    arguments = (values[name] for name in ARGUMENT_NAMES)
    header = struct.pack(HEADER_LAYOUT, FORMAT_VERSION, *arguments, _LR_UPDATE_RATE, params.t)
    file.write(FASTTEXT_MAGIC + header)
    n_words, buckets = len(entries), model.lexicon.list_used_buckets()
    if isinstance(model, Classifier):
        labels = (params.label + name.replace("\0", " ") for name in model.labels)
        entries += Strings.from_iterable(labels).to_bytes_list()
        counts += model.label_counts.tolist()
    sizes = len(entries), n_words, len(entries) - n_words, sum(counts)
    file.write(struct.pack(SIZES_LAYOUT, *sizes, len(buckets) if is_pruned else -1))
    for index, (entry, count) in enumerate(zip(entries, counts, strict=True)):
        file.write(entry + b"\0" + struct.pack(ENTRY_LAYOUT, count, index >= n_words))
    if is_pruned:
        file.write(np.stack([buckets, np.arange(len(buckets))], axis=1).astype("<i4").data)


def _write_dense(file: BinaryIO, matrix: np.ndarray, rows: np.ndarray) -> None:
    """Write `matrix[rows]`, with a row of zeros for each negative index."""
    file.write(struct.pack("<?2q", False, len(rows), matrix.shape[1]))
    for start in range(0, len(rows), batch_size := _BATCH_CELLS // matrix.shape[1] + 1):
        batch = rows[start : start + batch_size].astype(np.int32)
        file.write(sum_row_lists(matrix, np.arange(len(batch) + 1), batch).data)


def _write_outputs(model: VectorModel, file: BinaryIO) -> None:
    size = len(model.labels) if isinstance(model, Classifier) else model.lexicon.words.size
    rows = np.arange(size)
    _write_dense(file, model.outputs, np.where(rows < len(model.outputs), rows, -1))


def write_bin(model: VectorModel, file: BinaryIO) -> None:
    _write_dictionary(model, file, is_pruned=False)
    rows = np.arange(model.lexicon.words.size), model.lexicon.hashing.bucket_rows
    _write_dense(file, model.inputs, np.concatenate(rows))
    _write_outputs(model, file)


def _write_codes(file: BinaryIO, quantized: QuantizedMatrix) -> None:
    widths = [subspace.shape[1] for subspace in quantized.centroids]
    file.write(quantized.codes.data)
    file.write(struct.pack("<4i", sum(widths), len(widths), widths[0], widths[-1]))
    file.writelines(subspace.data for subspace in quantized.centroids)


def _write_quantized(
    file: BinaryIO, matrix: np.ndarray, subspace_width: int, with_norms: bool
) -> None:
    norms = np.linalg.norm(matrix, axis=1, keepdims=True)
    if with_norms:
        matrix = matrix / np.where(norms > 0, norms, 1)
    quantized = quantize_matrix(matrix, subspace_width)
    file.write(struct.pack("<??2qi", True, with_norms, *matrix.shape, quantized.codes.size))
    _write_codes(file, quantized)
    if with_norms:
        _write_codes(file, quantize_matrix(norms, 1))


def _prune_model(model: VectorModel, cutoff: int) -> VectorModel:
    """Keep `cutoff` input rows: END_OF_SENTENCE and the largest norms, minus zero buckets."""
    lexicon, norms = model.lexicon, np.einsum("ij,ij->i", model.inputs, model.inputs)
    norms[max(lexicon.get_word_ids(END_OF_SENTENCE)[0], 0)] = np.inf
    rows = np.sort(np.argsort(-norms, kind="stable")[: cutoff or None])
    words, bucket_rows = rows[rows < lexicon.words.size], rows[rows >= lexicon.words.size]
    bucket_rows = bucket_rows[norms[bucket_rows] > 0]
    buckets = lexicon.list_used_buckets()[bucket_rows - lexicon.words.size]
    new_rows = assign_bucket_rows(model.recipe.bucket, buckets, len(words), PRUNED_BUCKET)
    return replace(
        model,
        lexicon=Lexicon(lexicon.words.take(words), model.recipe.make_hashing(new_rows)),
        word_counts=model.word_counts[words],
        inputs=model.inputs[np.concatenate([words, bucket_rows])],
    )


def write_ftz(model: VectorModel, file: BinaryIO, settings: QuantizeSettings) -> None:
    model = _prune_model(model, settings.cutoff)
    _write_dictionary(model, file, is_pruned=True)
    _write_quantized(file, model.inputs, settings.dsub, settings.qnorm)
    if settings.qout and len(model.outputs):
        _write_quantized(file, model.outputs, 2, settings.qnorm)
    else:
        _write_outputs(model, file)
