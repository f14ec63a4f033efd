"""Finds a run of server-sent events that differ only in their text, which is most of a usual reply.

Parsing those texts together takes a fraction of the time that parsing each event does.
"""

import re
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import msgspec

MIN_BYTES = 1024
EVENT = re.compile(rb'\n\n(data:[^\n]*?"(?:content|text)": ?")(?:[^"\\\n]|\\.)*("[^\n]*\n\n)')
STAND_IN, STAND_IN_JSON = "\0", rb"\u0000"

_read_texts = msgspec.json.Decoder(list[str]).decode


class TextRun(NamedTuple):
    texts: list[str]
    bounds: list[int]
    """The offset at which each event begins, and then the one at which the last event ends."""
    empty_event: bytes
    """The data of such an event without text."""


def find_text_run(lines: bytes, holds_only: Callable[[bytes, str], bool]) -> TextRun | None:
    """`holds_only` says whether an event's data holds this text and nothing else of interest."""
    if len(lines) < MIN_BYTES or not (model := EVENT.search(lines, len(lines) // 2)):
        return None
    head, tail = model.groups()
    start, stop = lines.find(tail + head) + len(tail), lines.rfind(tail + head) + len(tail)
    run, text_part = lines[start:stop], slice(len(head), 2 - len(tail))
    written = [line[text_part] for line in run.split(b"\n")[:-1:2]]
    if head + (tail + head).join(written) + tail != run:
        return None  # another kind of event lies among them
    try:
        texts = _read_texts(b'["' + b'","'.join(written) + b'"]')
        if len(texts) != len(written) or not holds_only(head[5:] + STAND_IN_JSON + tail, STAND_IN):
            return None
    except (ValueError, RecursionError):
        return None
    frame = len(head) + len(tail)
    bounds = accumulate([len(each) + frame for each in written], initial=start)
    return TextRun(texts, list(bounds), head[5:] + tail)
