"""Reading and writing the model.h5 of word vectors and classifiers."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import h5py
import numpy as np

from topicmill.common.hdf5 import AppendableDataset, write_array
from topicmill.corpus.packed.corpus import read_tokenizer
from topicmill.corpus.string_dataset import StringDataset, read_strings
from topicmill.kernels.fasttext.ngrams import UNUSED_BUCKET
from topicmill.kernels.text.strings import Strings
from topicmill.models.fasttext.classifier import Classifier
from topicmill.models.fasttext.hyperparameters import FastTextHyperparameters
from topicmill.models.fasttext.lexicon import Lexicon, assign_bucket_rows
from topicmill.models.fasttext.model import VectorModel
from topicmill.models.model_file import create_model_file


def write_vector_model(
    model: VectorModel, inputs: Iterable[np.ndarray], outputs: Iterable[np.ndarray]
) -> None:
    """Write `model` with the matrices `inputs` and `outputs`, given as chunks of rows.

    Only the sizes of the model's own matrices are used, so they need not be in memory.
    """
    with create_model_file(
        model.path, model.lexicon.words, model.tokenizer, model.training
    ) as file:
        file.attrs["recipe"] = json.dumps(asdict(model.recipe))
        write_array(file, "word_counts", model.word_counts)
        write_array(file, "buckets", model.lexicon.list_used_buckets().astype(np.int32))
        for name, size, chunks in (
            ("inputs", model.inputs.size, inputs),
            ("outputs", model.outputs.size, outputs),
        ):
            dataset = AppendableDataset(file, name, np.float32, size)
            for chunk in chunks:
                dataset.append(chunk.ravel())
        if isinstance(model, Classifier):
            StringDataset(file, "labels").append(Strings.from_iterable(model.labels))
            write_array(file, "label_counts", model.label_counts)


def read_vector_model(path: Path, file: h5py.File) -> VectorModel:
    params = FastTextHyperparameters(**json.loads(file.attrs["recipe"]))
    words = read_strings(file["vocabulary"])
    buckets = file["buckets"][:]
    bucket_rows = assign_bucket_rows(params.bucket, buckets, words.size, UNUSED_BUCKET)
    labels = read_strings(file["labels"]).decode_all() if params.is_classifier else []
    model = VectorModel(
        path,
        json.loads(file.attrs["training"]),
        params,
        read_tokenizer(file),
        Lexicon(words, params.make_hashing(bucket_rows)),
        file["word_counts"][:],
        file["inputs"][:].reshape(words.size + len(buckets), params.dim),
        file["outputs"][:].reshape(len(labels) or words.size, params.dim),
    )
    if not params.is_classifier:
        return model
    counts = file["label_counts"][:].reshape(len(labels))
    return Classifier(**vars(model), labels=labels, label_counts=counts)
