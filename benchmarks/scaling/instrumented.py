"""The `topicmill` command with counters. Usage: instrumented.py MODE train ARGUMENTS.

The counters are added to the records in `timings/`. They read per-thread CPU clocks, so they do not
depend on the number of cores or on other load. The mode `calls` counts Python calls, which slows
them down. `samples` records the counts of `SerialSampler`, and `cpu` these seconds:

    kernel    inside kernels, without the GIL, in tasks of the worker's pool
    kernel:T  the part of that in tasks named T
    outside   inside kernels on the worker's own thread, outside the pool
    mpi       on the thread that calls MPI
    polling   the part of that in polls that found nothing
    monitor   on the thread that sends heartbeats
    startup   importing modules and loading kernels
    read, add, call   in the stores of a server
"""

import atexit
import builtins
import ctypes
import functools
import itertools
import json
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import llvmlite.binding
import numba
from llvmlite import ir
from numba import types
from numba.core.cgutils import is_not_null
from numba.core.dispatcher import Dispatcher

from topicmill.cli.main import main
from topicmill.common.thread_pool import ThreadPool
from topicmill.kernels.counters import add_atomically
from topicmill.kernels.jit import inline, offset_pointer, primitive
from topicmill.launch import train
from topicmill.ps.meter import Recorder
from topicmill.ps.shard import Shard
from topicmill.ps.transport.base import Transport

COUNTERS: Counter[str] = Counter()
_OPEN_SPANS: set[tuple[str, int]] = set()  # counter names and thread IDs
_STARTUP_FUNCTIONS = (builtins, "__import__"), (Dispatcher, "_compile_for_args")
_LIBC, _POINTER = ctypes.CDLL(None), types.CPointer(types.int64)
_get_slot = types.ExternalFunction("pthread_getspecific", _POINTER(types.int64))
_get_time = types.ExternalFunction("clock_gettime", types.int32(types.int64, _POINTER))
_release_gil = types.ExternalFunction("PyEval_SaveThread", _POINTER())
_holds_gil = types.ExternalFunction("PyGILState_Check", types.int32())
_acquire_gil = types.ExternalFunction("PyEval_RestoreThread", types.void(_POINTER))


@primitive
def _is_not_null(_, pointer):
    return types.boolean(pointer), lambda c, builder, s, args: is_not_null(builder, args[0])


@primitive
def _to_pointer(_, address):
    pointer_type = ir.IntType(64).as_pointer()
    return _POINTER(address), lambda c, builder, s, args: builder.inttoptr(args[0], pointer_type)


class SerialSampler:
    """Classifies the running thread at regular intervals of the process's CPU time.

    A sample is serial if that thread holds the GIL, or if no pool is running.
    """

    def __init__(self) -> None:
        self._cells = (ctypes.c_int64 * 4)()
        address = ctypes.addressof(self._cells)
        samples, serial, pool_depth, startup_depth = range(4)

        @numba.cfunc(types.void(types.int32))
        def take_sample(_):
            cells = _to_pointer(address)
            if not cells[startup_depth]:
                add_atomically(offset_pointer(cells, samples), 1)
                if _holds_gil() or not cells[pool_depth]:
                    add_atomically(offset_pointer(cells, serial), 1)

        self._handler = take_sample  # native, because a Python handler would wait for the GIL
        ThreadPool.run = self._track_depth(pool_depth, ThreadPool.run)
        for owner, name in _STARTUP_FUNCTIONS:
            setattr(owner, name, self._track_depth(startup_depth, getattr(owner, name)))
        _LIBC.signal(signal.SIGPROF, ctypes.c_void_p(take_sample.address))
        signal.setitimer(signal.ITIMER_PROF, 1e-3, 1e-3)
        atexit.register(signal.setitimer, signal.ITIMER_PROF, 0)

    def _track_depth(self, index: int, function: Callable) -> Callable:
        def tracked(*arguments, **keywords):
            self._cells[index] += 1
            try:
                return function(*arguments, **keywords)
            finally:
                self._cells[index] -= 1

        return tracked

    def get_counts(self) -> dict[str, int]:
        return {"samples": self._cells[0], "serial_samples": self._cells[1]}


