"""Predicts the time of a pass from the CPU time of its tasks."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from benchmarks.scaling.cluster import Hardware, MessageCosts, SimulatedJob, TableCosts
from benchmarks.scaling.runs import Run
from benchmarks.scaling.workloads import Workload
from topicmill.ps.client import Client

PASS_COUNT = 2  # the first only brings the workers into their steady state


def _get_main_kernel_seconds(counters: Counter[str], workload: Workload) -> float:
    names = [name for name in counters if any(task in name for task in workload.main_tasks)]
    if not names:
        raise RuntimeError(f"the profile has no task named {' or '.join(workload.main_tasks)}")
    return sum(counters[name] for name in names)


def _get_other_seconds(counters: Counter[str]) -> float:
    """Return the CPU time of a worker or a server's pool, less the kernels that a worker calls."""
    excluded = "mpi", "monitor", "kernel", "outside"
    return counters["cpu"] - sum(counters[name] for name in excluded)


def _get_transfer_seconds(counters: Counter[str]) -> float:
    return counters["mpi"] - counters["polling"]


class FixedCosts(NamedTuple):
    """The CPU seconds that do not depend on the size of the rows."""

    message: float = 0
    worker_message: float = 0  # a worker's serial time, over its messages

    @classmethod
    def from_run(cls, run: Run) -> Self:
        """`run` has so few topics that its rows cost next to nothing."""
        ranks, worker = run.average(), run.average("worker")
        message = _get_transfer_seconds(ranks) / ranks["messages"]
        return cls(message, _get_other_seconds(worker) / worker["messages"])


def _measure_message_costs(run: Run, fixed: FixedCosts) -> MessageCosts:
    if not run.average("server"):
        return MessageCosts()
    ranks = run.average()
    byte_seconds = max(_get_transfer_seconds(ranks) - fixed.message * ranks["messages"], 0)
    per_byte = byte_seconds / (ranks["sent"] + ranks["received"])
    polling_cores = (ranks["polling"] + ranks["monitor"]) / ranks["seconds"]
    return MessageCosts(fixed.message, fixed.worker_message, per_byte, polling_cores)


@dataclass(frozen=True)
class Costs:
    """CPU seconds per unit of work."""

    token: float
    messages: MessageCosts
    # Per pulled cell. `rows` is in the worker's kernels, and `serial` is outside them.
    rows: float
    serial: float
    read: float
    add: float
    pull_bytes: float
    push_bytes: float
    call: float  # per cell of the table
    # A run with one thread per worker does not separate these from the above.
    visit: float = 0  # per visited cell
    thread: float = 0  # serial, per dispatch and additional thread

    @classmethod
    def from_run(
        cls, run: Run, workload: Workload, fixed: FixedCosts, token: float = np.inf
    ) -> Self:
        """`token` is the cost in one process. The main kernel's time beyond it is for the rows."""
        worker, server = run.average("worker"), run.average("server")
        cell_count = workload.layout.worker_count * workload.pulled_cells.sum()
        main_seconds = min(_get_main_kernel_seconds(worker, workload), token * workload.token_count)
        serial_seconds = _get_other_seconds(worker) - fixed.worker_message * worker["messages"]
        # A server's time outside `add` and `call` is mostly allocating and freeing what it reads.
        read_seconds = _get_other_seconds(server) - server["add"] - server["call"]
        read_seconds = max(read_seconds - fixed.message * server["messages"], server["read"])
        return cls(
            token=main_seconds / workload.token_count,
            messages=_measure_message_costs(run, fixed),
            rows=(worker["kernel"] - main_seconds) / cell_count,
            serial=(max(serial_seconds, 0) + worker["outside"]) / cell_count,
            read=read_seconds / cell_count,
            add=server["add"] / cell_count,
            pull_bytes=server["sent"] / cell_count,
            push_bytes=server["received"] / cell_count,
            call=server["call"] / workload.cell_counts.sum(),
        )

    def add_thread_costs(self, few: tuple[Run, Workload], many: tuple[Run, Workload]) -> Self:
        """Fit the growth with the thread count. `few` is the run from which `self` was measured."""
        (before, base), (after, workload) = ((r.average("worker"), w) for r, w in (few, many))
        growth = _get_main_kernel_seconds(after, base) - _get_main_kernel_seconds(before, base)
        visit = max(growth, 0) / (workload.visited_cells - base.visited_cells or np.inf)
        worker_count, thread_count = workload.layout.worker_count, workload.layout.thread_count
        dispatch_count = (
            worker_count * workload.step_count * workload.dispatch_count * (thread_count - 1)
        )
        # An upper bound, since EM also divides its table into more parts for more threads.
        serial_growth = _get_other_seconds(after) - _get_other_seconds(before)
        return replace(
            self,
            token=self.token - visit * base.visited_cells / base.token_count,
            visit=visit,
            thread=max(serial_growth, 0) / dispatch_count,
        )

    def scale_to_full_rows(self, bytes_per_cell: int) -> Self:
        """Return the costs if every cell is non-zero and changes in every worker's pass."""
        pulls, pushes = bytes_per_cell / self.pull_bytes, bytes_per_cell / self.push_bytes
        scaled = {name: pulls * getattr(self, name) for name in ("rows", "serial", "read", "call")}
        sizes = dict.fromkeys(["pull_bytes", "push_bytes"], bytes_per_cell)
        return replace(self, add=pushes * self.add, **scaled, **sizes)


