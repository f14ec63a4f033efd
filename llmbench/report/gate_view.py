"""A gate's outcome as test cases."""

from llmbench.comparison.answers.verdict import GATE_KEY
from llmbench.comparison.changes import Change
from llmbench.comparison.comparison import Comparison
from llmbench.comparison.gate import gate_status, gated_changes
from llmbench.report.comparison_view import answer, sentence
from llmbench.report.junit import Case


def gate_cases(comparison: Comparison) -> list[Case]:
    """A case for each deciding metric of each variant. A further one fails if something else stops the gate."""
    cases = [
        Case(each.variant, each.metric, _status(each), sentence(each)) for each in gated_changes(comparison)
    ]
    for each in comparison.answers:
        if each.is_gated or each.fails:
            status = "regression" if each.fails else "cannot_tell" if each.is_unproven else "passed"
            cases.append(Case(each.variant, GATE_KEY, status, f"{each.variant}: {each.clause}."))
    status = gate_status(comparison).name.lower()
    if all(each.status != status for each in cases):
        cases.append(Case("llmbench", "gate", status, " ".join(answer(comparison, as_gate=True))))
    return cases


def _status(change: Change) -> str:
    return "regression" if change.decision == "regression" else "passed" if change.no_worse else "cannot_tell"
