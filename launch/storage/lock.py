"""Prevents two jobs from writing to the same run directory."""

import contextlib
import fcntl
import secrets
from collections.abc import Iterator
from pathlib import Path

from topicmill.common.errors import TopicmillError
from topicmill.common.files import translate_write_errors, write_atomically
from topicmill.launch.storage.job_record import JobRecordWriter


class RunDirectoryLock:
    """A file lock that rejects a second job, with an owner token as a fallback.

    Some cluster file systems have no locks, or only node-local ones. There, the second job writes
    its token to the owner file, and the first job stops at its next `check_ownership`.

    The locked file is never read, since SMB's mandatory locks forbid that. Testing the lock would
    reject a job that starts at that moment, so the holder publishes a job record for `status`.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.path, self._owner_path = directory / ".lock", directory / ".owner"
        self._token: str | None = None
        self.record_writer = JobRecordWriter(directory)

    @contextlib.contextmanager
    def acquire(self, is_run: bool = True) -> Iterator[None]:
        """Create and lock the directory. On exit, remove it if it is new and still empty."""
        if self._directory.is_file():
            raise TopicmillError(f"{self._directory}: is a file, but a run needs a directory")
        is_new = not self._directory.exists()
        with translate_write_errors(self._directory):
            self._directory.mkdir(parents=True, exist_ok=True)
            file = self.path.open("a")  # NFS locks only files that are open for writing
        with file:
            with contextlib.suppress(OSError):
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except (BlockingIOError, PermissionError):
                    message = f"{self._directory}: another job is writing this run"
                    raise TopicmillError(message) from None
            try:
                with self.record_writer.publish() if is_run else contextlib.nullcontext():
                    yield
            finally:
                with contextlib.suppress(OSError):
                    if not self.is_taken():
                        self._owner_path.unlink(missing_ok=True)
                        self.path.unlink()
                    file.close()  # NFS renames an open file instead of deleting it
                    if is_new:
                        self._directory.rmdir()

    def _read_owner_token(self) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return self._owner_path.read_text()
        return None

    def is_taken(self) -> bool:
        """Return whether the owner file contains another job's token."""
        return self._read_owner_token() not in (None, self._token)

    def take_ownership(self) -> None:
        """Write a new random token to the owner file, and publish that training begins."""
        self._token = secrets.token_hex(8)
        with write_atomically(self._owner_path) as temporary_path:
            temporary_path.write_text(self._token)
        self.record_writer.record.is_training = True
        self.record_writer.write()
        self.record_writer.remove_other_records()

    def check_ownership(self) -> None:
        """Raise unless this job still owns the directory. Call this before writing to it."""
        if self._read_owner_token() != self._token:
            cause = "another job has taken ownership of this run, or the directory was deleted"
            raise TopicmillError(f"{self._directory}: {cause}")
