"""Exploratory search: queries, filters, and results with their matching topics and words."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from topicmill.analysis.naming import generate_topic_names
from topicmill.analysis.search.index import SearchIndex
from topicmill.analysis.search.ranking import Query, Ranker, Ranking, match_topics
from topicmill.analysis.topics import escape_control_characters
from topicmill.common.errors import TopicmillError
from topicmill.corpus.readers.dates import apply_date_order, infer_date_order, normalize_date
from topicmill.corpus.readers.field_names import normalize_name
from topicmill.corpus.readers.text_batches import validate_texts
from topicmill.corpus.settings import TEXT
from topicmill.corpus.text.sentences import split_sentences
from topicmill.corpus.tokens import Documents, Tokens
from topicmill.kernels.text.strings import Strings
from topicmill.models.settings import SearchSettings

SNIPPET_LENGTH = 240  # characters
SNIPPET_SOURCE_BYTES = 4000  # the prefix of a text in which the snippet is selected
MAX_RESULT_TOPICS, MAX_RESULT_WORDS = 3, 5
MAX_TOP = 10**12
MAX_DATE_LENGTH = 100  # characters; dateutil's parsing time is quadratic in the length


def build_queries(
    index: SearchIndex, words: Tokens, documents: Documents, threads: int | None
) -> Iterator[Query]:
    """Yield a query per text, from its `words` and their encoding by the model, `documents`."""
    thetas = [
        level.infer_topics(documents, None, threads).proportions for level in index.model.levels
    ]
    vectors = index.terms.vectorize_tokens(words)
    for d, length in enumerate(documents.lengths):
        yield Query([theta[d] for theta in thetas if length], vectors[[d]])


def _merge_queries(parts: list[Query]) -> Query:
    if len(parts) == 1:
        return parts[0]
    thetas = np.array([np.concatenate(part.thetas) for part in parts if part.thetas])
    level_ends = np.cumsum([len(theta) for theta in max((part.thetas for part in parts), key=len)])
    words = sum((part.words for part in parts[1:]), parts[0].words)
    words = words / (np.linalg.norm(words.data) or 1)
    return Query(np.split(thetas.mean(axis=0), level_ends[:-1]) if len(thetas) else [], words)


def truncate_text(text: str, size: int) -> str:
    text = " ".join(text[: 4 * size].split())
    return text if len(text) <= size else re.sub(r" \S{0,20}$", "", text[:size]) + "…"


def _list_strings(values: Any) -> list[str]:
    """Return one value, or each of an iterable's values, as a string."""
    is_scalar = isinstance(values, str) or not np.iterable(values)
    return list(map(str, [values] if is_scalar else values))


def _parse_date(text: str) -> str:
    if len(text) > MAX_DATE_LENGTH:
        raise TopicmillError(f"a date has at most {MAX_DATE_LENGTH} characters, not {len(text):,}")
    try:
        normalized = [normalize_date(text.strip())]
    except ValueError:
        raise TopicmillError(f"{text!r} is not a date, such as 2024-02-01") from None
    try:
        return apply_date_order(normalized, infer_date_order(normalized, None, text))[0]
    except TopicmillError:
        cause = "is ambiguous: it may have the day or the month first; write it as 2024-02-01"
        raise TopicmillError(f"the date {text} {cause}") from None


