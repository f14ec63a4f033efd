"""Charts as inline SVG, which needs no script and no network. No chart grows with the number of requests."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.rcsetup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator

from llmbench.report.grid import one_line

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999"]
BLUE, ORANGE, RED, GREY = COLOURS[0], COLOURS[1], COLOURS[5], COLOURS[7]
MARKERS = "osD^vPX"
WIDTH_IN, WIDE_IN, HEIGHT_IN = 3.1, 12.7, 2.5
LEGEND_ROW_IN = 0.17
MAX_LABEL_CHARS = 36
MAX_ROW_NAME_CHARS = 20
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.prop_cycle": matplotlib.rcsetup.cycler(color=COLOURS),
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
    wide: bool
    svg: str


@contextmanager
def chart(
    charts: list[Chart],
    title: str,
    x_label: str,
    y_label: str,
    wide: bool = False,
    height_in: float = HEIGHT_IN,
) -> Iterator[Axes]:
    """Adds what is drawn on the axes to `charts`."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        figure = Figure((WIDE_IN if wide else WIDTH_IN, height_in))
        axes = figure.add_subplot(xlabel=label(x_label), ylabel=label(y_label))
        axes.locator_params(nbins=10 if wide else 5, min_n_ticks=3, steps=[1, 2, 5, 10])  # short labels
        yield axes
        if names := axes.get_legend_handles_labels()[1]:  # above the plot, where it hides nothing
            columns = (150 if wide else 48) // (max(map(len, names)) + 7)
            axes.legend(
                loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, borderaxespad=0, columnspacing=1
            )
            figure.set_figheight(height_in + LEGEND_ROW_IN * (math.ceil(len(names) / columns) - 1))
        figure.tight_layout(pad=0.5)
        figure.set_layout_engine(None)  # or saving would draw it twice
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    charts.append(Chart(title, wide, "<svg" + text.getvalue().partition("<svg")[2]))


def label(text: str, limit: int = MAX_LABEL_CHARS) -> str:
    """A long one loses its middle, since variants differ at either end."""
    text, half = one_line(text), limit // 2
    return text if len(text) <= limit else f"{text[:half]}…{text[-half:]}"


def scale_to_fit(axes: Axes, which: str, values: Sequence[float]) -> None:
    """Logarithmic where the values span over a factor of 30, and then still with plain numbers."""
    if not (values and 0 < 30 * min(values) < max(values)):
        return
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_locator(LogLocator(subs=(1, 3) if max(values) < 1000 * min(values) else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.minorticks_off()
    axis.set_label_text(f"{axis.get_label_text()}, log scale")


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """For values drawn at heights 0, 1, 2 and on, read from the top."""
    axes.set_yticks(range(len(names)), [label(name, MAX_ROW_NAME_CHARS) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(False, axis="y")


def rows_height_in(rows: int) -> float:
    return max(1.0 + 0.22 * rows, 1.6)
