"""Behaviour that all models share."""

import json
import shutil
import signal

import numpy as np
import pytest

import topicmill
from tests.conftest import (
    find_rank_process,
    generate_planted_texts,
    mark_slow,
    read_metrics,
    start_training_job,
    train_model,
    write_lines,
)
from topicmill import TopicmillError
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.text.settings import TextSettings
from topicmill.launch.config import format_toml
from topicmill.launch.settings import JobSettings, get_setting_fields, list_unsupported_settings
from topicmill.launch.storage.run_directory import RunDirectory
from topicmill.workers.registry import list_model_names

TEXTS = [*generate_planted_texts(150, 40, seed=0, alpha=0.02), "", "t0w0"]
FAMILIES = {model_name: {"model": model_name} for model_name in list_model_names()}
MAIN_MODELS = "lda", "artm", "classifier"  # one of each family
FAMILIES["structured"] = {
    "model": "artm",
    "topics": "4,20",
    "pairs": 0.3,
    "smooth_order": 0.5,
    "sentences": True,
    "modality": ["label"],
}
for name in "skipgram", "cbow":
    FAMILIES[name] |= {"dim": 16, "bucket": 1000, "t": 0.0}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    labels = ["rare", *(text[:2] or "t0" for text in TEXTS[1:])]
    records = ({"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True))
    return write_lines(tmp_path_factory.mktemp("families") / "a.jsonl", map(json.dumps, records))


def assert_has_learned(run, tmp_path):
    """A copy of the model file matches texts by topic, and accepts empty and one-word texts."""
    model = topicmill.load(shutil.copy(run / "model.h5", tmp_path / "copy.h5"))
    texts = [
        " ".join(f"t{t}w{w}" for w in range(first, 16, 2)) for first in (0, 1) for t in range(10)
    ]
    rows = model.transform([*texts, "", "t0w0"])
    assert rows.shape[0] == 22
    assert np.isfinite(rows).all()
    assert np.array_equal(rows, topicmill.load(run).transform([*texts, "", "t0w0"]))
    units = rows[:20] / np.linalg.norm(rows[:20], axis=1, keepdims=True)
    assert np.mean((units[:10] @ units[10:].T).argmax(axis=1) == np.arange(10)) >= 0.7


@pytest.mark.parametrize("family", [*MAIN_MODELS, *mark_slow(sorted({*FAMILIES} - {*MAIN_MODELS}))])
def test_killed_on_ranks_and_resumed_in_one_process_within_a_budget(
    source, tmp_path, family, tiny_blocks, capsys
):
    run = tmp_path / "run"
    config = write_lines(tmp_path / "a.toml", [format_toml(FAMILIES[family] | {"passes": 40})])
    with start_training_job(source, run, "--config", config, "--snapshot-every", 0, ranks=3) as job:
        find_rank_process(job, 1).send_signal(signal.SIGKILL)
        assert job.wait(60)
    stopped = RunDirectory(run).find_latest_snapshot().passes
    assert 0 < stopped < 40
    train_model(source, run, resume=True, threads=3, memory="500M")
    assert "streams 3 blocks" in capsys.readouterr().err
    assert [line["pass"] for line in read_metrics(run)] == list(range(1, 41))
    assert_has_learned(run, tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_in_one_process(source, tmp_path, family):
    train_model(source, tmp_path / "run", passes=40, **FAMILIES[family])
    assert_has_learned(tmp_path / "run", tmp_path)


# A non-default value of each setting, and the other settings that it requires.
ONLINE, LEVELS, PAIRS = {"update": "online", "round_size": 50}, {"topics": "3,6"}, {"pairs": 0.5}
CHANGES = {
    "seed": (1, {}), "restarts": (2, {}), "passes": (5, {}), "schedule": ("sync", {"workers": 2}),
    "topics": (7, {}), "alpha": (1.7, {}), "beta": (1.3, {}), "anneal": (False, {}),
    "average": (3, {}), "sampler": ("mh", {}), "init": ("random", {}),
    "update": ("delayed", ONLINE), "steps": (2, {}), "round_size": (20, ONLINE),
    "tau0": (9, ONLINE), "kappa": (0.9, ONLINE), "init_zeros": (0.5, {}), "score_every": (2, {}),
    "regularizer": (["smooth-phi 0.1"], {}), "background": (4, {}),
    "parent_weight": (3, LEVELS), "link_sparsity": (2, LEVELS), "pairs": (0.5, {}),
    "pair_window": (2, PAIRS), "pair_subsample": (1e-3, PAIRS), "smooth_order": (0.5, {}),
    "order_window": (2, {"smooth_order": 0.5}),
    "dim": (9, {}), "lr": (0.3, {}), "loss": ("hs", {}), "neg": (2, {"loss": "ns"}), "ws": (2, {}),
    "t": (1e-3, {}), "min_count": (20, {}), "min_count_label": (2, {}), "minn": (2, {}),
    "maxn": (3, {}), "word_ngrams": (3, {}), "bucket": (7, {}),
    "modality": (["label"], {}), "text_modality": (["label"], {}), "sentences": (True, {}),
}  # fmt: skip
# These need another model or a slow worker, and have tests of their own.
TESTED_SEPARATELY = {"model", "staleness", "remember", "pretrained_vectors"}


def test_no_setting_is_left_out():
    shared = {*InputSettings.model_fields, *TextSettings.model_fields, *JobSettings.model_fields}
    assert get_setting_fields().keys() - shared - TESTED_SEPARATELY <= CHANGES.keys()


@pytest.mark.parametrize("model_name", list_model_names())
def test_every_setting_has_an_effect_or_is_refused(
    source, tmp_path, model_name, capsys, set_local_workers
):
    outcomes, ineffective = {}, []

    def compute_outcome(settings):
        if (key := str(settings)) not in outcomes:
            set_local_workers((settings := dict(settings)).pop("workers", 1))
            model = train_model(
                source,
                tmp_path,
                overwrite=True,
                **{"passes": 4, "threads": 1} | FAMILIES[model_name] | settings,
            )
            logged = (
                [sorted(line) for line in read_metrics(tmp_path)],
                "Keeping start" in capsys.readouterr().err,
            )
            outcomes[key] = model.transform(TEXTS[:5]).tolist(), logged
        return outcomes[key]

    for name, (value, required) in CHANGES.items():
        if name in list_unsupported_settings(model_name) or (name, model_name) == (
            "init_zeros",
            "lda-vb",
        ):
            with pytest.raises(TopicmillError, match="does not apply"):
                compute_outcome({name: value})
        elif compute_outcome(required) == compute_outcome(required | {name: value}):
            ineffective.append(name)
    assert ineffective == []
