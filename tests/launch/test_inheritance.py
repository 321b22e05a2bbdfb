"""What --from, --resume and `tune --resume` inherit, and the changed inputs that they detect."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import train_model, write_lines
from topicmill import TopicmillError
from topicmill.common.settings import build_settings
from topicmill.launch import job
from topicmill.launch.console import CONSOLE_LOGGER
from topicmill.launch.request import TrainRequest
from topicmill.launch.settings import (
    CORPUS_SETTINGS,
    JobSettings,
    TuneSettings,
    list_setting_groups,
)
from topicmill.launch.storage.run_directory import RunDirectory
from topicmill.launch.tuning.tuner import run_tuning
from topicmill.ps.transport.local import LocalTransport

QUICK = {"passes": 3, "threads": 1}
DOCUMENT_COUNT, DOCUMENT_LENGTH = 40, 10
TOKEN_COUNT = DOCUMENT_COUNT * DOCUMENT_LENGTH


def make_texts(prefix):
    word_ids = np.random.default_rng(0).integers(12, size=(DOCUMENT_COUNT, DOCUMENT_LENGTH))
    return [" ".join(f"{prefix}word{i}" for i in row) for row in word_ids]


def write_batch(prefix, name=None, field="text", **columns):
    records = ({field: text, **columns} for text in make_texts(prefix))
    return write_lines(Path(name or f"{prefix}.jsonl"), map(json.dumps, records))


def count_tokens(model, prefix):
    totals = model.word_topic_counts().sum(axis=1)
    return totals[[word.startswith(prefix) for word in model.vocabulary]].sum()


def train_batches(prefixes, **settings):
    model = None
    for number, prefix in enumerate(prefixes):
        origin = model and model.path
        model = train_model(
            write_batch(prefix), Path(f"run{number}"), origin=origin, **settings, **QUICK
        )
    return model


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", ["lda", "plsa", "lda-vb"])
@pytest.mark.parametrize("prefixes", ["aaa", "abb", "aba"])
def test_a_repeated_batch_keeps_the_other_batches(kind, prefixes):
    model = train_batches(prefixes, model=kind, topics=2)
    expected = [1, 0] if prefixes == "aaa" else [prefixes.count(prefix) for prefix in "ab"]
    actual = [count_tokens(model, prefix) / TOKEN_COUNT for prefix in "ab"]
    assert actual == pytest.approx(expected, abs=0.01)


def test_a_repeated_batch_keeps_earlier_word_vectors():
    settings = {"model": "skipgram", "dim": 4, "maxn": 0, "t": 0.0}
    first = train_batches("a", **settings).word_vectors(["aword1"])
    shutil.rmtree("run0")
    assert np.array_equal(train_batches("abb", **settings).word_vectors(["aword1"]), first)


def test_pretrained_vectors_are_not_applied_over_a_trained_model():
    write_lines(Path("words.vec"), ["2 2", "aword1 1 0", "aword2 0 1"])
    settings = {"model": "skipgram", "maxn": 0, "t": 0.0, "pretrained_vectors": "words.vec"}
    first = train_model(write_batch("a"), Path("first"), **settings, **QUICK)
    second = train_model(write_batch("b"), Path("second"), origin=first.path, **settings, **QUICK)
    assert np.array_equal(second.word_vectors(["aword1"]), first.word_vectors(["aword1"]))
    train_model("b.jsonl", Path("second"), resume=True, origin=first.path, **settings, **QUICK)


def test_a_classifier_keeps_old_labels_and_its_label_prefix():
    def write_labelled(name, labels):
        lines = [f"#{labels[i % 2]} {text}" for i, text in enumerate(make_texts(name))]
        return write_lines(Path(f"{name}.txt"), lines)

    settings = {"model": "classifier", "label": "#", "min_count_label": 2}
    first = train_model(write_labelled("a", "pq"), Path("first"), **settings, **QUICK)
    second = train_model(write_labelled("b", "rs"), Path("second"), origin=first.path, **QUICK)
    assert sorted(second.labels) == list("pqrs")


def test_every_input_and_text_setting_is_inherited(monkeypatch):
    write_lines(Path("stop.txt"), ["aword1", "bword1"])
    settings = {"text_field": "story", "id_field": "key", "title_field": "head", "min_df": 3}
    settings |= {"max_df": 0.95, "max_words": 9, "stop_words": "stop.txt", "format": "jsonl"}
    columns = {"field": "story", "key": "k", "text": "decoy"}
    first = train_model(write_batch("a", "a.txt", **columns), Path("first"), **settings, **QUICK)
    monkeypatch.chdir("first")
    second = train_model(
        write_batch("b", "b.txt", **columns), Path("next"), origin=first.path, **QUICK
    )
    for name in CORPUS_SETTINGS:
        assert second.training["settings"][name] == first.training["settings"][name]
    assert len(second.vocabulary) == 18
    assert not {"decoy", "bword1"} & set(second.vocabulary)


def test_a_new_batch_may_have_another_format_and_other_columns():
    rows = ["key,story", *(f"{i},{text} café" for i, text in enumerate(make_texts("a")))]
    Path("a.dat").write_text("\n".join(rows), encoding="latin-1")
    settings = {"format": "csv", "encoding": "latin-1", "text_field": "story", "id_field": "key"}
    first = train_model("a.dat", Path("first"), **settings, **QUICK)
    Path("b.jsonl").write_text('{"text": "naïve café"}\n', encoding="utf-8")
    second = train_model("b.jsonl", Path("second"), origin=first.path, **QUICK)
    assert set(second.vocabulary) - set(first.vocabulary) == {"naïve"}
    lines = write_lines(Path("c.txt"), make_texts("c"))
    third = train_model(lines, Path("third"), origin=second.path, **QUICK)
    assert count_tokens(third, "cword") == pytest.approx(TOKEN_COUNT)
    assert third.training["settings"]["text_field"] == "story"


def test_resume_packs_only_if_the_input_may_have_changed(monkeypatch):
    calls, pack = [], job.pack_corpus
    monkeypatch.setattr(job, "pack_corpus", lambda *given: calls.append(1) or pack(*given))
    stop_words = write_lines(Path("stop.txt"), ["aword1"])
    train_model(source := write_batch("a"), run := Path("run"), stop_words="stop.txt", **QUICK)
    resumed = train_model(source, run, resume=True, passes=4, stop_words="stop.txt")
    assert (resumed.training["passes"], len(calls)) == (4, 1)
    train_model(source := source.rename("moved.jsonl"), run, resume=True, passes=5)
    assert len(calls) == 2
    with pytest.raises(TopicmillError, match="different corpus"):
        train_model(source, run, resume=True, max_words=3)
    os.utime(write_lines(stop_words, ["aword2"]), (2**32, 2**32))
    with pytest.raises(TopicmillError, match="different corpus"):
        train_model(source, run, resume=True)
    with pytest.raises(TopicmillError, match="different corpus"):
        train_model(write_batch("other", source), run, resume=True)


def test_resume_rejects_another_initial_model():
    first, second = (
        train_model(write_batch("a"), Path(f"m{i}"), seed=i, **QUICK) for i in range(2)
    )
    train_model(source := write_batch("b"), run := Path("run"), origin=Path("m0"), **QUICK)
    with pytest.raises(TopicmillError, match="began from another model"):
        train_model(source, run, resume=True, origin=second.path)
    train_model(source, run, resume=True, origin=Path(shutil.copy(first.path, "copy.h5")), passes=4)
    shutil.rmtree("m0")
    assert (
        train_model(source, run, resume=True, origin=Path("m0"), passes=5).training["passes"] == 5
    )


def test_resume_before_the_first_snapshot_keeps_the_settings_and_the_initial_model():
    first = train_model(write_batch("a"), Path("first"), topics=3, **QUICK)
    train_model(
        source := write_batch("b"), run := Path("run"), origin=first.path, topics=4, **QUICK
    )
    shutil.rmtree(run / "snapshots")
    (run / "model.h5").unlink()
    model = train_model(source, run, resume=True)
    assert (model.n_topics, count_tokens(model, "a")) == (4, pytest.approx(TOKEN_COUNT))


def run_tune(source, resume=False, values=None, **settings):
    request = TrainRequest([source], RunDirectory(Path("tuning")), values or {}, resume)
    return run_tuning(
        LocalTransport(), request, build_settings(TuneSettings, settings), CONSOLE_LOGGER
    )


def test_tune_resume_inherits_settings_and_detects_changed_files():
    source, held_out = write_batch("a", "a.txt"), write_batch("a", "held.txt")
    values = {"format": "jsonl", "model": "plsa", **QUICK}
    _, table = run_tune(source, values=values, budget="0s", held_out=str(held_out))
    assert float(table.splitlines()[1].split()[1]) < 20  # the perplexity of 12 words
    assert run_tune(source, True) == (0, table)
    source, held_out = source.rename("moved.txt"), held_out.rename("moved-held.txt")
    assert run_tune(source, True, held_out=str(held_out)) == (0, table)
    with pytest.raises(TopicmillError, match="--passes 4 was 3"):
        run_tune(source, True, {"passes": 4})
    with pytest.raises(TopicmillError, match="different corpus"):
        run_tune(write_batch("b", source), True)
    write_batch("b", held_out)
    with pytest.raises(TopicmillError, match="scored on other data"):
        run_tune(write_batch("a", source), True)


def test_tune_compares_trials_on_one_vocabulary():
    run_tune(write_batch("a"), values={"model": "artm", **QUICK}, budget="0s")
    columns = Path("tuning/trials.csv").read_text().splitlines()[0].split(",")
    assert "topics" in columns
    assert not CORPUS_SETTINGS & set(columns)


@pytest.mark.parametrize(
    ("group", "name", "value"),
    [
        (list_setting_groups()[0], "seed", 10**40),
        (list_setting_groups()[0], "restarts", 10**9),
        (JobSettings, "snapshot_every", 1e300),
        (JobSettings, "timeout", 1e300),
        (JobSettings, "memory", "9" * 400 + "G"),
        (TuneSettings, "budget", "9" * 400 + "h"),
    ],
    ids=lambda each: str(each)[:14],
)
def test_numeric_settings_have_upper_bounds(group, name, value):
    with pytest.raises(TopicmillError, match=r"at most|less than"):
        build_settings(group, {name: value})


def test_a_model_records_its_batches_and_the_formats_of_its_files():
    settings = {"model": "artm", "regularizer": ["smooth-phi 0.2"], "format": "jsonl", **QUICK}
    model = train_model(write_batch("a", "a.csv"), Path("run"), **settings)
    for number, (prefix, batch_count) in enumerate([("a", 1), ("b", 2), ("b", 3)]):
        source = write_batch(prefix, f"{prefix}.csv")
        model = train_model(source, Path(f"run{number}"), origin=model.path, **QUICK)
        assert len(model.training["batches"]) == batch_count
