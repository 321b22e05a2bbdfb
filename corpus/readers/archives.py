"""Listing and opening the members of directories and ZIP archives."""

import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath, PurePosixPath

from topicmill.corpus.readers.lines import InputFile

# Files that Spark, Hadoop, macOS and Windows write next to the data.
_METADATA_NAME = re.compile(
    r"_(SUCCESS|temporary|(common_|spark_)?metadata|(committed|started)_\w+)"
    r"|__MACOSX|Thumbs\.db|desktop\.ini"
)
# Maps a characteristic member name to the ZIP-based format that contains it.
_CONTAINER_MEMBERS = {
    "xl/workbook.xml": "xlsx",
    "xl/workbook.bin": "xlsx",
    "word/document.xml": "DOCX",
    "ppt/presentation.xml": "PPTX",
    "META-INF/container.xml": "EPUB",
    "META-INF/manifest.xml": "OpenDocument",
}


def get_skip_reason(relative_path: PurePath) -> str | None:
    """Return the summary category under which a non-document member is skipped, or None."""
    if any(part.startswith((".", "~$")) for part in relative_path.parts):
        return "hidden files"
    return "metadata files" if any(map(_METADATA_NAME.fullmatch, relative_path.parts)) else None


def detect_container_format(archive: zipfile.ZipFile) -> str | None:
    """Return `xlsx`, the name of another format that is stored as ZIP, or None."""
    names = set(archive.namelist())
    if "mimetype" in names:
        with archive.open("mimetype") as member:
            if b"opendocument.spreadsheet" in member.read(100):
                return "xlsx"
    return next(
        (format_name for name, format_name in _CONTAINER_MEMBERS.items() if name in names), None
    )


def list_members(archive: zipfile.ZipFile) -> tuple[list[zipfile.ZipInfo], list[str]]:
    """Return the members to read, in directory traversal order, and each skip reason."""
    members, skip_reasons = [], []
    for member in sorted(archive.infolist(), key=lambda info: PurePosixPath(info.filename)):
        if member.is_dir():
            continue
        if reason := get_skip_reason(PurePosixPath(member.filename)):
            skip_reasons.append(reason)
        else:
            members.append(member)
    return members, skip_reasons


def open_members(
    file: InputFile, archive: zipfile.ZipFile, members: list[zipfile.ZipInfo]
) -> Iterator[InputFile]:
    """Yield each member as a stream that is valid until the next. Nothing is extracted to disk."""
    for member in members:
        name = member.filename.lstrip("/")
        # Ids match those of the extracted directory, or of a compressed file for a single member.
        prefix = f"{file.id_prefix[:-1]}/" * bool(file.id_prefix) + f"{name}:"
        member_file = InputFile(file.path / name, file.encoding, prefix)
        if member.flag_bits & 1:
            raise member_file.create_error("", "is encrypted; extract the archive first")
        with member_file.translate_errors():
            stream = archive.open(member)
        with stream:
            id_prefix = prefix if len(members) > 1 else file.id_prefix
            yield replace(member_file, id_prefix=id_prefix, stream=stream)
