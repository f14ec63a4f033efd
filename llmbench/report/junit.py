"""A gate's outcome as JUnit XML, which CI systems show as a list of tests."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from llmbench.report.grid import one_line

# A gate that can't tell is a failure. As a skipped test, it would show as green.
ELEMENTS = {
    "regression": "failure",
    "cannot_tell": "failure",
    "nothing_to_compare": "error",
    "error": "error",
}


class Case(NamedTuple):
    group: str
    name: str
    status: str
    """`passed`, or a key of `ELEMENTS`."""
    message: str


def write_junit(suite_name: str, cases: Sequence[Case], path: Path) -> None:
    kinds = [ELEMENTS.get(each.status) for each in cases]
    counts = {
        "tests": len(cases),
        "failures": kinds.count("failure"),
        "errors": kinds.count("error"),
        "skipped": 0,
    }
    totals = {name: str(count) for name, count in counts.items()}
    suite = SubElement(root := Element("testsuites", totals), "testsuite", {"name": suite_name} | totals)
    for case, kind in zip(cases, kinds, strict=True):
        test = SubElement(suite, "testcase", classname=_text(case.group), name=_text(case.name))
        attributes = {"type": case.status, "message": _text(case.message)} if kind else {}
        SubElement(test, kind or "system-out", attributes).text = _text(case.message)
    indent(root)
    ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def _text(text: str) -> str:
    """Like a comment, the file may be read by anyone, so it leaves out a server's words."""
    return one_line(re.sub("«[^»]*»?|[\ufffe\uffff]", "(left out)", text))
