"""Timeouts that count ticks of the monitoring thread instead of wall-clock time.

A job therefore survives the suspension of all its processes, or of its host.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from topicmill.common.errors import TopicmillError

TICK_SECONDS = 0.5
MIN_CPU_SECONDS = 1e-3  # in one tick; a process that uses less is idle
IO_TIMEOUT_FACTOR = 10  # an fsync of a large file blocks for a long time without using CPU

_timeout_factors: list[float] = []  # one for each active `extend_timeout`, on any thread


class JobTimeoutError(TopicmillError):
    """A rank or a worker thread exceeded --timeout. The same job may succeed if it runs again."""


class Ticker:
    """Divides time into ticks of at least TICK_SECONDS. One thread polls it."""

    def __init__(self) -> None:
        self._last_tick = time.monotonic()

    def advance(self) -> bool:
        """Return whether a tick has elapsed, without blocking. Any longer gap is one tick."""
        if is_due := time.monotonic() - self._last_tick >= TICK_SECONDS:
            self._last_tick = time.monotonic()
        return is_due


@contextmanager
def extend_timeout(factor: float = IO_TIMEOUT_FACTOR) -> Iterator[None]:
    """Let this process be idle for `factor` times the timeout, around I/O that may block."""
    _timeout_factors.append(factor)
    try:
        yield
    finally:
        _timeout_factors.remove(factor)


class IdleTimer:
    """Measures how long the process's other threads have used no CPU. One thread calls it.

    A long kernel call or compilation uses CPU, and a thread that is blocked does not.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._cpu_seconds = 0.0

    def record_tick(self, polling_seconds: float = 0) -> None:
        """Count one tick. `polling_seconds` is the other threads' total CPU time spent polling."""
        cpu_seconds = time.process_time() - time.thread_time() - polling_seconds
        if cpu_seconds - self._cpu_seconds > MIN_CPU_SECONDS:
            self.seconds = 0
        else:
            self.seconds += TICK_SECONDS / max([1, *_timeout_factors])
        self._cpu_seconds = cpu_seconds


def describe_stall(timeout: float) -> str:
    """Return the error message for a job whose workers are all blocked."""
    return f"a worker thread has not answered or used any CPU for {timeout:g} s (--timeout)"


def exit_immediately(message: str, status: int) -> NoReturn:
    """Print `message` and end the process from any thread, without interpreter shutdown."""
    with suppress(OSError, ValueError):
        print(message, file=sys.stderr, flush=True)
    os._exit(status)


@contextmanager
def exit_when(
    is_failed: Callable[[], bool], timeout: float, message: str, status: int
) -> Iterator[None]:
    """End the process once `is_failed` has held for `timeout` seconds while the body runs.

    A separate thread polls `is_failed`, so the body may be an uninterruptible native call.
    """
    finished = threading.Event()

    def poll_for_failure() -> None:
        elapsed = 0.0
        while not finished.wait(TICK_SECONDS):
            if (elapsed := elapsed + TICK_SECONDS if is_failed() else 0) > timeout:
                exit_immediately(message, status)

    threading.Thread(target=poll_for_failure, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
