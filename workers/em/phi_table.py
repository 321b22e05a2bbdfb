"""A worker's interface to the Φ table: pulling rows, pushing counts, and running the M-step."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.common.thread_pool import ThreadPool
from topicmill.corpus.modalities import Modality
from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.em.e_step import normalize_phi
from topicmill.kernels.float_rows import (
    FloatRows,
    ReusableBuffer,
    extend_offsets,
    take_rows,
    to_dense,
    to_sparse_rows,
)
from topicmill.kernels.text.topic_statistics import SUM_COLUMN_COUNT
from topicmill.models.em import m_step_protocol as protocol
from topicmill.models.em.phi_parts import KeySpan, PartRows, open_parts
from topicmill.models.em.phi_store import from_csr
from topicmill.models.initial_model import InitialModel
from topicmill.models.matrices import compute_reciprocals
from topicmill.models.topic_scores import TopicStatistics, merge_top_entries
from topicmill.ps.client import Client
from topicmill.workers.base import KeyedRaggedArray
from topicmill.workers.em.config import EmConfig
from topicmill.workers.em.plan import TablePart, split_into_waves

T = TypeVar("T")
MAX_EXPORTED_PARTS = 8  # that are held at a time; more would only wait for the file
_Requests = Sequence[protocol.PhiRequest | None]  # one for each modality; None skips it


class PhiTable:
    """Each worker requests the M-step of its `owned_parts`, and all hold the column totals.

    Construction is collective.
    """

    def __init__(
        self,
        config: EmConfig,
        parts: list[TablePart],
        client: Client,
        pool: ThreadPool,
        beta: float,
    ) -> None:
        self._corpus, self._modalities = config.corpus, config.modalities
        self._m_step, self._parts, self._client, self.beta = config.m_step, parts, client, beta
        tables = [client.get_table("phi", index) for index in range(len(parts))]
        self._pool, self.stores = pool, open_parts(tables, pool)
        self.owned_parts = range(client.worker_index, len(parts), client.worker_count)
        self._phi_buffer = ReusableBuffer()
        self._first_keys = np.array([part.keys.start for part in parts])
        if config.task.initial_model:
            self._send_initial_counts(config.task.initial_model)
        if snapshot := config.task.snapshot:

            def read_part(index: int) -> protocol.PhiRequest:
                rows = snapshot.read_keys("rows", self.list_keys([index]))
                return protocol.RestoreRows(rows.starts, *rows.fields)

            self._send_to_owned_parts(read_part)
            self._set_result(snapshot.arrays["update"].reshape(len(self._modalities), -1))
            client.wait_at_barrier()
        else:
            requests = [protocol.InitializeRows()] * len(self._modalities)
            self._set_result(self._sum_responses(requests, self._m_step.result_size))

    def _send_initial_counts(self, initial_model: InitialModel) -> None:
        from scipy.sparse import identity  # slow to import

        topic_map = identity(self._m_step.topic_count, format="csr")[self._m_step.inherited_topics]

        def create_request(_: Modality, counts: Any) -> protocol.PhiRequest:
            return protocol.SetInitialCounts(*from_csr(counts @ topic_map, self._m_step.width))

        self.send_aligned_counts(initial_model, create_request)

    def send_aligned_counts(
        self, model: InitialModel, create_request: Callable[[Modality, Any], protocol.PhiRequest]
    ) -> None:
        """Send each owned part a request, made from its rows of `model` as a CSR array."""
        counts = [model.get_aligned_counts(self._corpus, m.name) for m in self._modalities]

        def convert_part(index: int) -> protocol.PhiRequest:
            modality_index, keys = self._parts[index]
            modality = self._modalities[modality_index]
            start = keys.start - modality.first_word_id
            return create_request(modality, counts[modality_index][start : start + len(keys)])

        self._send_to_owned_parts(convert_part)

    def _send_to_owned_parts(self, create_request: Callable[[int], protocol.PhiRequest]) -> None:
        for wave in split_into_waves(self.owned_parts, self._pool.thread_count):
            requests = self._pool.map(create_request, wave)
            self.stores.execute_requests(dict(zip(wave, requests, strict=True)))

    def list_keys(self, part_indices: Sequence[int]) -> np.ndarray:
        spans = [self._parts[index].keys for index in part_indices]
        return np.concatenate([np.arange(span.start, span.stop) for span in spans])

    def _set_result(self, vectors: np.ndarray) -> None:
        """Store the `MStepResult` vectors of the last M-step, which have one row per modality."""
        self.result_vectors = vectors
        self.last_result = protocol.MStepResult.from_vector(vectors, self._m_step.width)
        if not np.isfinite(vectors).all():
            raise TopicmillError("the counts overflowed; lower the regularizers' strengths")
        if not self.last_result.totals[0].any():
            raise TopicmillError("the regularizers emptied every topic; lower their strengths")

    def _request_owned_parts(self, requests: _Requests) -> Iterator[tuple[int, np.ndarray]]:
        """Send each owned part its modality's request. Yields modality indices and responses."""
        modalities = {index: self._parts[index].modality_index for index in self.owned_parts}
        selected = {i: request for i in modalities if (request := requests[modalities[i]])}
        return zip(
            map(modalities.__getitem__, selected),
            self.stores.execute_requests(selected),
            strict=True,
        )

    def _sum_responses(self, requests: _Requests, response_size: int) -> np.ndarray:
        """Return the sum of all parts' responses, with one row per modality. Collective."""
        sums = np.zeros((len(requests), response_size))
        for modality_index, response in self._request_owned_parts(requests):
            sums[modality_index] += response
        return self._client.allreduce_sum(sums)

    def run_parent_e_step(self, psi: np.ndarray, scale: float) -> np.ndarray:
        """Run `RunParentEStep` on all parts, and return the summed link counts. Collective."""
        requests = [protocol.RunParentEStep(row, psi, scale) for row in self.last_result.totals]
        responses = (response for _, response in self._request_owned_parts(requests))
        return self._client.allreduce_sum(sum(responses, np.zeros(psi.shape)))

    def compute_topic_statistics(
        self, modality_index: int, top_count: int, uses_new_counts: bool = False
    ) -> TopicStatistics:
        """Return the statistics of a modality's rows, or of its new counts. Collective."""
        requests: list[protocol.PhiRequest | None] = [None] * len(self._modalities)
        requests[modality_index] = protocol.ComputeTopicStatistics(top_count, int(uses_new_counts))
        sums, top_entries = TopicStatistics.create_empty(self._m_step.topic_count, top_count)
        for _, response in self._request_owned_parts(requests):
            sums += response[:, :SUM_COLUMN_COUNT]
            entries = response[:, SUM_COLUMN_COUNT:].reshape(top_entries.shape)
            # The parts are in word order, so most have no entry above a topic's current ones.
            if len(topics := (entries[:, 0, 0] > top_entries[:, -1, 0]).nonzero()[0]):
                top_entries[topics] = merge_top_entries(top_entries[topics], entries[topics])
        sums = self._client.allreduce_sum(sums)
        return TopicStatistics(sums, self._client.start_reduction(top_entries, "largest")())

    def _split_keys(self, keys: np.ndarray) -> list[KeySpan]:
        """Return the index of each part that has any of `keys`, and its bounds within `keys`."""
        bounds = pairwise([*keys.searchsorted(self._first_keys).tolist(), len(keys)])
        return [(index, start, stop) for index, (start, stop) in enumerate(bounds) if start < stop]

    def pull_phi(self, keys: np.ndarray, beta_offset: float) -> tuple[FloatRows, FloatRows]:
        """Return the normalized φ rows of `keys` (sorted int64), and zero counts in their layout.

        The next call overwrites both. `beta_offset` is added to β in the numerator only, to avoid
        favoring large topics.
        """
        spans, starts = self._split_keys(keys), np.zeros(len(keys) + 1, np.int64)
        blocks = list(zip(spans, self.stores.read_rows(keys, spans), strict=True))
        for (_, start, stop), (rows, indices, _) in blocks:
            extend_offsets(rows, indices, starts[start : stop + 1])
        cells = self._phi_buffer.get_array(starts[-1])
        counts = self.stores.allocate_counts(starts[-1])
        normalizers = [self._compute_normalizers(index) for index in range(len(self._modalities))]
        topic_count, beta = self._m_step.topic_count, float(self.beta + beta_offset)

        def normalize_block(block: tuple[KeySpan, PartRows]) -> None:
            (index, start, stop), (rows, indices, guard) = block
            scales = normalizers[self._parts[index].modality_index]
            with guard:
                out = FloatRows(starts[start : stop + 1], cells)
                normalize_phi(rows, indices, scales, topic_count, beta, out, counts)

        self._pool.map(normalize_block, blocks)
        return FloatRows(starts, cells), FloatRows(starts, counts)

    def _compute_normalizers(self, modality_index: int) -> np.ndarray:
        """Return 1 / n_t, or 1 / exp ψ(n_t + Wβ) for variational LDA."""
        totals = self.last_result.totals[modality_index].copy()
        if self.beta:  # an approximation of exp ψ(x) that is accurate for large x
            word_count = self._modalities[modality_index].size
            x = totals[: self._m_step.topic_count] + self.beta * word_count
            asymptotic = x - 0.5 + 1 / (24 * np.maximum(x - 0.5, 0.5))
            totals[: len(x)] = np.maximum(asymptotic, x * x / 2 * (x < 1))
        return compute_reciprocals(totals)

    def push_counts(self, keys: np.ndarray, counts: FloatRows) -> None:
        """Add the counts that `pull_phi` returned, and do not use them again. Collective."""
        self.stores.add_counts(keys, self._split_keys(keys), counts)

    def _compute_cutoffs(self, factors: np.ndarray) -> np.ndarray:
        """Return `PhiRows.cutoffs` for each modality and each regularizer with a `rank()`."""
        ranks = [bound.regularizer.rank() for bound in self._m_step.regularizers]
        indices = np.flatnonzero(ranks)
        cutoffs = np.zeros((len(factors), len(indices), self._m_step.topic_count), np.float32)
        for row, index in enumerate(indices):
            for modality_index in np.flatnonzero(factors[:, index]).tolist():
                statistics = self.compute_topic_statistics(modality_index, ranks[index], True)
                cutoffs[modality_index, row] = statistics.top_entries[:, -1, 0]
        return cutoffs

    def run_m_step(self, pass_number: int, rho: float, fits_beta: bool) -> None:
        """Regularize the new counts and blend them into Φ with the weight `rho`. Collective."""
        regularizers, width = self._m_step.regularizers, self._m_step.width
        applies = [[m.name in bound.modalities for bound in regularizers] for m in self._modalities]
        strengths = [bound.regularizer.strength_in(pass_number) for bound in regularizers]
        factors = np.array(applies, bool) * np.array(strengths)  # modalities x regularizers
        totals, cutoffs = self.last_result.totals, self._compute_cutoffs(factors)
        relative_factors = factors * np.array([bound.is_relative for bound in regularizers], bool)
        if relative_factors.any():
            requests = list(map(protocol.SumTerms, totals, relative_factors, cutoffs))
            sums = self._sum_responses(requests, width + len(regularizers))
            for modality_index, index in np.argwhere(relative_factors):
                token_count = sums[modality_index, regularizers[index].topics].sum()
                norm = sums[modality_index, width + index]
                factors[modality_index, index] *= token_count / norm if norm else 0
        updates = [
            protocol.UpdateRows(totals[i], factors[i], cutoffs[i], rho, self.beta * fits_beta)
            for i in range(len(self._modalities))
        ]
        self._set_result(self._sum_responses(updates, self._m_step.result_size))

    def _map_rows(self, task: Callable[[KeySpan, FloatRows], T], keys: np.ndarray) -> list[T]:
        """Call `task` on the pool with a copy of the rows of `keys` in each part."""
        spans = self._split_keys(keys)

        def process_block(block: tuple[KeySpan, PartRows]) -> T:
            span, (rows, indices, guard) = block
            with guard:
                return task(span, take_rows(rows, indices))

        blocks = zip(spans, self.stores.read_rows(keys, spans), strict=True)
        return self._pool.map(process_block, list(blocks))

    def pull_topic_posteriors(self, keys: np.ndarray) -> np.ndarray:
        """Return p(t | w) for the word ids `keys`, as dense rows."""
        posteriors = np.empty((len(keys), self._m_step.width), np.float32)

        def normalize_rows(span: KeySpan, rows: FloatRows) -> None:
            _, start, stop = span
            counts = to_dense(rows, rows.cells, 0, stop - start, self._m_step.width)
            scales = compute_reciprocals(counts.sum(axis=1))[:, np.newaxis]
            np.multiply(counts, scales, out=posteriors[start:stop])

        self._map_rows(normalize_rows, keys)
        return posteriors

    def _export_parts(
        self, part_indices: Sequence[int], convert: Callable[[np.ndarray, FloatRows], T]
    ) -> Iterator[T]:
        """Yield `convert(keys, rows)` of each part. Advancing the iterator uses the pool."""
        for wave in split_into_waves(
            part_indices, min(self._pool.thread_count, MAX_EXPORTED_PARTS)
        ):
            yield from self._map_rows(
                lambda span, rows: convert(self.list_keys(span[:1]), rows), self.list_keys(wave)
            )

    def iterate_owned_rows(self) -> Iterator[KeyedRaggedArray]:
        """Yield the owned parts for a snapshot, after an empty chunk that defines the dtypes."""
        empty_cells = np.zeros(0, np.float32)
        yield KeyedRaggedArray(self._first_keys[:0], np.zeros(1, np.int64), (empty_cells,))
        yield from self._export_parts(
            self.owned_parts, lambda keys, rows: KeyedRaggedArray(keys, rows.starts, (rows.cells,))
        )

    def iterate_counts(self, modality: Modality) -> Iterator[tuple[np.ndarray, SparseRows]]:
        """Yield each part of `modality` as word ids within the modality, and unweighted counts."""

        def convert_part(keys: np.ndarray, rows: FloatRows) -> tuple[np.ndarray, SparseRows]:
            counts = to_sparse_rows(rows, self._m_step.width)
            counts.values[:] /= modality.weight
            return keys - modality.first_word_id, counts

        modalities = [self._modalities[part.modality_index] for part in self._parts]
        return self._export_parts(
            [i for i, m in enumerate(modalities) if m is modality], convert_part
        )
