"""Topic trends: each topic's proportion of the tokens in each period."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from topicmill.corpus.tokens import Tokens
from topicmill.kernels.text.string_set import StringSet

PERIOD_LENGTHS = {"day": 10, "month": 7, "year": 4}  # prefix lengths of an ISO 8601 date
MAX_PERIOD_COUNT, MIN_MEAN_DOCUMENTS = 120, 15  # limits for the automatic choice of a period


class Trends(NamedTuple):
    periods: list[str]  # sorted; periods without documents are omitted
    documents: np.ndarray  # the document count of each period
    proportions: np.ndarray  # periods x topics


def _sum_by_group(groups: np.ndarray, count: int, rows: np.ndarray) -> np.ndarray:
    size = len(groups)
    return sparse.csr_array((np.ones(size), (groups, np.arange(size))), (count, size)) @ rows


class TrendAccumulator:
    """Accumulates document counts and topic token counts by date."""

    def __init__(self, n_topics: int) -> None:
        self._dates, self._sums = StringSet(), np.zeros((0, n_topics + 1))

    def add_documents(self, dates: Tokens, lengths: np.ndarray, thetas: np.ndarray) -> None:
        date_ids = self._dates.add(dates.words)[dates.documents.words]
        doc_ids = dates.documents.document_indices
        self._sums = np.pad(self._sums, ((0, self._dates.size - len(self._sums)), (0, 0)))
        rows = np.column_stack(
            [np.ones(len(doc_ids)), thetas[doc_ids] * lengths[doc_ids, np.newaxis]]
        )
        self._sums += _sum_by_group(date_ids, len(self._sums), rows)

    def compute_trends(self, period: str | None = None) -> Trends:
        """Aggregate by `period`.

        The default is the shortest period that all dates specify and that yields at most
        MAX_PERIOD_COUNT periods with a mean of MIN_MEAN_DOCUMENTS or more; or else the year.
        """
        used = np.flatnonzero(self._sums[:, 1:].any(axis=1))
        dates = self._dates.strings.take(used).decode_all()
        max_period_count = min(MAX_PERIOD_COUNT, self._sums[:, 0].sum() / MIN_MEAN_DOCUMENTS)
        valid_lengths = (
            length
            for length in PERIOD_LENGTHS.values()
            if length <= min(map(len, dates), default=0)
            and len({date[:length] for date in dates}) <= max_period_count
        )
        length = PERIOD_LENGTHS[period] if period else next(valid_lengths, PERIOD_LENGTHS["year"])
        periods, groups = np.unique([date[:length] for date in dates], return_inverse=True)
        sums = _sum_by_group(groups, len(periods), self._sums[used])
        proportions = sums[:, 1:] / sums[:, 1:].sum(axis=1, keepdims=True)
        return Trends(periods.tolist(), sums[:, 0].astype(np.int64), proportions)
