"""End-to-end training of LDA by Gibbs sampling."""

import numpy as np
import pytest
from scipy.special import gammaln

import topicmill
from tests.conftest import (
    PLANTED_TOPICS,
    assert_counts_match_assignments,
    assert_same_model,
    generate_planted_texts,
    pack_texts,
    read_metrics,
    run_cli,
    train_model,
)
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.launch.storage.run_directory import RunDirectory


def match_planted_topics(model):
    """Return each learned topic's planted topic, and the fraction of tokens that agree."""
    word_topics = np.array([int(word[1]) for word in model.vocabulary])
    overlap = np.eye(PLANTED_TOPICS)[word_topics].T @ model.word_topic_counts()
    return overlap.argmax(axis=0), overlap.max(axis=0).sum() / overlap.sum()


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler": "dense", "threads": 2},
        {"sampler": "sparse", "threads": 3, "servers": 2},
        {"sampler": "mh", "threads": 2, "passes": 150},
        {"sampler": "dense", "threads": 16},
        {"sampler": "sparse", "workers": 2, "threads": 8},
        {"sampler": "mh", "threads": 8, "passes": 150},
        {"sampler": "dense", "workers": 3, "schedule": "async", "staleness": 2},
        {"sampler": "mh", "workers": 2, "schedule": "async", "passes": 150},
        {"sampler": "sparse", "workers": 3, "threads": 2, "schedule": "sync"},
        {"anneal": False, "alpha": 0.1, "beta": 0.01, "passes": 150},
    ],
    ids=str,
)
def test_recovers_planted_topics(planted, tmp_path, settings, set_local_workers):
    settings = dict(settings)
    set_local_workers(settings.pop("workers", 1))
    model = train_model(planted, tmp_path, **{"topics": 14, "passes": 50} | settings)
    matches, purity = match_planted_topics(model)
    assert set(matches) == set(range(PLANTED_TOPICS))
    assert purity > 0.97
    assert_counts_match_assignments(tmp_path, planted)


@pytest.mark.parametrize(("ranks", "threads", "servers"), [(3, 1, 1), (5, 2, 2)])
def test_mpi_matches_one_process_with_the_same_layout(
    planted, tmp_path, ranks, threads, servers, set_local_workers
):
    flags = "--topics", 12, "--passes", 20, "--threads", threads, "--servers", servers
    result = run_cli("train", planted, "-o", tmp_path / "mpi", *flags, ranks=ranks)
    assert result.stderr.count("pass 20 ") == 1
    assert_counts_match_assignments(tmp_path / "mpi", planted)
    set_local_workers(ranks - servers)
    train_model(planted, tmp_path / "local", topics=12, passes=20, threads=threads)
    assert_same_model(tmp_path / "mpi", tmp_path / "local")


def test_more_ranks_than_documents_or_words(tmp_path):
    corpus = pack_texts(tmp_path, ["a b", "a"])
    run_cli("train", corpus, "-o", tmp_path / "run", "--passes", 5, "--servers", 3, ranks=6)
    assert_counts_match_assignments(tmp_path / "run", corpus)


@pytest.mark.parametrize("sampler", ["dense", "sparse", "mh"])
@pytest.mark.parametrize(("texts", "topics"), [(["a"], 1), (["a", "", "b a"], 50)])
def test_tiny_corpora_with_default_settings(tmp_path, sampler, texts, topics):
    corpus = pack_texts(tmp_path, texts)
    model = train_model(corpus, tmp_path / "run", topics=topics, sampler=sampler, threads=3)
    assert_counts_match_assignments(tmp_path / "run", corpus)
    assert np.allclose(model.transform(["a", ""]).sum(axis=1), 1)


@pytest.mark.parametrize(("sampler", "topics"), [("dense", 2), ("sparse", 70_000), ("mh", 70_000)])
def test_counts_and_topics_above_16_bits(tmp_path, sampler, topics):
    corpus = pack_texts(tmp_path, ["a " * 140_000, "b c", *map(str, range(2000))])
    alpha = 0.1 if topics == 2 else 1e-9
    model = train_model(
        corpus, tmp_path / "run", topics=topics, passes=3, sampler=sampler, alpha=alpha
    )
    assert_counts_match_assignments(tmp_path / "run", corpus)
    counts = model.word_topic_counts()
    assert max(counts.max(), counts.indices.max()) > 65_535


