"""Packing on several ranks, in little memory, and after a kill."""

import gzip
import hashlib
import itertools
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.conftest import generate_planted_texts, run_cli, train_model, write_lines
from topicmill import TopicmillError
from topicmill.common import hdf5
from topicmill.common.communicator import Communicator
from topicmill.common.errors import CorruptFileError
from topicmill.corpus.packed import packing, word_shuffle, writer
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.corpus.packed.tokenization import TokenizationPass
from topicmill.corpus.packed.workspace import open_workspace
from topicmill.corpus.readers import lines
from topicmill.corpus.readers.in_memory import InMemoryDocuments
from topicmill.corpus.readers.reader import CorpusReader
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.text.settings import TextSettings
from topicmill.launch import job
from topicmill.launch.loop import TrainingLoop

TEXTS = [f"the common {text} rare{n}" for n, text in enumerate(generate_planted_texts(120, 20, 0))]
RECORDS = [json.dumps({"text": text, "tag": text[11:13]}) for text in TEXTS]
QUICK = {"topics": 2, "passes": 1, "threads": 1}


class ThreadCommunicator(Communicator):
    """A rank that is a thread. Like MPI, it pickles the results."""

    def __init__(self, rank, barrier, payloads):
        self.rank, self.size, self._barrier, self._payloads = rank, len(payloads), barrier, payloads

    def gather_results(self, task):
        try:
            self._payloads[self.rank] = pickle.dumps(task())
            self._barrier.wait(120)
            results = list(map(pickle.loads, self._payloads))
            self._barrier.wait(120)
        except BaseException:
            self._barrier.abort()
            raise
        return results


def run_ranks(task, rank_count):
    """Call `task(communicator)` for each rank."""
    barrier, payloads = threading.Barrier(rank_count), [None] * rank_count
    root, *others = (ThreadCommunicator(rank, barrier, payloads) for rank in range(rank_count))
    with ThreadPoolExecutor(rank_count) as pool:
        results = pool.map(task, others)
        task(root)
        list(results)


def pack(inputs, output="out.h5", ranks=1, input_settings=None, text=None, **options):
    """Pack on `ranks` threads, and return the bytes of the file."""
    settings = InputSettings(**input_settings or {}), TextSettings(**text or {})
    inputs = list(map(Path, inputs)) if isinstance(inputs, list) else inputs
    pack_on_rank = partial(
        packing.pack_corpus, inputs, Path(output), *settings, {}, threads=1, **options
    )
    run_ranks(pack_on_rank, ranks)
    assert not list(Path().glob(f".{output}*"))
    return Path(output).read_bytes()


@pytest.fixture(autouse=True)
def small_batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lines, "BATCH_BYTES", 2000)
    monkeypatch.setattr(writer, "REGION_BYTES", 1 << 14)


@pytest.fixture
def tokenized_keys(monkeypatch):
    """The key of each batch that is tokenized."""
    keys, encode_entry = [], TokenizationPass._encode_entry

    def record_key(tokenization, item):
        keys.extend([item[0]] if isinstance(item[0], tuple) else [])
        return encode_entry(tokenization, item)

    monkeypatch.setattr(TokenizationPass, "_encode_entry", record_key)
    return keys


def join_lines(items, end="\n"):
    return "".join(item + end for item in items).encode()


BAGS = [f"2 {n % 3}:1 {3 + n % 2}:{n % 7 + 1}" for n in range(700)]
VOCABULARY = {"vocab.txt": b"a\nb\nc\nd\ne\n"}
INPUTS = {
    "text": {"a.txt": join_lines([*TEXTS, "", "long " * 1500, *TEXTS[:9]])[:-1]},
    "CRLF and BOM": {"a.txt": b"\xef\xbb\xbf" + join_lines(TEXTS, "\r\n")},
    "CR": {"a.txt": join_lines(TEXTS, "\r")},
    "UTF-16": {"a.txt": "\n".join(TEXTS).encode("utf-16")},
    "JSON Lines": {"a.jsonl": join_lines([*RECORDS[:50], *[""] * 5000, *RECORDS[50:]])},
    "leading blank lines": {"a.jsonl": join_lines([*[""] * 3000, *RECORDS])},
    "gzip": {"a.jsonl.gz": gzip.compress(join_lines(RECORDS))},
    "CSV": {"a.csv": join_lines(["text,tag", *(f'"{t}\nmore",x' for t in TEXTS)])},
    "late weights": {"a.vw": join_lines([*(f"d {t}" for t in TEXTS), "d a:0.5 |tag b ||buy c"])},
    "LDA-C": {"a.ldac": join_lines(BAGS), **VOCABULARY},
    "UCI": {
        "a.uci": join_lines(["600 5 600", *(f"{n + 1} {n % 5 + 1} 2" for n in range(600))]),
        **VOCABULARY,
    },
    "mixed files": {
        **{f"{n}.txt": text.encode() for n, text in enumerate(TEXTS[:30])},
        "a.jsonl": join_lines(RECORDS),
        "b.jsonl.gz": gzip.compress(join_lines(RECORDS)),
        "c.txt": join_lines(TEXTS),
        "empty.jsonl": b"",
    },
    "another language": {
        "a.txt": join_lines([*TEXTS[:25], *["Işık ve bu bir çok için ama değil daha gibi"] * 200])
    },
}


