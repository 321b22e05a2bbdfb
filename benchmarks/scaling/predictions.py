"""The simulator's validation against timed runs, and its projection to a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from benchmarks.bench import format_table
from benchmarks.scaling.cluster import Hardware
from benchmarks.scaling.runs import Case, Run
from benchmarks.scaling.simulator import Costs, FixedCosts, simulate_pass
from benchmarks.scaling.workloads import WORKLOADS, Workload, prepare_job, scale_corpus
from topicmill.common.threads import get_usable_cpus
from topicmill.corpus.packed.corpus import PackedCorpus
from topicmill.launch.cluster.layout import estimate_workload
from topicmill.launch.cluster.resources import RankResources
from topicmill.launch.cluster.roles import assign_roles, choose_server_count
from topicmill.launch.sizing.allocation import MAX_THREADS_PER_WORKER
from topicmill.ps.transport.base import Layout

PROCESS_LAYOUT, THREE_RANKS = Layout((0,), 2, (0,)), Hardware((0, 0, 0), len(get_usable_cpus()))
MANY_THREADS = 32  # per worker, in the run that measures the costs of threads
NODE_COUNT, NODE_CORES = 16, 64
RANKS_PER_NODE = NODE_CORES // MAX_THREADS_PER_WORKER + 1  # as `topicmill slurm` requests
TOKEN_COUNT, WORD_COUNTS = 10**11, (10**5, 10**6)


@dataclass(frozen=True)
class TwoHosts:
    """Two network namespaces of this machine. The launcher assigns the ranks alternately."""

    launcher: Sequence[str]
    bytes_per_second: float


class Calibration:
    """The costs of one case, from a profile of `mpiexec -n 3`."""

    def __init__(self, case: Case, pass_count: int) -> None:
        self._corpus, self._pass_count = PackedCorpus(case.corpus), pass_count
        self._create_workload = WORKLOADS[case.model]
        plan = self._create_workload(case, self._corpus, PROCESS_LAYOUT).plan
        if case.model == "lda":  # the default depends on the layout
            case = replace(case, options={"sampler": plan.sampler})
        self._case = case
        self._rank_profile = self._profile(self._choose_layout(self._corpus, THREE_RANKS, 1))
        minimal_run = replace(case, topics=2).train(
            pass_count, "--threads", 1, rank_count=3, counters="cpu"
        )
        self._local_profile = self._profile(PROCESS_LAYOUT)
        self._local_costs = Costs.from_run(*self._local_profile, FixedCosts())
        fixed_costs = FixedCosts.from_run(minimal_run)
        self._costs = Costs.from_run(*self._rank_profile, fixed_costs, self._local_costs.token)

    def _choose_layout(
        self, corpus: PackedCorpus, hardware: Hardware, thread_count: int | None = None
    ) -> Layout:
        """Return the product's layout for ranks that share the cores of their hosts."""
        count = hardware.cores_per_host
        resources = RankResources("", frozenset(range(count)), count, count, host_memory=0)
        ranks = [replace(resources, host=str(host)) for host in hardware.rank_hosts]
        sizes = estimate_workload(corpus, prepare_job(self._case, corpus).estimate_memory)
        server_count = choose_server_count(ranks, thread_count, sizes)
        return assign_roles(ranks, server_count, thread_count, sizes)

    def _profile(self, layout: Layout) -> tuple[Run, Workload]:
        rank_count = len({*layout.worker_ranks, *layout.server_ranks})
        flags = "--threads", layout.thread_count
        run = self._case.train(self._pass_count, *flags, rank_count=rank_count, counters="cpu")
        return run, self._create_workload(self._case, self._corpus, layout)

    def validate(self, two_hosts: TwoHosts | None) -> list[object]:
        """Return a table row with the measured and the predicted seconds of each layout."""
        (run, workload), (local_run, local) = self._rank_profile, self._local_profile
        pairs = [
            (local_run, simulate_pass(local, self._local_costs, THREE_RANKS)),
            (run, simulate_pass(workload, self._costs, THREE_RANKS)),
        ]
        if two_hosts:
            hosts = Hardware(
                (0, 1, 0), THREE_RANKS.cores_per_host, two_hosts.bytes_per_second, 50e-6, True
            )
            run = self._case.train(
                self._pass_count, "--threads", 1, rank_count=3, launcher=two_hosts.launcher
            )
            pairs.append((run, simulate_pass(workload, self._costs, hosts)))
        times = [(run.pass_seconds, prediction.seconds) for run, prediction in pairs]
        return [self._case, *(f"{t:.2f}, {p:.2f} ({p / t - 1:+.0%})" for t, p in times)]

    def project(self) -> list[list[object]]:
        """Return a table row for each vocabulary size, on the layout that the product chooses."""
        many = self._profile(self._choose_layout(self._corpus, THREE_RANKS, MANY_THREADS))
        costs = self._costs.add_thread_costs(self._rank_profile, many)
        costs = costs.scale_to_full_rows(self._create_workload.bytes_per_cell)
        hosts = tuple(rank // RANKS_PER_NODE for rank in range(NODE_COUNT * RANKS_PER_NODE))
        cluster, rows = Hardware(hosts, NODE_CORES), []
        for word_count in WORD_COUNTS:
            corpus = scale_corpus(self._corpus, TOKEN_COUNT, word_count)
            layout = self._choose_layout(corpus, cluster)
            workload = self._create_workload(self._case, corpus, layout)
            seconds, _, *losses = simulate_pass(workload, costs, cluster)
            efficiency = costs.token * corpus.n_tokens / (NODE_COUNT * NODE_CORES * seconds)
            rows.append([self._case, f"{word_count:,}", _describe_layout(layout), f"{seconds:.1f}"])
            rows[-1] += [f"**{efficiency:.0%}**", *(f"{loss / seconds:.1%}" for loss in losses)]
        return rows


def _describe_layout(layout: Layout) -> str:
    servers = f"{len(layout.server_ranks)} × {layout.server_thread_count}"
    return f"{layout.worker_count} × {layout.thread_count}, {servers}"


def format_validation(rows: list[list[object]]) -> str:
    header = ["Model, topics", "2 threads", "`mpiexec -n 3`", "Two hosts"]
    return format_table(header[: len(rows[0])], rows)


def format_projection(rows: list[list[object]]) -> str:
    header = ["Model, topics", "Words", "Workers, servers", "Seconds", "Efficiency"]
    return format_table([*header, "Rows", "Imbalance", "Serial", "Shared cores", "Waiting"], rows)
