"""End-to-end tests of EM: defaults, custom regularizers, errors, recovery and scores."""

import json
import re

import numpy as np
import pytest

import topicmill
from tests.conftest import (
    PLANTED_TOPICS,
    generate_planted_texts,
    get_error_line,
    get_weighted_counts,
    pack_texts,
    read_metrics,
    run_cli,
    train_model,
    write_lines,
)
from topicmill import TopicmillError
from topicmill.launch.cluster import layout
from topicmill.launch.storage import snapshots
from topicmill.models.em.regularizer_specs import RegularizerSpec
from topicmill.models.em.settings import EmSettings
from topicmill.models.em.variants import count_background_topics, select_regularizers
from topicmill.workers.em import batches as em_batches
from topicmill.workers.em import plan as em_plan

CUSTOM_REGULARIZER_SOURCE = """
import topicmill

class Ban(topicmill.Regularizer):
    word: str

    def phi(self, rows):
        return -rows.counts * [[word == self.word] for word in rows.words]

    def theta(self, topic_sizes):
        return topicmill.ThetaTerm(constant=0.5)
"""


def invalidate_last_snapshot(run):
    (snapshots.list_snapshots(run / "snapshots")[0] / snapshots.MANIFEST_NAME).unlink()


@pytest.mark.parametrize("update", ["offline", "online", "delayed"])
def test_runs_are_bitwise_reproducible_and_resumable(planted, tmp_path, update):
    settings = {"model": "artm", "topics": 60, "passes": 6, "update": update, "init_zeros": 0.5}
    expected = train_model(planted, tmp_path / "a", threads=2, snapshot_every=0, **settings)
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in settings.items())
    run_cli("train", planted, "-o", tmp_path / "b", "--threads", 2, *flags, ranks=2)
    assert np.array_equal(
        get_weighted_counts(expected), get_weighted_counts(topicmill.load(tmp_path / "b"))
    )
    invalidate_last_snapshot(tmp_path / "a")
    resumed = train_model(planted, tmp_path / "a", resume=True, threads=2)
    assert np.array_equal(get_weighted_counts(expected), get_weighted_counts(resumed))
    reseeded = train_model(planted, tmp_path / "c", threads=2, seed=1, **settings)
    assert not np.array_equal(get_weighted_counts(expected), get_weighted_counts(reseeded))


@pytest.mark.parametrize("update", ["online", "delayed"])
def test_a_long_pass_has_a_snapshot_after_each_step(planted, tmp_path, monkeypatch, update):
    monkeypatch.setattr(em_batches, "MAX_TOKENS_PER_STEP", 9000)
    settings = {
        "model": "lda-vb",
        "update": update,
        "passes": 2,
        "round_size": 40,
        "snapshot_every": 0,
    }
    expected = get_weighted_counts(train_model(planted, tmp_path, threads=2, **settings))
    metrics = read_metrics(tmp_path)
    assert [line["pass"] for line in metrics] == [0.375, 0.75, 1, 1.375, 1.75, 2]
    assert sum(line["tokens"] for line in metrics) == pytest.approx(2 * expected.sum(), rel=0.01)
    names = [directory.name for directory in snapshots.list_snapshots(tmp_path / "snapshots")]
    assert names == ["pass-000002", "pass-000001.75"]
    for threads, block_tokens in (2, em_plan.BLOCK_TOKENS), (3, 10_000):
        monkeypatch.setattr(em_plan, "BLOCK_TOKENS", block_tokens)
        invalidate_last_snapshot(tmp_path)
        resumed = get_weighted_counts(train_model(planted, tmp_path, resume=True, threads=threads))
        assert np.array_equal(expected, resumed) == (threads == 2)
        assert [line["pass"] for line in read_metrics(tmp_path)][-2:] == [1.75, 2]


