"""Gives a command a folder to itself, and moves an earlier result out of its way."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path

from llmbench.core.errors import UserError
from llmbench.report.progress import say
from llmbench.results import holds_result

LOCK_NAME = ".lock"
EARLIER_NAME = "earlier"
JUDGED_NAME = "judged"
# What a result consists of, beside its numbered jobs. Any other file in the folder is the user's, and stays.
OWN_NAMES = {
    *(
        "sweep.json",
        "comparison.json",
        "capacity.json",
        "choice.json",
        "trials.json",
        "optimization_results.yaml",
    ),
    *("config.yaml", "provenance.json", "plan.jsonl", "requests.jsonl", "samples.jsonl", "summary.json"),
    *("engine.log", "report.html", "mlflow.json", JUDGED_NAME),
}
MAX_JOB_DIGITS = 4  # a longer number, such as a date, names no job


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Creates the folder, and removes it again if nothing was saved. The lock ends with the process that holds it."""
    created = list(takewhile(lambda each: not each.exists(), (path, *path.parents)))
    path.mkdir(parents=True, exist_ok=True)
    with (path / LOCK_NAME).open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"{path} is in use by another llmbench command. Wait for that to end, or choose another folder"
            ) from None
        try:
            yield
        finally:
            (path / LOCK_NAME).unlink(missing_ok=True)
            for each in created:
                with suppress(OSError):  # it is not empty
                    each.rmdir()


def is_own(entry: Path) -> bool:
    """Whether an entry of an output folder is llmbench's, and not the user's."""
    is_job = entry.name.isdecimal() and len(entry.name) <= MAX_JOB_DIGITS and entry.is_dir()
    return is_job or entry.name in (*OWN_NAMES, EARLIER_NAME) or entry.match(".*-unfinished-*")


def set_aside_earlier(path: Path) -> None:
    """Call it with the folder locked."""
    if not holds_result(path):
        return
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    names = (stamp + f"_{number}" * bool(number) for number in count())
    target = next(each for name in names if not (each := path / EARLIER_NAME / name).exists())
    target.mkdir(parents=True)
    for each in list(path.iterdir()):
        if is_own(each) and each.name != EARLIER_NAME:
            each.rename(target / each.name)
    say(
        f"{path} held an earlier result, which is now in {target}. To go on with that one, use llmbench resume."
    )
