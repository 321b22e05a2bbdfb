"""`predict` with a threshold and many labels."""

import json
import sys

import numpy as np
import polars as pl
import pytest

from tests.conftest import train_model, write_lines
from topicmill.analysis import predictors
from topicmill.analysis.infer import generate_prediction_tables
from topicmill.corpus.settings import InputSettings
from topicmill.models import source

LABEL_COUNT = 300
TEXTS = [f"w{label} g{label % 7}" for label in range(LABEL_COUNT)]


@pytest.mark.parametrize("loss", ["hs", "softmax", "ova"])
def test_columns_follow_the_labels_that_reach_the_threshold(loss, tmp_path):
    records = (json.dumps({"text": text, "label": f"l{n}"}) for n, text in enumerate(TEXTS))
    path = write_lines(tmp_path / "a.jsonl", records)
    model = train_model(path, tmp_path / "run", model="classifier", loss=loss, dim=16, threads=1)
    labels, probabilities = model.predict(TEXTS, LABEL_COUNT)

    def predict_table(top, threshold):
        documents = source.DocumentSource([path], InputSettings(), 1)
        # A large `cells_per_document` makes batches small, so that their rank counts differ.
        predictor = predictors.create_classifier_predictor(model, "", 1)._replace(
            cells_per_document=50_000
        )
        tables = generate_prediction_tables(predictor, documents, top, threshold)
        return pl.concat(pl.DataFrame(table | {"id": table["id"].decode_all()}) for table in tables)

    for rank in 1, 40:
        threshold = float(probabilities[:, rank].max()) * 0.99
        reaches_threshold = probabilities >= threshold
        rank_count = reaches_threshold.sum(axis=1).max()
        table = predict_table(sys.maxsize, threshold)
        assert table.shape == (len(TEXTS), 1 + 2 * rank_count)
        expected = np.where(reaches_threshold, labels, None)[:, :rank_count]
        assert table.select("^label_.*$").to_numpy().tolist() == expected.tolist()
    unreachable = float(probabilities.max()) * 1.01
    assert predict_table(sys.maxsize, unreachable).null_count().row(0) == (0, 300, 300)
    assert predict_table(5, unreachable).width == 11


def test_ranking_stops_soon_after_the_threshold():
    requested_counts, probabilities = [], 0.9 ** np.arange(100_000)[np.newaxis]

    def rank_labels(count):
        requested_counts.append(count)
        return np.arange(count)[np.newaxis], probabilities[:, :count]

    predictor = predictors.Predictor(["label"] * 100_000, "", 0, False, lambda _: rank_labels)
    assert predictor.rank_labels(None, sys.maxsize, 0.1)[0].tolist() == [list(range(22))]
    assert sum(requested_counts) < 200