def test_resuming_with_another_thread_count_keeps_the_learned_priors(planted, tmp_path):
    expected = train_model(planted, tmp_path / "a", model="lda-vb", passes=6, threads=1)
    train_model(planted, tmp_path / "b", model="lda-vb", passes=6, threads=3, snapshot_every=0)
    invalidate_last_snapshot(tmp_path / "b")
    resumed = train_model(planted, tmp_path / "b", resume=True, threads=2)
    assert np.allclose(
        get_weighted_counts(expected), get_weighted_counts(resumed), rtol=0.02, atol=0.05
    )
    assert np.allclose(expected.alpha, resumed.alpha, rtol=0.01)


def test_spilling_rows_does_not_change_the_model(planted, tmp_path, monkeypatch):
    settings = {"model": "artm", "topics": 60, "passes": 6, "threads": 2}
    in_memory = train_model(planted, tmp_path / "a", **settings)
    monkeypatch.setattr(layout, "RESIDENT_FRACTIONS", [0.2])
    assert np.array_equal(
        get_weighted_counts(in_memory),
        get_weighted_counts(train_model(planted, tmp_path / "b", **settings)),
    )


@pytest.mark.parametrize("model_name", ["plsa", "lda-map", "lda-vb", "artm"])
@pytest.mark.parametrize("update", ["offline", "online"])
def test_defaults_recover_the_planted_topics(planted, tmp_path, model_name, update):
    model = train_model(
        planted, tmp_path, model=model_name, update=update, topics=PLANTED_TOPICS + 5
    )
    prefixes = [{model.vocabulary[w].split("w")[0] for w in row} for row in model.top_words(10)]
    assert len({names.pop() for names in prefixes if len(names) == 1}) >= PLANTED_TOPICS - 1
    assert read_metrics(tmp_path)[-1]["unexplained_tokens"] < 100


def test_variational_lda_learns_alpha(tmp_path):
    learned = []
    for alpha in 0.05, 0.5:
        corpus = pack_texts(tmp_path, generate_planted_texts(400, 100, 0, alpha))
        model = train_model(
            corpus, tmp_path / str(alpha), model="lda-vb", topics=10, passes=80, restarts=2
        )
        learned.append(model.alpha.mean())
    assert np.allclose(learned, [0.05, 0.5], rtol=0.5)


@pytest.mark.parametrize("model_name", ["plsa", "lda-map", "lda-vb", "artm"])
@pytest.mark.parametrize("topics", [1, 2, 50])
def test_training_on_a_tiny_corpus(tmp_path, model_name, topics):
    corpus = pack_texts(tmp_path, ["a b a", "", "c"])
    settings = {"topics": topics, "threads": 4, "update": "delayed" if topics == 2 else "offline"}
    model = train_model(corpus, tmp_path / "run", model=model_name, passes=9, **settings)
    assert np.allclose(model.transform(["a", "c b", ""]).sum(axis=1), 1)
    assert np.isfinite(read_metrics(tmp_path / "run")[-1]["perplexity"])


