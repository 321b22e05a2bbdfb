"""The worker of regularized EM, for PLSA, MAP and variational LDA, and ARTM.

θ is not stored: every pass fits it again from the uniform distribution.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from topicmill.common.thread_pool import ThreadPool
from topicmill.common.threads import run_in_thread, wait_until_done
from topicmill.kernels.em import e_step
from topicmill.models.em.serialization import EmParameters, write_em_model
from topicmill.models.em.variants import INITIAL_ALPHA, INITIAL_BETA
from topicmill.models.initial_model import InitialModel
from topicmill.ps.client import Client
from topicmill.workers.base import SnapshotReader, SnapshotState, StepReport, compute_pass_position
from topicmill.workers.em import scores
from topicmill.workers.em.batches import BatchSchedule
from topicmill.workers.em.config import EmConfig
from topicmill.workers.em.e_step import EStepInput, EStepRunner
from topicmill.workers.em.links import LinkTerms
from topicmill.workers.em.pairs import PAIR_ITERATIONS
from topicmill.workers.em.parents import ParentLevel
from topicmill.workers.em.phi_table import PhiTable
from topicmill.workers.em.plan import WorkPlan
from topicmill.workers.em.tiles import EmBatch
from topicmill.workers.spill_store import SpillStore

DEFAULT_TAU0, DEFAULT_KAPPA = 1, 0.5
ALPHA_SAMPLE_CELLS = 1 << 18  # of θ that a thread samples per pass to fit α


class EmWorker:
    """The `Worker` of the EM family. Construction and `run_step` are collective."""

    def __init__(
        self,
        config: EmConfig,
        plan: WorkPlan,
        parent: InitialModel | None,
        client: Client,
        pool: ThreadPool,
        spill_store: SpillStore,
    ) -> None:
        self._config, self._plan, self._client, self._pool = config, plan, client, pool
        settings, snapshot = config.settings, config.task.snapshot
        self._batches = self._all_batches = BatchSchedule(config, plan, client, pool, spill_store)
        self._e_step = EStepRunner(config, pool)
        self.passes: float = 0
        self.score, self._update_count = -math.inf, 0
        self._alpha, beta = np.zeros(settings.n_topics), 0.0
        if snapshot:
            self._batches = self._all_batches.get_resumed_batches(snapshot)
            self.passes, self.score = snapshot.metadata["passes"], snapshot.metadata["score"]
            self._update_count = snapshot.metadata["rounds"]
            self._alpha, beta = snapshot.arrays["alpha"], snapshot.metadata["beta"]
        elif config.is_variational:
            self._alpha += settings.alpha or INITIAL_ALPHA
            beta = settings.beta or INITIAL_BETA
        self._phi = PhiTable(config, plan.parts, client, pool, beta)
        self._parent = ParentLevel(config, parent, self._phi) if parent else None
        self._link_terms = LinkTerms(config, plan, client, pool, self._phi)

    @property
    def is_finished(self) -> bool:
        return self.passes == self._config.settings.pass_count

    def _compute_theta_terms(self, pass_number: int) -> dict[str, np.ndarray]:
        """Return what each regularizer adds to `scale`, `shift` and `per_token` of the θ update."""
        topic_sizes, terms = self._phi.last_result.totals.sum(axis=0), {}
        for bound in self._config.m_step.regularizers:
            if bound.has_theta_term:
                strength = bound.regularizer.strength_in(pass_number)
                term = np.zeros((3, self._config.m_step.topic_count))
                constant, per_count = bound.regularizer.theta(topic_sizes[bound.topics])
                term[0, bound.topics] = per_count
                term[1 + bound.is_relative, bound.topics] = constant
                term[2] /= np.abs(term[2]).sum() or 1
                terms[bound.name] = strength * term
        return terms

    def _create_theta_update(self, pass_number: int, alpha_offset: float = 0) -> e_step.ThetaUpdate:
        config, alpha = self._config, self._alpha + alpha_offset
        terms = np.stack([np.ones_like(alpha), alpha, np.zeros_like(alpha)])
        terms += sum(self._compute_theta_terms(pass_number).values())
        return e_step.make_theta_update(config.settings.steps, config.is_variational, terms)

    def _run_e_step(self, batch: EmBatch, model: EStepInput, pair_scale: float) -> None:
        """Add the counts of the batch's documents and pairs to `model.counts`."""
        settings, topic_count = self._config.settings, self._config.m_step.topic_count
        no_samples = np.empty((0, topic_count), np.float32)
        if documents := batch.documents:
            sample_size = max(ALPHA_SAMPLE_CELLS // (topic_count * len(self._batches)), 8)
            sample_size *= self._pool.thread_count * (self._fits_priors and settings.alpha is None)
            sample_size = min(sample_size, len(documents.bags.starts) - 1)
            samples = np.empty((sample_size, topic_count), np.float32)
            self._statistics += self._e_step.run(documents, model, samples)
            if sample_size:
                from topicmill.models.em import dirichlet  # SciPy is slow to import

                chunks = np.array_split(samples, self._pool.thread_count)
                log_sums = sum(self._pool.map(dirichlet.sum_expected_log_proportions, chunks))
                self._log_theta_sums += np.append(log_sums, sample_size)
        if batch.pairs:
            theta_update = model.theta_update._replace(steps=PAIR_ITERATIONS)
            pair_model = model._replace(theta_update=theta_update, scale=pair_scale)
            statistics = self._e_step.run(batch.pairs, pair_model, no_samples)
            if settings.pairs == 1:  # they count towards the metrics only without documents
                self._statistics += statistics

    def _run_m_step(self, run_e_step: Callable[[], None] | None = None) -> None:
        """Update Φ. `run_e_step` uses an earlier φ, so it can run while the servers work."""
        self._link_terms.send_terms(int(self.passes) + 1)
        if run_e_step and self._plan.partition.is_distributed:
            future = run_in_thread(run_e_step)
            try:
                self._update_phi()
            finally:
                wait_until_done([future])  # the pool must not close while that thread uses it
            future.result()
            return
        self._update_phi()
        if run_e_step:
            run_e_step()

    def _update_phi(self) -> None:
        settings, pass_number, rho = self._config.settings, int(self.passes) + 1, 1.0
        # A round that covers the entire corpus has no sampling noise to average out.
        is_partial = self._batches.rounds > 1 or self._batches is not self._all_batches
        if is_partial or settings.tau0 or settings.kappa:
            self._update_count += 1
            tau0, kappa = settings.tau0 or DEFAULT_TAU0, settings.kappa or DEFAULT_KAPPA
            rho = (tau0 + self._update_count) ** -kappa
        if self._parent:
            self._parent.update_links(pass_number)
        self._phi.run_m_step(pass_number, rho, self._fits_priors and settings.beta is None)

    def _run_rounds(self, rounds: range) -> None:
        """Run the nonempty `rounds`. A delayed M-step overlaps the next round's first E-step."""
        config, batches, pass_index = self._config, self._batches, int(self.passes)
        is_m_step_pending, splits_edges = False, self.passes < config.unconstrained_pass_count
        for round_index in filter(batches.round_weights.item, rounds):
            position = pass_index + round_index / batches.rounds
            alpha_offset, beta_offset = config.prior_schedule.get_annealing_offsets(position)
            scales = batches.scales[round_index] * (1 - config.parent_fraction)
            for batch in batches.iterate_round(round_index):
                phi, counts = self._phi.pull_phi(batch.keys, beta_offset)
                theta_update = self._create_theta_update(pass_index + 1, alpha_offset)
                totals = self._phi.last_result.totals[0].astype(np.float32)
                model = EStepInput(phi, totals, theta_update, counts.cells, scales[0], splits_edges)
                if is_m_step_pending:
                    self._client.wait_at_barrier()  # every worker must read Φ before it changes
                    self._run_m_step(partial(self._run_e_step, batch, model, scales[1]))
                else:
                    self._run_e_step(batch, model, scales[1])
                self._phi.push_counts(batch.keys, counts)
                del counts, model  # a push frees the counts once it is sent
                is_m_step_pending = False
            is_m_step_pending = config.settings.update == "delayed"
            if not is_m_step_pending:
                self._run_m_step()
        if is_m_step_pending:
            self._run_m_step()

    def run_step(self) -> StepReport:
        config, batches, pass_number = self._config, self._batches, int(self.passes) + 1
        rounds = batches.get_next_rounds(self.passes)
        total_weight = self._all_batches.round_weights.sum()
        end = compute_pass_position(self.passes, rounds, batches.rounds)
        self._fits_priors = config.prior_schedule.should_fit_priors(end)
        self._statistics = np.zeros(e_step.STAT_COUNT)
        self._log_theta_sums = np.zeros(config.settings.n_topics + 1)  # the last is the sample size
        self._run_rounds(rounds)
        self.passes, result = end, self._phi.last_result
        statistics = self._client.allreduce_sum(self._statistics)
        metrics = scores.compute_fit_scores(config, result, statistics)
        theta_terms = self._compute_theta_terms(pass_number)
        metrics |= scores.compute_regularizer_effects(config, result, theta_terms, total_weight)
        self.score = metrics["log_likelihood"]
        if self._parent:
            metrics["parents_per_topic"] = self._parent.count_parents_per_topic()
        if self._fits_priors:
            self._fit_priors()
        if config.is_variational:
            metrics |= {"alpha_sum": self._alpha.sum(), "beta": self._phi.beta}
        if end % config.settings.score_every == 0 or self.is_finished:
            metrics |= scores.compute_top_word_scores(
                config, self._all_batches, self._phi, self._client, self._pool
            )
        if not end % 1:
            self._batches = self._all_batches
        pass_fraction = batches.round_weights[rounds].sum() / total_weight
        token_count = round(pass_fraction * config.corpus.n_tokens)
        warnings = scores.describe_fallbacks(metrics)
        return StepReport(token_count, end / config.settings.pass_count, metrics, warnings)

    def _fit_priors(self) -> None:
        from topicmill.models.em.dirichlet import fit_beta, fit_dirichlet  # SciPy is slow to import

        phi, log_theta_sums = self._phi, self._client.allreduce_sum(self._log_theta_sums)
        if document_count := log_theta_sums[-1]:
            self._alpha = fit_dirichlet(self._alpha, log_theta_sums[:-1] / document_count)
        digamma_sum, cell_count = phi.last_result.digamma_sample[0]
        totals = phi.last_result.totals[0, : len(self._alpha)]
        if cell_count:
            word_count = self._config.modalities[0].size
            phi.beta = fit_beta(phi.beta, digamma_sum / cell_count, totals, word_count)

    def get_snapshot_state(self) -> SnapshotState:
        metadata = {
            "seed": self._config.seed,
            "horizon": self._config.horizon,
            "passes": self.passes,
            "rounds": self._update_count,
            "layout": self._batches.layout,
            "beta": self._phi.beta,
            "score": self.score,
        }
        arrays = {"alpha": self._alpha, "update": self._phi.result_vectors.ravel()}
        if self._parent:
            arrays["links"] = self._parent.links.ravel()
        flags = self._batches.get_used_flags(self.passes)
        return SnapshotState(metadata, arrays, {"rows": self._phi.iterate_owned_rows(), **flags})

    def write_model(self, path: Path, snapshot: SnapshotReader, training: dict[str, Any]) -> None:
        config, phi, parent = self._config, self._phi, self._parent
        parameters = EmParameters(
            counts=[(modality, phi.iterate_counts(modality)) for modality in config.modalities],
            theta_update=self._create_theta_update(int(self.passes)),
            beta=phi.beta,
            background_count=config.background_count,
            parent=(parent.model_path, parent.links) if parent else None,
        )
        training = training | {"regularizers": [spec.format_text() for spec in config.specs]}
        write_em_model(path, config.corpus, training, parameters)
