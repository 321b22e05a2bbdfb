"""EM against a NumPy reference. Both continue from the same saved model."""

import json

import numpy as np
import pytest

import topicmill
from tests.conftest import get_weighted_counts, read_metrics, run_cli, train_model
from tests.workers.em.reference import Reference, normalize
from topicmill.models.em.regularizers import LOCAL_REGULARIZERS

TOPIC_COUNT, MODALITIES = 7, ["tags=5", "year=0.5"]


def build_count_matrix(model, records):
    documents = [json.loads(line) for line in records.read_text().splitlines()]
    n_dw = np.zeros((len(documents), sum(m.size for m in model.modalities)))
    for d, record in enumerate(documents):
        tokens = record | {"text": record["text"].split(), "year": [str(record["year"])]}
        for m in model.modalities:
            np.add.at(
                n_dw[d],
                m.first_word_id + model.encoders[m.name].get_word_ids(tokens[m.name]),
                m.weight,
            )
    return n_dw


def get_row_slice(modality):
    return slice(modality.first_word_id, modality.first_word_id + modality.size)


def create_reference(initial_model, records, **options):
    return Reference(
        build_count_matrix(initial_model, records),
        list(map(get_row_slice, initial_model.modalities)),
        **options,
    )


def assert_close(model, expected):
    actual = get_weighted_counts(model)
    assert np.abs(actual - expected).sum() < 2e-5 * expected.sum()
    assert np.allclose(actual, expected, rtol=2e-3, atol=2e-3)


def train_initial_model(records, factory, **settings):
    settings = {
        "model": "plsa",
        "topics": TOPIC_COUNT,
        "passes": 2,
        "pretokenized": True,
    } | settings
    return train_model(records, factory.mktemp("start"), **settings)


@pytest.fixture(scope="module")
def initial_model(records, tmp_path_factory):
    return train_initial_model(records, tmp_path_factory)


@pytest.fixture(scope="module")
def multimodal(records, tmp_path_factory):
    return train_initial_model(records, tmp_path_factory, modality=MODALITIES)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("settings", "terms"),
    [
        ({"model": "plsa"}, {}),
        ({"model": "plsa", "steps": 1}, {"steps": 1}),
        (
            {"model": "lda-map", "alpha": 1.5, "beta": 0.9},
            {"theta_term": lambda *_: 0.5, "phi_term": lambda *_: -0.1},
        ),
        (
            {"model": "lda-vb", "alpha": 0.2, "beta": 0.05},
            {"theta_term": lambda *_: 0.2, "beta": 0.05},
        ),
    ],
    ids=["plsa", "one step", "lda-map", "lda-vb"],
)
def test_model_matches_the_reference(initial_model, records, tmp_path, settings, terms, threads):
    model = train_model(
        records, tmp_path, origin=initial_model.path, passes=5, threads=threads, **settings
    )
    assert_close(
        model,
        create_reference(initial_model, records, **terms).train_offline(
            get_weighted_counts(initial_model), 5
        ),
    )


