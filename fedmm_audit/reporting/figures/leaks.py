"""Figures of leakage by false-positive rate and by client size."""

from collections.abc import Iterator

import numpy as np

from fedmm_audit.config.victims import band_limits
from fedmm_audit.data.records import LABELS
from fedmm_audit.reporting.figures.canvas import (
    GREY,
    DescribedFigure,
    create_axes,
    finalize_figure,
    format_gain_label,
    format_legend_label,
    format_numbered_label,
    get_line_style,
    get_reference_line_style,
    get_series_style,
    split_into_batches,
)
from fedmm_audit.reporting.formatting import format_epsilon, format_modality
from fedmm_audit.reporting.slices import UNDECIDED
from fedmm_audit.reporting.summary import RunSummary, group_by
from fedmm_audit.scoring.ranking import Ranking, allowed_tpr

_MIN_BANDS = 3


def plot_roc_curves(summary: RunSummary) -> Iterator[DescribedFigure]:
    samples = summary.run.samples
    samples = samples[samples["metric"].eq("score") & samples["baseline"].isna()]
    for (name, modality), scored in samples.groupby(["configuration", "modality"], sort=False):
        config, subject = summary.get_configuration(str(name)), format_modality(str(modality))
        axes = create_axes(format_numbered_label(config))
        for index, (attack, rows) in enumerate(scored.groupby("attack", sort=False)):
            ranking = Ranking.from_samples(rows)
            fpr, tpr = ranking.compute_roc_curve()
            style = {"color": get_series_style(index)["color"], "linestyle": get_line_style(index)}
            min_rate = 1 / max(2, (~ranking.members).sum())
            label = format_legend_label(str(attack))
            axes.plot(fpr[0].clip(min_rate / 2), tpr[0], linewidth=1.3, label=label, **style)
        rates = np.geomspace(min_rate / 2, 1, 100)
        axes.plot(rates, rates, **get_reference_line_style("-", "chance"))
        for row in config.epsilons:
            # A block of several records is not the unit that a record-level epsilon protects.
            if str(modality).endswith(f"{row.unit}_membership") and np.isfinite(row.value):
                bound = allowed_tpr(rates, row.value, row.delta)
                label = f"the most that ε = {format_epsilon(row.value)} allows for one {row.unit}"
                axes.plot(
                    rates,
                    bound,
                    color=GREY,
                    linewidth=3,
                    alpha=0.35,
                    label=format_legend_label(label),
                )
        axes.set(xscale="log", yscale="log", xlim=(min_rate, 1), ylim=(min_rate, 1.1))
        axes.minorticks_off()
        for axis in (axes.xaxis, axes.yaxis):
            # The default tick labels need mathtext, which is disabled for user-supplied text.
            axis.set_major_formatter("{x:g}")
        axes.set(xlabel=f"False-positive rate on {subject}", ylabel="True-positive rate")
        yield finalize_figure(axes, f"ROC curves of {subject} under {config.label}", left=0.76)


def plot_leaks_by_client_size(summary: RunSummary) -> Iterator[DescribedFigure]:
    leaks = [
        (config, leak)
        for config in summary.reconstruction.configurations
        for leak in config.slices
        if leak.is_headline and leak.rows and leak.modality != LABELS and not leak.is_worst_case
    ]
    panels = group_by(leaks, lambda pair: (pair[1].modality, pair[1].round_band[0], pair[1].metric))
    for (modality, number, metric), pairs in panels.items():
        bands = sorted({leak.round_band[1] for _, leak in pairs}, key=band_limits)
        series = group_by(pairs, lambda pair: pair[0])
        for batch in split_into_batches(list(series)) if len(bands) >= _MIN_BANDS else []:
            axes = create_axes(f"{modality}, round {number}", 2.3)
            for index, config in enumerate(batch):
                rows = [leak.strongest for _, leak in series[config]]
                style = get_series_style(index)
                x_offset = 0.05 * (index - (len(batch) - 1) / 2)
                x = np.array([bands.index(row.victims) for row in rows]) + x_offset
                gain, low, high = np.array([(r.gain, r.gain_low, r.gain_high) for r in rows]).T
                is_undecided = np.array([leak.verdict == UNDECIDED for _, leak in series[config]])
                axes.vlines(x, low, high, color=style["color"], linewidth=1, alpha=0.4)
                axes.plot(
                    x,
                    gain,
                    linewidth=1,
                    markersize=5,
                    label=format_legend_label(format_numbered_label(config)),
                    **style,
                )
                axes.plot(
                    x[is_undecided], gain[is_undecided], ls="", markersize=5, mfc="white", **style
                )
            axes.axhline(0, color=GREY, linestyle="--", linewidth=1)
            axes.set_xticks(range(len(bands)), bands)
            axes.set(xlabel="Records behind the update", ylabel=format_gain_label(metric))
            yield finalize_figure(axes, f"Leakage of {modality} by client size at round {number}")
