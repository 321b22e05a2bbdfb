"""Output tables: documents' topic proportions, vectors and labels, and topic trends over time."""

import pickle
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from topicmill.analysis.export.tables import TableBatches
from topicmill.analysis.predictors import Predictor, Ranking
from topicmill.analysis.trends import TrendAccumulator
from topicmill.common.errors import TopicmillError
from topicmill.common.files import translate_write_errors
from topicmill.kernels.text.strings import Strings
from topicmill.models.base import InferenceResult
from topicmill.models.fasttext.model import VectorModel
from topicmill.models.source import DocumentSource, EncodedDocumentSource

MAX_COLUMNS, DEFAULT_TOP = 1000, 10
MAX_FIXED_RANKS = 100  # above this, the column count of `predict` depends on the results


def _create_proportion_columns(prefix: str, inferred: InferenceResult) -> dict[str, Any]:
    topics, proportions, *_ = inferred
    if not topics.shape[1]:
        return {f"{prefix}topic": proportions}
    matrices = {"topic": topics, "share": proportions}
    pairs = product(range(proportions.shape[1]), matrices)
    return {f"{prefix}{name}_{k + 1}": matrices[name][:, k] for k, name in pairs}


def generate_proportion_tables(
    source: EncodedDocumentSource, top: int | None, level: int | None, threads: int | None
) -> TableBatches:
    """Yield the topic proportions at one `level` of a hierarchy, or at all levels if it is None."""
    levels = [source.model.level(level)] if level else source.model.levels
    level_tops = [
        top or (DEFAULT_TOP if model.n_topics > MAX_COLUMNS else None) for model in levels
    ]
    column_count = min(top or MAX_COLUMNS, levels[-1].n_topics)
    for batch, documents in source.iterate_encoded_batches(column_count):
        columns: dict[str, Any] = {"id": batch.ids}
        for level_number, (model, level_top) in enumerate(zip(levels, level_tops, strict=True), 1):
            prefix = f"level_{level_number}_" * (len(levels) > 1)
            inferred = model.infer_topics(documents, level_top, threads)
            columns |= _create_proportion_columns(prefix, inferred)
        yield columns


def generate_vector_tables(
    model: VectorModel, source: DocumentSource, threads: int | None
) -> TableBatches:
    for batch in source.iterate_batches(model.dim):
        yield {"id": batch.ids, "dim": model.transform(batch.texts, threads)}


def _tabulate_ranking(
    names: pl.Series, ids: Strings, ranking: Ranking, rank_count: int, threshold: float
) -> dict[str, Any]:
    """Return `rank_count` pairs of columns, with empty cells below `threshold`."""
    padding = (0, 0), (0, rank_count - ranking[0].shape[1])
    label_ids, probabilities = (np.pad(matrix, padding) for matrix in ranking)
    columns: dict[str, Any] = {"id": ids}
    for k in range(rank_count):
        empty_rows = np.flatnonzero((probabilities[:, k] < threshold) | (k >= ranking[0].shape[1]))
        columns[f"label_{k + 1}"] = names.gather(label_ids[:, k]).scatter(empty_rows, None)
        columns[f"probability_{k + 1}"] = pl.Series(probabilities[:, k]).scatter(empty_rows, None)
    return columns


def _spool_rankings(
    rankings: Iterator[tuple[Strings, Ranking]],
) -> Iterator[tuple[Strings, Ranking, int]]:
    """Yield each item with the maximum rank count of all items, which a first pass determines."""
    with translate_write_errors(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as spool:
        batch_count, rank_count = 0, 1
        for ids, ranking in rankings:
            pickle.dump((ids, ranking), spool)
            batch_count, rank_count = batch_count + 1, max(rank_count, ranking[0].shape[1])
        spool.seek(0)
        for _ in range(batch_count):
            ids, ranking = pickle.load(spool)
            yield ids, ranking, rank_count


def generate_prediction_tables(
    predictor: Predictor, source: DocumentSource, top: int, threshold: float
) -> TableBatches:
    """Yield a label and a probability column for each rank. Cells below `threshold` are empty.

    With a threshold and over MAX_FIXED_RANKS ranks, those that no document fills are omitted.
    """
    names = pl.Series(predictor.labels, dtype=pl.String)
    top = min(top, len(names))
    batches = source.iterate_batches(
        predictor.limit_ranks(top, threshold) + predictor.cells_per_document
    )
    rankings = ((batch.ids, predictor.rank_labels(batch, top, threshold)) for batch in batches)
    if threshold > 0 and top > MAX_FIXED_RANKS:
        sized_rankings = _spool_rankings(rankings)
    else:
        sized_rankings = ((ids, ranking, top) for ids, ranking in rankings)
    for ids, ranking, rank_count in sized_rankings:
        yield _tabulate_ranking(names, ids, ranking, rank_count, threshold)


def generate_trend_tables(
    source: EncodedDocumentSource, period: str | None, threads: int | None
) -> TableBatches:
    model, accumulator = source.model, TrendAccumulator(source.model.n_topics)
    for batch, documents in source.iterate_encoded_batches(model.n_topics):
        dates = source.parse_dates(batch)
        lengths = documents.filter_tokens(documents.words < len(model.vocabulary)).lengths
        accumulator.add_documents(
            dates, lengths, model.infer_topics(documents, None, threads).proportions
        )
        source.counts["with no date left out"] += int((dates.documents.lengths == 0).sum())
    periods, counts, proportions = accumulator.compute_trends(period)
    if not periods:
        raise TopicmillError(
            f"{source.name}: no document has a date and an in-vocabulary word; set --date-field"
        )
    yield {"period": periods, "documents": counts, "topic": proportions.astype(np.float32)}
