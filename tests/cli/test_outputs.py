"""Which paths a command may write, and in which format."""

import errno
import fcntl
import gzip
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from python_calamine import CalamineWorkbook

import topicmill
from tests.conftest import generate_planted_texts, write_lines
from topicmill import TopicmillError
from topicmill.cli.main import cli
from topicmill.common.files import write_atomically

TRAIN_FLAGS = "--topics 3 --passes 2 --threads 1"
UNUSUAL_IDS = ["-dQw4w9WgXc", "@alice", "=1+1", "007", "https://example.org/a"]


def invoke_cli(command_line):
    """Run a command in this process and return its standard error, or raise its message."""
    result = CliRunner().invoke(cli, command_line.split(), catch_exceptions=False)
    if result.exit_code:
        raise TopicmillError(result.stderr.splitlines()[-1])
    return result.stderr


def write_documents(path, prefix):
    records = (
        {"id": f"{prefix}{index}", "text": text.replace("t", prefix), "date": f"202{index % 3}"}
        for index, text in enumerate(generate_planted_texts(30, 20, seed=0))
    )
    Path(path).parent.mkdir(exist_ok=True)
    return write_lines(Path(path), map(json.dumps, records))


def read_tree(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def trained_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_documents("training/a.jsonl", "secret")
    write_documents("new/b.jsonl", "public")
    invoke_cli(f"train training -o run --date-field date {TRAIN_FLAGS}")


@pytest.mark.parametrize(
    "command_line",
    [
        "infer run new -o new/b.jsonl",
        "infer run new/*.jsonl -o new/b.jsonl",
        "infer run new -o training/a.jsonl",
        "infer run new -o link.csv",
        "infer run new -o run/metrics.jsonl",
        "segment run new -o training/a.jsonl",
        "trends run -o training/a.jsonl",
        "export run --format jsonl --matrix theta -o training/a.jsonl",
        "index run -o run/corpus.h5",
        "index run -o run/model.h5",
        "index run -o run/snapshots/pass-000002/manifest.h5",
        "report run -o link.html",
    ],
)
def test_overwrite_never_replaces_an_input(command_line):
    for name in "link.csv", "link.html":
        Path(name).symlink_to("training/a.jsonl")
    before = read_tree()
    with pytest.raises(TopicmillError, match="is also an input"):
        invoke_cli(f"{command_line} --overwrite")
    assert read_tree() == before


@pytest.mark.parametrize(
    "command_line",
    [
        "infer run new -o notes.csv",
        "trends run -o notes.csv",
        "segment run new -o notes.jsonl",
        "report run -o notes.html",
        "index run -o notes.h5",
    ],
)
def test_an_unrelated_file_requires_overwrite_and_keeps_its_mode(command_line):
    output = Path(command_line.split()[-1])
    output.write_text("the user's notes")
    output.chmod(0o640)
    with pytest.raises(TopicmillError, match="already exists"):
        invoke_cli(command_line)
    assert output.read_text() == "the user's notes"
    invoke_cli(f"{command_line} --overwrite")
    assert b"notes" not in output.read_bytes()
    assert stat.S_IMODE(output.stat().st_mode) == 0o640


def test_a_command_replaces_its_own_output_until_it_is_edited():
    try:
        os.setxattr("new", "user.test", b"")
    except (OSError, AttributeError):
        pytest.skip("the temporary directory has no extended attributes")
    for _ in range(2):
        invoke_cli("infer run new -o out.csv")
    with pytest.raises(TopicmillError, match="already exists"):
        invoke_cli("trends run -o out.csv")
    with Path("out.csv").open("a") as file:
        file.write("a remark\n")
    with pytest.raises(TopicmillError, match="already exists"):
        invoke_cli("infer run new -o out.csv")


def test_the_python_api_follows_the_same_policy():
    report, notes = topicmill.report("run"), write_lines(Path("notes.html"), ["notes"])
    with pytest.raises(TopicmillError, match="already exists"):
        report.save(notes)
    for overwrite in True, False:
        report.save(notes, overwrite)
    with pytest.raises(TopicmillError, match="is also an input"):
        topicmill.index("run", ["some text"], path="run/corpus.h5", overwrite=True)


def read_spreadsheet(path):
    header, *rows = (
        CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False).to_python()
    )
    return pl.DataFrame(rows, header, orient="row")


def read_npz(path):
    with np.load(path) as arrays:
        columns = {f"topic_{index}": item for index, item in enumerate(arrays["topic"].T)}
        return pl.DataFrame({"id": arrays["id"].tolist()} | columns)


@pytest.mark.parametrize(
    ("name", "read_table"),
    [
        ("out.parquet", pl.read_parquet),
        ("out.XLSX", read_spreadsheet),
        ("out.jsonl", pl.read_ndjson),
        ("out.json", pl.read_json),
        ("out.npz", read_npz),
        ("out.jsonl.gz", lambda path: pl.read_ndjson(gzip.decompress(Path(path).read_bytes()))),
    ],
)
def test_an_output_has_the_format_of_its_suffix_and_the_ids_of_its_input(name, read_table):
    records = ({"id": item, "text": "secret0w0 secret1w1"} for item in UNUSUAL_IDS)
    write_lines(Path("ids.jsonl"), map(json.dumps, records))
    assert "apostrophe" not in invoke_cli(f"infer run ids.jsonl -o {name}")
    table = read_table(name)
    expected = topicmill.load("run").transform(["secret0w0 secret1w1"] * len(UNUSUAL_IDS))
    assert table["id"].to_list() == UNUSUAL_IDS
    assert np.allclose(table.drop("id").to_numpy(), expected, atol=1e-6)