def test_the_model_is_independent_of_the_python_hash_seed(planted, tmp_path):
    source = planted.with_name("texts.txt")
    for name in "12":
        flags = "--passes", 10, "--threads", 2
        run_cli("train", source, "-o", tmp_path / name, *flags, env={"PYTHONHASHSEED": name})
    assert_same_model(tmp_path / "1", tmp_path / "2")


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1}, {"alpha": 0.5}, {"beta": 0.5}, {"anneal": False}, {"average": 2},
        {"sampler": "sparse"}, {"init": "random"}, {"init": "sparse"},
    ],
    ids=str,
)  # fmt: skip
def test_every_setting_has_an_effect(planted, tmp_path, change):
    base = train_model(planted, tmp_path / "base", passes=20)
    changed = train_model(planted, tmp_path / "changed", passes=20, **change)
    assert (base.word_topic_counts() != changed.word_topic_counts()).nnz
    assert_counts_match_assignments(tmp_path / "changed", planted)


def test_training_ends_on_the_fixed_priors_and_reports_the_joint_likelihood(planted, tmp_path):
    model = train_model(planted, tmp_path, topics=5, passes=10, alpha=0.3, beta=0.02, threads=2)
    assert (set(model.alpha), model.beta) == ({0.3}, 0.02)
    corpus = PackedCorpus(planted)
    topics = (
        RunDirectory(tmp_path)
        .find_latest_snapshot()
        .read_keys("topics", np.arange(corpus.n_documents))
        .fields[0]
    )
    starts = corpus.read_documents(corpus.split_into_ranges(1)).starts
    n_dt = np.array([np.bincount(z, minlength=5) for z in np.split(topics, starts[1:-1])])
    expected = 0
    for counts, prior in (n_dt, 0.3), (model.word_topic_counts(False).toarray().T, 0.02):
        prior_sum = prior * counts.shape[1]
        expected += (gammaln(counts + prior) - gammaln(prior)).sum()
        expected -= (gammaln(counts.sum(axis=1) + prior_sum) - gammaln(prior_sum)).sum()
    assert read_metrics(tmp_path)[-1]["log_likelihood"] == pytest.approx(expected / corpus.n_tokens)


def test_learns_an_asymmetric_alpha_and_stops_at_convergence(tmp_path):
    alpha = np.linspace(0.05, 0.4, PLANTED_TOPICS)
    corpus = pack_texts(tmp_path, generate_planted_texts(1500, 60, seed=1, alpha=alpha))
    model = train_model(corpus, tmp_path / "run", topics=PLANTED_TOPICS, restarts=4)
    matches, purity = match_planted_topics(model)
    assert purity > 0.98
    assert model.alpha == pytest.approx(alpha[matches], rel=0.25)
    assert 100 < model.training["passes"] < 500


def test_restarts_keep_the_highest_likelihood(planted, tmp_path):
    single_runs = [
        train_model(planted, tmp_path / str(seed), passes=10, seed=seed) for seed in range(3)
    ]
    best_index = np.argmax([model.training["log_likelihood"] for model in single_runs])
    train_model(planted, tmp_path / "best", passes=10, restarts=3)
    assert_same_model(tmp_path / "best", tmp_path / str(best_index))
    assert not (tmp_path / "best" / "restarts").exists()
    for run in "best", str(best_index):
        train_model(planted, tmp_path / run, resume=True, passes=15)
    assert_same_model(tmp_path / "best", tmp_path / str(best_index))


@pytest.mark.slow
def test_kernels_on_a_generic_cpu_without_a_writable_cache_directory(planted, tmp_path):
    non_directory = tmp_path / "file"
    non_directory.touch()
    env = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CACHE_DIR": str(non_directory),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    for sampler in "dense", "sparse", "mh":
        run, flags = tmp_path / sampler, ("--topics", 14, "--passes", 150, "--sampler", sampler)
        assert "Compiling" in run_cli("train", planted, "-o", run, *flags, env=env).stderr
        assert_counts_match_assignments(run, planted)
        assert match_planted_topics(topicmill.load(run))[1] > 0.97
    texts = planted.with_name("texts.txt")
    generic, native = (run_cli("infer", run, texts, env=run_env).stdout for run_env in (env, None))
    proportions = [
        np.loadtxt(output.splitlines()[1:], delimiter=",") for output in (generic, native)
    ]
    assert np.allclose(*proportions, atol=1e-4)
