"""The layout of a batch for a parallel E-step: by document to fit θ, and by word to count.

A tile is a run of documents whose θ fit in the CPU cache, with its own inverted index. A group has
the tiles that the threads fit before they count them, which bounds the memory for θ.
"""

from typing import NamedTuple

import numpy as np

from topicmill.common.thread_pool import ThreadPool
from topicmill.kernels.em.e_step import Bags
from topicmill.kernels.em.edges import Edges, get_max_row_size
from topicmill.kernels.em.word_counts import Postings, invert_tile
from topicmill.kernels.ragged import compute_balanced_cuts, compute_offsets, split_by_size
from topicmill.workers.em.config import EmConfig

GROUP_LOAD = 1 << 20  # per thread; see `_compute_loads`
TILE_TOKENS = 1 << 19
WORDS_PER_LOAD, EDGE_TOKENS_PER_LOAD = 512, 4
DOCUMENT_TASKS_PER_THREAD, ROW_TASKS_PER_THREAD = 32, 8
NEW_ROW_COST = 3  # of loading a row, relative to counting one of its entries
_SAMPLES_PER_ROW_TASK = 64
NO_CENTERS = np.zeros(0, np.int64)


class Tile(NamedTuple):
    """Documents, or the pseudo-documents of word pairs, whose rows are word ids."""

    bags: Bags
    edges: Edges | None = None
    centers: np.ndarray = NO_CENTERS  # the center word of each pseudo-document

    def sum_weights(self) -> float:
        weight = self.bags.weights.sum(dtype=np.float64)
        if self.edges:
            weight += (np.diff(self.edges.token_starts) * self.edges.weights).sum()
        return float(weight)


class TileGroup(NamedTuple):
    tiles: range
    document_tasks: np.ndarray  # the bounds of a `TaskQueue`, the largest task first


class InvertedIndex(NamedTuple):
    postings: Postings
    row_tasks: np.ndarray  # the bounds of a `TaskQueue`


class TiledDocuments(NamedTuple):
    """Concatenated tiles, whose rows are indices into the batch's keys."""

    bags: Bags
    edges: Edges | None
    token_edges: Edges | None  # one edge per token, if some passes split the edges
    centers: np.ndarray
    words: InvertedIndex
    edge_tokens: InvertedIndex | None
    groups: list[TileGroup]
    max_word_count: int  # of a document
    max_edge_count: int
    weight: float


class EmBatch(NamedTuple):
    keys: np.ndarray  # its word ids, ascending
    documents: TiledDocuments | None
    pairs: TiledDocuments | None


def _compute_loads(lengths: np.ndarray, width: int, has_edges: bool) -> np.ndarray:
    """Return each document's cells of θ, plus a fraction of the cells of its tokens' rows."""
    return width + width * lengths // (EDGE_TOKENS_PER_LOAD if has_edges else WORDS_PER_LOAD)


def split_into_tiles(lengths: np.ndarray, width: int, has_edges: bool) -> list[range]:
    """Return the nonempty ranges of documents that form tiles, given their token counts."""
    loads = np.maximum(
        _compute_loads(lengths, width, has_edges), lengths * GROUP_LOAD // TILE_TOKENS
    )
    return [span for span in split_by_size(loads, GROUP_LOAD) if span]


def _split_into_tasks(starts: np.ndarray, task_count: int) -> np.ndarray:
    """Return the bounds of tasks of similar size. The largest are first, so that none ends late."""
    cuts = np.unique(compute_balanced_cuts(starts, task_count))
    order = np.argsort(-np.diff(starts[cuts]), kind="stable")
    return np.stack([cuts[:-1], cuts[1:]], axis=1)[order]


