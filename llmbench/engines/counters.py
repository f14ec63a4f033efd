"""A server's gauges and counters, under names that are common to all servers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from statistics import fmean

from llmbench.core.records import Acceptance
from llmbench.engines.dialects import DIALECTS
from llmbench.engines.prometheus import Labels, read_series

# Each server has its own prefix, so one table serves them all, behind engine=openai too.
COMMON_NAMES = {series: name for dialect in DIALECTS.values() for series, name in dialect.metrics.items()}
ACCEPTANCE_SERIES = [series for series, name in COMMON_NAMES.items() if name in Acceptance.__struct_fields__]
STATE_SERIES = [series for series in COMMON_NAMES if series not in ACCEPTANCE_SERIES]
ACCEPTANCE_COUNTS = ("draft_tokens", "accepted_tokens", "drafts")
PREFIXES = {series.partition(":")[0].encode() + mark for series in STATE_SERIES for mark in (b":", b"_")}
# Ranks that split one model all work on the same requests. Data-parallel ranks each have their own.
MODEL_PARALLEL_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")


def has_known_series(page: bytes) -> bool:
    return any(prefix in page for prefix in PREFIXES)


def read_state(page: bytes) -> dict[str, float]:
    state: dict[str, float] = {}
    for series in STATE_SERIES:
        name = COMMON_NAMES[series]
        if values := _distinct_values(read_series(page, series), is_total=series.endswith("_total")):
            state[name] = state.get(name, 0) + _combine(name, values)
        elif series.endswith("_total") and _omits_unused_counters(page, series):
            state[name] = 0.0
    return state


def combine_states(states: Sequence[dict[str, float]]) -> dict[str, float]:
    """A figure that one replica lacks is left out, because a partial sum would look like a drop."""
    shared = [name for name in states[0] if all(name in state for state in states)]
    return {name: _combine(name, [state[name] for state in states]) for name in shared}


def read_acceptance(page: bytes) -> Acceptance | None:
    """The counts are None where the server has not yet created its counters."""
    totals, positions = {}, defaultdict[int, float](float)
    for series in ACCEPTANCE_SERIES:
        samples = list(read_series(page, series))
        if COMMON_NAMES[series] == "accepted_per_position":
            for labels, value in samples:
                if labels.get("position", "").isdecimal():
                    positions[int(labels["position"])] += value
        elif samples:
            totals[COMMON_NAMES[series]] = round(sum(_distinct_values(samples, is_total=True)))
    if not totals and not any(_omits_unused_counters(page, series) for series in ACCEPTANCE_SERIES):
        return None
    per_position = [round(positions[position]) for position in range(len(positions))]
    return Acceptance(accepted_per_position=per_position or None, **totals)


def add_acceptance(readings: Sequence[Acceptance | None]) -> Acceptance | None:
    """The sum over replicas, or None if one of them gave no reading."""
    known = [each for each in readings if each is not None]
    if len(known) < len(readings):
        return None
    counts = {
        name: sum(values)
        for name in ACCEPTANCE_COUNTS
        if (values := [value for each in known if (value := getattr(each, name)) is not None])
    }
    columns = zip_longest(*(each.accepted_per_position or [] for each in known), fillvalue=0)
    return Acceptance(accepted_per_position=[sum(column) for column in columns] or None, **counts)


def acceptance_between(before: Acceptance | None, after: Acceptance | None) -> Acceptance | None:
    """None when a reading is missing, or when the counters went back, as they do if the server restarts."""
    if before is None or after is None:
        return None
    counts = {
        name: getattr(after, name) - (getattr(before, name) or 0)  # a new counter started at 0
        for name in ACCEPTANCE_COUNTS
        if getattr(after, name) is not None
    }
    earlier = dict(enumerate(before.accepted_per_position or []))
    positions = [
        count - earlier.get(index, 0) for index, count in enumerate(after.accepted_per_position or [])
    ]
    if min([*counts.values(), *positions], default=-1) < 0:
        return None
    return Acceptance(accepted_per_position=positions or None, **counts)


def _combine(name: str, values: Sequence[float]) -> float:
    return fmean(values) if name == "kv_cache_usage" else sum(values)


def _omits_unused_counters(page: bytes, series: str) -> bool:
    """Whether a missing counter means 0. SGLang publishes a counter only once it has added to it."""
    return series.startswith("sglang:") and (b"sglang:" in page or b"sglang_" in page)


def _distinct_values(samples: Iterable[tuple[Labels, float]], is_total: bool) -> list[float]:
    """Returns one value for each scheduler, however many ranks or priorities repeat it."""
    samples = list(samples)
    # Under priority scheduling, SGLang's gauges have a total with priority="" and then its parts. Its counters
    # have no total: there priority="" stands for the requests that named none.
    if not is_total and any(labels.get("priority") == "" for labels, _ in samples):
        samples = [(labels, value) for labels, value in samples if not labels.get("priority")]
    by_scheduler: dict[frozenset[tuple[str, str]], float] = {}
    for labels, value in samples:
        scheduler = frozenset(label for label in labels.items() if label[0] not in MODEL_PARALLEL_LABELS)
        by_scheduler[scheduler] = max(value, by_scheduler.get(scheduler, value))
    return list(by_scheduler.values())
