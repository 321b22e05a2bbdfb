"""The JSON-serializable data that the report page displays."""

from typing import Any

import numpy as np
from scipy import sparse

from topicmill.analysis.naming import TopWordStatistics, generate_topic_names
from topicmill.analysis.report import run_history
from topicmill.analysis.report.excerpts import select_excerpts
from topicmill.analysis.report.topic_flags import compute_topic_coherences, flag_topics
from topicmill.analysis.report.topic_map import compute_topic_coordinates, compute_topic_overlaps
from topicmill.analysis.run_files import ModelLocation
from topicmill.analysis.search.index import SearchIndex
from topicmill.analysis.search.searcher import truncate_text
from topicmill.analysis.topics import MIN_DISPLAYED_LINK_WEIGHT, get_topic_parents
from topicmill.analysis.trends import TrendAccumulator, Trends
from topicmill.corpus.tokens import Tokens
from topicmill.models.base import TopicModel
from topicmill.models.matrices import compute_reciprocals

MAX_TOPICS = 2000  # per level; the largest are shown
CANDIDATE_COUNT, WORD_COUNT, MAX_WORD_LENGTH = 150, 15, 60
MAX_MODALITIES, MODALITY_TOKEN_COUNT = 8, 6


def _round_value(value: float) -> float:
    """Round to three significant digits, to keep the page small."""
    return float(f"{value:.3g}")


def _select_top_words(model: TopicModel, topics: np.ndarray) -> list[list[list[Any]]]:
    """Return [word, p(w | t), p(w)] for each topic's top words at any relevance weight."""
    statistics = TopWordStatistics.from_model(model, CANDIDATE_COUNT)
    statistics = TopWordStatistics(*(array[topics] for array in statistics))
    relevances = np.linspace(0, 1, 21)
    top_ranks = np.hstack([statistics.rank_by_relevance(r)[:, :WORD_COUNT] for r in relevances])
    return [
        [
            [
                truncate_text(model.vocabulary[word_ids[k]], MAX_WORD_LENGTH),
                _round_value(probabilities[k]),
                _round_value(marginals[k]),
            ]
            for k in np.unique(ranks)
            if probabilities[k]
        ]
        for word_ids, probabilities, marginals, ranks in zip(*statistics, top_ranks, strict=True)
    ]


def _select_modality_tokens(model: TopicModel, topics: np.ndarray) -> list[dict[str, list[str]]]:
    results: list[dict[str, list[str]]] = [{} for _ in topics]
    for name, encoder in list(model.encoders.items())[1 : 1 + MAX_MODALITIES]:
        statistics = TopWordStatistics.from_model(model, MODALITY_TOKEN_COUNT, name)
        for tokens, topic in zip(results, topics, strict=True):
            probabilities = statistics.probabilities[topic]
            word_ids = statistics.words[topic][probabilities > 0.02 * probabilities[0]]
            tokens[name] = [truncate_text(encoder.words[w], MAX_WORD_LENGTH) for w in word_ids]
    return results


def _compute_trends(index: SearchIndex, level: int, topics: np.ndarray) -> Trends | None:
    if not index.metadata["date_field"]:
        return None
    level_index = index.levels[level]
    names, dates = index.fields[index.metadata["date_field"]]
    topic_count = level_index.model.n_topics
    accumulator, step = TrendAccumulator(topic_count), (1 << 22) // topic_count + 1
    for start in range(0, index.size, step):
        span = range(index.size)[start : start + step]
        theta = level_index.get_dense_rows(np.array(span))
        accumulator.add_documents(Tokens(names, dates.take_range(span)), index.lengths[span], theta)
    trends = accumulator.compute_trends()
    if len(trends.periods) <= 1:
        return None
    return trends._replace(proportions=trends.proportions[:, topics])


def _build_level_data(model: TopicModel, index: SearchIndex | None) -> dict[str, Any]:
    sizes = model.topic_sizes
    level = len(model.levels) - 1
    counts = model.word_topic_counts()
    topics = np.sort(np.argsort(-sizes, stable=True)[:MAX_TOPICS])
    phi = (counts[:, topics] * compute_reciprocals(sizes[topics])).tocsr()
    marginals = sparse.csr_array(counts.sum(axis=1)[:, np.newaxis] / sizes.sum())
    overlaps = compute_topic_overlaps(sparse.hstack([phi, marginals], format="csr"))
    npmi = compute_topic_coherences(model, index) if index else np.full(model.n_topics, np.nan)
    names = generate_topic_names(model)
    parents = get_topic_parents(model)
    trends = index and _compute_trends(index, level, topics)
    columns: dict[str, Any] = {
        "topic": topics.tolist(),
        "name": [truncate_text(names[t], 2 * MAX_WORD_LENGTH) for t in topics],
        "share": [_round_value(size / sizes.sum()) for size in sizes[topics]],
        "place": compute_topic_coordinates(overlaps[:-1, :-1]).astype(float).round(4).tolist(),
        "coherence": [None if np.isnan(x) else round(x, 3) for x in npmi[topics].tolist()],
        "words": _select_top_words(model, topics),
        "modalities": _select_modality_tokens(model, topics),
        "flags": flag_topics(model, topics, overlaps, npmi, index),
        "parents": [
            [
                [parent["topic"], _round_value(parent["share"])]
                for rank, parent in enumerate(parents[t])
                if rank == 0 or parent["share"] >= MIN_DISPLAYED_LINK_WEIGHT
            ]
            for t in topics
        ],
    }
    if index:
        excerpts = select_excerpts(index, level, topics, phi)
        columns["documents"], columns["sentences"] = zip(*excerpts, strict=True)
    if trends:
        columns["trend"] = [list(map(_round_value, row.round(5))) for row in trends.proportions.T]
    return {
        "count": model.n_topics,
        "periods": trends.periods if trends else [],
        "topics": [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ],
    }


def build_report_data(model: TopicModel, index: SearchIndex | None, title: str) -> dict[str, Any]:
    summary = {
        "topics": " › ".join(f"{level.n_topics:,}" for level in model.levels),
        "words": f"{len(model.vocabulary):,}",
        "tokens": f"{model.topic_sizes.sum():,.0f}",
    }
    location = ModelLocation.from_path(model.path)
    return {
        "title": title,
        "model": model.training["settings"]["model"],
        "facts": summary | ({"documents": f"{index.size:,}"} if index else {}),
        "levels": [_build_level_data(level, index) for level in model.levels],
        "curves": run_history.read_training_curves(location.stage),
        "activities": run_history.ACTIVITIES,
        "timeline": run_history.read_timeline(location.run),
    }
