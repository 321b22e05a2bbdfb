"""Opening and decoding an input file, and reading it in blocks of complete lines."""

import codecs
import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xopen

from topicmill.common.errors import TopicmillError
from topicmill.corpus.formats.signatures import describe_unsupported, detect_binary_format
from topicmill.corpus.tokens import Batch
from topicmill.kernels.text.strings import Strings

BATCH_BYTES = 1 << 22
MAX_DOCUMENT_BYTES = 1 << 28
HEAD_BYTES = 1 << 16  # the prefix that format detection examines
STDIN = Path("-")
COMPRESSION_SUFFIXES = ".gz", ".bz2", ".xz", ".zst"


def strip_compression_suffix(path: Path) -> Path:
    """Return `path` without a final suffix such as `.gz`."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path


class PendingBatch(NamedTuple):
    """Consecutive documents that are not yet parsed. Any thread or rank can parse them."""

    size: int  # approximate, in bytes; 0 if there are no documents
    parse: Callable[[], Batch]  # picklable
    column_names: Sequence[str] = ()  # if the documents are rows of a table

    @classmethod
    def from_batch(cls, size: int, batch: Batch) -> "PendingBatch":
        return cls(size, partial(Batch.concatenate, [batch]))


class _PrefixedStream(io.RawIOBase):
    """Replays the bytes that were read from a stream that cannot seek, and then continues it."""

    def __init__(self, prefix: bytes, stream: Any) -> None:
        self._prefix, self._stream = io.BytesIO(prefix), stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._prefix.readinto(buffer) or self._stream.readinto(buffer)


def is_plain_file(stream: Any) -> bool:
    """Return whether `stream` reads an uncompressed regular file, in which seeking is cheap."""
    return isinstance(getattr(stream, "raw", None), io.FileIO) and stream.seekable()


def _has_cr_line_ends(utf8: bytes) -> bool:
    """Return whether bare CRs terminate lines. If LFs are more frequent, CRs are whitespace."""
    utf8 = utf8[: utf8.find(b"\n", HEAD_BYTES) + 1 or None]
    if b"\r" not in utf8:
        return False
    return utf8.count(b"\r") - utf8.count(b"\r\n") - utf8.count(b"\r\r\n") > utf8.count(b"\n")


def _normalize_line_ends(utf8: bytes, has_cr_line_ends: bool) -> bytes:
    if b"\r" not in utf8:
        return utf8
    utf8 = utf8.replace(b"\r\n", b"\n")
    if has_cr_line_ends or b"\r" not in utf8:
        return utf8.replace(b"\r", b"\n")
    return utf8.replace(b"\r\n", b"\n").replace(b"\r", b" ")  # CR CR LF is one line end


@dataclass(frozen=True)
class InputFile:
    path: Path
    encoding: str = "utf-8"
    id_prefix: str = ""  # for the ids that are generated from line or record numbers
    stream: Any = None  # if set, it is read once instead of `path`, and the caller closes it
    head: bytes = b""  # the first bytes, which `open_with_head` sets

    def __str__(self) -> str:
        return "standard input" if self.path == STDIN else str(self.path)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"stream": None, "head": b""}

    def create_error(self, location: str, cause: object) -> TopicmillError:
        return TopicmillError(f"{self}, {location}: {cause}" if location else f"{self}: {cause}")

    def make_ids(self, numbers: Iterable[int]) -> Strings:
        return Strings.from_iterable([f"{self.id_prefix}{number}" for number in numbers])

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise errors of I/O and decompression as TopicmillError."""
        try:
            yield
        except (TopicmillError, MemoryError):
            raise
        except Exception as error:  # each decompressor has different exception types
            cause = getattr(error, "strerror", None) or f"damaged compressed data: {error}"
            raise self.create_error("", cause) from error

    def _open_stream(self, stack: ExitStack) -> Any:
        if self.head:  # already decompressed
            return self.stream
        raw_stream = self.stream or stack.enter_context(
            sys.stdin.buffer if self.path == STDIN else self.path.open("rb")
        )
        return stack.enter_context(xopen.xopen(raw_stream, "rb", threads=0))

    @contextmanager
    def open_binary(self) -> Iterator[Any]:
        """Yield a binary stream of the content, decompressed if necessary."""
        with self.translate_errors(), ExitStack() as stack:
            yield self._open_stream(stack)

    @contextmanager
    def open_with_head(self) -> Iterator["InputFile"]:
        """Yield a copy that has `head` and still reads from the first byte, even from a pipe."""
        with ExitStack() as stack:
            with self.translate_errors():
                stream = self._open_stream(stack)
                if len(head := stream.read(HEAD_BYTES)) < HEAD_BYTES:
                    stream = io.BytesIO(head)
                elif is_plain_file(stream):
                    stream.seek(-len(head), io.SEEK_CUR)
                else:
                    stream = io.BufferedReader(_PrefixedStream(head, stream))
            yield replace(self, stream=stream, head=head)

    @property
    def is_head_truncated(self) -> bool:
        return len(self.head) == HEAD_BYTES

    def _choose_codec(self, head: bytes) -> str:
        detected = json.detect_encoding(head[:4])  # only a byte-order mark is trusted, not a guess
        return detected if detected in ("utf-8-sig", "utf-16", "utf-32") else self.encoding

    def decode_head(self) -> str:
        """Return `head` as text with \\n line ends. The reader reports undecodable bytes."""
        utf8 = self.head.decode(self._choose_codec(self.head), "replace").encode(errors="replace")
        return _normalize_line_ends(utf8, _has_cr_line_ends(utf8)).decode()

    @property
    def encoding_message(self) -> str:
        return f"not {self.encoding} text; if it is text, specify its encoding with --encoding"

    def read_chunks(self) -> Iterator[bytes]:
        """Yield the content transcoded to UTF-8. The caller must check for invalid bytes."""
        with self.open_binary() as file:
            first_chunk = file.read(BATCH_BYTES)
            codec = self._choose_codec(first_chunk)
            is_wide = codec.startswith(("utf-16", "utf-32"))
            if not is_wide and (name := detect_binary_format(first_chunk[:HEAD_BYTES])):
                raise self.create_error("", describe_unsupported(name))
            chunks: Iterator[bytes] = filter(None, [first_chunk])
            chunks = chain(chunks, iter(partial(file.read, BATCH_BYTES), b""))
            if codec != "utf-8":  # invalid bytes are kept, so that errors can name their line
                texts = codecs.iterdecode(chunks, codec, "surrogateescape")
                chunks = codecs.iterencode(texts, "utf-8", "surrogateescape")
            try:
                yield from chunks
            except UnicodeError as error:
                raise self.create_error("", self.encoding_message) from error

    def read_document(self) -> bytes:
        """Return the concatenated `read_chunks`, for a file that is one document."""
        content = bytearray()
        for chunk in self.read_chunks():
            content += chunk
            if len(content) > MAX_DOCUMENT_BYTES:
                raise self.create_error("", format_size_limit_message())
        return bytes(content)

    def read_blocks(self) -> Iterator["LineBlock"]:
        """Yield blocks of complete lines, with every line ending normalized to \\n."""
        pending, size, line = list[bytes](), 0, 1
        has_cr_line_ends = None  # determined from the first block
        for chunk in chain(self.read_chunks(), [b""]):
            end = chunk.rfind(b"\n") + 1
            if not end and has_cr_line_ends is not False:
                end = chunk.rstrip(b"\r").rfind(b"\r") + 1
            if size + (chunk.find(b"\n") + 1 or end or len(chunk)) > MAX_DOCUMENT_BYTES:
                raise self.create_error(f"line {line}", format_size_limit_message())
            if end or (size and not chunk):
                utf8 = b"".join([*pending, memoryview(chunk)[:end]])
                if has_cr_line_ends is None:
                    has_cr_line_ends = _has_cr_line_ends(utf8)
                block = LineBlock.from_bytes(self, line, utf8, has_cr_line_ends)
                yield block
                pending, size, line = [], 0, line + count_newlines(block.raw_bytes)
            pending.append(chunk[end:])
            size += len(chunk) - end

    def has_addressable_lines(self) -> bool:
        """Return whether the blocks of `read_blocks` are byte ranges of the file that end at LF."""
        with self.open_binary() as stream:
            if not is_plain_file(stream):
                return False
            chunk = stream.read(BATCH_BYTES)
        first_lines = chunk[: chunk.rfind(b"\n") + 1]
        is_utf8 = self._choose_codec(chunk) in ("utf-8", "utf-8-sig")
        return is_utf8 and bool(first_lines) and not _has_cr_line_ends(first_lines)

    def read_range(self, start: int, stop: int) -> bytes:
        """Return the bytes from offset `start` to `stop` of an uncompressed file."""
        with self.translate_errors(), self.path.open("rb") as file:
            file.seek(start)
            content = file.read(stop - start)
        if len(content) < stop - start:
            raise self.create_error("", "was truncated while it was read")
        return content

    def read_lines(self) -> Iterator[str]:
        for block in self.read_blocks():
            yield from block.iterate_lines()


