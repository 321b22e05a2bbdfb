"""How often each row is merged, and which fraction of the ranks' summed change a merge applies."""

import math

import numpy as np

from topicmill.models.fasttext.hyperparameters import DEFAULT_LEARNING_RATE, FastTextHyperparameters
from topicmill.models.fasttext.merge_store import compute_gains
from topicmill.workers.fasttext.rows import ModelRows

RANK_THRESHOLD = 4  # runs on more ranks use shorter segments and more frequent merges
# The target number of steps on a row between its merges, summed over all ranks. The total overshoot
# grows with the rank count, so above RANK_THRESHOLD rows are merged twice as often.
STEPS_PER_MERGE = 128
MIN_MERGE_COUNT = 4  # per row and run
# The steps in which a row's error falls by a factor of e along its direction of highest curvature,
# for input and output rows. For embeddings they hold at the default --lr, --ws and --neg.
TIME_CONSTANTS = 15.0, 10.0
# CBOW is stable with higher gains, and needs them. Above RANK_THRESHOLD, that holds neither for
# --loss hs nor for the rows whose steps in a single round exceed the target between merges.
CBOW_TIME_CONSTANTS = 30.0, 30.0
# A word's vector is the mean of its rows. With fewer rows than this, each has more effect on the
# loss, so its steps get a higher weight: 4 without subwords.
REFERENCE_SUBWORD_COUNT = 16


def _compute_input_step_weight(rows: ModelRows) -> float:
    """Return the effect of a step on an input row, relative to a word with many subwords."""
    if rows.hyperparameters.is_classifier:
        return 1
    counts = rows.word_counts[: rows.frequent_word_count]
    rows_per_word = np.average(np.diff(rows.word_row_lists.starts), weights=counts)
    return math.sqrt(max(REFERENCE_SUBWORD_COUNT / rows_per_word, 1))


def _compute_time_constants(
    params: FastTextHyperparameters, rank_count: int, exceeds_target: bool
) -> tuple[float, float]:
    """Return the input and output rows' time constants. See CBOW_TIME_CONSTANTS."""
    input_constant, output_constant = TIME_CONSTANTS
    if params.is_classifier:
        return input_constant, output_constant
    allows_high_gains = rank_count <= RANK_THRESHOLD or (params.loss == "ns" and not exceeds_target)
    if params.model == "cbow" and allows_high_gains:
        input_constant, output_constant = CBOW_TIME_CONSTANTS
    # An input row's step is the sum of one gradient for each output row in its window.
    input_constant *= (FastTextHyperparameters.ws + 1) / (params.ws + 1)
    input_constant *= (FastTextHyperparameters.neg + 1) / (params.neg + 1)
    assert params.lr
    rate_ratio = params.lr / DEFAULT_LEARNING_RATE
    return input_constant / rate_ratio, output_constant / rate_ratio


def compute_merge_schedule(
    rows: ModelRows, rank_count: int, rounds_per_pass: int, paged_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's period, the power of 2 of rounds between its merges, and its gain.

    All resident rows are merged after about the same number of steps, so a round's message is
    small. `paged_rows` are merged in every round.
    """
    params, inputs = rows.hyperparameters, slice(rows.input_count)
    weights = np.ones(rows.size, np.float32)
    weights[inputs] = _compute_input_step_weight(rows)
    steps = weights * rows.compute_expected_steps().astype(np.float32) / rounds_per_pass
    max_periods = np.maximum(rounds_per_pass * params.passes / (MIN_MERGE_COUNT * weights), 1)
    max_periods[paged_rows] = 1
    merge_steps = STEPS_PER_MERGE if rank_count <= RANK_THRESHOLD else STEPS_PER_MERGE / 2
    targets = np.clip(merge_steps / np.maximum(steps, merge_steps / 2**30), 1, max_periods)
    periods = 1 << np.log2(targets).astype(np.int32)
    progress = steps * periods.astype(np.float32) / rank_count
    constants = [_compute_time_constants(params, rank_count, flag) for flag in (False, True)]
    for layer_index, span in enumerate((inputs, slice(rows.input_count, None))):
        within_target, above_target = (np.float32(pair[layer_index]) for pair in constants)
        progress[span] /= np.where(steps[span] > merge_steps, above_target, within_target)
    return periods, compute_gains(progress, rank_count)
