"""A comparison as a check for continuous integration: it passes only what is shown to be no worse."""

from collections.abc import Sequence
from enum import IntEnum

from llmbench.comparison.changes import Change
from llmbench.comparison.comparison import Comparison
from llmbench.comparison.outlook import is_hopeless

# A variant that a check keeps from passing gets this many rounds, in which it may yet show a regression.
BARRED_ROUNDS = 16
VALUELESS_ROUNDS = 4


class GateStatus(IntEnum):
    """The values are the exit statuses of every gate."""

    PASSED = 0
    REGRESSION = 1
    NOTHING_TO_COMPARE = 2
    CANNOT_TELL = 3


def gate_status(comparison: Comparison) -> GateStatus:
    changes = gated_changes(comparison)
    if (
        any(change.decision == "regression" for change in changes)
        or comparison.failing
        or comparison.lost_slos
        or any(each.fails for each in comparison.answers)
    ):
        return GateStatus.REGRESSION
    if any(each.is_unproven for each in comparison.answers):
        return GateStatus.CANNOT_TELL
    if not (changes or any(each.is_gated for each in comparison.answers)):
        return GateStatus.NOTHING_TO_COMPARE
    is_shown = all(change.no_worse for change in changes) and not (comparison.uncompared or comparison.barred)
    return GateStatus.PASSED if is_shown else GateStatus.CANNOT_TELL


def gated_changes(comparison: Comparison) -> Sequence[Change]:
    return [change for change in comparison.comparisons if change.metric in comparison.deciding]


def can_stop(comparison: Comparison) -> bool:
    """Whether a paired sweep has its answer. A gate needs to know less than a full comparison does."""
    if comparison.is_gate and gate_status(comparison) == GateStatus.REGRESSION:
        return True
    if not comparison.comparisons:
        return (
            _rounds(comparison) >= VALUELESS_ROUNDS
        )  # no deciding metric has a value, and the answer says why
    return not _open_changes(comparison)


def is_out_of_reach(comparison: Comparison) -> bool:
    """Whether the rest of a paired sweep's budget is unlikely to decide what is still open."""
    if (rounds := comparison.rounds) is None:
        return False
    share, changes = rounds.load_s / rounds.budget_s, _open_changes(comparison)
    if comparison.is_gate:
        return is_hopeless(changes, share)
    return bool(changes) and all(is_hopeless([each], share) for each in changes)


def _open_changes(comparison: Comparison) -> list[Change]:
    return [
        each
        for each in gated_changes(comparison)
        if each.decision == "undecided"
        and not (comparison.is_gate and each.no_worse)
        and not (each.stopped_by and _rounds(comparison) >= BARRED_ROUNDS)
    ]


def _rounds(comparison: Comparison) -> int:
    return comparison.rounds.count if comparison.rounds else 0
