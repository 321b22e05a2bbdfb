"""Runs in the peers' environment: offline passes from a fixed initial Φ, for each test case."""

import json
import os
import sys
from pathlib import Path

import artm
import numpy as np
from scipy.special import digamma
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.feature_extraction.text import CountVectorizer

os.chdir(sys.argv[1])
task, initial_phi = json.loads(Path("task.json").read_text()), np.load("start.npy")
token_rows = {tuple(token): row for row, token in enumerate(task["tokens"])}
batches = artm.BatchVectorizer(data_path="docs.vw", data_format="vowpal_wabbit", target_folder="b")
# Smoothing over time follows the dictionary's order.
Path("vocab.txt").write_text("".join(f"{word} {modality}\n" for modality, word in token_rows))
dictionary = artm.Dictionary()
dictionary.gather("b", vocab_file_path="vocab.txt")

for number, (name, options) in enumerate(task["regularizers"]):
    model = artm.ARTM(
        num_topics=initial_phi.shape[1], class_ids=task["weights"], dictionary=dictionary
    )
    if "seeds" in options:
        data = artm.messages.DictionaryData(name="seeds")
        for word in options.pop("seeds"):
            data.token.append(word), data.class_id.append("text"), data.token_value.append(1)
        options["dictionary"] = artm.Dictionary()
        options["dictionary"].create(data)
    if name:
        model.regularizers.add(getattr(artm, f"{name}Regularizer")(name="only", **options))
    _, tokens, _ = model.get_phi_dense()
    rows = [token_rows[token] for token in tokens]
    _, attached = model.master.attach_model(model.model_pwt)  # BigARTM keeps only a pointer
    attached[:] = initial_phi[rows]
    # Topic selection would take the first pass's topic sizes from the normalised Φ.
    model.get_phi = lambda: np.array([task["sizes"]])
    model.fit_offline(batches, task["passes"])
    phi = np.zeros_like(initial_phi)
    phi[rows] = model.get_phi_dense()[0]
    np.save(f"{number}.npy", phi)

words = [word for modality, word in token_rows if modality == "text"]
matrix = (
    CountVectorizer(analyzer=str.split, vocabulary=words).transform(task["texts"]).astype(float)
)
priors = {"doc_topic_prior": task["alpha"], "topic_word_prior": task["beta"]}
model = LatentDirichletAllocation(
    initial_phi.shape[1], mean_change_tol=0, max_doc_update_iter=10, **priors
)
model._init_latent_vars(len(words))
counts = np.load("counts.npy").T.astype(float)
for _ in range(task["passes"]):  # `fit` would start Φ and each θ at random
    model.components_ = counts + task["beta"]
    logs = digamma(model.components_) - digamma(model.components_.sum(axis=1, keepdims=True))
    model.exp_dirichlet_component_ = np.exp(logs)
    counts = model._e_step(matrix, cal_sstats=True, random_init=False)[1]
np.save("variational.npy", (counts / counts.sum(axis=1, keepdims=True)).T)
