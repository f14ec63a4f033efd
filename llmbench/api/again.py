"""Composes a command from a saved result: `resume` goes on in its folder, and `rerun` measures it afresh."""

from dataclasses import replace
from pathlib import Path

from llmbench.config.compose import CommandLine, SavedRun, compose
from llmbench.config.job import Invocation, Job
from llmbench.config.sampling import named_in
from llmbench.core.errors import UserError
from llmbench.report.progress import say
from llmbench.results import Result, RunResult, SearchResult, StudyResult, TrialsResult, open_result, runs_in
from llmbench.runner.folders import JUDGED_NAME
from llmbench.runner.preparation import JobPlanner
from llmbench.runner.resuming import changed_keys, refuse_changed_data

WORKLOAD_KEYS = ("workload", "seed", "experiment")
TENANT_SETTINGS = ("sampling", "slo", "headers", "model")


def compose_resume(path: Path, overrides: list[str]) -> Invocation:
    saved = open_result(path)
    if isinstance(saved, RunResult | TrialsResult):
        what = "a single run" if isinstance(saved, RunResult) else "a sweeper plugin's trials"
        raise UserError(f"{path} holds {what}, which can't be resumed. To measure again, use llmbench rerun")
    if JUDGED_NAME in [each.name for each in path.resolve().parents][:2]:
        raise UserError(f"{path} only judges another folder's records again, so resume that folder")
    line = replace(_line_of(saved, overrides), folder=path)
    return replace(compose(line), is_resumed=True)


def compose_rerun(
    saved: Result, name: str, overrides: list[str], *, multirun: bool = False, config_dir: str | None = None
) -> Invocation:
    if isinstance(saved, RunResult):
        return _rerun_run(saved, name, overrides, multirun, config_dir)
    line = _line_of(saved, overrides)
    again = compose(
        replace(line, multirun=line.multirun or multirun, config_dir=config_dir or line.config_dir)
    )
    _refuse_unasked_changes(saved, again, overrides)
    return again


def _refuse_unasked_changes(saved: StudyResult, again: Invocation, overrides: list[str]) -> None:
    """A sweep's command is composed again from config files and data files, and either may have changed since."""
    typed = tuple(_key(each).replace("/", ".") for each in overrides)
    jobs, planner = {job.name: job for job in again.jobs}, JobPlanner()
    for child in [saved] if isinstance(saved, SearchResult) else saved.children:
        job = jobs.get(saved.name_of(child) or "", again.jobs[0])
        is_same_job = child is saved or job.name == saved.name_of(child)
        if not child.has_answer or not (is_same_job or child is saved.children[0]):
            continue
        is_other = _changes_workload(overrides) or not is_same_job
        with job.environment():
            refuse_changed_data(
                runs_in(child)[0].folder, planner.plan(job.config), may_read_other_files=is_other
            )
        if is_same_job and isinstance(child, RunResult) and "experiment" not in typed:
            unasked = [key for key in changed_keys(child.folder, job) if not key.startswith(typed)]
            if unasked:
                raise UserError(
                    f"The config files no longer give the values that {child.path} had for {', '.join(unasked[:5])}. "
                    "Give those keys on the command line"
                )


def _line_of(study: StudyResult, overrides: list[str]) -> CommandLine:
    if study.listing.recipe is None:
        raise UserError(
            f"{study.path} does not hold a command that this llmbench can repeat. Give the command again, with a new "
            "folder"
        )
    return CommandLine.again(study.listing.recipe, overrides, multirun=not isinstance(study, SearchResult))


def _rerun_run(
    run: RunResult, name: str, overrides: list[str], multirun: bool, config_dir: str | None
) -> Invocation:
    if imported := run.provenance.imported:
        raise UserError(
            f"{imported.tool} measured {run.path}, and its file does not hold the requests to send again"
        )
    saved = SavedRun(run.folder.read_config(), run.provenance.command)
    chooses_data = any(_key(each) in ("workload", "workload.path", "workload.source") for each in overrides)
    if not chooses_data and (missing := _missing_file(run)):
        saved = _replaying_plan(run, saved, missing)
    again = compose(CommandLine(overrides, multirun, config_dir, saved=saved))
    if saved.config["workload"].get("path") != str(run.path):
        with again.jobs[0].environment():
            plan = JobPlanner().plan(again.jobs[0].config)
        refuse_changed_data(run.folder, plan, may_read_other_files=_changes_workload(overrides))

    def command_of(job: Job) -> list[str]:
        """A file's request bodies get a key at its default only if the command names it, so it is named again."""
        sampling = job.config.sampling
        keys = [
            key for key in named_in(saved.command) if key not in (*sampling.in_use(), *named_in(job.command))
        ]
        return ["rerun", name, *(f"sampling.{key}={getattr(sampling, key)}" for key in keys), *job.command]

    jobs = [replace(job, command=command_of(job)) for job in again.jobs]
    return replace(again, jobs=jobs, command=["rerun", name, *again.command])


def _missing_file(run: RunResult) -> str | None:
    workload = run.config["workload"]
    own = [workload, *(each.get("workload", {}) for each in (workload.get("tenants") or {}).values())]
    paths = (Path(each["path"]).expanduser() for each in own if each.get("path"))
    return next((str(each) for each in paths if not each.exists()), None)


def _replaying_plan(run: RunResult, saved: SavedRun, missing: str) -> SavedRun:
    """The run's own plan stands in for its data file."""
    tenants = (saved.config["workload"].get("tenants") or {}).values()
    if not run.folder.plan_path.is_file() or any(
        each.get(key) for each in tenants for key in TENANT_SETTINGS
    ):
        raise UserError(
            f"There is no file {missing}, and this run's saved plan can't stand in for it. Put the file back"
        )
    say(f"There is no file {missing}, so the plan that is saved in {run.path} is replayed.")
    command = [each for each in saved.command if not _key(each).startswith("workload")]
    return SavedRun(saved.config | {"workload": {"name": "trace", "path": str(run.path)}}, command)


def _changes_workload(overrides: list[str]) -> bool:
    return any(_key(each).startswith(WORKLOAD_KEYS) for each in overrides)


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
