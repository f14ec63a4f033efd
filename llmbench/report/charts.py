"""Charts as inline SVG, which needs no script and no network. No chart grows with the number of requests.

Matplotlib is imported only when a chart is drawn, since a page in the terminal has none.
"""

from __future__ import annotations

import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import quote

from llmbench.report.grid import one_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999"]
BLUE, ORANGE, RED, GREY = COLOURS[0], COLOURS[1], COLOURS[5], COLOURS[7]
# What the page's theme puts in place of these colours, so that a chart can be read on a dark ground too.
THEMED = {"#000000": "var(--ink)", "#e6e6e6": "var(--rule)", "#0072b2": "var(--first-colour, #0072b2)"}
MARKERS = "osD^vPX"
Width = Literal["small", "medium", "wide"]
# A phone shows a medium chart whole, and scrolls a wide one.
WIDTHS_IN = {"small": 3.1, "medium": 4.6, "wide": 12.7}
HEIGHT_IN = 2.5
LEGEND_CHARS_PER_IN = 15
TICK_CHARS_PER_IN = 8  # of the whole chart's width, a part of which the y axis takes
DIGIT_IN = 0.08
BAR_HEIGHT = 0.36
LEGEND_ROW_IN = 0.17
MAX_LABEL_CHARS = 36
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": f"cycler(color={COLOURS})",
    "grid.color": "#e6e6e6",
    "legend.fontsize": 8,
    "legend.frameon": False,
    "legend.handlelength": 1.5,
    "lines.markersize": 4.5,
    "errorbar.capsize": 3,
}


@dataclass
class Chart:
    title: str
    width: Width
    svg: str


@contextmanager
def chart(
    charts: list[Chart],
    title: str,
    x_label: str,
    y_label: str,
    width: Width = "small",
    height_in: float = HEIGHT_IN,
) -> Iterator[Axes]:
    """Adds what is drawn on the axes to `charts`."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        figure = Figure((WIDTHS_IN[width], height_in))
        axes = figure.add_subplot(xlabel=label(x_label), ylabel=label(y_label))
        # Round steps keep the labels short.
        axes.locator_params(nbins=10 if width == "wide" else 5, min_n_ticks=3, steps=[1, 2, 5, 10])
        yield axes
        _fit_ticks(axes, WIDTHS_IN[width])
        _set_margins(figure, axes, _add_legend(figure, axes))
        text = io.StringIO()
        figure.savefig(
            text,
            format="svg",
            transparent=True,
            metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")),
        )
    charts.append(Chart(title, width, _themed("<svg" + text.getvalue().partition("<svg")[2])))


def _themed(svg: str) -> str:
    def recoloured(tag: re.Match[str]) -> str:
        return re.sub("|".join(THEMED), lambda colour: THEMED[colour[0]], tag[0])

    return re.sub(r'<[^>]* style="[^>]*>', recoloured, svg)


def link_to(folder: Path) -> str:
    """The `url` of a point that leads to the report in that folder."""
    return f"folder:{quote(str(folder))}"


def _fit_ticks(axes: Axes, width_in: float) -> None:
    """Writes ticks as plain numbers, and uses fewer of them on the x axis if they are long."""
    axes.xaxis.set_major_formatter(_tick_text)
    axes.yaxis.set_major_formatter(_tick_text)
    fitting = int(TICK_CHARS_PER_IN * width_in / (_longest_tick(axes.xaxis) + 1))
    if fitting < 5 and axes.get_xscale() == "linear":
        axes.locator_params("x", nbins=max(fitting, 2), min_n_ticks=2)


def _add_legend(figure: Figure, axes: Axes) -> int:
    """Puts the legend above the plot, where it hides nothing. Returns how many rows it has."""
    if not (names := axes.get_legend_handles_labels()[1]):
        return 0
    columns = max(int(LEGEND_CHARS_PER_IN * figure.get_figwidth()) // (max(map(len, names)) + 7), 1)
    figure.legend(loc="upper left", ncols=columns, borderaxespad=0, columnspacing=1)
    return math.ceil(len(names) / columns)


def _set_margins(figure: Figure, axes: Axes, legend_rows: int) -> None:
    """The margins follow from the ticks' lengths, since Matplotlib's own layout takes as long as the drawing."""
    figure.set_figheight(figure.get_figheight() + LEGEND_ROW_IN * max(legend_rows - 1, 0))
    width_in, height_in = figure.get_size_inches()
    x_chars, y_chars = _longest_tick(axes.xaxis), _longest_tick(axes.yaxis)
    left_in = 0.36 + DIGIT_IN * y_chars if y_chars else DIGIT_IN * (x_chars / 2 + 1)
    right_in, top_in = DIGIT_IN * (x_chars / 2 + 0.5), 0.1 + LEGEND_ROW_IN * max(legend_rows, 1)
    figure.subplots_adjust(
        left_in / width_in, 0.48 / height_in, 1 - right_in / width_in, 1 - top_in / height_in
    )


def _longest_tick(axis: Axis) -> int:
    low, high = sorted(axis.get_view_interval())
    return max((len(_tick_text(each)) for each in axis.get_majorticklocs() if low <= each <= high), default=0)


def _tick_text(value: float, _position: float = 0) -> str:
    return f"{round(value, 12) + 0:,.10g}"  # rounding and adding 0 turn -1e-17 into 0


def label(text: str) -> str:
    """Shortens a long label in the middle, because variants' names differ at the start or the end."""
    text, half = one_line(text), MAX_LABEL_CHARS // 2
    return text if len(text) <= MAX_LABEL_CHARS else f"{text[:half]}…{text[-half:]}"


def scale_to_fit(axes: Axes, which: str, values: Sequence[float]) -> None:
    """Makes the axis logarithmic, with plain numbers as ticks, if the values span over a factor of 30."""
    from matplotlib.ticker import LogLocator

    if not (values and 0 < 30 * min(values) < max(values)):
        return
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_locator(LogLocator(subs=(1, 3) if max(values) < 100 * min(values) else (1,)))
    axes.minorticks_off()
    axis.set_label_text(f"{axis.get_label_text()}, log scale")


def start_at_zero(axes: Axes, which: str) -> None:
    """Starts the linear axes among `which` at zero, so that a small difference looks small."""
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        if name in which and axis.get_scale() == "linear":
            axes.set(**{f"{name}lim": (0, 1.07 * axis.get_view_interval()[1])})


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Names the rows drawn at the heights 0, 1, 2 and so on. Each name stands above its row, where it has room."""
    for row, name in enumerate(names):
        axes.text(
            0.02, row - BAR_HEIGHT / 2 - 0.08, label(name), size=8, transform=axes.get_yaxis_transform()
        )
    axes.set(yticks=[], ylim=(len(names) - 0.6, -0.7))


def rows_height_in(rows: int) -> float:
    return 0.9 + 0.36 * rows