def test_emptied_topics_and_documents_are_reported(planted, tmp_path, capsys):
    specs = ["sparse-phi 1e4 absolute topics=0-2", "sparse-theta 100 absolute"]
    model = train_model(planted, tmp_path, model="artm", topics=8, passes=4, regularizer=specs)
    assert re.search(r"had 3 empty topics, \d+ emptied documents", capsys.readouterr().err)
    assert np.allclose(model.transform(["t0w0", "t1w1 t2w2", ""]).sum(axis=1), 1)
    scores = json.loads(run_cli("evaluate", tmp_path, planted, "--json").stdout)
    assert scores["empty_topics"] == 3
    assert np.isfinite(list(scores.values())).all()
    assert len(run_cli("topics", tmp_path).stdout.splitlines()) == 9


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("sparse 1", "unknown regularizer; the choices are smooth-phi"),
        ("sparse-phi", "strength: Field required"),
        ("sparse-phi -1", "strength: Input should be greater"),
        ("sparse-phi 1 topic=3", "the options are strength"),
        ("sparse-phi 1 topics=18-20", "no such topics: '18-20'"),
        ("sparse-phi 1 modalities=tags", "no modality 'tags'"),
        ("sparse-theta 1 modalities=text", "all modalities share"),
        ("sparse-phi 1 start=99", "start=99 is after the last pass, 30"),
        ("seed-words 1 words=t0w0,nope", "not in the vocabulary, as tokenized: 'nope'"),
        ("decorrelate 1 topics=3", "at least 2 topics"),
        ("smooth-time 1", "not a number, or a date"),
        ("missing.py:Custom 1", "cannot load the class"),
        ("json:dumps 1", "not a subclass"),
        ("sparse-phi 1e9 absolute", "emptied every topic"),
    ],
)
def test_an_invalid_regularizer_is_rejected(planted, tmp_path, spec, message):
    with pytest.raises(TopicmillError, match=re.escape(message)):
        train_model(planted, tmp_path, model="artm", regularizer=[spec])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "plsa", "alpha": 1}, "--alpha does not apply to --model plsa"),
        (
            {"model": "lda", "regularizer": ["sparse-phi 1"]},
            "--regularizer does not apply to --model lda",
        ),
        ({"model": "artm", "schedule": "async"}, "--schedule does not apply"),
        ({"model": "artm", "kappa": 0.7}, "need --update online"),
        ({"model": "artm", "background": 20}, "leaves no subject topic"),
        ({"model": "artm", "modality": ["tags"]}, "has no modality 'tags'"),
        ({"remember": 0.5}, "needs --from"),
    ],
)
def test_an_inapplicable_setting_is_rejected(planted, tmp_path, settings, message):
    with pytest.raises(TopicmillError, match=re.escape(message)):
        train_model(planted, tmp_path, **settings)


def test_a_custom_regularizer(planted, tmp_path):
    source, run = write_lines(tmp_path / "custom.py", [CUSTOM_REGULARIZER_SOURCE]), tmp_path / "run"
    flags = "--regularizer", f"{source}:Ban 1 absolute word=t0w0"
    run_cli("train", planted, "-o", run, "--model", "artm", "--passes", 2, *flags, ranks=3)
    result = run_cli("train", planted, "-o", run, "--resume", "--passes", 3, ok=False)
    assert "uses a custom regularizer" in get_error_line(result)
    run_cli("train", planted, "-o", run, "--resume", "--passes", 3, *flags)
    source.unlink()
    model = topicmill.load(run)
    banned = np.flatnonzero(get_weighted_counts(model).sum(axis=1) == 0)
    assert [model.vocabulary[word] for word in banned] == ["t0w0"]
    assert model.transform(["t1w1"]).min() == pytest.approx(0.5 / 11, rel=0.01)
    assert read_metrics(run)[-1]["effect ban"] > 0


