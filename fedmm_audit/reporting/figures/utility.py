"""Figures of the task metric: by configuration, round, and noise or poisoning rate."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

from fedmm_audit.reporting.comparisons import get_signed_score
from fedmm_audit.reporting.figures.canvas import (
    COLOURS,
    SMALL_FONT_SIZE,
    DescribedFigure,
    create_axes,
    finalize_figure,
    fit_text,
    format_legend_label,
    format_numbered_label,
    format_task_label,
    get_line_style,
    get_reference_line_style,
    get_series_style,
    split_into_batches,
)
from fedmm_audit.reporting.formatting import get_baseline_name
from fedmm_audit.reporting.slices import Row
from fedmm_audit.reporting.summary import Configuration, RunSummary, group_by

_MAX_BARS = 24
_HEIGHT = 2.2
_RATES = {
    "noise.missing_modality": "Missing modalities",
    "noise.missing_label": "Missing labels",
    "noise.label_error": "Wrong labels",
    "poisoning.fraction": "Malicious clients",
}


def plot_ranked_scores(summary: RunSummary) -> Iterator[DescribedFigure]:
    """Replaces the trade-off figure in runs without attacks."""
    for task in summary.group_by_task() if not summary.attacked else []:
        scores = {config: config.utility for config in task if config.utility}
        for batch in split_into_batches(
            sorted(scores, key=lambda config: -get_signed_score(scores[config])), _MAX_BARS
        ):
            axes = create_axes("", 0.1 + 0.32 * len(batch))
            rows, heights = [scores[config] for config in batch], -np.arange(len(batch))
            values, low, high = _stack_estimates(rows)
            axes.hlines(heights, low, high, color=COLOURS[1])
            axes.plot(values, heights, linestyle="", markersize=5, **get_series_style(1))
            background = {"facecolor": "white", "linewidth": 0, "pad": 0.5}
            for config, height in zip(batch, heights, strict=True):
                axes.text(
                    0.01,
                    height + 0.25,
                    fit_text(format_numbered_label(config), 4.4),
                    size=SMALL_FONT_SIZE,
                    bbox=background,
                )
            axes.axvline(
                rows[0].baseline, **get_reference_line_style(":", get_baseline_name(task[0].metric))
            )
            axes.set(xlim=(0, max(1, *values) + 0.01), ylim=(0.5 - len(batch), 0.8), yticks=[])
            axes.set_xlabel(format_task_label(task[0]))
            yield finalize_figure(
                axes, f"{format_task_label(task[0])} of each set-up, with its interval", left=0.2
            )


def plot_learning_curves(summary: RunSummary) -> Iterator[DescribedFigure]:
    for task in summary.group_by_task():
        curves = summary.run.curves
        curves = curves[(curves["split"] == "test") & (curves["metric"] == task[0].metric)]
        curves = curves[curves["configuration"].isin([config.name for config in task])]
        values = curves.dropna(subset="value").groupby(["configuration", "round"])["value"]
        spans = values.agg(["mean", "min", "max"])
        for batch in split_into_batches([config for config in task if config.name in spans.index]):
            axes = create_axes("", _HEIGHT)
            for index, config in enumerate(batch):
                span, style = spans.loc[config.name], get_series_style(index)
                rounds, (mean, low, high) = span.index.to_numpy(), span.to_numpy().T
                style |= {"markersize": 3, "linewidth": 1.3, "linestyle": get_line_style(index)}
                axes.plot(
                    rounds, mean, label=format_legend_label(format_numbered_label(config)), **style
                )
                axes.fill_between(rounds, low, high, color=style["color"], alpha=0.1, linewidth=0)
            # One scale for all of a task's panels, so that they can be compared.
            axes.set_ylim(max(0, spans["min"].min() - 0.03), spans["max"].max() + 0.03)
            axes.set(xlabel="Round", ylabel=format_task_label(task[0]))
            axes.locator_params("x", integer=True, min_n_ticks=1)
            yield finalize_figure(axes, f"{format_task_label(task[0])} by round")


def plot_degradation_curves(summary: RunSummary) -> Iterator[DescribedFigure]:
    for task, (key, title) in product(summary.group_by_task(), _RATES.items()):
        scores = {
            config: config.utility for config in task if key in config.swept and config.utility
        }
        if not scores:
            continue
        axes = create_axes(title, _HEIGHT)
        rate = {config: float(config.swept[key]) for config in scores}
        series = group_by(sorted(scores, key=rate.__getitem__), partial(_format_series_label, key))
        for index, (label, members) in enumerate(series.items()):
            rates, style = [rate[config] for config in members], get_series_style(index)
            values, low, high = _stack_estimates([scores[config] for config in members])
            axes.plot(
                rates,
                values,
                markersize=4,
                linewidth=1.3,
                label=format_legend_label(label),
                **style,
            )
            axes.fill_between(rates, low, high, color=style["color"], alpha=0.12, linewidth=0)
        if diverged := [
            (rate[config], row.value) for config, row in scores.items() if config.diverged_at
        ]:
            axes.plot(
                *zip(*diverged, strict=True),
                "kx",
                markersize=11,
                label=format_legend_label("diverged"),
            )
        baseline = next(iter(scores.values())).baseline
        axes.axhline(baseline, **get_reference_line_style(":", get_baseline_name(task[0].metric)))
        axes.set(xlabel=f"Rate asked for ({key})", ylabel=format_task_label(task[0]))
        yield finalize_figure(axes, f"{format_task_label(task[0])} against {key}")


def _format_series_label(key: str, config: Configuration) -> str:
    return ", ".join([config.variant, *(str(v) for k, v in config.swept.items() if k != key)])


def _stack_estimates(rows: list[Row]) -> np.ndarray:
    return np.array([(row.value, row.ci_low, row.ci_high) for row in rows]).T
