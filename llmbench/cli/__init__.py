"""The command line: Hydra overrides, or a verb."""

import gc
import sys
from typing import NoReturn

GARBAGE_THRESHOLD = 50_000  # objects; at Python's 700, collecting takes a third of a short command's time


def main() -> NoReturn:
    gc.set_threshold(GARBAGE_THRESHOLD)  # before the imports, which make most of those objects

    from llmbench.cli.entry import execute

    status = execute(sys.argv[1:])
    gc.freeze()  # or Python searches all of MLflow and matplotlib for garbage once more as it exits
    sys.exit(status)
