"""Scoring search on queries whose relevant documents are known, by labels or by judgements."""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np

from topicmill.analysis.search.index import SearchIndex, to_csr_matrix
from topicmill.analysis.search.ranking import Ranker
from topicmill.analysis.search.searcher import build_queries
from topicmill.common.errors import TopicmillError
from topicmill.corpus.readers.short_rows import parse_number, read_rows
from topicmill.corpus.tokens import Batch
from topicmill.kernels.text.string_set import StringSet
from topicmill.kernels.text.strings import Strings
from topicmill.models.settings import SearchSettings
from topicmill.models.source import EncodedDocumentSource


def read_judgements(path: Path, index: SearchIndex) -> dict[str, list[int]]:
    """Return the indices of the relevant documents of each query id.

    A line has a query id, a document id and an optional grade, or is in TREC's qrels format.
    Leading lines with no known document and no grade are titles.
    """
    rows = [
        (line, row[:1] + row[2:] if len(row) == 4 else row)
        for line, row in read_rows(path, "utf-8", 2)
    ]
    indices = index.id_index.find(Strings.from_iterable("".join(row[1:2]) for _, row in rows))
    relevant = defaultdict[str, list[int]](list)
    has_grade = [len(row) == 3 and parse_number(row[2]) >= 0 for _, row in rows]
    is_data = (indices >= 0) | np.array(has_grade, bool)
    if not is_data.any():
        raise TopicmillError(f"{path}: no line has a query's id and then an indexed document's")
    for (line, row), document in list(zip(rows, indices.tolist(), strict=True))[is_data.argmax() :]:
        grade = parse_number(row[2]) if len(row) == 3 else 1
        if len(row) not in (2, 3) or math.isnan(grade):
            raise TopicmillError(f"{path}, line {line}: not a query's id, a document's and a grade")
        if document < 0:
            raise TopicmillError(f"{path}, line {line}: no document has the id {row[1]!r}")
        relevant[row[0]] += [document] * (grade > 0)
    return relevant


def compute_search_scores(
    index: SearchIndex,
    source: EncodedDocumentSource,
    settings: SearchSettings,
    top: int,
    judgements: Path | None,
    max_query_count: int | None = None,
) -> dict[str, float]:
    """Average over the first `max_query_count` queries. A query is not among its own results."""
    ranker = Ranker(index, settings)
    field = source.input_settings.label_field or ""
    rates = []
    if judgements:
        relevant_by_query = read_judgements(judgements, index)
    else:
        labels = index.get_field(field)
        names = StringSet(labels.words)
        by_label = to_csr_matrix(labels.documents, labels.words.size).tocsc()

    def find_relevant(batch: Batch) -> list[np.ndarray]:
        if judgements:
            return [np.unique(relevant_by_query.get(name, [])) for name in batch.ids.decode_all()]
        words, documents = batch.get_field(field)
        remapped = documents.remap_words(names.find(words))
        label_ids = np.split(remapped.words, remapped.starts[1:-1])
        return [np.unique(by_label[:, ids].indices) for ids in label_ids]

    for batch in source.iterate_batches(max(index.model.n_topics, index.size // 8)):
        queries = build_queries(index, *source.tokenize_and_encode(batch), None)
        for query, expected, own_index in zip(
            queries, find_relevant(batch), index.id_index.find(batch.ids), strict=True
        ):
            # Ids that are line numbers collide by chance, so the words must match too.
            if own_index >= 0 and (index.terms.vectors[[own_index]] * query.words).sum() <= 0.999:
                own_index = -1
            if len(expected := expected[expected != own_index]):
                candidates = None if own_index < 0 else np.arange(index.size) != own_index
                results = ranker.rank_documents(query, top, candidates).document_indices
                hits = np.isin(results, expected).sum()
                rates.append([hits / top, hits / len(expected)])
            source.counts["with no relevant document left out"] += not len(expected)
            if len(rates) == max_query_count:
                break
        if len(rates) == max_query_count:
            break
    if not rates:
        raise TopicmillError(f"{source.name}: no query has a relevant document in {index.path}")
    precision, recall = np.mean(rates, axis=0).tolist()
    f1 = 2 * precision * recall / (precision + recall or 1)
    return {"precision": precision, "recall": recall, "f1": f1, "k": top, "queries": len(rates)}
