"""Time every command and estimator end to end, from raw text to result, against a peer."""

import contextlib
import shlex
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import chart, ours, process, texts
from benchmarks.bench import Bench, format_table
from topicmill.corpus.text.languages import load_stop_words

SMALL_DOCUMENTS, COPIES = 2000, 10
HEADER = "Peer", "Its seconds", "Command", "Python", "3 ranks"


class Task(NamedTuple):
    name: str  # also the name of the peer's function in commands_job.py
    peer: str
    command: str
    script: str = ""
    on_ranks: bool = False


def _create_training_task(name: str, peer: str, source: str, flags: str, estimator: str) -> Task:
    command = f"train {source} -o {name} --overwrite {flags}"
    return Task(name, peer, command, f"{estimator}.fit('{source}').save('{name}.h5', True)", True)


READ_LINES = "open('words.txt').read().splitlines()"
TASKS = [
    Task("pack", "scikit-learn", "pack corpus.jsonl -o packed.h5 --overwrite", on_ranks=True),
    _create_training_task(
        "lda", "tomotopy", "corpus.jsonl", "--topics 100 --date-field date", "LDA(100)"
    ),
    _create_training_task(
        "plsa",
        "BigARTM",
        "corpus.jsonl",
        "--model plsa --topics 100 --passes 10",
        "ARTM(100, model='plsa', passes=10)",
    ),
    _create_training_task(
        "skipgram",
        "gensim",
        "words.txt",
        "--model skipgram --passes 1 --pretokenized",
        "FastText(passes=1, pretokenized=True)",
    ),
    _create_training_task(
        "classifier",
        "fastText",
        "labelled.txt",
        "--model classifier --lr 0.1",
        "FastTextClassifier(lr=0.1)",
    ),
    Task(
        "predict",
        "fastText",
        "predict classifier words.txt -o ours.csv",
        f"load('classifier').predict({READ_LINES})",
    ),
    Task("similar", "fastText", "similar skipgram oil", "load('skipgram').similar('oil')"),
    Task("topics", "tomotopy", "topics lda", "load('lda').top_words()"),
    Task(
        "infer",
        "tomotopy",
        "infer lda corpus.jsonl -o ours.csv",
        f"load('lda').transform({READ_LINES})",
    ),
    Task("evaluate", "tomotopy", "evaluate lda corpus.jsonl"),
    Task("export", "tomotopy", "export lda --format npz --matrix theta -o ours.npz --overwrite"),
    Task("index", "scikit-learn", "index lda", "index('lda', 'corpus.jsonl')"),
    Task(
        "search",
        "scikit-learn",
        "search lda oil prices and supply",
        "index('lda').search('oil prices and supply')",
    ),
    Task("report", "pyLDAvis", "report lda", "report('lda').save('ours.html')"),
    Task("segment", "tomotopy", "segment lda corpus.jsonl -o ours.jsonl"),
    Task("trends", "tomotopy", "trends lda -o ours.csv"),
]


def _prepare_inputs(bench: Bench, size: str) -> Path:
    directory = (bench.work / f"commands-{size}").resolve()
    if not (directory / "stop.txt").exists():
        records = texts.read_records(bench.data / "reuters21578.jsonl.gz")
        sizes = {"small": records[:SMALL_DOCUMENTS], "usual": records, "large": records * COPIES}
        records = sizes[size]
        texts.write_records(
            directory / "corpus.jsonl",
            [{"text": record["text"], "date": record.get("date")} for record in records],
        )
        words = [" ".join(texts.WORD.findall(record["text"].lower())) for record in records]
        labels = (
            f"__label__{(record['places'] or ['none'])[0]} {line}"
            for record, line in zip(records, words, strict=True)
        )
        for name, lines in (
            ("words.txt", words),
            ("labelled.txt", labels),
            ("stop.txt", load_stop_words("en")),
        ):
            (directory / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return directory


def _measure_seconds(*command: object) -> float:
    """Return the median wall time of three runs, or of one run if it takes over 4 seconds."""
    first = process.run(*command).seconds
    repeats = [process.run(*command).seconds for _ in range(0 if first > 4 else 2)]
    return median([first, *repeats])


def _list_invocations(task: Task) -> list[tuple | None]:
    """Return the CLI, Python and MPI command lines of `task`, with None for those it lacks."""
    command = ours.BIN / "topicmill", *shlex.split(task.command)
    script = sys.executable, "-c", f"import topicmill; topicmill.{task.script}"
    ranks = ours.BIN / "mpiexec", "-n", 3, *command
    return [command, script if task.script else None, ranks if task.on_ranks else None]


def _compile_kernels(bench: Bench) -> None:
    with contextlib.chdir(_prepare_inputs(bench, "small")):
        for task in TASKS:
            for command in filter(None, _list_invocations(task)):
                process.run(*command)


def _time_tasks(bench: Bench, size: str) -> list[list[float | None]]:
    """Return, for each task, the peer's seconds followed by ours for each invocation."""
    job, results = Path(__file__).resolve().with_name("commands_job.py"), []
    with contextlib.chdir(_prepare_inputs(bench, size)):
        for task in TASKS:
            peer_seconds = _measure_seconds(bench.em_peers, job, task.name)
            times = [command and _measure_seconds(*command) for command in _list_invocations(task)]
            results.append([peer_seconds, *times])
            print(size, task.name, results[-1], file=sys.stderr, flush=True)
    return results


def _format_row(task: Task, peer_seconds: float, *our_seconds: float | None) -> list[object]:
    cells = (
        f"{seconds:.1f} (**{peer_seconds / seconds:.1f}×**)" if seconds else ""
        for seconds in our_seconds
    )
    return [f"`{task.name}`", task.peer, f"{peer_seconds:.1f}", *cells]


def run_small(bench: Bench) -> str:
    _compile_kernels(bench)
    timed = zip(TASKS, _time_tasks(bench, "small"), strict=True)
    return format_table(["Small", *HEADER], [_format_row(task, *times) for task, times in timed])


def run_large(bench: Bench) -> str:
    _compile_kernels(bench)
    with contextlib.chdir(_prepare_inputs(bench, "usual")):
        baseline = [_measure_seconds(*_list_invocations(task)[0]) for task in TASKS]
    rows, bars, large = [], [], _time_tasks(bench, "large")
    for task, times, baseline_seconds in zip(TASKS, large, baseline, strict=True):
        rows.append([*_format_row(task, *times), f"{times[1] / baseline_seconds:.1f}"])
        bars.append((f"{task.name}, beside {task.peer}", times[0] / times[1]))
    bars.sort(key=lambda bar: -bar[1])
    chart.write_bars(Path(__file__).parents[1] / "docs" / "speed.svg", bars)
    return format_table(["Large", *HEADER, "Growth"], rows)
