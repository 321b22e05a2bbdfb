"""Per-pass accounting of a worker's or a server's time and network traffic."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

PassTimings = dict[str, Any]
MIN_SPAN_SECONDS = 50e-6


@dataclass(frozen=True)
class Recorder:
    """The destination of all meters on a rank. `write` must be thread-safe."""

    write: Callable[[PassTimings], None] = lambda _: None
    includes_spans: bool = False  # whether records list individual spans as well as totals


class Meter:
    """Thread-safe. Each instant counts once, as `default_category` if no span is open."""

    def __init__(self, name: str, default_category: str, recorder: Recorder) -> None:
        self._name, self._default_category, self._recorder = name, default_category, recorder
        self._thread_id, self._lock = threading.get_ident(), threading.Lock()
        self._open_span_count, self._span_category, self._span_label = 0, "", ""
        self._start_pass()

    def _start_pass(self) -> None:
        self._start_timestamp, self._start_cpu_seconds = time.time(), time.process_time()
        self._start_time = self._span_start_time = time.perf_counter()
        self._seconds = {"compute": 0.0, "wait": 0.0}
        self._traffic = {"sent": 0, "received": 0, "messages": 0}
        self._spans: list[tuple[str, float, float]] = []

    def measure_span(self, category: str, label: str = "") -> AbstractContextManager[None]:
        """Like `measure_shared_span`, but only on the thread that created the meter.

        That thread is a sample of the pool, for work that the threads do independently.
        """
        is_own_thread = threading.get_ident() == self._thread_id
        return self.measure_shared_span(category, label) if is_own_thread else nullcontext()

    @contextmanager
    def measure_shared_span(self, category: str, label: str = "") -> Iterator[None]:
        """Add the body's duration to `category`. Overlapping spans count as part of the first."""
        with self._lock:
            if not self._open_span_count:
                self._span_category, self._span_label = category, label
                self._span_start_time = time.perf_counter()
            self._open_span_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._open_span_count -= 1
                if not self._open_span_count:
                    self._record_span()

    def _record_span(self) -> None:
        category, seconds = self._span_category, time.perf_counter() - self._span_start_time
        self._seconds[category] = self._seconds.get(category, 0) + seconds
        if self._recorder.includes_spans and seconds > MIN_SPAN_SECONDS:
            offset = round(self._span_start_time - self._start_time, 6)
            name = f"{category} {self._span_label}".strip()
            self._spans.append((name, offset, round(seconds, 6)))

    def record_message(self, direction: str, arrays: list[np.ndarray]) -> None:
        """Count a message as "sent" or "received". Keeps no reference to `arrays`."""
        byte_count = sum([array.nbytes for array in arrays])
        with self._lock:
            self._traffic[direction] += byte_count
            self._traffic["messages"] += 1

    def finish_pass(self, pass_number: int) -> PassTimings:
        """Write the pass's record, blocking on the recorder, and return it without its spans.

        An open span is divided between this pass and the next. "cpu" covers the whole process.
        """
        with self._lock:
            if self._open_span_count:
                self._record_span()
            seconds = time.perf_counter() - self._start_time
            self._seconds[self._default_category] += seconds - sum(self._seconds.values())
            times = {"began": self._start_timestamp, "seconds": seconds} | self._seconds
            times["cpu"] = time.process_time() - self._start_cpu_seconds
            record: PassTimings = {"who": self._name, "pass": pass_number}
            record |= {name: round(value, 6) for name, value in times.items()} | self._traffic
            spans = {"spans": self._spans} if self._spans else {}
            self._start_pass()
        self._recorder.write(record | spans)
        return record