class Prediction(NamedTuple):
    """Seconds of one pass. All but the first are a mean worker's, and add up to the first."""

    seconds: float
    tokens: float  # the work that a single thread would also do
    rows: float  # beginning words, and unpacking and packing rows, on all threads
    imbalance: float  # in the main kernel
    serial: float
    shared_cores: float  # lost to the servers and the MPI threads
    waiting: float  # for rows, for other workers and for the network


def simulate_pass(workload: Workload, costs: Costs, hardware: Hardware) -> Prediction:
    layout, cells = workload.layout, workload.pulled_cells
    job, thread_count = SimulatedJob(layout, hardware, costs.messages), layout.thread_count
    durations, cpu_seconds = workload.time_steps(costs.token, costs.visit).transpose(1, 2, 0)
    step_cells = cells.sum() / workload.step_count
    row_seconds = costs.rows * step_cells / thread_count
    serial_seconds = costs.serial * step_cells
    serial_seconds += costs.thread * workload.dispatch_count * (thread_count - 1)
    pass_end_times, compute_seconds = [], np.zeros(PASS_COUNT)

    def run_worker(client: Client) -> None:
        def compute_step(index: int) -> None:
            start_time, task = job.engine.now, (client.worker_index, index)
            job.compute(client, serial_seconds + job.take_client_seconds(client))
            job.compute(client, row_seconds, thread_count)
            job.compute(client, durations[task], cpu_seconds[task] / durations[task])
            compute_seconds[pass_index] += (job.engine.now - start_time) / layout.worker_count

        for pass_index in range(PASS_COUNT):  # noqa: B007
            workload.run_pass(client, compute_step)
            client.allreduce_sum([0, 0])  # the training loop's decision to save or stop
            if client.is_root:
                pass_end_times.append(job.engine.now)

    sizes = costs.pull_bytes, costs.push_bytes, costs.read, costs.add
    table_costs = TableCosts(*(size * cells for size in sizes), costs.call * workload.cell_counts)
    job.run_workers(workload.specs, {workload.table_name: table_costs}, run_worker)
    seconds, total_thread_count = (
        pass_end_times[-1] - pass_end_times[-2],
        workload.partition.total_thread_count,
    )
    token_seconds = costs.token * workload.token_count / total_thread_count
    balanced_seconds = cpu_seconds.sum() / total_thread_count
    parts = [
        token_seconds,
        balanced_seconds - token_seconds + row_seconds * workload.step_count,
        durations.sum() / layout.worker_count - balanced_seconds,
        serial_seconds * workload.step_count
        + job.client_seconds / (PASS_COUNT * layout.worker_count),
    ]
    shared_seconds = compute_seconds[-1] - sum(parts)
    return Prediction(seconds, *parts, shared_seconds, seconds - compute_seconds[-1])
