"""Paired comparisons on the queueing model in simulated time, through the product's own study and analysis."""

import math
import random
from dataclasses import dataclass, replace

from llmbench.comparison.blocks import cut_block
from llmbench.comparison.changes import Evidence, Failures, judge
from llmbench.comparison.intervals import ALPHA
from llmbench.comparison.outlook import is_hopeless
from llmbench.comparison.pairing import Pairing, Side
from llmbench.comparison.schedule import Budget, PairedStudy
from llmbench.core.plan import Conversation, Lane, Plan, Source, Synthetic, Turn
from llmbench.core.records import Provenance
from llmbench.core.study import conduct
from llmbench.measure.measurement import measure_records
from llmbench.measure.metrics import find_metric
from tests import queueing

QUICK = queueing.Model(slots=8, step_s=0.012, per_sequence_s=0.001, prefill_s=0.00005, wander=0.1)


@dataclass(frozen=True)
class Scenario:
    """The variant has a penalty, which costs `model.penalty_cost`, and `variant` changes its server's model."""

    model: queueing.Model = QUICK
    concurrency: int | None = 8
    rate: float | None = None
    output_len: int | tuple = 24
    metric: str = "output_throughput"
    servers: str = "one"  # or "together", for two that share their drift, or "apart"
    variant: tuple = ()
    budget_s: float = 120
    margin_pct: float = 3
    is_gate: bool = False  # it stops once the variant is shown to be no worse, or once nothing can be shown

    def models(self, seed):
        first = replace(self.model, seed=seed)
        return first, replace(first, seed=seed + 10**6 * (self.servers == "apart"), **dict(self.variant))

    def plan(self, seed):
        if self.rate:
            arrivals = queueing.poisson(self.rate, 120, seed, output_len=self.output_len)
        else:
            arrivals = zip(
                [None] * 500, queueing.requests(output_len=self.output_len, seed=seed), strict=False
            )
        conversations = [
            Conversation(
                str(number), (Turn(Synthetic(each.prompt_tokens, number), each.output_tokens, at_s=at_s),)
            )
            for number, (at_s, each) in enumerate(arrivals)
        ]
        return Plan.of(Lane(tuple(conversations), Source("simulated", "synthetic"), seed, self.concurrency))

    def true_change_pct(self, duration_s):
        """What long whole runs give, with the same drift on both sides."""
        values = []
        for model, penalty in zip(replace(self, servers="together").models(-1), (False, True), strict=True):
            options = {"output_len": self.output_len, "penalty": penalty}
            if self.rate:
                records = queueing.open_loop(model, self.rate, duration_s, **options)
            else:
                records = queueing.closed_loop(model, self.concurrency, duration_s, **options)
            values.append(find_metric(self.metric).value(measure_records(records, {})))
        return 100 * (values[1] / values[0] - 1)

    def true_decision(self, change_pct):
        if abs(change_pct) <= self.margin_pct:
            return "equivalent"
        return (
            "improvement"
            if (change_pct > 0) == (find_metric(self.metric).better == "higher")
            else "regression"
        )


def send(server, block, penalty):
    def request(conversation):
        turn = conversation.turns[0]
        return queueing.Request(
            turn.prompt.length, turn.max_tokens, penalty, labels={"text": conversation.id}
        )

    plan = block.plan
    if plan.is_open_loop:
        records = server.open_loop((each.turns[0].at_s, request(each)) for each in plan.conversations)
    else:
        records = server.closed_loop(plan.lanes[0].concurrency, map(request, plan.conversations))
    for record in records:
        record.conversation = record.text
        block.note(record)
        if block.ending(record.ended_s):
            break
    records.close()


def compare_in_simulation(scenario, seed):
    """Returns the final change, and the seconds of load that it took."""
    plan, metric = scenario.plan(seed), find_metric(scenario.metric)
    servers = [queueing.Simulation(model) for model in scenario.models(seed)]
    blocks, records, clock = ([], []), ([], []), [0.0]

    def take(chosen):
        taken = {}
        for variant in chosen.order:
            server = servers[variant * (scenario.servers != "one")]
            block = taken[variant] = cut_block(plan, chosen.shape, chosen.number, lambda each, _: each)
            server.now_s = clock[0] + 0.1  # starting a block takes time
            send(server, block, penalty=bool(variant))
            clock[0] = server.now_s
            if not chosen.is_pilot:
                saved, measured = block.placed(chosen.number, sum(each.load_s for each in blocks[variant]))
                blocks[variant].append(saved)
                records[variant].extend(measured)
        return taken

    def pairing():
        sides = []
        for own_blocks, own_records in zip(blocks, records, strict=True):
            provenance = Provenance(
                0, [], {}, {}, {}, {}, "", None, bool(scenario.rate), True, blocks=own_blocks
            )
            sides.append(Side(measure_records(own_records, {}, provenance), own_blocks))
        return Pairing(*sides, scenario.servers == "one", budget.spent_s, budget.total_s)

    def change(paired):
        # The first window of an open loop can be empty.
        evidence = paired.evidence(metric, ALPHA) or Evidence("paired", 0, 0)
        judged = judge(evidence, metric, scenario.margin_pct, Failures())
        if scenario.is_gate:
            paired.add_outlook(judged, metric, ALPHA)
        return judged

    def look():
        paired = pairing()  # an interval is slow to compute, and can decide nothing before this holds
        if not paired.may_show_harm:
            return False
        latest = change(paired)
        if not scenario.is_gate or latest.decision != "undecided":
            return latest.decision != "undecided"
        return latest.no_worse or is_hopeless([latest], budget.spent_s / budget.total_s)

    budget = Budget(scenario.budget_s)
    conduct(PairedStudy({0: plan, 1: plan}, budget, look, random.Random(seed)), take)
    return change(pairing()), budget.spent_s


def holds(change, truth_pct):
    """A change with no interval holds nothing."""
    high_pct = math.inf if change.high_pct is None else change.high_pct
    return change.low_pct is not None and change.low_pct - 1e-6 <= truth_pct <= high_pct + 1e-6
