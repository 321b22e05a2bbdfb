"""Errors name arguments in Python, where the command line names flags."""

import logging

import pytest

import topicmill
from tests.conftest import generate_planted_texts
from topicmill import LDA, TopicmillError
from topicmill._errors import translate_flags

TEXTS = generate_planted_texts(20, 20, seed=0)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("--min-df 3: too high", "min_df=3: too high"),
        ("--topics 2,5: has 10", "n_topics='2,5': has 10"),
        ("--topics [5, 2]: invalid", "n_topics=[5, 2]: invalid"),
        ("--beta -1e-05, --alpha nan.", "beta=-1e-05, alpha=nan."),
        ("--staleness needs --schedule async", "staleness needs schedule='async'"),
        ("--memory is 50M; use --memory 2G", "memory is 50M; use memory='2G'"),
        ("in under 2 documents (--min-df)", "in under 2 documents (min_df)"),
        ("pass --resume or --overwrite", "pass resume=True or overwrite=True"),
        ("conflicts with --no-builtin-stop-words", "conflicts with builtin_stop_words=False"),
        ("--trace --threads 2", "trace=True threads=2"),
        ("the text's field isn't --text-field", "the text's field isn't text_field"),
        ("--regularizer 'x --seed 1': invalid", "regularizer='x --seed 1': invalid"),
    ],
)
def test_flags_become_arguments(message, expected):
    assert translate_flags(message) == expected


@pytest.mark.parametrize(
    "message",
    [
        "Slurm's --mem or --mem-per-cpu, and srun --mpi=pmi2",
        "no field 'a --topics 3' among [\"it's --seed 1\"]",
        "data/--topics and --topics.txt and --seed/a.txt and a--seed",
        "run `topicmill train --topics 3`",
    ],
)
def test_other_text_is_unchanged(message):
    assert translate_flags(message) == message


def test_paths_are_unchanged(tmp_path):
    path = tmp_path / "a --topics 3 b.txt"
    with pytest.raises(TopicmillError, match=r"a --topics 3 b\.txt: no such file"):
        LDA().fit([path])
    path.touch()
    assert translate_flags(f"{path}, line 2: set --format") == f"{path}, line 2: set format"


def test_the_api_names_arguments(tmp_path):
    with pytest.raises(TopicmillError, match=r"^n_topics=0: should be greater"):
        LDA(0).fit(TEXTS)
    estimator = LDA(2, passes=2, threads=1).fit(TEXTS)
    index = topicmill.index(estimator, TEXTS, path=tmp_path / "index.h5")
    with pytest.raises(TopicmillError, match=r"^lexical=2: "):
        index.search("t1w0", lexical=2)
    (tmp_path / "notes.html").write_text("notes")
    for write_output in (
        lambda: estimator.save(tmp_path / "index.h5"),
        lambda: topicmill.index(estimator, TEXTS, path=tmp_path / "index.h5"),
        lambda: topicmill.report(index).save(tmp_path / "notes.html"),
    ):
        with pytest.raises(TopicmillError, match=r"already exists.* overwrite=True"):
            write_output()
    assert (
        topicmill.index(estimator, TEXTS[:3], path=index.index.path, overwrite=True).index.size == 3
    )


def test_indexing_logs_and_does_not_print(caplog, capsys):
    estimator = LDA(2, passes=2, threads=1).fit(TEXTS)
    with caplog.at_level(logging.INFO, "topicmill"):
        topicmill.index(estimator)
    assert "Indexing the training corpus." in caplog.messages
    assert capsys.readouterr().out == ""
