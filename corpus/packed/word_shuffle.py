"""Counting words on all ranks, in bounded memory.

Each rank writes its counts to a file in hash partitions, and then sums the partitions that it owns.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from itertools import chain

import numpy as np

from topicmill.common.errors import CollectiveError, TopicmillError
from topicmill.corpus.packed.spool import Spool
from topicmill.corpus.packed.workspace import Record, append_record
from topicmill.corpus.text.settings import MAX_WORDS
from topicmill.corpus.tokens import Batch, Tokens
from topicmill.corpus.vocabulary import (
    BYTES_PER_WORD,
    Candidates,
    VocabularyFilter,
    WordCounter,
    WordCounts,
    estimate_counter_bytes,
)

MAX_MODALITIES = 1000
MAX_COUNTER_BYTES = 1 << 30  # a larger hash table would save little writing


class WordShuffle:
    """Counts the words of the input `name`, with `memory_bytes` on each rank for words."""

    def __init__(self, name: str, spool: Spool, memory_bytes: float) -> None:
        self._name, self._spool, self._memory_bytes = name, spool, memory_bytes
        self._counter_bytes = min(memory_bytes, MAX_COUNTER_BYTES)
        rank_count = spool.workspace.communicator.size
        # An upper bound, which holds even if no two batches have a word in common.
        total_bytes = min(spool.index.counter_bytes, MAX_WORDS * BYTES_PER_WORD)
        self._partitions_per_rank = int(total_bytes / rank_count / self._counter_bytes) + 1
        self._partition_count = rank_count * self._partitions_per_rank
        self._inbox: list[Record] = []  # from each rank, the list of its records for this one

    def _check_modality_count(self, count: int) -> None:
        if count > MAX_MODALITIES + 1:
            raise CollectiveError(f"{self._name}: over the limit of {MAX_MODALITIES:,} modalities")

    def write_counts(self, get_modalities: Callable[[Batch], dict[str, Tokens]]) -> Counter[str]:
        """Count all batches, and return each modality's nonempty documents. Collective."""
        workspace, document_counts = self._spool.workspace, Counter[str]()
        counters = defaultdict[str, WordCounter](WordCounter)

        def count_batch(batch: Batch) -> dict[str, tuple[WordCounts, int]]:
            return {
                name: (
                    WordCounts.from_tokens(tokens),
                    int(tokens.documents.lengths.astype(bool).sum()),
                )
                for name, tokens in get_modalities(batch).items()
                if len(tokens.documents.words)
            }

        def write_share() -> tuple[str, np.ndarray, Counter[str]]:
            def flush_counters() -> None:
                for name, counter in counters.items():
                    for partition, counts in counter.split_by_hash(self._partition_count):
                        location = partition, append_record(file, (name, counts))
                        locations[partition // self._partitions_per_rank].append(location)
                counters.clear()

            locations: list[list[tuple[int, Record]]] = [
                [] for _ in range(workspace.communicator.size)
            ]
            with workspace.create_file("counts") as file:
                for results in self._spool.map_share(count_batch):
                    for name, (counts, document_count) in results.items():
                        counters[name].add_counts(counts)
                        document_counts[name] += document_count
                    self._check_modality_count(len(document_counts))
                    sizes = (estimate_counter_bytes(c.totals.words) for c in counters.values())
                    if sum(sizes) > self._counter_bytes:
                        flush_counters()
                flush_counters()
                spans = np.array([append_record(file, items)[1:] for items in locations])
            return file.name, spans, document_counts

        results = workspace.run_on_all(write_share)
        rank = workspace.communicator.rank
        self._inbox = [Record(path, *spans[rank].tolist()) for path, spans, _ in results]
        totals = sum((counts for *_, counts in results), Counter[str]())
        self._check_modality_count(len(totals))
        return totals

    def find_candidates(self, filters: Mapping[str, VocabularyFilter]) -> dict[str, Candidates]:
        """Sum and filter each partition, and return the remaining words. Collective."""
        workspace = self._spool.workspace

        def filter_share() -> dict[str, Candidates]:
            partitions = defaultdict[int, list[Record]](list)
            for index, record in chain(*workspace.map_in_order(Record.load, self._inbox)):
                partitions[index].append(record)
            empty = WordCounter().totals
            found = {name: [filters[name].find_candidates(empty)] for name in filters}
            found_bytes = 0
            for records in partitions.values():
                counters = defaultdict[str, WordCounter](WordCounter)
                for name, counts in workspace.map_in_order(Record.load, records):
                    counters[name].add_counts(counts)
                for name, counter in counters.items():
                    found[name].append(filters[name].find_candidates(counter.totals))
                    found_bytes += estimate_counter_bytes(found[name][-1].regular.words)
                if found_bytes * workspace.communicator.size > self._memory_bytes:
                    raise TopicmillError(
                        f"{self._name}: the vocabulary does not fit in memory; allow more memory"
                        " for each rank, raise --min-df or lower --max-words"
                    )
            return {name: Candidates.concatenate(parts) for name, parts in found.items()}

        results = workspace.run_on_all(filter_share)
        candidates = {n: Candidates.concatenate([found[n] for found in results]) for n in filters}
        if any(merged.distinct_count > MAX_WORDS for merged in candidates.values()):
            raise CollectiveError(f"{self._name}: over the limit of {MAX_WORDS:,} words")
        return candidates
