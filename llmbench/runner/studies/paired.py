"""A sweep whose variants take turns on short blocks, until their comparison is decided."""

import math
import time
from collections.abc import Collection
from contextlib import ExitStack
from random import Random

from llmbench.comparison.blocks import OpenBlock, refuse_uncuttable
from llmbench.comparison.comparison import compare
from llmbench.comparison.gate import can_stop, is_out_of_reach
from llmbench.comparison.schedule import Budget, PairedStudy, Round
from llmbench.config.job import Job
from llmbench.core.errors import UserError
from llmbench.core.redaction import quoted
from llmbench.core.study import conduct
from llmbench.core.sweep_folder import SweepFolder
from llmbench.engines.sharing import launch_conflict
from llmbench.measure.result import RunResult
from llmbench.report.comparison_view import progress_line
from llmbench.report.progress import say
from llmbench.runner.deadline import Deadline
from llmbench.runner.engine_host import EngineHost, engine_identity, open_host
from llmbench.runner.freshness import MARK_NOTE, servers_of
from llmbench.runner.preparation import JobPlanner
from llmbench.runner.resuming import ChangedError
from llmbench.runner.studies.paired_variant import PairedVariant, StoppedError
from llmbench.runner.studies.questioning import Questioning
from llmbench.runner.study import Session, Study


class PairedSweep(Study):
    kind = "paired"

    def validate_job(self, job: Job, planner: JobPlanner) -> None:
        planner.validate(job.config)
        refuse_uncuttable(planner.plan(job.config))

    def conduct(self, session: Session) -> None:
        """It also returns after Ctrl-C, so that the answer so far can be given."""
        variants = {
            number: PairedVariant(job, session.folder.job(number), session.bench)
            for number, job in enumerate(self.invocation.jobs)
        }
        with ExitStack() as hooks:
            for job in self.invocation.jobs:  # the variants take turns, so all of them last from start to end
                hooks.enter_context(job.hooks())
            for variant in variants.values():
                variant.update_config()
            if _needs_more_load(variants.values(), session.folder):
                with ExitStack() as hosts:
                    relaunches = _start_engines(variants, hosts, session)
                    if len(variants) > 1:
                        _begin(list(variants.values()))
                        _take_rounds(variants, session, relaunches)
            for variant in variants.values():
                if variant.folder.holds_run():
                    session.keep(RunResult(variant.folder), variant.job)


def _budget(variants: Collection[PairedVariant], deadline: Deadline | None = None) -> Budget:
    """The sweep's budget, with what earlier commands on the same folder have spent of it."""
    return Budget(
        next(iter(variants)).job.config.verdict.budget_s,
        spent_s=sum(each.load_s for each in variants),
        last_round_s=sum(each.blocks[-1].load_s for each in variants if each.blocks),
        time_left_s=deadline.load_left_s if deadline else None,
    )


def _needs_more_load(variants: Collection[PairedVariant], folder: SweepFolder) -> bool:
    """False for a resumed sweep that had come to its end, so that no engine is started for it."""
    if not all(each.is_finished for each in variants):
        return True
    if _look(folder):
        why = "is decided already"
    elif not _budget(variants).fits_another_round:
        why = "has spent its verdict.budget_s"
    else:
        return True
    say(f"The comparison in {folder.path} {why}, so nothing was sent, and its answer is the saved one.")
    return False


def _start_engines(variants: dict[int, PairedVariant], hosts: ExitStack, session: Session) -> bool:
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
        except ChangedError:
            raise
        except (UserError, OSError) as fault:
            if number == 0:
                raise UserError(f"{fault} (in the baseline, {variant.job.name})") from None
            with session.attempt(number, variants.pop(number).job):
                raise
    for variant in variants.values() if only_host else ():
        variant.host = only_host
    return only_host is not None


def _begin(variants: list[PairedVariant]) -> None:
    """If one variant's text must be marked, so is that of all, so that their prompts have equal lengths."""
    if marks := any(each.needs_marks for each in variants):
        say(MARK_NOTE)
    for variant in variants:
        others = {server for each in variants if each is not variant for server in servers_of(each.job)}
        variant.begin(marks=marks, shares_server=not others.isdisjoint(servers_of(variant.job)))


def _take_rounds(variants: dict[int, PairedVariant], session: Session, relaunches: bool) -> None:
    verdict, interrupts = variants[0].job.config.verdict, session.bench.interrupts
    if interrupts.deadline:
        session.open_parent()  # MLflow takes seconds to start, which must not come after the last round
    study = PairedStudy(
        {number: variant.plan for number, variant in variants.items()},
        _budget(variants.values(), interrupts.deadline),
        lambda: _look(session.folder, may_give_up=verdict.gate or interrupts.deadline is not None),
        Random(),
        shares_prefixes=any(each.shares_prefixes for each in variants.values()),
        relaunches=relaunches,
        # One number is skipped on resuming, since a kill may have left records of the next round.
        next_round=max((each.blocks[-1].round + 2 for each in variants.values() if each.blocks), default=0),
    )

    questioning = Questioning(variants, session.folder)

    def save_rounds() -> None:
        for variant in variants.values():
            variant.save_blocks(study.budget.total_s if interrupts.deadline else None)

    def take(chosen: Round) -> dict[int, OpenBlock]:
        blocks = questioning.around(lambda number: variants[number].send_block(chosen), chosen.order)
        records = blocks[0].records
        if chosen.is_pilot and records and not any(each.status in ("ok", "gave_up") for each in records):
            raise StoppedError(f"every request of the baseline failed ({quoted(records[0].error)})")
        # A round in which a server may have died is held back, so that it can't spoil a resumed sweep.
        if not any(each.may_be_lost for each in variants.values()):
            save_rounds()
        return blocks

    margins = f"the margins {verdict.margins}" if verdict.margins else f"a margin of {verdict.margin_pct:g}%"
    say(
        f"\nComparing {len(variants)} variants in paired rounds, to {margins}, for at most "
        f"{study.budget.total_s:.0f} s of load. Ctrl-C gives the answer so far."
    )
    stop_reason = None
    with interrupts.deferred():
        try:
            conduct(study, take)
            save_rounds()
            if not variants[0].blocks:
                is_by_clock = study.budget.total_s < verdict.budget_s
                limit = "verdict.deadline_s" if is_by_clock else f"verdict.budget_s={verdict.budget_s:g}"
                stop_reason = (
                    f"its unmeasured first round took {study.budget.spent_s:.3g} s of load, which is more than "
                    f"{limit} allows. Raise the budget to at least ten times that"
                )
            else:
                questioning.finish(
                    interrupts.deadline.load_left_s if interrupts.deadline else lambda: math.inf
                )
        except (StoppedError, UserError) as fault:
            stop_reason = str(fault)
        for variant in variants.values():
            variant.finish(stop_reason)
    if stop_reason and not interrupts.received:
        session.fail(f"The comparison stopped early, because {stop_reason}")
        say(session.listing.failures[-1], is_warning=True)


def _look(folder: SweepFolder, *, may_give_up: bool = False) -> bool:
    """Prints the comparison so far, and returns whether the sweep can stop."""
    if not (runs := folder.runs()):
        return False
    comparison = compare(runs, is_running=True)
    say(progress_line(comparison))
    return can_stop(comparison) or (may_give_up and is_out_of_reach(comparison))
