"""Picks how a comparison is shown: as changes from a baseline, curves over the load or a ranking of searches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from llmbench.capacity.choice import Choice
from llmbench.comparison.comparison import Comparison
from llmbench.comparison.curves import find_curves
from llmbench.report import choice_export, choice_view, comparison_report, curve_view, export


@dataclass(frozen=True)
class View:
    print: Callable[[], None]
    write_html: Callable[[Path], None]
    write_markdown: Callable[[Path], None]
    write_csv: Callable[[Path], None]


def view_of(compared: Comparison | Choice, *, as_gate: bool = False, as_changes: bool = False) -> View:
    """With `as_gate` or `as_changes`, a sweep over the load is shown as changes too."""
    if isinstance(compared, Choice):
        return View(
            partial(choice_view.print_choice, compared),
            partial(choice_view.write_choice_report, choice=compared),
            partial(choice_export.write_markdown, choice=compared),
            partial(choice_export.write_csv, choice=compared),
        )
    view = View(
        partial(comparison_report.print_comparison, compared, as_gate=as_gate),
        partial(comparison_report.write_comparison_report, comparison=compared, as_gate=as_gate),
        partial(export.write_markdown, comparison=compared, as_gate=as_gate),
        partial(export.write_csv, comparison=compared),
    )
    if as_gate or as_changes or (curves := find_curves(compared)) is None:
        return view
    return replace(
        view,
        print=partial(curve_view.print_curves, curves, compared),
        write_html=partial(curve_view.write_curve_report, curves=curves, comparison=compared),
    )