@pytest.mark.parametrize("name", INPUTS)
def test_the_file_is_independent_of_the_ranks(name):
    Path("in").mkdir()
    for file_name, content in INPUTS[name].items():
        Path("in", file_name).write_bytes(content)
    inputs = ["in" if name == "mixed files" else f"in/{next(iter(INPUTS[name]))}"]
    assert pack(inputs, ranks=3) == pack(inputs)


@pytest.mark.parametrize(
    ("input_settings", "text"),
    [
        ({"modality": ["tag"]}, {"max_words": 17}),
        ({}, {"phrases": "modality", "sentences": True}),
        ({"date_field": "day"}, {"max_df": 0.3}),
        ({"transaction": ["text,tag"], "id_field": "day"}, {}),
    ],
)
def test_settings_have_the_same_effect_on_any_ranks(input_settings, text):
    rows = (f"{t} new york,{t[11:13]},{n % 14 + 1}/2/2024" for n, t in enumerate(TEXTS))
    write_lines(Path("a.csv"), ["text,tag,day", *rows])
    options = {"input_settings": input_settings, "text": text}
    assert pack(["a.csv"], ranks=4, **options) == pack(["a.csv"], **options)


def test_ranks_share_a_stream_and_may_outnumber_the_batches():
    for texts in TEXTS, TEXTS[:1]:
        assert pack(InMemoryDocuments(texts), ranks=5) == pack(InMemoryDocuments(texts))


def test_each_rank_reads_and_tokenizes_only_its_share(monkeypatch):
    write_lines(Path("a.txt"), TEXTS * 4)
    read_sizes, read_range = Counter(), lines.InputFile.read_range
    document_counts, parse_group = Counter(), CorpusReader.parse_group

    def count_bytes(file, start, stop):
        read_sizes[start] += stop - start
        return read_range(file, start, stop)

    def count_documents(reader, group):
        document_counts[id(reader)] += (batch := parse_group(reader, group)).ids.size
        return batch

    monkeypatch.setattr(lines.InputFile, "read_range", count_bytes)
    monkeypatch.setattr(CorpusReader, "parse_group", count_documents)
    pack(["a.txt"], ranks=4)
    assert read_sizes.total() == 2 * Path("a.txt").stat().st_size  # lines are counted first
    assert len(document_counts) == 4
    assert max(document_counts.values()) < 1.3 * len(TEXTS)


@pytest.mark.parametrize(
    ("line", "message"),
    [("{broken", "line 101: broken JSON"), (" " * 5000, "line 101: over the limit of 4,000")],
    ids=["broken", "long"],
)
def test_an_error_in_a_byte_range_names_its_line(monkeypatch, line, message):
    monkeypatch.setattr(lines, "MAX_DOCUMENT_BYTES", 4000)
    write_lines(Path("a.jsonl"), [*RECORDS[:100], line, *RECORDS[100:]])
    with pytest.raises(TopicmillError, match=message):
        pack(["a.jsonl"], ranks=3)
    assert os.listdir() == ["a.jsonl"]  # noqa: PTH208


def test_an_error_stops_the_other_ranks_before_they_finish():
    def run_task(workspace):
        if workspace.communicator.rank:
            raise TopicmillError("bad input")
        return all(workspace.map_in_order(bool, itertools.count(1)))

    def run_rank(communicator):
        with open_workspace(Path("out.h5"), communicator) as workspace:
            workspace.run_on_all(partial(run_task, workspace))

    with pytest.raises(TopicmillError, match="bad input"):
        run_ranks(run_rank, 2)