def build_regularizer_cases(model):
    """Return each test case's specs, and their reference terms for Φ and for Θ."""
    text, tags, years = (np.zeros((len(get_weighted_counts(model)), 1)) for _ in range(3))
    for mask, modality in zip((text, tags, years), model.modalities, strict=True):
        mask[get_row_slice(modality)] = 1
    topic_mask, seeds = np.isin(np.arange(TOPIC_COUNT), [0, 1, 2, 5]), np.zeros_like(text)
    seeds[model.encoders["text"].get_word_ids(["t1w0", "t2w3"])] = 1
    by_year = model.modalities[2].first_word_id + np.argsort(model.encoders["year"].words)

    def compute_decorrelate_term(phi, *_):
        return (
            -300 * text * topic_mask * phi * ((topic_mask * phi).sum(axis=1, keepdims=True) - phi)
        )

    def compute_top_words_term(_, n_wt, __):
        return -text * n_wt * (n_wt < np.sort(text * n_wt, axis=0)[-30])

    def compute_top_topics_term(_, n_wt, __):
        return -0.5 * text * n_wt * (n_wt < np.sort(n_wt, axis=1)[:, [-2]])

    def compute_smooth_time_term(phi, *_):
        term = np.zeros_like(phi)
        for previous, current, following in zip(by_year, by_year[1:], by_year[2:], strict=False):
            term[current] = phi[current] * (
                np.sign(phi[previous] - phi[current]) + np.sign(phi[following] - phi[current])
            )
        return 0.7 * term

    return {
        "none": (["sparse-phi 0"], None, None),
        "smooth-phi": (["smooth-phi 0.3 absolute modalities=all"], lambda *_: 0.3, None),
        "sparse-phi": (
            ["sparse-phi .4 absolute topics=0-2,5"],
            lambda *_: -0.4 * text * topic_mask,
            None,
        ),
        "smooth-theta": (["smooth-theta 2 absolute"], None, lambda *_: 2),
        "sparse-theta": (
            ["sparse-theta 1 absolute topics=0-2,5"],
            None,
            lambda *_: -1 * topic_mask,
        ),
        "emptying": (["sparse-theta 1e6 absolute"], None, lambda *_: -1e6),
        "seed-words": (
            ["seed-words 50 absolute words=t1w0,t2w3 topics=0-2,5"],
            lambda *_: 50 * seeds * topic_mask,
            None,
        ),
        "decorrelate": (["decorrelate 300 absolute topics=0-2,5"], compute_decorrelate_term, None),
        "select-topics": (
            ["select-topics 0.1"],
            None,
            lambda n_td, sizes, _: -0.1 * n_td * sizes.mean() / sizes,
        ),
        "labels": (
            ["labels 20 absolute modalities=tags"],
            lambda _, n_wt, __: 20 * tags * normalize(n_wt, 1),
            None,
        ),
        "top-words": (["top-words 1 keep=30"], compute_top_words_term, None),
        "top-topics": (["top-topics 0.5 keep=2"], compute_top_topics_term, None),
        "smooth-time": (
            ["smooth-time 0.7 absolute modalities=year"],
            compute_smooth_time_term,
            None,
        ),
        "relative": (
            ["smooth-phi 0.2 modalities=tags", "smooth-theta 0.1 topics=0-2,5"],
            lambda _, n_wt, __: 0.2 * (tags * n_wt).sum(axis=1, keepdims=True) / TOPIC_COUNT,
            lambda n_td, *_: 0.1 * topic_mask / 4 * n_td.sum(axis=1, keepdims=True),
        ),
        "combined": (
            [
                "decorrelate 300 absolute topics=0-2,5",
                "smooth-theta 1 absolute start=2 stop=4 ramp=2",
            ],
            compute_decorrelate_term,
            lambda _, __, pass_number: [0, 0.5, 1, 1, 0][pass_number - 1],
        ),
    }


def compute_expected_counts(name, initial_model, records):
    specs, phi_term, theta_term = build_regularizer_cases(initial_model)[name]
    terms = {"phi_term": phi_term or (lambda *_: 0), "theta_term": theta_term or (lambda *_: 0)}
    return specs, create_reference(initial_model, records, **terms).train_offline(
        get_weighted_counts(initial_model), 5
    )


@pytest.mark.parametrize(
    "name",
    [*LOCAL_REGULARIZERS, "none", "emptying", "relative", "combined"],
)
def test_regularizer_matches_the_reference(multimodal, records, tmp_path, name):
    specs, expected = compute_expected_counts(name, multimodal, records)
    settings = {"model": "artm", "passes": 5, "threads": 2, "regularizer": specs}
    assert_close(train_model(records, tmp_path, origin=multimodal.path, **settings), expected)
    metrics = read_metrics(tmp_path)
    effects = [
        max(line[key] for line in metrics) for key in metrics[0] if key.startswith("effect ")
    ]
    assert [size > 0 for size in effects] == [name != "none"] * len(specs)
    if name == "relative":  # the strength is a fraction of the affected tokens
        assert effects[1] == pytest.approx(0.1)
    unregularized = compute_expected_counts("none", multimodal, records)[1]
    assert (np.abs(expected - unregularized).max() > 0.05) == (name not in ("none", "emptying"))


