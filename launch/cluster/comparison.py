"""Checks that all ranks have the same arguments and inputs, before any work starts."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from topicmill.common.errors import CollectiveError, TopicmillError
from topicmill.corpus.readers.in_memory import InMemoryDocuments
from topicmill.corpus.readers.lines import STDIN
from topicmill.corpus.readers.reader import expand_patterns
from topicmill.models.model_file import MODEL_NAME
from topicmill.ps.transport.base import Transport

_REQUIREMENT = "all ranks must have the same arguments and inputs"


@dataclass
class Invocation:
    """One rank's arguments and files, keyed by the names used in error messages."""

    arguments: dict[str, str] = field(default_factory=dict)
    files: dict[str, list[Path]] = field(default_factory=dict)  # a rank may omit a key
    has_stream: bool = False

    def add_arguments(self, values: Mapping[str, Any]) -> None:
        self.arguments |= {name: _serialize(value) for name, value in values.items()}

    def add_inputs(self, paths: Iterable[Path]) -> None:
        """Add files, directories, patterns and streams. A missing path maps to an empty list."""
        for path in paths:
            files = self.files[f"input {path}"] = []
            with suppress(TopicmillError, OSError):  # the command reports it, if all ranks agree
                for match in expand_patterns([path]):
                    if match != STDIN and match.is_dir():
                        files += sorted(filter(Path.is_file, match.rglob("*")))
                    elif match != STDIN and match.is_file():
                        files.append(match)
                    else:
                        self.has_stream = True

    def add_model(self, name: str, path: Path) -> None:
        """Add a model file, or the model file of a run directory."""
        self.files[name] = list(filter(_is_file, [path, path / MODEL_NAME]))

    def add_setting_files(self, values: Mapping[str, Any]) -> None:
        """Add each value that names a file. Rank 0 reads most of these, so others need not."""
        for value in values.values():
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, str | Path) and _is_file(Path(item)):
                    self.files[f"file {item}"] = [Path(item)]


def describe_command(arguments: list[str], values: Mapping[str, Any]) -> Invocation:
    """Return a command's Invocation. `values` holds its parsed parameters and config settings."""
    invocation, remaining = Invocation(), dict(values)
    invocation.add_arguments({f"argument {i}": value for i, value in enumerate(arguments, 1)})
    invocation.add_inputs(remaining.pop("inputs", None) or ())
    for path in filter(
        None, [remaining.pop("run", None), remaining.pop("initial_model_path", None)]
    ):
        invocation.add_model(f"model {path}", path)
    remaining.pop("output", None)
    invocation.add_setting_files(remaining)
    return invocation


def _is_file(path: Path) -> bool:
    with suppress(OSError):  # such as a query that is too long for a file name
        return path.is_file()
    return False