class KernelClock:
    """Measures the CPU time between a kernel's release of the GIL and its next acquisition.

    It replaces the two functions that do so, for kernels that are loaded afterwards. NumPy also
    releases the GIL at times, which this does not see, so the rest is an upper bound on GIL time.
    """

    def __init__(self) -> None:
        self._key = ctypes.c_ulong()  # of a thread-local pointer to (nanoseconds, a timespec)
        _LIBC.pthread_key_create(ctypes.byref(self._key), None)
        key, clock_id = self._key.value, time.CLOCK_THREAD_CPUTIME_ID

        @inline
        def add_time(sign):
            slot = _get_slot(key)
            if _is_not_null(slot):
                _get_time(clock_id, offset_pointer(slot, 1))
                slot[0] += sign * (slot[1] * 10**9 + slot[2])

        @numba.cfunc(_POINTER())
        def enter_kernel():
            state = _release_gil()
            add_time(-1)
            return state

        @numba.cfunc(types.void(_POINTER))
        def leave_kernel(state):
            add_time(1)
            _acquire_gil(state)

        self._hooks = {"PyEval_SaveThread": enter_kernel, "PyEval_RestoreThread": leave_kernel}
        for name, hook in self._hooks.items():
            llvmlite.binding.add_symbol(name, hook.address)
        self._thread = threading.local()

    def get_thread_seconds(self) -> float:
        """Return the calling thread's total since its first call of this method."""
        if not hasattr(self._thread, "slot"):
            self._thread.slot = (ctypes.c_int64 * 3)()
            _LIBC.pthread_setspecific(self._key, self._thread.slot)
        return self._thread.slot[0] / 1e9


def _measure_cpu(name: str, function: Callable) -> Callable:
    """Return `function`, adding the CPU time of its outermost calls to COUNTERS[name]."""

    def measured(*arguments, **keywords):
        if (span := (name, threading.get_ident())) in _OPEN_SPANS:
            return function(*arguments, **keywords)
        _OPEN_SPANS.add(span)
        start_seconds = time.thread_time()
        try:
            return function(*arguments, **keywords)
        finally:
            seconds = time.thread_time() - start_seconds
            COUNTERS[name] += seconds
            _OPEN_SPANS.remove(span)

    return measured


def instrument_pool(clock: KernelClock) -> None:
    """Count the time that the tasks of `ThreadPool.run` spend in kernels."""
    run = ThreadPool.run

    def run_measured(pool: ThreadPool, task: Callable, *arguments, **keywords) -> list:
        durations = [0.0] * pool.thread_count

        def run_task(index: int) -> object:
            start_seconds = clock.get_thread_seconds()
            result = task(index)
            durations[index] = clock.get_thread_seconds() - start_seconds
            return result

        results = run(pool, run_task, *arguments, **keywords)
        name = getattr(task, "func", task).__qualname__
        COUNTERS.update(dict.fromkeys(["kernel", f"kernel:{name}"], sum(durations)))
        COUNTERS.update(outside=-durations[0])
        return results

    ThreadPool.run = run_measured


def _instrument_stores() -> None:
    initialize = Shard.__init__

    def initialize_measured(shard: Shard, store: object, *arguments: object) -> None:
        for name in "read", "add", "call":
            setattr(store, name, _measure_cpu(name, getattr(store, name)))
        initialize(shard, store, *arguments)

    Shard.__init__ = initialize_measured


def _get_thread_seconds(thread: threading.Thread) -> float:
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))


def _count_cpu() -> Callable[[], dict[str, float]]:
    instrument_pool(clock := KernelClock())
    _instrument_stores()
    for owner, name in _STARTUP_FUNCTIONS:
        setattr(owner, name, _measure_cpu("startup", getattr(owner, name)))

    def read_counters() -> dict[str, float]:
        return dict(COUNTERS) | {
            "outside": COUNTERS["outside"] + clock.get_thread_seconds(),
            "mpi": _get_thread_seconds(threading.main_thread()),
        }

    return read_counters


def _count_calls() -> Callable[[], dict[str, float]]:
    counter = itertools.count()

    def count_call(frame: object, event: str, argument: object) -> None:
        if event in ("call", "c_call"):
            next(counter)

    threading.setprofile(count_call)
    sys.setprofile(count_call)
    return lambda: {"calls": next(counter)}


def _run_command(mode: str) -> None:
    modes = {
        "calls": _count_calls,
        "cpu": _count_cpu,
        "samples": lambda: SerialSampler().get_counts,
    }
    read_counters = modes[mode]()
    initialize, run_training, previous = Recorder.__init__, train.run_training, Counter()
    transports = []

    def initialize_recorder(recorder: Recorder, write: Callable = bool, *arguments) -> None:
        def write_with_counters(record: dict) -> None:
            counters = read_counters()
            if transports[0].size > 1:
                counters["polling"] = transports[0]._mailbox.polling_seconds
                counters["monitor"] = _get_thread_seconds(transports[0]._monitor._thread)
            write(record | {name: value - previous[name] for name, value in counters.items()})
            dict.update(previous, counters)

        initialize(recorder, write_with_counters, *arguments)

    @functools.wraps(run_training)
    def run_and_print_totals(transport: Transport, *arguments) -> int:
        transports.append(transport)
        initial = Counter(read_counters(), cpu=time.process_time())
        status = run_training(transport, *arguments)
        totals = Counter(read_counters(), cpu=time.process_time()) - initial
        sys.stdout.write(f"Totals {json.dumps(totals)}\n")
        return status

    Recorder.__init__, train.run_training = initialize_recorder, run_and_print_totals
    main()


if __name__ == "__main__":
    _run_command(sys.argv.pop(1))
