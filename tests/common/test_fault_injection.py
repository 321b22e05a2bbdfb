"""Each write, rename and fsync of a command fails in turn, and earlier outputs survive."""

import errno
import io
import itertools
import os
import pickle
import random
import shutil
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pytest

import topicmill
from tests.cli.test_outputs import invoke_cli, read_tree, write_documents
from topicmill import TopicmillError
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.models.loading import open_training_corpus

TRAIN = "--topics 2 --threads 1 --no-anneal"
FUNCTION_KINDS = {
    os.fsync: "fsync",
    os.rename: "rename",
    os.replace: "rename",
    pickle.dump: "write",
}


def classify_call(function):
    """Return the kind of file operation that a built-in function performs, or None."""
    if function.__name__ not in ("write", "writelines"):
        return FUNCTION_KINDS.get(function)
    is_file = isinstance(function.__self__, io.IOBase) and hasattr(function.__self__, "mode")
    return "write" if is_file and not str(function.__self__.name).startswith("<") else None


@contextmanager
def inject_fault(call_index, error_number):
    """Fail the file operation at `call_index`, on any thread. Yields the kinds that failed.

    A profile hook sees calls of built-in functions, which cannot be patched.
    """
    call_counter, failed_kinds = itertools.count(), []

    def intercept(frame, event, function):
        kind = classify_call(function) if event == "c_call" else None
        if kind and next(call_counter) == call_index:
            failed_kinds.append(kind)
            raise OSError(error_number, os.strerror(error_number))

    threading.setprofile(intercept)
    sys.setprofile(intercept)
    try:
        yield failed_kinds
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def fail_each_operation(command_line):
    """Run the command on a fresh copy of the files with each fault, and yield its kind."""
    generator, kind_counts = random.Random(0), Counter()
    shutil.copytree("files", "original")
    invoke_cli(command_line)  # loads the modules and kernels
    for call_index in itertools.count():
        shutil.rmtree("files")
        shutil.copytree("original", "files")
        error_number = generator.choice([errno.ENOSPC, errno.EDQUOT, errno.EIO])
        try:
            with inject_fault(call_index, error_number) as failed_kinds:
                invoke_cli(command_line)
        except TopicmillError as error:
            assert str(error).endswith(f": cannot write: {os.strerror(error_number)}")
        else:
            assert not failed_kinds, f"the failed {failed_kinds[0]} was ignored"
            break
        assert not list(Path("files").rglob("*.tmp"))
        kind_counts.update(failed_kinds)
        yield failed_kinds[0]
    assert kind_counts.keys() == {"write", "rename", "fsync"}


@pytest.fixture(autouse=True)
def trained_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_documents("old.jsonl", "old")
    write_documents("new.jsonl", "new")
    invoke_cli(f"train old.jsonl -o files/run --passes 2 {TRAIN}")


def read_ids(command):
    if command == "infer":
        return pl.read_csv("files/out.csv")["id"].to_list()
    if command == "pack":
        return PackedCorpus(Path("files/out.h5")).read_ids(range(30)).decode_all()
    return topicmill.index("files/run", path="files/out.h5").index.ids.decode_all()


@pytest.mark.parametrize(
    "command_line",
    [
        "pack {} -o files/out.h5 --threads 1",
        "index files/run {} -o files/out.h5",
        "infer files/run {} -o files/out.csv",
    ],
)
def test_a_failed_command_preserves_its_previous_output(command_line):
    invoke_cli(command_line.format("old.jsonl"))
    before, replaced_kinds = read_tree("files"), []
    for kind in fail_each_operation(command_line.format("new.jsonl") + " --overwrite"):
        if read_tree("files") != before:
            replaced_kinds.append(kind)
            assert read_ids(command_line.split()[0]) == [f"new{index}" for index in range(30)]
    assert replaced_kinds == ["fsync"]  # of the directory, after the complete output was renamed


def test_a_failed_overwrite_leaves_the_old_run_or_the_new_one():
    invoke_cli("report files/run")
    before, outcomes = read_tree("files"), []
    command_line = f"train new.jsonl -o files/run --passes 2 {TRAIN}"
    for _ in fail_each_operation(f"{command_line} --overwrite"):
        model = topicmill.load("files/run")
        outcomes.append(model.vocabulary[0][:3])
        assert open_training_corpus(model).read_words() == model.vocabulary
        if outcomes[-1] == "old":
            assert read_tree("files").items() >= before.items()
        else:
            invoke_cli(f"{command_line} --resume")
            assert not any(b"old0w0" in content for content in read_tree("files").values())
            assert not list(Path("files/run").glob(".*"))
    assert outcomes == sorted(outcomes, reverse=True)
    assert set(outcomes) == {"old", "new"}


def test_a_failed_resume_leaves_the_model_and_a_snapshot():
    command_line = f"train old.jsonl -o files/run --resume --passes 3 {TRAIN}"
    before = {path: data for path, data in read_tree("files").items() if "pass-" in str(path)}
    for _ in fail_each_operation(command_line):
        assert read_tree("files").items() >= before.items()
        model = topicmill.load("files/run")
        assert model.training["passes"] in (2, 3)
        assert open_training_corpus(model).read_words() == model.vocabulary
