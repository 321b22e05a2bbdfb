"""Signal handling outside training: SIGTERM unwinds the stack, and no signal waits for a read."""

import os
import selectors
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from topicmill.common.threads import SIGNAL_POLL_SECONDS

TERMINATED_STATUS = 128 + signal.SIGTERM
UNWIND_TIMEOUT = 10.0  # seconds after SIGTERM, when the process exits even if cleanup is blocked
WAKEUP_SIGNAL = signal.SIGURG  # ignored by default, so a late one is harmless


class Terminated(SystemExit):
    """SIGTERM arrived outside training."""


class _Handlers:
    """Python runs handlers in the main thread, between bytecodes or when a system call is
    interrupted. A signal that reaches another thread, or arrives just before a blocking call,
    interrupts nothing. So a relay thread signals the main thread until its handlers have run.
    """

    def __init__(self) -> None:
        self.is_terminated = False
        self._is_pending = False

    def terminate(self, _: int, __: FrameType | None) -> None:
        if not self.is_terminated:  # Slurm with mpiexec sends it twice
            self.is_terminated = True
            raise Terminated(TERMINATED_STATUS)

    def acknowledge_wakeup(self, _: int, __: FrameType | None) -> None:
        self._is_pending = False

    def relay_signals(self, reader: int) -> None:
        """Read signal numbers from the wakeup descriptor's pipe, until its writer is closed."""
        main_thread_id, timer = threading.main_thread().ident or 0, None
        selector = selectors.PollSelector()
        selector.register(reader, selectors.EVENT_READ)
        while True:
            timeout = SIGNAL_POLL_SECONDS if self._is_pending else None
            if not selector.select(timeout):
                if self._is_pending:
                    signal.pthread_kill(main_thread_id, WAKEUP_SIGNAL)
            elif not (numbers := set(os.read(reader, 64))):
                break
            elif numbers - {WAKEUP_SIGNAL}:
                self._is_pending = True
                is_handled = signal.getsignal(signal.SIGTERM) == self.terminate
                if signal.SIGTERM in numbers and is_handled and not timer:
                    timer = threading.Timer(UNWIND_TIMEOUT, os._exit, [TERMINATED_STATUS])
                    timer.start()
        os.close(reader)
        if timer:
            timer.cancel()


def _restore_default(number: int, handler: object) -> None:
    if signal.getsignal(number) == handler:
        signal.signal(number, signal.SIG_DFL)


def _reset_in_child() -> None:
    """A forked child, such as a worker of multiprocessing, must not signal its parent's relay."""
    for number in signal.SIGTERM, WAKEUP_SIGNAL:
        if isinstance(getattr(signal.getsignal(number), "__self__", None), _Handlers):
            signal.signal(number, signal.SIG_DFL)
            if number == WAKEUP_SIGNAL:
                signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_reset_in_child)


def _start_relay(handlers: _Handlers, stack: ExitStack) -> None:
    reader, writer = os.pipe()
    stack.callback(os.close, writer)
    os.set_blocking(writer, False)
    threading.Thread(target=handlers.relay_signals, args=[reader], daemon=True).start()
    if (previous := signal.set_wakeup_fd(writer)) != -1:  # an event loop's
        signal.set_wakeup_fd(previous)
        return
    stack.callback(signal.set_wakeup_fd, -1)
    signal.signal(WAKEUP_SIGNAL, handlers.acknowledge_wakeup)
    stack.callback(_restore_default, WAKEUP_SIGNAL, handlers.acknowledge_wakeup)


@contextmanager
def handle_interrupts() -> Iterator[None]:
    """Make SIGTERM raise Terminated, so that `finally` clauses remove temporary files, and make
    every signal interrupt the main thread. Handlers that the program has installed stay in force.
    """
    handlers = _Handlers()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            if signal.getsignal(WAKEUP_SIGNAL) == signal.SIG_DFL:
                _start_relay(handlers, stack)
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                signal.signal(signal.SIGTERM, handlers.terminate)
        try:
            yield
        finally:
            _restore_default(signal.SIGTERM, handlers.terminate)
    if handlers.is_terminated:  # a library caught the exception, as waitress does
        raise Terminated(TERMINATED_STATUS)