@pytest.mark.parametrize(("name", "ranks"), [("combined", 3), ("top-words", 5)])
def test_multiple_ranks_match_the_reference(multimodal, records, tmp_path, name, ranks):
    specs, expected = compute_expected_counts(name, multimodal, records)
    flags = "--model", "artm", "--passes", 5, "--servers", ranks // 2, "--from", multimodal.path
    regularizer_flags = [f"--regularizer={spec}" for spec in specs]
    run_cli("train", records, "-o", tmp_path, *flags, *regularizer_flags, ranks=ranks)
    assert_close(topicmill.load(tmp_path), expected)


@pytest.mark.parametrize("update", ["online", "delayed"])
@pytest.mark.parametrize("model_name", ["lda-map", "lda-vb"])
def test_online_updates_match_the_reference(initial_model, records, tmp_path, update, model_name):
    settings = {
        "update": update,
        "round_size": 30,
        "tau0": 2,
        "kappa": 0.6,
        "alpha": 1.2,
        "beta": 1.1,
    }
    model = train_model(
        records,
        tmp_path,
        origin=initial_model.path,
        model=model_name,
        passes=2,
        threads=1,
        **settings,
    )
    terms = {"theta_term": lambda *_: 1.2, "beta": 1.1}
    if model_name == "lda-map":
        terms = {"theta_term": lambda *_: 0.2, "phi_term": lambda *_: 0.1}
    expected = create_reference(initial_model, records, **terms).train_online(
        get_weighted_counts(initial_model), 2, 4, 2, 0.6, update == "delayed"
    )
    assert_close(model, expected)


@pytest.mark.parametrize("is_smoothed", [False, True])
def test_sparse_rows_match_the_reference(records, tmp_path_factory, tmp_path, is_smoothed):
    """Some rows are sparse and some dense, and smoothing makes them all dense."""
    initial_model = train_initial_model(
        records, tmp_path_factory, topics=150, init_zeros=0.84, passes=1
    )
    assert 0.8 < np.mean(get_weighted_counts(initial_model) == 0) < 0.9
    specs = [f"{'smooth' if is_smoothed else 'sparse'}-phi 0.001 absolute"]
    model = train_model(
        records,
        tmp_path,
        origin=initial_model.path,
        model="artm",
        passes=3,
        regularizer=specs,
        threads=2,
    )
    reference = create_reference(
        initial_model, records, phi_term=lambda *_: 0.001 if is_smoothed else -0.001
    )
    assert_close(model, reference.train_offline(get_weighted_counts(initial_model), 3))


def test_streamed_blocks_match_the_reference(multimodal, records, tmp_path, tiny_blocks):
    model = train_model(records, tmp_path, origin=multimodal.path, passes=5, threads=2)
    assert_close(model, compute_expected_counts("none", multimodal, records)[1])


def test_inference_and_likelihood_match_the_reference(initial_model, records, tmp_path):
    specs = ["sparse-theta 1 absolute"]
    model = train_model(
        records, tmp_path, origin=initial_model.path, model="artm", passes=1, regularizer=specs
    )
    reference = create_reference(initial_model, records, theta_term=lambda *_: -1)
    texts = [json.loads(line)["text"] for line in records.read_text().splitlines()]
    proportions = model.transform([*texts, "", "unknown"])
    assert np.allclose(
        proportions[:-2], reference.run_e_step(get_weighted_counts(model), 1)[1], atol=1e-4
    )
    assert np.allclose(proportions[-2:], 1 / TOPIC_COUNT)
    assert np.array_equal(model.transform(texts[5:6], threads=1), proportions[5:6])
    assert np.array_equal(model.top_topics(texts, 1)[0][:, 0], proportions[:-2].argmax(axis=1))

    theta = reference.run_e_step(get_weighted_counts(initial_model), 1)[1]
    line = read_metrics(tmp_path)[0]
    p, n_dw = theta @ reference.compute_phi(get_weighted_counts(initial_model)).T, reference.n_dw
    assert line["log_likelihood"] == pytest.approx(
        np.log(p[n_dw > 0]) @ n_dw[n_dw > 0] / n_dw.sum()
    )
    assert line["sparsity_theta"] == pytest.approx(np.mean(theta == 0))
