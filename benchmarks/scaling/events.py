"""A discrete-event engine, in which ordinary blocking code runs in virtual time."""

import heapq
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future

Callback = Callable[[], object]
# Yields seconds of one core's time, and is resumed when they have been spent.
Task = Iterator[float]


class Engine:
    """Each process is a thread, but only one thread runs at a time, so results are repeatable."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callback]] = []
        self._event_ids = itertools.count()
        self._engine_turn = threading.Lock()
        self._engine_turn.acquire()

    def schedule(self, time: float, callback: Callback) -> None:
        heapq.heappush(self._events, (time, next(self._event_ids), callback))

    def block(self, register: Callable[[Callback], object]) -> None:
        """Suspend the calling process until an event calls the argument of `register`."""
        turn = threading.Lock()
        turn.acquire()
        register(lambda: self.schedule(self.now, lambda: self._switch_to(turn.release)))
        self._engine_turn.release()
        turn.acquire()

    def _switch_to(self, resume: Callback) -> None:
        resume()
        self._engine_turn.acquire()

    def run(self, processes: list[Callback]) -> None:
        """Run all processes to their end. Raise the first error, or RuntimeError on a deadlock."""
        futures: list[Future] = [Future() for _ in processes]

        def run_process(process: Callback, future: Future) -> None:
            try:
                future.set_result(process())
            except BaseException as error:
                future.set_exception(error)
            self._engine_turn.release()

        for arguments in zip(processes, futures, strict=True):
            self._switch_to(threading.Thread(target=run_process, args=arguments, daemon=True).start)
        while self._events:
            self.now, _, callback = heapq.heappop(self._events)
            callback()
        if len([future.result() for future in futures if future.done()]) < len(futures):
            raise RuntimeError(f"the simulated job is deadlocked at {self.now:g} s")


class Processor:
    """A host's cores. When more threads are runnable than there are cores, all slow down alike."""

    def __init__(self, engine: Engine, core_count: int, background_load: float) -> None:
        self._engine, self._core_count = engine, core_count
        self._jobs: list[tuple[float, int, float, Callback]] = []  # by `_progress` at their end
        self._progress, self._update_time, self._thread_count = 0.0, 0.0, background_load
        self._version = 0

    def execute(self, seconds: float, thread_count: float, on_done: Callback) -> None:
        """Keep `thread_count` threads runnable for what takes `seconds` on an idle host."""
        self._update_progress()
        self._thread_count += thread_count
        heapq.heappush(self._jobs, (self._progress + seconds, self._version, thread_count, on_done))
        self._schedule_completion()

    @property
    def _slowdown(self) -> float:
        return max(self._thread_count / self._core_count, 1)

    def _update_progress(self) -> None:
        self._progress += (self._engine.now - self._update_time) / self._slowdown
        self._update_time = self._engine.now

    def _schedule_completion(self) -> None:
        version = self._version = self._version + 1
        if self._jobs:
            delay = max(self._jobs[0][0] - self._progress, 0) * self._slowdown
            self._engine.schedule(self._engine.now + delay, lambda: self._complete_job(version))

    def _complete_job(self, version: int) -> None:
        if version == self._version:
            self._update_progress()
            _, _, thread_count, on_done = heapq.heappop(self._jobs)
            self._thread_count -= thread_count
            self._schedule_completion()
            on_done()


class Executor:
    """A fixed number of threads on `processor`, which start tasks in the order of submission."""

    def __init__(self, processor: Processor, thread_count: int) -> None:
        self._processor, self._idle_count, self._tasks = processor, thread_count, deque[Task]()

    def submit(self, task: Task) -> None:
        if self._idle_count:
            self._idle_count -= 1
            self._resume(task)
        else:
            self._tasks.append(task)

    def _resume(self, task: Task) -> None:
        if (seconds := next(task, None)) is not None:
            self._processor.execute(seconds, 1, lambda: self._resume(task))
        elif self._tasks:
            self._resume(self._tasks.popleft())
        else:
            self._idle_count += 1
