"""The change in a score. It is paired by question, and given in percentage points."""

from statistics import fmean

import numpy as np

from llmbench.comparison.answers.estimates import ByQuestion, difference, means_by_question
from llmbench.comparison.answers.pairs import question_of
from llmbench.comparison.changes import Evidence
from llmbench.comparison.matchups import Matchup
from llmbench.comparison.variants import Repeats
from llmbench.measure.metrics import Metric

LOOKS = 8  # a paired sweep looks again and again, which errs about as often as this many independent looks


def score_evidence(matchup: Matchup, metric: Metric, alpha: float) -> Evidence | None:
    """None if a side has no score. A machine's drift does not move a score, so one run of each side is enough."""
    before, after = (_scores(side, metric) for side in (matchup.baseline, matchup.variant))
    if not (before and after):
        return None
    sides = matchup.baseline, matchup.variant
    change, obstacle = difference(before, after, alpha / (LOOKS if matchup.pairing else 1)), None
    if len({repr(side.runs[0].config["answers"]["scorer"]) for side in sides}) > 1:
        obstacle = "The two sides were scored with different values of answers.scorer."
    elif matchup.has_partial_side:
        obstacle = "One side has only runs that did not finish."
    means = fmean(before.values()), fmean(after.values())
    return Evidence(
        matchup.design, *means, (1 + change.low, 1 + change.high), obstacle=obstacle, in_points=True
    )


def _scores(side: Repeats, metric: Metric) -> ByQuestion:
    scores = []
    for run in side.counted:
        if run.value(metric) is None:
            continue
        measurement = run.analysis.measurement
        group = measurement.groups(metric.group[0]).get(metric.group[1]) if metric.group else measurement
        if group is not None:
            rows = group.requests.row_numbers[np.isfinite(group.requests["score"])]
            records = run.folder.read_records(set(rows.tolist()))
            scores += [((question_of(each), each.reference), each.score or 0.0) for each in records]
    return means_by_question(scores)
