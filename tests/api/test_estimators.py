"""The estimators' conformance to scikit-learn's conventions."""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import topicmill
from tests.conftest import BIN_DIRECTORY, generate_planted_texts, write_lines
from topicmill import ARTM, LDA, FastText, FastTextClassifier, TopicmillError

TEXTS = generate_planted_texts(200, 40, seed=0, alpha=0.02)
LABELS = np.array([int(max(set(t := [w[1] for w in text.split()]), key=t.count)) for text in TEXTS])
FAST_SETTINGS = {"passes": 10, "threads": 1}
ESTIMATORS = [
    LDA(4, **FAST_SETTINGS),
    ARTM(4, **FAST_SETTINGS),
    FastText(dim=8, bucket=1000, **FAST_SETTINGS),
    FastTextClassifier(bucket=1000, **FAST_SETTINGS),
]
FOR_EACH_ESTIMATOR = pytest.mark.parametrize(
    "estimator", ESTIMATORS, ids=lambda estimator: type(estimator).__name__
)


@pytest.mark.parametrize("estimator", [LDA(3, passes=3), ARTM(3, passes=3)], ids=["LDA", "ARTM"])
def test_scikit_learn_checks(estimator):
    estimator_checks.check_estimator(estimator, on_skip=None)


@FOR_EACH_ESTIMATOR
@pytest.mark.parametrize(
    "check",
    [
        "parameters_default_constructible",
        "no_attributes_set_in_init",
        "get_params_invariance",
        "set_params",
        "estimator_repr",
        "valid_tag_types",
        "mixin_order",
    ],
)
def test_scikit_learn_checks_without_matrix_input(estimator, check):
    getattr(estimator_checks, f"check_{check}")(type(estimator).__name__, clone(estimator))


@FOR_EACH_ESTIMATOR
def test_all_input_types_give_the_same_output(estimator, tmp_path):
    estimator = clone(estimator).set_params(pretokenized=True)
    expected = clone(estimator).fit(TEXTS, LABELS).transform(TEXTS)
    records = [{"body": text} for text in TEXTS]
    for create_input in (
        lambda: (text for text in TEXTS),
        lambda: [text.split() for text in TEXTS],
        lambda: np.array(TEXTS),
        lambda: pd.Series(TEXTS, index=range(200, 0, -1)),
        lambda: pd.DataFrame(records),
        lambda: pl.DataFrame(records),
        lambda: iter(records),
    ):
        assert np.allclose(estimator.fit_transform(create_input(), LABELS), expected, atol=1e-6)
        assert np.allclose(estimator.transform(create_input()), expected, atol=1e-6)
    path = write_lines(
        tmp_path / "a.jsonl",
        (json.dumps({"text": t, "label": int(y)}) for t, y in zip(TEXTS, LABELS, strict=True)),
    )
    assert np.allclose(estimator.fit(str(path)).transform([path]), expected, atol=1e-6)


@FOR_EACH_ESTIMATOR
def test_pickling_saving_and_pandas_output(estimator, tmp_path):
    fitted = clone(estimator).fit(TEXTS, LABELS)
    texts = pd.Series([TEXTS[0], None, ""], index=list("abc"))
    directory, expected = fitted.model_.path.parent, fitted.transform(texts)
    fitted.save(tmp_path / "model.h5")
    fitted = pickle.loads(pickle.dumps(fitted))
    assert not directory.exists()
    frame = fitted.set_output(transform="pandas").transform(texts)
    assert (list(frame.index), list(frame.columns)) == (
        list("abc"),
        list(fitted.get_feature_names_out()),
    )
    assert np.array_equal(frame, expected)
    assert np.allclose(
        topicmill.load(tmp_path / "model.h5").transform([TEXTS[0], "", ""]), expected
    )
    assert "<table" in fitted.partial_fit(TEXTS, LABELS).model_._repr_html_()


