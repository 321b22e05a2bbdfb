"""The weights from which training starts, computed for any range of rows independently."""

import numpy as np

from topicmill.models.fasttext.model import VectorModel
from topicmill.models.matrices import normalize_lengths
from topicmill.workers.fasttext.rows import ModelRows


class InitialWeights:
    """The word rows are random, or with normalized steps the label rows. All others are zero.

    Rows of the initial model and pretrained vectors then overwrite them.
    """

    def __init__(self, rows: ModelRows, seed: int) -> None:
        self._rows, self._seed = rows, seed
        if rows.initial_model:
            self._source_rows = self._map_initial_rows(rows.initial_model)
        if rows.pretrained:
            self._is_pretrained = rows.pretrained.lexicon.get_word_ids(rows.lexicon.words) >= 0

    def _map_initial_rows(self, model: VectorModel) -> np.ndarray:
        """Return each row's index in the inputs or the outputs of `model`, or -1."""
        rows, source_rows = self._rows, np.full(self._rows.size, -1, np.int32)
        indices = rows.lexicon.get_word_ids(model.lexicon.words)
        bucket_rows = rows.lexicon.hashing.bucket_rows[model.lexicon.list_used_buckets()]
        source_rows[np.append(indices, bucket_rows)] = np.arange(len(model.inputs))
        if rows.hyperparameters.is_classifier:
            label_indices = {label: index for index, label in enumerate(rows.labels)}
            initial_labels = getattr(model, "labels", [])
            indices = np.array([label_indices.get(label, -1) for label in initial_labels])
        source_rows[rows.input_count + indices[indices >= 0]] = np.flatnonzero(indices >= 0)
        return source_rows

    def fill_rows(self, span: range, values: np.ndarray) -> None:
        """Write the rows `span` to `values`, zeros of shape (len(span), dim). Thread-safe.

        The random numbers depend only on the seed and `span`.
        """
        rows, dim = self._rows, values.shape[1]
        rng = np.random.default_rng([self._seed, span.start])
        input_count = max(rows.input_count - span.start, 0)  # `values` may end before the outputs
        if rows.hyperparameters.lr:
            words = values[: max(rows.frequent_word_count - span.start, 0)]
            integers = rng.integers(-(2**15), 2**15, words.shape, np.int16)  # the fastest dtype
            np.multiply(integers, np.float32(2**-15 / dim), out=words)
        elif not rows.pretrained and len(labels := values[input_count:]):
            if len(rows.labels) <= dim:  # orthogonal rows fit
                labels[:] = np.eye(len(labels), dim, k=max(span.start - rows.input_count, 0))
            else:
                labels[:] = normalize_lengths(rng.standard_normal(labels.shape, np.float32))
        if model := rows.initial_model:
            source_rows = self._source_rows[span.start : span.stop]
            indices = np.flatnonzero(source_rows >= 0)
            inputs, outputs = np.split(indices, [indices.searchsorted(input_count)])
            values[inputs] = model.inputs[source_rows[inputs]]
            values[outputs] = model.outputs[source_rows[outputs]]
        if rows.pretrained:
            indices = np.flatnonzero(self._is_pretrained[span.start : span.stop])
            chunk_words = rows.lexicon.words.take(span.start + indices)
            # A word's vector is the mean of its rows.
            sizes = np.diff(rows.lexicon.list_word_rows(chunk_words).starts)[:, np.newaxis]
            values[indices] = rows.pretrained.compute_word_vectors(chunk_words) * sizes