@pytest.mark.parametrize(("name", "separator"), [("out.csv.gz", ","), ("out.tsv.gz", "\t")])
def test_delimited_output_counts_its_escaped_ids(name, separator):
    write_lines(Path("ids.jsonl"), (json.dumps({"id": i, "text": "a"}) for i in UNUSUAL_IDS))
    assert "3 cells given a leading apostrophe" in invoke_cli(f"infer run ids.jsonl -o {name}")
    lines = gzip.decompress(Path(name).read_bytes()).decode().splitlines()
    assert [line.split(separator)[0] for line in lines[3:5]] == ["'=1+1", "007"]


@pytest.mark.parametrize(
    "command_line",
    [
        "infer run new -o out.xls",
        "infer run new -o out.parquet.gz",
        "segment run new -o out.csv",
        "export run --format csv -o out.parquet",
        "export run --format mallet-state -o state.xz",
        "report run -o out.pdf",
        "index run -o out.json",
    ],
)
def test_a_suffix_of_another_format_is_rejected(command_line):
    with pytest.raises(TopicmillError, match="output cannot be"):
        invoke_cli(command_line)
    assert sorted(path.name for path in Path().iterdir()) == ["new", "run", "training"]


def test_overwrite_removes_derived_files_and_nothing_else():
    invoke_cli("report run")
    user_files = [
        write_lines(Path("run", name), ["user data"]) for name in ("a.txt", "timings/b.txt")
    ]
    Path("run/model.h5").chmod(0o600)
    invoke_cli(f"train new -o run --overwrite {TRAIN_FLAGS}")
    assert [path for path, content in read_tree("run").items() if b"secret" in content] == []
    assert all(path.exists() for path in user_files)
    assert stat.S_IMODE(Path("run/model.h5").stat().st_mode) == 0o600
    assert not list(Path("run").glob(".*"))
    write_lines(Path("run/report.html"), ["user data"])
    invoke_cli("train run/corpus.h5 -o run --overwrite --topics 4 --passes 2")
    assert Path("run/report.html").read_text() == "user data\n"
    assert topicmill.index("run").search("public0w0")
    invoke_cli(f"train training -o run --overwrite {TRAIN_FLAGS}")


@pytest.mark.parametrize("name", ["corpus.h5", "model.h5", "settings.toml"])
def test_training_never_replaces_a_users_file_of_a_reserved_name(name):
    Path("project").mkdir()
    if name == "corpus.h5":
        invoke_cli("pack training -o project/corpus.h5")
        invoke_cli(f"train project/corpus.h5 -o project {TRAIN_FLAGS}")
        invoke_cli(f"train project/corpus.h5 -o project --overwrite {TRAIN_FLAGS}")
    else:
        write_lines(Path("project", name), ["user data"])
    before = read_tree()
    with pytest.raises(TopicmillError, match=f"{name}: has a reserved name"):
        invoke_cli(f"train new -o project --overwrite {TRAIN_FLAGS}")
    assert read_tree() == before


def test_model_files_in_one_directory_have_their_own_indexes():
    invoke_cli(f"train new -o other {TRAIN_FLAGS}")
    for run, documents in ("run", "training"), ("other", "new"):
        shutil.copy(f"{run}/model.h5", f"{run}.h5")
        invoke_cli(f"index {run}.h5 {documents}")
    assert topicmill.index("run.h5").search("secret0w0")[0]["id"].startswith("secret")
    assert topicmill.index("other.h5").search("public0w0")[0]["id"].startswith("public")


def test_only_the_temporary_files_of_exited_processes_are_removed():
    script = (
        "import os, pathlib; from topicmill.common.files import write_atomically\n"
        "with write_atomically(pathlib.Path('run/out.csv')): os._exit(0)"
    )
    with write_atomically(Path("run/out.csv")) as active_temporary:
        subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
        assert len(list(Path("run").glob(".out.csv.*"))) == 2
        invoke_cli("train training -o run --resume --passes 3")
        invoke_cli("infer run new -o run/out.csv")
        assert [path.resolve() for path in Path("run").glob(".*")] == [active_temporary]


def test_a_file_system_without_directory_sync_and_with_mandatory_locks(monkeypatch):
    real_fsync, real_open, locked_paths = os.fsync, Path.open, set()

    def sync_regular_file(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        real_fsync(descriptor)

    def open_unless_locked(path, *args, **kwargs):
        if str(path) in locked_paths:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(os, "fsync", sync_regular_file)
    monkeypatch.setattr(fcntl, "flock", lambda file, _: locked_paths.add(str(file.name)))
    monkeypatch.setattr(Path, "open", open_unless_locked)
    invoke_cli(f"train new -o run --overwrite {TRAIN_FLAGS}")
    assert "public0w0" in topicmill.load("run").vocabulary