def test_a_count_matrix_preserves_its_column_order():
    counts = CountVectorizer(
        vocabulary=["never", *sorted({w for text in TEXTS for w in text.split()})]
    ).transform(TEXTS)
    model = LDA(10).fit(counts)
    assert np.allclose(model.components_.sum(axis=0), counts.sum(axis=0))
    assert np.array_equal(model.predict(counts), model.transform(counts.toarray()).argmax(axis=1))


def test_pipelines_and_grid_search():
    pipeline = make_pipeline(ARTM(model="plsa"), LogisticRegression(C=100))
    search = GridSearchCV(pipeline, {"artm__n_topics": np.array([2, 14])}, cv=2).fit(TEXTS, LABELS)
    assert (search.best_params_, search.best_score_ > 0.75) == ({"artm__n_topics": 14}, True)
    assert GridSearchCV(LDA(passes=40), {"n_topics": [2, 10]}, cv=2).fit(TEXTS).best_params_ == {
        "n_topics": 10
    }


@pytest.mark.parametrize(
    "estimator", [LDA(12, passes=40), ARTM([3, 12], model="plsa")], ids=["LDA", "ARTM"]
)
def test_partial_fit_retains_the_earlier_counts(estimator):
    model = (
        clone(estimator)
        .set_params(pretokenized=True)
        .partial_fit(TEXTS[:100])
        .partial_fit([*TEXTS[100:], "novel"])
    )
    assert model.components_.sum() == pytest.approx(
        1 + sum(len(text.split()) for text in TEXTS), rel=1e-3
    )
    assert "novel" in model.vocabulary_


def test_a_classifier_accepts_any_label_type_and_new_labels():
    texts, is_first_batch = np.array(TEXTS), LABELS < 5
    model = FastTextClassifier(dim=16).partial_fit(texts[is_first_batch], LABELS[is_first_batch])
    assert model.score(texts[is_first_batch], LABELS[is_first_batch]) > 0.9
    assert (
        model.partial_fit(texts[is_first_batch][:8], LABELS[is_first_batch][:8]).score(
            texts[is_first_batch], LABELS[is_first_batch]
        )
        > 0.8
    )
    model.partial_fit(texts[LABELS >= 4], LABELS[LABELS >= 4])
    assert model.classes_.tolist() == list(range(10))
    assert model.score(texts[~is_first_batch], LABELS[~is_first_batch]) > 0.9
    probabilities = model.predict_proba(TEXTS)
    assert np.array_equal(probabilities.argmax(axis=1), model.predict(TEXTS))
    indicators = np.stack([LABELS < 5, LABELS % 2 == 0, LABELS % 2 == 1], axis=1).astype(int)
    assert FastTextClassifier().fit(TEXTS, indicators).score(TEXTS, indicators) > 0.9


def test_partial_fit_continues_from_the_existing_word_vectors():
    model = FastText(dim=16, maxn=0, t=0.0, passes=20, min_count=1).fit(TEXTS)
    before = model.model_.word_vectors(["t1w0"])
    model.partial_fit([text.replace("t", "s") for text in TEXTS])
    assert np.array_equal(model.model_.word_vectors(["t1w0"]), before)
    assert (
        model.score(
            [("s1w0", "s1w1"), ("s1w0", "s2w1"), ("t3w0", "t3w1"), ("t3w0", "t4w0")], [1, 0, 1, 0]
        )
        > 0.8
    )


def test_data_frame_columns_as_modalities():
    frame = pd.DataFrame(
        {"text": TEXTS, "kind": LABELS, "tags": [np.array(["a", "b"])] * 199 + [np.nan]}
    )
    model = ARTM(14, modality={"kind": 20, "tags": 1}, regularizer="smooth-phi 0.05").fit(frame)
    assert model.model_.encoders["tags"].words == ["a", "b"]
    assert np.mean(model.predict(TEXTS, modality="kind") == LABELS.astype(str)) > 0.85


