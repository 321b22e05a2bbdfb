"""The loggers that a job can report to, besides the standard `topicmill` logger."""

import logging
import sys
from contextlib import AbstractContextManager, suppress

from topicmill.ps.transport.watchdog import extend_timeout


def allow_paused_reader() -> AbstractContextManager[None]:
    """A pager or Ctrl-S blocks writes to standard error, which is not a hung worker."""
    return extend_timeout(float("inf"))


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Training continues if the pipe is closed, as after `| head`.
        with suppress(OSError), allow_paused_reader():
            print(record.getMessage(), file=sys.stderr, flush=True)


# Neither is in the logger hierarchy, so a program's logging configuration does not affect them.
SILENT_LOGGER = logging.Logger("topicmill.silent", logging.CRITICAL)
CONSOLE_LOGGER = logging.Logger("topicmill.console", logging.INFO)
CONSOLE_LOGGER.addHandler(_ConsoleHandler())
