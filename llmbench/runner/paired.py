"""Runs a sweep's variants in turns on short blocks, until their comparison is decided."""

import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from random import Random

from llmbench.comparison.blocks import OpenBlock
from llmbench.comparison.comparison import compare
from llmbench.comparison.schedule import Budget, PairedStudy, Round
from llmbench.config.job import Job
from llmbench.core.errors import UserError
from llmbench.core.study import conduct
from llmbench.core.sweep_folder import SweepFolder
from llmbench.engines.sharing import launch_conflict
from llmbench.report.comparison_view import progress_line
from llmbench.report.progress import say
from llmbench.runner.engine_host import EngineHost, engine_identity, open_host
from llmbench.runner.jobs import rebuild, went_well
from llmbench.runner.paired_variant import PairedVariant, StoppedError
from llmbench.runner.sweep_run import SweepRun


def run_paired(jobs: Sequence[Job], sweep: SweepRun) -> list[str]:
    """Returns a message for each failure. It also returns after Ctrl-C, so that the answer so far can be given."""
    runner, failures = sweep.runner, list[str]()
    variants = {
        number: PairedVariant(job, sweep.folder.job(number), runner.planner, runner.interrupts)
        for number, job in enumerate(jobs)
    }
    if _needs_more_load(variants.values(), sweep.folder):
        with ExitStack() as hosts:
            relaunches = _start_engines(variants, hosts, failures)
            if len(variants) > 1:
                failures += _take_rounds(variants, sweep, relaunches)
    for number, variant in variants.items():
        if variant.folder.holds_run():
            analysis = rebuild(variant.folder)
            sweep.log(analysis, variant.job.name)
            if not went_well(variant.job, analysis.summary | {"partial": False}):
                failures.append(f"Too many requests failed in job {number + 1} ({variant.job.name})")
    return failures


def _budget(variants: Collection[PairedVariant]) -> Budget:
    """The sweep's budget, with what earlier commands on the same folder have spent of it."""
    return Budget(
        next(iter(variants)).job.config.verdict.budget_s,
        spent_s=sum(each.load_s for each in variants),
        last_round_s=sum(each.blocks[-1].load_s for each in variants if each.blocks),
    )


def _needs_more_load(variants: Collection[PairedVariant], folder: SweepFolder) -> bool:
    """False for a sweep that is finished already, so that no engine is started for it."""
    if not all(each.blocks for each in variants):
        return True
    if _look(folder):
        say(
            f"The comparison in {folder.path} is decided already, so nothing was sent, and the answer below is the "
            "saved one. If a server has changed since then, set hydra.sweep.dir to a new folder."
        )
    elif not _budget(variants).fits_another_round:
        say(f"The comparison in {folder.path} has spent its budget. To go on, raise verdict.budget_s.")
    else:
        return True
    return False


def _start_engines(variants: dict[int, PairedVariant], hosts: ExitStack, failures: list[str]) -> bool:
    """Drops the variants that can't start. Returns whether the engines must be launched anew for each block."""
    alive: list[tuple[object, EngineHost]] = []
    only_host: EngineHost | None = None
    started_unix_s = min(
        (each.started_unix_s for each in variants.values() if each.blocks), default=time.time()
    )
    for number, variant in list(variants.items()):
        identity = engine_identity(variant.job, variant.endpoints)
        host = only_host or next((host for known, host in alive if known == identity), None)
        engines = [host.engine for _, host in alive if host.engine]
        if host is None and (conflict := launch_conflict(variant.job.config.engine, engines)):
            say(f"{conflict} The engines will take turns instead, and be launched anew in each round.")
            host = only_host = alive[0][1]
            for _, each in alive:
                each.close()
        if host is None:
            host = hosts.enter_context(open_host())
            alive.append((identity, host))
        try:
            variant.start(host, started_unix_s)
        except (UserError, OSError) as fault:
            if number == 0:
                raise UserError(f"{fault} (in the baseline, {variant.job.name})") from None
            failures.append(f"Job {number + 1} ({variant.job.name}) failed: {fault}")
            say(failures[-1], is_warning=True)
            del variants[number]
    for variant in variants.values() if only_host else ():
        variant.host = only_host
    return only_host is not None


def _take_rounds(variants: dict[int, PairedVariant], sweep: SweepRun, relaunches: bool) -> list[str]:
    verdict = variants[0].job.config.verdict
    study = PairedStudy(
        {number: variant.plan for number, variant in variants.items()},
        _budget(variants.values()),
        lambda: _look(sweep.folder),
        Random(),
        shares_prefixes=any(each.shares_prefixes for each in variants.values()),
        relaunches=relaunches,
        # One number is skipped on resuming, since a kill may have left records of the next round.
        next_round=max((each.blocks[-1].round + 2 for each in variants.values() if each.blocks), default=0),
    )

    def take(chosen: Round) -> dict[int, OpenBlock]:
        blocks = {number: variants[number].send_block(chosen) for number in chosen.order}
        records = blocks[0].records
        if chosen.is_pilot and records and not any(each.status in ("ok", "gave_up") for each in records):
            raise StoppedError(f"every request of the baseline failed ({records[0].error})")
        return blocks

    say(
        f"\nComparing {len(variants)} variants in paired rounds, to a margin of {verdict.margin_pct:g}%, "
        f"for at most {verdict.budget_s:g} s of load. Ctrl-C gives the answer so far."
    )
    stop_reason, interrupts = None, sweep.runner.interrupts
    with interrupts.deferred():
        try:
            conduct(study, take)
            if not variants[0].blocks:
                stop_reason = (
                    f"its unmeasured first round took {study.budget.spent_s:.3g} s of load, which is more than "
                    f"verdict.budget_s={verdict.budget_s:g}. Raise the budget to at least ten times that"
                )
        except (StoppedError, UserError) as fault:
            stop_reason = str(fault)
        for variant in variants.values():
            variant.finish(stop_reason)
    return (
        [f"The comparison stopped early, because {stop_reason}"]
        if stop_reason and not interrupts.received
        else []
    )


def _look(folder: SweepFolder) -> bool:
    """Prints the comparison so far, and returns whether the sweep can stop."""
    comparison = compare(folder.runs(), only_deciding=True)
    say(progress_line(comparison))
    changes = comparison.comparisons
    if not changes and comparison.rounds and comparison.rounds.count >= 4:
        return True  # no deciding metric has a value, and the conclusion says why
    return bool(changes) and all(change.decision != "undecided" for change in changes)
