"""Runs in the peers' environment, without topicmill: peer_job.py FUNCTION ARGUMENTS_AS_JSON.

It prints "Began" and "Ended" around the part that is timed.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import fasttext
import numpy as np


def _read_lines(path):
    return Path(path).read_text(encoding="utf-8").split("\n")[:-1]


def _call_timed(function, **settings):
    print("Began", flush=True)
    model = function(**settings)
    print("Ended", flush=True)
    return model


def train_unsupervised(output, seed=0, **settings):
    fasttext.FastText.unsupervised_default["seed"] = seed  # the function has no seed parameter
    _call_timed(fasttext.train_unsupervised, verbose=0, **settings).save_model(output)


def train_supervised(output, quantize=None, **settings):
    model = _call_timed(fasttext.train_supervised, verbose=0, **settings)
    if quantize is not None:
        model.quantize(**quantize)
    model.save_model(output)


def train_gensim(output, input, model, epoch, thread, seed):
    """Train with fastText's default hyperparameters."""
    from gensim.models.fasttext import FastText, save_facebook_model

    trained = _call_timed(
        FastText, corpus_file=input, sg=model == "skipgram", epochs=epoch, workers=thread,
        seed=seed, alpha=0.05, sample=1e-4, ns_exponent=0.5,
    )  # fmt: skip
    save_facebook_model(trained, output)


def time_prediction(model, texts):
    """Print the minimum seconds of three batch predictions."""
    loaded, lines, times = fasttext.load_model(model), _read_lines(texts), []
    for _ in range(3):
        start_time = time.perf_counter()
        loaded.predict(lines)
        times.append(time.perf_counter() - start_time)
    print(min(times))


def save_outputs(model, texts, words, top, output):
    """Save the vectors and predictions that fastText computes from a model file."""
    loaded, lines = fasttext.load_model(model), _read_lines(texts)
    results = {
        "words": [loaded.get_word_vector(word) for word in words],
        "texts": [loaded.get_sentence_vector(line) for line in lines],
    }
    if top:
        # The batch call repeats the first probability, so lines are predicted one at a time.
        ranked = [loaded.f.predict(line + "\n", top, 0.0, "strict") for line in lines]
        results["probabilities"] = [[p for p, _ in r] + [0] * (top - len(r)) for r in ranked]
        results["labels"] = [r[0][1] for r in ranked]
    np.savez(output, **results)


def save_gensim_outputs(model, words, output):
    from gensim.models import KeyedVectors
    from gensim.models.fasttext import load_facebook_vectors

    load = KeyedVectors.load_word2vec_format if model.endswith(".vec") else load_facebook_vectors
    vectors = load(model)
    np.savez(output, words=[vectors[word] for word in words])


def _read_texts(path):
    with Path(path).open(encoding="utf-8") as lines:
        yield from (json.loads(line)["text"] for line in lines)


def count_vectorizer(input):
    from sklearn.feature_extraction.text import CountVectorizer

    counter = CountVectorizer(stop_words="english", min_df=5, max_df=0.7)
    _call_timed(counter.fit_transform, raw_documents=_read_texts(input))


def gensim_dictionary(input):
    from gensim.corpora import Dictionary
    from gensim.utils import simple_preprocess

    _call_timed(Dictionary, documents=map(simple_preprocess, _read_texts(input)))


def bigartm_batches(input):
    from artm import BatchVectorizer

    with tempfile.TemporaryDirectory(dir=Path(input).parent) as directory:
        _call_timed(
            BatchVectorizer, data_path=input, data_format="vowpal_wabbit", target_folder=directory
        )


def run_text_tiling(source, output, **settings):
    """Write the start offsets of each text's segments to `output`."""
    from nltk.tokenize import TextTilingTokenizer

    tiler, starts = TextTilingTokenizer(**settings), []
    for line in _read_lines(source):
        tiles = tiler.tokenize(json.loads(line)["text"])
        starts.append(np.cumsum([0, *map(len, tiles[:-1])]).tolist())
    Path(output).write_text(json.dumps(starts))


globals()[sys.argv[1]](**json.loads(sys.argv[2]))
