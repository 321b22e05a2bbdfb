"""The terms of link regularizers. Each worker computes them for the parts of Φ that it owns."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from topicmill.common.errors import TopicmillError
from topicmill.common.thread_pool import ThreadPool
from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.ragged import compute_balanced_cuts, compute_offsets
from topicmill.models.em.link_regularizers import LinkRegularizer
from topicmill.models.em.m_step_protocol import PhiRequest, SetLinkTerm
from topicmill.ps.blocks import RowBlock, concatenate_blocks, slice_block
from topicmill.ps.client import Client
from topicmill.workers.em.config import EmConfig
from topicmill.workers.em.pairs import PairCounter
from topicmill.workers.em.phi_table import PhiTable
from topicmill.workers.em.plan import PART_CELLS, WorkPlan, split_into_waves


class _LinkChunk(NamedTuple):
    """The links from some parts to a set of words that is small enough for one pull."""

    target_keys: np.ndarray
    links: SparseRows  # its columns are indices into `target_keys`


class _LinkWave(NamedTuple):
    """A regularizer's links from up to one part per thread. The threads share each pull."""

    regularizer_index: int
    part_indices: Sequence[int]
    chunks: list[_LinkChunk]


def _split_links(
    links: SparseRows, first_word_id: int, max_targets: int, pool: ThreadPool
) -> list[_LinkChunk]:
    is_target = np.bincount(links.columns) > 0
    target_keys = np.flatnonzero(is_target) + first_word_id
    indices = compute_offsets(is_target)[links.columns]

    def select_chunk(start: int) -> _LinkChunk:
        mask = (indices >= start) & (indices < start + max_targets)
        columns = (indices[mask] - start).astype(np.uint32)
        subset = SparseRows(compute_offsets(mask)[links.starts], columns, links.values[mask])
        return _LinkChunk(target_keys[start : start + max_targets], subset)

    return pool.map(select_chunk, range(0, len(target_keys), max_targets))


class LinkTerms:
    """The links of the owned parts, for every link regularizer. Construction is collective."""

    def __init__(
        self, config: EmConfig, plan: WorkPlan, client: Client, pool: ThreadPool, phi: PhiTable
    ) -> None:
        self._config, self._plan, self._client, self._phi = config, plan, client, phi
        self._regularizers: dict[int, LinkRegularizer] = {}  # by regularizer index
        self._pool, self._waves = pool, list[_LinkWave]()
        for index, bound in enumerate(config.m_step.regularizers):
            if not isinstance(bound.regularizer, LinkRegularizer):
                continue
            self._regularizers[index] = bound.regularizer
            for modality_index, modality in enumerate(config.modalities):
                if modality.name not in bound.modalities:
                    continue
                if not client.allreduce_sum([self._collect_links(index, modality_index)])[0]:
                    cause = f"there are no links between tokens of the modality {modality.name!r}"
                    raise TopicmillError(f"the regularizer {bound.name} has no effect: {cause}")

    def _collect_links(self, regularizer_index: int, modality_index: int) -> int:
        """Store the links of the owned parts of one modality, and return their number."""
        config, parts = self._config, self._plan.parts
        regularizer = self._regularizers[regularizer_index]
        modality = config.modalities[modality_index]
        word_counts = config.corpus.modalities[modality.name]
        owned = [i for i in self._phi.owned_parts if parts[i].modality_index == modality_index]
        part_words = [self._phi.list_keys([index]) - modality.first_word_id for index in owned]
        get_words = partial(config.m_step.get_words, modality.name)
        if explicit := regularizer.read_explicit_links(get_words):
            part_links = [[slice_block(explicit, ids[0], ids[-1] + 1)] for ids in part_words]
        else:

            def select_links(_: np.ndarray, pairs: SparseRows) -> RowBlock:
                return regularizer.select_links(pairs, word_counts)

            counter = PairCounter(config, self._plan, self._client, self._pool)
            part_links = list(
                counter.count_neighbors(modality.name, regularizer.window, part_words, select_links)
            )
        link_count, max_targets = 0, PART_CELLS // config.m_step.width + 1
        for wave in split_into_waves(owned, self._pool.thread_count):
            links = concatenate_blocks([block for _ in wave for block in part_links.pop(0)])
            assert isinstance(links, SparseRows)
            chunks = _split_links(links, modality.first_word_id, max_targets, self._pool)
            self._waves.append(_LinkWave(regularizer_index, wave, chunks))
            link_count += len(links.values)
        return link_count

    def _compute_term(self, wave: _LinkWave) -> np.ndarray:
        regularizer, phi = self._regularizers[wave.regularizer_index], self._phi
        sources = phi.pull_topic_posteriors(phi.list_keys(wave.part_indices))
        totals = phi.last_result.totals[self._plan.parts[wave.part_indices[0]].modality_index]
        prior = (totals / (totals.sum() or 1)).astype(np.float32)
        term = np.zeros(sources.shape, np.float32)

        def add_term(links: SparseRows, targets: np.ndarray, bounds: tuple[int, int]) -> None:
            rows, block = slice(*bounds), slice_block(links, *bounds)
            assert isinstance(block, SparseRows)
            term[rows] += regularizer.compute_link_term(block, sources[rows], targets, prior)

        for target_keys, links in wave.chunks:
            costs = links.starts + np.arange(len(links.starts))
            cuts = compute_balanced_cuts(costs, 2 * self._pool.thread_count)
            task = partial(add_term, links, phi.pull_topic_posteriors(target_keys))
            self._pool.map(task, list(pairwise(cuts)))
        return term

    def send_terms(self, pass_number: int) -> None:
        """Compute the active terms and send them to the servers, before an M-step. Collective."""
        active = {i for i, r in self._regularizers.items() if r.strength_in(pass_number)}
        for wave in self._waves:
            if wave.regularizer_index in active:
                term, requests = self._compute_term(wave), dict[int, PhiRequest]()
                for index in wave.part_indices:
                    part_term, term = np.split(term, [len(self._plan.parts[index].keys)])
                    requests[index] = SetLinkTerm(wave.regularizer_index, part_term)
                self._phi.stores.execute_requests(requests)
        if active:
            self._client.wait_at_barrier()  # no M-step may start until every worker has read Φ
