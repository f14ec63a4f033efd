"""Writes the reference pages beside this file from the code. Run it with `make docs`."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, get_type_hints

from llmbench.config.rules import Needs, constraints_of
from llmbench.config.run import RunConfig
from llmbench.config.workload import WORKLOADS, WorkloadConfig
from llmbench.core.checks import CHECKS, Consequence
from llmbench.measure.metrics import METRICS, SHARE, Metric

FOLDER = Path(__file__).parent
NOTICE = "<!-- Generated from the code by `make docs`. Don't edit this file. -->"
STATISTIC = re.compile(r"^(mean|std|median|p9\d)_(?=\w+_ms$)")
STOPS_PASS = {"one_side": "No pass if only one side raises it", "either_side": "No pass"}


def pages() -> dict[Path, str]:
    blocks = {"keys.md": _keys_page(), "metrics.md": _metrics_page(), "checks.md": _checks_page()}
    return {FOLDER / name: "\n\n".join([NOTICE, *each]) + "\n" for name, each in blocks.items()}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _keys_page() -> Iterator[str]:
    yield "# Config keys"
    yield (
        "[Configuration](../configuration.md) explains how to set them. An option such as `sampling=chat` changes some "
        "defaults, and `--cfg job` prints the values that a command would use."
    )
    yield from _sections(RunConfig, "")


def _sections(schema: type, name: str) -> Iterator[str]:
    hints = get_type_hints(schema)
    groups = {each.name: hints[each.name] for each in fields(schema) if is_dataclass(hints[each.name])}
    prefix = f"{name}." if name else ""
    yield f"## {name or 'Root keys'}"
    if schema is WorkloadConfig:
        yield _table(["Key", "Workloads", "Default", "Allowed", "Meaning"], _workload_rows())
        return
    rows = [
        [f"`{prefix}{each.name}`", _default(each), _allowed(schema, each.name), _meaning(schema, each.name)]
        for each in fields(schema)
        if each.name not in groups and not _is_set_by_option(each)
    ]
    yield _table(["Key", "Default", "Allowed", "Meaning"], rows)
    for key, group in groups.items():
        yield from _sections(group, prefix + key)


def _is_set_by_option(key: Field[Any]) -> bool:
    return key.name in ("name", "method")


def _workload_rows() -> Iterator[list[str]]:
    """One row for each key, or several where the workloads give it different meanings or defaults."""
    rows: dict[str, dict[tuple[str, str, str], list[str]]] = {}
    for kind, schema in WORKLOADS.items():
        for each in fields(schema):
            if not _is_set_by_option(each):
                cells = _default(each), _allowed(schema, each.name), _meaning(schema, each.name)
                rows.setdefault(each.name, {}).setdefault(cells, []).append(kind)
    for key, variants in rows.items():
        for cells, kinds in variants.items():
            yield [f"`workload.{key}`", "all" if len(kinds) == len(WORKLOADS) else ", ".join(kinds), *cells]


def _default(key: Field[Any]) -> str:
    value = key.default if key.default_factory is MISSING else key.default_factory()
    return f"`{json.dumps(value, separators=(',', ':'))}`".replace('"', "")


def _allowed(schema: type, name: str) -> str:
    marks = constraints_of(schema).get(name, ())
    return "; ".join(f"needs `{each.option}`" if isinstance(each, Needs) else str(each) for each in marks)


def _meaning(schema: type, name: str) -> str:
    """A subclass that only changes a default keeps the meaning that its base gives."""
    texts = (_docstrings(each).get(name) for each in schema.__mro__ if is_dataclass(each))
    return next(filter(None, texts), "")


@cache
def _docstrings(schema: type) -> dict[str, str]:
    """Python keeps no docstring of a field, so they are read from the source."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(schema))).body
    found = {}
    for pair in pairwise(definition.body):  # type: ignore[attr-defined]
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    return found


def _metrics_page() -> Iterator[str]:
    yield "# Metrics"
    yield (
        "These are the figures of `summary.json`, and [Metrics](../metrics.md) gives their formulas. `STAT` is `mean`, "
        "`std`, `median`, `p90`, `p95` or `p99`. A share runs from 0 to 1. A metric that is measured in groups also "
        "exists as `groups.KIND.NAME.KEY`, such as `groups.tenant.chat.p95_ttft_ms`."
    )
    rows = [
        [
            f"`{_family(each.key)}`",
            _label(each),
            "share" if each.unit == SHARE else each.unit,
            each.better or "",
            "yes" if each.in_groups else "",
        ]
        for each in METRICS.values()
        if _family(each.key) == each.key or each.key.startswith("median_")
    ]
    yield _table(["Key", "Meaning", "Unit", "Better", "In groups"], rows)


def _family(key: str) -> str:
    return STATISTIC.sub("STAT_", key)


def _label(metric: Metric) -> str:
    label = metric.label if _family(metric.key) == metric.key else metric.label.removeprefix("Median ")
    return label[0].upper() + label[1:]


def _checks_page() -> Iterator[str]:
    yield "# Checks"
    yield (
        "A check is a reason to doubt a result. Its message gives the evidence and the remedy, and this table gives "
        "what follows for the run and for every sweep or search that the run is part of."
    )
    yield (
        "- **No pass:** the variant is never called better, and a gate does not pass it.\n"
        "- **No sizing:** a search gives no replicas and no cost, and is not ranked against other searches.\n"
        "- **A sign of overload:** in a search's probe that missed the SLO, it is evidence and no fault."
    )
    rows = [[f"`{name}`", each.meaning, _consequences(each)] for name, each in CHECKS.items()]
    yield _table(["Check", "Meaning", "Consequence"], rows)


def _consequences(check: Consequence) -> str:
    nulled = ", ".join(dict.fromkeys(f"`{_family(key)}`" for key in METRICS if check.spoils(key)))
    effects = [
        STOPS_PASS.get(check.stops_pass),
        check.stops_sizing and "No sizing",
        nulled and f"Null: {nulled}",
    ]
    stated = [each for each in effects if each] or ["Only a note"]
    return ". ".join([*stated, *["A sign of overload"] * check.is_overload])


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
