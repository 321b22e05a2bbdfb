"""The server-side store of the EM family: rows of Φ, their new counts, and the M-step.

A row holds regularized counts. Dividing them by their column totals gives φ.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.corpus.modalities import Modality
from topicmill.kernels import float_rows
from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.em.links import accumulate_joint_e_step
from topicmill.kernels.em.m_step import blend_rows, fill_random_rows
from topicmill.kernels.float_rows import (
    MIN_NONZERO_VALUE,
    FloatRows,
    compute_row_size,
    from_dense,
    to_dense,
    to_sparse_rows,
    view_dense_rows,
)
from topicmill.kernels.ragged import compute_offsets
from topicmill.models.em import m_step_protocol as protocol
from topicmill.models.em.regularizers import PhiRows
from topicmill.models.matrices import compute_reciprocals
from topicmill.models.topic_scores import TopicStatistics
from topicmill.ps.blocks import concatenate_blocks, slice_block
from topicmill.ps.spillable_buffer import SpillableBuffer
from topicmill.ps.stores import Store

CHUNK_CELLS = 1 << 17  # regularizers work on dense chunks of this size, which fit in the CPU cache
STATISTICS_CHUNK_CELLS = 1 << 20
_NO_FALLBACK = np.zeros(0, np.float32)


class _Chunk(NamedTuple):
    """The dense words x topics arguments of `blend_rows`."""

    rows: np.ndarray
    new_counts: np.ndarray
    fallback: np.ndarray


def from_csr(
    counts: Any, width: int, beta: float = 0, inverse_totals: np.ndarray | None = None
) -> FloatRows:
    """Convert a SciPy CSR array, or (counts + β) × `inverse_totals` if given, to `FloatRows`."""
    chunks, chunk_size = [], max(CHUNK_CELLS // width, 1)
    arrays = counts.data.astype(np.float32), counts.indices, counts.indptr
    counts = type(counts)(arrays, (counts.shape[0], width))
    for start in range(0, max(counts.shape[0], 1), chunk_size):
        dense = counts[start : start + chunk_size].toarray()
        if inverse_totals is not None:
            dense += np.float32(beta)
            dense *= np.pad(inverse_totals, (0, width - len(inverse_totals)))
        dense[dense < MIN_NONZERO_VALUE] = 0
        chunks.append(from_dense(dense, compute_row_size(np.count_nonzero(dense, axis=1), width)))
    return concatenate_blocks(chunks)  # type: ignore[arg-type, return-value]


class PhiStore(Store):
    """The rows of Φ for the word ids `keys`, which all belong to `modality`.

    `word_counts` covers the entire modality. If `spill_directory` is given, the rows are stored in
    a memory-mapped file there. A worker in the same process may read `rows` inside `with buffer`.
    """

    def __init__(
        self,
        config: protocol.MStepConfig,
        modality: Modality,
        keys: range,
        word_counts: np.ndarray,
        spill_directory: Path | None,
    ) -> None:
        self._config, self._modality, self._spill_directory = config, modality, spill_directory
        self.keys, self._offset = keys, keys.start - modality.first_word_id
        part_counts = word_counts[self._offset : self._offset + len(keys), np.newaxis]
        self._word_counts = part_counts.astype(np.float32)
        self._frequencies = self._word_counts / np.float32(max(word_counts.mean(), 1e-30))
        self._initial_counts: FloatRows | None = None
        self._link_terms: dict[int, np.ndarray] = {}  # by regularizer index
        self.rows = float_rows.allocate_float_rows(np.zeros(0, np.int64))

    def _set_rows(self, chunks: list[FloatRows]) -> None:
        """Replace the rows with `chunks`, and the new counts with zeros in the same layout."""
        sizes = np.concatenate([np.diff(chunk.starts) for chunk in chunks])
        self.buffer = SpillableBuffer([chunk.cells for chunk in chunks], self._spill_directory)
        self.rows = FloatRows(compute_offsets(sizes), self.buffer.values)

    def read(self, keys: np.ndarray) -> FloatRows:
        with self.buffer:
            return float_rows.take_rows(self.rows, keys)

    def add(self, keys: np.ndarray, deltas: FloatRows) -> None:
        with self.buffer:
            float_rows.add_deltas(self.rows, self.buffer.sums, keys, deltas, self._config.width)

    def call(self, opcode: int, arguments: list[np.ndarray]) -> np.ndarray:
        return self.execute_request(protocol.PhiRequest.decode(opcode, arguments))

    def execute_request(self, request: protocol.PhiRequest) -> np.ndarray:
        """A request without a result returns an empty array."""
        match request:
            case protocol.SetInitialCounts(starts, cells):
                self._initial_counts = FloatRows(starts, cells)
            case protocol.SetParentCounts(starts, columns, values):
                self._parent_counts = SparseRows(starts.copy(), columns.copy(), values.copy())
            case protocol.SetLinkTerm(regularizer_index, term):
                self._link_terms[regularizer_index] = term
            case protocol.RestoreRows(starts, cells):
                self._set_rows([FloatRows(starts, cells)])
            case protocol.InitializeRows():
                result = np.zeros(self._config.result_size)
                return self._blend_chunks(self._iterate_initial_chunks(), 1, 0, result)
            case protocol.RunParentEStep():
                with self.buffer:
                    return self._run_parent_e_step(request)
            case protocol.SumTerms():
                with self.buffer:
                    return self._sum_terms(request)
            case protocol.UpdateRows():
                with self.buffer:
                    return self._update_rows(request)
            case protocol.ComputeTopicStatistics():
                with self.buffer:
                    return self._compute_topic_statistics(request)
        return np.zeros(0)

    def _list_chunk_bounds(self, cell_count: int = CHUNK_CELLS) -> list[tuple[int, int]]:
        row_count, config = len(self.keys), self._config
        is_one_chunk = config.needs_whole_modality(self._modality)
        size = max(row_count if is_one_chunk else cell_count // config.width, 1)
        return [(start, min(start + size, row_count)) for start in range(0, row_count, size)]

    def _get_dense_rows(self, start: int, stop: int) -> np.ndarray:
        return to_dense(self.rows, self.rows.cells, start, stop, self._config.width)

    def _get_initial_counts(self, start: int, stop: int) -> np.ndarray:
        counts = self._initial_counts
        assert counts
        rows = to_dense(counts, counts.cells, start, stop, self._config.width)
        return rows * np.float32(self._modality.weight)

    def _get_new_counts(self, start: int, stop: int) -> np.ndarray:
        """Return the counts pushed since the last M-step, plus the retained initial counts."""
        counts = to_dense(self.rows, self.buffer.sums, start, stop, self._config.width)
        if self._initial_counts and (weight := self._config.retention_weight):
            return counts + self._get_initial_counts(start, stop) * np.float32(weight)
        return counts

    def _iterate_initial_chunks(self) -> Iterator[_Chunk]:
        config, topic_count = self._config, self._config.topic_count
        for start, stop in self._list_chunk_bounds():
            draws = np.empty((stop - start, topic_count), np.float32)
            fill_random_rows(config.seed, self.keys[start], config.init_zeros, draws)
            rows = np.zeros((stop - start, config.width), np.float32)
            if config.is_variational and not self._initial_counts:
                rows[:, :topic_count] = 0.8 + 0.4 * draws  # exp ψ amplifies noise in small counts
            else:
                scale = self._modality.weight * 2 / topic_count / (1 - config.init_zeros)
                rows[:, :topic_count] = draws * (self._word_counts[start:stop] * np.float32(scale))
            if self._initial_counts:
                initial_counts = self._get_initial_counts(start, stop)
                inherited_cells = np.ix_(initial_counts.any(axis=1), config.inherited_topics)
                rows[inherited_cells] *= np.float32(config.noise_weight)
                rows += initial_counts
            yield _Chunk(rows, rows, _NO_FALLBACK)

    def _run_parent_e_step(self, request: protocol.RunParentEStep) -> np.ndarray:
        """Add the parents' counts, distributed over their children, and return the link counts."""
        psi, link_sums, width = request.psi, np.zeros_like(request.psi), self._config.width
        inverse_totals = compute_reciprocals(request.totals)
        for start, stop in self._list_chunk_bounds():
            phi = self._get_dense_rows(start, stop) * inverse_totals
            counts = np.zeros_like(phi)
            parent_counts = slice_block(self._parent_counts, start, stop)
            assert isinstance(parent_counts, SparseRows)
            accumulate_joint_e_step(parent_counts, phi, psi, counts, link_sums)
            counts *= phi * np.float32(request.scale)
            keys, deltas = np.arange(start, stop), view_dense_rows(counts)
            float_rows.add_deltas(self.rows, self.buffer.sums, keys, deltas, width)
        return link_sums * psi

    def _iterate_terms(
        self,
        request: protocol.SumTerms | protocol.UpdateRows,
        start: int,
        rows: np.ndarray,
        counts: np.ndarray,
    ) -> Iterator[tuple[int, np.ndarray, float]]:
        """Yield each active regularizer's index, term at strength 1 and Σ |term| for one chunk."""
        phi, cutoff_rows = rows * compute_reciprocals(request.totals), iter(request.cutoffs)
        stop = start + len(rows)
        frequencies = self._frequencies[start:stop]

        def get_words() -> list[str]:
            words = self._config.get_words(self._modality.name)
            return words[self._offset + start : self._offset + stop]

        for index, bound in enumerate(self._config.regularizers):
            columns = bound.columns
            cutoffs = next(cutoff_rows)[columns] if bound.regularizer.rank() else np.zeros(0)
            if request.factors[index]:
                view = PhiRows(phi[:, columns], counts[:, columns], frequencies, cutoffs, get_words)
                if index in self._link_terms:
                    term = self._link_terms[index][start:stop, columns]
                else:
                    term = np.asarray(bound.regularizer.phi(view), np.float32)
                norm = float(np.abs(term).sum()) * view.phi.size / term.size
                if not np.isfinite(norm):
                    raise TopicmillError(f"the regularizer {bound.name} returned NaN or infinity")
                yield index, term, norm

    def _sum_terms(self, request: protocol.SumTerms) -> np.ndarray:
        totals, norms = np.zeros(self._config.width), np.zeros(len(request.factors))
        for start, stop in self._list_chunk_bounds():
            rows, counts = self._get_dense_rows(start, stop), self._get_new_counts(start, stop)
            totals += counts.sum(axis=0)
            for index, _, norm in self._iterate_terms(request, start, rows, counts):
                norms[index] += norm
        return np.r_[totals, norms]

    def _update_rows(self, request: protocol.UpdateRows) -> np.ndarray:
        regularizers, result = self._config.regularizers, np.zeros(self._config.result_size)
        active = [
            bound for bound, factor in zip(regularizers, request.factors, strict=True) if factor
        ]
        if not (active or self._config.retention_weight):  # no row can grow, so none is expanded
            sums, rho, beta = self.buffer.sums, request.rho, request.beta
            self.rows = self._blend_rows(self.rows, sums, _NO_FALLBACK, rho, beta, result)
            return result
        effects = protocol.MStepResult.from_vector(result, self._config.width).effects
        keeps_rows_nonempty = any(bound.is_relative for bound in active)

        def iterate_chunks() -> Iterator[_Chunk]:
            for start, stop in self._list_chunk_bounds():
                rows, counts = self._get_dense_rows(start, stop), self._get_new_counts(start, stop)
                regularized = counts
                if active:
                    regularized = counts.copy()
                    for index, term, norm in self._iterate_terms(request, start, rows, counts):
                        factor = request.factors[index]
                        regularized[:, regularizers[index].columns] += np.float32(factor) * term
                        effects[index] += factor * norm
                yield _Chunk(rows, regularized, counts if keeps_rows_nonempty else _NO_FALLBACK)

        return self._blend_chunks(iterate_chunks(), request.rho, request.beta, result)

    def _blend_rows(
        self,
        rows: FloatRows,
        new_counts: np.ndarray,
        fallback: np.ndarray,
        rho: float,
        beta: float,
        result: np.ndarray,
    ) -> FloatRows:
        """Run `blend_rows` in place, add the statistics to `result`, and return the packed rows."""
        config, scratch = self._config, np.zeros((4, self._config.width), np.float32)
        stays_dense = config.is_variational  # exp ψ(0 + β) > 0
        blend_rows(rows, new_counts, float(rho), fallback, stays_dense, scratch, result)
        if beta:
            from scipy.special import digamma  # slow to import

            indices = np.arange(29, len(rows.cells), 61)  # a prime stride samples every topic
            sample = rows.cells[indices[indices % config.width < config.topic_count]]
            digamma_sample = protocol.MStepResult.from_vector(result, config.width).digamma_sample
            digamma_sample += digamma(sample + beta).sum(), len(sample)
        return FloatRows(rows.starts, rows.cells[: rows.starts[-1]])

    def _blend_chunks(
        self, chunks: Iterator[_Chunk], rho: float, beta: float, result: np.ndarray
    ) -> np.ndarray:
        """Store the blended rows, reset the new counts, and add the statistics to `result`."""
        blended = []
        for dense, new_counts, fallback in chunks:
            rows = view_dense_rows(dense)
            rows = self._blend_rows(rows, new_counts.ravel(), fallback.ravel(), rho, beta, result)
            has_shrunk = len(rows.cells) < dense.size  # a view would keep all of `dense` in memory
            blended.append(FloatRows(rows.starts, rows.cells.copy()) if has_shrunk else rows)
        # Dense chunks are views of the rows, so they were updated in place if all remain dense.
        if all(np.may_share_memory(chunk.cells, self.rows.cells) for chunk in blended):
            self.buffer.sums[:] = 0
        else:
            self._set_rows(blended)
        return result

    def _compute_topic_statistics(self, request: protocol.ComputeTopicStatistics) -> np.ndarray:
        topic_count, width = self._config.topic_count, self._config.width
        statistics = TopicStatistics.create_empty(topic_count, request.top_count)
        for start, stop in self._list_chunk_bounds(STATISTICS_CHUNK_CELLS):
            rows = FloatRows(self.rows.starts[start : stop + 1], self.rows.cells)
            if request.uses_new_counts:
                rows = view_dense_rows(self._get_new_counts(start, stop))
            statistics.add_rows(to_sparse_rows(rows, width), self._offset + start)
        return np.hstack([statistics.sums, statistics.top_entries.reshape(topic_count, -1)])
