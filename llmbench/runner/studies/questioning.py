"""Asks the variants of a paired sweep the same short questions, outside its timed blocks.

The first batch follows the unmeasured pilot, and usually decides. Later batches double the number of questions, and
wait until they fit into `answers.time_share` of the time that the sweep has taken.
"""

import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from llmbench.comparison.answers.questions import (
    PADDING,
    Question,
    as_asked,
    choose_questions,
    own_copies,
    under_load,
)
from llmbench.comparison.answers.verdict import AnswersVerdict
from llmbench.comparison.blocks import OpenBlock, TimedShape, is_timed, users
from llmbench.comparison.comparison import compare
from llmbench.core.records import Record
from llmbench.core.redaction import quoted
from llmbench.core.run_folder import append_lines, drop_torn_line
from llmbench.core.sweep_folder import SweepFolder
from llmbench.engines.counters import acceptance_between
from llmbench.report.progress import say
from llmbench.runner.freshness import servers_of
from llmbench.runner.measure import ReadyJob
from llmbench.runner.studies.paired_variant import PairedVariant, StoppedError
from llmbench.workloads.variation import MARKS, marked

FIRST_QUESTIONS = 6
BASELINE = 0
REFUSALS = (200, 400, 422, 500, 501)  # some servers refuse a field in an event, or as an internal error


