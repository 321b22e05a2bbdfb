"""A rank's persistent compute threads."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def _create_held_locks(count: int) -> list[threading.Lock]:
    locks = [threading.Lock() for _ in range(count)]
    for lock in locks:
        lock.acquire()
    return locks


class ThreadPool:
    """A fixed set of threads, of which the calling thread is number 0. Calls must not overlap.

    Unlike an executor, it runs all tasks concurrently, always gives an index to the same thread,
    and costs no Python call per task. Memory that a task allocates and first writes is therefore
    local to the NUMA node of the thread that keeps using it.
    """

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self._task: Callable[[int], Any] | None = None
        self._on_error: Callable[[], None] | None = None
        self._results: list[Any] = []
        self._errors: list[BaseException] = []
        self._start_locks = _create_held_locks(thread_count - 1)
        self._finish_locks = _create_held_locks(thread_count - 1)
        for index in range(1, thread_count):
            threading.Thread(target=self._serve_tasks, args=[index], daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for lock in self._start_locks:  # a thread that wakes without a task exits
            lock.release()

    def _serve_tasks(self, index: int) -> None:
        while self._start_locks[index - 1].acquire() and self._task:
            self._run_task(index)
            self._finish_locks[index - 1].release()

    def _run_task(self, index: int) -> None:
        assert self._task
        try:
            self._results[index] = self._task(index)
        except BaseException as error:
            self._errors.append(error)
            if self._on_error:
                self._on_error()

    def run(
        self, task: Callable[[int], R], on_error: Callable[[], None] | None = None, limit: int = 0
    ) -> list[R]:
        """Call `task(thread_index)` on every thread, or the first `limit`. Return their results.

        Blocks until all tasks have ended, and then raises the first error. Tasks that wait for
        each other need an `on_error` that releases them; it runs on the thread that failed.
        """
        thread_count = min(limit or self.thread_count, self.thread_count)
        self._task, self._on_error = task, on_error
        self._results, self._errors = [None] * thread_count, []
        for lock in self._start_locks[: thread_count - 1]:
            lock.release()
        self._run_task(0)
        for lock in self._finish_locks[: thread_count - 1]:
            lock.acquire()
        results, errors = self._results, self._errors
        self._task, self._on_error, self._results, self._errors = None, None, [], []
        if errors:
            raise errors[0]
        return results

    def map(self, task: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Return `[task(item) for item in items]`. Each item goes to the next free thread."""
        if len(items) <= 1:
            return [task(item) for item in items]
        results: list[Any] = [None] * len(items)
        indices = iter(range(len(items)))  # atomic under the GIL

        def process_items(_: int) -> None:
            for index in indices:
                if not self._errors:
                    results[index] = task(items[index])

        self.run(process_items, limit=len(items))
        return results
