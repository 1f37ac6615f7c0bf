"""Shared figure layout: size, colours, legends and labels.

Margins are fixed, in inches, since a layout engine would draw each figure several times."""

from math import ceil
from typing import Any, cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.textpath import text_to_path

from fedmm_audit.printable import printable, spelt_out
from fedmm_audit.reporting.formatting import (
    capitalize_first,
    format_metric,
    get_unit,
    truncate_middle,
)
from fedmm_audit.reporting.summary import Configuration

DescribedFigure = tuple[Figure, str]
"""A figure and its alt text."""

# The Okabe-Ito palette; markers and line styles encode the same series redundantly.
COLOURS = ("#222222", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "osD^vPp<>"
_LINE_STYLES = ("-", "--", "-.", ":")
GREY = "#6b7280"
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM, _LEGEND_ROW = 5.0, 0.68, 0.18, 0.3, 0.58, 0.19
PLOT_WIDTH, PLOT_HEIGHT = _WIDTH - _LEFT - _RIGHT, 2.6
SMALL_FONT_SIZE = 9.5
STYLE = {
    "text.parse_math": False,
    # It comes with matplotlib, matches a paper's Times, and is quick to embed.
    "font.family": "STIXGeneral",
    "font.size": 10.5,
    # Publishers reject the default Type 3 fonts.
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.formatter.useoffset": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 12,
    "axes.titley": 1,
    "legend.fontsize": SMALL_FONT_SIZE,
    "legend.frameon": False,
    "legend.labelspacing": 0.35,
    "figure.dpi": 170,
}


def create_axes(title: str, height: float = PLOT_HEIGHT) -> Axes:
    axes = Figure((_WIDTH, height)).add_axes((0, 0, 1, 1))
    axes.set_title(fit_text(title, 3.3))
    axes.locator_params(nbins=6, steps=[1, 2, 5, 10])
    return axes


def finalize_figure(
    axes: Axes, description: str, left: float = _LEFT, right: float = _RIGHT
) -> DescribedFigure:
    """Add the margins and, below the axes, a legend of the labelled artists."""
    figure = cast(Figure, axes.figure)
    handles, labels = axes.get_legend_handles_labels()
    columns = 2 if max(map(measure_text_width, labels), default=0) < 1.85 else 1
    bottom_margin = _BOTTOM + _LEGEND_ROW * ceil(len(labels) / columns)
    width, height = _WIDTH - left - right, figure.get_figheight()
    total = bottom_margin + height + (_TOP if axes.get_title("left") else 0.1)
    figure.set_figheight(total)
    axes.set_position((left / _WIDTH, bottom_margin / total, width / _WIDTH, height / total))
    axes.xaxis.set_label_coords(0.5, -0.28 / height)
    axes.yaxis.set_label_coords((0.22 - left) / width, 0.5)
    if labels:
        figure.legend(handles, labels, loc="lower left", ncols=columns, borderaxespad=0.1)
    return figure, description


def measure_text_width(text: str) -> float:
    """The width of `text` in inches at `SMALL_FONT_SIZE`."""
    font = FontProperties(size=SMALL_FONT_SIZE)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] / 72


def fit_text(text: str, max_width: float) -> str:
    """Truncate `text` to `max_width` inches, and escape characters that the font lacks."""
    glyph = get_font(findfont(FontProperties())).get_char_index
    text = "".join(c if glyph(ord(c)) else spelt_out(c) for c in printable(text))
    max_length = min(len(text), 100)
    while measure_text_width(truncated := truncate_middle(text, max_length)) > max_width:
        max_length -= 1 + max_length // 12
    return truncated


def format_legend_label(text: str) -> str:
    """The leading space stops matplotlib from omitting labels that start with an underscore."""
    return f" {fit_text(text, 4.3)}"


def format_numbered_label(config: Configuration) -> str:
    return f"{config.number}. {config.label}" + " (diverged)" * bool(config.diverged_at)


def format_task_label(config: Configuration) -> str:
    return f"Test {format_metric(config.metric)}"


def format_gain_label(metric: str) -> str:
    unit = f",{get_unit(metric)}" if get_unit(metric) else ""
    return f"{capitalize_first(format_metric(metric))} above the baseline{unit}"


def get_series_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def get_line_style(index: int) -> str:
    return _LINE_STYLES[index % len(_LINE_STYLES)]


def get_reference_line_style(style: str, label: str) -> dict[str, Any]:
    """The plot options of a line that marks a baseline."""
    return {"color": GREY, "linestyle": style, "linewidth": 1, "label": format_legend_label(label)}


def split_into_batches(
    items: list[Configuration], max_size: int = len(COLOURS)
) -> list[list[Configuration]]:
    size = ceil(len(items) / ceil(len(items) / max_size)) if items else 1
    return [items[start : start + size] for start in range(0, len(items), size)]
