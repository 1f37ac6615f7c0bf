"""Each modality's leak against the task's score."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fedmm_audit.reporting.comparisons import (
    TradeoffPoint,
    compute_pareto_front,
    group_points_by_modality,
)
from fedmm_audit.reporting.figures.canvas import (
    COLOURS,
    GREY,
    PLOT_HEIGHT,
    PLOT_WIDTH,
    DescribedFigure,
    create_axes,
    finalize_figure,
    format_gain_label,
    format_legend_label,
    format_numbered_label,
    format_task_label,
    get_reference_line_style,
    get_series_style,
)
from fedmm_audit.reporting.formatting import format_metric, format_modality, get_baseline_name
from fedmm_audit.reporting.slices import UNDECIDED
from fedmm_audit.reporting.summary import Configuration, RunSummary, group_by
from fedmm_audit.scoring.costs import get_metric_sign

_FRONT_STYLE: dict[str, Any] = {
    "color": "#c7cdd6",
    "linewidth": 4,
    "drawstyle": "steps-post",
    "marker": "o",
    "markersize": 12,
    "zorder": 1,
}
_DIVERGED_STYLE = {"color": GREY, "marker": "X"}


def plot_tradeoffs(summary: RunSummary) -> Iterator[DescribedFigure]:
    for task in summary.group_by_task():
        series = group_by(
            task, format_numbered_label if len(task) <= len(COLOURS) else _get_family_label
        )
        score = task[0].metric
        for modality, points in group_points_by_modality(summary, task).items():
            axes = create_axes(format_modality(modality))
            for index, (label, members) in enumerate(series.items()):
                if series_points := [point for point in points if point.configuration in members]:
                    style = _DIVERGED_STYLE if members[0].diverged_at else get_series_style(index)
                    axes.plot([], [], linestyle="", label=format_legend_label(label), **style)
                    _draw_points(axes, series_points, style)
            if len(points) > 1 and (front := compute_pareto_front(points)):
                corners = zip(*((point.utility.value, point.gain) for point in front), strict=True)
                axes.plot(*corners, label=format_legend_label("Pareto front"), **_FRONT_STYLE)
            axes.axhline(0, **get_reference_line_style("--", "baseline"))
            axes.axvline(
                points[0].utility.baseline,
                **get_reference_line_style(":", get_baseline_name(score)),
            )
            axes.set_xlabel(f"{format_task_label(task[0])} (right is better)")
            axes.set_ylabel(format_gain_label(points[0].leak.metric))
            axes.margins(0.08, 0.14)
            axes.xaxis.set_inverted(get_metric_sign(score) < 0)
            _annotate_points(axes, points)
            yield finalize_figure(axes, f"Leakage of {modality} against {format_metric(score)}")


def _get_family_label(config: Configuration) -> str:
    return "diverged" if config.diverged_at else config.family


def _draw_points(axes: Axes, points: list[TradeoffPoint], style: dict[str, Any]) -> None:
    x, x_low, x_high, y, y_low, y_high = np.array(
        [
            (u.value, u.ci_low, u.ci_high, row.gain, row.gain_low, row.gain_high)
            for u, row in ((point.utility, point.leak.strongest) for point in points)
        ]
    ).T
    lines = {"color": style["color"], "linewidth": 1, "alpha": 0.5}
    axes.hlines(y, x_low, x_high, **lines)
    axes.vlines(x, y_low, y_high, **lines)
    faces = [
        style["color"] if point.is_comparable and point.leak.verdict != UNDECIDED else "white"
        for point in points
    ]
    axes.scatter(x, y, 34, faces, marker=style["marker"], edgecolors=style["color"], zorder=3)


def _annotate_points(axes: Axes, points: list[TradeoffPoint]) -> None:
    """Annotate each point at the nearest free position, or omit its number if there is none."""
    values = np.array([(point.utility.value, point.gain) for point in points])
    limits = np.array([axes.get_xlim(), axes.get_ylim()])
    size = np.array([PLOT_WIDTH, PLOT_HEIGHT]) * 72  # in typographic points
    positions = (values - limits[:, 0]) / (limits[:, 1] - limits[:, 0]) * size
    angles = np.radians([45, 135, -45, -135, 70, 110, -70, -110, 20, 160])
    offsets = np.array(
        [(r * np.cos(a), r * np.sin(a)) for r, a in product((11, 21, 31, 41), angles)]
    )
    occupied = positions
    for point, value, position in zip(points, values, positions, strict=True):
        candidates = position + offsets
        is_free = np.linalg.norm(candidates[:, None] - occupied, axis=2).min(1) > 10.5
        free = offsets[is_free & ((candidates > 4) & (candidates < size - 4)).all(1)]
        if not len(free):
            continue
        offset = free[0]
        occupied = np.vstack([occupied, position + offset])
        leader = {"arrowstyle": "-", "color": GREY, "linewidth": 0.4, "shrinkA": 0}
        axes.annotate(
            str(point.configuration.number),
            tuple(value),
            tuple(offset),
            textcoords="offset points",
            arrowprops=leader if np.hypot(*offset) > 12 else None,
            ha="center",
            va="center",
            fontsize=9,
        )