class Searcher:
    """A search index with a `search` method. `topicmill.index` creates it.

    Parameters
    ----------
    index : SearchIndex
        The loaded index.
    file_owners : object, optional
        Objects to keep referenced, such as the temporary directory of the index file.
    """

    def __init__(self, index: SearchIndex, file_owners: object = None) -> None:
        self.index, self.model, self._file_owners = index, index.model, file_owners

    def __repr__(self) -> str:
        return f"<index of {self.index.size:,} documents, for {self.model!r}>"

    @cached_property
    def _topic_names(self) -> list[list[str]]:
        return list(map(generate_topic_names, self.model.levels))

    def _build_query(self, texts: Strings, doc_ids: np.ndarray, modality: str) -> Query:
        index, parts = self.index, list[Query]()
        if texts.size:
            words = self.model.tokenize_modalities({modality: texts})
            parts += build_queries(index, words[modality], self.model.encode_tokens(words)[0], 1)
        for doc in doc_ids[:, np.newaxis]:
            thetas = [
                level.get_dense_rows(doc)[0] for level in index.levels if index.lengths[doc[0]]
            ]
            parts.append(Query(thetas, index.terms.vectors[doc]))
        if not any(part.thetas or part.words.nnz for part in parts):
            raise TopicmillError("no word of the query is in the model's or index's vocabulary")
        return _merge_queries(parts)

    def _generate_filter_masks(
        self,
        where: Mapping[str, str | Sequence[str]],
        since: str | None,
        until: str | None,
        topics: list[str],
    ) -> Iterator[np.ndarray]:
        index = self.index
        for name, values in where.items():
            tokens = index.get_field(name)
            accepted = set(map(normalize_name, _list_strings(values)))
            indexed = list(map(normalize_name, tokens.words.decode_all()))
            for value in sorted(accepted - set(indexed)):
                raise TopicmillError(f"{index.path}: no document has {name} = {value!r}")
            yield index.match_documents(tokens, np.array([value in accepted for value in indexed]))
        if since or until:
            if not index.metadata["date_field"]:
                raise TopicmillError(f"{index.path}: has no dates; pass --date-field to `index`")
            dates = index.get_field(index.metadata["date_field"])
            first = _parse_date(since or "0001")
            last = _parse_date(until or "9999")
            in_range = [
                first[: len(date)] <= date and date[: len(last)] <= last
                for date in dates.words.decode_all()
            ]
            yield index.match_documents(dates, np.array(in_range))
        for name in topics:
            match = re.fullmatch(r"(?:(\d{1,9})\.)?(\d{1,9})", name)
            level = int(match[1] or len(index.levels)) if match else 1
            if not match or int(match[2]) >= self.model.level(level).n_topics:
                raise TopicmillError(f"{self.model.path}: has no topic {name!r}")
            yield match_topics(index.levels[level - 1], np.array([int(match[2])]))

    def search(
        self,
        texts: str | Iterable[str] = (),
        top: int = 10,
        *,
        ids: Iterable[str] = (),
        modality: str = TEXT,
        where: Mapping[str, str | Sequence[str]] | None = None,
        since: str | None = None,
        until: str | None = None,
        topics: str | Sequence[str | int] = (),
        **settings: Any,
    ) -> list[dict[str, Any]]:
        """Find the documents that are most similar to a query.

        All `texts`, and the documents with these `ids`, are combined into one query.

        Parameters
        ----------
        texts : str or iterable of str, default=()
            The query texts.
        top : int, default=10
            The maximum result count.
        ids : iterable of str, default=()
            Ids of indexed documents to add to the query. They are excluded from the results.
        modality : str, default="text"
            The modality of `texts`, in a multilingual model.
        where : mapping of str to str or sequence of str, optional
            For each field, the values of which a result must have at least one.
        since, until : str, optional
            The inclusive bounds of a result's date.
        topics : str or sequence of str or int, default=()
            Topics that a result must all match, such as 7, or "1.3" for topic 3 of level 1.
        **settings
            The search settings, such as `measure`, `lexical` and `feedback`.

        Returns
        -------
        list of dict
            The results in descending order of score, with the keys "id", "number", "title",
            "score", "snippet", "topics" and "words".
        """
        index, search_settings = self.index, SearchSettings.from_values(settings)
        if not 1 <= top <= MAX_TOP:
            raise TopicmillError(f"top should be 1 or more, and at most {MAX_TOP:,}")
        level = search_settings.level or len(index.levels)
        if search_settings.narrow and level == 1:
            raise TopicmillError(f"{self.model.path}: --narrow requires a parent level of topics")
        id_list = [ids] if isinstance(ids, str) else list(map(str, ids))
        doc_ids = index.id_index.find(Strings.from_iterable(id_list)) if id_list else np.arange(0)
        for position in np.flatnonzero(doc_ids < 0):
            raise TopicmillError(f"{index.path}: no document has the id {id_list[position]!r}")
        query_texts = Strings.from_iterable(
            validate_texts([texts] if isinstance(texts, str) else texts)
        )
        query = self._build_query(query_texts, doc_ids, self.model.resolve_modality(modality))
        ranker = Ranker(index, search_settings)
        allowed, topic_filters = None, _list_strings(topics)
        if where or since or until or topic_filters or len(doc_ids):
            allowed = np.ones(index.size, bool)
            allowed[doc_ids] = False
            for mask in self._generate_filter_masks(where or {}, since, until, topic_filters):
                allowed &= mask
        ranking = ranker.rank_documents(query, top, allowed)
        return self._describe_results(query, ranking, level - 1)

    def _get_word_weights(self, query: Query) -> np.ndarray:
        """Return each word's query weight, or 0 for a frequent out-of-vocabulary word."""
        terms = self.index.terms
        weights = query.words.toarray()[0]
        word_ids = query.words.indices
        encoder = self.model.encoders[self.index.metadata["modality"]]
        is_unknown = encoder.word_set.find(terms.words.strings.take(word_ids)) < 0
        is_frequent = terms.document_frequencies[word_ids] > max(0.01 * self.index.size, 10)
        weights[word_ids[is_unknown & is_frequent]] = 0
        return weights

    def _select_snippets(self, query: Query, doc_ids: np.ndarray) -> list[str]:
        """Return each text from the sentence with the highest total weight of query words."""
        index = self.index
        texts = Strings.from_iterable(index.read_texts(doc_ids, SNIPPET_SOURCE_BYTES))
        sentences, offsets = split_sentences(texts)
        tokenizer = self.model.encoders[index.metadata["modality"]].tokenizer
        words, tokens = tokenizer.split_words(sentences)
        weights = np.append(self._get_word_weights(query), 0)[index.terms.words.find(words)] ** 2
        scores = np.bincount(tokens.document_indices, weights[tokens.words], sentences.size)
        best_indices = [
            start + int(scores[start:end].argmax()) if start < end else start
            for start, end in pairwise(offsets)
        ]
        suffixes = texts.take_spans(sentences.starts[best_indices], texts.starts[1:]).decode_all()
        return [
            "…" * int(best_index > first) + truncate_text(suffix, SNIPPET_LENGTH)
            for suffix, best_index, first in zip(suffixes, best_indices, offsets, strict=False)
        ]

    def _describe_results(self, query: Query, ranking: Ranking, level: int) -> list[dict[str, Any]]:
        index, doc_ids, results = self.index, ranking.document_indices, []
        if not len(doc_ids):
            return []
        thetas, matches = index.levels[level].get_dense_rows(doc_ids), index.terms.vectors[doc_ids]
        matches.data *= self._get_word_weights(query)[matches.indices]
        snippets = self._select_snippets(query, doc_ids)
        for k, doc in enumerate(doc_ids.tolist()):
            overlap = np.sqrt(thetas[k] * (query.thetas[level] if query.thetas else 0))
            largest = np.argsort(-overlap)[:MAX_RESULT_TOPICS]
            topics = largest[overlap[largest] > 0.1 * overlap.max()].tolist()
            span = slice(*matches.indptr[k : k + 2])
            weights = matches.data[span]
            count = min(MAX_RESULT_WORDS, np.count_nonzero(weights))
            words = matches.indices[span][np.argsort(-weights)[:count]]
            names = self._topic_names[level]
            proportions = {t: round(float(thetas[k, t]), 4) for t in topics}
            results.append({
                "id": index.ids.get_string(doc),
                "number": doc,
                "title": index.titles.get_string(doc),
                "score": round(float(ranking.scores[k]), 4),
                "snippet": snippets[k],
                "topics": [{"topic": t, "name": names[t], "share": proportions[t]} for t in topics],
                "words": [index.terms.words.strings.get_string(word) for word in words],
            })  # fmt: skip
        return results


def format_results(results: list[dict[str, Any]]) -> str:
    lines = []
    for result in results:
        topics = "; ".join(f"{t['topic']} {t['name']} {t['share']:.0%}" for t in result["topics"])
        explanations = {"topics": topics, "words": ", ".join(result["words"])}
        details = (
            result["snippet"],
            *(f"{name}: {text}" for name, text in explanations.items() if text),
        )
        title = truncate_text(result["title"], 100)
        lines.append(f"{result['score']:.3f}  {result['id']}  {title}".rstrip())
        lines += [f"       {detail}" for detail in details]
    return "\n".join(map(escape_control_characters, lines)) or "No document matches."
