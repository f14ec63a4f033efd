"""Makes this process fit to keep time: its garbage collector and its file limit."""

import gc
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from llmbench.errors import UserError

SPARE_FILES = 64
WANTED_FILES = 1 << 20
FALLBACK_FILES = 10_240  # macOS refuses more than this, whatever its hard limit says
GARBAGE_THRESHOLD = 1_000_000  # objects; a run without faults frees its own, and never gets there
GIL_SWITCH_S = 0.0002  # the longest that the progress and telemetry threads can hold up a send


@contextmanager
def undisturbed() -> Iterator[None]:
    thresholds, switch_s = gc.get_threshold(), sys.getswitchinterval()
    gc.freeze()
    gc.set_threshold(GARBAGE_THRESHOLD)
    sys.setswitchinterval(GIL_SWITCH_S)
    try:
        yield
    finally:
        sys.setswitchinterval(switch_s)
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def raise_file_limit(connections: int | None) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = WANTED_FILES if sys.platform == "linux" else FALLBACK_FILES
    limit = max(soft, wanted if hard == resource.RLIM_INFINITY else min(hard, wanted))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    if connections is not None and connections + SPARE_FILES > limit:
        raise UserError(
            f"the client may open {limit} files, too few for {connections} connections: raise `ulimit -Hn`, "
            "lower workload.concurrency, or raise client.workers"
        )
