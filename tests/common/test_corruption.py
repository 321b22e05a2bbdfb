"""Corrupt, unreadable and replaced HDF5 files, and full scratch disks."""

import errno
import os
import pickle
import random
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pytest

import topicmill
from tests.conftest import generate_planted_texts, pack_texts, train_model
from topicmill import TopicmillError
from topicmill.analysis.search.index import SearchIndex
from topicmill.common.errors import CorruptFileError, ReadError
from topicmill.common.hdf5 import write_array
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.launch.storage.snapshots import Snapshot
from topicmill.models.model_file import MODEL_FORMAT
from topicmill.ps.meter import Meter, Recorder
from topicmill.ps.spillable_buffer import SpillableBuffer
from topicmill.workers.spill_store import open_spill_store

SNAPSHOT = "snapshots/pass-000003"


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corruption")
    corpus = pack_texts(directory, generate_planted_texts(20, 20, seed=0))
    train_model(corpus, directory / "run", topics=3, passes=3, threads=1, snapshot_every=0)
    topicmill.index(directory / "run")
    return directory / "run"


@pytest.fixture
def run(original_run, tmp_path):
    return shutil.copytree(original_run, tmp_path / "run")


def get_corpus_content(corpus):
    (documents,) = corpus.split_into_ranges(1)
    words = corpus.read_documents([documents]).words.tolist()
    return corpus.settings, corpus.read_words(), corpus.read_ids(documents).decode_all(), words


def read_corpus(run):
    return get_corpus_content(PackedCorpus(run / "corpus.h5"))


def read_model(run):
    model = topicmill.load(run)
    return model.training, model.vocabulary, model.word_topic_counts().toarray().tolist()


def read_index(run):
    index = SearchIndex(run / "index.h5", topicmill.load(run))
    return (
        index.metadata,
        index.read_texts(range(index.size), 99),
        index.levels[0].main_topics.data.tolist(),
    )


def read_snapshot(run):
    snapshot = Snapshot(run / SNAPSHOT)
    snapshot.verify_part(0)
    return (
        snapshot.settings,
        snapshot.metadata,
        next(snapshot.iterate_chunks("topics")).fields[0].tolist(),
    )


