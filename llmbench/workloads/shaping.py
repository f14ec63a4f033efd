"""Makes more traffic of the same shape from rows that have times."""

from msgspec.structs import replace

from llmbench.config.workload import MAX_REQUESTS, MAX_SPAN_S
from llmbench.core.errors import UserError
from llmbench.core.plan import Lane, Plan
from llmbench.workloads.variation import lap_salt, varied


def lap_length_s(plan: Plan) -> float:
    """The time from one lap's first arrival to the next lap's: the span of the arrivals, plus one mean gap."""
    starts_s = [at_s for each in plan.conversations if (at_s := each.turns[0].at_s) is not None]
    if not starts_s or min(starts_s) == max(starts_s):
        raise UserError("Replaying rows in laps needs rows that have at least two different times")
    return (max(starts_s) - min(starts_s)) * len(starts_s) / (len(starts_s) - 1)


def in_laps(plan: Plan, laps: int) -> Plan:
    """Replays an open loop several times in a row. Each lap gets new prompts, or it would only hit the cache."""
    length_s = lap_length_s(plan)
    if plan.stages or not plan.is_open_loop:
        raise UserError(
            "workload.laps repeats rows that have times, so it can't go with stages or a closed loop"
        )
    if laps * len(plan.conversations) > MAX_REQUESTS or laps * length_s > MAX_SPAN_S:
        raise UserError(f"workload.laps={laps} is past the limit of {MAX_REQUESTS:,} conversations or a year")

    def looped(lane: Lane) -> Lane:
        conversations = list(lane.conversations)
        for lap in range(1, laps):
            salt = lap_salt(lap)
            for each in lane.conversations:
                turns = (
                    turn if turn.at_s is None else replace(turn, at_s=turn.at_s + lap * length_s)
                    for turn in varied(each, salt, keep_system=True).turns
                )
                conversations.append(replace(each, id=f"{each.id}#{lap}", turns=tuple(turns)))
        return replace(lane, conversations=tuple(conversations)).noting(
            f"The rows are replayed in {laps} laps."
        )

    return plan.map_lanes(looped)
