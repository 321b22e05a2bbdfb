"""Runs in the peers' environment, in a corpus directory: typical peer code for each task.

Each function is named after its task, and imports only what it needs, since the process is timed.
"""

import csv
import json
import pickle
import re
import sys
import tempfile
from pathlib import Path

CORES, TOPICS = 2, 100


def _read_records():
    with Path("corpus.jsonl").open(encoding="utf-8") as lines:
        yield from map(json.loads, lines)


def _read_tokens():
    stop_words, word = set(Path("stop.txt").read_text().split()), re.compile(r"[^\W\d_][^\W_]+")
    return (
        [w for w in word.findall(r["text"].lower()) if w not in stop_words] for r in _read_records()
    )


def _write_csv(rows):
    with Path("peer.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def _load_lda():
    import tomotopy

    return tomotopy.LDAModel.load("peer.lda")


def pack():
    from scipy import sparse
    from sklearn.feature_extraction.text import CountVectorizer

    counts = CountVectorizer(stop_words="english", min_df=5).fit_transform(
        r["text"] for r in _read_records()
    )
    sparse.save_npz("peer.npz", counts, compressed=False)


def lda():
    import tomotopy

    model = tomotopy.LDAModel(k=TOPICS, min_df=5)
    for words in _read_tokens():
        model.add_doc(words)
    model.train(200, workers=CORES)
    model.save("peer.lda")
    model.save("peer.small.lda", full=False)


def plsa():
    from collections import Counter

    import artm

    with tempfile.TemporaryDirectory(dir=".") as directory:
        bags = (Counter(words).items() for words in _read_tokens() if words)
        Path(directory, "a.vw").write_text(
            "".join(f"d {' '.join(f'{w}:{n}' for w, n in bag)}\n" for bag in bags)
        )
        batches = artm.BatchVectorizer(
            data_path=f"{directory}/a.vw",
            data_format="vowpal_wabbit",
            target_folder=f"{directory}/b",
        )
        model = artm.ARTM(
            num_topics=TOPICS, num_processors=CORES, dictionary=batches.dictionary.filter(min_df=5)
        )
        model.fit_offline(batches, 10)
        model.save(f"{directory}/model")


def skipgram():
    from gensim.models.fasttext import FastText, save_facebook_model

    options = {
        "sg": 1,
        "epochs": 1,
        "workers": CORES,
        "alpha": 0.05,
        "sample": 1e-4,
        "ns_exponent": 0.5,
    }
    save_facebook_model(FastText(corpus_file="words.txt", **options), "peer.vectors.bin")


def classifier():
    import fasttext

    fasttext.train_supervised("labelled.txt", thread=CORES, verbose=0).save_model("peer.bin")


def predict():
    import fasttext

    labels, probabilities = fasttext.load_model("peer.bin").predict(
        Path("words.txt").read_text().split("\n")[:-1]
    )
    _write_csv(
        (label[0], probability[0]) for label, probability in zip(labels, probabilities, strict=True)
    )


def similar():
    import fasttext

    print(fasttext.load_model("peer.vectors.bin").get_nearest_neighbors("oil"))


def topics():
    import tomotopy

    model = tomotopy.LDAModel.load("peer.small.lda")
    print([model.get_topic_words(topic) for topic in range(model.k)])


def _infer_topics(model):
    docs = [model.make_doc(words) for words in _read_tokens() if words]
    return model.infer(docs, 10, workers=CORES, together=True)


def infer():
    import tomotopy

    _write_csv(
        theta.tolist() for theta in _infer_topics(tomotopy.LDAModel.load("peer.small.lda"))[0]
    )


def evaluate():
    from tomotopy.coherence import Coherence

    model = _load_lda()
    print(_infer_topics(model)[1], Coherence(model, "u_mass").get_score())


def export():
    import numpy as np

    np.savez("peer.npz", [doc.get_topic_dist() for doc in _load_lda().docs])


def segment():
    """Compute only each token's topic, since tomotopy finds neither segments nor offsets."""
    import tomotopy

    model = tomotopy.LDAModel.load("peer.small.lda")
    docs = [model.make_doc(words) for words in _read_tokens() if words]
    model.infer(docs, 10, workers=CORES, together=True)
    Path("peer.jsonl").write_text("".join(json.dumps(doc.topics.tolist()) + "\n" for doc in docs))


def trends():
    import pandas as pd

    dates = [r["date"] for r, words in zip(_read_records(), _read_tokens(), strict=True) if words]
    proportions = pd.DataFrame([doc.get_topic_dist() for doc in _load_lda().docs])
    proportions.groupby([str(date)[:10] for date in dates]).mean().to_csv("peer.csv")


def index():
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts, vectorizer = [r["text"] for r in _read_records()], TfidfVectorizer(sublinear_tf=True)
    vectors = vectorizer.fit_transform(texts)
    Path("peer.pickle").write_bytes(pickle.dumps((vectorizer, vectors, texts)))


def search():
    vectorizer, vectors, texts = pickle.loads(Path("peer.pickle").read_bytes())
    scores = (vectors @ vectorizer.transform(["oil prices and supply"]).T).toarray()[:, 0]
    print([texts[d][:200] for d in scores.argsort()[-10:]])


def report():
    import numpy as np
    import pyLDAvis

    model = _load_lda()
    phi = np.array([model.get_topic_word_dist(t) for t in range(model.k)], float)
    theta = np.array([doc.get_topic_dist() for doc in model.docs], float)
    proportions = (matrix / matrix.sum(axis=1, keepdims=True) for matrix in (phi, theta))
    lengths = [len(doc.words) for doc in model.docs]
    statistics = lengths, list(model.used_vocabs), model.used_vocab_freq
    pyLDAvis.save_html(pyLDAvis.prepare(*proportions, *statistics, n_jobs=CORES), "peer.html")


globals()[sys.argv[1]]()
