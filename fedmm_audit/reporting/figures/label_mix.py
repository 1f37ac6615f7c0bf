"""Heat maps of the label distribution across clients."""

from collections.abc import Iterator
from math import ceil

import numpy as np

from fedmm_audit.reporting.figures.canvas import (
    SMALL_FONT_SIZE,
    DescribedFigure,
    create_axes,
    finalize_figure,
    fit_text,
    measure_text_width,
)
from fedmm_audit.reporting.formatting import format_count
from fedmm_audit.reporting.summary import RunSummary, group_by

_MAX_TICK_LABELS = 26


def plot_label_distributions(summary: RunSummary) -> Iterator[DescribedFigure]:
    groups = group_by(summary.configurations, lambda config: str(config.data["label_mix"]))
    for config, *_ in groups.values():
        shares, classes = np.array(config.data["label_mix"], float), config.data["classes"]
        if config.has_one_class or not shares.size:
            continue
        partition = config.settings["data"]["partition"]
        skew = f", alpha {partition['alpha']:g}" if partition["name"] == "dirichlet" else ""
        title = f"{format_count(config.data['clients'], 'client')}: {partition['name']}{skew}"
        axes = create_axes(title, min(4.2, 0.9 + 0.14 * len(classes)))
        image = axes.imshow(shares.T, "Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
        shown = range(0, len(classes), ceil(len(classes) / _MAX_TICK_LABELS))
        names = [fit_text(str(classes[row]), 1.6) for row in shown]
        axes.set_yticks(shown, names, fontsize=SMALL_FONT_SIZE)
        axes.set(xticks=[], xlabel="Clients, sorted by their commonest label")
        colorbar_axes = axes.inset_axes((1.03, 0, 0.03, 1))
        axes.figure.colorbar(image, colorbar_axes, ticks=[0, 1], label="Share of labels")
        yield finalize_figure(
            axes, f"Label mix of {title}", max(map(measure_text_width, names)) + 0.22, 0.7
        )
