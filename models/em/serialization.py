"""Reading and writing the model.h5 of a model trained by EM."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import h5py
import numpy as np

from topicmill.common.hdf5 import write_array
from topicmill.corpus.modalities import Modality
from topicmill.corpus.packed.corpus import PackedCorpus, read_vocabulary, write_vocabulary
from topicmill.corpus.text.tokenizer import WHITESPACE_TOKENIZER
from topicmill.kernels.em.e_step import ThetaUpdate, make_theta_update
from topicmill.models.model_file import (
    MODEL_FORMAT,
    WordRows,
    create_model_file,
    read_rows,
    write_rows,
)

if TYPE_CHECKING:
    from topicmill.models.em.model import EmModel


class EmParameters(NamedTuple):
    """The result of training one level."""

    counts: Sequence[tuple[Modality, WordRows]]  # unweighted n_wt in chunks, the text first
    theta_update: ThetaUpdate
    beta: float
    background_count: int
    parent: tuple[Path, np.ndarray] | None  # the parent level's file, and the links to that level


def write_em_model(
    path: Path, corpus: PackedCorpus, training: dict[str, Any], parameters: EmParameters
) -> None:
    """Write a model with the vocabularies of `corpus`. It embeds a copy of the parent's file."""
    theta_update, topic_count = parameters.theta_update, parameters.theta_update.n_topics
    with create_model_file(path, corpus.read_word_strings(), corpus.tokenizer, training) as file:
        file.attrs.update(beta=parameters.beta, background=parameters.background_count)
        for name in "scale", "shift", "per_token":
            coefficients = getattr(theta_update, name)[:topic_count]
            write_array(file.require_group("theta"), name, coefficients)
        if parameters.parent:
            parent_path, links = parameters.parent
            write_array(file, "links", links.astype(np.float32).ravel())
            with MODEL_FORMAT.open(parent_path) as parent_file:
                parent_file.copy(parent_file, file, "parent")
        for index, (modality, chunks) in enumerate(parameters.counts):
            group = file.create_group(f"modalities/{index}")
            group.attrs.update(name=modality.name, weight=modality.weight)
            if index:  # the text's vocabulary is in the root group
                tokenizer = corpus.tokenizers.get(modality.name, WHITESPACE_TOKENIZER)
                write_vocabulary(group, corpus.read_word_strings(modality.name), tokenizer)
            write_rows(group, chunks, (modality.size, topic_count), np.float32)


def read_em_model(path: Path, file: h5py.Group) -> "EmModel":
    from topicmill.models.em.model import EmModel  # training does not need its slow imports

    training = json.loads(file.attrs["training"])
    encoders = {}
    weights = {}
    counts = {}
    terms = np.stack([file["theta"][name][:] for name in ("scale", "shift", "per_token")])
    parent = read_em_model(path, file["parent"]) if "parent" in file else None
    n_topics = terms.shape[1]
    for number in range(len(file["modalities"])):
        group = file["modalities"][str(number)]
        name = group.attrs["name"]
        encoders[name] = (
            parent.encoders[name] if parent else read_vocabulary(group if number else file)
        )
        weights[name] = float(group.attrs["weight"])
        counts[name] = read_rows(group, (len(encoders[name].words), n_topics))
    theta_update = make_theta_update(
        training["settings"]["steps"], file.attrs["model"] == "lda-vb", terms
    )
    beta, background = float(file.attrs["beta"]), int(file.attrs["background"])
    links = (file["links"][:] if parent else np.zeros(0)).reshape(-1, n_topics)
    base_fields = path, training, encoders, weights, counts, beta, terms[1].astype(float)
    return EmModel(*base_fields, theta_update, background, parent, links)
