"""Decides whether a folder holds the runs of this command, including a folder that the first release saved.

That release had fewer config keys, two other defaults, and another method of searching.
"""

from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass, replace
from typing import Any

from llmbench.config.job import Invocation, Job
from llmbench.core.run_folder import RunFolder
from llmbench.core.sweep_folder import SweepFolder
from llmbench.report.progress import say

UNMEASURED_KEYS = ("mlflow.", "print_output", "verdict.margin_pct", "verdict.budget_s", "verdict.metrics")
FIRST_RELEASE_WORKERS = 1
FIRST_RELEASE_MAX_PROBES = 10


def changed_keys(folder: RunFolder, job: Job) -> list[str]:
    """The dotted keys in which the job would measure something else than the saved run did."""
    changed = _changed_keys(job.config, job.saved_config(), folder.read_config())
    return [key for key in changed if not key.startswith(UNMEASURED_KEYS)]


def _changed_keys(section: Any, wanted: dict[str, Any], saved: dict[str, Any]) -> Iterator[str]:
    """A key that did not exist when the run was saved counts as having had its default."""
    for field in fields(section):
        name = field.name
        if is_dataclass(inner := getattr(section, name)):
            yield from (f"{name}.{key}" for key in _changed_keys(inner, wanted[name], saved.get(name, {})))
        elif wanted[name] != saved.get(
            name, field.default if field.default_factory is MISSING else field.default_factory()
        ):
            yield name


def is_from_first_release(folder: RunFolder) -> bool:
    return folder.holds_run() and "verdict" not in folder.read_config()


def with_defaults_of_saved_runs(sweep: Invocation) -> Invocation:
    """A sweep that the first release began goes on with that release's defaults, so that its repeats stay alike."""
    runs = map(RunFolder, sweep.folder.glob("*"))  # the unfinished runs that were set aside count too
    if not any(map(is_from_first_release, runs)) or sweep.jobs[0].config.search.name != "none":
        return sweep
    return replace(sweep, jobs=[_with_first_defaults(job) for job in sweep.jobs])


def _with_first_defaults(job: Job) -> Job:
    config, typed = job.config, {each.lstrip("+").partition("=")[0] for each in job.command}
    client, search, command = config.client, config.search, job.command
    if client.workers == "auto" and "client.workers" not in typed:
        client = replace(client, workers=FIRST_RELEASE_WORKERS)
        command = [*command, f"client.workers={FIRST_RELEASE_WORKERS}"]
    if search.max_probes == type(search).max_probes and "search.max_probes" not in typed:
        search = replace(search, max_probes=FIRST_RELEASE_MAX_PROBES)
    return replace(job, config=replace(config, client=client, search=search), command=command)


def reuse_first_release_searches(invocation: Invocation) -> bool:
    """Returns True if the first release has finished all of this command's searches, so that none need run.

    Otherwise that release's probes are set aside. They were too short for today's method to build on.
    """
    top = SweepFolder(invocation.folder)
    folders = {
        number: SweepFolder(top.job(number).path) if invocation.is_sweep else top
        for number in range(len(invocation.jobs))
    }
    old = {n: each for n, each in folders.items() if _holds_first_release_search(each, invocation.jobs[n])}
    if len(old) == len(folders) and all(each.capacity_path.is_file() for each in old.values()):
        return True
    for number, search in old.items():
        say(
            f"An earlier version began the search in {search.path}. Its probes are set aside and taken again."
        )
        if invocation.is_sweep:
            top.set_aside(number)
        else:
            for probe in search.runs():
                search.set_aside(int(probe.path.name))
    return False


def _holds_first_release_search(folder: SweepFolder, job: Job) -> bool:
    searched = f"workload.{job.config.search.name}"
    # A probe sets the load itself, and today's search has no use for workload.num_prompts.
    own_keys = {"search.name", searched, "workload.num_prompts"}
    if job.config.search.name == "concurrency":
        own_keys |= {"workload.rate", "workload.keep_times"}
    return (
        is_from_first_release(folder.job(0))
        and folder.read_listing().swept == [searched]
        and set(changed_keys(folder.job(0), _with_first_defaults(job))) <= own_keys
    )