@pytest.mark.parametrize(
    ("fit", "error", "cause"),
    [
        (lambda: LDA(0).fit(TEXTS), TopicmillError, "greater than 0"),
        (lambda: LDA(topics=3), TypeError, "unexpected keyword argument 'topics'"),
        (lambda: LDA().fit([]), TopicmillError, "no documents"),
        (lambda: LDA().fit("just one text"), TypeError, "a list of texts"),
        (lambda: LDA().fit(["a text", 3]), TypeError, "document 1 as a string"),
        (lambda: LDA().fit(1 / 0 for _ in TEXTS), ZeroDivisionError, "division"),
        (lambda: LDA().fit([[0.5, 1]]), TopicmillError, "integer token weights"),
        (lambda: ARTM(model="lda").fit(TEXTS), ValueError, "not lda"),
        (
            lambda: ARTM(regularizer="sparse-phi 1e9 absolute").fit(TEXTS),
            TopicmillError,
            "emptied every topic",
        ),
        (lambda: FastTextClassifier().fit(TEXTS, LABELS[1:]), ValueError, "more documents than y"),
    ],
)
def test_errors_are_exceptions(fit, error, cause):
    with pytest.raises(error, match=cause):
        fit()
    assert LDA(2, passes=2).fit(TEXTS).model_.n_topics == 2


@pytest.mark.parametrize("has_run_directory", [False, True])
def test_sigint_interrupts_a_fit(tmp_path, has_run_directory):
    LDA(passes=2).fit(TEXTS)  # compiles
    model = LDA(passes=10**6, anneal=False, run=tmp_path if has_run_directory else None)
    handler = signal.getsignal(signal.SIGINT)
    threading.Timer(3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(TEXTS)
    assert signal.getsignal(signal.SIGINT) is handler
    assert any(tmp_path.glob("snapshots/*/manifest.h5")) == has_run_directory
    assert not hasattr(model, "model_")


SCRIPT = """
import os, sys, numpy, topicmill
texts, rank = open("texts.txt").read().splitlines(), os.environ.get("PMI_RANK", "alone")
threads = 2 if rank == "alone" else 1
try:
    topicmill.LDA(min_df=9999).fit(texts)
except topicmill.TopicmillError:
    model = topicmill.ARTM("2,5", passes=5, threads=threads)
    proportions = model.fit_transform(text for text in texts)
    numpy.save(rank, numpy.hstack([proportions, model.partial_fit(texts[:50]).transform(texts)]))
assert rank != sys.argv[1]
topicmill.LDA(passes=2).fit(texts)
assert topicmill.FastText(dim=8, passes=1, bucket=99).fit_transform(texts).shape == (len(texts), 8)
labels = ["t0w" in text for text in texts]
assert topicmill.FastTextClassifier().fit(texts, labels).score(texts, labels) > 0.9
"""


def test_the_same_script_runs_under_mpiexec(tmp_path):
    write_lines(tmp_path / "texts.txt", TEXTS)
    write_lines(tmp_path / "script.py", [SCRIPT])

    def run_script(*launcher, failing_rank="none"):
        command = [*launcher, sys.executable, "script.py", failing_rank]
        return subprocess.run(
            command,
            cwd=tmp_path,
            timeout=90,
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
        )

    for result in run_script(), run_script(BIN_DIRECTORY / "mpiexec", "-n", "3"):
        assert (result.returncode, result.stderr) == (0, "")
    for rank in range(3):
        assert np.allclose(
            np.load(tmp_path / f"{rank}.npy"), np.load(tmp_path / "alone.npy"), atol=1e-6
        )
    assert not list(tmp_path.glob(".topicmill-*"))
    failed = run_script(BIN_DIRECTORY / "mpiexec", "-n", "3", failing_rank="2")
    assert (failed.returncode, failed.stderr.count("AssertionError")) == (1, 1)
