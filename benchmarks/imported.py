"""The `topicmill` command, which prints "Began" after its imports, as the peers' jobs do."""

import os
import sys

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import topicmill.launch.train
import topicmill.workers.fasttext.job  # noqa: F401
from topicmill.cli.main import main

if "pack" in sys.argv:
    import polars  # noqa: F401
print("Began", flush=True)
main()