class Questioning:
    def __init__(self, variants: Mapping[int, PairedVariant], folder: SweepFolder) -> None:
        self._variants, self._folder = variants, folder
        config = variants[BASELINE].job.config
        self._share, self._budget_s = config.answers.time_share, config.verdict.budget_s
        questions = choose_questions(variants[BASELINE].plan)
        self._copies = {number: own_copies(each.plan, questions) for number, each in variants.items()}
        self._open = {number for number, own in self._copies.items() if own and self._share} - {BASELINE}
        saved = [int(each.conversation or 0) for each in variants[BASELINE].folder.read_questions()]
        self._asked = max(saved, default=-1) + 1
        self._left = questions[self._asked :]
        self._batch: Sequence[Question] = ()
        self._users: dict[int, int] = {}
        self._refuses_logprobs: set[int] = set()
        self._gives_positions: set[int] = set()
        self._has_suspect = False
        self._mark = secrets.randbelow(MARKS)
        self._asks_of_server = Counter[str]()
        self._started_s, self._spent_s, self._timed_questions = time.monotonic(), 0.0, 0

    def around(self, send_block: Callable[[int], OpenBlock], order: Sequence[int]) -> dict[int, OpenBlock]:
        """Sends a round's blocks. If a batch is due, each variant gets it after its block, while its engine is up."""
        size = self._in_waves(max(self._asked, FIRST_QUESTIONS), math.ceil)
        is_due = self._open and self._left and self._affordable(self._allowed_s) >= size
        if is_due and self._asked:
            self._close_decided()
        self._take(size if is_due else 0)
        blocks = {}
        for number in order:
            blocks[number] = block = send_block(number)
            if any(each.status in ("ok", "gave_up") for each in block.records):
                self._users[number] = _in_flight(block)
                self._ask(number)
        return blocks

    def finish(self, time_left_s: Callable[[], float]) -> None:
        """Uses the time that is left of the share. Where a pass hangs on the answers, the share is of the budget."""
        while self._open and self._left and self._timed_questions:
            is_urgent = any(each.holds_up_decision for each in self._close_decided())
            allowed_s = max(self._allowed_s, is_urgent * (self._share * self._budget_s - self._spent_s))
            size = self._in_waves(
                min(self._affordable(min(allowed_s, time_left_s())), self._asked), math.floor
            )
            if not self._open or size < FIRST_QUESTIONS / 2:
                return
            say(f"Asking {min(size, len(self._left))} more questions, to tell whether the answers changed.")
            self._take(size)
            for number in self._variants:
                self._ask(number)

    @property
    def _allowed_s(self) -> float:
        """The asking that would bring it up to its share of the whole time."""
        return (self._share * (time.monotonic() - self._started_s) - self._spent_s) / (1 - self._share)

    def _affordable(self, allowed_s: float) -> float:
        return allowed_s * self._timed_questions / self._spent_s if self._spent_s else math.inf

    def _in_waves(self, questions: float, rounded: Callable[[float], int]) -> int:
        wave = min(
            self._users.get(number, 1 if is_timed(each.plan) else users(each.plan))
            for number, each in self._variants.items()
        )
        return wave * rounded(questions / wave)

    def _take(self, size: int) -> None:
        size = size if self._open else 0
        self._batch, self._left = self._left[:size], self._left[size:]
        self._asked += len(self._batch)
        self._timed_questions += len(self._batch)
        self._asks_of_server.clear()

    def _close_decided(self) -> list[AnswersVerdict]:
        """Asks no more of the variants whose verdict needs no more. Returns the verdicts of the others."""
        if not (runs := self._folder.runs()):
            return []
        comparison = compare(runs, is_running=True)
        label_of = {each.runs[0]: each.label for each in comparison.variants}
        verdicts, undecided = {each.variant: each for each in comparison.answers}, []
        for number in sorted(self._open):
            folder = self._variants[number].folder
            verdict = verdicts.get(label_of.get(str(folder.path), ""))
            if verdict and verdict.needs_questions:
                undecided.append(verdict)
            elif verdict and folder.questions_path.is_file():
                self._open.remove(number)
        self._has_suspect = any(each.is_suspect for each in undecided)
        return undecided

    def _ask(self, number: int) -> None:
        if not (self._batch and number in self._users and number in {BASELINE, *self._open}):
            return
        started_s, variant = time.monotonic(), self._variants[number]
        with variant.lent() as ready:
            records = self._answers(number, ready, self._batch)
            # How much the baseline differs from itself. For a clear token shift, the first batch shows that.
            has_shifts = {BASELINE, *self._open} <= self._gives_positions
            if number == BASELINE and (self._has_suspect or not has_shifts):
                records += self._answers(number, ready, self._batch[::-1])
        if any(each.positions for each in records):
            self._gives_positions.add(number)
        drop_torn_line(variant.folder.questions_path)
        append_lines(variant.folder.questions_path, records)
        self._spent_s += time.monotonic() - started_s

    def _answers(self, number: int, ready: ReadyJob, questions: Sequence[Question]) -> list[Record]:
        records = self._send(number, ready, questions)
        refused = [each for each in records if each.status == "error" and each.http_status in REFUSALS]
        if 2 * len(refused) > len(records) and number not in self._refuses_logprobs:
            self._refuses_logprobs.add(number)
            say(
                f"{ready.job.name} gives no token probabilities, so its text is compared ({quoted(refused[0].error)})."
            )
            return self._send(number, ready, questions)
        return records

    def _send(self, number: int, ready: ReadyJob, questions: Sequence[Question]) -> list[Record]:
        engine, own, server = ready.engine, self._copies[number], servers_of(ready.job)[-1]
        # A gateway's cache would repeat its answer to an equal request, and so hide any difference.
        more_tokens = 0 if engine.process else self._asks_of_server[server]
        self._asks_of_server[server] += 1
        logprobs = number not in self._refuses_logprobs
        asked = [
            as_asked(each, own[each.like.id], logprobs=logprobs, more_tokens=more_tokens)
            for each in questions
            if each.like.id in own
        ]
        if not asked:
            return []
        plan = under_load(asked, self._users[number])
        # Timed blocks never profit: they have other marks, or the cache is cleared before each. This mark, which all
        # variants share, keeps an attached server from knowing the questions of an earlier command.
        if any(each.job.config.engine.url for each in self._variants.values()):
            plan = marked(plan, self._mark)
        engine.fresh_cache(plan.endpoints, may_restart=False)
        records: list[Record] = []
        counters_before = engine.read_acceptance()
        sent = replace(ready, keeps_positions=True).send(plan, records.append, lambda _: None)
        if reason := sent.result.stop_reason or ready.interrupts.reason:
            advice = "To ask for no token probabilities, set answers.time_share=0"
            fault = f"in {ready.job.name}, {engine.exit_report() or reason}. {advice}"
            raise StoppedError(reason if ready.interrupts.reason else fault)
        records = [
            structs.replace(each, chunk_ms=[])
            for each in records
            if not (each.conversation or "").startswith(PADDING)
        ]
        # Where only the server's counters show that it drafted, the first record stands for the batch.
        if records and not any(each.acceptance for each in records):
            records[0].acceptance = acceptance_between(counters_before, engine.read_acceptance())
        return records


def _in_flight(block: OpenBlock) -> int:
    """A closed loop's users, or by Little's law the mean number of an open loop's requests in flight."""
    if not isinstance(block.shape, TimedShape):
        return users(block.plan)
    busy_s = sum(
        each.ended_s - each.sent_s for each in block.measured_records if each.ended_s and each.sent_s
    )
    return max(math.ceil(busy_s / block.shape.window_s), 1)
