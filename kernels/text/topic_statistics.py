"""Per-topic statistics for the topic scores, accumulated from sparse rows of n_wt."""

import numpy as np

from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.jit import as_pointer, kernel

KERNEL_THRESHOLD = 0.1  # a topic's lexical kernel is the set of words with p(t | w) >= this
MASS, NONZEROS, KERNEL_WORDS, KERNEL_MASS, KERNEL_PROBABILITY_SUM = range(SUM_COLUMN_COUNT := 5)


@kernel
def accumulate_topic_statistics(
    counts: SparseRows, first_word: int, sums: np.ndarray, top: np.ndarray
) -> None:
    """Accumulate the statistics of `counts`, whose row i belongs to word `first_word + i`.

    sums: float64 (n_topics, SUM_COLUMN_COUNT). Incremented.
    top: float64 (n_topics, n_ranks, 2). Updated: each topic's largest (count, word) pairs in
        descending order of count, with ties in word order.
    """
    rows, n_ranks = as_pointer(counts), top.shape[1]
    for i in range(len(counts.starts) - 1):
        word_total = 0.0
        for j in range(rows.starts[i], rows.starts[i + 1]):
            word_total += rows.values[j]
        for j in range(rows.starts[i], rows.starts[i + 1]):
            t, count = rows.columns[j], rows.values[j]
            sums[t, MASS] += count
            sums[t, NONZEROS] += count > 0
            if count > 0 and count >= KERNEL_THRESHOLD * word_total:
                sums[t, KERNEL_WORDS] += 1
                sums[t, KERNEL_MASS] += count
                sums[t, KERNEL_PROBABILITY_SUM] += count / word_total
            rank = n_ranks
            while rank > 0 and top[t, rank - 1, 0] < count:
                rank -= 1
                if rank + 1 < n_ranks:
                    top[t, rank + 1, 0] = top[t, rank, 0]
                    top[t, rank + 1, 1] = top[t, rank, 1]
            if rank < n_ranks:
                top[t, rank, 0], top[t, rank, 1] = count, first_word + i
