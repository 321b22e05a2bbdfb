"""Pack INPUT to OUTPUT on one thread per rank.

Prints, as JSON, each rank's CPU seconds and the part of them in which it polled for other ranks.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from topicmill.corpus.packed.packing import pack_corpus
from topicmill.corpus.settings import InputSettings
from topicmill.corpus.text.settings import TextSettings
from topicmill.launch.cluster.ranks import create_transport


def _get_cpu_seconds(transport: Any) -> np.ndarray:
    polling_seconds = transport._mailbox.polling_seconds if transport.size > 1 else 0
    return np.array([time.process_time(), polling_seconds])


def main(source: Path, output: Path) -> None:
    transport, settings = create_transport(), (InputSettings(), TextSettings())
    with tempfile.TemporaryDirectory() as directory:  # loads the kernels and the lazy imports
        sample = Path(directory, "sample.txt")
        sample.write_text("".join(f"The café's word{n // 5}\n" for n in range(200)), "utf-8")
        pack_corpus([sample], sample.with_suffix(".h5"), *settings)
    transport.gather_results(lambda: None)
    start_seconds = _get_cpu_seconds(transport)
    pack_corpus([source], output, *settings, {}, transport, 1)
    seconds = transport.gather_results((_get_cpu_seconds(transport) - start_seconds).tolist)
    if transport.rank == 0:
        print(json.dumps(seconds))
    transport.close()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
