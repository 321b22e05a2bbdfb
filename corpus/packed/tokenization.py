"""Tokenizing each rank's share of the input into journals."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from itertools import chain

from topicmill.common.errors import TopicmillError
from topicmill.corpus.packed.input_division import GroupLoader, InputDivision
from topicmill.corpus.packed.spool import BatchKey, BatchTotals, JournalEntry, JournalIndex, PartEnd
from topicmill.corpus.packed.tokenizer_choice import TextPipeline, needs_statistics
from topicmill.corpus.packed.workspace import Workspace
from topicmill.corpus.readers.reader import CorpusReader
from topicmill.corpus.settings import TEXT
from topicmill.corpus.vocabulary import estimate_counter_bytes

MAX_TOKEN_BYTES = 1_000_000


def identify_pipelines(pipelines: dict[str, TextPipeline]) -> str:
    """Return a digest of what affects the tokenized batches. The vocabulary filters do not."""
    choices = [(name, p.tokenizer, needs_statistics(p)) for name, p in pipelines.items()]
    return hashlib.sha256(ascii(choices).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class TokenizationPass:
    """A pass over the input with one tokenizer for each free-text modality."""

    workspace: Workspace
    reader: CorpusReader
    pipelines: dict[str, TextPipeline]

    def _encode_entry(self, item: tuple[BatchKey, GroupLoader] | PartEnd) -> JournalEntry:
        if isinstance(item, PartEnd):
            return JournalEntry.encode(item, None)
        key, load_group = item
        batch = self.reader.parse_group(load_group())
        scans = {
            name: pipeline.tokenizer.scan(batch.get_modality(name), needs_statistics(pipeline))
            for name, pipeline in self.pipelines.items()
        }
        modalities = {name: scan.tokens for name, scan in scans.items()}
        for words, documents in modalities.values():
            is_too_long = words.sizes > MAX_TOKEN_BYTES
            if is_too_long.any() and is_too_long[documents.words].any():
                index = documents.find_document(int(is_too_long[documents.words].argmax()))
                raise TopicmillError(
                    f"{self.reader.name}, document {batch.ids.get_string(index)}: over the limit of"
                    f" {MAX_TOKEN_BYTES:,} bytes for a token"
                )
        modalities = {**batch.fields, **modalities}
        totals = BatchTotals(
            key,
            Counter(batch.skipped),
            {name: scan.dropped for name, scan in scans.items()},
            {name: scan.statistics for name, scan in scans.items()},
            sum(estimate_counter_bytes(tokens.words) for tokens in modalities.values()),
        )
        return JournalEntry.encode(
            totals, batch._replace(texts=modalities.pop(TEXT), fields=modalities, skipped={})
        )

    def read_journals(self) -> JournalIndex:
        """Return the work that killed jobs have finished. Collective."""
        workspace, finished = self.workspace, JournalIndex()
        if not (sizes := workspace.get_old_journals(identify_pipelines(self.pipelines))):
            return finished

        def read_share() -> list[JournalIndex]:
            share = workspace.get_share(list(sizes), list(sizes.values()))
            return list(workspace.map_in_order(JournalIndex.read, share))

        for index in chain.from_iterable(workspace.run_on_all(read_share)):
            finished.merge(index)
        return finished

    def tokenize_remainder(self, division: InputDivision, finished: JournalIndex) -> None:
        """Tokenize the batches that `finished` lacks, and add them to it. Collective."""
        workspace, share = self.workspace, division.assign_batches(finished)

        def write_journal() -> JournalIndex:
            index, items = JournalIndex(), division.iterate_batches(share, finished)
            with workspace.create_journal(identify_pipelines(self.pipelines)) as journal:
                for entry in workspace.map_in_order(self._encode_entry, items):
                    index.append(journal, entry)
            return index

        for index in workspace.run_on_all(write_journal):
            finished.merge(index)
