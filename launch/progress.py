"""Progress reports during training: a bar on a terminal, and log records otherwise."""

import logging
import sys
import time
from datetime import timedelta
from typing import Any, Self

from numba.core import event

from topicmill.kernels.cache import WAIT_EVENT
from topicmill.launch.console import CONSOLE_LOGGER, allow_paused_reader
from topicmill.workers.base import StepReport

LOG_INTERVAL, REFRESH_INTERVAL = 5.0, 0.1  # seconds


class _CompileListener(event.Listener):
    has_logged = False

    def on_start(self, _: Any) -> None:
        if not self.has_logged:
            self.has_logged = True
            CONSOLE_LOGGER.info("Compiling kernels for this machine; later runs reuse them.")

    def on_end(self, _: Any) -> None:
        pass


def announce_compiling() -> None:
    """Print a notice when numba first compiles a kernel, which delays the output."""
    listener = _CompileListener()
    for kind in "numba:compile", WAIT_EVENT:
        event.register(kind, listener)


class DurationEstimator:
    """Estimates the duration of a whole run from the rate at which its work is completed."""

    _first_sample: tuple[float, float] | None = None  # a time and the fraction done

    def estimate_total_seconds(self, fraction_done: float) -> float | None:
        """Call this after each step. The first may include compilation, so it is not measured."""
        now = time.monotonic()
        self._first_sample = self._first_sample or (now, fraction_done)
        start_time, start_fraction = self._first_sample
        progress = fraction_done - start_fraction
        return (now - start_time) / progress if progress > 0 else None


class ProgressDisplay:
    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._bar: Any = None
        self._metric_text = ""
        self._last_update_time = -LOG_INTERVAL

    def __enter__(self) -> Self:
        if sys.stderr.isatty() and self._logger is CONSOLE_LOGGER:
            from rich import console, progress  # slow to import

            columns = progress.BarColumn(16), progress.TextColumn("{task.description}")
            # A refresh thread would use CPU, and so hide a hung worker from the timeout.
            terminal = console.Console(stderr=True)
            self._bar = progress.Progress(*columns, console=terminal, auto_refresh=False)
            self._task = self._bar.add_task("starting", total=1)
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def show_step(
        self, passes: float, report: StepReport, seconds: float, seconds_left: float | None
    ) -> None:
        now, fraction = time.monotonic(), report.fraction_done
        for name in report.metrics.keys() & {"log_likelihood", "loss"}:
            self._metric_text = f"  {name.replace('_', '-')} {report.metrics[name]:.4f}"
        speed = report.tokens / seconds / 1e6
        text = f"pass {round(passes, 3)}  {speed:.1f}M tokens/s{self._metric_text}"
        if seconds_left:
            text += f"  {timedelta(seconds=round(seconds_left))} left"
        if self._bar:
            self._bar.update(self._task, completed=fraction, description=text)
            if now - self._last_update_time >= REFRESH_INTERVAL:
                self._last_update_time = now
                with allow_paused_reader():
                    self._bar.refresh()
        elif now - self._last_update_time >= LOG_INTERVAL or fraction == 1:
            self._last_update_time = now
            self._logger.info(text)
