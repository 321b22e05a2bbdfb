"""Reading and writing the model.h5 of an LDA model. See docs/reference/files.md."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from topicmill.common.hdf5 import write_array
from topicmill.corpus.packed.corpus import PackedCorpus, read_vocabulary
from topicmill.corpus.settings import TEXT
from topicmill.models.gibbs.priors import Priors
from topicmill.models.model_file import WordRows, create_model_file, read_rows, write_rows

if TYPE_CHECKING:
    from topicmill.models.gibbs.model import LdaModel


def write_lda_model(
    path: Path,
    corpus: PackedCorpus,
    training: dict[str, Any],
    priors: Priors,
    last_pass_rows: WordRows,
    summed_rows: WordRows,
    summed_pass_count: int,
) -> None:
    """Stream n_wt to `path`. `summed_rows` is consumed only if `summed_pass_count` exceeds 1."""
    shape = corpus.n_words, len(priors.alpha)
    with create_model_file(path, corpus.read_word_strings(), corpus.tokenizer, training) as file:
        file.attrs["beta"] = priors.beta
        write_array(file, "alpha", priors.alpha)
        write_rows(file.create_group("last_pass"), last_pass_rows, shape, np.int64)
        if summed_pass_count > 1:
            write_rows(file.create_group("summed_passes"), summed_rows, shape, np.int64)
            file["summed_passes"].attrs["passes"] = summed_pass_count


def read_lda_model(path: Path, file: h5py.File) -> "LdaModel":
    from topicmill.models.gibbs.model import LdaModel  # training does not need its slow imports

    vocabulary, alpha = read_vocabulary(file), file["alpha"][:]
    shape = len(vocabulary.words), len(alpha)
    averaged = last_pass = read_rows(file["last_pass"], shape)
    if "summed_passes" in file:
        summed = file["summed_passes"]
        averaged = read_rows(summed, shape) / summed.attrs["passes"]
    training = json.loads(file.attrs["training"])
    beta = float(file.attrs["beta"])
    return LdaModel(
        path, training, {TEXT: vocabulary}, {}, {TEXT: averaged}, beta, alpha, last_pass
    )
