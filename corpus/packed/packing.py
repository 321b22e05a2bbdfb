"""Packing input files: the ranks tokenize, count and write their own shares of the corpus."""

import hashlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from topicmill.common.communicator import SINGLE_PROCESS, Communicator
from topicmill.common.errors import reporting_read_errors
from topicmill.common.threads import get_usable_cpus
from topicmill.corpus.formats.registry import BAG_OF_WORDS_FORMATS
from topicmill.corpus.formats.word_lists import find_word_list
from topicmill.corpus.packed.builder import CorpusBuilder
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.corpus.packed.input_division import InputDivision
from topicmill.corpus.packed.spool import JOURNAL_VERSION, JournalIndex, Spool
from topicmill.corpus.packed.tokenization import TokenizationPass, identify_pipelines
from topicmill.corpus.packed.tokenizer_choice import TextPipeline, TextPlan, plan_tokenization
from topicmill.corpus.packed.workspace import open_workspace
from topicmill.corpus.readers import lines
from topicmill.corpus.readers.reader import CorpusReader, Inputs, get_size_and_mtime
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.text.settings import TextSettings
from topicmill.corpus.vocabulary import Vocabulary
from topicmill.kernels.text.strings import Strings

THREAD_BYTES = 64 << 20  # a batch while it is tokenized, and those that wait for the thread
MIN_WORD_BYTES = 64 << 20
MIN_MEMORY_BYTES = THREAD_BYTES + MIN_WORD_BYTES


class _Inspection(NamedTuple):
    """What the root rank determines before the input is divided."""

    reader: CorpusReader
    plans: dict[str, TextPlan]
    guessed_pipelines: dict[str, TextPipeline]
    identity: str | None
    protected_words: dict[str, Strings]


def divide_memory(memory_bytes: float, max_thread_count: int) -> tuple[int, float]:
    """Return the number of threads that half of `memory_bytes` allows, and the bytes for words."""
    thread_count = max(int(min(memory_bytes / 2 / THREAD_BYTES, max_thread_count)), 1)
    return thread_count, max(memory_bytes - thread_count * THREAD_BYTES, MIN_WORD_BYTES)


def _identify_input(
    reader: CorpusReader, settings: InputSettings, pipelines: dict[str, TextPipeline]
) -> str | None:
    """Return a digest of all that determines the tokenized batches, or None for a stream."""
    if reader.is_stream:
        return None
    parameters = JOURNAL_VERSION, lines.BATCH_BYTES, settings, identify_pipelines(pipelines)
    digest = hashlib.sha256(ascii(parameters).encode())
    for source in (source for part in reader.parts for source in part):
        digest.update(ascii((source.file.path.absolute(), source)).encode())
        if source.format_name in BAG_OF_WORDS_FORMATS and (
            word_list := settings.vocabulary or find_word_list(source.file.path)
        ):
            with reporting_read_errors(path := Path(word_list)):
                digest.update(ascii((path.absolute(), get_size_and_mtime(path))).encode())
    return digest.hexdigest()[:32]


def pack_corpus(
    inputs: Inputs,
    output: Path,
    input_settings: InputSettings,
    text_settings: TextSettings,
    vocabularies: Mapping[str, Vocabulary] = {},
    communicator: Communicator = SINGLE_PROCESS,
    threads: int | None = None,
    memory_bytes: float = math.inf,
    resume: bool = False,
    report: Callable[[str], None] = lambda _: None,
) -> PackedCorpus:
    """Tokenize `inputs`, write the packed corpus to `output`, and open it.

    This is a collective call. `vocabularies` are those of an initial model, and are needed only on
    the root rank: their words are exempt from filtering, and their modalities may be absent.
    `memory_bytes` is the limit for each rank's data. If `resume` is true, the batches that a killed
    job tokenized are reused, and the root rank tells `report` so.

    The languages are first guessed from the first batch. If the statistics of the whole corpus
    require another tokenizer, the corpus is tokenized again.
    """
    threads, word_bytes = divide_memory(memory_bytes, threads or len(get_usable_cpus()))
    root_reader: CorpusReader | None = None  # unlike its copies, it has the open streams

    def inspect_input() -> _Inspection:
        nonlocal root_reader
        reader = root_reader = CorpusReader(inputs, input_settings)
        plans = plan_tokenization(reader, input_settings, text_settings, vocabularies)
        guessed = {name: plan.guess_pipeline(reader) for name, plan in plans.items()}
        identity = _identify_input(reader, input_settings, guessed)
        protected_words = {name: known.word_set.strings for name, known in vocabularies.items()}
        return _Inspection(reader, plans, guessed, identity, protected_words)

    def tokenize_input(pipelines: dict[str, TextPipeline]) -> JournalIndex:
        tokenization = TokenizationPass(workspace, reader, pipelines)
        index = tokenization.read_journals()
        if index.records and communicator.rank == 0:
            report(f"Resuming packing after {len(index.records):,} tokenized batches.")
        tokenization.tokenize_remainder(division, index)
        return index

    def choose_pipelines() -> dict[str, TextPipeline]:
        reader.finish_reading([index.summaries[i] for i in range(len(reader.parts))])
        return {name: plan.choose_pipeline(index.statistics[name]) for name, plan in plans.items()}

    reader, plans, guessed, identity, protected_words = communicator.run_on_root(inspect_input)
    reader = root_reader or reader
    with open_workspace(output, communicator, threads, identity, resume, report) as workspace:
        division = InputDivision(workspace, reader, any(p.depends_on_text for p in plans.values()))
        index = tokenize_input(guessed)
        pipelines = communicator.run_on_root(choose_pipelines)
        if any(pipelines[name].tokenizer != guessed[name].tokenizer for name in pipelines):
            index = tokenize_input(pipelines)
        builder = CorpusBuilder(
            reader.name, Spool(workspace, index), pipelines, input_settings, protected_words,
            word_bytes,
        )  # fmt: skip
        metadata = {"in_order": reader.has_word_order, "sources": reader.sources}
        skipped = dict(sorted((reader.skipped + index.skipped).items()))
        builder.write_corpus(metadata | {"skipped": skipped})
    return communicator.run_on_root(lambda: PackedCorpus(output))
