"""Atomic file replacement, and the temporary files that it needs."""

import errno
import glob
import os
import secrets
import shutil
import socket
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from topicmill.common.errors import TopicmillError

_MAX_STEM_LENGTH = 50  # characters, so that a temporary name fits in 255 bytes


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError to a TopicmillError that reports a failure to write `path`."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise TopicmillError(f"{path}: cannot write: {cause}") from error


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_directory(directory: Path) -> None:
    """Make renames in `directory` durable, if its file system and permissions allow that."""
    try:
        _sync_path(directory)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES):
            raise


def copy_permissions(source: Path, target: Path) -> None:
    """Give `target` the group and mode of `source`, if that exists."""
    if source.exists():
        status = source.stat()
        with suppress(PermissionError):  # the user is not in that group
            os.chown(target, -1, status.st_gid)
        with suppress(PermissionError):  # FAT and SMB mounts have one mode for all files
            target.chmod(stat.S_IMODE(status.st_mode))


def _get_host_tag() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _is_owner_running(temporary: Path) -> bool:
    """A process on another host is assumed to be running."""
    host_tag, process_id, _ = temporary.suffixes[-2][1:].split("-")
    try:
        if host_tag == _get_host_tag():
            os.kill(int(process_id), 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _remove_path(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def remove_stale_temporaries(target: Path, is_locked: bool = False) -> None:
    """Remove the temporaries of `target` that killed processes left behind.

    If `is_locked`, the caller is the only writer of `target`, so all of them are stale.
    """
    stem = glob.escape(target.name[:_MAX_STEM_LENGTH])
    for path in target.parent.glob(f".{stem}.{'[0-9a-f]' * 8}-{'[0-9]' * 7}-{'[0-9a-f]' * 8}.tmp"):
        if is_locked or not _is_owner_running(path):
            _remove_path(path)


@contextmanager
def reserve_temporary_path(target: Path) -> Iterator[Path]:
    """Yield an unused hidden path beside `target`, and remove it on exit."""
    remove_stale_temporaries(target)
    owner = f"{_get_host_tag()}-{os.getpid():07d}-{secrets.token_hex(4)}"
    temporary = target.with_name(f".{target.name[:_MAX_STEM_LENGTH]}.{owner}.tmp")
    try:
        yield temporary
    finally:
        _remove_path(temporary)


@contextmanager
def write_atomically(path: Path, temporary_directory: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path to write, which then replaces `path` atomically and keeps its mode.

    It is beside `path`, or in `temporary_directory`, which must be on the same file system.
    """
    with translate_write_errors(path):
        if path.exists() and not path.is_file():  # renaming would replace even /dev/null
            raise TopicmillError(f"{path}: cannot write: not a regular file")
        target = path.resolve()
        with reserve_temporary_path(
            (temporary_directory or target.parent) / target.name
        ) as temporary:
            temporary.touch(0o600 if target.exists() else 0o666, exist_ok=False)
            yield temporary
            _sync_path(temporary)
            copy_permissions(target, temporary)
            temporary.replace(target)
            sync_directory(target.parent)
