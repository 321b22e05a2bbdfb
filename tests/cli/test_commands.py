import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

import topicmill
from tests.conftest import (
    assert_counts_match_assignments,
    assert_same_model,
    build_command,
    generate_planted_texts,
    get_error_line,
    mark_slow,
    run_cli,
    train_model,
    write_lines,
)
from topicmill.cli.main import cli
from topicmill.cli.options import format_settings_reference
from topicmill.launch.config import list_presets, read_config

INVALID_TRAIN_ARGUMENTS = [
    (["missing.txt", "-o", "run"], "missing.txt: no such file"),
    (["empty.txt", "-o", "run"], "empty.txt: empty"),
    (["binary.txt", "-o", "run"], "binary.txt, line 1: binary"),
    (["broken.jsonl", "-o", "run"], "broken.jsonl, line 2: broken JSON"),
    (["valid.txt", "-o", "run", "--min-df", "9"], "nothing to train on"),
    (["valid.txt", "-o", "run", "--topcs", "9"], "--topics"),
    (["valid.txt", "-o", "run", "--topics", "0"], "--topics 0: should be greater"),
    (["valid.txt", "-o", "run", "--config", "typo.toml"], "'topcs'; did you mean 'topics'"),
    (["valid.txt", "-o", "valid.txt/run"], "valid.txt/run: cannot write"),
    (["valid.txt", "-o", "occupied"], "corpus.h5: has a reserved name"),
]
INVALID_COMMANDS = [
    (["train", "valid.txt", "-o", "run", "--alpha", "nan"], "--alpha nan"),
    (["train", "valid.txt", "-o", "run", "--config", "nothing"], "presets are ad-lda, "),
    (["train", "valid.txt", "-o", "run", "--config", "valid.txt"], "line 1"),
    (["train", "valid.txt", "-o", "run", "--config", "wrong.toml"], "wrong.toml: topics 'many'"),
    (["train", "valid.txt", "-o", "run", "--encoding", "utf-9"], "no such text encoding"),
    (["train", "valid.txt", "-o", "run", "--memory", "2"], "--memory '2': should be a size"),
    (["train", "valid.txt", "-o", "run", "--memory", "50M"], "--memory is 50M; allow more"),
    (["train", "valid.txt", "-o", "run", "--staleness", "2"], "needs --schedule async"),
    (["slurm", "valid.txt", "-o", "run", "--time", "5"], "leaves no time to train"),
    (["slurm", "valid.txt", "-o", "run", "--time", "2 days"], "should be minutes"),
    (["slurm", "valid.txt", "-o", "run", "--account", "a\nrm x"], "--account 'a"),
    (["slurm", "valid.txt", "-o", "run", "--topics", "0"], "--topics 0"),
    (["slurm", "missing.txt", "-o", "run"], "missing.txt: no such file"),
    (["train", "occupied", "-o", "occupied/run"], "lies inside the input"),
    (["train", "occupied/corpus.h5", "-o", "run"], "not a topicmill corpus"),
    (["pack", "valid.txt", "-o", "valid.txt", "--overwrite"], "is also an input"),
    (["pack", "valid.txt", "-o", "occupied/corpus.h5"], "already exists"),
    (["pack", "valid.txt", "-o", "nowhere/corpus.h5"], "cannot write"),
    (["train", "valid.txt", "-o", "occupied", "--overwrite"], "corpus.h5: has a reserved name"),
    (["pack", "valid.txt", "-o", "occupied", "--overwrite"], "not a regular file"),
    (["topics", "occupied"], "occupied: is not a run directory"),
    (["topics", "valid.txt"], "does not contain word vectors"),
]


