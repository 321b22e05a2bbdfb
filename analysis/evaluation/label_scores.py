"""Scoring predicted labels on labelled documents. See docs/reference/scores.md."""

from collections import Counter
from typing import Any

import numpy as np

from topicmill.analysis.predictors import Predictor
from topicmill.common.errors import TopicmillError
from topicmill.corpus.readers.labels import NO_LABELS_MESSAGE
from topicmill.kernels.text.string_set import StringSet
from topicmill.kernels.text.strings import Strings
from topicmill.models.source import DocumentSource


def _compute_rates(hit_count: int, predicted_count: int, true_count: int) -> dict[str, Any]:
    total = predicted_count + true_count
    return {
        "precision": hit_count / predicted_count if predicted_count else None,
        "recall": hit_count / true_count if true_count else None,
        "f1": 2 * hit_count / total if total else None,
    }


def compute_label_scores(
    model: Predictor, source: DocumentSource, top: int, threshold: float
) -> dict[str, Any]:
    field, prefix, document_count = model.field, source.input_settings.label, 0
    hits, predicted, true = Counter[int](), Counter[int](), Counter[int]()
    labels = StringSet()
    # A fastText file does not record its prefix, so its labels may still have one.
    ids = labels.add(Strings.from_iterable(name.removeprefix(prefix) for name in model.labels))
    cell_count = model.limit_ranks(top, threshold) + model.cells_per_document
    for batch in source.iterate_batches(cell_count):
        label_names, targets = batch.get_field(field)
        columns, probabilities = model.rank_labels(batch, top, threshold)
        is_labelled = targets.lengths > 0
        rows, ranks = np.nonzero((probabilities >= threshold) & is_labelled[:, np.newaxis])
        predicted_ids, true_ids = ids[columns[rows, ranks]], labels.add(label_names)[targets.words]
        true_pairs = targets.document_indices * labels.size + true_ids
        hits.update(predicted_ids[np.isin(rows * labels.size + predicted_ids, true_pairs)].tolist())
        predicted.update(predicted_ids.tolist())
        true.update(true_ids.tolist())
        document_count += (labelled_count := int(is_labelled.sum()))
        source.counts["with no label left out"] += batch.ids.size - labelled_count
    if not document_count:
        cause = NO_LABELS_MESSAGE.format(prefix=prefix, field=field)
        raise TopicmillError(f"{source.name}: {cause}")
    names = labels.strings.decode_all()
    by_label = {
        names[i]: _compute_rates(hits[i], predicted[i], true[i]) | {"documents": true[i]}
        for i in sorted(true | predicted, key=lambda i: (-true[i], names[i]))
    }
    macro_f1 = sum(rates["f1"] or 0 for rates in by_label.values()) / len(by_label)
    micro_rates = _compute_rates(hits.total(), predicted.total(), true.total())
    return {**micro_rates, "macro_f1": macro_f1, "documents": document_count, "labels": by_label}


def format_label_scores(scores: dict[str, Any]) -> str:
    from tabulate import tabulate  # slow to import

    metrics, rows = ("precision", "recall", "f1"), []
    for name, rates in [("all labels", scores), *scores["labels"].items()]:
        cells = ("-" if rates[metric] is None else f"{rates[metric]:.4f}" for metric in metrics)
        rows.append([name, *cells, f"{rates['documents']:,}"])
    header, alignments = ["", *metrics, "documents"], ["left", *["right"] * 4]
    table = tabulate(rows, header, "plain", disable_numparse=True, colalign=alignments)
    return f"{table}\nmacro f1 {scores['macro_f1']:.4f}"
