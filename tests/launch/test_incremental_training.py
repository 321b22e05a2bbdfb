"""Incremental training with `train --from`."""

import pickle

import numpy as np
import pytest

import topicmill
from tests.conftest import (
    PLANTED_TOPICS,
    generate_planted_texts,
    get_weighted_counts,
    run_cli,
    train_model,
    write_lines,
)
from topicmill import TopicmillError
from topicmill.models.initial_model import InitialModel

MODEL_NAMES = ["lda", "plsa", "lda-vb", "artm"]


@pytest.fixture(scope="module")
def news(tmp_path_factory):
    """The planted topics, with new words in place of those of the first topic."""
    texts = [text.replace("t0w", "neww") for text in generate_planted_texts(150, 200, seed=5)]
    return write_lines(tmp_path_factory.mktemp("news") / "news.txt", texts)


def get_top_word_prefixes(model):
    return [model.vocabulary[row[0]].split("w")[0] for row in model.top_words(1)]


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_old_topics_stay_and_a_new_one_appears(planted, news, tmp_path, model_name):
    old = train_model(
        planted, tmp_path / "old", model=model_name, topics=PLANTED_TOPICS + 2, restarts=3
    )
    before = old.path.read_bytes()
    new = train_model(
        news, tmp_path / "new", origin=tmp_path / "old", topics=old.n_topics + 2, threads=2
    )
    assert new.training["settings"]["model"] == model_name
    assert set(new.vocabulary) == set(old.vocabulary) | set(news.read_text().split())
    large = np.flatnonzero(old.topic_sizes[: old.n_topics - old.n_background] > 3000)
    if model_name == "artm":  # the background topic is still the last
        assert new.word_topic_counts()[[new.vocabulary.index("t0w0")]].toarray()[0, -1] > 1
    assert [get_top_word_prefixes(new)[t] for t in large] == [
        get_top_word_prefixes(old)[t] for t in large
    ]
    assert "ne" in get_top_word_prefixes(new)
    assert new.transform(["t0w0 t0w1 t0w2"]).argmax() == old.transform(["t0w0 t0w1 t0w2"]).argmax()
    assert old.path.read_bytes() == before


@pytest.mark.parametrize("model_name", MODEL_NAMES[:3])
@pytest.mark.parametrize("remember", [None, 0, 0.5])
def test_remember_scales_the_old_counts(planted, news, tmp_path, model_name, remember):
    old = train_model(planted, tmp_path / "old", model=model_name, passes=10)
    new = train_model(news, tmp_path / "new", origin=old.path, passes=5, remember=remember)
    tokens = len(news.read_text().split()) + get_weighted_counts(old).sum() * (
        1 if remember is None else remember
    )
    assert get_weighted_counts(new).sum() == pytest.approx(
        tokens, rel=0.02 if model_name == "lda" else 1e-4
    )


@pytest.mark.parametrize(("first", "second"), [("lda", "artm"), ("plsa", "lda"), ("lda", "lda")])
def test_the_same_corpus_is_not_counted_twice(planted, tmp_path, first, second):
    old = train_model(planted, tmp_path / "old", model=first, topics=PLANTED_TOPICS)
    specs = {"regularizer": ["decorrelate 0.001"]} if second == "artm" else {}
    new = train_model(planted, tmp_path / "new", origin=old.path, model=second, passes=3, **specs)
    assert get_weighted_counts(new).sum() == pytest.approx(get_weighted_counts(old).sum(), rel=0.01)
    assert (
        sum(
            a == b
            for a, b in zip(get_top_word_prefixes(old), get_top_word_prefixes(new), strict=True)
        )
        >= 9
    )


@pytest.mark.parametrize("model_name", ["lda", "plsa"])
def test_it_resumes_on_ranks_without_the_old_run(
    planted, news, tmp_path, model_name, set_local_workers
):
    old = train_model(planted, tmp_path / "old", model=model_name, passes=10)
    set_local_workers(2)
    options = {"origin": old.path, "remember": 0.5, "threads": 1} | (
        {"average": 1} if model_name == "lda" else {}
    )
    uninterrupted = train_model(news, tmp_path / "a", passes=6, **options)
    train_model(news, tmp_path / "b", passes=3, **options)
    old.path.unlink()
    run_cli("train", news, "-o", tmp_path / "b", "--resume", "--passes", 6, "--threads", 1, ranks=3)
    resumed = topicmill.load(tmp_path / "b")
    assert np.array_equal(
        get_weighted_counts(uninterrupted).sum(axis=1), get_weighted_counts(resumed).sum(axis=1)
    )
    assert model_name == "lda" or np.array_equal(
        get_weighted_counts(uninterrupted), get_weighted_counts(resumed)
    )


def test_an_incompatible_initial_model_is_rejected(planted, planted_run, news, tmp_path):
    with pytest.raises(TopicmillError, match=r"--topics 3: .* has 10"):
        train_model(planted, tmp_path, origin=planted_run, topics=3)
    with pytest.raises(TopicmillError, match="tokenized another way"):
        train_model(news, tmp_path, origin=planted_run, pretokenized=False)
    with pytest.raises(TopicmillError, match="no such file"):
        train_model(news, tmp_path, origin=tmp_path / "nothing")


def test_new_documents_may_lack_a_modality(records, news, tmp_path):
    old = train_model(records, tmp_path / "old", model="plsa", passes=3, modality=["tags=5"])
    new = train_model(news, tmp_path / "new", origin=old.path, passes=3)
    before, after = (model.word_topic_counts(modality="tags").toarray() for model in (old, new))
    assert np.allclose(before, after)


def test_a_rank_rejects_an_initial_model_that_was_replaced(planted, tmp_path):
    origin = InitialModel.load(train_model(planted, tmp_path, passes=2).path)
    assert origin.topic_model.n_topics == pickle.loads(pickle.dumps(origin)).topic_model.n_topics
    train_model(planted, tmp_path, overwrite=True, passes=2, topics=3)
    with pytest.raises(TopicmillError, match="replaced by another"):
        pickle.loads(pickle.dumps(origin)).get_vocabularies()
