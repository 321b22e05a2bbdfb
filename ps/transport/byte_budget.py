"""Flow control: a bound on the bytes that a queue of messages holds."""

import threading


class ByteBudget:
    """Thread-safe. The limit is checked before a message is added, so any one message fits."""

    def __init__(self, limit: int) -> None:
        self._limit, self._used, self._condition = limit, 0, threading.Condition()

    def has_capacity(self) -> bool:
        """Return whether fewer bytes than the limit are in use, without blocking."""
        return self._used < self._limit

    def wait_for_capacity(self) -> None:
        """Block until fewer bytes than the limit are in use."""
        with self._condition:
            self._condition.wait_for(self.has_capacity)

    def add(self, byte_count: int) -> None:
        """Count `byte_count` more bytes as in use, or fewer if negative. Does not block."""
        with self._condition:
            was_full = self._used >= self._limit
            self._used += byte_count
            if was_full:
                self._condition.notify_all()
