"""Runs any study. The folder, validation, resuming, hooks, the answer and its logging are the same for all of them."""

import shlex
import sys
from contextlib import ExitStack, suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path

from llmbench.config.job import Invocation
from llmbench.core.errors import UserError
from llmbench.core.records import State
from llmbench.core.run_folder import RunFolder
from llmbench.core.secrecy import MASK
from llmbench.core.sweep_folder import Listing, SweepFolder
from llmbench.report.progress import print_whereabouts, say
from llmbench.report.views import show, write_report
from llmbench.results import Result, holds_result, open_result
from llmbench.runner.bench import Bench
from llmbench.runner.deadline import Deadline
from llmbench.runner.engine_host import open_host
from llmbench.runner.folders import locked, set_aside_earlier
from llmbench.runner.freshness import Freshness
from llmbench.runner.interrupts import Interrupts
from llmbench.runner.privacy import reads_private_file, restrict
from llmbench.runner.resuming import ChangedError, refuse_changed_data, refuse_changed_settings
from llmbench.runner.studies import study_of
from llmbench.runner.study import Session, Study

LATE = "The command was stopped, because verdict.deadline_s ran out."


def execute(invocation: Invocation) -> Result:
    """Measures what the command asks for. A mistake raises UserError, and a signal KeyboardInterrupt."""
    interrupts, limit_s = Interrupts(), invocation.jobs[0].config.verdict.deadline_s
    try:
        return _execute(invocation, interrupts, Deadline(limit_s, invocation.started_s) if limit_s else None)
    except KeyboardInterrupt:
        if not interrupts.is_late:
            raise
    result = open_result(invocation.folder) if holds_result(invocation.folder) else None
    if result and result.has_answer and result.status == "interrupted":
        return result
    raise UserError("verdict.deadline_s ran out before anything was measured")


def _execute(invocation: Invocation, interrupts: Interrupts, deadline: Deadline | None) -> Result:
    study, path = study_of(invocation), invocation.folder
    if tracking := sys.modules.get("llmbench.tracking"):  # importing it now would delay the answer
        tracking.forget_failed_stores()
    with locked(path), interrupts.caught(), ExitStack() as stack:
        if study.kind == "run" and holds_result(path):
            what = "a run" if RunFolder(path).holds_run() else "a sweep or a search"
            raise UserError(
                f"{path} holds {what} already: give hydra.run.dir a new folder, or delete that one"
            )
        if not invocation.is_resumed:
            set_aside_earlier(path)  # first, so that no failure below can leave an old answer in place
        stack.enter_context(interrupts.until(deadline))
        stack.enter_context(invocation.hooks())
        if all(job.env == invocation.jobs[0].env for job in invocation.jobs):
            stack.enter_context(invocation.jobs[0].environment())  # it may name the MLflow server
        bench = Bench(stack.enter_context(open_host()), interrupts, Freshness(is_study=study.kind != "run"))
        study.validate(bench.planner)
        if any(reads_private_file(job.config) for job in invocation.jobs):
            restrict(path)
            stack.callback(restrict, path)  # for the files that are written meanwhile
        if invocation.is_resumed:
            _require_unchanged(study, bench)
        try:
            result = _conduct(study, bench, is_outermost=True)
            interrupts.raise_if_received()
        except KeyboardInterrupt:
            if study.can_resume and holds_result(path):
                say(f"To go on: llmbench resume {shlex.quote(str(path))}")
            raise
        return result


def forestall(path: Path) -> None:
    """For a study whose config has a mistake: its folder must not keep an old answer for a gate to find."""
    if holds_result(path):
        with locked(path):
            set_aside_earlier(path)


def _require_unchanged(study: Study, bench: Bench) -> None:
    saved, wanted = open_result(study.invocation.folder), study.listing()
    # A masked value is compared below, by its fingerprint.
    names = zip_longest(getattr(saved, "listing", wanted).jobs, wanted.jobs, fillvalue="") if wanted else ()
    if any(before != now and not (before and MASK in now) for before, now in names):
        raise ChangedError(
            f"{saved.path} has other jobs than that. To change a swept key, use llmbench rerun"
        )
    for folder, job in study.saved_runs(bench.planner):
        if folder.holds_run():
            with job.environment():
                refuse_changed_settings(folder, job)
                refuse_changed_data(folder, bench.planner.plan(job.config))
            bench.known_servers.note(job, folder)


def _conduct(study: Study, bench: Bench, *, is_outermost: bool = False) -> Result:
    """Whatever ends the study, its folder says so, and the answer so far is given."""
    folder, listing = SweepFolder(study.invocation.folder), study.listing()
    before = folder.read_listing() if folder.holds_sweep() else None
    session = Session(study.invocation, listing or Listing([]), bench, partial(_conduct, bench=bench))

    def note(state: State) -> None:
        if listing is not None:
            listing.failures += [LATE] * (bench.interrupts.is_late and state == "killed")
            listing.kind, listing.state = study.kind, state
            folder.write_listing(listing)

    def end(state: State) -> Result:
        if is_outermost:
            bench.interrupts.deadline = None  # the answer is given in any case
            bench.host.close()
        note(state)
        return _publish(open_result(folder.path), session, is_job=not is_outermost)

    note("running")
    try:
        study.conduct(session)
    except ChangedError:
        if before is not None:
            folder.write_listing(before)
        raise
    except (Exception, KeyboardInterrupt) as fault:
        is_signal = isinstance(fault, KeyboardInterrupt)
        session.listing.failures += [] if is_signal else [str(fault).partition("\n")[0]]
        with suppress(UserError, OSError):  # the first fault is the one to report
            end("killed" if is_signal else "aborted")
        raise
    return end("killed" if bench.interrupts.received else "finished")


def _publish(result: Result, session: Session, *, is_job: bool) -> Result:
    """The answer is printed first, since drawing the report and logging take seconds."""
    if result.has_answer:
        result.save()
        show(result, is_job=is_job)
        write_report(result)
    if result.has_answer or session.is_logged:
        from llmbench import tracking

        config, name = session.invocation.jobs[0].config.mlflow, session.invocation.name
        print_whereabouts(result.path, tracking.log_result(result, config, name or None, with_children=False))
    return result
