"""A ranking of searches as Markdown and as CSV."""

import csv
from pathlib import Path

from llmbench.capacity.choice import Choice
from llmbench.capacity.result import Capacity
from llmbench.report.choice_view import choice_answer, choice_grid
from llmbench.report.export import csv_cell, write_markdown_study

NOT_FIGURES = ("format", "slo", "tenant_slos", "probes", "caveats")


def write_markdown(path: Path, choice: Choice) -> None:
    title = f"{len(choice.candidates)} capacity searches"
    write_markdown_study(path, title, choice_answer(choice), choice.warnings, [choice_grid(choice)])


def write_csv(path: Path, choice: Choice) -> None:
    """One row for each search, best first, with the figures of its capacity.json."""
    figures = [name for name in Capacity.__struct_fields__ if name not in NOT_FIGURES]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["variant", *figures, "warnings"])
        for each in choice.candidates:
            warnings = " ".join(caveat.name for caveat in each.result.caveats) if each.result else "failed"
            writer.writerow(
                map(csv_cell, [each.label, *(getattr(each.result, name, None) for name in figures), warnings])
            )