def test_word_counts_spill_to_partitions(monkeypatch):
    write_lines(Path("a.txt"), TEXTS)
    expected, sizes = pack(["a.txt"]), []
    monkeypatch.setattr(word_shuffle, "MAX_COUNTER_BYTES", 20_000)
    find_candidates = word_shuffle.VocabularyFilter.find_candidates
    monkeypatch.setattr(
        word_shuffle.VocabularyFilter,
        "find_candidates",
        lambda self, totals: sizes.append(totals.words.size) or find_candidates(self, totals),
    )
    assert pack(["a.txt"], ranks=2) == expected
    assert sum(sizes) == len({word for text in TEXTS for word in text.split()})
    assert max(sizes) < sum(sizes) / 5


def test_memory_limits_the_threads_and_the_vocabulary(monkeypatch):
    thread_counts = [packing.divide_memory(n * packing.THREAD_BYTES, 64)[0] for n in (-1, 9, 999)]
    assert thread_counts == [1, 4, 64]
    monkeypatch.setattr(packing, "MIN_WORD_BYTES", 20_000)
    write_lines(Path("a.txt"), TEXTS)
    with pytest.raises(TopicmillError, match="the vocabulary does not fit in memory"):
        pack(["a.txt"], memory_bytes=0)


def compute_reference_fingerprint(corpus, segment_bytes):
    def hash_array(array):
        content = b"" if array is None else array.tobytes()
        if len(content) > segment_bytes:
            starts = range(0, len(content), segment_bytes)
            content = b"".join(hashlib.sha256(content[i:][:segment_bytes]).digest() for i in starts)
        return hashlib.sha256(content).digest()

    digests = [hashlib.sha256(join_lines(corpus.read_words())).digest()]
    digests += map(hash_array, corpus.read_documents([range(corpus.n_documents)]))
    return hashlib.sha256(b"text" + b"".join(digests)).hexdigest()


@pytest.mark.parametrize("segment_bytes", [512, writer.SEGMENT_BYTES])
def test_the_fingerprint_matches_its_definition(monkeypatch, segment_bytes):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", segment_bytes)
    pack([write_lines(Path("a.txt"), TEXTS)], ranks=3)
    corpus = PackedCorpus(Path("out.h5"))
    assert corpus.fingerprint == compute_reference_fingerprint(corpus, segment_bytes)


def test_direct_reads_match_hdf5_and_detect_corruption(monkeypatch):
    monkeypatch.setattr(hdf5, "CHUNK_LENGTH", 5001)  # HDF5 verifies the chunks' own checksums
    content = pack([write_lines(Path("a.txt"), TEXTS * 10)], ranks=2)
    corpus = PackedCorpus(Path("out.h5"))
    with h5py.File("out.h5") as file:
        starts, words = (file["modalities/text"][name] for name in ("starts", "words"))
        chunk_offset = words.id.get_chunk_info(2).byte_offset
        starts, words = starts[:], words[:]
    monkeypatch.setattr(h5py, "File", None)
    for worker in range(3):
        (ranges,) = corpus.get_worker_blocks(worker, 3, 1)
        expected = [words[starts[span.start] : starts[span.stop]] for span in ranges]
        assert np.array_equal(corpus.read_documents(ranges).words, np.concatenate(expected))
    for offset in range(chunk_offset, chunk_offset + 20_000, 4000):
        Path("out.h5").write_bytes(content[:offset] + b"\xff\xff" + content[offset + 2 :])
        with pytest.raises(CorruptFileError, match="checksum mismatch"):
            corpus.read_documents([range(corpus.n_documents)])


