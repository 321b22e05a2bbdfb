"""Process exit: the error message, the exit status, and flushing standard output."""

import io
import os
import sys
import traceback
from contextlib import suppress
from typing import Any, NoReturn

import click

from topicmill.common.errors import TopicmillError
from topicmill.common.threads import RUNNING_TASKS
from topicmill.launch.interrupts import TERMINATED_STATUS, Terminated
from topicmill.ps.transport.watchdog import JobTimeoutError


class _StandardOutput(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            error.filename = "standard output"
            raise


def buffer_standard_output() -> None:
    """Replace sys.stdout with a buffered writer, which retries after a short write.

    With PYTHONUNBUFFERED, the original stream silently drops the remaining bytes.
    """
    if (original := sys.__stdout__) and sys.stdout is original:
        sys.stdout = io.TextIOWrapper(
            io.BufferedWriter(_StandardOutput(original.fileno(), "w", closefd=False)),
            original.encoding,
            original.errors,
            line_buffering=original.line_buffering or original.write_through,
        )


def describe_failure(error: BaseException) -> tuple[str, int]:
    """Return the message to print, which may be empty, and the exit status."""
    match error:
        case click.exceptions.NoArgsIsHelpError():
            return error.format_message(), error.exit_code
        case click.ClickException():
            return f"topicmill: {' '.join(error.format_message().split())}", error.exit_code
        case click.Abort() | KeyboardInterrupt():
            return "topicmill: interrupted", 130
        case Terminated():
            return "topicmill: terminated", TERMINATED_STATUS
        case SystemExit(code=int(status)):
            return "", status
        case JobTimeoutError():
            return f"topicmill: {error}", os.EX_TEMPFAIL
        case TopicmillError():
            return f"topicmill: {error}", 1
        case MemoryError():
            return f"topicmill: out of memory: {error}", 1
        case BrokenPipeError():  # as after `| head`
            return "", 1
        case OSError():
            location = f"{error.filename}: " if error.filename else ""
            return f"topicmill: {location}{error.strerror or error}", 1
    return "".join(traceback.format_exception(error)).rstrip(), 1


def exit_process(status: int) -> NoReturn:
    for stream in sys.stdout, sys.stderr:
        try:
            if stream:
                stream.flush()
        except OSError:  # or the interpreter would flush again, print a traceback and exit 120
            with suppress(OSError):
                stream.close()
    if status and RUNNING_TASKS:  # interpreter shutdown can deadlock or crash while they run
        os._exit(status)
    sys.exit(status)
