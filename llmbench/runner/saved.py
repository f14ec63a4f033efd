"""Reports on a saved result again: as it was judged, or under another SLO, price or target. Nothing is sent."""

import os
import re
import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from llmbench.capacity.conclusion import conclude
from llmbench.capacity.probe_plan import ProbePlan
from llmbench.capacity.probe_runs import judge_run
from llmbench.capacity.result import Probe
from llmbench.config.job import Job
from llmbench.core.checks import Check
from llmbench.core.errors import UserError
from llmbench.core.run_folder import RunFolder, write_json
from llmbench.core.sweep_folder import Recipe, SweepFolder
from llmbench.measure.cost import Prices
from llmbench.measure.scoring import score_run
from llmbench.report.views import write_report
from llmbench.results import Result, RunResult, SearchResult, StudyResult, TrialsResult, open_result
from llmbench.runner.folders import JUDGED_NAME
from llmbench.runner.predicted import predict
from llmbench.runner.predicted_search import predict_capacity
from llmbench.runner.preparation import JobPlanner
from llmbench.runner.studies.search import empty_state

# The keys that change how records are judged, and not what was measured.
JUDGING_KEY = re.compile(
    r"(workload\.tenants\.[\w-]+\.)?slo\.\w+|engine\.(usd_\w+|long_prompt_\w+|gpus)|search\.target_rate"
    r"|verdict\.(margin_pct|margins|metrics)|client\.max_failure_rate|answers\.(expect|margin_pct|scorer(\.\w+)?)"
)
MAX_NAME_CHARS = 120
PROBES_TOO_FAR = Check(
    "unfinished",
    "The saved probes are too few, or too far from this capacity, to reach search.precision. For a closer answer, "
    "search afresh: give llmbench rerun the search's folder and the same overrides.",
)

Recompose = Callable[[Recipe, list[str]], Job]
"""Composes a saved config with these overrides."""


def rebuild(result: Result) -> None:
    """Writes every summary, answer and report in the folder afresh from the records."""
    for child in result.children if isinstance(result, StudyResult) else ():
        rebuild(child)
    if result.has_answer:
        result.save()
        write_report(result)


def judge_again(result: Result, overrides: list[str], recompose: Recompose) -> Result:
    """The same records under other limits or prices, in a subfolder. The saved answer stays as it is."""
    for key in map(_key, overrides):
        if not JUDGING_KEY.fullmatch(key):
            raise UserError(
                f"Saved records can't be judged under another {key[:80]}. report takes slo.*, a tenant's SLO, prices, "
                "search.target_rate, answers.*, verdict.margin_pct and verdict.metrics. To measure again, use "
                "llmbench rerun"
            )
    name = re.sub(r"[^\w.=,-]", "_", ",".join(overrides))[:MAX_NAME_CHARS]
    shutil.rmtree(target := result.path / JUDGED_NAME / name, ignore_errors=True)
    _copy(result, target, overrides, recompose)
    return open_result(target)


def _copy(result: Result, target: Path, overrides: list[str], recompose: Recompose) -> None:
    if isinstance(result, SearchResult) and result.has_answer:
        _copy_search(result, target, overrides, recompose)
    elif isinstance(result, StudyResult):
        for child in result.children:
            _copy(child, target / child.path.name, overrides, recompose)
        listing = structs.replace(
            result.listing, recipe=None, command=_joined(result.listing.command, overrides)
        )
        if isinstance(result, TrialsResult):  # a sweeper's values were those of the old limits
            listing.kind = "grid" if result.runs else "searches"
        SweepFolder(target).write_listing(listing)
    else:
        recipe = Recipe(saved_config=result.folder.read_config(), saved_command=result.provenance.command)
        if (
            result.provenance.imported
        ):  # its config is not a whole one, and only the overridden keys are taken
            recipe = Recipe()
        if result.provenance.prediction:  # its ranges depend on the limits, and simulating sends nothing
            predict(recompose(recipe, overrides), JobPlanner(), RunFolder(target))
        else:
            _copy_run(result, RunFolder(target), recompose(recipe, overrides), overrides)


def _copy_run(run: RunResult, target: RunFolder, job: Job, overrides: list[str]) -> None:
    config, wanted = run.config, job.saved_config()
    own = [each for each in overrides if not _key(each).startswith("search.")]  # a probe is no search
    for key in map(_key, own):
        config = _with_value(config, wanted, key.split("."))
    target.path.mkdir(parents=True)
    saved = run.folder
    for path in (saved.requests_path, saved.questions_path, saved.samples_path, saved.plan_path):
        if path.is_file():
            (target.path / path.name).symlink_to(os.path.relpath(path.resolve(), target.path.resolve()))
    target.write_config(config)
    target.write_provenance(structs.replace(run.provenance, command=_joined(run.provenance.command, own)))
    if any(_key(each).startswith("answers.scorer") for each in overrides):
        score_run(target, job.config.answers)


def _copy_search(search: SearchResult, target: Path, overrides: list[str], recompose: Recompose) -> None:
    if search.listing.recipe is None:
        raise UserError(f"The probes of {search.path} are too short to be judged again: search afresh")
    job, folder = recompose(search.listing.recipe, overrides), SweepFolder(target)
    recipe = Recipe(saved_config=job.saved_config(), saved_command=job.command)
    command = _joined(search.listing.command, overrides)
    folder.write_listing(structs.replace(search.listing, recipe=recipe, command=command))
    if search.capacity.predicted:
        predict_capacity(job, JobPlanner(), folder, lambda run, _: run.save())
        return
    with job.environment():
        state = empty_state(job, JobPlanner())
    probes: list[Probe] = []
    for saved, run in zip(search.capacity.probes, search.runs, strict=False):
        _copy_run(run, copy := folder.job(len(probes)), job, overrides)
        is_whole = bool(saved.evidence and saved.evidence.is_whole_trace)
        length_s = None if saved.is_scout else saved.duration_s
        plan = ProbePlan(
            saved.load, length_s, saved.duration_s, is_whole_trace=is_whole, is_recheck=saved.is_recheck
        )
        probe = structs.replace(judge_run(plan, state.searched, copy)[0], took_s=saved.took_s)
        if probe.cancelled and probe.passed and not saved.passed:
            # The search cut it short under the old SLO, so its slowest requests are missing.
            probe = structs.replace(probe, partial=True, evidence=None)
        probes.append(probe)
    found = conclude(replace(state, probes=tuple(probes)), Prices.of(asdict(job.config.engine)))
    found.caveats = [PROBES_TOO_FAR if each.name == "unfinished" else each for each in found.caveats]
    write_json(folder.capacity_path, found)


def _joined(command: list[str], overrides: list[str]) -> list[str]:
    changed = set(map(_key, overrides))
    return [each for each in command if _key(each) not in changed] + overrides


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def _with_value(config: dict[str, Any], source: dict[str, Any], path: list[str]) -> dict[str, Any]:
    name, *rest = path
    return config | {name: _with_value(config.get(name) or {}, source[name], rest) if rest else source[name]}
