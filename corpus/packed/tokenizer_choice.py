"""Choosing the tokenizer and the stop words from the settings and the languages of the text."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from topicmill.common.errors import TopicmillError
from topicmill.corpus.readers.reader import CorpusReader
from topicmill.corpus.settings import TEXT, InputSettings
from topicmill.corpus.text import languages
from topicmill.corpus.text.language_detection import LanguageStatistics
from topicmill.corpus.text.settings import TextSettings
from topicmill.corpus.text.stop_words import StopWords
from topicmill.corpus.text.tokenizer import CURRENT_VERSION, Tokenizer
from topicmill.corpus.tokens import Tokens
from topicmill.corpus.vocabulary import Vocabulary

GUESS_BYTES = 1 << 18  # of the first batch; a wrong guess costs only a second pass


@dataclass(frozen=True)
class TextPipeline:
    """The settings, tokenizer and stop words of one free-text modality."""

    settings: TextSettings
    tokenizer: Tokenizer
    stop_words: StopWords


@dataclass(frozen=True)
class TextPlan:
    """What is known about a free-text modality before it is read."""

    source: str  # the name of the input
    modality: str
    settings: TextSettings
    stop_words: StopWords
    inherited: Tokenizer | None  # the initial model's, if it is compatible with the settings

    @property
    def depends_on_text(self) -> bool:
        """Whether the tokenizer depends on the text."""
        settings = self.settings
        if self.inherited or (settings.pretokenized and not settings.reduce):
            return False
        return settings.language in (None, "zh", "ja")

    def guess_pipeline(self, reader: CorpusReader) -> TextPipeline:
        """Choose from the first batch alone."""
        statistics = LanguageStatistics()
        if self.depends_on_text:
            texts = reader.first_batch.get_modality(self.modality)
            count = int(texts.sizes.cumsum().searchsorted(GUESS_BYTES)) + 1
            neutral = Tokenizer(False, version=CURRENT_VERSION, presegmented=True)
            statistics = neutral.scan(texts.take_range(range(min(count, texts.size)))).statistics
        return self._build_pipeline(statistics)

    def choose_pipeline(self, statistics: LanguageStatistics) -> TextPipeline:
        """Choose from the statistics of the whole corpus."""
        pipeline = self._build_pipeline(statistics)
        is_unreduced = self.settings.reduce and not (pipeline.tokenizer.reduce or self.inherited)
        if is_unreduced and statistics.detect_cjk_language() != "zh":
            source = self.source + f", field {self.modality!r}" * (self.modality != TEXT)
            raise TopicmillError(f"{source}: no language detected for --reduce; give --language")
        return pipeline

    def _build_pipeline(self, statistics: LanguageStatistics) -> TextPipeline:
        settings = self.settings
        codes = [settings.language] if settings.language else statistics.detect_languages()
        stop_words = self.stop_words.resolve_languages(codes)
        tokenizer = self.inherited or self._build_tokenizer(codes, statistics.is_presegmented())
        if tokenizer.reduce and not self.inherited:
            tokenizer = replace(tokenizer, unreduced_words=stop_words.get_function_words(tokenizer))
        return TextPipeline(settings, replace(tokenizer, stop_files=stop_words.files), stop_words)

    def _build_tokenizer(self, codes: list[str], is_presegmented: bool) -> Tokenizer:
        settings, is_raw = self.settings, not self.settings.pretokenized
        language = settings.language or next((code for code in codes if code != "zh"), None)
        is_presegmented = is_presegmented and is_raw and bool({"zh", "ja"} & set(codes))
        needs_language = settings.reduce or (is_raw and language in languages.TURKIC_CODES)
        return Tokenizer(
            settings.pretokenized,
            segments=is_raw and "zh" in codes and not is_presegmented,
            reduce=settings.reduce if language else None,
            language=language if needs_language else None,
            phrases_as=settings.phrases,
            sentences=settings.sentences,
            version=CURRENT_VERSION if is_raw else 1,
            presegmented=is_presegmented,
        )


def needs_statistics(pipeline: TextPipeline) -> bool:
    """Return whether the languages of the text affect its stop words, stems or lemmas."""
    return pipeline.stop_words.uses_detection or bool(pipeline.settings.reduce)


def _is_compatible(tokenizer: Tokenizer, settings: TextSettings) -> bool:
    """Return whether the tokenizer of an initial model matches `settings`."""
    stored = tokenizer.pretokenized, tokenizer.reduce, tokenizer.phrases_as, tokenizer.sentences
    if settings.language and tokenizer.language not in (None, settings.language):
        return False
    return stored == (settings.pretokenized, settings.reduce, settings.phrases, settings.sentences)


def plan_tokenization(
    reader: CorpusReader,
    input_settings: InputSettings,
    text_settings: TextSettings,
    vocabularies: Mapping[str, Vocabulary],
) -> dict[str, TextPlan]:
    """Return a plan for the text and for each other free-text modality."""
    for name in "phrases", "sentences":
        if getattr(text_settings, name) and (
            reader.is_pretokenized
            or (name == "sentences" and isinstance(reader.first_batch.texts, Tokens))
        ):
            raise TopicmillError(f"{reader.name}: --{name} needs raw text, not pretokenized input")
    is_pretokenized = text_settings.pretokenized or reader.is_pretokenized
    main = text_settings.model_copy(update={"pretokenized": is_pretokenized})
    others = main.model_copy(update={"language": None, "phrases": None, "sentences": False})
    stored_files = vocabularies[TEXT].tokenizer.stop_files if TEXT in vocabularies else {}
    plans = {}
    for name in TEXT, *input_settings.text_modality:
        settings = main if name == TEXT else others
        stored = vocabularies[name].tokenizer if name in vocabularies else None
        inherited = stored if stored and _is_compatible(stored, settings) else None
        stop_words = StopWords.from_settings(settings, stored_files)
        plans[name] = TextPlan(reader.name, name, settings, stop_words, inherited)
    return plans
