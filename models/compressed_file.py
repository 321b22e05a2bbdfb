"""Reading a model file that may be compressed, or be a member of a ZIP archive."""

import re
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from topicmill.common.files import translate_write_errors
from topicmill.corpus.readers.archives import list_members
from topicmill.corpus.readers.lines import BATCH_BYTES, InputFile, strip_compression_suffix
from topicmill.models.model_file import MODEL_NAME

ZIP_MAGIC = b"PK\x03\x04", b"PK\x05\x06"  # the second starts an empty archive
MODEL_SUFFIXES = ".h5", ".bin", ".ftz", ".vec", ".txt"
_AUXILIARY_NAME = re.compile(r"readme|licen[cs]e")


class ModelInputFile(InputFile):
    """An input file whose content, in a ZIP archive, is the only member that is a model."""

    def _select_member(self, archive: zipfile.ZipFile) -> str:
        names = (info.filename for info in list_members(archive)[0])
        members = {name: PurePosixPath(name.lower()) for name in names}
        files = [name for name, path in members.items() if not _AUXILIARY_NAME.match(path.name)]
        models = [name for name in files if members[name].suffix in MODEL_SUFFIXES]
        candidates = [name for name in files if members[name].name == MODEL_NAME] or models or files
        if len(candidates) != 1:
            raise self.create_error(
                "",
                f"expected one model in this ZIP archive, found {len(candidates):,} candidates"
                f" {candidates[:5]}; extract the model and give its path",
            )
        return candidates[0]

    @contextmanager
    def open_binary(self) -> Iterator[Any]:
        with super().open_binary() as file:
            if not file.peek(4).startswith(ZIP_MAGIC):
                yield file
                return
            with (
                zipfile.ZipFile(file) as archive,
                archive.open(self._select_member(archive)) as member,
            ):
                yield member

    def read_header(self, size: int) -> tuple[bytes, str]:
        """Return the first `size` decompressed bytes, and the lower-case suffix of the content."""
        with self.open_binary() as file:
            name = file.name if isinstance(file, zipfile.ZipExtFile) else self.path.name
            return file.read(size), strip_compression_suffix(Path(name)).suffix.lower()

    def _read_chunks(self) -> Iterator[bytes]:
        with self.open_binary() as file:
            yield from iter(partial(file.read, BATCH_BYTES), b"")

    @contextmanager
    def extract(self) -> Iterator[Path]:
        """Yield a temporary, decompressed copy, for the formats that need random access."""
        with tempfile.TemporaryDirectory(prefix="topicmill-") as directory:
            copy_path = Path(directory, self.path.name)
            with translate_write_errors(copy_path), copy_path.open("wb") as copy:
                copy.writelines(self._read_chunks())
            yield copy_path
