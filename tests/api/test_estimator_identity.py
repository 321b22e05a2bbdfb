"""An estimator's arguments, its private model copy, and inputs that a loaded model also reads."""

import inspect
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import topicmill
from tests.conftest import generate_planted_texts, write_lines
from topicmill import ARTM, LDA, FastText, FastTextClassifier, TopicmillError

TEXTS = generate_planted_texts(60, 30, seed=0)
FAST_SETTINGS = {"passes": 2, "threads": 1}
BAGS = [[(0, 1), (1, 2)], [], [(1, 1), (2, 3), (10, 1)], [(0, 2)]]


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "copy",
    [lambda estimator: estimator, clone, lambda estimator: pickle.loads(pickle.dumps(estimator))],
)
def test_a_passed_default_overrides_the_config(copy):
    write_lines(Path("c.toml"), ["topics = 7", "max_words = 5", "pretokenized = true"])
    shared_arguments = {"config": "c.toml", **FAST_SETTINGS}
    defaults = {"max_words": None, "pretokenized": False}
    for estimator, expected in [
        (LDA(**shared_arguments), [7, 5, True]),
        (LDA(**LDA(**shared_arguments).get_params()), [7, 5, True]),
        (LDA(20, **defaults, **shared_arguments), [20, None, False]),
        (LDA(**shared_arguments).set_params(n_topics=20), [20, 5, True]),
    ]:
        settings = copy(estimator).fit(TEXTS).model_.training["settings"]
        assert [settings[name] for name in ("topics", *defaults)] == expected
    assert inspect.signature(LDA).parameters["n_topics"].default == 20


def test_the_model_survives_replacement_or_deletion_of_its_run():
    first, _ = (LDA(k, run="run", overwrite=k == 9, **FAST_SETTINGS).fit(TEXTS) for k in (5, 9))
    with pytest.raises(TopicmillError, match="already holds a run"):
        first.partial_fit(["novel words"])
    shutil.rmtree("run")
    first.save("saved.h5")
    assert topicmill.load("saved.h5").n_topics == 5
    assert pickle.loads(pickle.dumps(first)).model_.n_topics == 5
    assert first.partial_fit(["novel words"]).partial_fit(["another batch"]).model_.n_topics == 5


def test_estimators_and_loaded_models_survive_a_change_of_directory(tmp_path, monkeypatch):
    write_lines(Path("c.toml"), ["topics = 3"])
    write_lines(Path("stop.txt"), ["banned"])
    estimator = LDA(run="run", config="c.toml", stop_words="stop.txt", **FAST_SETTINGS).fit(TEXTS)
    loaded, expected = topicmill.load("run"), estimator.transform(TEXTS)
    Path("other").mkdir()
    monkeypatch.chdir("other")
    assert np.array_equal(estimator.transform(TEXTS), expected)
    assert topicmill.index(loaded).search("t1w0", top=1)
    estimator.partial_fit(["banned novel"])
    assert {"banned", "novel"} & set(topicmill.load(tmp_path / "run").vocabulary) == {"novel"}
    assert not Path("run").exists()


def test_a_failed_fit_leaves_the_fitted_estimator_unchanged():
    estimator = LDA(2, **FAST_SETTINGS).fit(np.eye(3))
    with pytest.raises(TopicmillError, match="no documents"):
        estimator.fit([])
    assert estimator.n_features_in_ == 3


@pytest.mark.parametrize(
    "estimator",
    [LDA(3), ARTM(3, modality="label"), FastText(dim=4, bucket=50), FastTextClassifier(bucket=50)],
    ids=lambda estimator: type(estimator).__name__,
)
def test_a_loaded_model_accepts_the_same_inputs_as_its_estimator(estimator):
    frame = pd.DataFrame({"story": TEXTS, "text": "decoy", "label": ["p", "q"] * 30})
    estimator = clone(estimator).set_params(text_field="story", format="csv", **FAST_SETTINGS)
    frame.to_csv("frame.dat", index=False)
    estimator.fit("frame.dat").save("model.h5")
    model, records = topicmill.load("model.h5"), frame.to_dict("records")
    for documents in frame, records, "frame.dat", [Path("frame.dat")]:
        assert np.allclose(model.transform(documents), estimator.transform(frame), atol=1e-6)
    for documents in [text.split() for text in TEXTS], [None, TEXTS[0]], frame["story"]:
        assert np.allclose(model.transform(documents), estimator.transform(documents), atol=1e-6)
    with pytest.raises(TypeError, match="not one dict"):
        model.transform(frame.to_dict("list"))
    with pytest.raises(ValueError, match="fitted to text"):
        model.transform(np.eye(3))


@pytest.mark.parametrize("container", [list, iter, pd.Series])
def test_gensims_bags_of_words_are_counts(container):
    estimator = LDA(2, **FAST_SETTINGS).fit(container(BAGS))
    assert estimator.vocabulary_ == ["0", "1", "2", "10"]
    assert np.allclose(estimator.components_.sum(axis=0), [3, 3, 3, 1])
    expected = estimator.transform(np.array([[1, 2, 0]]))
    for model in estimator, estimator.model_:
        assert np.array_equal(model.transform(container(BAGS))[:1], expected)
    with pytest.raises(TypeError, match=r"document 4 as a list of \(word id, count\) pairs"):
        estimator.fit([*BAGS, ["word"]])


def test_a_model_of_word_ids_rejects_text():
    counts = np.array([[3, 1, 0], [0, 1, 4], [2, 0, 0]])
    estimator, texts = LDA(2, **FAST_SETTINGS).fit(counts), ["oil prices rise 2"]
    path = write_lines(Path("texts.txt"), texts)
    for method in estimator.transform, estimator.partial_fit, estimator.model_.transform:
        for documents in texts, [texts[0].split()], path:
            with pytest.raises((ValueError, TopicmillError), match="trained on word ids"):
                method(documents)
    assert np.array_equal(estimator.model_.transform(counts), estimator.transform(counts))
    named = LDA(2, **FAST_SETTINGS).fit(pd.DataFrame(counts, columns=["oil", "team", "wins"]))
    assert named.transform(texts).shape == (1, 2)


@pytest.mark.parametrize("estimator", [LDA, ARTM])
def test_the_score_does_not_favour_a_small_vocabulary(estimator):
    models = [estimator(4, passes=10, max_words=n).fit(TEXTS[:50]) for n in (5, 50, None)]
    for held_out in TEXTS[50:], TEXTS[50:51]:
        scores = [model.score(held_out) for model in models]
        assert scores == sorted(scores)