def interrupt_packing(monkeypatch, task, batch_count=9):
    """Call `task`, and interrupt it when it parses its batch number `batch_count`."""
    parse_group, calls = CorpusReader.parse_group, []

    def parse_or_interrupt(reader, group):
        calls.append(group)
        if len(calls) >= batch_count:
            raise KeyboardInterrupt
        return parse_group(reader, group)

    with monkeypatch.context() as patch:
        patch.setattr(CorpusReader, "parse_group", parse_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            task()
    (journal,) = Path().rglob("*.journal")
    return journal


@pytest.mark.parametrize(
    ("damage", "ranks", "reused_count"), [(None, 1, 7), (None, 3, 7), ("cut", 2, 6), ("bit", 1, 0)]
)
def test_resume_reuses_intact_batches(monkeypatch, tokenized_keys, damage, ranks, reused_count):
    Path("a.txt.gz").write_bytes(gzip.compress(join_lines(TEXTS[:50])))
    inputs = ["a.txt.gz", write_lines(Path("b.txt"), TEXTS)]
    expected, all_keys = pack(inputs, "expected.h5"), sorted(tokenized_keys)
    journal = interrupt_packing(monkeypatch, lambda: pack(inputs))
    assert journal.parent.stat().st_mode & 0o077 == 0
    content = journal.read_bytes()
    flipped = content[:99] + bytes([content[99] ^ 1]) + content[100:]
    journal.write_bytes({None: content, "cut": content[:-9], "bit": flipped}[damage])
    tokenized_keys.clear()
    assert pack(inputs, ranks=ranks, resume=True) == expected
    assert sorted(tokenized_keys) == all_keys[reused_count:]


@pytest.mark.parametrize("change", ["content", "input setting", "tokenizer", "no resume", "filter"])
def test_resume_detects_changes(monkeypatch, tokenized_keys, change):
    status = (source := write_lines(Path("a.jsonl"), RECORDS * 2)).stat()
    interrupt_packing(monkeypatch, lambda: pack([source]))
    if change == "content":  # with the same size and modification time
        source.write_text(source.read_text().replace("t1w", "x1w"))
        os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    options = {
        "input setting": {"input_settings": {"modality": ["tag"]}},
        "tokenizer": {"text": {"pretokenized": True}},
        "filter": {"text": {"min_df": 4}},
    }.get(change, {})
    tokenized_keys.clear()
    messages = []
    resumed = pack([source], resume=change != "no resume", report=messages.append, **options)
    assert ((0, 0) in tokenized_keys) == (change != "filter")
    assert resumed == pack([source], **options)
    expected = {"no resume": [], "filter": ["Resuming"]}.get(change, ["The"])
    assert [message.split()[0] for message in messages] == expected


def test_two_jobs_cannot_pack_to_one_output():
    with open_workspace(Path("out.h5")) as workspace:
        with pytest.raises(TopicmillError, match="another job is packing"):
            pack([write_lines(Path("a.txt"), TEXTS)])
        assert workspace.directory.exists()


@pytest.mark.parametrize("is_input_packed", [False, True])
def test_train_resumes_or_removes_unfinished_packing(monkeypatch, capsys, is_input_packed):
    pack([source := write_lines(Path("a.txt"), TEXTS * 2)])
    interrupt_packing(monkeypatch, lambda: train_model(source, Path("run"), **QUICK))
    train_model("out.h5" if is_input_packed else source, Path("run"), resume=True, **QUICK)
    assert ("Resuming packing after 7" in capsys.readouterr().err) != is_input_packed
    assert Path("run/corpus.h5").read_bytes() == Path("out.h5").read_bytes()
    assert not list(Path("run").glob(".*"))


def test_a_run_without_a_snapshot_reuses_its_corpus(monkeypatch):
    source, calls = write_lines(Path("a.txt"), TEXTS), []
    monkeypatch.setattr(job, "pack_corpus", lambda *a: calls.append(a) or packing.pack_corpus(*a))
    monkeypatch.setattr(TrainingLoop, "__init__", lambda *_, **__: sys.exit())
    for options, call_count in ({"min_df": 3}, 1), ({}, 1), ({"min_df": 4}, 2):
        with pytest.raises(SystemExit):
            train_model(source, Path("run"), resume=True, **options, **QUICK)
        assert len(calls) == call_count


def test_a_killed_command_resumes_on_mpi_ranks():
    program = """
import os, signal
from topicmill.cli.main import main
from topicmill.corpus.packed import writer
writer._fill_regions = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
main()
"""
    write_lines(Path("a.jsonl"), RECORDS)
    arguments = "pack", "a.jsonl", "-o", "out.h5", "--resume", "--memory", "1G"
    killed = subprocess.run([sys.executable, "-c", program, *arguments], timeout=120, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert "Resuming packing after 1 " in run_cli(*arguments, ranks=2).stderr
    assert sorted(os.listdir()) == ["a.jsonl", "out.h5"]  # noqa: PTH208
    assert Path("out.h5").read_bytes() == pack(["a.jsonl"], "expected.h5")
