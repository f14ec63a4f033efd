"""Finds the fields that llmbench sends unasked and that an unknown server refuses, so that they are left out."""

from collections.abc import Iterator

from llmbench.core.records import PreflightFinding
from llmbench.engines.preflight.prober import ProbeError, Prober

NO_TEMPERATURE = (
    "the server refuses it, so the answers are not greedy; sampling.omit=[temperature] accepts that"
)


def drop_refused_defaults(prober: Prober) -> Iterator[PreflightFinding]:
    """A server may name only one field at a time. A value that the user set is still sent, and then refused."""
    refused = prober.engine.refused_defaults.setdefault(prober.endpoint, set())
    while named := _refused_fields(prober) - refused:
        refused |= named
    for name in sorted(refused.difference(prober.sampling.omit)):
        if name == "temperature":  # every other default is also the API's own
            yield PreflightFinding(name, "not_shown", NO_TEMPERATURE)
        else:
            yield PreflightFinding(name, "left_out", "the server refuses the field even at its default value")


def _refused_fields(prober: Prober) -> set[str]:
    try:
        prober.ask("Hello", 1)
    except ProbeError as error:
        return prober.request_format().unasked_fields.intersection(error.fields)
    return set()
