"""The intervals at which a rank polls MPI, whose blocking calls busy-wait."""

MIN_SLEEP = 50e-6
POLL_SLEEP = 500e-6  # when a message is expected
IDLE_SLEEP = 20e-3


def get_poll_sleep(thread_count: int) -> float:
    """Return the longest sleep between polls for a message that `thread_count` threads wait for."""
    return max(POLL_SLEEP / thread_count, MIN_SLEEP)


def extend_idle_sleep(sleep: float, idle_seconds: float) -> float:
    """Return the longest sleep of a rank that has had no message for `idle_seconds`.

    Each poll takes CPU time from the workers of the same host. A delay that is small beside the
    time between messages costs them less.
    """
    return min(max(sleep, idle_seconds / 16), 4 * sleep)