def _to_json(value: Any) -> Any:
    """Convert to a value that has no memory address and no hash-dependent order."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(map(_serialize, value))
    return type(value).__qualname__ if " at 0x" in str(value) else str(value)


_serialize = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=_to_json).encode


def _hash_values(values: Any) -> str:
    return hashlib.sha256(_serialize(values).encode(errors="surrogatepass")).hexdigest()[:12]


def _hash_metadata(files: list[Path]) -> str:
    with suppress(OSError):
        return _hash_values(
            [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files)]
        )
    return "unreadable"


def _describe_contents(files: list[Path]) -> str:
    digests, byte_count = [], 0
    for path in files:
        try:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
                byte_count += file.tell()
        except OSError as error:
            return f"unreadable ({error.strerror})"
    return f"{byte_count:,} bytes with checksum {_hash_values(digests)}" if files else "missing"


def _raise_difference(name: str, first: tuple[int, str], other: tuple[int, str]) -> NoReturn:
    descriptions = " but ".join(f"{value[:200]} on rank {rank}" for rank, value in (first, other))
    raise CollectiveError(f"the ranks differ: {name} is {descriptions}; {_REQUIREMENT}")


def _find_differences(
    rank_values: Sequence[Mapping[str, str]], default: str | None = None
) -> Iterator[tuple[str, tuple[int, str], tuple[int, str]]]:
    """Yield each name whose values differ, with two (rank, value) pairs.

    A rank that lacks a name has the value `default`, or is skipped if that is None.
    """
    for name in dict.fromkeys(name for values in rank_values for name in values):
        first, *others = (
            (rank, value)
            for rank, values in enumerate(rank_values)
            if (value := values.get(name, default)) is not None
        )
        if other := next((other for other in others if other[1] != first[1]), None):
            yield name, first, other


def compare_invocations(transport: Transport, invocation: Invocation) -> None:
    """Raise CollectiveError on every rank if two ranks' invocations differ. Collective.

    Files are read only if their metadata differs, so equal node-local copies are accepted.
    """

    def summarize() -> tuple[dict[str, str], dict[str, str], bool]:
        metadata = {name: _hash_metadata(files) for name, files in invocation.files.items()}
        return invocation.arguments, metadata, invocation.has_stream

    arguments, metadata, has_stream = zip(*transport.gather_results(summarize), strict=True)
    transport.reads_stream = any(has_stream)
    for difference in _find_differences(arguments, "not specified"):
        _raise_difference(*difference)
    if names := [name for name, _, _ in _find_differences(metadata)]:
        files = {name: invocation.files[name] for name in names if name in invocation.files}
        contents = transport.gather_results(
            lambda: {k: _describe_contents(files[k]) for k in files}
        )
        for difference in _find_differences(contents):
            _raise_difference(*difference)


class _DocumentHash:
    def __init__(self) -> None:
        self.document_count, self._hash = 0, hashlib.sha256()

    def add(self, document: Any) -> None:
        text = document if isinstance(document, str) else _serialize(document)
        self._hash.update(text.encode(errors="surrogatepass") + b"\xff")  # not a byte of UTF-8
        self.document_count += 1

    def describe(self) -> str:
        return f"{self.document_count:,} documents with checksum {self._hash.hexdigest()[:12]}"


def _describe_matrix(documents: InMemoryDocuments) -> str:
    matrix, digest = documents.items, hashlib.sha256(_hash_values(documents.columns).encode())
    for array in matrix.indptr, matrix.indices, matrix.data:
        digest.update(np.ascontiguousarray(array).data)
    return f"a matrix of shape {matrix.shape} with checksum {digest.hexdigest()[:12]}"


def compare_documents(transport: Transport, documents: InMemoryDocuments) -> None:
    """Check that every rank has rank 0's documents and labels, or no documents. Collective.

    An iterable can be read only once. Other ranks therefore consume theirs here, and rank 0's is
    wrapped so that it raises CollectiveError when packing exhausts it, before training starts.
    """

    def summarize() -> dict[str, str]:
        summary = {}
        if documents.columns is not None:
            summary["X"] = _describe_matrix(documents)
        elif transport.rank:
            document_hash = _DocumentHash()
            for document in documents.items:
                document_hash.add(document)
            if not document_hash.document_count:
                return {}
            summary["X"] = document_hash.describe()
        if documents.labels is None:
            return summary | {"y": "not specified"}
        labels = documents.labels = list(documents.labels)
        return summary | {"y": f"{len(labels):,} labels with checksum {_hash_values(labels)}"}

    def verify_at_end(items: Iterable[Any]) -> Iterator[Any]:
        document_hash = _DocumentHash()
        for document in items:
            document_hash.add(document)
            yield document
        for difference in _find_differences([{"X": document_hash.describe()}, *summaries[1:]]):
            _raise_difference(*difference)

    summaries = transport.gather_results(summarize)
    for difference in _find_differences(summaries):
        _raise_difference(*difference)
    if transport.rank == 0 and documents.columns is None and any(summaries[1:]):
        documents.items = verify_at_end(documents.items)