@pytest.fixture
def unchanged_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("occupied").mkdir()
    files = {
        "valid.txt": b"some valid words\n",
        "empty.txt": b"",
        "binary.txt": bytes(range(256)),
        "broken.jsonl": b'{"text": "fine"}\n{"text": \n',
        "typo.toml": b"topcs = 3\n",
        "wrong.toml": b"topics = 'many'\n",
        "occupied/corpus.h5": b"the user's own",
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    yield
    assert {str(path) for path in Path().rglob("*")} == {*files, "occupied"}
    assert {name: Path(name).read_bytes() for name in files} == files


@pytest.mark.parametrize("ranks", [1, *mark_slow([3])])
@pytest.mark.parametrize(("args", "message"), INVALID_TRAIN_ARGUMENTS, ids=str)
def test_invalid_input_prints_one_error_line_for_any_rank_count(
    unchanged_directory, args, message, ranks
):
    assert message in get_error_line(run_cli("train", *args, ranks=ranks, ok=False))


@pytest.mark.parametrize(("args", "message"), INVALID_COMMANDS, ids=str)
def test_invalid_commands_print_one_error_line(unchanged_directory, args, message):
    assert message in get_error_line(run_cli(*args, ok=False))


def test_all_ranks_cannot_be_servers(unchanged_directory):
    result = run_cli("train", "valid.txt", "-o", "run", "--servers", 2, ranks=2, ok=False)
    assert "none of the 2 ranks as a worker" in get_error_line(result)


def test_a_launcher_that_starts_separate_jobs_is_rejected(unchanged_directory):
    result = run_cli("train", "valid.txt", "-o", "run", ok=False, env={"SLURM_STEP_NUM_TASKS": "4"})
    assert "4 separate jobs" in get_error_line(result)


def test_one_process_needs_no_mpi_library(planted, tmp_path):
    run_cli("train", planted, "-o", tmp_path, "--passes", 2, env={"MPI4PY_LIBMPI": "missing.so"})
    assert topicmill.load(tmp_path).training["passes"] == 2


def test_packing_first_and_reusing_the_saved_settings_give_the_same_model(planted, tmp_path):
    texts, config = planted.with_name("texts.txt"), tmp_path / "my.toml"
    write_lines(config, ["Topics = 4", "passes = 99", "max-words = 300"])
    run_cli("train", texts, "-o", tmp_path / "raw", "--config", config, "--passes", 6)
    model = topicmill.load(tmp_path / "raw")
    assert (model.word_topic_counts().shape, model.training["passes"]) == ((300, 4), 6)
    run_cli("pack", texts, "-o", tmp_path / "c.h5", "--config", config)
    saved_config = tmp_path / "raw" / "settings.toml"
    run_cli("train", tmp_path / "c.h5", "-o", tmp_path / "packed", "--config", saved_config)
    assert_same_model(tmp_path / "raw", tmp_path / "packed")
    result = run_cli("train", tmp_path / "c.h5", "-o", tmp_path / "x", "--min-df", 3, ok=False)
    assert "give --min-df to `pack`" in get_error_line(result)


@pytest.mark.parametrize("preset", list_presets())
def test_every_preset_runs(tmp_path, preset):
    values, texts = read_config(preset), generate_planted_texts(120, 60, seed=0)
    records = ({"text": f"This is the one of them. {text}", "label": text[:2]} for text in texts)
    source, run = write_lines(tmp_path / "a.jsonl", map(json.dumps, records)), tmp_path / "run"
    model = train_model(source, run, **values | {"passes": 20, "threads": 2})
    assert model.training["settings"].items() >= (values | {"passes": 20}).items()
    if "model" not in values:
        assert_counts_match_assignments(run, run / "corpus.h5")


def test_a_terminal_shows_a_progress_bar(planted, tmp_path):
    primary_fd, secondary_fd = pty.openpty()
    command = build_command("train", planted, "-o", tmp_path, "--passes", 10)
    subprocess.run(
        command, stderr=secondary_fd, check=True, timeout=60, env=os.environ | {"TERM": "xterm"}
    )
    output = os.read(primary_fd, 1 << 16).decode()
    assert "━" in output
    assert "tokens/s  log-likelihood" in output


def test_a_command_imports_only_its_own_module():
    script = (
        "import sys; from topicmill.cli.main import cli\n"
        "cli.commands['topics']; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60).split()
    assert "topicmill.cli.model_commands" in modules
    assert not {"topicmill.cli.training_commands", "topicmill.workers.registry"} & set(modules)


def test_help_lists_every_command():
    listed = run_cli("--help").stdout.partition("Commands:\n")[2].splitlines()
    assert [line.split()[0] for line in listed] == sorted(cli.commands)
    assert all(command.name == name for name, command in cli.commands.items())


def test_the_settings_page_is_current():
    assert (
        Path(__file__).parents[2] / "docs" / "settings.md"
    ).read_text() == format_settings_reference()
