"""Files of every format version keep opening. An archive in stored/ is never changed.

For a new version, `python -m tests.models.test_stored_files tests/models/stored/NAME` adds one.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import topicmill
from tests.conftest import train_model
from topicmill.analysis.search.index_file import INDEX_FORMAT
from topicmill.corpus.packed.corpus import CORPUS_FORMAT, PackedCorpus
from topicmill.launch.storage.snapshot_parts import PART_FORMAT
from topicmill.launch.storage.snapshots import MANIFEST_FORMAT
from topicmill.models.model_file import MODEL_FORMAT

ARCHIVES = sorted(Path(__file__).with_name("stored").glob("*.tar.xz"))
TEXTS = ["red fish. blue fish", "blue sky. red sun", "fish sun sky", "", "sky"] * 3
RUNS = {
    "lda": (topicmill.LDA, {"n_topics": 3, "average": 2}),
    "artm": (topicmill.ARTM, {"n_topics": [2, 3], "modality": "label", "sentences": True}),
    "lda-vb": (topicmill.ARTM, {"n_topics": 3, "model": "lda-vb"}),
    "skipgram": (topicmill.FastText, {"dim": 4, "bucket": 50, "min_count": 1, "t": 0.0}),
    "classifier": (topicmill.FastTextClassifier, {"bucket": 50}),
}


def get_format_versions():
    return {
        item.name: item.version
        for item in (CORPUS_FORMAT, MODEL_FORMAT, MANIFEST_FORMAT, PART_FORMAT, INDEX_FORMAT)
    }


def compute_outputs(run):
    model, corpus = topicmill.load(run), PackedCorpus(run / "corpus.h5")
    outputs = {"rows": model.transform(TEXTS[:5]).tolist(), "vocabulary": model.vocabulary}
    outputs["corpus"] = {
        name: corpus.read_documents(corpus.split_into_ranges(1), name).words.tolist()
        for name in corpus.fields
    }
    if run.name == "artm":
        outputs["indexed"] = sorted(
            item["snippet"] for item in topicmill.index(run).search("sun", lexical=1, feedback=0)
        )
    return outputs


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
@pytest.mark.parametrize("name", RUNS)
def test_stored_runs_open_and_resume(archive, name, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    run, expected = tmp_path / name, json.loads((tmp_path / "expected.json").read_text())[name]
    outputs = compute_outputs(run)
    assert np.allclose(outputs.pop("rows"), expected.pop("rows"), atol=1e-4)
    assert outputs == expected
    assert train_model(run / "corpus.h5", run, resume=True, passes=6).training["passes"] == 6


def test_the_current_versions_are_stored(tmp_path):
    shutil.unpack_archive(ARCHIVES[-1], tmp_path)
    assert json.loads((tmp_path / "expected.json").read_text())["versions"] == get_format_versions()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        records, expected = [{"text": text, "label": text[:3] or "none"} for text in TEXTS], {}
        for name, (estimator, settings) in RUNS.items():
            estimator(run=(run := Path(directory, name)), passes=4, threads=2, **settings).fit(
                records
            )
            shutil.rmtree(run / "timings")
            expected[name] = compute_outputs(run)
        Path(directory, "expected.json").write_text(
            json.dumps(expected | {"versions": get_format_versions()})
        )
        shutil.make_archive(sys.argv[1], "xztar", directory, owner="root", group="root")
