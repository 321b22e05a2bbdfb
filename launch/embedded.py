"""Training from a Python program that continues afterwards, in one process or as an MPI rank."""

import atexit
import contextlib
import os
import shutil
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from topicmill.common.errors import CollectiveError
from topicmill.corpus.readers.in_memory import InMemoryDocuments
from topicmill.corpus.readers.reader import get_input_paths
from topicmill.launch.cluster.comparison import Invocation, compare_documents, compare_invocations
from topicmill.launch.cluster.ranks import create_transport, get_timeout, wait_for_cleanup
from topicmill.launch.console import CONSOLE_LOGGER
from topicmill.launch.interrupts import TERMINATED_STATUS, Terminated, handle_interrupts
from topicmill.launch.request import TrainRequest
from topicmill.launch.storage.run_directory import RunDirectory
from topicmill.launch.storage.temporary import TemporaryDirectory
from topicmill.launch.train import LOGGER, run_training
from topicmill.ps.transport.base import Transport

# Before its first fit, a rank may be loading its data and cannot answer heartbeats.
DEFAULT_STARTUP_TIMEOUT = 3600.0

_mpi_transport: Transport | None = None


def _record_exit_status(transport: Transport) -> None:
    """Have an uncaught `sys.exit` set `exit_status`, as atexit handlers cannot read its code."""

    class RankExit(SystemExit):
        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            # The interpreter reads `code` with no Python frame active, once nothing has caught it.
            if name == "code" and value is not None and not sys._getframe().f_back:
                transport.exit_status = value % 256 if isinstance(value, int) else 1
            return value

    def exit_rank(status: object = None, /) -> NoReturn:
        raise RankExit(status)

    sys.exit = exit_rank


def _get_transport(startup_timeout: float = DEFAULT_STARTUP_TIMEOUT) -> Transport:
    """Return the MPI transport, or in one process a new one, as concurrent fits share nothing.

    An exception that ends one rank ends them all, since the others would wait for it.
    """
    global _mpi_transport
    if _mpi_transport:
        return _mpi_transport
    transport, process_id = create_transport(startup_timeout, is_embedded=True), os.getpid()

    def abort_job(_: type, error: BaseException, __: TracebackType | None) -> None:
        wait_for_cleanup(error)
        if isinstance(error, Terminated):
            transport.abort("topicmill: terminated", TERMINATED_STATUS)
        transport.abort("".join(traceback.format_exception(error)).rstrip(), 1)

    def close_transport() -> None:
        if os.getpid() == process_id:  # not in a forked child
            transport.close()

    if transport.size > 1:
        _mpi_transport, sys.excepthook = transport, abort_job
        _record_exit_status(transport)
        atexit.register(close_transport)
    return transport


def wait_at_barrier() -> None:
    """Wait for the other ranks, which may be reading rank 0's files."""
    with (transport := _get_transport()).enter_call():
        transport.gather_results(lambda: None)


@contextlib.contextmanager
def _abort_on_error(transport: Transport) -> Iterator[None]:
    """The program must not catch an error that was raised on this rank only, and continue."""
    try:
        yield
    except CollectiveError:
        raise
    except BaseException as error:
        if transport.size > 1:
            sys.excepthook(type(error), error, error.__traceback__)
        raise


def _compare_requests(transport: Transport, request: TrainRequest, is_temporary: bool) -> None:
    invocation, paths = Invocation(), get_input_paths(request.inputs)
    invocation.has_stream = isinstance(request.inputs, InMemoryDocuments)
    invocation.add_arguments(request.options | {"X": paths or "in memory"})
    invocation.add_arguments({"run": None if is_temporary else request.run_directory.path})
    invocation.add_arguments({"resume": request.resume, "overwrite": request.overwrite})
    invocation.add_arguments({"partial_fit": bool(request.initial_model_path)})
    invocation.add_inputs(paths)
    invocation.add_setting_files(request.options)
    if request.initial_model_path:
        invocation.add_model("the fitted model", request.initial_model_path)
    compare_invocations(transport, invocation)
    if isinstance(request.inputs, InMemoryDocuments):
        compare_documents(transport, request.inputs)


def _run_training(transport: Transport, request: TrainRequest, verbose: bool) -> None:
    with _abort_on_error(transport):
        status = run_training(transport, request, CONSOLE_LOGGER if verbose else LOGGER)
    if status:
        raise KeyboardInterrupt if status == 130 else SystemExit(status)


def train_in_process(
    request: TrainRequest, is_temporary: bool, verbose: bool
) -> tuple[Path, TemporaryDirectory | None]:
    """Train and return `(run_directory, temporary_directory)`. Collective.

    If `is_temporary` is true, `request.run_directory` is ignored, and the output is deleted when
    `temporary_directory` is garbage-collected. Otherwise `temporary_directory` is None.
    """
    transport = _get_transport(get_timeout(request.options, DEFAULT_STARTUP_TIMEOUT))
    with handle_interrupts(), transport.enter_call(get_timeout(request.options)):
        if transport.size > 1:
            with _abort_on_error(transport):
                _compare_requests(transport, request, is_temporary)
        return _train_in_directory(transport, request, is_temporary, verbose)


def _train_in_directory(
    transport: Transport, request: TrainRequest, is_temporary: bool, verbose: bool
) -> tuple[Path, TemporaryDirectory | None]:
    if not is_temporary:
        _run_training(transport, request, verbose)
        return request.run_directory.path, None
    # Other hosts can access the working directory, but not this host's temporary directory.
    parent = Path.cwd() if transport.size > 1 else None
    directory = TemporaryDirectory(parent) if transport.rank == 0 else None
    shared_run = RunDirectory(
        transport.run_on_root(lambda: directory.path if directory else Path())
    )
    _run_training(
        transport, replace(request, run_directory=shared_run, saves_on_stop=False), verbose
    )
    local_directory = directory or TemporaryDirectory()
    local_run = RunDirectory(local_directory.path)
    if not directory:
        shutil.copyfile(shared_run.model, local_run.model)
        local_run.corpus.symlink_to(shared_run.corpus)
    transport.gather_results(lambda: None)
    for path in local_run.snapshots, local_run.levels:  # large, and needed only to resume
        shutil.rmtree(path, ignore_errors=True)
    return local_run.path, local_directory
