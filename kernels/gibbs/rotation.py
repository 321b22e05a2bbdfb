"""The rotation of a rank's threads over the word partitions of a slice, within one kernel call.

At step k, thread i owns partition (i × spacing + k) % n_partitions, which thread i + 1 owned
`spacing` steps earlier, and updates its rows in place. Each thread has a private copy of n_t. The
steps are grouped into epochs, and at the start of epoch e a thread adds the changes that the others
made in epoch e - 2. Neither the rows nor the totals that a thread reads depend on timing.
"""

from typing import Any, NamedTuple

import numpy as np

from topicmill.kernels.counters import add_atomically, advance_counter, wait_for_counter
from topicmill.kernels.jit import inline, offset_pointer


class Rotation(NamedTuple):
    """The state that all threads share. Counters and `total_deltas` are zeros at the start."""

    n_threads: int
    n_partitions: int  # a multiple of `n_threads`
    epoch_length: int  # in steps
    counters: np.ndarray  # each thread's steps, each epoch's finished threads, and the barriers
    totals: np.ndarray  # int64 (>= n_topics,): n_t at the start. Read-only
    total_deltas: np.ndarray  # int64 (n_epochs, n_topics): the change of n_t in each epoch


@inline
def _publish_totals(step: Any, epoch: Any) -> None:
    """Add this thread's change of n_t to the epoch's sum, and store it in `base_totals`."""
    rotation = step.rotation
    for t in range(step.n_topics):
        step.base_totals[t] = delta = step.totals[t] - step.base_totals[t]
        if delta:
            add_atomically(offset_pointer(rotation.total_deltas, epoch * step.n_topics + t), delta)
    advance_counter(rotation.counters, rotation.n_threads + epoch, 1)


@inline
def _start_epoch(step: Any, epoch: Any) -> Any:
    """Update this thread's n_t for `epoch`. Return False if the rotation was aborted."""
    rotation = step.rotation
    if epoch >= 2:
        if not wait_for_counter(
            rotation.counters, rotation.n_threads + epoch - 2, rotation.n_threads
        ):
            return False
        for t in range(step.n_topics):
            all_deltas = rotation.total_deltas[(epoch - 2) * step.n_topics + t]
            step.totals[t] += all_deltas - step.previous_deltas[t]
    elif epoch == 0:
        for t in range(step.n_topics):
            step.totals[t] = rotation.totals[t]
    for t in range(step.n_topics):
        step.previous_deltas[t], step.base_totals[t] = step.base_totals[t], step.totals[t]
    return True


@inline
def is_epoch_start(step: Any, k: Any) -> Any:
    """Return whether `acquire_partition` may change `step.totals` at step `k`."""
    return k % step.rotation.epoch_length == 0


@inline
def acquire_partition(step: Any, k: Any) -> Any:
    """Wait for the partition of step `k`, and return the bounds of its visits.

    If the rotation was aborted, both are -1, and the kernel must return without another access.
    """
    rotation = step.rotation
    spacing = rotation.n_partitions // rotation.n_threads
    if is_epoch_start(step, k) and not _start_epoch(step, k // rotation.epoch_length):
        return -1, -1
    previous_owner = (step.thread + 1) % rotation.n_threads
    if not wait_for_counter(rotation.counters, previous_owner, k + 1 - spacing):
        return -1, -1
    partition = (step.thread * spacing + k) % rotation.n_partitions
    return step.visit_starts[partition], step.visit_starts[partition + 1]


@inline
def release_partition(step: Any, k: Any) -> None:
    """Pass the partition of step `k` to its next owner."""
    rotation = step.rotation
    advance_counter(rotation.counters, step.thread, 1)
    if is_epoch_start(step, k + 1) or k + 1 == rotation.n_partitions:
        _publish_totals(step, k // rotation.epoch_length)