def test_training_metrics_match_evaluate(planted, tmp_path):
    model = train_model(planted, tmp_path, model="artm", topics=12, passes=12, threads=3)
    scores = json.loads(run_cli("evaluate", tmp_path, planted, "--json").stdout)
    line = read_metrics(tmp_path)[-1]
    common_names = scores.keys() & line.keys() - {"perplexity", "sparsity_theta", "tokens"}
    assert len(common_names) == 11
    assert {name: line[name] for name in common_names} == pytest.approx(
        {n: scores[n] for n in common_names}
    )

    counts = get_weighted_counts(model)
    subject, posteriors = counts[:, :11], (counts / counts.sum(axis=1, keepdims=True))[:, :11]
    kernel = posteriors >= 0.1
    expected = {
        "sparsity_phi": np.mean(subject == 0),
        "background_mass": counts[:, 11].sum() / counts.sum(),
        "diversity": len(np.unique(np.argsort(-subject, axis=0)[:10])) / 110,
        "kernel_size": kernel.sum(axis=0).mean(),
        "kernel_purity": ((subject * kernel).sum(axis=0) / subject.sum(axis=0)).mean(),
        "kernel_contrast": ((posteriors * kernel).sum(axis=0) / kernel.sum(axis=0)).mean(),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_inference_uses_all_modalities(records, tmp_path):
    train_model(records, tmp_path, model="plsa", topics=12, modality=["Tags=20"], restarts=2)
    topics = json.loads(run_cli("topics", tmp_path, "--json").stdout)
    tagged = write_lines(tmp_path / "new.jsonl", ['{"text": "", "tags": "t3"}', '{"text": ""}'])
    _, first, second = run_cli("infer", tmp_path, tagged, "--top", 1).stdout.splitlines()
    assert topics[int(first.split(",")[1])]["modalities"]["Tags"][0] == "t3"
    assert float(second.split(",")[2]) == pytest.approx(1 / 12)


@pytest.mark.parametrize(
    ("spec", "expected_count"),
    [
        ("seed-words 0.1 topics=0 words=subject,background", 0),
        ("seed-words 0.1 'words=a topics=subject'", 0),
        ("smooth-phi 0.1 modalities=subject", 0),
        ("graph 0.1 file=background.txt", 0),
        ("subjects.py:Background 0.1", 0),
        ("smooth-phi 0.1 topics=0,Background", 2),
        ("sparse-phi 0.1 'topics=subject'", 2),
    ],
)
def test_only_the_topics_option_creates_background_topics(spec, expected_count):
    specs = [RegularizerSpec.parse(spec)]
    assert count_background_topics("artm", EmSettings(topics=40), specs) == expected_count


def test_a_seed_word_named_subject_creates_no_background_topics(tmp_path):
    corpus = pack_texts(tmp_path, ["oil subject price", "oil price", "subject matter"])
    specs = ["seed-words 0.1 topics=0 words=oil,subject"]
    model = train_model(corpus, tmp_path / "run", topics=40, passes=1, regularizer=specs)
    assert model.n_background == 0
    assert model.training["regularizers"] == specs


def test_a_quoted_path_is_recognized_as_custom_code():
    assert RegularizerSpec.parse("'my rules.py:Rule' 0.1").is_custom
    assert not RegularizerSpec.parse("seed-words 0.1 words=a:b").is_custom


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("smooth-phi", "smooth-phi 0.2"),
        ("smooth-phi absolute topics=0-2,5", "smooth-phi 0.2 absolute topics=0-2,5"),
        ("'my rules.py:Rule' 1 'words=a b'", "'my rules.py:Rule' 0.2 'words=a b'"),
    ],
)
def test_replacing_the_strength_keeps_the_other_options(text, expected):
    spec = RegularizerSpec.parse(text).replace_strength(0.2)
    assert spec.format_text() == expected
    assert RegularizerSpec.parse(expected).options == spec.options


@pytest.mark.parametrize(
    ("model_name", "expected"),
    [
        ("lda-map", ["smooth-theta 0.5 absolute", "sparse-phi 0.25 absolute modalities=all"]),
        (
            "artm",
            [
                "sparse-phi 0.03 topics=subject start=16 ramp=11",
                "sparse-theta 0.05 topics=subject start=16 ramp=11",
                "decorrelate 0.01 topics=subject",
                "smooth-phi 0.05 topics=background",
                "smooth-theta 0.07 topics=background",
            ],
        ),
    ],
)
def test_stored_text_of_the_default_regularizers(model_name, expected):
    specs = select_regularizers(model_name, EmSettings(alpha=1.5, beta=0.75), [], 30)
    assert [spec.format_text() for spec in specs] == expected


def test_a_custom_regularizer_file_is_executed_once(planted, tmp_path):
    log = tmp_path / "executions.txt"
    logging_code = f"with open({str(log)!r}, 'a') as file: file.write('x')"
    source = write_lines(tmp_path / "custom.py", [CUSTOM_REGULARIZER_SOURCE, logging_code])
    specs = [f"{source}:Ban 1 absolute word={word}" for word in ("t0w0", "t0w1")]
    train_model(planted, tmp_path / "run", topics="2,4", passes=1, restarts=2, regularizer=specs)
    assert log.read_text() == "x"
