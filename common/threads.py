"""Running tasks on threads, with ordered results and interruptible waits."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
# The kernel may deliver a signal to any thread, but Python runs the handler in the main thread, and
# only when that wakes. So no wait of the main thread may be longer than this.
SIGNAL_POLL_SECONDS = 0.1
RUNNING_TASKS: set[Future[Any]] = set()  # started by `run_in_thread` or `map_in_order`


def get_usable_cpus() -> set[int]:
    affinity = getattr(os, "sched_getaffinity", None)  # macOS has none
    return affinity(0) if affinity else set(range(os.cpu_count() or 1))


def _track_task(future: Future[T]) -> Future[T]:
    RUNNING_TASKS.add(future)
    future.add_done_callback(RUNNING_TASKS.discard)
    return future


def run_in_thread(task: Callable[[], T]) -> Future[T]:
    """Start `task` on a daemon thread, so that exiting after a failure does not wait for it."""
    future = _track_task(Future[T]())

    def run_task() -> None:
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_task, daemon=True).start()
    return future


def wait_until_done(futures: Collection[Future[Any]], timeout: float = math.inf) -> None:
    """Like `wait`, but signal handlers run whichever thread received the signal."""
    deadline = time.monotonic() + timeout
    while running := [future for future in futures if not future.done()]:
        if time.monotonic() >= deadline:
            return
        wait(running, SIGNAL_POLL_SECONDS)


def wait_for_result(future: Future[T]) -> T:
    wait_until_done([future])
    return future.result()


def map_in_order(
    task: Callable[[T], R], items: Iterable[T], thread_count: int | None
) -> Iterator[R]:
    """Like `map`, on a thread pool. The bounded prefetch of `items` keeps memory constant."""
    thread_count, pending = thread_count or len(get_usable_cpus()), deque[Future[R]]()
    pool = ThreadPoolExecutor(thread_count)
    try:
        for item in items:
            pending.append(_track_task(pool.submit(task, item)))
            if len(pending) > thread_count + 1:
                yield wait_for_result(pending.popleft())
        while pending:
            yield wait_for_result(pending.popleft())
    except (KeyboardInterrupt, SystemExit):
        pending.clear()  # a signal does not wait for the running tasks
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        wait_until_done(pending)