class LineBlock(NamedTuple):
    file: InputFile
    first_line: int
    raw_bytes: bytes

    @classmethod
    def from_bytes(
        cls, file: InputFile, first_line: int, utf8: bytes, has_cr_line_ends: bool = False
    ) -> "LineBlock":
        utf8 = _normalize_line_ends(utf8, has_cr_line_ends)
        return cls(file, first_line, utf8 if utf8.endswith(b"\n") else utf8 + b"\n")

    @property
    def size(self) -> int:
        return 0 if self.raw_bytes.isspace() else len(self.raw_bytes)

    def create_error(self, line: int, cause: object) -> TopicmillError:
        """Return an error for `line`, a zero-based index within the block."""
        return self.file.create_error(f"line {self.first_line + line}", cause)

    def _decode_lines(self, data: bytes, line_offset: int) -> str:
        """Decode `data`, which starts at line `line_offset` of the block. Reject NUL bytes."""
        if (offset := data.find(b"\0")) >= 0:
            cause = "binary data, not text (for UTF-16 without a BOM, use --encoding utf-16-le)"
            raise self.create_error(line_offset + data.count(b"\n", 0, offset), cause)
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            line = line_offset + data.count(b"\n", 0, error.start)
            raise self.create_error(line, self.file.encoding_message) from error

    def iterate_lines(self) -> Iterator[str]:
        return map(self._decode_lines, io.BytesIO(self.raw_bytes), count())

    def validate_utf8(self) -> bytes:
        self._decode_lines(self.raw_bytes, 0)
        return self.raw_bytes


@dataclass(frozen=True)
class BlockTask:
    """A `PendingBatch.parse` whose `parse_block` can also parse any other block of the file."""

    parse_block: Callable[[LineBlock], Batch]
    block: LineBlock

    def __call__(self) -> Batch:
        return self.parse_block(self.block)


def count_newlines(utf8: bytes) -> int:
    """Unlike `bytes.count`, this releases the GIL."""
    return int(np.count_nonzero(np.frombuffer(utf8, np.uint8) == ord("\n")))


def format_size_limit_message() -> str:
    return f"over the limit of {MAX_DOCUMENT_BYTES:,} bytes for a document"


def read_numbered_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield each line with its one-based number."""
    return enumerate(InputFile(path, encoding).read_lines(), 1)
