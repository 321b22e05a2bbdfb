"""Collective calls, which deliver a task's result or error to every rank of a job."""

from collections.abc import Callable
from typing import TypeVar

from topicmill.common.errors import CollectiveError, TopicmillError

T = TypeVar("T")


class Communicator:
    """The single-process implementation. Subclasses override `gather_results` for MPI."""

    rank, size = 0, 1

    def gather_results(self, task: Callable[[], T]) -> list[T]:
        """Run `task` on every rank, and return all results in rank order.

        This blocks until all ranks have called it. It is meant for setup, not for training.
        """
        return [task()]

    def run_on_all(self, task: Callable[[], T]) -> list[T]:
        """Like `gather_results`, but raise the first TopicmillError on every rank."""

        def capture_error() -> T | TopicmillError:
            try:
                return task()
            except TopicmillError as error:
                return error

        results = []
        for result in self.gather_results(capture_error):
            if isinstance(result, TopicmillError):
                raise CollectiveError(str(result))
            results.append(result)
        return results

    def run_on_root(self, task: Callable[[], T]) -> T:
        """Run `task` on rank 0 only, and return its result or raise its error on every rank."""
        return self.run_on_all(lambda: task() if self.rank == 0 else None)[0]  # type: ignore[return-value]


SINGLE_PROCESS = Communicator()
