"""Hierarchies, word pairs, word order, transactions and links, against a NumPy reference.

A run of 2 passes is resumed for 3 more, and the reference continues from the same model.
"""

import json
import re

import numpy as np
import pytest

import topicmill
from tests.conftest import (
    generate_planted_texts,
    get_weighted_counts,
    mark_slow,
    run_cli,
    train_model,
    write_lines,
)
from tests.workers.em.reference import normalize
from tests.workers.em.structure_reference import (
    Edge,
    StructureReference,
    count_cooccurrences,
    select_top_links,
)
from topicmill import TopicmillError
from topicmill.workers.em import links as em_links
from topicmill.workers.em import pairs as em_pairs
from topicmill.workers.em import tiles as em_tiles

CASES = {
    "hierarchy": {"topics": "3,7", "parent_weight": 0.5, "link_sparsity": 0.2},
    "three levels": {"topics": "2,4,9", "link_sparsity": 0.0},
    "pairs only": {"pairs": 1.0, "pair_window": 3, "modality": []},
    "pairs": {"pairs": 0.4, "pair_subsample": 0.002},
    "order": {"smooth_order": 0.7, "order_window": 5.0},
    "sentences": {"sentences": True},
    "coherence": {"regularizer": ["coherence 0.1 absolute keep=4 window=2"]},
    "biterms": {"regularizer": ["biterms 0.1 absolute keep=4 window=2"]},
    "graph": {"regularizer": ["graph 2 absolute modalities=tags"]},
}
FEATURES = "hierarchy", "pairs", "order", "sentences"
CASES["combined"] = {name: v for case in FEATURES for name, v in CASES[case].items()} | {
    "regularizer": [CASES[name]["regularizer"][0] for name in ("coherence", "biterms", "graph")]
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Documents with sentences of one to four words, and up to three tags."""
    rng, lines = np.random.default_rng(0), []
    for text in [*generate_planted_texts(60, 40, seed=2), "", "t0w0"]:
        words = text.split()
        ends = np.cumsum(rng.integers(1, 5, len(words)))
        sentences = (" ".join(part) for part in np.split(np.array(words), ends) if len(part))
        tags = sorted({word.split("w")[0] for word in words[:3]})
        lines.append(json.dumps({"text": " . ".join(sentences), "tags": tags}))
    return write_lines(tmp_path_factory.mktemp("sentences") / "source.jsonl", lines)


def build_edges(model, source, settings):
    documents, texts = [], []
    for record in map(json.loads, source.read_text().splitlines()):
        sentences = [
            model.encoders["text"].get_word_ids(s.split()).tolist()
            for s in record["text"].split(".")
        ]
        texts.append([word for sentence in sentences for word in sentence])
        groups = filter(None, sentences) if settings.get("sentences") else ([w] for w in texts[-1])
        documents.append([Edge(rows, 1, True) for rows in groups])
        for m in model.modalities[1:]:
            rows = m.first_word_id + model.encoders[m.name].get_word_ids(record[m.name])
            documents[-1] += [Edge([row], m.weight) for row in rows]
    return documents, texts


def build_link_terms(model, documents, texts, specs):
    size, text_size = sum(m.size for m in model.modalities), len(model.vocabulary)
    frequencies = np.bincount(np.concatenate(texts).astype(int), minlength=size)
    links = select_top_links(count_cooccurrences(texts, size, 2), frequencies, 4)
    tags = [[edge.rows[0] for edge in edges if not edge.in_text] for edges in documents]
    graph = count_cooccurrences(tags, size, 99)

    def compute_biterms_term(counts):
        posteriors, prior = normalize(counts, 1), normalize(counts[:text_size].sum(axis=0), 0)
        return 0.1 * np.einsum(
            "wu,wut->wt", links, normalize(posteriors[:, None] * posteriors / prior, 2)
        )

    terms = {
        "coherence": lambda counts: 0.1 * links @ normalize(counts, 1),
        "biterms": compute_biterms_term,
        "graph": lambda counts: 2 * (graph - np.diag(graph.sum(axis=1))) @ normalize(counts, 1),
    }
    return [terms[spec.split()[0]] for spec in specs]


def create_reference(model, source, settings):
    (documents, texts), stored = build_edges(model, source, settings), model.training["settings"]
    pairs = count_cooccurrences(texts, len(model.vocabulary), stored["pair_window"])
    if limit := stored["pair_subsample"]:
        counts = np.bincount(np.concatenate(texts).astype(int))
        scales = np.sqrt(np.minimum(limit * counts.sum() / counts, 1))
        pairs *= np.outer(scales, scales)
    parents = get_weighted_counts(model.levels[-2]) if len(model.levels) > 1 else None
    return StructureReference(
        documents,
        [slice(m.first_word_id, m.first_word_id + m.size) for m in model.modalities],
        (stored["smooth_order"], stored["order_window"]) if stored["smooth_order"] else None,
        stored["pairs"],
        pairs,
        parents,
        stored["parent_weight"],
        stored["link_sparsity"],
        build_link_terms(model, documents, texts, settings.get("regularizer", [])),
    )


def start_run(source, train, case):
    model_name = "artm" if "regularizer" in CASES[case] else "plsa"
    defaults = {
        "model": model_name,
        "topics": 7,
        "modality": ["tags=4"],
        "stop_words": "none",
        "passes": 2,
    }
    initial_model = train_model(source, train, threads=1, **defaults | CASES[case])
    reference = create_reference(initial_model, source, CASES[case])
    return reference.train(
        get_weighted_counts(initial_model), initial_model.links.astype(float), 3
    ), reference


def assert_matches(model, expected):
    counts, links = expected
    assert np.abs(get_weighted_counts(model) - counts).sum() < 2e-3 * counts.sum()
    assert np.abs(model.links - links).sum() <= 2e-3 * links.sum()


@pytest.mark.parametrize("case", CASES)
def test_feature_matches_the_reference_on_threads(source, tmp_path, case):
    expected, reference = start_run(source, tmp_path, case)
    initial_model = topicmill.load(tmp_path)
    baseline = StructureReference(build_edges(initial_model, source, {})[0], reference.modalities)
    baseline_counts = baseline.train(get_weighted_counts(initial_model), None, 3)[0]
    assert np.abs(baseline_counts - expected[0]).sum() > 0.02 * baseline_counts.sum()
    assert_matches(train_model(source, tmp_path, resume=True, passes=5, threads=2), expected)


@pytest.mark.parametrize("case", [*mark_slow([*FEATURES, "graph"]), "combined"])
def test_feature_matches_the_reference_on_ranks(source, tmp_path, case):
    expected, _ = start_run(source, tmp_path, case)
    run_cli("train", source, "-o", tmp_path, "--resume", "--passes", 5, "--servers", 2, ranks=4)
    assert_matches(topicmill.load(tmp_path), expected)


def test_combined_features_in_small_chunks(source, tmp_path, tiny_blocks, monkeypatch):
    monkeypatch.setattr(em_pairs, "CHUNK_TOKENS", 300)
    monkeypatch.setattr(em_pairs, "MIN_CHUNK_TOKENS", 300)
    monkeypatch.setattr(em_tiles, "GROUP_LOAD", 100)
    monkeypatch.setattr(em_pairs, "MAX_BLOCK_PAIRS", 500)
    monkeypatch.setattr(em_links, "PART_CELLS", 200)
    expected, _ = start_run(source, tmp_path, "combined")
    assert_matches(train_model(source, tmp_path, resume=True, passes=5, threads=2), expected)


@pytest.mark.parametrize("update", ["online", "delayed"])
@pytest.mark.slow
def test_combined_online_training_is_identical_on_ranks(source, tmp_path, update):
    settings = CASES["combined"] | {
        "modality": ["tags=4"],
        "update": update,
        "round_size": 20,
        "passes": 3,
    }
    model = train_model(source, tmp_path / "a", threads=2, **settings)
    config = tmp_path / "a" / "settings.toml"
    run_cli("train", source, "-o", tmp_path / "b", "--config", config, "--threads", 2, ranks=2)
    assert np.array_equal(
        get_weighted_counts(model), get_weighted_counts(topicmill.load(tmp_path / "b"))
    )


def test_inference_splits_sentences_as_in_training(source, tmp_path):
    model = train_model(source, tmp_path, model="plsa", topics=7, sentences=True, stop_words="none")
    reference = create_reference(model, source, {"sentences": True})
    texts = [json.loads(line)["text"] for line in source.read_text().splitlines()][:20]
    phi = reference.compute_phi(get_weighted_counts(model))
    expected = [reference.fit_document(phi, edges)[0] for edges in reference.documents[:20]]
    assert np.allclose(model.transform(texts), expected, atol=1e-3)


def test_links_from_a_file(source, tmp_path):
    graph = write_lines(
        tmp_path / "links.csv", ["Who knows whom", "from;to;weight", "t1;t2;2,5", "", "t1;t3"]
    )
    settings = {"topics": 7, "modality": ["tags"], "stop_words": "none", "passes": 2, "threads": 2}
    initial_model = train_model(
        source,
        tmp_path / "run",
        regularizer=[f"graph 3 absolute modalities=tags file={graph}"],
        **settings,
    )
    reference = create_reference(initial_model, source, {})
    size = len(get_weighted_counts(initial_model))
    t1, t2, t3 = initial_model.modalities[1].first_word_id + initial_model.encoders[
        "tags"
    ].get_word_ids(["t1", "t2", "t3"])
    links = np.zeros((size, size))
    links[[t1, t2, t1, t3], [t2, t1, t3, t1]] = 2.5, 2.5, 1, 1
    reference.phi_terms = [
        lambda counts: 3 * (links - np.diag(links.sum(axis=1))) @ normalize(counts, 1)
    ]
    expected = reference.train(get_weighted_counts(initial_model), initial_model.links, 3)[0][-10:]
    actual = get_weighted_counts(train_model(source, tmp_path / "run", resume=True, passes=5))[-10:]
    assert np.allclose(actual, expected, atol=0.01)
    write_lines(graph, ["t1,t2", "t1,t22"])
    with pytest.raises(
        TopicmillError, match=r"links\.csv, line 2: no document has the token 't22'"
    ):
        train_model(source, tmp_path / "run", resume=True, passes=6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"topics": "7,3"}, "each level needs more topics than the last"),
        ({"topics": "1,000"}, "greater than 0"),
        ({"topics": "3,x"}, "several with commas between"),
        ({"topics": "3,7", "model": "lda"}, "--model lda has no hierarchy"),
        ({"pairs": 0.5, "model": "lda-vb"}, "--pairs does not apply"),
        ({"parent_weight": 2}, "--parent-weight needs several levels"),
        ({"pair_window": 2}, "--pair-window needs --pairs"),
        ({"order_window": 2}, "--order-window needs --smooth-order"),
        ({"pairs": 1, "modality": ["tags"]}, "--pairs 1 trains only on word pairs"),
        ({"type_weight": ["buy=2"]}, "no transaction has the type 'buy'"),
        ({"type_field": "tags"}, "need --transaction"),
    ],
)
def test_an_invalid_setting_is_rejected(source, tmp_path, settings, message):
    with pytest.raises(TopicmillError, match=re.escape(message)):
        train_model(source, tmp_path, **settings)


def test_word_order_settings_reject_a_bag_of_words(tmp_path):
    write_lines(tmp_path / "vocab.txt", "abcdefgh")
    bag = write_lines(tmp_path / "a.ldac", ["8 " + " ".join(f"{w}:1" for w in range(8))])
    for settings in {"pairs": 1}, {"smooth_order": 0.5}, {"regularizer": ["coherence 1"]}:
        with pytest.raises(TopicmillError, match="a bag of words has no order"):
            train_model(bag, tmp_path / "run", overwrite=True, **settings)
    assert train_model(bag, tmp_path / "run", overwrite=True, pairs=1, pair_window=8).n_topics == 20
