"""The exceptions for errors in the user's input or environment, as opposed to bugs."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any


class TopicmillError(Exception):
    """An invalid setting or input, or a failed file operation.

    The message is one line that names the file, the position in it, and the cause.
    """


class CorruptFileError(TopicmillError):
    """A file that topicmill wrote is missing or corrupt."""


class ReadError(TopicmillError):
    """The operating system failed to read a file, which may be intact. A retry may succeed."""


class CollectiveError(TopicmillError):
    """Raised on all ranks at once, so the job can shut down without an abort."""


@contextmanager
def reporting_read_errors(path: Path) -> Iterator[None]:
    """Convert an OSError to a ReadError that names `path`."""
    try:
        yield
    except OSError as error:
        raise ReadError(f"{path}: cannot read: {error.strerror or error}") from error


def import_optional_dependency(module: str, extra: str, feature: str) -> Any:
    """Import `module`, or raise an error that `feature` requires the package extra `extra`."""
    try:
        return import_module(module)
    except ImportError:
        raise TopicmillError(
            f"{feature} needs an extra: pip install 'topicmill[{extra}]'"
        ) from None
