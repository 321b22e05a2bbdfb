"""The temporary directory through which the ranks of a packing job exchange data.

Its files are pickles, which is safe because only the user can access the directory.
"""

import fcntl
import os
import pickle
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from topicmill.common.communicator import SINGLE_PROCESS, Communicator
from topicmill.common.errors import TopicmillError
from topicmill.common.files import translate_write_errors
from topicmill.common.threads import map_in_order

T = TypeVar("T")
R = TypeVar("R")
_LOCK_NAME, _FAILURE_NAME = "lock", "failed"
JOURNAL_SUFFIX = ".journal"  # of the files that outlast a killed job


class Record(NamedTuple):
    """The location of a pickle. Other hosts can read it once its file is closed."""

    path: str
    offset: int
    size: int

    def load(self) -> Any:
        with Path(self.path).open("rb") as file:
            file.seek(self.offset)
            return pickle.load(file)


def append_record(file: BinaryIO, value: object) -> Record:
    offset = file.tell()
    pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
    return Record(file.name, offset, file.tell() - offset)


def assign_ranks(sizes: Sequence[int], rank_count: int) -> np.ndarray:
    """Return each item's rank. The ranks get consecutive items of about equal total size."""
    weights = np.maximum(np.array(sizes, np.float64), 1)
    return ((weights.cumsum() - weights / 2) * rank_count / max(weights.sum(), 1)).astype(np.int64)


class _CancelledError(Exception):
    """Another rank has failed, and will report its error."""


@dataclass(frozen=True)
class Workspace:
    """One rank's view of the directory, with the resources that the rank may use."""

    output: Path
    directory: Path  # of this job's files; its parent has the journals
    identity: str  # a digest of the input, which begins the names of its journals
    old_journals: dict[Path, int]  # those of killed jobs, with their sizes
    communicator: Communicator
    thread_count: int

    def create_file(self, prefix: str) -> BinaryIO:
        return (self.directory / f"{prefix}-{secrets.token_hex(8)}").open("xb")

    def create_journal(self, tag: str) -> BinaryIO:
        name = f"{self.identity}-{tag}-{secrets.token_hex(8)}{JOURNAL_SUFFIX}"
        return (self.directory.parent / name).open("xb")

    def get_old_journals(self, tag: str) -> dict[Path, int]:
        return {path: size for path, size in self.old_journals.items() if f"-{tag}-" in path.name}

    def get_share(self, items: Sequence[T], sizes: Sequence[int]) -> list[T]:
        """Return the consecutive `items` that this rank processes."""
        ranks = assign_ranks(sizes, self.communicator.size)
        return [items[index] for index in np.flatnonzero(ranks == self.communicator.rank).tolist()]

    def check_other_ranks(self) -> None:
        """End the current task of `run_on_all` if that of another rank has failed."""
        if self.communicator.size > 1 and (self.directory / _FAILURE_NAME).exists():
            raise _CancelledError

    def map_in_order(self, task: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Like `map`, on this rank's threads. Call it within `run_on_all` or `run_on_root`."""
        for result in map_in_order(task, items, self.thread_count):
            self.check_other_ranks()
            yield result

    def _run_task(self, task: Callable[[], T]) -> Any:
        try:
            with translate_write_errors(self.output):
                return task()
        except _CancelledError:
            return None
        except TopicmillError:
            with suppress(OSError):
                (self.directory / _FAILURE_NAME).touch()
            raise

    def run_on_all(self, task: Callable[[], T]) -> list[T]:
        return self.communicator.run_on_all(lambda: self._run_task(task))

    def run_on_root(self, task: Callable[[], T]) -> T:
        return self.communicator.run_on_root(lambda: self._run_task(task))


def _get_directory(output: Path) -> Path:
    target = output.resolve()
    checksum = zlib.crc32(os.fsencode(target.name))  # the name may be too long to keep
    return target.with_name(f".{target.name[:50]}.{checksum:08x}.packing")


def remove_workspace(output: Path) -> None:
    """Remove what a killed job that packed `output` left. No job may be packing it."""
    shutil.rmtree(_get_directory(output), ignore_errors=True)


@contextmanager
def _lock_directory(output: Path) -> Iterator[Path]:
    directory = _get_directory(output)
    directory.mkdir(0o700, exist_ok=True)
    with (directory / _LOCK_NAME).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise TopicmillError(f"{output}: another job is packing this file") from None
        except OSError:  # the file system has no locks
            pass
        yield directory


def _prepare_directory(directory: Path, resumed_identity: str | None) -> tuple[Path, bool]:
    """Remove all but the journals of `resumed_identity`.

    Return a new subdirectory, and whether other journals were removed.
    """
    subdirectory, has_other_journals = directory / secrets.token_hex(8), False
    earlier_paths = set(directory.iterdir()) - {directory / _LOCK_NAME}
    subdirectory.mkdir(0o700)
    # Some file systems map the user to another id, so a new entry gives the expected owner.
    if directory.lstat().st_uid != subdirectory.lstat().st_uid:
        raise TopicmillError(f"{directory}: belongs to another user; choose another output")
    for path in earlier_paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)  # NFS may keep a dead process's open files
        elif path.name.split("-")[0] != resumed_identity:
            has_other_journals |= path.suffix == JOURNAL_SUFFIX
            path.unlink()
    return subdirectory, has_other_journals


@contextmanager
def open_workspace(
    output: Path,
    communicator: Communicator = SINGLE_PROCESS,
    thread_count: int = 1,
    identity: str | None = None,
    resume: bool = False,
    report: Callable[[str], None] = lambda _: None,
) -> Iterator[Workspace]:
    """Yield a workspace beside `output`, and remove it on exit. Collective.

    If a signal ends the job, the journals stay for a job that has `resume` and the same `identity`.
    An input that cannot be read again has no `identity`.
    """
    locked_directory = None

    def create_directory() -> tuple[Path, dict[Path, int]]:
        nonlocal locked_directory
        with translate_write_errors(output):
            locked_directory = stack.enter_context(_lock_directory(output))
            path, is_outdated = _prepare_directory(locked_directory, identity if resume else None)
            journals = sorted(locked_directory.glob(f"*{JOURNAL_SUFFIX}"))
            sizes = {journal: journal.stat().st_size for journal in journals}
        if resume and is_outdated:
            report("The input or its settings have changed, so packing starts again.")
        return path, sizes

    keeps_journals = False
    try:
        with ExitStack() as stack:
            directory, old_journals = communicator.run_on_root(create_directory)
            try:
                yield Workspace(
                    output,
                    directory,
                    identity or "stream",
                    old_journals,
                    communicator,
                    thread_count,
                )
            except (KeyboardInterrupt, SystemExit):
                keeps_journals = identity is not None
                raise
    finally:  # after the lock file is closed, since NFS does not delete an open file
        if locked_directory:
            shutil.rmtree(directory if keeps_journals else locked_directory, ignore_errors=True)