def flip_bit(content, offset, bit):
    return content[:offset] + bytes([content[offset] ^ 1 << bit]) + content[offset + 1 :]


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("model.h5", read_model),
        ("corpus.h5", read_corpus),
        ("index.h5", read_index),
        (f"{SNAPSHOT}/manifest.h5", read_snapshot),
        (f"{SNAPSHOT}/worker-0.h5", read_snapshot),
    ],
)
def test_a_flipped_bit_or_a_truncation_is_reported_or_harmless(run, name, read):
    path, expected, generator = run / name, read(run), random.Random(name)
    content = path.read_bytes()
    size, heap = len(content), content.index(b"GCOL")
    regions = range(48), range(heap, heap + 500), range(size), range(size - 40, size)
    offsets = [offset for region in regions for offset in generator.sample(region, 6)]
    variants = [flip_bit(content, offset, generator.randrange(8)) for offset in offsets]
    messages = []
    for variant in *variants, b"", content[: size // 2], content[:-1]:
        path.write_bytes(variant)
        try:
            assert read(run) == expected
        except CorruptFileError as error:
            messages.append(str(error))
    assert len(messages) >= 14
    assert all(message.startswith(f"{path}: damaged") for message in messages)


def test_a_corrupt_heap_in_a_version_1_file_is_reported(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "models" / "stored" / "1.tar.xz", tmp_path)
    path = tmp_path / "lda" / "model.h5"
    content = path.read_bytes()
    path.write_bytes(flip_bit(content, content.index(b"GCOL") + 9, 6))
    with pytest.raises(CorruptFileError, match="invalid attribute heap"):
        topicmill.load(path)


@pytest.mark.parametrize("corruption", ["attribute bit", "chunk bit", "zeroed chunk"])
def test_large_attributes_and_chunks_are_verified(tmp_path, corruption):
    path = tmp_path / "large.h5"
    with MODEL_FORMAT.create(path) as file:
        file.attrs["text"] = "a" * 200_000 + "needle"
        write_array(file, "values", np.arange(100_000))
        _, _, start, size = file["values"].id.get_chunk_info(0)
    content = path.read_bytes()
    variants = {
        "attribute bit": flip_bit(content, content.index(b"needle"), 0),
        "chunk bit": flip_bit(content, start + size // 2, 0),
        "zeroed chunk": content[:start] + bytes(size) + content[start + size :],
    }
    path.write_bytes(variants[corruption])
    with pytest.raises(CorruptFileError), MODEL_FORMAT.open(path) as file:
        file.attrs["text"], file["values"][:]


def test_opening_a_large_file_reads_little_of_it(tmp_path, monkeypatch):
    with MODEL_FORMAT.create(tmp_path / "large.h5") as file:
        write_array(file, "values", np.arange(1 << 21, dtype=np.int32))
    preadv, sizes = os.preadv, []
    monkeypatch.setattr(os, "preadv", lambda *args: sizes.append(preadv(*args)) or sizes[-1])
    with MODEL_FORMAT.open(tmp_path / "large.h5") as file:
        assert file["values"].shape == (1 << 21,)
    assert 0 < sum(sizes) < 200_000


def test_resume_skips_a_snapshot_with_a_corrupt_manifest(run, capsys):
    expected, path = read_model(run), run / SNAPSHOT / "manifest.h5"
    content = path.read_bytes()
    path.write_bytes(flip_bit(content, content.index(b'"topics": ') + 10, 1))
    train_model(run / "corpus.h5", run, resume=True, threads=1)
    assert "Going back" in capsys.readouterr().err
    assert read_model(run)[1:] == expected[1:]


def inject_read_error(monkeypatch, path, code, successful_count):
    """Make reads of `path` fail with errno `code`, after `successful_count` of them."""
    preadv, status, offsets = os.preadv, path.stat(), []

    def read_or_fail(descriptor, buffers, offset):
        if os.path.samestat(os.fstat(descriptor), status):
            offsets.append(offset)
            if len(offsets) == successful_count + 1:
                raise OSError(code, os.strerror(code))
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", read_or_fail)


@pytest.mark.parametrize(
    ("code", "successful_count"), [(errno.EACCES, 0), (errno.ESTALE, 3), (errno.EIO, 14)]
)
def test_a_read_error_is_not_corruption(run, monkeypatch, code, successful_count):
    index_content = (run / "index.h5").read_bytes()
    message = f"cannot read: {os.strerror(code)}"
    for name in "manifest.h5", "worker-0.h5":
        inject_read_error(monkeypatch, run / SNAPSHOT / name, code, successful_count)
        with pytest.raises(TopicmillError, match=f"{name}: {message}"):
            train_model(run / "corpus.h5", run, resume=True, passes=4)
        names = {path.name for path in (run / "snapshots").iterdir()}
        assert names == {"pass-000002", "pass-000003"}
    inject_read_error(monkeypatch, run / "index.h5", code, successful_count)
    with pytest.raises(ReadError, match=message):
        topicmill.index(run)
    assert (run / "index.h5").read_bytes() == index_content


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_model_that_is_open_in_h5py_loads(run, mode):
    expected = read_model(run)
    with h5py.File(run / "model.h5", mode) as file:
        assert file.attrs["model"] == "lda"
        assert read_model(run) == expected
    assert read_model(run) == expected


def test_a_corpus_keeps_its_content_when_its_path_changes(run, tmp_path):
    path, renamed = run / "corpus.h5", run / "renamed.h5"
    corpus = PackedCorpus(path)
    expected, serialized = get_corpus_content(corpus), pickle.dumps(corpus)
    copy_before_rename = pickle.loads(serialized)
    path.rename(renamed)
    renamed_copy = pickle.loads(serialized)
    renamed_copy._file.path = renamed
    assert get_corpus_content(renamed_copy) == expected
    renamed.unlink()
    pack_texts(tmp_path, ["other words"]).rename(path)
    assert get_corpus_content(corpus) == get_corpus_content(copy_before_rename) == expected
    with pytest.raises(TopicmillError, match="replaced or modified"):
        pickle.loads(serialized).read_words()


def test_a_corpus_that_is_overwritten_in_place_is_reported(tmp_path):
    other_content = pack_texts(tmp_path, ["red sun"]).read_bytes()
    corpus = PackedCorpus(pack_texts(tmp_path, ["big sky"]))
    corpus.path.write_bytes(other_content)
    with pytest.raises(TopicmillError, match="replaced or modified"):
        corpus.read_words()


def test_an_index_keeps_its_texts_when_its_file_is_deleted(run):
    index = SearchIndex(run / "index.h5", topicmill.load(run))
    expected = index.read_texts([0, 5], 99)
    index.path.unlink()
    assert index.read_texts([0, 5], 99) == expected


def test_a_process_exits_while_a_daemon_thread_has_a_file_open(run):
    program = """
import pathlib, sys, threading
from topicmill.models.model_file import MODEL_FORMAT
opened = threading.Event()
def hold_file():
    with MODEL_FORMAT.open(pathlib.Path(sys.argv[1])):
        opened.set()
        threading.Event().wait()
threading.Thread(target=hold_file, daemon=True).start()
opened.wait()
sys.exit(3)
"""
    command = [sys.executable, "-c", program, run / "model.h5"]
    assert subprocess.run(command, timeout=120, check=False).returncode == 3


@contextmanager
def limit_file_size(byte_count):
    """The kernel shortens the write that crosses the limit, and fails the next."""
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original)


def write_hdf5(directory, values):
    with MODEL_FORMAT.create(directory / "model.h5") as file:
        write_array(file, "values", values)


def write_spill_store(directory, values):
    with open_spill_store(directory, Meter("worker", "compute", Recorder())) as store:
        store.create_slot().put(values)


def write_spillable_buffer(directory, values):
    SpillableBuffer([values], directory)


@pytest.mark.parametrize("write", [write_hdf5, write_spill_store, write_spillable_buffer])
@pytest.mark.parametrize("byte_count", [0, 1000, 39_999])
def test_a_short_write_raises_a_write_error(tmp_path, write, byte_count):
    with pytest.raises(TopicmillError, match="cannot write: File"), limit_file_size(byte_count):
        write(tmp_path, np.ones(10_000, np.float32))
    assert not list(tmp_path.iterdir())


def test_a_short_write_of_the_checksums_keeps_the_earlier_file(tmp_path):
    write_hdf5(tmp_path, np.zeros(10))
    content = (tmp_path / "model.h5").read_bytes()
    with pytest.raises(TopicmillError, match="cannot write"), limit_file_size(len(content) - 1):
        write_hdf5(tmp_path, np.ones(10))
    assert (tmp_path / "model.h5").read_bytes() == content
