"""Round trips through every input format, compression and table dialect."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import re
import subprocess
import unicodedata
from collections import Counter

import numpy as np
import polars as pl
import pytest
import xlsxwriter
import xopen
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import io as scipy_io
from scipy import sparse

from tests.conftest import build_command, generate_planted_texts, run_cli, train_model, write_lines
from topicmill import TopicmillError
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.corpus.packed.packing import pack_corpus
from topicmill.corpus.packed.summary import format_summary
from topicmill.corpus.readers import lines
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.text.settings import TextSettings

deterministic = settings(
    derandomize=True, deadline=None, max_examples=12, suppress_health_check=list(HealthCheck)
)
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": xopen.zstd.compress,
}


def pack_file(path, pretokenized=True, **input_settings):
    text = TextSettings(pretokenized=pretokenized)
    return pack_corpus([path], path.parent / "out.h5", InputSettings(**input_settings), text)


def read_documents(corpus, modality="text"):
    starts, words, *_ = corpus.read_documents(corpus.split_into_ranges(2), modality)
    vocabulary = corpus.read_words(modality)
    return [[vocabulary[w] for w in doc] for doc in np.split(words, starts[1:-1])]


def read_ids(corpus):
    return corpus.read_ids(range(corpus.n_documents)).decode_all()


def to_records(docs, separator=" "):
    return [{"id": f"00{n}", "text": separator.join(doc)} for n, doc in enumerate(docs)]


def to_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def to_table(docs):
    return [["id", "text"], *(row.values() for row in to_records(docs, "\n"))]


def to_xlsx(*sheets):
    with xlsxwriter.Workbook(data := io.BytesIO(), {"default_date_format": "d mmm yy"}) as book:
        for rows in sheets:
            sheet = book.add_worksheet()
            for r, row in enumerate(rows):
                for c, cell in enumerate(row):
                    (sheet.write_string if isinstance(cell, str) else sheet.write)(r, c, cell)
    return data.getvalue()


def to_parquet(rows):
    pl.DataFrame(rows).write_parquet(data := io.BytesIO())
    return data.getvalue()


def build_vocabulary(docs):
    return sorted({word for doc in docs for word in doc})


def count_word_ids(docs):
    return [Counter(map(build_vocabulary(docs).index, doc)) for doc in docs]


def format_pairs(bag):
    return " ".join(f"{word}:{count}" for word, count in bag.items())


def to_uci(docs):
    cells = [
        f"{d + 1} {w + 1} {n}" for d, bag in enumerate(count_word_ids(docs)) for w, n in bag.items()
    ]
    return "\n".join(map(str, [len(docs), len(build_vocabulary(docs)), len(cells), *cells]))


def to_matrix_market(docs):
    counts = [[doc.count(word) for word in build_vocabulary(docs)] for doc in docs]
    scipy_io.mmwrite(data := io.BytesIO(), sparse.csc_array(counts), symmetry="general")
    return data.getvalue()


def join_lines(items):
    return "".join(f"{item}\n" for item in items)


ORDERED_WRITERS = {
    "a.txt": lambda docs: join_lines(map(" ".join, docs)),
    "a.jsonl": lambda docs: join_lines(map(json.dumps, to_records(docs))),
    "a.json": lambda docs: json.dumps(to_records(docs), indent=1),
    "a.csv": lambda docs: to_csv(to_table(docs)),
    "a.tsv": lambda docs: to_csv(to_table(docs), delimiter="\t"),
    "a.xlsx": lambda docs: to_xlsx(to_table(docs)),
    "a.parquet": lambda docs: to_parquet(to_records(docs)),
    "a.mallet": lambda docs: join_lines(f"{row['id']} X {row['text']}" for row in to_records(docs)),
}
BAG_WRITERS = {
    "a.vw": lambda docs: join_lines(
        f"d{n} {format_pairs(Counter(doc))}" for n, doc in enumerate(docs)
    ),
    "docword.txt": to_uci,
    "a.mtx": to_matrix_market,
    "a.dat": lambda docs: join_lines(
        f"{len(bag)} {format_pairs(bag)}" for bag in count_word_ids(docs)
    ),
    "a.libsvm": lambda docs: join_lines(
        f"{n}\t{format_pairs(bag)}" for n, bag in enumerate(count_word_ids(docs))
    ),
}
WRITERS = ORDERED_WRITERS | BAG_WRITERS
WORD = st.text(st.characters(categories="LNPSM", exclude_characters=":|_"), min_size=1, max_size=6)
CORPUS = st.lists(st.lists(WORD, max_size=6), max_size=6).map(lambda docs: [["a", "b"], *docs])


def serialize(directory, name, docs):
    write_lines(directory / "vocab.txt", build_vocabulary(docs))
    content = WRITERS[name](docs)
    return content.encode() if isinstance(content, str) else content


@pytest.mark.parametrize("name", WRITERS)
@deterministic
@given(CORPUS, st.sampled_from(list(COMPRESSORS)), st.sampled_from([20, 1 << 22]))
def test_every_format_round_trips(tmp_path, monkeypatch, name, docs, suffix, batch_bytes):
    monkeypatch.setattr(lines, "BATCH_BYTES", batch_bytes)
    (path := tmp_path / f"{name}{suffix}").write_bytes(
        COMPRESSORS[suffix](serialize(tmp_path, name, docs))
    )
    corpus, order = pack_file(path), list if name in ORDERED_WRITERS else sorted
    assert list(map(order, read_documents(corpus))) == list(map(order, docs))
    if name in ORDERED_WRITERS and name != "a.txt":
        assert read_ids(corpus) == [row["id"] for row in to_records(docs)]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("suffix", ["", ".gz", ".zst"])
def test_corrupted_input_is_read_or_raises_topicmill_error(tmp_path, name, suffix):
    docs = [text.split() for text in generate_planted_texts(6, 8, seed=0)]
    original, rng = COMPRESSORS[suffix](serialize(tmp_path, name, docs)), np.random.default_rng(0)
    errors = []
    for trial in range(24):
        content, at = bytearray(original), int(rng.integers(len(original)))
        content[at : len(original) if trial % 3 == 0 else at + 2] = rng.bytes(trial % 3)
        (path := tmp_path / f"{name}{suffix}").write_bytes(content)
        try:
            pack_file(path)
        except TopicmillError as error:
            errors.append(str(error))
    assert errors
    assert all(message.startswith(str(path)) for message in errors)


CLEAN = [
    ["id", "text", "tags", "date"],
    ["007", 'Café "Müller", open;\nlate', "é", "2024-02-01"],
    ["008", "dogs " * 40_000, "b", "2024-03-25"],
]
FIELDS = {"modality": ["tags"], "date_field": "date", "pretokenized": False}


def replace_dates(*dates):
    return [CLEAN[0], *([*row[:3], date] for row, date in zip(CLEAN[1:], dates, strict=True))]


TABLE_VARIANTS = {
    "bom and lf": to_csv(CLEAN, lineterminator="\n").encode("utf-8-sig"),
    "utf-16 tabs": to_csv(CLEAN, delimiter="\t").encode("utf-16"),
    "semicolons": ("sep=;\n" + to_csv(CLEAN, delimiter=";")).encode(),
    "all quoted": to_csv(CLEAN, quoting=csv.QUOTE_ALL).encode(),
    "empty rows": to_csv([[], *CLEAN[:2], [], [""] * 4, CLEAN[2], [" "]]).encode(),
    "title": to_csv([["Text"], ["Exported, today", "", "", ""], [], *CLEAN]).encode(),
    "names": to_csv([[" ID", "Text ", "TAGS", "Date"], *CLEAN[1:]]).encode(),
    "another name": to_csv([["id", "Body", "tags", "date"], *CLEAN[1:]]).encode(),
    "index column": to_csv([["", *CLEAN[0]], *([n, *r] for n, r in enumerate(CLEAN[1:]))]).encode(),
    "two exports": to_csv([*CLEAN[:2], CLEAN[0], CLEAN[2]]).encode(),
    "decomposed": unicodedata.normalize("NFD", to_csv(CLEAN)).encode(),
    "day first": to_csv(replace_dates("01/02/2024", "25/3/24")).encode(),
    "month first": to_csv(replace_dates("2/1/2024 9:30 PM", "03-25-2024")).encode(),
    "dots": to_csv(replace_dates("1.2.2024", "2024.03.25")).encode(),
    "month names": to_csv(replace_dates("1 Feb 2024", "Monday, March 25th, 2024")).encode(),
    "timestamps": to_csv(replace_dates("2024-02-01T23:00:00Z", "20240325")).encode(),
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variants_produce_the_same_corpus(tmp_path, variant):
    (tmp_path / "clean.csv").write_bytes(to_csv(CLEAN).encode())
    clean = pack_file(tmp_path / "clean.csv", **FIELDS)
    assert read_documents(clean)[0] == ["café", "müller", "open", "late"]
    assert read_documents(clean, "date") == [["2024-02-01"], ["2024-03-25"]]
    (tmp_path / "a.CSV").write_bytes(TABLE_VARIANTS[variant])
    corpus = pack_file(tmp_path / "a.CSV", **FIELDS)
    assert (corpus.fingerprint, read_ids(corpus)) == (clean.fingerprint, ["007", "008"])


@pytest.mark.parametrize(
    ("dates", "order", "message"),
    [
        (("01/02/2024", "03/04/2024"), None, "1/2/2024 may have the day or the month first"),
        (("13/02/2024", "02/14/2024"), None, "mix two orders: 13/2/2024 and 2/14/2024"),
        (("13/02/2024", "01/02/2024"), "mdy", "--date-order mdy conflicts with the date 13/2/2024"),
        (("2024-02-01", "2024-02-30"), None, "line 4: field 'date' holds '2024-02-30', which"),
        (("45000", "soon"), None, "line 2: field 'date' holds '45000', which is not a date"),
    ],
)
def test_ambiguous_and_invalid_dates_are_rejected(tmp_path, dates, order, message):
    (path := tmp_path / "a.csv").write_text(to_csv(replace_dates(*dates)), newline="")
    with pytest.raises(TopicmillError, match=re.escape(message)):
        pack_file(path, date_field="date", date_order=order)


def test_columns_are_selected_by_name_or_number(tmp_path):
    path = write_lines(tmp_path / "a.csv", ['3,Big news,"it\'s, like, huge"', "4,Small,x"])
    corpus = pack_file(path, text_field="2,3", label_field="1")
    assert read_documents(corpus) == [["Big", "news", "it's,", "like,", "huge"], ["Small", "x"]]
    assert (read_documents(corpus, "1"), read_ids(corpus)) == ([["3"], ["4"]], ["1", "2"])
    write_lines(path, ["Body Text,tags", "a,\"['x', 'y z']\"", "b,p; q"])
    corpus = pack_file(path, text_field="body_text", modality=["tags"], list_separator=";")
    assert read_documents(corpus, "tags") == [["x", "y z"], ["p", "q"]]
    assert read_documents(pack_file(write_lines(path, ["text", "a, b; c"]))) == [["a,", "b;", "c"]]
    write_lines(path, ["id\ttext", '1\t"Hi" she said'])
    assert read_documents(pack_file(path, format="plain-tsv")) == [['"Hi"', "she", "said"]]


def test_data_row_is_not_detected_as_header(tmp_path):
    path = write_lines(tmp_path / "a.csv", [",kind,text", "0,text,cats", "1,image,dogs"])
    assert read_documents(pack_file(path)) == [["cats"], ["dogs"]]
    write_lines(path, ["1,cats", "2,dogs"])
    assert read_documents(pack_file(path, text_field="2")) == [["cats"], ["dogs"]]
    write_lines(path, [",0,1", "0,x,cats"])
    assert read_documents(pack_file(path, text_field="1")) == [["cats"]]
    write_lines(path, ["kind,words", "text,cats", "image,dogs"])
    with pytest.raises(TopicmillError, match=re.escape("among ['kind', 'words']")):
        pack_file(path)


def test_excel_utf16_export_is_detected_as_table(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(TABLE_VARIANTS["utf-16 tabs"])
    assert read_ids(pack_file(path)) == ["007", "008"]
    assert read_ids(pack_file(path, format="text")) == ["1", "2", "3", "4"]


def test_summary_reports_near_duplicate_labels(tmp_path):
    path = write_lines(tmp_path / "a.csv", ["text,kind", "a,Spam", "a,Spam", "b,spam.", "c,ham"])
    assert "distinct labels with similar spellings: 'Spam' and 'spam.'" in format_summary(
        pack_file(path, label_field="kind")
    )


def test_workbook_sheet_selection_and_cell_types(tmp_path):
    rows = [["A title"], [], ["id", "text", "date"], [7, "cats", datetime.date(2024, 2, 1)]]
    (path := tmp_path / "a.xlsx").write_bytes(to_xlsx([], [["Read me"]], rows))
    corpus = pack_file(path, date_field="date")
    assert (read_ids(corpus), read_documents(corpus, "date")) == (["7"], [["2024-02-01"]])
    path.write_bytes(to_xlsx([["text"], ["one"]], [["text"], ["two"]]))
    with pytest.raises(TopicmillError, match="select one with --sheet"):
        pack_file(path)
    assert read_documents(pack_file(path, sheet="sheet2")) == [["two"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("docword.txt", "2\n2\n3\n1 1 1\n2 2 1", "declares 3 entries, and it has 2"),
        ("docword.txt", "2\n2\n2\n2 1 1\n1 2 1", "document 1: its entries are out of order"),
        ("docword.txt", "2\n2\n1\n1 3 1", "line 4: has a word number that is not in"),
        ("docword.txt", "2\n2\n1\n3 1 1", "line 4: has no document from 1 to 2"),
        ("a.mm", "%%MatrixMarket\n2 2 1\n1 1", "line 3: not three numbers"),
        ("a.mm", "%%MatrixMarket real symmetric\n2 2 1\n2 1 1", "line 1: a symmetric matrix"),
        ("a.mm", "3 4 1\n1 1 1", "line 1: has 4 words, and"),
        ("a.ldac", "1 0:1\n2 1:1", "line 2: does not begin with its number of pairs, 1"),
        ("a.ldac", "1 0:1e9", "line 1: its weights sum to more than the limit"),
        ("a.libsvm", "d 0:1\nd 2:1", "line 2: '2:1' has a word number that is not in"),
        ("a.libsvm", "d 0:1 cat", "line 1: 'cat' is not number:count"),
    ],
)
def test_invalid_bag_of_words_files_are_rejected(tmp_path, name, content, message):
    write_lines(tmp_path / "vocab.txt", ["cat", "dog"])
    with pytest.raises(TopicmillError, match=re.escape(message)):
        pack_file(write_lines(tmp_path / name, [content]))


def test_vocabulary_may_end_with_unused_words(tmp_path):
    write_lines(tmp_path / "vocab.txt", ["cat", "dog", "spare"])
    bags = write_lines(tmp_path / "docword.txt", ["1", "2", "2", "1 1 2", "1 2 1"])
    assert read_documents(pack_file(bags)) == [["cat", "cat", "dog"]]


def test_numbered_vocabulary_with_transposed_matrix(tmp_path):
    words = write_lines(tmp_path / "words", ["3", "1\tdog\t5", "0\tcat\t2"])
    matrix = write_lines(tmp_path / "a.mm", ["2 3 2", "2 3 1", "1 1 2"])
    assert read_documents(pack_file(matrix, vocabulary=str(words))) == [["cat", "cat"], [], ["dog"]]


def test_glob_patterns_and_standard_input(tmp_path):
    (tmp_path / "in" / "deep").mkdir(parents=True)
    for name in "b.jsonl", "deep/a.jsonl":
        write_lines(tmp_path / "in" / name, [json.dumps({"id": name, "text": "cats"})])
    run_cli("pack", tmp_path / "in/**/*.jsonl", "-o", out := tmp_path / "a.h5")
    assert read_ids(PackedCorpus(out)) == ["b.jsonl", "deep/a.jsonl"]
    command = build_command("pack", "-", "--format", "csv", "-o", out, "--overwrite")
    subprocess.run(command, input=gzip.compress(b"text\ncats\ndogs\n"), check=True, timeout=100)
    assert read_documents(PackedCorpus(out)) == [["cats"], ["dogs"]]


def test_ranks_pack_the_same_corpus(tmp_path):
    rows = [
        {"id": n, "text": t, "tag": t[:2]} for n, t in enumerate(generate_planted_texts(900, 90, 0))
    ]
    source = write_lines(tmp_path / "a.jsonl", [*map(json.dumps, rows), ""] * 30)  # 4 batches
    results = [
        run_cli("pack", source, "-o", tmp_path / f"{n}.h5", "--modality", "tag", ranks=n)
        for n in (1, 3)
    ]
    one, three = (PackedCorpus(tmp_path / f"{n}.h5") for n in (1, 3))
    assert (one.fingerprint, read_ids(one), format_summary(one)) == (
        three.fingerprint,
        read_ids(three),
        format_summary(three),
    )
    assert "27,000 documents" in results[1].stderr
    assert "30 blank lines" in results[1].stderr
    with source.open("a") as file:
        file.write("{broken\n")
    failed = run_cli("pack", source, "-o", tmp_path / "bad.h5", ranks=3, ok=False)
    assert failed.stderr.count("line 27031: broken JSON") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1.h5", "3.h5", "a.jsonl"]


def test_dates_and_labels_affect_topics_only_as_modalities(tmp_path):
    rows = [
        [text, "x", f"{13 + n % 2}/01/2024"]
        for n, text in enumerate(generate_planted_texts(20, 20, 0))
    ]
    (path := tmp_path / "a.csv").write_text(to_csv([["text", "kind", "day"], *rows]))
    options = {"model": "plsa", "passes": 2, "label_field": "kind", "date_field": "day"}
    assert list(train_model(path, tmp_path / "a", **options).encoders) == ["text"]
    model = train_model(path, tmp_path / "b", modality=["day"], **options)
    assert model.encoders["day"].words == ["2024-01-13", "2024-01-14"]
    path.write_text("text,day\nt0w0,13/1/24\nt0w0,01/02/2024\n")
    assert "3 tokens, 1 more tokens outside" in run_cli("infer", tmp_path / "b", path).stderr
