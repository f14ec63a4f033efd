"""Picks single series out of a Prometheus page."""

from collections.abc import Iterator
from math import isfinite

from prometheus_client.parser import text_string_to_metric_families

MAX_LINES_PER_SERIES = 4096
Labels = dict[str, str]


def read_series(page: bytes, name: str) -> Iterator[tuple[Labels, float]]:
    """Only the wanted lines are parsed: a whole page would hold the GIL for milliseconds, during a run."""
    page = b"\n" + page + b"\n"
    # Some exporters and gateways write the colon in `vllm:num_requests_running` as an underscore.
    needle = b"\n" + name.encode()
    needle = needle if needle in page else needle.replace(b":", b"_")
    start = 0
    for _ in range(MAX_LINES_PER_SERIES):
        if (start := page.find(needle, start) + 1) == 0:
            return
        line = page[start : page.find(b"\n", start)]
        if line[len(name) : len(needle)] not in (b"{", b" "):
            continue  # a longer name
        try:
            (family,) = text_string_to_metric_families(line.decode())
        except (ValueError, IndexError):
            continue
        sample = family.samples[0]
        if isfinite(sample.value):
            yield sample.labels, float(sample.value)
