"""Signals during training, which the training loop acts on when the current step ends."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from topicmill.ps.transport.base import Transport

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


class SignalMonitor:
    """Forwards the signals of all ranks to rank 0.

    Until `defer_stop_signals` is called, a stop signal ends the job immediately.
    """

    def __init__(self, transport: Transport, time_limit: float) -> None:
        self.is_snapshot_requested = False
        self._stop_signal = 0
        self._deadline = time.monotonic() + time_limit
        self._transport = transport
        self._is_interrupted = False
        self._saved_handlers = dict[int, Any]()
        transport.on_notice, self._is_signalled = self._record_signal, False

    def __enter__(self) -> Self:
        self._install_handler(signal.SIGUSR1)
        return self

    def __exit__(self, *_: object) -> None:
        """A launcher may signal its ranks again, and they must still shut down cleanly."""
        for number, handler in self._saved_handlers.items():
            if self._transport.size == 1 or not (self._is_signalled or number == signal.SIGUSR1):
                signal.signal(number, handler)

    @property
    def stop_signal(self) -> int:
        """The number of the stop signal that was received, or 0."""
        return self._stop_signal or signal.SIGALRM * (time.monotonic() > self._deadline)

    def _install_handler(self, number: int) -> None:
        if threading.current_thread() is threading.main_thread():  # handlers run only there
            self._saved_handlers[number] = signal.signal(number, self._handle_signal)

    def defer_stop_signals(self) -> None:
        for number in STOP_SIGNALS:
            self._install_handler(number)

    def _handle_signal(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:  # not SIGTERM, which Slurm with mpiexec sends twice
            if self._is_interrupted and self._transport.size == 1:
                raise KeyboardInterrupt
            if self._is_interrupted:
                os._exit(128 + number)
            self._is_interrupted = True
        self._is_signalled = True
        self._transport.notify_root(number)

    def _record_signal(self, number: int) -> None:
        if number in STOP_SIGNALS:
            self._stop_signal = self._stop_signal or number
        else:
            self.is_snapshot_requested = True
