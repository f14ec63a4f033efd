"""A server's Prometheus series, under common names."""

from collections import defaultdict
from collections.abc import Iterator
from math import isfinite

from prometheus_client.parser import text_string_to_metric_families

from llmbench.engines.dialects import DIALECTS
from llmbench.records import Acceptance

# Each server has its own prefix, so one table serves them all, behind engine=openai too.
COMMON_NAMES = {series: name for dialect in DIALECTS.values() for series, name in dialect.metrics.items()}
ACCEPTANCE_SERIES = [series for series, name in COMMON_NAMES.items() if name in Acceptance.__struct_fields__]
STATE_SERIES = [series for series in COMMON_NAMES if series not in ACCEPTANCE_SERIES]
MAX_LINES_PER_SERIES = 4096


def read_state(page: bytes) -> dict[str, float]:
    """Summed over a server's replicas, but for the share of the KV cache, which is their mean."""
    values = defaultdict(list)
    for name, _, value in _samples(page, STATE_SERIES):
        values[name].append(value)
    return {name: sum(each) / (len(each) if name == "kv_cache_usage" else 1) for name, each in values.items()}


def read_acceptance(page: bytes) -> Acceptance | None:
    totals, positions = defaultdict[str, int](int), defaultdict[int, int](int)
    for name, labels, value in _samples(page, ACCEPTANCE_SERIES):
        if name != "accepted_per_position":
            totals[name] += round(value)
        elif labels.get("position", "").isdecimal():
            positions[int(labels["position"])] += round(value)
    if not totals:
        return None
    per_position = [positions[position] for position in range(len(positions))]
    return Acceptance(accepted_per_position=per_position or None, **totals)


def acceptance_between(before: Acceptance | None, after: Acceptance | None) -> Acceptance | None:
    """None when a reading is missing, or when the counters went back, as they do if the server restarts."""
    if before is None or after is None:
        return None
    counts = {
        name: getattr(after, name) - getattr(before, name)
        for name in ("draft_tokens", "accepted_tokens", "drafts")
        if getattr(after, name) is not None and getattr(before, name) is not None
    }
    earlier = dict(enumerate(before.accepted_per_position or []))
    positions = [
        count - earlier.get(index, 0) for index, count in enumerate(after.accepted_per_position or [])
    ]
    if min([*counts.values(), *positions], default=-1) < 0:
        return None
    return Acceptance(accepted_per_position=positions or None, **counts)


def _samples(page: bytes, wanted: list[str]) -> Iterator[tuple[str, dict[str, str], float]]:
    """Only the wanted lines are parsed: a whole page would hold the GIL for milliseconds, during a run."""
    page = b"\n" + page + b"\n"
    for series in wanted:
        start, needle = 0, b"\n" + series.encode()
        for _ in range(MAX_LINES_PER_SERIES):
            if (start := page.find(needle, start) + 1) == 0:
                break
            line = page[start : page.find(b"\n", start)]
            if line[len(series) : len(needle)] not in (b"{", b" "):
                continue  # a longer name
            try:
                (family,) = text_string_to_metric_families(line.decode())
            except (ValueError, IndexError):
                continue
            sample = family.samples[0]
            if isfinite(sample.value):
                yield COMMON_NAMES[series], sample.labels, float(sample.value)