def _create_index(postings: Postings, row_count: int, thread_count: int) -> InvertedIndex:
    """Divide the rows into tasks, whose costs are estimated from a sample of the entries."""
    task_count, rows = ROW_TASKS_PER_THREAD * thread_count, postings.rows
    sample = np.arange(1, len(rows), len(rows) // (_SAMPLES_PER_ROW_TASK * task_count) + 1)
    costs = 1 + NEW_ROW_COST * (rows[sample] != rows[sample - 1])
    row_costs = np.bincount(rows[sample], costs, row_count).astype(np.int64)
    return InvertedIndex(postings, _split_into_tasks(compute_offsets(row_costs), task_count))


def _allocate_postings(entry_counts: list[int], source_counts: list[int]) -> Postings:
    offsets = (compute_offsets(np.array(counts)) for counts in (entry_counts, source_counts))
    fields = (np.empty(sum(entry_counts), dtype) for dtype in (np.uint32, np.uint32, np.float32))
    return Postings(*offsets, *fields)


def _concatenate_offsets(offsets: list[np.ndarray], pool: ThreadPool) -> np.ndarray:
    """Return the offsets of concatenated ragged arrays, whose own offsets start at 0."""
    firsts = compute_offsets(np.array([len(starts) - 1 for starts in offsets]))
    bases = compute_offsets(np.array([starts[-1] for starts in offsets]))
    result = np.zeros(firsts[-1] + 1, np.int64)

    def copy_offsets(i: int) -> None:
        np.add(offsets[i][1:], bases[i], out=result[firsts[i] + 1 : firsts[i + 1] + 1])

    pool.map(copy_offsets, range(len(offsets)))
    return result


def _concatenate_bags(
    tiles: list[Bags], row_indices: np.ndarray, row_count: int, pool: ThreadPool
) -> tuple[Bags, Postings]:
    """Return the tiles as one, with `row_indices` in place of word ids, and their index."""
    document_counts = [len(bags.starts) - 1 for bags in tiles]
    postings = _allocate_postings([len(bags.rows) for bags in tiles], document_counts)
    starts = _concatenate_offsets([bags.starts for bags in tiles], pool)
    result = Bags(starts, np.empty_like(postings.rows), np.empty_like(postings.weights), 0)

    def copy_tile(index: int) -> None:
        entries = slice(*postings.tile_starts[index : index + 2])
        first, stop = postings.tile_sources[index : index + 2]
        row_indices.take(tiles[index].rows, out=result.rows[entries], mode="clip")
        result.weights[entries] = tiles[index].weights
        documents = result._replace(starts=starts[first : stop + 1])
        invert_tile(documents, index, np.zeros(row_count + 1, np.int64), postings)

    pool.map(copy_tile, range(len(tiles)))
    return result, postings


def _concatenate_edges(
    tiles: list[Edges], row_indices: np.ndarray, row_count: int, pool: ThreadPool
) -> tuple[Edges, Edges, Postings]:
    """Like `_concatenate_bags`. The second result has one edge per token."""
    split = pool.map(Edges.split_into_tokens, tiles)
    token_bags = [Bags(edges.token_starts, edges.rows, edges.weights, 0) for edges in split]
    tokens, postings = _concatenate_bags(token_bags, row_indices, row_count, pool)
    joined = Edges(
        _concatenate_offsets([edges.starts for edges in tiles], pool),
        np.concatenate([edges.text_edge_counts for edges in tiles]),
        _concatenate_offsets([edges.token_starts for edges in tiles], pool),
        tokens.rows,
        np.concatenate([edges.weights for edges in tiles]),
    )
    text_counts = np.concatenate([edges.text_edge_counts for edges in split])
    token_edges = Edges(joined.token_starts[joined.starts], text_counts, *tokens[:3])
    return joined, token_edges, postings


def _group_tiles(
    lengths: np.ndarray, tile_starts: np.ndarray, width: int, has_edges: bool, thread_count: int
) -> list[TileGroup]:
    loads = compute_offsets(_compute_loads(lengths, width, has_edges))
    costs, groups = compute_offsets(lengths + 4), []  # updating θ costs as much as a few words
    for tiles in filter(
        None, split_by_size(np.diff(loads[tile_starts]), GROUP_LOAD * thread_count)
    ):
        first, stop = tile_starts[tiles.start], tile_starts[tiles.stop]
        tasks = _split_into_tasks(costs[first : stop + 1], DOCUMENT_TASKS_PER_THREAD * thread_count)
        groups.append(TileGroup(tiles, first + tasks))
    return groups


def create_batch(
    config: EmConfig, documents: list[Tile], pairs: list[Tile], pool: ThreadPool, thread_count: int
) -> EmBatch:
    """Build a batch on `pool`, for an E-step on `thread_count` threads."""
    is_present = np.zeros(config.word_count, bool)

    def mark_words(tile: Tile) -> None:
        is_present[tile.bags.rows] = is_present[tile.centers] = True
        if tile.edges:
            is_present[tile.edges.rows] = True

    pool.map(mark_words, documents + pairs)
    keys = np.flatnonzero(is_present)
    row_indices = np.cumsum(is_present, dtype=np.uint32) - np.uint32(1)
    text_row_count = int(keys.searchsorted(config.modalities[0].size))

    def concatenate_tiles(tiles: list[Tile]) -> TiledDocuments | None:
        if not tiles:
            return None
        bags, postings = _concatenate_bags([t.bags for t in tiles], row_indices, len(keys), pool)
        lengths, edges, token_edges, edge_tokens = np.diff(bags.starts), None, None, None
        max_edge_count = 0
        if edge_tiles := [tile.edges for tile in tiles if tile.edges]:
            edges, split, index = _concatenate_edges(edge_tiles, row_indices, len(keys), pool)
            token_edges = split if config.unconstrained_pass_count else None
            edge_tokens = _create_index(index, len(keys), thread_count)
            lengths += np.diff(split.starts)
            max_edge_count = get_max_row_size((token_edges or edges).starts)
        width = config.m_step.width
        return TiledDocuments(
            bags._replace(text_row_count=text_row_count),
            edges,
            token_edges,
            row_indices[np.concatenate([tile.centers for tile in tiles])].astype(np.int64),
            _create_index(postings, len(keys), thread_count),
            edge_tokens,
            _group_tiles(lengths, postings.tile_sources, width, bool(edges), thread_count),
            get_max_row_size(bags.starts),
            max_edge_count,
            sum(pool.map(Tile.sum_weights, tiles)),
        )

    return EmBatch(keys, concatenate_tiles(documents), concatenate_tiles(pairs))
