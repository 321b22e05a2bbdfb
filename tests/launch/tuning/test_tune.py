import csv
import json
import tomllib

import pytest

import topicmill
from tests.conftest import get_error_line, run_cli, write_lines
from topicmill.corpus.packed.corpus import PackedCorpus


def read_trials(directory):
    return list(csv.DictReader((directory / "trials.csv").read_text().splitlines()))


def test_it_beats_the_defaults_resumes_and_writes_a_config(planted, tmp_path):
    directory = tmp_path / "tuning"
    flags = "tune", planted, "-o", directory, "--model", "plsa", "--passes", 8
    run_cli(*flags, "--budget", "0s")
    assert [row["topics"] for row in read_trials(directory)] == ["20"]
    assert "give --resume or --overwrite" in get_error_line(run_cli(*flags, ok=False))
    assert "other settings" in get_error_line(run_cli(*flags, "--resume", "--steps", 3, ok=False))
    result = run_cli(*flags, "--resume", "--budget", "6s", ranks=3)
    rows, config = read_trials(directory), tomllib.loads((directory / "best.toml").read_text())
    assert len(rows) == len({row["topics"] for row in rows}) > 1
    best = min(rows, key=lambda row: float(row["perplexity"]))
    assert config == {"model": "plsa", "passes": 8, "topics": config["topics"]}
    assert float(
        next(r for r in rows if r["topics"] == str(config["topics"]))["perplexity"]
    ) == float(best["perplexity"])
    assert result.stdout.split()[:2] == ["trial", "perplexity"]
    run_cli("train", planted, "-o", tmp_path / "run", "--config", directory / "best.toml")
    assert topicmill.load(tmp_path / "run").n_topics == config["topics"]
    corpora = [PackedCorpus(directory / name) for name in ("train.h5", "held-out.h5")]
    training, held_out = (
        set(corpus.read_ids(range(corpus.n_documents)).decode_all()) for corpus in corpora
    )
    assert (len(training), len(held_out), len(training | held_out)) == (242, 60, 302)


@pytest.mark.parametrize(
    ("flags", "parameters"),
    [
        (["--label-field", "tags"], {"passes", "dim", "word_ngrams", "maxn", "min_count", "loss"}),
        (
            [
                "--modality",
                "tags",
                "--topics",
                12,
                "--regularizer",
                "smooth-phi",
                "--regularizer",
                "decorrelate 0.01",
            ],
            {"weight tags", "smooth-phi"},
        ),
    ],
)
def test_unspecified_settings_are_tuned_for_accuracy(records, tmp_path, flags, parameters):
    run_cli(
        "tune", records, "-o", tmp_path / "t", "--objective", "accuracy", "--budget", "3s", *flags
    )
    rows = read_trials(tmp_path / "t")
    scores = {"trial", "accuracy", "seconds", "perplexity", "coherence", "diversity"}
    assert rows[0].keys() - scores == parameters
    run_cli("train", records, "-o", tmp_path / "run", "--config", tmp_path / "t" / "best.toml")
    target = ["--modality", "tags"] * ("--modality" in flags)
    assert (
        json.loads(run_cli("evaluate", tmp_path / "run", records, "--json", *target).stdout)[
            "precision"
        ]
        > 0.6
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--budget", "5"], "a time with a unit"),
        (["--model", "skipgram"], "does not apply to --model skipgram"),
        ([], "too few to hold any out"),
    ],
)
def test_invalid_tuning_requests_are_rejected(tmp_path, flags, cause):
    source = write_lines(tmp_path / "a.txt", ["some words"])
    assert (
        cause
        in run_cli("tune", source, "-o", tmp_path / "t", *flags, ok=False).stderr.splitlines()[-1]
    )
