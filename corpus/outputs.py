"""The policy on output files: which paths may be written, and which format a suffix selects."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import xopen

from topicmill.common.errors import TopicmillError
from topicmill.common.files import write_atomically
from topicmill.corpus.formats.word_lists import find_word_list
from topicmill.corpus.readers.lines import COMPRESSION_SUFFIXES, STDIN, strip_compression_suffix
from topicmill.corpus.readers.reader import expand_patterns

_WRITER_ATTRIBUTE = "user.topicmill.writer"
_SUFFIX_ALIASES = {"ndjson": "jsonl", "pq": "parquet", "tab": "tsv", "hdf5": "h5", "htm": "html"}
_COMPRESSIBLE_FORMATS = {"csv", "tsv", "json", "jsonl", "html", "vec", "bin", "ftz"}
# Any other suffix, such as .txt or .out, leaves the format to the command.
_KNOWN_FORMATS = _COMPRESSIBLE_FORMATS | {
    "7z", "arrow", "avro", "db", "doc", "docx", "dta", "feather", "h5", "joblib", "jpg", "lz4",
    "mat", "mtx", "npy", "npz", "ods", "orc", "parquet", "pdf", "pickle", "pkl", "png", "rar",
    "rdata", "rds", "sav", "sqlite", "svg", "tar", "tgz", "toml", "xls", "xlsb", "xlsm", "xlsx",
    "xml", "yaml", "yml", "zip",
}  # fmt: skip


def choose_output_format(output: Path, formats: Collection[str]) -> str:
    """Return the entry of `formats` that the suffix of `output` selects, by default the first.

    Formats are named by their suffixes. The suffix of any other known format is an error.
    """
    if (suffix := output.suffix.lower().removeprefix(".")) in formats:
        return suffix
    suffix = strip_compression_suffix(output).suffix.lower().removeprefix(".")
    suffix = _SUFFIX_ALIASES.get(suffix, suffix)
    if suffix not in formats and suffix in _KNOWN_FORMATS:
        expected = " or ".join(f".{name}" for name in formats)
        raise TopicmillError(f"{output}: this output cannot be .{suffix}; expected {expected}")
    output_format = suffix if suffix in formats else next(iter(formats))
    if output.suffix.lower() in COMPRESSION_SUFFIXES and output_format not in _COMPRESSIBLE_FORMATS:
        raise TopicmillError(f"{output}: a .{output_format} output cannot be compressed")
    return output_format


def _list_input_files(inputs: Iterable[Path]) -> Iterator[Path]:
    """Expand patterns and directories, and add the vocabulary files that readers would find."""
    for pattern in inputs:
        with suppress(TopicmillError):  # a missing input is reported by its reader
            for path in expand_patterns([pattern]):
                if path == STDIN:
                    yield Path("/dev/stdin")  # the shell may have redirected it from a file
                elif path.is_dir():
                    yield from path.rglob("*")
                else:
                    yield from filter(None, [path, find_word_list(path)])


def _get_signature(path: Path, writer: str) -> bytes:
    """Return a value that identifies `writer`, and changes whenever the file is modified."""
    status = path.stat()
    return f"{writer} {status.st_size} {status.st_mtime_ns}".encode()


def _is_written_by(path: Path, writer: str) -> bool:
    with suppress(OSError, AttributeError):  # no extended attributes on this system
        return os.getxattr(path, _WRITER_ATTRIBUTE) == _get_signature(path, writer)
    return False


def check_output_path(
    output: Path, inputs: Iterable[Path], overwrite: bool, writer: str | None = None
) -> None:
    """Raise unless `output` may be written. Every command and the Python API call this.

    A file that `inputs` name or contain is never replaced. Any other existing file needs
    `overwrite`, unless `open_output` wrote it for the same `writer` and it is unchanged since.
    `inputs` is consumed only if `output` exists.
    """
    if not os.path.isfile(output):  # noqa: PTH113 (Path.is_file raises on EACCES)
        return
    for path in _list_input_files(inputs):
        with suppress(OSError):
            if output.samefile(path):
                raise TopicmillError(f"{output}: is also an input; choose another output")
    if not overwrite and not (writer and _is_written_by(output, writer)):
        raise TopicmillError(f"{output}: already exists; replace it with --overwrite")


@contextmanager
def open_output(output: Path, output_format: str, writer: str | None = None) -> Iterator[BinaryIO]:
    """Open a stream that replaces `output` atomically, compressed according to its suffix."""
    suffix = output.suffix.lower()
    with write_atomically(output) as temporary:
        if suffix in COMPRESSION_SUFFIXES and suffix != f".{output_format}":
            with xopen.xopen(temporary, "wb", threads=0, format=suffix[1:]) as stream:
                yield stream
        else:
            with temporary.open("wb") as stream:
                yield stream
        if writer:
            with suppress(OSError, AttributeError):
                os.setxattr(temporary, _WRITER_ATTRIBUTE, _get_signature(temporary, writer))
