"""Compressed model files, and exports of words that contain a format's separators."""

import bz2
import gzip
import io
import lzma
import tarfile
import tempfile
import zipfile

import numpy as np
import pytest
import xopen

import topicmill
from topicmill.analysis.export import fasttext as fasttext_export
from topicmill.analysis.export.spaced_words import UNICODE_SEPARATORS, escape_separators
from topicmill.common.errors import TopicmillError
from topicmill.models.fasttext.settings import QuantizeSettings

WORDS = ["new york", "new_york", "new\tyork", "line\nbreak", "no\xa0break", "city"]
STATE = b"#doc source pos typeindex type topic\n#alpha : 1 1\n#beta : 0.1\n0 a 0 0 city 1\n"


def fit_vectors(words):
    return topicmill.FastText(dim=4, min_count=1, threads=1, bucket=50, t=0).fit([words] * 20)


def export_bytes(write, model, *arguments):
    write(model, file := io.BytesIO(), *arguments)
    return file.getvalue()


def load_bytes(path, content):
    path.write_bytes(content)
    return topicmill.load(path)


def zip_members(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


@pytest.fixture(scope="module")
def estimator():
    return fit_vectors(WORDS)


@pytest.fixture(scope="module")
def contents(estimator, tmp_path_factory):
    model = estimator.model_
    estimator.save(path := tmp_path_factory.mktemp("interchange") / "model.h5")
    return {
        "a.h5": path.read_bytes(),
        "a.bin": export_bytes(fasttext_export.write_bin, model),
        "a.ftz": export_bytes(fasttext_export.write_ftz, model, QuantizeSettings()),
        "a.vec": export_bytes(fasttext_export.write_vec, model),
        "state": STATE,
    }


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zst", ".zip"])
def test_a_compressed_model_equals_the_plain_one(contents, suffix, tmp_path, monkeypatch):
    (temporary_directory := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    for name, content in contents.items():
        path = tmp_path / f"{name}{suffix}"
        if suffix == ".zip":
            extras = {"d/": b"", "README.txt": b"text", f"__MACOSX/d/._{name}": b"\0"}
            path.write_bytes(zip_members(extras | {f"d/{name}": content}))
        else:
            with xopen.xopen(path, "wb", threads=0) as file:
                file.write(content)
        actual, expected = topicmill.load(path), load_bytes(tmp_path / name, content)
        assert (actual.path, actual.vocabulary) == (path, expected.vocabulary)
        if name != "state":
            assert np.array_equal(actual.word_vectors(WORDS), expected.word_vectors(WORDS))
    assert list(temporary_directory.iterdir()) == []


def test_an_unusable_archive_is_named_with_its_cause(contents, tmp_path):
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.vec"))
    for name, content, cause in [
        ("two.zip", zip_members({"a.bin": b"", "a.vec": b""}), "found 2 .*a.bin.*a.vec"),
        ("empty.zip", zip_members({}), "found 0"),
        ("cut.zip", zip_members({"a.vec": contents["a.vec"]})[:-30], "(?i:zip)"),
        ("cut.bin.xz", lzma.compress(contents["a.bin"])[:-30], "compressed data"),
        ("cut.bin.bz2", bz2.compress(contents["a.bin"][:-30]), "truncated"),
        ("cut.h5.gz", gzip.compress(contents["a.h5"][:-300]), "damaged"),
        ("notes.gz", gzip.compress(b"some notes"), "is not a model"),
        ("a.tgz", tar.getvalue(), "tar archive; extract"),
        ("a.vec.7z", b"7z\xbc\xaf\x27\x1c", "7z archive; extract"),
    ]:
        with pytest.raises(TopicmillError, match=f"^{tmp_path / name}: .*{cause}"):
            load_bytes(tmp_path / name, content)


def test_vec_escapes_separators_and_keeps_words_distinct(estimator, contents, tmp_path):
    model, loaded = estimator.model_, load_bytes(tmp_path / "a.vec", contents["a.vec"])
    renamed = dict(zip(model.vocabulary, loaded.vocabulary, strict=True))
    assert {renamed["new york"], renamed["new\tyork"]} == {"new_york_", "new_york__"}
    assert [renamed[word] for word in WORDS[3:5]] == ["line_break", "no\xa0break"]
    assert renamed["new_york"] == "new_york"
    assert np.allclose(loaded.word_vectors(renamed.values()), model.word_vectors(renamed))
    escaped = escape_separators(["", "a\0b", "a\xa0c"], UNICODE_SEPARATORS)
    assert escaped.to_list() == ["_", "a_b", "a_c"]


def test_binary_formats_keep_spaces_and_refuse_nul(estimator, contents, tmp_path):
    for name in "a.bin", "a.ftz":
        loaded = load_bytes(tmp_path / name, contents[name])
        assert loaded.vocabulary == estimator.model_.vocabulary
        assert np.allclose(loaded.word_vectors(WORDS), estimator.model_.word_vectors(WORDS))
    with pytest.raises(TopicmillError, match=r"'a\\x00b' contains a NUL"):
        export_bytes(fasttext_export.write_bin, fit_vectors(["a\0b", "city"]).model_)
